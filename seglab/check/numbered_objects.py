"""Tells masks that number each object from masks that number classes."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from seglab.check.value_counts import codes
from seglab.core.errors import DataError
from seglab.core.sample import Array
from seglab.sources.source import Source

MASKS_PROBED, PIXELS_PROBED = 32, 50_000_000
CROWD = 20
"""So many values in one mask, each a single patch, are not classes."""
MOST = 0.85
MAIN_PATCH = 0.8
NEIGHBOURS = np.ones((3, 3), bool)


class Patch(NamedTuple):
    """The pixels of one value in one mask."""

    value: int
    area: int
    is_whole: bool
    touches_background: bool


def numbers_objects(sources: Iterable[Source]) -> bool:
    """Whether each value is one patch, and the values run as a counter does."""
    masks = [patches for mask in _probes(sources) if (patches := _patches(mask))]
    patches = list(itertools.chain(*masks))
    if not patches or np.mean([patch.is_whole for patch in patches]) < MOST:
        return False
    counts = {len(mask) for mask in masks}
    never_recur = len({patch.value for patch in patches}) >= max(CROWD, MOST * len(patches))
    if max(counts) >= CROWD or never_recur:
        return bool(np.median([patch.area for patch in patches]) > 1)  # Else they are noise.
    # Classes that lie one inside another, as a tumour in an organ, also count from 1.
    are_apart = np.mean([patch.touches_background for patch in patches]) >= MOST
    count_from_one = all(mask[-1].value == len(mask) for mask in masks)
    return bool(are_apart and count_from_one and len(counts) > 1 and max(counts) > 2)


def _probes(sources: Iterable[Source]) -> Iterator[Array]:
    samples = [(source, index) for source in sources for index in range(len(source))]
    pixels = 0
    for source, index in samples[:: -(-len(samples) // MASKS_PROBED) or 1]:
        with suppress(DataError):
            side = int(PIXELS_PROBED**0.5) // 2
            mask = codes(source.raw_mask(index)[:side, :side])
            yield mask
            pixels += mask.size
        if pixels > PIXELS_PROBED:
            return


def _patches(mask: Array) -> list[Patch]:
    from scipy import ndimage  # Slow to import, and sound data never comes here.

    values = np.unique(mask[mask > 0])
    if len(values) > mask.size // 8:  # A photograph.
        return []
    ranks = np.searchsorted(values, mask, side="right")
    beside_background = set(np.unique(mask[ndimage.binary_dilation(mask == 0)]).tolist())
    patches = []
    for value, box in zip(values.tolist(), ndimage.find_objects(ranks), strict=True):
        areas = np.bincount(ndimage.label(mask[box] == value, NEIGHBOURS)[0].ravel())[1:]
        is_whole = areas.max() >= MAIN_PATCH * areas.sum()
        patches.append(Patch(value, areas.sum(), is_whole, value in beside_background))
    return patches
