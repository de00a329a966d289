"""Interpret the text of class labels: several in one cell, likely mistakes, and spellings."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from unicodedata import normalize

from seglab.io.tables import is_missing, whole_number
from seglab.sources.storage import SYSTEM_FOLDER

SEPARATORS = "|;, "
"""What may separate the labels in a cell. Comma and space come last, since names contain them."""
BRACKETS = re.compile(r"\[(.*)\]|\{(.*)\}|\(\s*((?:['\"\d].*)?)\)")
QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"")
MOST_CLASSES = 1_000_000
REWRITTEN = re.compile(
    r"[-+]?\d([.,]\d*)?[eE][-+]\d+|#[A-Z/0]+[!?]|#{3,}"
    r"|\d\d?-(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
)


def split_labels(cell: str, separator: str | None) -> list[str]:
    """Split a table cell such as `cat|dog` or `['cat', 'dog']` into its separate labels."""
    if listed := BRACKETS.fullmatch(cell):
        cell = "".join(listed.groups(""))
        if quoted := QUOTED.findall(cell):
            return [single or double for single, double in quoted]
    words = list(filter(None, re.split(f"[{SEPARATORS}]", cell)))
    if (listed or separator) and all(whole_number(word) is not None for word in words):
        return words
    separator = "," if listed and "," in cell else separator
    return list(filter(None, map(str.strip, cell.split(separator) if separator else [cell])))


def find_combination(cells: Collection[str], separators: str = SEPARATORS) -> str | None:
    """Return a label that looks like several joined together, such as `cat|dog`, or None."""
    cells = [cell for cell in cells if not why_suspicious(cell)]
    for cell in filter(BRACKETS.fullmatch, cells):
        if len(split_labels(cell, None)) > 1:
            return cell
    for separator in (mark for mark in separators if any(mark in cell for cell in cells)):
        parts = {cell: frozenset(split_labels(cell, separator)) for cell in cells}
        sets = set(parts.values())
        # Names such as `fox` and `red fox` have at least as many distinct words as there are names.
        reuses_words = separator in "|;" or len(sets) > len(frozenset[str]().union(*sets))
        orders: dict[frozenset[str], list[str]] = {}
        for cell, words in parts.items():
            order = split_labels(cell, separator)
            is_reordered = orders.setdefault(words, order) != order
            occur_alone = [frozenset([word]) in sets for word in words]
            extends_another = any(occur_alone) or any(words - {word} in sets for word in words)
            is_combined = all(occur_alone) or is_reordered or (reuses_words and extends_another)
            if len(words) > 1 and is_combined:
                return cell
    return None


def why_suspicious(cell: str) -> str | None:
    if is_missing(cell) or re.fullmatch(r"-\d+([.,]0*)?", cell):
        return "looks like a missing value"
    if REWRITTEN.fullmatch(cell):
        return "looks rewritten by a spreadsheet, which may have lost its value"
    if re.search(r"[\x00-\x1f]", cell):
        return "contains a line break or another control character"
    return None


def class_number(cell: str) -> int | None:
    return None if why_suspicious(cell) else whole_number(cell)


def trusted_names(folders: Sequence[str], cells: Counter[str]) -> tuple[str, ...]:
    """Return the sorted class names among the folder names and the table labels (`cells`).

    Likely mistakes, such as `NaN`, are dropped. Of two spellings such as `Sea weed` and `sea_weed`,
    a folder's is kept, or else the commoner one.
    """
    names = [n for n in folders if not is_missing(n) and not SYSTEM_FOLDER.fullmatch(n)]
    names += [cell for cell, _ in cells.most_common() if not why_suspicious(cell)]
    return tuple(sorted({spelling_key(name): name for name in reversed(names)}.values()))


def without_outliers(numbers: Collection[int]) -> list[int]:
    """Return the sorted class indices, without outliers far above the rest, such as 255."""
    ordered = sorted(number for number in set(numbers) if number < MOST_CLASSES)
    for at in range((len(ordered) + 1) // 2, len(ordered)):
        if at and ordered[at] > 10 * ordered[at - 1] + 50:
            return ordered[:at]
    return ordered


def spelling_key(name: str) -> str:
    """Normalise a name so that `Sea weed` and `sea_weed` are equal."""
    folded = normalize("NFKC", name).casefold().strip().rstrip(".,;:")
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", folded)
