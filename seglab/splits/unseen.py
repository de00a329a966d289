"""Which samples a checkpoint is scored on: those that it held out, or has never seen."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seglab.errors import DataError
from seglab.sample import Array
from seglab.sources.base import Source
from seglab.sources.subset import Subset
from seglab.splits.links import Links, components
from seglab.splits.record import DataRecord, Role
from seglab.splits.splits import Splits
from seglab.wording import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    """The samples to score, and what the scores must say of them."""

    source: Source
    split: str
    groups: Array
    judges: Array
    """(samples, models): which of the models may predict each sample."""
    protocol: dict[str, Any] = field(default_factory=dict)


def select(
    splits: Splits,
    split: str,
    records: Sequence[DataRecord | None],
    *,
    divide_anew: bool = False,
    include_trained: bool = False,
) -> Selection:
    """What `split` means for models with these records; None is a model that kept none.

    Data with no val split is scored whole, less what was trained on, unless it is the training
    data: then val is what was held out of it. `divide_anew` takes the data set's own division.
    """
    stored = splits.dataset.splits()
    one_fold = len(records) == 1 and bool(getattr(splits.dataset, "folds", None))
    pooled = split in ("train", "val") and "train" in stored and ("val" not in stored or one_fold)
    if divide_anew:
        source = splits.open(split)
    elif pooled:
        source = splits.dataset.usable("train", *splits.stored("train"))
    else:
        source = splits.dataset.usable(split, *splits.given(split))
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
    own_data = pooled and not divide_anew and held.any() and trained.any()
    if one_fold and "val" in stored and not held.any() and not divide_anew:
        return select(splits.without_folds(), split, records)
    judges = held if own_data else ~trained
    keep = judges.any(1)
    if not keep.any():
        raise DataError(
            f"The model was trained on all {counted(len(source), 'picture')} of "
            f"{splits.dataset.folder()}{'' if pooled else f' ({split})'}, so none can give a "
            "held-out score. Give other data with dataset.root, or score them all the same with "
            "include_trained=true."
        )
    if own_data:
        protocol.clear()
        _announce_held_out(int(keep.sum()), int((~keep & ~trained.any(1)).sum()), records)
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


def _roles(splits: Splits, source: Source, record: DataRecord | None) -> tuple[Array, Array]:
    if record is None:
        return np.full(len(source), Role.NEW), np.full(len(source), -1)
    roles, partners = record.roles(splits.rows(source))
    if (roles == Role.TRAINED).any() and (roles == Role.NEW).any():
        # A record cannot tell a crop, but a comparison with the training picture itself can.
        copy_of = components(len(source), Links(source, splits.contents(source)).copies)
        seen = np.isin(copy_of, copy_of[roles == Role.TRAINED])
        roles[seen & (roles == Role.NEW)] = Role.TRAINED
    return roles, partners


def _selection(
    splits: Splits, source: Source, split: str, keep: Array, judges: Array, protocol: dict[str, Any]
) -> Selection:
    part = Subset(source, np.flatnonzero(keep))
    return Selection(part, split, splits.groups(part), judges[keep], protocol)


def _announce_held_out(found: int, new: int, records: Sequence[DataRecord | None]) -> None:
    if len(records) > 1:
        log.info("This is the training data: each picture is scored by the runs that held it out.")
    elif records[0] is not None and found < len(records[0].val):
        log.warning("Only %d of the %d held-out pictures are here.", found, len(records[0].val))
    if new:
        log.info(
            "Not scored, as added since training: %s. To score new pictures, give a folder that "
            "holds only those.",
            counted(new, "picture"),
        )
