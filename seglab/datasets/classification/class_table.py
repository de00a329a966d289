"""A list or table as rows of an image and its labels, whatever columns it has."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from seglab.core.errors import Fault
from seglab.datasets.classification.label_columns import (
    CLASS_TITLE,
    CROSSES,
    TICKS,
    LabelColumns,
    TableColumn,
    evident_columns,
    named_columns,
)
from seglab.datasets.classification.several_labels import parts_of
from seglab.datasets.classification.table_images import ImageSearch
from seglab.datasets.common.list_files import RAGGED_FIX, ListFile, is_id_title
from seglab.sources.storage import is_image

ROWS_PEEKED = 200
INDEX_TITLE = re.compile(r"unnamed: \d+(\.\d+)?|index|level_0|\.\.\.1|")
"""What pandas and R call the row numbers that they write."""
IMAGE_WORD = re.compile(r"image|img|file|picture|photo|path|stem|fname", re.IGNORECASE)
DUMMY_PREFIX = re.compile(r"(?i:label|class|category|target)s?_(?=.)")
LINE_FIX = "Write an image's path and then its class on each line, such as: cats/1.jpg 0"
FLAG_FIX = (
    "Write 0 or 1 there. If the column is no class, name those that are in dataset.label_column."
)
SEVERAL_FIX = "If an image may have several classes, or none, add dataset.multi_label=true."


@dataclass(frozen=True)
class TableOptions:
    """What the user has said about the tables."""

    search: ImageSearch
    label_columns: tuple[str, ...] = ()
    multi_label: bool = False
    trusts_cells: bool = False
    """A cell is one name, however much it looks like several."""
    has_named_classes: bool = False


class Row(NamedTuple):
    """An image as the table writes it, with the cells that name its classes."""

    line: int
    image: str
    cells: list[str]
    group: str


class ClassTable:
    """The table at `place` under the root."""

    def __init__(self, place: str, options: TableOptions) -> None:
        self.place, self.options = place, options
        self.path = options.search.store.path(place)
        self.listing = ListFile(self.path, one_image_a_line=True, own_titles=options.label_columns)

    def rows(self, split: str, faults: list[Fault]) -> Iterator[Row]:
        """A split's rows. What is unclear about the rest is added to `faults`."""
        fix = LINE_FIX
        if self.listing.titles_set_apart and not self._labels.columns:
            apart = " or ".join(self.listing.titles_set_apart)
            fix = (
                f"Title the column of the classes 'label'. One titled {apart} is never the class, "
                "unless dataset.label_column names it."
            )
        is_plain = self._is_plain
        for line, row, group in self.listing.entries(split, faults):
            if is_plain and len(row) == 2 and row[1] and is_image(row[0]):
                yield Row(line, row[0], row[1:], group)  # Most lines, without what follows.
                continue
            row = self._spread(row)
            image, cells = self._image(row), self._cells(row)
            if isinstance(cells, tuple):
                faults.append(self.listing.fault(line, *cells))
            elif image and self._labels.columns and (len(cells) == 1 or self.options.multi_label):
                yield Row(line, image, cells, group)
            elif image and (cells or self.flag_classes):
                detail = f"gives {image} {len(cells)} classes"
                faults.append(self.listing.fault(line, detail, SEVERAL_FIX))
            else:
                detail = f"'{' '.join(row)}' is not clearly one image and one class"
                faults.append(self.listing.fault(line, detail, fix))

    def labels(self) -> Iterator[list[str]]:
        """The cells that name each row's classes, whatever its split."""
        found = (self._cells(row) for row in self._all_rows())
        return (cells for cells in found if isinstance(cells, list))

    def first_images(self, split: str) -> list[str]:
        """The images of a split's first rows, as they are written."""
        rows = itertools.islice(self.listing.entries(split, []), ROWS_PEEKED)
        return list(filter(None, (self._image(self._spread(row)) for _, row, _ in rows)))

    @cached_property
    def flag_classes(self) -> tuple[str, ...]:
        """Where each class has a column or a place of its own: their titles, or else numbers."""
        if self._vector_length:
            return tuple(map(str, range(self._vector_length)))
        if self._labels.denials is None:
            return ()
        titles = [column.title for column in self._labels.columns]
        if not all(titles):
            return tuple(map(str, range(len(titles))))
        are_dummies = all(map(DUMMY_PREFIX.match, titles))
        return tuple(title.partition("_")[2] if are_dummies else title for title in titles)

    @property
    def titles_are_classes(self) -> bool:
        """Whether the classes are named by the header."""
        return self._labels.denials is not None and all(c.title for c in self._labels.columns)

    @cached_property
    def _top(self) -> list[list[str]]:
        return [row for _, row in itertools.islice(self.listing, ROWS_PEEKED)]

    @cached_property
    def _spreads_words(self) -> bool:
        """Whether what follows the image is several columns, not a name such as `sea weed`."""
        options, titles = self.options, self.listing.titles
        counts = {len(row[1].split()) if len(row) == 2 else 0 for row in self._top}
        if self.listing.is_delimited or len(counts) != 1 or (count := counts.pop()) < 2:
            return False
        if options.label_columns or (len(titles) == count + 1 and is_id_title(titles[0])):
            return True
        if options.trusts_cells or options.has_named_classes or options.multi_label:
            return False
        cells = {row[1] for _, row in self.listing if len(row) == 2}
        columns = [set(words) for words in zip(*map(str.split, cells), strict=False)]
        numeric = [all(re.fullmatch(r"[\d.-]+", word) for word in words) for words in columns]
        is_aligned = all("  " in cell for cell in cells)
        vary_apart = len(cells) > max(map(len, columns))
        return (is_aligned or any(numeric)) and vary_apart

    def _spread(self, row: list[str]) -> list[str]:
        return [row[0], *row[1].split()] if self._spreads_words and len(row) == 2 else row

    def _all_rows(self) -> Iterator[list[str]]:
        return (self._spread(row) for _, row in self.listing)

    @cached_property
    def _titles(self) -> list[str]:
        """A title for each column. None at all without a header that fits the rows."""
        titles, rows = self.listing.titles, list(map(self._spread, self._top))
        width = max(map(len, rows), default=0)
        if not self.listing.has_delimited_header:
            return titles if Counter(map(len, rows))[len(titles)] * 2 > len(rows) else []
        # R gives the row numbers no title.
        shifted = width == len(titles) + 1 and all(row[0].isdigit() for row in rows)
        if shifted and any(map(is_image, rows[0][1:])):
            return ["", *titles]
        is_remark = sum(map(bool, titles)) < 2 and titles[0] and not is_id_title(titles[0])
        return [] if is_remark else titles

    @cached_property
    def _image_column(self) -> int:
        rows = list(map(self._spread, self._top))
        if self.listing.names_images:
            found = Counter(at for row in rows for at, cell in enumerate(row) if is_image(cell))
            return max(found, key=found.__getitem__, default=0)
        cells = {(at, cell) for row in rows for at, cell in enumerate(row) if cell}
        found = Counter(at for at, cell in cells if self.options.search.ending_in(cell))
        # Row numbers and class numbers match images such as 1.jpg by chance, so titles decide.
        many = [at for at in sorted(found) if 2 * found[at] >= max(found.values())]

        def likelihood(at: int) -> tuple[bool, ...]:
            title = _cell(self._titles, at)
            is_id = is_id_title(title) and not CLASS_TITLE.fullmatch(title.lower())
            is_most = found[at] == max(found.values(), default=0)
            return (
                is_id and bool(IMAGE_WORD.search(title)),
                is_id,
                not self._is_index(at),
                is_most,
            )

        return max(many or range(len(self._titles) or 1), key=likelihood)

    def _is_index(self, at: int) -> bool:
        is_first = at < len(self._titles) and all(
            INDEX_TITLE.fullmatch(title.lower()) for title in self._titles[: at + 1]
        )
        numbers = [row[at] for row in self._top if at < len(row)]
        return is_first and len(set(numbers)) == len(numbers) and all(map(str.isdigit, numbers))

    def _image(self, row: list[str]) -> str:
        if not self.listing.names_images:
            return _cell(row, self._image_column)
        paths = list(filter(is_image, row))
        return paths[0] if len(paths) == 1 else ""

    @cached_property
    def _is_ragged(self) -> bool:
        """Whether rows with no header go on for as long as they have classes."""
        lengths = Counter(sum(map(bool, row)) for row in self._top)
        return (
            not self._titles and self.options.multi_label and len(lengths) > 1 and max(lengths) > 2
        )

    @cached_property
    def _labels(self) -> LabelColumns:
        rows = list(map(self._spread, self._top))
        widths = Counter(map(len, rows))
        width = len(self._titles) or max(widths, key=lambda n: (widths[n], -n), default=0)
        offered = [
            TableColumn(at, _cell(self._titles, at), self.listing.number_of(at), self._count_cells)
            for at in range(max(width, 2 - bool(self._titles)))
            if at != self._image_column
        ]
        if self.options.label_columns:
            return named_columns(self.path, self.options.label_columns, offered)
        offered = [column for column in offered if not self._is_index(column.index)]
        if self._is_ragged:
            return LabelColumns(offered[:1])
        return evident_columns(self.path, offered, self.options.multi_label)

    def _count_cells(self, at: int) -> Counter[str]:
        return self._counts[at]

    @cached_property
    def _counts(self) -> dict[int, Counter[str]]:
        counts: dict[int, Counter[str]] = defaultdict(Counter)
        rows = self._all_rows()
        while chunk := list(itertools.islice(rows, ROWS_PEEKED)):
            for at, cells in enumerate(itertools.zip_longest(*chunk, fillvalue="")):
                if at != self._image_column:
                    counts[at].update(map(str.lower, cells))
        return counts

    @cached_property
    def _vector_length(self) -> int:
        """How many places cells such as `0 1 1` or `[0, 1, 1]` have; 0 for other cells."""
        if len(self._labels.columns) != 1 or self.options.trusts_cells:
            return 0
        at = self._labels.columns[0].index
        vectors = [parts_of(_cell(self._spread(row), at), " ") for row in self._top]
        lengths = set(map(len, vectors))
        are_flags = all(part in ("0", "1", "0.0", "1.0", "0.", "1.") for v in vectors for part in v)
        has_commas = any(re.fullmatch(r"\d,0", _cell(row, at)) for row in self._top)
        return (
            lengths.pop()
            if len(lengths) == 1 and min(lengths) > 1 and are_flags and not has_commas
            else 0
        )

    @cached_property
    def _is_plain(self) -> bool:
        columns = [column.index for column in self._labels.columns]
        return columns == [1] and not (self._spreads_words or self._vector_length)

    def _cells(self, row: list[str]) -> list[str] | tuple[str, str]:
        """The row's labels, or else what is wrong and its fix."""
        columns, denials = self._labels
        cells = [_cell(row, column.index) for column in columns]
        if self._vector_length:
            cells, denials = [part.rstrip(".") for part in parts_of(cells[0], " ")], CROSSES
            if len(cells) != self._vector_length:
                return f"has {len(cells)} flags for {self._vector_length} classes", FLAG_FIX
        elif columns and (beyond := [cell for cell in row[self._width :] if cell]):
            if denials is not None or columns[-1].index != self._width - 1:
                return f"has {len(row)} cells for {self._width} columns", RAGGED_FIX
            cells += beyond
        if denials is None:
            return [cell for cell in cells if cell]
        flags = list(zip(self.flag_classes, map(str.lower, cells), strict=True))
        for name, cell in flags:
            if cell not in denials and cell not in TICKS:
                return f"has '{cell}' for the class {name}", FLAG_FIX
        return [name for name, cell in flags if cell in TICKS]

    @cached_property
    def _width(self) -> int:
        """Where the table's columns end."""
        last = max(self._image_column, *(column.index for column in self._labels.columns))
        if self._titles or not self.options.label_columns:
            return len(self._titles) or last + 1
        return max(map(len, map(self._spread, self._top)), default=0)


def _cell(row: list[str], index: int) -> str:
    return row[index] if index < len(row) else ""
