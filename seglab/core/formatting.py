"""Numbers and names as messages write them."""

import re
from collections.abc import Iterable
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

PLAIN_TEXT = re.compile(
    r"(?!(?i:true|false|null|inf|nan)$)(\.|0|[1-9]\d*|(?![\d_]+$)[A-Za-z_*][\w./*-]*)", re.A
)


def as_override(key: str, value: object) -> str:
    """An option of the data set, as it is typed."""
    return f"dataset.{key}={spelt(value)}"


def spelt(value: object) -> str:
    """A value in Hydra's grammar. A shell needs it quoted again."""
    if isinstance(value, tuple | list):
        return f"[{','.join(map(spelt, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{spelt(item)}' for key, item in value.items())}}}"
    value = value.as_posix() if isinstance(value, Path) else value
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # A file's name is no interpolation.
    return value if PLAIN_TEXT.fullmatch(value) else QuotedString(text, Quote.double).with_quotes()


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
