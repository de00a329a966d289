"""Scorers: they take a split batch by batch, and count every sample once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seglab.core.errors import DataError
from seglab.core.sample import Array, Batch, Placement
from seglab.inference.segmenter import Watcher, class_logits, class_maps
from seglab.labels import LabelScheme
from seglab.metrics.agreement import Agreement
from seglab.metrics.intervals import MOST_UNITS, resampled_interval, wilson_interval
from seglab.metrics.scores import ConfusionMatrix, Scores, mean_of, ratio

TOP_RANKS = 5
Predict = Callable[[Watcher | None], Tensor]


class Scored(NamedTuple):
    """What became of one sample."""

    position: int
    """In the split."""
    prediction: Tensor
    """A class map, or the logits of an image's class probabilities."""
    counts: Tensor | None = None
    """A class map's confusion matrix."""
    agreement: Agreement | None = None


class Scorer(ABC):
    """Counts what a model gets right. Make one for each pass.

    `groups` has a number for each sample of the split; the interval resamples whole groups.
    `engine` is the task's predictor's. With `disputes`, each label's plausibility is measured too.
    """

    def __init__(
        self, labels: LabelScheme, groups: Array, engine: Any, disputes: bool = False
    ) -> None:
        self.labels, self.engine, self._expected = labels, engine, len(groups)
        self._measures_disputes = disputes
        distinct, numbers = np.unique(groups, return_inverse=True)
        self._units, self._groups = numbers % MOST_UNITS, len(distinct)
        units = min(len(distinct), MOST_UNITS)
        self._by_unit = torch.zeros(units, self._start_counting(), dtype=torch.int64)
        self._losses = torch.zeros(units, dtype=torch.float64)
        self._samples = torch.zeros((), dtype=torch.int64)

    @abstractmethod
    def update(self, batch: Batch) -> list[Scored]:
        """Run the model on a batch, and count each row whose `index` is a position in the split."""

    @abstractmethod
    def update_from_logits(self, logits: Tensor, batch: Batch) -> list[Scored]:
        """The same, where the model has already been run."""

    @abstractmethod
    def update_from_predictor(self, predict: Predict, batch: Batch) -> list[Scored]:
        """The same for a batch of one, where a predictor is to run in place of the engine."""

    @abstractmethod
    def _start_counting(self) -> int:
        """Make the counts. Returns how many of them each group has of its own."""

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
        self,
        hits: Array,
        truths: Array,
        claims: Array,
        resolution: str,
        method: dict[str, Any],
        overlap: str = "dice",
    ) -> dict[str, Any]:
        """The fields of `Scores` that follow from each class's counts in the same way.

        `overlap` is the name of the score that is known both as Dice and as F1.
        """
        by_class = {
            overlap: self._by_name(ratio(2 * hits, truths + claims)),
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

    def _start_counting(self) -> int:
        self.matrix = ConfusionMatrix(self.labels)
        return 2 * self.labels.num_classes

    def update_from_predictor(self, predict: Predict, batch: Batch) -> list[Scored]:
        agreements = self._agreements(batch)
        return self._count([predict(agreements[0])], agreements, batch)

    def update(self, batch: Batch) -> list[Scored]:
        agreements = self._agreements(batch)
        maps = self.engine.predict(batch["image"], placements_of(batch), watchers=agreements)
        return self._count(maps, agreements, batch)

    def update_from_logits(self, logits: Tensor, batch: Batch) -> list[Scored]:
        logits, agreements = class_logits(logits.detach(), batch["image"]), self._agreements(batch)
        maps = class_maps(logits, placements_of(batch), agreements)
        return self._count(maps, agreements, batch)

    def _agreements(self, batch: Batch) -> list[Agreement]:
        """What is to watch each row's logits."""
        return [
            Agreement(truth, self.labels, self._measures_disputes) for truth in truths_of(batch)
        ]

    def _count(
        self,
        maps: Sequence[Tensor],
        agreements: Sequence[Agreement],
        batch: Batch,
    ) -> list[Scored]:
        """Count class maps that have been made under the eyes of `agreements`."""
        scored = []
        rows = zip(positions_of(batch), maps, agreements, truths_of(batch), strict=False)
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
                "For images without labels, use `seglab predict`."
            )
        method = self.engine.describe()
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

    def _start_counting(self) -> int:
        # Hits, truths, claims and top-5 hits by class: a matrix would not suit 20,000 classes.
        self._by_class = torch.zeros(4, self.labels.num_classes, dtype=torch.int64)
        return 2

    def update_from_predictor(self, predict: Predict, batch: Batch) -> list[Scored]:
        return self.update_from_logits(predict(None)[None], batch)

    def update(self, batch: Batch) -> list[Scored]:
        return self.update_from_logits(self.engine.predict(batch["image"]), batch)

    def update_from_logits(self, logits: Tensor, batch: Batch) -> list[Scored]:
        positions = positions_of(batch)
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
        common = self._common(hits, truths, claims, resolution, self.engine.describe())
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


def positions_of(batch: Batch) -> list[int]:
    """Where in the split a batch's rows are, but for the fillers at its end."""
    return [position for position in batch["index"].tolist() if position >= 0]


def placements_of(batch: Batch) -> list[Placement]:
    """How each image of a segmentation batch lies over its truth."""
    return [Placement.from_rows(rows) for rows in batch["placement"].tolist()]


def truths_of(batch: Batch) -> list[Tensor]:
    """The part of each row's truth that its image shows."""
    rows = zip(batch["truth"], placements_of(batch), strict=True)
    return [truth[place.source.slices] for truth, place in rows]
