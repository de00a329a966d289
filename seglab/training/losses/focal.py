"""The focal loss of Lin et al. (2017), over a softmax or over a sigmoid for each class."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from seglab.core.errors import ConfigError
from seglab.labels import LabelScheme
from seglab.training.losses import TINY, WeightedLoss, check_not_matting, mean_over_classes


@dataclass(frozen=True, kw_only=True)
class Focal(WeightedLoss):
    """Cross-entropy times (1 - p) ** `gamma`, where p is the true class's probability."""

    mask_format: Literal["ssce"] = "ssce"
    gamma: float = 2.0
    """0 gives cross-entropy; more makes what is already right count less."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.gamma >= 0:
            raise ConfigError(f"gamma must be 0 or more, not {self.gamma}.")

    def check(self, has_masks: bool, labels: LabelScheme | None = None) -> None:
        super().check(has_masks, labels)
        check_not_matting(labels)

    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        losses = F.cross_entropy(logits, target, reduction="none")
        shares = weights[target] * valid
        return (self._focused(losses) * shares).sum() / shares.sum().clamp(min=TINY)

    def compute_multi_label(
        self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor
    ) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        return mean_over_classes(self._focused(losses), valid, weights)

    def _focused(self, losses: Tensor) -> Tensor:
        # At 0, a power below 1 has no gradient.
        return (1 - (-losses).exp()).clamp(min=TINY) ** self.gamma * losses
