"""Finding out before training that a timm network cannot take the images of evaluation."""

from __future__ import annotations

import torch
from torch import nn

from seglab.core.errors import ConfigError
from seglab.core.sample import Size
from seglab.models.adapters import Padded
from seglab.models.creation import first_line


def check_input_size(model: nn.Module, name: str, size: Size | None) -> None:
    """Try a three-channel model on `size`, if timm says that `name` was made for one size only.

    None stands for a segmenter's whole images, which may have any size.
    """
    import timm

    config = timm.get_pretrained_cfg(name.removeprefix("tu-"))
    segments = isinstance(model, Padded)
    if not (config and config.fixed_input_size and (size or segments)):
        return
    try:
        with torch.no_grad():
            for height, width in [size] if size else [(64, 96), (97, 230)]:
                model.eval()(torch.zeros(1, 3, height, width))
    except (AssertionError, RuntimeError, ValueError) as error:
        own = "[{},{}]".format(*config.input_size[1:])
        given = f"images of {size[0]}x{size[1]}" if size else "whole images of any size"
        fix = (
            f"Use model=dinov2 model.encoder={name}, if it is a plain ViT. Otherwise try "
            f"transforms.size={own} tiling=windows."
            if segments
            else f"Set transforms.size={own}. For a plain ViT at any size, use model=dinov2 "
            f"model.encoder={name}."
        )
        raise ConfigError(
            f"model: {name} cannot take {given}: {first_line(error)}\n{fix}"
        ) from None
