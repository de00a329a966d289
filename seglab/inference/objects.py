"""Finding and measuring the connected objects of a mask, in strips to bound memory."""

from collections.abc import Iterator

import cv2
import numpy as np

from seglab.core.sample import Array
from seglab.inference.windows import split

PIXELS_IN_A_STRIP = 2**22


def class_boxes(mask: Array) -> Iterator[tuple[int, tuple[slice, slice]]]:
    """Yield 0 with the whole mask's slices, then each other value in it with its bounding box."""
    from scipy.ndimage import find_objects

    boxes = [(slice(0, None), slice(0, None)), *find_objects(mask)]
    return ((value, box) for value, box in enumerate(boxes) if box)


def measure_objects(mask: Array, label: int) -> Array:
    """Measure each object of a class, ordered by top edge. Pixels that touch at a corner connect.

    Returns a row for each object: pixels, centroid x and y, and left, top, width and height.
    """
    from scipy.sparse import coo_array, csgraph

    height, width = mask.shape
    sums, boxes, touching, total = [], [], [], 0
    above = np.full(width, -1)  # The piece at each pixel of the previous row, or -1.
    for rows in split(height, PIXELS_IN_A_STRIP // width):
        inside = np.equal(mask[rows.start : rows.stop], label, order="C").view(np.uint8)
        count, pieces, stats, centres = cv2.connectedComponentsWithStats(inside, connectivity=8)
        origin = np.array([0, rows.start])
        corner, size, pixels = stats[1:, :2] + origin, stats[1:, 2:4], stats[1:, 4:]
        sums.append(np.hstack([pixels, np.rint((centres[1:] + origin) * pixels)]))
        boxes.append(np.hstack([corner, -(corner + size)]))  # So that a minimum merges boxes.
        first, last = np.where(pieces[[0, -1]] > 0, pieces[[0, -1]] + total - 1, -1)
        padded = np.pad(above, 1, constant_values=-1)
        pairs = np.hstack([[padded[shift : shift + width], first] for shift in range(3)])
        touching.append(np.unique(pairs[:, (pairs >= 0).all(0)], axis=1))
        above, total = last, total + count - 1

    links = np.hstack(touching)
    graph = coo_array((np.ones(links.shape[1]), tuple(links)), shape=(total + 1, total + 1))
    object_of = csgraph.connected_components(graph, directed=False)[1][:total]
    count = object_of.max(initial=-1) + 1
    summed, box = np.zeros((count, 3)), np.full((count, 4), max(height, width))
    np.add.at(summed, object_of, np.vstack(sums))
    np.minimum.at(box, object_of, np.vstack(boxes))
    pixels, corner = summed[:, :1], box[:, :2]
    table = np.hstack([pixels, summed[:, 1:] / pixels, corner, -box[:, 2:] - corner])
    return table[np.lexsort(corner.T)]
