"""Class weights for the loss: as given, or from how common each class is."""

import torch
from torch import Tensor

from seglab.data.module import DataModule
from seglab.index.labels import LabelStatistics, frequency_weights
from seglab.training.losses import Loss, WeightedLoss


def class_weights(loss: Loss, data: DataModule) -> Tensor | None:
    """The loss's weight for each class, as given or from the class counts of the train split."""
    if not isinstance(loss, WeightedLoss):
        return None
    if loss.frequency_power is None:
        return None if loss.class_weights is None else torch.tensor(loss.class_weights)
    source = data.source("train")
    counts = LabelStatistics(data.splits.index(source), source.positions).class_counts
    return torch.tensor(frequency_weights(counts, loss.frequency_power), dtype=torch.float32)
