"""Collect the images and classes of a split, from class folders and from tables."""

import logging
import re
from array import array
from collections.abc import Collection, Iterable, Sequence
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
from seglab.datasets.common.listed_paths import without_missing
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
IMAGES_FIX = f"Name the images, as in dataset.images=FOLDER or {for_shell('dataset.images=*.png')}."
MASK_FOLDER = re.compile(rf"(?i)(?<![a-z]){MASK_WORD}(?![a-z]).*/")
MASK_AFFIX = re.compile(rf"(?i)[ _.-]{MASK_WORD}([ _.-]?\d+)?$|^{MASK_WORD}[ _.-]")
MASKS_PROBED = 5
FLAT_SHARE = 0.75
"""In a mask, even a JPEG one, at least this share of the pixels equal their neighbour."""
Indices = tuple[int, ...]


class SampleCollector:
    """Accumulates a split's labelled images and faults. `indexing` is `dataset.class_indexing`."""

    def __init__(self, store: Folder, reading: Reading, indexing: dict[str, int] | None) -> None:
        self.store, self.reading, self.labels = store, reading, reading.labels
        self.numbers = indexing or {name: number for number, name in enumerate(self.labels.names)}
        self.skips_other_names = bool(indexing)
        self.faults: list[Fault] = []
        self._by_spelling = {spelling_key(name): name for name in self.numbers}
        # One list for each field, since an object for each of a million images takes much memory.
        self._names, self._classes, self._groups = list[str](), list[Indices](), list[str]()
        self._origins, self._lines = list[str](), array("i")

    def add_folders(self, place: str, defines_classes: bool, skips_masks: bool) -> None:
        """Add the images in `<place>/<class name>/`.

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
                self._add(name, (self.numbers[folder],), origin, line=0, group="")
            elif inside:
                folders.add(folder)
            elif not self.skips_other_names:
                path, fix = store.describe(name), "Move the image into the folder of its class."
                self.faults.append(Fault("no class", path, "is in no class folder", fix))
        for folder in () if self.skips_other_names else sorted(folders - self.numbers.keys()):
            path = store.describe(Path(place, folder).as_posix())
            if not SYSTEM_FOLDER.fullmatch(folder):
                self.faults.append(self._unknown(folder, path))
            elif defines_classes:
                fix = f"Remove it, or leave it out with dataset.classes={self.labels.num_classes}."
                self.faults.append(Fault("system folder", path, "is a system folder", fix))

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
                self.faults += [self._unknown(x, f"{file}, line {line}", numbered) for x in unknown]
            elif numbers or table.multi_label:
                name, *others = locate(path)
                if others:
                    detail = f"'{path}' could be {name} or {others[0]}"
                    self.faults.append(table.fault(line, detail, IMAGES_FIX, "several images"))
                else:
                    self._add(name, numbers, file, line, group)

    def _add(self, name: str, classes: Indices, origin: str, line: int, group: str) -> None:
        """Add an image. Errors cite `origin`: its table, or the parent of its class folder."""
        self._names.append(name)
        self._classes.append(classes)
        self._groups.append(group)
        self._origins.append(origin)
        self._lines.append(line)

    def _classes_in(
        self, table: ClassTable, numbered: bool, *cells: str
    ) -> tuple[Indices, list[str]]:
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
        return tuple(valid.values()), [label for label in found if label not in valid]

    def _number_of(self, name: str) -> int | None:
        other = self._by_spelling.get(spelling_key(name), name)
        only_encoding_differs = normalize("NFC", name) == normalize("NFC", other)
        return self.numbers.get(name, self.numbers.get(other) if only_encoding_differs else None)

    def _unknown(self, label: str, where: str, numbered: bool = False) -> Fault:
        last, doubt = self.labels.num_classes - 1, why_suspicious(label)
        number = class_number(label) if numbered else None
        if not numbered and (other := self._by_spelling.get(spelling_key(label))):
            doubt = f"differs from the class '{other}' only in case, spacing or punctuation"
        elif number is not None and number not in label_text.without_outliers([0, last, number]):
            doubt = f"is far above the other class numbers, which end at {last}"
        elif numbered and number is None:
            doubt = doubt or "is not a class number, as the other labels are"
        if doubt:
            return Fault("doubtful label", where, f"'{label}' {doubt}", DOUBT_FIX)
        detail = f"{label} is not one of the {last + 1} classes"
        return Fault("unknown class", where, detail, CLASS_FIX)

    def source(self, tables: Collection[ClassTable], multi_label: bool) -> FileSource:
        """Return the usable samples. `tables` are those that were added."""
        kept = self._merge_repeats(multi_label) if tables else None
        if multi_label:  # Each image has a row of class indices, padded with -1.
            width = max([1, *(len(set(numbers)) for numbers in self._classes)])
            classes = np.full((len(self._names), width), -1, np.int32)
            for row, numbers in zip(classes, map(set, self._classes), strict=True):
                row[: len(numbers)] = sorted(numbers)
        else:
            classes = np.array([numbers[0] for numbers in self._classes], np.int32)
        column, groups = Column(self.store, Names(self._names)), listed_groups(tables, self._groups)
        self._names.clear()  # The column has packed them, and the next step unpacks them again.
        source = FileSource(self.reading, [column], classes, groups)
        if kept is not None:
            source, missing = without_missing(source.select(kept), [t.place for t in tables])
            self.faults += missing
        return source

    def _merge_repeats(self, multi_label: bool) -> Array:
        """Join or report the differing classes of an image's rows. Return which rows to keep."""
        names, classes = self._names, self._classes
        kept, first_rows = np.ones(len(names), bool), dict[str, int]()
        if len(set(names)) == len(names):
            return kept
        for row, name in enumerate(names):
            first = first_rows.setdefault(name, row)
            if multi_label and first != row:
                classes[first] += classes[row]
                kept[row] = False
            elif classes[first] != classes[row]:
                kept[[first, row]] = False
                there, here = (self.labels.name_of(classes[at]) for at in (first, row))
                detail = f"{name} is '{here}' here, but '{there}' in {self._where(first)}"
                self.faults.append(Fault("two labels", self._where(row), detail, TWO_LABELS_FIX))
        return kept

    def _where(self, row: int) -> str:
        origin, line = self._origins[row], self._lines[row]
        return f"{origin}, line {line}" if line else origin
