"""Composing a command's config on top of the config that its checkpoint saved.

Every command imports this module, so torch is imported only when a checkpoint is read.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString
from omegaconf import DictConfig

from seglab.config.build import convert
from seglab.core.errors import ConfigError
from seglab.core.task_kinds import TASK_KINDS

SAVED_CONFIG = "seglab_checkpoint"
"""The name by which the defaults list in restored.yaml includes a checkpoint's saved config."""
CHECKPOINT_COMMANDS = ("evaluate", "predict", "export", "suggest", "preview_checkpoint")
SECTIONS = ("dataset", "transforms", "tiling", "model")
"""The config sections that inference needs. The others describe training and its hardware."""


class SavedConfigLoader(ConfigLoaderImpl):
    """A Hydra config loader that applies overrides on top of the config saved in a checkpoint."""

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self._saved: dict[tuple[str, bool], dict[str, Any]] = {}

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *more: Any, **options: Any
    ) -> DictConfig:
        if config_name == "preview" and any(re.match("checkpoint=(?!null$)", x) for x in overrides):
            config_name = "preview_checkpoint"
        node = self._saved_layer(overrides) if config_name in CHECKPOINT_COMMANDS else {}
        ConfigStore.instance().store(SAVED_CONFIG, node, package="_global_")
        return super().load_configuration(config_name, overrides, *more, **options)

    def _saved_layer(self, overrides: list[str]) -> dict[str, Any]:
        given = {o.key_or_group: o for o in OverridesParser.create().parse_overrides(overrides)}
        if "model" in given:
            raise ConfigError("The checkpoint decides the model. Leave out model=.")
        if "checkpoint" not in given or given["checkpoint"].value() is None:
            if any(key.partition(".")[0] in SECTIONS for key in given):
                raise ConfigError("checkpoint is required. Add checkpoint=FILE.")
            return {}
        path = str(_first_value(given["checkpoint"]))
        trusted = "trust" in given and convert(_first_value(given["trust"]), bool, "trust")
        if (path, trusted) not in self._saved:
            self._saved[path, trusted] = _read_saved_config(path, trusted)
        # An override such as `dataset=folder` replaces the saved section, instead of merging.
        node = {key: value for key, value in self._saved[path, trusted].items() if key not in given}
        if (task := node.get("dataset", {}).get("task")) in TASK_KINDS:
            node["defaults"] = [{"dataset/task@dataset": task}, "_self_"]
        return node


def _first_value(override: Override) -> Any:
    value = next(override.sweep_iterator()) if override.is_sweep_override() else override.value()
    return value.text if isinstance(value, QuotedString) else value


def _read_saved_config(path: str, trusted: bool) -> dict[str, Any]:
    from seglab.checkpoint.format import load_checkpoint
    from seglab.checkpoint.run_folder import find_checkpoints
    from seglab.checkpoint.trust import skipped_transforms, validate_contents

    checkpoint = load_checkpoint(find_checkpoints(path)[0])
    validate_contents(checkpoint, SECTIONS, trusted)
    saved = {section: _escape_interpolations(checkpoint.config[section]) for section in SECTIONS}
    saved["batch_size"] = min(checkpoint.config["batch_size"], checkpoint.task_kind.largest_batch)
    saved["model"].pop("checkpoint_path", None)  # timm would load it before the trained weights.
    saved["transforms"]["train"] |= dict.fromkeys(skipped_transforms(checkpoint, trusted))
    return saved


def _escape_interpolations(node: Any) -> Any:
    """Escape each `${...}` in a checkpoint's config, so it cannot read environment variables."""
    if isinstance(node, Mapping):
        return {key: _escape_interpolations(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_escape_interpolations(item) for item in node]
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", node) if isinstance(node, str) else node
