"""Crops: transforms that keep a window of the image, and so fix the output size."""

import math
from dataclasses import replace
from random import Random
from typing import Annotated

import numpy as np

from seglab.core.errors import ConfigError, DataError
from seglab.core.sample import Box, Size
from seglab.core.value_ranges import NonNegative, Probability, Range
from seglab.transforms.lazy_sample import Fill, LazySample, check_fill
from seglab.transforms.resample import Interpolation, Kernel, PaddingMode
from seglab.transforms.step import MAX_SIDE, SampleSpec, SizedStep, check_order, draw_index

AspectRatio = Annotated[float, Range(0.001)]

ATTEMPTS = 10
SHARE_GRID, FOREGROUND_GRID = 64, 256
"""The rows and columns of a mask that are sampled to count its classes, and to find a rare one."""


class Crop(SizedStep):
    """The base class of crops: transforms whose output always has the given `size`."""

    @property
    def augments(self) -> bool:
        return False

    def after(self, spec: SampleSpec) -> SampleSpec:
        return replace(spec, size=self.target)


class CropOrPad(Crop, name="crop_or_pad"):
    """Centre-crop or pad to `size`. Any odd pixel is cut or added at the bottom or right."""

    cacheable = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        sample.crop(centred(sample.size, self.target))


class CenterCrop(Crop, name="center_crop"):
    """Crop the centre exactly as torchvision does, rounding a half-pixel offset to even."""

    cacheable = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        margins = ((have - want) / 2 for have, want in zip(sample.size, self.target, strict=True))
        top, left = (round(margin) if margin > 0 else int(margin) for margin in margins)
        sample.crop(Box(top, left, *self.target))


class AdmCrop(Crop, name="resize_center_crop_pil_image"):
    """ADM's preprocessing: halve while at least twice `size`, resize to cover it, and crop."""

    cacheable = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        (height, width), halvings = sample.size, 0
        while height >= 2 * self.target[0] and width >= 2 * self.target[1]:
            height, width, halvings = height // 2, width // 2, halvings + 1
        factor = max(self.target[0] / height, self.target[1] / width)
        kernel = Kernel("bicubic", arithmetic="pillow", halvings=halvings)
        sample.resize((round(height * factor), round(width * factor)), kernel)
        sample.crop(centred(sample.size, self.target))


class RandomCrop(Crop, name="random_crop"):
    padding: Annotated[int | tuple[int, ...], Range(0, MAX_SIDE)] = 0
    """Pixels to add first: one number, (horizontal, vertical) or (left, top, right, bottom)."""
    pad_if_needed: bool = False
    fill: Fill = 0
    padding_mode: PaddingMode = "constant"
    max_class_share: Probability = 1.0
    """A crop is redrawn, up to ten times, if one class covers more of its labelled pixels."""
    foreground_share: Probability = 0.0
    """The fraction of crops placed over a pixel of any class but the image's most common one."""
    labelled_share: Probability = 0.0
    """The fraction of crops placed over a pixel of any class, for sparse labels such as strokes."""

    random = True

    def __post_init__(self) -> None:
        self._padded(self.target)  # This checks both options.

    def apply(self, sample: LazySample, rng: Random) -> None:
        if self.padding:
            sample.crop(self._padded(sample.size), self.fill, self.padding_mode)
        if problem := self._size_error(sample.size):
            raise DataError(f"{sample.original.id}: {problem}")
        pixel = None
        if self.labelled_share and rng.random() < self.labelled_share:
            pixel = _draw_pixel(sample, rng, any_class=True)
        elif self.foreground_share and rng.random() < self.foreground_share:
            pixel = _draw_pixel(sample, rng, any_class=False)
        for _ in range(ATTEMPTS):
            box = _place(rng, sample.size, self.target, pixel)
            if self._is_varied(sample, box):
                break
        sample.crop(box, self.fill, self.padding_mode)

    def after(self, spec: SampleSpec) -> SampleSpec:
        check_fill(self.fill, spec.channels)
        if spec.size and (problem := self._size_error(self._padded(spec.size).size)):
            raise ConfigError(problem)
        return super().after(spec)

    def _padded(self, size: Size) -> Box:
        sides = (self.padding,) if isinstance(self.padding, int) else self.padding
        if len(sides) not in (1, 2, 4):
            raise ConfigError(f"padding takes 1, 2 or 4 numbers, not {list(sides)}.")
        left, top, right, bottom = sides * (4 // len(sides))
        return Box(-top, -left, top + size[0] + bottom, left + size[1] + right)

    def _size_error(self, size: Size) -> str | None:
        if self.pad_if_needed or (size[0] >= self.target[0] and size[1] >= self.target[1]):
            return None
        return (
            f"The crop, {list(self.target)}, is larger than the image, {list(size)}. "
            "Make it smaller, or set pad_if_needed=true on random_crop."
        )

    def _is_varied(self, sample: LazySample, box: Box) -> bool:
        if self.max_class_share == 1 or (labels := sample.labels_in(box)) is None:
            return True
        rows, columns = (max(side // SHARE_GRID, 1) for side in labels.shape)
        grid = labels[::rows, ::columns]
        counts = np.bincount(grid[grid != sample.original.ignore_label])
        return counts.size > 0 and counts.max() <= self.max_class_share * counts.sum()


class RandomResizedCrop(Crop, name="random_resized_crop"):
    scale: tuple[NonNegative, NonNegative] = (0.08, 1.0)
    ratio: tuple[AspectRatio, AspectRatio] = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    antialias: bool = True

    random = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_order(scale=self.scale, ratio=self.ratio)

    @property
    def augments(self) -> bool:
        return self.scale[0] < self.scale[1]

    def apply(self, sample: LazySample, rng: Random) -> str:
        size = sample.size
        if not (box := draw_box(rng, size, self.scale, self.ratio)):
            # Fall back on the largest centred crop whose aspect ratio is within `ratio`.
            height = min(size[0], max(round(size[1] / self.ratio[0]), 1))
            width = min(size[1], max(round(size[0] * self.ratio[1]), 1))
            box = centred(size, (height, width))
        sample.crop(box)
        sample.resize(self.target, Kernel(self.interpolation, self.antialias))
        return f"{math.prod(box.size) / math.prod(size):.0%} of the area"


def centred(size: Size, target: Size) -> Box:
    """Return a box of size `target` centred in an image of `size`. It may extend past the image."""
    return Box(int((size[0] - target[0]) / 2), int((size[1] - target[1]) / 2), *target)


def draw_box(
    rng: Random, size: Size, scale: tuple[float, float], ratio: tuple[float, float]
) -> Box | None:
    """Pick a box as torchvision's `RandomResizedCrop` does, or None if ten attempts do not fit."""
    for _ in range(ATTEMPTS):
        area = size[0] * size[1] * rng.uniform(*scale)
        aspect = math.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1])))
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= size[0] and 0 < width <= size[1]:
            return _place(rng, size, (height, width))
    return None


def _draw_pixel(sample: LazySample, rng: Random, any_class: bool) -> Box | None:
    """Pick a labelled pixel of a random class. Only with `any_class` may it be the most common."""
    if (labels := sample.labels_in(Box(0, 0, *sample.size))) is None:
        return None
    # A coarse grid is quicker to search, but would miss sparse labels.
    skip = 1 if any_class else max(round(math.sqrt(labels.size) / FOREGROUND_GRID), 1)
    first = [draw_index(rng, min(skip, side)) for side in labels.shape]
    grid = np.ascontiguousarray(labels[first[0] :: skip, first[1] :: skip])
    ignored = sample.original.ignore_label
    counts = np.bincount(grid[grid != ignored] if any_class else grid.ravel())[:ignored]
    classes = [found for found in np.flatnonzero(counts) if any_class or found != counts.argmax()]
    if not classes:
        return None
    places = np.flatnonzero(grid == rng.choice(classes))
    place = np.array(divmod(places[draw_index(rng, len(places))], grid.shape[1]))
    row, column = ((place * skip + first + 0.5) * sample.size / labels.shape).astype(int).tolist()
    return sample.flipped(Box(row, column, 1, 1))


def _place(rng: Random, size: Size, target: Size, pixel: Box | None = None) -> Box:
    """Place a crop at random. Its middle half contains any `pixel`, if the image's edges allow."""
    starts = []
    for axis, (have, want) in enumerate(zip(size, target, strict=True)):
        if pixel and have > want:
            start = min(max(pixel[axis] - want // 4 - draw_index(rng, want // 2), 0), have - want)
        else:
            start = draw_index(rng, abs(have - want) + 1)
        starts.append(start if have >= want else -start)
    return Box(starts[0], starts[1], *target)
