"""Classification metrics (top-1, top-5 and per-class accuracy), and finding the worst images."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from seglab.core.errors import DataError
from seglab.core.sample import Array, Batch, Label, Sample, classes_of
from seglab.drawing import panel_figure
from seglab.inference.predictor import as_tensor
from seglab.metrics.base import ImageResult, Scorer, panel_size, positions_of
from seglab.metrics.confusion import confusion_figure
from seglab.metrics.intervals import bootstrap_interval, wilson_interval
from seglab.metrics.scores import Scores, mean_of, ratio

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TOP_RANKS = 5
IMAGES_IN_A_ROW = 6


class ClassificationScorer(Scorer):
    """Computes accuracy, and ranks the images by the probability given to their true class."""

    header = ("image", "probability_of_truth", "truth", "predicted")

    def __post_init__(self) -> None:
        super().__post_init__()
        # Per class: correct, true, predicted and top-5 counts. A confusion matrix would be too
        # large for 20,000 classes.
        self._by_class = torch.zeros(4, self.labels.num_classes, dtype=torch.int64)
        self._by_unit = torch.zeros(len(self._losses), 2, dtype=torch.int64)

    def update(self, batch: Batch) -> None:
        self.update_from_logits(self.predictor.run(batch["image"]), batch)

    def update_from_sample(self, position: int, sample: Sample, members: Sequence[Any]) -> None:
        assert sample.label is not None
        target = as_tensor(self.labels.target_of(sample.label)[None])
        self._count([position], self.predictor.logits(sample, members)[None], target)

    def update_from_logits(self, logits: Tensor, batch: Batch) -> None:
        positions = positions_of(batch)
        rows = slice(len(positions))
        self._count(positions, logits.detach()[rows].float().cpu(), batch["label"][rows].cpu())

    def _count(self, positions: list[int], logits: Tensor, targets: Tensor) -> None:
        log_probabilities, truth = logits.log_softmax(1), targets.long()
        ranked = log_probabilities.topk(min(TOP_RANKS, logits.shape[1])).indices
        found = ranked == truth[:, None]
        chosen = (truth[found[:, 0]], truth, ranked[:, 0], truth[found.any(1)])
        for counts, classes in zip(self._by_class, chosen, strict=True):
            counts += torch.bincount(classes, minlength=len(counts))
        for row, position in enumerate(positions):
            of_truth, predicted = log_probabilities[row, truth[row]], int(logits[row].argmax())
            self._by_unit[self._units[position]] += torch.tensor([int(found[row, 0]), 1])
            self._add_loss(position, -float(of_truth))
            self._rank(position, float(of_truth.exp()), int(truth[row]), predicted)

    def _rank(self, position: int, probability: float, truth: Label, predicted: Label) -> None:
        cells = (round(probability, 6), self.labels.name_of(truth), self.labels.name_of(predicted))
        self._results.append(ImageResult(probability, position, truth, predicted, cells))

    def scores(self, split: str, resolution: str) -> Scores:
        hits, truths, predicted, top_hits = self._by_class.numpy()
        if not truths.any():
            raise DataError(f"The split '{split}' has no labelled image to score.")
        accuracy, per_class = float(hits.sum() / truths.sum()), ratio(hits, truths)
        others = {"mean_class_accuracy": mean_of(per_class)}
        if self.labels.num_classes > TOP_RANKS:
            others["top5_accuracy"] = float(top_hits.sum() / truths.sum())
        # The bootstrap interval is too narrow near 100%, so it is widened to Wilson's.
        resampled = bootstrap_interval(self._by_unit.numpy(), lambda n: n[:, 0] / n[:, 1])
        lows, highs = zip(resampled, wilson_interval(accuracy, int(truths.sum())), strict=True)
        return self._make_scores(
            (hits, truths, predicted),
            resolution,
            others,
            name="accuracy",
            value=accuracy,
            per_class=self._by_name(per_class),
            split=split,
            interval=(min(lows), max(highs)),
        )

    def confusion_figure(self) -> Figure:
        """Plot the confusion matrix. A multi-label false positive counts for every true class."""
        confusions, truths = Counter[tuple[int, int]](), Counter[int]()
        for each in self._results:
            present = classes_of(each.truth)
            truths.update(present)
            for true, named in itertools.product(present, classes_of(each.predicted)):
                if named == true or named not in present:
                    confusions[true, named] += 1
        return confusion_figure(confusions, truths, self.labels)

    def panels(self) -> list[tuple[int, list[Array]]]:
        worst = [(each.position, self.source[each.position]) for each in self._worst]
        return [(at, [self._panel(sample.image, panel_size(sample.size))]) for at, sample in worst]

    def figure(self) -> Figure:
        images, names = [panels[0] for _, panels in self.panels()], self.labels.name_of
        captions = [
            f"{self._caption(at)}\ntruth: {names(truth)} ({quality:.0%})\n"
            f"predicted: {names(predicted)}"
            for quality, at, truth, predicted, _ in self._worst
        ]
        starts = range(0, len(images), IMAGES_IN_A_ROW)
        lines = [slice(start, start + IMAGES_IN_A_ROW) for start in starts]
        return panel_figure([images[at] for at in lines], captions=[captions[at] for at in lines])

    @property
    def _worst(self) -> list[ImageResult]:
        return heapq.nsmallest(self.worst, self._results)
