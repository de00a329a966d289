"""Flips and 90-degree rotations."""

from dataclasses import dataclass, replace
from random import Random

from seglab.transforms.lazy_sample import LazySample
from seglab.transforms.step import RandomlyApplied, SampleSpec, Step, draw_index


@dataclass(frozen=True)
class RandomHorizontalFlip(RandomlyApplied):
    """Flip left to right with probability `p`."""

    reorients = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        sample.flip(horizontally=rng.random() < self.p)


@dataclass(frozen=True)
class RandomVerticalFlip(RandomHorizontalFlip):
    """Flip top to bottom with probability `p`."""

    def apply(self, sample: LazySample, rng: Random) -> None:
        sample.flip(vertically=rng.random() < self.p)


@dataclass(frozen=True)
class Rotate90(Step):
    """Rotate anticlockwise by `num_rotations` times 90 degrees; clockwise if it is negative."""

    num_rotations: int = 1

    reorients = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        sample.rotate90(self.num_rotations)

    def after(self, spec: SampleSpec) -> SampleSpec:
        spec = super().after(spec)
        if spec.size is None or self.num_rotations % 2 == 0:
            return spec
        return replace(spec, size=(spec.size[1], spec.size[0]))


@dataclass(frozen=True)
class RandomRotate90(Step):
    """Rotate by a random multiple of 90 degrees, or of 180 degrees if the image is not square."""

    random = True
    reorients = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        sample.rotate90(self._draw(sample, rng))

    def describe_draw(self, sample: LazySample, rng: Random) -> str:
        return f"{90 * self._draw(sample, rng)} degrees"

    def _draw(self, sample: LazySample, rng: Random) -> int:
        return draw_index(rng, 4) if sample.size[0] == sample.size[1] else 2 * draw_index(rng, 2)
