"""A picture that is too large to hold, and is read from its file a strip at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from seglab.sample import Array, Box, Size

ROWS_AT_ONCE = 512
STRIPS_HELD = 3
"""Enough for a row of overlapping windows, so that each strip is decoded once."""


def strips(size: Size) -> list[Box]:
    """A picture's rows in groups, from the top."""
    tops = range(0, size[0], ROWS_AT_ONCE)
    return [Box(top, 0, min(ROWS_AT_ONCE, size[0] - top), size[1]) for top in tops]


class Raster:
    """Stands for an (H, W, C) array. Indexing reads a part, and `np.asarray` all of it."""

    ndim = 3

    def __init__(self, read: Callable[[Box], Array], size: Size) -> None:
        self._read, self._boxes = read, strips(size)
        self._held: dict[int, Array] = {}
        first = self._strip(0)
        self.shape, self.dtype = (*size, first.shape[2]), first.dtype
        self.itemsize = first.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._part(range(len(self)), slice(None)), dtype)

    def __getitem__(self, key: Any) -> Any:
        rows, columns, *rest = (*key, slice(None)) if isinstance(key, tuple) else (key, slice(None))
        if not (isinstance(rows, slice) and isinstance(columns, slice)):
            return np.asarray(self)[key]
        down, across = range(self.shape[0])[rows], range(self.shape[1])[columns]
        if down.step < 0:
            return np.asarray(self)[key]
        channels = rest[0] if rest else slice(None)
        if (down, across, channels) == (*map(range, self.shape[:2]), slice(None)):
            return self
        return self._part(down, columns)[..., channels]

    def _part(self, rows: range, columns: slice) -> Array:
        width = len(range(self.shape[1])[columns])
        part = np.empty((len(rows), width, self.shape[2]), self.dtype)
        done = 0
        while done < len(rows):
            number, first = divmod(rows[done], ROWS_AT_ONCE)
            taken = self._strip(number)[first :: rows.step, columns][: len(rows) - done]
            part[done : done + len(taken)] = taken
            done += len(taken)
        return part

    def _strip(self, number: int) -> Array:
        if number not in self._held:
            if len(self._held) == STRIPS_HELD:
                del self._held[next(iter(self._held))]
            self._held[number] = self._read(self._boxes[number])
        return self._held[number]
