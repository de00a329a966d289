"""Read a CSV or text file of classification labels: its image column, and its label columns."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import multimode

from seglab.core.errors import DataError, Fault
from seglab.datasets.classification import label_text
from seglab.datasets.classification.label_text import find_combination, split_labels
from seglab.datasets.common.list_files import ROWS_PEEKED, ListFile
from seglab.datasets.common.listed_paths import ImageSearch, SearchingLocator
from seglab.datasets.common.sample_table import NO, RAGGED_FIX, YES, NamedColumns
from seglab.io.tables import RECORDS_PEEKED, cell_at, has_role
from seglab.sources.split_names import splits_of_values
from seglab.sources.storage import SPLIT_FOLDERS, is_image

IMAGE_WORD = re.compile(r"(?i)image|img|file|picture|photo|path|stem|fname")
DUMMY_PREFIX = re.compile(r"(?i:label|class|category|target)s?_(?=.)")
TRUE_CELLS = {*YES, "1,0", "1.00", "1.", "x"}
FALSE_CELLS = {*NO, "0,0", "0.00", "0."}
BLANK_CELLS = {"", "-1", "-1.0"}
"""Cells that mean false in 0/1 class columns if no other value does, and otherwise unknown."""
NUMERIC = re.compile(r"[\d\s.,+-]*\d")
LINE_FIX = "Write an image's path and then its class on each line, such as: cats/1.jpg 0"
FLAG_FIX = "Write 0 or 1 for each class. If a column is not a class, set dataset.label_column."
MULTI_LABEL_FIX = "If an image may have several classes, or none, add dataset.multi_label=true."


@dataclass(frozen=True, kw_only=True)
class TableOptions(NamedColumns):
    """The `dataset.*` options that say how a table gives its labels."""

    label_column: str | tuple[str, ...] | None = None
    multi_label: bool | None = None
    """Whether an image may have several classes. With None, a label like `cat|dog` is an error."""


class ClassTable(ListFile):
    """A CSV or text file that gives the class, or classes, of each image.

    Labels may be class names, class indices, or "flags": one true/false value for each class.
    `place` is the file's path relative to the dataset's root.
    """

    has_classes = True

    def __init__(self, place: str, search: ImageSearch, options: TableOptions) -> None:
        named = options.label_column or ()
        labels = [named] if isinstance(named, str) else named
        super().__init__(search.store.path(place), options, labels)
        self.place, self.multi_label, self._search = place, options.multi_label, search
        self._width = len(self.titles) or max(2, min(multimode(map(len, self.top)), default=0))
        self._files = Counter(i for row in self.top for i, c in enumerate(row) if is_image(c))
        self._file_columns = [i for i in range(self._width) if 2 * self._files[i] > len(self.top)]
        self.rivals: list[int] = []
        """The columns that the user must choose between, if several could hold the labels."""
        self._labels = self._named_labels or self._find_label_columns()
        self._has_flag_columns = len(self._labels) > 1 and all(map(self._is_flag, self._labels))
        titles = [cell_at(self.titles, column) for column in self._labels]
        self.titles_are_classes = self._has_flag_columns and all(titles)
        self.flag_classes = self._flag_classes(titles)
        """The classes of a table of flags: its titles, or "0", "1", ... Empty for other tables."""

    @cached_property
    def image_column(self) -> int:
        if columns := self._named_images or multimode(self._files.elements()):
            return columns[0]
        cells = {(column, cell) for row in self.top for column, cell in enumerate(row) if cell}
        found = Counter(column for column, cell in cells if self._search.ending_in(cell))
        most = max(found.values(), default=0)

        def rank(column: int) -> tuple[bool, ...]:
            # Row numbers and class indices match images such as 1.jpg by chance, so titles decide.
            title = cell_at(self.titles, column)
            is_id = has_role(title, "any id") and not has_role(title, "label")
            is_image_id = is_id and bool(IMAGE_WORD.search(title))
            return is_image_id, is_id, not self._is_index(column), found[column] == most

        matching = [column for column in sorted(found) if 2 * found[column] >= most]
        return max(matching or range(len(self.titles) or 1), key=rank)

    @property
    def label_columns(self) -> list[int]:
        if self.rivals:
            more = "\nIf the labels take several, list them: dataset.label_column=[FIRST,SECOND]"
            raise self.rival_columns("label", self.rivals, more)
        return self._labels

    def _is_index(self, column: int) -> bool:
        """Whether a column is just the row index that pandas or R adds to a CSV file."""
        titles = self.titles[: column + 1]
        if len(titles) <= column or not all(has_role(title, "row number") for title in titles):
            return False
        numbers = [row[column] for row in self.top if column < len(row)]
        return len(set(numbers)) == len(numbers) and all(map(str.isdigit, numbers))

    def _find_label_columns(self) -> list[int]:
        taken = {self.image_column, *self._file_columns, *self.reserved}
        columns = [c for c in range(self._width) if c not in taken and not self._is_index(c)]
        labels = [c for c in columns if has_role(self.column_name(c), "label")]
        is_roboflow = self.path.name == "_classes.csv"  # Any title there may be a class name.
        if len(columns) < 2 or (labels and not is_roboflow):
            return (labels or columns)[:1]
        lengths = {sum(map(bool, row)) for row in self.top}
        if self.multi_label and not self.titles and len(lengths) > 1 and max(lengths) > 2:
            return columns  # Each row has as many cells as its image has classes.
        if len(filled := [c for c in columns if any(self._counts[c])]) < 2:
            return filled
        # 0/1 columns such as `diagnosis,is_smoker` are a label plus metadata, unless one-hot.
        named = [c for c in filled if has_role(self.column_name(c), "possible label")]
        trues = sum(self._counts[c][cell] for c in filled for cell in TRUE_CELLS)
        is_one_hot = trues == self._counts[filled[0]].total()
        are_classes = self.multi_label or is_roboflow or len(named) != 1 or is_one_hot
        if are_classes and all(map(self._is_flag, filled)):
            return [column for column in columns if cell_at(self.titles, column)] or filled
        self.rivals = filled
        return []

    @cached_property
    def _counts(self) -> dict[int, Counter[str]]:
        """How often each value, in lower case, occurs in each column. This reads the whole file."""
        counts: dict[int, Counter[str]] = defaultdict(Counter)
        rows = (row for _, row in self)
        while chunk := list(itertools.islice(rows, ROWS_PEEKED)):
            for column, cells in enumerate(itertools.zip_longest(*chunk, fillvalue="")):
                if column != self.image_column:
                    counts[column].update(map(str.lower, cells))
        return counts

    def _is_flag(self, column: int) -> bool:
        """Whether a column holds true/false values. A few others are errors of their own rows."""
        counts = self._counts[column]
        others = counts.keys() - TRUE_CELLS - FALSE_CELLS - BLANK_CELLS
        filled = counts.total() - counts[""]
        return sum(counts[cell] for cell in others) <= max(filled / 10, min(1, filled // 4))

    def _flag_classes(self, titles: list[str]) -> list[str]:
        if self.titles_are_classes:
            are_dummies = all(map(DUMMY_PREFIX.match, titles))  # As from pandas' `get_dummies`.
            return [title.partition("_")[2] if are_dummies else title for title in titles]
        count = len(titles) if self._has_flag_columns else 0
        if len(titles) == 1 and self.multi_label is not False:  # A cell may hold `[0, 1, 1]`.
            cells = [cell_at(row, self._labels[0]) for row in self.top]
            vectors = [split_labels(cell, " ") for cell in cells]
            are_flags = all(re.fullmatch(r"[01](\.0?)?", part) for v in vectors for part in v)
            has_decimal_comma = any(re.fullmatch(r"\d,0", cell) for cell in cells)
            if len({*map(len, vectors)}) == 1 and are_flags and not has_decimal_comma:
                count = len(vectors[0])
        return list(map(str, range(count))) if count > 1 else []

    @cached_property
    def _false_cells(self) -> set[str]:
        columns = self._labels if self._has_flag_columns else []
        others = {cell for column in columns for cell in self._counts[column]} - TRUE_CELLS
        return others if len(others) == 1 and others < BLANK_CELLS else FALSE_CELLS

    def rows(
        self, split: str | None, faults: list[Fault]
    ) -> Iterator[tuple[int, str, list[str], str]]:
        """Yield (line number, image path or id, labels, group) for the rows, as `entries` does."""
        if len(self._file_columns) > 1 and not self._named_images:
            raise self.rival_columns("image", self._file_columns)
        if repeated := [name for name, count in Counter(self.flag_classes).items() if count > 1]:
            raise DataError(f"{self.path} has several columns titled '{repeated[0]}'. Rename them.")
        image_at, columns, line_fix = self.image_column, self.label_columns, LINE_FIX
        if not columns and (title := max(self.reserved.values(), default="")):
            line_fix = f"A column titled {title} is never the class, without dataset.label_column."
        is_pair = sorted([image_at, *columns]) == [0, 1] and not self.flag_classes
        for line, row, group in self.entries(split, faults):
            if is_pair and len(row) == 2 and row[columns[0]] and is_image(row[image_at]):
                yield line, row[image_at], [row[columns[0]]], group  # The usual row.
                continue
            image, cells = cell_at(row, image_at), self._label_cells(line, row)
            is_clear = self.titles or self._named_images or sum(map(is_image, row)) == 1
            has_image = is_image(image) and is_clear if self._files[image_at] else image
            if isinstance(cells, Fault):
                faults.append(cells)
            elif has_image and columns and (len(cells) == 1 or self.multi_label):
                yield line, image, cells, group
            elif has_image and (cells or self.flag_classes):
                detail = f"gives {image} {len(cells)} classes"
                faults.append(self.fault(line, detail, MULTI_LABEL_FIX))
            else:
                detail = f"'{' '.join(row).strip()}' is not clearly one image and one class"
                faults.append(self.fault(line, detail, line_fix))

    def _label_cells(self, line: int, row: list[str]) -> list[str] | Fault:
        columns, names = self._labels, self.flag_classes
        cells = [cell_at(row, column) for column in columns]
        if columns and any(further := row[self._width :]):
            if names or columns[-1] != self._width - 1:
                detail = f"has {len(row)} cells for {self._width} columns"
                return self.fault(line, detail, RAGGED_FIX)
            cells += further
        if not names:
            return list(filter(None, cells))
        flags = split_labels(cells[0], " ") if len(columns) == 1 else list(map(str.lower, cells))
        if len(flags) != len(names):
            return self.fault(line, f"has {len(flags)} flags for {len(names)} classes", FLAG_FIX)
        for name, flag in zip(names, flags, strict=True):
            if flag not in self._false_cells and flag not in TRUE_CELLS:
                return self.fault(line, f"has '{flag}' for the class {name}", FLAG_FIX)
        return [name for name, flag in zip(names, flags, strict=True) if flag in TRUE_CELLS]

    def count_labels(self, split: str) -> Counter[int | str]:
        """Count how many rows of a split have each label: a class index, or a class name."""
        faults: list[Fault] = []
        cells = Counter(cell for _, _, labels, _ in self.rows(split, faults) for cell in labels)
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
                f"{self.path}: labels such as '{min(cells)}' look like splits or several columns. "
                "Add a header such as `image label split`, or give the class's column by number in "
                "dataset.label_column. If they are classes, name them in dataset.classes=[...]."
            )
        parse = label_text.class_number if self.is_numbered else str
        return Counter({x: n for cell, n in cells.items() if (x := parse(cell)) is not None})

    def labels_of_each_image(self, split: str) -> Collection[set[str]]:
        """Return a set of labels for each image of a split, from all the rows that list it."""
        found = defaultdict(set)
        for _, image, labels, _ in self.rows(split, []):
            found[image].update(labels)
        return found.values()

    def all_labels(self) -> Iterator[str]:
        """Yield the labels of all rows. Only numbers are split, so `grade 1` stays one name."""
        for cell in (cell for _, _, labels, _ in self.rows(None, []) for cell in labels):
            parts = split_labels(cell, " ") if self.multi_label else [cell]
            yield from parts if all(map(NUMERIC.fullmatch, parts)) else [" ".join(parts)]

    @cached_property
    def is_numbered(self) -> bool:
        """Whether the labels in the first rows are class indices rather than names."""
        if self.flag_classes:
            return not self.titles_are_classes
        labels = itertools.filterfalse(label_text.why_suspicious, self.all_labels())
        return any(map(NUMERIC.fullmatch, itertools.islice(labels, RECORDS_PEEKED)))

    def _label_separator(self, split: str, cells: Collection[str]) -> str | None:
        mark = next((m for m in label_text.SEPARATORS if any(m in cell for cell in cells)), None)
        if mark is None or find_combination(cells, mark):
            return mark
        # If the table has a row or a column for each label, the character is part of a name.
        return None if any(len(each) > 1 for each in self.labels_of_each_image(split)) else mark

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
        rows = itertools.islice(self.entries(split, [], with_groups=False), ROWS_PEEKED)
        cells = filter(None, (cell_at(row, self.image_column) for _, row, _ in rows))
        return SearchingLocator(self._search, self.place, split, list(cells))

    def first_split(self, otherwise: str = "train") -> str:
        """Return the first of train, val and test to which the table assigns rows."""
        return next((split for split in SPLIT_FOLDERS if split in self.splits), otherwise)

    def labels_images(self, split: str) -> bool:
        """Whether this file names images that exist, and gives them differing labels."""
        if not self.locator(self.first_split(split)).finds_images():
            return False
        # A competition's test table may give all its images one label, as a placeholder.
        rows = (self._label_cells(line, row) for line, row in self)
        labels = (cells for cells in rows if not isinstance(cells, Fault))
        first = next(labels, None)
        return bool(self.rivals) or any(other != first for other in labels)

    def mixes_labels_in_a_folder(self) -> bool:
        """Whether the training images of one top folder have different labels."""
        locate, first = self.locator("train"), dict[str, list[str]]()
        labelled = ((locate(image)[0], cells) for _, image, cells, _ in self.rows("train", []))
        return any(first.setdefault(name.split("/")[0], cells) != cells for name, cells in labelled)
