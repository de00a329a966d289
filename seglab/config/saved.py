"""A checkpoint's config as the base that a command's overrides apply to.

This module is imported by every command, so it loads torch only once it has a checkpoint.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString
from omegaconf import DictConfig

from seglab.config.build import import_target, targets_in
from seglab.errors import ConfigError

if TYPE_CHECKING:
    from seglab.training.checkpoint import Checkpoint

SAVED_CONFIG = "seglab_checkpoint"
"""What evaluate.yaml, predict.yaml and export.yaml call the saved config in their defaults."""
CHECKPOINT_COMMANDS = ("evaluate", "predict", "export")
SECTIONS = ("dataset", "transforms", "tiling", "model")
"""What says how the model sees a picture. The rest is about training, or about its machine."""
LARGEST_BATCH = {"segmentation": 4, "classification": 64}
SAFE_CLASSES = ("seglab.", "torchvision.transforms.", "torch.nn.")


class SavedConfigLoader(ConfigLoaderImpl):
    """Reads the checkpoint that the overrides name before each composition, in sweeps too."""

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self._saved: dict[str, dict[str, Any]] = {}

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *more: Any, **options: Any
    ) -> DictConfig:
        node = self._node(overrides) if config_name in CHECKPOINT_COMMANDS else {}
        ConfigStore.instance().store(SAVED_CONFIG, node, package="_global_")
        return super().load_configuration(config_name, overrides, *more, **options)

    def _node(self, overrides: list[str]) -> dict[str, Any]:
        given = {o.key_or_group: o for o in OverridesParser.create().parse_overrides(overrides)}
        if "model" in given:
            raise ConfigError("The checkpoint decides the model. Leave out model=.")
        if "checkpoint" not in given:
            if any(key.partition(".")[0] in SECTIONS for key in given):
                raise ConfigError("checkpoint is required. Add checkpoint=FILE.")
            return {}
        named = given["checkpoint"]
        value = next(named.sweep_iterator()) if named.is_sweep_override() else named.value()
        path = value.text if isinstance(value, QuotedString) else str(value)
        if path not in self._saved:
            self._saved[path] = _read(path)
        # An option chosen for a whole group replaces the saved section, and is not merged into it.
        node = {key: value for key, value in self._saved[path].items() if key not in given}
        if node.get("dataset", {}).get("task") == "classification":
            node["defaults"] = [{"dataset/task@dataset": "classification"}, "_self_"]
        return node


def _read(path: str) -> dict[str, Any]:
    from seglab.training.checkpoint import load_checkpoint

    checkpoint = load_checkpoint(path)
    saved = {section: _literal(checkpoint.config[section]) for section in SECTIONS}
    saved["batch_size"] = min(checkpoint.config["batch_size"], LARGEST_BATCH[checkpoint.task])
    saved["model"].pop("checkpoint_path", None)  # timm would load it before the trained weights
    if saved["tiling"]["mode"] != "on":  # where the training steps decide the rendered size
        steps = saved["transforms"]["train"]
        steps |= {name: None for name, step in steps.items() if foreign_targets(step)}
    return saved


def _literal(node: Any) -> Any:
    """A copy in which `${...}` is text: a checkpoint does not get to read the environment."""
    if isinstance(node, Mapping):
        return {key: _literal(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_literal(item) for item in node]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", node) if isinstance(node, str) else node


def refuse_untrusted(config: Mapping[str, Any], checkpoint: Checkpoint) -> None:
    """Refuse code that the checkpoint names, unless it is a class known to be harmless."""
    from_checkpoint = set(targets_in(checkpoint.config))
    in_use = foreign_targets([config[section] for section in SECTIONS])
    if untrusted := [path for path in in_use if path in from_checkpoint]:
        raise ConfigError(
            f"The checkpoint asks to import and run {', '.join(map(repr, untrusted))}, which is "
            "not part of seglab.\nIf that is your own code, or you trust the checkpoint's "
            "author, add trust=true."
        )


def foreign_targets(node: Any) -> list[str]:
    """The `_target_` paths in a config that are not known to be harmless."""
    return sorted(path for path in set(targets_in(node)) if not _is_harmless(path))


def _is_harmless(path: str) -> bool:
    from torch import nn

    from seglab.sources.base import DataSet
    from seglab.transforms.step import Step

    if not path.startswith(SAFE_CLASSES) or "._" in path:
        return False
    # The path alone proves nothing: it can lead on to whatever those modules have imported.
    target = import_target(path, "checkpoint")
    return (
        inspect.isclass(target)
        and target.__module__.startswith(SAFE_CLASSES)
        and (
            issubclass(target, nn.Module | DataSet | Step)
            or target.__module__.startswith("torchvision.transforms.")
        )
    )
