"""The queries of the dataset index agree with direct computation."""

import cv2
import numpy as np
import pytest
from PIL import Image

from seglab.datasets.folder import Pairs
from seglab.index.dataset_index import DatasetIndex
from seglab.index.labels import LabelStatistics
from seglab.index.metadata_cache import MetadataCache
from seglab.index.pixels import pixel_ranges, pixel_types, robust_range
from seglab.index.records import LEVELS
from seglab.index.statistics import downsampling_overlaps, grain
from seglab.io.cache import Cache


def index_of(dataset):
    return DatasetIndex(dataset.open("train"), MetadataCache(Cache()))


@pytest.mark.parametrize("seed", range(3))
def test_class_counts_of_any_subset_are_those_of_the_encoded_masks(album, seed):
    random = np.random.default_rng(seed)
    for number in range(9):
        values = random.choice([0, 1, 2, 3, 7, 200, 255], random.integers(1, 5))
        album.pair(str(number), mask=random.choice(values, (48, 8)).repeat(8, axis=1))
    label_map = {7: int(random.integers(4)), 200: "ignore"}
    index = index_of(Pairs(root=album.root, classes=4, label_map=label_map))
    positions = random.permutation(9)[:5]
    counts = np.array([np.bincount(index.source.mask(p).ravel(), None, 256) for p in positions])
    found = LabelStatistics(index, positions)
    assert found.class_counts == counts.sum(axis=0)[:4].tolist()
    assert found.samples_by_class == (counts > 0).sum(axis=0)[:4].tolist()
    assert found.ignored_pixels == counts[:, 255].sum()
    assert [index.classes[p] for p in positions] == [tuple(c[:4].nonzero()[0]) for c in counts]


@pytest.mark.parametrize("seed", range(3))
def test_the_range_of_a_subset_is_near_that_of_its_pooled_pixels(album, seed):
    random = np.random.default_rng(seed)
    images = [np.uint16(random.gamma(4, 100 + 40 * n, (96, 128))) for n in range(6)]
    for number, image in enumerate(images):
        image[0, 0] = 60_000
        album.pair(str(number), Image.fromarray(image), np.zeros((96, 128)))
    index = index_of(Pairs(root=album.root, classes=3, channels=1))
    assert (list(pixel_types(index).types), list(pixel_types(index).bands)) == (["uint16"], [1])
    low, high = np.quantile(images[:4], [0.001, 0.999])
    ((least, most),) = pixel_ranges(index, np.arange(4))
    assert least == np.min(images[:4])
    assert most == pytest.approx(high + (high - low) / 2, rel=0.1)


def test_the_range_ignores_hot_pixels_and_keeps_sparse_objects():
    values = np.random.default_rng(0).normal(100, 5, 100_000)
    values[:5], values[5:300] = 65535, 900
    assert 900 <= robust_range(np.quantile(values, [LEVELS]))[1] < 1500
    assert robust_range(np.full((1, len(LEVELS)), 7.0))[1] > 7


def disc(side, centre, radius):
    return cv2.circle(np.zeros((side, side), np.uint8), centre, radius, 1, -1)


def test_the_grain_of_a_mask_grows_with_the_mask():
    small, large = (
        downsampling_overlaps(disc(64 * n, (33 * n, 30 * n), 12 * n), 2) for n in (1, 4)
    )
    assert 2.5 < grain(large) / grain(small) < 6


def test_a_very_large_split_gets_its_pixel_types_from_a_few_images(album, monkeypatch):
    album.pairs(map(str, range(9)))
    for number in (0, 8):  # Of these two, only the last is among the evenly spaced samples.
        album.save(f"images/{number}.png", Image.new("L", (64, 48), 100 + number))
    dataset = Pairs(root=album.root, classes=2)
    assert pixel_types(index_of(dataset).thinned()).bands[1].endswith("0.png")
    monkeypatch.setattr("seglab.index.dataset_index.MAX_COMPARED", 8)
    monkeypatch.setattr("seglab.index.dataset_index.THINNED_SAMPLES", 3)
    thinned = index_of(dataset).thinned()
    assert thinned.source.positions.tolist() == [1, 4, 8]
    assert pixel_types(thinned).bands[1].endswith("8.png")
