"""How a command was started: its words, its time, and the sweep that it is a job of."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from seglab.core.files import as_json, whole_file

AGREED = ".agreed.json"


@dataclass(frozen=True)
class CommandContext:
    """What a config does not say about a command."""

    words: Sequence[str] = ()
    """They would start it again."""
    typed: Mapping[str, str] = field(default_factory=dict)
    """The overrides, by key."""
    began: float = field(default_factory=time.time)
    sweep: Path | None = None
    swept: Sequence[str] = ()

    @classmethod
    def of(cls, words: Sequence[str]) -> CommandContext:
        """A lone command that starts now."""
        return cls(tuple(words), typed_values(words))

    def agreed(self, topic: Any, proposal: Any = None) -> Any:
        """What the first job of the sweep to propose something on this topic proposed."""
        if self.sweep is None:
            return proposal
        key, path = json.dumps(topic, sort_keys=True, default=str), self.sweep / AGREED
        with filelock.FileLock(path.with_suffix(".lock")):
            known = json.loads(path.read_bytes()) if path.exists() else {}
            if key not in known and proposal is not None:
                known[key] = proposal
                with whole_file(path) as file:
                    file.write(as_json(known))
        return known.get(key)


def typed_values(words: Iterable[str]) -> dict[str, str]:
    """The overrides among a command's words, by key."""
    pairs = (word.partition("=") for word in words if "=" in word or word.startswith("~"))
    return {key.lstrip("+~"): "removed" if key.startswith("~") else x for key, _, x in pairs}
