"""Albumentations' transforms in a pipeline."""

import os
import pickle
from dataclasses import replace

import numpy as np
import pytest

from seglab.core.errors import ConfigError
from seglab.core.sample import Sample
from seglab.transforms.step import SampleSpec

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
pytest.importorskip("albumentations")


def step(name, **options):
    return {"_target_": f"albumentations.{name}", **options}


ROTATE = step("Rotate", limit=[20, 40], p=1)


@pytest.mark.parametrize(
    "options",
    [
        ROTATE,
        step("Affine", translate_percent=0.2, shear=10, p=1),
        step("PadIfNeeded", min_height=90, min_width=90),
        step("RandomResizedCrop", size=[50, 60], scale=[0.5, 1]),
        step("OneOf", transforms=[step("Transpose"), step("VerticalFlip")], p=1),
        step("Compose", transforms=[step("HorizontalFlip"), step("Compose", transforms=[ROTATE])]),
    ],
    ids=lambda options: options["_target_"],
)
def test_masks_and_maps_follow_and_are_filled(chain, scene, assert_aligned, options):
    pipeline = chain(SampleSpec(extras=(("depth", 1),), masked=True), move=options)
    for seed in range(3):
        assert_aligned(pipeline(scene(), (seed,)))


def test_a_resized_mask_takes_the_pixel_under_each_centre(chain, scene):
    mask = np.random.default_rng(0).integers(0, 5, (60, 84), np.uint8)
    shrink = step("Compose", transforms=[step("Resize", height=20, width=28)])
    result = chain(shrink=shrink)(replace(scene(depth=False), mask=mask))
    assert np.array_equal(result.mask, mask[1::3, 1::3])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_colour_changes_leave_the_mask_and_the_depth_of_the_pixels(chain, photo, dtype):
    sample = Sample("a", photo(dtype=dtype), np.ones((40, 56), np.uint8))
    result = chain(invert=step("InvertImg", p=1))(sample)
    assert np.array_equal(result.image, ~sample.image) and np.array_equal(result.mask, sample.mask)


def test_draws_follow_the_key_and_members_draw_apart(chain, photo):
    flips = step("Compose", transforms=[step("HorizontalFlip"), step("VerticalFlip")])
    pipeline, sample = chain(SampleSpec(), flips=flips), Sample("a", photo())
    first = [pipeline(sample, (seed,)).image.tobytes() for seed in range(24)]
    copy = pickle.loads(pickle.dumps(pipeline))
    assert first[::-1] == [copy(sample, (seed,)).image.tobytes() for seed in range(24)[::-1]]
    assert len(set(first)) == 4


@pytest.mark.parametrize("options", [step("Blur", limit=3), step("Blur", p=3)])
def test_a_wrong_option_is_refused(chain, options):
    with pytest.raises(ConfigError, match="blur"):
        chain(blur=options)
