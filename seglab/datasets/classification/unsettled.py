"""Data that cannot be read until an option is given, and how such options are typed."""

import shlex
from collections.abc import Callable, Mapping

from seglab.core.errors import DataError, Fault
from seglab.core.formatting import as_override

Setting = bool | str | tuple[str, ...]
Options = dict[str, Setting]


class AmbiguousDatasetError(DataError):
    """`likely` holds the options that would settle it, where the data makes them clear."""

    def __init__(self, message: str, likely: Mapping[str, Setting] | None = None) -> None:
        super().__init__(message)
        self.likely = dict(likely or {})


class Advised(DataError):
    """Its `overrides` have been tried, and read the data when they are added to the command."""

    def __init__(self, message: str, options: Mapping[str, Setting]) -> None:
        line = as_overrides(options)
        detail, _, more = message.partition("\n")
        fix = f"{more}\nStart from: {line}".lstrip()
        super().__init__(f"{detail}\n{fix}", (Fault("labels not read", "dataset", detail, fix),))
        self.options, self.overrides = options, tuple(shlex.split(line))


def advised(error: DataError, attempt: Callable[[Options], Options]) -> DataError:
    """Follow an error's likely options, and those of the errors behind it, until the data is read.

    `attempt` reads the data with more options, and returns any that would read it better.
    """
    options, messages = Options(), [str(error)]
    while isinstance(error, AmbiguousDatasetError) and error.likely.keys() - options.keys():
        options |= error.likely
        try:
            return Advised("\n".join(messages), options | attempt(options))
        except DataError as further:
            error = further
            messages.append(str(further))
    return DataError("\n".join(messages)) if options else error


def as_overrides(options: Mapping[str, Setting]) -> str:
    """The data set's options as words for a shell."""
    return shlex.join(as_override(key, value) for key, value in options.items())
