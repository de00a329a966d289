"""Tracing a mask's regions as polygons in bounded memory, and writing them as GeoJSON.

Importing this module needs rasterio and shapely, which come with the optional `geo` extra.
"""

import itertools
import json
import zlib
from collections.abc import Iterator
from typing import IO

import cv2
import numpy as np
import shapely
from rasterio import Affine
from rasterio.features import shapes
from shapely import Polygon
from shapely.ops import orient

from seglab.core.errors import DataError
from seglab.core.sample import Array
from seglab.datasets.common.annotation_mark import MARK_FIELD
from seglab.inference.georeference import Georeference, Projection
from seglab.inference.objects import class_boxes
from seglab.labels import LabelScheme, is_background_name

LONGEST_EDGE = 32
"""The longest polygon edge, in pixels, that is converted to longitude and latitude in one piece.

Longer edges are subdivided, because a straight line on a map is a curve in those coordinates.
"""
DECIMALS = 9
HEADER = b'{"type":"FeatureCollection","features":['
POLYGONS_AT_ONCE = 2048
EDGES_IN_A_BAND = 2**19
"""A mask is traced in bands of rows. Each band has about this many vertical boundary segments.

This bounds memory, since tracing can need 800 bytes for each one-pixel segment.
"""
INSIDE, UNFINISHED = 1, 2


def write_geojson(
    file: IO[bytes], mask: Array, labels: LabelScheme, georeference: Georeference | None
) -> bool:
    """Write a GeoJSON polygon for each connected region of a mask.

    Returns True if the coordinates are longitude and latitude. If the image's coordinate system
    cannot be located on Earth, its map coordinates are written instead. If the image has no
    georeference, pixel coordinates are written. The file ends with a checksum of its features, by
    which `dataset=geojson` recognises an unchanged prediction.
    """
    projection = Projection(georeference) if georeference else None
    centre = np.array([mask.shape[::-1]]) / 2
    on_earth = projection is not None and projection.to_degrees(centre) is not None
    file.write(HEADER)
    separator, checksum = "\n", zlib.crc32(HEADER)
    for label, polygons in regions(mask, labels):
        sizes = shapely.area(polygons)
        if projection and on_earth:
            polygons = _in_degrees(polygons, projection)
        elif projection and projection.has_map:
            polygons = shapely.transform(polygons, projection.to_map)
        # RFC 7946 asks for anticlockwise outlines and clockwise holes.
        oriented = [orient(polygon) for polygon in polygons]
        geometries = shapely.to_geojson(shapely.transform(oriented, lambda xy: xy.round(DECIMALS)))
        for geometry, pixels in zip(geometries, sizes, strict=True):
            properties = {"class": labels.names[label], "label": label, "pixels": round(pixels)}
            text = json.dumps(properties, separators=(",", ":"))
            feature = f'{{"type":"Feature","properties":{text},"geometry":{geometry}}}'
            line = f"{separator}{feature}".encode()
            file.write(line)
            separator, checksum = ",\n", zlib.crc32(line, checksum)
    file.write(f'\n],"{MARK_FIELD}":{checksum}}}\n'.encode())
    return on_earth


def _in_degrees(polygons: list[Polygon], projection: Projection) -> list[shapely.Geometry]:
    def to_degrees(pixels: Array) -> Array:
        if (degrees := projection.to_degrees(pixels)) is None:
            raise DataError(
                "parts of it are off the globe, where polygons have no coordinates. "
                "Mark those pixels as nodata, or leave out polygons=true."
            )
        return degrees

    moved = shapely.transform(shapely.segmentize(polygons, LONGEST_EDGE), to_degrees)
    return [_cut_at_antimeridian(polygon) for polygon in moved]


def _cut_at_antimeridian(polygon: Polygon) -> shapely.Geometry:
    """Split a polygon where it crosses the antimeridian, so longitudes stay within -180 to 180."""
    longitudes = shapely.get_coordinates(polygon.exterior)[:, 0].round(DECIMALS)
    if np.abs(longitudes).max() <= 180 and np.abs(np.diff(longitudes)).max() <= 180:
        return polygon
    outline, *holes = (_enclosed(np.array(ring.coords)) for ring in shapely.get_rings(polygon))
    region = outline.difference(shapely.union_all(holes), grid_size=10**-DECIMALS)
    return shapely.MultiPolygon([part for part in shapely.get_parts(region) if part.area])


def _enclosed(ring: Array) -> shapely.Geometry:
    """Return the shape that a (longitude, latitude) outline encloses, split at the antimeridian."""
    # Start at the point nearest a pole, so that a line from there to the pole crosses no edge.
    ring = np.roll(ring[:-1], -np.abs(ring[:-1, 1]).argmax(), axis=0)
    ring = np.concatenate([ring, ring[:1]])
    ring[:, 0] = np.unwrap(ring[:, 0], period=360)
    if abs(ring[-1, 0] - ring[0, 0]) > 180:  # The ring goes round the pole.
        pole = np.copysign(90, ring[0, 1])
        ring = np.concatenate([ring, [[ring[-1, 0], pole], [ring[0, 0], pole]]])
    world = shapely.box(-180, -90, 180, 90)
    copies = (shapely.make_valid(Polygon(np.add(ring, (shift, 0)))) for shift in (-360, 0, 360))
    parts = shapely.get_parts([world.intersection(copy) for copy in copies])
    return shapely.union_all([part for part in parts if part.area], grid_size=10**-DECIMALS)


def regions(mask: Array, labels: LabelScheme) -> Iterator[tuple[int, list[Polygon]]]:
    """Yield a mask's regions in batches of (class index, polygons), skipping the background."""
    for label, box in class_boxes(mask):
        if label >= labels.num_classes or is_background_name(labels.names[label]):
            continue
        for top, part in _bands(np.equal(mask[box], label, order="C").view(np.uint8)):
            # Pixels that touch only at a corner are separate regions, or the ring would be invalid.
            origin = Affine.translation(box[1].start, box[0].start + top)
            found = shapes(part, part, connectivity=4, transform=origin)
            rings = ([*map(np.array, shape.pop("coordinates"))] for shape, _ in found)
            polygons = (Polygon(outline, holes) for outline, *holes in rings)
            while batch := list(itertools.islice(polygons, POLYGONS_AT_ONCE)):
                yield label, batch


def _bands(pixels: Array) -> Iterator[tuple[int, Array]]:
    """Split a binary mask into strips to vectorise one by one. Yield (top row index, strip).

    This bounds memory, because GDAL holds all of a call's polygons at once. Strips overlap by about
    half, so a region that runs off the bottom of a strip is left for the next one. It is cut in two
    only if it also reaches the strip's upper half.
    """
    edges = np.cumsum([np.count_nonzero(row[1:] != row[:-1]) for row in pixels])
    starts = [0, *(np.flatnonzero(np.diff(edges // EDGES_IN_A_BAND)) + 1).tolist()]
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
