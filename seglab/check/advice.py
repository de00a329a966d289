"""Turns what is known of a dataset into overrides that read it: its layout and its mask values."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from seglab.check import mask_advice as old
from seglab.check.reading import check_split
from seglab.check.split_check import check_mask
from seglab.core.errors import DataError, Fault, SeglabError
from seglab.datasets.formats import detect_format
from seglab.sources.base import DataSet
from seglab.sources.source import NO_CLASSES


class Advice(NamedTuple):
    """Overrides to append to the command, and a note to print below them."""

    overrides: Sequence[str] = ()
    note: str = ""

    @property
    def fix(self) -> str:
        """The text that the user sees."""
        start = f"Start from: {shlex.join(self.overrides)}" if self.overrides else ""
        return f"{start}\n{self.note}".strip()


def layout_advice(dataset: DataSet, threads: int = 1) -> tuple[Fault, Advice] | None:
    """Detect the format of a dataset's folder. Return None if the given options are the best."""
    if (detection := detect_format(dataset)) is None:
        return None
    candidate = detection.candidate
    overrides, note = candidate.overrides(dataset), candidate.note
    if candidate.needs_user:
        advice = Advice(note=note)
    elif not overrides:
        return None
    elif detection.failure is not None:
        words = shlex.join(overrides)
        advice = Advice(note=f"To read it, add {words}\nBut first: {detection.failure}")
    elif (readable := candidate.dataset(dataset)).has_classes:
        advice = Advice(tuple(overrides), note)
    else:
        values = _classes_advice(readable, threads)
        advice = Advice((*overrides, *values.overrides) if values.overrides else (), values.note)
    if advice.overrides and (keys := candidate.unsupported(dataset)):
        typed, words = ", ".join(f"dataset.{key}" for key in keys), shlex.join(advice.overrides)
        advice = Advice(note=f"Leave out {typed}, and add {words}\n{advice.note}")
    detail = f"holds {candidate.description}"
    return Fault("another layout", str(dataset.folder()), detail, advice.fix), advice


def with_advice(error: SeglabError, dataset: DataSet) -> SeglabError:
    """Return an error about a dataset, followed by any advice that `seglab check` would give."""
    with suppress(SeglabError):
        if found := layout_advice(dataset):
            return DataError(f"{error}\n{DataError.of(found[0])}", found[:1])
    return error


def _classes_advice(dataset: DataSet, threads: int) -> Advice:
    for labels in (NO_CLASSES, old.IN_COLOUR):
        sources = {split: dataset.scan(split, labels)[0] for split in dataset.splits()}
        checks = {s: check_split(s, sources[s], threads, check_mask) for s in sources}
        if not old.hides_colours(checks.values()):
            break
    return Advice(*old.mask_advice(dataset, checks))
