"""Running a model over overlapping windows, and blending their logits a few rows at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from seglab.core.errors import ConfigError
from seglab.core.sample import Size
from seglab.inference.resampling import split

ROWS_HANDED_OVER = 64


@dataclass(frozen=True)
class Windows:
    """Windows of `size`, every `stride` pixels, given to the model `batch_size` at a time."""

    size: Size
    stride: Size
    batch_size: int = 1

    def __post_init__(self) -> None:
        if min(*self.size, *self.stride, self.batch_size) < 1:
            raise ConfigError("size, stride and batch_size must all be 1 or more.")
        if any(step > side for step, side in zip(self.stride, self.size, strict=True)):
            raise ConfigError(
                f"a stride of {list(self.stride)} leaves gaps between windows of "
                f"{list(self.size)}. Make the stride no larger than the size."
            )

    @classmethod
    def of(
        cls, size: int | Size, stride: int | Size | None = None, batch_size: int | None = None
    ) -> Windows:
        """By default windows overlap by a quarter, and a batch holds about a megapixel."""
        height, width = (size, size) if isinstance(size, int) else size
        if stride is None:
            stride = (height - height // 4, width - width // 4)
        if batch_size is None:
            batch_size = min(max(2**20 // max(height * width, 1), 1), 32)
        steps = (stride, stride) if isinstance(stride, int) else stride
        return cls((height, width), steps, batch_size)

    def to_dict(self) -> dict[str, list[int]]:
        """What decides the result, for the scores' protocol."""
        return {"size": list(self.size), "stride": list(self.stride)}


def spans(length: int, side: int, stride: int) -> list[tuple[range, Tensor]]:
    """The windows along one axis, each with blending weights that add up to 1 at every pixel.

    The last window ends at the border. Weights fade towards a window's edges, where the model
    sees least context.
    """
    side = min(side, length)
    starts = [*range(0, length - side, stride), length - side]
    fade = torch.sin(torch.pi * (torch.arange(side, dtype=torch.float64) + 0.5) / side) ** 2
    total = torch.zeros(length, dtype=torch.float64)
    for start in starts:
        total[start : start + side] += fade
    return [
        (range(start, start + side), (fade / total[start : start + side]).float())
        for start in starts
    ]


def blend(
    run: Callable[[list[tuple[range, range]]], Tensor], size: Size, columns: range, windows: Windows
) -> Iterator[Tensor]:
    """The blended logits of some columns of an image, as (K, rows, columns) bands from the top.

    `run` gives the logits of a batch of windows, each named by its rows and columns. Only one
    window's height of logits is held at a time.
    """
    down = spans(size[0], windows.size[0], windows.stride[0])
    across = [
        (span, weights)
        for span, weights in spans(size[1], windows.size[1], windows.stride[1])
        if span.start < columns.stop and span.stop > columns.start
    ]
    places = ((rows, span) for rows, _ in down for span, _ in across)
    batches = iter(lambda: list(itertools.islice(places, windows.batch_size)), [])
    results = itertools.chain.from_iterable(map(run, batches))
    next_tops = [rows.start for rows, _ in down[1:]] + [size[0]]

    pending = None
    for (rows, row_weights), next_top in zip(down, next_tops, strict=True):
        for (span, column_weights), logits in zip(across, results, strict=False):
            if pending is None:
                # Channels last, like the logits: adding across layouts is ten times slower.
                pending = logits.new_zeros(len(rows), len(columns), len(logits)).movedim(-1, 0)
            weights = torch.outer(row_weights.to(logits), column_weights.to(logits))
            inside = _overlap(span, columns)
            pending[..., _overlap(columns, span)].addcmul_(logits[..., inside], weights[:, inside])
        assert pending is not None
        yield from _hand_over(pending, next_top - rows.start)


def _overlap(own: range, other: range) -> slice:
    """The pixels that two spans share, counted from the start of the first."""
    return slice(max(other.start - own.start, 0), min(other.stop, own.stop) - own.start)


def _hand_over(pending: Tensor, finished: int) -> Iterator[Tensor]:
    """Yield the rows that no later window touches, then move the others to the top."""
    for rows in split(finished, ROWS_HANDED_OVER):
        yield pending[:, rows.start : rows.stop].clone()
    unfinished = pending[:, finished:].clone()
    pending.zero_()[:, : unfinished.shape[1]] = unfinished


class RowReader:
    """Reads rows from a stream of bands. A read may overlap the last, but not start above it."""

    def __init__(self, bands: Iterator[Tensor]) -> None:
        self._bands = bands
        self._held = next(bands)
        self._top = 0

    def read(self, rows: range) -> Tensor:
        """The (K, rows, columns) logits of these rows."""
        while self._top + self._held.shape[1] < rows.stop:
            passed = min(rows.start - self._top, self._held.shape[1])
            bands = (self._held[:, passed:], next(self._bands))
            self._held = torch.cat([band.movedim(0, -1) for band in bands]).movedim(-1, 0)
            self._top += passed
        return self._held[:, rows.start - self._top : rows.stop - self._top]
