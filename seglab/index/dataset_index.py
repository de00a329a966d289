"""The dataset index: what one cached scan has recorded about every sample of a stored split."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.parallel import Result, parallel_map
from seglab.core.sample import Array, Label, classes_of
from seglab.duplicates.signature import Signature
from seglab.index.metadata_cache import MetadataCache
from seglab.index.records import (
    COLOUR_BIT,
    SAMPLE,
    VALUE,
    Records,
    measure,
    short_hash,
    signature_key,
)
from seglab.index.scan import MAX_COMPARED, MAX_PIXELS_IN_PARALLEL, Scanner
from seglab.io.pixels import same_units
from seglab.labels import NO_DATA, Colour, LabelScheme
from seglab.sources.decoder import Decoder
from seglab.sources.raster import strips
from seglab.sources.source import NO_CLASSES, Reading, Source

log = logging.getLogger(__name__)

Value = int | Colour
"""What one pixel of a stored mask holds."""
IN_COLOUR = replace(NO_CLASSES, stored_colours=(((1, 0, 255), 255),))
"""A scheme without classes under which masks are decoded as colours, not as palette indices."""
UNKNOWN = -1
"""The class of a mask value that the label scheme lacks."""
CLASS = np.dtype([("sample", "i4"), ("class", "i4"), ("count", "i8"), ("quadrants", "i2", 4)])


class DatasetIndex:
    """Measurements of each sample of a source, by position. The first query starts the scan.

    The scan ignores the pixel options and the classes, so they can be chosen from the index. Once
    they are chosen, a new index of the same files reuses that scan.
    """

    def __init__(self, source: Source, cache: MetadataCache) -> None:
        self.source, self.cache = source, cache
        self.compared = len(source.whole) <= MAX_COMPARED
        """Whether the images have signatures, by which near duplicates are found."""

    def refreshed(self) -> DatasetIndex:
        """A new index of the source, which notices files that have changed since this one."""
        return DatasetIndex(self.source, MetadataCache(self.cache.disk))

    @cached_property
    def raw_records(self) -> Records:
        """The records of the files as they are stored, from which dataset options are chosen."""
        return self.scan(self._raw_reading)

    @cached_property
    def records(self) -> Records:
        """The records under the source's options. For classification, `values` holds the labels.

        Usually these are the `raw_records`. A sample is scanned again only if `dataset.channels`,
        `dataset.nodata` or the classes change how it is decoded.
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
        if differs.any():
            decoder = replace(self._raw_reading.decoder, nodata=nodata)
            reading = replace(reading, labels=labels, decoder=decoder)
            records = records.updated(self.scan(reading, np.flatnonzero(differs)))
        return records._replace(values=_label_rows(self._labels)) if self._labels else records

    def scan(self, reading: Reading, positions: Array | None = None) -> Records:
        """Return the records of some or all samples as `reading` decodes them, using the cache."""
        positions = np.arange(len(self.source)) if positions is None else positions
        return Scanner(self.source, reading, self.cache).records(positions)

    @cached_property
    def names(self) -> Array:
        """A hash of each sample's name."""
        names = map(self.source.name, range(len(self.source)))
        return np.array([short_hash([n.encode(errors="surrogateescape")]) for n in names], "<u8")

    @cached_property
    def hashes(self) -> Array:
        """A hash of each image's `file`, and of its `labels` and maps. 0 if a file is missing."""
        rows = _columns(self.raw_records.samples, "file", "labels")
        if self._labels:
            rows["labels"] = list(map(_label_hash, self._labels))
        return rows

    @cached_property
    def image_hashes(self) -> Array:
        """Each image's hash of `pixels` (0 if unreadable), perceptual hash and `blank` flag."""
        rows = _columns(self.records.samples, "pixels", "imprint", "blank")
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
        """The `Signature` of each image; None if it is unreadable, or if not `compared`."""
        if not self.compared:
            return [None] * len(positions)
        hashes = self.records.samples["pixels"][positions].tolist()
        keys = list(map(signature_key, hashes))
        found = self.cache.get_many(keys)
        # Signatures are missing if the cache cannot be written, or has just been cleared.
        lost = [row for row, key in enumerate(keys) if hashes[row] and key not in found]
        for fresh in self.map(self._decode_signature, positions[lost].tolist()):
            found |= fresh
        return [Signature.from_bytes(found[key]) if key in found else None for key in keys]

    @cached_property
    def class_rows(self) -> Array:
        """A `CLASS` row for each class that a sample shows, the ignore label included.

        `count` is its pixels, or 1 for an image label. The rows are in order of sample and class.
        """
        known, width = self._value_classes != UNKNOWN, self.source.labels.ignore_label + 1
        values = self.records.values.compress(known)
        pairs = values["sample"].astype(np.int64) * width + self._value_classes[known]
        distinct, row_of = np.unique(pairs, return_inverse=True)
        rows = np.zeros(len(distinct), CLASS)
        rows["sample"], rows["class"] = np.divmod(distinct, width)
        rows["count"] = np.bincount(row_of, values["pixels"])
        rows["quadrants"].T[:] = [np.bincount(row_of, points) for points in values["quadrants"].T]
        return rows

    @cached_property
    def classes(self) -> list[tuple[int, ...] | None]:
        """The classes that each sample shows. None for a faulty mask, and empty for matting."""
        labels, rows = self.source.labels, self.class_rows
        shown = (rows["class"] < labels.num_classes) & (not labels.soft)
        numbers = rows["class"][shown].tolist()
        bounds = rows["sample"][shown].searchsorted(np.arange(len(self.source) + 1)).tolist()
        spans = zip(itertools.pairwise(bounds), self._faulty_masks.tolist(), strict=True)
        return [None if faulty else tuple(numbers[start:stop]) for (start, stop), faulty in spans]

    @cached_property
    def unknown_labels(self) -> Array:
        """Which masks store a value or a colour that the label scheme lacks."""
        samples = self.records.values["sample"][self._value_classes == UNKNOWN]
        return np.bincount(samples, minlength=len(self.source)) > 0

    @cached_property
    def faulty(self) -> Array:
        """Which samples cannot be read in full, or have a label that the scheme lacks."""
        return self.records.samples["failed"] | self._faulty_masks

    @property
    def may_have_faults(self) -> Array:
        """Which samples are `faulty`, or have a type or bands that the pixel options may refuse."""
        return self._doubtful_images | self._faulty_masks

    def faults(self, position: int) -> list[Fault]:
        """Read a sample that `may_have_faults` as training does, and return all its faults."""
        readers = (self._doubtful_images, self._read_sample), (self._faulty_masks, self.source.mask)
        found: list[Fault] = []
        for is_doubtful, read in readers:
            try:
                if is_doubtful[position]:
                    read(position)
            except DataError as error:
                found += faults_of(error, self.source.id(position))
        return list(dict.fromkeys(found))

    def _read_sample(self, position: int) -> None:
        sample = self.source.raw(position, lazily=True)
        for strip in strips(sample.size):  # A large TIFF is decoded only when it is sliced.
            np.asarray(sample.image[strip.slices])

    def _decode_signature(self, position: int) -> dict[bytes, bytes]:
        reading = replace(self._raw_reading, channels=self.source.reading.channels)
        return measure([self.source.stored(position)], reading, True)[0].signature_entry()

    @cached_property
    def _labels(self) -> list[Label | None]:
        """The label of each image, or an empty list if the samples have masks."""
        has_labels = len(self.source) and self.source.label(0) is not None
        return list(map(self.source.label, range(len(self.source)))) if has_labels else []

    @cached_property
    def _value_classes(self) -> Array:
        """The class, ignore label or `UNKNOWN` of each row of `records.values`."""
        known, keys = meanings(self.source.labels), self.records.values["key"]
        distinct = np.unique(keys)
        classes = [known.get(value_of(key), UNKNOWN) for key in distinct.tolist()]
        return np.array(classes, np.int32)[distinct.searchsorted(keys)]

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
        """The source's decoding options, without classes, channels, range and nodata value."""
        reading, labels = self.source.reading, self.source.labels
        nodata = reading.decoder.unscaled.nodata
        return Reading(
            replace(IN_COLOUR if labels.stored_colours else NO_CLASSES, soft=labels.soft),
            Decoder(reading.decoder.exif_orientation, reading.decoder.max_pixels, nodata=nodata),
            channels=0,
            extras=reading.extras,
        )


def faults_of(error: DataError, file: str) -> tuple[Fault, ...]:
    """The faults behind an error. An error that lists none becomes one fault of `file`."""
    return error.faults or (Fault("cannot be used", file, str(error), ""),)


def meanings(labels: LabelScheme) -> dict[Value, int]:
    """The class, or the ignore label, of every value or colour that a scheme accepts."""
    if labels.stored_colours:
        return dict(labels.stored_colours)
    unchanged = [(value, value) for value in (*range(labels.num_classes), labels.ignore_label)]
    return {**dict(labels.stored_values or unchanged), NO_DATA: labels.ignore_label}


def value_of(key: int) -> Value:
    """The mask value or colour that a `key` in the index's tables stands for."""
    return key if key < COLOUR_BIT else (key >> 16 & 255, key >> 8 & 255, key & 255)


def _columns(samples: Array, *names: str) -> Array:
    """A compact copy of some columns of the table of samples."""
    return samples[list(names)].astype([(name, SAMPLE[name]) for name in names])


def _label_rows(labels: list[Label | None]) -> Array:
    """A `VALUE` row for each class of each image, which counts as one pixel."""
    rows = [(at, key, 1, 0, 0) for at, label in enumerate(labels) for key in classes_of(label)]
    return np.array(rows, VALUE)


def _label_hash(label: Label | None) -> int | None:
    return short_hash([repr(label).encode()]) >> 1 if isinstance(label, tuple) else label
