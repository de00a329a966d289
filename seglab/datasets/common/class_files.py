"""The files in which labelling tools name the values of their masks."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from seglab.core.errors import ConfigError, DataError, Fault
from seglab.io import tables
from seglab.labels import Colour
from seglab.sources.storage import Store

ColourSpec = tuple[int, int, int] | str
"""`[r, g, b]` or `#rrggbb`."""

Row = tuple[str, Colour]

HEX = re.compile(r"#?([0-9a-fA-F]{6})")
TRIPLE = re.compile(r"(?:rgb)?[(\[]?\s*(\d{1,3})[\s,;]+(\d{1,3})[\s,;]+(\d{1,3})\s*[)\]]?")
BRACKETED = re.compile(r"(?<![\"\w])(?:rgb)?[(\[][\d\s,;]+[)\]]")
NUMBER_LIKE = re.compile(r"[-+]?\d[\d.]*")
COLOUR_LIKE = re.compile(
    r"#\w{3,8}|(?=.*\d)[\da-fA-FO]{5,8}|(rgb)?[(\[]?(-?\d+[\s,;]+)+-?\d+[)\]]?"
)
CVAT_ROW = re.compile(r'"?(.+?):\s*(\d+(?:["\s]*[,;\t]["\s]*\d+){2})\s*:[^:]*(?::[^:]*)?')
CHANNEL_TITLES = ("r|red", "g|green", "b|blue")
FORMAT_HINT = "Write a header such as name,r,g,b and one class a row, with values of 0..255."


class Header(NamedTuple):
    """The columns that a header row names."""

    colour: list[int]
    name: int | None
    number: int | None


def parse_colour(spec: ColourSpec) -> Colour:
    """A colour from the config."""
    colour = _colour_in([spec] if isinstance(spec, str) else [str(value) for value in spec])
    if colour is None:
        raise ConfigError(f"{spec} is not a colour. Write [r,g,b] within 0..255, or '#rrggbb'.")
    return colour


def read_colour_table(path: Path) -> list[Row]:
    """Names and colours in the order of the rows, or of an id column if there is one."""
    if any(CVAT_ROW.fullmatch(line) for _, line in tables.lines(path)):
        return _read_labelmap(path)
    header: Header | None = None
    delimiter: str | None = None
    entries: list[tuple[int, Row]] = []
    above: list[tuple[int, str]] = []
    for number, line in tables.lines(path):
        row = _cells(line, delimiter)
        if titles := _header(row):
            header, delimiter = titles, tables.delimiter_of(line)
        elif entry := _entry(row, header, len(entries)):
            if not entries and header is None:
                _refuse_rows_among(above, len(row), path)
            entries.append(entry)
        elif entries or header:
            raise DataError(f"{path}, line {number}: '{line}' is not one colour. {FORMAT_HINT}")
        else:
            above.append((number, line))
    if not entries:
        raise DataError(f"{path} has no row that is clearly a name and a colour. {FORMAT_HINT}")
    return [row for _, row in sorted(entries, key=lambda entry: entry[0])]


def _read_labelmap(path: Path) -> list[Row]:
    """CVAT's rows of `name:r,g,b:parts:actions`."""
    rows = []
    for number, line in tables.lines(path):
        match = CVAT_ROW.fullmatch(line)
        if match and (colour := _colour_in(re.findall(r"\d+", match[2]))):
            rows.append((match[1].strip(), colour))
        elif not re.match(r'["\s]*(#|label\s*:\s*colou?r)', line, re.IGNORECASE):
            raise DataError(
                f"{path}, line {number}: '{line}' is not name:r,g,b:: with values of 0..255. "
                "If the line is a title, start it with '# '."
            )
    return rows


def _refuse_rows_among(titles: Sequence[tuple[int, str]], width: int, path: Path) -> None:
    """A faulty first row that passed for a title would move every class up by one."""
    for number, line in titles:
        row = _cells(line, None)
        # A separator inside the name may have hidden the one between the values.
        pieces = [
            piece.strip() for cell in row for piece in re.split(f"[{tables.DELIMITERS}]", cell)
        ]
        numbers = sum(bool(NUMBER_LIKE.fullmatch(piece)) for piece in pieces)
        in_columns = len(row) == width and tables.delimiter_of(line)
        if numbers >= (1 if in_columns else 2) or any(map(COLOUR_LIKE.fullmatch, row)):
            raise DataError(
                f"{path}, line {number}: '{line}' is not one colour. {FORMAT_HINT} "
                "If the line is a title, start it with '# '."
            )


def _cells(line: str, delimiter: str | None) -> list[str]:
    line = BRACKETED.sub(r'"\g<0>"', line)
    if delimiter := delimiter or tables.delimiter_of(line):
        return tables.cells(line, delimiter)
    return tables.cells(line.strip(), " ")


def _header(row: Sequence[str]) -> Header | None:
    titles = [re.sub(r"[\W_]+", " ", cell.lower()).strip() for cell in row]

    def column(*patterns: str) -> int | None:
        found = (i for p in patterns for i, title in enumerate(titles) if re.fullmatch(p, title))
        return next(found, None)

    channels = [column(rf"(colou?r |rgb )?({names})( value)?") for names in CHANNEL_TITLES]
    colour = [i for i in channels if i is not None]
    if len(colour) < 3:
        single = column(r"(colou?r|rgb|hex)( (colou?r|rgb|hex|code|values?))*")
        if single is None or len(row) < 2 or any(_colour_in([cell]) for cell in row):
            return None
        colour = [single]
    name = column(r"((class|label) ?)?names?", r"class(es)?|label|category")
    return Header(colour, name, column(r"((class|label) ?)?(id|index|idx|number)"))


def _entry(row: Sequence[str], header: Header | None, position: int) -> tuple[int, Row] | None:
    if header is None:
        numbers = [i for i, cell in enumerate(row) if tables.whole_number(cell) is not None]
        whole = [i for i, cell in enumerate(row) if i not in numbers and _colour_in([cell])]
        # A word such as `facade` is also six hex digits.
        whole = [i for i in whole if not row[i].isalpha()] or (whole if len(numbers) < 3 else [])
        header = Header(whole[-1:] or numbers, None, None)
    cell_at = dict(enumerate(row))
    colour = _colour_in([cell_at.get(i, "") for i in header.colour])
    number = (
        position if header.number is None else tables.whole_number(cell_at.get(header.number, ""))
    )
    if colour is None or number is None:
        return None
    if header.name is not None:
        name = cell_at.get(header.name, "")
    else:
        rest = (cell for i, cell in enumerate(row) if i not in header.colour)
        name = " ".join(cell for cell in rest if cell and not cell.isdigit())
    return number, (name or f"class {number}", colour)


def _colour_in(cells: Sequence[str]) -> Colour | None:
    """The colour that one cell, or three together, spell."""
    if len(cells) == 1:
        if match := HEX.fullmatch(cells[0]):
            cells = [str(value) for value in bytes.fromhex(match[1])]
        elif match := TRIPLE.fullmatch(cells[0]):
            cells = match.groups()
    values = [value for value in map(tables.whole_number, cells) if value is not None]
    if len(cells) != 3 or len(values) != 3 or max(values) > 255:
        return None
    return values[0], values[1], values[2]


LABELME_NAMES = "label_names.txt"
VALUE_TITLE = re.compile(r"(pixel|class|label)?[ _]?(value|id|index|number)s?", re.IGNORECASE)
NAME_TITLE = re.compile(r"(class|label|category)?[ _]?(name)?s?", re.IGNORECASE)


def read_names(path: Path) -> list[str]:
    """A name on each line."""
    return [line.strip() for _, line in tables.lines(path)]


def read_classes(path: Path) -> dict[int, str]:
    """The name of each value, from a table such as Roboflow's or from a name on each line."""
    lines = list(tables.lines(path))
    for at, (_, line) in enumerate(lines):
        delimiter = tables.delimiter_of(line) or ","
        titles = tables.cells(line, delimiter)
        values = [i for i, title in enumerate(titles) if VALUE_TITLE.fullmatch(title)]
        names = [i for i, title in enumerate(titles) if title and NAME_TITLE.fullmatch(title)]
        if values and names:
            rows = ((number, tables.cells(row, delimiter)) for number, row in lines[at + 1 :])
            return _table(path, rows, len(titles), values[0], names[0])
    if path.suffix.lower() != ".txt" or any(re.match(r"\d+[\s,;:]", line) for _, line in lines):
        raise DataError(f"{path} needs the header Pixel Value,Class, or only a name on each line.")
    return dict(enumerate(line.strip() for _, line in lines))


def _table(
    path: Path, rows: Iterable[tuple[int, list[str]]], width: int, value_at: int, name_at: int
) -> dict[int, str]:
    names: dict[int, str] = {}
    for number, row in rows:
        cells = row + [""] * width
        value, name = tables.whole_number(cells[value_at]), cells[name_at]
        if value is None or value in names or value >= 2**16 or not name or any(row[width:]):
            shown = ",".join(row)
            raise DataError(f"{path}, line {number}: '{shown}' is not a new value and one name.")
        names[value] = name
    return dict(sorted(names.items()))


def renumbered_masks(store: Store, masks: Iterable[str]) -> list[Fault]:
    """labelme numbers the classes anew in each folder that it exports."""
    meanings: dict[int, str] = {}
    fix = "Read them by name: use dataset=labelme, with dataset.root alone."
    for mask in masks:
        if not mask.endswith("/label.png"):
            break
        file = store.path(mask).with_name(LABELME_NAMES)
        for value, name in enumerate(read_names(file) if file.is_file() else ()):
            if (other := meanings.setdefault(value, name)) != name:
                detail = f"calls value {value} '{name}', but another folder calls it '{other}'"
                return [Fault("classes numbered anew", str(file), detail, fix)]
    return []
