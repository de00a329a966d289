"""What every step has in common, and the checks that steps share."""

from __future__ import annotations

import math
from dataclasses import MISSING, dataclass, fields
from random import Random
from typing import ClassVar, Literal

from seglab.core.errors import ConfigError
from seglab.core.sample import Size
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.frame import Fill, Frame, per_channel

SizeOption = int | tuple[int, ...]
"""One number, or height and width."""

Values = Literal["integers", "zero_to_one", "normalised"]

MAX_SIDE = 32766
"""The longest side that OpenCV can warp."""


@dataclass(frozen=True)
class Layout:
    """What is known, before any data is read, of the samples at one point of a pipeline."""

    channels: int = 3
    extras: tuple[tuple[str, int], ...] = ()
    extra_affines: tuple[tuple[str, ChannelAffine], ...] = ()
    """For extras whose statistics the data set states: what replaces the recipe's normalisation."""
    masked: bool = False
    placed: bool = False
    """Predictions must be mapped back onto the source image."""
    for_model: bool = True
    """A model that is built for `channels` comes next."""
    size: Size | None = None
    values: Values = "integers"


@dataclass(frozen=True)
class Step:
    """One operation of a recipe: a frozen dataclass that checks its own parameters."""

    random: ClassVar[bool] = False
    """It draws from its generator; other steps are not given one of their own.

    A user's step is taken to draw unless it says otherwise.
    """
    shipped: ClassVar[bool] = True
    """It is seglab's, and so leaves the global generators alone."""
    cacheable: ClassVar[bool] = False
    """Its result, at the start of a pipeline, is worth keeping on disk."""
    normalises: ClassVar[bool] = False
    """It takes the image out of its integer range."""
    follows_normalisation: ClassVar[bool] = False
    """When added to a recipe it goes last, and not before normalisation."""

    def __init_subclass__(cls) -> None:
        own = [kind for kind in cls.__mro__ if not kind.__module__.startswith("seglab.")]
        if cls in own:
            # What holds for a shipped step need not hold for a user's change to it.
            stated = {name for kind in own for name in vars(kind)}
            cls.shipped = False
            cls.random = cls.random or "random" not in stated
            cls.cacheable = cls.cacheable and "cacheable" in stated

    def apply(self, frame: Frame, rng: Random) -> None:
        """Do the step's work, or plan it."""
        raise NotImplementedError

    def after(self, layout: Layout) -> Layout:
        """The layout of the step's output. Raises ConfigError if it cannot work on this input."""
        return layout

    def needs_floats(self, layout: Layout) -> bool:
        """Whether the step, when added to a recipe, must come after the first normalisation."""
        return False

    def changed(self) -> dict[str, object]:
        """The parameters that differ from their defaults."""
        return {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if field.repr
            and (field.default is MISSING or field.default != getattr(self, field.name))
        }


def as_size(size: SizeOption, name: str = "size") -> Size:
    """Height and width, from both or from one number."""
    sides = (size,) if isinstance(size, int) else tuple(size)
    if len(sides) not in (1, 2) or not all(0 < side <= MAX_SIDE for side in sides):
        shown = size if isinstance(size, int) else list(size)
        raise ConfigError(
            f"{name} must be one number or [height, width], from 1 to {MAX_SIDE}, not {shown}."
        )
    return sides[0], sides[-1]


def check_between(name: str, value: float, low: float, high: float = math.inf) -> None:
    """Refuse a number outside its range. An open range still excludes infinity."""
    if not (low <= value <= high and math.isfinite(value)):
        wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ConfigError(f"{name} must be {wanted}, not {value}.")


def check_range(name: str, bounds: tuple[float, float], low: float, high: float = math.inf) -> None:
    """Refuse a pair that is out of order or outside its limits."""
    for bound in bounds:
        check_between(name, bound, low, high)
    if bounds[0] > bounds[1]:
        raise ConfigError(f"{name} must give the lower bound first, not {list(bounds)}.")


def check_fill(fill: Fill, layout: Layout) -> None:
    """Refuse a fill colour with the wrong number of channels."""
    if fill != "mean":
        per_channel(fill, layout.channels, "fill")


def check_colours(layout: Layout) -> None:
    """Refuse a colour change on values that no longer run from black to white."""
    if layout.values == "normalised":
        raise ConfigError(
            "This step changes colours, so it cannot follow normalisation. "
            "Leave out `_after_`, or name an earlier step."
        )


def check_may_turn(layout: Layout) -> None:
    """Refuse a move that could not be undone on the prediction."""
    if layout.placed:
        raise ConfigError(
            "Segmentation is scored on the source image, so evaluation can move pixels only by "
            "seglab's own resizes, crops and padding. Put this step under transforms.train."
        )


def draw_index(rng: Random, count: int) -> int:
    """A uniform draw on 0 to `count - 1`."""
    return int(rng.random() * count)
