"""Turn whole masks into strokes, as a person would draw them, and score a naive baseline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

UNLABELLED = 255
STROKES_PER_IMAGE = 3
STROKE_LENGTH = 0.1
"""A short stroke is at most this share of the image's shorter side long."""


def skeletons(mask: Array, classes: int) -> Array:
    """Keep a line along the middle of each region, three pixels wide."""
    strokes = np.full_like(mask, UNLABELLED)
    for number in np.unique(mask[mask < classes]):
        strokes[_widened(_skeleton(mask == number)) & (mask == number)] = number
    return strokes


def short_strokes(masks: Iterable[Array], classes: int) -> Iterator[Array]:
    """Keep three short pieces of each mask's skeletons, of the classes that have fewest so far."""
    rng, drawn = np.random.default_rng(0), Counter[int]()
    for mask in masks:
        strokes, lines = np.full_like(mask, UNLABELLED), skeletons(mask, classes)
        rows, columns = np.indices(mask.shape)
        here = Counter[int]()
        for _ in range(STROKES_PER_IMAGE):
            present = np.unique(lines[lines < classes]).tolist()
            number = min(present, key=lambda each: (here[each], drawn[each], rng.random()))
            row, column = rng.choice(np.argwhere(lines == number))
            near = np.hypot(rows - row, columns - column) <= STROKE_LENGTH * min(mask.shape) / 2
            _, pieces = cv2.connectedComponents((near & (lines == number)).astype(np.uint8))
            strokes[pieces == pieces[row, column]] = number
            here[number] += 1
        drawn += here
        yield strokes


def nearest_mean_colour(
    train: Sequence[tuple[Array, Array]], val: Iterable[tuple[Array, Array]], classes: int
) -> float:
    """Return the mIoU of giving each pixel the class whose strokes' mean colour is nearest."""
    colours = np.concatenate([image[mask < classes] for image, mask in train])
    labels = np.concatenate([mask[mask < classes] for _, mask in train])
    numbers = np.unique(labels).astype(int)
    means = np.array([colours[labels == number].mean(0) for number in numbers])
    counts = np.zeros(classes**2, int)
    for image, mask in val:
        scored = mask < classes
        nearest = ((means**2).sum(1) - image[scored] @ (2 * means.T)).argmin(1)
        counts += np.bincount(mask[scored] * np.int64(classes) + numbers[nearest], None, classes**2)
    matrix = counts.reshape(classes, classes)
    return float(np.mean(matrix.diagonal() / (matrix.sum(0) + matrix.sum(1) - matrix.diagonal())))


def _skeleton(region: Array) -> Array:
    from skimage.morphology import skeletonize

    return skeletonize(np.pad(region, 1))[1:-1, 1:-1]


def _widened(lines: Array) -> Array:
    return cv2.dilate(lines.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0
