"""Report a sweep: its ranked settings and likely label errors, as text, CSV files and plots."""

from __future__ import annotations

import io
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from rich.console import ConsoleOptions, RenderResult
from rich.jupyter import JupyterMixin
from rich.table import Column, Table
from rich.text import Text

from seglab.checkpoint.run_folder import LABEL_ISSUES_SHOWN, RunFolder
from seglab.core.console import Console
from seglab.core.errors import DataError
from seglab.core.files import MANIFEST, OutputFolder
from seglab.core.formatting import counted
from seglab.drawing import panel_figure
from seglab.io.tables import as_csv
from seglab.sweeps.jobs import Job, find_jobs, varied_keys
from seglab.sweeps.ranking import Ranking, Setting, rank

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TABLE, PLOT = "report.csv", "report.png"
ISSUES_TABLE, ISSUES_PLOT = "disputed.csv", "disputed.png"
SETTINGS_PLOTTED = 40
LONGEST_PLOT_LABEL = 50


def report(folder: str | Path) -> SweepReport:
    """Compare the runs in or below a folder."""
    folder = Path(folder).expanduser()
    jobs = find_jobs(folder)
    if not jobs:
        raise DataError(f"{folder} holds no runs. Give a sweep's folder: <output_dir>/<name>.")
    finished = [job for job in jobs if job.score is not None]
    keys = varied_keys(finished)
    unscored = [job for job in jobs if job.score is None]
    return SweepReport(folder, keys, rank(finished, keys), unscored)


def show_report(folder: Path, output: Path | None = None) -> None:
    """Print the comparison, and write it as tables and images."""
    comparison = report(folder)
    console = Console()
    console.print(comparison)
    written = comparison.save(output or comparison.folder)
    console.print("Wrote", *written, markup=False, highlight=False, soft_wrap=True)


@dataclass(frozen=True)
class LabelIssue:
    """How strongly a model that was not trained on an image disagrees with its label."""

    file: str
    dispute: float
    """The strength of the disagreement, from 0 to 1."""
    label: str
    predicted: str
    """For a mask, `label` and `predicted` are the two classes confused on the most pixels."""
    thumbnail: str | None = None


@dataclass(frozen=True)
class SweepReport(JupyterMixin):
    """The settings of a sweep, ranked within each protocol, and the jobs that gave no score."""

    folder: Path
    keys: list[str]
    rankings: list[Ranking]
    unscored: list[Job]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if len(self.rankings) > 1:
            yield Text(
                "These runs were scored under different protocols, so they are ranked separately."
            )
        for ranking in self.rankings:
            yield Text("\n" + self._title(ranking), style="bold")
            yield self._table(ranking)
            yield Text(ranking.verdict())
        if self.label_issues:
            yield Text(
                "\nLikely label errors: the images that held-out predictions dispute most", "bold"
            )
            yield self._label_issues_table()
        for job in self.unscored:
            yield Text(self._status(job), style="red" if job.record.error else "yellow")

    def save(self, folder: Path) -> list[Path]:
        """Write the tables and plots that are not empty, and return their paths."""
        columns = ["metric", "mean", "std", "seeds", "rank", "protocol", "status"]
        contents = {TABLE: as_csv([*self.keys, *columns], self._rows())}
        if self.rankings:
            contents[PLOT] = _as_png(self.plot())
        if self.label_issues:
            rows = [
                (each.file, each.dispute, each.label, each.predicted) for each in self.label_issues
            ]
            contents[ISSUES_TABLE] = as_csv(("file", "dispute", "label", "predicted"), rows)
        of_masks = any(ranking.folds and ranking.metric == "miou" for ranking in self.rankings)
        if (figure := _label_issues_figure(self.label_issues, of_masks)) is not None:
            contents[ISSUES_PLOT] = _as_png(figure)
        output = OutputFolder(folder, of_run=self.folder)
        _adopt_format_1_report(output, as_csv(columns, ()))
        output.check(contents)
        return [output.write(name, content) for name, content in contents.items()]

    @cached_property
    def label_issues(self) -> list[LabelIssue]:
        """The images of the best cross-validated setting, the likeliest label errors first."""
        folded = [ranking.best for ranking in self.rankings if ranking.folds]
        newest = max(folded, key=_finished_at, default=None)  # Labels may have been fixed.
        return _read_label_issues([job.folder for job in newest.runs]) if newest else []

    def plot(self) -> Figure:
        """Plot each setting's mean, standard deviation and runs, in a panel for each protocol."""
        from matplotlib.figure import Figure

        heights = [1.2 + 0.35 * len(each.settings[:SETTINGS_PLOTTED]) for each in self.rankings]
        figure = Figure(figsize=(8, sum(heights)), layout="constrained")
        panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for axes, ranking in zip(panels, self.rankings, strict=True):
            settings = ranking.settings[:SETTINGS_PLOTTED]
            for row, setting in enumerate(settings):
                scores = [100 * score for score in setting.scores]
                spread = 100 * (setting.std or 0)
                colour = "C1" if setting is ranking.best else "C0"
                axes.errorbar(100 * setting.mean, row, xerr=spread, fmt="D", c=colour, capsize=4)
                axes.plot(scores, [row] * len(scores), ".", color="0.3", zorder=3)
            labels = [", ".join(row.values.values())[-LONGEST_PLOT_LABEL:] for row in settings]
            axes.set_yticks(range(len(settings)), labels, parse_math=False)
            axes.set_ylim(len(settings) - 0.5, -0.5)
            axes.set_xlabel(f"{self._title(ranking)} (%)", parse_math=False, wrap=True)
            axes.set_title(", ".join(self._headers()), parse_math=False, wrap=True)
            axes.grid(axis="x", alpha=0.3)
        return figure

    def _status(self, job: Job) -> str:
        name = job.folder.relative_to(self.folder).as_posix()
        return ": ".join(filter(None, [job.outcome, name, job.record.error]))

    def _title(self, ranking: Ranking) -> str:
        protocol = ranking.protocol
        differences = [
            f"{key}: {len(value) if key == 'classes' else value}"
            for key, value in protocol.items()
            if any(other.protocol.get(key) != value for other in self.rankings)
        ]
        images = counted(protocol["images"] or 0, f"{protocol['split']} image")
        if ranking.folds:
            images = f"{counted(protocol['images'], 'image')} in {ranking.folds} folds"
        return "; ".join([f"{ranking.metric_title} on {images}", *differences])

    def _headers(self) -> list[str]:
        """Return the last part of each key, or the whole key where that would be ambiguous."""
        tails = [key.rpartition(".")[2] for key in self.keys]
        return [t if tails.count(t) == 1 else k for k, t in zip(self.keys, tails, strict=True)]

    def _table(self, ranking: Ranking) -> Table:
        table = Table()
        for header in self._headers():
            table.add_column(Text(header), overflow="fold")
        for header in (
            f"{ranking.metric_title} %",
            "std",
            "runs" if ranking.folds else "seeds",
            "",
        ):
            table.add_column(header, justify="right", no_wrap=True)
        for setting in ranking.settings:
            leads = setting is ranking.best and len(ranking.settings) > 1 and setting.complete
            table.add_row(
                *map(Text, setting.values.values()),
                f"{100 * setting.mean:.2f}",
                "-" if setting.std is None else f"{100 * setting.std:.2f}",
                str(len(setting.scores)),
                _caveat(setting) or ("best" if leads else ""),
                style="bold" if leads else None,
            )
        return table

    def _label_issues_table(self) -> Table:
        table = Table(Column("file", overflow="fold"), "dispute", "label", "predicted")
        for each in self.label_issues[:LABEL_ISSUES_SHOWN]:
            table.add_row(
                *map(Text, (each.file, f"{each.dispute:.0%}", each.label, each.predicted))
            )
        return table

    def _rows(self) -> Iterator[list[object]]:
        for ranking in self.rankings:
            for place, row in enumerate(ranking.settings, start=1):
                figures = [ranking.metric, row.mean, row.std, len(row.scores), place]
                status = _caveat(row).capitalize() or "Finished"
                yield [*row.values.values(), *figures, self._title(ranking), status]
        for job in self.unscored:
            yield [*map(job.value, self.keys), *[None] * 6, self._status(job)]


def _read_label_issues(folds: Sequence[Path]) -> list[LabelIssue]:
    """Return an issue for each image of these runs, averaged over the runs, strongest first."""
    by_file = defaultdict(list)
    for folder in (RunFolder(path, path.name) for path in folds):
        for row in folder.read_json(folder.disputes) if folder.disputes.exists() else ():
            found = LabelIssue(**row)
            thumbnail = found.thumbnail and str(folder.thumbnails / Path(found.thumbnail).name)
            by_file[found.file].append(replace(found, thumbnail=thumbnail))
    merged = [
        replace(
            max(each, key=lambda found: (found.thumbnail is not None, found.dispute)),
            dispute=statistics.fmean(found.dispute for found in each),
        )
        for each in by_file.values()
    ]
    return sorted(merged, key=lambda found: (-found.dispute, found.file))


def _label_issues_figure(label_issues: Sequence[LabelIssue], of_masks: bool) -> Figure | None:
    """Draw the first issues with their labels and predictions. None if there are no thumbnails."""
    ranked = enumerate(label_issues[:LABEL_ISSUES_SHOWN], start=1)
    shown = [(n, d) for n, d in ranked if d.thumbnail and Path(d.thumbnail).is_file()]
    if not shown:
        return None
    images = [np.asarray(Image.open(str(found.thumbnail)).convert("RGB")) for _, found in shown]
    captions = [
        f"{rank}. {found.file} ({found.dispute:.0%})\n"
        + ("image, label and prediction" if of_masks else f"{found.label}, or {found.predicted}?")
        for rank, found in shown
    ]
    columns = 2 if of_masks else 4
    lines = [slice(start, start + columns) for start in range(0, len(shown), columns)]
    return panel_figure(
        [images[line] for line in lines],
        captions=[captions[line] for line in lines],
        panel_inches=12.8 / columns,
    )


def _caveat(setting: Setting) -> str:
    if not setting.complete:
        return "folds missing"
    return f"trained on {setting.trained_on:,} of these" if setting.trained_on else ""


def _finished_at(setting: Setting) -> float:
    return max((job.folder / "metrics.json").stat().st_mtime for job in setting.runs)


def _as_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=120)
    return content.getvalue()


def _adopt_format_1_report(output: OutputFolder, last_columns: bytes) -> None:
    """Allow a format 1 report to be replaced. It has no manifest, so its header identifies it."""
    table = output.folder / TABLE
    if table.is_file() and not (output.folder / MANIFEST).exists():
        with table.open("rb") as file:
            if file.readline().endswith(last_columns):
                for name in (TABLE, PLOT):
                    if (output.folder / name).is_file():
                        output.adopt(name)
