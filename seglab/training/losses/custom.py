"""Any loss module or function `(logits, target)`, kept clear of what has no label."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from seglab.core.errors import ConfigError
from seglab.training.losses import Loss, probabilities


class LossFunction(nn.Module):
    """`function(logits, target, **options)` as a module, so that tensors follow the device."""

    def __init__(self, function: Callable[..., Tensor], options: Mapping[str, Any]) -> None:
        super().__init__()
        self.function, self.options = function, dict(options)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        options = {
            name: value.to(logits.device) if isinstance(value, Tensor) else value
            for name, value in self.options.items()
        }
        return self.function(logits, target, **options)


@dataclass(frozen=True, kw_only=True)
class CustomLoss(Loss):
    """A loss that was not written for seglab."""

    function: nn.Module
    """Called as `function(logits, target)`."""
    ignore_index: int | None = None
    """The target value that it skips. With None, it is given the labelled pixels only."""
    classes_last: bool = False
    """It takes a row for each pixel, as its weights by class need."""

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
                "loss: it must return a tensor of one number. "
                "If it takes a reduction, set ++loss.reduction=mean."
            )
        return value.reshape(())

    def _labelled(self, logits: Tensor, target: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """The arguments of the call, in which nothing without a label counts."""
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
        return _column(logits, valid), _column(target, valid)


def _rows(planes: Tensor, valid: Tensor) -> Tensor:
    """The valid pixels of (N, C, H, W) as (P, C), and of (N, H, W) as (P,)."""
    return (planes if planes.ndim == valid.ndim else planes.movedim(1, -1))[valid]


def _column(planes: Tensor, valid: Tensor) -> Tensor:
    """The valid pixels as one image, a pixel wide."""
    return _rows(planes, valid).t().contiguous()[None, ..., None]
