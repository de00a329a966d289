"""The picture that a run leaves: some validation images with their truth and prediction."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from seglab.drawing import classes_in, overlay, panel_figure
from seglab.files import whole_file
from seglab.labels import LabelScheme
from seglab.metrics.scorers import Scored, placements_of
from seglab.sample import Array, Batch, Size

SEGMENTATIONS_SHOWN = 4
CLASSIFICATIONS_SHOWN = 12
CLASSIFICATIONS_IN_A_ROW = 4
LONGEST_SIDE = 640


class Examples:
    """Keeps small copies of a few images, spread over the `samples` that it will be offered."""

    def __init__(
        self, labels: LabelScheme, to_picture: Callable[[Array], Array], samples: int
    ) -> None:
        self._labels, self._to_picture, self._samples = labels, to_picture, samples
        self._offered = 0
        self._segmented: list[tuple[Array, Array, Array]] = []
        self._classified: list[tuple[Array, str]] = []

    def offer(self, batch: Batch, scored: Sequence[Scored]) -> None:
        """Take from a validation batch and the scorer's predictions for it."""
        classifying = "label" in batch
        shown = CLASSIFICATIONS_SHOWN if classifying else SEGMENTATIONS_SHOWN
        keep = self._keep_classified if classifying else self._keep_segmented
        for row, each in enumerate(scored):
            if self._offered % max(math.ceil(self._samples / shown), 1) == 0:
                keep(batch, row, each.prediction)
            self._offered += 1

    def _keep_segmented(self, batch: Batch, row: int, prediction: Tensor) -> None:
        place = placements_of(batch)[row]
        size = _small(place.source.size)
        picture = self._picture(batch["image"][row][(slice(None), *place.image.slices)], size)
        truth = batch["truth"][row][place.source.slices]
        self._segmented.append((picture, _shrink(truth, size), _shrink(prediction, size)))

    def _keep_classified(self, batch: Batch, row: int, prediction: Tensor) -> None:
        image = batch["image"][row]
        truth, predicted = (
            self._labels.names[int(x)] for x in (batch["label"][row], prediction.argmax())
        )
        caption = f"truth: {truth}\npredicted: {predicted}"
        self._classified.append((self._picture(image, _small(image.shape[1:])), caption))

    def _picture(self, image: Tensor, size: Size) -> Array:
        small = F.interpolate(image[None].float(), size, mode="bilinear", antialias=True)[0]
        return self._to_picture(small.permute(1, 2, 0).contiguous().cpu().numpy())

    def save(self, path: Path) -> None:
        """Draw the examples into a PNG file."""
        labels = self._labels
        if self._segmented:
            rows = [
                [picture, *(overlay(picture, mask, labels) for mask in masks)]
                for picture, *masks in self._segmented
            ]
            shown = classes_in((mask for _, *masks in self._segmented for mask in masks), labels)
            figure = panel_figure(rows, ("image", "truth", "prediction"), labels, classes=shown)
        elif self._classified:
            starts = range(0, len(self._classified), CLASSIFICATIONS_IN_A_ROW)
            lines = [self._classified[start : start + CLASSIFICATIONS_IN_A_ROW] for start in starts]
            figure = panel_figure(
                [[picture for picture, _ in line] for line in lines],
                captions=[[caption for _, caption in line] for line in lines],
            )
        else:
            return
        with whole_file(path) as file:
            figure.savefig(file, format="png")


def _small(size: Sequence[int]) -> Size:
    scale = min(LONGEST_SIDE / max(size), 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _shrink(mask: Tensor, size: Size) -> Array:
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for old, new in zip(mask.shape, size, strict=True)
    )
    return mask.cpu().numpy()[np.ix_(rows, columns)]
