"""Pictures that a model would both train on and be scored on."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from seglab.errors import Fault
from seglab.inspection.duplicates import Candidate, find_candidates, same_picture
from seglab.inspection.survey import Survey
from seglab.parallel import in_parallel
from seglab.sample import Array

DUPLICATE = "duplicate across splits"
# Public data sets have the odd duplicate. From this share on, they can move a score by a point.
HARMFUL_SHARE = 0.01


class Leak(NamedTuple):
    """A held-out sample, and the sample of an earlier split that shows the same picture."""

    sample: int
    other: int
    identical: bool


def find_leaks(held_out: Survey, seen: Survey, threads: int) -> list[Leak]:
    """Every picture of one split that the other also has."""
    candidates = list(find_candidates(held_out.signatures, seen.signatures))
    verdicts = in_parallel(partial(_confirm, held_out, seen), candidates, threads)
    return [leak for leak in verdicts if leak]


def is_harmful(leaks: list[Leak], held_out: Survey) -> bool:
    """Whether enough pictures are beyond doubt the same. Blank ones have nothing to give away."""
    certain = sum(leak.identical and not held_out.signatures[leak.sample].blank for leak in leaks)
    return certain >= HARMFUL_SHARE * len(held_out.source)


def leak_fault(leak: Leak, held_out: Survey, seen: Survey, splits: tuple[str, str]) -> Fault:
    """The fault that names both files."""
    file = held_out.source.stored(leak.sample).image.name
    other = seen.source.stored(leak.other).image.name
    likeness = "the same picture as" if leak.identical else "a resized or re-saved copy of"
    fix = f"Remove these from {splits[0]} or from {splits[1]}: they flatter the {splits[0]} score."
    return Fault(DUPLICATE, file, f"is {likeness} {other}", fix)


def _confirm(held_out: Survey, seen: Survey, candidate: Candidate) -> Leak | None:
    if candidate.identical:
        return Leak(candidate.sample, candidate.others[0], identical=True)
    sample = held_out.source.raw(candidate.sample)
    for other in candidate.others:
        twin = seen.source.raw(other)
        if not _labelled_apart(sample.mask, twin.mask) and same_picture(sample.image, twin.image):
            return Leak(candidate.sample, other, identical=False)
    return None


def _labelled_apart(first: Array | None, second: Array | None) -> bool:
    """A copy keeps its mask, while a change too faint for the pictures still shows in theirs."""
    if first is None or second is None or first.shape != second.shape:
        return False
    return bool((first != second).any())
