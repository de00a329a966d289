"""An objection to one value of a checkpoint, and the checks that every section shares."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from seglab.config.build import TARGET
from seglab.core.errors import ConfigError

Key = tuple[Any, ...]
Bounds = Mapping[str, tuple[float, float]]
"""By option: the least and the most that each of its numbers may be."""

LONGEST_QUOTE = 80


class Violation(NamedTuple):
    """Why the value at `key` needs trust. The reason continues a sentence that the key starts."""

    key: Key
    reason: str
    joint: bool = False
    """It arises from several values together, of which the user may have typed some."""

    def refuse(self) -> NoReturn:
        """Raise it as the error that the user sees."""
        raise ConfigError(
            f"The checkpoint's {dotted(self.key)} {self.reason}.\n"
            "If the checkpoint is your own, or you trust its author, add trust=true to allow that."
        )


def quote(value: Any) -> str:
    """A stranger's value as a short line with no control characters."""
    text = repr(value)
    return text if len(text) <= LONGEST_QUOTE else f"{text[:LONGEST_QUOTE]}..."


def dotted(key: Key) -> str:
    """A key as an override would spell it."""
    return ".".join(quote(part).strip("'") for part in key)


def numbers(value: Any) -> list[float]:
    """The numbers that a value would be converted to, with NaN for what is no number."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [number for item in value for number in numbers(item)]
    try:
        return [] if value is None else [float(value)]
    except (ValueError, TypeError, OverflowError):
        return [math.nan]


def out_of_bounds(options: Mapping[str, Any], bounds: Bounds, key: Key) -> Iterator[Violation]:
    """The options that hold anything but numbers within their bounds."""
    for name, (least, most) in bounds.items():
        if not all(least <= number <= most for number in numbers(options.get(name))):
            reason = f"is {quote(options[name])}, and the limits are {least:,} to {most:,}"
            yield Violation((*key, name), reason)


def unknown(options: Mapping[str, Any], known: Collection[str], key: Key) -> Iterator[Violation]:
    """The options that are set, and are not among the known ones."""
    for name, value in options.items():
        if name not in known and value is not None:
            yield Violation((*key, name), "is not an option that a checkpoint may set")


def nested_targets(options: Mapping[Any, Any], key: Key) -> Iterator[Violation]:
    """Each `_target_` inside the options. Their own, beside them, is for the caller to judge."""
    for name, value in options.items():
        if isinstance(value, list | tuple):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            if TARGET in value:
                yield wrong_kind(value, (*key, name), "a plain value")
            yield from nested_targets(value, (*key, name))


def wrong_kind(node: Mapping[str, Any], key: Key, wanted: str) -> Violation:
    """The objection to a `_target_` that does not belong in its place."""
    reason = f"asks to import and run {quote(node.get(TARGET))} in place of {wanted}"
    return Violation((*key, TARGET), reason)
