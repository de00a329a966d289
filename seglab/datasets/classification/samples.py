"""Collect the images and classes of a split, and recognise labels that are probably mistakes."""

import bisect
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np

from seglab.core.errors import Fault
from seglab.core.sample import Array
from seglab.datasets.common.listed_paths import find_missing
from seglab.io import tables
from seglab.labels import LabelScheme
from seglab.sources.files import Column, FileSource, Names
from seglab.sources.source import Reading
from seglab.sources.storage import SYSTEM_FOLDER, Folder

CLASS_FIX = "Give the class images in the train split, or list every class in dataset.classes."
TWO_LABELS_FIX = (
    "Keep the line that is right, and remove the other. If an image may have several classes, "
    "add dataset.multi_label=true."
)
TWO_LABELS = "two labels"
DOUBTFUL, IS_SYSTEM_FOLDER = "doubtful label", "system folder"
MOST_CLASSES = 1_000_000
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")
NEGATIVE = re.compile(r"-\d+([.,]0*)?")
REWRITTEN = re.compile(
    r"[-+]?\d([.,]\d*)?[eE][-+]\d+|#[A-Z/0]+[!?]|#{3,}"
    r"|\d\d?-(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
)


class SampleCollector:
    """Collects the samples and faults of one split while its folders and tables are read."""

    def __init__(
        self,
        store: Folder,
        labels: LabelScheme,
        indexing: Mapping[str, int] | None,
        has_groups: bool,
        multi_label: bool = False,
    ) -> None:
        self.multi_label = multi_label
        self.store = store
        self.labels = labels
        self.numbers = indexing or {name: number for number, name in enumerate(labels.names)}
        self.skips_other_names = bool(indexing)
        self.faults: list[Fault] = []
        self._names, self._classes, self._lines = Names(), array("i"), array("i")
        self._groups = Names() if has_groups else None
        self._multi_label_samples: dict[str, tuple[set[int], str]] = {}
        self._origins: list[tuple[int, str]] = []

    def begin(self, place: str) -> None:
        """Record which folder or table the next images come from, for error messages."""
        self._origins.append((len(self._names), self.store.describe(place)))

    def add(self, name: str, classes: Sequence[int], line: int = 0, group: str = "") -> None:
        """Add an image. `line` is 0 for an image that comes from a folder."""
        if self.multi_label:  # Its other classes may be on other lines.
            known, known_group = self._multi_label_samples.get(name, (set(), ""))
            self._multi_label_samples[name] = known.union(classes), known_group or group
            return
        self._names.append(name)
        self._classes.append(classes[0])
        self._lines.append(line)
        if self._groups is not None:
            self._groups.append(group)

    def number_of(self, name: str) -> int | None:
        """Return the number of the class with this name, in either Unicode normal form."""
        other = self.class_spelt_like(name) or name
        is_same = unicodedata.normalize("NFC", name) == unicodedata.normalize("NFC", other)
        return self.numbers.get(name, self.numbers.get(other) if is_same else None)

    def class_spelt_like(self, name: str) -> str | None:
        """Return the class that differs from a name only in case, spacing or punctuation."""
        return self._by_spelling.get(_spelling_key(name))

    def source(self, reading: Reading, listed_in: str | None) -> tuple[FileSource, list[Fault]]:
        """Return the usable samples and the faults. `listed_in` names the tables, if any."""
        classes = (
            self._add_multi_label_samples()
            if self.multi_label
            else np.array(self._classes, dtype=np.int32)
        )
        column = Column(self.store, self._names)
        source = FileSource(reading, [column], classes, self._groups)
        if listed_in is None:
            return source, self.faults
        usable, missing = find_missing([column], listed_in)
        conflicts = []
        for first, second in () if self.multi_label else self._conflicts(classes):
            usable[[first, second]] = False
            conflicts.append(self._two_labels(first, second))
        return source.select(usable), self.faults + conflicts + missing

    def _add_multi_label_samples(self) -> Array:
        """Add each multi-label image once, and return their classes, padded with -1."""
        width = max((len(own) for own, _ in self._multi_label_samples.values()), default=0)
        classes = np.full((len(self._multi_label_samples), max(width, 1)), -1, np.int32)
        for row, (name, (own, group)) in zip(
            classes, self._multi_label_samples.items(), strict=True
        ):
            row[: len(own)] = sorted(own)
            self._names.append(name)
            if self._groups is not None:
                self._groups.append(group)
        return classes

    @cached_property
    def _by_spelling(self) -> dict[str, str]:
        return {_spelling_key(name): name for name in self.numbers}

    def _conflicts(self, classes: Array) -> list[tuple[int, int]]:
        """Return the pairs of rows that give one file different classes."""
        hashes = np.fromiter(map(hash, self._names), np.int64, len(classes))
        ordered = np.sort(hashes)
        if (ordered[1:] != ordered[:-1]).all():
            return []
        order = np.argsort(hashes, kind="stable")
        clash = (ordered[1:] == ordered[:-1]) & (np.diff(classes[order]) != 0)
        pairs = zip(order[:-1][clash].tolist(), order[1:][clash].tolist(), strict=True)
        return sorted((a, b) for a, b in pairs if self._names[a] == self._names[b])

    def _two_labels(self, first: int, second: int) -> Fault:
        there, here = (self.labels.names[self._classes[row]] for row in (first, second))
        detail = f"{self._names[second]} is '{here}' here, but '{there}' in {self._origin(first)}"
        return Fault(TWO_LABELS, self._origin(second), detail, TWO_LABELS_FIX)

    def _origin(self, row: int) -> str:
        place = self._origins[bisect.bisect(self._origins, row, key=lambda o: o[0]) - 1][1]
        return f"{place}, line {self._lines[row]}" if self._lines[row] else place


def doubt_about(cell: str) -> str | None:
    """Return why a table's label is probably not a class, or None if it looks like one."""
    if tables.is_missing(cell) or NEGATIVE.fullmatch(cell):
        return "looks like a missing value"
    if REWRITTEN.fullmatch(cell):
        return "looks rewritten by a spreadsheet, which may have lost its value"
    if CONTROL_CHARACTER.search(cell):
        return "contains a line break or another control character"
    return None


def respelling_of(name: str) -> str:
    """Return the fault's detail for a label that is almost the name of this class."""
    return f"differs from the class '{name}' only in case, spacing or punctuation"


def _spelling_key(name: str) -> str:
    """Normalise a name so that `Sea weed` and `sea_weed` are equal."""
    folded = unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".,;:")
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", folded)


def trusted_names(folders: Sequence[str], cells: Counter[str]) -> tuple[str, ...]:
    """Return the sorted names that are not doubtful. Of two spellings, the commoner is kept."""
    names = [n for n in folders if not tables.is_missing(n) and not SYSTEM_FOLDER.fullmatch(n)]
    names += [cell for cell, _ in cells.most_common() if not doubt_about(cell)]
    return tuple(sorted({_spelling_key(name): name for name in reversed(names)}.values()))


def without_outliers(numbers: Collection[int]) -> list[int]:
    """Return the class numbers, without a few that lie far above the rest, such as 255."""
    ordered = sorted(number for number in set(numbers) if number < MOST_CLASSES)
    for at in range((len(ordered) + 1) // 2, len(ordered)):
        if at and ordered[at] > 10 * ordered[at - 1] + 50:
            return ordered[:at]
    return ordered
