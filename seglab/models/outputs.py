"""Reading logits and a loss from whatever a network returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from seglab.core.errors import ConfigError
from seglab.core.sample import Batch

LOGIT_KEYS = ("logits", "out")


class Outputs(NamedTuple):
    """The result of a model's forward pass in training."""

    logits: Tensor
    """The main logits. They are empty if the model returned only its loss."""
    auxiliary: tuple[Tensor, ...] = ()
    """The logits of auxiliary heads, which are used only for the training loss."""
    loss: Tensor | None = None
    """The loss, if the model computes its own."""


def training_outputs(
    model: nn.Module, images: Tensor, targets: Batch | None, stride: int = 1
) -> Outputs:
    """Run an adapted model. With `targets`, a model that can compute its own loss does so."""
    labels = None if targets is None else targets.get("mask", targets.get("label"))
    return model(images, labels, all_outputs=True, stride=stride)


def read_outputs(result: Any, with_loss: bool) -> Outputs:
    """Split a tensor, mapping or sequence into logits, auxiliary logits and an optional loss."""
    if isinstance(result, Mapping):
        main = [result[key] for key in LOGIT_KEYS if key in result]
        others = _tensors([value for key, value in result.items() if key != "loss"])
        auxiliary = [value for key, value in result.items() if str(key).startswith("aux")]
        main = main or (others if len(others) == 1 else [])
        tensors = _tensors([main, auxiliary] if main else [])
        losses = [loss.mean() for loss in _tensors(result.get("loss"))]
    else:
        tensors = _tensors(result)
        losses = [tensor for tensor in tensors if tensor.dim() == 0]
    heads = [tensor for tensor in tensors if tensor.dim() > 1]
    loss = losses[0] if with_loss and losses else None
    if not heads:
        if loss is not None:
            return Outputs(loss.new_empty(0), (), loss)
        found = list(result) if isinstance(result, Mapping) else type(result).__name__
        raise ConfigError(
            f"model: there are no logits in its result, {found}. Return them as a tensor, first "
            "in a tuple or list, or in a dict under 'logits' or 'out'."
        )
    logits, *rest = heads
    alike = (x for x in rest if x.dim() == logits.dim() and x.shape[1] == logits.shape[1])
    return Outputs(logits, tuple(alike), loss)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):  # torch 2.4 cannot compile a union here.
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []
