"""Where an image lies on a map, as the GeoTIFF tags that say so."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np

from seglab.core.errors import DataError
from seglab.core.parallel import without_warnings

SCALE, TIEPOINTS, MATRIX, RPC = 33550, 33922, 34264, 50844
KEYS, KEY_NUMBERS, KEY_TEXTS = 34735, 34736, 34737
TAG_TYPES = {
    SCALE: "d",
    TIEPOINTS: "d",
    MATRIX: "d",
    KEYS: "H",
    KEY_NUMBERS: "d",
    KEY_TEXTS: "s",
    RPC: "d",
}
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Most of GDAL's .aux.xml files hold only statistics.
PLACE_IN_XML = re.compile(rb"<(GeoTransform|SRS|GCPList)\b")
GEO_EXTRA = "the `geo` extra, which is `pip install rasterio shapely`"

Tag = tuple[int, str, int, Any, bool]
"""A TIFF tag as tifffile takes it: code, type, count, value, and whether for one page only."""


def has_rasterio() -> bool:
    """Whether the `geo` extra's main library is installed."""
    return find_spec("rasterio") is not None


@dataclass(frozen=True)
class Georeference:
    """The tags are carried over unread, so a result lies wherever a tool puts its image."""

    tags: dict[int, Any]

    @classmethod
    def of(cls, path: Path) -> Georeference | None:
        """The place of an image, from its own tags or the files beside it, if it has one."""
        if not path.is_file():  # A named pipe would never open.
            return None
        try:
            with path.open("rb") as file:
                tags = _tags_in(file)
        except Exception:  # Decoding the image will say what is wrong with it.
            return None
        if sidecars(path) and has_rasterio():
            tags = _tags_from_gdal(path) or tags
        return cls(tags) if tags else None

    def tiff_tags(self) -> list[Tag]:
        """What gives a TIFF of the image's size the same place."""
        return [
            (code, TAG_TYPES[code], len(value), value, True) for code, value in self.tags.items()
        ]

    def key(self, code: int) -> int | None:
        """A GeoKey whose value is a code, such as an EPSG number."""
        words = self.tags.get(KEYS, ())
        entries = (words[start : start + 4] for start in range(4, len(words) - 3, 4))
        return next((value for key, tag, _, value in entries if (key, tag) == (code, 0)), None)

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """A rasterio data set of one pixel with these tags: how GDAL understands them."""
        import tifffile
        from rasterio.io import MemoryFile

        file = io.BytesIO()
        tifffile.imwrite(file, np.zeros((1, 1), np.uint8), extratags=self.tiff_tags())
        with _quietly(), MemoryFile(file.getvalue()) as memory, memory.open() as raster:
            yield raster


def sidecars(path: Path) -> list[Path]:
    """The files beside an image that give it a place: world files, and GDAL's own."""
    end = path.suffix[1:]
    ends = (f"{end[:1]}{end[-1:]}w", f"{end}w", "wld")
    names = [f"{path.stem}.{case(each)}" for each in ends for case in (str.lower, str.upper)]
    found = [path.parent / name for name in dict.fromkeys(names) if _is_file(path.parent / name)]
    notes = path.parent / f"{path.name}.aux.xml"
    if _is_file(notes) and PLACE_IN_XML.search(notes.read_bytes()):
        found.append(notes)
    return found


def _is_file(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113 (a long name raises)


def _tags_in(file: IO[bytes]) -> dict[int, Any]:
    if file.read(4) not in TIFF_STARTS:
        return {}
    import tifffile

    file.seek(0)
    tags: dict[int, Any] = {}
    with tifffile.TiffFile(file) as tiff:
        for code in TAG_TYPES:
            if (tag := tiff.pages.first.tags.get(code)) is None:
                continue
            if code == KEY_TEXTS:  # Keys point into these bytes, which tifffile would trim.
                file.seek(tag.valueoffset)
                tags[code] = file.read(tag.count)
            else:
                tags[code] = tuple(np.ravel(tag.value).tolist())
    return tags if tags.keys() & {TIEPOINTS, MATRIX, RPC} else {}


def _tags_from_gdal(path: Path) -> dict[int, Any]:
    """Let GDAL weigh the image's tags against the files beside it, and write the outcome."""
    import rasterio
    from rasterio.errors import CRSError, RasterioError

    try:
        with _quietly(), rasterio.open(path.absolute()) as raster:
            points, crs = raster.gcps
            if points:
                place = {"gcps": points, "crs": crs or rasterio.CRS()}
            elif raster.transform.is_identity:
                return {}
            else:
                place = {"transform": raster.transform, "crs": raster.crs or _crs_beside(path)}
            with rasterio.MemoryFile() as memory:
                memory.open("GTiff", 1, 1, 1, dtype="uint8", rpcs=raster.rpcs, **place).close()
                return _tags_in(io.BytesIO(memory.read()))
    except (RasterioError, CRSError, UnicodeError) as error:
        raise DataError(f"{path}: its place on the map cannot be read: {error}") from None


def _crs_beside(path: Path) -> Any:
    """A world file names no coordinate system. Esri's tools put that in a .prj file."""
    from rasterio.crs import CRS

    file = path.with_suffix(".prj")
    return CRS.from_wkt(file.read_text(errors="replace")) if _is_file(file) else None


@contextmanager
def _quietly() -> Iterator[None]:
    from rasterio.errors import NotGeoreferencedWarning

    with without_warnings(NotGeoreferencedWarning):
        yield
