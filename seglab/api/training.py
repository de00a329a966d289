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

from seglab.auto.choices import Choice
from seglab.config.auto import with_choices
from seglab.config.build import build, plain
from seglab.config.compose import compose
from seglab.config.experiment import build_experiment
from seglab.invocation import Invocation
from seglab.metrics.result import Result
from seglab.terminal import overheard, show_messages
from seglab.training import run, trainer
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.experiment import Experiment
from seglab.training.hardware import Hardware
from seglab.training.launchers import Place, launched_place
from seglab.training.ranks import Ranks, join_ranks
from seglab.training.spawning import spawn_ranks


def train(*overrides: str, config_dir: str | Path | None = None) -> Result:
    """Do what `seglab train OVERRIDES` does. `config_dir` is the `-cd` folder."""
    folder = [] if config_dir is None else ["-cd", str(config_dir)]
    invocation = Invocation.of(["seglab", "train", *folder, *overrides])
    with show_messages():
        return train_config(compose(*overrides, config_dir=config_dir), invocation)


def train_config(config: DictConfig, invocation: Invocation) -> Result:
    """Train as a config says."""
    if config.trainer.get("fast_dev_run"):
        return _try_quickly(config, Invocation(typed=invocation.typed))
    return _launch(config, invocation)


def _try_quickly(config: DictConfig, invocation: Invocation) -> Result:
    """A few steps and val batches, in a folder that is then removed."""
    config, steps = copy.deepcopy(config), int(config.trainer.fast_dev_run)
    with tempfile.TemporaryDirectory(prefix="seglab-") as folder:
        config.update(output_dir=folder, name="fast_dev_run", accumulate=1)
        config.update(steps=steps, epochs=None, minutes=None)
        return _launch(config, invocation)


def _launch(config: DictConfig, invocation: Invocation) -> Result:
    hardware = build(config.hardware, "hardware")
    hardware.warn_of_unused_gpu()
    # The Cerebras runtime allows a process one backend ever, so each run needs a new process.
    place = None if isinstance(hardware, CerebrasHardware) else launched_place(hardware)
    if place is not None:
        return _train_rank(config, invocation, place)
    # Built here first, so that a fault is told once and the data is surveyed once.
    experiment = build_experiment(config, hardware, invocation, choose=True)
    hardware.check_present()
    experiment.data.dataset.folder()
    plan = _Plan.of(experiment)
    settled = OmegaConf.create(plain(plan.applied_to(config)))
    return spawn_ranks(partial(_train_rank, settled, invocation, plan=plan), hardware.devices)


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
    config: DictConfig, hardware: Hardware, invocation: Invocation, ranks: Ranks, plan: _Plan | None
) -> Experiment:
    if plan is None and ranks.leads:
        experiment = build_experiment(config, hardware, invocation, choose=True)
        ranks.share(_Plan.of(experiment))
        return experiment
    plan = plan or ranks.share(_Plan(None, ()))
    experiment = build_experiment(plan.applied_to(config), hardware, invocation)
    return replace(experiment, choices=plan.choices)


def _train_rank(
    config: DictConfig, invocation: Invocation, place: Place, plan: _Plan | None = None
) -> Result:
    if place.count > 1:
        config = copy.deepcopy(config)
        config.hardware.update(devices=place.devices, nodes=place.nodes)
    hardware = build(config.hardware, "hardware")
    (replace(hardware, devices=1) if place.own_gpu else hardware).check_present()
    with show_messages(), join_ranks(place, hardware.device) as ranks:
        with overheard() as messages:
            experiment = _experiment(config, hardware, invocation, ranks, plan)
        experiment = replace(experiment, messages=messages)
        if not isinstance(experiment.hardware, CerebrasHardware):
            return run.train(experiment, ranks, trainer.fit, trainer.rehearse)
        # Only here, as these import the runtime, which most environments lack.
        from seglab.config.cerebras import build_cluster_config
        from seglab.training.cerebras import loop

        return loop.train(experiment, ranks, build_cluster_config(experiment.hardware))
