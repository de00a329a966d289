"""Augmentation policies such as RandAugment, with torchvision's operations and strengths."""

import math
from collections.abc import Callable
from functools import cached_property
from random import Random
from typing import Annotated, Any, Literal

import numpy as np

from seglab.core.errors import ConfigError
from seglab.core.sample import Array, Sample, Size
from seglab.core.value_ranges import NonNegative, Positive, Range
from seglab.transforms import colour
from seglab.transforms.colour import on_colour_channels
from seglab.transforms.lazy_sample import Fill, LazySample, check_fill
from seglab.transforms.resample import WarpInterpolation, cast_like
from seglab.transforms.step import SampleSpec, Step, draw_index

GEOMETRIC = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
ENHANCEMENTS = {
    "Brightness": colour.brightness,
    "Color": colour.saturation,
    "Contrast": colour.contrast,
    "Sharpness": colour.sharpness,
}
TONAL = ("Posterize", "Solarize", "AutoContrast", "Equalize")
WITHOUT_STRENGTH: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda image: image,
    "AutoContrast": colour.autocontrast,
    "Equalize": colour.equalize,
    "Invert": colour.invert,
}
ALL_OPERATIONS = ("Identity", *GEOMETRIC, *ENHANCEMENTS, *TONAL)
TOP_LEVEL = 9
"""The highest strength level of AutoAugment and AugMix, whose levels run from 0 to 9."""
MAX_OPERATIONS = 100

Draw = tuple[str, float]
"""An augmentation operation's name, such as "Rotate", and its strength from -1 to 1."""


class Policy(Step):
    """The base class of RandAugment and the like, which apply random operations to each sample."""

    interpolation: WarpInterpolation = "nearest"
    fill: Fill = 0

    random = changes_colours = reorients = True
    # What the operations do at full strength.
    shear, shift_share, shift_pixels, degrees, enhancement = 0.3, 150 / 331, 0, 30, 0.9
    bits = 8, 4
    """The number of bits that Posterize keeps at strength 0 and at full strength."""

    def draw(self, rng: Random) -> list[Draw]:
        raise NotImplementedError

    def apply(self, sample: LazySample, rng: Random) -> str:
        return self.perform(sample, self.draw(rng))

    def after(self, spec: SampleSpec) -> SampleSpec:
        check_fill(self.fill, spec.channels)
        return super().after(spec)

    @property
    def top_level(self) -> int:
        """The magnitude at which an operation has its full strength."""
        return getattr(self, "num_magnitude_bins", TOP_LEVEL + 1) - 1

    def perform(self, sample: LazySample, draws: list[Draw]) -> str:
        """Apply the operations in order, and return their names and magnitudes."""
        words = []
        for name, signed in draws:
            strength = abs(signed) if name in TONAL else signed
            if name in GEOMETRIC:
                matrix = self._matrix(name, strength, sample.size)
                sample.warp(matrix, self.interpolation, self.fill)
            else:
                sample.image = on_colour_channels(self._recoloured, sample.image, name, strength)
            level = "" if name in WITHOUT_STRENGTH else f" {round(strength * self.top_level)}"
            words.append(name + level)
        return ", ".join(word for word in words if word != "Identity")

    def _matrix(self, name: str, strength: float, size: Size) -> Array:
        """Return the 2 x 3 matrix of a shear, shift or rotation, from output to source pixels."""
        matrix, axis = np.eye(2, 3), int(name.endswith("Y"))
        if name.startswith("Shear"):
            # About the image's corner, which is half a pixel from the first pixel's centre.
            matrix[axis, 1 - axis] = shear = self.shear * strength
            matrix[axis, 2] = shear / 2
        elif name.startswith("Translate"):
            farthest = self.shift_share * size[1 - axis] + self.shift_pixels
            matrix[axis, 2] = -int(round(farthest * strength, 6))
        else:
            angle, centre = math.radians(self.degrees * strength), (np.array(size[::-1]) - 1) / 2
            matrix[:, :2] = [math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]
            matrix[:, 2] = centre - matrix[:, :2] @ centre
        return matrix

    def _recoloured(self, image: Array, name: str, strength: float) -> Array:
        if name in ENHANCEMENTS:
            return ENHANCEMENTS[name](image, 1 + self.enhancement * strength)
        if name == "Posterize":
            most, least = self.bits
            return colour.posterize(image, round(most - (most - least) * strength))
        if name == "Solarize":
            return colour.solarize(image, 1 - strength)
        return WITHOUT_STRENGTH[name](image)


class RandAugment(Policy, name="randaug"):
    """Apply `num_ops` randomly chosen augmentations, each with its own random magnitude."""

    num_ops: Annotated[int, Range(0, MAX_OPERATIONS)] = 2
    magnitude: NonNegative = 9
    magnitude_std: float = 0
    """The deviation of Gaussian noise on `magnitude`. `inf` draws uniformly from 0 up to it."""
    magnitude_max: float = 10
    num_magnitude_bins: Annotated[int, Range(2)] = 31

    def __post_init__(self) -> None:
        if not (self.magnitude_std >= 0 and self.magnitude_max >= 0):  # Both may be infinite.
            raise ConfigError("magnitude_std and magnitude_max must be 0 or more.")

    @property
    def augments(self) -> bool:
        return self.num_ops > 0

    @property
    def cap(self) -> float:
        return min(self.magnitude_max, self.top_level)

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
        return round(min(max(magnitude, 0), self.cap)) / self.top_level


class TrivialAugment(Policy, name="trivialaug"):
    """Apply one random operation at a uniformly random strength, as `TrivialAugmentWide` does."""

    num_magnitude_bins: Annotated[int, Range(2)] = 31

    shear, shift_share, shift_pixels, degrees, enhancement = 0.99, 0, 32, 135, 0.99
    bits = 8, 2

    def draw(self, rng: Random) -> list[Draw]:
        strength = draw_index(rng, self.num_magnitude_bins) / self.top_level
        return [_pick(rng, ALL_OPERATIONS, strength)]


class AutoAugment(Policy, name="autoaug"):
    """Apply a random one of the 25 pairs of operations that AutoAugment learnt on a dataset."""

    policy: Literal["imagenet", "cifar10", "svhn"] = "imagenet"

    def __post_init__(self) -> None:
        _ = self._pairs  # Loaded here, so that workers need not each import torchvision.

    def draw(self, rng: Random) -> list[Draw]:
        pair = self._pairs[draw_index(rng, len(self._pairs))]
        applied = ((name, level or 0) for name, chance, level in pair if rng.random() < chance)
        return [_pick(rng, (name,), level / TOP_LEVEL) for name, level in applied]

    @cached_property
    def _pairs(self) -> list[Any]:
        from torchvision import transforms

        return transforms.AutoAugment(transforms.AutoAugmentPolicy(self.policy)).policies


class AugMix(Policy, name="augmix"):
    """Blend the image with the results of several random chains of operations.

    Chains with different geometry could not share one mask. So if the sample has a mask or extra
    inputs, the first chain's geometric operations are applied to the whole sample, and the chains
    then differ only in their colour operations.
    """

    interpolation: WarpInterpolation = "bilinear"
    severity: Annotated[int, Range(1, TOP_LEVEL + 1)] = 3
    mixture_width: Annotated[int, Range(1, MAX_OPERATIONS)] = 3
    chain_depth: Annotated[int, Range(-1, MAX_OPERATIONS)] = -1
    """The number of operations in each chain. -1 picks a random number from 1 to 3."""
    alpha: Positive = 1.0
    all_ops: bool = True

    shift_share, bits = 1 / 3, (4, 0)

    def draw(self, rng: Random) -> list[Draw]:
        names = (*GEOMETRIC, *TONAL, *(ENHANCEMENTS if self.all_ops else ()))
        depth = self.chain_depth if self.chain_depth > 0 else 1 + draw_index(rng, 3)
        return [_pick(rng, names, draw_index(rng, self.severity) / TOP_LEVEL) for _ in range(depth)]

    def apply(self, sample: LazySample, rng: Random) -> str:
        chains, captions = [self.draw(rng) for _ in range(self.mixture_width)], []
        if sample.has_maps:
            captions.append(self.perform(sample, [x for x in chains[0] if x[0] in GEOMETRIC]))
            chains = [[draw for draw in chain if draw[0] not in GEOMETRIC] for chain in chains]
        weights = np.random.default_rng(rng.getrandbits(64))
        kept = weights.beta(self.alpha, self.alpha)
        shares = (1 - kept) * weights.dirichlet([self.alpha] * self.mixture_width)
        source = Sample(sample.original.id, sample.image)
        blend = np.multiply(source.image, kept, dtype=np.float32)
        for chain, share in zip(chains, shares, strict=True):
            captions.append(self.perform(branch := LazySample(source), chain))
            blend += np.multiply(branch.image, share, dtype=np.float32)
        sample.image = cast_like(blend, source.image)
        return " | ".join(filter(None, captions))


def _pick(rng: Random, names: tuple[str, ...], strength: float) -> Draw:
    return names[draw_index(rng, len(names))], strength if rng.random() < 0.5 else -strength
