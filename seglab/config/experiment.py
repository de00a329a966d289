"""Building a run's plan from the config."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from omegaconf import DictConfig

from seglab.config.build import build, construct, plain
from seglab.config.data import build_datamodule
from seglab.config.inference import build_windows
from seglab.config.losses import build_loss
from seglab.config.models import build_model, try_model
from seglab.config.optimizers import build_optimizer
from seglab.errors import ConfigError
from seglab.run_folder import RunFolder, find_checkpoint
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.cerebras.limits import check_settings
from seglab.training.experiment import Experiment
from seglab.training.launchers import slurm_name
from seglab.training.settings import Settings


def plan_run(config: DictConfig, command: Sequence[str] = ()) -> Experiment:
    """Build and check everything about a run that needs no data."""
    resolved = plain(config)
    if resolved["steps"] is None and resolved["epochs"] is None:
        resolved["steps"] = resolved["dataset"]["suggested"]["steps"]
    data = build_datamodule(config)
    has_masks = data.dataset.has_masks
    if data.dataset.root is not None:  # So that the checkpoint finds its data from any folder.
        resolved["dataset"]["root"] = str(data.dataset.root.absolute())
    plan = Experiment(
        config=resolved,
        settings=_settings(resolved),
        hardware=build(resolved["hardware"], "hardware"),
        make_model=partial(build_model, resolved["model"], has_masks),
        loss=build_loss(resolved["loss"]),
        optimizer=build_optimizer(resolved["optimizer"]),
        logging=build(resolved["logger"], "logger"),
        windows=build_windows(config, data.recipe),
        command=tuple(command),
    )
    plan.loss.check(has_masks)
    _check_init_from(plan.settings)
    if isinstance(plan.hardware, CerebrasHardware):
        check_settings(plan, data)
        # Recorded, so that a finished simulation never stands in for a run on the systems.
        resolved["hardware"]["mode"] = plan.hardware.chosen_mode
    try_model(json.dumps(resolved["model"]), has_masks)
    return plan


def _settings(config: dict[str, Any]) -> Settings:
    options = {field.name: config[field.name] for field in dataclasses.fields(Settings)}
    if options["name"] is None:
        options["name"] = slurm_name(config)
    try:
        return construct(Settings, options, "")
    except ConfigError as error:
        raise ConfigError(str(error).removeprefix(".")) from None


def _check_init_from(settings: Settings) -> None:
    """A run that has begun no longer needs the file."""
    name = settings.name
    folder = None if name is None else RunFolder(settings.output_dir / name, name)
    if settings.init_from is not None and not (folder and folder.has_begun):
        find_checkpoint(settings.init_from)
