"""Trains a model from a config, either in this process or in one process for each device."""

from __future__ import annotations

import copy
import tempfile
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from omegaconf import DictConfig

from seglab.api.preparation import choose_length, choose_settings, index_dataset
from seglab.autotune.choices import Choice, values_of
from seglab.config.build import build, convert, plain
from seglab.config.cerebras import build_cluster_config, with_absolute_root
from seglab.config.compose import compose, for_another_process
from seglab.config.data import assemble_datamodule, open_splits
from seglab.config.datasets import build_dataset, pixel_options
from seglab.config.experiment import build_experiment, continue_run, validate_config
from seglab.config.precedence import COMMAND_LINE, SET_BY, resolve, sets_length, with_choices
from seglab.core.command import CommandContext
from seglab.core.console import recorded_messages, show_messages
from seglab.core.errors import ConfigError
from seglab.data.module import DataModule
from seglab.metrics.scores import Result
from seglab.sources.base import DataSet
from seglab.training import run, trainer
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.distributed.environment import DistributedEnvironment, launched_environment
from seglab.training.distributed.ranks import Ranks, join_ranks
from seglab.training.distributed.spawning import spawn_ranks
from seglab.training.hardware import Hardware
from seglab.training.time_budget import speed_settings


def train(*overrides: str, config_dir: str | Path | None = None) -> Result:
    """Train and validate a model, as `seglab train OVERRIDES` does, and return the result.

    `config_dir` is a folder of your own config files, like `--config-dir` on the command line.
    """
    folder = [] if config_dir is None else ["-cd", str(config_dir)]
    context = CommandContext.of(["seglab", "train", *folder, *overrides])
    with show_messages():
        return train_config(compose(*overrides, config_dir=config_dir), context)


def _train(config: DictConfig, context: CommandContext, hardware: Hardware, ranks: Ranks) -> Result:
    """Prepare the data, build the experiment and train. Every distributed rank runs this."""
    with recorded_messages() as messages:
        # A resumed run reuses its saved autotuned settings. For a new run, `choices` is None.
        config, dataset, choices = _compose(config, context, hardware)
        is_new = choices is None

        # Rank zero indexes and splits the data and autotunes, then shares the results.
        splits, pixels = None, {}
        if ranks.is_rank_zero:
            splits = index_dataset(config, open_splits(config, dataset), inherit=is_new)
            pixels = pixel_options(splits.dataset)
            if is_new:
                choices = choose_settings(config, splits, hardware, context)
        pixels, choices = ranks.share((pixels, choices))
        config, choices = with_choices(config, choices or [])
        if any(key.startswith("hardware.") for key in values_of(choices)):
            hardware = build(config.hardware, "hardware")

        # Build the data module and the experiment.
        data = assemble_datamodule(config, dataset.with_pixel_options(**pixels), hardware, splits)
        if is_new and choices and not sets_length(config) and "steps" not in values_of(choices):
            length = _length(config, data, hardware, context) if ranks.is_rank_zero else []
            config, length = with_choices(config, ranks.share(length))
            choices += length
        experiment = build_experiment(config, hardware, data)
    experiment = replace(experiment, context=context, choices=choices, messages=messages)
    if not isinstance(hardware, CerebrasHardware):
        return run.train(experiment, ranks, trainer.fit)
    from seglab.training.cerebras import loop  # It imports the runtime, which is optional.

    return loop.train(experiment, ranks, build_cluster_config(hardware))


def _length(
    config: DictConfig, data: DataModule, hardware: Hardware, context: CommandContext
) -> list[Choice]:
    """Choose a run's steps. The jobs of a sweep share them, unless their steps differ in cost."""
    topic = speed_settings(resolve(config))
    if (shared := context.agreed(topic)) is None:
        shared = context.agreed(topic, list(map(asdict, choose_length(config, data, hardware))))
    return [Choice(**choice) for choice in shared]


def _compose(
    config: DictConfig, context: CommandContext, hardware: Hardware
) -> tuple[DictConfig, DataSet, list[Choice] | None]:
    """Return the validated config, its dataset and, for a resumed run, its autotuned settings."""
    config, recorded = continue_run(config, context)
    dataset = build_dataset(config)
    validate_config(config, dataset, hardware, resumed=recorded is not None)
    return config, dataset, recorded


def train_config(config: DictConfig, context: CommandContext) -> Result:
    """Train from a composed config. `trainer.fast_dev_run` runs a few steps and saves nothing."""
    sweep_options = convert(plain(config.get("sweep", {})), dict, "sweep")
    if context.sweep is None and any(sweep_options.values()):
        raise ConfigError(
            "sweep.minutes and sweep.ablate are for a sweep: add -m, or call seglab.sweep."
        )
    if not (steps := int(config.trainer.get("fast_dev_run") or 0)):
        return _launch(config, context)
    with tempfile.TemporaryDirectory(prefix="seglab-") as folder:
        config = copy.deepcopy(config)
        config.update(output_dir=folder, name="fast_dev_run", accumulate=1)
        config.update(steps=steps, epochs=None, minutes=None)
        config[SET_BY] = {**config[SET_BY], "steps": COMMAND_LINE}
        return _launch(config, CommandContext())


def _launch(config: DictConfig, context: CommandContext) -> Result:
    """Train in this process, or spawn one process per device if there are several devices.

    Under a launcher such as torchrun, nothing is spawned. A Cerebras run is always spawned.
    """
    hardware = build(config.hardware, "hardware")
    hardware.warn_of_unused_gpu()
    if isinstance(hardware, CerebrasHardware):
        # The Cerebras runtime allows a process only one backend, so each run needs a new process.
        config = with_absolute_root(config, hardware)
    elif (environment := launched_environment(hardware)) is not None:
        return _train_as_rank(config, context, hardware, environment)
    # Report a config mistake, or a missing device or data folder, before any process starts.
    _, dataset, _ = _compose(config, context, hardware)
    hardware.check_present()
    dataset.folder()
    work = partial(_train_as_rank, for_another_process(config), context, hardware)
    return spawn_ranks(work, hardware.devices)


def _train_as_rank(
    config: DictConfig,
    context: CommandContext,
    hardware: Hardware,
    environment: DistributedEnvironment,
) -> Result:
    if environment.count > 1:
        hardware = replace(hardware, devices=environment.devices, nodes=environment.nodes)
        config = copy.deepcopy(config)
        config.hardware.update(devices=environment.devices, nodes=environment.nodes)
    (replace(hardware, devices=1) if environment.own_gpu else hardware).check_present()
    with show_messages(context.prints), join_ranks(environment, hardware.device) as ranks:
        return _train(config, context, hardware, ranks)
