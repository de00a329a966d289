"""Selects the samples to evaluate a checkpoint on, leaving out those that it was trained on."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from seglab.core.errors import DataError
from seglab.core.formatting import counted
from seglab.core.sample import Array
from seglab.sources.source import Source, Subset
from seglab.sources.user_dataset import UserDataSet
from seglab.splits.record import DataRecord, Role
from seglab.splits.splits import Splits

log = logging.getLogger(__name__)

Records = Sequence[DataRecord | None]
"""For each model of an ensemble, the hashes of its train and val images, or None if unsaved."""


@dataclass(frozen=True)
class Selection:
    """The samples that a checkpoint is evaluated on."""

    source: Source
    split: str
    groups: Array
    """Related samples, such as one video's frames, share a number and are bootstrapped together."""
    judges: Array
    """A boolean (samples, models) array: which models of an ensemble may predict each sample."""
    protocol: dict[str, Any]
    """Notes for metrics.json on how the samples were selected."""


def select(
    splits: Splits,
    split: str,
    records: Records,
    *,
    divide_anew: bool = False,
    include_trained: bool = False,
) -> Selection:
    """Choose the samples of `split` to evaluate on, leaving out the models' training images.

    If the dataset has no val split, every image that was not trained on is chosen. If it is also
    the models' own training data, only the images that they held out are chosen. `divide_anew`
    holds out a new val split instead. `include_trained` keeps the training images, and so does
    `dataset.keep_copies` in a val or test split of the user's.
    """
    pooled = not divide_anew and _shares_stored_train(splits, split, records)
    source = splits.open(split) if divide_anew else _stored(splits, "train" if pooled else split)
    roles, val_rows, exposed = _roles(splits, source, records)
    trained, held = roles == Role.TRAINED, roles == Role.HELD_OUT
    judges, protocol = np.ones_like(trained), dict[str, Any]()
    if split != "train" and (None in records or (roles == Role.LOOK_ALIKE).any()):
        protocol["unverified"] = True
    if split == "train":
        judges &= trained.any(1, keepdims=True) if pooled and trained.any() else True
    elif include_trained or (splits.dataset.keep_copies and not pooled and not divide_anew):
        split = "all" if pooled and trained.any() else split
    elif pooled and _matches_records(roles, records):
        judges, protocol = held, _announce_held_out(roles, records)
    else:
        judges = ~trained
        if count := int(trained.all(1).sum()):
            protocol["left_out_as_trained_on"] = count
        elif pooled:
            log.info("%s has no val split, so all of it is scored.", splits.dataset.folder())
    kept = np.flatnonzero(judges.any(1))
    if not len(kept):
        raise DataError(
            f"The model was trained on all {counted(len(source), 'image')} of "
            f"{splits.dataset.folder()}{'' if pooled else f' ({split})'}, so none can give a "
            "held-out score. Give other data with dataset.root, or score them anyway with "
            "include_trained=true."
        )
    if not judges[kept].all():
        protocol["out_of_fold"] = True
    if split != "train" and (count := int(((trained | exposed) & judges).any(1).sum())):
        protocol["trained_on"] = count
    part, val_rows = Subset(source, kept), val_rows[kept, 0]
    if len(records) > 1 or records[0] is None or (val_rows < 0).any():
        return Selection(part, split, splits.groups(part), judges[kept], protocol)
    # These are the run's own val images. Reusing its groups reproduces its confidence interval.
    return Selection(part, split, records[0].val["group"][val_rows], judges[kept], protocol)


def is_training_data(splits: Splits, records: Records) -> bool:
    """Whether the models were trained on this dataset's train split, with val held out of it."""
    return _matches_records(_roles(splits, splits.stored("train")[0], records)[0], records)


def _shares_stored_train(splits: Splits, split: str, records: Records) -> bool:
    """Whether `split` is only a part of the on-disk train split, because val is held out of it."""
    stored = splits.dataset.splits()
    if split not in ("train", "val") or "train" not in stored:
        return False
    if "val" not in stored or not splits.options.folds:
        return "val" not in stored or splits.divides  # `skip_copies` can empty val.
    return len(records) == 1 and is_training_data(splits, records)


def _stored(splits: Splits, split: str) -> Source:
    """Return a split as it is on disk. Raise DataError if it has faults or nothing to score."""
    splits.dataset.usable(split, *splits.stored(split))
    if not len(source := splits.without_copies(split)):
        raise DataError(
            f"The {split} split in {splits.dataset.folder()} holds only copies of training "
            "images, so it can give no held-out score."
        )
    return source


def _matches_records(roles: Array, records: Records) -> bool:
    """Whether this dataset is largely the one that the checkpoints were trained on.

    It must contain both training and held-out images. Together those must make up at least half of
    this dataset, or half of one checkpoint's data.
    """
    trained, held = roles == Role.TRAINED, roles == Role.HELD_OUT
    sizes = [len(record.train) + len(record.val) for record in records if record]
    known = int((trained | held).any(1).sum())
    return bool(held.any() and trained.any() and 2 * known >= min(len(held), *sizes))


def _roles(splits: Splits, source: Source, records: Records) -> tuple[Array, Array, Array]:
    """Work out whether each model trained on, held out or never saw each sample of `source`.

    Return three (samples, models) arrays: each `Role`, each index in the model's val set or -1, and
    whether the model trained on a duplicate. A crop of a training image is recognised only if the
    original is in `source` or in the train split.
    """
    roles = np.full((len(source), len(records)), Role.NEW)
    val_rows, exposed = np.full_like(roles, -1), np.zeros_like(roles, bool)
    train = None
    with suppress(DataError):  # Scoring needs no train split.
        train = splits.stored("train")[0] if isinstance(splits.dataset, UserDataSet) else None
    for model, record in enumerate(records):
        if record is None:
            continue
        role, partners = record.roles(splits.rows(source))
        held, copied = role == Role.HELD_OUT, exposed[:, model]
        copied[held] = record.shared()[partners[held]]
        if train is not None and train is not source.whole:
            rows = splits.rows(train)
            trained = record.roles(rows)[0] == Role.TRAINED
            if trained.any():
                copied |= splits.leaks_between(train, source).exposed_by(trained)
            if np.isin(record.trained["pixels"], rows["pixels"]).all():
                # Every training image was compared, which is surer than a perceptual hash.
                role[(role == Role.TRAINED) & ~copied] = Role.LOOK_ALIKE
        # Only `group=auto` is sure to have kept a held-out image's duplicates out of train.
        asked = np.flatnonzero((role == Role.NEW) | (held & (splits.options.group != "auto")))
        if len(asked) and len(originals := Subset(source, np.flatnonzero(role == Role.TRAINED))):
            copied[asked] |= splits.leaks_between(originals, Subset(source, asked)).exposed_by()
        roles[:, model], val_rows[:, model] = np.where(copied & ~held, Role.TRAINED, role), partners
    return roles, val_rows, exposed


def _announce_held_out(roles: Array, records: Records) -> dict[str, Any]:
    """Log which images of the training dataset will be scored. Return notes for metrics.json."""
    protocol, found = {}, int((roles == Role.HELD_OUT).sum())
    if len(records) > 1:
        log.info("This is the training data: each image is scored by the runs that held it out.")
    elif records[0] is not None and found < len(records[0].val):
        log.warning("Only %d of the %d held-out images are here.", found, len(records[0].val))
        protocol["held_out_but_missing"] = len(records[0].val) - found
    if new := int(np.isin(roles, (Role.NEW, Role.LOOK_ALIKE)).all(1).sum()):
        log.info(
            "Not scored, because training did not hold them out: %s. To score new images, give a "
            "folder that holds only those.",
            counted(new, "image"),
        )
    return protocol
