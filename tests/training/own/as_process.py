"""Makes a process from the fork server behave like a new `python -m MODULE ARGUMENTS`."""

import multiprocessing
import os
import runpy
import sys

import torch

arguments, cwd, variables, output = globals()["command"]
os.setsid()
os.chdir(cwd)
os.environ.clear()
os.environ.update(variables)
for stream in (1, 2):
    os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream)
multiprocessing.set_start_method(None, force=True)
torch.set_num_threads(1)
sys.argv = arguments
runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
