"""Decoded pixel values: finding nodata pixels, and scaling any pixel type to uint16."""

import math
from functools import reduce
from typing import Literal, NamedTuple

import cv2
import numpy as np

from seglab.core.errors import ConfigError
from seglab.core.sample import Array

PixelType = Literal["uint8", "uint16", "int8", "int16", "uint32", "int32", "float32"]
Range = tuple[float, float]
"""The (low, high) pixel values in a file that are scaled to black and to white."""
Ranges = Range | tuple[Range, ...]
"""One (low, high) range of pixel values for all channels, or one for each channel."""
ScaleOffset = tuple[tuple[float, float], ...]
"""For each band, the (scale, offset) that turn a stored value into a physical one."""
Ground = Literal["auto", "white", "black"]
"""What transparent pixels become. `auto` is white in an image, and black in a mask."""

UNSCALED = (1.0, 0.0)
PALEST_INK = 0.9
"""A transparent image that is at least this bright all over would not show on white."""
WHITE = 65535
HUGE = 1e38
"""Floats of this magnitude or more are nodata (missing pixels).

GIS tools mark nodata with the largest float32, but the value in a file's tag is often rounded.
"""
ORDINARY_VALUES = (0, 255)
"""Nodata values that real pixels also use. They mark a pixel only if all its bands match."""
VALUES_AT_ONCE = 2**17


class Pixels(NamedTuple):
    """A decoded image file, before its EXIF orientation is applied."""

    values: Array
    """The pixel values, as (H, W) or (H, W, C). With three channels, the order is RGB."""
    palette: Array | None = None
    """For an indexed image, the RGB or RGBA colour of each index."""
    orientation: int = 1
    inverted: bool = False
    """Whether the file specifies that 0 is white."""
    alpha: bool | None = None
    """Whether the file declares its last channel as alpha. If None, 2 or 4 channels imply it."""
    nodata: float | None = None
    """The pixel value that, according to the file's metadata, marks missing data."""
    nodata_mask: Array | None = None
    """(H, W): true where the file's internal mask marks nodata."""
    georeferenced: bool = False
    scale_offset: ScaleOffset | None = None

    @property
    def shown_values(self) -> Array:
        """The values that an image viewer shows, with any palette or inversion applied."""
        if self.palette is None:
            return ~self.values if self.inverted else self.values
        return self.palette.take(self.values[..., 0], axis=0, mode="clip")

    @property
    def ends_in_alpha(self) -> bool:
        """Whether the last channel is real alpha, rather than a data band such as infrared.

        A channel declared as alpha must also be mostly fully opaque or fully transparent, because
        by default GDAL and tifffile declare any fourth band as alpha.
        """
        if not self.alpha:
            return self.alpha is None and self.values.shape[2] in (2, 4)
        last = self.values[..., -1]
        shown = last[last > 0]
        return bool(np.mean(shown == shown.max()) >= 0.5) if shown.size else not last.any()


class TooLargeError(Exception):
    """An image's header declares more pixels than `dataset.max_pixels` allows."""


def check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise TooLargeError(f"is {width}x{height}, over the limit of {max_pixels:,} pixels")


def grey_ramp(levels: int) -> Array:
    """Return an RGB palette of `levels` even greys, for images of fewer than 8 bits."""
    return np.repeat(np.linspace(0, 255, levels).astype(np.uint8)[:, None], 3, axis=1)


def type_of(values: Array) -> str:
    """Return the name of an array's dtype as a `PixelType`. All floats count as `float32`."""
    kind = values.dtype
    if kind == np.uint8:  # NumPy is slow to name a type.
        return "uint8"
    return "float32" if kind.kind == "f" else kind.name.replace("64", "32")


def same_units(first: str, second: str) -> bool:
    """Whether raw values of two dtypes are comparable: same dtype, or both non-uint8 integers."""
    return first == second or not {first, second} & {"uint8", "float32"}


def flattened(values: Array, ground: Ground) -> Array:
    """Lay an image whose last channel is alpha on a plain ground, as a viewer does.

    `auto` is white, unless the image would not show on it. The alpha channel is kept.
    """
    alpha, white = values[..., -1], np.iinfo(values.dtype).max
    if alpha.min() == white:
        return values
    opacity = cv2.merge([alpha] * values.shape[2])
    result = cv2.bitwise_not(cv2.multiply(~values, opacity, scale=1 / white))
    is_pale = ground == "auto" and alpha.any() and result[..., :-1].min() >= PALEST_INK * white
    if ground == "black" or is_pale:
        result = cv2.multiply(values, opacity, scale=1 / white)
    result[..., -1] = alpha
    return result


def in_units(values: Array, declared: ScaleOffset | None, wanted: ScaleOffset) -> Array:
    """Convert stored values to those that a file with the scale and offset `wanted` would store.

    GDAL declares nothing for a scale of 1 and an offset of 0. Where the others have another
    scale, a file that declares nothing has lost its tags, and is left as it is.
    """
    if declared is None and all(scale == 1 for scale, _ in wanted):
        declared = (UNSCALED,) * len(wanted)
    if declared is None or declared == wanted:
        return values
    scale, offset = np.resize(declared, (values.shape[2], 2)).T
    unit, zero = np.resize(wanted, (values.shape[2], 2)).T
    return values * (scale / unit).astype(np.float32) + ((offset - zero) / unit).astype(np.float32)


def find_nodata(values: Array, *marks: float | None) -> Array | None:
    """Return an (H, W) mask of an image's missing (nodata) pixels, or None if there are none.

    These are NaN, at least 1e38 in magnitude, or equal to one of the nodata values `marks`.
    """
    is_float = values.dtype.kind == "f"
    found: list[tuple[np.ufunc, Array]] = []
    if is_float:
        found.append((np.logical_or, ~(np.abs(values) < np.float32(HUGE))))
    for mark in {mark for mark in marks if mark is not None and abs(mark) < HUGE}:
        join = np.logical_and if mark in ORDINARY_VALUES else np.logical_or
        found.append((join, values == (values.dtype.type(mark) if is_float else mark)))
    # Joining the bands one at a time is much faster than NumPy's reduction over a short axis.
    return mask_union(*(reduce(join, np.moveaxis(m, 2, 0)) for join, m in found if m.any()))


def mask_union(*masks: Array | None) -> Array | None:
    """Return the union of boolean masks, or None if no pixel is true in any of them."""
    marked = [each for each in masks if each is not None and each.any()]
    return np.logical_or.reduce(marked) if marked else None


def check_ranges(ranges: Ranges | None) -> None:
    pairs = np.reshape((0, WHITE) if ranges is None else ranges, (-1, 2))
    if not (len(pairs) and all(-HUGE < low < high < HUGE for low, high in pairs)):
        raise ConfigError(
            "pixel_range must be [LOW,HIGH] with LOW below HIGH, or such a pair for each channel."
        )


def low_and_gain(ranges: Ranges) -> tuple[Array, Array]:
    """Return float32 `low` and `gain`, so that `(value - low) * gain` maps a range to 0-65535."""
    low, high = np.reshape(ranges, (-1, 2)).astype(np.float64).T
    return low.astype(np.float32), (WHITE / (high - low)).astype(np.float32)


def scale_to_uint16(values: Array, ranges: Ranges, nodata_mask: Array | None = None) -> Array:
    """Scale (H, W, C) values linearly from `ranges` to 0-65535, and clip. Nodata becomes 0."""
    low, gain = low_and_gain(ranges)
    if len(low) not in (1, values.shape[2]):
        raise ConfigError(
            f"dataset.pixel_range has {len(low)} pairs, but dataset.channels is "
            f"{values.shape[2]}. Give one pair, or one for each channel."
        )
    levels = np.empty(values.shape, np.uint16)
    rows = math.ceil(VALUES_AT_ONCE / math.prod(values.shape[1:]))
    # Expanded to a whole row, because NumPy does not vectorise broadcasts over a few channels.
    low, gain = (np.broadcast_to(each, values.shape[1:]).copy() for each in (low, gain))
    for top in range(0, len(values), rows):
        with np.errstate(over="ignore", invalid="ignore"):
            strip = np.array(values[top : top + rows], np.float32)
            strip -= low
            strip *= gain
        if values.dtype.kind == "f":
            strip[np.isnan(strip)] = 0
        levels[top : top + rows] = np.rint(strip.clip(0, WHITE, out=strip), out=strip)
    if nodata_mask is not None:
        levels[nodata_mask] = 0
    return levels


def convert_range(levels: Array, old: Ranges | None, new: Ranges | None) -> Array:
    """Rescale a uint16 image that was scaled from pixel range `old`, as if `new` had been used.

    A range is the (low, high) file values that map to 0 and 65535. None stands for (0, 65535).
    """
    if old == new or levels.dtype != np.uint16:
        return levels
    low, gain = low_and_gain(old or (0, WHITE))
    ends = (np.reshape(new or (0, WHITE), (-1, 2)) - low[:, None]) * gain[:, None]
    return scale_to_uint16(levels, tuple((first, last) for first, last in ends))
