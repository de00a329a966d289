"""A quick look at a few masks, for faults that no single mask can show."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from seglab.errors import DataError
from seglab.sample import Array
from seglab.sources.base import Source

GOLDEN_RATIO = 0.6180339887498949


def spread_masks(source: Source) -> Iterator[tuple[int, Array]]:
    """Every readable mask of values with its position, in an order that soon covers the split."""
    for index in np.argsort(np.arange(len(source)) * GOLDEN_RATIO % 1):
        try:
            mask = source.raw_mask(int(index))
        except DataError:
            continue  # Reported by whatever reads the sample for its own sake.
        if mask.ndim == 2:
            yield int(index), mask
