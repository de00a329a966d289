"""Finds data leaks: identical or near-duplicate images that occur in two splits."""

from __future__ import annotations

from contextlib import suppress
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


class Leaks:
    """The images that `train` shares with `scored`. Without `near_duplicates`, identical ones."""

    def __init__(self, train: Relations, scored: Relations, near_duplicates: bool) -> None:
        self.sources = train.source, scored.source
        count, hashes = len(train.source), np.concatenate([train.hashes, scored.hashes])
        if train.index.compared != scored.index.compared:  # A huge split has only file hashes.
            files = [part.index.hashes["file"][part.positions] for part in (train, scored)]
            hashes["pixels"] = np.concatenate(files)

        def locate(index: int) -> tuple[Source, int]:
            return (train.source, index) if index < count else (scored.source, index - count)

        identical, altered = identical_pairs(hashes), []
        if near_duplicates and 0 < count < len(hashes):
            pairs = altered_copies([train, scored], np.arange(count, len(hashes)))
            altered = [(a, b) for a, b in pairs if not _are_different(*locate(a), *locate(b))]
        exact = components(len(hashes), identical)
        near = components(len(hashes), identical, altered)
        self._train_sets, self._scored_sets = near[:count], near[count:]
        twin_in = {number: at for at, number in enumerate(exact[count:].tolist())}
        copy_in = {number: at for at, number in enumerate(near[count:].tolist())}
        self.found = [
            Leak(at, twin_in.get(exact[at], copy_in[near[at]]), exact[at] in twin_in)
            for at in np.flatnonzero(np.isin(self._train_sets, self._scored_sets)).tolist()
        ]

    def exposed_by(self, trained: Array | slice = slice(None)) -> Array:
        """For each scored sample, whether it duplicates one of the training samples `trained`."""
        return np.isin(self._scored_sets, self._train_sets[trained])

    def faults(self, fix: str) -> list[Fault]:
        """Return a fault for each duplicate, naming both files and suggesting the remedy `fix`."""
        faults = []
        for sample, other, identical in self.found:
            relation = "the same image as" if identical else "a near duplicate of"
            file, duplicate = map(_file, self.sources, (sample, other))
            faults.append(Fault(DUPLICATE, file, f"is {relation} {duplicate}", fix))
        return faults


def _are_different(source: Source, index: int, other_source: Source, other: int) -> bool:
    """Whether a suspected duplicate is a false match: nearly equal pixels, but a different mask."""
    if source.label(index) is None:
        with suppress(DataError):
            a, b = source.raw(index), other_source.raw(other)
            if a.size == b.size and not np.array_equal(np.asarray(a.mask), np.asarray(b.mask)):
                return cv2.norm(a.image, b.image, cv2.NORM_L1) < NEARLY_EQUAL_LEVELS * a.image.size
    return False


def _file(source: Source, index: int) -> str:
    with suppress(DataError):
        return source.stored(index).image.name
    return source.name(index)
