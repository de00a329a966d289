"""Read a CSV or text file of classification labels: its image column, and its label columns."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from seglab.core.errors import DataError, Fault
from seglab.datasets.classification import label_text
from seglab.datasets.classification.label_text import find_combination, split_labels
from seglab.datasets.common.list_files import ROWS_PEEKED, ListFile
from seglab.datasets.common.listed_paths import ImageSearch, SearchingLocator
from seglab.datasets.common.sample_table import NO, RAGGED_FIX, YES, NamedColumns
from seglab.io.tables import RECORDS_PEEKED, cell_at, has_role
from seglab.sources.split_names import splits_of_values
from seglab.sources.storage import SPLIT_FOLDERS, is_image

IMAGE_WORD = re.compile(r"image|img|file|picture|photo|path|stem|fname", re.IGNORECASE)
DUMMY_PREFIX = re.compile(r"(?i:label|class|category|target)s?_(?=.)")
TRUE_CELLS = frozenset((*YES, "1,0", "1.00", "1.", "x"))
FALSE_CELLS = frozenset((*NO, "0,0", "0.00", "0."))
BLANK_CELLS = frozenset(("", "-1", "-1.0"))
"""Cells that mean false in 0/1 class columns, but only if no other value is used for false.

If the columns also contain 0, these cells mean unknown.
"""
NUMERIC = re.compile(r"[\d\s.,+-]*\d")
LINE_FIX = "Write an image's path and then its class on each line, such as: cats/1.jpg 0"
FLAG_FIX = "Write 0 or 1 for each class. If a column is not a class, set dataset.label_column."
MULTI_LABEL_FIX = "If an image may have several classes, or none, add dataset.multi_label=true."


@dataclass(frozen=True, kw_only=True)
class TableOptions(NamedColumns):
    """The `dataset.*` options that say how a table gives its labels."""

    label_column: str | tuple[str, ...] | None = None
    multi_label: bool | None = None
    """Whether an image may have several classes.

    None acts like False, but raises an error if a label looks like several, such as `cat|dog`.
    """


class Row(NamedTuple):
    """One row of a label file: line number, image path or id, labels, and group (e.g. patient)."""

    line: int
    image: str
    cells: list[str]
    group: str


class ClassTable(ListFile):
    """A CSV or text file that gives the class, or classes, of each image.

    Labels may be class names, class indices, or "flags": one true/false value for each class.
    `place` is the file's path relative to the dataset's root.
    """

    has_classes = True

    def __init__(self, place: str, search: ImageSearch, options: TableOptions) -> None:
        named = options.label_column
        labels = [named] if isinstance(named, str) else named or ()
        super().__init__(search.store.path(place), options, labels)
        self.place, self.multi_label, self._search = place, options.multi_label, search

    def rows(self, split: str | None, faults: list[Fault]) -> Iterator[Row]:
        """Yield a split's rows (all if `split` is None), adding errors for bad ones to `faults`."""
        if len(self._file_columns) > 1 and not self._named_images:
            raise self.rival_columns("image", self._file_columns)
        image_at = self.image_column
        names_images = any(is_image(cell_at(row, image_at)) for row in self.top)
        columns, line_fix = self.label_columns, LINE_FIX
        if not columns and (title := max(self.reserved.values(), default="")):
            line_fix = f"A column titled {title} is never the class, without dataset.label_column."
        is_pair = self._width == 2 and len(columns) == 1 and not self.flag_classes
        for line, row, group in self.entries(split, faults):
            if is_pair and len(row) == 2 and row[columns[0]] and is_image(row[image_at]):
                yield Row(line, row[image_at], [row[columns[0]]], group)  # The usual row.
                continue
            image, cells = cell_at(row, image_at), self._label_cells(line, row)
            is_clear = self.titles or self._named_images or sum(map(is_image, row)) == 1
            has_image = is_image(image) and is_clear if names_images else image
            if isinstance(cells, Fault):
                faults.append(cells)
            elif has_image and columns and (len(cells) == 1 or self.multi_label):
                yield Row(line, image, cells, group)
            elif has_image and (cells or self.flag_classes):
                detail = f"gives {image} {len(cells)} classes"
                faults.append(self.fault(line, detail, MULTI_LABEL_FIX))
            else:
                detail = f"'{' '.join(row).strip()}' is not clearly one image and one class"
                faults.append(self.fault(line, detail, line_fix))

    def _label_cells(self, line: int, row: list[str]) -> list[str] | Fault:
        """Return the labels that one row gives its image, or an error if the row is malformed."""
        columns, classes = self.label_columns, self.flag_classes
        cells = [cell_at(row, column) for column in columns]
        if columns and any(row[self._width :]):
            if classes or columns[-1] != self._width - 1:
                detail = f"has {len(row)} cells for {self._width} columns"
                return self.fault(line, detail, RAGGED_FIX)
            cells += row[self._width :]  # These are further labels.
        if not classes:
            return list(filter(None, cells))
        flags = split_labels(cells[0], " ") if len(columns) == 1 else list(map(str.lower, cells))
        if len(flags) != len(classes):
            detail = f"has {len(flags)} flags for {len(classes)} classes"
            return self.fault(line, detail, FLAG_FIX)
        for name, flag in zip(classes, flags, strict=True):
            if flag not in self._false_cells and flag not in TRUE_CELLS:
                return self.fault(line, f"has '{flag}' for the class {name}", FLAG_FIX)
        return [name for name, flag in zip(classes, flags, strict=True) if flag in TRUE_CELLS]

    def count_labels(self, split: str) -> Counter[int | str]:
        """Count how many rows of a split have each label: a class index, or a class name."""
        faults: list[Fault] = []
        cells = Counter(cell for row in self.rows(split, faults) for cell in row.cells)
        if not cells and faults:
            raise DataError.of(*faults)
        if not cells and not self.splits:
            raise DataError(f"{self.path} lists no labelled images. {LINE_FIX}")
        if self.flag_classes:
            cells.update(self.flag_classes)  # A class counts even if no row has it.
        elif self.multi_label:
            separator = self._label_separator(split, cells)
            cells = Counter(part for c in cells.elements() for part in split_labels(c, separator))
        elif self.multi_label is None and (cell := find_combination(cells)):
            raise DataError(
                f"{self.path}: labels such as '{cell}' look like several classes.\n"
                f"{MULTI_LABEL_FIX} If each label is one class, add dataset.multi_label=false."
            )
        if not self.flag_classes and self._are_several_columns(cells):
            raise DataError(
                f"{self.path}: labels such as '{min(cells)}' look like splits or like several "
                "columns. Put a header above the columns, such as `image label split`, or give the "
                "class's column by its number in dataset.label_column. If they really are classes, "
                "name them in dataset.classes=[...]."
            )
        parse = label_text.class_number if self.is_numbered else str
        return Counter({x: n for cell, n in cells.items() if (x := parse(cell)) is not None})

    def cells_by_image(self, split: str) -> dict[str, set[str]]:
        """Map each image of a split to the set of its labels, from all the rows that list it."""
        found = defaultdict(set)
        for row in self.rows(split, []):
            found[row.image].update(row.cells)
        return found

    def all_labels(self) -> Iterator[str]:
        """Yield the labels of all rows. Only numbers are split, so `grade 1` stays one name."""
        for cell in (cell for row in self.rows(None, []) for cell in row.cells):
            parts = split_labels(cell, " ") if self.multi_label else [cell]
            yield from parts if all(map(NUMERIC.fullmatch, parts)) else [" ".join(parts)]

    @cached_property
    def is_numbered(self) -> bool:
        """Whether the labels in the first rows are class indices rather than names."""
        if self.flag_classes:
            return not self.titles_are_classes
        labels = itertools.filterfalse(label_text.why_suspicious, self.all_labels())
        return any(map(NUMERIC.fullmatch, itertools.islice(labels, RECORDS_PEEKED)))

    def mixes_labels_in_a_folder(self) -> bool:
        """Whether the training images of one top folder have different labels."""
        locate, first = self.locator("train"), dict[str, list[str]]()
        labelled = ((locate(row.image)[0], row.cells) for row in self.rows("train", []))
        return any(first.setdefault(name.split("/")[0], cells) != cells for name, cells in labelled)

    def _label_separator(self, split: str, cells: Collection[str]) -> str | None:
        """Return the character that separates labels within a cell (`|` in `cat|dog`), or None."""
        separator = next((m for m in label_text.SEPARATORS if any(m in c for c in cells)), None)
        if separator is None or find_combination(cells, separator):
            return separator
        # If the table has a row or a column for each label, the character is part of a name.
        has_several_cells = any(len(each) > 1 for each in self.cells_by_image(split).values())
        return None if has_several_cells else separator

    def _are_several_columns(self, labels: Collection[str]) -> bool:
        """Whether labels look like two columns run together, as in `cat train` or `cat 640`."""
        words = [label.split() for label in labels if label.strip()]
        splits = splits_of_values(endings := {each[-1] for each in words})
        if len(splits) == len(endings) and len(set(splits.values())) > 1:
            return True
        if self.separator or self.multi_label is not None or len({*map(len, words)}) != 1:
            return False
        columns = [set(column) for column in zip(*words, strict=True)]
        has_numbers = any(all(map(NUMERIC.fullmatch, column)) for column in columns)
        is_aligned = all("  " in label for label in labels)
        return (has_numbers or is_aligned) and len(words) > max(map(len, columns))

    def locator(self, split: str) -> SearchingLocator:
        """Return a function that finds the file on disk for an image path or id in this table."""
        return SearchingLocator(self._search, self.place, split, self._first_images(split))

    def _first_images(self, split: str) -> list[str]:
        rows = itertools.islice(self.entries(split, [], with_groups=False), ROWS_PEEKED)
        return list(filter(None, (cell_at(row, self.image_column) for _, row, _ in rows)))

    @property
    def first_split(self) -> str:
        """The first of train, val and test that has rows. Without a split column, it is train."""
        return next((split for split in SPLIT_FOLDERS if split in self.splits), "train")

    def labels_images(self, split: str) -> bool:
        """Return whether this file names images that exist, and gives them differing labels."""
        split = self.first_split if self.splits else split
        locate, store = self.locator(split), self._search.store
        if not any(store.has_file(locate(cell)[0]) for cell in self._first_images(split)):
            return False
        if self.is_ambiguous:
            return True
        # A competition's test table may give all its images one label, as a placeholder.
        rows = (self._label_cells(line, row) for line, row in self)
        labels = (cells for cells in rows if not isinstance(cells, Fault))
        first = next(labels, None)
        return any(other != first for other in labels)

    @cached_property
    def flag_classes(self) -> tuple[str, ...]:
        """The class names of a one-hot or multi-hot table (its column titles, or "0", "1", ...).

        For any other table, this is an empty tuple.
        """
        if not self.titles_are_classes:
            count = len(self.label_columns) if self._has_flag_columns else self._vector_length()
            return tuple(map(str, range(count)))
        titles = [self.titles[column] for column in self.label_columns]
        if repeated := [title for title, count in Counter(titles).items() if count > 1]:
            raise DataError(f"{self.path} has several columns titled '{repeated[0]}'. Rename them.")
        are_dummies = all(map(DUMMY_PREFIX.match, titles))  # As from pandas' `get_dummies`.
        return tuple(title.partition("_")[2] if are_dummies else title for title in titles)

    @property
    def titles_are_classes(self) -> bool:
        """Whether the table has a true/false column for each class, titled with the class name."""
        return self._has_flag_columns and all(cell_at(self.titles, c) for c in self.label_columns)

    @cached_property
    def _file_columns(self) -> list[int]:
        """The titled columns that mostly hold image files."""
        found = Counter(i for row in self.top for i, cell in enumerate(row) if is_image(cell))
        return [i for i in range(len(self.titles)) if 2 * found[i] > len(self.top)]

    @cached_property
    def image_column(self) -> int:
        if self._named_images:
            return self._named_images[0]
        cells = [(column, cell) for row in self.top for column, cell in enumerate(row) if cell]
        if files := Counter(column for column, cell in cells if is_image(cell)):
            return max(files, key=files.__getitem__)
        found = Counter(column for column, cell in set(cells) if self._search.ending_in(cell))
        most = max(found.values(), default=0)

        def rank(column: int) -> tuple[bool, ...]:
            # Row numbers and class indices match images such as 1.jpg by chance, so titles decide.
            title = cell_at(self.titles, column)
            is_id = has_role(title, "any id") and not has_role(title, "label")
            is_image_id = is_id and bool(IMAGE_WORD.search(title))
            return is_image_id, is_id, not self._is_index(column), found[column] == most

        matching = [column for column in sorted(found) if 2 * found[column] >= most]
        return max(matching or range(len(self.titles) or 1), key=rank)

    def _is_index(self, column: int) -> bool:
        """Return whether a column is just the row index that pandas or R adds to a CSV file."""
        titles = self.titles[: column + 1]
        if len(titles) <= column or not all(has_role(title, "row number") for title in titles):
            return False
        numbers = [row[column] for row in self.top if column < len(row)]
        return len(set(numbers)) == len(numbers) and all(map(str.isdigit, numbers))

    @cached_property
    def _width(self) -> int:
        """The number of columns. Without a header, it is the most common length of a row."""
        widths = Counter(map(len, self.top))
        usual = max(widths, key=lambda width: (widths[width], -width), default=0)
        return len(self.titles) or max(usual, 2)

    @cached_property
    def _other_columns(self) -> list[int]:
        """The columns that hold neither images, splits, groups nor row numbers."""
        taken = {self.image_column, *self._file_columns, *self.reserved}
        return [c for c in range(self._width) if c not in taken and not self._is_index(c)]

    @cached_property
    def candidates(self) -> list[int]:
        """The columns that could hold the labels."""
        return [column for column in self._other_columns if any(self._value_counts[column])]

    @property
    def is_ambiguous(self) -> bool:
        """Whether several columns could hold the class, so that the user must name one."""
        return self._label_columns is None

    @property
    def label_columns(self) -> list[int]:
        if self._label_columns is None:
            more = "\nIf the labels take several, list them: dataset.label_column=[FIRST,SECOND]"
            raise self.rival_columns("label", self.candidates, more)
        return self._label_columns

    @cached_property
    def _label_columns(self) -> list[int] | None:
        """The columns that `dataset.label_column` names, or else the detected ones, or None."""
        if self._named_labels:
            return self._named_labels
        columns = self._other_columns
        labels = [c for c in columns if has_role(self.column_name(c), "label")]
        is_roboflow = self.path.name == "_classes.csv"  # Any title there may be a class name.
        if len(columns) < 2 or (labels and not is_roboflow):
            return (labels or columns)[:1]
        lengths = {sum(map(bool, row)) for row in self.top}
        if self.multi_label and not self.titles and len(lengths) > 1 and max(lengths) > 2:
            return columns  # Each row has as many cells as its image has classes.
        if len(filled := self.candidates) < 2:
            return filled
        # 0/1 columns such as `diagnosis,is_smoker` are a label plus metadata, not one column per
        # class, unless they are one-hot.
        named = [c for c in filled if has_role(self.column_name(c), "possible label")]
        trues = sum(self._value_counts[c][cell] for c in filled for cell in TRUE_CELLS)
        is_one_hot = trues == self._value_counts[filled[0]].total()
        are_classes = self.multi_label or is_roboflow or len(named) != 1 or is_one_hot
        if are_classes and all(map(self._is_flag, filled)):
            return [column for column in columns if cell_at(self.titles, column)] or filled
        return None

    @cached_property
    def _value_counts(self) -> dict[int, Counter[str]]:
        """How often each value, in lower case, occurs in each column. This reads the whole file."""
        counts: dict[int, Counter[str]] = defaultdict(Counter)
        rows = (row for _, row in self)
        while chunk := list(itertools.islice(rows, ROWS_PEEKED)):
            for column, cells in enumerate(itertools.zip_longest(*chunk, fillvalue="")):
                if column != self.image_column:
                    counts[column].update(map(str.lower, cells))
        return counts

    def _is_flag(self, column: int) -> bool:
        """Return whether a column holds true/false values, such as 0 and 1.

        A few other values are tolerated here. Their rows are reported as errors when they are read.
        """
        counts = self._value_counts[column]
        others = counts.keys() - TRUE_CELLS - FALSE_CELLS - BLANK_CELLS
        filled = counts.total() - counts[""]
        return sum(counts[cell] for cell in others) <= max(filled / 10, min(1, filled // 4))

    @cached_property
    def _has_flag_columns(self) -> bool:
        return len(self.label_columns) > 1 and all(map(self._is_flag, self.label_columns))

    @cached_property
    def _false_cells(self) -> frozenset[str]:
        columns = self.label_columns if self._has_flag_columns else []
        others = {cell for column in columns for cell in self._value_counts[column]} - TRUE_CELLS
        return frozenset(others) if len(others) == 1 and others < BLANK_CELLS else FALSE_CELLS

    def _vector_length(self) -> int:
        """Return the length of multi-hot labels such as `[0, 1, 1]`, or 0 for any other labels."""
        if len(self.label_columns) != 1 or self.multi_label is False:
            return 0
        cells = [cell_at(row, self.label_columns[0]) for row in self.top]
        vectors = [split_labels(cell, " ") for cell in cells]
        lengths = set(map(len, vectors))
        are_flags = all(re.fullmatch(r"[01](\.0?)?", part) for v in vectors for part in v)
        has_decimal_comma = any(re.fullmatch(r"\d,0", cell) for cell in cells)
        is_vector = len(lengths) == 1 and min(lengths) > 1 and are_flags and not has_decimal_comma
        return lengths.pop() if is_vector else 0
