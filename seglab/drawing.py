"""Masks over pictures, and grids of pictures with a legend."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np

from seglab.labels import LabelScheme
from seglab.sample import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MASK_OPACITY = 0.5
PANEL_INCHES = 3.2
TITLE_LINE_INCHES = 0.2
LEGEND_LINE_INCHES = 0.22
CHARACTERS_AN_INCH = 12
LEGEND_LIMIT = 60
NAME_LIMIT = 28


def overlay(picture: Array, mask: Array, labels: LabelScheme) -> Array:
    """Tint an RGB picture with its mask's class colours. Ignored pixels are striped grey."""
    ignored = mask == labels.ignore_label
    if labels.soft:
        opacity = MASK_OPACITY * np.clip(mask, 0, 1)[..., None]
        tint = np.asarray(labels.colours[-1])
    else:
        opacity = MASK_OPACITY
        tint = labels.colourise(mask)
    opacity = np.where(ignored[..., None], MASK_OPACITY, opacity)
    tint = np.where(ignored[..., None], _stripes(*mask.shape)[..., None], tint)
    return np.rint(picture * (1 - opacity) + tint * opacity).astype(np.uint8)


def shrink(values: Array, side: int) -> Array:
    """A picture (averaged) or a mask (sampled), no longer than `side` in either direction."""
    scale = side / max(values.shape[:2])
    if scale >= 1:
        return values
    height, width = (max(1, round(length * scale)) for length in values.shape[:2])
    method = cv2.INTER_AREA if values.ndim == 3 else cv2.INTER_NEAREST_EXACT
    return cv2.resize(values, (width, height), interpolation=method)


def classes_in(masks: Iterable[Array], labels: LabelScheme) -> list[int]:
    """The classes that some masks show, for a legend that lists no others."""
    if labels.soft:
        return [labels.num_classes - 1]
    values = {int(value) for mask in masks for value in np.unique(mask)}
    return sorted(value for value in values if 0 <= value < labels.num_classes)


def panel_figure(
    rows: Sequence[Sequence[Array]],
    column_titles: Sequence[str] = (),
    labels: LabelScheme | None = None,
    row_titles: Sequence[str] | None = None,
    *,
    captions: Sequence[Sequence[str]] | None = None,
    classes: Sequence[int] | None = None,
) -> Figure:
    """A grid of RGB pictures. `captions` titles every panel; `classes` shortens the legend."""
    from matplotlib.figure import Figure

    columns = max(len(row) for row in rows)
    aspect = float(np.clip(max(p.shape[0] / p.shape[1] for row in rows for p in row), 0.25, 1.5))
    panel_width = PANEL_INCHES * min(1, 0.7 / aspect)
    titles = [[_wrap(title, panel_width) for title in row] for row in captions or [column_titles]]
    title_lines = sum(max((t.count("\n") + 1 for t in row), default=0) for row in titles)
    height = len(rows) * (panel_width * aspect + 0.1) + title_lines * TITLE_LINE_INCHES
    width = columns * panel_width + (0.4 if row_titles else 0)
    figure = Figure(figsize=(width, height + 0.1), dpi=110, layout="constrained")
    grid = figure.subplots(len(rows), columns, squeeze=False)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    for row_axes, row in zip(grid, rows, strict=True):
        for axes, picture in zip(row_axes, row, strict=False):
            axes.imshow(picture)
    for row_axes, row_of_titles in zip(grid, titles, strict=False):
        for axes, title in zip(row_axes, row_of_titles, strict=False):
            axes.set_title(title, fontsize=9, pad=3, parse_math=False)
    for axes, title in zip(grid[:, 0], row_titles or (), strict=False):
        axes.set_ylabel(_wrap(title, panel_width * aspect), fontsize=9, parse_math=False)
    if labels is not None:
        _add_legend(figure, labels, range(labels.num_classes) if classes is None else classes)
    return figure


def _add_legend(figure: Figure, labels: LabelScheme, classes: Sequence[int]) -> None:
    from matplotlib.patches import Patch

    shown = classes[:LEGEND_LIMIT]
    handles = [Patch(color=np.divide(labels.colours[index], 255)) for index in shown]
    names = [_shorten(labels.names[index]) for index in shown]
    if len(classes) > len(shown):
        handles.append(Patch(color="none"))
        names.append(f"and {len(classes) - len(shown)} more")
    handles.append(Patch(facecolor="0.75", edgecolor="0.25", hatch="////", linewidth=0))
    names.append("ignored")

    width, height = figure.get_size_inches()
    columns = max(1, int(width / (max(map(len, names)) / CHARACTERS_AN_INCH + 0.5)))
    figure.set_size_inches(width, height + LEGEND_LINE_INCHES * math.ceil(len(names) / columns))
    legend = figure.legend(
        handles,
        names,
        loc="outside lower center",
        ncols=columns,
        fontsize=9,
        frameon=False,
        handlelength=1.2,
        columnspacing=1.2,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def _stripes(height: int, width: int) -> Array:
    breadth = max(2, max(height, width) // 80)
    diagonal = np.add.outer(np.arange(height), np.arange(width))
    return np.where(diagonal // breadth % 2 == 0, np.uint8(48), np.uint8(208))


def _wrap(title: str, inches: float) -> str:
    characters = max(8, int(inches * CHARACTERS_AN_INCH))
    return "\n".join(textwrap.fill(line, characters) for line in title.splitlines())


def _shorten(name: str) -> str:
    return name if len(name) <= NAME_LIMIT else name[: NAME_LIMIT - 1] + "…"
