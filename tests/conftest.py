"""Fixtures that every part of the suite may use."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass
class Outcome:
    """What a command left behind: its exit status and everything it printed."""

    status: int
    output: str


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the suite out of the user's cache; parallel test processes share one folder."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEGLAB_CACHE_DIR", str(shared / "cache"))
        patch.setenv("COLUMNS", "200")
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real sample data sets."""
    folder = os.environ.get("SEGLAB_TEST_DATA")
    if not folder:
        pytest.skip("SEGLAB_TEST_DATA does not point at the real sample data")
    return Path(folder).resolve()


@pytest.fixture
def seglab_cli(tmp_path, monkeypatch, capfd):
    """Run `seglab ARGUMENTS` in this process, in an empty folder."""
    from seglab.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        status = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, "".join(capfd.readouterr()))

    return run


@pytest.fixture
def seglab_process(tmp_path):
    """Run `seglab ARGUMENTS` as a process of its own, in an empty folder."""

    def run(*arguments, timeout=600):
        finished = subprocess.run(
            [sys.executable, "-m", "seglab", *map(str, arguments)],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        return Outcome(finished.returncode, finished.stdout)

    return run
