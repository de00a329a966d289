"""Transforms that change the image's size without cropping it."""

from dataclasses import dataclass, replace
from random import Random

import numpy as np

from seglab.core.errors import ConfigError
from seglab.core.sample import Size
from seglab.transforms.lazy_sample import LazySample
from seglab.transforms.resample import Interpolation, Kernel, Margins
from seglab.transforms.step import (
    SampleSpec,
    ScaleFactor,
    SizeOption,
    Step,
    WorkingScale,
    as_size,
    check_order,
)


@dataclass(frozen=True)
class Resize(Step):
    """Resize to [height, width] or, given one number, until the shorter side has that length."""

    size: SizeOption
    interpolation: Interpolation = "bilinear"
    max_size: int | None = None
    antialias: bool | None = None
    """Whether to antialias. None means only before `to_tensor`, torchvision's old default."""
    in_float: bool = False
    """Whether to resize 8-bit images in floating point, and round only once, at the end.

    This is slower, and gives different values where bicubic interpolation overshoots.
    """

    cacheable = True

    def __post_init__(self) -> None:
        shorter, _ = as_size(self.size)
        if self.max_size is not None and (self._stretches or self.max_size <= shorter):
            raise ConfigError("max_size needs `size` to be one number, and must be above it.")

    def apply(self, sample: LazySample, rng: Random) -> None:
        antialias = not sample.is_tensor if self.antialias is None else self.antialias
        kernel = Kernel(self.interpolation, antialias, "float" if self.in_float else "fastest")
        sample.resize(self._target(sample.size), kernel)

    def after(self, spec: SampleSpec) -> SampleSpec:
        if self._stretches:
            return replace(spec, size=as_size(self.size))
        return replace(spec, size=spec.size and self._target(spec.size))

    @property
    def _stretches(self) -> bool:
        return not isinstance(self.size, int) and len(self.size) == 2

    def _target(self, size: Size) -> Size:
        if self._stretches:
            return as_size(self.size)
        shorter, _ = as_size(self.size)
        longer = int(shorter * max(size) / min(size))
        if self.max_size is not None and longer > self.max_size:
            shorter, longer = max(int(self.max_size * shorter / longer), 1), self.max_size
        return (shorter, longer) if size[0] < size[1] else (longer, shorter)


@dataclass(frozen=True)
class Rescale(Step):
    """Resize by a fixed factor."""

    factor: WorkingScale

    cacheable = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        sample.resize(self._target(sample.size), Kernel())

    def after(self, spec: SampleSpec) -> SampleSpec:
        return replace(spec, size=spec.size and self._target(spec.size))

    def _target(self, size: Size) -> Size:
        height, width = (max(int(side * self.factor + 0.5), 1) for side in size)
        return height, width


@dataclass(frozen=True)
class RandomScale(Step):
    """Resize by a uniformly drawn factor. If a crop follows, only its window is resampled."""

    scale: tuple[ScaleFactor, ScaleFactor] = (0.5, 2.0)
    interpolation: Interpolation = "bilinear"

    random = True

    def __post_init__(self) -> None:
        check_order(scale=self.scale)

    @property
    def augments(self) -> bool:
        return self.scale[0] < self.scale[1]

    def describe_draw(self, sample: LazySample, rng: Random) -> str:
        return f"{self.draw(rng):.2f}"

    def draw(self, rng: Random) -> float:
        """Draw the random scale factor that `apply` would use with the same generator state."""
        return rng.uniform(*self.scale)

    def apply(self, sample: LazySample, rng: Random) -> None:
        factor = self.draw(rng)
        height, width = (max(round(side * factor), 1) for side in sample.size)
        sample.resize((height, width), Kernel(self.interpolation), snap=True)

    def after(self, spec: SampleSpec) -> SampleSpec:
        return replace(spec, size=None)


@dataclass(frozen=True)
class Tile(Step):
    """Repeat the image from its top left corner until it has this size. It never crops."""

    size: SizeOption

    def __post_init__(self) -> None:
        as_size(self.size)

    def apply(self, sample: LazySample, rng: Random) -> None:
        rows, columns = np.subtract(as_size(self.size), sample.size).clip(0).tolist()
        sample.pad(Margins(0, rows, 0, columns), mode="repeat")

    def after(self, spec: SampleSpec) -> SampleSpec:
        if spec.size is None:
            return spec
        height, width = map(max, spec.size, as_size(self.size))
        return replace(spec, size=(height, width))
