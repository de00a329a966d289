"""Selects the samples to evaluate a checkpoint on: those that it held out or has never seen."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seglab.core.errors import DataError
from seglab.core.formatting import counted
from seglab.core.sample import Array
from seglab.sources.own_data import UserDataSet
from seglab.sources.source import Source, Subset
from seglab.splits.grouping import altered_copies, components, identical_pairs
from seglab.splits.record import DataRecord, Role
from seglab.splits.splits import Splits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    """The samples to score, their groups, and the notes for `protocol` in metrics.json."""

    source: Source
    split: str
    groups: Array
    judges: Array
    """A (samples, models) mask of the models of an ensemble that may predict each sample."""
    protocol: dict[str, Any] = field(default_factory=dict)


def select(
    splits: Splits,
    split: str,
    records: Sequence[DataRecord | None],
    *,
    divide_anew: bool = False,
    include_trained: bool = False,
) -> Selection:
    """Select the samples of `split` for models with these records. None is a missing record.

    If the dataset has no val split and is the training data, val is what the models held out. Any
    other dataset without a val split is scored whole, except for training images. `divide_anew`
    instead holds out a new val split, by the dataset's options.
    """
    stored = splits.dataset.splits()
    one_fold = len(records) == 1 and bool(getattr(splits.dataset, "folds", None))
    pooled = split in ("train", "val") and "train" in stored and ("val" not in stored or one_fold)
    if divide_anew:
        source = splits.open(split)
    elif pooled:
        source = splits.dataset.usable("train", *splits.stored("train"))
    else:
        splits.dataset.usable(split, *splits.stored(split))
        if not len(source := splits.given(split)[0]):
            raise DataError(
                f"The {split} split in {splits.dataset.folder()} holds only copies of training "
                "images, so it can give no held-out score."
            )
    roles, partners = zip(*(_roles(splits, source, record) for record in records), strict=True)
    trained, held = (np.stack(roles, axis=1) == role for role in (Role.TRAINED, Role.HELD_OUT))
    unverified = None in records or (np.stack(roles) == Role.LOOK_ALIKE).any()
    protocol: dict[str, Any] = {"unverified": True} if unverified else {}
    everything = np.ones_like(trained)
    if split == "train":
        keep = trained.any(1) if pooled and trained.any() else everything.any(1)
        return _selection(splits, source, split, keep, everything, {})
    if include_trained:
        if count := int(trained.any(1).sum()):
            protocol["trained_on"], split = count, "all" if pooled else split
        return _selection(splits, source, split, everything.any(1), everything, protocol)
    own_data = pooled and not divide_anew and _matches_records(trained, held, records)
    if one_fold and "val" in stored and not held.any() and not divide_anew:
        return select(splits.without_folds(), split, records)
    judges = held if own_data else ~trained
    keep = judges.any(1)
    if not keep.any():
        raise DataError(
            f"The model was trained on all {counted(len(source), 'image')} of "
            f"{splits.dataset.folder()}{'' if pooled else f' ({split})'}, so none can give a "
            "held-out score. Give other data with dataset.root, or score them all the same with "
            "include_trained=true."
        )
    if own_data:
        protocol = _announce_held_out(
            int(keep.sum()), int((~keep & ~trained.any(1)).sum()), records
        )
    elif not keep.all():
        protocol["left_out_as_trained_on"] = int((~keep).sum())
    elif pooled and not divide_anew:
        log.info("%s has no val split, so all of it is scored.", splits.dataset.folder())
    if not judges[keep].all():
        protocol["out_of_fold"] = True
    record, found = records[0], partners[0][keep]
    if len(records) > 1 or record is None or (found < 0).any():
        return _selection(splits, source, split, keep, judges, protocol)
    if count := int(record.shared()[found].sum()):
        protocol["trained_on"] = count
    part = Subset(source, np.flatnonzero(keep))
    return Selection(part, split, record.val["group"][found], judges[keep], protocol)


def is_training_data(splits: Splits, records: Sequence[DataRecord | None]) -> bool:
    """Whether these models' val splits were held out of this dataset's stored train split."""
    source = splits.stored("train")[0]
    roles = np.stack([_roles(splits, source, record)[0] for record in records], axis=1)
    return _matches_records(roles == Role.TRAINED, roles == Role.HELD_OUT, records)


def _matches_records(trained: Array, held: Array, records: Sequence[DataRecord | None]) -> bool:
    """Whether at least half of the samples are in the records, or half of a record is present."""
    sizes = [len(record.train) + len(record.val) for record in records if record]
    known = int((trained | held).any(1).sum())
    return bool(held.any() and trained.any() and 2 * known >= min(len(held), *sizes))


def _roles(splits: Splits, source: Source, record: DataRecord | None) -> tuple[Array, Array]:
    """Return `DataRecord.roles`, with near duplicates of training images counted as trained on."""
    if record is None:
        return np.full(len(source), Role.NEW), np.full(len(source), -1)
    roles, partners = record.roles(splits.rows(source))
    if (roles == Role.TRAINED).any() and (roles == Role.NEW).any():
        # A perceptual hash does not recognise a crop, but the near-duplicate search does.
        index, at = splits.index(source), source.positions
        altered = altered_copies([(index, at)], np.flatnonzero(roles == Role.NEW))
        copy_of = components(len(source), identical_pairs(index.looks[at]), altered)
        seen = np.isin(copy_of, copy_of[roles == Role.TRAINED])
        roles[seen & (roles == Role.NEW)] = Role.TRAINED
    if (roles == Role.NEW).any():
        copies = np.isin(np.arange(len(source)), _copies_of_trained(splits, source, record))
        roles[copies & (roles == Role.NEW)] = Role.TRAINED
    return roles, partners


def _copies_of_trained(splits: Splits, source: Source, record: DataRecord) -> list[int]:
    """Return the samples of `source` that duplicate a trained-on image of the train split."""
    if not isinstance(splits.dataset, UserDataSet) or "train" not in splits.dataset.splits():
        return []
    try:
        train = splits.stored("train")[0]
    except DataError:  # Scoring needs no train split.
        return []
    if source.whole is train.whole:
        return []
    trained = Subset(train, np.flatnonzero(record.roles(splits.rows(train))[0] == Role.TRAINED))
    leaks = splits.leaks_between(("scored", "train"), (source, trained)) if len(trained) else None
    return [leak.sample for leak in leaks.found] if leaks else []


def _selection(
    splits: Splits, source: Source, split: str, keep: Array, judges: Array, protocol: dict[str, Any]
) -> Selection:
    part = Subset(source, np.flatnonzero(keep))
    return Selection(part, split, splits.groups(part), judges[keep], protocol)


def _announce_held_out(
    found: int, new: int, records: Sequence[DataRecord | None]
) -> dict[str, Any]:
    """Log which part of the training data is scored, and return the notes for the protocol."""
    protocol = {}
    if len(records) > 1:
        log.info("This is the training data: each image is scored by the runs that held it out.")
    elif records[0] is not None and found < len(records[0].val):
        log.warning("Only %d of the %d held-out images are here.", found, len(records[0].val))
        protocol["held_out_but_missing"] = len(records[0].val) - found
    if new:
        log.info(
            "Not scored, as added since training: %s. To score new images, give a folder that "
            "holds only those.",
            counted(new, "image"),
        )
    return protocol
