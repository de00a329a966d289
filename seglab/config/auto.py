"""Surveying the data for the rules in `seglab.auto`, and putting their choices into a config."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from seglab.autotune import classification, segmentation
from seglab.autotune.choices import Budget, Choice, Freedom, multiple_of, narrowed, values_of
from seglab.checkpoint.format import load_checkpoint
from seglab.config.build import TARGET, convert, plain
from seglab.config.trust.models import model_violations
from seglab.config.unset import KEPT_IN_A_NEW_OPTION, RawConfig, group_option
from seglab.core.command import CommandContext
from seglab.core.console import quiet
from seglab.core.errors import ConfigError, DataError
from seglab.index.statistics import DatasetStatistics, survey
from seglab.models.initial_weights import is_seglab_checkpoint
from seglab.splits.splits import Splits
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.hardware import Hardware

CHOSEN_MODELS = {
    "seglab.parts.Pyramid": "pyramid",
    "seglab.parts.PlainViT": "dinov2",
    "seglab.parts.TimmClassifier": "timm",
}
SPLITTING = ("val_fraction", "split_seed", "group", "folds", "fold")


def choose_settings(
    config: DictConfig, splits: Callable[[], Splits], hardware: Hardware, context: CommandContext
) -> list[Choice]:
    """What the rules make of the training split, less all that the user has set."""
    if not convert(config.auto, bool, "auto") or isinstance(hardware, CerebrasHardware):
        return []
    if (facts := _surveyed(config, splits, context)) is None:
        return []
    minutes = convert(config.minutes, float | None, "minutes")
    if minutes is not None and not minutes > 0:
        raise ConfigError(f"minutes must be above 0, not {minutes}.")
    gpus = hardware.ranks if hardware.device.type == "cuda" else 0
    cores = hardware.cores * hardware.ranks
    budget = Budget.of(minutes, facts.images, cores, gpus, hardware.memory)
    raw = RawConfig(config, context)
    rules = segmentation if splits().dataset.has_masks else classification
    freedom, earlier = raw.freedom(), _earlier_network(config, raw)
    if earlier and _is_same(earlier, rules.choose(facts, budget, Freedom(True, freedom.pipelines))):
        freedom = Freedom(
            True, freedom.pipelines
        )  # So it gets the recipe and the rates that suit it.
    choices = rules.choose(facts, budget, freedom)
    for choice in choices:
        if "batch_size" in choice.values:
            choice.values["batch_size"] = multiple_of(hardware.ranks, choice.values["batch_size"])
    choices = raw.unset_parts(choices, facts, freedom)
    if not earlier:
        return choices
    others = narrowed(choices, values_of(choices).keys() - earlier.keys())
    return [Choice(raw.unset(earlier), "The network of init_from."), *others]


def _earlier_network(config: DictConfig, raw: RawConfig) -> dict[str, Any]:
    """The network that `init_from` was trained with, if it is one that the rules choose."""
    source = convert(config.init_from, Path | None, "init_from")
    if source is None or not raw.is_open("model") or not is_seglab_checkpoint(source):
        return {}
    node = load_checkpoint(source).config["model"]
    option = CHOSEN_MODELS.get(str(node.get(TARGET)))
    if option is None or any(model_violations(node)):
        return {}
    names = group_option("model", option).keys() - {TARGET, "pretrained", "remember"}
    return {"model": option} | {f"model.{name}": node[name] for name in node if name in names}


def _is_same(network: dict[str, Any], choices: Iterable[Choice]) -> bool:
    """Whether the choices are for this kind of network, on the same encoder."""
    values = values_of(choices)
    values = {f"model.{k}": v for k, v in group_option("model", values["model"]).items()} | values
    keys = ("model", "model.encoder", "model.name", "model.freeze")
    return all(network.get(key) == values.get(key) for key in keys)


def with_choices(config: DictConfig, choices: Sequence[Choice]) -> DictConfig:
    """A copy of the config with the choices in it. What the user has set since then still wins."""
    if not choices:
        return config
    raw, config = RawConfig(config, CommandContext()), copy.deepcopy(config)
    values = values_of(choices)
    with open_dict(config):
        config.auto = False
        for key, value in raw.unset(values).items():
            if key in KEPT_IN_A_NEW_OPTION:
                config[key] = group_option(key, value) | raw.kept(key)
            else:
                OmegaConf.update(config, key.lstrip("+"), value, merge=False)
    return config


def _surveyed(
    config: DictConfig, splits: Callable[[], Splits], context: CommandContext
) -> DatasetStatistics | None:
    """Jobs that differ in their splits share one survey, so that they differ in nothing else."""
    topic = {key: value for key, value in plain(config.dataset).items() if key not in SPLITTING}
    if (known := context.agreed(topic)) is None:
        try:
            with quiet("seglab.splits.splits"):  # The run itself says how it splits.
                source = splits().with_record(None).open("train")
                classes = splits().contents(source).classes
                shown = [classes[position] for position in source.positions]
                found = survey(source, shown, splits().dataset.has_masks)
        except DataError:
            return None
        known = context.agreed(topic, asdict(found))
    return DatasetStatistics(**known)
