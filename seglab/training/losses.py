"""Losses, averaged over labelled pixels or images. With none, they are 0 and still have a gradient.

None indexes by a mask or branches on a value, so that tracing compilers accept them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seglab.data.batching import MaskFormat
from seglab.errors import ConfigError
from seglab.labels import LabelScheme
from seglab.sample import NO_LABEL, Batch

TINY = 1e-12


@dataclass(frozen=True, kw_only=True)
class Loss(ABC):
    """One option of the `loss` group. `Criterion` ties it to a data set."""

    mask_format: MaskFormat = "ssce"

    @abstractmethod
    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        """The loss of a batch. `target` is 0 wherever `valid` is false; `weights` is by class."""

    def check(self, has_masks: bool, labels: LabelScheme | None = None) -> None:
        """Refuse a kind of data, or once they are known the labels, that this loss cannot train."""
        if not has_masks:
            raise ConfigError("loss: this loss needs masks. Use loss=cross_entropy to classify.")

    def outputs(self, labels: LabelScheme) -> int:
        """The number of logit channels that the model needs."""
        return 1 if self.mask_format == "bce" else labels.num_classes


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(Loss):
    """Cross-entropy against class numbers, or against (1 - opacity, opacity) for matting."""

    mask_format: Literal["ssce"] = "ssce"
    class_weights: tuple[float, ...] | None = None
    frequency_power: float | None = None
    label_smoothing: float = 0.0
    dice_weight: float = 0.0

    def __post_init__(self) -> None:
        if self.class_weights is not None and self.frequency_power is not None:
            raise ConfigError("Set class_weights or frequency_power, not both.")
        weights = self.class_weights
        if weights is not None and not (any(weights) and all(0 <= w < torch.inf for w in weights)):
            raise ConfigError(f"class_weights must be 0 or more, and not all 0: {list(weights)}.")
        if not -2 <= (self.frequency_power or 0) <= 0:
            raise ConfigError(
                f"frequency_power must lie between -2 and 0, not {self.frequency_power}; "
                "-0.5 favours rare classes, and -1 makes all classes count alike."
            )
        if not 0 <= self.label_smoothing < 1:
            raise ConfigError(f"label_smoothing must lie in [0, 1), not {self.label_smoothing}.")
        if not self.dice_weight >= 0:
            raise ConfigError(f"dice_weight must be 0 or more, not {self.dice_weight}.")

    def check(self, has_masks: bool, labels: LabelScheme | None = None) -> None:
        if self.dice_weight:
            super().check(has_masks, labels)
        if labels and self.class_weights and len(self.class_weights) != labels.num_classes:
            raise ConfigError(
                f"loss.class_weights has {len(self.class_weights)} numbers, but the data set has "
                f"{labels.num_classes} classes. Give one for each."
            )

    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        if target.is_floating_point():
            truth = _probabilities(target, logits)
            shares = (truth * weights[:, None, None]).sum(1)
        else:
            truth, shares = target, weights[target]
        losses = F.cross_entropy(
            logits, truth, weights, reduction="none", label_smoothing=self.label_smoothing
        )
        loss = (losses * valid).sum() / (shares * valid).sum().clamp(min=TINY)
        if self.dice_weight:
            return loss + self.dice_weight * Dice().compute(logits, target, valid, weights)
        return loss


@dataclass(frozen=True, kw_only=True)
class Dice(Loss):
    """One minus the soft Dice score of the batch, averaged over the classes that it holds."""

    mask_format: Literal["ssce"] = "ssce"
    smooth: float = 1.0

    def __post_init__(self) -> None:
        if not self.smooth >= 0:
            raise ConfigError(f"smooth must be 0 or more, not {self.smooth}.")

    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        truth = _probabilities(target, logits) * valid[:, None]
        predicted = logits.softmax(1) * valid[:, None]
        overlap, area, claimed = (x.sum((0, 2, 3)) for x in (truth * predicted, truth, predicted))
        scores = (2 * overlap + self.smooth) / (area + claimed + self.smooth).clamp(min=TINY)
        present = weights * (area > 0)
        return ((1 - scores) * present).sum() / present.sum().clamp(min=TINY)


@dataclass(frozen=True, kw_only=True)
class BinaryCrossEntropy(Loss):
    """Sigmoid cross-entropy: one logit for two classes, or one independent logit a class."""

    mask_format: Literal["bce", "multilabel_bce"] = "bce"

    def check(self, has_masks: bool, labels: LabelScheme | None = None) -> None:
        super().check(has_masks, labels)
        if labels and self.mask_format == "bce" and labels.num_classes != 2:
            raise ConfigError(
                f"loss=bce is for two classes, but the data set has {labels.num_classes}. "
                "Use loss=multilabel_bce or loss=cross_entropy."
            )

    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none").mean(1)
        return (losses * valid).sum() / valid.float().sum().clamp(min=1)


class Criterion(nn.Module):
    """A loss with its data set's labels and class weights: `criterion(logits, batch)`."""

    weights: Tensor

    def __init__(self, loss: Loss, labels: LabelScheme, weights: Tensor | None = None) -> None:
        super().__init__()
        self.loss = loss
        self.ignore_label = labels.ignore_label
        self.outputs = loss.outputs(labels)
        weights = torch.ones(labels.num_classes) if weights is None else weights.float()
        self.register_buffer("weights", weights)

    def forward(self, logits: Tensor, batch: Batch) -> Tensor:
        if logits.shape[1] != self.outputs:
            raise ConfigError(
                f"model: it gives {logits.shape[1]} logits, but this data set and loss need "
                f"{self.outputs}. Give its constructor a `num_classes` argument; seglab fills it."
            )
        return self.loss.compute(logits.float(), *self._target(batch), self.weights)

    def _target(self, batch: Batch) -> tuple[Tensor, Tensor]:
        target = batch["mask"] if "mask" in batch else batch["label"]
        target = target.float() if target.is_floating_point() else target.long()
        if self.loss.mask_format != "ssce":
            return target, batch["valid_masks"]
        valid = target != (self.ignore_label if "mask" in batch else NO_LABEL)
        return target * valid, valid


def _probabilities(target: Tensor, logits: Tensor) -> Tensor:
    """Class numbers or opacities (N, H, W), as a distribution over the logits' channels."""
    if target.is_floating_point():
        return torch.stack([1 - target, target], dim=1)
    classes = torch.arange(logits.shape[1], device=target.device)
    return (target[:, None] == classes[:, None, None]).to(logits.dtype)
