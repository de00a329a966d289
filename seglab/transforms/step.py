"""The base classes of transforms, their random generators, and checks of their parameters."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from random import Random
from typing import ClassVar, Literal

import numpy as np
import torch
from typing_extensions import dataclass_transform

from seglab.core.errors import ConfigError
from seglab.core.sample import Size
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.lazy_sample import LazySample

SizeOption = int | tuple[int, ...]
"""An image size as a config gives it: one number, or (height, width)."""
RandomKey = tuple[int, ...]
"""The run's seed, the epoch and a sample's position, which together seed its augmentation."""
Values = Literal["integers", "zero_to_one", "normalised"]

MAX_SIDE = 32766
"""The longest side that OpenCV can warp."""
TRANSFORMS: dict[str, type["Step"]] = {}
"""The built-in transforms by their config name, as in `class Resize(Step, name="resize")`."""


@dataclass(frozen=True)
class SampleSpec:
    """The channels, size and value range of samples, for checking a pipeline without any data."""

    channels: int = 3
    extras: tuple[tuple[str, int], ...] = ()
    extra_affines: tuple[tuple[str, ChannelAffine], ...] = ()
    """The normalisation of each extra input, like depth, whose mean and std the dataset gives."""
    masked: bool = False
    needs_placement: bool = False
    """Whether predictions must be mapped back onto the source image, as in evaluation."""
    fixed_channels: bool = True
    """Whether transforms must keep the channel count, because the model is built for `channels`."""
    size: Size | None = None
    values: Values = "integers"


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class Step:
    """The base class of transforms. Each is a frozen dataclass, whose fields are its options.

    Only a subclass outside seglab needs the `@dataclass(frozen=True)` decorator for that.
    """

    random: ClassVar[bool] = False
    """Whether the transform uses random numbers. For a user's subclass, the default is True."""
    is_builtin: ClassVar[bool] = True
    """Whether the transform is part of seglab, and so never uses the global random generators."""
    cacheable: ClassVar[bool] = False
    """Whether the output may be cached with the decoded images, if the transform runs first."""
    normalises: ClassVar[bool] = False
    """Whether the transform converts the image from its integer range to floats."""
    follows_normalisation: ClassVar[bool] = False
    """Whether the transform runs last, not before normalisation, when an override adds it."""
    changes_colours: ClassVar[bool] = False
    """Whether the transform changes colours, and so must run before normalisation."""
    reorients: ClassVar[bool] = False
    """Whether the transform flips, rotates or warps the image, which scoring could not undo."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if cls.__module__.startswith("seglab."):
            dataclass(frozen=True)(cls)
            TRANSFORMS.update({name: cls} if name else {})
            return
        # A user's subclass may be random or uncacheable even if its built-in base is not.
        own = (kind for kind in cls.__mro__ if not kind.__module__.startswith("seglab."))
        stated = {attribute for kind in own for attribute in vars(kind)}
        cls.is_builtin = False
        cls.random = cls.random or "random" not in stated
        cls.cacheable = cls.cacheable and "cacheable" in stated

    def apply(self, sample: LazySample, rng: Random) -> str | None:
        """Transform `sample` in place, with `rng`. A built-in may return a caption of its draw."""
        raise NotImplementedError

    def after(self, spec: SampleSpec) -> SampleSpec:
        """Describe the output for such an input. Raise ConfigError if it cannot be handled."""
        if self.changes_colours and spec.values == "normalised":
            raise ConfigError(
                "This transform changes colours, so it cannot follow normalisation. "
                "Leave out `_after_`, or name an earlier transform."
            )
        if self.reorients:
            check_invertible(spec)
        return spec

    @property
    def augments(self) -> bool:
        """Whether the transform varies a sample at random. Placing a crop does not count."""
        return self.random and getattr(self, "p", 1) != 0

    def needs_floats(self, spec: SampleSpec) -> bool:
        """Whether the transform works only on float images, and so must run after `to_tensor`."""
        return False

    def changed(self) -> dict[str, object]:
        """Return the parameters that differ from their defaults."""
        shown = ((f, getattr(self, f.name)) for f in fields(self) if f.repr)
        return {f.name: value for f, value in shown if f.default is MISSING or f.default != value}


class SizedStep(Step):
    """The base class of transforms with a `size` option, whose height and width are `target`."""

    size: SizeOption

    def __post_init__(self) -> None:
        as_size(self.size)

    @cached_property
    def target(self) -> Size:
        return as_size(self.size)


def as_size(size: SizeOption, name: str = "size") -> Size:
    sides = [size] if isinstance(size, int) else list(size)
    if len(sides) not in (1, 2) or not all(0 < side <= MAX_SIDE for side in sides):
        raise ConfigError(
            f"{name} must be one number or [height, width], from 1 to {MAX_SIDE}, not {sides}."
        )
    return sides[0], sides[-1]


def check_order(**ranges: tuple[float, float]) -> None:
    for name, (low, high) in ranges.items():
        if low > high:
            raise ConfigError(f"{name} must give the lower bound first, not {[low, high]}.")


def check_invertible(spec: SampleSpec) -> None:
    if spec.needs_placement:
        raise ConfigError(
            "Segmentation is scored on the source image, so evaluation can move pixels only by "
            "seglab's own resizes, crops and padding. Put this transform under transforms.train."
        )


def draw_index(rng: Random, count: int) -> int:
    return int(rng.random() * count)


def generator(key: RandomKey, name: str) -> Random:
    """Return a generator for one sample and transform, so that no other changes its numbers."""
    # Python hashes a text seed with SHA-512, in a third of the time NumPy takes to start a stream.
    return Random(f"{[int(part) for part in key]}{name}")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and `random`, and restore them afterwards."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed ^ 0x9E3779B9)  # Otherwise torch and NumPy draw the same bits.
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])
