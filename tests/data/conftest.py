"""Tiny datasets on disk whose pixels say which sample they are."""

import copy
import time
from functools import cache

import numpy as np
import pytest
from PIL import Image

import seglab
from seglab.config.data import build_datamodule
from seglab.io.cache import Cache

SMALL = ("hardware.num_workers=0", "batch_size=2")


@cache
def composed(*overrides):
    """Composing takes most of a test's time, so tests with the same overrides share it."""
    return seglab.compose("dataset.root=ROOT", "cache.dir=CACHE", *overrides)


class Workshop:
    """Writes datasets, and builds data modules on them with a cache of their own."""

    def __init__(self, folder):
        self.root, self.cache = folder / "data", folder / "cache"
        self.modules = []

    def save(self, name, pixels):
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(file)
        return file

    def wait_for_stamps(self):
        """The cache ignores files that were written a moment ago."""
        time.sleep(0.04)

    def write_pairs(self, train=8, val=3, size=(48, 64), classes=3):
        rng = np.random.default_rng(0)
        for split, count in (("train", train), ("val", val)):
            for number in range(count):
                mask = rng.integers(0, classes, size, np.uint8)
                mask[0] = 255
                self.save(f"masks/{split}/{number:02}.png", mask)
                self.save(f"images/{split}/{number:02}.png", rng.integers(0, 256, (*size, 3), "u1"))
        self.wait_for_stamps()
        return ["dataset=folder", f"dataset.classes={classes}", "transforms.size=[48,64]"]

    def write_numbered(self, train=10, val=5):
        """Sample n is of class n, so that a batch's labels are its indices."""
        rng = np.random.default_rng(0)
        for split, count in (("train", train), ("val", val)):
            for number in range(count):
                self.save(f"{split}/{number:02}/a.png", rng.integers(0, 256, (40, 40, 3), "u1"))
        self.wait_for_stamps()
        return ["dataset=classification", "transforms.size=[32,32]"]

    def overrides(self, *overrides):
        return [f"dataset.root={self.root}", f"cache.dir={self.cache}", *SMALL, *overrides]

    def module(self, *overrides, cached=True):
        config = copy.deepcopy(composed(*SMALL, *overrides))
        config.cache.enabled &= cached
        if config.dataset.root == "ROOT":
            config.dataset.root = str(self.root)
        if config.cache.dir == "CACHE":
            config.cache.dir = str(self.cache)
        self.modules.append(build_datamodule(config))
        return self.modules[-1]

    def pairs(self, *overrides, **counts):
        return self.module(*self.write_pairs(**counts), *overrides)

    def numbered(self, *overrides, **counts):
        return self.module(*self.write_numbered(**counts), *overrides)

    def limit(self, more_bytes):
        """The override that leaves room for this much beside what the cache holds now."""
        held = sum(entry.size() for entry in Cache(dir=self.cache).entries())
        return f"cache.max_gb={(held + more_bytes) / 1e9:.9f}"

    def entries(self):
        return sorted(self.cache.rglob("*.sample"))


@pytest.fixture
def shop(tmp_path):
    workshop = Workshop(tmp_path)
    yield workshop
    for module in workshop.modules:
        module.close()


@pytest.fixture(scope="session")
def snapshot():
    """The exact content of every batch, copied as it arrives."""

    def content(batches):
        return [
            {
                key: (value.dtype, value.shape, value.float().numpy().tobytes())
                for key, value in b.items()
            }
            for b in batches
        ]

    return content
