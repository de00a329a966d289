"""The rules for classification. docs/defaults.md gives them in a page."""

from __future__ import annotations

import math

from seglab.autotune.choices import Budget, Choice, Freedom, length, multiple_of
from seglab.autotune.frozen import Encoding, affordable_encoding, work_of_image
from seglab.autotune.networks import largest_network
from seglab.index.statistics import DatasetStatistics

BATCH = 32
IMBALANCED = 5
MOST_EPOCHS = 30
TRAINING_SHARE = 0.85

PATCHES = range(64, 257, 8)
BYTES_A_PATCH = 100
FEW_IMAGES = 2000
PASSES_TO_FINE_TUNE = 30
SIDES = (96, 128, 160, 192, 224)
WANTED_EPOCHS = 8


def choose(survey: DatasetStatistics, budget: Budget, freedom: Freedom) -> list[Choice]:
    """Every setting, whether or not the user has made it already."""
    # A patch is never less than four of the image's own pixels wide.
    most = min(max(survey.area // 16, PATCHES[0]), PATCHES[-1])
    patches = range(PATCHES[0], most + 1, PATCHES.step)
    encoding = affordable_encoding(survey, budget, freedom, patches, BYTES_A_PATCH, most)
    lavish = budget.work > PASSES_TO_FINE_TUNE * survey.images * work_of_image(most)
    if encoding and not (lavish and survey.images > FEW_IMAGES):
        return [*_frozen(survey, encoding), *_balance(survey)]
    return [*_fine_tuned(survey, budget, freedom), *_balance(survey)]


def _frozen(survey: DatasetStatistics, encoding: Encoding) -> list[Choice]:
    why = f"{survey.images:,} images and this time are too little to improve on a strong encoder"
    optimizer = {"optimizer": "adamw", "optimizer.lr": 1e-3, "optimizer.head_lr_factor": 1.0}
    return [
        *encoding.choices(survey, why),
        Choice(
            {**optimizer, "optimizer.weight_decay": 1.0, "batch_size": _batch(survey)},
            "Strong weight decay keeps the head from learning the images by heart.",
        ),
        *length(MOST_EPOCHS * survey.images / _batch(survey)),
    ]


def _fine_tuned(survey: DatasetStatistics, budget: Budget, freedom: Freedom) -> list[Choice]:
    network = largest_network(budget)
    pixels = TRAINING_SHARE * budget.work / network.work_a_pixel
    affordable = math.sqrt(pixels / (WANTED_EPOCHS * survey.images))
    side = min(max(multiple_of(32, min(affordable, max(survey.size))), SIDES[0]), SIDES[-1])
    choices = []
    if freedom.network:
        rates = {"optimizer.lr": 3e-4, "optimizer.head_lr_factor": 10.0, "optimizer.clip_norm": 1.0}
        choices = [
            Choice(
                {"model": "timm", "model.name": network.encoder, "transforms.size": [side, side]},
                "The largest network and images that there is time to train on.",
            ),
            Choice(
                {"optimizer": "adamw", **rates, "batch_size": _batch(survey)},
                "The new head must learn faster than the pretrained encoder.",
            ),
        ]
    train = "transforms.train"
    choices.append(
        Choice(
            {f"{train}.random_resized_crop.scale": [0.4, 1.0]},
            "Pretrained weights need only mild augmentation.",
        )
    )
    if survey.sided:
        reason = "The classes have a left and a right, so a mirror image would mislead."
        choices.append(Choice({f"{train}.random_horizontal_flip.p": 0.0}, reason))
    images = min(pixels / side**2, MOST_EPOCHS * survey.images)
    return [*choices, *length(images / _batch(survey))]


def _batch(survey: DatasetStatistics) -> int:
    return min(BATCH, multiple_of(4, survey.images / 4))


def _balance(survey: DatasetStatistics) -> list[Choice]:
    most, fewest = max(survey.shown, default=1), min(survey.shown, default=1)
    if most < IMBALANCED * fewest:
        return []
    reason = f"Classes have from {fewest:,} to {most:,} images, so the rare ones weigh more."
    return [Choice({"loss.frequency_power": -0.5}, reason)]
