"""Training on large images: an epoch takes as many crops of each image as fit in it."""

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
"""If a random crop may be redrawn, the region read is this many times as wide and as high."""
MAX_VALUES_SHRUNK = 2**29
"""The most values (pixels times channels) of a large image that may be cached whole.

This applies only if the pipeline downscales the image, and its mask cannot be read by region.
"""


@dataclass(frozen=True)
class Coverage:
    """Divides large images into grids, so that each epoch takes one crop (visit) per cell."""

    crop: RandomCrop
    scales: Mapping[str, RandomScale]
    """The transforms, by name, that scale an image at random before it is cropped."""
    fixed_scale: float
    sizes: Array
    by_window: Array
    """For each image, whether only a crop's region is read from the file, instead of all of it."""
    whole_masks: Array
    """For each image, whether it is read region by region while its mask must be read whole."""

    @classmethod
    def of(cls, source: Source, pipeline: Pipeline, sizes: Array, above: int) -> Coverage | None:
        """Plan an epoch's crops for images whose heights and widths are the (N, 2) `sizes`.

        Images of over `above` pixels are read region by region, where their format allows. The
        result is None unless the pipeline takes a random crop before any resize to a fixed size.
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
        """The number of crops that an epoch takes from each image."""
        return self._grid(self.sizes).prod(axis=1)

    def window(self, index: int, key: RandomKey, visit: int | None) -> Box | None:
        """Return the region of image `index` to read for one crop, or None to read it all.

        `visit` selects the image's grid cell, and None selects one at random. The region is large
        enough for the crop after random scaling. `key` seeds both random draws.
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
        margin = RETRY_MARGIN if may_retry or self.crop.labelled_share else 1
        spare = 0 if self.fixed_scale == 1 else 1 / self.fixed_scale  # Rescale rounds the sides.
        sides = np.ceil(np.multiply(self.crop.target, margin / factor) + spare).astype(int)
        sides = sides.clip(1, size)
        corner = (place * size / grid - sides / 2).round().astype(int).clip(0, size - sides)
        return Box(*corner.tolist(), *sides.tolist())

    def _grid(self, sizes: Array) -> Array:
        """Return the grid's rows and columns for each image size. A cell is one average crop."""
        scale = math.prod(math.sqrt(math.prod(each.scale)) for each in self.scales.values())
        return np.ceil(sizes * scale * self.fixed_scale / self.crop.target).astype(np.int64)


def _crop_and_scales(pipeline: Pipeline) -> tuple[RandomCrop, dict[str, RandomScale], float] | None:
    """Return the pipeline's random crop, and the random and fixed scaling that precede it."""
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
