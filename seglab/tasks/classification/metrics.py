"""Classification metrics (top-1, top-5 and per-class accuracy), and finding the worst images."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seglab.core.errors import DataError
from seglab.core.sample import Array, Batch, Label, Sample, classes_of
from seglab.drawing import Grid, short_path
from seglab.inference.predictor import as_tensor
from seglab.metrics.base import ImageResult, Pair, Scorer, panel_size, positions_of
from seglab.metrics.intervals import bootstrap_interval, wilson_interval
from seglab.metrics.scores import Scores, mean_of, ratio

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

    def _rank(self, index: int, probability: float, truth: Label, predicted: Label) -> None:
        cells = (round(probability, 6), self.labels.name_of(truth), self.labels.name_of(predicted))
        # A multi-label false positive counts as a confusion with every true class.
        present = classes_of(truth)
        pairs = itertools.product(present, classes_of(predicted))
        ones = {(true, named): 1 for true, named in pairs if named == true or named not in present}
        self._results[index] = ImageResult(probability, index, truth, predicted, cells, ones)

    def class_counts(self) -> Sequence[Array]:
        return list(self._by_class.numpy()[:3])

    def scores(self, split: str, resolution: str) -> Scores:
        hits, truths, _, top_hits = self._by_class.numpy()
        if not truths.any():
            raise DataError(f"The split '{split}' has no labelled image to score.")
        accuracy, recalls = float(hits.sum() / truths.sum()), ratio(hits, truths)
        others = {"mean_class_accuracy": mean_of(recalls)}
        if self.labels.num_classes > TOP_RANKS:
            others["top5_accuracy"] = float(top_hits.sum() / truths.sum())
        # The bootstrap interval is too narrow near 100%, so it is widened to Wilson's.
        resampled = bootstrap_interval(self._by_unit.numpy(), lambda n: n[:, 0] / n[:, 1])
        interval = wilson_interval(accuracy, int(truths.sum()), covering=resampled)
        return self._make_scores(
            "accuracy", recalls, resolution, others, value=accuracy, split=split, interval=interval
        )

    def grid(self, positions: Sequence[int], pair: Pair | None = None) -> Grid:
        images, captions, names = [], [], self.labels.name_of
        for quality, position, truth, predicted, *_ in map(self._results.__getitem__, positions):
            sample = self.source[position]
            images.append(self._panel(sample.image, panel_size(sample.size)))
            captions.append(
                f"{short_path(self.source.name(position))}\n"
                f"truth: {names(truth)} ({quality:.0%})\npredicted: {names(predicted)}"
            )
        lines = [slice(at, at + IMAGES_IN_A_ROW) for at in range(0, len(images), IMAGES_IN_A_ROW)]
        return Grid([images[line] for line in lines], [captions[line] for line in lines])
