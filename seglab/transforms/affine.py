"""Per-channel `image * scale + offset`, the operation that every normalisation reduces to."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import DTypeLike

from seglab.core.sample import Array

SIXTEEN_BIT_GAIN = 255 / 65535
STRIP_BYTES = 640 * 1024
"""Images are normalised in strips of rows of this size, so all three passes hit the CPU cache."""


@dataclass(frozen=True)
class ChannelAffine:
    """A per-channel normalisation, `image * scale + offset`, computed in float32.

    `scale` is for 8-bit images. Other dtypes multiply it by `uint16_gain` or `float_gain`.
    """

    scale: tuple[float, ...]
    offset: tuple[float, ...]
    uint16_gain: float = 1.0
    float_gain: float = 1.0

    @classmethod
    def shift(cls, channels: int, offset: float = 0.0) -> ChannelAffine:
        return cls((1.0,) * channels, (offset,) * channels)

    def for_dtype(self, dtype: DTypeLike) -> ChannelAffine:
        """The same normalisation, with the `scale` that an image of this dtype needs."""
        kind = np.dtype(dtype)
        gain = self.float_gain if kind.kind == "f" else self.uint16_gain if kind == "u2" else 1.0
        return ChannelAffine(tuple(scale * gain for scale in self.scale), self.offset)

    def then(self, following: ChannelAffine) -> ChannelAffine:
        """Return one normalisation equivalent to applying this one and then `following`."""
        second = following.for_dtype(np.float32)
        scale = np.multiply(self.scale, second.scale)
        offset = np.multiply(self.offset, second.scale) + second.offset
        return replace(self, scale=tuple(scale.tolist()), offset=tuple(offset.tolist()))

    def __call__(self, image: Array) -> Array:
        result = np.empty(image.shape, np.float32)
        self.write(image, result)
        return result

    def write(self, image: Array, out: Array) -> None:
        """Write the normalised image to `out`, a float32 (H, W, C) array with contiguous rows."""
        scale, offset = _rows(self, image.dtype, image.shape[1])
        rows = max(STRIP_BYTES // out[0].nbytes, 1)
        for top in range(0, len(out), rows):
            strip = out[top : top + rows]
            np.copyto(strip, image[top : top + rows])
            torch.from_numpy(strip).view(len(strip), -1).mul_(scale).add_(offset)

    def undo(self, image: Array) -> Array:
        """Invert the normalisation, giving floats on the scale of 0 to 255."""
        return (image - np.array(self.offset, np.float32)) / np.array(self.scale, np.float32)


@lru_cache(maxsize=32)
def _rows(affine: ChannelAffine, dtype: np.dtype, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Repeat the scale and offset along an image row, as broadcasting over 3 channels is slow."""
    exact = affine.for_dtype(dtype)
    scale, offset = np.tile(np.array([exact.scale, exact.offset], np.float32), width)
    return torch.from_numpy(scale), torch.from_numpy(offset)
