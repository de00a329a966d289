"""A checkpoint's config as the base that a command's overrides apply to.

This module is imported by every command, so it loads torch only once it has a checkpoint.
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
"""What evaluate.yaml, predict.yaml and export.yaml call the saved config in their defaults."""
CHECKPOINT_COMMANDS = ("evaluate", "predict", "export")
SECTIONS = ("dataset", "transforms", "tiling", "model")
"""What says how the model sees an image. The rest is about training, or about its machine."""


class SavedConfigLoader(ConfigLoaderImpl):
    """Reads the checkpoint that the overrides name before each composition, in sweeps too."""

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self._saved: dict[tuple[str, bool], dict[str, Any]] = {}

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
        path = str(_first_value(given["checkpoint"]))
        trusted = "trust" in given and convert(_first_value(given["trust"]), bool, "trust")
        if (path, trusted) not in self._saved:
            self._saved[path, trusted] = _read(path, trusted)
        # An option chosen for a whole group replaces the saved section, and is not merged into it.
        node = {key: value for key, value in self._saved[path, trusted].items() if key not in given}
        if (task := node.get("dataset", {}).get("task")) in TASK_KINDS:
            node["defaults"] = [{"dataset/task@dataset": task}, "_self_"]
        return node


def _first_value(override: Override) -> Any:
    value = next(override.sweep_iterator()) if override.is_sweep_override() else override.value()
    return value.text if isinstance(value, QuotedString) else value


def _read(path: str, trusted: bool = False) -> dict[str, Any]:
    from seglab.checkpoint.format import load_checkpoint
    from seglab.checkpoint.run_folder import find_checkpoints
    from seglab.config.trust.form import check_form
    from seglab.config.trust.verdict import dispensable_steps

    checkpoint = load_checkpoint(find_checkpoints(path)[0])
    check_form(checkpoint, SECTIONS, trusted)
    saved = {section: _literal(checkpoint.config[section]) for section in SECTIONS}
    largest = TASK_KINDS[checkpoint.task].largest_batch
    saved["batch_size"] = min(checkpoint.config["batch_size"], largest)
    saved["model"].pop("checkpoint_path", None)  # timm would load it before the trained weights
    saved["transforms"]["train"] |= dict.fromkeys(dispensable_steps(checkpoint, trusted))
    return saved


def _literal(node: Any) -> Any:
    """A copy in which `${...}` is text: a checkpoint does not get to read the environment."""
    if isinstance(node, Mapping):
        return {key: _literal(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_literal(item) for item in node]
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", node) if isinstance(node, str) else node
