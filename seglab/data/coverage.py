"""How an epoch covers large images: each is visited once for every crop that fits in it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from seglab.core.errors import DataError
from seglab.core.sample import Array, Box, Size
from seglab.sources.source import Source
from seglab.transforms.cropping import RandomCrop
from seglab.transforms.pipeline import Key, Pipeline, generator
from seglab.transforms.resizing import RandomScale, Rescale

IMAGES_PROBED = 64
ROOM_TO_CHOOSE = 2
"""A crop that may be drawn again gets a window of so many times its side."""
MOST_VALUES_SHRUNK = 2**29
"""Where the mask is decoded whole anyway, an image of so many is quicker cached at its scale."""


def has_large_images(source: Source, above: int | None) -> bool:
    """Whether any of some images from all over a split has more than so many pixels."""
    if above is None:
        return False
    probed = np.linspace(0, len(source) - 1, min(len(source), IMAGES_PROBED)).round()
    return any(math.prod(_measure(source, int(index))[0]) > above for index in probed)


@dataclass(frozen=True)
class Coverage:
    """A grid of cells over each image of a split. A visit shows a crop around one cell."""

    crop: RandomCrop
    scales: Mapping[str, RandomScale]
    """The steps, by name, that scale an image before it is cropped."""
    fixed_scale: float
    sizes: Array
    by_window: Array
    """For each image, whether it is read by window. The recipe crops the others anywhere."""
    whole_masks: Array
    """For each image, whether it is read by window, but its mask cannot be."""

    @classmethod
    def of(cls, source: Source, pipeline: Pipeline, above: int | None) -> Coverage | None:
        """None unless some image is large, and the recipe crops it before any resize."""
        if (steps := _crop_of(pipeline)) is None or not has_large_images(source, above):
            return None
        sizes, are_rasters = zip(*(_measure(source, i) for i in range(len(source))), strict=True)
        by_window = np.array(are_rasters) & (np.prod(sizes, axis=1) > above)
        whole_masks = np.array(
            [on and _needs_whole_mask(source, i) for i, on in enumerate(by_window)]
        )
        fits = np.prod(sizes, axis=1) * source.reading.channels <= MOST_VALUES_SHRUNK
        by_window &= ~(whole_masks & fits & (steps[2] < 1))
        return cls(*steps, np.array(sizes), by_window, by_window & whole_masks)

    @property
    def visits(self) -> Array:
        """How often an epoch visits each image."""
        return self._grid(self.sizes).prod(axis=1)

    def window(self, index: int, key: Key, visit: int | None, roomy: bool = False) -> Box | None:
        """What a visit reads, unless it is the whole image. The key draws a missing visit.

        It is what the crop will show at the scale that the key draws; if `roomy`, at any scale.
        """
        if not self.by_window[index]:
            return None
        size, grid = self.sizes[index], self._grid(self.sizes[index])
        if visit is None:
            visit = generator(key, "visit").randrange(int(grid.prod()))
        # The grid lies elsewhere in each epoch, so that no seam stays.
        shift = generator((*key[:2], index), "grid")
        place = np.array(divmod(visit, grid[1])) + np.array([shift.random(), shift.random()])
        factor = self.fixed_scale * math.prod(
            step.scale[0] if roomy else step.draw(generator(key, name))
            for name, step in self.scales.items()
        )
        chooses = self.crop.max_class_share < 1 or self.crop.foreground_share
        room = ROOM_TO_CHOOSE if roomy or chooses else 1
        spare = 0 if self.fixed_scale == 1 else 1 / self.fixed_scale  # It rounds the sides.
        sides = np.ceil(np.multiply(self.crop.target, room / factor) + spare).astype(int)
        sides = sides.clip(1, size)
        corner = (place * size / grid - sides / 2).round().astype(int).clip(0, size - sides)
        return Box(*corner.tolist(), *sides.tolist())

    def _grid(self, sizes: Array) -> Array:
        """Rows and columns of cells, each of the area that a crop shows on average."""
        scale = math.prod(math.sqrt(math.prod(step.scale)) for step in self.scales.values())
        return np.ceil(sizes * scale * self.fixed_scale / self.crop.target).astype(np.int64)


def _crop_of(pipeline: Pipeline) -> tuple[RandomCrop, dict[str, RandomScale], float] | None:
    scales: dict[str, RandomScale] = {}
    fixed = 1.0
    for (name, step), layout in zip(pipeline.steps, pipeline.layouts(), strict=False):
        if isinstance(step, RandomCrop):
            return step, scales, fixed
        if isinstance(step, RandomScale):
            scales[name] = step
        elif isinstance(step, Rescale):
            fixed *= step.factor
        elif step.cacheable or step.after(replace(layout, size=None)).size is not None:
            return None  # It resizes or crops, and so needs the whole image.
    return None


def _needs_whole_mask(source: Source, index: int) -> bool:
    try:
        return not source.has_raster_mask(index)
    except DataError:
        return False  # Reported, or skipped, when its turn comes.


def _measure(source: Source, index: int) -> tuple[Size, bool]:
    """An image's size, and whether it and its maps can be read by window."""
    try:
        stored = source.stored(index)
        size = stored.image.stored_size()
        # What is refused or damaged counts once, and is reported when its turn comes.
        if not size or not 0 < math.prod(size) <= source.reading.decoder.max_pixels:
            return (1, 1), False
        return size, all(blob.raster_size() == size for blob in (stored.image, *stored.extras))
    except DataError:
        return (1, 1), False
