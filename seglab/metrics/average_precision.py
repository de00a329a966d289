"""Average precision: the mean, over a class's images, of the precision down to each of them."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from seglab.core.sample import Array
from seglab.metrics.scores import ratio


def average_precisions(scores: Array, truths: Array, units: Array, weights: Array) -> Array:
    """The (R, K) average precisions of (N, K) `scores` against boolean `truths`.

    Sample n counts `weights[r, units[n]]` times in row r, so one ranking serves every resample.
    Equal scores share a rank, and nothing is interpolated. NaN for a class with no image.
    """
    by_unit = np.ascontiguousarray(weights.T, dtype=np.float64)
    columns = zip(scores.T, truths.T, strict=True)
    return np.stack([_of_class(*column, units, by_unit) for column in columns], axis=1)


def _of_class(scores: Array, truth: Array, units: Array, by_unit: Array) -> Array:
    thresholds = np.unique(-scores[truth])
    steps = np.searchsorted(thresholds, -scores)

    def entering(chosen: Array) -> Array:
        """The weight of the chosen samples that each threshold is the first to let in."""
        cells = np.ones(int(chosen.sum())), (steps[chosen], units[chosen])
        return csr_array(cells, shape=(len(thresholds), len(by_unit))) @ by_unit

    if not len(thresholds):
        return np.full(by_unit.shape[1], np.nan)
    hits, claims = entering(truth), entering(steps < len(thresholds))
    precisions = hits.cumsum(0) / np.maximum(claims.cumsum(0), 1)
    return ratio((hits * precisions).sum(0), hits.sum(0))
