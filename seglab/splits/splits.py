"""The splits of a dataset: those that its files provide, and a held-out val split if needed."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.formatting import counted
from seglab.core.sample import Array
from seglab.index.dataset_index import DatasetIndex
from seglab.index.metadata_cache import MetadataCache
from seglab.labels import LabelScheme
from seglab.sources.base import DataSet
from seglab.sources.own_data import UserDataSet
from seglab.sources.source import NO_CLASSES, Source, Subset
from seglab.splits.grouping import Links, independent_groups
from seglab.splits.holdout import HoldoutSplit, divide
from seglab.splits.leaks import Leaks
from seglab.splits.record import ROW, DataRecord, Role, rows_of

log = logging.getLogger(__name__)


class Splits:
    """Lists, indexes and splits a dataset. Each step runs once, when its result is first needed.

    `labels` replaces the dataset's own label scheme. A resumed run passes the `pinned` record of
    its checkpoint, and so keeps the split that it began with. `inherited` holds the record rows
    of the samples that a new run's initial weights were trained on, which are never held out.
    """

    def __init__(
        self,
        dataset: DataSet,
        labels: LabelScheme | None = None,
        pinned: DataRecord | None = None,
        inherited: Array | None = None,
    ) -> None:
        self.dataset, self._labels, self._pinned = dataset, labels, pinned
        self.inherited = np.zeros(0, ROW) if inherited is None else inherited
        self._cache = MetadataCache(dataset.disk_cache)
        self._stored: dict[str, tuple[Source, list[Fault]]] = {}
        self._subsets: dict[str, Source] = {}
        self._indexes: dict[int, DatasetIndex] = {}

    @cached_property
    def labels(self) -> LabelScheme:
        """The label scheme that the samples are read with."""
        return self._labels or (self.dataset.labels() if self.dataset.has_classes else NO_CLASSES)

    def set_pixel_options(self, **options: Any) -> None:
        """Decode the images with other dataset options. The listings and the split are kept."""
        self.dataset = self.dataset.with_pixel_options(**options)
        self._stored, self._subsets, self._indexes = {}, {}, {}

    def with_record(self, pinned: DataRecord | None, inherited: Array | None = None) -> Splits:
        """Return the splits of the same files under another record, sharing listings and index."""
        other = Splits(self.dataset, self.labels, pinned, inherited)
        other._stored, other._indexes = self._stored, self._indexes
        return other

    def without_folds(self) -> Splits:
        """Return the splits of the same files with the usual val split in place of a fold."""
        assert isinstance(self.dataset, UserDataSet)
        other = self.with_record(None)
        other.dataset = replace(self.dataset, folds=None, fold=None)
        return other

    def afresh(self) -> Splits:
        """Return the splits of the same listings with a new index, which sees changed files."""
        other = self.with_record(self._pinned)
        other._indexes = {key: index.refreshed() for key, index in self._indexes.items()}
        return other

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of the labelled splits, including a held-out val split."""
        stored = self.dataset.splits()
        return tuple(dict.fromkeys(("train", "val", *stored))) if self.divides else stored

    @cached_property
    def divides(self) -> bool:
        """Whether val is held out of the stored train split."""
        dataset = self.dataset
        if self._pinned is not None:
            return self._pinned.divided
        if not isinstance(dataset, UserDataSet) or "train" not in dataset.splits():
            return False
        if dataset.folds or "val" not in dataset.splits():
            return bool(dataset.folds or dataset.val_fraction)
        return dataset.skip_copies and bool(dataset.val_fraction) and not len(self.given("val")[0])

    @property
    def validates(self) -> bool:
        """False if `dataset.val_fraction=0` asks to train on all the data."""
        return "val" in self.names or getattr(self.dataset, "val_fraction", None) != 0

    def stored_name(self, split: str) -> str:
        """Return the name of the stored split that holds a split's files."""
        return "train" if split == "val" and self.divides else split

    def stored(self, split: str) -> tuple[Source, list[Fault]]:
        """Return a split as the files provide it, and the faults of the unusable samples."""
        if split not in self._stored:
            self._stored[split] = self.dataset.listing(split, self.labels)
        return self._stored[split]

    def listed(self) -> Iterator[Source]:
        """Yield each stored split that can be listed without an error."""
        for split in self.dataset.splits():
            with suppress(DataError):
                yield self.stored(split)[0]

    def given(self, split: str) -> tuple[Source, list[Fault]]:
        """Return a stored split. With `skip_copies`, duplicates of training images are left out."""
        source, faults = self.stored(split)
        if not self.dataset.skip_copies or split == "train" or "train" not in self.dataset.splits():
            return source, faults
        if (key := f"{split} without copies") not in self._subsets:
            copies = self.leaks_between((split, "train"), (source, self.stored("train")[0])).found
            kept = np.delete(np.arange(len(source)), [leak.sample for leak in copies])
            log.info("Left out of %s, as copies: %s.", split, counted(len(copies), "image"))
            self._subsets[key] = Subset(source, kept)
        return self._subsets[key], faults

    def scan(self, split: str) -> tuple[Source, list[Fault]]:
        """Return a split's usable samples after val is held out, and the faults of the others."""
        if split not in ("train", "val") or not self.divides:
            return self.given(split)
        source, faults = self.stored("train")
        if split == "val" and self.division and self.division.failure:
            raise DataError(self.division.failure)
        if split not in self._subsets and len(source):
            self._subsets[split] = Subset(source, np.flatnonzero(self._in_val == (split == "val")))
        return self._subsets.get(split, source), faults

    def open(self, split: str) -> Source:
        """Return a split, or raise DataError if it has faults or no samples."""
        name = self.stored_name(split)
        self.dataset.usable(name, *self.stored(name))
        source = self.scan(split)[0]
        if not len(source):
            cause = "Lower dataset.val_fraction." if self.divides else "It held only copies."
            raise DataError(f"The {split} split in {self.dataset.folder()} is empty. {cause}")
        return source

    def index(self, source: Source) -> DatasetIndex:
        """Return the index of the whole stored split that a source is part of."""
        return self._indexes.setdefault(id(source.whole), DatasetIndex(source.whole, self._cache))

    def rows(self, source: Source) -> Array:
        """Return the rows that identify a source's samples in a `DataRecord`."""
        return rows_of(source, self.index(source))

    def groups(self, source: Source) -> Array:
        """Return a group number for each sample. Samples of one group are not independent."""
        option = self.dataset.group if isinstance(self.dataset, UserDataSet) else "auto"
        return independent_groups(Links(source, self.index(source)), option)

    @cached_property
    def division(self) -> HoldoutSplit | None:
        """The train/val assignment, or None if the files or a pinned record decide it."""
        if not self.divides or self._pinned or not len(source := self.stored("train")[0]):
            return None
        assert isinstance(self.dataset, UserDataSet)
        trained = np.zeros(len(source), bool)
        if len(self.inherited):
            earlier = DataRecord(self.inherited, self.inherited[:0])
            trained = earlier.roles(self.rows(source))[0] == Role.TRAINED
        division = divide(self.index(source), self.dataset, trained)
        if not division.failure:
            log.info("%s", division)
        return division

    def leaks(self, later: str, earlier: str) -> Leaks:
        """Find the images of the split `later` that duplicate images of the split `earlier`."""
        return self.leaks_between((later, earlier), (self.scan(later)[0], self.scan(earlier)[0]))

    def leaks_between(self, names: tuple[str, str], sources: tuple[Source, Source]) -> Leaks:
        """Find the images of the first source that duplicate images of the second."""
        return Leaks.between(names, sources, (self.index(sources[0]), self.index(sources[1])))

    @cached_property
    def record(self) -> DataRecord:
        """The record of which samples a run on these splits trains on and holds out."""
        if self._pinned is not None and self._is_as_pinned(self._pinned):
            return self._pinned
        train, val = self.rows(self.open("train")), np.zeros(0, ROW)
        if "val" in self.names:
            val = self.rows(source := self.open("val"))
            val["group"] = self._val_groups(source, val)
        inherited = self._pinned.inherited if self._pinned else self.inherited
        unseen = inherited[~np.isin(inherited["file"], train["file"])]
        return DataRecord(train, val, unseen, self.divides)

    def fingerprint(self, *splits: str) -> str:
        """Return a hash of the names, content and labels of these splits' stored samples."""
        digest = hashlib.sha256(repr(self.labels.to_dict()).encode())
        for name in dict.fromkeys(self.stored_name(s) for s in splits if s in self.names):
            index = self.index(self.stored(name)[0])
            digest.update(index.names.tobytes() + index.hashes.tobytes())
        return digest.hexdigest()[:16]

    def _is_as_pinned(self, pinned: DataRecord) -> bool:
        for split, rows in (("train", pinned.train), ("val", pinned.val)):
            if split in self.names:
                index, at = self.index(source := self.open(split)), source.positions
                now = index.names, index.hashes["file"], index.hashes["labels"]
                then = (rows[key] for key in ("name", "file", "labels"))
                same = all(np.array_equal(a[at], b) for a, b in zip(now, then, strict=True))
                if not same or rows["faulty"].any():
                    return False
        return "val" in self.names or not len(pinned.val)

    @cached_property
    def _in_val(self) -> Array:
        if self._pinned is not None:
            return np.isin(self.index(self.stored("train")[0]).names, self._pinned.val["name"])
        assert self.division is not None
        return self.division.in_val

    def _val_groups(self, source: Source, rows: Array) -> Array:
        if self._pinned is not None:
            known = dict(
                zip(*(self._pinned.val[key].tolist() for key in ("name", "group")), strict=True)
            )
            return np.array([known.get(name, 0) for name in rows["name"].tolist()])
        numbers = self.division.grouping.numbers[source.positions] if self.division else rows[:0]
        distinct, renumbered = np.unique(numbers, return_inverse=True)
        return renumbered if len(distinct) > 1 else self.groups(source)
