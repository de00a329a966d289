"""Reading where an image lies on Earth, to convert pixels to map coordinates and ground areas."""

from __future__ import annotations

import io
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from seglab.core.errors import DataError
from seglab.core.parallel import without_warnings
from seglab.core.sample import Array
from seglab.inference.windows import split
from seglab.io.geotiffs import KEYS, MATRIX, SCALE, TIEPOINTS
from seglab.io.tiffs import MAGIC

KEY_NUMBERS, KEY_TEXTS, RPC = 34736, 34737, 50844
DOUBLE_TAGS = (SCALE, TIEPOINTS, MATRIX, KEY_NUMBERS, RPC)
TAG_TYPES = {**dict.fromkeys(DOUBLE_TAGS, "d"), KEYS: "H", KEY_TEXTS: "s"}
# Most of GDAL's .aux.xml files hold only statistics.
GEOREFERENCE_IN_XML = re.compile(rb"<(GeoTransform|SRS|GCPList)\b")
GEO_EXTRA = "the `geo` extra, which is `pip install rasterio shapely`"

WGS84 = "EPSG:4326"
PIXELS_AT_ONCE = 2**20
EQUATORIAL_RADIUS, ECCENTRICITY_SQUARED = 6378137.0, 0.00669437999014
MAP_TOLERANCE = 0.005
"""The area distortion up to which areas are measured on the map, as a GIS does. UTM is within."""
NODES = 65
MODEL_KEY, CRS_KEY, UNIT_KEY, PROJECTED, METRE = 1024, 3072, 3076, 1, 9001
UTM_CODES = (*range(32601, 32661), *range(32701, 32761))
UTM_CENTRE, UTM_REACH = 500_000, 450_000

Tag = tuple[int, str, int, Any, bool]
"""A TIFF tag in tifffile's `extratags` form: (code, dtype, count, value, first page only)."""


def has_rasterio() -> bool:
    return find_spec("rasterio") is not None


@dataclass(frozen=True)
class Georeference:
    """The GeoTIFF tags that locate an image on a map. Its predictions get the same tags."""

    tags: dict[int, Any]

    @classmethod
    def of(cls, path: Path) -> Georeference | None:
        """Read an image's map location from its TIFF tags or sidecar files. None if it has none."""
        if not path.is_file():  # Opening a named pipe would block.
            return None
        try:
            with path.open("rb") as file:
                tags = _tags_in(file)
        except Exception:  # Decoding the image will report the error.
            return None
        if sidecars(path) and has_rasterio():
            tags = _tags_from_gdal(path) or tags
        return cls(tags) if tags else None

    def tiff_tags(self) -> list[Tag]:
        """Return the tags as tifffile's `extratags`. They fit only a raster of the image's size."""
        return [
            (code, TAG_TYPES[code], len(value), value, True) for code, value in self.tags.items()
        ]


def sidecars(path: Path) -> list[Path]:
    """Return the sidecar files that georeference an image: world files and GDAL's .aux.xml."""
    end = path.suffix[1:]
    ends = (f"{end[:1]}{end[-1:]}w", f"{end}w", "wld")
    names = [f"{path.stem}.{case(each)}" for each in ends for case in (str.lower, str.upper)]
    found = [path.parent / name for name in dict.fromkeys(names) if _is_file(path.parent / name)]
    notes = path.parent / f"{path.name}.aux.xml"
    if _is_file(notes) and GEOREFERENCE_IN_XML.search(notes.read_bytes()):
        found.append(notes)
    return found


def _is_file(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113 (a long name raises)


def _tags_in(file: IO[bytes]) -> dict[int, Any]:
    if file.read(4) not in MAGIC:
        return {}
    import tifffile

    file.seek(0)
    tags: dict[int, Any] = {}
    with tifffile.TiffFile(file) as tiff:
        for code in TAG_TYPES:
            if (tag := tiff.pages.first.tags.get(code)) is None:
                continue
            if code == KEY_TEXTS:  # GeoKeys hold offsets into this text; tifffile would trim it.
                file.seek(tag.valueoffset)
                tags[code] = file.read(tag.count)
            else:
                tags[code] = tuple(np.ravel(tag.value).tolist())
    return tags if tags.keys() & {TIEPOINTS, MATRIX, RPC} else {}


def _tags_from_gdal(path: Path) -> dict[int, Any]:
    """Return an image's GeoTIFF tags as GDAL reads them, taking its sidecar files into account."""
    import rasterio
    from rasterio.errors import CRSError, NotGeoreferencedWarning, RasterioError

    try:
        with without_warnings(NotGeoreferencedWarning), rasterio.open(path.absolute()) as raster:
            points, crs = raster.gcps
            if points:
                place = {"gcps": points, "crs": crs or rasterio.CRS()}
            elif raster.transform.is_identity:
                return {}
            else:
                crs, projection = raster.crs, path.with_suffix(".prj")
                if not crs and _is_file(projection):  # World files have no coordinate system.
                    crs = rasterio.CRS.from_wkt(projection.read_text(errors="replace"))
                place = {"transform": raster.transform, "crs": crs}
            with rasterio.MemoryFile() as memory:
                memory.open("GTiff", 1, 1, 1, dtype="uint8", rpcs=raster.rpcs, **place).close()
                return _tags_in(io.BytesIO(memory.read()))
    except (RasterioError, CRSError, UnicodeError) as error:
        raise DataError(f"{path}: its georeference cannot be read: {error}") from None


class Projection:
    """Converts pixel coordinates to map coordinates, or to longitude and latitude, with rasterio.

    Points are (N, 2) arrays of x and y, and (0, 0) is the top left corner of the image.
    """

    def __init__(self, georeference: Georeference) -> None:
        import tifffile
        from rasterio.errors import NotGeoreferencedWarning
        from rasterio.io import MemoryFile

        file = io.BytesIO()  # Write the tags to a one-pixel TIFF, so that GDAL can interpret them.
        tifffile.imwrite(file, np.zeros((1, 1), np.uint8), extratags=georeference.tiff_tags())
        with (
            without_warnings(NotGeoreferencedWarning),
            MemoryFile(file.getvalue()) as memory,
            memory.open() as raster,
        ):
            self._control_points, crs = raster.gcps
            self._transform = raster.transform
            self.crs = crs if self._control_points else raster.crs
        # Rational polynomial coefficients (RPCs) give no map, as they need a terrain model.
        points = len(self._control_points)
        self.has_map = points >= 3 if points else not self._transform.is_identity

    @property
    def pixel_on_map(self) -> float:
        """A pixel's area in square metres on a projected map. NaN if it has no one size there."""
        if self._control_points or not self.crs.is_projected:
            return math.nan
        return abs(self._transform.determinant) * self.crs.linear_units_factor[1] ** 2

    def to_map(self, pixels: Array) -> Array:
        if self._control_points:
            from rasterio.transform import GCPTransformer

            with GCPTransformer(self._control_points) as fitted:
                return np.column_stack(fitted.xy(pixels[:, 1], pixels[:, 0], offset="ul"))
        return np.insert(pixels, 2, 1, axis=1) @ np.reshape(self._transform, (3, 3))[:2].T

    def to_degrees(self, pixels: Array) -> Array | None:
        """Convert pixel positions to WGS 84 longitude and latitude. Return None if any fails."""
        from rasterio._err import CPLE_BaseError  # rasterio raises it, and has no public name.
        from rasterio.errors import RasterioError
        from rasterio.warp import transform

        if not (self.has_map and self.crs and (self.crs.is_projected or self.crs.is_geographic)):
            return None
        try:
            degrees = np.column_stack(transform(self.crs, WGS84, *self.to_map(pixels).T))
        except (CPLE_BaseError, RasterioError):
            return None
        return degrees if np.isfinite(degrees).all() else None


class Area(NamedTuple):
    """The area that one class covers. `square_metres` is None unless the image lies on Earth."""

    pixels: int
    square_metres: float | None


def class_areas(mask: Array, classes: int, georeference: Georeference | None) -> list[Area]:
    """Return the area of each class in a mask. Mask values >= `classes` are not counted."""
    down, across = pixel_areas(georeference, mask.shape)
    pixels, ground = np.zeros(classes, np.int64), np.zeros(classes)
    for rows in split(len(mask), PIXELS_AT_ONCE // mask.shape[1]):
        values = mask[rows.start : rows.stop].ravel()
        pixels += np.bincount(values, minlength=classes)[:classes]
        if down.shape[1] > 1:
            weights = down[rows.start : rows.stop] @ across.T
            ground += np.bincount(values, weights.ravel(), classes)[:classes]
    metres = (ground if down.shape[1] > 1 else pixels * down[0, 0]).tolist()
    return list(map(Area, pixels.tolist(), [None if math.isnan(x) else x for x in metres]))


def pixel_areas(georeference: Georeference | None, size: Sequence[int]) -> tuple[Array, Array]:
    """Return the ground area of every pixel as two factors, `down` and `across`, to save memory.

    The pixel at (x, y) covers `down[y] @ across[x]` square metres, or NaN if that is unknown.
    """
    area: Any = georeference and _utm_pixel(georeference, size[1])
    if georeference and not area and has_rasterio():
        area = _projected_pixel(Projection(georeference), size)
    grid = np.array(area, float, ndmin=2)  # None becomes NaN.
    nodes = np.arange(len(grid))
    # These matrices interpolate linearly between the grid's nodes.
    down, across = ((1 - abs(np.linspace([0], nodes[-1:], n) - nodes)).clip(0) for n in size)
    return down @ grid, across


def _utm_pixel(georeference: Georeference, width: int) -> float | None:
    """Return a pixel's area without rasterio, if the image is north-up and near its UTM zone."""
    scale, tie = (georeference.tags.get(code, ()) for code in (SCALE, TIEPOINTS))
    words = georeference.tags.get(KEYS, ())  # Four for each key: its ID first, its value last.
    keys = dict(zip(words[4::4], words[7::4], strict=False))
    is_utm = keys.get(MODEL_KEY) == PROJECTED and keys.get(CRS_KEY) in UTM_CODES
    if not is_utm or keys.get(UNIT_KEY, METRE) != METRE or len(scale) < 2 or len(tie) != 6:
        return None
    eastings = (tie[3] + (column - tie[0]) * scale[0] for column in (0, width))
    near = all(abs(easting - UTM_CENTRE) < UTM_REACH for easting in eastings)
    return abs(scale[0] * scale[1]) if near else None


def _projected_pixel(projection: Projection, size: Sequence[int]) -> Array | float | None:
    """Return a grid of true pixel areas, or the pixel's area on the map if that is near them."""
    ys, xs = (np.linspace(0.5, side - 0.5, NODES) for side in size)
    centres = np.stack(np.meshgrid(xs, ys), axis=-1)[:, :, None]
    around = centres + np.array([[1, 0], [-1, 0], [0, 1], [0, -1]]) / 4
    degrees = projection.to_degrees(around.reshape(-1, 2))
    if degrees is None or np.abs(degrees[:, 1]).max() > 91:  # The file mislabels metres as degrees.
        return None
    # In 3D coordinates, the poles and the antimeridian need no special cases.
    longitude, latitude = np.radians(degrees).T
    radius = EQUATORIAL_RADIUS / np.sqrt(1 - ECCENTRICITY_SQUARED * np.sin(latitude) ** 2)
    from_axis, up = radius * np.cos(latitude), radius * np.sin(latitude)
    x, y = from_axis * np.cos(longitude), from_axis * np.sin(longitude)
    points = np.column_stack([x, y, up * (1 - ECCENTRICITY_SQUARED)])
    right, left, below, above = points.reshape(-1, 4, 3).swapaxes(0, 1)
    ground = 4 * np.linalg.norm(np.cross(right - left, below - above), axis=1).reshape(NODES, NODES)
    is_near = np.allclose(projection.pixel_on_map, ground, rtol=MAP_TOLERANCE, atol=0)
    return projection.pixel_on_map if is_near else ground
