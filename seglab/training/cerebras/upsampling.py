"""Nearest-neighbour upsampling for Cerebras, whose graph format has no such operation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seglab.core.errors import ConfigError

MODELS_THAT_LOWER = "model=unet, model=cerebras_unet and, to classify, model=timm work."


class RepeatedPixels(TorchFunctionMode):
    """A context that replaces nearest `F.interpolate` with operations that Cerebras compiles.

    Other interpolation modes, and scale factors that are not integers, raise ConfigError.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.interpolate:
            return func(*args, **kwargs)
        (images,) = args
        factors = _integer_factors(images, kwargs)
        # In a simulation, torch's operation gives the same values and is faster.
        return func(images, **kwargs) if images.is_cpu else repeat_pixels(images, *factors)


def repeat_pixels(images: Tensor, down: int, across: int) -> Tensor:
    """Nearest upsampling of (N, C, H, W) images by integer factors."""
    count, channels, height, width = images.shape
    blocks = images[:, :, :, None, :, None].expand(-1, -1, -1, down, -1, across)
    return blocks.reshape(count, channels, height * down, width * across)


def _integer_factors(images: Tensor, options: dict[str, Any]) -> tuple[int, int]:
    kind = f"{options['mode']} upsampling"
    if options["mode"] in ("nearest", "nearest-exact") and images.dim() == 4:
        asked = options["size"] or options["scale_factor"]
        pair = asked if isinstance(asked, tuple | list) else (asked, asked)
        sides = images.shape[2:] if options["size"] else (1, 1)
        down, across = (number / side for number, side in zip(pair, sides, strict=True))
        if down.is_integer() and across.is_integer():
            return int(down), int(across)
        kind += " by a factor that is not whole"
    raise ConfigError(f"model: it uses {kind}, which Cerebras cannot compile. {MODELS_THAT_LOWER}")
