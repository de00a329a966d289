"""Images that a model would both train on and be scored on."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array
from seglab.index.dataset_index import DatasetIndex
from seglab.sources.source import Source
from seglab.splits.links import altered_copies, components, identical_pairs

DUPLICATE = "duplicate across splits"
# Public data sets have the odd duplicate. From these shares on, copies can move a score by a point.
HARMFUL_IDENTICAL = 0.01
HARMFUL_ALTERED = 0.1
FEWEST_HARMFUL_ALTERED = 3
"""Telling an altered copy is a judgement, so one or two never stop a run."""
FAINT_LEVELS = 4


class Leak(NamedTuple):
    """A held-out sample, and the sample of an earlier split that shows the same image."""

    sample: int
    other: int
    identical: bool


@dataclass(frozen=True)
class Leaks:
    """Every image of a later split that an earlier one also has."""

    splits: tuple[str, str]
    """The later, then the earlier."""
    sources: tuple[Source, Source]
    found: list[Leak]

    @classmethod
    def between(
        cls,
        splits: tuple[str, str],
        sources: tuple[Source, Source],
        contents: tuple[DatasetIndex, DatasetIndex],
    ) -> Leaks:
        parts = [(of, source.positions) for of, source in zip(contents, sources, strict=True)]
        looks, later = np.concatenate([of.looks[at] for of, at in parts]), len(sources[0])
        equal = identical_pairs(looks)
        twins = _first_earlier(components(len(looks), equal), later)
        copies = _first_earlier(components(len(looks), equal, altered_copies(parts)), later)
        found = [
            Leak(
                index, int(twins[index] if twins[index] >= 0 else copies[index]), twins[index] >= 0
            )
            for index in np.flatnonzero(copies >= 0).tolist()
        ]
        certain = (leak.identical or not _labelled_apart(sources, leak) for leak in found)
        return cls(splits, sources, list(itertools.compress(found, certain)))

    @property
    def harmful(self) -> bool:
        """Whether there are enough of them to spoil the score."""
        samples, identical = len(self.sources[0]), sum(leak.identical for leak in self.found)
        many = max(HARMFUL_ALTERED * samples, FEWEST_HARMFUL_ALTERED)
        return identical >= max(HARMFUL_IDENTICAL * samples, 1) or len(self.found) >= many

    def faults(self, fix: str) -> list[Fault]:
        """A fault for each, which names both files."""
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
    """For each of the `later` first samples, one of the rest that has its number, or -1."""
    first = np.full(len(numbers), -1)
    first[numbers[later:][::-1]] = np.arange(len(numbers) - later)[::-1]
    return first[numbers[:later]]


def _labelled_apart(sources: tuple[Source, Source], leak: Leak) -> bool:
    """A copy in place keeps its mask, while a change too faint to see still shows in the masks."""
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
