"""Collect the images and classes of a split, from class folders and from tables."""

import logging
import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from unicodedata import normalize

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.formatting import counted, for_shell
from seglab.core.sample import Array
from seglab.datasets.classification import label_text
from seglab.datasets.classification.label_text import class_number, spelling_key, why_suspicious
from seglab.datasets.classification.table import ClassTable
from seglab.datasets.common.listed_paths import find_missing
from seglab.datasets.common.sample_table import listed_groups
from seglab.io.tables import whole_number
from seglab.sources.files import Column, FileSource, Names
from seglab.sources.source import Reading
from seglab.sources.split_names import MASK_WORD
from seglab.sources.storage import SYSTEM_FOLDER, Folder, without_suffix

log = logging.getLogger(__name__)

CLASS_FIX = "Give the class images in the train split, or list every class in dataset.classes."
DOUBT_FIX = "Correct the label. If it really is a class, list every class in dataset.classes=[...]."
TWO_LABELS_FIX = "Remove the wrong line. If both are right, add dataset.multi_label=true."
PNG_FILES = for_shell('dataset.images="*.png"')
IMAGES_FIX = f"Name the images, as in dataset.images=FOLDER or {PNG_FILES}."
NO_CLASS = "no class"
MASK_FOLDER = re.compile(rf"(?i)(?<![a-z]){MASK_WORD}(?![a-z]).*/")
MASK_AFFIX = re.compile(rf"(?i)[ _.-]{MASK_WORD}([ _.-]?\d+)?$|^{MASK_WORD}[ _.-]")
MASKS_PROBED = 5
FLAT_SHARE = 0.75
"""In a mask, even a JPEG one, at least this share of the pixels equal their neighbour."""


class SampleCollector:
    """Accumulates a classification split's images and labels, and any problems found in them."""

    def __init__(
        self, store: Folder, reading: Reading, indexing: dict[str, int] | None, multi_label: bool
    ) -> None:
        self.store, self.labels = store, reading.labels
        self.numbers = indexing or {name: number for number, name in enumerate(self.labels.names)}
        self.skips_other_names = bool(indexing)
        self.faults: list[Fault] = []
        self.reading, self._multi_label = reading, multi_label
        self._by_spelling = {spelling_key(name): name for name in self.numbers}
        self._names, self._groups, self._classes = Names(), Names(), array("i")
        self._origins: list[str] = []
        self._lines = array("i")
        self._label_sets: dict[str, set[int]] = {}

    def add_folders(self, place: str, defines_classes: bool, skips_masks: bool) -> None:
        """Add the images in `<place>/<class name>/`, each labelled by its folder.

        If these folders define the classes, even empty ones are checked, since each gets an index.
        """
        store, start = self.store, 0 if place == "." else len(place) + 1
        folders = set(store.subfolders(place) if defines_classes else ())
        names, origin = store.images(place), store.describe(place)
        if masks := self._masks_among(names, start) if skips_masks else set():
            count = counted(len(masks), "mask")
            log.warning("Left out %s in the class folders, such as %s.", count, min(masks))
        for name in (name for name in names if name not in masks):
            folder, inside, _ = name[start:].partition("/")
            if inside and folder in self.numbers:
                self._add(name, [self.numbers[folder]], origin)
            elif inside:
                folders.add(folder)
            elif not self.skips_other_names:
                path, fix = store.describe(name), "Move the image into the folder of its class."
                self.faults.append(Fault(NO_CLASS, path, "is in no class folder", fix))
        for folder in () if self.skips_other_names else sorted(folders - self.numbers.keys()):
            path = store.describe(Path(place, folder).as_posix())
            if not SYSTEM_FOLDER.fullmatch(folder):
                self._report_unknown(folder, path)
            elif defines_classes:
                fix = f"Remove it, or leave it out with dataset.classes={self.labels.num_classes}."
                self.faults.append(Fault("system folder", path, "is a system folder", fix))

    def add_table(self, table: ClassTable, split: str, train_tables: Iterable[ClassTable]) -> None:
        """Add one split's rows of a table.

        A label such as "3" is a class index, unless this table or one of `train_tables` uses a
        class that cannot be an index, such as -1. Then all numbers are class names.
        """
        absent = self.numbers.keys() - set(table.flag_classes)
        if table.multi_label and table.titles_are_classes and absent:
            raise DataError(f"{table.path} has no column for the class '{min(absent)}'. Add one.")
        count, locate, file = self.labels.num_classes, table.locator(split), str(table.path)
        odd = {n for n in self.numbers if why_suspicious(n) or (whole_number(n) or 0) >= count}
        used = (label for each in (table, *train_tables) for label in each.all_labels())
        numbered = table.is_numbered and (not odd or odd.isdisjoint(used))
        classes_in = cache(partial(self._classes_in, table, numbered))
        for line, path, cells, group in table.rows(split, self.faults):
            numbers, unknown = classes_in(*cells)
            if unknown and (numbered or not self.skips_other_names):
                for label in unknown:
                    self._report_unknown(label, f"{file}, line {line}", numbered)
            elif numbers or table.multi_label:
                name, *others = locate(path)
                if others:
                    detail = f"'{path}' could be {name} or {others[0]}"
                    self.faults.append(table.fault(line, detail, IMAGES_FIX, "several images"))
                else:
                    self._add(name, numbers, file, line, group)

    def _classes_in(
        self, table: ClassTable, numbered: bool, *cells: str
    ) -> tuple[list[int], list[str]]:
        """Return the class indices in a row's label cells, and the labels that are no class."""
        known, found = self.numbers, dict[str, int | None]()
        for cell in cells:
            labels = [cell]
            if table.multi_label and not table.flag_classes and (numbered or cell not in known):
                # Use the separator that leaves the least text that is not a class name.
                marks = " " if numbered else label_text.SEPARATORS
                ways = (label_text.split_labels(cell, mark) for mark in marks)
                labels = min(ways, key=lambda parts: sum(len(p) for p in parts if p not in known))
            found |= {x: class_number(x) if numbered else self._number_of(x) for x in labels}
        valid = {x: n for x, n in found.items() if n is not None and n < self.labels.num_classes}
        return list(valid.values()), [label for label in found if label not in valid]

    def _number_of(self, name: str) -> int | None:
        """Return the index of the named class, or None. Accents match in any Unicode form."""
        other = self._by_spelling.get(spelling_key(name), name)
        is_same = normalize("NFC", name) == normalize("NFC", other)
        return self.numbers.get(name, self.numbers.get(other) if is_same else None)

    def _masks_among(self, names: Sequence[str], start: int) -> set[str]:
        """Find the files in class folders that are masks of others. `name[start:]` is CLASS/...

        A mask is named after an image of its class, like `1_mask.png`, or is in a folder `masks`.
        """
        paths = (name[start:].partition("/")[2].lower() for name in names)
        if not any(map(re.compile(MASK_WORD).search, paths)):  # The usual case, so it is quick.
            return set()
        images, marked = set(), {}
        for name in names:
            label, _, path = name[start:].partition("/")
            stem, affixes = MASK_AFFIX.subn("", without_suffix(path.rpartition("/")[2]))
            if (in_mask_folder := MASK_FOLDER.search(path)) or affixes:
                marked[name] = label, "" if in_mask_folder else stem
            else:
                images |= {(label, stem), (label, "")}
        masks = [name for name, image in marked.items() if image in images]
        # `anna/1_mask.jpg` may be a photograph of a face mask.
        for name in masks[:: -(-len(masks) // MASKS_PROBED) or 1]:
            with suppress(DataError):
                values = self.reading.decoder.bands(self.store.read(name))
                if (values[:, 1:] == values[:, :-1]).mean() >= FLAT_SHARE:
                    return set(masks)
        return set()

    def _add(
        self, name: str, classes: list[int], origin: str, line: int = 0, group: str = ""
    ) -> None:
        """Add an image's path and class indices. Errors cite its label file or folder, `origin`."""
        if not self._multi_label:
            self._classes.append(classes[0])
        elif name in self._label_sets:  # The table has a row for each of its labels.
            self._label_sets[name].update(classes)
            return
        else:
            self._label_sets[name] = set(classes)
        self._names.append(name)
        self._groups.append(group)
        self._origins.append(origin)
        self._lines.append(line)

    def _report_unknown(self, label: str, where: str, numbered: bool = False) -> None:
        """Record an error for a label or folder name that is not one of the dataset's classes."""
        last, doubt = self.labels.num_classes - 1, why_suspicious(label)
        number = class_number(label) if numbered else None
        if not numbered and (other := self._by_spelling.get(spelling_key(label))):
            doubt = f"differs from the class '{other}' only in case, spacing or punctuation"
        elif number is not None and number not in label_text.without_outliers([0, last, number]):
            doubt = f"is far above the other class numbers, which end at {last}"
        elif numbered and number is None:
            doubt = doubt or "is not a class number, as the other labels are"
        if doubt:
            self.faults.append(Fault("doubtful label", where, f"'{label}' {doubt}", DOUBT_FIX))
        else:
            detail = f"{label} is not one of the {last + 1} classes"
            self.faults.append(Fault("unknown class", where, detail, CLASS_FIX))

    def source(self, tables: Mapping[str, ClassTable]) -> tuple[FileSource, list[Fault]]:
        """Return the usable samples that were collected, and a list of the problems found.

        `tables` has the label files that were read, by name. It is empty if there are only folders.
        """
        classes, sets = np.array(self._classes, np.int32), self._label_sets.values()
        if self._multi_label:  # Each image has a row of class indices, padded with -1.
            classes = np.full((len(sets), max([1, *map(len, sets)])), -1, np.int32)
            for row, numbers in zip(classes, sets, strict=True):
                row[: len(numbers)] = sorted(numbers)
        column = Column(self.store, self._names)
        groups = listed_groups(tables.values(), self._groups)
        source = FileSource(self.reading, [column], classes, groups)
        if not tables:
            return source, self.faults
        usable, missing = find_missing([column], " or ".join(tables))
        for first, second in () if self._multi_label else self._conflicts(classes):
            usable[[first, second]] = False
            there, here = (self.labels.names[classes[row]] for row in (first, second))
            detail = f"{self._names[first]} is '{here}' here, but '{there}' in {self._where(first)}"
            self.faults.append(Fault("two labels", self._where(second), detail, TWO_LABELS_FIX))
        return source.select(usable), self.faults + missing

    def _conflicts(self, classes: Array) -> list[tuple[int, int]]:
        """Find images listed twice with different classes. Return pairs of sample indices."""
        hashes = np.fromiter(map(hash, self._names), np.int64, len(classes))
        order = np.argsort(hashes, kind="stable")
        clash = (np.diff(hashes[order]) == 0) & (np.diff(classes[order]) != 0)
        pairs = zip(order[:-1][clash].tolist(), order[1:][clash].tolist(), strict=True)
        return sorted((a, b) for a, b in pairs if self._names[a] == self._names[b])

    def _where(self, row: int) -> str:
        origin, line = self._origins[row], self._lines[row]
        return f"{origin}, line {line}" if line else origin
