"""A dataset's train, val and test splits. If it has no val split, one is held out of train."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.formatting import counted
from seglab.core.sample import Array
from seglab.datasets.folder import Pairs
from seglab.index.dataset_index import DatasetIndex
from seglab.index.metadata_cache import MetadataCache
from seglab.io.tables import as_csv
from seglab.labels import LabelScheme
from seglab.sources.base import DataSet
from seglab.sources.source import NO_CLASSES, Source, Subset
from seglab.sources.user_dataset import UserDataSet
from seglab.splits.grouping import Relations, groupings
from seglab.splits.holdout import HoldoutSplit, divide
from seglab.splits.leaks import Leaks
from seglab.splits.record import ROW, DataRecord, Role

log = logging.getLogger(__name__)

SEGMENTS_TO_RESAMPLE = 5
"""If a split is a single video, the bootstrap confidence interval cuts it into this many parts."""
MOST_LEFT_OUT = 0.5
"""Training stops if over this share of the training images duplicate val or test images."""
LEFT_OUT_TABLE = "duplicates.csv"


class Splits:
    """Lists, indexes and splits a dataset once, and leaves copies of scored images out of train.

    `labels` replaces the dataset's classes. `pinned` has a resumed run's train and val images,
    which are reused. `initial` has those of the run whose weights a new run starts from.
    """

    def __init__(
        self,
        dataset: DataSet,
        labels: LabelScheme | None = None,
        pinned: DataRecord | None = None,
        initial: DataRecord | None = None,
    ) -> None:
        self.dataset, self._labels, self._pinned, self._initial = dataset, labels, pinned, initial
        self._cache = MetadataCache(dataset.disk_cache)
        self._stored: dict[str, tuple[Source, list[Fault]]] = {}
        self._leaks: dict[Hashable, Leaks] = {}
        self._skipped: dict[str, Array] = {}
        self._indexes: dict[int, DatasetIndex] = {}

    @cached_property
    def labels(self) -> LabelScheme:
        return self._labels or (self.dataset.labels() if self.dataset.has_classes else NO_CLASSES)

    @property
    def options(self) -> UserDataSet:
        """The split options. A dataset without any, such as Cityscapes, gets their defaults."""
        dataset = self.dataset
        return dataset if isinstance(dataset, UserDataSet) else Pairs(root=dataset.root)

    def set_pixel_options(self, **options: Any) -> None:
        """Change how images are decoded, keeping the train/val assignment."""
        self.dataset = self.dataset.with_pixel_options(**options)
        self._stored, self._leaks, self._indexes = {}, {}, {}

    def with_record(self, pinned: DataRecord | None, initial: DataRecord | None = None) -> Splits:
        """Return a copy that uses a checkpoint's train and val images, and scans nothing again."""
        other = Splits(self.dataset, self.labels, pinned, initial)
        other._stored, other._indexes, other._cache = self._stored, self._indexes, self._cache
        other._leaks = self._leaks
        return other

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of the labelled splits, including a held-out val split."""
        stored = self.dataset.splits()
        return tuple(dict.fromkeys(("train", "val", *stored))) if self.divides else stored

    @cached_property
    def divides(self) -> bool:
        """Whether val is held out of the train split, instead of being a separate split on disk."""
        if self._pinned is not None:
            return self._pinned.divided
        options, stored = self.options, self.dataset.splits()
        if "train" not in stored:
            return False
        if options.folds or not options.val_fraction:
            return bool(options.folds)
        if "val" not in stored:
            return options is self.dataset
        return self.dataset.skip_copies and not len(self.without_copies("val"))

    @property
    def validates(self) -> bool:
        """Whether training includes validation. `dataset.val_fraction=0` can turn it off."""
        return "val" in self.names or self.options.val_fraction != 0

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
        if split == "val" and self._pinned is not None and not self.divides:
            return _part(source, np.isin(self.index(source).names, self._pinned.val["name"]))
        if split not in self._skipped:
            copies = self.leaks_between(self.stored("train")[0], source).exposed_by()
            log.info("Left out of %s, as copies: %s.", split, counted(int(copies.sum()), "image"))
            self._skipped[split] = copies
        return _part(source, ~self._skipped[split])

    def scan(self, split: str) -> tuple[Source, list[Fault]]:
        """Return a split's usable samples, and the faults of those that had to be left out."""
        source, faults = self._assigned(split), self.stored(self.stored_name(split))[1]
        if split == "train" and self._leaves_out_copies and not self._is_mostly_copies:
            source = _part(source, ~self.left_out)
        return source, faults

    def open(self, split: str) -> Source:
        """Return a split, or raise DataError if it has faults or no samples."""
        name = self.stored_name(split)
        self.dataset.usable(name, *self.stored(name))
        if split == "train" and self._leaves_out_copies:
            self._refuse_mostly_copies()
        elif split == "train":
            log.info("Train is so large that only `train` and `check` search it for copies of val.")
        source = self.scan(split)[0]
        if not len(source):
            cause = "Lower dataset.val_fraction." if self.divides else "It held only copies."
            raise DataError(f"The {split} split in {self.dataset.folder()} is empty. {cause}")
        return source

    @cached_property
    def left_out(self) -> Array:
        """For each sample assigned to train, whether it is left out as a copy of a scored image."""
        train = self._assigned("train")
        if self._pinned is not None:
            return ~np.isin(self.index(train).names[train.positions], self._pinned.train["name"])
        copies, example = np.zeros(len(train), bool), ""
        for leaks in () if self.dataset.keep_copies else self._train_leaks():
            for sample, other, _ in leaks.found:
                copies[sample] = True
                original = leaks.sources[1].name(other)
                example = example or f"{train.name(sample)} (a copy of {original})"
        if 0 < copies.sum() <= MOST_LEFT_OUT * len(train.whole):
            images = f"{counted(int(copies.sum()), 'image')}, such as {example}"
            log.info("Left out of train, as duplicates of val or test images: %s.", images)
        return copies

    def left_out_table(self) -> bytes:
        """Return the content of duplicates.csv: each image left out of train, and its duplicate."""
        rows = (
            (each.sources[0].name(at), each.sources[1].name(other), "identical" if same else "near")
            for each in self._train_leaks()
            for at, other, same in each.found
        )
        return as_csv(("file", "duplicate_of", "match"), rows)

    def leak_findings(self) -> Iterator[tuple[Literal["error", "warning"], str, Leaks]]:
        """Yield (severity, what is or can be done, duplicates) for splits that share images."""
        shared = [leaks for leaks in self._train_leaks() if leaks.found]
        fix = "They are left out of train, so the score is valid. No file needs to change."
        if self.dataset.keep_copies:
            fix = "dataset.keep_copies=true keeps them in train, so they inflate the score."
        elif self._is_mostly_copies:
            way_out = "keep them in one split with dataset.group=auto"
            if any(each.sources[1].whole is not each.sources[0].whole for each in shared):
                way_out = "leave them out of val and test with dataset.skip_copies=true"
            fix = (
                f"{self.left_out.sum():,} of {counted(len(self.left_out), 'training image')} are "
                f"copies of scored images, which is too many to leave out. Instead, {way_out}, or "
                "accept an inflated score with dataset.keep_copies=true."
            )
        for leaks in shared:
            yield "error" if self._is_mostly_copies else "warning", fix, leaks
        with suppress(DataError):  # Nothing is trained on val, so these bias only model selection.
            if (leaks := self.leaks_between(self._assigned("val"), self._assigned("test"))).found:
                yield "warning", "Settings tuned on val flatter the test score. Remove them.", leaks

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
        """Number the samples by the coarsest grouping that the bootstrap interval can resample."""
        relations = Relations(source, self.index(source))
        for grouping in groupings(relations, self.options.group, 1 / SEGMENTS_TO_RESAMPLE):
            if grouping.count > 1:
                break
        return grouping.numbers

    @cached_property
    def holdout(self) -> HoldoutSplit | None:
        """The samples held out of train as val. None if none are, or if the split is pinned."""
        if not self.divides or self._pinned or not len(source := self.stored("train")[0]):
            return None
        roles = self._initial_roles(source)
        holdout = divide(self.index(source), self.options, roles == Role.TRAINED)
        if not self.options.folds:
            holdout = holdout.keeping_val(roles, self.options.val_fraction)
        if not holdout.failure:
            log.info("%s", holdout)
        return holdout

    def leaks_between(self, train: Source, scored: Source) -> Leaks:
        key = tuple((id(each.whole), each.positions.tobytes()) for each in (train, scored))
        if key not in self._leaks:
            first, second = (Relations(each, self.index(each)) for each in (train, scored))
            self._leaks[key] = Leaks(first, second, self.options.group != "none")
        return self._leaks[key]

    @cached_property
    def record(self) -> DataRecord:
        """The hashes of the train and val samples, which a run saves in its checkpoints."""
        self._refuse_mostly_copies()
        train, val = self.rows(self._assigned("train"))[~self.left_out], np.zeros(0, ROW)
        seen = self._pinned.inherited if self._pinned else val
        seen = self._initial.trained if self._initial else seen
        if "val" in self.names:
            source = self.open("val")
            val = self.rows(source)
            val["group"] = self._val_groups(source, val["name"])
            exposed = val[self._exposed(source)]
            seen = np.concatenate([seen, exposed[~np.isin(exposed["file"], seen["file"])]])
            if len(exposed) and not self._pinned:
                images = counted(len(exposed), "val image")
                log.warning("The score is inflated: the model trains on copies of %s.", images)
            if self._initial is not None and len(self._initial.val):
                _compare_val(self._initial_roles(source), len(self._initial.val))
        return DataRecord(train, val, seen[~np.isin(seen["file"], train["file"])], self.divides)

    def fingerprint(self, *splits: str) -> str:
        """Return one hash of the file names, images and labels of the given splits."""
        digest = hashlib.sha256(repr(self.labels.to_dict()).encode())
        for name in dict.fromkeys(self.stored_name(s) for s in splits if s in self.names):
            index = self.index(self.stored(name)[0])
            digest.update(index.names.tobytes() + index.hashes.tobytes())
        return digest.hexdigest()[:16]

    def _assigned(self, split: str) -> Source:
        """Return a split after val is held out, but before any duplicates are left out of train."""
        source = self.stored(self.stored_name(split))[0]
        if split not in ("train", "val") or not self.divides:
            return self.without_copies(split)
        if self._pinned is not None:
            in_val = np.isin(self.index(source).names, self._pinned.val["name"])
        elif self.holdout is None:  # The stored train split is empty.
            return source
        elif split == "val" and self.holdout.failure:
            raise DataError(self.holdout.failure)
        else:
            in_val = self.holdout.in_val
        return _part(source, in_val if split == "val" else ~in_val)

    def _train_leaks(self) -> list[Leaks]:
        """Compare train with each val or test split that it may hold copies of."""
        scored = [self._assigned("val")] if self._may_leak_into_holdout else []
        for split in () if self.dataset.skip_copies else ("val", "test"):
            with suppress(DataError):  # It is missing, or opening it reports its faults.
                scored.append(self.stored(split)[0])
        return [self.leaks_between(self._assigned("train"), each) for each in scored]

    @property
    def _may_leak_into_holdout(self) -> bool:
        """Whether val was held out in a way that may have separated duplicates."""
        if (holdout := self.holdout) is None or holdout.failure:
            return False
        groups, in_val = holdout.grouping.numbers, holdout.in_val
        return self.options.group != "auto" or bool(np.isin(groups[in_val], groups[~in_val]).any())

    @property
    def _leaves_out_copies(self) -> bool:
        """False for a huge train split, whose loader must start before all of it is decoded.

        A run leaves its copies out all the same, as it is pinned to `record`.
        """
        return bool(self._pinned) or self.index(self.stored("train")[0]).compared

    def _refuse_mostly_copies(self) -> None:
        if self._is_mostly_copies:
            _, fix, leaks = next(self.leak_findings())
            raise DataError.of(*leaks.faults(fix))

    @property
    def _is_mostly_copies(self) -> bool:
        most = MOST_LEFT_OUT * len(self.stored("train")[0])
        return not self._pinned and bool(self.left_out.sum() > most)

    def _exposed(self, val: Source) -> Array:
        """For each val sample, whether this run or the initial one trains on a duplicate of it."""
        may_leak = self._may_leak_into_holdout if self.divides else not self.dataset.skip_copies
        if not may_leak:
            return np.zeros(len(val), bool)
        train = self._assigned("train")
        trained = ~self.left_out | (self._initial_roles(train) == Role.TRAINED)
        return self.leaks_between(train, val).exposed_by(trained)

    def _initial_roles(self, source: Source) -> Array:
        """Return each sample's `Role` in the run whose weights this run starts from."""
        if self._initial is None:
            return np.full(len(source), Role.NEW)
        return self._initial.roles(self.rows(source))[0]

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


def _compare_val(roles: Array, before: int) -> None:
    """Log whether val, whose `roles` are those in the initial run, is that run's val."""
    if (kept := int((roles == Role.HELD_OUT).sum())) == before == len(roles):
        log.info("Val has the same %s as in the init_from run.", counted(kept, "image"))
    else:
        log.warning(
            f"Val has {kept:,} of the {counted(before, 'val image')} of the init_from run, "
            f"and {counted(len(roles) - kept, 'other')}, so the two scores are not comparable."
        )


def _part(source: Source, kept: Array) -> Source:
    return source if kept.all() else Subset(source, np.flatnonzero(kept))
