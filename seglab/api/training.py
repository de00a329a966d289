"""Training: in this process, or in one for each device."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from seglab.config.build import build, plain
from seglab.config.compose import compose
from seglab.config.experiment import build_experiment
from seglab.metrics.result import Result
from seglab.run_folder import typed_values
from seglab.terminal import show_messages
from seglab.training import run, trainer
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.hardware import Hardware
from seglab.training.launchers import Place, launched_place
from seglab.training.ranks import join_ranks
from seglab.training.spawning import spawn_ranks


def train(*overrides: str, config_dir: str | Path | None = None) -> Result:
    """Do what `seglab train OVERRIDES` does. `config_dir` is the `-cd` folder."""
    config = compose(*overrides, config_dir=config_dir)
    folder = [] if config_dir is None else ["-cd", str(config_dir)]
    with show_messages():
        return train_config(config, ["seglab", "train", *folder, *overrides])


def train_config(
    config: DictConfig, command: Sequence[str] = (), typed: Mapping[str, str] | None = None
) -> Result:
    """Train as a config says. `command` would start it again, and has its overrides, or `typed`."""
    if config.trainer.get("fast_dev_run"):
        return _try_quickly(config)
    return _launch(config, command, typed_values(command) if typed is None else typed)


def _try_quickly(config: DictConfig) -> Result:
    """A few steps and val batches, in a folder that is then removed."""
    config, steps = copy.deepcopy(config), int(config.trainer.fast_dev_run)
    with tempfile.TemporaryDirectory(prefix="seglab-") as folder:
        config.update(
            output_dir=folder, name="fast_dev_run", steps=steps, epochs=None, accumulate=1
        )
        return _launch(config, (), {})


def _launch(config: DictConfig, command: Sequence[str], typed: Mapping[str, str]) -> Result:
    hardware = build(config.hardware, "hardware")
    # The Cerebras runtime allows a process one backend ever, so each run needs a new process.
    place = None if isinstance(hardware, CerebrasHardware) else launched_place(hardware)
    if place is not None:
        return _train_rank(config, command, typed, place, hardware if place.count == 1 else None)
    build_experiment(config, hardware, command, typed)  # So that a fault is told once, and now.
    hardware.check_present()
    work = partial(_train_rank, OmegaConf.create(plain(config)), command, typed)
    return spawn_ranks(work, hardware.devices)


def _train_rank(
    config: DictConfig,
    command: Sequence[str],
    typed: Mapping[str, str],
    place: Place,
    hardware: Hardware | None = None,
) -> Result:
    if place.count > 1:
        config = copy.deepcopy(config)
        config.hardware.update(devices=place.devices, nodes=place.nodes)
    experiment = build_experiment(config, hardware, command, typed)
    experiment.hardware.check_present()
    with show_messages(), join_ranks(place, experiment.hardware.device) as ranks:
        if not isinstance(experiment.hardware, CerebrasHardware):
            return run.train(experiment, ranks, trainer.fit)
        # Only here, as these import the runtime, which most environments lack.
        from seglab.config.cerebras import build_cluster_config
        from seglab.training.cerebras import loop

        return loop.train(experiment, ranks, build_cluster_config(experiment.hardware))
