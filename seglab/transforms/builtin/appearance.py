"""Colour transforms and random erasing. They change only the image, not masks or extra inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Literal

import numpy as np

from seglab.core.sample import Array
from seglab.core.value_ranges import Probability, Range
from seglab.transforms import colour
from seglab.transforms.builtin.cropping import draw_box
from seglab.transforms.lazy_sample import LazySample, per_channel
from seglab.transforms.resample import cast_like
from seglab.transforms.step import AspectRatio, RandomlyApplied, SampleSpec, Step, check_order

Jitter = float | tuple[float, float]
"""A colour jitter amount: x for factors from 1 - x to 1 + x (hue: -x to x), or (low, high)."""
Adjustment = tuple[Callable[[Array, float], Array], float, float]


@dataclass(frozen=True)
class ColorJitter(Step):
    """With probability `p`, jitter brightness, contrast, saturation and hue in random order."""

    brightness: Jitter = 0.0
    contrast: Jitter = 0.0
    saturation: Jitter = 0.0
    hue: Jitter = 0.0
    p: Probability = 1.0

    random = True
    changes_colours = True

    def __post_init__(self) -> None:
        _ = self._adjustments

    @property
    def augments(self) -> bool:
        return bool(self.p and self._adjustments)

    def apply(self, sample: LazySample, rng: Random) -> None:
        for adjust, amount in self._draw(rng):
            sample.image = colour.on_colour_channels(adjust, sample.image, amount)

    def describe_draw(self, sample: LazySample, rng: Random) -> str:
        return ", ".join(f"{adjust.__name__} {amount:.2f}" for adjust, amount in self._draw(rng))

    def _draw(self, rng: Random) -> list[tuple[Callable[[Array, float], Array], float]]:
        if rng.random() >= self.p:
            return []
        shuffled = sorted(self._adjustments, key=lambda _: rng.random())
        return [(adjust, rng.uniform(low, high)) for adjust, low, high in shuffled]

    @cached_property
    def _adjustments(self) -> list[Adjustment]:
        adjustments: list[Adjustment] = []
        for adjust in (colour.brightness, colour.contrast, colour.saturation, colour.hue):
            name = adjust.__name__
            neutral, lowest, highest = (0, -0.5, 0.5) if name == "hue" else (1, 0, math.inf)
            bounds = getattr(self, name)
            if not isinstance(bounds, tuple):
                Range(0, highest).check(name, bounds)
                bounds = max(neutral - bounds, lowest), neutral + bounds
            Range(lowest, highest).check(name, bounds)
            check_order(**{name: bounds})
            if bounds != (neutral, neutral):
                adjustments.append((adjust, bounds[0], bounds[1]))
        return adjustments


@dataclass(frozen=True)
class RandomGrayscale(RandomlyApplied):
    """With probability `p`, convert the image to greyscale, keeping its three channels."""

    p: Probability = 0.1

    changes_colours = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        if rng.random() < self.p:
            sample.image = colour.on_colour_channels(colour.greyscale, sample.image)


@dataclass(frozen=True)
class RandomErase(RandomlyApplied):
    """With probability `p`, overwrite a random box of the image. The mask is not changed."""

    scale: tuple[Probability, Probability] = (0.02, 0.33)
    ratio: tuple[AspectRatio, AspectRatio] = (0.3, 3.3)
    """The range of the erased box's aspect ratio, as height divided by width."""
    value: float | tuple[float, ...] | Literal["random"] = 0.0
    inplace: bool = False
    """Ignored, as the input is never modified. It exists for Cerebras Model Zoo compatibility."""

    follows_normalisation = True

    def __post_init__(self) -> None:
        check_order(scale=self.scale, ratio=self.ratio)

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
