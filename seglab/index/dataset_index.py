"""The dataset index: what one cached scan has recorded about every sample of a stored split."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array, Label, classes_of
from seglab.duplicates.signature import HASH_BYTES, Signature
from seglab.index.metadata_cache import MetadataCache
from seglab.index.records import VALUE, short_hash
from seglab.index.scan import MAX_COMPARED, Records, Scanner, signature_key
from seglab.io.pixels import same_units
from seglab.labels import NO_DATA, Colour, LabelScheme
from seglab.sources.decoder import Decoder
from seglab.sources.raster import strips
from seglab.sources.source import NO_CLASSES, Reading, Source, Subset

log = logging.getLogger(__name__)

Value = int | Colour
"""What one pixel of a stored mask holds."""
IN_COLOUR = replace(NO_CLASSES, stored_colours=(((1, 0, 255), 255),))
"""A scheme without classes under which masks are decoded as colours, not as palette indices."""
UNKNOWN = -1
"""The class of a mask value that the label scheme lacks."""
COLOUR_BIT = 1 << 32
HASHES = np.dtype([("file", "<u8"), ("labels", "<u8")])
LOOK = np.dtype([("pixels", "<u8"), ("imprint", "u1", HASH_BYTES), ("blank", "?")])
CLASS = np.dtype([("sample", "i4"), ("class", "i4"), ("count", "i8"), ("quadrants", "i2", 4)])

_loaded: WeakKeyDictionary[object, dict[object, Records]] = WeakKeyDictionary()
"""The records that this process has loaded, for as long as their list of files is in use."""


class DatasetIndex:
    """Facts about each sample of a source, by position. Nothing is read until one is asked for.

    The scan does not depend on the pixel type, the pixel range or the classes, so those can be
    chosen from the index, and a second index with the chosen options decodes nothing again.
    """

    def __init__(self, source: Source, cache: MetadataCache) -> None:
        self.source, self.cache = source, cache
        self.compared = len(source.whole) <= MAX_COMPARED
        """Whether the images have signatures, by which near duplicates are found."""

    def refreshed(self) -> DatasetIndex:
        """A new index of the source, which notices files that have changed since this one."""
        _loaded.pop(self.source.whole.file_list, None)
        return DatasetIndex(self.source, self.cache)

    @cached_property
    def scanned(self) -> Records:
        """The records of the scan, which ignores every option that can be chosen automatically."""
        return self._load(self.source, self._plain_reading)

    @cached_property
    def records(self) -> Records:
        """The records under the source's own options. An image's labels stand in for mask values.

        Only the samples that these options decode differently are scanned a second time.
        """
        records, samples = self.scanned, self.scanned.samples
        differs = ~np.isin(samples["channels"], (0, self.source.reading.channels))
        if self.source.labels.num_classes:  # A mask's declared nodata value may be a label.
            differs |= samples["mask_nodata"]
        if (nodata := self.source.reading.decoder.nodata) not in (None, "auto"):
            differs |= samples["failed"] | (samples["declared_nodata"] != nodata)
            differs[records.owners("values")[records.tables["values"]["code"] == nodata]] = True
        if len(positions := np.flatnonzero(differs)):
            again = self._load(Subset(self.source, positions), self._own_reading)
            records = records.replaced(positions, again)
        return _with_labels(records, self._labels) if self._labels else records

    def scaled_records(self) -> Records:
        """The records with the moments of the images as the pixel range scales and clips them."""
        if (decoder := self.source.reading.decoder).pixel_range is None:
            return self.records
        return self._load(self.source, replace(self._own_reading, decoder=decoder))

    @cached_property
    def names(self) -> Array:
        """A hash of each sample's name."""
        source, positions = self.source, range(len(self.source))
        names = [source.name(position).encode(errors="surrogateescape") for position in positions]
        key = b"names %d" % short_hash([b"\0".join(names)])
        if (hashes := self.cache.get_many([key]).get(key)) is None:
            hashes = np.array([short_hash([name]) for name in names], "<u8").tobytes()
            self.cache.put_many({key: hashes})
        return np.frombuffer(hashes, "<u8")

    @cached_property
    def hashes(self) -> Array:
        """A hash of each image's `file`, and of its `labels` and maps. 0 if a file is missing."""
        rows = self.scanned.samples[list(HASHES.names or ())].astype(HASHES)
        if self._labels:
            rows["labels"] = list(map(_label_hash, self._labels))
        return rows

    @cached_property
    def looks(self) -> Array:
        """For each image, the `pixels` hash (0 if unreadable), the perceptual hash and `blank`."""
        rows = self.records.samples[list(LOOK.names or ())].astype(LOOK)
        if not self.compared:
            log.info("Of over %s images, only identical files are duplicates.", f"{MAX_COMPARED:,}")
            rows["pixels"] = self.hashes["file"]
        return rows

    @property
    def sizes(self) -> Array:
        """The height and width of each image, or zeros if it cannot be decoded."""
        return self.records.samples["size"]

    def signatures(self, positions: Array) -> list[Signature | None]:
        """The `Signature` of each image; None if it is unreadable, or if not `compared`."""
        if not self.compared:
            return [None] * len(positions)
        hashes = self.records.samples["pixels"][positions].tolist()
        keys = list(map(signature_key, hashes))
        found = self.cache.get_many(keys)
        if lost := [at for at, key in enumerate(keys) if hashes[at] and key not in found]:
            scanner = Scanner(self.source, self._own_reading, self.cache)
            fresh = scanner.signatures(self.source.positions[positions][lost].tolist())
            self.cache.put_many(fresh)
            found |= fresh
        return [Signature.from_bytes(found[key]) if key in found else None for key in keys]

    @cached_property
    def class_rows(self) -> Array:
        """A `CLASS` row for each class that a sample shows, the ignore label included.

        `count` is its pixels, or 1 for an image label. The rows are in order of sample and class.
        """
        known, width = self._value_classes != UNKNOWN, self.source.labels.ignore_label + 1
        values = self.records.tables["values"]
        pairs = self.records.owners("values")[known] * width + self._value_classes[known]
        distinct, row_of = np.unique(pairs, return_inverse=True)
        rows = np.zeros(len(distinct), CLASS)
        rows["sample"], rows["class"] = np.divmod(distinct, width)
        rows["count"] = np.bincount(row_of, values["pixels"][known])
        for quadrant in range(4):
            points = values["quadrants"][:, quadrant]
            rows["quadrants"][:, quadrant] = np.bincount(row_of, points[known])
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
        found = np.zeros(len(self.source), bool)
        found[self.records.owners("values")[self._value_classes == UNKNOWN]] = True
        return found

    @cached_property
    def faulty(self) -> Array:
        """Which samples cannot be read in full, or have a label that the scheme lacks."""
        return self.records.samples["failed"] | self._faulty_masks

    @cached_property
    def suspects(self) -> Array:
        """Which samples may have `faults`. All the others are sound."""
        return self._suspect_images | self._faulty_masks

    def faults(self, position: int) -> list[Fault]:
        """Read a suspect sample as training does, and return the faults of its image and mask."""
        source, found = self.source, list[Fault]()

        @contextmanager
        def collecting() -> Iterator[None]:
            try:
                yield
            except DataError as error:
                found.extend(faults_of(error, source.id(position)))

        if self._suspect_images[position]:
            with collecting():
                sample = source.raw(position, lazily=True)
                for strip in strips(sample.size):  # A large TIFF is decoded only when it is sliced.
                    np.asarray(sample.image[strip.slices])
        if self._faulty_masks[position]:
            with collecting():
                if not self.records.samples["mask_read"][position]:
                    source.raw_mask(position)
                elif not found:
                    source.mask(position)
                elif (blob := source.stored(position).mask) is not None:
                    source.labels.encode(source.raw_mask(position), blob.name)
        return list(dict.fromkeys(found))

    @cached_property
    def _labels(self) -> list[Label | None]:
        """The label of each image, or an empty list if the samples have masks."""
        has_labels = len(self.source) and self.source.label(0) is not None
        return list(map(self.source.label, range(len(self.source)))) if has_labels else []

    @cached_property
    def _value_classes(self) -> Array:
        """The class, ignore label or `UNKNOWN` of each row of the table of values."""
        known = sorted((key_of(v), number) for v, number in meanings(self.source.labels).items())
        keys, numbers = np.array(known, np.int64).T
        wanted = value_keys(self.records.tables["values"])
        places = keys.searchsorted(wanted).clip(max=len(keys) - 1)
        return np.where(keys[places] == wanted, numbers[places], UNKNOWN)

    @cached_property
    def _faulty_masks(self) -> Array:
        labels = self.source.labels
        unread = ~self.records.samples["mask_read"] & (not self._labels)
        refuses = labels.num_classes > 0 and not labels.ignores_others
        return unread | (self.unknown_labels & refuses)

    @cached_property
    def _suspect_images(self) -> Array:
        """The samples that failed in the scan, or that the pixel options may refuse."""
        samples, reading = self.records.samples, self.source.reading
        suspect, decoder = samples["failed"].copy(), reading.decoder
        for stored_type in np.unique(samples["type"]).tolist():
            name = stored_type.decode()
            lacks_range = decoder.pixel_range is None and name not in ("uint8", "uint16")
            if lacks_range or not same_units(name, decoder.pixel_type or name):
                suspect |= samples["type"] == stored_type
        return suspect | (decoder.exact_channels & (samples["bands"] != reading.channels))

    @cached_property
    def _plain_reading(self) -> Reading:
        """The source's reading without its classes, channels, pixel range and nodata value."""
        reading, labels = self.source.reading, self.source.labels
        nodata = reading.decoder.unscaled.nodata
        return Reading(
            replace(IN_COLOUR if labels.stored_colours else NO_CLASSES, soft=labels.soft),
            Decoder(reading.decoder.exif_orientation, reading.decoder.max_pixels, nodata=nodata),
            channels=0,
            extras=reading.extras,
        )

    @cached_property
    def _own_reading(self) -> Reading:
        """The source's reading, without the options that do not change the records."""
        reading, plain = self.source.reading, self._plain_reading
        labels = reading.labels if self.scanned.samples["mask_nodata"].any() else plain.labels
        decoder = replace(plain.decoder, nodata=reading.decoder.nodata)
        return replace(reading, labels=labels, decoder=decoder)

    def _load(self, source: Source, reading: Reading) -> Records:
        scanner = Scanner(source, reading, self.cache)
        loaded, key = _loaded.setdefault(source.whole.file_list, {}), (scanner.key, source.digest())
        if key not in loaded:
            loaded[key] = scanner.records()
        return loaded[key]


def faults_of(error: DataError, file: str) -> tuple[Fault, ...]:
    """The faults behind an error. An error that lists none becomes one fault of `file`."""
    return error.faults or (Fault("cannot be used", file, str(error), ""),)


def meanings(labels: LabelScheme) -> dict[Value, int]:
    """The class, or the ignore label, of every value or colour that a scheme accepts."""
    if labels.stored_colours:
        return dict(labels.stored_colours)
    unchanged = [(value, value) for value in (*range(labels.num_classes), labels.ignore_label)]
    return {**dict(labels.stored_values or unchanged), NO_DATA: labels.ignore_label}


def value_keys(rows: Array) -> Array:
    """One integer for each `VALUE` row, which tells a colour from a plain value."""
    return rows["code"] + np.where(rows["colour"], np.int64(COLOUR_BIT), np.int64(0))


def key_of(value: Value) -> int:
    """The integer that `value_keys` gives for a value or a colour."""
    return value if isinstance(value, int) else COLOUR_BIT + int.from_bytes(bytes(value), "big")


def value_of(key: int) -> Value:
    """The inverse of `key_of`."""
    return key if key < COLOUR_BIT else colour_of(key)


def colour_of(code: int) -> Colour:
    """The colour that is coded as 0xRRGGBB."""
    return code >> 16 & 255, code >> 8 & 255, code & 255


def _with_labels(records: Records, labels: list[Label | None]) -> Records:
    classes = list(map(classes_of, labels))
    lengths = records.lengths.copy()
    lengths[:, 0] = list(map(len, classes))
    values = np.zeros(lengths[:, 0].sum(), VALUE)
    values["code"], values["pixels"] = list(itertools.chain.from_iterable(classes)), 1
    return Records(records.samples, records.tables | {"values": values}, lengths)


def _label_hash(label: Label | None) -> int | None:
    return short_hash([repr(label).encode()]) >> 1 if isinstance(label, tuple) else label
