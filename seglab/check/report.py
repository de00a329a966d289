"""Writes the result of a check as text, JSON and a web page."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from seglab.check.findings import CheckResult
from seglab.check.report_html import as_fragment, as_page
from seglab.check.report_text import as_text
from seglab.core.files import Output
from seglab.sources.output_guard import keep_out_of_data
from seglab.splits.holdout import TABLE


class Report(CheckResult):
    """The result of a check, ready to be written out. Jupyter displays it."""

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
            "chosen": [asdict(choice) for choice in self.choices],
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
