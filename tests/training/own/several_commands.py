"""Runs the commands in jobs.json one after another, as a sweep does under a launcher."""

import json
import os
from pathlib import Path

from seglab.cli.main import main

for variables, arguments in json.loads(Path("jobs.json").read_text()):
    os.environ.update(variables)
    try:
        main(arguments)
    except SystemExit as stop:
        print(f"Status {stop.code}", flush=True)
    except ArithmeticError:
        print("Status 1", flush=True)
    for name in variables:
        del os.environ[name]
