"""The networks that the rules of both tasks choose from, and what each one costs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from seglab.autotune.choices import FLIP, Budget, Choice, Freedom, multiple_of
from seglab.index.statistics import DatasetStatistics

BATCH_SHARE_OF_MEMORY = 0.6
DINOV2_ENCODER = "vit_small_patch14_reg4_dinov2.lvd142m"
"""The encoder of `model=dinov2`, whose costs are counted here."""
PATCH = 14
ENCODING_SHARE_OF_WORK = 0.5
FEATURES_SHARE_OF_MEMORY = 0.25
WITH_VALIDATION = 1.25
"""The rules never see the val split, and assume that it is a quarter of the training split."""


@dataclass(frozen=True)
class Network:
    """A convolutional encoder that is fine-tuned, with the crops that suit it and its costs."""

    encoder: str
    least_work: float
    """The smallest `Budget.work` at which it scores better than the smaller networks."""
    decoder_channels: int
    crop: int
    batch_size: int
    work_per_pixel: float
    bytes_per_pixel: int


NETWORKS = (
    Network("convnext_atto.d2_in1k", 0, 48, 160, 6, 2.0e-6, 1000),
    Network("convnext_pico.d1_in1k", 3000, 96, 224, 8, 4.5e-6, 2000),
    Network("convnext_tiny.in12k_ft_in1k", 20_000, 128, 384, 8, 11.0e-6, 3000),
)


def largest_network(budget: Budget) -> Network:
    """Return the largest network that there is time to train, and whose batch fits in memory."""
    for network in reversed(NETWORKS):
        memory = network.batch_size * network.crop**2 * network.bytes_per_pixel
        if network.least_work <= budget.work and memory <= BATCH_SHARE_OF_MEMORY * budget.memory:
            return network
    return NETWORKS[0]


@dataclass(frozen=True)
class Encoding:
    """One pass of a frozen DINOv2 over the training images. The features are then cached."""

    patches: int
    views: int
    """1, or 2 if the flipped images are encoded too."""
    work: float

    def choices(self, statistics: DatasetStatistics, why: str) -> list[Choice]:
        """Choose the model, and a pipeline that resizes whole images to this many patches."""
        scale = math.sqrt(self.patches * PATCH**2 / statistics.area)
        size = [multiple_of(PATCH, side * scale) for side in statistics.size]
        model = {"model": "dinov2", "model.freeze": "encoder", "model.remember": True}
        no_flips = "Flips would mislead." if statistics.sided else "There is no time for flips."
        return [
            Choice({**model, "model.img_size": size}, f"{why}, so a head learns on frozen DINOv2."),
            Choice(
                {"transforms": "whole", "transforms.size": size},
                "Each image is encoded once, whole, at a size that there is time for.",
            ),
            Choice(
                {FLIP: 0.5 if self.views > 1 else 0.0},
                "There is time to encode the flipped images too." if self.views > 1 else no_flips,
            ),
        ]


def work_of_image(patches: int) -> float:
    """Return the work of encoding one image: DINOv2-small's linear layers and its attention."""
    return (43e6 * patches + 18e3 * patches**2) / 100e9


def affordable_encoding(
    statistics: DatasetStatistics,
    budget: Budget,
    freedom: Freedom,
    patches: range,
    bytes_per_patch: float,
    flips_from: int,
) -> Encoding | None:
    """Return the encoding with the most `patches` that fits the budget, or None.

    Flipped images are encoded too if the budget allows two views of `flips_from` patches.
    """
    if budget.on_gpu or not (freedom.network and freedom.pipelines) or statistics.channels != 3:
        return None

    def encoding(count: int, views: int) -> Encoding | None:
        work = statistics.images * work_of_image(count) * (views - 1 + WITH_VALIDATION)
        memory = statistics.images * views * count * bytes_per_patch
        in_time = work <= ENCODING_SHARE_OF_WORK * budget.work
        in_memory = memory <= FEATURES_SHARE_OF_MEMORY * budget.memory
        return Encoding(count, views, work) if in_time and in_memory else None

    views = 2 if not statistics.sided and encoding(flips_from, 2) else 1
    return next(filter(None, (encoding(count, views) for count in reversed(patches))), None)
