"""Segmentation metrics: mIoU and the other pixel scores, and the ranking of images."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from seglab.core.errors import DataError
from seglab.core.sample import Array, Batch, Placement, Sample
from seglab.drawing import classes_in, overlay, panel_figure
from seglab.inference.predictor import as_tensor
from seglab.inference.windows import crop, materialise
from seglab.labels import LabelScheme
from seglab.metrics.base import (
    PANEL_SIDE,
    ImageResult,
    Review,
    Scored,
    Scorer,
    panel_size,
    positions_of,
)
from seglab.metrics.confusion import Confusions, class_iou, confusion_matrix
from seglab.metrics.intervals import bootstrap_interval
from seglab.metrics.scores import Scores, mean_of, ratio
from seglab.sources.source import Source
from seglab.tasks.segmentation.cityscapes import CityscapesScores, is_cityscapes
from seglab.tasks.segmentation.segmenter import class_logits, masks_from_logits
from seglab.transforms.resample import resize_nearest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ERROR_COLOUR = (255, 40, 40)
SMALL_CLASS_SHARE = 0.002
"""A class that covers less of an image than this has a lower weight in the soft Dice score."""


class Agreement:
    """A logits callback that sums one image's loss and, if `by_class`, its soft Dice terms."""

    def __init__(self, truth: Tensor, labels: LabelScheme, by_class: bool = False) -> None:
        self._truth, self._labels = truth, labels
        self.loss = 0.0
        """The cross-entropy, summed over the labelled pixels."""
        self._sums = torch.zeros(3, labels.num_classes, dtype=torch.float64) if by_class else None

    def __call__(self, rows: range, columns: range, logits: Tensor) -> None:
        truth = crop(self._truth, rows, columns).to(logits.device).long()
        scored = truth < min(self._labels.num_classes, len(logits))
        if self._labels.void_class is not None:
            scored &= truth != self._labels.void_class
        truth = (truth * scored)[..., None]
        log_probabilities = logits.movedim(0, -1).log_softmax(-1)
        of_truth = log_probabilities.gather(-1, truth)[..., 0]
        precise = torch.float32 if logits.is_mps else torch.float64  # Apple's GPUs lack float64.
        self.loss -= float(of_truth.masked_fill(~scored, 0).sum(dtype=precise))
        if self._sums is not None:
            classes, length = truth[scored][:, 0].cpu(), len(self._sums[0])
            self._sums[0] += torch.bincount(classes, of_truth[scored].exp().cpu(), length)
            self._sums[1] += torch.bincount(classes, minlength=length)
            self._sums[2] += log_probabilities[scored].exp().square().sum(0).cpu()

    @property
    def disagreement(self) -> float | None:
        """One minus the mean soft Dice score of the true and predicted classes, if `by_class`.

        Probabilities are squared, so that a low probability over a large area adds little.
        """
        if self._sums is None:
            return None
        overlap, area, predicted = self._sums
        weights = ((area + predicted) / (2 * SMALL_CLASS_SHARE * area.sum())).clamp(max=1)
        misses = 1 - 2 * overlap / (area + predicted).clamp(min=1e-9)
        return float((misses * weights).sum() / weights.sum())


@dataclass
class ScoredMask(Scored):
    """A predicted mask, with its own confusion matrix."""

    counts: Tensor
    agreement: Agreement


class SegmentationScorer(Scorer):
    """Computes mIoU from one confusion matrix of the split, at the ground truth's resolution."""

    def _create_counts(self) -> int:
        classes = self.labels.num_classes
        self.matrix = torch.zeros(classes, classes, dtype=torch.int64)
        self._cityscapes: CityscapesScores | None = None
        return 2 * classes

    def add_benchmark_scores(self, source: Source) -> None:
        if is_cityscapes(self.labels):
            self._cityscapes = CityscapesScores(source)

    def targets(self, sample: Sample) -> Batch:
        assert sample.truth is not None
        placement = torch.tensor([sample.placement])
        return {"truth": as_tensor(sample.truth)[None], "placement": placement}

    def update_from_predictor(self, predict: Callable[..., Tensor], batch: Batch) -> list[Scored]:
        agreements = self._agreements(batch)
        return self._count([predict(agreements[0])], agreements, batch)

    def update(self, batch: Batch) -> list[Scored]:
        agreements = self._agreements(batch)
        masks = self.engine.predict(batch["image"], _placements(batch), callbacks=agreements)
        return self._count(masks, agreements, batch)

    def update_from_logits(self, logits: Tensor, batch: Batch) -> list[Scored]:
        logits, agreements = class_logits(logits.detach(), batch["image"]), self._agreements(batch)
        masks = masks_from_logits(logits, _placements(batch), agreements)
        return self._count(masks, agreements, batch)

    def _agreements(self, batch: Batch) -> list[Agreement]:
        return [
            Agreement(truth, self.labels, self._finds_label_issues)
            for truth in _ground_truths(batch)
        ]

    def _count(
        self, masks: Sequence[Tensor], agreements: Sequence[Agreement], batch: Batch
    ) -> list[Scored]:
        """Count predicted masks, whose logits have been passed to `agreements`."""
        scored: list[Scored] = []
        rows = zip(positions_of(batch), masks, agreements, _ground_truths(batch), strict=False)
        for position, prediction, agreement, truth in rows:
            counts = confusion_matrix(truth, prediction, self.labels)
            self.matrix += counts
            if self._cityscapes:
                self._cityscapes.add(position, prediction)
            union = counts.sum(0) + counts.sum(1) - counts.diagonal()
            self._add_sample(position, torch.cat([counts.diagonal(), union]), agreement.loss)
            scored.append(ScoredMask(position, prediction, counts, agreement))
        return scored

    def tensors(self) -> list[Tensor]:
        return [self.matrix, *super().tensors()]

    def scores(self, split: str, resolution: str) -> Scores:
        counts = self.matrix.numpy()
        if not counts.any():
            raise DataError(
                f"The split '{split}' has no labelled pixel, so there is nothing to score. "
                "For images without labels, use `seglab predict`."
            )
        iou = class_iou(counts, self.labels.void_class)
        scores = self._make_scores(
            (counts.diagonal(), counts.sum(1), counts.sum(0)),
            resolution,
            {"pixel_accuracy": float(counts.trace() / counts.sum())},
            name="miou",
            value=mean_of(iou),
            per_class=self._by_name(iou),
            split=split,
            interval=bootstrap_interval(self._by_unit.numpy(), self._mious),
        )
        return self._cityscapes.added_to(scores, counts) if self._cityscapes else scores

    def _mious(self, counts: Array) -> Array:
        ious = ratio(*np.hsplit(counts, 2))
        if self.labels.void_class is not None:
            ious[:, self.labels.void_class] = np.nan
        return np.nanmean(ious, axis=1)


class SegmentationReview(Review):
    """Ranks images by pixel accuracy, or by soft Dice if the scorer looks for label issues."""

    header = ("image", "pixel_accuracy", "miou", "labelled_pixels")

    def __init__(self, source: Source, to_image: Callable[[Array], Array], worst: int) -> None:
        super().__init__(source, to_image, worst)
        self._total = torch.zeros((self.labels.num_classes,) * 2, dtype=torch.int64)
        self._kept: list[tuple[float, int, Array, Array, Array]] = []
        """The worst images so far: quality, position, image, ground truth and prediction."""

    def add(self, batch: Batch, scored: Sequence[ScoredMask]) -> None:
        rows = zip(scored, batch["image"], _ground_truths(batch), _placements(batch), strict=False)
        for row, image, truth, place in rows:
            counts, disagreement = row.counts, row.agreement.disagreement
            if not (pixels := int(counts.sum())):
                continue
            self._total += counts
            accuracy = int(counts.trace()) / pixels
            miou = mean_of(class_iou(counts.numpy(), self.labels.void_class))
            quality = accuracy if disagreement is None else 1 - disagreement
            mistaken = divmod(int(counts.clone().fill_diagonal_(0).argmax()), len(counts))
            cells = (round(accuracy, 6), round(miou, 6), pixels)
            self._results.append(ImageResult(quality, row.position, *mistaken, cells))
            if len(self._kept) < self.worst or quality < self._kept[-1][0]:
                step = max(place.image.height // (4 * PANEL_SIDE), 1)
                shown = image[(..., *place.image.slices)][..., ::step, ::step]
                shown = materialise(shown).permute(1, 2, 0)
                self._keep(quality, row.position, shown.cpu(), truth.cpu(), row.prediction.cpu())

    def _keep(self, quality: float, position: int, image: Tensor, *masks: Tensor) -> None:
        size = panel_size((masks[0].shape[0], masks[0].shape[1]))
        truth, prediction = (resize_nearest(mask.numpy(), size).copy() for mask in masks)
        shown = self._panel((image.float() if image.is_floating_point() else image).numpy(), size)
        entry = (quality, position, shown, truth, prediction)
        self._kept = heapq.nsmallest(self.worst, [*self._kept, entry])

    def confusions(self) -> Confusions:
        cells = self._total.nonzero().tolist()
        return {(true, predicted): int(self._total[true, predicted]) for true, predicted in cells}

    def panels(self) -> list[tuple[int, list[Array]]]:
        return [
            (position, [image, *(overlay(image, mask, self.labels) for mask in masks)])
            for _, position, image, *masks in self._kept
        ]

    def figure(self) -> Figure:
        rows, captions = [], []
        for (position, panels), kept in zip(self.panels(), self._kept, strict=True):
            rows.append([*panels, self._errors(*kept[2:])])
            captions.append(
                [self._caption(position), "ground truth", "prediction", f"{1 - kept[0]:.1%} wrong"]
            )
        shown = classes_in((mask for entry in self._kept for mask in entry[3:]), self.labels)
        return panel_figure(rows, labels=self.labels, captions=captions, classes=shown)

    def _errors(self, image: Array, truth: Array, prediction: Array) -> Array:
        unscored = (truth == self.labels.ignore_label) | (truth == self.labels.void_class)
        marked = image // 2
        marked[(truth != prediction) & ~unscored] = ERROR_COLOUR
        return marked


def _placements(batch: Batch) -> list[Placement]:
    """Return how each image of a batch is aligned with its ground truth."""
    return [Placement.from_rows(rows) for rows in batch["placement"].tolist()]


def _ground_truths(batch: Batch) -> list[Tensor]:
    """Return the part of each row's ground truth that its image covers."""
    rows = zip(batch["truth"], _placements(batch), strict=True)
    return [truth[place.source.slices] for truth, place in rows]
