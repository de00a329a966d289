"""Transforms that change the image's size without cropping it."""

from dataclasses import replace
from random import Random
from typing import Annotated

from seglab.core.errors import ConfigError
from seglab.core.sample import Box, Size
from seglab.core.value_ranges import Range
from seglab.transforms.lazy_sample import LazySample
from seglab.transforms.resample import Interpolation, Kernel
from seglab.transforms.step import SampleSpec, SizedStep, Step, check_order

ScaleFactor = Annotated[float, Range(0.001, 16)]
WorkingScale = Annotated[float, Range(0.01, 4)]


class Resize(SizedStep, name="resize"):
    """Resize to [height, width] or, given one number, until the shorter side has that length."""

    interpolation: Interpolation = "bilinear"
    max_size: int | None = None
    antialias: bool | None = None
    """Whether to antialias. None means only before `to_tensor`, torchvision's old default."""
    in_float: bool = False
    """Whether to resize 8-bit images in floats. This is slower, and keeps bicubic's overshoot."""

    cacheable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_size is not None and (self._stretches or self.max_size <= self.target[0]):
            raise ConfigError("max_size needs `size` to be one number, and must be above it.")

    def apply(self, sample: LazySample, rng: Random) -> None:
        antialias = not sample.is_tensor if self.antialias is None else self.antialias
        kernel = Kernel(self.interpolation, antialias, "float" if self.in_float else "fastest")
        sample.resize(self.target if self._stretches else self._fitted(sample.size), kernel)

    def after(self, spec: SampleSpec) -> SampleSpec:
        size = self.target if self._stretches else spec.size and self._fitted(spec.size)
        return replace(spec, size=size)

    @property
    def _stretches(self) -> bool:
        return not isinstance(self.size, int) and len(self.size) == 2

    def _fitted(self, size: Size) -> Size:
        shorter, longer = self.target[0], int(self.target[0] * max(size) / min(size))
        if self.max_size is not None and longer > self.max_size:
            shorter, longer = max(int(self.max_size * shorter / longer), 1), self.max_size
        return (shorter, longer) if size[0] < size[1] else (longer, shorter)


class Rescale(Step):
    factor: WorkingScale

    cacheable = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        sample.resize(self._scaled(sample.size), Kernel())

    def after(self, spec: SampleSpec) -> SampleSpec:
        return replace(spec, size=spec.size and self._scaled(spec.size))

    def _scaled(self, size: Size) -> Size:
        return max(int(size[0] * self.factor + 0.5), 1), max(int(size[1] * self.factor + 0.5), 1)


class RandomScale(Step, name="random_scale"):
    """Resize by a uniformly drawn factor. If a crop follows, only its window is resampled."""

    scale: tuple[ScaleFactor, ScaleFactor] = (0.5, 2.0)
    interpolation: Interpolation = "bilinear"

    random = True

    def __post_init__(self) -> None:
        check_order(scale=self.scale)

    @property
    def augments(self) -> bool:
        return self.scale[0] < self.scale[1]

    def draw(self, rng: Random) -> float:
        return rng.uniform(*self.scale)

    def apply(self, sample: LazySample, rng: Random) -> str:
        factor = self.draw(rng)
        height, width = (max(round(side * factor), 1) for side in sample.size)
        sample.resize((height, width), Kernel(self.interpolation), snap=True)
        return f"{factor:.2f}"

    def after(self, spec: SampleSpec) -> SampleSpec:
        return replace(spec, size=None)


class Tile(SizedStep, name="tile"):
    """Repeat the image from its top left corner until it has this size. It never crops."""

    def apply(self, sample: LazySample, rng: Random) -> None:
        sample.crop(Box(0, 0, *self._grown(sample.size)), mode="repeat")

    def after(self, spec: SampleSpec) -> SampleSpec:
        return replace(spec, size=spec.size and self._grown(spec.size))

    def _grown(self, size: Size) -> Size:
        return max(size[0], self.target[0]), max(size[1], self.target[1])
