"""`DatasetIndex`: look up the hashes, size, classes and faults of each sample in a split."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.lib.recfunctions import repack_fields

from seglab.core.errors import DataError, Fault
from seglab.core.parallel import Result, parallel_map
from seglab.core.sample import Array, Label, classes_of
from seglab.duplicates.signature import Signature
from seglab.index.masks import COLOUR_BIT, VALUE
from seglab.index.metadata_cache import MetadataCache
from seglab.index.records import Record, Records, measure, short_hash, signature_key
from seglab.index.scan import MAX_PIXELS_IN_PARALLEL, Scanner
from seglab.io.pixels import same_units
from seglab.labels import NO_DATA, Colour, LabelScheme
from seglab.sources.raster import strips
from seglab.sources.source import NO_CLASSES, Reading, Source, Subset

log = logging.getLogger(__name__)

Value = int | Colour
"""The content of one pixel of a mask file: an integer or an RGB colour."""
IN_COLOUR = replace(NO_CLASSES, stored_colours=(((1, 0, 255), 255),))
"""A label scheme without classes that decodes palette masks to RGB colours, not to indices."""
UNKNOWN = -1
"""The class index given to a mask value that the label scheme does not define."""
MAX_COMPARED = 200_000
"""In a split with more images than this, only identical files count as duplicates."""
THINNED_SAMPLES = 1000
CLASS = np.dtype([("sample", "i4"), ("class", "i4"), ("count", "i8")])


class DatasetIndex:
    """Looks up the hashes, size, classes and faults of each sample in a split.

    The first query scans every file and caches the results on disk. The scan does not depend on the
    classes, channel count, value range or nodata value. It can therefore be used to choose those
    options, and is reused afterwards.
    """

    def __init__(self, source: Source, cache: MetadataCache) -> None:
        self.source, self.cache = source, cache
        self.compared = len(source.whole) <= MAX_COMPARED

    def refreshed(self) -> DatasetIndex:
        """Return a new index of the same split, which checks again for changed files."""
        return DatasetIndex(self.source, MetadataCache(self.cache.disk))

    def thinned(self) -> DatasetIndex:
        """Return an index of evenly spaced samples if the split is very large, or else this one."""
        if self.compared:
            return self
        # Sample 0 is skipped because it names the cache entry of the whole split.
        positions = np.linspace(1, len(self.source) - 1, THINNED_SAMPLES, dtype=int)
        return DatasetIndex(Subset(self.source, np.unique(positions)), self.cache)

    @cached_property
    def raw_records(self) -> Records:
        """The records of the files as they are stored, from which unset options are chosen."""
        return self.scan(self._raw_reading)

    @cached_property
    def records(self) -> Records:
        """The records under the dataset's current options. Image labels count as mask values.

        A sample is scanned again only if an option such as `dataset.nodata` changes its decoding.
        """
        records, reading = self.raw_records, self.source.reading
        samples, nodata = records.samples, reading.decoder.nodata
        labels = self._raw_reading.labels
        differs = ~np.isin(samples["channels"], (0, reading.channels))
        if reading.labels.num_classes and samples["mask_nodata"].any():
            labels = reading.labels  # The nodata value that a mask declares may be a class.
            differs |= samples["mask_nodata"]
        if nodata not in (None, "auto"):
            differs |= samples["failed"] | (samples["declared_nodata"] != nodata)
            differs[records.values["sample"][records.values["key"] == nodata]] = True
        if units := reading.decoder.scale_offset:
            differs |= samples["scale_offset"] | samples["georeferenced"]
        if differs.any():
            decoder = replace(self._raw_reading.decoder, nodata=nodata, scale_offset=units)
            reading = replace(reading, labels=labels, decoder=decoder)
            records = records.updated(self.scan(reading, np.flatnonzero(differs)))
        rows = [(at, n, 1, 0) for at, label in enumerate(self._labels) for n in classes_of(label)]
        return records._replace(values=np.array(rows, VALUE)) if self._labels else records

    def scan(self, reading: Reading, positions: Array | None = None) -> Records:
        """Return the records of the samples at `positions`, as the options `reading` give them."""
        positions = np.arange(len(self.source)) if positions is None else positions
        return Scanner(self.source, reading, self.cache, self.compared).records(positions)

    @cached_property
    def names(self) -> Array:
        """A hash of each sample's name."""
        names = map(self.source.name, range(len(self.source)))
        return np.array([short_hash([n.encode(errors="surrogateescape")]) for n in names], "<u8")

    @cached_property
    def hashes(self) -> Array:
        """The columns `file` and `labels` of the records. For classification, the label itself."""
        rows = repack_fields(self.raw_records.samples[["file", "labels"]])
        if self._labels:
            rows["labels"] = [
                short_hash([repr(label).encode()]) >> 1 if isinstance(label, tuple) else label
                for label in self._labels
            ]
        return rows

    @cached_property
    def image_hashes(self) -> Array:
        """The columns of the records by which duplicates are found."""
        rows = repack_fields(self.records.samples[["pixels", "perceptual_hash", "blank"]])
        if not self.compared:
            log.info("Of over %s images, only identical files are duplicates.", f"{MAX_COMPARED:,}")
            rows["pixels"] = self.hashes["file"]
        return rows

    @property
    def sizes(self) -> Array:
        """The height and width of each image, or zeros if it cannot be decoded."""
        return self.records.samples["size"]

    def map(self, read: Callable[[int], Result], positions: list[int]) -> Iterator[Result]:
        """Yield `read(position)` for each position, in threads unless an image is huge."""
        is_huge = (self.sizes[positions].prod(axis=1) > MAX_PIXELS_IN_PARALLEL).any()
        return parallel_map(read, positions, 1 if is_huge else None)

    def signatures(self, positions: Array) -> list[Signature | None]:
        """Return the `Signature` of each given image, or None for an unreadable one."""
        hashes = self.records.samples["pixels"][positions].tolist()
        keys = list(map(signature_key, hashes))
        found = self.cache.get_many(keys)
        # Signatures are missing if the cache cannot be written, or has just been cleared.
        lost = [row for row, key in enumerate(keys) if hashes[row] and key not in found]
        decoded = self.map(self._decode_signature, positions[lost].tolist())
        found |= zip((keys[row] for row in lost), decoded, strict=True)
        return [Signature.from_bytes(found[key]) if found.get(key) else None for key in keys]

    def classes_of_keys(self, keys: Array) -> Array:
        """Map scanned mask values to class indices, or else to the ignore label or `UNKNOWN`."""
        known, distinct = meanings(self.source.labels), np.unique(keys)
        classes = [known.get(value_of(key), UNKNOWN) for key in distinct.tolist()]
        return np.array(classes, np.int32)[distinct.searchsorted(keys)]

    @cached_property
    def class_rows(self) -> Array:
        """A table of how many pixels of each class each sample has, sorted by sample and class.

        The ignore label is treated as a class. A classification label counts as one pixel.
        """
        known, width = self._value_classes != UNKNOWN, self.source.labels.ignore_label + 1
        values = self.records.values.compress(known)
        pairs = values["sample"].astype(np.int64) * width + self._value_classes[known]
        distinct, row_of = np.unique(pairs, return_inverse=True)
        rows = np.zeros(len(distinct), CLASS)
        rows["sample"], rows["class"] = np.divmod(distinct, width)
        rows["count"] = np.bincount(row_of, values["pixels"])
        return rows

    @cached_property
    def classes(self) -> list[tuple[int, ...] | None]:
        """The class indices in each sample: None if its mask is faulty, and () for matting."""
        labels, rows = self.source.labels, self.class_rows
        shown = (rows["class"] < labels.num_classes) & (not labels.soft)
        numbers = rows["class"][shown].tolist()
        bounds = rows["sample"][shown].searchsorted(np.arange(len(self.source) + 1)).tolist()
        spans = zip(itertools.pairwise(bounds), self._faulty_masks.tolist(), strict=True)
        return [None if faulty else tuple(numbers[start:stop]) for (start, stop), faulty in spans]

    @cached_property
    def unknown_labels(self) -> Array:
        """For each sample, whether its mask has a value or colour that is not a known label."""
        samples = self.records.values["sample"][self._value_classes == UNKNOWN]
        return np.bincount(samples, minlength=len(self.source)) > 0

    @cached_property
    def faulty(self) -> Array:
        """For each sample, whether it cannot be read in full or has an undefined label."""
        return self.records.samples["failed"] | self._faulty_masks

    @property
    def may_have_faults(self) -> Array:
        """For each sample, whether it is faulty or its dtype or channel count may be refused."""
        return self._doubtful_images | self._faulty_masks

    def faults(self, position: int) -> list[Fault]:
        """Return the errors that training would meet in a sample. Only suspect files are read."""

        def read_sample(position: int) -> None:
            sample = self.source.raw(position, lazily=True)
            for strip in strips(sample.size):  # A large TIFF is decoded only when it is sliced.
                np.asarray(sample.image[strip.slices])

        readers = (self._doubtful_images, read_sample), (self._faulty_masks, self.source.mask)
        found: list[Fault] = []
        for is_doubtful, read in readers:
            try:
                if is_doubtful[position]:
                    read(position)
            except DataError as error:
                found += faults_of(error, self.source.id(position))
        return list(dict.fromkeys(found))

    def _decode_signature(self, position: int) -> bytes:
        reading = replace(self._raw_reading, channels=self.source.reading.channels)
        record = Record(self.source.stored(position), reading)
        measure([record], signatures=True)
        return record.signature

    @cached_property
    def _labels(self) -> list[Label | None]:
        """The classification label of each image, or an empty list if the samples have masks."""
        has_labels = len(self.source) and self.source.label(0) is not None
        return list(map(self.source.label, range(len(self.source)))) if has_labels else []

    @cached_property
    def _value_classes(self) -> Array:
        return self.classes_of_keys(self.records.values["key"])

    @cached_property
    def _faulty_masks(self) -> Array:
        labels = self.source.labels
        unread = ~self.records.samples["mask_read"] & (not self._labels)
        refuses = labels.num_classes > 0 and not labels.ignores_others
        return unread | (self.unknown_labels & refuses)

    @cached_property
    def _doubtful_images(self) -> Array:
        samples, reading = self.records.samples, self.source.reading
        decoder = reading.decoder
        refused = decoder.exact_channels & (samples["bands"] != reading.channels)
        for name in np.unique(samples["type"]).astype(str).tolist():
            lacks_range = decoder.pixel_range is None and name not in ("uint8", "uint16")
            if lacks_range or not same_units(name, decoder.pixel_type or name):
                refused |= samples["type"] == name.encode()
        return samples["failed"] | refused

    @cached_property
    def _raw_reading(self) -> Reading:
        """Decoding options that ignore the configured classes, channels, range and nodata value."""
        reading, labels = self.source.reading, self.source.labels
        return Reading(
            replace(IN_COLOUR if labels.stored_colours else NO_CLASSES, soft=labels.soft),
            replace(reading.decoder.unscaled, exif_orientation=reading.decoder.exif_orientation),
            channels=0,
            extras=reading.extras,
        )


def faults_of(error: DataError, file: str) -> tuple[Fault, ...]:
    """Return the faults that `error` lists. If it lists none, make one that blames `file`."""
    detail, _, fix = str(error).partition("\n")
    return error.faults or (Fault("cannot be used", file, detail, fix),)


def meanings(labels: LabelScheme) -> dict[Value, int]:
    """Map each mask value or colour that `labels` accepts to a class index or the ignore label."""
    if labels.stored_colours:
        return dict(labels.stored_colours)
    unchanged = [(value, value) for value in (*range(labels.num_classes), labels.ignore_label)]
    return {**dict(labels.stored_values or unchanged), NO_DATA: labels.ignore_label}


def value_of(key: int) -> Value:
    """Unpack a mask value that was stored as one integer into an integer or an RGB tuple."""
    return key if key < COLOUR_BIT else (key >> 16 & 255, key >> 8 & 255, key & 255)
