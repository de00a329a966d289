"""Read the files in which labelling tools give the class name of each mask colour or value."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from seglab.core.errors import ConfigError, DataError, Fault
from seglab.io.tables import SEPARATORS, Table, cell_at, find_column, read_records, whole_number
from seglab.labels import Colour
from seglab.sources.storage import Store

ColourSpec = tuple[int, int, int] | str
"""A colour as the config writes it: `[r, g, b]` or `#rrggbb`."""

Row = tuple[str, Colour]

LABELME_NAMES = "label_names.txt"
HEX = re.compile(r"#?([0-9a-fA-F]{6})")
TRIPLE = re.compile(r"(?:rgb)?[(\[]?\s*(\d{1,3})[\s,;]+(\d{1,3})[\s,;]+(\d{1,3})\s*[)\]]?")
BRACKETED = re.compile(r"(?<![\"\w])(?:rgb)?[(\[][\d\s,;]+[)\]]")
LIKE_A_COLOUR = re.compile(rf"\d\D+\d|\d{{5}}|#\w|[{SEPARATORS}] *\d+ *([{SEPARATORS}]|$)")
"""Matches a line that looks like a malformed colour row, but not a caption such as `Table 1`."""
LIKE_A_TITLE = re.compile(r"(?i)(.* )?(classes|categories|names|(class|label).?names?)|labels|.*:")
CVAT_ROW = re.compile(r'"?(.+?):\s*(\d+(?:["\s]*[,;\t]["\s]*\d+){2})\s*:[^:]*(?::[^:]*)?')
FORMAT_HINT = "Write a header such as name,r,g,b and one class a row, with values of 0..255."
TITLE_HINT = "If the line is a title, start it with '# '."


def parse_colour(spec: ColourSpec) -> Colour:
    colour = _colour_in([spec] if isinstance(spec, str) else [str(value) for value in spec])
    if colour is None:
        raise ConfigError(f"{spec} is not a colour. Write [r,g,b] within 0..255, or '#rrggbb'.")
    return colour


class _ColourTable(Table):
    """A table in which a colour such as `(1, 2, 3)` is one cell even without quotes."""

    def split(self, record: str) -> list[str]:
        return super().split(BRACKETED.sub(r'"\g<0>"', record))


def read_colour_table(path: Path) -> list[Row]:
    """Read (class name, RGB colour) pairs from a file, sorted by its id column if it has one."""
    records = dict(read_records(path))
    if any(map(CVAT_ROW.fullmatch, records.values())):
        return _read_cvat_labelmap(path)
    table = _ColourTable(path, _colour_columns)
    if any(_colour_row(table.split(text), [], 0) for text in table.headings[:-1]):
        raise DataError(f"{path} has a colour above its header. Move the header to the top.")
    rows: list[tuple[int, Row]] = []
    for line, cells in table:
        if row := _colour_row(cells, table.titles, len(rows)):
            rows.append(row)
        # A faulty first row that was skipped as a title would shift every class index.
        elif rows or table.titles or LIKE_A_COLOUR.search(records[line]):
            problem = f"'{records[line]}' is not one colour."
            raise table.error(line, f"{problem} {FORMAT_HINT} {TITLE_HINT}")
    if not rows:
        raise DataError(f"{path} has no row that is clearly a name and a colour. {FORMAT_HINT}")
    return [row for _, row in sorted(rows, key=lambda numbered: numbered[0])]


def _read_cvat_labelmap(path: Path) -> list[Row]:
    """Read (class name, RGB colour) pairs from CVAT's lines of `name:r,g,b:parts:actions`."""
    rows = []
    for line, text in read_records(path):
        match = CVAT_ROW.fullmatch(text)
        if match and (colour := _colour_in(re.findall(r"\d+", match[2]))):
            rows.append((match[1].strip(), colour))
        elif not re.match(r'["\s]*(#|label\s*:\s*colou?r)', text, re.IGNORECASE):
            problem = f"'{text}' is not name:r,g,b:: with values of 0..255."
            raise DataError(f"{path}, line {line}: {problem} {TITLE_HINT}")
    return rows


def _colour_columns(titles: Sequence[str]) -> list[int]:
    """Return the indices of the columns titled r, g and b, or else of a `colour` column, or []."""
    channels = [i for c in ("red", "green", "blue") if (i := find_column(titles, c)) is not None]
    if len(channels) == 3:
        return channels
    single = find_column(titles, "colour")
    is_row = len(titles) < 2 or any(_colour_in([title]) for title in titles)
    return [] if single is None or is_row else [single]


def _colour_row(cells: list[str], titles: list[str], position: int) -> tuple[int, Row] | None:
    """Parse a table row into (class id, (class name, RGB colour)). Return None if it is invalid."""
    columns = _colour_columns(titles)
    if not columns:
        numbers = [i for i, cell in enumerate(cells) if whole_number(cell) is not None]
        single = [i for i, cell in enumerate(cells) if i not in numbers and _colour_in([cell])]
        # A word such as `facade` is also six hex digits, so it counts only if nothing else does.
        clear = [i for i in single if not cells[i].isalpha()]
        columns = clear[-1:] or (numbers if len(numbers) >= 3 else single[-1:])
    colour = _colour_in([cell_at(cells, i) for i in columns])
    id_at, name_at = find_column(titles, "class number"), find_column(titles, "class name", "class")
    number = position if id_at is None else whole_number(cell_at(cells, id_at))
    if colour is None or number is None:
        return None
    words = (c for i, c in enumerate(cells) if i not in columns and c and not c.isdigit())
    name = " ".join(words) if name_at is None else cell_at(cells, name_at)
    return number, (name or f"class {number}", colour)


def _colour_in(cells: Sequence[str]) -> Colour | None:
    """Parse an RGB colour from one cell (hex or `r,g,b`) or three cells. Return None if invalid."""
    if len(cells) == 1:
        if match := HEX.fullmatch(cells[0]):
            cells = [str(value) for value in bytes.fromhex(match[1])]
        elif match := TRIPLE.fullmatch(cells[0]):
            cells = match.groups()
    values = [value for value in map(whole_number, cells) if value is not None]
    if len(cells) != 3 or len(values) != 3 or max(values) > 255:
        return None
    return values[0], values[1], values[2]


def read_names(path: Path) -> list[str]:
    names = [text.strip() for _, text in read_records(path)]
    if names and LIKE_A_TITLE.fullmatch(names[0]):  # As class 0, it would shift every class index.
        raise DataError(f"{path}: '{names[0]}' does not look like a class. {TITLE_HINT}")
    return names


def read_classes(path: Path) -> dict[int, str]:
    """Read Roboflow's table `Pixel Value,Class`, or a text file of names for the values from 0."""
    table = Table(path, _value_and_name_columns)
    if not (columns := _value_and_name_columns(table.titles)):
        lines = read_names(path)
        if path.suffix.lower() != ".txt" or any(re.match(r"\d+[\s,;:]", text) for text in lines):
            raise DataError(f"{path} needs the header Pixel Value,Class, or one name on each line.")
        return dict(enumerate(lines))
    names: dict[int, str] = {}
    for line, cells in table:
        value, name = whole_number(cell_at(cells, columns[0])), cell_at(cells, columns[1])
        is_too_long = any(cells[len(table.titles) :])
        if value is None or value in names or value >= 2**16 or not name or is_too_long:
            raise table.error(line, f"'{','.join(cells)}' is not a new value and one name.")
        names[value] = name
    return dict(sorted(names.items()))


def _value_and_name_columns(titles: Sequence[str]) -> tuple[int, int] | None:
    value = find_column(titles, "pixel value")
    names = (find_column(titles, role) for role in ("class name", "class"))
    name = min((at for at in names if at is not None), default=None)
    return None if value is None or name is None else (value, name)


def renumbered_masks(store: Store, masks: Iterable[str]) -> list[Fault]:
    """Return an error if labelme's exported folders use the same value for different classes."""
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
