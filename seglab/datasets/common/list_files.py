"""Read list files, which name an image on each line, with its mask or its class."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from seglab.core.errors import DataError, Fault
from seglab.io.tables import (
    SEPARATORS,
    Table,
    cell_at,
    has_role,
    is_missing,
    separator_of,
    split_cells,
)
from seglab.sources.images import IMAGE_SUFFIXES
from seglab.sources.split_names import is_split_name, splits_of_values
from seglab.sources.storage import is_image

BAD_LINE, UNKNOWN_SPLIT = "bad list line", "unknown split"
YES, NO = ("true", "1", "1.0", "yes", "y", "t"), ("false", "0", "0.0", "no", "n", "f")
SPLIT_ROLES = ("split", "split flag")
GROUP_ROLES = ("group", "patient", "subject", "scene", "video")
"""The widest comes first, since a patient may have several videos."""
MOST_HEADINGS = 4
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
END_OF_NAME = re.compile(rf"(?:{_SUFFIX})[\"']?(?: *([{SEPARATORS}])|\s+|$)", re.IGNORECASE)
"""The suffix of an image's name. Its group is the separator that follows, if one does."""
LIKE_AN_ENTRY = re.compile(
    r"\S+\s+\d+\s*|\S*/\S*[\s,;]+\S+\s*|.*\.(?i:nii|gz|np[yz]|svs|psd|raw|mat|h5|nrrd|mh[ad])\b.+"
)
STEM_TITLE = re.compile(r"image|img|file|picture|stem|name|id$", re.IGNORECASE)
RAGGED_FIX = (
    "Give each row a cell for each title, and put quotes around a cell that has a separator."
)


class SplitColumn(NamedTuple):
    """A column of split names, or of true and false under a title such as `is_valid`."""

    position: int
    title: str

    def meanings(self, values: Iterable[str]) -> dict[str, str]:
        """Map each value to the split that it stands for. Unknown values are left out."""
        if not has_role(self.title, "split flag"):
            return splits_of_values(values)
        split = re.findall("train|val|test", self.title.lower())[0]
        words = dict.fromkeys(YES, split) | dict.fromkeys(
            NO, "test" if split == "train" else "train"
        )
        return {value: words[value.lower()] for value in values if value.lower() in words}

    @property
    def fix(self) -> str:
        """The advice for a value that is not a split."""
        wanted = "true or false" if has_role(self.title, "split flag") else "train, val or test"
        return f"Write {wanted} there. If the column does not hold splits, give it another title."


class ListFile(Table):
    """A table of images, in which spaces may also separate cells and the header is optional.

    The split column and the group columns are `reserved`: their titles and cells are returned
    empty, so that they are never taken for an image, a mask or a class.

    `has_classes` means that a line holds one image and its labels, not an image and its mask.
    Columns with a title in `label_titles` are never reserved. With `words_are_columns`, each word
    after the image is a cell; otherwise the rest of the line is one cell, such as `sea weed`.
    """

    def __init__(
        self,
        path: Path,
        has_classes: bool = False,
        label_titles: Collection[str] = (),
        words_are_columns: bool = False,
    ) -> None:
        super().__init__(path)
        top = self.first_records()
        self._has_classes = has_classes
        self.names_images = any(map(END_OF_NAME.search, top))
        """False if the list has only stems or ids, without a file suffix."""
        if self.names_images:
            self.headings = list(itertools.takewhile(_is_heading, top))
        else:
            self.headings = _headings_above_ids(top, has_classes)
        header, records = _header_among(self.headings), top[len(self.headings) :]
        self.titles = split_cells(header) if header else []
        self.has_delimited_header = separator_of(header) is not None
        marks = [end[1] for text in records for end in END_OF_NAME.finditer(text) if end[1]]
        if has_classes and not self.names_images and not header and records:
            marks = re.findall(f"[{SEPARATORS}]", records[-1])
        self.is_delimited = bool(marks) or self.has_delimited_header
        # Without a header, tabs after a file name may only align the columns.
        is_padding = marks[:1] == ["\t"] and self.names_images and not self.has_delimited_header
        self.separator = marks[0] if marks and not is_padding else separator_of(header)

        has_titles = _titles_columns(header)
        self._words_are_columns = has_titles or words_are_columns
        rows = list(map(self.split, records))
        if self.has_delimited_header and _has_untitled_row_numbers(self.titles, rows):
            self.titles.insert(0, "")
        labels = {title.lower() for title in label_titles}
        titles = ["label" if t.lower() in labels else t for t in self.titles if has_titles]
        self._reserve_columns(titles, rows)
        self._words_are_columns = words_are_columns or (has_titles and bool(self.reserved))

    def _reserve_columns(self, titles: list[str], rows: list[list[str]]) -> None:
        self._split_column = self._find_split_column(titles, rows)
        splits = [self._split_column.position] if self._split_column else []
        files = [i for row in rows[:1] for i, cell in enumerate(row) if is_image(cell)]
        # A column titled `scene` may hold the images themselves.
        taken = splits + (files if len(files) <= (1 if self._has_classes else 2) else [])
        groups = [i for role in GROUP_ROLES for i, t in enumerate(titles) if has_role(t, role)]
        groups = [i for i in groups if i not in taken]
        self._group_column = groups[0] if groups else None
        if not self.names_images and len(splits + groups) == len(titles):
            groups = groups[:-1]  # The images are named after their patient or scene.
        self.reserved = {i: cell_at(titles, i) for i in splits + groups}
        self.titles = self._without_reserved(self.titles)
        self._width = len(titles)

    def _find_split_column(self, titles: list[str], rows: list[list[str]]) -> SplitColumn | None:
        """Find the split column by its title, or else by the values in the first rows."""
        width = len(titles) or min(map(len, rows), default=0)
        columns = [SplitColumn(i, cell_at(titles, i)) for i in range(width)]

        def count_splits(column: SplitColumn) -> int:
            return sum(bool(column.meanings([cell_at(row, column.position)])) for row in rows)

        found = [column for column in columns if has_role(column.title, *SPLIT_ROLES)]
        found = list(filter(count_splits, found)) or found
        if not found and width > (2 if self._has_classes else 1):
            possible = (column for column in columns if has_role(column.title, "possible split"))
            found = [column for column in possible if 2 * count_splits(column) > len(rows)]
        if len(found) > 1:
            names = " and ".join(column.title or str(column.position + 1) for column in found)
            raise DataError(f"{self.path}: the columns {names} each look like the split. Keep one.")
        return found[0] if found else None

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        rows = super().__iter__()
        return ((line, self._without_reserved(row)) for line, row in rows)

    @property
    def has_groups(self) -> bool:
        """Whether a column gives each row's patient, scene or other group."""
        return self._group_column is not None

    @property
    def splits(self) -> set[str]:
        """The splits that the split column names. Empty if there is no such column."""
        return set(self._split_of_value.values())

    @property
    def stem_column(self) -> int:
        """The column of a list of stems that names the images."""
        # An untitled first column may hold row numbers, which would be taken for stems.
        titled = [i for i, title in enumerate(self.titles) if title]
        named = [i for i in titled if STEM_TITLE.match(self.titles[i])]
        return (named or titled or [int(0 in self.reserved)])[0]

    def entries(self, split: str, faults: list[Fault]) -> Iterator[tuple[int, list[str], str]]:
        """Yield the line number, cells and group of a split's rows. Bad rows go to `faults`.

        If the list is given for val or test but has no row of that split, all its rows are used.
        """
        if not self.reserved and not self.has_groups:
            for line, row in super().__iter__():
                yield line, row, ""
            return
        column = self._split_column if split == "train" or split in self.splits else None
        width, group_of = self._width, _GroupNames()
        for line, row in super().__iter__():
            if width and (any(row[width:]) or (len(row) < width and not self.has_delimited_header)):
                detail = f"has {len(row)} cells under {width} titles"
                faults.append(self.fault(line, detail, RAGGED_FIX))
                continue
            if column is not None:
                value = cell_at(row, column.position)
                if value not in self._split_of_value:
                    detail = f"'{value}' is not a split"
                    faults.append(self.fault(line, detail, column.fix, UNKNOWN_SPLIT))
                if self._split_of_value.get(value) != split:
                    continue
            group = "" if self._group_column is None else cell_at(row, self._group_column)
            yield line, self._without_reserved(row), group_of[group]

    def fault(self, line: int, detail: str, fix: str, kind: str = BAD_LINE) -> Fault:
        """Return a fault that names the file and a line."""
        return Fault(kind, f"{self.path}, line {line}", detail, fix)

    def split(self, record: str) -> list[str]:
        if self.separator and (self.separator in record or not self.names_images):
            return split_cells(record, self.separator)
        if not self._words_are_columns:
            words = record.split()
            is_usual = len(words) == 2 and is_image(words[0]) and self._is_mask_or_number(words[1])
            return words if is_usual else self._split_after_names(record)
        if len(words := split_cells(" ".join(record.split()), " ")) == len(self.titles):
            return words
        cells = self._split_after_names(record)
        return [word for cell in cells for word in ([cell] if is_image(cell) else cell.split())]

    def _is_mask_or_number(self, word: str) -> bool:
        return word.isdigit() if self._has_classes else word[0] not in ",;|\"'" and is_image(word)

    def _split_after_names(self, record: str) -> list[str]:
        """Split a line where its file names end, since the names may contain spaces."""
        if self._has_classes and not self.names_images:
            return record.strip().split(maxsplit=1)
        ends = list(END_OF_NAME.finditer(record))
        if marks := [end[1] for end in ends if end[1]] or re.findall("\t", record.strip()):
            return split_cells(record, marks[0])
        cuts = [end.end() for end in (ends[-1:] if self._has_classes else ends)]
        pieces = (record[a:b].strip() for a, b in itertools.pairwise([0, *cuts, len(record)]))
        return [split_cells(piece, "\t")[0] for piece in pieces if piece]

    @cached_property
    def _split_of_value(self) -> dict[str, str]:
        if (column := self._split_column) is None:
            return {}
        rows = super().__iter__()
        return column.meanings({cell_at(row, column.position) for _, row in rows})

    def _without_reserved(self, row: list[str]) -> list[str]:
        for index in self.reserved:
            if index < len(row):
                row[index] = ""
        return row


class _GroupNames(dict[str, str]):
    """Maps `P1` and `p1`, or `7` and `7.0`, to one name, so that a patient stays in one split."""

    def __init__(self) -> None:
        super().__init__()
        self._first: dict[str, str] = {}

    def __missing__(self, cell: str) -> str:
        key = unicodedata.normalize("NFKC", cell).casefold().removesuffix(".0")
        self[cell] = "" if is_missing(cell) else self._first.setdefault(key, cell)
        return self[cell]


def _is_heading(record: str) -> bool:
    """Return whether a top line of a list of files is a caption or header, not a faulty row."""
    if END_OF_NAME.search(record):
        return False
    is_header = bool(separator_of(record)) and has_role(split_cells(record)[0], "any id")
    return is_header or not LIKE_AN_ENTRY.fullmatch(record)


def _headings_above_ids(top: list[str], has_classes: bool) -> list[str]:
    """Return the lines up to the header of a list in which any word could be an image's id."""

    def digits(record: str) -> list[bool]:
        return [bool(re.search(r"\d", cell)) for cell in split_cells(record)]

    candidates = []
    for end, record in enumerate(top[:MOST_HEADINGS], 1):
        titles, separator, has_digits = split_cells(record), separator_of(record), digits(record)
        fits_rows = separator in top[-1] if separator else not separator_of(top[-1])
        fits_rows = fits_rows and any(titles[1:])
        roles = (*SPLIT_ROLES, *GROUP_ROLES, *["any id"] * bool(separator or has_classes))
        is_titled = _titles_columns(record) and any(has_role(title, *roles) for title in titles)
        # In `p1,photo`, the word is a class: the line has digits in the same cells as the rows.
        is_index_title = has_role(titles[0], "row number") and not titles[0].isdigit()
        is_like_rows = has_digits[0] and has_digits == digits(top[-1]) and not is_index_title
        is_only_text = not any(has_digits) and all(any(digits(row)) for row in top[end:])
        is_evident = has_classes and separator and fits_rows and is_only_text
        if len(titles) > 1 and ((is_titled and not is_like_rows) or is_evident):
            candidates.append((not fits_rows, end))
    return top[: min(candidates)[1]] if candidates else []


def _header_among(headings: list[str]) -> str:
    """Return the last heading, unless that is a row of units or remarks below the real header."""
    last = split_cells(headings[-1]) if headings else []
    if not any(has_role(title, "any id") for title in last if title[:1].isalpha()):
        for record in filter(separator_of, reversed(headings)):
            titles = split_cells(record)
            is_above_units = len(titles) == len(last) and not last[0][:1].isalpha()
            is_above_units &= titles[0][:1].isalpha() and has_role(titles[0], "any id")
            if is_above_units or any(has_role(t, *SPLIT_ROLES, *GROUP_ROLES) for t in titles):
                return record
    return headings[-1] if headings else ""


def _titles_columns(header: str) -> bool:
    """Return whether a heading names columns, unlike a caption such as `Training set`."""
    titles = split_cells(header)
    if separator_of(header) or (
        titles and all(has_role(t, *SPLIT_ROLES, *GROUP_ROLES) for t in titles)
    ):
        return True
    return any(has_role(title, "any id") for title in titles) and not is_split_name(header)


def _has_untitled_row_numbers(titles: Sequence[str], rows: list[list[str]]) -> bool:
    """Return whether the rows start with a number that has no title, as R writes them."""
    is_wider = max(map(len, rows), default=0) == len(titles) + 1
    return is_wider and all(row[0].isdigit() for row in rows) and any(map(is_image, rows[0][1:]))
