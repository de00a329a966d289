"""Encoding predicted masks and class probabilities as PNG and GeoTIFF files."""

import io
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile, PngInfo
from torch import Tensor

from seglab.core.sample import Array, Box, Sample
from seglab.inference.georeference import Georeference, Tag
from seglab.io.geotiffs import GDAL_METADATA, GDAL_NODATA
from seglab.labels import Colour, LabelScheme
from seglab.sources.images import KEYWORD, prediction_marker
from seglab.tasks.segmentation.segmenter import LogitsCallback

BYTES_IN_A_STRIP = 2**18
PROBABILITY = np.dtype("<f4")


def as_png(mask: Array, colours: Sequence[Colour] = ()) -> bytes:
    """Encode a mask as a PNG, with metadata that marks it as a prediction."""
    image, notes, file = Image.fromarray(mask), PngInfo(), io.BytesIO()
    if colours and mask.dtype == np.uint8:
        # A full palette, or Pillow would pack the numbers into fewer than 8 bits.
        image.putpalette(bytes(np.ravel(colours).tolist()).ljust(3 * 256, b"\0"))
    notes.add_text(KEYWORD, prediction_marker(mask))
    image.save(file, "PNG", pnginfo=notes, compress_type=zlib.Z_RLE)  # RLE suits flat regions.
    return file.getvalue()


def as_tiff(mask: Array, labels: LabelScheme, georeference: Georeference | None) -> bytes:
    """Encode a mask as a TIFF tagged as a prediction, with the ignore label as its nodata value."""
    import tifffile

    tags, palette = georeference.tiff_tags() if georeference else [], None
    if labels.ignore_label <= np.iinfo(mask.dtype).max:
        tags.append(_text_tag(GDAL_NODATA, str(labels.ignore_label)))
    if mask.dtype == np.uint8:
        palette = np.zeros((3, 256), np.uint16)
        palette[:, : labels.num_classes] = np.transpose(labels.colours) * 257
    tifffile.imwrite(
        file := io.BytesIO(),
        mask,
        photometric="minisblack" if palette is None else "palette",
        colormap=palette,
        tile=(256, 256),
        compression="zlib",
        description=f"{KEYWORD}={prediction_marker(mask)}",
        metadata=None,
        extratags=tags,
    )
    return file.getvalue()


def read_mask(path: Path) -> Array:
    """Read back a file of `as_png` or `as_tiff`, however large it is."""
    import tifffile

    if path.suffix == ".tif":
        return tifffile.imread(path)
    with PngImageFile(path) as image:
        return np.asarray(image)


def probability_writer(
    file: IO[bytes], names: Sequence[str], sample: Sample, region: Box, place: Georeference | None
) -> LogitsCallback:
    """Start a TIFF with a float32 band for each class. Return a function that fills it from logits.

    The TIFF is uncompressed, so each strip of logits goes straight to disk. Pixels are NaN where
    the sample has no data, and outside `region`, the predicted area.
    """
    import tifffile

    (height, width), pixel_bytes = sample.size, len(names) * PROBABILITY.itemsize
    tags = [_text_tag(GDAL_METADATA, _band_names(names)), _text_tag(GDAL_NODATA, "nan")]
    written: Any = tifffile.imwrite(
        file,
        shape=(height, width, len(names)),
        dtype=PROBABILITY,
        byteorder="<",
        photometric="minisblack",
        planarconfig="contig",
        extrasamples=["unspecified"] * (len(names) - 1),
        rowsperstrip=max(BYTES_IN_A_STRIP // (width * pixel_bytes), 1),
        metadata=None,
        extratags=tags + (place.tiff_tags() if place else []),
        returnoffset=True,
    )
    start = written[0]
    if region.size != sample.size:
        nothing = np.full(width * len(names), np.nan, PROBABILITY).tobytes()
        file.seek(start)
        file.writelines(nothing for _ in range(height))

    def write(rows: range, columns: range, logits: Tensor) -> None:
        values = np.ascontiguousarray(logits.movedim(0, -1).softmax(-1).cpu().numpy(), PROBABILITY)
        top, left = region.top + rows.start, region.left + columns.start
        if sample.nodata_mask is not None:
            values[sample.nodata_mask[Box(top, left, len(rows), len(columns)).slices]] = np.nan
        for row, line in enumerate(values, top):
            file.seek(start + (row * width + left) * pixel_bytes)
            file.write(line.data)

    return write


def _text_tag(code: int, text: str) -> Tag:
    return code, "s", 0, text.encode(errors="replace"), True


def _band_names(names: Sequence[str]) -> str:
    items = (
        # GDAL unescapes an item's text twice.
        f'<Item name="DESCRIPTION" sample="{band}" role="description">{escape(escape(name))}</Item>'
        for band, name in enumerate(names)
    )
    return f"<GDALMetadata>{''.join(items)}</GDALMetadata>"
