"""Scorers: they take a split batch by batch, and count every sample once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from seglab.errors import DataError
from seglab.inference.classifier import Classifier
from seglab.inference.segmenter import Segmenter, class_logits, class_maps
from seglab.inference.tta import TTA
from seglab.inference.windows import Windows
from seglab.labels import LabelScheme
from seglab.metrics.agreement import Agreement
from seglab.metrics.intervals import MOST_UNITS, resampled_interval, wilson_interval
from seglab.metrics.scores import ConfusionMatrix, Scores, mean_of, ratio
from seglab.sample import Array, Batch, Placement, TaskName

TOP_RANKS = 5


class Scored(NamedTuple):
    """What became of one sample."""

    position: int
    """In the split."""
    prediction: Tensor
    """A class map, or the logarithms of the class probabilities."""
    counts: Tensor | None = None
    """A class map's confusion matrix."""
    agreement: Agreement | None = None


class Scorer(ABC):
    """Counts what a model gets right. Make one for each pass.

    `groups` has a number for each sample of the split; the interval resamples whole groups.
    """

    def __init__(self, labels: LabelScheme, groups: Array, counts_per_unit: int) -> None:
        self.labels, self._expected = labels, len(groups)
        distinct, numbers = np.unique(groups, return_inverse=True)
        self._units, self._groups = numbers % MOST_UNITS, len(distinct)
        units = min(len(distinct), MOST_UNITS)
        self._by_unit = torch.zeros(units, counts_per_unit, dtype=torch.int64)
        self._losses = torch.zeros(units, dtype=torch.float64)
        self._samples = torch.zeros((), dtype=torch.int64)

    @abstractmethod
    def update(self, batch: Batch, positions: Sequence[int]) -> list[Scored]:
        """Run the model on a batch, and count its first rows, which have these positions."""

    @abstractmethod
    def update_from_logits(
        self, logits: Tensor, batch: Batch, positions: Sequence[int]
    ) -> list[Scored]:
        """The same, where the model has already been run."""

    @abstractmethod
    def scores(self, split: str, resolution: str) -> Scores:
        """The scores of everything counted so far."""

    def tensors(self) -> list[Tensor]:
        """All the counts. On several ranks, sum each in place once before asking for scores."""
        return [self._by_unit, self._losses, self._samples]

    def _note(self, position: int, counts: Tensor, loss: float) -> None:
        self._by_unit[self._units[position]] += counts
        self._losses[self._units[position]] += loss
        self._samples += 1

    def _by_name(self, values: Array) -> dict[str, float]:
        named = enumerate(zip(self.labels.names, values.tolist(), strict=True))
        return {name: value for number, (name, value) in named if number != self.labels.void_class}

    def _common(
        self, hits: Array, truths: Array, claims: Array, resolution: str, method: dict[str, Any]
    ) -> dict[str, Any]:
        """The fields of `Scores` that follow from each class's counts in the same way."""
        by_class = {
            "dice": self._by_name(ratio(2 * hits, truths + claims)),
            # A class that occurs and is never predicted must lower the mean, not drop out of it.
            "precision": self._by_name(ratio(hits, np.maximum(claims, truths > 0))),
            "recall": self._by_name(ratio(hits, truths)),
        }
        protocol = {"labels": self.labels.name, "resolution": resolution, **method}
        if skipped := self._expected - int(self._samples):
            protocol["skipped_files"] = skipped
        return {
            "samples": int(self._samples),
            "groups": min(self._groups, int(self._samples)),
            "protocol": protocol,
            "loss": float(self._losses.sum()) / int(truths.sum()),
            "others": {name: mean_of(values.values()) for name, values in by_class.items()},
            "breakdowns": {f"per_class_{name}": values for name, values in by_class.items()},
        }


class SegmentationScorer(Scorer):
    """One confusion matrix over the split, at the ground truth's own resolution."""

    def __init__(self, labels: LabelScheme, groups: Array, segmenter: Segmenter) -> None:
        super().__init__(labels, groups, 2 * labels.num_classes)
        self.segmenter = segmenter
        self.matrix = ConfusionMatrix(labels)
        self.measures_disputes = False

    def update(self, batch: Batch, positions: Sequence[int]) -> list[Scored]:
        images, agreements = batch["image"], self.agreements(batch)
        normalise = batch.get("normalise", Tensor.float)
        maps = self.segmenter.predict(images, placements_of(batch), normalise, agreements)
        return self.count(maps, agreements, batch, positions)

    def update_from_logits(
        self, logits: Tensor, batch: Batch, positions: Sequence[int]
    ) -> list[Scored]:
        logits, agreements = class_logits(logits.detach(), batch["image"]), self.agreements(batch)
        maps = class_maps(logits, placements_of(batch), agreements)
        return self.count(maps, agreements, batch, positions)

    def agreements(self, batch: Batch) -> list[Agreement]:
        """What is to watch each row's logits."""
        return [Agreement(truth, self.labels, self.measures_disputes) for truth in truths_of(batch)]

    def count(
        self,
        maps: Sequence[Tensor],
        agreements: Sequence[Agreement],
        batch: Batch,
        positions: Sequence[int],
    ) -> list[Scored]:
        """Count class maps that have been made under the eyes of `agreements`."""
        scored = []
        rows = zip(positions, maps, agreements, truths_of(batch), strict=False)
        for position, prediction, agreement, truth in rows:
            own = ConfusionMatrix(self.labels, prediction.device)
            own.update(truth, prediction)
            counts = own.counts.cpu()
            self.matrix.counts += counts
            union = counts.sum(0) + counts.sum(1) - counts.diagonal()
            self._note(position, torch.cat([counts.diagonal(), union]), agreement.loss)
            scored.append(Scored(position, prediction, counts, agreement))
        return scored

    def tensors(self) -> list[Tensor]:
        return [self.matrix.counts, *super().tensors()]

    def scores(self, split: str, resolution: str) -> Scores:
        counts = self.matrix.counts.numpy()
        if not counts.any():
            raise DataError(
                f"The split '{split}' has no labelled pixel, so there is nothing to score. "
                "For pictures without labels, use `seglab predict`."
            )
        method = self.segmenter.describe()
        common = self._common(counts.diagonal(), counts.sum(1), counts.sum(0), resolution, method)
        common["others"]["pixel_accuracy"] = float(counts.trace() / counts.sum())
        return Scores(
            name="miou",
            value=self.matrix.miou(),
            per_class=self._by_name(self.matrix.iou()),
            split=split,
            interval=resampled_interval(self._by_unit.numpy(), self._mious),
            **common,
        )

    def _mious(self, counts: Array) -> Array:
        ious = ratio(*np.hsplit(counts, 2))
        if self.labels.void_class is not None:
            ious[:, self.labels.void_class] = np.nan
        return np.nanmean(ious, axis=1)


class ClassificationScorer(Scorer):
    """Accuracy, over the split and by class."""

    def __init__(self, labels: LabelScheme, groups: Array, classifier: Classifier) -> None:
        super().__init__(labels, groups, 2)
        self.classifier = classifier
        # Hits, truths, claims and top-5 hits by class: a matrix would not suit 20,000 classes.
        self._by_class = torch.zeros(4, labels.num_classes, dtype=torch.int64)

    def update(self, batch: Batch, positions: Sequence[int]) -> list[Scored]:
        return self.update_from_logits(self.classifier.predict(batch["image"]), batch, positions)

    def update_from_logits(
        self, logits: Tensor, batch: Batch, positions: Sequence[int]
    ) -> list[Scored]:
        logarithms = logits.detach()[: len(positions)].float().cpu().log_softmax(1)
        ranked = logarithms.topk(min(TOP_RANKS, logarithms.shape[1])).indices
        truth = batch["label"][: len(positions)].to(ranked)
        found = ranked == truth[:, None]
        chosen = (truth[found[:, 0]], truth, ranked[:, 0], truth[found.any(1)])
        for counts, classes in zip(self._by_class, chosen, strict=True):
            counts += torch.bincount(classes, minlength=len(counts))
        for row, position in enumerate(positions):
            counts = torch.tensor([int(found[row, 0]), 1])
            self._note(position, counts, -float(logarithms[row, truth[row]]))
        return list(map(Scored, positions, logarithms))

    def tensors(self) -> list[Tensor]:
        return [self._by_class, *super().tensors()]

    def scores(self, split: str, resolution: str) -> Scores:
        hits, truths, claims, top_hits = self._by_class.numpy()
        if not truths.any():
            raise DataError(f"The split '{split}' has no labelled image to score.")
        accuracy, per_class = float(hits.sum() / truths.sum()), ratio(hits, truths)
        common = self._common(hits, truths, claims, resolution, self.classifier.describe())
        common["others"]["mean_class_accuracy"] = mean_of(per_class)
        if self.labels.num_classes > TOP_RANKS:
            common["others"]["top5_accuracy"] = float(top_hits.sum() / truths.sum())
        # Resampling cannot draw a mistake that was not made, so it is too sure near 100%.
        resampled = resampled_interval(self._by_unit.numpy(), lambda n: n[:, 0] / n[:, 1])
        lows, highs = zip(resampled, wilson_interval(accuracy, int(truths.sum())), strict=True)
        return Scores(
            name="accuracy",
            value=accuracy,
            per_class=self._by_name(per_class),
            split=split,
            interval=(min(lows), max(highs)),
            **common,
        )


def placements_of(batch: Batch) -> list[Placement]:
    """How each image of a segmentation batch lies over its truth."""
    return [Placement.from_rows(rows) for rows in batch["placement"].tolist()]


def truths_of(batch: Batch) -> list[Tensor]:
    """The part of each row's truth that its image shows."""
    rows = zip(batch["truth"], placements_of(batch), strict=True)
    return [truth[place.source.slices] for truth, place in rows]


def make_scorer(
    task: TaskName,
    labels: LabelScheme,
    groups: Array,
    model: nn.Module,
    windows: Windows | None = None,
    tta: TTA | None = None,
) -> Scorer:
    """A fresh scorer for the task. The caller puts the model in evaluation mode."""
    if task == "segmentation":
        return SegmentationScorer(
            labels, groups, Segmenter(model, windows, tta, labels.num_classes)
        )
    return ClassificationScorer(labels, groups, Classifier(model, windows, tta))
