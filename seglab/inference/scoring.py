"""Scorers: they take a split batch by batch, and count every sample once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from seglab.errors import DataError
from seglab.inference.classifier import Classifier
from seglab.inference.scores import ConfusionMatrix, Scores, mean_of, ratio
from seglab.inference.segmenter import Segmenter, class_logits, class_maps, device_of
from seglab.inference.tta import TTA
from seglab.inference.windows import Windows
from seglab.labels import LabelScheme
from seglab.sample import NO_LABEL, Array, Batch, Placement, Task


class Scorer(ABC):
    """Counts what a model gets right. Make one for each pass, once the model is on its device."""

    def __init__(self, labels: LabelScheme) -> None:
        self.labels = labels

    @abstractmethod
    def update(self, batch: Batch) -> list[Tensor]:
        """Run the model on a batch, count the results, and return a prediction for each image."""

    @abstractmethod
    def update_from_logits(self, logits: Tensor, batch: Batch) -> list[Tensor]:
        """The same, where the model has already been run."""

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """All the counts. On several ranks, sum each in place once before asking for scores."""

    @abstractmethod
    def scores(self, split: str, resolution: str) -> Scores:
        """The scores of everything counted so far."""

    def _by_name(self, values: Array) -> dict[str, float]:
        named = enumerate(zip(self.labels.names, values.tolist(), strict=True))
        return {name: value for number, (name, value) in named if number != self.labels.void_class}

    def _protocol(self, resolution: str, method: dict[str, Any]) -> dict[str, Any]:
        return {"labels": self.labels.name, "resolution": resolution, **method}


class SegmentationScorer(Scorer):
    """One confusion matrix over the split, at the ground truth's own resolution."""

    def __init__(self, labels: LabelScheme, segmenter: Segmenter) -> None:
        super().__init__(labels)
        self.segmenter = segmenter
        self.matrix = ConfusionMatrix(labels, device_of(segmenter.model))
        self.samples = self.matrix.counts.new_zeros(())

    def update(self, batch: Batch) -> list[Tensor]:
        normalise = batch.get("normalise", Tensor.float)
        predictions = self.segmenter.predict(batch["image"], placements_of(batch), normalise)
        return self._count(predictions, batch)

    def update_from_logits(self, logits: Tensor, batch: Batch) -> list[Tensor]:
        logits = class_logits(logits.detach(), batch["image"])
        return self._count(class_maps(logits, placements_of(batch)), batch)

    def _count(self, predictions: list[Tensor], batch: Batch) -> list[Tensor]:
        for row, (prediction, place) in enumerate(
            zip(predictions, placements_of(batch), strict=True)
        ):
            if batch["index"][row] >= 0:
                self.matrix.update(batch["truth"][row][place.source.slices], prediction)
                self.samples += 1
        return predictions

    def tensors(self) -> list[Tensor]:
        return [self.matrix.counts, self.samples]

    def scores(self, split: str, resolution: str) -> Scores:
        counts = self.matrix.counts.cpu().numpy()
        if not counts.any():
            raise DataError(
                f"The split '{split}' has no labelled pixel, so there is nothing to score. "
                "For pictures without labels, use `seglab predict`."
            )
        return Scores(
            name="miou",
            value=self.matrix.miou(),
            per_class=self._by_name(self.matrix.iou()),
            samples=int(self.samples),
            split=split,
            protocol=self._protocol(resolution, self.segmenter.describe()),
            others={"pixel_accuracy": float(counts.trace() / counts.sum())},
        )


class ClassificationScorer(Scorer):
    """Top-1, top-5 and per-class accuracy."""

    def __init__(self, labels: LabelScheme, classifier: Classifier) -> None:
        super().__init__(labels)
        self.classifier = classifier
        # Samples, top-1 hits and top-5 hits by class: a full matrix would not suit 20,000 classes.
        self.counts = torch.zeros(
            3, labels.num_classes, dtype=torch.int64, device=device_of(classifier.model)
        )

    def update(self, batch: Batch) -> list[Tensor]:
        return self.update_from_logits(self.classifier.predict(batch["image"]), batch)

    def update_from_logits(self, logits: Tensor, batch: Batch) -> list[Tensor]:
        scores = logits.detach().float().to(self.counts.device)
        ranked = scores.topk(min(5, scores.shape[1])).indices
        truth = batch["label"].to(ranked)
        real = truth != NO_LABEL
        found = ranked == truth[:, None]
        for counts, chosen in zip(self.counts, (real, found[:, 0], found.any(1)), strict=True):
            counts += torch.bincount(truth[chosen], minlength=len(counts))
        return list(ranked[:, 0])

    def tensors(self) -> list[Tensor]:
        return [self.counts]

    def scores(self, split: str, resolution: str) -> Scores:
        samples, top1, top5 = self.counts.cpu().numpy()
        if not samples.any():
            raise DataError(f"The split '{split}' has no labelled image to score.")
        per_class = ratio(top1, samples)
        return Scores(
            name="accuracy",
            value=float(top1.sum() / samples.sum()),
            per_class=self._by_name(per_class),
            samples=int(samples.sum()),
            split=split,
            protocol=self._protocol(resolution, self.classifier.describe()),
            others={
                "top5_accuracy": float(top5.sum() / samples.sum()),
                "mean_class_accuracy": mean_of(per_class),
            },
        )


def placements_of(batch: Batch) -> list[Placement]:
    """How each image of a segmentation batch lies over its truth."""
    return [Placement.from_rows(rows) for rows in batch["placement"].tolist()]


def make_scorer(
    task: Task,
    labels: LabelScheme,
    model: nn.Module,
    windows: Windows | None = None,
    tta: TTA | None = None,
) -> Scorer:
    """A fresh scorer for the task. The caller puts the model in evaluation mode."""
    if task == "segmentation":
        return SegmentationScorer(labels, Segmenter(model, windows, tta, labels.num_classes))
    return ClassificationScorer(labels, Classifier(model, windows, tta))
