"""Train and validate a model."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from omegaconf import DictConfig, OmegaConf

from seglab.cli.hydra_app import command_line
from seglab.config.cerebras import train_on_cerebras
from seglab.config.data import build_datamodule
from seglab.config.experiment import plan_run
from seglab.inspection.precheck import precheck
from seglab.terminal import show_messages
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.launchers import Place, launched_place
from seglab.training.ranks import join_ranks
from seglab.training.run import train
from seglab.training.spawning import spawn_ranks


def run(config: DictConfig) -> float:
    """Train as the config says, and return the score of the result."""
    plan = plan_run(config)
    work = partial(_run_rank, OmegaConf.create(plan.config), command_line())
    # The Cerebras runtime allows a process one backend ever, so each run needs a new process.
    place = None if isinstance(plan.hardware, CerebrasHardware) else launched_place(plan.hardware)
    if place is not None:
        return work(place)
    plan.hardware.check_present()
    return spawn_ranks(work, plan.hardware.devices)


def _run_rank(config: DictConfig, command: Sequence[str], place: Place) -> float:
    from seglab.training.trainer import fit

    if place.count > 1:
        config.hardware.update(devices=place.devices, nodes=place.nodes)
    plan = plan_run(config, command)
    plan.hardware.check_present()
    with show_messages(), join_ranks(place, plan.hardware.device) as ranks:
        if isinstance(plan.hardware, CerebrasHardware):
            return train_on_cerebras(plan, build_datamodule(config), ranks, precheck)
        return train(plan, build_datamodule(config), ranks, fit, precheck)
