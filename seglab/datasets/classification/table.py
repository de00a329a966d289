"""Find the image column and the label columns of a class table, and read its rows."""

import itertools
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from seglab.core.errors import DataError, Fault, suggest
from seglab.core.formatting import dataset_override
from seglab.datasets.common.list_files import NO, RAGGED_FIX, YES, ListFile
from seglab.datasets.common.listed_paths import ImageSearch, SearchingLocator
from seglab.io.tables import cell_at, has_role, whole_number
from seglab.sources.split_names import split_named_in
from seglab.sources.storage import Folder, is_image

ROWS_PEEKED = 200
TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".lst")
MOST_FOLDERS, MOST_TABLES, COLUMNS_SHOWN = 20, 10, 8
NOT_LABELS = re.compile(r"submission|prediction|readme|licen[cs]e", re.IGNORECASE)
ROBOFLOW_TABLE = "_classes.csv"
IMAGE_WORD = re.compile(r"image|img|file|picture|photo|path|stem|fname", re.IGNORECASE)
DUMMY_PREFIX = re.compile(r"(?i:label|class|category|target)s?_(?=.)")
TRUE_CELLS = frozenset((*YES, "1,0", "1.00", "x"))
FALSE_CELLS = frozenset((*NO, "0,0", "0.00"))
BLANK_CELLS = frozenset(("", "-1", "-1.0"))
"""These mean false only if no other value does. Beside 0, they mean unknown."""
LABEL_SEPARATORS = "|;, "
"""In the order in which they are tried, since class names may contain spaces and even commas."""
BRACKETS = re.compile(r"\[(.*)\]|\{(.*)\}|\(\s*((?:['\"\d].*)?)\)")
QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")
LINE_FIX = "Write an image's path and then its class on each line, such as: cats/1.jpg 0"
FLAG_FIX = (
    "Write 0 or 1 there. If the column is not a class, list the rest in dataset.label_column."
)
MULTI_LABEL_FIX = "If an image may have several classes, or none, add dataset.multi_label=true."


@dataclass(frozen=True)
class TableOptions:
    """The options of `dataset=classification` that affect how a table is read."""

    search: ImageSearch
    label_columns: tuple[str, ...] = ()
    multi_label: bool | None = None
    has_named_classes: bool = False


class Row(NamedTuple):
    """An image as the table writes it, with the cells that name its classes."""

    line: int
    image: str
    cells: list[str]
    group: str


class ClassTable:
    """The table of images and labels at `place`, a path relative to the dataset's root.

    Labels are in one column, or each class has a flag: a column or vector entry of true or false.
    Columns are identified by their position in the file, from 0.
    """

    def __init__(self, place: str, options: TableOptions) -> None:
        self.place, self.options = place, options
        self.path = options.search.store.path(place)
        self.listing = ListFile(self.path, True, options.label_columns)
        if self._words_are_columns():
            self.listing = ListFile(self.path, True, options.label_columns, words_are_columns=True)
        self._top = [row for _, row in itertools.islice(self.listing, ROWS_PEEKED)]
        self.titles = self.listing.titles if self._header_fits_rows() else []

    def rows(self, split: str, faults: list[Fault]) -> Iterator[Row]:
        """Yield the rows of a split. Rows that cannot be read are added to `faults`."""
        columns, fix = self._label_columns, LINE_FIX
        if not columns and (reserved := " or ".join(filter(None, self.listing.reserved.values()))):
            fix = (
                f"Title the column of the classes 'label'. One titled {reserved} is never the "
                "class, unless dataset.label_column names it."
            )
        is_plain = len(columns) == 1 and columns == self._other_columns and not self.flag_classes
        width = 2 + len(self.listing.reserved) if is_plain else -1
        image_at, label_at = self._image_column, max(columns, default=0)
        for line, row, group in self.listing.entries(split, faults):
            if len(row) == width and row[label_at] and is_image(row[image_at]):
                yield Row(line, row[image_at], [row[label_at]], group)  # The usual line, quickly.
                continue
            image, cells = self._image(row), self._labels(row)
            if isinstance(cells, tuple):
                faults.append(self.listing.fault(line, *cells))
            elif image and columns and (len(cells) == 1 or self.options.multi_label):
                yield Row(line, image, cells, group)
            elif image and (cells or self.flag_classes):
                detail = f"gives {image} {len(cells)} classes"
                faults.append(self.listing.fault(line, detail, MULTI_LABEL_FIX))
            else:
                detail = f"'{' '.join(row).strip()}' is not clearly one image and one class"
                faults.append(self.listing.fault(line, detail, fix))

    def labels(self) -> Iterator[list[str]]:
        """Yield the label cells of each readable row, in all splits."""
        found = (self._labels(row) for _, row in self.listing)
        return (cells for cells in found if isinstance(cells, list))

    def has_labels(self) -> bool:
        """Return whether the first rows have a column that could hold classes."""
        return self.is_ambiguous or any(itertools.islice(self.labels(), ROWS_PEEKED))

    def finds_images(self, split: str) -> bool:
        """Return whether any image of a split's first rows exists."""
        locate, store = self.locator(split), self.options.search.store
        return any(store.path(locate(cell)[0]).is_file() for cell in self._first_images(split))

    def _first_images(self, split: str) -> list[str]:
        rows = itertools.islice(self.listing.entries(split, []), ROWS_PEEKED)
        return list(filter(None, (self._image(row) for _, row, _ in rows)))

    def locator(self, split: str) -> SearchingLocator:
        """Return the function that finds the image files of a split's rows."""
        return SearchingLocator(self.options.search, self.place, split, self._first_images(split))

    def column_name(self, column: int) -> str:
        """Return what `dataset.label_column` calls a column: its title, or its number from 1."""
        return cell_at(self.titles, column) or str(column + 1)

    def column_choices(self) -> str:
        """Return the message that asks the user to choose among an ambiguous table's columns."""
        names = map(self.column_name, self.filled_columns[:COLUMNS_SHOWN])
        choices = "".join(f"\n  {shlex.quote(dataset_override('label_column', n))}" for n in names)
        return (
            f"{self.path} has several columns that could hold the class. Name the right one, by "
            f"its title or its number:{choices}\nIf the labels take several columns, list them: "
            "dataset.label_column=[FIRST,SECOND]"
        )

    @cached_property
    def value_counts(self) -> dict[int, Counter[str]]:
        """How often each value, in lower case, occurs in each column. This reads the whole file."""
        counts: dict[int, Counter[str]] = defaultdict(Counter)
        rows = (row for _, row in self.listing)
        while chunk := list(itertools.islice(rows, ROWS_PEEKED)):
            for column, cells in enumerate(itertools.zip_longest(*chunk, fillvalue="")):
                if column != self._image_column:
                    counts[column].update(map(str.lower, cells))
        return counts

    def count_non_flags(self, column: int) -> tuple[int, int]:
        """Return how many cells of a column are neither true nor false, and how many are filled."""
        counts = self.value_counts[column]
        others = counts.keys() - TRUE_CELLS - FALSE_CELLS - BLANK_CELLS
        return sum(counts[cell] for cell in others), counts.total() - counts[""]

    def is_flag(self, column: int) -> bool:
        """Return whether a column holds true and false. A few other cells count as bad lines."""
        others, filled = self.count_non_flags(column)
        return others <= max(filled / 10, min(1, filled // 4))

    def is_one_hot(self, columns: Sequence[int]) -> bool:
        """Return whether these flag columns hold as many true cells as there are rows."""
        trues = sum(self.value_counts[column][cell] for column in columns for cell in TRUE_CELLS)
        return trues == self.value_counts[columns[0]].total()

    @cached_property
    def filled_columns(self) -> list[int]:
        """The columns that have values, other than images, row numbers, splits and groups."""
        return [
            c for c in self._other_columns if any(self.value_counts[c]) and not self._is_index(c)
        ]

    @property
    def is_ambiguous(self) -> bool:
        """Whether several columns could hold the class, so that the user must name one."""
        return not self.options.label_columns and self._default_label_columns is None

    @cached_property
    def flag_classes(self) -> tuple[str, ...]:
        """The classes of a table of flags: the columns' titles, or numbers. Empty otherwise."""
        if self._vector_length:
            return tuple(map(str, range(self._vector_length)))
        titles = [cell_at(self.titles, column) for column in self._label_columns]
        if not self.titles_are_classes:
            return tuple(map(str, range(len(titles)))) if self._false_cells else ()
        if repeated := [title for title, count in Counter(titles).items() if count > 1]:
            raise DataError(f"{self.path} has several columns titled '{repeated[0]}'. Rename them.")
        are_dummies = all(map(DUMMY_PREFIX.match, titles))
        return tuple(title.partition("_")[2] if are_dummies else title for title in titles)

    @property
    def titles_are_classes(self) -> bool:
        """Whether each class has a flag column under its own name."""
        return bool(self._false_cells) and all(cell_at(self.titles, c) for c in self._label_columns)

    def _words_are_columns(self) -> bool:
        """Return whether the words after the image are columns, not one name like `sea weed`."""
        options, titles = self.options, self.listing.titles
        top = itertools.islice(self.listing, ROWS_PEEKED)
        counts = {len(row[1].split()) if len(row) == 2 else 0 for _, row in top}
        if self.listing.is_delimited or len(counts) != 1 or (count := counts.pop()) < 2:
            return False
        if options.label_columns or (len(titles) == count + 1 and has_role(titles[0], "any id")):
            return True
        if options.multi_label is not None or options.has_named_classes:
            return False
        cells = {row[1] for _, row in self.listing if len(row) == 2}
        columns = [set(words) for words in zip(*map(str.split, cells), strict=False)]
        numeric = [all(re.fullmatch(r"[\d.-]+", word) for word in words) for words in columns]
        is_aligned = all("  " in cell for cell in cells)
        vary_independently = len(cells) > max(map(len, columns))
        return (is_aligned or any(numeric)) and vary_independently

    def _header_fits_rows(self) -> bool:
        titles = self.listing.titles
        if not self.listing.has_delimited_header:
            return 2 * sum(len(row) == len(titles) for row in self._top) > len(self._top)
        # A spreadsheet saves a caption as a row with one filled cell.
        return any(titles[1:]) or not titles[0] or has_role(titles[0], "any id")

    @cached_property
    def _image_column(self) -> int:
        cells = [(column, cell) for row in self._top for column, cell in enumerate(row) if cell]
        if self.listing.names_images:
            found = Counter(column for column, cell in cells if is_image(cell))
            return max(found, key=found.__getitem__, default=0)
        found = Counter(column for column, cell in {*cells} if self.options.search.ending_in(cell))
        most = max(found.values(), default=0)

        def rank(column: int) -> tuple[bool, ...]:
            # Row numbers and class numbers match images such as 1.jpg by chance, so titles decide.
            title = cell_at(self.titles, column)
            is_id = has_role(title, "any id") and not has_role(title, "label")
            is_image_id = is_id and bool(IMAGE_WORD.search(title))
            return is_image_id, is_id, not self._is_index(column), found[column] == most

        matching = [column for column in sorted(found) if 2 * found[column] >= most]
        return max(matching or range(len(self.titles) or 1), key=rank)

    def _is_index(self, column: int) -> bool:
        """Return whether a column holds the row numbers that pandas and R write."""
        titles = self.titles[: column + 1]
        if len(titles) <= column or not all(has_role(title, "row number") for title in titles):
            return False
        numbers = [row[column] for row in self._top if column < len(row)]
        return len(set(numbers)) == len(numbers) and all(map(str.isdigit, numbers))

    @cached_property
    def _other_columns(self) -> list[int]:
        widths = Counter(map(len, self._top))
        usual = max(widths, key=lambda width: (widths[width], -width), default=0)
        columns = range(len(self.titles) or max(usual, 2))
        return [c for c in columns if c != self._image_column and c not in self.listing.reserved]

    @cached_property
    def _default_label_columns(self) -> list[int] | None:
        """The label columns if the user names none. None if several columns could be meant."""
        columns = [column for column in self._other_columns if not self._is_index(column)]
        labels = [c for c in columns if has_role(cell_at(self.titles, c), "label")]
        is_roboflow, multi_label = self.path.name == ROBOFLOW_TABLE, self.options.multi_label
        lengths = {sum(map(bool, row)) for row in self._top}
        # Without a header, multi-label rows may continue for as long as they have classes.
        is_ragged = multi_label and not self.titles and len(lengths) > 1 and max(lengths) > 2
        if len(columns) < 2 or is_ragged or (labels and not is_roboflow):
            return (labels or columns)[:1]
        if len(filled := self.filled_columns) < 2:
            return filled
        named = [c for c in filled if has_role(self.column_name(c), "possible label")]
        are_classes = multi_label or is_roboflow or len(named) != 1 or self.is_one_hot(filled)
        if are_classes and all(map(self.is_flag, filled)):
            return [column for column in columns if cell_at(self.titles, column)] or filled
        return None

    @cached_property
    def _label_columns(self) -> list[int]:
        if self.options.label_columns:
            return list(map(self._column_named, self.options.label_columns))
        if self._default_label_columns is None:
            raise DataError(self.column_choices())
        return self._default_label_columns

    def _column_named(self, name: str) -> int:
        names = {self.column_name(column): column for column in self._other_columns}
        numbers = {str(column + 1): column for column in self._other_columns}
        known = numbers | {title.lower(): column for title, column in names.items()} | names
        if (column := known.get(name, known.get(name.lower()))) is None:
            advice = suggest(name, names) if names else ""
            raise DataError(f"dataset.label_column: {self.path} has no column '{name}'. {advice}")
        return column

    @cached_property
    def _false_cells(self) -> frozenset[str] | None:
        """The values that mean false, if the label columns are flags."""
        columns = self._label_columns
        if len(columns) < 2 or not all(map(self.is_flag, columns)):
            return None
        others = {cell for column in columns for cell in self.value_counts[column]} - TRUE_CELLS
        return frozenset(others) if len(others) == 1 and others < BLANK_CELLS else FALSE_CELLS

    @cached_property
    def _vector_length(self) -> int:
        """The number of flags in label cells such as `0 1 1` or `[0, 1, 1]`; 0 for other cells."""
        if len(self._label_columns) != 1 or self.options.multi_label is False:
            return 0
        cells = [cell_at(row, self._label_columns[0]) for row in self._top]
        vectors = [split_labels(cell, " ") for cell in cells]
        lengths = set(map(len, vectors))
        are_flags = all(part in ("0", "1", "0.0", "1.0", "0.", "1.") for v in vectors for part in v)
        has_decimal_comma = any(re.fullmatch(r"\d,0", cell) for cell in cells)
        is_vector = len(lengths) == 1 and min(lengths) > 1 and are_flags and not has_decimal_comma
        return lengths.pop() if is_vector else 0

    @cached_property
    def _width(self) -> int:
        if self.titles or not self.options.label_columns:
            return len(self.titles) or max(self._image_column, *self._label_columns) + 1
        return max(map(len, self._top), default=0)

    def _image(self, row: list[str]) -> str:
        if not self.listing.names_images:
            return cell_at(row, self._image_column)
        paths = list(filter(is_image, row))
        return paths[0] if len(paths) == 1 else ""

    def _labels(self, row: list[str]) -> list[str] | tuple[str, str]:
        """Return the labels of a row, or else a fault's detail and fix."""
        columns, false = self._label_columns, self._false_cells
        cells = [cell_at(row, column) for column in columns]
        if self._vector_length:
            cells, false = [part.rstrip(".") for part in split_labels(cells[0], " ")], FALSE_CELLS
            if len(cells) != self._vector_length:
                return f"has {len(cells)} flags for {self._vector_length} classes", FLAG_FIX
        elif columns and (beyond := [cell for cell in row[self._width :] if cell]):
            if false or columns[-1] != self._width - 1:
                return f"has {len(row)} cells for {self._width} columns", RAGGED_FIX
            cells += beyond
        if not false:
            return [cell for cell in cells if cell]
        flags = list(zip(self.flag_classes, map(str.lower, cells), strict=True))
        for name, cell in flags:
            if cell not in false and cell not in TRUE_CELLS:
                return f"has '{cell}' for the class {name}", FLAG_FIX
        return [name for name, cell in flags if cell in TRUE_CELLS]


def split_labels(cell: str, separator: str | None) -> list[str]:
    """Split a cell such as `rust|scab`. A list such as `['rust', 'scab']` needs no separator."""
    if listed := BRACKETS.fullmatch(cell):
        cell = "".join(listed.groups(""))
        if quoted := QUOTED.findall(cell):
            return [single or double for single, double in quoted]
    words = list(filter(None, re.split(f"[{LABEL_SEPARATORS}]", cell)))
    if (listed or separator) and all(whole_number(word) is not None for word in words):
        return words
    separator = "," if listed and "," in cell else separator
    return list(filter(None, map(str.strip, cell.split(separator) if separator else [cell])))


def tables_near_root(store: Folder) -> dict[str | None, list[str]]:
    """Return the text files in the root or one folder down, by the split that their path names."""
    found = defaultdict(list)
    subfolders = store.subfolders(".")[:MOST_FOLDERS]
    for folder in dict.fromkeys([".", *(p for n in subfolders for p in (n, store.unwrapped(n)))]):
        names = [n for n in store.loose_files(folder) if n.lower().endswith(TABLE_SUFFIXES)]
        names = [name for name in names if not NOT_LABELS.search(name)]
        names.sort(key=lambda name: (not split_named_in(name), name.lower().endswith(".txt")))
        for name in names[:MOST_TABLES]:
            split = split_named_in(Path(name).stem) or split_named_in(folder)
            found[split].append(Path(folder, name).as_posix())
    return dict(found)
