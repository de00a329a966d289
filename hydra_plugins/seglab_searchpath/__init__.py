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
    """In a defaults list, the option that suits the chosen data set's task.

    There `_root_` holds the choices made so far, one of which is the data set's `dataset/task`.
    """
    classifies = any(
        "dataset/task" in str(group) and TASK_KINDS.get(str(choice), SEGMENTATION).target == "label"
        for group, choice in _root_.items_ex(resolve=False)
    )
    return classification if classifies else segmentation


def by_labels(one: str, several: str, *, _parent_: DictConfig) -> str:
    """In the `dataset` or `task` group, the value that suits `dataset.multi_label`."""
    dataset = _parent_._get_parent().get("dataset") or {}  # type: ignore[union-attr]
    return several if dataset.get("multi_label") else one


def by_encoder(usual: float, vit: float, frozen_vit: float, *, _parent_: DictConfig) -> float:
    """In the `optimizer` group, the value that suits the model. Usual rates wreck a trained ViT."""
    model = _beside("optimizer", _parent_).get("model") or {}
    if model.get("_target_") != "seglab.parts.PlainViT" or not model.get("pretrained"):
        return usual
    return frozen_vit if model.get("freeze") else vit


def pretrained(key: str, default: Any, *, _parent_: DictConfig) -> Any:
    """In the `transforms` group, a setting that the model's pretrained weights come with."""
    groups = _beside("transforms", _parent_)
    model, dataset = groups.get("model") or {}, groups.get("dataset") or {}
    channels = dataset.get("channels")  # `auto`, until the images have been looked at.
    channels = channels if isinstance(channels, int) else 3
    # A stranger's checkpoint does not get to name something to download.
    found = preprocessing_of(model, channels, groups.get("trust", True) is True)
    return found.get(key, default)


def _beside(group: str, node: Any) -> Any:
    """The node that holds the group and its siblings. In a host app that is not the root."""
    while node is not None and node._key() != group:
        node = node._get_parent()
    return {} if node is None else node._get_parent()


for resolver in (by_task, by_labels, by_encoder, pretrained):
    OmegaConf.register_new_resolver(f"seglab.{resolver.__name__}", resolver, replace=True)


class SeglabSearchPathPlugin(SearchPathPlugin):
    """Appends seglab's configs, so that an app's own files always come first."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("seglab", f"file://{config_folder()}")
