"""Draws a sweep's scores and learning curves, sized for the text width of a paper."""

from __future__ import annotations

import csv
import io
import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Rectangle

from seglab.core.formatting import printable
from seglab.core.sample import Array
from seglab.sweeps import tables
from seglab.sweeps.jobs import Job
from seglab.sweeps.ranking import Ranking, Setting

WIDTH = 6.5
STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "text.parse_math": False,  # A user's value may contain dollar signs.
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3 fonts.
}
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
"""Okabe and Ito's colours, which colour-blind readers can tell apart."""
MOST_LISTED, MOST_TICKS = 40, 12

Limits = tuple[float, float]


@rc_context(STYLE)
def score_figure(rankings: Sequence[Ranking]) -> Figure:
    """Plot each ranking's scores, one above the other. Panels of one metric share their scale."""
    # Stopped settings have no final score, so their curve or heat map shows the early scores.
    early = [each.at_first_cut() for each in rankings if each.settings[-1].stopped_at]
    plotted = [*rankings, *(each for each in early if _choose_plot(each)[1] is not _draw_list)]
    heights, draws = zip(*map(_choose_plot, plotted), strict=True)
    figure, parts = _stacked(heights)
    for part, draw, ranking in zip(parts, draws, plotted, strict=True):
        alike = early if ranking in early else rankings
        rows = [row for each in alike if each.metric == ranking.metric for row in each.rows]
        if _draw_list not in draws:  # Only a list shows the runs on fresh seeds.
            rows = [row for row in rows if not row.is_fresh] or rows
        caption = draw(part, ranking, _score_limits([row for row in rows if not row.stopped_at]))
        if ranking.fresh:
            caption += f" {tables.verdict(ranking)}"
        if tables.networks(ranking):
            caption += " The settings differ in their networks too: see the table."
        _add_caption(part, f"{ranking.title}. {caption}")
    return figure


@rc_context(STYLE)
def curves_figure(rankings: Sequence[Ranking]) -> Figure | None:
    """Plot the validation score and the training loss over the steps. None if neither is logged."""
    logged = [(ranking, curves) for ranking in rankings if (curves := _mean_curves(ranking))]
    if not logged:
        return None
    figure, parts = _stacked([3.6] * len(logged))
    for part, (ranking, curves) in zip(parts, logged, strict=True):
        others = [row for row in ranking.settings if row is not ranking.baseline]
        colours = {ranking.baseline: "black"} | dict(zip(others, COLOURS, strict=False))
        panels, lines = part.subplots(1, len(curves), sharex=True, squeeze=False)[0], {}
        for axes, (title, by_row) in zip(panels, curves.items(), strict=True):
            axes.set(xlabel="step", ylabel=title)
            for row, curve in by_row.items():
                end = {"marker": "x" if row.stopped_at else "o", "markevery": [-1]}
                colour, layer = colours.get(row, "0.8"), 2 + (row in colours)
                (lines[row],) = axes.plot(*curve, c=colour, zorder=layer, **end)
        names = {lines[row]: _row_label(ranking, row) for row in colours if row in lines}
        part.legend(names, names.values(), loc="outside upper center", ncols=2, frameon=False)
        caption = "Each line is the mean over a setting's runs."
        caption += " Grey lines are the lower-ranked settings." * (len(others) > len(COLOURS))
        if ranking.baseline.runs[0].record.pauses:
            caption += " A cross marks an early stop. Early scores may be on only a part of val."
        _add_caption(part, f"{ranking.title}. {caption}")
    return figure


@rc_context(STYLE)
def encode(figure: Figure, file_type: str) -> bytes:
    """Return a figure as the content of a "png" or "pdf" file."""
    content = io.BytesIO()
    figure.savefig(content, format=file_type, metadata={"CreationDate": None})
    figure.set_layout_engine("none")  # Laying it out again for the next file would be slow.
    return content.getvalue()


def _choose_plot(ranking: Ranking) -> tuple[float, Callable[[SubFigure, Ranking, Limits], str]]:
    """Return a plot's height in inches, and the function that draws it and returns its caption."""
    levels, rows = list(_levels(ranking).values()), ranking.grid
    if len({tuple(row.values.values()) for row in rows if not row.stopped_at}) == len(rows):
        if len(levels) == 1 and sum(math.isfinite(_number(x)) for x in levels[0]) > 1:
            return 3.2, _draw_curve
        sizes = list(map(len, levels))
        if len(sizes) == 2 and sizes[0] <= MOST_TICKS and 2 * len(rows) > math.prod(sizes):
            return 1.4 + 0.42 * sizes[1], _draw_heat_map
    lines = [_row_label(ranking, row).count("\n") + 1 for row in _listed(ranking)]
    return 1.2 + (0.08 + 0.13 * max(lines)) * len(lines), _draw_list


def _draw_list(part: SubFigure, ranking: Ranking, limits: Limits) -> str:
    """Draw a row for each setting: its scores, and beside them its difference from the baseline."""
    rows = _listed(ranking)
    scores, *gains = part.subplots(1, 1 + bool(ranking.gains), sharey=True, squeeze=False)[0]
    for y, row in enumerate(rows):
        if row.stopped_at:
            scores.text(limits[0], y, f" {row.caveat}", c="0.5", va="center")
            continue
        colour = _colour(ranking, row)
        scores.errorbar(100 * row.mean, y, xerr=row.std and 100 * row.std, fmt="o", c=colour)
        scores.plot(100 * np.array(row.scores), [y] * len(row.runs), "|", c="0.45", ms=5, zorder=1)
        if gain := ranking.gains.get(row):
            error = gain.margin and 100 * gain.margin
            gains[0].errorbar(100 * gain.value, y, xerr=error, fmt="o", c=colour, capsize=2)
    scores.set_yticks(range(len(rows)), [_row_label(ranking, row) for row in rows])
    scores.set(xlim=limits, ylim=(len(rows) - 0.5, -0.5), xlabel=f"{ranking.metric} (%)")
    for axes in gains:
        axes.axvline(0, c="black", lw=0.8, ls="--")
        axes.set_xlabel("vs baseline (points)")
    caption = " ".join([_describe_spread(rows), *tables.describe_intervals(ranking)])
    return caption + f" Only the best {MOST_LISTED} are shown." * (len(rows) < len(ranking.rows))


def _draw_curve(part: SubFigure, ranking: Ranking, limits: Limits) -> str:
    """Draw the score against one numeric key. The scale is linear, log, or evenly spaced."""
    ((key, values),), axes = _levels(ranking).items(), part.subplots()
    rows = sorted(ranking.grid, key=lambda row: values.index(row.values[key]))
    xs = np.array([_number(row.values[key]) for row in rows])
    on_line, is_crowded = np.isfinite(xs), np.median(xs) < xs.max() / 4
    if not on_line.all() or (is_crowded and xs.min() <= 0):
        xs = np.arange(len(rows))
    elif is_crowded:
        axes.set_xscale("log")
    axes.plot(xs[on_line], 100 * np.array([row.mean for row in rows])[on_line], c=COLOURS[1])
    for x, row in zip(xs, rows, strict=True):
        spread = row.std and 100 * row.std
        axes.errorbar(x, 100 * row.mean, spread, fmt="o", c=_colour(ranking, row))
        axes.plot([x] * len(row.runs), 100 * np.array(row.scores), "_", c="0.45", ms=5, zorder=1)
    ticks = slice(None, None, math.ceil(len(rows) / MOST_TICKS))
    axes.set_xticks(xs[ticks], [_shorten(row.values[key], 12) for row in rows[ticks]])
    axes.minorticks_off()
    axes.set(ylim=limits, ylabel=f"{ranking.metric} (%)")
    axes.set_xlabel(_shorten(key, 80) + " (log scale)" * (axes.get_xscale() == "log"))
    axes.axhline(100 * ranking.baseline.mean, c="black", lw=0.8, ls="--")
    baseline = tables.label(ranking, ranking.baseline)
    return f"{_describe_spread(rows)} The dashed line is the baseline, {baseline}."


def _draw_heat_map(part: SubFigure, ranking: Ranking, limits: Limits) -> str:
    ((across, xs), (down, ys)), axes = _levels(ranking).items(), part.subplots()
    cells = {r: (xs.index(r.values[across]), ys.index(r.values[down])) for r in ranking.grid}
    scores = np.full((len(ys), len(xs)), np.nan)
    for row, (x, y) in cells.items():
        scores[y, x] = 100 * row.mean
    image = axes.imshow(scores, "viridis", aspect="auto", vmin=limits[0], vmax=limits[1])
    for row, (x, y) in cells.items():
        text = f"{100 * row.mean:.1f}" + ("" if row.std is None else f"\n± {100 * row.std:.1f}")
        colour = "white" if np.less(image.norm(scores[y, x]), 0.6) else "black"
        weight = "bold" if row is ranking.settings[0] else "normal"
        axes.text(x, y, text, c=colour, weight=weight, ha="center", va="center")
        if row is ranking.baseline:
            axes.add_patch(Rectangle((x - 0.46, y - 0.44), 0.92, 0.88, fill=False, ec=colour))
    axes.set_xticks(range(len(xs)), [_shorten(x, 72 // len(xs)) for x in xs])
    axes.set_yticks(range(len(ys)), [_shorten(y, 24) for y in ys])
    axes.set_xlabel(_shorten(tables.short_name(across, ranking.keys), 80))
    axes.set_ylabel(_shorten(tables.short_name(down, ranking.keys), 30))
    axes.grid(False)
    part.colorbar(image, ax=axes, label=f"{ranking.metric} (%)")
    baseline = "is framed" if ranking.baseline in cells else f"scores {ranking.baseline.mean:.1%}"
    return f"{_describe_spread(cells, '')} The best cell is bold, and the baseline {baseline}."


def _describe_spread(rows: Iterable[Setting], ticks: str = ", and ticks mark the runs") -> str:
    counts = sorted({len(row.runs) for row in rows})
    if counts == [1]:
        return "Each score is from a single run."
    runs = f"{counts[0]} to {counts[-1]}" if counts[1:] else counts[0]
    return f"Scores are the mean ± one standard deviation over {runs} runs{ticks}."


def _mean_curves(ranking: Ranking) -> dict[str, dict[Setting, tuple[Array, Array]]]:
    """Return `{axis label: {row: (steps, mean values)}}` for what was logged more than once."""
    columns = {f"val {ranking.metric} (%)": (ranking.score_key, 100), "training loss": ("loss", 1)}
    curves = {}
    for title, (column, factor) in columns.items():
        by_row = {}
        for row in ranking.settings[::-1]:  # The best row is drawn last, on top of the others.
            if runs := [curve for job in row.runs if (curve := _read_curve(job, column))]:
                steps = np.array(list(min(runs, key=max)))
                values = [np.interp(steps, list(run), list(run.values())) for run in runs]
                by_row[row] = steps, factor * np.mean(values, axis=0)
        if any(len(steps) > 1 for steps, _ in by_row.values()):
            curves[title] = by_row
    return curves


def _read_curve(job: Job, column: str) -> dict[int, float]:
    """Return a column of a job's curves.csv by step, with its scores at a time budget's pauses."""
    file = job.folder / "curves.csv"
    text = file.read_text(encoding="utf-8-sig") if file.exists() else ""
    rows = csv.DictReader(text.split("\n")[:-1])  # A kill can cut the last row short.
    logged = {int(row["step"]): float(row[column]) for row in rows if row.get(column)}
    return dict(sorted((logged | dict(job.record.pauses if column != "loss" else ())).items()))


def _levels(ranking: Ranking) -> dict[str, list[str]]:
    """Return the values of each key that varies in the grid, in order, the longest list first."""
    levels = {key: sorted({row.values[key] for row in ranking.grid}) for key in ranking.keys}
    keys = sorted((key for key in levels if levels[key][1:]), key=lambda key: -len(levels[key]))
    return {key: sorted(levels[key], key=_number) for key in keys}


def _number(value: str) -> float:
    """Return a swept value as a number. A word, such as null, sorts before all numbers."""
    with suppress(ValueError):
        return float(value)
    return -math.inf


def _listed(ranking: Ranking) -> list[Setting]:
    return ranking.settings[:MOST_LISTED] + ranking.fresh


def _score_limits(rows: Sequence[Setting]) -> Limits:
    ends = [row.mean + sign * (row.std or 0) for row in rows for sign in (-1, 1)]
    points = 100 * np.array([*ends, *(score for row in rows for score in row.scores)])
    margin = 0.06 * np.ptp(points) or 1
    return points.min() - margin, points.max() + margin


def _colour(ranking: Ranking, row: Setting) -> str:
    colours = {ranking.winner.identity: COLOURS[0], ranking.baseline.identity: "black"}
    return colours.get(row.identity, COLOURS[1])


def _row_label(ranking: Ranking, row: Setting) -> str:
    text = tables.label(ranking, row)
    text = text.split("=", 1)[-1] if ranking.keys in (["transforms"], ["model"]) else text
    is_baseline = row is ranking.baseline and len(ranking.settings) > 1
    return _shorten(text + " (baseline)" * is_baseline + " (fresh seeds)" * row.is_fresh, 36)


def _shorten(text: str, width: int) -> str:
    """Fit a user's text into three lines, keeping its end. A long number gets three digits."""
    if len(text) > 7 and math.isfinite(number := _number(text)):
        return f"{number:.3g}"
    text = printable(text)
    return textwrap.fill(text if len(text) <= 3 * width else f"…{text[1 - 3 * width :]}", width)


def _stacked(heights: Sequence[float]) -> tuple[Figure, Any]:
    figure = Figure(figsize=(WIDTH, sum(heights)), dpi=150, layout="constrained")
    return figure, figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]


def _add_caption(part: SubFigure, text: str) -> None:
    part.supxlabel(textwrap.fill(printable(text), 115), x=0.01, ha="left", size=7, color="0.25")
