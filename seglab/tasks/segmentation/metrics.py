"""Segmentation metrics: mIoU and other per-pixel scores, and finding the worst predictions."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seglab import drawing
from seglab.core.errors import DataError
from seglab.core.sample import Array, Batch, Placement, Sample
from seglab.inference.predictor import as_tensor
from seglab.inference.windows import crop
from seglab.labels import LabelScheme
from seglab.metrics.base import PANEL_SIDE, ImageResult, Pair, Scorer, panel_size, positions_of
from seglab.metrics.confusion import class_iou, confusion_matrix
from seglab.metrics.intervals import bootstrap_interval
from seglab.metrics.scores import SPARSE_SHARE, Scores, mean_of, ratio
from seglab.tasks.segmentation.cityscapes import CityscapesScores, is_cityscapes
from seglab.tasks.segmentation.segmenter import LogitMap, choose_classes, class_logits

ERROR_COLOUR = (255, 40, 40)
SMALL_CLASS_SHARE = 0.002
"""A class that covers less than this fraction of an image counts less in its soft Dice score."""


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
            "truth": as_tensor(prepared.truth)[None],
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
            union = counts.sum(0) + counts.sum(1) - counts.diagonal()
            self.matrix += counts
            self._pixels += truth.numel()
            self._by_unit[self._units[position]] += torch.cat([counts.diagonal(), union])
            self._add_loss(position, agreement.loss)
            if self._cityscapes:
                self._cityscapes.add(position, mask)
            if not counts.any():
                continue
            self._results[position] = self._result(position, counts.numpy(), agreement)
            ranked = sorted([*self._shown, position], key=self._results.__getitem__)
            if position in (worst := ranked[: self.worst]):
                self._shown[position] = self._shrunk(batch, row, truth, mask)
                self._shown = {each: self._shown[each] for each in worst}

    def _result(self, position: int, counts: Array, agreement: Agreement) -> ImageResult:
        """Return one image's scores, given its confusion matrix `counts`."""
        accuracy = float(counts.trace() / counts.sum())
        miou = mean_of(class_iou(counts, self.labels.void_class))
        quality = agreement.soft_dice() if self.finds_label_issues else accuracy
        mistaken = divmod(int((counts - np.diag(counts.diagonal())).argmax()), len(counts))
        cells = (round(accuracy, 6), round(miou, 6), int(counts.sum()))
        pairs = {(row, col): int(counts[row, col]) for row, col in np.argwhere(counts).tolist()}
        return ImageResult(quality, position, *mistaken, cells, pairs)

    def _shrunk(self, batch: Batch, row: int, *masks: Tensor) -> list[Array]:
        """Return thumbnails of the image, ground truth and prediction of one sample in a batch."""
        box, size = _placements(batch)[row].image, panel_size((len(masks[0]), masks[0].shape[1]))
        step = max(max(box.size) // (4 * PANEL_SIDE), 1)
        down, across = (slice(each.start, each.stop, step) for each in box.slices)
        image = batch["image"][row : row + 1, :, down, across][0].permute(1, 2, 0).float().cpu()
        shrunk = (drawing.shrink_mask(mask.cpu().numpy(), size, self.labels) for mask in masks)
        return [self._panel(image.numpy(), size), *shrunk]

    def class_counts(self) -> Sequence[Array]:
        counts = self.matrix.numpy()
        return counts.diagonal(), counts.sum(1), counts.sum(0)

    def scores(self, split: str, resolution: str) -> Scores:
        counts = self.matrix.numpy()
        if not counts.any():
            raise DataError(
                f"The split '{split}' has no labelled pixel, so there is nothing to score. "
                "For images without labels, use `seglab predict`."
            )
        share = float(counts.sum() / int(self._pixels))
        scores = self._make_scores(
            "miou",
            class_iou(counts, self.labels.void_class),
            resolution,
            {"pixel_accuracy": float(counts.trace() / counts.sum())},
            labelled_share=share if share < SPARSE_SHARE else None,
            split=split,
            interval=bootstrap_interval(self._by_unit.numpy(), self._mious),
        )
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
    """Return where each image of a batch lies in its padded tensor and in its ground-truth mask."""
    return [Placement.from_rows(rows) for rows in batch["placement"].tolist()]
