"""Errors that the user can fix. The command line shows them without a traceback."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

FAULTS_SHOWN = 5


class SeglabError(Exception):
    """A failure whose message names the cause and the fix."""


class ConfigError(SeglabError, ValueError):
    """An invalid key or value in the config."""


class Interrupted(SeglabError):
    """A run was asked to stop, and has saved what it needs to continue."""


@dataclass(frozen=True)
class Fault:
    """One problem with a dataset file. Reports group faults by `kind` and `fix`."""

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
        """Whether every fault is a damaged file, which `dataset.skip_unreadable` may skip."""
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
    """Return a sentence that suggests the closest known name, or lists them all."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "It takes no options."
