"""Multi-label metrics: mean average precision and F1, and finding the worst predictions."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from seglab.core.errors import DataError
from seglab.core.sample import Array
from seglab.metrics import intervals
from seglab.metrics.scores import Scores, mean_of, ratio
from seglab.tasks.classification.metrics import ClassificationScorer

MIN_RESAMPLES = 200
MAX_SCORES_RESAMPLED = 200_000_000
"""The budget for the mAP bootstrap, counted as resamples x images x classes.

A large split therefore gets fewer resamples, so that its interval does not slow validation.
"""


class MultiLabelScorer(ClassificationScorer):
    """Computes mean average precision (mAP), and F1 at a probability threshold of 0.5.

    To find the worst images, each is ranked by its largest probability error over the classes.
    """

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
        losses = binary_cross_entropy_with_logits(logits, targets.float(), reduction="none").mean(1)
        for position, row, truth, loss in zip(positions, logits, targets > 0, losses, strict=True):
            self._add_loss(position, float(loss))
            probability = float(torch.where(truth, row, -row).min().sigmoid())
            self._rank(position, probability, _classes(truth), _classes(row > 0))

    def class_counts(self) -> Sequence[Array]:
        truths, predicted = self._truths.numpy() > 0, self._logits.numpy() > 0
        return (truths & predicted).sum(0), truths.sum(0), predicted.sum(0)

    def scores(self, split: str, resolution: str) -> Scores:
        seen = self._seen.numpy() > 0
        logits, truths = self._logits.numpy()[seen], self._truths.numpy()[seen] > 0
        if not truths.any():
            raise DataError(f"No image in the split '{split}' has a class, so none is scored.")
        units = np.unique(self._units[seen], return_inverse=True)[1]
        by_class = average_precisions(logits, truths, units, np.ones((1, units.max() + 1)))[0]
        hits, positives, predicted = self.class_counts()
        return self._make_scores(
            "map",
            by_class,
            resolution,
            {"micro_f1": float(2 * hits.sum() / (positives.sum() + predicted.sum()))},
            split=split,
            interval=_interval(logits, truths, units, mean_of(by_class)),
            loss=float(self._losses.sum()) / len(logits),
        )


def _classes(multi_hot: Tensor) -> tuple[int, ...]:
    return tuple(multi_hot.nonzero()[:, 0].tolist())


def _interval(logits: Array, truths: Array, units: Array, value: float) -> intervals.Interval:
    def means(weights: Array) -> Array:
        each = average_precisions(logits, truths, units, weights)
        found = ratio(np.nansum(each, axis=1), np.isfinite(each).sum(1))
        return np.where(np.isnan(found), value, found)  # A resample may have no positives.

    draws = min(max(MAX_SCORES_RESAMPLED // logits.size, MIN_RESAMPLES), intervals.RESAMPLES)
    low, high = intervals.weighted_bootstrap_interval(int(units.max()) + 1, means, draws)
    # AP is biased upwards on few images, and resampling adds the same bias again.
    resampled = max(min(low, 2 * value - high), 0.0), high
    # The bootstrap interval is too narrow for rare classes, so it is widened to Wilson's.
    positives = truths.sum(0)[truths.any(0)]
    trials = round(len(positives) ** 2 / float((1 / positives).sum()))
    return intervals.wilson_interval(value, trials, covering=resampled)


def average_precisions(scores: Array, truths: Array, units: Array, weights: Array) -> Array:
    """Return a (resamples, classes) array of average precision (AP), for the bootstrap.

    `scores` and the boolean `truths` are (samples, classes). `units` holds each sample's group, and
    `weights[r, g]` is how often resample r draws group g, so one sort serves every resample. Tied
    scores share a rank, precision is not interpolated, and AP is NaN without positives.
    """
    by_unit = np.ascontiguousarray(weights.T, dtype=np.float64)
    columns = zip(scores.T, truths.T, strict=True)
    return np.stack([_average_precision(*column, units, by_unit) for column in columns], axis=1)


def _average_precision(scores: Array, truth: Array, units: Array, by_unit: Array) -> Array:
    thresholds = np.unique(-scores[truth])
    steps = np.searchsorted(thresholds, -scores)

    def entering(chosen: Array) -> Array:
        """Sum the weights of the `chosen` samples, binned by the highest threshold they reach."""
        cells = np.ones(int(chosen.sum())), (steps[chosen], units[chosen])
        return csr_array(cells, shape=(len(thresholds), len(by_unit))) @ by_unit

    if not len(thresholds):
        return np.full(by_unit.shape[1], np.nan)
    hits, predicted = entering(truth), entering(steps < len(thresholds))
    precisions = hits.cumsum(0) / np.maximum(predicted.cumsum(0), 1)
    return ratio((hits * precisions).sum(0), hits.sum(0))
