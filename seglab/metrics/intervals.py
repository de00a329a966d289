"""95% confidence intervals of a score: the bootstrap over groups of images, and Wilson's."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from seglab.core.sample import Array

RESAMPLES = 2000
TAIL = 0.025
NORMAL_QUANTILE = 1.959964

Interval = tuple[float, float]


def bootstrap_interval(counts: Array, score: Callable[[Array], Array]) -> Interval:
    """Bootstrap a score from a row of `counts` for each group. `score` takes rows of sums."""
    counts = counts[counts.any(axis=1)].astype(np.float64)
    return weighted_bootstrap_interval(len(counts), lambda draws: score(draws @ counts))


def weighted_bootstrap_interval(
    groups: int, score: Callable[[Array], Array], resamples: int = RESAMPLES
) -> Interval:
    """Bootstrap any `score`, which takes rows of how often each group was drawn.

    The percentile interval is too narrow for few groups, so it is widened by Student's t.
    """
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
    """Return the Wilson interval of a proportion of `count` trials. It is valid near 0 and 1."""
    weight = NORMAL_QUANTILE**2 / count
    centre, spread = share + weight / 2, math.sqrt(weight * (share * (1 - share) + weight / 4))
    low, high = (centre - spread) / (1 + weight), (centre + spread) / (1 + weight)
    return max(min(low, share), 0.0), min(max(high, share), 1.0)
