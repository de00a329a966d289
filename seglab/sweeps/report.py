"""The report of a sweep: its ranked settings as a table, a CSV file, figures and LaTeX."""

from __future__ import annotations

import io
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import ConsoleOptions, RenderResult
from rich.jupyter import JupyterMixin
from rich.table import Column, Table
from rich.text import Text

from seglab.checkpoint.run_folder import LABEL_ISSUES_SHOWN, RunFolder
from seglab.core.command import key_of
from seglab.core.console import Console
from seglab.core.errors import DataError
from seglab.core.files import MANIFEST, OutputFolder
from seglab.core.formatting import for_shell, override_value
from seglab.io.tables import as_csv
from seglab.sweeps import tables
from seglab.sweeps.jobs import REPEATS, Job, find_jobs, varied_keys
from seglab.sweeps.label_issues import LabelIssue, draw_label_issues, find_label_issues
from seglab.sweeps.ranking import Ranking, Setting, rank

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TABLE, PLOT, LATEX = "report.csv", "report.png", "report.tex"
ISSUES_TABLE, ISSUES_PLOT = "disputed.csv", "disputed.png"
CURVES = ("curves.png", "curves.pdf")
FORMAT_1_COLUMNS = ("metric", "mean", "std", "seeds", "rank", "protocol", "status")
COLUMNS = (
    *FORMAT_1_COLUMNS,
    *("baseline", "difference", "difference_low", "difference_high", "seconds", "network"),
)


def report(folder: str | Path) -> SweepReport:
    """Load the training runs in or below a folder, and rank their settings by score."""
    folder = Path(folder).expanduser()
    jobs = find_jobs(folder)
    if not jobs:
        raise DataError(f"{folder} holds no runs. Give a sweep's folder: <output_dir>/<name>.")
    keys = varied_keys([job for job in jobs if job.score is not None or job.stopped])
    rankings = rank(jobs, keys)
    shown = {job.folder for ranking in rankings for row in ranking.rows for job in row.runs}
    unscored = [job for job in jobs if job.score is None and job.folder not in shown]
    return SweepReport(folder, keys, rankings, unscored)


def show_report(folder: Path, output: Path | None = None) -> SweepReport:
    """Print the ranking of the runs in `folder`, and save its files there or in `output`."""
    comparison, console = report(folder), Console()
    console.print(comparison, crop=False)
    names = [path.name for path in comparison.save(output or comparison.folder)]
    console.print(Text(f"Wrote {', '.join(names)} in {output or folder}"), soft_wrap=True)
    return comparison


@dataclass(frozen=True, repr=False)
class SweepReport(JupyterMixin):
    """A sweep's settings ranked by score, and the jobs that gave no score.

    Runs that were scored on different ground truth are ranked separately.
    """

    folder: Path
    keys: list[str]
    rankings: list[Ranking]
    unscored: list[Job]

    @property
    def best(self) -> list[str]:
        """The overrides that train the best setting again, without its seed, folds and name."""
        if len(self.rankings) > 1:
            raise DataError(
                f"The runs in {self.folder} were scored on different ground truth, so no one "
                "setting is best. The report's `table` ranks each group of runs."
            )
        if not self.rankings:
            raise DataError(f"No run in {self.folder} has a score, so none is best.")
        return _overrides(self.rankings[0])

    @property
    def table(self) -> list[dict[str, Any]]:
        """The rows of report.csv, best first, as dicts by column. Scores run from 0 to 1."""
        rows = [
            _as_dict(ranking, row, place)
            for ranking in self.rankings
            for place, row in enumerate(ranking.rows, start=1)
        ]
        for job in self.unscored:
            rows.append({key: job.value(key) for key in self.keys} | {"status": self._status(job)})
        empty = dict.fromkeys([*self.keys, *COLUMNS, *(column for row in rows for column in row)])
        return [empty | row for row in rows]

    def plot(self) -> Figure:
        """Plot the scores: a curve over a numeric key, a heat map over two keys, or else a list."""
        from seglab.sweeps.figures import score_figure  # Matplotlib is slow to import.

        if not self.rankings:
            raise DataError(f"No run in {self.folder} has a score, so there is nothing to plot.")
        return score_figure(self.rankings)

    def plot_curves(self) -> Figure | None:
        """Plot the settings' learning curves. Return None if the runs logged none."""
        from seglab.sweeps.figures import curves_figure

        return curves_figure(self.rankings)

    def save(self, folder: str | Path) -> list[Path]:
        """Write the report's tables and figures into a folder, and return their paths."""
        table = self.table
        contents = {TABLE: as_csv(list(table[0]), [list(row.values()) for row in table])}
        if self.rankings:
            contents[LATEX] = "\n".join(map(tables.latex_table, self.rankings)).encode()
            contents |= _encoded(self.plot(), PLOT, "report.pdf")
            contents |= _encoded(self.plot_curves(), *CURVES)
        if any(ranking.folds for ranking in self.rankings):
            rows = [issue[:4] for issue in self.label_issues]
            contents[ISSUES_TABLE] = as_csv(LabelIssue._fields[:4], rows)
            contents |= _encoded(draw_label_issues(self.label_issues), ISSUES_PLOT)
        output = OutputFolder(Path(folder).expanduser(), of_run=self.folder)
        _adopt_format_1_report(output)
        output.check(contents)
        for name in (ISSUES_PLOT, *CURVES):
            if name not in contents and output.origin(name) is not None:
                output.remove(name)
        return [output.write(name, content) for name, content in contents.items()]

    @cached_property
    def label_issues(self) -> list[LabelIssue]:
        """The likely label errors according to the best setting. Empty without cross-validation."""
        folded = [ranking.settings[0].runs for ranking in self.rankings if ranking.folds]
        # Labels may have been fixed between two sweeps, so the newest one counts.
        return find_label_issues(max(folded, key=_finished_at, default=()))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if len(self.rankings) > 1:
            yield "These runs were scored on different ground truth, so they are ranked separately."
        for ranking in self.rankings:
            yield Text(f"\n{ranking.title}", style="bold")
            yield tables.terminal_table(ranking, options.max_width)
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

    def _status(self, job: Job) -> str:
        """Return a line that says why a job has no score, such as that it failed."""
        name = job.folder.relative_to(self.folder).as_posix()
        if job.record.error is not None:
            return f"Failed: {name}: {job.record.error}"
        passed = job.record.scoreless or job.metrics
        return f"Passed with no score: {name}" if passed else f"Not finished: {name}"


def _as_dict(ranking: Ranking, row: Setting, place: int) -> dict[str, Any]:
    gain, low, high = ranking.gain(row), None, None
    if gain and gain.margin is not None:
        low, high = gain.value - gain.margin, gain.value + gain.margin
    return {
        **row.values,
        "metric": ranking.protocol["score"],
        "mean": row.mean,
        "std": row.std,
        "seeds": len(row.runs),
        "rank": None if row.is_fresh or row.stopped else place,
        "protocol": ranking.title,
        "status": row.caveat.capitalize() or ("Fresh seeds" if row.is_fresh else "Finished"),
        "baseline": row.identity == ranking.baseline.identity,
        "difference": gain and gain.value,
        "difference_low": low,
        "difference_high": high,
        "seconds": row.seconds,
        "network": row.network,
        **{f"class/{name}": score for name, score in row.per_class.items()},
    }


def _overrides(ranking: Ranking) -> list[str]:
    """Return the overrides of a ranking's winner. Of older runs, only those that set it apart."""
    job, overrides = ranking.winner.runs[0], []
    if job.record.words:
        dropped = (*REPEATS, "dataset.folds")
        return [word for word in job.record.words if key_of(word) not in dropped]
    for key in ranking.keys:
        if key in job.record.overrides:
            overrides.append(f"{key}={job.record.overrides[key]}")
        elif key in job.settings and not any(key in row.typed for row in ranking.settings):
            overrides.append(f"{key}={override_value(job.settings[key])}")  # It was no sweep.
    return overrides


def _finished_at(jobs: tuple[Job, ...]) -> float:
    return max(RunFolder(job.folder).metrics.stat().st_mtime for job in jobs)


def _encoded(figure: Figure | None, *names: str) -> dict[str, bytes]:
    """Return the content of each of the PNG or PDF files `names`. Empty if there is no figure."""
    from seglab.sweeps.figures import encode

    return {name: encode(figure, name.rpartition(".")[2]) for name in names} if figure else {}


def _adopt_format_1_report(output: OutputFolder) -> None:
    """Allow report.csv and report.png from an old seglab release (format 1) to be overwritten.

    Those releases did not record which files they wrote, so the CSV header identifies the report.
    """
    table = output.folder / TABLE
    if table.is_file() and not (output.folder / MANIFEST).exists():
        with table.open("rb") as file:
            if file.readline().endswith(as_csv(FORMAT_1_COLUMNS, ())):
                for name in (TABLE, PLOT):
                    if (output.folder / name).is_file():
                        output.adopt(name)
