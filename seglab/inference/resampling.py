"""Bilinear resizing of one part of an image, so that the whole result never has to exist."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from seglab.core.sample import Size
from seglab.inference.lazy_image import as_read

Normalise = Callable[[Tensor], Tensor]
"""Turns any part of (N, C, H, W) images into the floats that the model takes."""


@dataclass(frozen=True)
class Stretch:
    """The pixels `part` of an axis that is resized from `before` pixels to `after`."""

    before: int
    after: int
    part: range

    @property
    def needs(self) -> range:
        """The pixels of the original axis that this part is made from."""
        if self.before == self.after:
            return self.part
        first, last = self._centres(torch.tensor([self.part[0], self.part[-1]])).tolist()
        return range(int(first), min(int(last) + 2, self.before))

    def apply(self, needed: Tensor, axis: int) -> Tensor:
        """Resize the last axis (-1) or the one before (-2), which holds the pixels `needs`."""
        if self.before == self.after:
            return needed
        centres = self._centres(torch.arange(self.part.start, self.part.stop)) - self.needs.start
        low = centres.long().to(needed.device)
        high = (low + 1).clamp(max=needed.shape[axis] - 1)
        share = centres.frac().float().to(needed.device)
        # With the channels last, as models leave them, each pixel is one block to copy.
        pixels = needed.movedim(-3, -1)
        ends = (pixels.index_select(axis - 1, index) for index in (low, high))
        return next(ends).lerp_(next(ends), share.view(-1, *[1] * -axis)).movedim(-1, -3)

    def _centres(self, pixels: Tensor) -> Tensor:
        return ((pixels.double() + 0.5) * (self.before / self.after) - 0.5).clamp(min=0)


@dataclass(frozen=True)
class Resized:
    """(N, C, H, W) images as they would be if normalised and resized to `size`."""

    images: Tensor
    size: Size
    normalise: Normalise

    @classmethod
    def by(cls, scale: float, images: Tensor, normalise: Normalise) -> Resized:
        """The images at `scale` times their size."""
        height, width = (max(round(side * scale), 1) for side in images.shape[2:])
        return cls(images, (height, width), normalise)

    def part(self, rows: range, columns: range) -> Tensor:
        """Work out these rows and columns only."""
        down = Stretch(self.images.shape[2], self.size[0], rows)
        across = Stretch(self.images.shape[3], self.size[1], columns)
        needed = as_read(cut(self.images, down.needs, across.needs))
        return resize_part(self.normalise(needed), down, across)


def cut(image: Tensor, rows: range, columns: range) -> Tensor:
    """A view of some rows and columns of a (..., H, W) tensor."""
    return image[..., rows.start : rows.stop, columns.start : columns.stop]


def resize_part(needed: Tensor, down: Stretch, across: Stretch) -> Tensor:
    """One part of a bilinear resize, from the rows and columns that it needs."""
    return down.apply(across.apply(needed, -1), -2)


def split(length: int, longest: int) -> list[range]:
    """Cut an axis into the fewest near-equal parts of at most `longest` pixels."""
    count = -(-length // max(longest, 1))
    return [range(length * i // count, length * (i + 1) // count) for i in range(count)]
