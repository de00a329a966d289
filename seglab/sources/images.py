"""The mark in a mask that seglab has predicted, by which it is never taken for a label unawares."""

from __future__ import annotations

import io
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array, Box, Size
from seglab.io import codecs, tiffs

LARGE_PIXELS = 4096 * 4096
"""A TIFF with more is never decoded in one piece."""
LARGEST_HELD = 2**24
"""A TIFF of more bytes stays on disk until its pixels are asked for."""
HEADER_BYTES = 4096

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".webp", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
    # No decoder takes these. They count as images, to be refused by name and not passed over.
    *(".avif", ".jp2", ".jxl", ".exr", ".dcm"),
)


class Blob(NamedTuple):
    """An encoded image, and what to call it in a message."""

    name: str
    data: bytes
    draw: Callable[[], Array] | None = None
    """Makes pixels that no image file holds. `data` is then all that they are made from."""
    on_disk: bool = False
    """`data` is only the start of the file called `name`."""
    window: Box | None = None
    """The part of the image that is meant, if not all of it."""
    further: tuple[Blob, ...] = ()
    """The files of the image's other channels."""

    @classmethod
    def of(cls, name: str, values: Array) -> Blob:
        """An array, (H, W) or (H, W, C), in place of a file."""
        return cls(name, f"{values.shape}{values.dtype}".encode() + values.tobytes(), values.copy)

    @classmethod
    def read(cls, path: str | Path) -> Blob:
        """The content of a file, or the start of a long TIFF's."""
        try:
            with open(path, "rb", buffering=0, opener=_without_waiting) as file:
                if not stat.S_ISREG((state := os.fstat(file.fileno())).st_mode):
                    raise unreadable(path, "it is a pipe or a device, not a file")
                if state.st_size > LARGEST_HELD:
                    if (header := file.read(HEADER_BYTES)).startswith(tiffs.MAGIC):
                        return cls(str(path), header, on_disk=True)
                    file.seek(0)
                return cls(str(path), file.readall())
        except FileNotFoundError:
            raise DataError.of(missing_file(path)) from None
        except OSError as error:
            raise unreadable(path, error.strerror) from None

    def cut(self, window: Box) -> Blob:
        """The same file, standing for a window of its image."""
        return self._replace(window=window)

    def chunks(self) -> Iterator[bytes]:
        """All of the file's bytes."""
        for other in self.further:
            yield from other.chunks()
        if not self.on_disk:
            yield self.data
            return
        try:
            with Path(self.name).open("rb") as file:
                yield from iter(lambda: file.read(LARGEST_HELD), b"")
        except OSError as error:
            raise unreadable(self.name, error.strerror) from None

    def tiff(self) -> tiffs.File | None:
        """What to open, if this is a TIFF."""
        if self.draw or not self.data.startswith(tiffs.MAGIC):
            return None
        return self.name if self.on_disk else io.BytesIO(self.data)

    def raster_size(self) -> Size | None:
        """The size of an image that can be read by window."""
        files = (each.tiff() for each in (self, *self.further))
        sizes = {None if file is None else tiffs.upright_size(file) for file in files}
        return sizes.pop() if len(sizes) == 1 and not self.window else None

    def large_size(self) -> Size | None:
        """The same, if it must be."""
        size = self.raster_size() if self.data.startswith(tiffs.MAGIC) else None
        return size if size and size[0] * size[1] > LARGE_PIXELS else None

    def stored_size(self) -> Size | None:
        """The size that a TIFF, a PNG or a JPEG states, before any turning."""
        return self.raster_size() or codecs.stated_size(self.data)


def _without_waiting(path: str, flags: int) -> int:
    """A named pipe would not open until somebody wrote to it."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def missing_file(path: object, detail: str = "no such file") -> Fault:
    """The fault of a file that is named somewhere, but is not there."""
    return Fault("missing file", str(path), detail, "Restore the file, or check dataset.root.")


def unreadable(file: object, reason: object) -> DataError:
    """The error for a damaged file: the kind that `skip_unreadable` passes over."""
    fix = "Replace or remove the file, or skip such files with dataset.skip_unreadable=true."
    return DataError.of(Fault("unreadable", str(file), f"cannot be read: {reason}", fix))


KEYWORD = "seglab-prediction"
# A PNG's text chunk parts the keyword from its text with a zero; a TIFF's description, with "=".
_MARK = re.compile(KEYWORD.encode() + rb"[\0=]([0-9a-f]{8})")
SEARCHED_BYTES = 4096


def mark_of(values: Array) -> str:
    """The text of the mark. It is of the values, so a mask that was mended since is a label."""
    return f"{zlib.crc32(np.ascontiguousarray(values).data):08x}"


def is_prediction(content: bytes, values: Array) -> bool:
    """Whether a mask's file has the mark of the values that it holds."""
    found = _MARK.search(content, 0, SEARCHED_BYTES)
    return found is not None and (values.ndim == 3 or found[1].decode() == mark_of(values))
