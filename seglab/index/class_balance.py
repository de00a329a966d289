"""Giving rare classes more say: by weights in the loss, or by drawing their samples more often."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from seglab.core.errors import ConfigError
from seglab.core.sample import Array


def frequency_weights(counts: Sequence[float] | Array, power: float) -> Array:
    """Each class's share of the counts to this power, scaled to a mean of 1."""
    counts = np.asarray(counts)
    # A class that was not found is taken to be as rare as the rarest that was.
    counts = np.maximum(counts, counts[counts > 0].min() if counts.any() else 1)
    weights = (counts / counts.sum()) ** power
    return weights / weights.mean()


def balanced_chances(shown: Sequence[Sequence[int]]) -> Array:
    """Each sample's chance, if a class is drawn evenly and then a sample that shows it.

    One that shows no class is as likely as the least likely of the others.
    """
    samples = Counter(number for classes in shown for number in classes)
    if not samples:
        raise ConfigError(
            "loader.balance_classes: no training sample is known to show a class, as with matting "
            "or more masks than seglab reads ahead. Leave it out, or use loader.sampler."
        )
    chances = np.array([sum(1 / samples[number] for number in classes) for classes in shown])
    chances = np.maximum(chances, chances[chances > 0].min())
    return chances / chances.sum()
