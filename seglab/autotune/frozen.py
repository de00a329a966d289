"""The rule that both tasks share: when to train only a head, on a frozen DINOv2's features."""

from __future__ import annotations

import math
from dataclasses import dataclass

from seglab.autotune.choices import Budget, Choice, Freedom, multiple_of
from seglab.index.statistics import DatasetStatistics

PATCH = 14
SHARE_OF_WORK = 0.5
WITH_VALIDATION = 1.25
"""The val split is not looked at, so it is taken to be a quarter of the training split's size."""
SHARE_OF_MEMORY = 0.25


@dataclass(frozen=True)
class Encoding:
    """One pass of the encoder over the training images, and perhaps over their mirror images."""

    patches: int
    views: int
    work: float

    def size(self, survey: DatasetStatistics) -> list[int]:
        """The images' usual shape, with about this many patches."""
        scale = math.sqrt(self.patches * PATCH**2 / survey.area)
        return [multiple_of(PATCH, side * scale) for side in survey.size]

    def choices(self, survey: DatasetStatistics, why: str) -> list[Choice]:
        """The model and the recipe."""
        size = self.size(survey)
        model = {"model": "dinov2", "model.freeze": "encoder", "model.remember": True}
        mirrors = "Mirror images would mislead" if survey.sided else "No time for mirror images"
        return [
            Choice({**model, "model.img_size": size}, f"{why}, so a head learns on frozen DINOv2."),
            Choice(
                {"transforms": "whole", "transforms.size": size},
                "Each image is encoded once, whole, at a size that there is time for.",
            ),
            Choice(
                {"transforms.train.random_horizontal_flip.p": 0.5 if self.views > 1 else 0.0},
                "There is time to encode mirror images too." if self.views > 1 else f"{mirrors}.",
            ),
        ]


def work_of_image(patches: int) -> float:
    """DINOv2-small's linear layers, and its attention."""
    return (43e6 * patches + 18e3 * patches**2) / 100e9


def affordable_encoding(
    survey: DatasetStatistics,
    budget: Budget,
    freedom: Freedom,
    patches: range,
    bytes_a_patch: float,
    mirrored_from: int,
) -> Encoding | None:
    """The most patches of a range that fit. Mirror images join if `mirrored_from` fit twice."""
    if budget.on_gpu or not (freedom.network and freedom.pipelines) or survey.channels != 3:
        return None

    def encoding(count: int, views: int) -> Encoding | None:
        work = survey.images * work_of_image(count) * (views - 1 + WITH_VALIDATION)
        memory = survey.images * views * count * bytes_a_patch
        fits = work <= SHARE_OF_WORK * budget.work and memory <= SHARE_OF_MEMORY * budget.memory
        return Encoding(count, views, work) if fits else None

    views = 2 if not survey.sided and encoding(mirrored_from, 2) else 1
    return next(filter(None, (encoding(count, views) for count in reversed(patches))), None)
