"""Measuring how fine the labelled shapes are, and whether they have a left and a top."""

from __future__ import annotations

import math
from collections.abc import Sequence

import cv2
import numpy as np

from seglab.sample import Array
from seglab.transforms.resample import resize_nearest

KEPT_IOU = 0.97
SHRINKINGS = (2, 4, 8, 16, 32)
GRID = (32, 32)
FEWEST_EXAMPLES = 6
ONE_SIDE, ONE_END = 0.92, 0.8
"""The share of a class that must lie in one half. Traffic alone puts 80% of some on one side."""


def grain(masks: Sequence[Array], classes: int) -> float:
    """The factor by which shrinking and enlarging the masks lowers their mIoU to `KEPT_IOU`."""
    finer, kept_finer = 1, 1.0
    for factor in SHRINKINGS:
        kept = _iou_after_shrinking(masks, classes, factor)
        if kept < KEPT_IOU:
            way = (kept_finer - KEPT_IOU) / (kept_finer - kept)
            return round(finer + way * (factor - finer), 1)
        finer, kept_finer = factor, kept
    return finer


def _iou_after_shrinking(masks: Sequence[Array], classes: int, factor: int) -> float:
    both, either = np.zeros(classes), np.zeros(classes)
    for mask in masks:
        height, width = mask.shape
        small = math.ceil(width / factor), math.ceil(height / factor)
        for number in np.flatnonzero(np.bincount(mask.ravel())[:classes]):
            truth = mask == number
            shrunk = cv2.resize(truth.view(np.uint8) * 255, small, interpolation=cv2.INTER_AREA)
            restored = cv2.resize(shrunk, (width, height)) > 127
            both[number] += np.count_nonzero(truth & restored)
            either[number] += np.count_nonzero(truth | restored)
    return float(np.mean(both[either > 0] / either[either > 0])) if either.any() else 1.0


def one_sided_classes(masks: Sequence[Array], classes: int) -> tuple[bool, bool]:
    """Whether some common class keeps to the left or right, and one to the top or bottom."""
    grids = np.stack([resize_nearest(mask, GRID) for mask in masks])
    across = down = 0.5
    for number in np.unique(grids[grids < classes]):
        places = (grids == number)[(grids == number).any((1, 2))]
        if len(places) >= max(FEWEST_EXAMPLES, len(masks) / 2):
            layout = (places / places.sum((1, 2), keepdims=True)).mean(0)
            left, top = layout[:, : GRID[1] // 2].sum(), layout[: GRID[0] // 2].sum()
            across, down = max(across, left, 1 - left), max(down, top, 1 - top)
    return bool(across >= ONE_SIDE), bool(down >= ONE_END or len(masks) < FEWEST_EXAMPLES)


def lopsidedness(thumbnails: Array, labels: Sequence[object]) -> bool:
    """Whether the pictures of a class tell left from right alike, as letters and X-rays do."""
    leanings = (thumbnails - thumbnails[:, :, ::-1]).reshape(len(thumbnails), -1)
    leanings /= np.linalg.norm(leanings, axis=1, keepdims=True) + 1e-6
    agreeing = []
    for label in set(labels):
        own = leanings[[each == label for each in labels]]
        if len(own) > 1:
            agreeing += list(((own.sum(0) - own) * own).sum(1) > 0)
    return len(agreeing) >= 2 * FEWEST_EXAMPLES and bool(np.mean(agreeing) >= ONE_END)
