"""The autotuning rules for classification. docs/defaults.md describes them."""

from __future__ import annotations

import math

from seglab.autotune.choices import (
    FLIP,
    TRAINING_SHARE,
    Budget,
    Choice,
    Freedom,
    length,
    multiple_of,
)
from seglab.autotune.networks import Encoding, affordable_encoding, largest_network, work_of_image
from seglab.index.statistics import DatasetStatistics

BATCH = 32
IMBALANCED = 5
MOST_EPOCHS = 30

PATCHES = range(64, 257, 8)
BYTES_PER_PATCH = 100
FEW_IMAGES = 2000
PASSES_TO_FINE_TUNE = 30
SIDES = (96, 128, 160, 192, 224)
WANTED_EPOCHS = 8


def choose(stats: DatasetStatistics, budget: Budget, freedom: Freedom) -> list[Choice]:
    """Propose a classifier, image size, optimiser and run length. The user's settings win later."""
    # Limit the number of ViT patches, so that each covers at least 4 x 4 original pixels.
    most = min(max(stats.area // 16, PATCHES[0]), PATCHES[-1])
    patches = range(PATCHES[0], most + 1, PATCHES.step)
    encoding = affordable_encoding(stats, budget, freedom, patches, BYTES_PER_PATCH, most)
    can_fine_tune = budget.work > PASSES_TO_FINE_TUNE * stats.images * work_of_image(most)
    if encoding and not (can_fine_tune and stats.images > FEW_IMAGES):
        return [*_frozen(stats, encoding), *_balance(stats)]
    return [*_fine_tuned(stats, budget, freedom), *_balance(stats)]


def _frozen(stats: DatasetStatistics, encoding: Encoding) -> list[Choice]:
    why = f"{stats.images:,} images and this time are too little to improve on a strong encoder"
    optimizer = {"optimizer": "adamw", "optimizer.lr": 1e-3, "optimizer.head_lr_factor": 1.0}
    return [
        *encoding.choices(stats, why),
        Choice(
            {**optimizer, "optimizer.weight_decay": 1.0, "batch_size": _batch(stats)},
            "Strong weight decay keeps the head from memorising the images.",
        ),
        *length(MOST_EPOCHS * stats.images / _batch(stats)),
    ]


def _fine_tuned(stats: DatasetStatistics, budget: Budget, freedom: Freedom) -> list[Choice]:
    network = largest_network(budget)
    pixels = TRAINING_SHARE * budget.work / network.work_per_pixel
    affordable = math.sqrt(pixels / (WANTED_EPOCHS * stats.images))
    side = min(max(multiple_of(32, min(affordable, max(stats.size))), SIDES[0]), SIDES[-1])
    choices = []
    if freedom.network:
        rates = {"optimizer.lr": 3e-4, "optimizer.head_lr_factor": 10.0, "optimizer.clip_norm": 1.0}
        choices = [
            Choice(
                {"model": "timm", "model.name": network.encoder, "transforms.size": [side, side]},
                "The largest network and images that there is time to train on.",
            ),
            Choice(
                {"optimizer": "adamw", **rates, "batch_size": _batch(stats)},
                "The new head must learn faster than the pretrained encoder.",
            ),
        ]
    reason = "Pretrained weights need only mild augmentation."
    choices.append(Choice({"transforms.train.random_resized_crop.scale": [0.4, 1.0]}, reason))
    if stats.sided:
        reason = "The classes have a left and a right, so a flip would mislead."
        choices.append(Choice({FLIP: 0.0}, reason))
    images = min(pixels / side**2, MOST_EPOCHS * stats.images)
    return [*choices, *length(images / _batch(stats))]


def _batch(stats: DatasetStatistics) -> int:
    return min(BATCH, multiple_of(4, stats.images / 4))


def _balance(stats: DatasetStatistics) -> list[Choice]:
    most, fewest = max(stats.shown, default=1), min(stats.shown, default=1)
    if most < IMBALANCED * fewest:
        return []
    reason = f"Classes have from {fewest:,} to {most:,} images, so the rare ones weigh more."
    return [Choice({"loss.frequency_power": -0.5}, reason)]
