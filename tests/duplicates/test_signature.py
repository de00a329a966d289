"""Signatures of all kinds of images."""

import numpy as np
import pytest

from seglab.duplicates.signature import Signature
from seglab.duplicates.video_frames import find_runs


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 900, 3), (700, 2, 2), (3, 3, 4), (50, 70, 7), (300, 400, 3)]
)
def test_any_image_has_a_small_signature_that_survives_as_bytes(studio, shape, dtype):
    image = studio.rng.integers(0, np.iinfo(dtype).max, shape, dtype=dtype)
    signature = Signature.of(image)
    data = signature.to_bytes()
    restored = Signature.from_bytes(data)
    assert len(data) <= 4200 and restored.to_bytes() == data
    assert (restored.size, restored.perceptual_hash()) == (shape[:2], signature.perceptual_hash())
    assert restored.blank == (shape == (1, 1, 1))


def test_depth_and_further_channels_make_no_difference(searcher, studio):
    image = studio.street()
    deep = image.astype(np.uint16) * 16
    versions = [image, deep, np.dstack([image, image[..., :1]]), np.dstack([deep, deep])]
    assert searcher.groups(versions) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("size", [(5, 9), (333, 517)])
@pytest.mark.parametrize("colour", [(0, 0, 0), (13, 200, 77), (255, 255, 255)])
def test_blank_images_are_linked_to_nothing(searcher, size, colour):
    blank = Signature.of(image := np.full((*size, 3), colour, np.uint8))
    assert blank.blank and not any(blank.perceptual_hash())
    assert searcher.pairs([image] * 12) == find_runs([blank] * 12, [range(12)]) == []
