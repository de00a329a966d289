"""Models from the real configs, and whole commands on tiny data."""

import pytest

import seglab
from seglab.config.build import plain
from seglab.config.models import build_model
from seglab.core.task_kinds import SEGMENTATION

TINY = ["dataset.train_samples=4", "dataset.val_samples=2", "dataset.size=[64,64]", "batch_size=2"]
QUICK = ["steps=2", "hardware=cpu", "hardware.num_workers=0", "logger=csv", "name=run"]


@pytest.fixture
def model_of():
    """The model of some overrides, from 3 channels to 5 classes."""

    def build(*overrides, kind=SEGMENTATION, download=False):
        return build_model(plain(seglab.compose(*overrides).model), kind, 3, 5, download)

    return build


@pytest.fixture
def command(seglab_cli):
    """Run a command that must succeed: a tiny `train`, or another on its run."""

    def run(name, *overrides):
        start = [*TINY, *QUICK] if name == "train" else ["checkpoint=outputs/run"]
        outcome = seglab_cli(name, *start, *overrides)
        assert outcome.status == 0, outcome.output

    return run
