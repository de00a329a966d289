"""Decodes each sample once to compute its hashes and statistics, and stores those in tables."""

from __future__ import annotations

import hashlib
import marshal
import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import cv2
import numpy as np

from seglab.core.errors import DataError
from seglab.core.sample import Array, Box, Size
from seglab.duplicates.signature import HASH_BYTES, Signature
from seglab.index import masks
from seglab.io import codecs
from seglab.io.pixels import HUGE, Pixels, find_nodata, scale_to_uint16, type_of
from seglab.labels import NO_DATA
from seglab.sources.decoder import check_orientation
from seglab.sources.images import is_prediction
from seglab.sources.raster import strips
from seglab.sources.source import Reading, Stored

THUMBNAIL_SIDE = 16
FEW_COLOURS = 8
"""An image with at most this many colours may be a mask."""
LEVELS = np.linspace(0, 1, 33)
"""The quantile levels, from 0 to 1, at which each image's pixel values are recorded."""
for _ in range(2):  # Put more levels near 0 and 1, since the tails decide the pixel range.
    LEVELS = LEVELS**2 * (3 - 2 * LEVELS)

SAMPLE = np.dtype(
    [
        ("sample", "i4"),
        ("file", "<u8"),  # A hash of the image's file; 0 if a file of the sample is missing.
        ("labels", "<u8"),  # A hash of the files of the mask and of extra inputs such as depth.
        ("pixels", "<u8"),  # A hash of the decoded image; 0 if it cannot be decoded.
        ("perceptual_hash", "u1", HASH_BYTES),
        ("blank", "?"),  # The image is of one flat colour.
        ("size", "i4", 2),
        ("type", "S7"),  # A `PixelType`.
        ("files", "u2"),  # The number of files that hold the image's channels.
        ("bands", "u2"),  # Stored channels, without alpha. 0 if unknown, as in an all-zero TIFF.
        ("channels", "u2"),  # The number of channels that the image was measured in.
        ("declared_nodata", "f8"),  # The nodata value in the file's metadata, or NaN if none.
        ("likely_nodata", "i4"),  # An undeclared nodata value, such as -9999, or 0 if none.
        ("valid_pixels", "i8"),  # The number of pixels that are not nodata.
        ("scale_offset", "?"),  # The file declares a scale or an offset for its values.
        ("georeferenced", "?"),
        ("colours", "i4"),  # The number of distinct colours; a lower bound above `FEW_COLOURS`.
        ("main_colour", "f8"),  # The share of the commonest colour, if the colours are few.
        ("mask_read", "?"),
        ("mask_nodata", "?"),  # The mask's file marks some pixels as nodata.
        ("mask_nodata_value", "f8"),  # The nodata value that the mask's file declares, or NaN.
        ("misplaced_mask", "?"),  # The georeferences of the image and the mask differ.
        ("jpeg_mask", "?"),
        ("blended_mask", "?"),
        ("predicted_mask", "?"),
        ("failed", "?"),  # Some file cannot be read, or the files differ in size or orientation.
    ]
)
MOMENTS = np.dtype([("sample", "i4"), ("numbers", "f8", 2)])
QUANTILES = np.dtype([("sample", "i4"), ("numbers", "f4", len(LEVELS))])
TABLE_TYPES = (SAMPLE, masks.VALUE, MOMENTS, QUANTILES, masks.SPAN)
EMPTY_ROW: dict[str, Any] = dict.fromkeys(SAMPLE.names or (), 0)
EMPTY_ROW |= {"type": "", "declared_nodata": math.nan, "mask_nodata_value": math.nan}

MAX_COMPARISON_SIDE = 2048
PIXELS_FOR_QUANTILES = 2**16
CONVENTIONAL_NODATA = (-9999, -32767, -32768)


class Records(NamedTuple):
    """The hashes and statistics of a split's samples, as NumPy structured arrays.

    Each is sorted by its `sample` column, which is the sample's position in the split.
    """

    samples: Array
    """One row for each sample, with its hashes, size, dtype and fault flags."""
    values: Array
    """One row for each distinct value or colour in each mask, with its number of pixels.

    In a palette mask, `palette` is the value's colour, encoded like `key`. Otherwise it is 0.
    """
    moments: Array
    """The mean and mean square of each image channel, then of each channel of any extra inputs."""
    quantiles: Array
    """The quantiles, at `LEVELS`, of each channel of each image that has more than 8 bits."""
    spans: Array
    """The 2nd, 50th and 98th percentile of each channel of such an image under each mask value."""

    def to_bytes(self) -> bytes:
        return marshal.dumps([table.tobytes() for table in self], 2)

    @classmethod
    def from_bytes(cls, data: bytes | memoryview) -> Records:
        return cls(*map(np.frombuffer, marshal.loads(data), TABLE_TYPES))

    @classmethod
    def join(cls, encoded: Sequence[bytes], positions: Array) -> Records:
        """Merge results of `encode`. `encoded[i]` is for the sample `positions[i]`."""
        records, tables = list(map(marshal.loads, encoded)), []
        for number, dtype in enumerate(TABLE_TYPES):
            parts = [record[number] for record in records]
            table = np.frombuffer(bytearray().join(parts), dtype)
            table["sample"] = positions.repeat([len(part) // dtype.itemsize for part in parts])
            tables.append(table)
        return cls(*tables)

    def updated(self, newer: Records) -> Records:
        """Return a copy in which the rows of every sample in `newer` replace its old rows."""
        tables = []
        for old, new in zip(self, newer, strict=True):
            rows = np.concatenate([old[~np.isin(old["sample"], newer.samples["sample"])], new])
            tables.append(rows.take(rows["sample"].argsort(kind="stable")))
        return Records(*tables)


def measure(records: Sequence[Record], signatures: bool) -> None:
    """Decode samples, and fill in their records. `signatures` also prepares the duplicate search.

    Each stage runs on all the samples before the next begins, so all are in memory at once. That
    keeps the CPU caches warm, and saves a third of the time on small images.
    """
    hashing = (Record.make_signature,) if signatures else ()
    image_stages = (Record.read_image, Record.describe_image, *hashing, Record.read_maps)
    mask_stages = (Record.read_mask, Record.measure_spans, Record.inspect_mask)
    with_masks = [record for record in records if record.stored.mask is not None]
    for stages, remaining in ((image_stages, list(records)), (mask_stages, with_masks)):
        for stage in stages:
            for record in remaining.copy():
                try:
                    stage(record)
                except DataError:  # `DatasetIndex.faults` reads the sample again for the message.
                    record.row["failed"] = True
                    remaining.remove(record)


class Record:
    """One sample's rows of the tables. The constructor hashes its files; `measure` decodes them.

    If `reading.channels` is 0, the image keeps its channels, except that 8-bit grey becomes RGB.
    """

    def __init__(self, stored: Stored, reading: Reading) -> None:
        self.stored, self._reading, self._decoder = stored, reading, reading.decoder
        others = [blob for blob in (stored.mask, *stored.extras) if blob is not None]
        labels = short_hash(chunk for blob in others for chunk in blob.chunks())
        self.hashes = short_hash(stored.image.chunks()), labels
        self.on_disk = any(blob.on_disk for blob in (stored.image, *others))
        self.row: dict[str, Any] = EMPTY_ROW | {"file": self.hashes[0], "labels": labels}
        self.tables: dict[str, Array] = {}
        self.signature = b""
        self._nodata_mask: Array | None = None
        self._deep_strips: list[Array] = []

    def read_image(self) -> None:
        """Decode the image, strip by strip if it is large, and compute its channel statistics.

        An unsigned-integer copy, subsampled if the image is large, is kept to be hashed later.
        """
        blob, decoder = self.stored.image, self._decoder
        large = blob.large_size()
        if large and math.prod(large) > decoder.max_pixels:
            large = None  # Decoding it in one piece raises the error.
        parts, statistics = [], []
        for box in strips(large) if large else [None]:
            pixels = decoder.shown(blob.cut(box) if box else blob)
            channels, size = self._record_format(pixels), large or pixels.values.shape[:2]
            values, nodata_mask = decoder.channels_of(pixels, channels, blob.name)
            if nodata_mask is not None:
                if self._nodata_mask is None:
                    self._nodata_mask = np.zeros(size, bool)
                self._nodata_mask[box.slices if box else ...] = nodata_mask
            # `parts` is hashed for checkpoints, so it must not depend on measured options.
            if box is None and decoder.nodata in (None, "auto") and decoder.scale_offset is None:
                parts.append(_with_nan(values, nodata_mask))
            elif (part := _subsampled(pixels, size, box) if box else pixels).values.size:
                parts.append(_with_nan(*decoder.unscaled.channels_of(part, channels, blob.name)))
            if values.dtype != np.uint8 and self.stored.mask is not None:
                self._deep_strips.append(values[_subsample(size, box)].copy())
            if decoder.pixel_range is not None:
                values = decoder.convert_pixels(pixels, channels, blob.name).levels
            elif decoder.nodata is None:
                nodata_mask = find_nodata(values)  # NaN would spoil the statistics.
            statistics.append(_strip_statistics(values, nodata_mask, math.prod(size)))
        counts, sums, subsamples = zip(*statistics, strict=True)
        self.row["size"], self.row["valid_pixels"] = size, sum(counts)
        self.tables["moments"] = _channel_rows(MOMENTS, np.divide(sum(sums), max(sum(counts), 1)))
        if any(subsample.size for subsample in subsamples):
            ordered = np.sort(np.hstack(subsamples).astype(np.float32))
            ranks = np.rint(LEVELS * (ordered.shape[1] - 1)).astype(int)
            self.tables["quantiles"] = _channel_rows(QUANTILES, ordered[:, ranks])
        self._image = _as_unsigned(parts[0] if len(parts) == 1 else np.concatenate(parts))

    def _record_format(self, pixels: Pixels) -> int:
        """Note the image's dtype, bands and nodata value. Return how many channels to decode."""
        row, values, blob = self.row, pixels.values, self.stored.image
        pixel_type, bands = type_of(values), values.shape[2] - pixels.ends_in_alpha
        row["type"], row["files"] = pixel_type, 1 + len(blob.further)
        if codecs.is_plain_photo(blob.data) or values.any():
            row["bands"] = max(bands, row["bands"])
        if pixels.nodata is not None and abs(pixels.nodata) < HUGE:
            row["declared_nodata"] = pixels.nodata
        elif pixels.nodata is None and pixel_type in ("int16", "int32", "float32"):
            row["likely_nodata"] = row["likely_nodata"] or _conventional_nodata(values)
        natural = 3 if pixel_type == "uint8" and bands == 1 else bands
        row["channels"] = self._reading.channels or row["channels"] or natural
        row["scale_offset"], row["georeferenced"] = bool(pixels.scale_offset), pixels.georeferenced
        self._orientation = pixels.orientation
        return row["channels"]

    def describe_image(self) -> None:
        image, row = self._image, self.row
        row["pixels"] = short_hash([repr(image.shape).encode(), np.ascontiguousarray(image).data])
        row["colours"], row["main_colour"] = _count_colours(image)

    def make_signature(self) -> None:
        signature = Signature.of(self._image)
        self.row["perceptual_hash"] = np.frombuffer(signature.perceptual_hash(), np.uint8)
        self.row["blank"], self.signature = signature.blank, signature.to_bytes()

    def read_maps(self) -> None:
        """Measure the extra inputs, such as depth."""
        stored = self.stored
        del self._image  # A large image is not held while its mask is decoded.
        for (_, channels), blob in zip(self._reading.extras, stored.extras, strict=True):
            values = self._decoder.dense_map(blob, channels)
            self._reading.check_size(blob, values.shape, stored.image, self.row["size"])
            moments = _channel_rows(MOMENTS, _moments(values, self._nodata_mask))
            self.tables["moments"] = np.append(self.tables["moments"], moments)

    def read_mask(self) -> None:
        assert self.stored.mask is not None
        self._mask = mask = self._decoder.mask(self.stored.mask, self._reading.labels)
        self.row["mask_read"] = True
        self.row["mask_nodata"] = mask.dtype.kind == "i" and (mask == NO_DATA).any()
        nodata_mask = self._nodata_mask if mask.shape[:2] == self.row["size"] else None
        self.tables["values"] = masks.value_rows(mask, nodata_mask, self._reading.labels.soft)

    def measure_spans(self) -> None:
        """Measure the pixel values under each mask value, if the image has more than 8 bits."""
        mask, size = self._mask, self.row["size"]
        if not self._deep_strips or mask.shape[:2] != size or self._reading.labels.soft:
            return
        image, kept = np.concatenate(self._deep_strips), _subsample(size)
        valid = np.isfinite(image).all(axis=2)
        if self._nodata_mask is not None:
            valid &= ~self._nodata_mask[kept]
        if valid.any():
            self.tables["spans"] = masks.span_rows(image, mask[kept], valid)

    def inspect_mask(self) -> None:
        """Flag a mask that is a JPEG, smoothly resized, a prediction or misplaced on the map.

        Raise DataError if its size or orientation does not match that of the image.
        """
        row, mask, image, blob = self.row, self._mask, self.stored.image, self.stored.mask
        assert blob is not None
        row["predicted_mask"] = is_prediction(blob.data, mask)
        if row["pixels"] and (header := blob.header()):
            row["mask_nodata_value"] = math.nan if header.nodata is None else header.nodata
        row["misplaced_mask"] = row["georeferenced"] and bool(blob.misplacement(image))
        if not self._reading.labels.soft:
            values = self.tables["values"]
            row["jpeg_mask"] = blob.data.startswith(codecs.JPEG)
            if len(values) > 2 and blob.draw is None:  # seglab never resizes the masks it draws.
                row["blended_mask"] = masks.has_blended_edges(mask)
            if mask.ndim == 2 and (palette := self._decoder.palette(blob)) is not None:
                values["palette"] = masks.palette_keys(palette, values["key"])
        if row["pixels"]:
            self._reading.check_size(blob, mask.shape, image, self.row["size"])
            check_orientation(self._decoder, image, self._orientation, blob, mask.shape)


def encode(row: dict[str, Any], tables: dict[str, Array]) -> bytes:
    """Serialise one sample's row and tables, for the cache and for `Records.join`."""
    tables = {"samples": np.array(tuple(row.values()), SAMPLE), **tables}
    return marshal.dumps([tables[n].tobytes() if n in tables else b"" for n in Records._fields])


def _strip_statistics(values: Array, nodata: Array | None, area: int) -> tuple[int, Array, Array]:
    """Return a strip's number of valid pixels, their summed moments, and a (C, N) sample of them.

    `area` is that of the whole image. No sample is taken of 8 bits, which need no quantiles.
    """
    count = math.prod(values.shape[:2]) - (0 if nodata is None else int(np.count_nonzero(nodata)))
    subsample = np.empty((values.shape[2], 0))
    if values.dtype != np.uint8:
        step = math.ceil(math.sqrt(area / PIXELS_FOR_QUANTILES))
        valid = ... if nodata is None else ~nodata[::step, ::step]
        subsample = values[::step, ::step][valid].reshape(-1, values.shape[2]).T.copy()
    return count, count * _moments(values, nodata), subsample


def _channel_rows(dtype: np.dtype, by_channel: Array) -> Array:
    rows = np.zeros(len(by_channel), dtype)
    rows["numbers"] = by_channel
    return rows


def signature_key(pixel_hash: int) -> bytes:
    return b"signature %d" % pixel_hash


def short_hash(parts: Iterable[bytes | memoryview]) -> int:
    """Hash the bytes to a 64-bit integer: the first 8 bytes of their SHA-256.

    Checkpoints store these hashes, so the algorithm must not change.
    """
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest()[:8], "little")


def _count_colours(image: Array) -> tuple[int, float]:
    """Return the number of colours in an image, and the share of the commonest one.

    Counting stops with a lower bound, and a share of 0, once a coarse grid shows many colours.
    """
    step = max(max(image.shape[:2]) // THUMBNAIL_SIDE, 1)
    if (levels := len(set(image[::step, ::step, 0].ravel().tolist()))) > FEW_COLOURS:
        return levels, 0.0
    for grid in (image[::THUMBNAIL_SIDE, ::THUMBNAIL_SIDE], image):
        first, *others = grid.transpose(2, 0, 1)
        packed = reduce(lambda total, plane: total * 257 + plane, others, first.astype(np.uint32))
        if len(counts := masks.histogram(packed.ravel())[1]) > FEW_COLOURS:
            return len(counts), 0.0
    return len(counts), counts.max() / packed.size


def _subsample(size: Size, box: Box | None = None) -> tuple[slice, slice]:
    """Return the slices that thin an image, or its strip `box`, to `MAX_COMPARISON_SIDE`."""
    step = math.ceil(max(size) / MAX_COMPARISON_SIDE)
    return np.s_[-box.top % step if box else 0 :: step, ::step]


def _subsampled(pixels: Pixels, size: Size, box: Box) -> Pixels:
    kept = _subsample(size, box)
    nodata_mask = None if pixels.nodata_mask is None else pixels.nodata_mask[kept]
    return pixels._replace(values=pixels.values[kept], nodata_mask=nodata_mask)


def _with_nan(values: Array, nodata_mask: Array | None) -> Array:
    """Convert values to floats with NaN for nodata. uint8 and uint16 are left as they are."""
    if values.dtype in (np.uint8, np.uint16):
        return values
    valid = True if nodata_mask is None else ~nodata_mask[..., None]
    return np.where(valid & np.isfinite(values), values, np.nan)


def _as_unsigned(values: Array) -> Array:
    """Min-max scale a float image to uint16, deliberately ignoring the configured pixel range."""
    if values.dtype.kind == "u":
        return values
    valid = values[~np.isnan(values)]
    low, high = (float(valid.min()), float(valid.max())) if valid.size else (0.0, 0.0)
    return scale_to_uint16(values, (low, high if high > low else low + max(abs(low), 1)))


def _conventional_nodata(values: Array) -> int:
    """Return the image's minimum if it is an isolated nodata value such as -9999, or else 0."""
    finite = values[values > -HUGE]
    if not finite.size or (least := float(finite.min())) not in CONVENTIONAL_NODATA:
        return 0
    return 0 if ((finite > least) & (finite < least / 2)).any() else int(least)


def _moments(values: Array, nodata_mask: Array | None) -> Array:
    """Return each channel's mean and mean square as a (C, 2) array, without rescaling values."""
    if values.dtype not in (np.uint8, np.uint16):
        values = values.astype(np.float32, copy=False)
    valid = None if nodata_mask is None else (~nodata_mask).view(np.uint8)
    moments = np.empty((values.shape[2], 2))
    for first in range(0, len(moments), 4):  # OpenCV takes four channels at a time.
        mean, deviation = cv2.meanStdDev(values[..., first : first + 4], mask=valid)
        moments[first : first + 4, :1] = mean
        moments[first : first + 4, 1:] = mean**2 + deviation**2
    return moments
