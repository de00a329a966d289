"""Training: in this process, or in one for each device."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from seglab.auto.choices import Choice
from seglab.config.auto import with_choices
from seglab.config.build import build, plain
from seglab.config.compose import compose
from seglab.config.experiment import build_experiment
from seglab.invocation import Invocation
from seglab.metrics.result import Result
from seglab.terminal import show_messages
from seglab.training import run, trainer
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.hardware import Hardware
from seglab.training.launchers import Place, launched_place
from seglab.training.ranks import join_ranks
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
    # The Cerebras runtime allows a process one backend ever, so each run needs a new process.
    place = None if isinstance(hardware, CerebrasHardware) else launched_place(hardware)
    if place is not None:
        return _train_rank(config, invocation, place, hardware if place.count == 1 else None)
    # Built here first, so that a fault is told once and the data is surveyed once.
    choices = build_experiment(config, hardware, invocation, choose=True).choices
    hardware.check_present()
    settled = OmegaConf.create(plain(with_choices(config, choices)))
    work = partial(_train_rank, settled, invocation, chosen=choices)
    return spawn_ranks(work, hardware.devices)


def _train_rank(
    config: DictConfig,
    invocation: Invocation,
    place: Place,
    hardware: Hardware | None = None,
    chosen: Sequence[Choice] = (),
) -> Result:
    if place.count > 1:
        config = copy.deepcopy(config)
        config.hardware.update(devices=place.devices, nodes=place.nodes)
    experiment = build_experiment(config, hardware, invocation, choose=True)
    experiment = replace(experiment, choices=chosen or experiment.choices)
    experiment.hardware.check_present()
    with show_messages(), join_ranks(place, experiment.hardware.device) as ranks:
        if not isinstance(experiment.hardware, CerebrasHardware):
            return run.train(experiment, ranks, trainer.fit, trainer.rehearse)
        # Only here, as these import the runtime, which most environments lack.
        from seglab.config.cerebras import build_cluster_config
        from seglab.training.cerebras import loop

        return loop.train(experiment, ranks, build_cluster_config(experiment.hardware))
