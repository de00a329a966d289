"""Read text or CSV files that list one image per line, optionally with its mask or its class."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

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

BAD_LINE = "bad list line"
YES, NO = ("true", "1", "1.0", "yes", "y", "t"), ("false", "0", "0.0", "no", "n", "f")
SPLIT_ROLES = ("split", "split flag")
GROUP_ROLES = ("group", "patient", "subject", "scene", "video")
"""Kinds of column that group related images, broadest first: a patient may have several videos."""
KNOWN_ROLES = ("any id", "label", *SPLIT_ROLES, *GROUP_ROLES)
MOST_HEADINGS = 4
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
END_OF_NAME = re.compile(rf"(?:{_SUFFIX})[\"']?(?: *([{SEPARATORS}])|\s+|$)", re.IGNORECASE)
"""Matches the extension that ends an image's file name. Group 1 is any separator after it."""
LIKE_A_ROW = re.compile(
    r"\S+\s+\d+\s*|\S*/\S*[\s,;]+\S+\s*|.*\.(?i:nii|gz|np[yz]|svs|psd|raw|mat|h5|nrrd|mh[ad])\b.+"
)
STEM_TITLE = re.compile(r"image|img|file|picture|stem|name|id$", re.IGNORECASE)
RAGGED_FIX = "Give each row one cell for each title, and quote cells that contain a separator."


class SplitColumn(NamedTuple):
    """A table column that gives each row's split, by name or as true/false (such as `is_valid`)."""

    position: int
    title: str

    def meanings(self, values: Iterable[str]) -> dict[str, str]:
        """Map each cell value to "train", "val" or "test". Unrecognised values are left out."""
        if not has_role(self.title, "split flag"):
            return splits_of_values(values)
        if_true = re.findall("train|val|test", self.title.lower())[0]
        if_false = "test" if if_true == "train" else "train"
        words = dict.fromkeys(YES, if_true) | dict.fromkeys(NO, if_false)
        return {value: words[value.lower()] for value in values if value.lower() in words}

    @property
    def fix(self) -> str:
        """The advice shown to the user when a cell in this column is not a valid split."""
        wanted = "true or false" if has_role(self.title, "split flag") else "train, val or test"
        return f"Write {wanted} there. If the column does not hold splits, give it another title."


class ListFile(Table):
    """A text or CSV file with one image per line. It may be space-separated and have no header.

    With `has_classes`, a line gives an image and its labels, rather than an image and its mask.

    Columns that give a row's split or group (such as a patient id) are listed in `reserved`, unless
    they are among `label_columns`. They are blanked, so that they are never read as a path or
    class.
    """

    def __init__(
        self, path: Path, has_classes: bool = False, label_columns: Collection[str] = ()
    ) -> None:
        super().__init__(path)
        top = self.first_records()
        self._has_classes = has_classes
        self.names_images = any(map(END_OF_NAME.search, top))
        """Whether images are listed with their file extension, and not as bare stems or ids."""
        if self.names_images:
            self.headings = list(itertools.takewhile(_is_heading, top))
        else:
            self.headings = _headings_above_ids(top, has_classes)
        records = top[len(self.headings) :]
        header = _header_among(self.headings, records)
        self.titles = _titles_in(header, records)
        self.separator = self._find_separator(header, records)

        # In a list of two columns, several tabs in a row only align the second column.
        is_pair = all(len(re.split("\t+", text.strip())) <= 2 for text in records)
        self._is_aligned = self.separator == "\t" and not self.titles and is_pair
        self._words_are_cells = len(self.titles) > 2 or any(
            has_role(title, *SPLIT_ROLES, *GROUP_ROLES) for title in self.titles
        )
        if not self.titles and not self.separator:
            tails = [self.split(record)[-1].split() for record in records]
            is_uniform = len(set(map(len, tails))) == 1 and len(tails[0]) > 1
            # In `1.jpg 3 train`, the last word is a split. In `1.jpg freight train`, it is not.
            self._words_are_cells = is_uniform and (
                bool(label_columns) or all(t[-2].isdigit() and is_split_name(t[-1]) for t in tails)
            )
        rows = list(map(self.split, records))
        if self.titles and _has_untitled_row_numbers(self.titles, rows):
            self.titles.insert(0, "")
        labels = {title.lower() for title in label_columns}
        self._reserve_columns(["label" if t.lower() in labels else t for t in self.titles], rows)

    def _find_separator(self, header: str, records: list[str]) -> str | None:
        """Detect the column separator (None for spaces), allowing for commas in file names."""
        marks = [end[1] for text in records for end in END_OF_NAME.finditer(text) if end[1]]
        last = records[-1].strip() if records else ""
        if marks or separator_of(header):
            return marks[0] if marks else separator_of(header)
        is_table_of_ids = self._has_classes and not self.names_images and not header
        return separator_of(last) if is_table_of_ids or "\t" in last else None

    def _reserve_columns(self, titles: list[str], rows: list[list[str]]) -> None:
        self._split_column = self._find_split_column(titles, rows)
        splits = [self._split_column.position] if self._split_column else []
        files = [i for row in rows[:1] for i, cell in enumerate(row) if is_image(cell)]
        # A column titled `scene` may hold the images themselves.
        taken = splits + (files if len(files) <= (1 if self._has_classes else 2) else [])
        groups = [i for role in GROUP_ROLES for i, t in enumerate(titles) if has_role(t, role)]
        groups = [i for i in groups if i not in taken]
        self._group_column = groups[0] if groups else None
        self.has_groups = bool(groups)
        if not self.names_images and len(splits + groups) == len(titles):
            groups = groups[:-1]  # The images are named after their patient or scene.
        self.reserved = {i: cell_at(titles, i) for i in splits + groups}
        self.titles = self._without_reserved(self.titles)

    def _find_split_column(self, titles: list[str], rows: list[list[str]]) -> SplitColumn | None:
        """Find the column that assigns rows to train, val or test, from its title or its values."""
        width = max(len(titles), min(map(len, rows), default=0))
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
    def splits(self) -> set[str]:
        """The splits (train, val, test) that occur in the file's split column, or an empty set."""
        return set(self._split_of_value.values())

    @property
    def stem_column(self) -> int:
        """The column to read image names from when the list gives names without file extensions."""
        # An untitled first column may hold row numbers, which would be taken for stems.
        titled = [i for i, title in enumerate(self.titles) if title]
        named = [i for i in titled if STEM_TITLE.match(self.titles[i])]
        return (named or titled or [int(0 in self.reserved)])[0]

    def entries(
        self, split: str | None, faults: list[Fault]
    ) -> Iterator[tuple[int, list[str], str]]:
        """Yield (line number, cells, group id) for a split's rows. A group is, say, one patient.

        Errors for malformed rows are added to `faults`. Every row is yielded if `split` is None, or
        if it is a val or test split that the file never mentions.
        """
        column = self._split_column if split == "train" or split in self.splits else None
        width = len(self.titles) if self.reserved or self.has_groups else 0
        spellings: dict[str, str] = {}
        for line, row in super().__iter__():
            if width and (any(row[width:]) or (len(row) < width and not self.separator)):
                detail = f"has {len(row)} cells under {width} titles"
                faults.append(self.fault(line, detail, RAGGED_FIX))
                continue
            if column is not None:
                value = cell_at(row, column.position)
                if value not in self._split_of_value:
                    detail = f"'{value}' is not a split"
                    faults.append(self.fault(line, detail, column.fix, "unknown split"))
                if self._split_of_value.get(value) != split:
                    continue
            group = "" if self._group_column is None else cell_at(row, self._group_column)
            if group:  # `P1` and `p1`, or `7` and `7.0`, are one patient.
                key = normalize("NFKC", group).casefold().removesuffix(".0")
                group = "" if is_missing(group) else spellings.setdefault(key, group)
            yield line, self._without_reserved(row), group

    def fault(self, line: int, detail: str, fix: str, kind: str = BAD_LINE) -> Fault:
        """Return a `Fault` (a description of a data problem) that points at a line of this file."""
        return Fault(kind, f"{self.path}, line {line}", detail, fix)

    def split(self, record: str) -> list[str]:
        if self._is_aligned:
            record = re.sub("\t+", "\t", record.strip())
        if self.separator and (self.separator in record or not self.names_images):
            return split_cells(record, self.separator)
        words = record.split()
        if len(words) == 2 and is_image(words[0]) and words[1][0] not in ",;|\"'":
            return words  # Most lines are like this, and need no regular expression.
        if not self._words_are_cells:
            return self._split_after_names(record)
        if len(words := split_cells(" ".join(words), " ")) == len(self.titles):
            return words
        cells = self._split_after_names(record)
        return [word for cell in cells for word in ([cell] if is_image(cell) else cell.split())]

    def _split_after_names(self, record: str) -> list[str]:
        """Cut a line after each extension such as `.jpg`, since file names may contain spaces."""
        if self._has_classes and not self.names_images:
            return record.strip().split(maxsplit=1)
        ends = list(END_OF_NAME.finditer(record))
        if marks := [end[1] for end in ends if end[1]]:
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


def _known(record: str) -> list[bool]:
    """Return, for each cell of a line, whether it is a recognised column title such as `label`."""
    return [cell[:1].isalpha() and has_role(cell, *KNOWN_ROLES) for cell in split_cells(record)]


def _is_heading(record: str) -> bool:
    """Return whether a line at the top of a file list is a caption or header, and not a data row.

    A malformed data row must not count as a heading, or it would be skipped without an error.
    """
    if END_OF_NAME.search(record):
        return False
    return bool(separator_of(record) and _known(record)[0]) or not LIKE_A_ROW.fullmatch(record)


def _headings_above_ids(top: list[str], has_classes: bool) -> list[str]:
    """Return the header lines, if any, of a file that lists images by id and not by file name."""
    digits = [[bool(re.search(r"\d", cell)) for cell in split_cells(record)] for record in top]
    for at, record in enumerate(top[:MOST_HEADINGS]):
        titles, separator = split_cells(record), separator_of(record)
        fits_rows = separator in top[-1] if separator else not separator_of(top[-1])
        # `p1,photo` is a row despite its known title: it has digits where the other rows do.
        is_like_rows = digits[at][0] and digits[at] == digits[-1] and "Unnamed" not in titles[0]
        if not fits_rows or is_like_rows:
            continue
        roles = KNOWN_ROLES if separator or has_classes else (*SPLIT_ROLES, *GROUP_ROLES)
        is_titled = any(has_role(title, *roles) for title in _titles_in(record, top[at + 1 :]))
        alone_lacks_digits = not any(digits[at]) and all(map(any, digits[at + 1 :]))
        if is_titled or (has_classes and separator and any(titles[1:]) and alone_lacks_digits):
            return top[: at + 1]
    return []


def _header_among(headings: list[str], records: list[str]) -> str:
    """Return the line of `headings` that holds the column titles, not a caption or units."""

    def rank(heading: str) -> tuple[bool, int]:
        return any(_titles_in(heading, records)[1:]), sum(_known(heading))

    return max(reversed(headings), key=rank, default="")


def _titles_in(header: str, records: list[str]) -> list[str]:
    """Split a header line into column titles. Return [] if it is a caption like `Training set`."""
    titles, known = split_cells(header), _known(header)
    if not any(titles[1:]):  # A spreadsheet saves a caption as a row with one filled cell.
        return titles if len(titles) > 1 and has_role(titles[0], "image", "id") else []
    if separator := separator_of(header):
        return titles if any(known) or any(separator in record for record in records) else []
    # Spaces separate the titles only if the rows have as many words, and the titles fit them.
    width = len(titles)
    rows = [words[-width:] for words in map(str.split, records) if len(words) >= width]
    if not rows:
        return []
    has_flags = width > 2 and all(is_image(row[0]) and {*row[1:]} <= {"0", "1"} for row in rows)
    above_images = (title for title, cell in zip(titles, rows[0], strict=True) if is_image(cell))
    is_titled = known[0] or sum(known) > 1 or any(has_role(t, "any id") for t in above_images)
    return titles if is_titled or has_flags else []


def _has_untitled_row_numbers(titles: list[str], rows: list[list[str]]) -> bool:
    """Return whether each row starts with a row number that the header omits, as in R's CSVs."""
    is_wider = max(map(len, rows), default=0) == len(titles) + 1
    return is_wider and all(row[0].isdigit() for row in rows) and any(map(is_image, rows[0][1:]))
