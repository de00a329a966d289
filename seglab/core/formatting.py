"""Formatting numbers, names and overrides for messages."""

import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

PLAIN_TEXT = re.compile(
    r"(?!(?i:true|false|null|inf|nan)$)(\.|0|[1-9]\d*|(?![\d_]+$)[A-Za-z_*][\w./*-]*)", re.A
)


def dataset_override(key: str, value: object) -> str:
    return f"dataset.{key}={override_value(value)}"


def override_value(value: object) -> str:
    """Format a value as the right side of a Hydra `key=value` override, without shell quotes."""
    if isinstance(value, tuple | list):
        return f"[{','.join(map(override_value, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{override_value(item)}' for key, item in value.items())}}}"
    value = value.as_posix() if isinstance(value, Path) else value
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if PLAIN_TEXT.fullmatch(value):
        return value
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # A file name is never an interpolation.
    # Hydra treats backslashes as escapes only directly before a quote.
    text = re.sub(r'(\\*)("|\Z)', lambda found: found[1] * 2 + (found[2] and '\\"'), text)
    return f'"{text}"'


def for_shell(*words: str) -> str:
    """Quote and join command-line words, ready to paste into a POSIX shell or Windows' cmd.exe.

    To store a command that will be parsed again, use `shlex.join`, which is the same everywhere.
    """
    if sys.platform != "win32":
        return shlex.join(words)
    # cmd.exe expands %NAME% even in quotes, so each % is escaped outside of them.
    return " ".join("^%".join(map(_for_cmd, word.split("%"))) for word in words)


def _for_cmd(text: str) -> str:
    if re.fullmatch(r"[\w@+=:./-]+", text):
        return text
    # Backslashes are escapes only before a quote. Doubling a quote keeps cmd.exe inside the quotes.
    return '"' + re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", text) + '"'


def counted(number: int, noun: str) -> str:
    """Format a number with its noun, such as `1 error`, `2 errors` or `3 classes`."""
    ending = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{ending}"


def percent(share: float) -> str:
    """Format a fraction as a percentage. Zero is `-`, and a tiny fraction is `<0.01%`."""
    return "-" if not share else "<0.01%" if share < 1e-4 else f"{share:.2%}"


def as_list(numbers: Iterable[float]) -> str:
    """Format numbers as a list for a Hydra command-line override, such as `[0.5,2]`."""
    return f"[{','.join(f'{number:g}' for number in numbers)}]"


def printable(text: str) -> str:
    """Replace control characters and undecodable bytes in a text with escape sequences."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
