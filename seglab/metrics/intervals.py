"""How far a score would move on other images of the same kind: a 95% interval."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from seglab.core.sample import Array

MOST_UNITS = 2000
"""More groups than this are pooled, which leaves the interval as it is and bounds the memory."""
RESAMPLES = 2000
TAIL = 0.025
NORMAL_QUANTILE = 1.959964

Interval = tuple[float, float]


def resampled_interval(counts: Array, score: Callable[[Array], Array]) -> Interval:
    """The interval of a score from each group's `counts`, by drawing the groups again.

    `score` takes rows of summed counts. The percentiles are moved apart as Student's t moves them,
    since few groups would otherwise seem surer than they are.
    """
    counts = counts[counts.any(axis=1)].astype(np.float64)
    return reweighted_interval(len(counts), lambda draws: score(draws @ counts))


def reweighted_interval(
    groups: int, score: Callable[[Array], Array], resamples: int = RESAMPLES
) -> Interval:
    """The same for any `score`, which takes rows of how often each group was drawn."""
    from scipy.special import stdtrit

    if groups < 2:
        return 0.0, 1.0
    value = float(score(np.ones((1, groups)))[0])
    draws = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), resamples)
    low, high = np.quantile(score(draws), [TAIL, 1 - TAIL]).tolist()
    if math.isclose(low, high):  # All groups agree, as when there is no mistake at all.
        return wilson_interval(value, groups)
    widening = math.sqrt(groups / (groups - 1)) * stdtrit(groups - 1, 1 - TAIL) / NORMAL_QUANTILE
    low, high = value - max(value - low, 0) * widening, value + max(high - value, 0) * widening
    return max(float(low), 0.0), min(float(high), 1.0)


def wilson_interval(share: float, count: int) -> Interval:
    """The interval of a share of independent trials, which holds near 0 and 1 too."""
    weight = NORMAL_QUANTILE**2 / count
    centre, spread = share + weight / 2, math.sqrt(weight * (share * (1 - share) + weight / 4))
    low, high = (centre - spread) / (1 + weight), (centre + spread) / (1 + weight)
    return max(min(low, share), 0.0), min(max(high, share), 1.0)
