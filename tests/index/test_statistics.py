"""The statistics tell when direction matters, and see fine classes and mixed sizes."""

import cv2
import numpy as np
import pytest
from PIL import Image

from seglab.datasets.classification.dataset import ClassificationData
from seglab.datasets.folder import Pairs
from seglab.index import statistics
from seglab.index.dataset_index import DatasetIndex
from seglab.index.metadata_cache import MetadataCache
from seglab.io.cache import Cache

SIDE = 96


def statistics_of(dataset):
    index = DatasetIndex(dataset.open("train"), MetadataCache(Cache()))
    return statistics.dataset_statistics(index)


def strokes(*directions):
    def draw(mask, rng):
        for number, direction in enumerate(directions, start=1):
            centre = rng.integers(16, SIDE - 16, 2)
            ends = [(centre + sign * 14 * np.array(direction)).tolist() for sign in (1, -1)]
            cv2.line(mask, *ends, number, 4)

    return draw


def pair_of_organs(mask, rng):
    for number, column in ((1, 28), (2, 68)):
        cv2.ellipse(
            mask,
            rng.integers([column - 3, 45], [column + 4, 52]).tolist(),
            (13, 30),
            0,
            0,
            360,
            number,
            -1,
        )


def disc_and_dot(mask, rng):
    for number, radius in ((1, 20), (2, 4)):
        cv2.circle(mask, rng.integers(10, SIDE - 10, 2).tolist(), radius, number, -1)


@pytest.mark.parametrize(
    ("draw", "sided", "upright"),
    [
        (disc_and_dot, False, False),
        (strokes((1, 0), (0, 1)), False, True),
        (strokes((1, 1), (1, -1)), True, True),
        (pair_of_organs, True, True),
    ],
)
def test_masks_whose_classes_differ_by_direction(album, draw, sided, upright):
    rng = np.random.default_rng(0)
    for number in range(20):
        draw(mask := np.zeros((SIDE, SIDE), np.uint8), rng)
        pixels = np.asarray(album.image((SIDE, SIDE))) // 6 + np.uint8(mask[..., None] > 0) * 150
        album.pair(str(number), Image.fromarray(pixels), mask)
    found = statistics_of(Pairs(root=album.root, classes=3))
    assert (found.sided, found.upright) == (sided, upright)


@pytest.mark.parametrize(("signs", "sided"), [("<>", True), ("bd", True), ("ox", False)])
def test_classes_of_images_that_differ_by_direction(album, signs, sided):
    rng = np.random.default_rng(0)
    for label, sign in enumerate(signs):
        for number in range(24):
            image = np.asarray(album.image((64, 64))) // 6
            cv2.putText(
                image, sign, rng.integers([2, 40], [30, 60]).tolist(), 0, 1.4, (255,) * 3, 3
            )
            album.save(f"{label}/{number}.png", Image.fromarray(image))
    assert statistics_of(ClassificationData(root=album.root)).sided == sided


@pytest.mark.parametrize("channels", [(), (1,), (3,), (7,)])
def test_a_strokes_contrast_fades_once_the_blur_is_wider_than_its_object(channels):
    image, mask = np.zeros((400, 400, *channels), np.uint16), np.full((400, 400), 255, np.uint8)
    image[:, 196:204], mask[100:300, 200] = 1000, 1
    kept, whole = statistics.stroke_contrasts(image, mask, 2)[1].T
    mean = 8 / 400
    expected = [(min(8 / side, 1) - mean) / (1 - mean) for side in statistics.FACTORS]
    assert kept / whole == pytest.approx(expected, abs=1e-3)


def test_three_images_do_not_show_that_anything_is_harmless(album):
    album.pairs("abc")
    found = statistics_of(Pairs(root=album.root, classes=2))
    assert found.sided and found.upright


def test_a_rare_fine_class_is_measured_however_few_masks_are_affordable(album, monkeypatch):
    monkeypatch.setattr(statistics, "MOST_PIXELS", 4 * 256**2)
    monkeypatch.setattr(statistics, "FEWEST_SAMPLES", 4)
    for number in range(24):
        mask = cv2.circle(np.zeros((256, 256), np.uint8), (100 + number, 128), 80, 1, -1)
        mask[2::40, 2::40] = 2 if number == 13 else mask[2::40, 2::40]
        album.pair(f"{number:02}", Image.fromarray(mask * 100), mask)
    assert statistics_of(Pairs(root=album.root, classes=3)).grain < 2


@pytest.mark.parametrize("grows", [True, False])
def test_objects_that_grow_with_their_images_are_told_from_those_that_do_not(album, grows):
    for number, side in enumerate([48] * 7 + [768]):
        mask = np.zeros((side, side), np.uint8)
        cv2.circle(mask, (side // 2 + number, side // 2), side // 4 if grows else 12, 1, -1)
        album.pair(str(number), Image.fromarray(mask * 100), mask)
    assert statistics_of(Pairs(root=album.root, classes=2)).grows_with_size == grows
