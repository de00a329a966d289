"""seglab under a real SLURM: srun, sbatch, salloc, signals, a requeue and submitit."""

import json
import os
import pty
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from seglab.checkpoint.format import load_checkpoint

WAIT_AT_STEP_3 = "TINY_ACCIDENT=0:train:3:wait"
# The node only claims its cores and GPUs, so a task is asked what it would do with them.
ENVIRONMENT = """
import json, os
os.sched_getaffinity = lambda _: range(32)
from seglab.training.hardware import Hardware
from seglab.training.distributed.environment import launched_environment
environment = launched_environment(Hardware())
visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
workers = Hardware(accelerator="gpu", devices=environment.devices).workers
print(json.dumps([visible[environment.gpu(len(visible))], environment.own_gpu, workers]))
"""


def results():
    return sorted(Path("outputs").rglob("metrics.json"))


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ("--gpus-per-task=1", [["0", True, 7], ["1", True, 7]]),
        ("--gres=gpu:2", [["0", True, 7], ["1", True, 7]]),
        ("--gres=gpu:1", [["0", False, 7], ["0", False, 7]]),
    ],
)
def test_each_task_has_its_own_gpu_and_cores(cluster, gpus, expected):
    Path("environment.py").write_text(ENVIRONMENT)
    cluster.run(f"flock ../../gpus srun -n2 -c8 -o %t.json {gpus} {sys.executable} environment.py")
    assert [json.loads(Path(f"{task}.json").read_text()) for task in range(2)] == expected


def test_a_batch_script_trains_with_and_without_srun(cluster):
    lines = f"srun {cluster.train('name=a')}", cluster.train("name=b", "hardware.devices=2")
    log = cluster.log_at_the_end(cluster.submit("-n2", *lines))
    assert log.count("on 2 CPU processes") == 2, log
    by_srun, by_seglab = (load_checkpoint(f"outputs/{name}").weights for name in "ab")
    torch.testing.assert_close(by_srun, by_seglab, rtol=0, atol=0)


def test_an_interactive_shell_trains_alone_and_through_srun(cluster):
    keyboard, terminal = pty.openpty()
    command = shlex.split("srun -n2 --pty bash --norc")
    shell = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)
    Path("typed.sh").write_text(f"{cluster.train()}\nsrun --overlap -n2 {cluster.train()}\n")
    os.write(keyboard, b"source typed.sh > shell.log 2>&1; exit\n")
    with suppress(OSError):
        while os.read(keyboard, 4096):
            pass
    shell.wait()
    log = Path("shell.log").read_text()
    assert (log.count("on the CPU"), log.count("on 2 CPU processes")) == (1, 1), log
    assert len(results()) == 2


def test_a_repeated_command_in_an_allocation_is_a_new_run(cluster):
    Path("hpc_ckpt_1.ckpt").write_text("another program's")
    twice = shlex.quote(f"{cluster.train()} && {cluster.train()}")
    assert "already finished" not in cluster.run(f"salloc -n1 -J x bash -c {twice}")
    assert len(results()) == 2


@pytest.mark.parametrize(
    ("launcher", "stop"),
    [
        ("srun", "scancel"),
        ("exec", "scancel"),
        ("srun", "scancel --signal=USR1"),
        ("exec", "scancel --batch --signal=USR2"),
    ],
)
def test_a_job_that_is_stopped_saves(cluster, launcher, stop):
    job = cluster.submit("-n1", f"export {WAIT_AT_STEP_3}", f"{launcher} {cluster.train('name=a')}")
    cluster.signal_in_training(f"{stop} {job}")
    cluster.log_at_the_end(job)
    assert load_checkpoint("outputs/a").step == 3


def test_a_requeued_job_ends_as_an_unbroken_one(cluster):
    job = cluster.submit(
        "-n2 --requeue",
        f'[ -n "$SLURM_RESTART_COUNT" ] || export {WAIT_AT_STEP_3}',
        f"srun {cluster.train()}",
        f"srun {cluster.train('name=unbroken')}",
    )
    cluster.signal_in_training(f"scontrol requeue {job}")
    assert "Continuing from step 3" in cluster.log_at_the_end(job)
    requeued, unbroken = (load_checkpoint(file.parent).weights for file in results())
    torch.testing.assert_close(requeued, unbroken, rtol=0, atol=0)


def sweep(cluster, name, *overrides):
    launcher = ["hydra/launcher=submitit_slurm", f"hydra.launcher.name={name}"]
    return cluster.train("-m", "name=s", *launcher, *overrides)


def test_a_submitit_sweep_runs_its_jobs_on_several_tasks(cluster):
    tasks = ["hardware.devices=2", "hydra.launcher.tasks_per_node=2"]
    cluster.run(sweep(cluster, "several", "seed=0,1", *tasks))
    assert [load_checkpoint(file.parent).config["hardware"]["devices"] for file in results()] == [
        2,
        2,
    ]


@pytest.mark.parametrize("requeues", [0, 1])
def test_a_submitit_job_saves_when_its_time_is_up(cluster, requeues):
    name = f"late{requeues}"
    # With a limit of under ten minutes, submitit takes any warning for the end of the time.
    options = ["hydra.launcher.timeout_min=9", f"hydra.launcher.max_num_timeout={requeues}"]
    options += ["hydra.launcher.setup=['[ -z \"$SLURM_RESTART_COUNT\" ] || unset TINY_ACCIDENT']"]
    process = cluster.start(f"{WAIT_AT_STEP_3} {sweep(cluster, name, 'seed=0', *options)}")
    cluster.signal_in_training(f"scancel --signal=USR2 --name={name}")
    output = cluster.finish(process, status=0 if requeues else 130)
    (log,) = Path("outputs/s").rglob("train.log")
    assert "Stopped and saved at step 3" in log.read_text()
    assert ("Continuing from step 3" in log.read_text()) == bool(requeues)
    assert ("ran out of time" in output) != bool(requeues)
    assert "failed" not in output.lower()
