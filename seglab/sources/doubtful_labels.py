"""Labels that are more likely slips than classes."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

from seglab.sources import text
from seglab.sources.storage import SYSTEM_FOLDER

DOUBTFUL, OF_THE_DISK = "doubtful label", "system folder"
MOST_CLASSES = 1_000_000
NEGATIVE = re.compile(r"-\d+([.,]0*)?")
REWRITTEN = re.compile(
    r"[-+]?\d([.,]\d*)?[eE][-+]\d+|#[A-Z/0]+[!?]|#{3,}"
    r"|\d\d?-(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
)


def doubt_about(cell: str) -> str | None:
    """Why a list's label is no class, whatever the others are."""
    if text.is_missing(cell) or NEGATIVE.fullmatch(cell):
        return "looks like a missing value"
    if REWRITTEN.fullmatch(cell):
        return "looks rewritten by a spreadsheet, which may have lost its value"
    return None


def respelling_of(name: str) -> str:
    """What is doubtful about a label that is nearly this class's name."""
    return f"differs from the class '{name}' only in case or spacing"


def spelling_key(name: str) -> str:
    """What `Sea weed` and `sea_weed` have in common."""
    folded = unicodedata.normalize("NFC", name).casefold().strip()
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", folded)


def sound_names(folders: Sequence[str], cells: Counter[str]) -> tuple[str, ...]:
    """The names that raise no doubt, sorted. Of two spellings, the commoner stays."""
    names = [n for n in folders if not text.is_missing(n) and not SYSTEM_FOLDER.fullmatch(n)]
    names += [cell for cell, _ in cells.most_common() if not doubt_about(cell)]
    return tuple(sorted({spelling_key(name): name for name in reversed(names)}.values()))


def sound_numbers(numbers: Collection[int]) -> list[int]:
    """Class numbers, without a few that lie far above the rest, such as 255 or 999999."""
    ordered = sorted(number for number in set(numbers) if number < MOST_CLASSES)
    for at in range((len(ordered) + 1) // 2, len(ordered)):
        if at and ordered[at] > 10 * ordered[at - 1] + 50:
            return ordered[:at]
    return ordered
