"""Tiny Cerebras runs. No test here creates a backend that could contact a cluster."""

import pytest

DEMO = ["dataset.train_samples=10", "dataset.val_samples=5", "dataset.size=[32,64]"]
UNET = ["model=cerebras_unet", "model.widths=[8,16]", "model.groups=4"]


@pytest.fixture(scope="session")
def small_demo():
    """Overrides for a few small demo images on Cerebras."""
    return ["hardware=cerebras", "hardware.num_workers=0", *DEMO]


@pytest.fixture(scope="session")
def tiny(small_demo):
    """The same, with a tiny model."""
    return [*small_demo, *UNET]
