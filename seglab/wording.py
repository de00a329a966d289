"""Numbers and names as messages write them."""

from collections.abc import Iterable


def counted(number: int, noun: str) -> str:
    """Such as `1 error`, `2 errors` and `3 classes`."""
    ending = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{ending}"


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
