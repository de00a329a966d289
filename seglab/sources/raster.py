"""An image that is too large for memory, and is read from its file in horizontal strips."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from seglab.core.sample import Array, Box, Size

ROWS_AT_ONCE = 512
ALL = slice(None)
STRIPS_HELD = 3
"""Enough decoded strips for a row of overlapping inference windows, so each is decoded once."""


def strips(size: Size) -> list[Box]:
    tops = range(0, size[0], ROWS_AT_ONCE)
    return [Box(top, 0, min(ROWS_AT_ONCE, size[0] - top), size[1]) for top in tops]


class Raster:
    """A large (H, W, C) image on disk. Slicing reads only those rows; `np.asarray` reads all."""

    ndim = 3

    def __init__(self, read: Callable[[Box], Array], size: Size) -> None:
        self._read, self._boxes = read, strips(size)
        self._held: dict[int, Array] = {}
        first = self._strip(0)
        self.shape, self.dtype, self.itemsize = (*size, first.shape[2]), first.dtype, first.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._part(np.arange(len(self)), slice(None)), dtype)

    def __getitem__(self, key: Any) -> Any:
        given: list[Any] = list(key) if isinstance(key, tuple) else [key]
        rows, columns, channels, *_ = [*given, ALL, ALL]
        if not (isinstance(columns, slice) and isinstance(channels, slice)) or rows is ...:
            return np.asarray(self)[key]
        axes = zip((rows, columns, channels), self.shape, strict=True)
        if all(isinstance(part, slice) and range(n)[part] == range(n) for part, n in axes):
            return self
        numbers = np.arange(len(self))[rows]
        part = self._part(numbers.ravel(), columns)[:, :, channels]
        return part.reshape(*numbers.shape, *part.shape[1:])

    def _part(self, rows: Array, columns: slice) -> Array:
        width = len(range(self.shape[1])[columns])
        part = np.empty((len(rows), width, self.shape[2]), self.dtype)
        numbers, within = np.divmod(rows, ROWS_AT_ONCE)
        for number in np.unique(numbers).tolist():
            wanted = numbers == number
            part[wanted] = self._strip(number)[within[wanted], columns]
        return part

    def _strip(self, number: int) -> Array:
        if number not in self._held:
            if len(self._held) == STRIPS_HELD:
                del self._held[next(iter(self._held))]
            self._held[number] = self._read(self._boxes[number])
        return self._held[number]


def resized(levels: Array | Raster, size: Size) -> Raster:
    """Return a lazily resized image, using bilinear interpolation with antialiasing."""
    height, width, channels = levels.shape
    stretch = height / size[0]

    def read(box: Box) -> Array:
        result = np.empty((*box.size, channels), levels.dtype)
        count = max(int(ROWS_AT_ONCE / 2 / stretch), 1)
        for first in range(0, box.height, count):
            rows = result[first : first + count]
            top, bottom = ((box.top + at) * stretch for at in (first, first + len(rows)))
            start = max(int(top - stretch) - 2, 0)
            source = np.asarray(levels[start : int(bottom + stretch) + 3])
            shown = (0, top - start, width, min(bottom - start, len(source)))
            for channel in range(channels):
                plane = Image.fromarray(source[..., channel].astype(np.float32))
                plane = plane.resize((size[1], len(rows)), Image.Resampling.BILINEAR, shown)
                rows[..., channel] = np.rint(np.asarray(plane))
        return result

    return Raster(read, size)
