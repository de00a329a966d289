"""Small datasets whose shapes are known, and what `check` chooses for them."""

import cv2
import numpy as np
import pytest
from PIL import Image

import seglab


def blob(mask, rng, number=1, centre=None):
    height, width = mask.shape
    x, y = centre or rng.uniform(0.25, 0.75, 2)
    cv2.circle(mask, (int(x * width), int(y * height)), min(mask.shape) // 5, number, -1)


def dots(mask, rng):
    for centre in rng.integers(0, mask.shape[::-1], (600, 2)).tolist():
        cv2.circle(mask, centre, 5, 1, -1)


def hairline(mask, rng):
    ends = rng.uniform(0, 1, (2, 2)) * mask.shape[::-1]
    cv2.line(mask, *map(tuple, ends.astype(int).tolist()), 1, 2)


def stripes(mask, rng):
    mask[:] = (np.arange(len(mask))[:, None] + rng.integers(4)) * 7 // (len(mask) + 4)


def left_and_right(mask, rng):
    for number, column in ((1, 0.25), (3, 0.75)):
        blob(mask, rng, number, (column, rng.uniform(0.3, 0.7)))


SHAPES = {
    "blobs": blob,
    "dots": dots,
    "hairlines": hairline,
    "stripes": stripes,
    "left and right": left_and_right,
}


@pytest.fixture
def drawn(album):
    """Write pairs with these shapes as a split, and give the overrides that read them."""

    def draw(shapes, count=12, size=(160, 200), split="train", seed=0):
        rng = np.random.default_rng(seed)
        for number in range(count):
            SHAPES[shapes](mask := np.zeros(size, np.uint8), rng)
            pixels = np.asarray(album.image(size)) // 2 + (mask[..., None] % 2) * 120
            album.pair(f"{split}/{split}-{number}", Image.fromarray(pixels), mask)
        classes = {"stripes": 7, "left and right": 4}.get(shapes, 2)
        return ["dataset=folder", f"dataset.root={album.root}", f"dataset.classes={classes}"]

    return draw


@pytest.fixture
def chosen():
    """The values that would be chosen, by key."""

    def choose(*overrides):
        report = seglab.check("hardware=cpu", *overrides)
        assert report.ok, repr(report)
        return {key: value for choice in report.choices for key, value in choice.values.items()}

    return choose
