"""Reading all of a TIFF or just a region, with any band layout and with its nodata mask."""

import itertools
import math
import re
from contextlib import suppress
from typing import IO, Any

import numpy as np
from PIL import Image

from seglab.core.sample import Array, Box, Size
from seglab.io import geotiffs
from seglab.io.pixels import Pixels, check_size, grey_ramp

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
ORIENTATION_TAG = 274
GEO_TAGS = (geotiffs.TIEPOINTS, geotiffs.MATRIX, geotiffs.KEYS)
PREVIEW_NAME = re.compile("thumb|preview|overview|label|macro", re.IGNORECASE)
PAGES_SEARCHED = 32
MOST_BANDS_AS_COLUMNS = 32
LARGEST_EMPTY_SEGMENT = 2**26
BEST_COMPRESSION = 40_000
"""An upper bound on a TIFF's compression ratio. Zstandard reaches 32,768 on a blank image."""

File = str | IO[bytes]


def read(file: File, max_pixels: int, window: Box | None = None) -> Pixels:
    """Read a TIFF's first image. With `window`, read only the tiles or strips of that region."""
    import tifffile

    kinds = tifffile.PHOTOMETRIC
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        check_size(page.imagewidth, page.imagelength * page.imagedepth, max_pixels)
        _check_stored(page)
        mask = _mask_page(tiff)
        nodata_mask = None if mask is None else _values(mask, window)[..., 0] == 0
        values, colourmap = _bands(tiff, window), page.colormap
        pixels = Pixels(
            values,
            orientation=int(page.tags.valueof(ORIENTATION_TAG, 1)),
            alpha=any(page.extrasamples[-1:]),
            nodata=geotiffs.nodata(page),
            scale_offset=geotiffs.scale_offset(page, values.shape[2]),
            nodata_mask=nodata_mask,
            georeferenced=any(tag in page.tags for tag in GEO_TAGS),
        )
    if values.dtype.kind == "c":
        raise ValueError("its pixels are complex numbers; save their magnitude")
    if page.photometric == kinds.PALETTE and colourmap is not None and values.shape[2] <= 2:
        palette = colourmap.T >> (8 if colourmap.max() > 255 else 0)
        indices = values.astype(np.uint8) if values.dtype == bool else values
        return pixels._replace(values=indices, palette=palette.astype(np.uint8), alpha=False)
    if page.photometric == kinds.SEPARATED and values.dtype == np.uint8:
        cmyk = Image.frombytes("CMYK", values.shape[1::-1], values[..., :4].tobytes())
        return pixels._replace(values=np.asarray(cmyk.convert("RGB")), alpha=False)
    if page.photometric > kinds.PALETTE and page.compression != tifffile.COMPRESSION.JPEG:
        raise ValueError("its colour space is not grey, RGB or CMYK")
    inverted = page.photometric == kinds.MINISWHITE
    if values.dtype == bool:
        ramp = grey_ramp(2)[:: -1 if inverted else 1]
        return pixels._replace(values=values.astype(np.uint8), palette=ramp)
    return pixels._replace(inverted=inverted and values.dtype.kind == "u")


def upright_size(file: File) -> Size | None:
    """Return a TIFF's (height, width), or None if rotation or damage prevents region reads."""
    import tifffile

    with suppress(Exception), tifffile.TiffFile(file) as tiff:  # `read` reports any error.
        _check_stored(page := tiff.pages.first)
        if page.tags.valueof(ORIENTATION_TAG, 1) == 1:
            return page.imagelength, page.imagewidth
    return None


def may_have_nodata(file: File) -> bool:
    """Whether, judging by the header alone, the image can contain nodata pixels."""
    import tifffile

    with suppress(Exception), tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        marked = geotiffs.GDAL_NODATA in page.tags or any(page.extrasamples)
        return marked or _mask_page(tiff) is not None or np.dtype(page.dtype).kind == "f"
    return False


def _check_stored(page: Any) -> None:
    """Reject a header that claims more pixels than the file can hold, before allocating memory."""
    segment = math.prod(page.chunks) * page.dtype.itemsize if page.dtype else 0
    too_small = segment > max(LARGEST_EMPTY_SEGMENT, BEST_COMPRESSION * page.parent.filehandle.size)
    if too_small or len(page.dataoffsets) < math.prod(page.chunked):
        raise ValueError(
            f"it claims {page.imagewidth:,} x {page.imagelength:,} pixels, but does not hold them"
        )


def _mask_page(tiff: Any) -> Any:
    """Return the TIFF page that holds GDAL's nodata mask, or None. It may follow overviews."""
    size = tiff.pages.first.imagelength, tiff.pages.first.imagewidth
    later = itertools.islice(tiff.pages, 1, PAGES_SEARCHED)
    return next((page for page in later if page.shape == size and page.keyframe.is_mask), None)


def _bands(tiff: Any, window: Box | None) -> Array:
    """Read the first image as (H, W, C). Further pages must be its channels, or previews."""
    page = tiff.pages.first
    second = tiff.pages[1] if len(tiff.pages) > 1 else None
    if second is not None and tiff.is_ome and (scenes := _scenes(tiff))[1:]:
        names = ", ".join(scene.name for scene in scenes)
        raise ValueError(f"it holds several scenes ({names}); save each scene as a file")
    has_more = second is not None and second.shape == page.shape and not second.keyframe.is_mask
    # Past 4 GB, ImageJ describes only its first page.
    has_more = has_more or (tiff.imagej_metadata or {}).get("images", 1) > page.samplesperpixel
    if page.imagedepth == 1 and not has_more:
        return _values(page, window)
    series, *others = _scenes(tiff)
    if not others and series.axes == "CYX" and len(series.pages) == series.shape[0]:
        return np.dstack([_values(each.aspage(), window) for each in series.pages])
    # Given (H, W, C) and no more, tifffile writes each row as a page.
    *sides, bands = series.shape
    if tiff.is_shaped and series.axes == "QYX" and bands <= MOST_BANDS_AS_COLUMNS < min(sides):
        return series.asarray(maxworkers=1)
    raise ValueError(
        f"it is a stack of images (axes {series.axes}); save each page as a file, or, if the "
        "pages are channels, save it from ImageJ or as OME-TIFF with the axes CYX"
    )


def _scenes(tiff: Any) -> list[Any]:
    """Return a file's series, without those that are a thumbnail or a slide's label."""
    image, scenes = tiff.pages.first, tiff.series[:1]
    for series in tiff.series[1:]:
        page = series.keyframe
        scale = max(page.imagewidth / image.imagewidth, page.imagelength / image.imagelength)
        if not (scale <= 0.5 or page.is_reduced or PREVIEW_NAME.search(series.name)):
            scenes.append(series)
    return scenes


def _values(page: Any, window: Box | None) -> Array:
    """Read a page as (H, W, C), whether its bands are interleaved or in separate planes."""
    if window is None:
        planes = page.asarray(maxworkers=1, squeeze=False)[:, 0]
    else:
        planes = _plain_rows(page, window) if page.is_final else _segments(page, window)
    return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)


def _plain_rows(page: Any, window: Box) -> Array:
    """Read a region of an uncompressed TIFF row by row, as one strip may be the whole image."""
    count, _, height, width, samples = page.shaped
    stored = np.dtype(page.parent.byteorder + page.dtype.char)
    planes = np.empty((count, *window.size, samples), page.dtype)
    handle, pixel = page.parent.filehandle, samples * stored.itemsize
    for plane, row in itertools.product(range(count), range(window.height)):
        first = (plane * height + window.top + row) * width + window.left
        handle.seek(page.dataoffsets[0] + first * pixel)
        content = handle.read(window.width * pixel)
        planes[plane, row] = np.frombuffer(content, stored).reshape(window.width, samples)
    return planes


def _segments(page: Any, window: Box) -> Array:
    count, _, height, width, samples = page.shaped
    tall, wide = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, width)
    down, across = math.ceil(height / tall), math.ceil(width / wide)
    bottom, right = window.top + window.height, window.left + window.width
    planes = np.full((count, *window.size, samples), page.nodata, page.dtype)
    rows = range(window.top // tall, math.ceil(bottom / tall))
    columns = range(window.left // wide, math.ceil(right / wide))
    handle = page.parent.filehandle
    for plane, row, column in itertools.product(range(count), rows, columns):
        index = (plane * down + row) * across + column
        if not page.databytecounts[index]:  # GDAL's sparse files leave out empty tiles.
            continue
        handle.seek(page.dataoffsets[index])
        content = handle.read(page.databytecounts[index])
        segment = page.decode(
            content, index, jpegtables=page.jpegtables, jpegheader=page.jpegheader
        )[0][0]
        top, left = row * tall, column * wide
        part = segment[max(window.top - top, 0) : bottom - top]
        part = part[:, max(window.left - left, 0) : right - left]
        y, x = max(top - window.top, 0), max(left - window.left, 0)
        planes[plane, y : y + part.shape[0], x : x + part.shape[1]] = part
    return planes
