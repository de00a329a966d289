"""Which samples `seglab evaluate` scores, of data that has no splits of its own."""

import copy
import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from seglab.config.data import build_datamodule
from seglab.config.datasets import build_dataset
from seglab.data.module import DataModule
from seglab.errors import DataError
from seglab.labels import LabelScheme
from seglab.sources.own_data import OwnData
from seglab.training.checkpoint import Checkpoint
from seglab.wording import counted

log = logging.getLogger(__name__)

HOLDOUT_KEYS = ("val_fraction", "split_seed")


def data_to_score(
    config: DictConfig, checkpoint: Checkpoint, labels: LabelScheme, typed: Collection[str]
) -> DataModule:
    """The training data with its held-out part as it was, or the whole of an undivided other root.

    `typed` are the keys that the user overrode. A share or a seed among them has the last word.
    """
    dataset, saved = build_dataset(config), checkpoint.config["dataset"]
    if not isinstance(dataset, OwnData) or any(f"dataset.{key}" in typed for key in HOLDOUT_KEYS):
        return build_datamodule(config, labels)
    holdout = {key: saved[key] for key in HOLDOUT_KEYS if key in saved}
    as_trained = build_datamodule(_with_dataset(config, holdout), labels)
    whole = replace(dataset, val_fraction=0)
    if whole.splits() != ("train",) or config.split not in ("train", "val"):
        return as_trained
    trained_in = Path(saved["root"]).resolve() if saved.get("root") else None
    if dataset.root is None or dataset.root.resolve() == trained_in:
        return as_trained
    count = len(whole.scan("train", labels)[0])
    if _is_copy(as_trained, count, checkpoint.data):
        return as_trained
    log.info(
        "%s has no splits, so all of it is scored: %s. If it holds the training data, add "
        "dataset.val_fraction=%s to score only what was held out.",
        dataset.root,
        counted(count, "image"),
        holdout.get("val_fraction", dataset.val_fraction),
    )
    share = 1 if config.split == "val" else 0
    return build_datamodule(_with_dataset(config, {"val_fraction": share}), labels)


def _with_dataset(config: DictConfig, options: dict[str, float]) -> DictConfig:
    changed = copy.deepcopy(config)
    OmegaConf.update(changed, "dataset", options, force_add=True)
    return changed


def _is_copy(data: DataModule, count: int, trained: dict[str, Any]) -> bool:
    """Whether the checkpoint's record of its data describes these very files."""
    if not trained or trained["training images"] + trained["validation images"] != count:
        return False
    try:
        return data.fingerprint() == trained["fingerprint"]
    except DataError:
        return False
