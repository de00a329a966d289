"""Flips and 90-degree rotations."""

from dataclasses import replace
from random import Random

from seglab.core.value_ranges import Probability
from seglab.transforms.lazy_sample import LazySample
from seglab.transforms.step import SampleSpec, Step, draw_index


class RandomHorizontalFlip(Step, name="random_horizontal_flip"):
    p: Probability = 0.5

    random = reorients = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        sample.flip(horizontally=rng.random() < self.p)


class RandomVerticalFlip(RandomHorizontalFlip, name="random_vertical_flip"):
    def apply(self, sample: LazySample, rng: Random) -> None:
        sample.flip(vertically=rng.random() < self.p)


class Rotate90(Step, name="quarter_turns"):
    """Rotate anticlockwise by `num_rotations` times 90 degrees; clockwise if it is negative."""

    num_rotations: int = 1

    reorients = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        sample.rotate90(self.num_rotations)

    def after(self, spec: SampleSpec) -> SampleSpec:
        size = spec.size[::-1] if spec.size and self.num_rotations % 2 else spec.size
        return replace(super().after(spec), size=size)


class RandomRotate90(Step, name="random_quarter_turns"):
    """Rotate by a random multiple of 90 degrees, or of 180 degrees if the image is not square."""

    random = reorients = True

    def apply(self, sample: LazySample, rng: Random) -> str:
        height, width = sample.size
        quarters = draw_index(rng, 4) if height == width else 2 * draw_index(rng, 2)
        sample.rotate90(quarters)
        return f"{90 * quarters} degrees"
