"""Class weights for the loss: as given, or from how common each class is."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from seglab.core.errors import DataError
from seglab.core.sample import Array, classes_of
from seglab.data.module import DataModule
from seglab.index.class_balance import frequency_weights
from seglab.sources.source import Source
from seglab.training.losses import Loss, WeightedLoss

MASKS_COUNTED = 1000


def class_weights(loss: Loss, data: DataModule) -> Tensor | None:
    """One weight a class, or None where all count alike."""
    if not isinstance(loss, WeightedLoss):
        return None
    if loss.frequency_power is None:
        return None if loss.class_weights is None else torch.tensor(loss.class_weights)
    source = data.source("train")
    if not data.dataset.has_masks:
        labels = [n for index in range(len(source)) for n in classes_of(source.label(index))]
        counts = np.bincount(labels, minlength=data.labels.num_classes)
    else:
        counts = _pixel_counts(source, data.dataset.skip_unreadable)
    return torch.tensor(frequency_weights(counts, loss.frequency_power), dtype=torch.float32)


def _pixel_counts(source: Source, skip_unreadable: bool) -> Array:
    labels = source.labels
    counts = np.zeros(labels.num_classes)
    for index in np.linspace(0, len(source) - 1, min(len(source), MASKS_COUNTED)).round():
        try:
            mask = source.mask(int(index))
        except DataError as error:
            if skip_unreadable and error.is_unreadable:
                continue
            raise
        values = mask[mask != labels.ignore_label]
        if labels.soft:
            counts += (1 - values).sum(), values.sum()
        else:
            counts += np.bincount(values, minlength=labels.num_classes)
    return counts
