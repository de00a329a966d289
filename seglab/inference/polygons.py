"""Tracing a mask's regions as polygons in bounded memory, and writing them as GeoJSON."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from typing import IO, Any

import cv2
import numpy as np

from seglab.core.errors import DataError
from seglab.core.sample import Array
from seglab.inference.georeference import Georeference, Projection
from seglab.labels import LabelScheme, is_background_name

LONGEST_EDGE = 32
"""Longer edges (in pixels) are subdivided: straight on the map, they curve in degrees."""
DECIMALS = 9
POLYGONS_AT_ONCE = 2048
SIDES_IN_A_BAND = 2**19
"""The number of vertical pixel edges in one band of rows. Each can take 800 bytes to trace."""
INSIDE, UNFINISHED = 1, 2

Polygon = list[Array]
"""Closed rings of (N, 2) points: the outline, then any holes."""


def write_geojson(
    file: IO[bytes], mask: Array, labels: LabelScheme, georeference: Georeference | None
) -> bool:
    """Write a feature for each region, and return whether it used longitude and latitude.

    Map coordinates are used if the coordinate system is not known to be the Earth's, and pixel
    coordinates if the image has no georeference.
    """
    projection = Projection(georeference) if georeference else None
    centre = np.array([mask.shape[::-1]]) / 2
    on_earth = projection is not None and projection.to_degrees(centre) is not None
    file.write(b'{"type":"FeatureCollection","features":[')
    separator = b"\n"
    for label, polygons in regions(mask, labels):
        sizes = [round(_size(polygon)) for polygon in polygons]
        if projection and on_earth:
            geometries = map(_on_globe, _in_degrees(polygons, projection))
        elif projection and projection.has_map:
            geometries = map(_geometry, _transformed(polygons, projection.to_map))
        else:
            geometries = map(_geometry, polygons)
        for geometry, pixels in zip(geometries, sizes, strict=True):
            properties = {"class": labels.names[label], "label": label, "pixels": pixels}
            feature = {"type": "Feature", "properties": properties, "geometry": geometry}
            file.write(separator + json.dumps(feature, separators=(",", ":")).encode())
            separator = b",\n"
    file.write(b"\n]}\n")
    return on_earth


def _in_degrees(polygons: list[Polygon], projection: Projection) -> list[Polygon]:
    def to_degrees(pixels: Array) -> Array:
        if (degrees := projection.to_degrees(pixels)) is None:
            raise DataError(
                "parts of it lie off the globe, where polygons have no coordinates. "
                "Mark those pixels as nodata, or leave out polygons=true."
            )
        return degrees

    return _transformed([list(map(_with_short_edges, polygon)) for polygon in polygons], to_degrees)


def _transformed(polygons: list[Polygon], move: Callable[[Array], Array]) -> list[Polygon]:
    rings = [ring for polygon in polygons for ring in polygon]
    ends = np.cumsum([len(ring) for ring in rings])
    moved = iter(np.split(move(np.concatenate(rings)), ends[:-1]))
    return [[next(moved) for _ in polygon] for polygon in polygons]


def _with_short_edges(ring: Array) -> Array:
    steps = np.diff(ring, axis=0)
    parts = np.ceil(np.abs(steps).max(axis=1) / LONGEST_EDGE).astype(int)
    if parts.max() <= 1:
        return ring
    edge = np.repeat(np.arange(len(steps)), parts)
    share = (np.arange(len(edge)) - (np.cumsum(parts) - parts)[edge]) / parts[edge]
    return np.concatenate([ring[edge] + steps[edge] * share[:, None], ring[-1:]])


def _on_globe(polygon: Polygon) -> dict[str, Any]:
    """Return the geometry as RFC 7946 requires: within -180 to 180, cut at the antimeridian."""
    longitudes = polygon[0][:, 0].round(DECIMALS)
    if np.abs(longitudes).max() <= 180 and np.abs(np.diff(longitudes)).max() <= 180:
        return _geometry(polygon)
    import shapely

    outline, *holes = map(_enclosed, polygon)
    region = outline.difference(shapely.union_all(holes), grid_size=10**-DECIMALS)
    parts = (part for part in shapely.get_parts(region) if part.area)
    cut = [[np.array(ring.coords) for ring in shapely.get_rings(part)] for part in parts]
    return {"type": "MultiPolygon", "coordinates": [_listed(_oriented(part)) for part in cut]}


def _enclosed(ring: Array) -> Any:
    """Return the region inside a ring, as shapely polygons between longitudes -180 and 180."""
    import shapely

    # Start at the point nearest a pole, so that a line from there to the pole crosses no edge.
    ring = np.roll(ring[:-1], -np.abs(ring[:-1, 1]).argmax(), axis=0)
    ring = np.concatenate([ring, ring[:1]])
    ring[:, 0] = np.unwrap(ring[:, 0], period=360)
    if abs(ring[-1, 0] - ring[0, 0]) > 180:  # It goes round the pole.
        pole = np.copysign(90, ring[0, 1])
        ring = np.concatenate([ring, [[ring[-1, 0], pole], [ring[0, 0], pole]]])
    world = shapely.box(-180, -90, 180, 90)
    turns = (
        shapely.make_valid(shapely.Polygon(np.add(ring, (shift, 0)))) for shift in (-360, 0, 360)
    )
    parts = shapely.get_parts([world.intersection(turn) for turn in turns])
    return shapely.union_all([part for part in parts if part.area], grid_size=10**-DECIMALS)


def _geometry(polygon: Polygon) -> dict[str, Any]:
    return {"type": "Polygon", "coordinates": _listed(_oriented(polygon))}


def _listed(polygon: Polygon) -> list[Any]:
    return [ring.round(DECIMALS).tolist() for ring in polygon]


def _oriented(polygon: Polygon) -> Polygon:
    """Orient the outline anticlockwise and the holes clockwise."""
    return [
        ring if (_signed_area(ring) > 0) == (number == 0) else ring[::-1]
        for number, ring in enumerate(polygon)
    ]


def _size(polygon: Polygon) -> float:
    outline, *holes = (abs(_signed_area(ring)) for ring in polygon)
    return outline - sum(holes)


def _signed_area(ring: Array) -> float:
    x, y = (ring - ring[0]).T  # This keeps a small ring precise far from the origin.
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


def regions(mask: Array, labels: LabelScheme) -> Iterator[tuple[int, list[Polygon]]]:
    """Yield a class number and a batch of its polygons. A class named background is skipped."""
    from scipy.ndimage import find_objects

    boxes = [(slice(0, None), slice(0, None)), *find_objects(mask, labels.num_classes - 1)]
    for label, box in enumerate(boxes[: labels.num_classes]):
        if box is None or is_background_name(labels.names[label]):
            continue
        for top, part in _bands(np.equal(mask[box], label, order="C").view(np.uint8)):
            polygons = _traced(part, box[1].start, box[0].start + top)
            while batch := list(itertools.islice(polygons, POLYGONS_AT_ONCE)):
                yield label, batch


def _bands(pixels: Array) -> Iterator[tuple[int, Array]]:
    """Yield the binary mask two bands of rows at a time, since GDAL keeps all traced polygons.

    A region that continues below the second band is deferred to the next pair of bands. It is
    cut in two only if it also reaches into the first band.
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
