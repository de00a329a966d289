"""Jobs on the cluster that cluster.sh has started."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

OWN = Path(__file__).parents[1] / "training" / "own"
TINY = ["-cd", str(OWN), "experiment=tiny", "batch_size=4", "dataset.size=[32,64]"]
TINY += ["dataset.train_samples=10", "dataset.val_samples=3"]
SECONDS_TO_WAIT = 240


class Cluster:
    """Commands run in one test's folder."""

    def __init__(self, folder):
        self.folder = folder

    def train(self, *overrides):
        """The line that trains a tiny model."""
        return shlex.join([sys.executable, "-m", "seglab", "train", *TINY, *overrides])

    def start(self, line):
        return subprocess.Popen(
            line, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def finish(self, process, status=0):
        output = process.communicate(timeout=SECONDS_TO_WAIT)[0]
        assert process.returncode == status, output
        return output

    def run(self, line, status=0):
        return self.finish(self.start(line), status)

    def submit(self, options, *lines):
        """The id of a new batch job."""
        Path("job.sh").write_text("\n".join(["#!/bin/bash", *lines]))
        return self.run(f"sbatch --parsable -o job.log --open-mode=append {options} job.sh").strip()

    def state(self, job):
        return self.run(f"squeue --noheader --states=all --format=%T --jobs={job}").strip()

    def log_at_the_end(self, job):
        self.wait(lambda: self.state(job) in ("COMPLETED", "FAILED", "CANCELLED"))
        return Path("job.log").read_text()

    def signal_in_training(self, line):
        """Run a line while the model waits on its cue, then let the model go on."""
        self.wait(Path("waiting").exists)
        self.run(line)
        time.sleep(2)
        Path("waiting").unlink()

    def wait(self, condition):
        deadline = time.monotonic() + SECONDS_TO_WAIT
        while not condition():
            assert time.monotonic() < deadline, [log.read_text() for log in Path().glob("*.log")]
            time.sleep(0.2)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    assert "SLURM_CONF" in os.environ, "Run these tests with `make test-slurm`."
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return Cluster(tmp_path)
