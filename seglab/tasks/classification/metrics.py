"""The classifiers' metrics: accuracy for one class an image, and mAP and F1 for several."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from seglab.core.sample import Array, Batch, Label, Sample, classes_of
from seglab.drawing import Grid, short_path
from seglab.metrics.base import ImageResult, Pair, Scorer, positions_of
from seglab.metrics.intervals import (
    RESAMPLES,
    bootstrap_interval,
    weighted_bootstrap_interval,
    wilson_interval,
)
from seglab.metrics.scores import mean_of, ratio

TOP_RANKS = 5
IMAGES_IN_A_ROW = 6
MIN_RESAMPLES, MAX_SCORES_RESAMPLED = 200, 200_000_000
"""The mAP bootstrap's budget of resamples x images x classes, so it does not slow validation."""


class ClassificationScorer(Scorer):
    """Computes accuracy, and ranks the images by the probability given to their true class."""

    header = ("image", "probability_of_truth", "truth", "predicted")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._top_hits = torch.zeros((), dtype=torch.int64)
        self._by_unit = torch.zeros(len(self._losses), 2, dtype=torch.int64)

    def update(self, batch: Batch) -> None:
        self.update_from_logits(self.predictor.run(batch["image"]), batch)

    def update_from_sample(self, position: int, sample: Sample, members: Sequence[Any]) -> None:
        assert sample.label is not None
        target = torch.tensor(self.labels.target_of(sample.label)[None])
        self._count([position], self.predictor.logits(sample, members)[None], target)

    def update_from_logits(self, logits: Tensor, batch: Batch) -> None:
        positions = positions_of(batch)
        rows = slice(len(positions))
        self._count(positions, logits.detach()[rows].float().cpu(), batch["label"][rows].cpu())

    def _count(self, positions: list[int], logits: Tensor, targets: Tensor) -> None:
        log_probabilities, truth = logits.log_softmax(1), targets.long()
        ranked = log_probabilities.topk(min(TOP_RANKS, logits.shape[1])).indices
        found = ranked == truth[:, None]
        self._top_hits += found.sum()
        chosen = (truth[found[:, 0]], truth, ranked[:, 0])
        self._by_class += torch.stack([each.bincount(minlength=logits.shape[1]) for each in chosen])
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

    def task_scores(self) -> dict[str, Any]:
        hits, truths, _ = self._by_class.numpy()
        count, recalls = int(truths.sum()), ratio(hits, truths)
        accuracy, others = int(hits.sum()) / count, {"mean_class_accuracy": mean_of(recalls)}
        if self.labels.num_classes > TOP_RANKS:
            others["top5_accuracy"] = int(self._top_hits) / count
        # The bootstrap interval is too narrow near 100%, so it is widened to Wilson's.
        resampled = bootstrap_interval(self._by_unit.numpy(), lambda n: n[:, 0] / n[:, 1])
        return {
            "name": "accuracy",
            "value": accuracy,
            "per_class": self._by_name(recalls),
            "others": others,
            "interval": wilson_interval(accuracy, count, covering=resampled),
        }

    def grid(self, positions: Sequence[int], pair: Pair | None = None) -> Grid:
        images, captions, names = [], [], self.labels.name_of
        for quality, position, truth, predicted, *_ in map(self._results.__getitem__, positions):
            sample = self.source[position]
            images.append(self._thumbnail(sample.image, sample.size))
            captions.append(
                f"{short_path(self.source.name(position))}\n"
                f"truth: {names(truth)} ({quality:.0%})\npredicted: {names(predicted)}"
            )
        lines = [slice(at, at + IMAGES_IN_A_ROW) for at in range(0, len(images), IMAGES_IN_A_ROW)]
        return Grid([images[line] for line in lines], [captions[line] for line in lines])


class MultiLabelScorer(ClassificationScorer):
    """Computes mAP, and F1 at a threshold of 0.5. Ranks each image by its most mistaken class."""

    dice_name = "f1"

    def __post_init__(self) -> None:
        super().__post_init__()
        # mAP needs every logit. Each rank fills only its rows, so a sum over ranks gathers them.
        shape = len(self.groups), self.labels.num_classes
        self._logits, self._truths = torch.zeros(shape), torch.zeros(shape, dtype=torch.uint8)
        self._seen = torch.zeros(len(self.groups), dtype=torch.uint8)

    def _count(self, positions: list[int], logits: Tensor, targets: Tensor) -> None:
        self._logits[positions], self._truths[positions] = logits, targets.byte()
        self._seen[positions] = 1
        truths, predicted = targets > 0, logits > 0
        self._by_class += torch.stack([truths & predicted, truths, predicted]).sum(1)
        losses = binary_cross_entropy_with_logits(logits, targets.float(), reduction="none").mean(1)
        for position, row, truth, loss in zip(positions, logits, truths, losses, strict=True):
            self._add_loss(position, float(loss))
            classes = (tuple(each.nonzero()[:, 0].tolist()) for each in (truth, row > 0))
            self._rank(position, float(torch.where(truth, row, -row).min().sigmoid()), *classes)

    def task_scores(self) -> dict[str, Any]:
        seen = self._seen.numpy() > 0
        logits, truths = self._logits.numpy()[seen], self._truths.numpy()[seen] > 0
        distinct, units = np.unique(self._units[seen], return_inverse=True)
        by_class = average_precisions(logits, truths, units, np.ones((1, len(distinct))))[0]
        value = mean_of(by_class)
        hits, positives, predicted = self._by_class.numpy()

        def means(weights: Array) -> Array:
            each = average_precisions(logits, truths, units, weights)
            found = ratio(np.nansum(each, axis=1), np.isfinite(each).sum(1))
            return np.where(np.isnan(found), value, found)  # A resample may have no positives.

        draws = min(max(MAX_SCORES_RESAMPLED // logits.size, MIN_RESAMPLES), RESAMPLES)
        low, high = weighted_bootstrap_interval(len(distinct), means, draws)
        # AP is biased upwards on few images, and resampling adds the same bias again.
        resampled = max(min(low, 2 * value - high), 0.0), high
        # The bootstrap interval is too narrow for rare classes, so it is widened to Wilson's.
        present = positives[positives > 0]
        trials = round(len(present) ** 2 / float((1 / present).sum()))
        return {
            "name": "map",
            "value": value,
            "per_class": self._by_name(by_class),
            "others": {"micro_f1": float(2 * hits.sum() / (positives.sum() + predicted.sum()))},
            "interval": wilson_interval(value, trials, covering=resampled),
            "loss": float(self._losses.sum()) / len(logits),
        }


def average_precisions(scores: Array, truths: Array, units: Array, weights: Array) -> Array:
    """Return a (resamples, classes) array of average precision (AP), for the bootstrap.

    `scores` and the boolean `truths` are (samples, classes). `units` holds each sample's group, and
    `weights[r, g]` is how often resample r draws group g, so one sort serves every resample. Tied
    scores share a rank, precision is not interpolated, and AP is NaN without positives.
    """
    from scipy.sparse import csr_array

    by_unit = np.ascontiguousarray(weights.T, dtype=np.float64)
    result = np.empty((len(weights), scores.shape[1]))
    for label, (score, truth) in enumerate(zip(scores.T, truths.T, strict=True)):
        # Bin the samples by the highest threshold that they reach. The last bin stays empty.
        thresholds = np.unique(-score[truth])
        bins, shape = np.searchsorted(thresholds, -score), (len(thresholds) + 1, len(by_unit))
        hits, predicted = (
            csr_array((np.ones(chosen.sum()), (bins[chosen], units[chosen])), shape) @ by_unit
            for chosen in (truth, bins < len(thresholds))
        )
        precisions = hits.cumsum(0) / np.maximum(predicted.cumsum(0), 1)
        result[:, label] = ratio((hits * precisions).sum(0), hits.sum(0))
    return result
