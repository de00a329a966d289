"""Faults of one kind, gathered under the action that mends them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from seglab.errors import Fault

Severity = Literal["error", "warning"]


class Thumbnail(NamedTuple):
    """A small picture as a data URI, and the line beneath it."""

    uri: str
    caption: str


@dataclass(frozen=True)
class Finding:
    """An error stops training or spoils its result. A warning deserves a look."""

    severity: Severity
    kind: str
    fix: str
    faults: tuple[Fault, ...]
    thumbnails: tuple[Thumbnail, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The finding in plain types, with every file."""
        files = [{"file": fault.file, "detail": fault.detail} for fault in self.faults]
        return {"severity": self.severity, "kind": self.kind, "fix": self.fix, "files": files}


def group(faults: Iterable[Fault], severity: Severity) -> list[Finding]:
    """One finding for each kind and fix. A fault that several splits report counts once."""
    groups: dict[tuple[str, str], list[Fault]] = {}
    for fault in dict.fromkeys(faults):
        groups.setdefault((fault.kind, fault.fix), []).append(fault)
    return [Finding(severity, *key, tuple(members)) for key, members in groups.items()]
