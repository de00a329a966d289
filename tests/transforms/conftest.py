"""Pipelines and samples for the tests of transforms."""

from functools import cache

import cv2
import numpy as np
import pytest

import seglab
from seglab.config.data import build_datamodule
from seglab.config.transforms import build_transform
from seglab.core.sample import Sample
from seglab.transforms.pipeline import Pipeline
from seglab.transforms.step import SampleSpec


@pytest.fixture(scope="session")
def pipelines():
    """The pipeline that some overrides give, with a 32 x 48 size unless they set one."""

    @cache
    def build(*overrides):
        config = seglab.compose("dataset.suggested.size=[32,48]", *overrides, config_name="data")
        return build_datamodule(config).pipelines

    return build


@pytest.fixture(scope="session")
def chain():
    """A pipeline of transforms given as `name={parameters}`, which leaves integers as they are."""

    def build(spec=None, **steps):
        spec = spec or SampleSpec(masked=True)
        built = [
            (name, build_transform(name, given, name, spec, {})) for name, given in steps.items()
        ]
        return Pipeline(tuple(built), spec, finalises=False)

    return build


@pytest.fixture(scope="session")
def photo():
    """A read-only image with smooth shapes and some grain."""

    def make(height=40, width=56, channels=3, dtype=np.uint8, seed=0):
        rng = np.random.default_rng(seed)
        shapes = cv2.resize(rng.random((5, 6, channels)), (width, height))
        values = 0.85 * shapes.reshape(height, width, -1) + 0.1 * rng.random(
            (height, width, channels)
        )
        image = (values * np.iinfo(dtype).max).astype(dtype)
        image.flags.writeable = False
        return image

    return make


@pytest.fixture(scope="session")
def scene():
    """Blocks of classes 1 to 5. The image and a depth map both show 40 times the class."""

    def make(height=60, width=84, seed=0, depth=True):
        blocks = np.random.default_rng(seed).integers(1, 6, (height // 12 + 1, width // 12 + 1))
        mask = blocks.repeat(12, 0).repeat(12, 1)[:height, :width].astype(np.uint8)
        image = np.dstack([mask * 40] * 3)
        extras = {"depth": image[..., :1].astype(np.uint16)} if depth else {}
        for array in (image, mask, *extras.values()):
            array.flags.writeable = False
        return Sample("scene", image, mask, extras=extras)

    return make


@pytest.fixture(scope="session")
def assert_aligned():
    """Check a transformed scene wherever a pixel is well inside one label."""

    def check(sample, margin=2, image=True):
        assert set(np.unique(sample.mask)) <= {1, 2, 3, 4, 5, 255}
        kernel = np.ones((2 * margin + 1,) * 2, np.uint8)
        inside = cv2.erode(sample.mask, kernel) == cv2.dilate(sample.mask, kernel)
        if margin:
            inside[:margin] = inside[-margin:] = inside[:, :margin] = inside[:, -margin:] = False
        expected = np.where(sample.mask == 255, 0, sample.mask * 40)
        for layer in [sample.image] * image + list(sample.extras.values()):
            assert layer.shape[:2] == sample.mask.shape
            assert np.abs(layer[..., 0].astype(int) - expected)[inside].max(initial=0) < 20

    return check
