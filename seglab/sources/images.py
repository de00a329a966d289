"""The one place that turns a file's bytes into a picture, a mask or a dense map."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from seglab.errors import DataError, Fault
from seglab.labels import LabelScheme
from seglab.sample import Array
from seglab.sources import codecs
from seglab.wording import counted

MAX_PIXELS = 1_000_000_000

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".webp", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
    # No decoder takes these. They count as pictures, to be refused by name and not passed over.
    *(".avif", ".heic", ".heif", ".jp2", ".jxl", ".exr", ".dcm"),
)

UPRIGHT: dict[int, Callable[[Array], Array]] = {
    2: np.fliplr,
    3: lambda values: np.rot90(values, 2),
    4: np.flipud,
    5: lambda values: values.swapaxes(0, 1),
    6: lambda values: np.rot90(values, -1),
    7: lambda values: np.rot90(values, 2).swapaxes(0, 1),
    8: np.rot90,
}

CONVERSIONS = {
    (1, 3): cv2.COLOR_GRAY2RGB,
    (1, 4): cv2.COLOR_GRAY2RGBA,
    (3, 1): cv2.COLOR_RGB2GRAY,
    (3, 4): cv2.COLOR_RGB2RGBA,
    (4, 1): cv2.COLOR_RGBA2GRAY,
    (4, 3): cv2.COLOR_RGBA2RGB,
}


class Blob(NamedTuple):
    """An encoded picture, and what to call it in a message."""

    name: str
    data: bytes
    draw: Callable[[], Array] | None = None
    """Makes pixels that no picture file holds. `data` is then all that they are made from."""

    @classmethod
    def of(cls, name: str, values: Array) -> Blob:
        """An array, (H, W) or (H, W, C), in place of a file."""
        return cls(name, f"{values.shape}{values.dtype}".encode() + values.tobytes(), values.copy)

    @classmethod
    def read(cls, path: str | Path) -> Blob:
        """The content of a file."""
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more)
                return cls(str(path), file.readall())
        except FileNotFoundError:
            raise DataError.of(missing_file(path)) from None
        except OSError as error:
            raise unreadable(path, error.strerror) from None


def missing_file(path: object, detail: str = "no such file") -> Fault:
    """The fault of a file that is named somewhere, but is not there."""
    return Fault("missing file", str(path), detail, "Restore the file, or check dataset.root.")


def unreadable(file: object, reason: object) -> DataError:
    """The error for a damaged file: the kind that `skip_unreadable` passes over."""
    fix = "Replace or remove the file, or skip such files with dataset.skip_unreadable=true."
    return DataError.of(Fault("unreadable", str(file), f"cannot be read: {reason}", fix))


@dataclass(frozen=True)
class Decoder:
    """Decodes without losing a bit of depth. Every failure is a DataError that names the file."""

    exif_orientation: bool = True
    max_pixels: int = MAX_PIXELS

    def image(self, blob: Blob, channels: int) -> Array:
        """A picture as (H, W, channels), uint8 or uint16."""
        values = _colours(self._decode(blob))
        if values.dtype not in (np.uint8, np.uint16):
            fix = "Save pictures with unsigned whole numbers of 8 or 16 bits."
            raise _unsupported(blob, f"its pixels are {values.dtype}", fix)
        return _with_channels(values, channels, blob)

    def dense_map(self, blob: Blob, channels: int) -> Array:
        """A further input such as depth, as (H, W, channels): uint8, uint16 or float32."""
        values = _colours(self._decode(blob))
        if values.dtype not in (np.uint8, np.uint16):
            values = values.astype(np.float32)
            if not np.isfinite(values).all():
                raise _unsupported(blob, "it holds NaN or infinity", "Fill the gaps with a number.")
        return _with_channels(values, channels, blob)

    def mask(self, blob: Blob, labels: LabelScheme) -> Array:
        """A mask as stored: (H, W) values, or (H, W, 3) where it is, or should be, in colour."""
        pixels = self._decode(blob)
        if labels.stored_colours:
            return _colour_mask(_colours(pixels), blob)
        values = _colours(pixels) if labels.soft else pixels.values
        if values.shape[2] in (2, 4) and values.dtype.kind == "u":
            values = _without_alpha(values, labels.soft)
        if values.shape[2] > 1 and not _is_grey(values):
            return _colour_mask(values, blob)
        return _whole_numbers(np.ascontiguousarray(values[..., 0]), blob, labels.soft)

    def bands(self, blob: Blob) -> Array:
        """Every band as stored, (H, W, C)."""
        return self._decode(blob).values

    def palette(self, blob: Blob) -> Array | None:
        """The colour of each index, if the file is a PNG or a GIF of indices."""
        is_indexed = blob.data.startswith(b"GIF") or blob.data[1:4] + blob.data[25:26] == b"PNG\3"
        return self._decode(blob).palette if is_indexed else None

    def is_turned(self, blob: Blob) -> bool:
        """Whether the file asks to be shown turned or mirrored."""
        return self._decode(blob).orientation in UPRIGHT

    def _decode(self, blob: Blob) -> codecs.Pixels:
        if blob.draw is not None:
            return codecs.Pixels(np.atleast_3d(np.ascontiguousarray(blob.draw())), None, 1)
        try:
            values, palette, orientation = codecs.decode(blob.data, self.max_pixels)
        except codecs.TooLargeError as error:
            detail = "is {}x{}, over the limit of {:,} pixels".format(*error.args, self.max_pixels)
            fix = "Cut the picture into tiles, or raise dataset.max_pixels."
            raise DataError.of(Fault("too large", blob.name, detail, fix)) from None
        except Exception as error:  # Five libraries, each with its own kinds of error.
            raise unreadable(blob.name, str(error) or type(error).__name__) from None
        if not values.size:
            raise unreadable(blob.name, "it has no pixels")
        if self.exif_orientation and orientation in UPRIGHT:
            values = UPRIGHT[orientation](values)
        return codecs.Pixels(np.atleast_3d(np.ascontiguousarray(values)), palette, orientation)


def _unsupported(blob: Blob, detail: str, fix: str) -> DataError:
    return DataError.of(Fault("unsupported pixels", blob.name, detail, fix))


def _colours(pixels: codecs.Pixels) -> Array:
    if pixels.palette is None:
        return pixels.values
    return pixels.palette.take(pixels.values[..., 0], axis=0, mode="clip")


def _with_channels(values: Array, channels: int, blob: Blob) -> Array:
    stored = values.shape[2]
    if stored == channels:
        return values
    if stored == 2:
        grey = values[..., :1]
        planes = [grey] * 3 + [values[..., 1:]] if channels == 4 else [grey]
        return _with_channels(np.concatenate(planes, axis=2), channels, blob)
    if (stored, channels) not in CONVERSIONS:
        detail = f"has {counted(stored, 'channel')}, not {channels}"
        raise _unsupported(blob, detail, "Set dataset.channels to the number that the files have.")
    return np.atleast_3d(cv2.cvtColor(values, CONVERSIONS[stored, channels]))


def _is_grey(values: Array) -> bool:
    return all(np.array_equal(values[..., 0], values[..., c]) for c in range(1, values.shape[2]))


def _without_alpha(values: Array, soft: bool) -> Array:
    """The colour channels, or else alpha where that is what holds the mask."""
    colour, alpha = values[..., :-1], values[..., -1:]
    if alpha.min() == np.iinfo(alpha.dtype).max:
        return colour
    return alpha if soft or (colour == colour[0, 0]).all() else colour


def _colour_mask(values: Array, blob: Blob) -> Array:
    if values.dtype != np.uint8:
        raise _unsupported(blob, f"its colours are {values.dtype}", "Save colour masks in 8 bits.")
    return _with_channels(values, 3, blob)


def _whole_numbers(values: Array, blob: Blob, soft: bool) -> Array:
    if values.dtype in (np.uint8, np.uint16):
        return values
    if soft or not ((values == np.floor(values)) & (np.abs(values) < 2.0**31)).all():
        fix = "Save masks with whole numbers of 8 or 16 bits."
        raise _unsupported(blob, f"it holds {values.dtype} values that are no labels", fix)
    return values.astype(np.int32)
