"""A Hydra plugin that makes seglab's config groups available to other apps, under `seglab/`.

Hydra imports this module at the start of every app, so it must not import torch.
"""

from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf

from seglab.core.locations import config_folder
from seglab.core.task_kinds import SEGMENTATION, TASK_KINDS
from seglab.models.pretraining import preprocessing_of


def by_task(segmentation: str, classification: str, *, _root_: DictConfig) -> str:
    """Return the `segmentation` or the `classification` argument, to match the dataset's task.

    This OmegaConf resolver runs in a Hydra defaults list, where `_root_` maps each config group to
    the option selected so far. The task is the option of the `dataset/task` group.
    """
    classifies = any(
        "dataset/task" in str(group) and TASK_KINDS.get(str(choice), SEGMENTATION).target == "label"
        for group, choice in _root_.items_ex(resolve=False)
    )
    return classification if classifies else segmentation


def by_labels(one: str, several: str, *, _parent_: DictConfig) -> str:
    """An OmegaConf resolver: return `several` for a multi-label dataset, and `one` otherwise."""
    dataset = _parent_._get_parent().get("dataset") or {}  # type: ignore[union-attr]
    return several if dataset.get("multi_label") else one


def by_encoder(usual: float, vit: float, frozen_vit: float, *, _parent_: DictConfig) -> float:
    """An OmegaConf resolver that picks one of three learning rates, to suit the model.

    Pretrained ViTs need a lower rate: `vit`, or `frozen_vit` if frozen. Other models get `usual`.
    """
    model = _beside("optimizer", _parent_).get("model") or {}
    if model.get("_target_") != "seglab.parts.PlainViT" or not model.get("pretrained"):
        return usual
    return frozen_vit if model.get("freeze") else vit


def pretrained(key: str, default: Any, *, _parent_: DictConfig) -> Any:
    """An OmegaConf resolver: look up the preprocessing that the model's pretrained weights expect.

    `key` names the value, such as `mean`. If the weights do not specify it, return `default`.
    """
    groups = _beside("transforms", _parent_)
    model, dataset = groups.get("model") or {}, groups.get("dataset") or {}
    channels = dataset.get("channels")  # It is `auto` until the images are indexed.
    channels = channels if isinstance(channels, int) else 3
    # An untrusted checkpoint must not cause a download.
    found = preprocessing_of(model, channels, groups.get("trust", True) is True)
    return found.get(key, default)


def _beside(group: str, node: Any) -> Any:
    """Walk up from `node` to the config group named `group`, and return that group's parent.

    The parent is not the config's root if another Hydra app has nested seglab's groups in its own.
    """
    while node is not None and node._key() != group:
        node = node._get_parent()
    return {} if node is None else node._get_parent()


for resolver in (by_task, by_labels, by_encoder, pretrained):
    OmegaConf.register_new_resolver(f"seglab.{resolver.__name__}", resolver, replace=True)


class SeglabSearchPathPlugin(SearchPathPlugin):
    """Adds seglab's config folder at the end of Hydra's search path, after an app's own folders."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("seglab", f"file://{config_folder()}")
