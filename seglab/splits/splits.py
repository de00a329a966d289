"""A data set's splits as runs use them: those that it stores, and the val split that it lacks."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.formatting import counted
from seglab.core.locations import cache_folder
from seglab.core.sample import Array
from seglab.index.dataset_index import DatasetIndex
from seglab.index.metadata_cache import MetadataCache
from seglab.labels import LabelScheme
from seglab.sources.base import DataSet
from seglab.sources.own_data import UserDataSet
from seglab.sources.source import Source, Subset
from seglab.splits.grouping import independent_groups
from seglab.splits.holdout import HoldoutSplit, divide
from seglab.splits.leaks import Leaks
from seglab.splits.links import Links
from seglab.splits.record import ROW, DataRecord, Role, rows_of

log = logging.getLogger(__name__)


class Splits:
    """Lists each split once. Files are read only where their content has to decide.

    A run that has begun passes its `pinned` record, and keeps the split that it began with.
    `inherited` are the rows that a new run's starting weights were trained on.
    """

    def __init__(
        self,
        dataset: DataSet,
        labels: LabelScheme,
        pinned: DataRecord | None = None,
        inherited: Array | None = None,
    ) -> None:
        self.dataset, self._labels, self._pinned = dataset, labels, pinned
        self._inherited = np.zeros(0, ROW) if inherited is None else inherited
        self._memory = MetadataCache(dataset.cache_dir or cache_folder())
        self._stored: dict[str, tuple[Source, list[Fault]]] = {}
        self._parts: dict[str, Source] = {}
        self._contents: dict[int, DatasetIndex] = {}

    def with_record(self, pinned: DataRecord | None, inherited: Array | None = None) -> Splits:
        """The same files under another record. What has been listed and read is kept."""
        other = Splits(self.dataset, self._labels, pinned, inherited)
        other._stored, other._contents = self._stored, self._contents
        return other

    def without_folds(self) -> Splits:
        """The same files, with their own val split in place of a fold."""
        assert isinstance(self.dataset, UserDataSet)
        other = self.with_record(None)
        other.dataset = replace(self.dataset, folds=None, fold=None)
        return other

    def afresh(self) -> Splits:
        """The samples as they were listed, with their files looked at again."""
        other = self.with_record(self._pinned)
        other._contents = {}
        return other

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The splits that have samples with labels."""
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
        """False where all the data is to be trained on, by `dataset.val_fraction=0`."""
        return "val" in self.names or getattr(self.dataset, "val_fraction", None) != 0

    def stored_name(self, split: str) -> str:
        """The stored split that a split's samples lie in."""
        return "train" if split == "val" and self.divides else split

    def stored(self, split: str) -> tuple[Source, list[Fault]]:
        """A split as the files provide it, and what is wrong with the samples that it lacks."""
        if split not in self._stored:
            self._stored[split] = self.dataset.scan(split, self._labels)
        return self._stored[split]

    def listed(self) -> Iterator[Source]:
        """Each stored split that can be listed."""
        for split in self.dataset.splits():
            with suppress(DataError):
                yield self.stored(split)[0]

    def given(self, split: str) -> tuple[Source, list[Fault]]:
        """A stored split, without copies of training images if that is asked for."""
        source, faults = self.stored(split)
        if not self.dataset.skip_copies or split == "train" or "train" not in self.dataset.splits():
            return source, faults
        if (key := f"{split} without copies") not in self._parts:
            copies = self.leaks_between((split, "train"), (source, self.stored("train")[0])).found
            kept = np.delete(np.arange(len(source)), [leak.sample for leak in copies])
            log.info("Left out of %s, as copies: %s.", split, counted(len(copies), "image"))
            self._parts[key] = Subset(source, kept)
        return self._parts[key], faults

    def scan(self, split: str) -> tuple[Source, list[Fault]]:
        """The usable samples of a split, and what is wrong with the rest."""
        if split not in ("train", "val") or not self.divides:
            return self.given(split)
        source, faults = self.stored("train")
        if split == "val" and self.division and self.division.failure:
            raise DataError(self.division.failure)
        if split not in self._parts and len(source):
            self._parts[split] = Subset(source, np.flatnonzero(self._in_val == (split == "val")))
        return self._parts.get(split, source), faults

    def open(self, split: str) -> Source:
        """A split that is fit for use."""
        name = self.stored_name(split)
        self.dataset.usable(name, *self.stored(name))
        source = self.scan(split)[0]
        if not len(source):
            cause = "Lower dataset.val_fraction." if self.divides else "It held only copies."
            raise DataError(f"The {split} split in {self.dataset.folder()} is empty. {cause}")
        return source

    def contents(self, source: Source) -> DatasetIndex:
        """What the files of a source's whole hold."""
        return self._contents.setdefault(id(source.whole), DatasetIndex(source.whole, self._memory))

    def rows(self, source: Source) -> Array:
        """A source's samples as a record has them."""
        return rows_of(source, self.contents(source))

    def groups(self, source: Source) -> Array:
        """For each sample, a number that it shares with those that it is not independent of."""
        option = self.dataset.group if isinstance(self.dataset, UserDataSet) else "auto"
        return independent_groups(Links(source, self.contents(source)), option)

    @cached_property
    def division(self) -> HoldoutSplit | None:
        """How val was held out, if that was decided here."""
        if not self.divides or self._pinned or not len(source := self.stored("train")[0]):
            return None
        assert isinstance(self.dataset, UserDataSet)
        trained = np.zeros(len(source), bool)
        if len(self._inherited):
            earlier = DataRecord(self._inherited, self._inherited[:0])
            trained = earlier.roles(self.rows(source))[0] == Role.TRAINED
        division = divide(self.contents(source), self.dataset, trained)
        if not division.failure:
            log.info("%s", division)
        return division

    def leaks(self, later: str, earlier: str) -> Leaks:
        """The images of one split that the other also has."""
        return self.leaks_between((later, earlier), (self.scan(later)[0], self.scan(earlier)[0]))

    def leaks_between(self, names: tuple[str, str], sources: tuple[Source, Source]) -> Leaks:
        """The images of one source that the second also has."""
        return Leaks.between(names, sources, (self.contents(sources[0]), self.contents(sources[1])))

    @cached_property
    def record(self) -> DataRecord:
        """What a run on these splits trains on and holds out."""
        if self._pinned is not None and self._is_as_pinned(self._pinned):
            return self._pinned
        train, val = self.rows(self.open("train")), np.zeros(0, ROW)
        if "val" in self.names:
            val = self.rows(source := self.open("val"))
            val["group"] = self._val_groups(source, val)
        inherited = self._pinned.inherited if self._pinned else self._inherited
        unseen = inherited[~np.isin(inherited["file"], train["file"])]
        return DataRecord(train, val, unseen, self.divides)

    def fingerprint(self, *splits: str) -> str:
        """Changes with the names, content and labels of these splits' stored samples."""
        digest = hashlib.sha256(repr(self._labels.to_dict()).encode())
        for name in dict.fromkeys(self.stored_name(s) for s in splits if s in self.names):
            contents = self.contents(self.stored(name)[0])
            digest.update(contents.names.tobytes() + contents.hashes.tobytes())
        return digest.hexdigest()[:16]

    def _is_as_pinned(self, pinned: DataRecord) -> bool:
        for split, rows in (("train", pinned.train), ("val", pinned.val)):
            if split in self.names:
                contents, at = self.contents(source := self.open(split)), source.positions
                now = contents.names, contents.hashes["file"], contents.hashes["labels"]
                then = (rows[key] for key in ("name", "file", "labels"))
                same = all(np.array_equal(a[at], b) for a, b in zip(now, then, strict=True))
                if not same or rows["faulty"].any():
                    return False
        return "val" in self.names or not len(pinned.val)

    @cached_property
    def _in_val(self) -> Array:
        if self._pinned is not None:
            return np.isin(self.contents(self.stored("train")[0]).names, self._pinned.val["name"])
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
