"""Building a run's plan from the config."""

from __future__ import annotations

import dataclasses
import inspect
import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from omegaconf import DictConfig

from seglab.config.build import TARGET, build, construct, import_target, plain
from seglab.config.data import build_datamodule
from seglab.config.inference import build_windows
from seglab.config.models import build_model, try_model
from seglab.errors import ConfigError
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.cerebras.limits import check_settings
from seglab.training.folder import RunFolder, find_checkpoint
from seglab.training.launchers import slurm_name
from seglab.training.losses import Loss
from seglab.training.optimizers import Optimizer
from seglab.training.plan import Plan
from seglab.training.settings import Settings


def plan_run(config: DictConfig, command: Sequence[str] = ()) -> Plan:
    """Build and check everything about a run that needs no data."""
    resolved = plain(config)
    if resolved["steps"] is None and resolved["epochs"] is None:
        resolved["steps"] = resolved["dataset"]["suggested"]["steps"]
    data = build_datamodule(config)
    task = data.task
    if data.dataset.root is not None:  # So that the checkpoint finds its data from any folder.
        resolved["dataset"]["root"] = str(data.dataset.root.absolute())
    plan = Plan(
        config=resolved,
        settings=_settings(resolved),
        hardware=build(resolved["hardware"], "hardware"),
        make_model=partial(build_model, resolved["model"], task),
        loss=_built(Loss, resolved, "loss"),
        optimizer=_built(Optimizer, resolved, "optimizer"),
        logging=build(resolved["logger"], "logger"),
        windows=build_windows(config),
        command=tuple(command),
    )
    plan.loss.check(task)
    _check_init_from(plan.settings)
    if isinstance(plan.hardware, CerebrasHardware):
        check_settings(plan, data)
        # Recorded, so that a finished simulation never stands in for a run on the systems.
        resolved["hardware"]["mode"] = plan.hardware.chosen_mode
    try_model(json.dumps(resolved["model"]), task)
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


def _built(kind: type, config: dict[str, Any], key: str) -> Any:
    target = import_target(config[key].get(TARGET), key)
    if not (inspect.isclass(target) and issubclass(target, kind)):
        raise ConfigError(
            f"{key}.{TARGET} must be a subclass of {kind.__module__}.{kind.__name__}."
        )
    return build(config[key], key)
