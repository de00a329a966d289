"""Wrappers that give every network the same interface: a batch of images in, logits out."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seglab.core.errors import ConfigError
from seglab.core.sample import Batch
from seglab.models.parameter_groups import parameters_of_part

LOGIT_KEYS = ("logits", "out")
LABEL_ARGUMENTS = ("labels", "targets", "target")


class Outputs(NamedTuple):
    """The result of a model's forward pass in training."""

    logits: Tensor
    """The main head's logits, or an empty tensor if the model returned only a loss."""
    auxiliary: tuple[Tensor, ...] = ()
    """The logits of auxiliary heads, which are used only for the training loss."""
    loss: Tensor | None = None
    """The loss, if the model computes its own."""


def training_outputs(
    model: nn.Module, images: Tensor, targets: Batch | None, stride: int = 1, cached: Any = None
) -> Outputs:
    """Run an `Adapter` for training. Given `targets`, a network may compute its own loss."""
    labels = None if targets is None else targets.get("mask", targets.get("label"))
    return model(images, labels, all_outputs=True, stride=stride, cached=cached)


def read_outputs(result: Any, with_loss: bool) -> Outputs:
    """Extract logits, auxiliary logits and loss from a network's output (tensor, dict or tuple)."""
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
    if heads:
        alike = [x for x in heads if x.dim() == heads[0].dim() and x.shape[1] == heads[0].shape[1]]
        return Outputs(alike[0], tuple(alike[1:]), loss)
    if loss is not None:
        return Outputs(loss.new_empty(0), (), loss)
    found = list(result) if isinstance(result, Mapping) else type(result).__name__
    raise ConfigError(
        f"model: there are no logits in its result, {found}. Return them as a tensor, first "
        "in a tuple or list, or in a dict under 'logits' or 'out'."
    )


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):  # torch 2.4 cannot compile a union here.
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


class Adapter(nn.Module):
    """Wraps a network `net` so that it returns plain logits, whatever its own output format is.

    `head` names the submodules of `net` that form its head, which is not pretrained.
    """

    def __init__(self, net: nn.Module, head: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.net, self.head = net, head
        self.frozen: tuple[str, ...] = ()
        arguments = inspect.signature(net.forward).parameters
        self.label_argument = next((name for name in LABEL_ARGUMENTS if name in arguments), None)

    def forward(
        self,
        images: Tensor,
        labels: Tensor | None = None,
        all_outputs: bool = False,
        stride: int = 1,
        cached: Any = None,
    ) -> Any:
        """Return the logits. With `all_outputs`, also return any auxiliary logits and loss.

        `labels` go to networks that compute their own loss. `stride` is the factor by which
        segmentation logits may be smaller than the images. `cached` goes to a network with a frozen
        ViT branch, and holds that branch's features.
        """
        given = {}
        if labels is not None and self.label_argument is not None:
            given[self.label_argument] = labels if labels.is_floating_point() else labels.long()
        outputs = self._run(images, cached, given, stride, every=all_outputs)
        return outputs if all_outputs else outputs.logits

    def head_parameters(self) -> Iterator[nn.Parameter]:
        for name in self.head:
            yield from self.net.get_submodule(name).parameters()

    def freeze(self, part: str) -> None:
        """Freeze the weights of `part`, which is "encoder" or the name of a submodule."""
        frozen = set(parameters_of_part(self, part))
        for parameter in frozen:
            parameter.requires_grad_(False)
        held = {name: set(module.parameters()) for name, module in self.named_modules()}
        self.frozen = tuple(name for name, each in held.items() if name and each and each <= frozen)
        self.train(self.training)

    def train(self, mode: bool = True) -> Adapter:
        """Set train or eval mode. Frozen modules stay in eval mode, to keep batch norm frozen."""
        super().train(mode)
        for name in self.frozen:
            self.get_submodule(name).eval()
        return self

    def _run(self, images: Tensor, cached: Any, labels: Batch, stride: int, every: bool) -> Outputs:
        inputs = (images,) if cached is None else (images, cached)
        return read_outputs(self.net(*inputs, **labels), with_loss=bool(labels))


class ClassifierAdapter(Adapter):
    """Wraps a classifier, while keeping its state dict keys unchanged (no `net.` prefix)."""

    def state_dict(self, *args: Any, **options: Any) -> Any:
        return self.net.state_dict(*args, **options)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **more: Any) -> None:
        inner = {name: state_dict.pop(name) for name in list(state_dict) if name.startswith(prefix)}
        state_dict.update({f"{prefix}net.{name[len(prefix) :]}": x for name, x in inner.items()})
        super()._load_from_state_dict(state_dict, prefix, *args, **more)


class SegmenterAdapter(Adapter):
    """Gives a segmenter images padded to a `multiple`, and returns logits of the images' size."""

    def __init__(self, net: nn.Module, multiple: int = 32, head: tuple[str, ...] = ()) -> None:
        super().__init__(net, head)
        self.multiple = multiple

    def _run(self, images: Tensor, cached: Any, labels: Batch, stride: int, every: bool) -> Outputs:
        height, width = images.shape[-2:]
        multiple = 1 if labels else self.multiple  # A network's loss would count the padding.
        below, right = ((multiple - side % multiple) % multiple for side in (height, width))
        # During export the sizes are symbolic, and the graph must keep the padding.
        fits = isinstance(below, int) and isinstance(right, int) and below == right == 0
        padded = images if fits else F.pad(images, (0, right, 0, below))
        outputs = super()._run(padded, cached, labels, stride, every)
        if outputs.loss is not None:  # Training then uses only the loss, not the logits.
            return outputs
        if outputs.logits.dim() != 4:
            raise ConfigError(
                f"model: a segmentation model must return logits of shape (N, classes, H, W), "
                f"but {type(self.net).__name__} returned {tuple(outputs.logits.shape)}."
            )
        size = padded.shape[-2:]
        if fits and stride > 1:  # Upsampling to pixels that a strided loss skips is wasted work.
            size = torch.Size(-(-side // stride) for side in size)
        heads = [
            logits if logits.shape[-2:] == size else F.interpolate(logits, size, mode="bilinear")
            for logits in (outputs.logits, *(outputs.auxiliary if every else ()))
        ]
        heads = heads if fits else [logits[..., :height, :width] for logits in heads]
        return Outputs(heads[0], tuple(heads[1:]))
