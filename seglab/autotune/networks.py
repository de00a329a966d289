"""The networks that autotuning chooses from, with estimates of their compute and memory costs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from seglab.autotune.choices import FLIP, Budget, Choice, Freedom, multiple_of
from seglab.index.statistics import DatasetStatistics

BATCH_SHARE_OF_MEMORY = 0.6
DINOV2_ENCODER = "vit_small_patch14_reg4_dinov2.lvd142m"
"""The default encoder of `model=dinov2`, which this module's cost estimates assume."""
PATCH = 14
ENCODING_SHARE_OF_WORK = 0.5
FEATURES_SHARE_OF_MEMORY = 0.25
WITH_VALIDATION = 1.25
"""The number of training and validation images, as a multiple of the training images alone.

Autotuning never sees the validation split, and assumes it is a quarter of the training split.
"""


@dataclass(frozen=True)
class Network:
    """A convolutional encoder to fine-tune, with its crop size, batch size and cost per pixel."""

    encoder: str
    least_work: float
    """The smallest compute budget (`Budget.work`) at which this network beats the smaller ones."""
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
    """Return the largest candidate network that fits the budget's training time and memory."""
    for network in reversed(NETWORKS):
        memory = network.batch_size * network.crop**2 * network.bytes_per_pixel
        if network.least_work <= budget.work and memory <= BATCH_SHARE_OF_MEMORY * budget.memory:
            return network
    return NETWORKS[0]


@dataclass(frozen=True)
class Encoding:
    """A plan to run a frozen DINOv2 once over the training images, and cache its features."""

    patches: int
    views: int
    """The versions of each image that are encoded: 1, or 2 if its horizontal flip is too."""
    work: float

    def choices(self, statistics: DatasetStatistics, why: str) -> list[Choice]:
        """Return the settings for this plan: a frozen DINOv2, and a fixed size for the images."""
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
    """Estimate DINOv2-small's CPU core-seconds per image: its linear layers plus its attention."""
    return (43e6 * patches + 18e3 * patches**2) / 100e9


def affordable_encoding(
    statistics: DatasetStatistics,
    budget: Budget,
    freedom: Freedom,
    patches: range,
    bytes_per_patch: float,
    flips_from: int,
) -> Encoding | None:
    """Plan to cache frozen DINOv2 features, at the highest resolution that fits the budget.

    Resolutions are in ViT patches per image, and `patches` lists the candidates. Flipped copies are
    cached too, if the budget covers them at a resolution of `flips_from`. Return None if no
    resolution fits, or if caching does not suit the run (on a GPU, for example).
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
