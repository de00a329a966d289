"""Colour transforms and random erasing. They change only the image, not masks or extra inputs."""

import math
from functools import cached_property
from random import Random
from typing import Annotated, Literal

import numpy as np

from seglab.core.value_ranges import Probability, Range
from seglab.transforms import colour
from seglab.transforms.builtin.cropping import AspectRatio, draw_box
from seglab.transforms.lazy_sample import LazySample, per_channel
from seglab.transforms.resample import cast_like
from seglab.transforms.step import SampleSpec, Step, check_order

Jitter = float | tuple[float, float]
"""A colour jitter amount: x for factors from 1 - x to 1 + x (hue: -x to x), or (low, high)."""


class ColorJitter(Step, name="color_jitter_with_prob"):
    """With probability `p`, jitter brightness, contrast, saturation and hue in random order."""

    brightness: Annotated[Jitter, Range(0)] = 0.0
    contrast: Annotated[Jitter, Range(0)] = 0.0
    saturation: Annotated[Jitter, Range(0)] = 0.0
    hue: Jitter = 0.0
    p: Probability = 1.0

    random = changes_colours = True

    def __post_init__(self) -> None:
        Range(-0.5 if isinstance(self.hue, tuple) else 0, 0.5).check("hue", self.hue)
        check_order(**self._bounds)

    @property
    def augments(self) -> bool:
        return bool(self.p and self._bounds)

    def apply(self, sample: LazySample, rng: Random) -> str:
        names = sorted(self._bounds, key=lambda _: rng.random()) if rng.random() < self.p else []
        amounts = {name: rng.uniform(*self._bounds[name]) for name in names}
        for name, amount in amounts.items():
            sample.image = colour.on_colour_channels(getattr(colour, name), sample.image, amount)
        return ", ".join(f"{name} {amount:.2f}" for name, amount in amounts.items())

    @cached_property
    def _bounds(self) -> dict[str, tuple[float, float]]:
        """The lowest and highest amount of each adjustment that has any effect."""
        bounds = {}
        for name, neutral in {"brightness": 1, "contrast": 1, "saturation": 1, "hue": 0}.items():
            if not isinstance(given := getattr(self, name), tuple):
                given = max(neutral - given, 0 if neutral else -math.inf), neutral + given
            if given != (neutral, neutral):
                bounds[name] = given
        return bounds


class RandomGrayscale(Step, name="random_grayscale"):
    """With probability `p`, convert the image to greyscale, keeping its three channels."""

    p: Probability = 0.1

    random = changes_colours = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        if rng.random() < self.p:
            sample.image = colour.on_colour_channels(colour.greyscale, sample.image)


class RandomErase(Step, name="random_erase"):
    """With probability `p`, overwrite a random box of the image. The mask is not changed."""

    p: Probability = 0.5
    scale: tuple[Probability, Probability] = (0.02, 0.33)
    ratio: tuple[AspectRatio, AspectRatio] = (0.3, 3.3)
    """The range of the erased box's aspect ratio, as height divided by width."""
    value: float | tuple[float, ...] | Literal["random"] = 0.0
    inplace: bool = False
    """Ignored, as the input is never modified. It exists for Cerebras Model Zoo compatibility."""

    random = follows_normalisation = True

    def __post_init__(self) -> None:
        check_order(scale=self.scale, ratio=self.ratio)

    def apply(self, sample: LazySample, rng: Random) -> None:
        ratio = 1 / self.ratio[1], 1 / self.ratio[0]
        if rng.random() >= self.p or not (box := draw_box(rng, sample.size, self.scale, ratio)):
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
