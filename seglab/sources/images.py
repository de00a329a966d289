"""Reading image files as undecoded bytes, and recognising masks that seglab itself predicted."""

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
from seglab.io import codecs, geotiffs, tiffs

LARGE_PIXELS = 4096 * 4096
"""A TIFF with more pixels than this is decoded in horizontal strips, to save memory."""
LARGEST_HELD = 2**24
"""A TIFF with more bytes than this stays on disk until its pixels are needed."""
HEADER_BYTES = 4096

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".webp", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".npy"),
    # These have no decoder. They are listed so that they cause an error instead of being skipped.
    *(".avif", ".jp2", ".jxl", ".exr", ".dcm"),
)


class Blob(NamedTuple):
    """The bytes of an encoded image, with the name that error messages use for it."""

    name: str
    data: bytes
    draw: Callable[[], Array] | None = None
    """Returns the pixels of an image with no file. `data` then holds its inputs, for hashing."""
    on_disk: bool = False
    """Whether `data` is only the header of the file at the path `name`."""
    window: Box | None = None
    further: tuple[Blob, ...] = ()
    """The files of the other channels, for an image with one file for each channel."""
    drawn_from: tuple[Blob, ...] = ()
    """The files that a drawn mask is made of, such as its layers."""

    @classmethod
    def of(cls, name: str, values: Array) -> Blob:
        """Wrap an (H, W) or (H, W, C) array so that it can be used in place of a file."""
        return cls(name, f"{values.shape}{values.dtype}".encode() + values.tobytes(), values.copy)

    @classmethod
    def read(cls, path: str | Path) -> Blob:
        """Read an image file's bytes. Of a large TIFF, only the header is read for now."""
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
        return self._replace(window=window)

    def chunks(self) -> Iterator[bytes]:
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
        """Return a path or buffer for tifffile to open, or None if this is not a TIFF."""
        if self.draw or not self.data.startswith(tiffs.MAGIC):
            return None
        return self.name if self.on_disk else io.BytesIO(self.data)

    def header(self) -> geotiffs.Header | None:
        """Return the georeference and nodata value of the file, or None if it is not a TIFF."""
        file = self._replace(draw=None).tiff()
        return None if file is None else geotiffs.read_header(file)

    def misplacement(self, image: Blob) -> str:
        """Describe how a mask's files lie on the map, if not where `image` does. Else return ""."""
        headers = filter(None, map(Blob.header, self.drawn_from or [self]))
        return max((header.difference(image.header()) for header in headers), default="")

    def raster_size(self) -> Size | None:
        """Return (height, width) if this is a TIFF that can be read by region, or else None."""
        files = (each.tiff() for each in (self, *self.further))
        sizes = {None if file is None else tiffs.upright_size(file) for file in files}
        return sizes.pop() if len(sizes) == 1 and not self.window else None

    def large_size(self) -> Size | None:
        """Return (height, width) if this is a TIFF too large to decode at once, or else None."""
        size = self.raster_size() if self.data.startswith(tiffs.MAGIC) else None
        return size if size and size[0] * size[1] > LARGE_PIXELS else None

    def stored_size(self) -> Size | None:
        """Return the size in a TIFF, PNG or JPEG header, before any EXIF rotation."""
        return self.raster_size() or codecs.stated_size(self.data)


def _without_waiting(path: str, flags: int) -> int:
    """Open without blocking, since opening a named pipe would wait for a writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def missing_file(path: object, detail: str = "no such file") -> Fault:
    return Fault("missing file", str(path), detail, "Restore the file, or check dataset.root.")


def unreadable(file: object, reason: object) -> DataError:
    """Return the error for a damaged file, which `dataset.skip_unreadable` may skip."""
    fix = "Replace or remove the file, or skip such files with dataset.skip_unreadable=true."
    return DataError.of(Fault("unreadable", str(file), f"cannot be read: {reason}", fix))


KEYWORD = "seglab-prediction"
# The separator after the keyword is a zero byte in a PNG text chunk, and "=" in a TIFF description.
_MARK = re.compile(KEYWORD.encode() + rb"[\0=]([0-9a-f]{8})")


def prediction_marker(values: Array) -> str:
    """Return the pixel checksum that `seglab predict` stores in a mask to mark it as predicted.

    Once someone corrects the mask, the checksum fails, and the mask counts as ground truth.
    """
    return f"{zlib.crc32(np.ascontiguousarray(values).data):08x}"


def is_prediction(content: bytes, values: Array) -> bool:
    """Whether a mask file was written by `seglab predict` and has not been edited since."""
    mark = _MARK.search(content, 0, HEADER_BYTES)
    return mark is not None and (values.ndim == 3 or mark[1].decode() == prediction_marker(values))
