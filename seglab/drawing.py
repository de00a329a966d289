"""Drawing mask overlays, and figures that show a grid of images with a legend."""

from __future__ import annotations

import base64
import io
import math
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from seglab.core.sample import Array, Size
from seglab.labels import LabelScheme

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MASK_OPACITY, STRIPE_OPACITY = 0.5, 0.3
STROKE_PIXELS = 7
"""A labelled region that is narrower than this, between ignored pixels, is drawn as a stroke."""
PANEL_INCHES = 3.2
GAP_INCHES = 0.06
FONT_POINTS = 9
TITLE_LINE_INCHES = 0.155
LEGEND_LINE_INCHES = 0.2
CHARACTERS_AN_INCH = 13
LEGEND_LIMIT = 60
NAME_LIMIT = 28
PATH_LIMIT = 72


class Grid(NamedTuple):
    """Rows of RGB images with their captions and legend. `panel_figure(*grid)` draws it."""

    rows: Sequence[Sequence[Array]]
    captions: Sequence[Sequence[str]]
    labels: LabelScheme | None = None
    classes: Sequence[int] = ()
    row_titles: Sequence[str] = ()


def overlay(image: Array, mask: Array, labels: LabelScheme, rows: slice = slice(None)) -> Array:
    """Return an RGB image with each region of `mask` tinted and outlined in its class's colour.

    The background class stays uncoloured, and ignored pixels are striped grey. To draw a large
    image in strips, pass the whole mask, one strip of the image, and that strip's `rows`.
    """
    part, image = mask[rows], np.ascontiguousarray(image)
    if labels.soft:
        opacity = (MASK_OPACITY * np.clip(part, 0, 1))[..., None]
        result = np.rint(image * (1 - opacity) + opacity * labels.colours[-1]).astype(np.uint8)
    else:
        tint = labels.colourise(part)
        result = _blend(image, tint)
        cv2.copyTo(tint, _borders(mask, rows).view(np.uint8), result)
        if labels.background is not None:
            cv2.copyTo(image, (part == labels.background).view(np.uint8), result)
    if (ignored := part == labels.ignore_label).any():
        stripes = cv2.cvtColor(_stripes(mask, rows), cv2.COLOR_GRAY2RGB)
        cv2.copyTo(_blend(image, stripes, STRIPE_OPACITY), ignored.view(np.uint8), result)
    return result


def overlay_ground_truth(image: Array, mask: Array, labels: LabelScheme) -> Array:
    """Overlay a mask of any size on a thumbnail. Thin strokes are opaque, white for background."""
    mask = shrink_mask(mask, (len(image), image.shape[1]), labels)
    result = overlay(image, mask, labels)
    if not labels.soft:
        labelled, wider = (mask != labels.ignore_label).view(np.uint8), np.ones((3, 3))
        interiors = cv2.erode(labelled, np.ones((STROKE_PIXELS,) * 2))
        strokes = labelled > cv2.dilate(interiors, np.ones((3 * STROKE_PIXELS,) * 2))
        paint = labels.colourise(classes := cv2.erode(mask, wider))
        paint[classes == labels.background] = 255
        cv2.copyTo(paint, cv2.dilate(strokes.view(np.uint8), wider), result)
    return result


def _blend(image: Array, tint: Array, opacity: float = MASK_OPACITY) -> Array:
    return cv2.addWeighted(image, 1 - opacity, tint, opacity, 0)


def shrink(values: Array, side: int) -> Array:
    """Downscale an image (area averaging) or a mask (nearest) to at most `side` pixels a side."""
    scale = side / max(values.shape[:2])
    if scale >= 1:
        return values
    height, width = (max(1, round(length * scale)) for length in values.shape[:2])
    method = cv2.INTER_AREA if values.ndim == 3 else cv2.INTER_NEAREST_EXACT
    return cv2.resize(values, (width, height), interpolation=method)


def shrink_mask(mask: Array, size: Size, labels: LabelScheme) -> Array:
    """Resize a mask to `size`. Labelled pixels win over ignored ones, so thin strokes survive."""
    window = np.ones([math.ceil(old / new) for old, new in zip(mask.shape, size, strict=True)])
    values = mask if mask.dtype.kind == "f" else mask.astype(labels.dtype, copy=False)
    # Erosion takes the lowest value nearby, and the ignore label is above every class.
    nearest, lowest = (
        cv2.resize(each, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        for each in (values, cv2.erode(values, window))
    )
    return np.where(nearest == labels.ignore_label, lowest, nearest)


def short_path(path: str) -> str:
    """Shorten a long path for a caption by replacing its middle with an ellipsis."""
    if len(path) <= PATH_LIMIT:
        return path
    return f"{path[: PATH_LIMIT // 3]}…{path[PATH_LIMIT // 3 - PATH_LIMIT + 1 :]}"


def classes_in(masks: Iterable[Array], labels: LabelScheme) -> list[int]:
    """Return the indices of the classes that occur in these masks, for use in a legend."""
    if labels.soft:
        return [labels.num_classes - 1]
    values = {int(value) for mask in masks for value in np.unique(mask)}
    return sorted(value for value in values if 0 <= value < labels.num_classes)


def panel_figure(
    rows: Sequence[Sequence[Array]],
    captions: Sequence[Sequence[str]],
    labels: LabelScheme | None = None,
    classes: Sequence[int] = (),
    row_titles: Sequence[str] = (),
    panel_inches: float = PANEL_INCHES,
) -> Figure:
    """Return a Matplotlib figure that shows `rows` of RGB images in a grid.

    `captions[r]` lists the titles of the images in row r, and may be empty. If `labels` is given, a
    legend shows the name and colour of each class index in `classes`.
    """
    from matplotlib.figure import Figure

    aspects = [float(np.clip(max(p.shape[0] / p.shape[1] for p in row), 0.2, 1.5)) for row in rows]
    width = panel_inches * min(1, 0.8 / max(aspects))
    above = [[_wrap(title, width) for title in titles] for titles in captions]
    beside = [_wrap(title, width * aspects[row]) for row, title in enumerate(row_titles)]

    # Place gaps and images directly, in inches: Matplotlib's layout engines are looser and slower.
    widths = [_margin(beside), *[width, GAP_INCHES] * max(map(len, rows))]
    figure, heights = Figure(figsize=(sum(widths), 1), dpi=110), []
    for titles, aspect in zip(above, aspects, strict=True):
        heights += [_margin(titles), width * aspect]
    heights.append(GAP_INCHES + (_add_legend(figure, labels, classes) if labels else 0))
    figure.set_figheight(sum(heights))
    figure.subplots_adjust(left=0, bottom=0, right=1, top=1, wspace=0, hspace=0)
    shape = len(heights), len(widths)
    grid = figure.add_gridspec(*shape, width_ratios=widths, height_ratios=heights)
    for row, images in enumerate(rows):
        for column, (image, title) in enumerate(zip_longest(images, above[row], fillvalue="")):
            cell = grid[2 * row + 1, 2 * column + 1]
            axes = figure.add_subplot(cell, xticks=[], yticks=[], frame_on=False, anchor="N")
            axes.imshow(image)
            axes.set_title(title, fontsize=FONT_POINTS, pad=3, y=1, **text_style(title))
            if beside and not column:
                axes.set_ylabel(
                    beside[row], fontsize=FONT_POINTS, labelpad=3, **text_style(beside[row])
                )
    return figure


def legend_entries(labels: LabelScheme, classes: Sequence[int]) -> list[tuple[str, str | None]]:
    """Return each class's name and `#rrggbb` colour. The uncoloured background has None."""
    clear = None if labels.soft else labels.background
    entries = [
        (labels.names[index], None if index == clear else "#" + bytes(labels.colours[index]).hex())
        for index in classes[:LEGEND_LIMIT]
    ]
    if more := len(classes) - len(entries):
        entries.append((f"and {more} more", "#00000000"))
    return entries


def data_uri(image: Array) -> str:
    """Encode an RGB image as a JPEG that an HTML page can hold."""
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _add_legend(figure: Figure, labels: LabelScheme, classes: Sequence[int]) -> float:
    """Add the class legend to the figure, and return its height in inches."""
    from matplotlib.patches import Patch

    names, handles = [], []
    for index, (name, colour) in zip(classes, legend_entries(labels, classes), strict=False):
        name = name if _drawable(name) == name else f"{index}: {_drawable(name)}"
        names.append(name if len(name) <= NAME_LIMIT else name[: NAME_LIMIT - 1] + "…")
        handles.append(Patch(facecolor=colour or "none", edgecolor=colour or "0.5", linewidth=0.5))
    handles.append(Patch(facecolor="0.75", edgecolor="0.25", hatch="////", linewidth=0))
    names.append("ignored")

    entry_width = max(map(len, names)) / CHARACTERS_AN_INCH + 0.4
    lines = math.ceil(len(names) / max(1, int(figure.get_figwidth() / entry_width)))
    legend = figure.legend(
        handles,
        names,
        loc="lower center",
        ncols=math.ceil(len(names) / lines),
        fontsize=FONT_POINTS,
        frameon=False,
        handlelength=1.2,
        handletextpad=0.4,
        columnspacing=1.2,
        borderaxespad=0.2,
    )
    for text in legend.get_texts():
        text.set(**text_style(text.get_text()))
    return (lines + 0.3) * LEGEND_LINE_INCHES


def _margin(texts: Sequence[str]) -> float:
    """Return the space, in inches, to leave beside an image for the tallest of these captions."""
    lines = max((len(text.splitlines()) for text in texts), default=0)
    return GAP_INCHES + (lines and lines * TITLE_LINE_INCHES + GAP_INCHES)


def _borders(mask: Array, rows: slice) -> Array:
    """Return a boolean array that marks the class boundaries in these `rows` of a mask."""
    start, stop, _ = rows.indices(len(mask))
    above, cross = min(start, 1), cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    around = mask[start - above : stop + 1].astype(np.uint16)
    return cv2.morphologyEx(around, cv2.MORPH_GRADIENT, cross)[above : above + stop - start] > 0


def _stripes(mask: Array, rows: slice) -> Array:
    breadth = max(2, max(mask.shape) // 80)
    diagonal = np.add.outer(np.arange(len(mask))[rows], np.arange(mask.shape[1]))
    return np.where(diagonal // breadth % 2 == 0, np.uint8(48), np.uint8(208))


def _wrap(title: str, inches: float) -> str:
    characters = max(8, int(inches * CHARACTERS_AN_INCH))
    return "\n".join(textwrap.fill(_drawable(line), characters) for line in title.splitlines())


def text_style(text: str) -> dict[str, Any]:
    """Return Matplotlib options that draw `text` as it is: no maths, and fonts for its scripts."""
    families = filter(None, map(_font_with, text.replace("\n", "")))
    return {"parse_math": False, "family": list(dict.fromkeys([_font_with("a"), *families]))}


def _drawable(text: str) -> str:
    """Replace each character that no font has with `?`, so that Matplotlib does not warn."""
    return "".join(letter if _font_with(letter) else "?" for letter in text)


@cache
def _font_with(letter: str) -> str | None:
    """Name an installed font that has this character, preferring Matplotlib's default."""
    from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

    # Matplotlib's Last Resort font has a placeholder for every character.
    files = sorted(font.fname for font in fontManager.ttflist if "Last Resort" not in font.name)
    fonts = map(get_font, [findfont(FontProperties()), *files])
    return next((font.family_name for font in fonts if font.get_char_index(ord(letter))), None)
