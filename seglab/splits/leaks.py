"""Finds data leaks: identical or near-duplicate images that occur in two splits."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array
from seglab.sources.source import Source
from seglab.splits.grouping import Relations, altered_copies, components, identical_pairs

DUPLICATE = "duplicate across splits"
NEARLY_EQUAL_LEVELS = 4


class Leak(NamedTuple):
    """The index of a training sample, and the index of its duplicate in val or test."""

    sample: int
    other: int
    identical: bool


@dataclass(frozen=True)
class Leaks:
    """The images that a split which is trained on shares with a split which is scored."""

    sources: tuple[Source, Source]
    """The split that is trained on, and the split that is scored."""
    sets: list[Array]
    """For each of the two splits, a number per sample. Duplicates have the same number."""
    identical_sets: list[Array]
    """The same as `sets`, but only identical images have the same number."""

    @cached_property
    def found(self) -> list[Leak]:
        """The training samples that have a duplicate in the scored split."""
        same, near = (
            {number: other for other, number in enumerate(sets[1].tolist())}
            for sets in (self.identical_sets, self.sets)
        )
        numbers = zip(self.identical_sets[0].tolist(), self.sets[0].tolist(), strict=True)
        return [
            Leak(sample, same.get(exact, near[number]), exact in same)
            for sample, (exact, number) in enumerate(numbers)
            if number in near
        ]

    def exposed_by(self, trained: Array | slice = slice(None)) -> Array:
        """For each scored sample, whether it duplicates one of the training samples `trained`."""
        return np.isin(self.sets[1], self.sets[0][trained])

    def faults(self, fix: str) -> list[Fault]:
        """Return a fault for each duplicate, naming both files and suggesting the remedy `fix`."""
        faults = []
        for sample, other, identical in self.found:
            relation = "the same image as" if identical else "a near duplicate of"
            file, duplicate = _file(self.sources[0], sample), _file(self.sources[1], other)
            faults.append(Fault(DUPLICATE, file, f"is {relation} {duplicate}", fix))
        return faults


def find_leaks(train: Relations, scored: Relations, near_duplicates: bool) -> Leaks:
    """Find the images that two splits share. Without `near_duplicates`, only identical ones."""
    count, hashes = len(train.source), np.concatenate([train.hashes, scored.hashes])
    if train.index.compared != scored.index.compared:  # A huge split has only its files' hashes.
        files = [part.index.hashes["file"][part.positions] for part in (train, scored)]
        hashes["pixels"] = np.concatenate(files)

    def locate(index: int) -> tuple[Source, int]:
        return (train.source, index) if index < count else (scored.source, index - count)

    altered = []
    if near_duplicates and 0 < count < len(hashes):
        pairs = altered_copies([train, scored], np.arange(count, len(hashes)))
        altered = [(a, b) for a, b in pairs if not _are_different_samples(*locate(a), *locate(b))]
    identical = identical_pairs(hashes)
    return Leaks(
        (train.source, scored.source),
        np.split(components(len(hashes), identical, altered), [count]),
        np.split(components(len(hashes), identical), [count]),
    )


def _are_different_samples(source: Source, index: int, other_source: Source, other: int) -> bool:
    """Whether a suspected duplicate is a false match: nearly equal pixels, but a different mask."""
    if source.label(index) is None:
        with suppress(DataError):
            a, b = source.raw(index), other_source.raw(other)
            if a.size == b.size and not np.array_equal(np.asarray(a.mask), np.asarray(b.mask)):
                return cv2.norm(a.image, b.image, cv2.NORM_L1) < NEARLY_EQUAL_LEVELS * a.image.size
    return False


def _file(source: Source, index: int) -> str:
    try:
        return source.stored(index).image.name
    except DataError:
        return source.name(index)
