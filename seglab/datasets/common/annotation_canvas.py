"""`Canvas`, on which a format draws one image's annotation as a mask of class indices."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array, Size
from seglab.sources.images import Blob
from seglab.sources.source import NO_CLASSES, Reading

LARGEST_COORDINATE = 1e6
LONG_RUN = 64
"""From this mean length, runs are filled one by one, which takes less time and memory."""
THINNEST_STROKE, SIDE_PER_STROKE = 3, 200
"""A stroke is a 200th as wide as its image's longer side, and at least 3 pixels."""

Boxes = Literal["refuse", "ignore", "fill"]


@dataclass(frozen=True)
class Runs:
    """An object's pixels in a flattened mask, as the start and the length of each run."""

    starts: Array
    lengths: Array

    def __len__(self) -> int:
        return int(self.lengths.sum())

    def fill(self, mask: Array, number: int) -> None:
        """Set these pixels of a flattened mask to `number`."""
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
        """The mask value that is left out of the loss and the metrics."""
        return self.reading.labels.ignore_label

    def error(self, kind: str, detail: str, fix: str) -> DataError:
        """Return the error for a fault in this annotation."""
        return DataError.of(Fault(kind, self.annotation.name, detail, fix))

    def number(self, label: str) -> int:
        """Return the class index for a label name. Raise DataError if the label is not a class."""
        if label not in self.numbers:
            fix = (
                "Map it to a class with dataset.label_map, or drop all such labels with "
                "dataset.others=background or dataset.others=ignore."
            )
            detail = f"has the label '{label}', which is none of the classes"
            raise self.error("unknown class", detail, fix)
        return self.numbers[label]

    def box_number(self, number: int, boxes: Boxes) -> int:
        """Return the mask value with which to fill an object that has only a bounding box.

        `boxes` decides: "fill" returns the class index `number`, "ignore" returns the ignore label,
        and "refuse" raises DataError.
        """
        if boxes == "refuse":
            fix = (
                "Export polygons, not boxes. Or ignore the pixels inside boxes with "
                "dataset.boxes=ignore, or fill each box with its class with dataset.boxes=fill."
            )
            raise self.error("box without outline", "has an object with only a box", fix)
        return number if boxes == "fill" else self.ignore_label

    def check_size(self, height: int | None, width: int | None, file: str | None = None) -> None:
        """Raise DataError if an annotation states a height and width that are not the image's."""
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

    def paint(self, regions: Iterable[Region], order: Literal["C", "F"] = "C") -> Array:
        """Draw the regions into a new mask of class indices. Smaller regions cover larger ones.

        `order` says whether the regions' pixel indices are row-major ("C") or column-major ("F").
        """
        mask = self.blank().ravel()
        for number, pixels, _ in sorted(regions, key=lambda r: (-r.depth, -len(r.pixels))):
            if isinstance(pixels, Runs):
                pixels.fill(mask, number)
            else:
                mask[pixels] = number
        return mask.reshape(self.size, order=order)


def faulty_annotation(file: str, detail: str) -> DataError:
    """Return the error for an annotation that cannot be parsed or drawn."""
    fix = "Correct it in the tool that made it, and export again."
    return DataError.of(Fault("faulty annotation", file, detail, fix))


def points_of(numbers: object) -> Array:
    """Convert a flat or nested list of coordinates to an (N, 2) array of x and y."""
    flat = np.asarray(numbers, np.float64).ravel()
    if len(flat) % 2 or not (np.abs(flat) < LARGEST_COORDINATE).all():
        raise ValueError("has a shape whose coordinates are not pairs of x and y near the image")
    return flat.reshape(-1, 2)


def pixels_of_runs(starts: Array, lengths: Array) -> Array:
    """Expand the runs of a run-length encoded mask into the flat indices of all their pixels."""
    return np.repeat(starts + lengths - lengths.cumsum(), lengths) + np.arange(lengths.sum())
