"""Telling a regular expression that is quick on any file name from one that might never end."""

from __future__ import annotations

import re
from typing import Any

LONGEST_PATTERN = 200
MOST_REPEATS = 4
MOST_CHOICES = 6
TOKEN = re.compile(
    r"""
    (?P<reference>\\[1-9]|\(\?P=|\(\?\()
    |(?P<open>\((?:\?(?:[:=!]|<[=!]|P<\w+>|i:|(?=i\))))?(?!\?))
    |(?P<unusual>\(|\$\{)
    |(?P<close>\))
    |(?P<count>\{\d+\}[?+]?)
    |(?P<repeat>(?:[*+]|\{\d*,\d*\})[?+]?)
    |(?P<choice>\?[?+]?|\|)
    |\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.
    """,
    re.VERBOSE | re.DOTALL,
)


def pattern_fault(pattern: Any) -> str | None:
    """Why matching might take very long, as the rest of a sentence; None if it cannot."""
    if not isinstance(pattern, str) or len(pattern) > LONGEST_PATTERN:
        return f"is not text of at most {LONGEST_PATTERN} characters"
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return "is not a regular expression"
    kinds = [token.lastgroup for token in TOKEN.finditer(pattern)]
    if "reference" in kinds or "unusual" in kinds:
        return "has a back-reference, a comment, `${` or a flag other than (?i)"
    if _repeats_a_choice(kinds):
        return "repeats a group that holds a quantifier or a choice"
    if kinds.count("repeat") > MOST_REPEATS or kinds.count("choice") > MOST_CHOICES:
        return f"has more than {MOST_REPEATS} repeats, or more than {MOST_CHOICES} of ? and |"
    return None


def _repeats_a_choice(kinds: list[str | None]) -> bool:
    starts = []
    for index, kind in enumerate(kinds):
        if kind == "open":
            starts.append(index)
        elif kind == "close":
            inside, following = kinds[starts.pop() : index], kinds[index + 1 : index + 2]
            if {"count", "repeat"} & set(following) and {"count", "repeat", "choice"} & set(inside):
                return True
    return False
