"""Tables that are safe to open in a spreadsheet program."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence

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
