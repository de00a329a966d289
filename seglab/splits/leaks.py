"""Finds leaks: images of one split that another split also has, identical or altered."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array
from seglab.index.dataset_index import DatasetIndex
from seglab.sources.source import Source
from seglab.splits.grouping import altered_copies, components, identical_pairs

DUPLICATE = "duplicate across splits"
# Many public datasets have a few duplicates. These fractions can raise a score by a point.
HARMFUL_IDENTICAL = 0.01
HARMFUL_ALTERED = 0.1
FEWEST_HARMFUL_ALTERED = 3
"""The near-duplicate search can be wrong, so one or two altered copies never stop a run."""
FAINT_LEVELS = 4


class Leak(NamedTuple):
    """A held-out sample, and the sample of an earlier split that shows the same image."""

    sample: int
    other: int
    identical: bool


@dataclass(frozen=True)
class Leaks:
    """The samples of a later split, such as val, that duplicate an earlier one, such as train."""

    splits: tuple[str, str]
    """The name of the later split, then that of the earlier split. `sources` has the same order."""
    sources: tuple[Source, Source]
    found: list[Leak]

    @classmethod
    def between(
        cls,
        splits: tuple[str, str],
        sources: tuple[Source, Source],
        indexes: tuple[DatasetIndex, DatasetIndex],
    ) -> Leaks:
        """Search the earlier split for copies of the later split's images."""
        parts = [(index, source.positions) for index, source in zip(indexes, sources, strict=True)]
        looks, later = np.concatenate([index.looks[at] for index, at in parts]), len(sources[0])
        # Two parts of one stored split reuse the cached search that grouped that whole split.
        queries = None if sources[0].whole is sources[1].whole else np.arange(later)
        identical, altered = identical_pairs(looks), altered_copies(parts, queries)
        same = _first_earlier(components(len(looks), identical), later)
        near = _first_earlier(components(len(looks), identical, altered), later)
        others = np.where(same >= 0, same, near).tolist()
        leaks = (Leak(n, other, bool(same[n] >= 0)) for n, other in enumerate(others) if other >= 0)
        found = [one for one in leaks if one.identical or not _is_different_sample(sources, one)]
        return cls(splits, sources, found)

    @property
    def harmful(self) -> bool:
        """Whether there are enough leaks to make the score unreliable."""
        samples, identical = len(self.sources[0]), sum(leak.identical for leak in self.found)
        many = max(HARMFUL_ALTERED * samples, FEWEST_HARMFUL_ALTERED)
        return identical >= max(HARMFUL_IDENTICAL * samples, 1) or len(self.found) >= many

    def faults(self, fix: str) -> list[Fault]:
        """Return a fault for each leak, which names both files."""
        return [
            Fault(
                DUPLICATE,
                _file(self.sources[0], leak.sample),
                f"is {'the same image as' if leak.identical else 'an altered copy of'} "
                f"{_file(self.sources[1], leak.other)}",
                fix,
            )
            for leak in self.found
        ]


def _first_earlier(numbers: Array, later: int) -> Array:
    """For each later-split sample, return the first earlier one in its component, or -1."""
    first = np.full(len(numbers), -1)
    first[numbers[later:][::-1]] = np.arange(len(numbers) - later)[::-1]
    return first[numbers[:later]]


def _is_different_sample(sources: tuple[Source, Source], leak: Leak) -> bool:
    """Whether nearly equal images have different masks, which a true copy would not have."""
    if sources[0].label(leak.sample) is not None:
        return False
    try:
        first, second = sources[0].raw(leak.sample), sources[1].raw(leak.other)
    except DataError:
        return False
    if first.size != second.size or np.array_equal(np.asarray(first.mask), np.asarray(second.mask)):
        return False
    return cv2.norm(first.image, second.image, cv2.NORM_L1) < FAINT_LEVELS * first.image.size


def _file(source: Source, index: int) -> str:
    try:
        return source.stored(index).image.name
    except DataError:
        return source.name(index)
