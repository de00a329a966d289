"""Losses, averaged over the labelled pixels or images. A batch with no label has a loss of 0.

Apart from `Lovasz` and `CustomLoss`, none uses boolean indexing or branches on a tensor's value,
so tracing compilers accept them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from seglab.core.errors import ConfigError
from seglab.core.task_kinds import TaskKind
from seglab.core.value_ranges import NonNegative, PositiveInt, Range
from seglab.data.collate import MaskFormat
from seglab.labels import LabelScheme
from seglab.training.stroke_losses import background_loss, pairwise_loss

TINY = 1e-12


@dataclass(frozen=True, kw_only=True)
class Loss(ABC):
    """The base class of losses. Its fields are the `loss.*` config options.

    Subclasses implement `compute`, which the task's `Criterion` calls with the prepared targets.
    """

    mask_format: MaskFormat = "ssce"
    """The target: class indices (`ssce`), 0 or 1 (`bce`), or one-hot (`multilabel_bce`)."""
    stride: PositiveInt | None = None
    """If set, the loss is computed on every `stride`-th row and column of the mask."""
    needs_masks: ClassVar[bool] = False
    """Whether the loss is for segmentation only."""
    takes_opacities: ClassVar[bool] = True
    """Whether the loss accepts matting targets, which are opacities from 0 to 1."""

    @abstractmethod
    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        """Return the scalar loss of a batch.

        `valid` is true at the labelled pixels or images, and `target` is 0 elsewhere. `weights`
        holds one weight for each class.
        """

    def compute_multi_label(
        self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor
    ) -> Tensor:
        """Return a batch's multi-label loss. `target` holds 0 or 1 for each class."""
        if self.mask_format != "multilabel_bce":
            raise ConfigError(
                "loss: this loss takes one class per image. For dataset.multi_label=true, use "
                "loss=cross_entropy, loss=focal or a loss such as torch.nn.BCEWithLogitsLoss. If "
                "yours takes 0 or 1 for each class, add ++loss.mask_format=multilabel_bce."
            )
        return self.compute(logits, target, valid, weights)

    def compute_unlabelled(
        self, logits: Tensor, target: Tensor, valid: Tensor, images: Tensor, background: int
    ) -> Tensor | float:
        """Return what a segmentation loss adds for the unlabelled pixels. Most add nothing."""
        return 0

    def check(self, task: TaskKind, labels: LabelScheme | None = None) -> None:
        """Raise `ConfigError` if this loss does not suit the task, or the labels if given."""
        if self.needs_masks:
            check_masks(task)
        if labels and labels.soft and not self.takes_opacities:
            raise ConfigError("loss: this loss needs classes. Use loss=cross_entropy for matting.")

    def outputs(self, labels: LabelScheme) -> int:
        """Return the number of logit channels that the model needs."""
        return 1 if self.mask_format == "bce" else labels.num_classes

    def module(self) -> nn.Module | None:
        """Return the module that holds the loss's parameters and buffers, if it has any."""
        return None


@dataclass(frozen=True, kw_only=True)
class WeightedLoss(Loss):
    """A loss with configurable class weights."""

    class_weights: tuple[NonNegative, ...] | None = None
    """The weight of each class in the loss, in the order of the class indices."""
    frequency_power: Annotated[float, Range(-2, 0)] | None = None
    """If set, each class's weight is its frequency in the training data to this power."""

    def __post_init__(self) -> None:
        if self.class_weights is not None and self.frequency_power is not None:
            raise ConfigError("Set class_weights or frequency_power, not both.")
        if self.class_weights is not None and not any(self.class_weights):
            raise ConfigError("class_weights must have at least one number above 0.")

    def check(self, task: TaskKind, labels: LabelScheme | None = None) -> None:
        super().check(task, labels)
        if labels and self.class_weights and len(self.class_weights) != labels.num_classes:
            raise ConfigError(
                f"loss.class_weights has {len(self.class_weights)} numbers, but the dataset has "
                f"{labels.num_classes} classes. Give one for each."
            )


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(WeightedLoss):
    """Cross-entropy loss. For matting, an alpha value `a` is the soft target (1 - a, a)."""

    mask_format: Literal["ssce"] = "ssce"
    label_smoothing: Annotated[float, Range(0, 1, exclude_high=True)] = 0.0
    """The fraction of each target that is spread evenly over all classes."""
    dice_weight: NonNegative = 0.0
    """The weight of a Dice loss that is added to the cross-entropy."""
    pairwise_weight: NonNegative | None = None
    """The weight of an added loss that asks nearby pixels of a similar colour for one class."""
    background_weight: NonNegative | None = None
    """The weight of an added loss that pushes unlabelled pixels towards the background."""

    def check(self, task: TaskKind, labels: LabelScheme | None = None) -> None:
        if self.dice_weight or self.pairwise_weight or self.background_weight:
            check_masks(task)
        super().check(task, labels)

    def compute_unlabelled(
        self, logits: Tensor, target: Tensor, valid: Tensor, images: Tensor, background: int
    ) -> Tensor | float:
        loss = self.pairwise_weight * pairwise_loss(logits, images) if self.pairwise_weight else 0
        if self.background_weight:
            strokes = probabilities(target, logits) * valid[:, None]
            loss += self.background_weight * background_loss(logits, images, strokes, background)
        return loss

    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        if target.is_floating_point():
            expected = probabilities(target, logits)
            shares = (expected * weights[:, None, None]).sum(1)
        else:
            expected, shares = target, weights[target]
        losses = F.cross_entropy(
            logits, expected, weights, reduction="none", label_smoothing=self.label_smoothing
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
        return weighted_mean(losses, valid[:, None] * weights)


@dataclass(frozen=True, kw_only=True)
class Dice(Loss):
    """One minus the soft Dice score of the batch, averaged over the classes present."""

    mask_format: Literal["ssce"] = "ssce"
    smooth: NonNegative = 1.0
    """A constant added to the numerator and denominator of each class's Dice score."""
    needs_masks = True

    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        expected = probabilities(target, logits) * valid[:, None]
        predicted = logits.softmax(1) * valid[:, None]
        overlap, area = (expected * predicted).sum((0, 2, 3)), expected.sum((0, 2, 3))
        total = area + predicted.sum((0, 2, 3))
        scores = (2 * overlap + self.smooth) / (total + self.smooth).clamp(min=TINY)
        return weighted_mean(1 - scores, weights * (area > 0))


@dataclass(frozen=True, kw_only=True)
class BinaryCrossEntropy(Loss):
    """Sigmoid cross-entropy: one logit for two classes, or an independent logit per class."""

    mask_format: Literal["bce", "multilabel_bce"] = "bce"

    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none").mean(1)
        return weighted_mean(losses, valid.float())


@dataclass(frozen=True, kw_only=True)
class Focal(WeightedLoss):
    """The focal loss of Lin et al. (2017): cross-entropy that down-weights easy examples."""

    mask_format: Literal["ssce"] = "ssce"
    gamma: NonNegative = 2.0
    """The focusing exponent. 0 gives cross-entropy; higher values down-weight easy examples."""
    takes_opacities = False

    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        losses = F.cross_entropy(logits, target, reduction="none")
        return weighted_mean(self._focused(losses), weights[target] * valid)

    def compute_multi_label(
        self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor
    ) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        return weighted_mean(self._focused(losses), valid[:, None] * weights)

    def _focused(self, losses: Tensor) -> Tensor:
        # The clamp keeps the gradient finite when gamma is below 1.
        return (1 - (-losses).exp()).clamp(min=TINY) ** self.gamma * losses


@dataclass(frozen=True, kw_only=True)
class Lovasz(Loss):
    """The Lovász-Softmax loss of Berman et al. (2018): a convex surrogate for 1 - mean IoU."""

    mask_format: Literal["ssce"] = "ssce"
    takes_opacities = False
    needs_masks = True

    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        # Ignored pixels get no error, so they sort last and add nothing.
        expected, predicted = (
            (planes * valid[:, None]).transpose(0, 1).flatten(1)
            for planes in (probabilities(target, logits), logits.softmax(1))
        )
        present = expected.any(1)
        expected, predicted = expected[present], predicted[present]  # Sorting is most of the cost.
        errors, order = (expected - predicted).abs().sort(dim=1, descending=True)
        expected = expected.gather(1, order)
        area = expected.sum(1, keepdim=True)
        jaccard = 1 - (area - expected.cumsum(1)) / (area + (1 - expected).cumsum(1))
        slopes = jaccard.diff(dim=1, prepend=jaccard.new_zeros(len(jaccard), 1))
        return (errors * slopes).sum() / max(len(errors), 1)


class LossFunction(nn.Module):
    """Wraps a loss function as a module, moving its tensor `options` to the logits' device."""

    def __init__(self, function: Callable[..., Tensor], options: Mapping[str, Any]) -> None:
        super().__init__()
        self.function, self.options = function, dict(options)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        options = tree_map_only(Tensor, lambda tensor: tensor.to(logits.device), self.options)
        return self.function(logits, target, **options)


@dataclass(frozen=True, kw_only=True)
class CustomLoss(Loss):
    """Wraps a third-party loss module or function, and hides unlabelled pixels from it."""

    function: nn.Module
    """The third-party loss, which is called as `function(logits, target)`."""
    ignore_index: int | None = None
    """The target value that the loss ignores. If None, unlabelled pixels are removed first."""
    classes_last: bool = False
    """Whether the loss gets (pixels, classes) tensors, so that class weights broadcast."""

    def module(self) -> nn.Module:
        return self.function

    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor:
        if not valid.any():  # Most losses would divide by zero.
            return logits.sum() * 0
        logits, target = self._labelled(logits, target, valid)
        try:
            value = self.function(logits, target)
        except torch.cuda.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            raise ConfigError(
                f"loss: it fails on logits of shape {list(logits.shape)} and a {target.dtype} "
                f"target of shape {list(target.shape)}: {type(error).__name__}: {error}\n"
                "loss.mask_format chooses the target: ssce for class numbers, bce for 0 or 1 "
                "with one logit, multilabel_bce for one-hot."
            ) from error
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ConfigError(
                "loss: it must return a tensor of one number. Try ++loss.reduction=mean."
            )
        return value.reshape(())

    def _labelled(self, logits: Tensor, target: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits and target with unlabelled pixels removed, or set to `ignore_index`."""
        if valid.ndim == 1:
            return logits[valid], target[valid]
        is_matting = self.mask_format == "ssce" and target.is_floating_point()
        if is_matting:
            target = probabilities(target, logits)
        if self.classes_last:
            return _rows(logits, valid), _rows(target, valid)
        if not (samples := valid.flatten(1).any(1)).all():
            logits, target, valid = logits[samples], target[samples], valid[samples]
        if self.ignore_index is not None and not is_matting:
            labelled = valid if target.ndim == valid.ndim else valid[:, None]
            return logits.contiguous(), target.masked_fill(~labelled, self.ignore_index)
        if valid.all():
            return logits.contiguous(), target  # Many losses call `view`.
        # The labelled pixels become a batch of one image, one pixel wide.
        logits, target = (_rows(x, valid).t().contiguous() for x in (logits, target))
        return logits[None, ..., None], target[None, ..., None]


def _rows(planes: Tensor, valid: Tensor) -> Tensor:
    """Return the valid pixels of (N, C, H, W) as (P, C), and of (N, H, W) as (P,)."""
    return (planes if planes.ndim == valid.ndim else planes.movedim(1, -1))[valid]


def weighted_mean(losses: Tensor, weights: Tensor) -> Tensor:
    return (losses * weights).sum() / weights.sum().clamp(min=TINY)


def check_masks(task: TaskKind) -> None:
    """Raise `ConfigError` unless the task's target is a mask. Call it from `Loss.check`."""
    if task.target != "mask":
        raise ConfigError("loss: this loss needs masks. Use loss=cross_entropy to classify.")


def probabilities(target: Tensor, logits: Tensor) -> Tensor:
    """One-hot encode `target` like `logits`. A matting alpha `a` becomes (1 - a, a)."""
    if target.is_floating_point():
        return torch.stack([1 - target, target], dim=1)
    classes = torch.arange(logits.shape[1], device=target.device)
    return (target[:, None] == classes.view(-1, *[1] * (target.ndim - 1))).to(logits.dtype)
