"""Encoding predicted masks and class probabilities as PNG and GeoTIFF files."""

import io
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile, PngInfo
from torch import Tensor

from seglab.core.sample import Array, Box, Size
from seglab.inference.georeference import Georeference, Tag
from seglab.labels import Colour, LabelScheme
from seglab.sources.images import KEYWORD, prediction_marker

GDAL_METADATA, GDAL_NODATA = 42112, 42113
TILE = (256, 256)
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
        tile=TILE,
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


class ProbabilityFile:
    """Writes class probabilities to a TIFF with one float32 channel per class.

    Call it with each strip of logits. The TIFF is uncompressed, so each strip goes straight to
    disk. Pixels are NaN if they are in `nodata_mask` or outside `region`, the predicted area.
    """

    def __init__(
        self,
        file: IO[bytes],
        names: Sequence[str],
        size: Size,
        region: Box,
        georeference: Georeference | None = None,
        nodata_mask: Array | None = None,
    ) -> None:
        import tifffile

        self._file, self._region, self._nodata = file, region, nodata_mask
        self._pixel_bytes = len(names) * PROBABILITY.itemsize
        self._row_bytes = size[1] * self._pixel_bytes
        tags = [_text_tag(GDAL_METADATA, _band_names(names)), _text_tag(GDAL_NODATA, "nan")]
        place = tifffile.imwrite(
            file,
            shape=(*size, len(names)),
            dtype=PROBABILITY,
            byteorder="<",
            photometric="minisblack",
            planarconfig="contig",
            extrasamples=["unspecified"] * (len(names) - 1),
            rowsperstrip=max(BYTES_IN_A_STRIP // self._row_bytes, 1),
            metadata=None,
            extratags=tags + (georeference.tiff_tags() if georeference else []),
            returnoffset=True,
        )
        assert place is not None
        self._start = place[0]
        if region.size != size:
            nothing = np.full(size[1] * len(names), np.nan, PROBABILITY).tobytes()
            file.seek(self._start)
            file.writelines(nothing for _ in range(size[0]))

    def __call__(self, rows: range, columns: range, logits: Tensor) -> None:
        values = logits.movedim(0, -1).softmax(-1).cpu().numpy()
        values = np.ascontiguousarray(values, PROBABILITY)
        top, left = self._region.top + rows.start, self._region.left + columns.start
        if self._nodata is not None:
            values[self._nodata[Box(top, left, len(rows), len(columns)).slices]] = np.nan
        for row, line in enumerate(values, top):
            self._file.seek(self._start + row * self._row_bytes + left * self._pixel_bytes)
            self._file.write(line.data)


def _text_tag(code: int, text: str) -> Tag:
    return code, "s", 0, text.encode(errors="replace"), True


def _band_names(names: Sequence[str]) -> str:
    items = (
        # GDAL unescapes an item's text twice.
        f'<Item name="DESCRIPTION" sample="{band}" role="description">{escape(escape(name))}</Item>'
        for band, name in enumerate(names)
    )
    return f"<GDALMetadata>{''.join(items)}</GDALMetadata>"
