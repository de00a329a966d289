"""The context of a command: its arguments, its start time, and the sweep that it belongs to."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from seglab.core.files import as_json, atomic_write

AGREED = ".agreed.json"


@dataclass(frozen=True)
class CommandContext:
    """The facts about a command that are not in its config."""

    words: Sequence[str] = ()
    """The command line that starts the command again."""
    overrides: Mapping[str, str] = field(default_factory=dict)
    """The overrides by key, which identify a repeat of a run that began in format 1."""
    began: float = field(default_factory=time.time)
    sweep: Path | None = None
    """The sweep's folder, if the command is one of its jobs."""
    swept: Sequence[str] = ()
    """The keys that take several values in the sweep."""

    @classmethod
    def of(cls, words: Sequence[str]) -> CommandContext:
        """Return the context of a command that starts now, outside any sweep."""
        return cls(tuple(words), typed_values(words))

    def agreed(self, topic: Any, proposal: Any = None) -> Any:
        """Return the first value that any job of the sweep proposed for a topic, or None.

        This is how jobs share dataset statistics and step counts. Outside a sweep, the result is
        the proposal itself.
        """
        if self.sweep is None:
            return proposal
        key, path = json.dumps(topic, sort_keys=True, default=str), self.sweep / AGREED
        with filelock.FileLock(path.with_suffix(".lock")):
            known = json.loads(path.read_bytes()) if path.exists() else {}
            if key not in known and proposal is not None:
                known[key] = proposal
                with atomic_write(path) as file:
                    file.write(as_json(known))
        return known.get(key)


def typed_values(words: Iterable[str]) -> dict[str, str]:
    """Return the overrides among a command's words, by key."""
    pairs = (word.partition("=") for word in words if "=" in word or word.startswith("~"))
    return {key.lstrip("+~"): "removed" if key.startswith("~") else x for key, _, x in pairs}
