"""The Lovász-Softmax loss of Berman et al. (2018)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from seglab.labels import LabelScheme
from seglab.training.losses import Loss, check_masks, check_not_matting, probabilities


@dataclass(frozen=True, kw_only=True)
class Lovasz(Loss):
    """A convex stand-in for 1 - IoU of the batch, averaged over the classes that it holds."""

    mask_format: Literal["ssce"] = "ssce"

    def check(self, has_masks: bool, labels: LabelScheme | None = None) -> None:
        check_masks(has_masks)
        check_not_matting(labels)

    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        # Ignored pixels get no error, so they sort last and add nothing.
        truth, predicted = (
            (planes * valid[:, None]).transpose(0, 1).flatten(1)
            for planes in (probabilities(target, logits), logits.softmax(1))
        )
        present = truth.any(1)
        truth, predicted = truth[present], predicted[present]  # Sorting is most of the cost.
        errors, order = (truth - predicted).abs().sort(dim=1, descending=True)
        truth = truth.gather(1, order)
        area = truth.sum(1, keepdim=True)
        jaccard = 1 - (area - truth.cumsum(1)) / (area + (1 - truth).cumsum(1))
        slopes = jaccard.diff(dim=1, prepend=jaccard.new_zeros(len(jaccard), 1))
        return (errors * slopes).sum() / max(len(errors), 1)
