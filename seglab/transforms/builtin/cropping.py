"""Crops: transforms that keep a window of the image, and so fix the output size."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from random import Random

import numpy as np

from seglab.core.errors import ConfigError, DataError
from seglab.core.sample import Box, Size
from seglab.core.value_ranges import NonNegative, Probability, Range
from seglab.transforms.lazy_sample import Fill, LazySample
from seglab.transforms.resample import Interpolation, Kernel, Margins, PaddingMode
from seglab.transforms.step import (
    MAX_SIDE,
    AspectRatio,
    SampleSpec,
    SizeOption,
    Step,
    as_size,
    check_fill,
    check_order,
    draw_index,
)

ATTEMPTS = 10
SHARE_GRID = 64
"""A class's share of a crop is estimated on a grid of about this many rows and columns."""
FOREGROUND_GRID = 256


@dataclass(frozen=True)
class Crop(Step):
    """The base class of crops: transforms whose output always has the given `size`."""

    size: SizeOption

    def __post_init__(self) -> None:
        as_size(self.size)

    @cached_property
    def target(self) -> Size:
        """The output's height and width."""
        return as_size(self.size)

    @property
    def augments(self) -> bool:
        return False

    def after(self, spec: SampleSpec) -> SampleSpec:
        return replace(spec, size=self.target)


@dataclass(frozen=True)
class CropOrPad(Crop):
    """Centre-crop or pad to `size`. Any odd pixel is cut or added at the bottom or right."""

    cacheable = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        sample.crop_or_pad(centred(sample.size, self.target))


@dataclass(frozen=True)
class CenterCrop(Crop):
    """Crop the centre exactly as torchvision does, rounding a half-pixel offset to even."""

    cacheable = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        top, left = (
            round((have - want) / 2) if have > want else -((want - have) // 2)
            for have, want in zip(sample.size, self.target, strict=True)
        )
        sample.crop_or_pad(Box(top, left, *self.target))


@dataclass(frozen=True)
class AdmCrop(Crop):
    """The resize and centre crop of OpenAI's guided diffusion (ADM).

    The image is halved while at least twice `size`, resized to just cover `size`, and then cropped.
    """

    cacheable = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        (height, width), halvings = sample.size, 0
        while height >= 2 * self.target[0] and width >= 2 * self.target[1]:
            height, width, halvings = height // 2, width // 2, halvings + 1
        factor = max(self.target[0] / height, self.target[1] / width)
        kernel = Kernel("bicubic", arithmetic="pillow", halvings=halvings)
        sample.resize((round(height * factor), round(width * factor)), kernel)
        sample.crop(centred(sample.size, self.target))


@dataclass(frozen=True)
class RandomCrop(Crop):
    """Crop a window at a uniformly random position."""

    padding: int | tuple[int, ...] = 0
    """Pixels of padding to add before cropping, as in torchvision.

    Give one number, (horizontal, vertical) or (left, top, right, bottom).
    """
    pad_if_needed: bool = False
    fill: Fill = 0
    padding_mode: PaddingMode = "constant"
    max_class_share: Probability = 1.0
    """The largest fraction of a crop's labelled pixels that one class may cover.

    A crop that exceeds it is drawn again, for up to ten attempts.
    """
    foreground_share: Probability = 0.0
    """The fraction of crops placed over a pixel of any class but the image's most common one."""
    labelled_share: Probability = 0.0
    """The fraction of crops placed over a labelled pixel, for sparse labels such as strokes.

    The pixel's class is drawn evenly from those in the mask.
    """

    random = True

    def __post_init__(self) -> None:
        super().__post_init__()
        Range(0, MAX_SIDE).check("padding", self._margins)

    def apply(self, sample: LazySample, rng: Random) -> None:
        sample.pad(self._margins, self.fill, self.padding_mode)
        if problem := self._size_error(sample.size):
            raise DataError(f"{sample.original.id}: {problem}")
        pixel = None
        if self.labelled_share and rng.random() < self.labelled_share:
            pixel = _draw_pixel(sample, rng, any_class=True)
        elif self.foreground_share and rng.random() < self.foreground_share:
            pixel = _draw_pixel(sample, rng, any_class=False)
        row, column = pixel or (None, None)
        for _ in range(ATTEMPTS):
            top = _draw_start(rng, sample.size[0], self.target[0], row)
            left = _draw_start(rng, sample.size[1], self.target[1], column)
            box = Box(top, left, *self.target)
            if self._is_varied(sample, box):
                break
        sample.crop_or_pad(box, self.fill, self.padding_mode)

    def after(self, spec: SampleSpec) -> SampleSpec:
        check_fill(self.fill, spec)
        if spec.size is not None:
            top, bottom, left, right = self._margins
            padded = spec.size[0] + top + bottom, spec.size[1] + left + right
            if problem := self._size_error(padded):
                raise ConfigError(problem)
        return super().after(spec)

    @cached_property
    def _margins(self) -> Margins:
        sides = (self.padding,) if isinstance(self.padding, int) else self.padding
        if len(sides) not in (1, 2, 4):
            raise ConfigError(f"padding takes 1, 2 or 4 numbers, not {list(sides)}.")
        left, top, right, bottom = sides * (4 // len(sides))
        return Margins(top, bottom, left, right)

    def _size_error(self, size: Size) -> str | None:
        if self.pad_if_needed or (size[0] >= self.target[0] and size[1] >= self.target[1]):
            return None
        return (
            f"The crop, {list(self.target)}, is larger than the image, {list(size)}. "
            "Make it smaller, or set pad_if_needed=true on random_crop."
        )

    def _is_varied(self, sample: LazySample, box: Box) -> bool:
        labels = sample.labels_in(box) if self.max_class_share < 1 else None
        if labels is None or labels.dtype.kind == "f":
            return True
        rows, columns = (max(side // SHARE_GRID, 1) for side in labels.shape)
        grid = labels[::rows, ::columns]
        counts = np.bincount(grid[grid != sample.original.ignore_label])
        return counts.size > 0 and counts.max() <= self.max_class_share * counts.sum()


@dataclass(frozen=True)
class RandomResizedCrop(Crop):
    """Crop a window of random area and aspect ratio, and resize it."""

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

    def apply(self, sample: LazySample, rng: Random) -> None:
        sample.crop(self._draw(sample.size, rng))
        sample.resize(self.target, Kernel(self.interpolation, self.antialias))

    def describe_draw(self, sample: LazySample, rng: Random) -> str:
        share = math.prod(self._draw(sample.size, rng).size) / math.prod(sample.size)
        return f"{share:.0%} of the area"

    def _draw(self, size: Size, rng: Random) -> Box:
        if box := draw_box(rng, size, self.scale, self.ratio):
            return box
        # Fall back on the largest centred crop whose aspect ratio is within `ratio`.
        height = min(size[0], max(round(size[1] / self.ratio[0]), 1))
        width = min(size[1], max(round(size[0] * self.ratio[1]), 1))
        return centred(size, (height, width))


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
            top, left = _draw_start(rng, size[0], height), _draw_start(rng, size[1], width)
            return Box(top, left, height, width)
    return None


def _draw_pixel(sample: LazySample, rng: Random, any_class: bool) -> tuple[int, int] | None:
    """Pick a labelled pixel of a random class. Only with `any_class` may it be the most common."""
    labels = sample.labels_in(Box(0, 0, *sample.size))
    if labels is None or labels.dtype.kind == "f":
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
    place = divmod(int(places[draw_index(rng, len(places))]), grid.shape[1])
    row, column = (
        int((start + at * skip + 0.5) * planned / own)
        for start, at, planned, own in zip(first, place, sample.size, labels.shape, strict=True)
    )
    return sample.flipped_position(row, column)


def _draw_start(rng: Random, have: int, want: int, inside: int | None = None) -> int:
    """Pick a random start, along one axis, for a crop `want` pixels long in an image `have` long.

    The crop's middle half contains the pixel at `inside`, if given and if the image's edges allow.
    """
    if inside is not None and have > want:
        return min(max(inside - want // 4 - draw_index(rng, want // 2), 0), have - want)
    start = draw_index(rng, abs(have - want) + 1)
    return start if have >= want else -start
