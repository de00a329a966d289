"""Automatic augmentation policies. Masks and extra maps follow their geometric operations."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any, ClassVar, Literal

import numpy as np

from seglab.core.errors import ConfigError
from seglab.core.sample import Sample
from seglab.transforms.colour import on_colour_channels
from seglab.transforms.frame import Fill, Frame
from seglab.transforms.operations import ENHANCEMENTS, GEOMETRIC, TONAL, Reach
from seglab.transforms.resample import WarpInterpolation, cast_like
from seglab.transforms.step import (
    Layout,
    Step,
    check_between,
    check_colours,
    check_fill,
    check_may_turn,
    draw_index,
)

log = logging.getLogger(__name__)

Draw = tuple[str, float]
"""An operation and its signed strength."""

ALL_OPERATIONS = ("Identity", *GEOMETRIC, *ENHANCEMENTS, *TONAL)
TOP_LEVEL = 9
"""AutoAugment and AugMix count strength in levels from 0 to 9."""
MAX_OPERATIONS = 100


@dataclass(frozen=True)
class Policy(Step):
    """Draws a list of operations for each sample, and performs them."""

    interpolation: WarpInterpolation = "nearest"
    fill: Fill = 0

    random: ClassVar[bool] = True
    reach: ClassVar[Reach] = Reach()

    def draw(self, rng: Random) -> list[Draw]:
        """The operations for one sample."""
        raise NotImplementedError

    def apply(self, frame: Frame, rng: Random) -> None:
        self.perform(frame, self.draw(rng))

    def perform(self, frame: Frame, draws: list[Draw]) -> None:
        """Carry out operations, one after another."""
        for name, strength in draws:
            if name in GEOMETRIC:
                frame.warp(
                    self.reach.matrix(name, strength, frame.size), self.interpolation, self.fill
                )
            else:
                frame.image = on_colour_channels(self.reach.change(name, strength), frame.image)

    def after(self, layout: Layout) -> Layout:
        check_colours(layout)
        check_may_turn(layout)
        check_fill(self.fill, layout)
        return layout


@dataclass(frozen=True)
class RandAugment(Policy):
    """`num_ops` uniformly chosen operations, each with a magnitude drawn for it alone."""

    num_ops: int = 2
    magnitude: float = 9
    magnitude_std: float = 0
    """The deviation of a normal draw about `magnitude`; `inf` draws uniformly from 0 up to it."""
    magnitude_max: float = 10
    num_magnitude_bins: int = 31

    def __post_init__(self) -> None:
        check_between("num_ops", self.num_ops, 0, MAX_OPERATIONS)
        check_between("magnitude", self.magnitude, 0)
        check_between("num_magnitude_bins", self.num_magnitude_bins, 2)
        for name in ("magnitude_std", "magnitude_max"):
            if getattr(self, name) != math.inf:
                check_between(name, getattr(self, name), 0)
        if self.magnitude > self.cap:
            limit = (
                "magnitude_max" if self.cap < self.num_magnitude_bins - 1 else "num_magnitude_bins"
            )
            log.warning(
                "randaug: magnitude %g is lowered to %g, the most that %s=%g allows.",
                *(self.magnitude, self.cap, limit, getattr(self, limit)),
            )

    @property
    def cap(self) -> float:
        return min(self.magnitude_max, self.num_magnitude_bins - 1)

    def draw(self, rng: Random) -> list[Draw]:
        # Operations come first, so that runs that differ in magnitude still choose the same ones.
        picks = [_pick(rng, ALL_OPERATIONS, 1.0) for _ in range(self.num_ops)]
        return [(name, sign * self._strength(rng)) for name, sign in picks]

    def _strength(self, rng: Random) -> float:
        magnitude = self.magnitude
        if self.magnitude_std == math.inf:
            magnitude = rng.uniform(0, magnitude)
        elif self.magnitude_std:
            magnitude = rng.gauss(magnitude, self.magnitude_std)
        return round(min(max(magnitude, 0), self.cap)) / (self.num_magnitude_bins - 1)


@dataclass(frozen=True)
class TrivialAugment(Policy):
    """One uniformly chosen operation at a uniform strength, with wide ranges."""

    num_magnitude_bins: int = 31

    reach: ClassVar[Reach] = Reach(
        shear=0.99, shift_share=0, shift_pixels=32, degrees=135, enhancement=0.99, bits=(8, 2)
    )

    def __post_init__(self) -> None:
        check_between("num_magnitude_bins", self.num_magnitude_bins, 2)

    def draw(self, rng: Random) -> list[Draw]:
        strength = draw_index(rng, self.num_magnitude_bins) / (self.num_magnitude_bins - 1)
        return [_pick(rng, ALL_OPERATIONS, strength)]


@dataclass(frozen=True)
class AutoAugment(Policy):
    """One of the 25 pairs of operations that were learnt on a data set."""

    policy: Literal["imagenet", "cifar10", "svhn"] = "imagenet"

    def __post_init__(self) -> None:
        _ = self._pairs  # here, so that workers need not each import torchvision

    def draw(self, rng: Random) -> list[Draw]:
        pair = self._pairs[draw_index(rng, len(self._pairs))]
        return [
            _pick(rng, (name,), (level or 0) / TOP_LEVEL)
            for name, probability, level in pair
            if rng.random() < probability
        ]

    @cached_property
    def _pairs(self) -> list[Any]:
        from torchvision import transforms

        return transforms.AutoAugment(transforms.AutoAugmentPolicy(self.policy)).policies


@dataclass(frozen=True)
class AugMix(Policy):
    """A random blend of the image with several chains of operations on it.

    A blend of differently moved copies has no one mask. So a sample with a mask or extra maps
    makes the first chain's moves as a whole, and the chains then differ in colour only.
    """

    interpolation: WarpInterpolation = "bilinear"
    severity: int = 3
    mixture_width: int = 3
    chain_depth: int = -1
    """Operations in a chain; -1 draws from 1 to 3."""
    alpha: float = 1.0
    all_ops: bool = True

    reach: ClassVar[Reach] = Reach(shift_share=1 / 3, bits=(4, 0))

    def __post_init__(self) -> None:
        check_between("severity", self.severity, 1, TOP_LEVEL + 1)
        check_between("mixture_width", self.mixture_width, 1, MAX_OPERATIONS)
        check_between("chain_depth", self.chain_depth, -1, MAX_OPERATIONS)
        if not 0 < self.alpha < math.inf:
            raise ConfigError(f"alpha must be above 0, not {self.alpha}.")

    def draw(self, rng: Random) -> list[Draw]:
        names = (*GEOMETRIC, *TONAL, *(ENHANCEMENTS if self.all_ops else ()))
        depth = self.chain_depth if self.chain_depth > 0 else 1 + draw_index(rng, 3)
        return [_pick(rng, names, draw_index(rng, self.severity) / TOP_LEVEL) for _ in range(depth)]

    def apply(self, frame: Frame, rng: Random) -> None:
        chains = [self.draw(rng) for _ in range(self.mixture_width)]
        if frame.has_maps:
            self.perform(frame, [draw for draw in chains[0] if draw[0] in GEOMETRIC])
            chains = [[draw for draw in chain if draw[0] not in GEOMETRIC] for chain in chains]
        weights = np.random.default_rng(rng.getrandbits(64))
        kept = weights.beta(self.alpha, self.alpha)
        shares = (1 - kept) * weights.dirichlet([self.alpha] * self.mixture_width)
        source = Sample(frame.sample.id, frame.image)
        blend = np.multiply(source.image, kept, dtype=np.float32)
        for chain, share in zip(chains, shares, strict=True):
            branch = Frame(source)
            self.perform(branch, chain)
            blend += np.multiply(branch.image, share, dtype=np.float32)
        frame.image = cast_like(blend, source.image)


def _pick(rng: Random, names: tuple[str, ...], strength: float) -> Draw:
    return names[draw_index(rng, len(names))], strength if rng.random() < 0.5 else -strength
