import os
import shlex
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture
def without_torch(tmp_path):
    """An environment in which `seglab` and `python` run this code, and torch fails to import."""
    folder = tmp_path / ".programs"
    folder.mkdir()
    (folder / "torch.py").write_text("raise SystemExit('torch was imported')")
    for name, arguments in (("seglab", "-m seglab"), ("python", "")):
        (folder / name).write_text(
            f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"'
        )
        (folder / name).chmod(0o755)
    return os.environ | {
        "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{folder}{os.pathsep}{REPOSITORY}",
    }
