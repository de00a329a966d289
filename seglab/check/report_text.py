"""A report for the terminal: the figures first, so that the faults are what stays in view."""

import io
import shlex
from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from seglab.autotune.choices import reasons, way_to_repeat
from seglab.check.findings import CheckResult, Finding
from seglab.core.console import Console
from seglab.core.formatting import as_list, counted, percent, printable

FILES_SHOWN = 8
ROWS_SHOWN = 40
STYLES = {"error": "bold red", "warning": "bold yellow"}


def as_text(report: CheckResult, complete: bool = False) -> str:
    """The report without colours. `complete` lists every file and every class."""
    buffer = io.StringIO()
    console = Console(file=buffer, width=120, color_system=None, force_jupyter=False)
    print_report(report, console, complete)
    return buffer.getvalue()


def print_report(report: CheckResult, console: Console, complete: bool = False) -> None:
    """Print the report. Lines are never broken, so that paths and overrides can be copied."""
    for part in _parts(report, complete):
        console.print(part, soft_wrap=isinstance(part, Text))


def _parts(report: CheckResult, complete: bool) -> Iterator[RenderableType]:
    yield Text(printable(report.root), "bold")
    rows = None if complete else ROWS_SHOWN
    if report.splits:
        yield _split_table(report)
        yield _class_table(report, rows) if report.labels.names else _value_table(report, rows)
    if report.class_weights and report.ok and (complete or report.labels.num_classes <= ROWS_SHOWN):
        weights = shlex.quote(f"loss.class_weights={as_list(report.class_weights)}")
        yield Text(f"To give rare classes more weight: {weights}\n")
    if report.choices:
        yield Text(f"{reasons(report.choices)}\n{way_to_repeat(report.choices)}\n")
    for finding in report.findings:
        yield _finding(finding, None if complete else FILES_SHOWN)
    yield Text(report.verdict, "bold green" if report.ok else STYLES["error"])


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, caption_justify="left")
    table.add_column(first, overflow="fold")
    for title in others:
        table.add_column(title, justify="right", overflow="fold")
    return table


def _split_table(report: CheckResult) -> Table:
    table = _table("Split", "Samples", "Width x height", "Channel mean", "Channel std")
    for name, split in report.splits.items():
        moments = (" ".join(f"{n:.3f}" for n in numbers) for numbers in (split.mean, split.std))
        table.add_row(name, f"{split.samples:,}", split.describe_sizes(), *moments)
    return table


def _class_table(report: CheckResult, most: int | None) -> Table:
    titles = (f"{name} {what}" for name in report.splits for what in ("share", "samples"))
    table = _table("Class", *titles)
    numbers = range(report.labels.num_classes)
    if most and len(numbers) > most:
        table.caption = f"The report's files list {counted(len(numbers) - most, 'more class')}."
    for number in numbers[:most]:
        cells = [
            cell
            for split in report.splits.values()
            for cell in (
                percent(split.class_shares[number]),
                f"{split.samples_with_class[number]:,}",
            )
        ]
        table.add_row(Text(printable(report.labels.names[number])), *cells)
    if any(split.ignored_share for split in report.splits.values()):
        cells = [c for split in report.splits.values() for c in (percent(split.ignored_share), "")]
        table.add_row("(ignored)", *cells, style="dim")
    return table


def _value_table(report: CheckResult, most: int | None) -> Table:
    table = _table("Colour" if report.stored.colours else "Value", "Share", "Masks")
    rows, total = report.stored_values(), report.stored.pixels.total()
    if most and len(rows) > most:
        table.caption = f"And {len(report.stored.pixels) - most:,} more."
    for value, pixels, masks in rows[:most]:
        table.add_row(str(value), percent(pixels / total), f"{masks:,}")
    return table


def _finding(finding: Finding, most: int | None) -> Text:
    shown = finding.faults[:most]
    lines = [printable(f"{fault.file}: {fault.detail}") for fault in shown]
    if len(shown) < len(finding.faults):
        lines.append(f"... and {len(finding.faults) - len(shown):,} more, all in report.txt")
    title = f"{finding.severity.capitalize()}: {finding.kind} ({len(finding.faults):,})\n"
    fix = "".join(f"  {printable(line)}\n" for line in finding.fix.splitlines())
    files = "".join(f"    {line}\n" for line in lines)
    return Text.assemble((title, STYLES[finding.severity]), files, (fix, "cyan"))
