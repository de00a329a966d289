"""MixUp and CutMix, which mix each sample of a training batch with the one before it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import torch

from seglab.core.sample import Batch, Box, Size
from seglab.core.value_ranges import Positive, Probability
from seglab.transforms.step import RandomKey, draw_index, generator

TARGETS = ("label", "mask", "valid_masks")
SECOND = "second_"
"""The prefix of the batch keys that hold the targets of the samples that were mixed in."""


class Mix(NamedTuple):
    """The random parameters of MixUp or CutMix for one batch."""

    share: float = 1.0
    """The weight of each sample's own image in the mix. The other image has the rest."""
    box: Box | None = None
    """The box that CutMix copies from the other image. None means that the images are blended."""


@dataclass(frozen=True)
class MixUp:
    """Blend two images, and weight each one's loss by its blend weight (Zhang et al., 2018)."""

    alpha: Positive = 0.8
    """The mixing weight is drawn from Beta(alpha, alpha). An alpha near 0 mixes little."""
    p: Probability = 1.0
    """The probability that a batch is mixed, once this transform has been picked for it."""
    name = "mixup"

    def draw(self, size: Size, rng: Random) -> Mix:
        return Mix(rng.betavariate(self.alpha, self.alpha))


@dataclass(frozen=True)
class CutMix:
    """Paste in a box of another image, with that part of its mask (Yun et al., 2019)."""

    alpha: Positive = 1.0
    p: Probability = 1.0
    name = "cutmix"

    def draw(self, size: Size, rng: Random) -> Mix:
        ratio, spans = math.sqrt(1 - rng.betavariate(self.alpha, self.alpha)), []
        for side in size:
            centre, half = draw_index(rng, side), int(side * ratio) // 2
            spans.append(range(max(centre - half, 0), min(centre + half, side)))
        rows, columns = spans
        box = Box(rows.start, columns.start, len(rows), len(columns))
        return Mix(1 - math.prod(box.size) / math.prod(size), box)


BATCH_TRANSFORMS: dict[str, Callable[..., MixUp | CutMix]] = {"mixup": MixUp, "cutmix": CutMix}


@dataclass(frozen=True)
class Mixer:
    """Applies MixUp or CutMix to each training batch, picking one at random if both are enabled."""

    transforms: tuple[MixUp | CutMix, ...]

    def __call__(
        self, batch: Batch, key: RandomKey, allocate: Callable[..., torch.Tensor] | None = None
    ) -> Mix:
        """Mix a batch in place. `allocate` can supply the tensors for the mixed-in targets."""
        rng, images = generator(key, "batch"), batch["image"]
        transform = self.transforms[draw_index(rng, len(self.transforms))]
        mix = transform.draw(tuple(images.shape[2:]), rng) if rng.random() < transform.p else Mix()
        moves_masks = mix.box is not None and "mask" in batch
        targets = [name for name in TARGETS if name in batch]
        if mix.box is not None:
            for name in ("image", *(targets if moves_masks else ())):
                window = batch[name][(..., *mix.box.slices)]
                window.copy_(window.roll(1, 0))
        elif mix.share < 1:
            others = images.roll(1, 0).mul_(1 - mix.share)
            images.mul_(mix.share).add_(others)
        if mix != Mix() and "affine" in batch:
            batch["affine"].fill_(math.nan)  # A mixed image has no single source image.
        # Every batch gets the same keys, mixed or not, so that a compiled model sees one layout.
        if "label" in batch or any(isinstance(each, MixUp) for each in self.transforms):
            batch["share"] = torch.full((len(images),), 1.0 if moves_masks else mix.share)
            for name in targets:
                second = batch[name].roll(1, 0)
                if allocate is not None:
                    second = allocate(SECOND + name, second.shape, second.dtype).copy_(second)
                batch[SECOND + name] = second
        return mix

    def __str__(self) -> str:
        return " or ".join(map(repr, self.transforms))
