"""Writing values as overrides that Hydra reads back unchanged."""

import re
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
