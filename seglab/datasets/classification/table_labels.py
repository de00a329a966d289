"""Convert the label cells of a class table to classes: numbers or names, one or several a row."""

import itertools
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.datasets.classification.samples import (
    CLASS_FIX,
    DOUBTFUL,
    SampleCollector,
    doubt_about,
    respelling_of,
    without_outliers,
)
from seglab.datasets.classification.table import (
    BRACKETS,
    LABEL_SEPARATORS,
    LINE_FIX,
    MULTI_LABEL_FIX,
    ClassTable,
    split_labels,
)
from seglab.datasets.common.list_files import BAD_LINE
from seglab.io.tables import RECORDS_PEEKED, whole_number
from seglab.sources.split_names import splits_of_values

NUMERIC = re.compile(r"[\d\s.,+-]*\d")
DOUBT_FIX = (
    "Correct the label or remove the line. If it really is a class of its own, name every class "
    "as the list writes it in dataset.classes=[...]."
)
IMAGES_FIX = "Say where the images are, as in dataset.images=FOLDER or 'dataset.images=\"*.png\"'."
MOST_CONFLICTS = 0.02
"""If a larger share of the images is listed under two classes, the table is multi-label."""


class LabelCounts:
    """Counts the label cells of one split of a table, in one pass over the file."""

    def __init__(self, table: ClassTable, split: str) -> None:
        self._table = table
        self._faults: list[Fault] = []
        self._cells, self._has_rows = Counter[str](), False
        hashes = array("q")
        for _, image, labels, _ in table.rows(split, self._faults):
            self._has_rows = True
            for cell in labels:
                self._cells[cell] += 1
                hashes.append(hash(image))
                hashes.append(hash((image, cell)))
        # Count distinct images, and distinct pairs of image and cell. np.unique is much slower.
        ordered = np.sort(np.reshape(hashes, (-1, 2)), axis=0)
        distinct = np.count_nonzero(ordered[1:] != ordered[:-1], axis=0) + 1
        self.images, self._pairs = distinct.tolist()

    def multi_label_evidence(self) -> str | None:
        """Return an error message if the table evidently gives some images several classes."""
        path = self._table.path
        several = [fault for fault in self._faults if fault.fix == MULTI_LABEL_FIX]
        if len(several) > 1:
            more = f"and {len(several) - 1:,} more lines likewise"
            return f"{several[0].file}: {several[0].detail}, {more}.\n{MULTI_LABEL_FIX}"
        cells = [cell for cell in self._cells if not doubt_about(cell)]
        lists = (c for c in cells if BRACKETS.fullmatch(c) and len(split_labels(c, None)) > 1)
        combinations = (_find_combination(cells, mark) for mark in LABEL_SEPARATORS)
        if cell := next(filter(None, itertools.chain(lists, combinations)), None):
            return (
                f"{path}: labels such as '{cell}' look like several classes.\n{MULTI_LABEL_FIX} "
                "If each whole label is one class, add dataset.multi_label=false."
            )
        if self._pairs - self.images > max(1, MOST_CONFLICTS * self.images):
            return (
                f"{path} gives {self.images:,} images {self._pairs:,} labels, on a line each.\n"
                f"{MULTI_LABEL_FIX} To list the lines that disagree, add dataset.multi_label=false."
            )
        return None

    def by_class(self) -> Counter[int | str]:
        """Return how many rows have each class number or class name."""
        table = self._table
        # Otherwise each combination of classes would be learnt as a class of its own.
        if table.options.multi_label is None and (evidence := self.multi_label_evidence()):
            raise DataError(evidence)
        if not self._has_rows and self._faults:
            raise DataError.of(*self._faults)
        if not self._has_rows and not table.listing.splits:
            raise DataError(f"{table.path} lists no images. {LINE_FIX}")
        splits_cells = table.options.multi_label and not table.flag_classes
        cells = (self._split_cells() if splits_cells else self._cells) + Counter(table.flag_classes)
        if is_numbered(table):
            numbers = {cell: _number_in(cell) for cell in cells}
            return Counter[int | str]({n: cells[c] for c, n in numbers.items() if n is not None})
        if not table.titles_are_classes:
            _refuse_splits_as_classes(table, list(cells))
        return Counter[int | str](cells)

    def _split_cells(self) -> Counter[str]:
        cells, labels = self._cells, Counter[str]()
        separator = next((mark for mark in LABEL_SEPARATORS if any(mark in c for c in cells)), None)
        # If a table has a row or column for each label, the separator may be part of a name.
        if separator and self._pairs > self.images and not _find_combination(cells, separator):
            separator = None
        for cell, count in cells.items():
            labels.update(dict.fromkeys(split_labels(cell, separator), count))
        return labels


def read_class_table(
    table: ClassTable, split: str, samples: SampleCollector, train_tables: Iterable[ClassTable]
) -> None:
    """Add the images of one split of a table to `samples`.

    Its labels mean what they mean in `train_tables`, even if it has only some of them.
    """
    samples.begin(table.place)
    absent = samples.numbers.keys() - set(table.flag_classes)
    if samples.multi_label and table.titles_are_classes and absent:
        raise DataError(f"{table.path} has no column for the class '{min(absent)}'. Add one.")
    locate = table.locator(split)
    numbered = is_numbered(table) and not _numbers_are_names([table, *train_tables], samples)
    classes_of: dict[str, dict[str, int | None]] = {}
    for line, path, cells, group in table.rows(split, samples.faults):
        numbers = []
        for cell in cells:
            if cell not in classes_of:
                classes_of[cell] = _classes_in(cell, table, numbered, samples)
            for label, number in classes_of[cell].items():
                numbers.append(number)
                if number is None and (numbered or not samples.skips_other_names):
                    problem = _unknown_label(path, label, numbered, samples)
                    samples.faults.append(table.listing.fault(line, *problem))
        known = [number for number in numbers if number is not None]
        if len(known) < len(numbers) and not (samples.multi_label and samples.skips_other_names):
            continue
        name, *others = locate(path)
        if others:
            detail = f"'{path}' could be {name} or {others[0]}"
            samples.faults.append(table.listing.fault(line, detail, IMAGES_FIX, "several images"))
        else:
            samples.add(name, known, line, group)


def is_numbered(table: ClassTable) -> bool:
    """Return whether the labels in the first rows are class numbers, as opposed to names."""
    if table.flag_classes:
        return not table.titles_are_classes
    cells = (cell for cell in _all_labels(table) if not doubt_about(cell))
    return any(map(NUMERIC.fullmatch, itertools.islice(cells, RECORDS_PEEKED)))


def _classes_in(
    cell: str, table: ClassTable, numbered: bool, samples: SampleCollector
) -> dict[str, int | None]:
    """Map each label in a cell to its class number, or to None if it is not a class."""
    labels, known = [cell], samples.numbers
    if samples.multi_label and not table.flag_classes and (numbered or cell not in known):
        ways = (split_labels(cell, mark) for mark in (" " if numbered else LABEL_SEPARATORS))
        labels = min(ways, key=lambda parts: sum(len(part) for part in parts if part not in known))
    numbers = {each: _number_in(each) if numbered else samples.number_of(each) for each in labels}
    count = samples.labels.num_classes
    return {label: None if n is None or n >= count else n for label, n in numbers.items()}


def _find_combination(cells: Collection[str], separator: str) -> str | None:
    """Return a cell that combines labels, as `sea weed` does beside `sea` and `weed`."""
    if not any(separator in cell for cell in cells):
        return None
    parts = {cell: split_labels(cell, separator) for cell in cells}
    sets = set(map(frozenset, parts.values()))
    orders: dict[frozenset[str], list[str]] = {}
    # Names such as `fox` and `red fox` have at least as many distinct words as there are names.
    reuses_words = separator in "|;" or len(sets) > len(frozenset[str]().union(*sets))
    for cell, order in parts.items():
        if len(own := frozenset(order)) < 2:
            continue
        occur_alone = [frozenset([part]) in sets for part in own]
        extends_another = any(occur_alone) or any(own - {part} in sets for part in own)
        is_reordered = orders.setdefault(own, order) != order
        if all(occur_alone) or is_reordered or (reuses_words and extends_another):
            return cell
    return None


def _unknown_label(
    path: str, label: str, numbered: bool, samples: SampleCollector
) -> tuple[str, str, str]:
    """Return the detail, fix and kind of the fault for a label that is not a class."""
    count, number = samples.labels.num_classes, _number_in(label)
    doubt = doubt_about(label)
    if not numbered and (other := samples.class_spelt_like(label)):
        doubt = respelling_of(other)
    if numbered and number is not None and number not in without_outliers([0, count - 1, number]):
        doubt = f"is far above the other class numbers, which end at {count - 1}"
    if doubt:
        return f"'{label}' {doubt}", DOUBT_FIX, DOUBTFUL
    if numbered and number is None:
        return f"'{path} {label}' is not clearly one image and one class", LINE_FIX, BAD_LINE
    return f"{label} is not one of the {count} classes", CLASS_FIX, BAD_LINE


def _number_in(cell: str) -> int | None:
    return None if doubt_about(cell) else whole_number(cell)


def _all_labels(table: ClassTable) -> Iterator[str]:
    for cell in itertools.chain.from_iterable(table.labels()):
        parts = split_labels(cell, " ") if table.options.multi_label else [cell]
        # Only numbers are split, so that the name `grade 1` is not taken for a number.
        yield from parts if all(map(NUMERIC.fullmatch, parts)) else [" ".join(parts)]


def _numbers_are_names(tables: list[ClassTable], samples: SampleCollector) -> bool:
    """Return whether `dataset.classes` names a label such as -1. All numbers are names then."""
    count = samples.labels.num_classes
    odd = {n for n in samples.numbers if doubt_about(n) or (whole_number(n) or 0) >= count}
    return bool(odd) and any(cell in odd for table in tables for cell in _all_labels(table))


def _refuse_splits_as_classes(table: ClassTable, cells: list[str]) -> None:
    """Refuse lines like `1.jpg cat train`, whose class would be `cat train` without a header."""
    endings = {cell.split()[-1] for cell in cells}
    splits = splits_of_values(endings)
    if len(splits) == len(endings) and len(set(splits.values())) > 1:
        raise DataError(
            f"{table.path}: classes such as '{cells[0]}' look like splits. Put a header above "
            "the columns, such as: image label split. If they really are classes, name them in "
            "dataset.classes=[...]."
        )
