"""From an image's pixels to its map's coordinates, and on to longitude and latitude."""

from __future__ import annotations

import numpy as np

from seglab.core.sample import Array
from seglab.inference.georeference import Georeference

WGS84 = "EPSG:4326"


class Projection:
    """Needs rasterio. Points are (N, 2) arrays of x and y; (0, 0) is the top left corner."""

    def __init__(self, georeference: Georeference) -> None:
        with georeference.opened() as raster:
            self._control_points, crs = raster.gcps
            self._transform = raster.transform
            self.crs = crs if self._control_points else raster.crs

    @property
    def has_map(self) -> bool:
        """False for a raw satellite scene, whose pixels have no place without the terrain."""
        if self._control_points:
            return len(self._control_points) >= 3
        return not self._transform.is_identity

    @property
    def pixel_on_map(self) -> float | None:
        """A pixel's square metres on a projected map. None where control points make it vary."""
        if self._control_points:
            return None
        return abs(self._transform.determinant) * self.crs.linear_units_factor[1] ** 2

    def to_map(self, pixels: Array) -> Array:
        """Points in the image's own coordinate system."""
        if self._control_points:
            from rasterio.transform import GCPTransformer

            with GCPTransformer(self._control_points) as fitted:
                return np.column_stack(fitted.xy(pixels[:, 1], pixels[:, 0], offset="ul"))
        a, b, c, d, e, f = tuple(self._transform)[:6]
        x, y = pixels.T
        return np.column_stack([a * x + b * y + c, d * x + e * y + f])

    def to_degrees(self, pixels: Array) -> Array | None:
        """Longitude and latitude in WGS 84, or None unless every point is a place on Earth."""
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
