"""`Canvas`, on which a format draws one image's mask, and the rasterisers of common shapes."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array, Size
from seglab.sources.images import Blob
from seglab.sources.source import NO_CLASSES, Reading

LARGEST_COORDINATE = 1e6
LONGEST_OUTLINE = 4_000_000
"""The most pixels along one object's outline. A rasteriser's memory grows with this length."""
ELLIPSE_POINTS = 360
LONG_RUN = 64
"""From this mean length, runs are filled one by one, which takes less time and memory."""
THINNEST_STROKE, SIDE_PER_STROKE = 3, 200
"""A stroke is a 200th as wide as its image's longer side, and at least 3 pixels."""
UNKNOWN_FIX = (
    "Add such labels to dataset.classes, map them to a class with dataset.label_map, or drop them "
    "with dataset.others=background or dataset.others=ignore."
)
BOXES_FIX = "Export polygons, or add dataset.boxes=ignore or dataset.boxes=fill."
LINES_FIX = "Draw them 5 pixels wide with dataset.line_width=5, or drop them with a width of 0."

Order = Literal["C", "F"]
"""Whether a flattened mask is row-major ("C") or column-major ("F")."""
Boxes = Literal["refuse", "ignore", "fill"]


@dataclass(frozen=True)
class Runs:
    """An object's pixels in a flattened mask, as the start and the length of each run."""

    starts: Array
    lengths: Array

    def __len__(self) -> int:
        return int(self.lengths.sum())

    def fill(self, mask: Array, number: int) -> None:
        if len(self) < LONG_RUN * len(self.lengths):
            mask[pixels_of_runs(self.starts, self.lengths)] = number
            return
        for start, length in zip(self.starts.tolist(), self.lengths.tolist(), strict=True):
            mask[start : start + length] = number


class Region(NamedTuple):
    """One annotated object: its class index, and its pixels' places in the flattened mask."""

    number: int
    pixels: Array | Runs
    depth: float = 0
    """An object is drawn below those of a smaller depth whatever its size, as COCO's crowds are."""


@dataclass(frozen=True)
class Canvas:
    """Everything needed to draw one image's mask: its annotation, its size and the classes."""

    annotation: Blob
    size: Size
    reading: Reading
    numbers: Mapping[str, int]
    is_partial: bool = False
    background: int = 0

    @property
    def ignore_label(self) -> int:
        return self.reading.labels.ignore_label

    def error(self, kind: str, detail: str, fix: str) -> DataError:
        return DataError.of(Fault(kind, self.annotation.name, detail, fix))

    def number(self, label: str) -> int:
        if label not in self.numbers:
            raise self.error("unknown class", f"has the unknown label '{label}'", UNKNOWN_FIX)
        return self.numbers[label]

    def box_number(self, number: int, boxes: Boxes) -> int:
        """Return the mask value that fills an object of class `number` that has only a box."""
        if boxes == "refuse":
            raise self.error("box without outline", "has an object with only a box", BOXES_FIX)
        return number if boxes == "fill" else self.ignore_label

    def check_size(self, height: int | None, width: int | None, file: str | None = None) -> None:
        if not (height and width) or (stated := (int(height), int(width))) == self.size:
            return
        fix = "Use the images that were labelled, at the size that they had."
        if stated == self.size[::-1]:
            other = str(not self.reading.decoder.exif_orientation).lower()
            fix = f"If the image is rotated by its EXIF tag, try dataset.exif_orientation={other}."
        detail = "is for {1}x{0}, but the image is {3}x{2}".format(*stated, *self.size)
        raise DataError.of(Fault("size mismatch", file or self.annotation.name, detail, fix))

    def blank(self) -> Array:
        """Return a new mask to draw on. Its value is that of the pixels that no shape covers."""
        uncovered = self.ignore_label if self.is_partial else self.background
        return np.full(self.size, uncovered, self.reading.labels.dtype)

    def line_width(self, given: int | None) -> int | None:
        """Return the `given` width of lines and points, or for partial labels a default."""
        stroke = max(THINNEST_STROKE, max(self.size) // SIDE_PER_STROKE)
        return stroke if given is None and self.is_partial else given

    def convert(self, file: Blob, labels: Mapping[int, str | None], listed_in: str) -> Array:
        """Convert a mask file to class indices, given each value's label, or None to ignore it."""
        values = self.reading.decoder.mask(file, NO_CLASSES)
        self.check_size(values.shape[0], values.shape[1])
        if values.ndim > 2:
            raise ValueError("is in colour, but must hold class numbers")
        numbers = np.zeros(int(values.max()) + 1, self.reading.labels.dtype)
        for value in np.flatnonzero(np.bincount(values.ravel())).tolist():
            if value not in labels:
                raise ValueError(f"has the value {value}, which is no class in {listed_in}")
            label = labels[value]
            numbers[value] = self.ignore_label if label is None else self.number(label)
        return numbers[values]

    def regions(
        self, fill: Callable[[str, Any, Size], Runs], order: Order, boxes: Boxes, width: int | None
    ) -> list[Region]:
        """Rasterise a record of `[height, width, shapes]`. `fill` does all shapes but lines."""
        *size, shapes = json.loads(self.annotation.data) or (None, None, [])
        self.check_size(*size)
        regions, width = [], self.line_width(width)
        for label, kind, geometry, depth in shapes:
            if kind == "box":
                number = self.box_number(self.number(label), boxes)
                depth = math.inf if boxes == "ignore" else depth
                regions.append(Region(number, fill(kind, geometry, self.size), depth))
            elif kind != "line":
                regions.append(Region(self.number(label), fill(kind, geometry, self.size), depth))
            elif width:
                pixels = stroke(points_of(geometry), width, self.size, order)
                regions.append(Region(self.number(label), pixels, depth))
            elif width is None:
                detail = f"has a line or a point '{label}', which covers no area"
                raise self.error("line or point", detail, LINES_FIX)
        return regions

    def paint(self, regions: Iterable[Region], order: Order = "C") -> Array:
        """Draw the regions into a new mask of class indices. Smaller regions cover larger ones."""
        mask = self.blank().ravel()
        for number, pixels, _ in sorted(regions, key=lambda r: (-r.depth, -len(r.pixels))):
            if isinstance(pixels, Runs):
                pixels.fill(mask, number)
            else:
                mask[pixels] = number
        return mask.reshape(self.size, order=order)


def points_of(numbers: object) -> Array:
    """Convert a flat or nested list of coordinates to an (N, 2) array of x and y."""
    flat = np.asarray(numbers, np.float64).ravel()
    if len(flat) % 2 or not (np.abs(flat) < LARGEST_COORDINATE).all():
        raise ValueError("has a shape whose coordinates are not pairs of x and y near the image")
    return flat.reshape(-1, 2)


def pixels_of_runs(starts: Array, lengths: Array) -> Array:
    """Expand the runs of a run-length encoded mask into the flat indices of all their pixels."""
    return np.repeat(starts + lengths - lengths.cumsum(), lengths) + np.arange(lengths.sum())


def polygon_runs(kind: str, geometry: Any, size: Size) -> Runs:
    """Rasterise a polygon, box or ellipse to column-major runs."""
    if kind == "ellipse":
        centre, radii, degrees = geometry
        angles = np.linspace(0, 2 * math.pi, ELLIPSE_POINTS, endpoint=False)
        offsets = np.column_stack([np.cos(angles), np.sin(angles)]) * radii
        geometry = rotated(offsets + centre, centre, degrees)
    elif kind not in ("polygon", "box"):
        raise ValueError(f"has a shape of the unknown type '{kind}'")
    return coco_runs([geometry], size)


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
