"""Tiny runs, in this process or in real ones, and ways to compare what they leave."""

import csv
import json
import multiprocessing
import os
import runpy
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from seglab.checkpoint.format import load_checkpoint

OWN = Path(__file__).parent / "own"
DEMO = ["dataset.train_samples=10", "dataset.val_samples=3", "dataset.size=[32,64]"]


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Rounding depends on the thread count, so processes that are compared must agree on it."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    monkeypatch.syspath_prepend(OWN)
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def tiny():
    """The arguments of a tiny run: on the demo, unless the overrides name a dataset."""

    def arguments(*overrides):
        own_data = any(
            word.startswith("dataset=") and "dataset=demo" not in word for word in overrides
        )
        return [
            "train",
            "-cd",
            str(OWN),
            "experiment=tiny",
            *([] if own_data else DEMO),
            *overrides,
        ]

    return arguments


@pytest.fixture
def train(seglab_cli, tiny):
    """Run a tiny training in this process, and check how it ends."""

    def run(*overrides, status=0):
        outcome = seglab_cli(*tiny(*overrides))
        assert outcome.status == status, outcome.output
        assert "Traceback" not in outcome.output
        return outcome.output

    return run


class Forked:
    """A process with the interface of `Popen`, forked from a server that has imported torch."""

    def __init__(self, arguments, cwd, variables, output):
        context, self._output = multiprocessing.get_context("forkserver"), output
        context.set_forkserver_preload(["seglab.api.training", "matplotlib.figure"])
        command = {"command": (arguments, cwd, variables, output)}
        output.touch()
        self._process = context.Process(
            target=runpy.run_path, args=(str(OWN / "as_process.py"), command)
        )
        self._process.start()
        self.pid, self.kill, self.wait = self._process.pid, self._process.kill, self._process.join

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def communicate(self, timeout=None):
        self.wait(timeout)
        assert self.returncode is not None, self._output.read_text()
        return self._output.read_text(), None


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    """Start `python -m MODULE ARGUMENTS` in a new process group, which ends with the session."""
    started = []

    def start(option, *arguments, cwd, **variables):
        assert option == "-m"
        variables = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
        output = tmp_path_factory.mktemp("process") / "output"
        started.append(Forked([*map(str, arguments)], cwd, variables, output))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def waiting(tmp_path):
    """Block until a tiny model waits on its cue. Deleting the returned file lets it go on."""

    def wait(process):
        deadline = time.monotonic() + 300
        while not (tmp_path / "waiting").exists():
            assert process.poll() is None, process.communicate()[0]
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return tmp_path / "waiting"

    return wait


class Left:
    """What a run has left in its folder."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def checkpoint(self, which="last"):
        return load_checkpoint(self.folder / "checkpoints" / f"{which}.ckpt")

    def json(self, name="metrics"):
        return json.loads((self.folder / f"{name}.json").read_text())

    def curves(self):
        """Without the share of time spent waiting, which no two runs have alike."""
        rows = csv.DictReader((self.folder / "curves.csv").read_text().splitlines())
        return [{key: x for key, x in row.items() if x and key != "data_wait"} for row in rows]

    def assert_same_as(self, other):
        for which in ("last", "best"):
            ours, theirs = self.checkpoint(which), other.checkpoint(which)
            assert ours.step == theirs.step
            torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=0)
        assert self.curves() == other.curves()
        assert self.json() == other.json()


@pytest.fixture
def left(tmp_path):
    """`left(name)`: what the run of that name has left."""
    return lambda name, base=tmp_path: Left(base / "outputs" / name)


@pytest.fixture(scope="session")
def write_pairs():
    """Write images whose bright half is the foreground; returns the overrides that read them."""

    def write(root, train=6, val=3, foreground=1, size=(24, 40)):
        rng = np.random.default_rng(0)
        for split, count in (("train", train), ("val", val)):
            for index in range(count):
                mask = np.zeros(size, np.uint8)
                mask[:, rng.integers(8, size[1] - 8) :] = 1
                image = (mask[..., None] * 160 + rng.integers(0, 60, (*size, 3))).astype(np.uint8)
                for kind, pixels in (("images", image), ("masks", mask * foreground)):
                    (root / kind / split).mkdir(parents=True, exist_ok=True)
                    Image.fromarray(pixels).save(root / kind / split / f"{index}.png")
        return ["dataset=folder", f"dataset.root={root}", "transforms.size=[24,32]"]

    return write
