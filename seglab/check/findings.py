"""What a check finds: faults gathered under the action that mends them, and figures."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from seglab.autotune.choices import Choice
from seglab.check.statistics import SplitStatistics
from seglab.check.value_counts import Value, ValueCounts
from seglab.core.errors import Fault
from seglab.core.formatting import counted
from seglab.core.task_kinds import TaskName
from seglab.labels import LabelScheme
from seglab.splits.holdout import HoldoutSplit
from seglab.splits.splits import Splits

STORED_VALUES_KEPT = 1024

Severity = Literal["error", "warning"]


class Thumbnail(NamedTuple):
    """A small image as a data URI, and the line beneath it."""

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


@dataclass(frozen=True, kw_only=True, repr=False)
class CheckResult:
    """All the faults of a data set, and its figures."""

    root: str
    task: TaskName
    labels: LabelScheme
    findings: tuple[Finding, ...]
    splits: Mapping[str, SplitStatistics]
    stored: ValueCounts
    data: Splits
    overrides: tuple[str, ...] = ()
    """Where the classes are not given, or the layout is another: overrides to append."""
    choices: tuple[Choice, ...] = ()
    """What training would choose for the settings that are unset."""
    gallery: tuple[Thumbnail, ...] = ()
    division: HoldoutSplit | None = None
    """How val was held out, where the data has none."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "warning"]

    @property
    def ok(self) -> bool:
        """Whether the data set is fit to train on."""
        return not self.errors

    @property
    def class_weights(self) -> list[float]:
        """A value for `loss.class_weights`, from the training split."""
        return self.splits["train"].class_weights() if "train" in self.splits else []

    @property
    def verdict(self) -> str:
        """The outcome in one sentence."""
        samples = counted(sum(split.samples for split in self.splits.values()), "sample")
        if not self.findings:
            return f"No faults in {samples}."
        errors = counted(len(self.errors), "error")
        warnings = counted(len(self.warnings), "warning")
        return f"{errors} and {warnings} in {samples}."

    def stored_values(self) -> list[tuple[Value, int, int]]:
        """The commonest values or colours in the files, each with its pixels and its masks."""
        common = self.stored.pixels.most_common(STORED_VALUES_KEPT)
        ordered = common if self.stored.colours else sorted(common)
        return [(value, pixels, self.stored.masks[value]) for value, pixels in ordered]


def group(faults: Iterable[Fault], severity: Severity) -> list[Finding]:
    """One finding for each kind and fix. A fault that several splits report counts once."""
    groups: dict[tuple[str, str], list[Fault]] = {}
    for fault in dict.fromkeys(faults):
        groups.setdefault((fault.kind, fault.fix), []).append(fault)
    return [Finding(severity, *key, tuple(members)) for key, members in groups.items()]
