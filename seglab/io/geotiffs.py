"""Reading what a GeoTIFF declares about its pixels: their place on the map, units and nodata."""

from __future__ import annotations

from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from seglab.core.sample import Array, Size
from seglab.io.pixels import UNSCALED, ScaleOffset

SCALE, TIEPOINTS, MATRIX, KEYS = 33550, 33922, 34264, 34735
GDAL_METADATA, GDAL_NODATA = 42112, 42113
PIXEL_IS_POINT, USER_DEFINED = 2, 32767
MAX_SHIFT = 0.75
"""Grids that are this many pixels apart still match, since tools often disagree by half a pixel."""


class Header(NamedTuple):
    """The size and georeference of a TIFF, and its nodata value."""

    size: Size
    nodata: float | None
    transform: Array | None
    """The 3 x 3 matrix from (column, row, 1) to map coordinates, or None if there is none."""
    epsg: int | None

    def difference(self, image: Header | None) -> str:
        """Describe how this file lies on the map, if not where `image` does. Else return ""."""
        if self.transform is None or image is None or image.transform is None:
            return ""
        if self.epsg and image.epsg and self.epsg != image.epsg:
            return f"is in EPSG:{self.epsg}, but its image is in EPSG:{image.epsg}"
        (height, width), to_image = self.size, np.linalg.solve(image.transform, self.transform)
        if (to_image.diagonal() < 0).any():
            return "is flipped against its image, by their georeferences"
        corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
        shift = np.abs(to_image @ corners - corners).max()
        detail = f"is up to {shift:,.0f} px away from its image, by their georeferences"
        return detail if shift > MAX_SHIFT else ""


def read_header(file: str | IO[bytes]) -> Header:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        size = page.imagelength, page.imagewidth
        try:
            keys = page.geotiff_tags or {}
            epsg = int(keys.get("ProjectedCSTypeGeoKey") or keys.get("GeographicTypeGeoKey") or 0)
            transform = _transform(page, keys.get("GTRasterTypeGeoKey") == PIXEL_IS_POINT)
        except (ValueError, TypeError, IndexError):  # GDAL, too, ignores a broken georeference.
            epsg, transform = 0, None
        return Header(size, nodata(page), transform, None if epsg in (0, USER_DEFINED) else epsg)


def _transform(page: Any, names_centres: bool) -> Array | None:
    matrix, scale, tie = (page.tags.valueof(tag, ()) for tag in (MATRIX, SCALE, TIEPOINTS))
    if len(matrix):
        transform = np.vstack([np.reshape(matrix, (4, 4))[:2, [0, 1, 3]], [0, 0, 1]])
    elif len(scale) and len(tie):
        (column, row, _, x, y), (wide, tall) = tie[:5], scale[:2]
        tall = abs(tall)  # GDAL takes a negative height for a writer's mistake.
        transform = np.array([[wide, 0, x - column * wide], [0, -tall, y + row * tall], [0, 0, 1]])
    else:
        return None
    # Tools that know no georeference write pixels of size 1 at the origin.
    if not abs(np.linalg.det(transform)) > 0 or np.array_equal(abs(transform), np.eye(3)):
        return None
    return transform @ [[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]] if names_centres else transform


def nodata(page: Any) -> float | None:
    try:
        return float(page.tags.valueof(GDAL_NODATA))
    except (TypeError, ValueError):
        return None


def scale_offset(page: Any, bands: int) -> ScaleOffset | None:
    text = str(page.tags.valueof(GDAL_METADATA))
    if 'role="scale"' not in text and 'role="offset"' not in text:
        return None
    items = ElementTree.fromstring(text).iter("Item")
    given = {(item.get("role"), item.get("sample")): item.text for item in items}
    pairs = tuple(
        (float(given.get(("scale", band)) or 1) or 1.0, float(given.get(("offset", band)) or 0))
        for band in map(str, range(bands))
    )
    return None if set(pairs) == {UNSCALED} else pairs
