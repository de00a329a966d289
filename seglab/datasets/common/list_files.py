"""Read text or CSV files that list one image per line, optionally with its mask or its class."""

import itertools
import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from seglab.datasets.common.sample_table import GROUP_ROLES, SPLIT_ROLES, NamedColumns, SampleTable
from seglab.io.tables import SEPARATORS, cell_at, has_role, separator_of, split_cells
from seglab.sources.images import IMAGE_SUFFIXES
from seglab.sources.split_names import is_split_name
from seglab.sources.storage import is_image

KNOWN_ROLES = ("any id", "label", *SPLIT_ROLES, *GROUP_ROLES)
MOST_HEADINGS, ROWS_PEEKED = 4, 200
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
END_OF_NAME = re.compile(rf"(?:{_SUFFIX})[\"']?(?: *([{SEPARATORS}])|\s+|$)", re.IGNORECASE)
"""Matches the extension that ends an image's file name. Group 1 is any separator after it."""
LIKE_A_ROW = re.compile(
    r"\S+\s+\d+\s*|\S*/\S*[\s,;]+\S+\s*|.*\.(?i:nii|gz|np[yz]|svs|psd|raw|mat|h5|nrrd|mh[ad])\b.+"
)
STEM_TITLE = re.compile(r"image|img|file|picture|stem|name|id$", re.IGNORECASE)


class ListFile(SampleTable):
    """A text or CSV file with one image per line. It may be space-separated and have no header."""

    def __init__(
        self, path: Path, named: NamedColumns | None = None, label_columns: Collection[str] = ()
    ) -> None:
        super().__init__(path)
        named, top = named or NamedColumns(), self.first_records()
        self.names_images = any(map(END_OF_NAME.search, top))
        """Whether images are listed with their file extension, and not as bare stems or ids."""
        if self.names_images:
            self.headings = list(itertools.takewhile(_is_heading, top))
        else:
            self.headings = _headings_above_ids(top, self.has_classes)
        records = top[len(self.headings) :]
        # Of the headings, the header has the most titles. The others are a caption, or units.
        ranks = {h: (any(_titles_in(h, records)[1:]), sum(_known(h))) for h in self.headings[::-1]}
        header = max(ranks, key=ranks.__getitem__, default="")
        self.titles = _titles_in(header, records)
        self.separator = self._find_separator(header, records)

        # In a list of two columns, several tabs in a row only align the second column.
        is_pair = all(len(re.split("\t+", text.strip())) <= 2 for text in records)
        self._is_aligned = self.separator == "\t" and not self.titles and is_pair
        has_more = any(has_role(title, *SPLIT_ROLES, *GROUP_ROLES) for title in self.titles)
        self._words_are_cells = len(self.titles) > 2 or has_more
        if not self.titles and not self.separator:
            is_named = bool(label_columns or named.split_column or named.group_column)
            self._words_are_cells = self._ends_in_columns(records, is_named)
        rows = list(map(self.split, records))
        is_wider = self.titles and max(map(len, rows), default=0) == len(self.titles) + 1
        if is_wider and all(row[0].isdigit() for row in rows) and any(map(is_image, rows[0][1:])):
            self.titles.insert(0, "")  # R writes row numbers with no title above them.
        self._reserve_columns(named, rows, label_columns)
        self.reserved |= dict.fromkeys(self._spare_image_columns(rows), "")
        self.top = [row for _, row in itertools.islice(self, ROWS_PEEKED)]
        """The first rows, by which the meaning of each column is detected."""

    def _ends_in_columns(self, records: list[str], is_named: bool) -> bool:
        """Whether the last words are columns, as in `1.jpg 3 train` but not `1.jpg slow train`."""
        tails = [self.split(record)[-1].split() for record in records]
        is_uniform = len(set(map(len, tails))) == 1 and len(tails[0]) > 1
        ends_in_split = (words[-2].isdigit() and is_split_name(words[-1]) for words in tails)
        return is_uniform and (is_named or all(ends_in_split))

    def _find_separator(self, header: str, records: list[str]) -> str | None:
        """Detect the column separator (None for spaces), allowing for commas in file names."""
        marks = [end[1] for text in records for end in END_OF_NAME.finditer(text) if end[1]]
        last = "".join(records[-1:]).strip()
        is_table_of_ids = self.has_classes and not self.names_images and not header
        in_rows = separator_of(last) if is_table_of_ids or "\t" in last else None
        return marks[0] if marks else separator_of(header) or in_rows

    def _spare_image_columns(self, rows: list[list[str]]) -> list[int]:
        """Find the columns that only name the image again, as `filename` does beside `filepath`."""
        cells = {i: [cell_at(row, i) for row in rows] for i in range(len(self.titles))}
        files = [i for i in cells if i not in self._named_images and any(map(is_image, cells[i]))]
        urls = [i for i in files if any("://" in cell for cell in cells[i])]
        titled = [i for i in files if i not in urls and has_role(self.titles[i], "image", "path")]
        if self._named_images:
            return urls + titled
        titled.sort(key=lambda i: sum(map(len, cells[i])), reverse=True)
        repeats = [i for i in titled[1:] if all(map(str.endswith, cells[titled[0]], cells[i]))]
        return (urls if urls != files else []) + repeats

    @cached_property
    def image_column(self) -> int:
        files = [i for row in self.top[:1] for i, cell in enumerate(row) if is_image(cell)]
        # An untitled first column may hold row numbers, which would be taken for stems.
        titled = [i for i, title in enumerate(self.titles) if title]
        named = [i for i in titled if STEM_TITLE.match(self.titles[i])]
        return (self._named_images or files or named or titled or [int(0 in self.reserved)])[0]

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
        if self.has_classes and not self.names_images:
            return record.strip().split(maxsplit=1)
        ends = list(END_OF_NAME.finditer(record))
        if marks := [end[1] for end in ends if end[1]]:
            return split_cells(record, marks[0])
        cuts = [end.end() for end in (ends[-1:] if self.has_classes else ends)]
        pieces = (record[a:b].strip() for a, b in itertools.pairwise([0, *cuts, len(record)]))
        return [split_cells(piece, "\t")[0] for piece in pieces if piece]


def _known(record: str) -> list[bool]:
    """Return, for each cell of a line, whether it is a recognised column title such as `label`."""
    return [cell[:1].isalpha() and has_role(cell, *KNOWN_ROLES) for cell in split_cells(record)]


def _is_heading(record: str) -> bool:
    """Whether a line is a caption or header. A malformed row is not, or it would be skipped."""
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
