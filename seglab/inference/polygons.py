"""A mask's regions as GeoJSON, in the coordinates that suit its image."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from seglab.core.errors import DataError
from seglab.core.sample import Array
from seglab.inference.georeference import Georeference
from seglab.inference.projection import Projection
from seglab.inference.tracing import Polygon, regions
from seglab.labels import LabelScheme

LONGEST_EDGE = 32
"""In pixels. A line that is straight on the map is a curve in longitude and latitude."""
DECIMALS = 9


def write_geojson(
    file: IO[bytes], mask: Array, labels: LabelScheme, georeference: Georeference | None
) -> bool:
    """Write a feature for each region, and say whether they are in longitude and latitude.

    An image whose map is not known to be of the Earth keeps the map's coordinates, and one
    without a map its pixels'.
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
            geometries = map(_geometry, _moved(polygons, projection.to_map))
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
                "parts of it lie off the globe, where polygons have no place. "
                "Mark those pixels as no data, or leave out polygons=true."
            )
        return degrees

    return _moved([list(map(_with_short_edges, polygon)) for polygon in polygons], to_degrees)


def _moved(polygons: list[Polygon], move: Callable[[Array], Array]) -> list[Polygon]:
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
    """RFC 7946 wants longitudes from -180 to 180, and polygons cut at the antimeridian."""
    longitudes = polygon[0][:, 0].round(DECIMALS)
    if np.abs(longitudes).max() <= 180 and np.abs(np.diff(longitudes)).max() <= 180:
        return _geometry(polygon)
    import shapely

    outline, *holes = map(_enclosed, polygon)
    region = outline.difference(shapely.union_all(holes), grid_size=10**-DECIMALS)
    parts = (part for part in shapely.get_parts(region) if part.area)
    cut = [[np.array(ring.coords) for ring in shapely.get_rings(part)] for part in parts]
    return {"type": "MultiPolygon", "coordinates": [_listed(_wound(part)) for part in cut]}


def _enclosed(ring: Array) -> Any:
    """What a ring encloses, as shapely's polygons between the longitudes -180 and 180."""
    import shapely

    # From the point nearest a pole, whence a line to that pole crosses no edge.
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
    return {"type": "Polygon", "coordinates": _listed(_wound(polygon))}


def _listed(polygon: Polygon) -> list[Any]:
    return [ring.round(DECIMALS).tolist() for ring in polygon]


def _wound(polygon: Polygon) -> Polygon:
    """The outline anticlockwise and the holes clockwise."""
    return [
        ring if (_signed_area(ring) > 0) == (number == 0) else ring[::-1]
        for number, ring in enumerate(polygon)
    ]


def _size(polygon: Polygon) -> float:
    outline, *holes = (abs(_signed_area(ring)) for ring in polygon)
    return outline - sum(holes)


def _signed_area(ring: Array) -> float:
    x, y = (ring - ring[0]).T  # Or a small ring far from the origin would be lost in rounding.
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2
