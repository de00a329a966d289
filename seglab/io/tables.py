"""Reading and writing CSV-like tables, such as lists of images, class names and colours."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from seglab.core.errors import DataError

COLUMN_ALIASES = {
    "image": r"(image|img|file|picture)(id|name|path)?",
    "image and class": r"(image|img|file|picture)(id|name|path)?(classid|label)",
    "path": r"(full|rel|relative|abs|absolute)?(image|img|file)?path",
    "id": r"id|name",
    "any id": r"([a-z]+ ){0,2}((image|img|file|picture|photo|path|stem|f?name|(gu|uu|u)?id)s?){1,3}"
    r"|id [a-z]+",
    "row number": r"|index|unnamed\d+|level0|1",  # pandas' titles, and R's `...1`.
    "split": r"(data|dataset|image)?(split|subset|partition)(name|type)?|set(name)?",
    "split flag": r"is(train|val|test)(id|idation|ing)?(set|image|img)?",
    "possible split": r"|.*(split|set|train).*|phase|stage|mode|usage|type|fold|group",
    **{group: f"{group}(id)?" for group in ("group", "patient", "subject", "scene", "video")},
    "case id": r"(case|patient|subject|participant|person|individual|animal|lesion|study|exam|slide"
    r"|specimen|series|seq|sequence|clip)(instance)?(u?id|no|number)",
    # The ids that are left out number the parts of a case, or the people who labelled it.
    "other id": r"(?!.*(frame|slice|tile|patch|crop|view|fold|annotator|rater|reader))"
    r"((.+ )?(gu|uu|u)?id|id .+)",
    "label": r"(label|class|category|target)(id|idx|index|name)?s?",
    "possible label": r".*(labels?|class(es)?|categor(y|ies)|diagnos[ie]s|disease|species|breed)"
    r"(id|name)?s?|dx|tags?|choice|grade|level|findings?|attributeids",
    "object class": r"(class|label|category)(id|name)?|(cell|defect|object|damage)(type|class)"
    r"|organ",
    "run lengths": r"encodedpixels|.*rle(mask)?|encoding|annotation|segmentation|pixels|mask",
    "class name": r"(class|label|category)?names?",
    "class": r"class(es)?|labels?|category",
    "class number": r"(class|label)?(id|index|idx|number)",
    "pixel value": r"(pixel|class|label)?(value|id|index|number)s?",
    "colour": r"(colou?r|rgb|hex)(colou?r|rgb|hex|code|values?)*",
    **{c: f"(colou?r|rgb)?({c[0]}|{c})(value)?" for c in ("red", "green", "blue")},
}
"""For each kind of table column, a regex of its titles (lower case, without punctuation)."""

SEPARATORS = "\t;,|"
EMPTY_ROW = f' \n\xa0"{SEPARATORS}'
RECORDS_PEEKED, OBJECTS_PEEKED = 20, 1000
LONGEST_LINE = 20_000
UNLIMITED = 2**31 - 1
FORMULA = re.compile(r"^(?=\s*[=+@-])")
# 1.000 and 1,000 do not match, because they can mean one or a thousand.
NUMBER = re.compile(r"\+?([0-9]{1,15}([.,]0{1,2})?|[0-9](\.[0-9]*)?[eE]\+?[0-9]{1,2})")
# `None` must have its capital letter, because `none` is often a real class.
MISSING = re.compile(r"(?i:#?n/?a|n\.a\.|<na>|-?nan|null|nil|undefined)|None|\\N|\?+|-+|\.")


class Table:
    """A CSV-like or JSON Lines table. Iterating yields each row's line number and cells.

    The header is the first row near the top whose cells `is_header` accepts. Its separator is then
    used for all rows. Without a header, `titles` is empty and each row may have its own separator.
    """

    def __init__(
        self,
        path: Path,
        is_header: Callable[[list[str]], object] | None = None,
        longest_line: int = LONGEST_LINE,
    ) -> None:
        self.path = path
        is_json = path.suffix.lower() == ".jsonl"
        self._records = partial(_json_records if is_json else read_records, path, longest_line)
        self.separator: str | None = None
        self.titles: list[str] = []
        self.headings: list[str] = []
        """The header line and any lines above it. Iteration skips them, even if they recur."""
        top = self.first_records() if is_header else []
        for end, record in enumerate(top, 1):
            if is_header and is_header(cells := self.split(record)):
                self.headings, self.titles, self.separator = top[:end], cells, separator_of(record)
                break

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        split, headings = self.split, self.headings
        return ((line, split(text)) for line, text in self._records() if text not in headings)

    def first_records(self) -> list[str]:
        return [text for _, text in itertools.islice(self._records(), RECORDS_PEEKED)]

    def split(self, record: str) -> list[str]:
        """Split one row's text into cells. Subclasses override this to read looser formats."""
        return split_cells(record, self.separator)

    def error(self, line: int, problem: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {problem}")


def read_records(path: Path, longest_line: int = LONGEST_LINE) -> Iterator[tuple[int, str]]:
    """Yield each table row's line number and text. Skip empty rows and `# comments`.

    A row spans several lines if a quoted cell contains line breaks.
    """
    csv.field_size_limit(UNLIMITED)
    for number, text in (lines := read_lines(path, longest_line)):
        if text.startswith("# "):
            continue
        if '"' in text and text.count('"') % 2:
            text = _with_continuation_lines(text, lines, f"{path}, line {number}")
        if text[0] not in EMPTY_ROW or text.strip(EMPTY_ROW):
            yield number, text.rstrip("\n")


def read_lines(path: Path, longest_line: int = LONGEST_LINE) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, text in enumerate(iter(partial(file.readline, longest_line), ""), 1):
                if len(text) == longest_line or "\0" in text:
                    raise DataError(f"{path}, line {number}: this is no table. Save it as UTF-8.")
                yield number, text
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None


def _json_records(path: Path, longest_line: int) -> Iterator[tuple[int, str]]:
    """Yield a JSON Lines file as CSV rows. The header has the keys of the first few objects."""
    lines = read_lines(path, longest_line)
    objects = ((n, _json_object(text, f"{path}, line {n}")) for n, text in lines if text.strip())
    top = list(itertools.islice(objects, OBJECTS_PEEKED))
    keys: dict[str, object] = {key: key for _, row in top for key in row}
    for number, row in itertools.chain([(0, keys)] if keys else [], top, objects):
        cells = ("" if row.get(key) is None else str(row[key]) for key in keys)
        yield number, '"' + '","'.join(cell.replace('"', '""') for cell in cells) + '"'


def _json_object(text: str, where: str) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    raise DataError(f'{where}: this is not one JSON object, such as {{"file_name": "1.png"}}.')


def _with_continuation_lines(first: str, lines: Iterator[tuple[int, str]], where: str) -> str:
    """Join line `first` with the following `lines` until its unclosed quoted cell ends."""
    offered, kept = itertools.tee(itertools.chain([first], (line for _, line in lines)))
    # The table's separator is not known yet, so each possible separator ends a cell.
    as_commas = (re.sub(f"[{SEPARATORS}]", ",", line) for line in offered)
    reader = csv.reader(as_commas, skipinitialspace=True, strict=True)
    try:
        next(reader)
    except csv.Error:
        raise DataError(f"{where}: a quote is not closed. Close it, or remove it.") from None
    return "".join(itertools.islice(kept, reader.line_num))


def split_cells(record: str, separator: str | None = None) -> list[str]:
    """Split a row into unquoted, stripped cells. The separator is detected if not given."""
    separator = separator or separator_of(record) or " "
    if separator != " " and '"' not in record and "'" not in record:
        return [cell.strip() for cell in record.split(separator)]  # As below, but much faster.
    # With a wrongly guessed separator, a quoted line break may give several rows. They are joined.
    rows = csv.reader(io.StringIO(record.strip(" ")), delimiter=separator, skipinitialspace=True)
    cells = (cell.strip() for row in rows for cell in row)
    return [cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == "'" else cell for cell in cells]


def separator_of(record: str) -> str | None:
    """Detect a table row's separator: the first of `SEPARATORS` found outside quotes, or None."""
    outside_quotes = re.sub(r'"[^"]*"', "", record)
    return next((mark for mark in SEPARATORS if mark in outside_quotes), None)


def has_role(title: str, *roles: str) -> bool:
    """Whether a column title is in `COLUMN_ALIASES` for one of `roles`, such as "label"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", title).lower().strip()
    spellings = words, words.replace(" ", "")
    return any(re.fullmatch(COLUMN_ALIASES[role], each) for role in roles for each in spellings)


def find_column(titles: Sequence[str], *roles: str) -> int | None:
    """Return the index of the column titled like one of `roles` (tried in order), or None."""
    return next((i for role in roles for i, t in enumerate(titles) if has_role(t, role)), None)


def cell_at(row: Sequence[str], index: int) -> str:
    return row[index] if index < len(row) else ""


def whole_number(cell: str) -> int | None:
    """Return the integer in a table cell such as `3` or `3.0`, or None for anything else."""
    if not NUMBER.fullmatch(cell):
        return None
    number = float(cell.replace(",", "."))
    return int(number) if number.is_integer() else None


def is_missing(cell: str) -> bool:
    return MISSING.fullmatch(cell) is not None


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Encode a table as CSV bytes, quoting text and escaping any that looks like a formula."""
    table = io.StringIO()
    csv.writer(table, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [c if isinstance(c, int | float | None) else FORMULA.sub("'", str(c)) for c in row]
        for row in itertools.chain([header], rows)
    )
    return table.getvalue().encode(errors="backslashreplace")
