"""Finds data leaks: identical or near-duplicate images that occur in two splits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array
from seglab.sources.source import Source
from seglab.splits.grouping import Relations, altered_copies, components, identical_pairs

DUPLICATE = "duplicate across splits"
# Many public datasets have a few duplicates. Leaks in these fractions of a split can raise its
# score by a percentage point.
HARMFUL_IDENTICAL = 0.01
HARMFUL_ALTERED = 0.1
FEWEST_HARMFUL_ALTERED = 3
"""It takes this many near duplicates to stop a run, since the search can give false matches."""
NEARLY_EQUAL_LEVELS = 4


class Leak(NamedTuple):
    """The index of a val or test sample, and the index of its duplicate in another split."""

    sample: int
    other: int
    identical: bool


@dataclass(frozen=True)
class Leaks:
    """The samples of one split, such as val, that duplicate samples of another, such as train."""

    sources: tuple[Source, Source]
    """The split that was checked, such as val, and the one it was compared with, such as train."""
    found: list[Leak]

    @property
    def harmful(self) -> bool:
        """Whether so many images are duplicated across the splits that the score is unreliable."""
        samples, identical = len(self.sources[0]), sum(leak.identical for leak in self.found)
        many = max(HARMFUL_ALTERED * samples, FEWEST_HARMFUL_ALTERED)
        return identical >= max(HARMFUL_IDENTICAL * samples, 1) or len(self.found) >= many

    def faults(self, fix: str) -> list[Fault]:
        """Return a fault for each duplicate, naming both files and suggesting the remedy `fix`."""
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


def find_leaks(later: Relations, earlier: Relations) -> Leaks:
    """Find the images in `later` (such as val) that duplicate any in `earlier` (such as train)."""
    sources, count = (later.source, earlier.source), len(later.source)
    hashes = np.concatenate([later.hashes, earlier.hashes])
    # If val was held out of train, reuse the cached search that grouped the images for that split.
    halves = later.index is earlier.index and len(hashes) == len(later.source.whole)
    altered = altered_copies([later, earlier], None if halves else np.arange(count))

    def first_earlier(groups: Array) -> Array:
        """For each sample in `later`, return the index of a duplicate in `earlier`, or -1."""
        first = np.full(len(groups), -1)
        first[groups[count:][::-1]] = np.arange(len(earlier.source))[::-1]
        return first[groups[:count]]

    identical = identical_pairs(hashes)
    same = first_earlier(components(len(hashes), identical))
    near = first_earlier(components(len(hashes), identical, altered))
    others = np.where(same >= 0, same, near).tolist()
    leaks = (Leak(n, other, bool(same[n] >= 0)) for n, other in enumerate(others) if other >= 0)
    found = [leak for leak in leaks if leak.identical or not _is_different_sample(sources, leak)]
    return Leaks(sources, found)


def _is_different_sample(sources: tuple[Source, Source], leak: Leak) -> bool:
    """Whether a suspected duplicate is a false match: nearly equal pixels, but a different mask."""
    if sources[0].label(leak.sample) is not None:
        return False
    try:
        one, other = sources[0].raw(leak.sample), sources[1].raw(leak.other)
    except DataError:
        return False
    if one.size != other.size or np.array_equal(np.asarray(one.mask), np.asarray(other.mask)):
        return False
    return cv2.norm(one.image, other.image, cv2.NORM_L1) < NEARLY_EQUAL_LEVELS * one.image.size


def _file(source: Source, index: int) -> str:
    try:
        return source.stored(index).image.name
    except DataError:
        return source.name(index)
