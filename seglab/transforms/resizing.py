"""Steps that change the image's size and keep all of it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from random import Random
from typing import ClassVar

from seglab.core.errors import ConfigError
from seglab.core.sample import Size
from seglab.transforms.frame import Frame
from seglab.transforms.resample import Interpolation, Kernel
from seglab.transforms.step import Layout, SizeOption, Step, as_size, check_between, check_range

MAX_SCALE = 16
WORKING_SCALES = (0.01, 4)


@dataclass(frozen=True)
class Resize(Step):
    """Resize to [height, width], or until the shorter side has the one length given."""

    size: SizeOption
    interpolation: Interpolation = "bilinear"
    max_size: int | None = None
    antialias: bool | None = None
    """None antialiases until `to_tensor` or a normalisation, as with Pillow, and not after."""
    in_float: bool = False
    """Round once, at the end. Slower; it matters where a bicubic overshoots."""

    cacheable: ClassVar[bool] = True

    def __post_init__(self) -> None:
        shorter, _ = as_size(self.size)
        if self.max_size is not None and (self._stretches or self.max_size <= shorter):
            raise ConfigError("max_size needs `size` to be one number, and must be above it.")

    def apply(self, frame: Frame, rng: Random) -> None:
        antialias = not frame.is_tensor if self.antialias is None else self.antialias
        kernel = Kernel(self.interpolation, antialias, "float" if self.in_float else "fastest")
        frame.resize(self._target(frame.size), kernel)

    def after(self, layout: Layout) -> Layout:
        if self._stretches:
            return replace(layout, size=as_size(self.size))
        return replace(layout, size=layout.size and self._target(layout.size))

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
    """Resize by one factor, whatever the image's size."""

    factor: float

    cacheable: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_between("factor", self.factor, *WORKING_SCALES)

    def apply(self, frame: Frame, rng: Random) -> None:
        frame.resize(self._target(frame.size), Kernel())

    def after(self, layout: Layout) -> Layout:
        return replace(layout, size=layout.size and self._target(layout.size))

    def _target(self, size: Size) -> Size:
        height, width = (max(int(side * self.factor + 0.5), 1) for side in size)
        return height, width


@dataclass(frozen=True)
class RandomScale(Step):
    """Resize by a uniform factor. With a crop after it, only the cropped window is resampled."""

    scale: tuple[float, float] = (0.5, 2.0)
    interpolation: Interpolation = "bilinear"

    random: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_range("scale", self.scale, 0.001, MAX_SCALE)

    def draw(self, rng: Random) -> float:
        """What the step scales by, given its own fresh generator."""
        return rng.uniform(*self.scale)

    def apply(self, frame: Frame, rng: Random) -> None:
        factor = self.draw(rng)
        height, width = (max(round(side * factor), 1) for side in frame.size)
        frame.resize((height, width), Kernel(self.interpolation), loose=True)

    def after(self, layout: Layout) -> Layout:
        return replace(layout, size=None)


@dataclass(frozen=True)
class Tile(Step):
    """Repeat the image from its top left corner until it has this size. It never crops."""

    size: SizeOption

    def __post_init__(self) -> None:
        as_size(self.size)

    def apply(self, frame: Frame, rng: Random) -> None:
        frame.repeat(as_size(self.size))

    def after(self, layout: Layout) -> Layout:
        if layout.size is None:
            return layout
        height, width = map(max, layout.size, as_size(self.size))
        return replace(layout, size=(height, width))
