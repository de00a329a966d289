"""A dataset's train, val and test splits. If it has no val split, one is held out of train."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator
from contextlib import suppress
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
from seglab.sources.source import NO_CLASSES, Source, Subset
from seglab.sources.user_dataset import UserDataSet
from seglab.splits.grouping import Relations, groupings
from seglab.splits.holdout import HoldoutSplit, divide
from seglab.splits.leaks import Leaks, find_leaks
from seglab.splits.record import ROW, DataRecord, Role

log = logging.getLogger(__name__)

SEGMENTS_TO_RESAMPLE = 5
"""If a split is a single video, the bootstrap confidence interval cuts it into this many parts."""


class Splits:
    """A dataset's train, val and test splits. If it has no val split, one is held out of train.

    Files are listed, indexed and split once, on first use. `labels` replaces the dataset's classes.
    `pinned` is a resumed run's saved train/val split, which is reused. `inherited` identifies the
    samples that a new run's initial weights were trained on, which are never held out.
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
        self._without_copies: dict[str, Source] = {}
        self._indexes: dict[int, DatasetIndex] = {}

    @cached_property
    def labels(self) -> LabelScheme:
        """The label scheme that the samples are read with."""
        return self._labels or (self.dataset.labels() if self.dataset.has_classes else NO_CLASSES)

    def set_pixel_options(self, **options: Any) -> None:
        """Change the options for decoding images, such as channels or the pixel value range.

        The files are not listed again, and the train/val assignment is kept.
        """
        self.dataset = self.dataset.with_pixel_options(**options)
        self._stored, self._without_copies, self._indexes = {}, {}, {}

    def with_record(self, pinned: DataRecord | None, inherited: Array | None = None) -> Splits:
        """Return a copy that uses a checkpoint's saved split or training images (see `Splits`).

        The copy shares this object's file lists and statistics, so nothing is scanned again.
        """
        other = Splits(self.dataset, self.labels, pinned, inherited)
        other._stored, other._indexes, other._cache = self._stored, self._indexes, self._cache
        return other

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of the labelled splits, including a held-out val split."""
        stored = self.dataset.splits()
        return tuple(dict.fromkeys(("train", "val", *stored))) if self.divides else stored

    @cached_property
    def divides(self) -> bool:
        """Whether val is held out of the train split, instead of being a separate split on disk."""
        dataset = self.dataset
        if self._pinned is not None:
            return self._pinned.divided
        if not isinstance(dataset, UserDataSet) or "train" not in dataset.splits():
            return False
        if dataset.folds or not dataset.val_fraction:
            return bool(dataset.folds)
        if "val" not in dataset.splits():
            return True
        return dataset.skip_copies and not len(self.without_copies("val"))

    @property
    def validates(self) -> bool:
        """Whether training includes validation. `dataset.val_fraction=0` can turn it off."""
        return "val" in self.names or getattr(self.dataset, "val_fraction", None) != 0

    def stored_name(self, split: str) -> str:
        """Return the name of the on-disk split to read: "train" if val is held out of train."""
        return "train" if split == "val" and self.divides else split

    def stored(self, split: str) -> tuple[Source, list[Fault]]:
        """Return a split as it is on disk, before val is held out, and any faults of its files."""
        if split not in self._stored:
            self._stored[split] = self.dataset.listing(split, self.labels)
        return self._stored[split]

    def listed(self) -> Iterator[Source]:
        """Yield each split as it is on disk, skipping any whose files cannot be listed."""
        with suppress(DataError):  # Even the names of the splits can be unreadable.
            for split in self.dataset.splits():
                with suppress(DataError):
                    yield self.stored(split)[0]

    def without_copies(self, split: str) -> Source:
        """Return an on-disk split, minus duplicates of train images if `skip_copies` is set."""
        source = self.stored(split)[0]
        if not self.dataset.skip_copies or split == "train" or "train" not in self.dataset.splits():
            return source
        if split not in self._without_copies:
            copies = self.leaks_between(source, self.stored("train")[0]).found
            kept = np.delete(np.arange(len(source)), [leak.sample for leak in copies])
            log.info("Left out of %s, as copies: %s.", split, counted(len(copies), "image"))
            self._without_copies[split] = Subset(source, kept)
        return self._without_copies[split]

    def scan(self, split: str) -> tuple[Source, list[Fault]]:
        """Return a split's usable samples, and the faults of those that had to be left out.

        If val is held out of train, the "train" split excludes the val samples.
        """
        source, faults = self.stored(self.stored_name(split))
        if split not in ("train", "val") or not self.divides:
            return self.without_copies(split), faults
        if self._pinned is not None:
            in_val = np.isin(self.index(source).names, self._pinned.val["name"])
        elif self.holdout is None:  # The stored train split is empty.
            return source, faults
        elif split == "val" and self.holdout.failure:
            raise DataError(self.holdout.failure)
        else:
            in_val = self.holdout.in_val
        return Subset(source, np.flatnonzero(in_val if split == "val" else ~in_val)), faults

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
        """Return the hashes and statistics of the on-disk split that `source` is a part of."""
        return self._indexes.setdefault(id(source.whole), DatasetIndex(source.whole, self._cache))

    def rows(self, source: Source) -> Array:
        """Return the hashes by which a checkpoint identifies each sample of `source`."""
        index, at, rows = self.index(source), source.positions, np.zeros(len(source), ROW)
        rows["name"], rows["faulty"] = index.names[at], index.faulty[at]
        rows[["file", "labels"]] = index.hashes[["file", "labels"]][at]
        rows[["pixels", "perceptual_hash"]] = index.image_hashes[["pixels", "perceptual_hash"]][at]
        rows["group"] = np.arange(len(rows))
        return rows

    def groups(self, source: Source) -> Array:
        """Return a group index for each sample, for the bootstrap confidence interval.

        Related samples, such as the frames of one video, share a group and are resampled together.
        The coarsest grouping that has at least two groups is used.
        """
        option = self.dataset.group if isinstance(self.dataset, UserDataSet) else "auto"
        for grouping in groupings(self._relations(source), option, 1 / SEGMENTS_TO_RESAMPLE):
            if grouping.count > 1:
                break
        return grouping.numbers

    @cached_property
    def holdout(self) -> HoldoutSplit | None:
        """The samples that are held out of train as val, chosen on first use.

        None if nothing is held out, or if the checkpoint of a resumed run already fixes the split.
        """
        if not self.divides or self._pinned or not len(source := self.stored("train")[0]):
            return None
        assert isinstance(self.dataset, UserDataSet)
        trained = np.zeros(len(source), bool)
        if len(self.inherited):
            earlier = DataRecord(self.inherited, self.inherited[:0])
            trained = earlier.roles(self.rows(source))[0] == Role.TRAINED
        holdout = divide(self.index(source), self.dataset, trained)
        if not holdout.failure:
            log.info("%s", holdout)
        return holdout

    def leaks(self, later: str, earlier: str) -> Leaks:
        """Find the images of the split `later` that duplicate images of the split `earlier`."""
        return self.leaks_between(self.scan(later)[0], self.scan(earlier)[0])

    def leaks_between(self, later: Source, earlier: Source) -> Leaks:
        """Find the images in `later` that are identical or near duplicates of ones in `earlier`."""
        return find_leaks(self._relations(later), self._relations(earlier))

    @cached_property
    def record(self) -> DataRecord:
        """The hashes of the train and val samples, which a run saves in its checkpoints."""
        train, val = self.rows(self.open("train")), np.zeros(0, ROW)
        if "val" in self.names:
            source = self.open("val")
            val = self.rows(source)
            val["group"] = self._val_groups(source, val["name"])
        inherited = self._pinned.inherited if self._pinned else self.inherited
        not_in_train = inherited[~np.isin(inherited["file"], train["file"])]
        return DataRecord(train, val, not_in_train, self.divides)

    def fingerprint(self, *splits: str) -> str:
        """Return one hash of the file names, images and labels of the given splits."""
        digest = hashlib.sha256(repr(self.labels.to_dict()).encode())
        for name in dict.fromkeys(self.stored_name(s) for s in splits if s in self.names):
            index = self.index(self.stored(name)[0])
            digest.update(index.names.tobytes() + index.hashes.tobytes())
        return digest.hexdigest()[:16]

    def _relations(self, source: Source) -> Relations:
        return Relations(source, self.index(source))

    def _val_groups(self, source: Source, names: Array) -> Array:
        """Return each val sample's group for bootstrapping, reusing known groups if possible."""
        if self._pinned is not None:
            known = dict(self._pinned.val[["name", "group"]].tolist())
            return np.array([known.get(name, 0) for name in names.tolist()])
        if self.holdout is not None:
            numbers = self.holdout.grouping.numbers[source.positions]
            if np.ptp(numbers):
                return np.unique(numbers, return_inverse=True)[1]
        return self.groups(source)
