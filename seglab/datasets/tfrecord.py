"""Read segmentation TFRecord files in the TensorFlow Model Garden format, without TensorFlow."""

from __future__ import annotations

import gzip
import hashlib
import os
import shutil
import struct
import zlib
from array import array
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, message, message_factory, text_format

from seglab.core.errors import ConfigError, DataError, Fault
from seglab.core.sample import Array
from seglab.datasets.common.mask_options import MaskedData
from seglab.io.cache import Cache
from seglab.io.cache_keys import stamp_of
from seglab.sources.images import Blob, unreadable
from seglab.sources.source import Reading, Source, Stored

IMAGE_KEY = "image/encoded"
MASK_KEY = "image/segmentation/class/encoded"
SIZE_KEYS = ("image/height", "image/width")
HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")
SIZE_FIX = "Write the records again with the right size, or with none."
SHARD_FIX = "Copy or write the file again. Records must be plain or GZIP."

# The part of TensorFlow's schema that is read here. Protobuf stores a map as a list of entries.
SCHEMA = """
name: "seglab_example.proto" package: "seglab" syntax: "proto3"
message_type { name: "Bytes"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Numbers"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "bytes_list" number: 1 type: TYPE_MESSAGE type_name: ".seglab.Bytes" }
  field { name: "int64_list" number: 3 type: TYPE_MESSAGE type_name: ".seglab.Numbers" } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".seglab.Feature" } }
message_type { name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED
          type: TYPE_MESSAGE type_name: ".seglab.Entry" } }
message_type { name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".seglab.Features" } }
"""
_SCHEMA = text_format.Parse(SCHEMA, descriptor_pb2.FileDescriptorProto())
Example: Any = message_factory.GetMessages([_SCHEMA])["seglab.Example"]


class RecordSource(Source):
    """The samples of one split, read by index from TFRecord files (shards).

    `table` has a row for each sample: its shard's index, its record number and its byte offset.
    """

    def __init__(self, reading: Reading, data: TFRecords, shards: list[str], table: Array) -> None:
        super().__init__(reading)
        self._data, self._root, self._shards, self._table = data, data.folder(), shards, table
        self._keys = [data.fields.image or IMAGE_KEY, data.mask_key, *dict(data.fields.extras)]
        self._plain_files: dict[Path, Path] = {}

    def __len__(self) -> int:
        return len(self._table)

    def id(self, index: int) -> str:
        shard, number, _ = self._table[index]
        name = self._shards[shard].removesuffix(".gz").removesuffix(".tfrecord")
        return f"{name}/{number:06d}"

    def files(self, index: int) -> tuple[Path, ...]:
        return (self._root / self._shards[self._table[index, 0]],)

    def stored(self, index: int) -> Stored:
        (file,), (_, number, offset) = self.files(index), self._table[index]
        name = f"{file}, record {number}"
        features = read_features(self._plain(file), int(offset), name)
        image, mask, *extras = (_blob(features, key, name) for key in self._keys)
        decoder = self.reading.decoder
        for axis, key in enumerate(SIZE_KEYS):
            if claimed := key in features and next(iter(features[key].int64_list.value), 0):
                actual = (image.stored_size() or decoder.bands(image).shape)[axis]
                if claimed != actual and not decoder.is_exif_rotated(image):
                    detail = f"{key} is {claimed}, but the image's is {actual}"
                    raise DataError.of(Fault("size mismatch", image.name, detail, SIZE_FIX))
        return Stored(image, mask, tuple(extras))

    def digest(self) -> str:
        names = repr((self._shards, self._keys)).encode()
        return hashlib.sha256(names + self._table[:, :2].tobytes()).hexdigest()

    def read_with(self, reading: Reading) -> RecordSource:
        return RecordSource(reading, self._data, self._shards, self._table)

    def select(self, keep: Array) -> RecordSource:
        return RecordSource(self.reading, self._data, self._shards, self._table[keep])

    def _plain(self, file: Path) -> Path:
        # Unpack again if the copy is gone: the cache was cleared, or this is another machine.
        if file not in self._plain_files or not self._plain_files[file].exists():
            cache = self._data.disk_cache
            self._plain_files[file] = plain_file(file, cache) if file.exists() else file
        return self._plain_files[file]


@dataclass(frozen=True, kw_only=True)
class TFRecords(MaskedData):
    """A segmentation dataset of `tf.train.Example` records, in plain or GZIP TFRecord files."""

    mask_key: str = MASK_KEY

    def splits(self) -> tuple[str, ...]:
        if not (splits := self._named_splits()):
            raise ConfigError("dataset.train is not set. Name the shards: dataset.train='train-*'.")
        return splits

    def _scan(self, split: str, reading: Reading) -> tuple[RecordSource, list[Fault]]:
        shards = self._named_files(split, "the shards in it, as a glob: FOLDER/*.tfrecord")
        tables, faults = [], []
        for position, shard in enumerate(shards):
            offsets, damage = index_records(self.folder() / shard, self.disk_cache)
            numbers = np.arange(len(offsets), dtype=np.int64)
            tables.append(np.column_stack([np.full_like(numbers, position), numbers, offsets]))
            faults += damage
        return RecordSource(reading, self, shards, np.concatenate(tables)), faults


def _blob(features: dict[str, Any], key: str, record: str) -> Blob:
    values = features[key].bytes_list.value if key in features else []
    if len(values) != 1 or not (data := values[0]):
        detail = f"has no image under '{key}'; its keys are {', '.join(sorted(features))}"
        fix = "Name the right key with dataset.mask_key or the pipeline's feature_name."
        raise DataError.of(Fault("missing key", record, detail, fix))
    return Blob(f"{record}, {key}", data)


def index_records(file: Path, cache: Cache) -> tuple[array[int], list[Fault]]:
    """Return the byte offsets of a TFRecord file's records, and an error if the file is damaged."""
    offsets = array("q")
    try:
        size = (plain := plain_file(file, cache)).stat().st_size
        with plain.open("rb", buffering=0) as stream:
            while (offset := stream.tell()) < size:
                length = _length(stream.read(HEADER.size)) + FOOTER.size
                if stream.tell() + length > size:
                    raise ValueError("the file is cut short")
                offsets.append(offset)
                stream.seek(length, os.SEEK_CUR)
    except (ValueError, OSError) as error:
        name = f"{file}, record {len(offsets)}"
        return offsets, [Fault("damaged shard", name, str(error), SHARD_FIX)]
    return offsets, []


def read_features(plain: Path, offset: int, name: str) -> dict[str, Any]:
    """Read the TFRecord entry at byte `offset`, verify its checksum, and return its features."""
    try:
        with plain.open("rb") as stream:
            stream.seek(offset)
            payload = stream.read(_length(stream.read(HEADER.size)))
            if stream.read(FOOTER.size) != FOOTER.pack(_checksum(payload)):
                raise ValueError("its checksum is wrong")
        example = Example.FromString(payload)
    except (ValueError, OSError, message.DecodeError) as error:
        raise unreadable(name, error) from None
    return {entry.key: entry.value for entry in example.features.feature}


def plain_file(file: Path, cache: Cache) -> Path:
    """Return a file that allows random access: for a GZIP shard, its copy in the disk cache."""
    with file.open("rb") as stream:
        start = stream.read(HEADER.size)
    if not start.startswith(b"\x1f\x8b") or _is_header(start):
        return file
    entry = cache.entry("records", (str(file.resolve()), stamp_of([file.stat()])), str(file))
    return cache.generate(entry, partial(_unpack, file, cache)) / "records"


def _unpack(file: Path, cache: Cache, folder: Path) -> None:
    copy = folder / "records"
    try:
        with gzip.open(file) as packed, copy.open("wb") as unpacked:
            start = packed.read(HEADER.size)
            unpacked.write(start)
            if _is_header(start):  # Otherwise `index_records` rejects the file from its start.
                shutil.copyfileobj(packed, unpacked, 2**16)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        place = f"{file}, near record {len(index_records(copy, cache)[0])}"
        raise DataError.of(Fault("damaged shard", place, f"bad GZIP: {error}", SHARD_FIX)) from None


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _is_header(header: bytes) -> bool:
    return len(header) == HEADER.size and HEADER.unpack(header)[1] == _checksum(header[:8])


def _length(header: bytes) -> int:
    if not _is_header(header):
        raise ValueError("its header is damaged, or this is not a TFRecord file")
    return int(HEADER.unpack(header)[0])
