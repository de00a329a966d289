"""Training: in this process, or in one for each device."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from omegaconf import DictConfig, OmegaConf

from seglab.autotune.choices import Choice
from seglab.config.auto import with_choices
from seglab.config.build import build, plain
from seglab.config.compose import compose
from seglab.config.experiment import build_experiment
from seglab.core.command import CommandContext
from seglab.core.console import recorded_messages, show_messages
from seglab.metrics.result import Result
from seglab.training import run, trainer
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.distributed.environment import DistributedEnvironment, launched_place
from seglab.training.distributed.ranks import Ranks, join_ranks
from seglab.training.distributed.spawning import spawn_ranks
from seglab.training.experiment import Experiment
from seglab.training.hardware import Hardware


def train(*overrides: str, config_dir: str | Path | None = None) -> Result:
    """Do what `seglab train OVERRIDES` does. `config_dir` is the `-cd` folder."""
    folder = [] if config_dir is None else ["-cd", str(config_dir)]
    context = CommandContext.of(["seglab", "train", *folder, *overrides])
    with show_messages():
        return train_config(compose(*overrides, config_dir=config_dir), context)


def train_config(config: DictConfig, context: CommandContext) -> Result:
    """Train as a config says."""
    if config.trainer.get("fast_dev_run"):
        return _try_quickly(config, CommandContext(typed=context.typed))
    return _launch(config, context)


def _try_quickly(config: DictConfig, context: CommandContext) -> Result:
    """A few steps and val batches, in a folder that is then removed."""
    config, steps = copy.deepcopy(config), int(config.trainer.fast_dev_run)
    with tempfile.TemporaryDirectory(prefix="seglab-") as folder:
        config.update(output_dir=folder, name="fast_dev_run", accumulate=1)
        config.update(steps=steps, epochs=None, minutes=None)
        return _launch(config, context)


def _launch(config: DictConfig, context: CommandContext) -> Result:
    hardware = build(config.hardware, "hardware")
    hardware.warn_of_unused_gpu()
    # The Cerebras runtime allows a process one backend ever, so each run needs a new process.
    place = None if isinstance(hardware, CerebrasHardware) else launched_place(hardware)
    if place is not None:
        return _train_rank(config, context, place)
    # Built here first, so that a fault is told once and the data is surveyed once.
    experiment = build_experiment(config, hardware, context, choose=True)
    hardware.check_present()
    experiment.data.dataset.folder()
    plan = _Plan.of(experiment)
    settled = OmegaConf.create(plain(plan.applied_to(config)))
    return spawn_ranks(partial(_train_rank, settled, context, plan=plan), hardware.devices)


class _Plan(NamedTuple):
    """What one process decides for all, since machines differ in their cores and folders."""

    name: str | None
    choices: Sequence[Choice]

    @classmethod
    def of(cls, experiment: Experiment) -> _Plan:
        return cls(experiment.settings.name, experiment.choices)

    def applied_to(self, config: DictConfig) -> DictConfig:
        config = copy.deepcopy(with_choices(config, self.choices))
        config.name = self.name
        return config


def _experiment(
    config: DictConfig,
    hardware: Hardware,
    context: CommandContext,
    ranks: Ranks,
    plan: _Plan | None,
) -> Experiment:
    if plan is None and ranks.is_rank_zero:
        experiment = build_experiment(config, hardware, context, choose=True)
        ranks.share(_Plan.of(experiment))
        return experiment
    plan = plan or ranks.share(_Plan(None, ()))
    experiment = build_experiment(plan.applied_to(config), hardware, context)
    return replace(experiment, choices=plan.choices)


def _train_rank(
    config: DictConfig,
    context: CommandContext,
    place: DistributedEnvironment,
    plan: _Plan | None = None,
) -> Result:
    if place.count > 1:
        config = copy.deepcopy(config)
        config.hardware.update(devices=place.devices, nodes=place.nodes)
    hardware = build(config.hardware, "hardware")
    (replace(hardware, devices=1) if place.own_gpu else hardware).check_present()
    with show_messages(), join_ranks(place, hardware.device) as ranks:
        with recorded_messages() as messages:
            experiment = _experiment(config, hardware, context, ranks, plan)
        experiment = replace(experiment, messages=messages)
        if not isinstance(experiment.hardware, CerebrasHardware):
            return run.train(experiment, ranks, trainer.fit, trainer.measure_throughput)
        # Only here, as these import the runtime, which most environments lack.
        from seglab.config.cerebras import build_cluster_config
        from seglab.training.cerebras import loop

        return loop.train(experiment, ranks, build_cluster_config(experiment.hardware))
