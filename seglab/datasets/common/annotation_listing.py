"""The list of an annotated dataset's images: their splits, and how fully each one is labelled."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array
from seglab.datasets.common.annotation_mark import is_unchanged, was_predicted
from seglab.labels import is_background_name
from seglab.sources.files import Names
from seglab.sources.split_names import splits_of_values
from seglab.sources.storage import without_suffix

BACKGROUND, FOREGROUND = "background", "foreground"
IGNORED = "__ignore__"
"""labelme's name for a region that is left out of the loss and the metrics."""
IGNORED_LABELS = ("ignore", IGNORED)
LEAST_UNLABELLED = 0.1
"""Shapes that leave less than this share of an image uncovered label all of it."""
ERASES_BELOW, STANDS_FREE_ABOVE = 0.5, 0.9
"""The values of `_free_outline` at which a shape named background has a clear meaning."""

Content = Literal[
    "missing",  # No annotation.
    "empty",  # An annotation with no shape.
    "predicted",  # A prediction by seglab that nobody has changed.
    "corrected",  # A prediction that was edited. It labels every pixel.
    "strokes",  # Only lines and points, some of which are named background.
    "lines of several classes",
    "lines of one class",
    "strokes or areas",  # Lines beside areas, or only background. The other images decide.
    "background",  # Areas, with a shape named background.
    "areas",
]
"""What an image's annotation holds."""
LINES: tuple[Content, ...] = ("strokes", "lines of several classes", "lines of one class")
DRAWN: tuple[Content, ...] = (*LINES, "strokes or areas", "background", "areas")
WITHOUT_OBJECTS: tuple[Content, ...] = ("missing", "empty", "predicted")


class Shape(NamedTuple):
    """One parsed shape, in pixels. What `geometry` holds depends on `kind`; a point is a "line"."""

    label: str
    kind: str = "mask"
    geometry: Any = None
    depth: int = 0


class Entry(NamedTuple):
    """An image's path and its annotation.

    `files` has the path of each of the annotation's files on a line of its own, and `record` has
    whatever else the format needs to read it. If `split` is "", the image's folder gives the split.
    """

    image: str
    content: Content = "missing"
    files: str = ""
    record: str = ""
    split: str = ""


class Listing:
    """A list of `Entry`, packed into flat buffers so that forked workers do not copy it.

    `labels` are the names in the annotations. `faults` has the errors of each split, and under ""
    those that concern all splits.
    """

    def __init__(
        self,
        entries: Iterable[Entry],
        labels: Iterable[str] = (),
        faults: Mapping[str, Sequence[Fault]] | None = None,
    ) -> None:
        rows = list(entries)
        self._columns = [Names(row[at] for row in rows) for at in range(len(Entry._fields))]
        self.images, self.contents, self.files, self.records, _ = self._columns
        self.labels, self.faults = in_natural_order(labels), faults or {}

    def __getitem__(self, index: int) -> Entry:
        return Entry._make(column[index] for column in self._columns)

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry._make, zip(*self._columns, strict=True))


def content_of(shapes: Sequence[Shape], mark: object = None, is_checked: bool = False) -> Content:
    """Classify an image's shapes. `mark` is the annotation's `MARK_FIELD`, if it has one.

    `is_checked` says that the user has accepted a prediction as it is.
    """
    polygons = [(shape.label, shape.geometry) for shape in shapes if shape.kind == "polygon"]
    with suppress(TypeError, ValueError, ArithmeticError):  # Drawing reports faulty coordinates.
        has_predicted_polygon = any(map(was_predicted, polygons))
        may_be_unchanged = len(polygons) == len(shapes) and not is_checked
        if (mark or has_predicted_polygon) and may_be_unchanged and is_unchanged(polygons, mark):
            return "predicted"
        if has_predicted_polygon:
            return "corrected"
    labels = {shape.label for shape in shapes}.difference(IGNORED_LABELS)
    has_background = any(map(is_background_name, labels))
    kinds = {shape.kind for shape in shapes if shape.label in labels}
    if kinds == {"line"}:
        lines: Content = "lines of several classes" if len(labels) > 1 else "lines of one class"
        return "strokes" if has_background else lines
    if has_background:
        return "strokes or areas" if all(map(is_background_name, labels)) else "background"
    if "line" in kinds:
        return "strokes or areas"
    return "corrected" if mark else "areas" if shapes else "empty"


def has_added_boxes(shapes: Sequence[Shape]) -> bool:
    """Return whether a prediction has boxes. Label Studio adds one to each polygon on import."""
    polygons = ((shape.label, shape.geometry) for shape in shapes if shape.kind == "polygon")
    return any(shape.kind == "box" for shape in shapes) and any(map(was_predicted, polygons))


def choose_partial(counts: Counter[str], masks: Iterable[Array]) -> tuple[list[Content], str]:
    """Return the contents whose labels are partial, and what is unclear about that, or "".

    `counts` has the number of images of each `Content`. `masks` belong to some images whose content
    is "background". They have 0 for the background, and -1 for the pixels that no shape covers.
    """
    shares = [_free_outline(mask) for mask in masks if mask.max() > 0]
    partial, doubt, free_share = list[Content](), "", np.median(shares or 0)
    if free_share > STANDS_FREE_ABOVE:
        partial.append("background")
        if counts["background"] + counts["strokes or areas"] > counts["areas"]:
            partial.append("areas")  # These merely lack a sample of the background.
    elif free_share >= ERASES_BELOW:
        doubt = "has shapes named background that may either trim objects or be samples"
    several, single = counts["lines of several classes"], counts["lines of one class"]
    areas = counts["areas"] + counts["strokes or areas"]
    if partial or counts["strokes"] or several > single + areas:
        partial += (*LINES, "strokes or areas")
    elif several + single > areas:
        doubt = "has only lines and points, and none of them is named background"
    return [content for content in partial if counts[content]], doubt


def _free_outline(mask: Array) -> float:
    """Return the share of the background's outline that borders on uncovered pixels.

    A shape that cuts a hole in an object, or fills the frame, has 0. A stroke in the open has 1.
    """
    outline = (cv2.dilate((mask == 0).astype(np.uint8), np.ones((3, 3))) > 0) & (mask != 0)
    is_sparse = outline.any() and (mask < 0).mean() >= LEAST_UNLABELLED
    return float((mask[outline] < 0).mean()) if is_sparse else 0


@lru_cache(maxsize=1024)
def split_of_folder(folder: str) -> str | None:
    """Return the split that a folder's path names ("train" for `images/train2017`), or None."""
    return next(iter(splits_of_values(folder.split("/")).values()), None)


def split_of_image(name: str) -> str | None:
    return split_of_folder(posixpath.dirname(name))


def splits_by_folder(names: Iterable[str], root: Path) -> dict[str, str]:
    """Map file paths to the splits that their folders name. Other files count as train."""
    splits = {name: split_of_image(name) for name in names}
    first = {split: name for name, split in reversed(splits.items())}
    if None in first and "train" in first:
        raise DataError(
            f"{root}: {first[None]} is in no split, but {first['train']} is in train. "
            "Move it into a split's folder."
        )
    return {name: split or "train" for name, split in splits.items()}


def by_stem(images: Iterable[str]) -> dict[str, list[str]]:
    """Group image paths by their file name without its extension."""
    groups = defaultdict(list)
    for name in images:
        groups[posixpath.basename(without_suffix(name))].append(name)
    return groups


def in_natural_order(labels: Iterable[str]) -> list[str]:
    """Return the distinct labels, sorted: numbers first by value, then names alphabetically."""
    return sorted(set(labels), key=lambda x: (int(x) if x.isdecimal() else float("inf"), x))
