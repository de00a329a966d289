"""The mark by which seglab recognises its own predicted polygons when it reads them back.

CVAT and Label Studio keep only a polygon's label and vertices, so the mark is in the vertices. Each
coordinate is moved by 1 to 9 hundredths of a pixel, which changes no mask. The digit of x depends
only on its vertex, and shows that a polygon was predicted. The digit of y is a checksum of all the
image's polygons, and shows that none was changed. An empty prediction has no vertex, and a tool may
round coordinates, so the checksum is also stored in a field.
"""

import hashlib
import json
from collections.abc import Sequence

MARK_FIELD = "seglab_prediction"
"""The checksum's key: at the top of a labelme file, and in an entry of COCO's `images`."""
VERTICES_PROBED = 8

Polygon = tuple[str, Sequence[Sequence[float]]]
"""A label, and the x and y of each vertex."""
Vertex = tuple[str, int, int]
"""A label, and an x and y in half pixels."""


def marked(polygons: Sequence[Polygon]) -> tuple[list[list[list[float]]], str]:
    """Return the marked vertices of each of an image's polygons, and the value of `MARK_FIELD`.

    The vertices must lie on whole or half pixels.
    """
    digits, checksum = _y_digits(polygons)

    def moved(vertex: Vertex) -> list[float]:
        _, x, y = vertex
        return [(50 * x + _x_digit(x, y)) / 100, (50 * y + digits[vertex]) / 100]

    return [list(map(moved, _vertices(polygon))) for polygon in polygons], checksum


def was_predicted(polygon: Polygon) -> bool:
    """Return whether a polygon began as a prediction, even if it was edited since."""
    near = ((x, y) for x, y in polygon[1][:VERTICES_PROBED] if x % 0.5 < 0.1 and 0 < _digit(y) < 10)
    return len({(x, y) for x, y in near if _digit(x) == _x_digit(round(2 * x), round(2 * y))}) >= 3


def is_unchanged(polygons: Sequence[Polygon], field: object = None) -> bool:
    """Return whether an image's polygons are as `marked` returned them, in any order."""
    digits, checksum = _y_digits(polygons)
    return field == checksum or (
        any(map(was_predicted, polygons))
        and all(
            _digit(y) in (digits[vertex], 0)  # A tool may clip a vertex to the image.
            for polygon in polygons
            for vertex, (_, y) in zip(_vertices(polygon), polygon[1], strict=True)
        )
    )


def _vertices(polygon: Polygon) -> list[Vertex]:
    return [(polygon[0].strip(), round(2 * x), round(2 * y)) for x, y in polygon[1]]


def _digit(coordinate: float) -> int:
    return round(100 * coordinate) % 50


def _x_digit(x: int, y: int) -> int:
    return 1 + (x + 4 * y) % 9


def _y_digits(polygons: Sequence[Polygon]) -> tuple[dict[Vertex, int], str]:
    """Return each vertex's digit of the checksum, and the checksum as text."""
    vertices = sorted({vertex for polygon in polygons for vertex in _vertices(polygon)})
    checksum = hashlib.shake_128(json.dumps(vertices).encode())
    digits = (1 + byte % 9 for byte in checksum.digest(len(vertices)))
    return dict(zip(vertices, digits, strict=True)), checksum.hexdigest(8)
