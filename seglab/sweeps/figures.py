"""Draws a sweep's scores and learning curves, sized for the text width of a paper."""

from __future__ import annotations

import csv
import io
import math
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Rectangle

from seglab.core.formatting import counted, printable
from seglab.core.sample import Array
from seglab.sweeps import tables
from seglab.sweeps.jobs import Job
from seglab.sweeps.ranking import Ranking, Setting

WIDTH = 6.5
STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "0.9",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "text.parse_math": False,  # A user's value may contain dollar signs.
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3 fonts.
}
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
"""Okabe and Ito's colours, which colour-blind readers can tell apart."""
MOST_LISTED = 40
MOST_CELLS = 12
"""The most columns of a heat map."""
LOG_SCALE_RATIO = 20
"""A key is drawn on a log scale if its largest value is at least this many times its smallest."""

Limits = tuple[float, float]
Draw = Callable[[SubFigure, Ranking, Limits], str]
"""A function that plots a ranking's scores within the limits, and returns the plot's caption."""


@rc_context(STYLE)
def score_figure(rankings: Sequence[Ranking]) -> Figure:
    """Plot each ranking's scores, one above the other. Panels of one metric share their scale."""
    # Stopped settings have no final score, so their curve or heat map shows the early scores.
    early = [ranking.at_first_cut for ranking in rankings]
    plotted = [*rankings, *(each for each in early if each and _choose_plot(each)[1] != _draw_list)]
    heights, draws = zip(*map(_choose_plot, plotted), strict=True)
    figure, parts = _stacked(heights)
    for part, draw, ranking in zip(parts, draws, plotted, strict=True):
        alike = rankings if ranking in rankings else [ranking]
        rows = [row for each in alike if each.metric == ranking.metric for row in each.rows]
        caption = draw(part, ranking, _score_limits([row for row in rows if not row.stopped]))
        if stopped := sum(bool(row.stopped) for row in ranking.settings):
            caption += f" The time budget stopped {counted(stopped, 'setting')} early."
        if ranking.confirmation:
            caption += f" {tables.verdict(ranking)}"
        if tables.network_letters(ranking):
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
        grid = part.subplot_mosaic([list(curves), ["legend"] * len(curves)], height_ratios=[9, 1])
        lines = {}
        for title, by_row in curves.items():
            for row, (steps, values) in by_row.items():
                style: Any = {
                    "color": colours.get(row, "0.8"),
                    "zorder": 3 if row in colours else 2,
                }
                (lines[row],) = grid[title].plot(steps, values, **style)
                grid[title].plot(steps[-1], values[-1], "x" if row.stopped else "o", **style)
            grid[title].set(xlabel="step", ylabel=title)
            grid[title].sharex(grid[next(iter(curves))])
            grid[title].grid()
        names = {lines[row]: _row_label(ranking, row) for row in colours if row in lines}
        grid["legend"].legend(names, names.values(), loc="upper center", ncols=2)
        grid["legend"].set_axis_off()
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


def _choose_plot(ranking: Ranking) -> tuple[float, Draw]:
    """Choose a curve, heat maps or a list for a ranking. Return its height in inches too."""
    rows, levels = _grid(ranking)
    sizes = sorted(map(len, levels.values()), reverse=True)
    is_grid = len({tuple(row.values.values()) for row in rows if not row.stopped}) == len(rows)
    if is_grid and not tables.is_ablation(ranking):
        if len(sizes) == 1 and _is_numeric(*levels.values()):
            return 3.2, _draw_curve
        if len(sizes) in (2, 3) and sizes[0] <= MOST_CELLS and 2 * len(rows) > math.prod(sizes):
            return 0.7 + (0.7 + 0.42 * sizes[1]) * math.prod(sizes[2:]), _draw_heat_maps
    lines = [_row_label(ranking, row).count("\n") + 1 for row in _listed(ranking)]
    return 1.2 + (0.08 + 0.13 * max(lines)) * len(lines), _draw_list


def _draw_list(part: SubFigure, ranking: Ranking, limits: Limits) -> str:
    """Draw a row for each setting: its scores, and beside them its difference from the baseline."""
    rows = _listed(ranking)
    columns = 2 if any(map(ranking.gain, rows)) else 1
    scores, *gains = part.subplots(1, columns, sharey=True, squeeze=False)[0]
    for y, row in enumerate(rows):
        colour = _colour(ranking, row)
        if row.stopped:
            scores.text(limits[0], y, f" {row.caveat}", c="0.5", va="center")
            continue
        scores.errorbar(100 * row.mean, y, xerr=row.std and 100 * row.std, fmt="o", c=colour)
        scores.plot(100 * np.array(row.scores), [y] * len(row.runs), "|", c="0.45", ms=5, zorder=1)
        if gain := ranking.gain(row):
            error = gain.margin and 100 * gain.margin
            gains[0].errorbar(100 * gain.value, y, xerr=error, fmt="o", c=colour, capsize=2)
    scores.set_yticks(range(len(rows)), [_row_label(ranking, row) for row in rows])
    scores.set(xlim=limits, ylim=(len(rows) - 0.5, -0.5), xlabel=f"{ranking.metric} (%)")
    scores.grid(axis="x")
    for axes in gains:
        axes.axvline(0, c="black", lw=0.8, ls="--")
        axes.set_xlabel("vs baseline (points)")
        axes.grid(axis="x")
    caption = " ".join([_describe_spread(ranking, rows), *tables.describe_intervals(ranking)])
    return caption + f" Only the best {MOST_LISTED} are shown." * (len(rows) < len(ranking.rows))


def _draw_curve(part: SubFigure, ranking: Ranking, limits: Limits) -> str:
    """Draw the score against one numeric key. Values such as inf and null stand beside the line."""
    (rows, levels), axes = _grid(ranking), part.subplots()
    (key,) = levels
    positions, on_scale, is_log = _positions(levels[key])
    rows.sort(key=lambda row: positions[row.values[key]])
    line = [row for row in rows if row.values[key] in on_scale]
    xs = [positions[row.values[key]] for row in line]
    axes.plot(xs, [100 * row.mean for row in line], c=COLOURS[1])
    for row in rows:
        x, colour = positions[row.values[key]], _colour(ranking, row)
        axes.errorbar(x, 100 * row.mean, row.std and 100 * row.std, fmt="o", c=colour)
        axes.plot([x] * len(row.runs), 100 * np.array(row.scores), "_", c="0.45", ms=5, zorder=1)
    ticks: dict[float, str] = {}
    for value, x in positions.items():  # A search has too many values to label them all.
        if not ticks or x - max(ticks) > np.ptp(list(positions.values())) / 20:
            ticks[x] = _shorten(value, 12)
    axes.set_xticks(list(ticks), ticks.values())
    axes.set(ylim=limits, ylabel=f"{ranking.metric} (%)")
    axes.set_xlabel(_shorten(key, 80) + " (log scale)" * is_log)
    axes.grid(axis="y")
    axes.axhline(100 * ranking.baseline.mean, c="black", lw=0.8, ls="--")
    baseline = tables.label(ranking, ranking.baseline)
    return f"{_describe_spread(ranking, rows)} The dashed line is the baseline, {baseline}."


def _draw_heat_maps(part: SubFigure, ranking: Ranking, _: Limits) -> str:
    """Draw the scores over two keys as a heat map. A third key gets one map for each value."""
    grid, levels = _grid(ranking)
    across, down, *facet = sorted(levels, key=lambda key: -len(levels[key]))
    names = {key: _shorten(tables.short_name(key, ranking.keys), 30) for key in levels}
    means = [100 * row.mean for row in grid]
    facets = levels[facet[0]] if facet else [""]
    maps = part.subplots(len(facets), sharex=True, sharey=True, squeeze=False)[:, 0]
    for axes, value in zip(maps, facets, strict=True):
        rows = [row for row in grid if not facet or row.values[facet[0]] == value]
        cells = {r: tuple(levels[k].index(r.values[k]) for k in (down, across)) for r in rows}
        scores = np.full((len(levels[down]), len(levels[across])), np.nan)
        for row, cell in cells.items():
            scores[cell] = 100 * row.mean
        image = axes.imshow(scores, "viridis", aspect="auto", vmin=min(means), vmax=max(means))
        for row, (y, x) in cells.items():
            _annotate_cell(axes, ranking, row, (x, y), is_dark=image.norm(scores[y, x]) < 0.6)
        width = 72 // len(levels[across])
        axes.set_xticks(range(scores.shape[1]), [_shorten(x, width) for x in levels[across]])
        axes.set_yticks(range(scores.shape[0]), [_shorten(y, 24) for y in levels[down]])
        axes.set_title(f"{names[facet[0]]} = {_shorten(value, 60)}" if facet else "")
        axes.set_ylabel(names[down])
        axes.spines[:].set_visible(False)
    maps[-1].set_xlabel(names[across])
    part.colorbar(image, ax=maps, label=f"{ranking.metric} (%)", aspect=15 * len(maps))
    caption = _describe_spread(ranking, grid, in_cells=True)
    if ranking.baseline in grid:
        return f"{caption} The best cell is bold, and the baseline is framed."
    return f"{caption} The baseline scores {100 * ranking.baseline.mean:.1f}."


def _annotate_cell(
    axes: Axes, ranking: Ranking, row: Setting, at: tuple[int, int], is_dark: bool
) -> None:
    text = f"{100 * row.mean:.1f}" + ("" if row.std is None else f"\n± {100 * row.std:.1f}")
    colour = "white" if is_dark else "black"
    weight = "bold" if row is ranking.settings[0] else "normal"
    axes.text(*at, text, c=colour, weight=weight, ha="center", va="center")
    if row is ranking.baseline:
        axes.add_patch(Rectangle((at[0] - 0.46, at[1] - 0.44), 0.92, 0.88, fill=False, ec=colour))


def _describe_spread(ranking: Ranking, rows: Sequence[Setting], in_cells: bool = False) -> str:
    """Say what the marks and error bars of these rows stand for."""
    counts = sorted({len(row.runs) for row in rows})
    if max(counts, default=1) == 1:
        return "Each score is from a single run."
    runs = f"{counts[0]} to {counts[-1]}" if counts[1:] else counts[0]
    spread = f"mean ± one standard deviation over {runs} {'runs' if ranking.folds else 'seeds'}"
    if in_cells:
        return f"Cells show the {spread}."
    return f"Dots and bars show the {spread}, and grey ticks show each run."


def _mean_curves(ranking: Ranking) -> dict[str, dict[Setting, tuple[Array, Array]]]:
    """Return `{axis label: {row: (steps, mean values)}}` for what was logged more than once."""
    columns = {f"val {ranking.metric} (%)": (ranking.protocol["score"], 100)}
    curves = {}
    for title, (column, factor) in (columns | {"training loss": ("loss", 1)}).items():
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


def _number(value: str) -> float:
    """Return a swept value as a number, or NaN if it is not one."""
    with suppress(ValueError):
        return float(value)
    return math.nan


def _grid(ranking: Ranking) -> tuple[list[Setting], dict[str, list[str]]]:
    """Return the swept rows, without a baseline that the sweep added, and each key's values.

    Words come first, and then the numbers in order.
    """
    others = [row for row in ranking.settings if not row.marked]
    swept = {key for key in ranking.keys if all(key in row.typed for row in others)}
    rows = [
        row for row in ranking.settings if row in others or (row.typed and swept <= {*row.typed})
    ]
    levels = {}
    for key in ranking.keys:
        if len(values := {row.values[key] for row in rows}) > 1:
            words = {value for value in values if math.isnan(_number(value))}
            levels[key] = sorted(words) + sorted(values - words, key=_number)
    return rows, levels


def _is_numeric(levels: Sequence[str]) -> bool:
    words = {value for value in levels if math.isnan(_number(value))}
    return words <= {"null", "-", "auto"} and sum(math.isfinite(_number(x)) for x in levels) > 1


def _positions(levels: Sequence[str]) -> tuple[dict[str, float], set[str], bool]:
    """Place a numeric key's sorted values on an axis. Return which are to scale, and if it is log.

    The others, such as null, inf, or 0 on a log scale, are placed one gap beyond the ends.
    """
    numbers = {value: _number(value) for value in levels if math.isfinite(_number(value))}
    positive = {value: math.log10(number) for value, number in numbers.items() if number > 0}
    gaps = np.diff(list(numbers.values()))
    is_log = len(positive) > 1 and np.ptp(list(positive.values())) >= math.log10(LOG_SCALE_RATIO)
    is_log = bool(is_log and min(numbers.values()) >= 0 and not np.allclose(gaps, gaps[0], atol=0))
    scaled = positive if is_log else numbers
    low, high = min(scaled.values()), max(scaled.values())
    first, gap = levels.index(next(iter(scaled))), (high - low) / min(len(scaled) - 1, 8)
    before = {value: low - gap * (first - at) for at, value in enumerate(levels[:first])}
    after = dict.fromkeys(levels[first + len(scaled) :], high + gap)
    return before | scaled | after, set(scaled), is_log


def _listed(ranking: Ranking) -> Sequence[Setting]:
    return ranking.settings[:MOST_LISTED] + ranking.rows[len(ranking.settings) :]


def _score_limits(rows: Sequence[Setting]) -> Limits:
    ends = [row.mean + sign * (row.std or 0) for row in rows for sign in (-1, 1)]
    points = 100 * np.array([*ends, *(score for row in rows for score in row.scores)])
    margin = 0.06 * np.ptp(points) or 1
    return points.min() - margin, points.max() + margin


def _colour(ranking: Ranking, row: Setting) -> str:
    if row.identity == ranking.baseline.identity:
        return "black"
    return COLOURS[0 if row.identity == ranking.winner.identity else 1]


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
    lines = textwrap.fill(printable(text), 115)
    part.supxlabel(lines, x=0.01, ha="left", size=7, color="0.25")
