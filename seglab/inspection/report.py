"""The report of `seglab check`, which can be rendered as text, JSON or a web page."""

from __future__ import annotations

import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import jinja2
import numpy as np
from rich import box
from rich.table import Column, Table
from rich.text import Text

from seglab.autotune.choices import Choice, format_overrides, reasons
from seglab.core.console import Console
from seglab.core.errors import Fault
from seglab.core.files import OutputFolder
from seglab.core.formatting import as_list, counted, for_shell, percent, printable
from seglab.index.dataset_index import Value
from seglab.index.labels import LabelStatistics, ValueCounts, frequency_weights
from seglab.index.pixels import channel_moments
from seglab.inspection.thumbnails import Thumbnail
from seglab.labels import LabelScheme
from seglab.sources.output_guard import refuse_output_in_dataset
from seglab.splits.holdout import TABLE, HoldoutSplit
from seglab.splits.splits import Splits

Severity = Literal["error", "warning"]
STORED_VALUES_KEPT = 1024
FILES_SHOWN, ROWS_SHOWN = 8, 40
STYLES = {"error": "bold red", "warning": "bold yellow"}


@dataclass(frozen=True)
class Finding:
    """One error or warning, with all the files that it affects. Only an error stops training."""

    severity: Severity
    kind: str
    fix: str
    faults: tuple[Fault, ...]
    thumbnails: tuple[Thumbnail, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        files = [{"file": fault.file, "detail": fault.detail} for fault in self.faults]
        return {"severity": self.severity, "kind": self.kind, "fix": self.fix, "files": files}


def group(faults: Iterable[Fault], severity: Severity) -> list[Finding]:
    """Group faults that have the same kind and fix into one report entry, dropping repeats."""
    groups: dict[tuple[str, str], list[Fault]] = {}
    for fault in dict.fromkeys(faults):
        groups.setdefault((fault.kind, fault.fix), []).append(fault)
    return [Finding(severity, *key, tuple(members)) for key, members in groups.items()]


@dataclass(frozen=True)
class SplitStatistics:
    """The JSON-serialisable statistics of one split. Per-class lists are in class index order."""

    samples: int
    class_counts: list[int]
    """The number of pixels of each class. For classification, the number of images."""
    class_shares: list[float]
    samples_with_class: list[int]
    ignored_share: float
    sizes: list[dict[str, int]]
    """Each image size as `width`, `height` and its number of `samples`, commonest first."""
    mean: list[float]
    """The mean of each channel. Image channels are scaled to 0..1; extra inputs are unscaled."""
    std: list[float]

    @classmethod
    def of(cls, split: LabelStatistics) -> SplitStatistics:
        counts, ignored = split.class_counts, split.ignored_pixels
        labelled = sum(counts)
        sizes = Counter(map(tuple, split.index.sizes[split.readable].tolist())).most_common()
        mean, std = channel_moments(split.index, split.positions)
        return cls(
            samples=split.samples,
            class_counts=counts,
            class_shares=[count / (labelled or 1) for count in counts],
            samples_with_class=split.samples_by_class,
            ignored_share=ignored / (labelled + ignored or 1) if counts else 0.0,
            sizes=[{"width": w, "height": h, "samples": samples} for (h, w), samples in sizes],
            mean=mean,
            std=std,
        )

    def describe_sizes(self) -> str:
        ordered = sorted(self.sizes, key=lambda size: size["width"] * size["height"])
        texts = ["{width}x{height}".format(**size) for size in ordered]
        return f"{len(texts):,} sizes, {texts[0]} to {texts[-1]}" if texts[1:] else "".join(texts)


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `seglab check`: a dataset's faults and statistics. Jupyter shows it as HTML."""

    root: str
    data: Splits
    findings: Sequence[Finding] = ()
    splits: Mapping[str, SplitStatistics] = field(default_factory=dict)
    stored: ValueCounts = field(default_factory=ValueCounts)
    """The number of pixels and of masks for each value or colour in the mask files."""
    overrides: tuple[str, ...] = ()
    """Suggested config overrides, if the classes are unset or the folder is in another format."""
    choices: tuple[Choice, ...] = ()
    """The values that training would choose automatically for options that the user left unset."""
    gallery: tuple[Thumbnail, ...] = ()
    holdout: HoldoutSplit | None = None
    """Which training samples were held out as val, or None if no val split was held out."""

    @property
    def labels(self) -> LabelScheme:
        return self.data.labels

    @property
    def errors(self) -> list[Finding]:
        """The reported problems that would stop training."""
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        """The reported problems that would not stop training."""
        return [finding for finding in self.findings if finding.severity == "warning"]

    @property
    def ok(self) -> bool:
        """Whether the check found no errors, so that training can start. Warnings are allowed."""
        return not self.errors

    @property
    def class_weights(self) -> list[float]:
        """Suggested loss weights, to three digits: those of `loss.frequency_power=-0.5`."""
        counts = self.splits["train"].class_counts if "train" in self.splits else []
        return [float(f"{w:.3g}") for w in frequency_weights(counts, -0.5)] if counts else []

    @property
    def weights_override(self) -> str:
        return for_shell(f"loss.class_weights={as_list(self.class_weights)}")

    @property
    def verdict(self) -> str:
        samples = counted(sum(split.samples for split in self.splits.values()), "sample")
        if not self.findings:
            return f"No faults in {samples}."
        errors = counted(len(self.errors), "error")
        return f"{errors} and {counted(len(self.warnings), 'warning')} in {samples}."

    def stored_values(self) -> list[tuple[Value, int, int]]:
        """Return (value or colour, pixel count, mask count) for the commonest mask values."""
        common = self.stored.pixels.most_common(STORED_VALUES_KEPT)
        ordered = common if self.stored.colours else sorted(common)
        return [(value, pixels, self.stored.masks[value]) for value, pixels in ordered]

    def to_dict(self) -> dict[str, Any]:
        """The content of report.json."""
        return {
            "ok": self.ok,
            "root": self.root,
            "task": self.data.dataset.task,
            "classes": list(self.labels.names),
            "findings": [finding.to_dict() for finding in self.findings],
            "splits": {name: asdict(split) for name, split in self.splits.items()},
            "stored_values": [
                {"value": np.array(value).tolist(), "count": pixels, "samples": masks}
                for value, pixels, masks in self.stored_values()
            ],
            "class_weights": self.class_weights,
            "overrides": list(self.overrides),
            "chosen": [asdict(choice) for choice in self.choices],
        }

    def write(self, folder: str | Path) -> Path:
        """Write report.txt, report.json, report.html and any split.csv. Return the page's path."""
        output = OutputFolder(Path(folder).expanduser())
        refuse_output_in_dataset(output.folder, self.data.dataset, self.data.listed())
        texts = {
            "report.txt": _as_text(self, complete=True),
            "report.json": json.dumps(self.to_dict(), indent=1) + "\n",
            "report.html": _as_html(self, standalone=True),
        }
        contents = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
        if self.holdout is not None:
            contents[TABLE] = self.holdout.table()
        elif output.origin(TABLE) is not None:
            output.remove(TABLE)
        output.check(contents)
        for name, content in contents.items():
            output.write(name, content)
        return output.folder / "report.html"

    def __repr__(self) -> str:
        return _as_text(self)

    def _repr_html_(self) -> str:
        return _as_html(self, standalone=False)


def _as_text(report: Report, complete: bool = False) -> str:
    buffer = io.StringIO()
    console = Console(file=buffer, width=120, color_system=None, force_jupyter=False)
    print_report(report, console, complete)
    return buffer.getvalue()


def print_report(report: Report, console: Console, complete: bool = False) -> None:
    """Print the statistics, and then the faults, which thus stay on screen."""
    # Lines are never broken, so that paths and overrides can be copied.
    write, rows = partial(console.print, soft_wrap=True), None if complete else ROWS_SHOWN
    write(Text(printable(report.root), "bold"))
    if report.splits:
        console.print(*_tables(report, rows))
    if report.class_weights and report.ok and (complete or report.labels.num_classes <= ROWS_SHOWN):
        write(Text(f"To give rare classes more weight: {report.weights_override}\n"))
    if report.choices:
        write(Text(f"{reasons(report.choices)}\n{format_overrides(report.choices)}"))
        write(Text("The number of steps is chosen when training starts.\n"))
    for finding in report.findings:
        write(_finding(finding, None if complete else FILES_SHOWN))
    write(Text(report.verdict, "bold green" if report.ok else STYLES["error"]))


def _tables(report: Report, most: int | None) -> Iterator[Table]:
    """Yield the table of the splits, and that of the classes or else of the masks' values."""
    rows, splits = [], report.splits.values()
    for name, split in report.splits.items():
        moments = (" ".join(f"{n:.3f}" for n in numbers) for numbers in (split.mean, split.std))
        rows.append([name, f"{split.samples:,}", split.describe_sizes(), *moments])
    yield _table(["Split", "Samples", "Width x height", "Channel mean", "Channel std"], rows, most)
    if report.labels.names:
        rows = [[name] for name in report.labels.names]
        for split in splits:
            for at, row in enumerate(rows):
                row += [percent(split.class_shares[at]), f"{split.samples_with_class[at]:,}"]
        if any(split.ignored_share for split in splits):
            rows.append(["(ignored)", *(x for s in splits for x in (percent(s.ignored_share), ""))])
        titles = (f"{name} {what}" for name in report.splits for what in ("share", "samples"))
        yield _table(["Class", *titles], rows, most)
    elif total := report.stored.pixels.total():
        rows = [[str(v), percent(n / total), f"{m:,}"] for v, n, m in report.stored_values()]
        yield _table(["Colour" if report.stored.colours else "Value", "Share", "Masks"], rows, most)


def _table(titles: list[str], rows: list[list[str]], most: int | None) -> Table:
    columns = [Column(title, justify="right", overflow="fold") for title in titles]
    columns[0].justify = "left"
    table = Table(*columns, box=box.SIMPLE_HEAD, caption_justify="left")
    if most and rows[most:]:
        table.caption = f"report.txt has {counted(len(rows) - most, 'more row')}."
    for row in rows[:most]:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _finding(finding: Finding, most: int | None) -> Text:
    lines = [f"    {printable(f'{x.file}: {x.detail}')}\n" for x in finding.faults[:most]]
    if more := len(finding.faults) - len(lines):
        lines.append(f"    ... and {more:,} more, all in report.txt\n")
    title = f"{finding.severity.capitalize()}: {finding.kind} ({len(finding.faults):,})\n"
    fix = "".join(f"  {printable(line)}\n" for line in finding.fix.splitlines())
    return Text.assemble((title, STYLES[finding.severity]), *lines, (fix, "cyan"))


def _as_html(report: Report, standalone: bool) -> str:
    """Render the report as a self-contained HTML page, or as an HTML fragment for a notebook."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # A macro's markup is a subclass of `str`, and must be left as it is.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    root = re.compile(rf"(?<!\S){re.escape(report.root)}[/\\]")
    environment.filters |= {"percent": percent, "relative": partial(root.sub, "")}
    template = environment.get_template("report.html.jinja")
    return template.render(report=report, standalone=standalone, files_shown=FILES_SHOWN)
