"""Class numbers as the Cityscapes benchmark numbers them."""

from __future__ import annotations

import numpy as np

from seglab.core.sample import Array
from seglab.datasets.cityscapes import CITYSCAPES, CITYSCAPES_20, CLASSES
from seglab.labels import LabelScheme

VOID = len(CLASSES)
"""Here a prediction of void is one more class, after the benchmark's own."""


def is_cityscapes(labels: LabelScheme) -> bool:
    """Whether these are the benchmark's classes, with or without void before them."""
    return labels.names in (CITYSCAPES.names, CITYSCAPES_20.names)


def label_ids(mask: Array, labels: LabelScheme) -> Array:
    """A mask of class numbers as the label ids that the official evaluator reads."""
    ids = np.array([*(entry.label_id for entry in CLASSES), 0], np.uint8)
    return ids[train_ids(labels)][mask]


def train_ids(labels: LabelScheme) -> Array:
    """The benchmark's train id, or `VOID`, for each value that a mask may hold."""
    table = np.full(max(labels.ignore_label, 255) + 1, VOID, np.uint8)
    table[labels.num_classes - len(CLASSES) : labels.num_classes] = range(len(CLASSES))
    return table
