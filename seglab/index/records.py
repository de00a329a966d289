"""What the dataset index records about a sample, and the code that measures it in one decoding."""

from __future__ import annotations

import hashlib
import marshal
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from seglab.core.errors import DataError
from seglab.core.sample import Array, Box, Size
from seglab.duplicates.signature import HASH_BYTES, Signature
from seglab.io import codecs
from seglab.io.pixels import HUGE, Pixels, find_nodata, scale_to_uint16, type_of
from seglab.labels import NO_DATA
from seglab.sources.decoder import check_orientation
from seglab.sources.images import Blob, is_prediction
from seglab.sources.raster import strips
from seglab.sources.source import Reading, Stored

SAMPLE = np.dtype(
    [
        ("file", "<u8"),  # A hash of the image's file; 0 if a file of the sample is missing.
        ("labels", "<u8"),  # A hash of the files of the mask and the dense maps.
        ("pixels", "<u8"),  # A hash of the decoded image; 0 if it cannot be decoded.
        ("imprint", "u1", HASH_BYTES),  # The perceptual hash.
        ("blank", "?"),  # The image is of one flat colour.
        ("size", "<i4", 2),
        ("type", "S7"),  # A `PixelType`.
        ("files", "<u2"),  # The number of files that hold the image's channels.
        ("bands", "<u2"),  # Without alpha. 0 for an all-zero TIFF, in which any band may be alpha.
        ("channels", "<u2"),  # The number of channels that the image was measured in.
        ("declared_nodata", "<f8"),  # NaN if the file declares no value.
        ("likely_nodata", "<i4"),  # A conventional nodata value that is used undeclared, or 0.
        ("valid_pixels", "<i8"),
        ("tint", "<f4"),  # The mean difference between the colour channels, from 0 to 1.
        ("peak", "<f4"),  # The brightest value of a small thumbnail, from 0 to 1.
        ("mask_read", "?"),
        ("mask_nodata", "?"),  # The mask's own file marks some pixels as nodata.
        ("jpeg_mask", "?"),
        ("blended_mask", "?"),
        ("predicted_mask", "?"),
        ("failed", "?"),  # Some part cannot be read, or the parts do not fit together.
    ]
)
GRID = 32
"""The position of a mask value is measured on a grid with this many points a side."""
QUADRANT = np.add.outer(*[np.arange(GRID) // (GRID // 2) * step for step in (2, 1)]).ravel()
VALUE = np.dtype([("code", "<i4"), ("colour", "?"), ("pixels", "<i8"), ("quadrants", "<u2", 4)])
"""A stored value or colour of a mask. `quadrants` counts its grid points, in reading order."""
LEVELS = np.linspace(0, 1, 33)
"""The probabilities at which an image's quantiles are recorded."""
for _ in range(2):  # Two smoothsteps crowd the levels into the tails, which decide the range.
    LEVELS = LEVELS**2 * (3 - 2 * LEVELS)
THUMBNAIL_SIDE = 16
TABLES = {
    "values": VALUE,
    "palette": np.dtype([("code", "<i4"), ("index", "<i4")]),
    "moments": np.dtype([("mean", "<f8"), ("square", "<f8")]),
    "quantiles": np.dtype([("at_levels", "<f4", len(LEVELS))]),
    "asymmetry": np.dtype([("direction", "i1", THUMBNAIL_SIDE**2 // 2)]),
}
"""The parts of a record that have any number of rows.

`palette` has a row for each colour that a palette mask shows. `moments` has one for each channel,
dense maps last. `quantiles` has one for each channel of an image of more than 8 bits. `asymmetry`
has one for an image without a mask: its thumbnail minus the flipped thumbnail.
"""
EMPTY_ROW = dict.fromkeys(SAMPLE.names or (), 0) | {
    "size": (0, 0),
    "type": "",
    "declared_nodata": math.nan,
}

MAX_COMPARISON_SIDE = 2048
PIXELS_FOR_QUANTILES = 2**16
CONVENTIONAL_NODATA = (-9999, -32767, -32768)
MAX_COLOURS = 1024
"""A colour mask saved as JPEG has tens of thousands, of which only the commonest are recorded."""
JPEG_MAGIC = b"\xff\xd8\xff"
# On CamVid, VOC, ADE20K and NYU masks, ramps are at most 10% of the edges, even after a tenfold
# nearest-neighbour shrink; after bilinear or bicubic resizing, or JPEG, they are 12% to 83%.
RAMP_SHARE = 0.12
MIN_RAMPS = 16
MAX_EDGE_SHARE = 0.5
LINES_READ = 512


def measure(samples: Sequence[Stored], reading: Reading, compared: bool) -> list[Record]:
    """Decode and measure some samples, which are all held in memory until the end.

    Each stage runs on every sample before the next stage starts. On small images that takes a
    third less time than finishing one sample after another, as the processor's caches stay warm.
    If `reading.channels` is 0, each image gets its natural channels: three for 8-bit grey, and
    otherwise as many as it has bands. Only `compared` images get a signature.
    """
    records = [Record(stored, reading) for stored in samples]
    comparing = (Record.sign, Record.hash_signature) if compared else ()
    image_stages = (Record.read_image, Record.describe_image, *comparing, Record.read_maps)
    mask_stages = (Record.read_mask, Record.count_values, Record.inspect_mask)
    with_masks = [record for record in records if record.stored.mask is not None]
    for stages, sound in ((image_stages, records), (mask_stages, with_masks)):
        for stage in stages:
            sound = [record for record in sound if record.attempt(stage)]
    return records


class Record:
    """The measurements of one sample, which `measure` fills in stage by stage."""

    def __init__(self, stored: Stored, reading: Reading) -> None:
        self.stored, self._reading, self._decoder = stored, reading, reading.decoder
        self.row: dict[str, Any] = EMPTY_ROW.copy()
        self.tables = dict.fromkeys(TABLES, b"")
        self.signature: Signature | None = None
        self._orientation = 1
        self._nodata_mask: Array | None = None

    def attempt(self, stage: Callable[[Record], None]) -> bool:
        """Run a stage, and return whether it succeeded."""
        try:
            stage(self)
        except DataError:  # `DatasetIndex.faults` gets the message by reading the sample again.
            self.row["failed"] = True
            return False
        return True

    def read_image(self) -> None:
        """Decode the image, strip by strip if it is large, and measure its values.

        The later stages get the image as unsigned integers, subsampled if it is large.
        """
        blob, decoder, row = self.stored.image, self._decoder, self.row
        size = blob.large_size()
        if size and math.prod(size) > decoder.max_pixels:
            size = None  # Decoding it whole raises the error.
        statistics, parts = _ChannelStatistics(), []
        for box in strips(size) if size else [None]:
            pixels = decoder.shown(blob.cut(box) if box else blob)
            channels, whole = self._note_format(blob, pixels), size or pixels.values.shape[:2]
            values, nodata_mask = decoder.channels_of(pixels, channels, blob.name)
            if nodata_mask is not None:
                if self._nodata_mask is None:
                    self._nodata_mask = np.zeros(whole, bool)
                self._nodata_mask[box.slices if box else ...] = nodata_mask
            if box is None and decoder.nodata in (None, "auto"):
                parts.append(_with_nan(values, nodata_mask))
            elif (part := _subsampled(pixels, size, box)).values.size:
                # Checkpoints store the hashes, so these must not depend on a measured nodata value.
                parts.append(_with_nan(*decoder.unscaled.channels_of(part, channels, blob.name)))
            if decoder.pixel_range is not None:
                values = decoder.convert_pixels(pixels, channels, blob.name).levels
            elif decoder.nodata is None:
                nodata_mask = find_nodata(values)  # NaN would spoil the statistics.
            statistics.add(values, nodata_mask, math.prod(whole))
        row["size"], row["valid_pixels"] = whole, statistics.pixels
        self.tables |= statistics.tables()
        self._image = _as_unsigned(parts[0] if len(parts) == 1 else np.concatenate(parts))

    def _note_format(self, blob: Blob, pixels: Pixels) -> int:
        """Record the type and bands of an image or a strip, and return the channels to use."""
        row, values = self.row, pixels.values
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
        self._orientation = pixels.orientation
        return row["channels"]

    def describe_image(self) -> None:
        """Hash the pixels, and measure the colour and the asymmetry of a small thumbnail."""
        image, row = self._image, self.row
        row["pixels"] = short_hash([repr(image.shape).encode(), np.ascontiguousarray(image).data])
        step = max(min(image.shape[:2]) // (4 * THUMBNAIL_SIDE), 1)
        sides = THUMBNAIL_SIDE, THUMBNAIL_SIDE
        small = cv2.resize(image[::step, ::step, :3], sides, interpolation=cv2.INTER_AREA)
        planes = small.reshape(THUMBNAIL_SIDE**2, -1).T.astype(np.float32, order="C")
        brightest, white = planes.max(axis=0), 256**image.itemsize - 1
        row["tint"] = (brightest - planes.min(axis=0)).sum() / len(brightest) / white
        row["peak"] = brightest.max() / white
        if self.stored.mask is None:
            grey = planes.sum(axis=0).reshape(sides)
            difference = (grey - grey[:, ::-1])[:, : THUMBNAIL_SIDE // 2]
            direction = difference * (127 / (np.abs(difference).max() or 1))
            self.tables["asymmetry"] = np.rint(direction).astype(np.int8).tobytes()

    def sign(self) -> None:
        """Make the signature by which near duplicates are found."""
        self.signature = Signature.of(self._image)

    def hash_signature(self) -> None:
        """Record the perceptual hash."""
        assert self.signature is not None
        self.row["imprint"] = np.frombuffer(self.signature.perceptual_hash(), np.uint8)
        self.row["blank"] = self.signature.blank

    def read_maps(self) -> None:
        """Measure the dense maps, and check their sizes and any size that a record declares."""
        stored = self.stored
        del self._image  # A large image is not held while its mask is decoded.
        for (_, channels), blob in zip(self._reading.extras, stored.extras, strict=True):
            values = self._decoder.dense_map(blob, channels)
            self._reading.check_size(blob, values.shape, stored.image, self.row["size"])
            self.tables["moments"] += _moments(values, self._nodata_mask).tobytes()
        if any(stored.size) and self._orientation == 1:
            sides = zip(stored.size, self.row["size"], strict=True)
            self.row["failed"] = any(declared not in (0, actual) for declared, actual in sides)

    def read_mask(self) -> None:
        """Decode the mask as it is stored."""
        assert self.stored.mask is not None
        self._mask = mask = self._decoder.mask(self.stored.mask, self._reading.labels)
        self.row["mask_read"] = True
        self.row["mask_nodata"] = mask.dtype.kind == "i" and (mask == NO_DATA).any()

    def count_values(self) -> None:
        """Count and locate the mask's values."""
        mask = self._mask
        count = _opacity_rows if self._reading.labels.soft and mask.ndim == 2 else _value_rows
        fits = mask.shape[:2] == self.row["size"]
        self._values = count(mask, self._nodata_mask if fits else None)
        self.tables["values"] = self._values.tobytes()

    def inspect_mask(self) -> None:
        """Look for signs of a damaged or predicted mask, and check that it fits its image."""
        row, mask, image, blob = self.row, self._mask, self.stored.image, self.stored.mask
        assert blob is not None
        row["predicted_mask"] = is_prediction(blob.data, mask)
        if not self._reading.labels.soft:
            row["jpeg_mask"] = blob.data.startswith(JPEG_MAGIC)
            row["blended_mask"] = len(self._values) > 2 and has_blended_edges(mask)
            if mask.ndim == 2 and (palette := self._decoder.palette(blob)) is not None:
                self.tables["palette"] = _palette_rows(palette, self._values["code"]).tobytes()
        if row["pixels"]:
            self._reading.check_size(blob, mask.shape, image, self.row["size"])
            check_orientation(self._decoder, image, self._orientation, blob, mask.shape)


class _ChannelStatistics:
    """The moments and the quantiles of an image's channels, added up strip by strip."""

    def __init__(self) -> None:
        self.pixels = 0
        self._sums: Array | float = 0.0
        self._subsamples: list[Array] = []

    def add(self, values: Array, nodata_mask: Array | None, image_area: int) -> None:
        height, width, channels = values.shape
        count = height * width - (0 if nodata_mask is None else int(np.count_nonzero(nodata_mask)))
        self._sums += count * _moments(values, nodata_mask)
        self.pixels += count
        if values.dtype != np.uint8:
            step = math.ceil(math.sqrt(image_area / PIXELS_FOR_QUANTILES))
            valid = ... if nodata_mask is None else ~nodata_mask[::step, ::step]
            self._subsamples.append(values[::step, ::step][valid].reshape(-1, channels).T.copy())

    def tables(self) -> dict[str, bytes]:
        tables = {"moments": np.divide(self._sums, max(self.pixels, 1)).tobytes()}
        if any(subsample.size for subsample in self._subsamples):
            ordered = np.sort(np.hstack(self._subsamples).astype(np.float32))
            ranks = np.rint(LEVELS * (ordered.shape[1] - 1)).astype(int)
            tables["quantiles"] = ordered[:, ranks].tobytes()
        return tables


def encode(row: Mapping[str, Any], tables: Mapping[str, bytes]) -> bytes:
    """A record's `SAMPLE` row and tables, as the metadata cache stores them."""
    return marshal.dumps([np.array(tuple(row.values()), SAMPLE).tobytes(), *tables.values()])


MISSING = encode(EMPTY_ROW | {"failed": True}, dict.fromkeys(TABLES, b""))
"""The encoded record of a sample whose files cannot be opened."""


def short_hash(parts: Iterable[bytes | memoryview]) -> int:
    """The first 8 bytes of a SHA-256, as a number. Checkpoints store these hashes."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest()[:8], "little")


def _subsampled(pixels: Pixels, size: Size | None, box: Box | None) -> Pixels:
    """Subsample a strip of a large image for hashing. Other images are returned whole."""
    if size is None or box is None:
        return pixels
    step = math.ceil(max(size) / MAX_COMPARISON_SIDE)
    kept = np.s_[-box.top % step :: step, ::step]
    nodata_mask = None if pixels.nodata_mask is None else pixels.nodata_mask[kept]
    return pixels._replace(values=pixels.values[kept], nodata_mask=nodata_mask)


def _with_nan(values: Array, nodata_mask: Array | None) -> Array:
    """Convert values to floats with NaN for nodata. uint8 and uint16 are left as they are."""
    if values.dtype in (np.uint8, np.uint16):
        return values
    valid = True if nodata_mask is None else ~nodata_mask[..., None]
    return np.where(valid & np.isfinite(values), values, np.nan)


def _as_unsigned(values: Array) -> Array:
    """Scale floats to 16 bits by their own minimum and maximum, and not by the pixel range."""
    if values.dtype.kind == "u":
        return values
    valid = values[~np.isnan(values)]
    low, high = (float(valid.min()), float(valid.max())) if valid.size else (0.0, 0.0)
    return scale_to_uint16(values, (low, high if high > low else low + max(abs(low), 1)))


def _conventional_nodata(values: Array) -> int:
    """The least value, if it is a conventional nodata value and no other is near it; else 0."""
    finite = values[values > -HUGE]
    if not finite.size or (least := float(finite.min())) not in CONVENTIONAL_NODATA:
        return 0
    return 0 if ((finite > least) & (finite < least / 2)).any() else int(least)


def _moments(values: Array, nodata_mask: Array | None) -> Array:
    """The mean and the mean square of each channel, (C, 2). Unsigned types keep their units."""
    if values.dtype not in (np.uint8, np.uint16):
        values = values.astype(np.float32, copy=False)
    valid = None if nodata_mask is None else (~nodata_mask).view(np.uint8)
    moments = np.empty((values.shape[2], 2))
    for first in range(0, len(moments), 4):  # OpenCV takes four channels at a time.
        mean, deviation = cv2.meanStdDev(values[..., first : first + 4], mask=valid)
        moments[first : first + 4, :1] = mean
        moments[first : first + 4, 1:] = mean**2 + deviation**2
    return moments


def codes(mask: Array) -> Array:
    """One number for each pixel: its value, or its colour as 0xRRGGBB."""
    if mask.ndim == 2:
        return mask
    red, green, blue = (mask[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def histogram(flat: Array) -> tuple[Array, Array]:
    """The distinct values in order, and their counts. Masks have long runs, so runs are counted."""
    is_start = np.ones(len(flat) + 1, bool)
    np.not_equal(flat[1:], flat[:-1], out=is_start[1:-1])
    bounds = is_start.nonzero()[0]
    values, lengths = flat[bounds[:-1]], bounds[1:] - bounds[:-1]
    if flat.dtype == np.uint8:  # Several times as fast as sorting.
        counts = np.bincount(values, lengths)
        return (found := counts.nonzero()[0]), counts[found].astype(np.int64)
    found, ranks = np.unique(values, return_inverse=True)
    return found, np.bincount(ranks, lengths).astype(np.int64)


def _value_rows(mask: Array, nodata_mask: Array | None) -> Array:
    """A `VALUE` row for each value of a mask. Pixels where the image has no data are `NO_DATA`."""
    coded = codes(mask)
    found, counts = histogram(coded.ravel() if nodata_mask is None else coded[~nodata_mask])
    points = _grid_points(*coded.shape)
    grid, quadrant = coded.take(points), QUADRANT
    if nodata_mask is not None:
        valid = ~nodata_mask.take(points)
        grid, quadrant = grid[valid], quadrant[valid]
    rows = np.zeros(len(found), VALUE)
    rows["code"], rows["colour"], rows["pixels"] = found, mask.ndim == 3, counts
    cells = 4 * found.searchsorted(grid) + quadrant
    rows["quadrants"] = np.bincount(cells, minlength=4 * len(found)).reshape(-1, 4)
    if mask.ndim == 3:
        return rows[np.argsort(-counts, kind="stable")[:MAX_COLOURS]]
    if nodata_mask is None:
        return rows
    ignored = np.count_nonzero(nodata_mask) + counts[found == NO_DATA].sum()
    return np.append(rows[found != NO_DATA], np.array((NO_DATA, False, ignored, 0), VALUE))


@lru_cache(maxsize=16)
def _grid_points(height: int, width: int) -> Array:
    """The flat index of the pixel at the centre of each cell of the grid."""
    rows, columns = ((2 * np.arange(GRID) + 1) * side // (2 * GRID) for side in (height, width))
    return np.add.outer(rows * width, columns).ravel()


def _opacity_rows(mask: Array, nodata_mask: Array | None) -> Array:
    """Rows for classes 0 and 1 of a matting mask, where a pixel counts by its opacity."""
    white = np.iinfo(mask.dtype).max
    found = _value_rows((mask > white // 2).view(np.uint8), nodata_mask)
    found = found[found["code"] != NO_DATA]
    rows, valid = np.zeros(2, VALUE), mask if nodata_mask is None else mask[~nodata_mask]
    rows[found["code"]] = found
    opaque = round(int(valid.sum(dtype=np.int64)) / white)
    rows["code"], rows["pixels"] = (0, 1), (valid.size - opaque, opaque)
    return rows[rows["pixels"] > 0]


def _palette_rows(palette: Array, used: Array) -> Array:
    """The colour and index of each used entry. A colour that a palette repeats is padding."""
    colours = codes(palette[None])[0]
    _, firsts, repeats = np.unique(colours, return_index=True, return_counts=True)
    indices = np.intersect1d(firsts[repeats == 1], used)
    return np.column_stack([colours[indices], indices]).astype("<i4")


def has_blended_edges(mask: Array) -> bool:
    """Whether the mask's edges pass through in-between values, as after smooth resizing or JPEG.

    A ramp is a pixel strictly between its two neighbours. A jump is a change by more than 1
    between two flat stretches.
    """
    views = [lines[:: max(1, len(lines) // LINES_READ)] for lines in (mask, mask.swapaxes(0, 1))]
    if mask.ndim == 3:  # Blending is linear, so a weighted sum of the channels shows the ramps.
        views = [lines @ np.array([1, 2, 4], np.int16) for lines in views]
    edges = ramps = jumps = 0
    for lines in views:
        for changes in (lines[:, 1:] > lines[:, :-1], lines[:, 1:] < lines[:, :-1]):
            edges += int(np.count_nonzero(changes))
            ramps += int(np.count_nonzero(changes[:, 1:] & changes[:, :-1]))
    # In a mask with hardly any regions, ramps arise by chance.
    is_noise = edges > MAX_EDGE_SHARE * sum(lines.size for lines in views)
    if is_noise or ramps < max(MIN_RAMPS, RAMP_SHARE * edges):
        return False
    for lines in views:
        steps = np.abs(np.subtract(lines[:, 1:], lines[:, :-1], dtype=np.int32))
        flat = steps == 0
        jumps += int(np.count_nonzero((steps[:, 1:-1] > 1) & flat[:, 2:] & flat[:, :-2]))
    return ramps >= jumps / 2
