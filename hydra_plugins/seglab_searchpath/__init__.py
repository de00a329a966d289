"""Offers seglab's config groups to other Hydra apps, under `seglab/`.

Hydra imports this module at the start of every app, so it must stay free of torch.
"""

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf

from seglab.locations import config_folder


def by_task(segmentation: str, classification: str, *, _root_: DictConfig) -> str:
    """In a defaults list, the option that suits the chosen data set's task.

    There `_root_` holds the choices made so far, one of which is the data set's `dataset/task`.
    """
    classifies = any(
        "dataset/task" in str(group) and choice == "classification"
        for group, choice in _root_.items_ex(resolve=False)
    )
    return classification if classifies else segmentation


OmegaConf.register_new_resolver("seglab.by_task", by_task, replace=True)


class SeglabSearchPathPlugin(SearchPathPlugin):
    """Appends seglab's configs, so that an app's own files always come first."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("seglab", f"file://{config_folder()}")
