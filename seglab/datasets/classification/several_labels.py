"""Cells that hold several classes: `rust scab`, `rust|scab` or `['rust', 'scab']`."""

import re
from collections.abc import Collection, Container

from seglab.io import tables

SEPARATORS = "|;, "
"""In the order in which they are tried, since names may hold spaces and even commas."""
BRACKETS = re.compile(r"\[(.*)\]|\{(.*)\}|\(\s*((?:['\"\d].*)?)\)")
QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")
BETWEEN_NUMBERS = re.compile(rf"[{SEPARATORS}]+")


def parts_of(cell: str, separator: str | None) -> list[str]:
    """The labels in a cell. A list in brackets, as Python writes it, needs no separator."""
    if listed := BRACKETS.fullmatch(cell):
        cell = "".join(listed.groups(""))
        if quoted := QUOTED.findall(cell):
            return [single or double for single, double in quoted]
        separator = "," if "," in cell else " " if _are_numbers(cell) else separator
    if separator and _are_numbers(cell):
        return list(filter(None, BETWEEN_NUMBERS.split(cell)))
    parts = cell.split(separator) if separator else [cell]
    return [part.strip() for part in parts if part.strip()]


def known_parts(cell: str, classes: Container[str]) -> list[str]:
    """The labels in a cell, parted in the way that leaves the fewest unknown."""
    if cell in classes:
        return [cell]
    ways = (parts_of(cell, separator) for separator in SEPARATORS)
    return min(ways, key=lambda parts: sum(len(part) for part in parts if part not in classes))


def separator_of(cells: Collection[str], has_row_for_each: bool) -> str | None:
    """What parts the labels of a multi-label table, if anything does."""
    used = next((mark for mark in SEPARATORS if any(mark in cell for cell in cells)), None)
    if used and has_row_for_each and not _combination(cells, used):
        return None
    return used


def combination_among(cells: Collection[str]) -> str | None:
    """A cell that is evidently several labels, given what the other cells are."""
    listed = (c for c in cells if BRACKETS.fullmatch(c) and len(parts_of(c, None)) > 1)
    found = (_combination(cells, mark) for mark in SEPARATORS)
    return next(listed, None) or next(filter(None, found), None)


def _combination(cells: Collection[str], separator: str) -> str | None:
    """`sea weed` is one name, but not beside `sea` and `weed`, or beside `weed sea`."""
    if not any(separator in cell for cell in cells):
        return None
    parts = {cell: frozenset(parts_of(cell, separator)) for cell in cells}
    sets, words = set(parts.values()), frozenset[str]().union(*parts.values())
    orders: dict[frozenset[str], list[str]] = {}
    # Names such as `fox` and `red fox` have more words than there are names.
    are_mixed = separator in "|;" or len(sets) > len(words)
    for cell, own in parts.items():
        if len(own) < 2:
            continue
        order = parts_of(cell, separator)
        alone = [frozenset([part]) in sets for part in own]
        extends = any(alone) or any(own - {part} in sets for part in own)
        if all(alone) or orders.setdefault(own, order) != order or (are_mixed and extends):
            return cell
    return None


def _are_numbers(cell: str) -> bool:
    parts = filter(None, BETWEEN_NUMBERS.split(cell))
    return all(tables.whole_number(part) is not None for part in parts)
