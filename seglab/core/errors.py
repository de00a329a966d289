"""Errors that are the user's to mend. The command line shows them without a traceback."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

FAULTS_SHOWN = 5


class SeglabError(Exception):
    """A failure whose message names the cause and the fix."""


class ConfigError(SeglabError, ValueError):
    """A key or value of the config that cannot work."""


class Interrupted(SeglabError):
    """A run was asked to stop, and has saved what it needs to continue."""


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong with a data set. Reports group faults by `kind` and `fix`."""

    kind: str
    file: str
    detail: str
    fix: str


class DataError(SeglabError):
    """Data that is missing, unreadable or wrongly labelled."""

    def __init__(self, message: str, faults: tuple[Fault, ...] = ()) -> None:
        super().__init__(message)
        self.faults = faults

    @property
    def is_unreadable(self) -> bool:
        """Whether this is only of damaged files, which `skip_unreadable` passes over."""
        return {fault.kind for fault in self.faults} == {"unreadable"}

    @classmethod
    def of(cls, *faults: Fault) -> DataError:
        """An error that lists the first few faults, then each distinct fix."""
        shown = faults[:FAULTS_SHOWN]
        lines = [f"{fault.file}: {fault.detail}" for fault in shown]
        if len(faults) > len(shown):
            lines.append(f"... and {len(faults) - len(shown)} more; `seglab check` lists them all.")
        lines.extend(dict.fromkeys(fault.fix for fault in shown))
        return cls("\n".join(lines), faults)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a misspelt one, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "It takes no options."
