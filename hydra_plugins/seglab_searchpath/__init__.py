"""Offers seglab's config groups to other Hydra apps, under `seglab/`.

Hydra imports this module at the start of every app, so it must stay free of torch.
"""

from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf

from seglab.core.locations import config_folder
from seglab.core.task_kinds import SEGMENTATION, TASK_KINDS
from seglab.models.pretraining import preprocessing_of


def by_task(segmentation: str, classification: str, *, _root_: DictConfig) -> str:
    """Return the option that suits the dataset's task. This is for use in a defaults list.

    There, `_root_` holds the options chosen so far, which include the dataset's `dataset/task`.
    """
    classifies = any(
        "dataset/task" in str(group) and TASK_KINDS.get(str(choice), SEGMENTATION).target == "label"
        for group, choice in _root_.items_ex(resolve=False)
    )
    return classification if classifies else segmentation


def by_labels(one: str, several: str, *, _parent_: DictConfig) -> str:
    """Return `several` if `dataset.multi_label` is set. For the `dataset` and `task` groups."""
    dataset = _parent_._get_parent().get("dataset") or {}  # type: ignore[union-attr]
    return several if dataset.get("multi_label") else one


def by_encoder(usual: float, vit: float, frozen_vit: float, *, _parent_: DictConfig) -> float:
    """Return the `optimizer` value for the model. A pretrained ViT needs a lower learning rate."""
    model = _beside("optimizer", _parent_).get("model") or {}
    if model.get("_target_") != "seglab.parts.PlainViT" or not model.get("pretrained"):
        return usual
    return frozen_vit if model.get("freeze") else vit


def pretrained(key: str, default: Any, *, _parent_: DictConfig) -> Any:
    """Return a preprocessing setting of the model's pretrained weights, for `transforms`."""
    groups = _beside("transforms", _parent_)
    model, dataset = groups.get("model") or {}, groups.get("dataset") or {}
    channels = dataset.get("channels")  # It is `auto` until the images are indexed.
    channels = channels if isinstance(channels, int) else 3
    # An untrusted checkpoint must not cause a download.
    found = preprocessing_of(model, channels, groups.get("trust", True) is True)
    return found.get(key, default)


def _beside(group: str, node: Any) -> Any:
    """Return the parent of a group's node, which in a host app is not the root of the config."""
    while node is not None and node._key() != group:
        node = node._get_parent()
    return {} if node is None else node._get_parent()


for resolver in (by_task, by_labels, by_encoder, pretrained):
    OmegaConf.register_new_resolver(f"seglab.{resolver.__name__}", resolver, replace=True)


class SeglabSearchPathPlugin(SearchPathPlugin):
    """Appends seglab's configs, so that an app's own files always come first."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("seglab", f"file://{config_folder()}")
