"""Segmentation TFRecords, as TF Model Garden writes them."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from seglab.errors import ConfigError, DataError, Fault
from seglab.sample import Array, Sample
from seglab.sources import tfrecord_files
from seglab.sources.base import Reading, Source, Stored
from seglab.sources.images import Blob
from seglab.sources.masks import MaskedData

IMAGE_KEY = "image/encoded"
MASK_KEY = "image/segmentation/class/encoded"
SIZE_KEYS = ("image/height", "image/width")


class RecordSource(Source):
    """Records in any order. Each row of `table` is a shard, a record's number and its offset."""

    def __init__(
        self, reading: Reading, root: Path, shards: Sequence[str], table: Array, keys: Sequence[str]
    ) -> None:
        super().__init__(reading)
        self._root, self._shards, self._table, self._keys = root, shards, table, keys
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
        name = tfrecord_files.record_name(file, number)
        features = tfrecord_files.read_features(self._plain(file), int(offset), name)
        image, mask, *extras = (_blob(features, key, name) for key in self._keys)
        height, width = (_number(features, key) for key in SIZE_KEYS)
        return Stored(image, mask, tuple(extras), size=(height, width))

    def digest(self) -> str:
        names = repr((self._shards, self._keys)).encode()
        return hashlib.sha256(names + self._table[:, :2].tobytes()).hexdigest()

    def select(self, keep: Array) -> RecordSource:
        """The records at which `keep` is true."""
        return RecordSource(self.reading, self._root, self._shards, self._table[keep], self._keys)

    def _plain(self, file: Path) -> Path:
        # Asked again if it is gone: the cache may be cleared, or this may be another machine.
        if file not in self._plain_files or not self._plain_files[file].exists():
            self._plain_files[file] = tfrecord_files.plain_file(file) if file.exists() else file
        return self._plain_files[file]

    def _decode(self, index: int, stored: Stored) -> Sample:
        sample = super()._decode(index, stored)
        for key, claimed, actual in zip(SIZE_KEYS, stored.size, sample.size, strict=True):
            if claimed and claimed != actual and not self.reading.decoder.is_turned(stored.image):
                detail = f"{key} is {claimed}, but the picture's is {actual}"
                fix = "Write the records again with the true size, or with none."
                raise DataError.of(Fault("size mismatch", stored.image.name, detail, fix))
        return sample


@dataclass(frozen=True, kw_only=True)
class TFRecords(MaskedData):
    """Plain or GZIP shards of `tf.train.Example`, named by `train`, `val` and `test`."""

    mask_key: str = MASK_KEY

    def splits(self) -> tuple[str, ...]:
        if not (splits := self._named_splits()):
            raise ConfigError("dataset.train is not set. Name the shards: dataset.train='train-*'.")
        return splits

    def _scan(self, split: str, reading: Reading) -> tuple[RecordSource, list[Fault]]:
        root = self.folder()
        shards = self._named_files(split, "the shards in it, as a glob: FOLDER/*.tfrecord")
        tables, faults = [], []
        for position, shard in enumerate(shards):
            offsets, damage = tfrecord_files.index_records(root / shard)
            numbers = np.arange(len(offsets), dtype=np.int64)
            tables.append(np.column_stack([np.full_like(numbers, position), numbers, offsets]))
            faults += damage
        keys = [self.fields.image or IMAGE_KEY, self.mask_key, *dict(self.fields.extras)]
        return RecordSource(reading, root, shards, np.concatenate(tables), keys), faults


def _number(features: dict[str, Any], key: str) -> int:
    return next(iter(features[key].int64_list.value), 0) if key in features else 0


def _blob(features: dict[str, Any], key: str, record: str) -> Blob:
    values = features[key].bytes_list.value if key in features else []
    if len(values) != 1 or not (data := values[0]):
        detail = f"has no picture under '{key}'; its keys are {', '.join(sorted(features))}"
        fix = "Name the right key with dataset.mask_key or the recipe's feature_name."
        raise DataError.of(Fault("missing key", record, detail, fix))
    return Blob(f"{record}, {key}", data)
