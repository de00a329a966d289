"""Nearest-neighbour upsampling for Cerebras, whose graph format has no such operation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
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
        (images,), size, mode = args, kwargs["size"], kwargs["mode"]
        if mode in ("nearest", "nearest-exact") and images.dim() == 4:
            sides = images.shape[2:] if size else (1, 1)
            factors, rest = np.divmod(size or kwargs["scale_factor"], sides)
            if not rest.any():
                whole = map(int, factors)  # In a simulation, torch's operation is faster.
                return func(images, **kwargs) if images.is_cpu else repeat_pixels(images, *whole)
            mode += " (by a factor that is not whole)"
        raise ConfigError(f"model: Cerebras cannot compile {mode} upsampling. {MODELS_THAT_LOWER}")


def repeat_pixels(images: Tensor, down: int, across: int) -> Tensor:
    """Nearest upsampling of (N, C, H, W) images by integer factors."""
    count, channels, height, width = images.shape
    blocks = images[:, :, :, None, :, None].expand(-1, -1, -1, down, -1, across)
    return blocks.reshape(count, channels, height * down, width * across)
