"""Measures the grain of masks: how far they can be downsampled and still keep their shapes."""

from __future__ import annotations

import itertools
import math

import cv2
import numpy as np

from seglab.core.sample import Array

KEPT_IOU = 0.97
FACTORS = (2, 4, 8, 16, 32, 128)
MAX_MEASURED_SIDE = 2048


def busiest_part(mask: Array, number: int | None) -> tuple[slice, slice]:
    """Return the tile of a large mask with the most edges of class `number`, or of any class."""
    side = MAX_MEASURED_SIDE
    rows, columns = ([slice(at, at + side) for at in range(0, n, side)] for n in mask.shape)

    def edges(part: tuple[slice, slice]) -> int:
        values = mask[part] if number is None else mask[part] == number
        return int(np.count_nonzero(np.diff(values)))

    parts = list(itertools.product(rows, columns))
    return max(parts, key=edges) if len(parts) > 1 else parts[0]


def filled(mask: Array, classes: int) -> Array:
    """If most of a mask is unlabelled, give each pixel the class of the nearest labelled one.

    Strokes then have the grain of the regions that they stand for, and not of thin objects.
    """
    unlabelled = mask >= classes
    if not 0.5 < unlabelled.mean() < 1:
        return mask
    _, nearest = cv2.distanceTransformWithLabels(
        unlabelled.view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return mask[~unlabelled].take(nearest.astype(int) - 1)  # OpenCV numbers the labels row by row.


def downsampling_overlaps(mask: Array, classes: int) -> Array:
    """Measure how well each class of a mask survives being downsampled and upsampled again.

    Return the intersection and the union with the original, in pixels, for each class and each
    downsampling factor in `FACTORS`. The shape is (classes, factors, 2).
    """
    (height, width), overlaps = mask.shape, np.zeros((classes, len(FACTORS), 2), np.int64)
    for number in np.flatnonzero(np.bincount(mask.ravel())[:classes]).tolist():
        original = mask == number
        levels, area = original.view(np.uint8) * 255, np.count_nonzero(original)
        for column, factor in enumerate(FACTORS):
            small = math.ceil(width / factor), math.ceil(height / factor)
            shrunk = cv2.resize(levels, small, interpolation=cv2.INTER_AREA)
            restored = cv2.resize(shrunk, (width, height)) > 127
            both = np.count_nonzero(original & restored)
            overlaps[number, column] = both, area + np.count_nonzero(restored) - both
    return overlaps


def grain(overlaps: Array) -> float:
    """Return the downsampling factor at which the masks' mIoU with the originals falls to 97%.

    `overlaps` is a sum of results of `downsampling_overlaps`. The factor is interpolated linearly.
    """
    intersections, unions = overlaps[overlaps[:, 0, 1] > 0].T
    scores = (intersections / unions).mean(axis=1).tolist() if unions.size else []
    curve = [(1, 1.0), *zip(FACTORS, scores, strict=False)]
    for (finer, above), (coarser, below) in itertools.pairwise(curve):
        if below < KEPT_IOU:
            return round(finer + (above - KEPT_IOU) / (above - below) * (coarser - finer), 1)
    return FACTORS[-1]
