"""Number types that carry their valid range, for the options of configurable classes.

The config builder checks an option annotated with one of these, such as `lr: Positive` or
`sizes: tuple[PositiveInt, ...] | None`. The range applies to every number in the value.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Annotated, Any, get_args, get_type_hints

from seglab.core.errors import ConfigError


@dataclass(frozen=True)
class Range:
    """The finite numbers from `low` to `high`. Use it as in `Annotated[int, Range(1, 255)]`."""

    low: float
    high: float = math.inf
    exclude_low: bool = False
    exclude_high: bool = False

    def __contains__(self, value: Any) -> bool:
        above = value > self.low if self.exclude_low else value >= self.low
        below = value < self.high if self.exclude_high else value <= self.high
        return bool(above and below and value != math.inf)

    def __str__(self) -> str:
        lower = f"{'above' if self.exclude_low else 'of at least'} {self.low}"
        if self.high == math.inf:
            return lower
        return f"{lower} and {'below' if self.exclude_high else 'at most'} {self.high}"

    def check(self, key: str, value: Any) -> None:
        if any(number not in self for number in _numbers_in(value)):
            shown = list(value) if isinstance(value, tuple) else value
            subject = "it" if isinstance(value, Real) else "each value"
            raise ConfigError(f"{key}={shown} is not valid: {subject} should be a number {self}.")


Positive = Annotated[float, Range(0, exclude_low=True)]
NonNegative = Annotated[float, Range(0)]
PositiveInt = Annotated[int, Range(1)]
NonNegativeInt = Annotated[int, Range(0)]
Probability = Annotated[float, Range(0, 1)]


@cache
def option_ranges(annotated: Callable[..., Any]) -> dict[str, Range]:
    """Return the `Range` annotations of a dataclass's fields or a function's parameters."""
    hints = get_type_hints(annotated, include_extras=True)
    return {name: valid for name, hint in hints.items() for valid in _ranges_in(hint)}


def check_fields(instance: Any) -> None:
    """Raise ConfigError if a field of a dataclass instance is outside its annotated `Range`.

    Objects built from a config are checked automatically. Call this in classes that are also
    constructed directly.
    """
    for name, valid in option_ranges(instance.__class__).items():
        valid.check(name, getattr(instance, name))


def _ranges_in(annotation: Any) -> Iterator[Range]:
    if isinstance(annotation, Range):
        yield annotation
    for argument in get_args(annotation):
        yield from _ranges_in(argument)


def _numbers_in(value: Any) -> Iterator[Any]:
    if isinstance(value, Real):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers_in(item)
