"""95% confidence intervals for metrics: the bootstrap over image groups, and Wilson's interval."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from seglab.core.sample import Array

RESAMPLES = 2000
TAIL = 0.025
NORMAL_QUANTILE = 1.959964

Interval = tuple[float, float]


def bootstrap_interval(counts: Array, score: Callable[[Array], Array]) -> Interval:
    """Return the 95% bootstrap interval of a metric, such as IoU, that is a function of counts.

    `counts` has a row for each group of related images. `score` maps an array of summed counts,
    with a row for each resample, to the metric of each resample.
    """
    counts = counts[counts.any(axis=1)].astype(np.float64)
    return weighted_bootstrap_interval(len(counts), lambda draws: score(draws @ counts))


def weighted_bootstrap_interval(
    groups: int, score: Callable[[Array], Array], resamples: int = RESAMPLES
) -> Interval:
    """Return the 95% bootstrap interval of any metric, by resampling groups of images.

    `score` receives a (resamples, groups) array of how often each group was drawn, and returns the
    metric for each resample. The plain percentile interval is too narrow when there are few groups,
    so it is widened with Student's t distribution.
    """
    from scipy.special import stdtrit

    if groups < 2:
        return 0.0, 1.0
    value = float(score(np.ones((1, groups)))[0])
    draws = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), resamples)
    low, high = np.quantile(score(draws), [TAIL, 1 - TAIL]).tolist()
    if math.isclose(low, high):  # All resamples score the same, as with a perfect model.
        return wilson_interval(value, groups)
    widening = math.sqrt(groups / (groups - 1)) * stdtrit(groups - 1, 1 - TAIL) / NORMAL_QUANTILE
    low, high = value - max(value - low, 0) * widening, value + max(high - value, 0) * widening
    return max(float(low), 0.0), min(float(high), 1.0)


def wilson_interval(share: float, count: int, covering: Sequence[float] = ()) -> Interval:
    """Return the 95% Wilson interval of a proportion in `count` trials, widened to `covering`.

    Unlike the normal approximation, it stays valid for proportions near 0 and 1.
    """
    weight = NORMAL_QUANTILE**2 / count
    centre, spread = share + weight / 2, math.sqrt(weight * (share * (1 - share) + weight / 4))
    low, high = (centre - spread) / (1 + weight), (centre + spread) / (1 + weight)
    return max(min(low, share, *covering), 0.0), min(max(high, share, *covering), 1.0)
