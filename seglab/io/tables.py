"""Reads the lines of list files and tables, as editors and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from seglab.core.errors import DataError

FORMULA_STARTS = ("=", "+", "-", "@")


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """The content of a CSV file in which text stays text and numbers stay numbers.

    Text is quoted, and gets a leading apostrophe where a spreadsheet would run it as a formula.
    """
    table = io.StringIO()
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_inert, header))
    writer.writerows(map(_inert, row) for row in rows)
    return table.getvalue().encode(errors="backslashreplace")


def _inert(cell: object) -> object:
    if cell is None or isinstance(cell, int | float):
        return cell
    text = str(cell)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text


DELIMITERS = "\t;,|"
# Not 1.000 or 1,000, which may mean one or a thousand.
NUMBER = re.compile(r"\+?([0-9]{1,15}([.,]0{1,2})?|[0-9](\.[0-9]*)?[eE]\+?[0-9]{1,2})")
LONGEST_LINE = 20_000
# None only with its capital: as `none` it is more often a real class than a gap.
MISSING = re.compile(r"(?i:#?n/?a|n\.a\.|<na>|-?nan|null|nil|undefined)|None|\\N|\?+|-+|\.")


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number, but for empty rows and comments."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE), ""), 1):
                if len(line) == LONGEST_LINE or "\0" in line:
                    raise DataError(f"{path}, line {number}: this is no list. Save it as UTF-8.")
                if line.strip(' \t\n\xa0;,|"') and not line.startswith("# "):
                    yield number, line.rstrip("\n")
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None


def cells(line: str, delimiter: str) -> list[str]:
    """The fields of a row, without their quotes and padding."""
    if delimiter != " " and '"' not in line and "'" not in line:
        return [cell.strip() for cell in line.split(delimiter)]  # The same, several times faster.
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [_unquoted(cell.strip()) for cell in row]


def delimiter_of(line: str) -> str | None:
    """The separator that a row most likely uses, if it has any."""
    outside_quotes = re.sub(r'"[^"]*"', "", line)
    return next((mark for mark in DELIMITERS if mark in outside_quotes), None)


def whole_number(cell: str) -> int | None:
    """The number in a cell such as `3` or `3.0`; None for anything else."""
    if not NUMBER.fullmatch(cell):
        return None
    number = float(cell.replace(",", "."))
    return int(number) if number.is_integer() else None


def is_missing(cell: str) -> bool:
    """Whether a cell holds what programs and people write for no value, such as `NA`."""
    return MISSING.fullmatch(cell) is not None


def _unquoted(cell: str) -> str:
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == "'" else cell
