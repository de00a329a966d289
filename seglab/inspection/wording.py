"""Numbers and names as the reports write them."""

from __future__ import annotations

from collections.abc import Iterable


def percent(share: float) -> str:
    """A share, which reads as nothing only if it is nothing."""
    return "-" if not share else "<0.01%" if share < 1e-4 else f"{share:.2%}"


def as_list(numbers: Iterable[float]) -> str:
    """Numbers as the value of an override."""
    return f"[{','.join(f'{number:g}' for number in numbers)}]"


def printable(text: str) -> str:
    """A user's text with control characters and undecodable bytes spelt out."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
