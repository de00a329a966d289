"""Which samples `seglab evaluate` scores, given what its checkpoints were trained on."""

import copy
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from seglab.checkpoint.format import Checkpoint
from seglab.config.data import build_datamodule
from seglab.config.inference import labels_to_score
from seglab.core.errors import DataError
from seglab.data.module import DataModule
from seglab.metrics.evaluation import EvaluateOptions
from seglab.sources.own_data import UserDataSet
from seglab.splits import format1
from seglab.splits.record import DataRecord
from seglab.splits.unseen import Selection, is_training_data, select

log = logging.getLogger(__name__)

DIVISION_KEYS = ("val_fraction", "split_seed", "group", "folds", "fold")


def samples_to_score(
    config: DictConfig,
    checkpoints: Sequence[Checkpoint],
    options: EvaluateOptions,
    typed: Collection[str],
) -> tuple[DataModule, Selection]:
    """The data, and its samples that give a held-out score. `typed` are the overridden keys."""
    first, config = checkpoints[0], copy.deepcopy(config)
    saved = first.config["dataset"]
    asked = [key for key in DIVISION_KEYS if f"dataset.{key}" in typed]
    for key in saved.keys() & config.dataset.keys() & {*DIVISION_KEYS} - {*asked}:
        OmegaConf.update(config, f"dataset.{key}", saved[key])  # dataset=folder resets them.
    data = build_datamodule(config, labels_to_score(config, first))
    asked = [key for key in asked if key != "group"]
    changed = any(config.dataset[key] != saved.get(key) for key in asked)
    as_trained = bool(asked) and not changed
    found = [_record(data, checkpoint, options, as_trained) for checkpoint in checkpoints]
    records = [record for record, _ in found]
    if as_trained and data.splits.divides:
        changed = not is_training_data(data.splits, records)
    chosen = select(
        data.splits,
        options.split,
        records,
        divide_anew=changed and data.splits.divides,
        include_trained=options.include_trained,
    )
    if options.split != "train" and not all(certain for _, certain in found):
        chosen.protocol["unverified"] = True
    return data, chosen


def _record(
    data: DataModule, checkpoint: Checkpoint, options: EvaluateOptions, as_trained: bool
) -> tuple[DataRecord | None, bool]:
    """What the checkpoint was trained on, and whether that is certain.

    `as_trained`: the user has asked for the very division that the run had.
    """
    saved, dataset = checkpoint.config["dataset"], data.dataset
    if checkpoint.record or not checkpoint.data:
        return checkpoint.record, checkpoint.record is not None
    if record := format1.recover_nearby(data.splits, saved, checkpoint.data, checkpoint.labels):
        return record, True
    in_place = dataset.folder().resolve() == Path(saved.get("root") or ".").resolve()
    if not isinstance(dataset, UserDataSet) or {"train", "val"} & {*dataset.splits()} != {"train"}:
        return None, False
    if not in_place:
        counts = None if as_trained else checkpoint.data
        return format1.by_names_elsewhere(data.splits, saved, counts), False
    record = format1.by_names(data.splits, saved, checkpoint.data)
    if record is None and options.split == "val" and not options.include_trained:
        raise DataError(
            f"Files in {dataset.folder()} have been renamed or removed since training, and this "
            "checkpoint, of format 1, knows its held-out images only by their names. Restore "
            "them, or score training images too with include_trained=true."
        )
    return record, False
