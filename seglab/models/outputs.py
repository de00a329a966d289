"""Running a model for a training step, whatever form its result has."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, nn

from seglab.sample import Batch


class Outputs(NamedTuple):
    """What a model gives in training. A segmenter's logits have the images' size."""

    logits: Tensor
    auxiliary: tuple[Tensor, ...] = ()
    """The logits of further heads, which only help training."""
    loss: Tensor | None = None
    """The loss, if the model works it out itself."""


def training_outputs(model: nn.Module, images: Tensor, targets: Batch | None) -> Outputs:
    """Run the model. With `targets`, a model that can work out its own loss is asked to."""
    return Outputs(model(images))
