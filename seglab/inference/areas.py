"""How much of an image, and of the ground, each class covers."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from seglab.core.sample import Array, Size
from seglab.inference.georeference import SCALE, TIEPOINTS, Georeference, has_rasterio
from seglab.inference.projection import Projection
from seglab.inference.resampling import split

PIXELS_AT_ONCE = 2**20
EQUATORIAL_RADIUS, ECCENTRICITY_SQUARED = 6378137.0, 0.00669437999014
MAP_TOLERANCE = 0.005
"""A map this true to the ground, such as UTM, keeps its own areas: those that a GIS shows."""
FEW_NODES, MANY_NODES = 5, 129
MODEL_KEY, CRS_KEY, UNIT_KEY, PROJECTED, METRE = 1024, 3072, 3076, 1, 9001
UTM_CODES = (*range(32601, 32661), *range(32701, 32761))
UTM_CENTRE, UTM_REACH = 500_000, 450_000


class Area(NamedTuple):
    """What one class covers."""

    pixels: int
    square_metres: float | None
    """On the ground. None unless the image has a known place on Earth."""


def class_areas(mask: Array, classes: int, georeference: Georeference | None) -> list[Area]:
    """The area of each class. Values past the last class, such as no data, count nowhere."""
    height, width = mask.shape
    grid = _pixel_areas(georeference, (height, width)) if georeference else None
    varies = grid is not None and grid.size > 1
    pixels, ground = np.zeros(classes, np.int64), np.zeros(classes)
    if grid is not None and varies:
        down, across = (_interpolation(side, len(grid)) for side in mask.shape)
    for rows in split(height, PIXELS_AT_ONCE // width):
        values = mask[rows.start : rows.stop].ravel()
        pixels += np.bincount(values, minlength=classes)[:classes]
        if varies:
            weights = down[rows.start : rows.stop] @ grid @ across.T
            ground += np.bincount(values, weights.ravel(), classes)[:classes]
    if grid is None:
        return [Area(count, None) for count in pixels.tolist()]
    return list(map(Area, pixels.tolist(), (ground if varies else pixels * grid.item()).tolist()))


def _pixel_areas(georeference: Georeference, size: Size) -> Array | None:
    """A pixel's square metres at a square grid of places across the image, or one for all."""
    if area := _utm_pixel(georeference, size[1]):
        return np.array([[area]])
    if not has_rasterio():
        return None
    projection = Projection(georeference)
    ground = _on_ellipsoid(projection, size, FEW_NODES)
    if ground is None:
        return None
    if projection.crs.is_projected:
        corners = projection.to_map(_diamonds(size, FEW_NODES))
        metres = corners * projection.crs.linear_units_factor[1]
        on_map = _diamond_areas(np.pad(metres, ((0, 0), (0, 1))))
        if np.allclose(on_map, ground, rtol=MAP_TOLERANCE, atol=0):
            # The transform's own figure is exact, where differences of coordinates are not.
            exact = projection.pixel_on_map
            return on_map if exact is None else np.array([[exact]])
    even = np.ptp(ground) < 1e-3 * ground.mean()
    return ground if even else _on_ellipsoid(projection, size, MANY_NODES)


def _utm_pixel(georeference: Georeference, width: int) -> float | None:
    """The commonest satellite images need no projection library: north up, near their zone."""
    scale, tie = (georeference.tags.get(code, ()) for code in (SCALE, TIEPOINTS))
    model, crs, unit = map(georeference.key, (MODEL_KEY, CRS_KEY, UNIT_KEY))
    if model != PROJECTED or crs not in UTM_CODES or unit not in (None, METRE):
        return None
    if len(scale) < 2 or len(tie) != 6:
        return None
    eastings = (tie[3] + (column - tie[0]) * scale[0] for column in (0, width))
    near = all(abs(easting - UTM_CENTRE) < UTM_REACH for easting in eastings)
    return abs(scale[0] * scale[1]) if near else None


def _on_ellipsoid(projection: Projection, size: Size, nodes: int) -> Array | None:
    """Measured in space, where the poles and the antimeridian are places like any other."""
    degrees = projection.to_degrees(_diamonds(size, nodes))
    if degrees is None or np.abs(degrees[:, 1]).max() > 91:  # Metres that are called degrees.
        return None
    longitude, latitude = np.radians(degrees).T
    radius = EQUATORIAL_RADIUS / np.sqrt(1 - ECCENTRICITY_SQUARED * np.sin(latitude) ** 2)
    from_axis, up = radius * np.cos(latitude), radius * np.sin(latitude)
    points = (from_axis * np.cos(longitude), from_axis * np.sin(longitude))
    return _diamond_areas(np.column_stack([*points, up * (1 - ECCENTRICITY_SQUARED)]))


def _diamonds(size: Size, nodes: int) -> Array:
    """Four points a quarter of a pixel around each node: right, left, below and above."""
    ys, xs = (np.linspace(0.5, side - 0.5, nodes) for side in size)
    centres = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 1, 2)
    return (centres + np.array([[1, 0], [-1, 0], [0, 1], [0, -1]]) / 4).reshape(-1, 2)


def _diamond_areas(points: Array) -> Array:
    """The area of the pixel at each node, from where its diamond's points lie in space."""
    right, left, below, above = points.reshape(-1, 4, 3).swapaxes(0, 1)
    areas = 4 * np.linalg.norm(np.cross(right - left, below - above), axis=1)
    return areas.reshape(math.isqrt(len(areas)), -1)


def _interpolation(length: int, nodes: int) -> Array:
    """The (length, nodes) weights that spread evenly spaced nodes linearly over an axis."""
    positions = np.linspace(0, nodes - 1, length)
    return np.maximum(1 - np.abs(positions[:, None] - np.arange(nodes)), 0)
