"""The report of a sweep: its ranked settings as a table, a CSV file, figures and LaTeX."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich.console import ConsoleOptions, RenderResult
from rich.jupyter import JupyterMixin
from rich.table import Column, Table
from rich.text import Text

from seglab.checkpoint.run_folder import LABEL_ISSUES_SHOWN
from seglab.core.command import key_of
from seglab.core.console import Console
from seglab.core.errors import DataError
from seglab.core.files import MANIFEST, OutputFolder
from seglab.core.formatting import for_shell, override_value
from seglab.io.tables import as_csv
from seglab.sweeps import figures, tables
from seglab.sweeps.jobs import REPEATS, Job, find_jobs, varied_keys
from seglab.sweeps.label_issues import LabelIssue, draw_label_issues, find_label_issues
from seglab.sweeps.ranking import Ranking, rank

TABLE = "report.csv"
FORMAT_1_COLUMNS = ("metric", "mean", "std", "seeds", "rank", "protocol", "status")
COLUMNS = (
    *FORMAT_1_COLUMNS,
    *("baseline", "difference", "difference_low", "difference_high", "seconds", "network"),
)


def report(folder: str | Path) -> SweepReport:
    """Load the training runs in or below a folder, and rank their settings by score."""
    return SweepReport(Path(folder).expanduser())


def show_report(folder: Path, output: Path | None = None) -> None:
    """Print the ranking of the runs in `folder`, and save its files there or in `output`."""
    comparison, console = report(folder), Console()
    console.print(comparison, crop=False)
    names = [path.name for path in comparison.save(output or comparison.folder)]
    console.print(Text(f"Wrote {', '.join(names)} in {output or folder}"), soft_wrap=True)


class SweepReport(JupyterMixin):
    """A sweep's settings ranked by score, and the jobs that gave no score.

    Runs that were scored on different ground truth are ranked separately.
    """

    def __init__(self, folder: Path) -> None:
        if not (jobs := find_jobs(folder)):
            raise DataError(f"{folder} holds no runs. Give a sweep's folder: <output_dir>/<name>.")
        self.folder = folder
        self.keys = varied_keys([job for job in jobs if job.score is not None or job.stopped_at])
        self.rankings = rank(jobs, self.keys)
        shown = {job for ranking in self.rankings for row in ranking.rows for job in row.runs}
        self.unscored = [job for job in jobs if job.score is None and job not in shown]
        self.label_issues = find_label_issues(self.rankings)

    @property
    def best(self) -> list[str]:
        """The overrides that train the best setting again, without its seed, folds and name."""
        if len(self.rankings) > 1:
            raise DataError(
                f"The runs in {self.folder} were scored on different ground truth, so no one "
                "setting is best. The report's `table` ranks each group of runs."
            )
        return _overrides(self._scored()[0])

    @property
    def table(self) -> list[dict[str, Any]]:
        """The rows of report.csv, best first, as dicts by column. Scores run from 0 to 1."""
        rows = [row for ranking in self.rankings for row in _as_dicts(ranking)]
        for job in self.unscored:
            rows.append({key: job.value(key) for key in self.keys} | {"status": self._status(job)})
        empty = dict.fromkeys([*self.keys, *COLUMNS, *(column for row in rows for column in row)])
        return [empty | row for row in rows]

    def plot(self) -> Figure:
        """Plot the scores: a curve over a numeric key, a heat map over two keys, or else a list."""
        return figures.score_figure(self._scored())

    def plot_curves(self) -> Figure | None:
        """Plot the settings' learning curves. Return None if the runs logged none."""
        return figures.curves_figure(self.rankings)

    def save(self, folder: str | Path) -> list[Path]:
        """Write the report's tables and figures into a folder, and return their paths."""
        table = self.table
        contents = {TABLE: as_csv(list(table[0]), [list(row.values()) for row in table])}
        if self.rankings:
            contents["report.tex"] = "\n".join(map(tables.latex_table, self.rankings)).encode()
        if any(ranking.folds for ranking in self.rankings):
            rows = [issue[:4] for issue in self.label_issues]
            contents["disputed.csv"] = as_csv(LabelIssue._fields[:4], rows)
        scores, curves = self.plot() if self.rankings else None, self.plot_curves()
        plots = {"report.png": scores, "report.pdf": scores, "curves.png": curves}
        plots |= {"curves.pdf": curves, "disputed.png": draw_label_issues(self.label_issues)}
        contents |= {name: figures.encode(plot, name[-3:]) for name, plot in plots.items() if plot}
        output = OutputFolder(Path(folder).expanduser(), of_run=self.folder)
        _adopt_format_1_report(output)
        output.check(contents)
        for outdated in plots.keys() - contents.keys():
            if output.origin(outdated) is not None:
                output.remove(outdated)
        return [output.write(name, content) for name, content in contents.items()]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if len(self.rankings) > 1:
            yield "These runs were scored on different ground truth, so they are ranked separately."
        for ranking in self.rankings:
            yield Text(f"\n{ranking.title}", style="bold")
            yield tables.terminal_table(ranking)
            if notes := " ".join(tables.notes(ranking)):
                yield Text(f"\n{notes}")
            yield Text(tables.verdict(ranking))
            if ranking.settings[1:] and ranking.compared and (overrides := _overrides(ranking)):
                yield Text(f"  {for_shell(*overrides)}", no_wrap=True, overflow="ignore")
        if self.label_issues:
            yield Text("\nLikely label errors, according to the held-out predictions", style="bold")
            table = Table(Column("file", overflow="fold"), "dispute", "label", "predicted")
            for file, dispute, label, predicted, *_ in self.label_issues[:LABEL_ISSUES_SHOWN]:
                table.add_row(Text(file), f"{dispute:.0%}", Text(label), Text(predicted))
            yield table
        for job in self.unscored:
            yield Text(self._status(job), style="red" if job.record.error else "yellow")

    def __repr__(self) -> str:
        console = Console(file=(text := io.StringIO()), width=80, force_jupyter=False)
        console.print(self, crop=False)
        return text.getvalue().strip("\n")

    def _scored(self) -> list[Ranking]:
        if not self.rankings:
            raise DataError(f"No run in {self.folder} has a score.")
        return self.rankings

    def _status(self, job: Job) -> str:
        """Return a line that says why a job has no score, such as that it failed."""
        name = job.folder.relative_to(self.folder).as_posix()
        if job.record.error is not None:
            return f"Failed: {name}: {job.record.error}"
        passed = job.record.scoreless or job.metrics
        return f"Passed with no score: {name}" if passed else f"Not finished: {name}"


def _as_dicts(ranking: Ranking) -> Iterator[dict[str, Any]]:
    for place, row in enumerate(ranking.rows, start=1):
        gain, margin = ranking.gains.get(row, (None, None))
        yield {
            **row.values,
            "metric": ranking.score_key,
            "mean": row.mean,
            "std": row.std,
            "seeds": len(row.runs),
            "rank": None if row.is_fresh or row.stopped_at else place,
            "protocol": ranking.title,
            "status": row.caveat.capitalize() or ("Fresh seeds" if row.is_fresh else "Finished"),
            "baseline": row.identity == ranking.baseline.identity,
            "difference": gain,
            "difference_low": None if gain is None or margin is None else gain - margin,
            "difference_high": None if gain is None or margin is None else gain + margin,
            "seconds": row.seconds,
            "network": row.network,
            **{f"class/{name}": score for name, score in row.per_class.items()},
        }


def _overrides(ranking: Ranking) -> list[str]:
    """Return the overrides of a ranking's winner. Of older runs, only those that set it apart."""
    job = ranking.winner.runs[0]
    if job.record.words:
        return [x for x in job.record.words if key_of(x) not in (*REPEATS, "dataset.folds")]
    saved = {key: override_value(x) for key, x in job.settings.items() if key not in ranking.swept}
    given = saved | job.record.overrides
    return [f"{key}={given[key]}" for key in ranking.keys if key in given]


def _adopt_format_1_report(output: OutputFolder) -> None:
    """Let a report of format 1 be replaced. It has no manifest, so its CSV header identifies it."""
    table = output.folder / TABLE
    if table.is_file() and not (output.folder / MANIFEST).exists():
        header = table.read_bytes().partition(b"\n")[0] + b"\n"
        for file in (table, table.with_suffix(".png")):
            if header.endswith(as_csv(FORMAT_1_COLUMNS, ())) and file.is_file():
                output.adopt(file.name)
