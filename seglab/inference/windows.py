"""Sliding-window inference in bounded memory: reading an image in parts and blending the logits."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from seglab.core.errors import ConfigError
from seglab.core.sample import Array, Box, Sample, Size
from seglab.core.value_ranges import PositiveInt
from seglab.sources.raster import resized
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.builtin.resizing import Rescale
from seglab.transforms.pipeline import Pipeline
from seglab.transforms.step import SampleSpec

ROWS_IN_A_BAND = 64


class LazyImage:
    """A stand-in for a (1, C, H, W) tensor that reads and normalises pixels only when sliced.

    This saves memory, because a large image stays in its file or in its compact integer dtype.
    """

    def __init__(self, pixels: Array, affine: ChannelAffine, dtype: torch.dtype) -> None:
        self._pixels, self._affine, self._dtype = pixels, affine, dtype
        self.shape = (1, pixels.shape[2], *pixels.shape[:2])

    def __getitem__(self, key: tuple[Any, ...]) -> Tensor:
        """Return a normalised (1, C, h, w) crop. Only the row and column slices are used."""
        values = torch.from_numpy(self._affine(np.asarray(self._pixels[key[-2:]])))
        return values.to(self._dtype).float().permute(2, 0, 1)[None]

    def read(self) -> Tensor:
        return self[..., :, :]


Images = Tensor | LazyImage
"""Normalised (N, C, H, W) images."""


def prepare_lazily(
    sample: Sample, pipeline: Pipeline, in_strips: bool = True
) -> tuple[Sample, LazyImage]:
    """Apply `pipeline` to a sample. Return the new sample and its image as a `LazyImage`.

    With `in_strips`, the image is read in parts if the pipeline only rescales and normalises it.
    """
    body, affine = pipeline.split_normalisation()
    transforms = [transform for _, transform in body.transforms]
    in_strips = in_strips and affine is not None
    if in_strips and not transforms:
        prepared = body(sample)
    elif in_strips and len(transforms) == 1 and isinstance(transforms[0], Rescale):
        sample = replace(body, transforms=())(sample)
        size = transforms[0].after(SampleSpec(size=sample.size)).size
        assert size is not None and sample.placement is not None
        placement = sample.placement._replace(image=Box(0, 0, *size))
        image = cast(Array, resized(sample.image, size))
        prepared = replace(sample, image=image, mask=None, placement=placement)
    else:
        prepared = body(replace(sample, image=np.asarray(sample.image)))
    affine = affine or ChannelAffine.shift(prepared.image.shape[2])
    return prepared, LazyImage(prepared.image, affine, pipeline.dtype)


@dataclass(frozen=True)
class Windows:
    """Sliding-window settings: window size and stride in pixels, and windows per forward pass."""

    size: Size
    stride: Size
    batch_size: int = 1

    def __post_init__(self) -> None:
        if any(step > side for step, side in zip(self.stride, self.size, strict=True)):
            raise ConfigError(
                f"a stride of {list(self.stride)} leaves gaps between windows of "
                f"{list(self.size)}. Make the stride no larger than the size."
            )

    @classmethod
    def of(
        cls,
        size: PositiveInt | Size,
        stride: PositiveInt | Size | None = None,
        batch_size: PositiveInt | None = None,
    ) -> Windows:
        """Create the settings. By default, windows overlap by 25% and a batch is about 1 MP."""
        height, width = (size, size) if isinstance(size, int) else size
        if stride is None:
            stride = (height - height // 4, width - width // 4)
        if batch_size is None:
            batch_size = min(max(2**20 // (height * width), 1), 32)
        steps = (stride, stride) if isinstance(stride, int) else stride
        return cls((height, width), steps, batch_size)

    def to_dict(self) -> dict[str, list[int]]:
        return {"size": list(self.size), "stride": list(self.stride)}


def spans(length: int, side: int, stride: int) -> list[tuple[range, Tensor]]:
    """Place sliding windows along one axis, and return each one's pixels and blending weights.

    The last window ends at the image's border. The weights add up to 1 at every pixel, and fade
    towards a window's edges, where the model sees least context.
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
    """Run sliding windows over some `columns` of an image, and yield the blended logits.

    `run` maps a list of windows, each (row range, column range), to their logits. The result comes
    in (classes, rows, columns) strips from the top down, so memory holds only one row of windows.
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
                # Channels-last like the logits, as adding mixed memory formats is ten times slower.
                pending = logits.new_zeros(len(rows), len(columns), len(logits)).movedim(-1, 0)
            weights = torch.outer(row_weights.to(logits), column_weights.to(logits))
            inside = _overlap(span, columns)
            pending[..., _overlap(columns, span)].addcmul_(logits[..., inside], weights[:, inside])
        assert pending is not None
        finished = pending[:, : next_top - rows.start]
        yield from (band.clone() for band in finished.split(ROWS_IN_A_BAND, dim=1))
        unfinished = pending[:, next_top - rows.start :].clone()
        pending.zero_()[:, : unfinished.shape[1]] = unfinished


def _overlap(first: range, second: range) -> slice:
    """Return the slice of the range `first` that also lies in the range `second`."""
    return slice(max(second.start - first.start, 0), min(second.stop, first.stop) - first.start)


@dataclass(frozen=True)
class AxisResize:
    """Resizes an image axis from `before` to `after` pixels, computing only the output `part`.

    This lets a large image be resized bilinearly in pieces.
    """

    before: int
    after: int
    part: range

    @property
    def source(self) -> range:
        """The range of input pixels needed to compute the output pixels in `self.part`."""
        if self.before == self.after:
            return self.part
        first, last = self._centres(torch.tensor([self.part[0], self.part[-1]])).tolist()
        return range(int(first), min(int(last) + 2, self.before))

    def apply(self, needed: Tensor, axis: int) -> Tensor:
        """Resize `needed`, the input cropped to `self.source`, along `axis` (-1 or -2)."""
        if self.before == self.after:
            return needed
        centres = self._centres(torch.arange(self.part.start, self.part.stop)) - self.source.start
        low = centres.long().to(needed.device)
        high = (low + 1).clamp(max=needed.shape[axis] - 1)
        share = centres.frac().float().to(needed.device)
        # Models return channels-last tensors, in which each pixel is one contiguous block to copy.
        pixels = needed.movedim(-3, -1)
        start, end = (pixels.index_select(axis - 1, index) for index in (low, high))
        return start.lerp_(end, share.view(-1, *[1] * -axis)).movedim(-1, -3)

    def _centres(self, pixels: Tensor) -> Tensor:
        return ((pixels.double() + 0.5) * (self.before / self.after) - 0.5).clamp(min=0)


def crop(image: Images, rows: range, columns: range) -> Tensor:
    """Return some rows and columns of a (..., H, W) tensor."""
    return image[..., rows.start : rows.stop, columns.start : columns.stop]


def split(length: int, longest: int) -> list[range]:
    """Split `range(length)` into the fewest near-equal ranges that are no longer than `longest`."""
    count = -(-length // max(longest, 1))
    return [range(length * i // count, length * (i + 1) // count) for i in range(count)]
