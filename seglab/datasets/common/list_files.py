"""List files: an image on each line, with its mask or its class."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from seglab.core.errors import DataError, Fault
from seglab.io import tables
from seglab.sources.images import IMAGE_SUFFIXES
from seglab.sources.split_names import WORD, is_split_name, splits_of_values, squeezed
from seglab.sources.storage import is_image

SPLIT_TITLE = re.compile(r"(data|dataset|image)?(split|subset|partition)(name|type)?|set(name)?")
FLAG_TITLE = re.compile(r"is(train|val|test)(id|idation|ing)?(set|image|img)?")
POSSIBLE_SPLIT_TITLE = re.compile(r"|.*(split|set|train).*|phase|stage|mode|usage|type|fold|group")
"""Titles that also head other things, so that the values must decide."""
GROUP_TITLES = ("group", "patient", "subject", "scene", "video")
"""The widest first, since a patient may have several videos."""
YES, NO = ("true", "1", "1.0", "yes", "y", "t"), ("false", "0", "0.0", "no", "n", "f")


@dataclass(frozen=True)
class SplitColumn:
    """A column of split names, or of true and false under a title such as `is_valid`."""

    index: int
    title: str

    def meanings(self, values: Iterable[str]) -> dict[str, str]:
        """The split that each value stands for. Unknown values are left out."""
        if not (flag := FLAG_TITLE.fullmatch(squeezed(self.title))):
            return splits_of_values(values)
        otherwise = "test" if flag[1] == "train" else "train"
        words = dict.fromkeys(YES, flag[1]) | dict.fromkeys(NO, otherwise)
        return {value: words[value.lower()] for value in values if value.lower() in words}

    @property
    def fix(self) -> str:
        """What to do about an unknown value."""
        is_flag = FLAG_TITLE.fullmatch(squeezed(self.title))
        fix = f"Write {'true or false' if is_flag else 'train, val or test'} there."
        return f"{fix} If the column does not hold splits, give it another title."


def is_set_apart(title: str) -> bool:
    """Whether a title says that its column holds splits or groups."""
    return _is_split_title(title) or _group_rank(title) is not None


def find_split_column(
    path: Path, header: Sequence[str], rows: Sequence[list[str]], fewest_cells: int
) -> SplitColumn | None:
    """Judged by the titles and the first rows. `fewest_cells` are needed for the sample itself."""
    width = len(header) or min(map(len, rows), default=0)
    columns = [SplitColumn(i, header[i] if header else "") for i in range(width)]

    def known(column: SplitColumn) -> list[bool]:
        values = [row[column.index] for row in rows if column.index < len(row)]
        return [value in column.meanings([value]) for value in values]

    found = [column for column in columns if _is_split_title(column.title)]
    if len(found) > 1:
        found = [column for column in found if any(known(column))] or found
    if not found and width > fewest_cells:
        possible = (c for c in columns if POSSIBLE_SPLIT_TITLE.fullmatch(squeezed(c.title)))
        found = [column for column in possible if 2 * sum(known(column)) > len(rows)]
    if len(found) > 1:
        titles = " and ".join(column.title or str(column.index + 1) for column in found)
        raise DataError(f"{path}: the columns {titles} each look like the split. Keep only one.")
    return found[0] if found else None


def find_group_columns(
    header: Sequence[str], first_row: Sequence[str], files_a_row: int
) -> list[int]:
    """The columns of patients, scenes or the like, widest first."""
    ranks = {i: rank for i, title in enumerate(header) if (rank := _group_rank(title)) is not None}
    files = [i for i, cell in enumerate(first_row) if is_image(cell)]
    # A column called scene may hold the images themselves.
    needed = files if len(files) <= files_a_row else []
    return sorted((i for i in ranks if i not in needed), key=ranks.__getitem__)


def _is_split_title(title: str) -> bool:
    letters = squeezed(title)
    return bool(SPLIT_TITLE.fullmatch(letters) or FLAG_TITLE.fullmatch(letters))


def _group_rank(title: str) -> int | None:
    word = squeezed(title).removesuffix("id")
    return GROUP_TITLES.index(word) if word in GROUP_TITLES else None


BAD_LINE, UNKNOWN_SPLIT = "bad list line", "unknown split"
LINES_PEEKED = 20
HEADINGS_OF_STEMS = 4
_SUFFIX = "(?:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")"
END_OF_NAME = re.compile(rf"{_SUFFIX}[\"']?(?: *([{tables.DELIMITERS}])|\s+|$)", re.IGNORECASE)
LIKE_AN_ENTRY = re.compile(
    r"\S+\s+\d+\s*|\S*/\S*[\s,;]+\S+\s*|.*\.(?i:nii|gz|np[yz]|svs|psd|raw|mat|h5|nrrd|mh[ad])\b.+"
)
IMAGE_TITLE = re.compile(r"((image|img|file|picture|photo|path|stem|name|id)s?[ _]?){1,3}")
ID_WORDS = re.compile(
    r"(\w+ ){0,2}(image|img|file|picture|photo|path|stem|name|fname|(gu|uu|u)?id){1,3}s?|id \w+"
)
RAGGED_FIX = (
    "Give each row a cell for each title, and put quotes around a cell that has a separator."
)


class ListFile:
    """The rows of a list as cells. A title, a header, and split and group columns are set apart."""

    def __init__(
        self, path: Path, one_image_a_line: bool = False, own_titles: Collection[str] = ()
    ) -> None:
        """Columns with `own_titles` are never set apart."""
        self.path = path
        self._one_image_a_line = one_image_a_line
        top = [line for _, line in itertools.islice(tables.lines(path), LINES_PEEKED)]
        self.names_images = any(map(END_OF_NAME.search, top))
        if self.names_images:
            self._headings = list(itertools.takewhile(_is_heading, top))
        else:
            of_ids = _headings_of_ids(top) if one_image_a_line else []
            self._headings = of_ids or _headings_of_stems(top)
        header = _header_among(self._headings)
        self._delimiter = tables.delimiter_of(header)
        self.has_delimited_header = self._delimiter is not None
        self._lists_ids = one_image_a_line and not self.names_images
        if self._lists_ids and not header and top:
            self._delimiter = min(
                (d for d in tables.DELIMITERS if d in top[-1]), key=top[-1].index, default=None
            )
        ends = (end[1] for line in top for end in END_OF_NAME.finditer(line))
        self.is_delimited = bool(self._delimiter) or any(ends)
        self._titles = _titles(header) if _heads_columns(header) else []
        cells = self._titled_cells if self._titles else self._cells
        rows = [cells(line) for line in top[len(self._headings) :]]
        files = 1 if one_image_a_line else 2
        kept = {title.lower() for title in own_titles}
        titles = ["label" if title in kept else title for title in self._titles]
        self._split = find_split_column(path, titles, rows, 2 if one_image_a_line else 1)
        split = [self._split.index] if self._split else []
        groups = find_group_columns(titles, rows[0] if rows else [], files)
        groups = [index for index in groups if index not in split]
        self._group = groups[0] if groups else None
        if not self.names_images and len(split + groups) == len(self._titles):
            groups = groups[:-1]  # The images are named after their patient or scene.
        self._apart = sorted(split + groups, reverse=True)
        self.titles_set_apart = [title for i in self._apart if (title := _cell(self._titles, i))]
        self._is_table = bool(self._titles) and (bool(self._apart) or self.has_groups)
        self.header = self._own_cells(_titles(header))
        self.titles = self._own_cells(_titles(header, keep_case=True))
        """The header as it is written."""

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each row with its line number, whatever its split."""
        for number, row in self._whole_rows():
            yield number, self._own_cells(row)

    @property
    def has_groups(self) -> bool:
        """Whether a column gives each row's patient, scene or the like."""
        return self._group is not None

    @property
    def splits(self) -> set[str]:
        """The splits that a split column names; none without one."""
        return set(self._split_of_value.values())

    def entries(self, split: str, faults: list[Fault]) -> Iterator[tuple[int, list[str], str]]:
        """The line number, cells and group of a split's rows.

        A list that is given for val or test, but has no row of that name, is taken whole.
        """
        if not self._apart and self._group is None:
            yield from ((number, row, "") for number, row in self._whole_rows())
            return
        column = self._split if split == "train" or split in self.splits else None
        width, group_of = len(self._titles), _GroupNames()
        for number, row in self._whole_rows():
            if width and (any(row[width:]) or (len(row) < width and not self._delimiter)):
                detail = f"has {len(row)} cells under {width} titles"
                faults.append(self.fault(number, detail, RAGGED_FIX))
                continue
            if column is not None:
                value = _cell(row, column.index)
                if value not in self._split_of_value:
                    detail = f"'{value}' is no split"
                    faults.append(self.fault(number, detail, column.fix, UNKNOWN_SPLIT))
                if self._split_of_value.get(value) != split:
                    continue
            group = "" if self._group is None else _cell(row, self._group)
            yield number, self._own_cells(row), group_of[group]

    def column(self, words: str) -> int | None:
        """The first column whose header matches a pattern."""
        return next((i for i, title in enumerate(self.header) if re.search(words, title)), None)

    def number_of(self, index: int) -> int:
        """Which column of the file, counted from 1, holds a row's cell at this index."""
        for apart in reversed(self._apart):
            index += apart <= index
        return index + 1

    def fault(self, number: int, detail: str, fix: str, kind: str = BAD_LINE) -> Fault:
        """The fault of one line."""
        return Fault(kind, f"{self.path}, line {number}", detail, fix)

    @cached_property
    def _split_of_value(self) -> dict[str, str]:
        if self._split is None:
            return {}
        return self._split.meanings({_cell(r, self._split.index) for _, r in self._whole_rows()})

    def _whole_rows(self) -> Iterator[tuple[int, list[str]]]:
        cells = self._titled_cells if self._is_table else self._cells
        for number, line in tables.lines(self.path):
            if line not in self._headings:
                yield number, cells(line)

    def _own_cells(self, row: list[str]) -> list[str]:
        for index in self._apart:
            del row[index : index + 1]
        return row

    def _titled_cells(self, line: str) -> list[str]:
        """The cells of a row in the places of their titles."""
        if self._delimiter:
            return tables.cells(line, self._delimiter)
        words = tables.cells(" ".join(line.split()), " ")
        if len(words) == len(self._titles):
            return words
        cells = ([cell] if is_image(cell) else cell.split() for cell in self._cells(line))
        return list(itertools.chain(*cells))

    def _is_plain(self, second_word: str) -> bool:
        if self._one_image_a_line:
            return second_word.isdigit()
        return is_image(second_word) and second_word[0] not in ",;|\"'"

    def _cells(self, line: str) -> list[str]:
        if self._lists_ids:
            return (
                tables.cells(line, self._delimiter)
                if self._delimiter
                else line.strip().split(maxsplit=1)
            )
        words = line.split()
        if len(words) == 2 and is_image(words[0]) and self._is_plain(words[1]):
            return words  # Most lines, without the cost of what follows.
        ends = list(END_OF_NAME.finditer(line))
        delimiter = next((end[1] for end in ends if end[1]), None)
        delimiter = delimiter or ("\t" if "\t" in line.strip() else None)
        if delimiter is None and self._delimiter and self._delimiter in line:
            delimiter = self._delimiter
        if delimiter:
            return tables.cells(line, delimiter)
        cuts = [end.end() for end in (ends[-1:] if self._one_image_a_line else ends)]
        pieces = (line[a:b].strip() for a, b in itertools.pairwise([0, *cuts, len(line)]))
        return [tables.cells(piece, "\t")[0] for piece in pieces if piece]


class _GroupNames(dict[str, str]):
    """Gives `P1` and `p1`, or `7` and `7.0`, the first spelling, so that no patient is divided."""

    def __init__(self) -> None:
        super().__init__()
        self._first: dict[str, str] = {}

    def __missing__(self, cell: str) -> str:
        key = unicodedata.normalize("NFKC", cell).casefold().removesuffix(".0")
        self[cell] = "" if tables.is_missing(cell) else self._first.setdefault(key, cell)
        return self[cell]


def _cell(row: list[str], index: int) -> str:
    return row[index] if index < len(row) else ""


def is_id_title(title: str) -> bool:
    """Whether a title such as `image_id`, `id_code` or `StudyUID` heads the images' names."""
    return ID_WORDS.fullmatch(" ".join(WORD.findall(title)).lower()) is not None


def _titles(line: str, keep_case: bool = False) -> list[str]:
    line = line if keep_case else line.lower()
    return tables.cells(line.strip(" "), tables.delimiter_of(line) or " ") if line else []


def _heads_columns(line: str) -> bool:
    """Between spaces, the words may be a title such as `Training set`, or an image's stem."""
    titles = _titles(line)
    if tables.delimiter_of(line) or all(map(is_set_apart, titles)):
        return True
    return any(map(IMAGE_TITLE.fullmatch, titles)) and not is_split_name(line)


def _header_among(headings: list[str]) -> str:
    """The last heading, unless that is a row of units or remarks under the real header."""
    delimited = (line for line in reversed(headings) if tables.delimiter_of(line))
    last = headings[-1] if headings else ""
    width = len(_titles(last)) if last and not _titles(last)[0][:1].isalpha() else 0

    def is_known(titles: list[str]) -> bool:
        heads_last = len(titles) == width and titles[0][:1].isalpha() and is_id_title(titles[0])
        return heads_last or any(map(is_set_apart, titles))

    known = (line for line in delimited if is_known(_titles(line)))
    return last if any(map(IMAGE_TITLE.fullmatch, _titles(last))) else next(known, last)


def _headings_of_stems(top: list[str]) -> list[str]:
    """Any word could be a stem, so only a row of several known titles is a header."""
    for end in range(min(len(top), HEADINGS_OF_STEMS), 0, -1):
        titles = _titles(top[end - 1])
        is_table = tables.delimiter_of(top[end - 1]) and any(map(IMAGE_TITLE.fullmatch, titles))
        known = is_table or any(map(is_set_apart, titles))
        if len(titles) > 1 and known and _heads_columns(top[end - 1]):
            return top[:end]
    return []


def _headings_of_ids(top: list[str]) -> list[str]:
    """Above ids and their classes, the header titles the ids or is alone in having no digit."""
    for end, line in enumerate(top[:HEADINGS_OF_STEMS], 1):
        titles = _titles(line, keep_case=True)
        mark = tables.delimiter_of(line)
        is_row = mark in top[-1] and any(titles[1:]) if mark else not tables.delimiter_of(top[-1])
        are_words = not re.search(r"\d", line) and all(re.search(r"\d", row) for row in top[end:])
        is_titled = any(map(is_id_title, titles[:1] if re.search(r"\d", line) else titles))
        is_dummy = bool(mark) and not titles[0] and is_id_title(titles[1])
        if len(titles) > 1 and is_row and (is_titled or is_dummy or (are_words and mark)):
            return top[:end]
    return []


def _is_heading(line: str) -> bool:
    if END_OF_NAME.search(line):
        return False
    is_header = tables.delimiter_of(line) and IMAGE_TITLE.fullmatch(_titles(line)[0])
    return bool(is_header) or not LIKE_AN_ENTRY.fullmatch(line)
