"""Scoring and reviewing images that may each have several classes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from seglab.core.errors import DataError
from seglab.core.sample import Array, Batch, classes_of
from seglab.metrics.average_precision import average_precisions
from seglab.metrics.confusion_figure import Confusions, confusion_figure
from seglab.metrics.intervals import RESAMPLES, Interval, reweighted_interval, wilson_interval
from seglab.metrics.review import ClassificationReview, Result
from seglab.metrics.scorers import ClassificationScorer, Scored, positions_of
from seglab.metrics.scores import Scores, mean_of, ratio

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FEWEST_RESAMPLES = 200
MOST_SCORES_RESAMPLED = 200_000_000
"""A large split is resampled less often, so that a validation does not wait for its interval."""


class MultiLabelScorer(ClassificationScorer):
    """Mean average precision, and F1 where a class counts as found above a probability of 0.5."""

    def _start_counting(self) -> int:
        # A ranking needs every score. Each rank fills its own rows, so that summing joins them.
        shape = self._expected, self.labels.num_classes
        self._logits, self._truths = torch.zeros(shape), torch.zeros(shape, dtype=torch.uint8)
        self._seen = torch.zeros(self._expected, dtype=torch.uint8)
        return 1

    def update_from_logits(self, logits: Tensor, batch: Batch) -> list[Scored]:
        positions = positions_of(batch)
        logits = logits.detach()[: len(positions)].float().cpu()
        truths = batch["label"][: len(positions)].to(logits)
        self._logits[positions], self._truths[positions] = logits, truths.byte()
        self._seen[positions] = 1
        losses = binary_cross_entropy_with_logits(logits, truths, reduction="none").mean(1)
        for position, loss in zip(positions, losses.tolist(), strict=True):
            self._note(position, torch.tensor([1]), loss)
        return list(map(Scored, positions, logits))

    def tensors(self) -> list[Tensor]:
        return [self._logits, self._truths, self._seen, self._by_unit, self._losses, self._samples]

    def scores(self, split: str, resolution: str) -> Scores:
        seen = self._seen.numpy() > 0
        logits, truths = self._logits.numpy()[seen], self._truths.numpy()[seen] > 0
        if not truths.any():
            raise DataError(f"No image in the split '{split}' has a class, so none is scored.")
        units = np.unique(self._units[seen], return_inverse=True)[1]
        by_class = average_precisions(logits, truths, units, np.ones((1, units.max() + 1)))[0]
        hits, shown, claims = (each.sum(0) for each in (truths & (logits > 0), truths, logits > 0))
        common = self._common(hits, shown, claims, resolution, self.engine.describe(), "f1")
        common["others"]["micro_f1"] = float(2 * hits.sum() / (shown.sum() + claims.sum()))
        common["loss"] = float(self._losses.sum()) / len(logits)
        return Scores(
            name="map",
            value=mean_of(by_class),
            per_class=self._by_name(by_class),
            split=split,
            interval=_interval(logits, truths, units, mean_of(by_class)),
            **common,
        )


def _interval(logits: Array, truths: Array, units: Array, value: float) -> Interval:
    def means(weights: Array) -> Array:
        each = average_precisions(logits, truths, units, weights)
        found = ratio(np.nansum(each, axis=1), np.isfinite(each).sum(1))
        return np.where(np.isnan(found), value, found)  # A draw may hold no class at all.

    draws = min(max(MOST_SCORES_RESAMPLED // logits.size, FEWEST_RESAMPLES), RESAMPLES)
    low, high = reweighted_interval(int(units.max()) + 1, means, draws)
    # Few images flatter a class's score. Resamples are flattered again, by about as much.
    resampled = max(min(low, 2 * value - high), 0.0), high
    # Resampling cannot draw a mistake that was not made, least of all in a class of few images.
    shown = truths.sum(0)[truths.any(0)]
    trials = round(len(shown) ** 2 / float((1 / shown).sum()))
    lows, highs = zip(resampled, wilson_interval(value, trials), strict=True)
    return min(lows), max(highs)


class MultiLabelReview(ClassificationReview):
    """Ranks images by the least probability that any class's right answer, yes or no, was given."""

    def add(self, batch: Batch, scored: Sequence[Scored]) -> None:
        for (position, logits, *_), shown in zip(scored, batch["label"].cpu() > 0, strict=False):
            probability = float(torch.where(shown, logits, -logits).min().sigmoid())
            truth, predicted = (tuple(x.nonzero()[:, 0].tolist()) for x in (shown, logits > 0))
            cells = (round(probability, 6), *map(self.labels.name_of, (truth, predicted)))
            self._results.append(Result(probability, position, truth, predicted, cells))

    def confusions(self) -> Confusions:
        """For the images of each class: how often it was found, and each other wrongly named."""
        return Counter(
            (true, named)
            for each in self._results
            for true in classes_of(each.truth)
            for named in classes_of(each.predicted)
            if named == true or named not in classes_of(each.truth)
        )

    def confusion_figure(self) -> Figure:
        images = Counter(true for each in self._results for true in classes_of(each.truth))
        return confusion_figure(self.confusions(), self.labels, images)
