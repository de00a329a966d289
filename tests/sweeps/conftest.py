from pathlib import Path

import pytest


@pytest.fixture
def tiny():
    """Overrides for jobs that take a moment: a few small images and the smallest model."""
    return [
        "dataset.train_samples=8",
        "dataset.val_samples=2",
        "dataset.size=[32,64]",
        "model=custom",
        "model._target_=torch.nn.Conv2d",
        "+model.kernel_size=1",
        "logger=csv",
        "steps=2",
    ]


@pytest.fixture
def repository():
    return Path(__file__).resolve().parents[2]
