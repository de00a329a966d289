"""Transforms of colour, and random erasing. They do not change masks or extra maps."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import ClassVar, Literal

import numpy as np

from seglab.core.sample import Array
from seglab.transforms import colour
from seglab.transforms.builtin.cropping import draw_box
from seglab.transforms.lazy_sample import LazySample, per_channel
from seglab.transforms.resample import cast_like
from seglab.transforms.step import (
    RandomlyApplied,
    SampleSpec,
    Step,
    check_between,
    check_colours,
    check_range,
)

Jitter = float | tuple[float, float]
"""The largest deviation from no change, or the lowest and highest factor."""
Adjustment = tuple[Callable[[Array, float], Array], float, float]


@dataclass(frozen=True)
class ColorJitter(Step):
    """With probability `p`, jitter brightness, contrast, saturation and hue in random order."""

    brightness: Jitter = 0.0
    contrast: Jitter = 0.0
    saturation: Jitter = 0.0
    hue: Jitter = 0.0
    p: float = 1.0

    random: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_between("p", self.p, 0, 1)
        _ = self._adjustments

    def apply(self, sample: LazySample, rng: Random) -> None:
        if rng.random() < self.p:
            sample.image = colour.on_colour_channels(
                lambda rgb: self._jitter(rgb, rng), sample.image
            )

    def after(self, spec: SampleSpec) -> SampleSpec:
        check_colours(spec)
        return spec

    def _jitter(self, image: Array, rng: Random) -> Array:
        for adjust, low, high in sorted(self._adjustments, key=lambda _: rng.random()):
            image = adjust(image, rng.uniform(low, high))
        return image

    @cached_property
    def _adjustments(self) -> list[Adjustment]:
        adjustments: list[Adjustment] = []
        for adjust in (colour.brightness, colour.contrast, colour.saturation, colour.hue):
            name = adjust.__name__
            neutral, lowest, highest = (0, -0.5, 0.5) if name == "hue" else (1, 0, math.inf)
            bounds = getattr(self, name)
            if not isinstance(bounds, tuple):
                check_between(name, bounds, 0, highest)
                bounds = max(neutral - bounds, lowest), neutral + bounds
            check_range(name, bounds, lowest, highest)
            if bounds != (neutral, neutral):
                adjustments.append((adjust, bounds[0], bounds[1]))
        return adjustments


@dataclass(frozen=True)
class RandomGrayscale(RandomlyApplied):
    """With probability `p`, put the grey level in all three channels."""

    p: float = 0.1

    def apply(self, sample: LazySample, rng: Random) -> None:
        if rng.random() < self.p:
            sample.image = colour.on_colour_channels(colour.greyscale, sample.image)

    def after(self, spec: SampleSpec) -> SampleSpec:
        check_colours(spec)
        return spec


@dataclass(frozen=True)
class RandomErase(RandomlyApplied):
    """With probability `p`, overwrite a random box of the image. The mask is not changed."""

    scale: tuple[float, float] = (0.02, 0.33)
    ratio: tuple[float, float] = (0.3, 3.3)
    """The range of the box's height divided by its width."""
    value: float | tuple[float, ...] | Literal["random"] = 0.0
    inplace: bool = False
    """Accepted for Model Zoo's specs. The input is never changed."""

    follows_normalisation: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("scale", self.scale, 0, 1)
        check_range("ratio", self.ratio, 0.001)

    def apply(self, sample: LazySample, rng: Random) -> None:
        if rng.random() >= self.p:
            return
        box = draw_box(rng, sample.size, self.scale, (1 / self.ratio[1], 1 / self.ratio[0]))
        if box is None:
            return
        image = sample.image.copy()
        if self.value == "random":
            patch = np.random.default_rng(rng.getrandbits(64)).normal(size=image[box.slices].shape)
        else:
            patch = np.array(per_channel(self.value, sample.channels, "value"))
        image[box.slices] = cast_like(patch, image)
        sample.image = image

    def after(self, spec: SampleSpec) -> SampleSpec:
        if self.value != "random":
            per_channel(self.value, spec.channels, "value")
        return spec
