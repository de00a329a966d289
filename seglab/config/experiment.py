"""Building each part of a run from the config, once."""

from __future__ import annotations

import copy
import dataclasses
import json
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from pytorch_lightning.callbacks import EarlyStopping

from seglab.autotune.choices import Choice
from seglab.checkpoint.run_folder import RunFolder, find_checkpoint
from seglab.config.auto import choose_settings, with_choices
from seglab.config.build import TARGET, build, construct, import_target, plain
from seglab.config.data import build_datamodule, with_new_settings
from seglab.config.inference import build_windows, task_type
from seglab.config.lightning import build_callbacks, build_logging, trainer_arguments
from seglab.config.losses import build_loss
from seglab.config.models import build_model, try_model
from seglab.config.optimizers import build_optimizer
from seglab.config.pixels import KEPT_BY_A_RUN, kept, with_measurements
from seglab.core import slurm
from seglab.core.command import CommandContext
from seglab.core.errors import ConfigError
from seglab.tasks.base import Parts, Task
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.cerebras.limits import check_settings
from seglab.training.experiment import Experiment
from seglab.training.hardware import Hardware
from seglab.training.resuming import as_begun
from seglab.training.settings import Settings, result_settings


def build_experiment(
    config: DictConfig,
    hardware: Hardware | None = None,
    context: CommandContext | None = None,
    choose: bool = False,
) -> Experiment:
    """Build and check a run's parts. Only to `choose` its unset settings is the data surveyed."""
    context = context or CommandContext()
    resolved = _resolved(config, context)
    name, folder = _place(resolved)
    if folder and (earlier := as_begun(folder, resolved, context.typed)):
        config = OmegaConf.create(earlier)
    elif folder and folder.has_begun:
        config = _with_pixels_as_begun(config, folder)
    hardware = hardware or build(config.hardware, "hardware")
    data = build_datamodule(config, hardware=hardware)
    choices: list[Choice] = []
    if folder and folder.has_begun:  # It keeps its choices, whatever the rules would say now.
        choices = [Choice(**choice) for choice in folder.read_record().get("choices", ())]
    elif choose:
        choices = choose_settings(config, lambda: data.splits, hardware, context)
    if choices:
        config = with_choices(config, choices)
        data = with_new_settings(data, config, hardware)
    resolved = _resolved(with_measurements(config, data.dataset), context)
    if data.dataset.root is not None:  # So that the checkpoint finds its data from any folder.
        resolved["dataset"]["root"] = str(data.dataset.root.absolute())
    has_masks, task = data.dataset.has_masks, _task_class(resolved["task"], data.task)
    callbacks = build_callbacks(resolved["callbacks"], task)
    if resolved["select"] is None:
        stops_early = any(isinstance(callback, EarlyStopping) for callback in callbacks)
        resolved["select"] = "best" if stops_early else "last"
    arguments = trainer_arguments(resolved["trainer"])
    experiment = Experiment(
        config=resolved,
        settings=_settings({**resolved, "name": name}),
        hardware=hardware,
        data=data,
        make_model=partial(build_model, resolved["model"], has_masks),
        make_task=partial(_build_task, resolved["task"]),
        loss=build_loss(resolved["loss"]),
        optimizer=build_optimizer(resolved["optimizer"]),
        logging=build_logging(resolved["logger"], arguments.pop("logger", None)),
        callbacks=callbacks,
        trainer_arguments=arguments,
        windows=build_windows(config, data.pipelines),
        context=context,
        choices=choices,
    )
    experiment.loss.check(has_masks)
    # It decides the number of logits, which a checkpoint must know without the loss's code.
    resolved["loss"]["mask_format"] = experiment.loss.mask_format
    # A run that has begun no longer needs the file.
    if experiment.settings.init_from is not None and not (folder and folder.has_begun):
        find_checkpoint(experiment.settings.init_from)
    if isinstance(hardware, CerebrasHardware):
        check_settings(experiment)
        # Recorded, so that a finished simulation never stands in for a run on the systems.
        resolved["hardware"]["mode"] = hardware.chosen_mode
    size = experiment.windows.size if experiment.windows else data.pipelines.eval.output_size
    try_model(json.dumps(resolved["model"]), has_masks, size)
    return experiment


def _place(config: dict[str, Any]) -> tuple[str | None, RunFolder | None]:
    """The run's name and folder, unless it is to be named by the time."""
    output_dir, name = Path(str(config["output_dir"])).expanduser(), config["name"]
    request = [result_settings(config), config["dataset"].get("root")]
    name = slurm.folder_name(output_dir, request) if name is None else str(name)
    return name, RunFolder(output_dir / name, name) if name else None


def _resolved(config: DictConfig, context: CommandContext) -> dict[str, Any]:
    """The config in plain values, with the run's length given in one way."""
    resolved = plain(config)
    if resolved["minutes"] is not None:
        # Typed, it replaces a recipe's length. In a run's config.yaml, steps are what it came to.
        others = [key for key in ("steps", "epochs") if key not in context.typed]
        if "minutes" in context.typed:
            resolved |= dict.fromkeys(others)
        elif resolved["steps"] is not None or resolved["epochs"] is not None:
            resolved["minutes"] = None
    elif resolved["steps"] is None and resolved["epochs"] is None:
        resolved["steps"] = resolved["dataset"]["suggested"]["steps"]
    return resolved


def _with_pixels_as_begun(config: DictConfig, folder: RunFolder) -> DictConfig:
    """A run keeps what it measured, though files may have been mended since."""
    typed, config = folder.first_overrides(), copy.deepcopy(config)
    keys = [key for key in KEPT_BY_A_RUN if f"dataset.{key}" not in typed]
    config.dataset.update(kept(config.dataset, folder.read_config()["dataset"], keys))
    return config


def _settings(config: dict[str, Any]) -> Settings:
    options = {field.name: config[field.name] for field in dataclasses.fields(Settings)}
    try:
        return construct(Settings, options, "")
    except ConfigError as error:
        raise ConfigError(str(error).removeprefix(".")) from None


def _task_class(node: dict[str, Any], name: str) -> type[Task]:
    wanted, given = task_type(name), import_target(str(node.get(TARGET)), "task")
    if not (isinstance(given, type) and issubclass(given, wanted)):
        raise ConfigError(
            f"task.{TARGET}: this data set is for {name}, so the task must be "
            f"{wanted.__module__}.{wanted.__name__} or a subclass of it."
        )
    return given


def _build_task(node: dict[str, Any], parts: Parts) -> Task:
    return build(node, "task", parts=parts)
