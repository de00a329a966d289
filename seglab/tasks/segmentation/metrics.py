"""Segmentation metrics: mIoU and other per-pixel scores, and finding the worst predictions."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seglab import drawing
from seglab.core.errors import DataError
from seglab.core.sample import Array, Batch, Box, Placement, Sample
from seglab.inference.windows import crop
from seglab.labels import LabelScheme
from seglab.metrics.base import PANEL_SIDE, ImageResult, Pair, Scorer, positions_of
from seglab.metrics.intervals import bootstrap_interval
from seglab.metrics.scores import Scores, class_iou, mean_of, ratio
from seglab.tasks.segmentation.cityscapes import CityscapesScores, is_cityscapes
from seglab.tasks.segmentation.segmenter import LogitMap, choose_classes, class_logits

ERROR_COLOUR = (255, 40, 40)
PIXELS_AT_ONCE = 2**22
SPARSE_SHARE = 0.5
"""If a smaller share of the pixels is labelled, as with strokes, every score says so."""
SMALL_CLASS_SHARE = 0.002
"""A class that covers less than this fraction of an image counts less in its soft Dice score."""


def confusion_matrix(truth: Tensor, prediction: Tensor, labels: LabelScheme) -> Tensor:
    """Count pixels by true class (rows) and predicted class (columns), and return a CPU tensor.

    Pixels whose ground truth is the ignore label or the void (unlabelled) class are skipped.
    Predicting the void class for any other pixel counts as a misclassification.
    """
    classes, device = labels.num_classes, prediction.device
    counts = torch.zeros(classes**2 + 1, dtype=torch.int64, device=device)
    chunks = (mask.flatten().split(PIXELS_AT_ONCE) for mask in (truth, prediction))
    for chunk in zip(*chunks, strict=True):
        true, predicted = (values.to(device).int() for values in chunk)
        unscored = true == labels.ignore_label
        if labels.void_class is not None:
            unscored |= true == labels.void_class
        stray = ((true < 0) | (true >= classes) | (predicted >= classes)) & ~unscored
        if stray.any():
            raise DataError(
                f"Cannot score class {int(predicted[stray][0])} against label "
                f"{int(true[stray][0])}: the label scheme has {classes} classes. Check "
                "dataset.classes and the model's outputs, and run `seglab check`."
            )
        # Unscored pixels go to a spare cell, which is quicker than selecting the others.
        cells = (true * classes + predicted).masked_fill_(unscored, classes**2)
        counts += torch.bincount(cells, minlength=classes**2 + 1)
    return counts[:-1].view(classes, classes).cpu()


class Agreement:
    """Accumulates one image's cross-entropy and, if `by_class` is set, its soft Dice score.

    Call it with each strip of the image's logits, so that they need not all be in memory at once.
    """

    def __init__(self, truth: Tensor, labels: LabelScheme, by_class: bool = False) -> None:
        self._truth, self._labels, self._by_class = truth, labels, by_class
        self.loss = 0.0
        """The cross-entropy, summed over the labelled pixels."""
        self._sums = torch.zeros(3, labels.num_classes, dtype=torch.float64)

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
        if self._by_class:
            classes, length = truth[scored][:, 0].cpu(), len(self._sums[0])
            self._sums[0] += torch.bincount(classes, of_truth[scored].exp().cpu(), length)
            self._sums[1] += torch.bincount(classes, minlength=length)
            self._sums[2] += log_probabilities[scored].exp().square().sum(0).cpu()

    def soft_dice(self) -> float:
        """Return the mean soft Dice score of the true and predicted classes. Needs `by_class`."""
        # `predicted` sums squares, so that a low probability over a large area adds little.
        overlap, area, predicted = self._sums
        weights = ((area + predicted) / (2 * SMALL_CLASS_SHARE * area.sum())).clamp(max=1)
        dice = 2 * overlap / (area + predicted).clamp(min=1e-9)
        return float((dice * weights).sum() / weights.sum())


class SegmentationScorer(Scorer):
    """Computes mIoU from one confusion matrix over the split, at the ground truth's resolution.

    It also ranks the images: by pixel accuracy, or by soft Dice when looking for label errors.
    """

    header = ("image", "pixel_accuracy", "miou", "labelled_pixels")

    def __post_init__(self) -> None:
        super().__post_init__()
        classes = self.labels.num_classes
        self.matrix = torch.zeros(classes, classes, dtype=torch.int64)
        self._by_unit = torch.zeros(len(self._losses), 2 * classes, dtype=torch.int64)
        """For the bootstrap, a row per image group: class intersections, then class unions."""
        self._pixels = torch.zeros((), dtype=torch.int64)
        self._cityscapes: CityscapesScores | None = None
        self._shown: dict[int, list[Array]] = {}
        """Thumbnails of the image, ground truth and prediction of the worst images so far."""

    def add_benchmark_scores(self) -> None:
        if is_cityscapes(self.labels):
            self._cityscapes = CityscapesScores(self.source)

    def update(self, batch: Batch) -> None:
        boxes = [place.image for place in _placements(batch)]
        self._count(batch, self.predictor.segmenter.views(batch["image"], boxes))

    def update_from_logits(self, logits: Tensor, batch: Batch) -> None:
        rows = zip(class_logits(logits.detach(), batch["image"]), _placements(batch), strict=False)
        self._count(batch, ([LogitMap.of(row[(..., *place.image.slices)])] for row, place in rows))

    def update_from_sample(self, position: int, sample: Sample, members: Sequence[Any]) -> None:
        prepared, images = self.predictor.prepare(sample)
        batch = {
            "image": images,
            "truth": torch.from_numpy(np.require(prepared.truth, requirements=["C", "W"]))[None],
            "placement": torch.tensor([prepared.placement]),
            "index": torch.tensor([position]),
        }
        self._count(batch, [self.predictor.views(sample, members)[0]])

    def _count(self, batch: Batch, views_by_row: Iterable[list[LogitMap]]) -> None:
        rows = zip(positions_of(batch), _placements(batch), views_by_row, strict=False)
        for row, (position, place, views) in enumerate(rows):
            truth = batch["truth"][row][place.source.slices]
            agreement = Agreement(truth, self.labels, self.finds_label_issues)
            mask = choose_classes(views, place.source.size, self.labels.num_classes, agreement)
            counts = confusion_matrix(truth, mask, self.labels)
            hits, truths, predicted = counts.diagonal(), counts.sum(1), counts.sum(0)
            self.matrix += counts
            self._pixels += truth.numel()
            self._by_class += torch.stack([hits, truths, predicted])
            self._by_unit[self._units[position]] += torch.cat([hits, truths + predicted - hits])
            self._add_loss(position, agreement.loss)
            if self._cityscapes:
                self._cityscapes.add(position, mask)
            if not counts.any():
                continue
            self._results[position] = self._result(position, counts.numpy(), agreement)
            ranked = sorted([*self._shown, position], key=self._results.__getitem__)
            if position in (worst := ranked[: self.worst]):
                self._shown[position] = self._thumbnails(batch, row, place.image, truth, mask)
                self._shown = {each: self._shown[each] for each in worst}

    def _result(self, position: int, counts: Array, agreement: Agreement) -> ImageResult:
        accuracy = float(counts.trace() / counts.sum())
        miou = mean_of(class_iou(counts, self.labels.void_class))
        quality = agreement.soft_dice() if self.finds_label_issues else accuracy
        mistaken = divmod(int((counts - np.diag(counts.diagonal())).argmax()), len(counts))
        cells = (round(accuracy, 6), round(miou, 6), int(counts.sum()))
        pairs = {(row, col): int(counts[row, col]) for row, col in np.argwhere(counts).tolist()}
        return ImageResult(quality, position, *mistaken, cells, pairs)

    def _thumbnails(self, batch: Batch, row: int, box: Box, *masks: Tensor) -> list[Array]:
        step = max(max(box.size) // (4 * PANEL_SIDE), 1)
        down, across = (slice(each.start, each.stop, step) for each in box.slices)
        image = batch["image"][row : row + 1, :, down, across][0].permute(1, 2, 0).float().cpu()
        shown = self._thumbnail(image.numpy(), (len(masks[0]), masks[0].shape[1]))
        size = len(shown), shown.shape[1]
        return [shown, *(drawing.shrink_mask(x.cpu().numpy(), size, self.labels) for x in masks)]

    def task_scores(self) -> dict[str, Any]:
        counts = self.matrix.numpy()
        ious, share = class_iou(counts, self.labels.void_class), counts.sum() / int(self._pixels)
        return {
            "name": "miou",
            "value": mean_of(ious),
            "per_class": self._by_name(ious),
            "others": {"pixel_accuracy": float(counts.trace() / counts.sum())},
            "interval": bootstrap_interval(self._by_unit.numpy(), self._mious),
            "labelled_share": float(share) if share < SPARSE_SHARE else None,
        }

    def scores(self, split: str, resolution: str) -> Scores:
        scores, counts = super().scores(split, resolution), self.matrix.numpy()
        return self._cityscapes.added_to(scores, counts) if self._cityscapes else scores

    def _mious(self, counts: Array) -> Array:
        ious = ratio(*np.hsplit(counts, 2))
        if self.labels.void_class is not None:
            ious[:, self.labels.void_class] = np.nan
        return np.nanmean(ious, axis=1)

    def grid(self, positions: Sequence[int], pair: Pair | None = None) -> drawing.Grid:
        rows, captions, labels = [], [], self.labels
        for position in positions:
            (image, truth, prediction), result = self._shown[position], self._results[position]
            wrong = (truth != prediction) & (truth != labels.ignore_label)
            counts, count, caption = result.counts, sum(result.confusions.values()), "wrong"
            if pair:
                wrong = (truth == pair[0]) & (prediction == pair[1])
                count, caption = counts.get(pair, 0), " taken for ".join(map(labels.name_of, pair))
            errors = image // 2
            errors[wrong & (truth != labels.void_class)] = ERROR_COLOUR
            labelled = drawing.overlay_ground_truth(image, truth, labels)
            rows.append([image, labelled, drawing.overlay(image, prediction, labels), errors])
            name = drawing.short_path(self.source.name(position))
            share = count / sum(counts.values())
            captions.append([name, "ground truth", "prediction", f"{share:.1%} {caption}"])
        masks = (mask for position in positions for mask in self._shown[position][1:])
        return drawing.Grid(rows, captions, labels, drawing.classes_in(masks, labels))


def _placements(batch: Batch) -> list[Placement]:
    return [Placement.from_rows(rows) for rows in batch["placement"].tolist()]
