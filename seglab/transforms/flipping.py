"""Steps that mirror or turn the image."""

from __future__ import annotations

from dataclasses import dataclass, replace
from random import Random
from typing import ClassVar

from seglab.transforms.frame import Frame
from seglab.transforms.step import Layout, Step, check_between, check_may_turn, draw_index


@dataclass(frozen=True)
class RandomHorizontalFlip(Step):
    """Mirror left to right with probability `p`."""

    p: float = 0.5

    random: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_between("p", self.p, 0, 1)

    def apply(self, frame: Frame, rng: Random) -> None:
        frame.flip(horizontally=rng.random() < self.p)

    def after(self, layout: Layout) -> Layout:
        check_may_turn(layout)
        return layout


@dataclass(frozen=True)
class RandomVerticalFlip(RandomHorizontalFlip):
    """Mirror top to bottom with probability `p`."""

    def apply(self, frame: Frame, rng: Random) -> None:
        frame.flip(vertically=rng.random() < self.p)


@dataclass(frozen=True)
class QuarterTurns(Step):
    """Turn anticlockwise by so many right angles; a negative number turns clockwise."""

    num_rotations: int = 1

    def apply(self, frame: Frame, rng: Random) -> None:
        frame.turn(self.num_rotations)

    def after(self, layout: Layout) -> Layout:
        check_may_turn(layout)
        if layout.size is None or self.num_rotations % 2 == 0:
            return layout
        return replace(layout, size=(layout.size[1], layout.size[0]))


@dataclass(frozen=True)
class RandomRotate90(Step):
    """Choose evenly among the turns that keep the shape: four for a square, else two."""

    random: ClassVar[bool] = True

    def apply(self, frame: Frame, rng: Random) -> None:
        square = frame.size[0] == frame.size[1]
        frame.turn(draw_index(rng, 4) if square else 2 * draw_index(rng, 2))

    def after(self, layout: Layout) -> Layout:
        check_may_turn(layout)
        return layout
