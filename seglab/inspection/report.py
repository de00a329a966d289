"""The result of a check: as an object, and as text, JSON and a web page."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from seglab.files import Output
from seglab.inspection.findings import Finding, Thumbnail
from seglab.inspection.report_page import as_fragment, as_page
from seglab.inspection.report_text import as_text
from seglab.inspection.statistics import SplitStatistics
from seglab.inspection.value_counts import Value, ValueCounts
from seglab.labels import LabelScheme
from seglab.sample import TaskName
from seglab.sources.territory import keep_out_of_data
from seglab.splits.division import TABLE, Division
from seglab.splits.splits import Splits
from seglab.wording import counted

STORED_VALUES_KEPT = 1024


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """All the faults of a data set, and its figures. Jupyter displays it."""

    root: str
    task: TaskName
    labels: LabelScheme
    findings: tuple[Finding, ...]
    splits: Mapping[str, SplitStatistics]
    stored: ValueCounts
    data: Splits
    overrides: tuple[str, ...] = ()
    """Where the classes are not given: overrides to start from."""
    gallery: tuple[Thumbnail, ...] = ()
    division: Division | None = None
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
        errors, warnings = (
            counted(len(self.errors), "error"),
            counted(len(self.warnings), "warning"),
        )
        return f"{errors} and {warnings} in {samples}."

    def stored_values(self) -> list[tuple[Value, int, int]]:
        """The commonest values or colours in the files, each with its pixels and its masks."""
        common = self.stored.pixels.most_common(STORED_VALUES_KEPT)
        ordered = common if self.stored.colours else sorted(common)
        return [(value, pixels, self.stored.masks[value]) for value, pixels in ordered]

    def to_dict(self) -> dict[str, Any]:
        """What report.json holds."""
        return {
            "ok": self.ok,
            "root": self.root,
            "task": self.task,
            "classes": list(self.labels.names),
            "findings": [finding.to_dict() for finding in self.findings],
            "splits": {name: asdict(split) for name, split in self.splits.items()},
            "stored_values": [
                {
                    "value": value if isinstance(value, int) else list(value),
                    "count": n,
                    "samples": m,
                }
                for value, n, m in self.stored_values()
            ],
            "class_weights": self.class_weights,
            "overrides": list(self.overrides),
        }

    def write(self, folder: str | Path) -> Path:
        """Write report.txt, report.json, report.html and any split.csv. Returns the page's path."""
        output = Output(Path(folder).expanduser())
        keep_out_of_data(output.folder, self.data.dataset, self.data.listed())
        texts = {
            "report.txt": as_text(self, complete=True),
            "report.json": json.dumps(self.to_dict(), indent=1) + "\n",
            "report.html": as_page(self),
        }
        contents = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
        if self.division is not None:
            contents[TABLE] = self.division.table()
        elif output.origin(TABLE) is not None:
            output.remove(TABLE)
        output.check(contents)
        for name, content in contents.items():
            output.write(name, content)
        return output.folder / "report.html"

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_fragment(self)
