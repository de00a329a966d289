"""Base classes for formats that draw a list of shapes for each image, and their rasterisers."""

import json
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from PIL import Image, ImageDraw

from seglab.core.sample import Array, Size
from seglab.datasets.common.annotation_canvas import Boxes, Canvas, Region, Runs, points_of
from seglab.datasets.common.annotation_files import PerSplitAnnotations
from seglab.datasets.common.annotation_listing import split_of_image
from seglab.datasets.common.annotation_reader import AnnotatedData

LONGEST_OUTLINE = 4_000_000
"""The most pixels along one object's outline. A rasteriser's memory grows with this length."""
ELLIPSE_POINTS = 360
LINES_FIX = (
    "Draw lines and points 5 pixels wide with dataset.line_width=5\n"
    "Or leave them out with dataset.line_width=0"
)


@dataclass(frozen=True, kw_only=True)
class ShapeData(AnnotatedData):
    """Base class for formats whose record for an image is `[height, width, shapes]`."""

    order: ClassVar[Literal["C", "F"]] = "F"
    """Whether the runs that `pixels` returns are row-major ("C") or column-major ("F")."""

    boxes: Boxes = "refuse"

    def drawing_options(self) -> object:
        return self.boxes, self.line_width

    def draw(self, canvas: Canvas) -> Array:
        return canvas.paint(self.regions(canvas), self.order)

    def regions(self, canvas: Canvas) -> list[Region]:
        """Rasterise each shape of an image."""
        height, width, shapes = json.loads(canvas.annotation.data) or (None, None, [])
        canvas.check_size(height, width)
        regions, line_width = [], canvas.line_width(self.line_width)
        for label, kind, geometry, depth in shapes:
            if kind == "line" and line_width == 0:
                continue
            if kind == "line" and line_width is None:
                detail = f"has a line or a point '{label}', which covers no area"
                raise canvas.error("line or point", detail, LINES_FIX)
            number = canvas.number(label)
            if kind == "box":
                number = canvas.box_number(number, self.boxes)
                depth = math.inf if self.boxes == "ignore" else depth
            if kind == "line":
                pixels = stroke(points_of(geometry), line_width or 1, canvas.size, self.order)
            else:
                pixels = self.pixels(kind, geometry, canvas.size)
            regions.append(Region(number, pixels, depth))
        return regions

    def pixels(self, kind: str, geometry: Any, size: Size) -> Runs:
        """Rasterise a polygon, box or ellipse. Override this to add a format's own kinds."""
        if kind == "ellipse":
            centre, radii, degrees = geometry
            angles = np.linspace(0, 2 * math.pi, ELLIPSE_POINTS, endpoint=False)
            offsets = np.column_stack([np.cos(angles), np.sin(angles)]) * radii
            geometry = rotated(offsets + centre, centre, degrees)
        elif kind not in ("polygon", "box"):
            raise ValueError(f"has a shape of the unknown type '{kind}'")
        return coco_runs([geometry], size)


@dataclass(frozen=True, kw_only=True)
class ExportedShapes(ShapeData, PerSplitAnnotations):
    """Base class for a labelling tool's export, in which the images' folders may name splits."""

    def drawing_options(self) -> object:
        return super().drawing_options(), self.parser()[1]

    def row_splits(self, file: str) -> list[str]:
        splits = [split_of_image(name) or "train" for name in self.indexes[file].images()]
        return splits if "train" in splits and file in self.files["train"] else []


def rotated(points: Any, pivot: Any, degrees: float) -> list[list[float]]:
    """Rotate (x, y) points about a pivot, clockwise as they are seen in the image."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return (np.subtract(points, pivot) @ [[cos, sin], [-sin, cos]] + pivot).round(6).tolist()


def runs_of(inside: Array, size: Size, order: str = "F", top: int = 0, left: int = 0) -> Runs:
    """Convert a boolean patch, which lies within an image of `size` at (top, left), to runs."""
    if order == "F":
        return runs_of(inside.T, size[::-1], "C", left, top)
    rows, columns = np.nonzero(np.diff(inside, prepend=False, append=False))
    edges = (rows + top) * size[1] + columns + left
    return Runs(edges[::2], edges[1::2] - edges[::2])


def check_outline(length: float) -> None:
    """Raise ValueError if an outline is too long to rasterise."""
    if length > LONGEST_OUTLINE:
        raise ValueError(f"has a shape whose outline is over {LONGEST_OUTLINE:,} pixels long")


def stroke(points: Array, width: int, size: Size, order: str) -> Runs:
    """Rasterise a line with round ends and joints, in its bounding box. One point gives a disc."""
    check_outline(np.abs(np.diff(points, axis=0)).sum())
    box = [points.min(axis=0) - width - 1, points.max(axis=0) + width + 2]
    (left, top), (right, bottom) = np.clip(box, 0, size[::-1]).astype(int).tolist()
    points = np.subtract(points, (left, top))
    pen = ImageDraw.Draw(image := Image.new("1", (max(right - left, 1), max(bottom - top, 1))))
    pen.line(points.ravel().tolist(), fill=1, width=width)
    for point in np.floor(points):
        pen.ellipse([*(point - (width - 1) // 2), *(point + width // 2)], fill=1)
        pen.point(point.tolist(), fill=1)
    return runs_of(np.asarray(image)[: bottom - top, : right - left] > 0, size, order, top, left)


def coco_runs(outline: Any, size: Size) -> Runs:
    """Convert a COCO `segmentation` (polygons or RLE) to column-major runs, as pycocotools does."""
    counts = outline["counts"] if isinstance(outline, dict) else _rasterised(outline, size)
    runs = np.array(_decompressed(counts) if isinstance(counts, str) else counts, np.int64)
    if (runs < 0).any() or (runs > size[0] * size[1]).any() or runs.sum() != size[0] * size[1]:
        raise ValueError("has run lengths that do not add up to the image")
    return Runs((runs.cumsum() - runs)[1::2], runs[1::2])


def _rasterised(polygons: list[Any], size: Size) -> str | list[int]:
    from pycocotools import mask

    parts = list(map(points_of, polygons if isinstance(polygons[0], list) else [polygons]))
    check_outline(sum(np.abs(np.diff(part, axis=0)).sum() for part in parts))
    # Two points have no area, and pycocotools would mistake them for a box.
    areas = [part.ravel().tolist() for part in parts if len(part) > 2]
    if not areas:
        return [size[0] * size[1]]
    return mask.merge(mask.frPyObjects(areas, *size))["counts"].decode()


def _decompressed(text: str) -> list[int]:
    """Decode a compressed COCO RLE string to run lengths. pycocotools only decodes to full masks.

    Each character holds five bits of a number. A sixth bit is set if the number continues.
    """
    runs: list[int] = []
    value = shift = 0
    for character in text.encode():
        bits = character - ord("0")
        value, shift = value | (bits & 31) << shift, shift + 5
        if not bits & 32:
            value -= 1 << shift if bits & 16 else 0
            runs.append(value + runs[-2] if len(runs) > 2 else value)
            value = shift = 0
    return runs
