"""How an epoch covers large images: each is visited once for every crop that fits in it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from seglab.core.errors import DataError
from seglab.core.sample import Array, Box
from seglab.sources.source import Source
from seglab.transforms.builtin.cropping import RandomCrop
from seglab.transforms.builtin.resizing import RandomScale, Rescale
from seglab.transforms.pipeline import Pipeline
from seglab.transforms.step import RandomKey, generator

RETRY_MARGIN = 2
"""A crop that may be drawn again gets a window whose sides are this many times its own."""
MAX_VALUES_SHRUNK = 2**29
"""A downscaled image of up to this many values is cached whole if its mask has to be read whole."""


@dataclass(frozen=True)
class Coverage:
    """A grid of cells over each image of a split. A visit shows a crop around one cell."""

    crop: RandomCrop
    scales: Mapping[str, RandomScale]
    """The transforms, by name, that scale an image at random before it is cropped."""
    fixed_scale: float
    sizes: Array
    by_window: Array
    """For each image, whether it is read by window. The others are cropped as usual."""
    whole_masks: Array
    """For each image, whether it is read by window, but its mask cannot be."""

    @classmethod
    def of(cls, source: Source, pipeline: Pipeline, sizes: Array, above: int) -> Coverage | None:
        """The coverage of images of these (N, 2) sizes, which are large if over `above` pixels.

        It is None unless the pipeline takes a random crop before any resize to a fixed size.
        """
        if (found := _crop_and_scales(pipeline)) is None:
            return None
        crop, scales, fixed_scale = found
        # An unreadable image is visited once, so that it is reported or skipped like any other.
        sizes = sizes.astype(np.int64).clip(1)
        by_window, whole_masks = np.zeros((2, len(source)), bool)
        for at in np.flatnonzero(sizes.prod(axis=1) > above).tolist():
            with suppress(DataError):
                stored = source.stored(at)
                sides = {blob.raster_size() for blob in (stored.image, *stored.extras)}
                by_window[at] = sides == {tuple(sizes[at])}
                whole_masks[at] = by_window[at] and not source.has_raster_mask(at)
        fits = sizes.prod(axis=1) * source.reading.channels <= MAX_VALUES_SHRUNK
        by_window &= ~(whole_masks & fits & (fixed_scale < 1))
        return cls(crop, scales, fixed_scale, sizes, by_window, by_window & whole_masks)

    @property
    def visits(self) -> Array:
        """How often an epoch visits each image."""
        return self._grid(self.sizes).prod(axis=1)

    def window(self, index: int, key: RandomKey, visit: int | None) -> Box | None:
        """The window that a visit reads, or None for the whole image.

        The window holds the crop at the scale that `key` draws. If `visit` is None, `key` also
        draws the grid cell.
        """
        if not self.by_window[index]:
            return None
        size, grid = self.sizes[index], self._grid(self.sizes[index])
        if visit is None:
            visit = generator(key, "visit").randrange(int(grid.prod()))
        # The grid is shifted in each epoch, so that the crops' borders fall elsewhere.
        shift = generator((*key[:2], index), "grid")
        place = np.array(divmod(visit, grid[1])) + np.array([shift.random(), shift.random()])
        drawn = (scale.draw(generator(key, name)) for name, scale in self.scales.items())
        factor = self.fixed_scale * math.prod(drawn)
        may_retry = self.crop.max_class_share < 1 or self.crop.foreground_share
        margin = RETRY_MARGIN if may_retry else 1
        spare = 0 if self.fixed_scale == 1 else 1 / self.fixed_scale  # Rescale rounds the sides.
        sides = np.ceil(np.multiply(self.crop.target, margin / factor) + spare).astype(int)
        sides = sides.clip(1, size)
        corner = (place * size / grid - sides / 2).round().astype(int).clip(0, size - sides)
        return Box(*corner.tolist(), *sides.tolist())

    def _grid(self, sizes: Array) -> Array:
        """Rows and columns of cells, each of the area that a crop shows on average."""
        scale = math.prod(math.sqrt(math.prod(each.scale)) for each in self.scales.values())
        return np.ceil(sizes * scale * self.fixed_scale / self.crop.target).astype(np.int64)


def _crop_and_scales(pipeline: Pipeline) -> tuple[RandomCrop, dict[str, RandomScale], float] | None:
    """The pipeline's random crop, with the random scales and the fixed scale before it."""
    scales: dict[str, RandomScale] = {}
    fixed = 1.0
    for (name, transform), spec in zip(pipeline.transforms, pipeline.specs(), strict=False):
        if isinstance(transform, RandomCrop):
            return transform, scales, fixed
        if isinstance(transform, RandomScale):
            scales[name] = transform
        elif isinstance(transform, Rescale):
            fixed *= transform.factor
        elif transform.cacheable or transform.after(replace(spec, size=None)).size is not None:
            return None  # This transform resizes or crops, so it needs the whole image.
    return None
