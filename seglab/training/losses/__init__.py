"""Losses, averaged over labelled pixels or images. With none, they are 0 and still have a gradient.

None here indexes by a mask or branches on a value, so that tracing compilers accept them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seglab.core.errors import ConfigError
from seglab.core.sample import NO_LABEL, Batch
from seglab.data.batching import BatchFormat, MaskFormat
from seglab.labels import LabelScheme
from seglab.transforms.mixing import SECOND

TINY = 1e-12


@dataclass(frozen=True, kw_only=True)
class Loss(ABC):
    """One option of the `loss` group. `Criterion` ties it to a data set."""

    mask_format: MaskFormat = "ssce"
    """The target: class numbers (`ssce`), 0 or 1 for one logit (`bce`), or one-hot."""
    stride: int | None = None
    """The step between the rows and columns of the mask that are trained on."""

    @abstractmethod
    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        """The loss of a batch. `target` is 0 wherever `valid` is false; `weights` is by class."""

    def compute_multi_label(
        self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor
    ) -> Tensor:
        """The same for images with several classes, whose `target` is 0 or 1 for each."""
        if self.mask_format != "multilabel_bce":
            raise ConfigError(
                "loss: this one takes one class an image. For dataset.multi_label=true, use "
                "loss=cross_entropy, loss=focal or a loss such as torch.nn.BCEWithLogitsLoss. If "
                "yours takes 0 or 1 for each class, add ++loss.mask_format=multilabel_bce."
            )
        return self.compute(logits, target, valid, weights)

    def check(self, has_masks: bool, labels: LabelScheme | None = None) -> None:
        """Refuse a kind of data, or once they are known the labels, that this loss cannot train."""
        if self.stride is not None and self.stride < 1:
            raise ConfigError(f"loss.stride must be 1 or more, not {self.stride}.")
        if self.mask_format == "bce" and not has_masks:
            raise ConfigError(
                "loss: a classifier has a logit for each class, and this loss takes one in all. "
                "Use its multi-class form, or ++loss.mask_format=multilabel_bce."
            )
        if labels:
            BatchFormat(mask_format=self.mask_format).check(labels)

    def outputs(self, labels: LabelScheme) -> int:
        """The number of logit channels that the model needs."""
        return 1 if self.mask_format == "bce" else labels.num_classes

    def module(self) -> nn.Module | None:
        """What holds the loss's own parameters and buffers, if it has any."""
        return None


@dataclass(frozen=True, kw_only=True)
class WeightedLoss(Loss):
    """A loss whose `weights` the user chooses."""

    class_weights: tuple[float, ...] | None = None
    """One number for each class."""
    frequency_power: float | None = None
    """In their place: each class's share of the training data, to this power."""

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

    def check(self, has_masks: bool, labels: LabelScheme | None = None) -> None:
        super().check(has_masks, labels)
        if labels and self.class_weights and len(self.class_weights) != labels.num_classes:
            raise ConfigError(
                f"loss.class_weights has {len(self.class_weights)} numbers, but the data set has "
                f"{labels.num_classes} classes. Give one for each."
            )


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(WeightedLoss):
    """Cross-entropy against class numbers, or against (1 - opacity, opacity) for matting."""

    mask_format: Literal["ssce"] = "ssce"
    label_smoothing: float = 0.0
    """The share of each target that is spread over all classes."""
    dice_weight: float = 0.0
    """This much Dice loss is added."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.label_smoothing < 1:
            raise ConfigError(f"label_smoothing must lie in [0, 1), not {self.label_smoothing}.")
        if not self.dice_weight >= 0:
            raise ConfigError(f"dice_weight must be 0 or more, not {self.dice_weight}.")

    def check(self, has_masks: bool, labels: LabelScheme | None = None) -> None:
        if self.dice_weight:
            check_masks(has_masks)
        super().check(has_masks, labels)

    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        if target.is_floating_point():
            truth = probabilities(target, logits)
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

    def compute_multi_label(
        self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor
    ) -> Tensor:
        smoothed = target + self.label_smoothing * (0.5 - target)
        losses = F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none")
        return mean_over_classes(losses, valid, weights)


@dataclass(frozen=True, kw_only=True)
class Dice(Loss):
    """One minus the soft Dice score of the batch, averaged over the classes that it holds."""

    mask_format: Literal["ssce"] = "ssce"
    smooth: float = 1.0
    """Pixels added to the overlap and to the total of each class."""

    def __post_init__(self) -> None:
        if not self.smooth >= 0:
            raise ConfigError(f"smooth must be 0 or more, not {self.smooth}.")

    def check(self, has_masks: bool, labels: LabelScheme | None = None) -> None:
        check_masks(has_masks)

    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        truth = probabilities(target, logits) * valid[:, None]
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
        if self.mask_format == "bce":
            check_masks(has_masks)
        super().check(has_masks, labels)

    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none").mean(1)
        return (losses * valid).sum() / valid.float().sum().clamp(min=1)


class Criterion(nn.Module):
    """A loss with its data set's labels and class weights: `criterion(logits, batch)`.

    For a mixed batch it is the two targets' losses, each by its share. A loss's own parameters are
    this module's, to be optimised and saved with the model's.
    """

    weights: Tensor

    def __init__(self, loss: Loss, labels: LabelScheme, weights: Tensor | None = None) -> None:
        super().__init__()
        self.loss, self.module = loss, loss.module()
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
        logits = logits.float()
        value = self._against(logits, batch)
        if "share" not in batch:
            return value
        share = batch["share"].mean()
        return share * value + (1 - share) * self._against(logits, batch, SECOND)

    def _against(self, logits: Tensor, batch: Batch, prefix: str = "") -> Tensor:
        """The loss against the targets whose keys start with `prefix`."""
        has_masks, numbers = "mask" in batch, self.loss.mask_format == "ssce"
        target = batch[prefix + ("mask" if has_masks else "label")]
        if not has_masks and target.ndim == 2:
            valid, target = target[:, 0] != NO_LABEL, target.float().clamp(min=0)
            return self.loss.compute_multi_label(logits, target, valid, self.weights)
        target = _sampled(target, logits) if has_masks else target
        target = target.float() if target.is_floating_point() else target.long()
        if has_masks and not numbers:
            valid = _sampled(batch[prefix + "valid_masks"], logits)
        else:
            valid = target != (self.ignore_label if has_masks else NO_LABEL)
            target = target * valid if numbers else probabilities(target, logits)
        return self.loss.compute(logits, target, valid, self.weights)


def _sampled(mask: Tensor, logits: Tensor) -> Tensor:
    """The mask's pixels under the centres of the logits, if those are fewer."""
    for axis in (-2, -1):
        if (have := mask.shape[axis]) != (want := logits.shape[axis]):
            centres = (torch.arange(want, device=mask.device) * 2 + 1) * have // (2 * want)
            mask = mask.index_select(axis, centres)
    return mask


def mean_over_classes(losses: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
    """The mean of (N, K) losses over the valid images, with each class by its weight."""
    shares = valid[:, None] * weights
    return (losses * shares).sum() / shares.sum().clamp(min=TINY)


def check_masks(has_masks: bool) -> None:
    """Refuse classification, for a loss that is about areas."""
    if not has_masks:
        raise ConfigError("loss: this loss needs masks. Use loss=cross_entropy to classify.")


def check_not_matting(labels: LabelScheme | None) -> None:
    """Refuse opacities, for a loss that needs one true class."""
    if labels and labels.soft:
        raise ConfigError("loss: this loss needs classes. Use loss=cross_entropy for matting.")


def probabilities(target: Tensor, logits: Tensor) -> Tensor:
    """Class numbers or opacities, as a distribution over the logits' channels."""
    if target.is_floating_point():
        return torch.stack([1 - target, target], dim=1)
    classes = torch.arange(logits.shape[1], device=target.device)
    return (target[:, None] == classes.view(-1, *[1] * (target.ndim - 1))).to(logits.dtype)
