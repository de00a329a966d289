"""A mask's regions as polygons that follow the edges of its pixels, in bounded memory."""

import itertools
from collections.abc import Iterator

import cv2
import numpy as np

from seglab.core.sample import Array
from seglab.labels import LabelScheme, is_background_name

POLYGONS_AT_ONCE = 2048
SIDES_IN_A_BAND = 2**19
"""Of pixels on a class's left and right borders. Each may cost 800 bytes on its way to a file."""
INSIDE, UNFINISHED = 1, 2

Polygon = list[Array]
"""Closed rings of (N, 2) points: the outline, then any holes."""


def regions(mask: Array, labels: LabelScheme) -> Iterator[tuple[int, list[Polygon]]]:
    """Batches of polygons with their class. One that is named as the background has none."""
    from scipy.ndimage import find_objects

    boxes = [(slice(0, None), slice(0, None)), *find_objects(mask, labels.num_classes - 1)]
    for label, box in enumerate(boxes[: labels.num_classes]):
        if box is None or is_background_name(labels.names[label]):
            continue
        for top, part in _parts(np.equal(mask[box], label, order="C").view(np.uint8)):
            polygons = _traced(part, box[1].start, box[0].start + top)
            while batch := list(itertools.islice(polygons, POLYGONS_AT_ONCE)):
                yield label, batch


def _parts(pixels: Array) -> Iterator[tuple[int, Array]]:
    """Deal out the pixels, two bands of rows at a time, since GDAL holds all that it traces.

    A region that goes on below the second band waits for the next turn. Only one that also
    reaches into the first band is cut.
    """
    sides = np.cumsum([np.count_nonzero(row[1:] != row[:-1]) for row in pixels])
    starts = [0, *(np.flatnonzero(np.diff(sides // SIDES_IN_A_BAND)) + 1).tolist()]
    for top, middle, bottom in zip(starts, starts[1:], starts[2:], strict=False):
        part = pixels[top:bottom].copy()
        for column in np.flatnonzero(part[-1]).tolist():
            if part[-1, column] == INSIDE:
                cv2.floodFill(part, None, (column, len(part) - 1), (UNFINISHED,), flags=4)
        lower = part[middle - top :]
        pixels[middle:bottom] = waiting = lower == UNFINISHED
        lower[waiting] = 0
        yield top, np.minimum(part, INSIDE, out=part)
    top = starts[max(len(starts) - 2, 0)]
    yield top, pixels[top:]


def _traced(part: Array, left: int, top: int) -> Iterator[Polygon]:
    from rasterio import Affine
    from rasterio.features import shapes

    # Pixels that touch only at a corner stay apart: a ring through it would not be valid.
    found = shapes(part, part, connectivity=4, transform=Affine.translation(left, top))
    for shape, _ in found:
        yield [np.array(ring) for ring in shape.pop("coordinates")]
