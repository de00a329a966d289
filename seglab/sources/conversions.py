"""Decoded values in the channels and types that pictures and masks must have."""

from __future__ import annotations

import cv2
import numpy as np

from seglab.errors import DataError, Fault
from seglab.labels import NO_DATA
from seglab.sample import Array
from seglab.sources.images import Blob
from seglab.sources.pixels import (
    Pixels,
)
from seglab.wording import counted

CONVERSIONS = {
    (1, 3): cv2.COLOR_GRAY2RGB,
    (1, 4): cv2.COLOR_GRAY2RGBA,
    (3, 1): cv2.COLOR_RGB2GRAY,
    (3, 4): cv2.COLOR_RGB2RGBA,
    (4, 1): cv2.COLOR_RGBA2GRAY,
    (4, 3): cv2.COLOR_RGBA2RGB,
}


def unsupported(name: str, detail: str, fix: str) -> DataError:
    """The error for a file that is sound, but whose pixels cannot be used."""
    return DataError.of(Fault("unsupported pixels", name, detail, fix))


def shown_values(pixels: Pixels) -> Array:
    """The values as a viewer shows them: through the palette, or inverted."""
    if pixels.palette is None:
        return ~pixels.values if pixels.inverted else pixels.values
    return pixels.palette.take(pixels.values[..., 0], axis=0, mode="clip")


def with_channels(values: Array, channels: int, name: str) -> Array:
    """Grey, RGB or RGBA as another of them."""
    stored = values.shape[2]
    if stored == channels:
        return np.ascontiguousarray(values)
    if stored == 2:
        grey = values[..., :1]
        planes = [grey] * 3 + [values[..., 1:]] if channels == 4 else [grey]
        return with_channels(np.concatenate(planes, axis=2), channels, name)
    if (stored, channels) not in CONVERSIONS:
        detail = f"has {counted(stored, 'channel')}, not {channels}"
        raise unsupported(name, detail, "Set dataset.channels to the number that the files have.")
    if values.dtype not in (np.uint8, np.uint16):
        values = values.astype(np.float32)
    return np.atleast_3d(cv2.cvtColor(values, CONVERSIONS[stored, channels]))


def is_grey(values: Array) -> bool:
    """Whether all bands are alike."""
    return all(np.array_equal(values[..., 0], values[..., c]) for c in range(1, values.shape[2]))


def without_alpha(values: Array, soft: bool) -> Array:
    """The colour channels, or else alpha where that is what holds the mask."""
    colour, alpha = values[..., :-1], values[..., -1:]
    if alpha.min() == np.iinfo(alpha.dtype).max:
        return colour
    return alpha if soft or (colour == colour[0, 0]).all() else colour


def colour_mask(values: Array, blob: Blob) -> Array:
    """A mask of colours, as RGB."""
    if values.dtype != np.uint8:
        fix = "Save colour masks in 8 bits."
        raise unsupported(blob.name, f"its colours are {values.dtype}", fix)
    return with_channels(values, 3, blob.name)


def whole_numbers(values: Array, gaps: Array | None, blob: Blob, soft: bool) -> Array:
    """A mask in a small integer type, with NO_DATA in its gaps."""
    if gaps is not None:
        values = np.where(gaps, NO_DATA, values.astype(np.promote_types(values.dtype, np.int16)))
    if values.dtype in (np.uint8, np.uint16):
        return values
    if soft or not ((values == np.floor(values)) & (np.abs(values) < 2.0**31)).all():
        fix = "Save masks with whole numbers of 8 or 16 bits."
        raise unsupported(blob.name, f"it holds {values.dtype} values that are no labels", fix)
    return values.astype(np.int16 if -(2**15) <= values.min() <= values.max() < 2**15 else np.int32)
