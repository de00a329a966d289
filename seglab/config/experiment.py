"""Validating a training config, and building the `Experiment` that it describes."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from omegaconf import DictConfig, OmegaConf
from pytorch_lightning.loggers import Logger
from torch import nn

from seglab.autotune.choices import Choice
from seglab.checkpoint.run_folder import RunFolder, find_checkpoint
from seglab.config.build import TARGET, build, construct, construct_from_root, convert, split_target
from seglab.config.cerebras import validate_for_cerebras
from seglab.config.data import build_datamodule, loading_arguments
from seglab.config.datasets import LEARNED_OPTIONS, pixel_options, with_pixel_options
from seglab.config.inference import build_windows, task_type
from seglab.config.losses import build_loss
from seglab.config.models import build_model, validate_model
from seglab.config.pipelines import validate_pipelines
from seglab.config.precedence import resolve, user_settings
from seglab.core import slurm
from seglab.core.command import CommandContext
from seglab.core.errors import ConfigError, suggest
from seglab.core.sample import Size
from seglab.core.value_ranges import Range
from seglab.data.module import DataModule
from seglab.sources.base import DataSet
from seglab.tasks.base import Task
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.experiment import Experiment, TrainingOptions
from seglab.training.hardware import Hardware
from seglab.training.loggers import Logging
from seglab.training.optimizers import Optimizer, TorchOptimizer
from seglab.training.resuming import format_1_config
from seglab.training.settings import Settings, result_settings

KEPT_ON_RESUME = ("exif_orientation", "window_above", "order", "unlabelled", "keep_empty")
"""The dataset options, besides LEARNED_OPTIONS, that keep their saved value in a resumed run."""
SET_BY_SEGLAB = {
    "hardware=cpu or hardware=gpu": ("accelerator", "plugins"),
    "hardware.devices and hardware.nodes, for DDP": ("devices", "num_nodes", "strategy"),
    "hardware.sync_batchnorm": ("sync_batchnorm",),
    "hardware.mixed_precision": ("precision",),
    "loader.sampler": ("use_distributed_sampler", "reload_dataloaders_every_n_epochs"),
    "epochs or steps": ("max_steps", "max_epochs", "limit_train_batches"),
    "trainer.min_steps": ("min_epochs",),
    "accumulate": ("accumulate_grad_batches",),
    "optimizer.clip_norm": ("gradient_clip_val", "gradient_clip_algorithm"),
    "validate_every": ("val_check_interval", "check_val_every_n_epoch"),
    "checkpoint_every": ("enable_checkpointing",),
    "output_dir": ("default_root_dir",),
    "the logger group": ("log_every_n_steps", "enable_progress_bar", "barebones"),
    f"+callbacks.NAME.{TARGET}": ("callbacks",),
}
"""The config keys to use instead of those arguments of Lightning's Trainer that seglab sets."""


def continue_run(
    config: DictConfig, context: CommandContext
) -> tuple[DictConfig, list[Choice] | None]:
    """If the config names a run that has already begun, restore the settings that it saved.

    Return the config and the saved autotuned settings, which are None for a new run. Options that
    were measured from the images, such as `channels`, are restored too, since repaired files could
    now give other values. Under SLURM, an unnamed run is first given a name.
    """
    resolved, config = resolve(config), copy.deepcopy(config)
    output_dir = Path(str(resolved["output_dir"])).expanduser()
    if resolved["name"] is None:
        request = [result_settings(resolved), resolved["dataset"].get("root")]
        config.name = resolved["name"] = slurm.folder_name(output_dir, request)
    name = str(resolved["name"])
    if resolved["name"] is None or not (folder := RunFolder(output_dir / name, name)).has_begun:
        return config, None
    choices = [Choice(**choice) for choice in folder.read_record().get("choices", ())]
    if earlier := format_1_config(folder, resolved, context.overrides):
        return OmegaConf.create(earlier), choices
    saved, explicit = folder.read_config()["dataset"], folder.first_overrides()
    kept = [key for key in (*LEARNED_OPTIONS, *KEPT_ON_RESUME) if f"dataset.{key}" not in explicit]
    return with_pixel_options(config, {key: saved.get(key) for key in kept}), choices


def validate_config(
    config: DictConfig, dataset: DataSet, hardware: Hardware, resumed: bool = False
) -> Size | None:
    """Raise ConfigError for any mistake that can be found without reading the dataset.

    Return the height and width of the model's evaluation input, or None if not fixed or not known.
    """
    resolved, trial = resolve(config), validate_pipelines(config, dataset)
    loading = loading_arguments(config, hardware)
    options = _training_options(resolved, dataset)
    if options.settings.init_from is not None and not resumed:  # A resumed run has its weights.
        find_checkpoint(options.settings.init_from)
    if isinstance(hardware, CerebrasHardware):
        validate_for_cerebras(hardware, options, loading["options"], loading["batch_size"])
    if user_settings(config).owns("model"):
        validate_model(resolved["model"], dataset.task_kind)
    if trial is None:
        return None
    return windows.size if (windows := build_windows(config, trial)) else trial.eval.output_size


def build_experiment(
    config: DictConfig, hardware: Hardware | None = None, data: DataModule | None = None
) -> Experiment:
    """Build the data, loss, optimiser and model factory from a config, without autotuning."""
    hardware = hardware or build(config.hardware, "hardware")
    data = data or build_datamodule(config)
    config = with_pixel_options(config, pixel_options(data.dataset))
    resolved, windows = resolve(config), build_windows(config, data.pipelines)
    options = _training_options(resolved, data.dataset)
    # The saved config must work from another folder, and without importing the loss's code.
    resolved.pop("sweep", None)
    resolved["select"] = options.settings.select
    resolved["loss"]["mask_format"] = options.loss.mask_format
    if data.dataset.root is not None:
        resolved["dataset"]["root"] = str(data.dataset.root.absolute())
    if isinstance(hardware, CerebrasHardware):
        # The mode is recorded, so that a finished simulation never counts as a run on a cluster.
        resolved["hardware"]["mode"] = hardware.chosen_mode
    size = windows.size if windows else data.pipelines.eval.output_size
    make_model = partial(build_model, resolved["model"], data.dataset.task_kind, size=size or "any")
    return Experiment(
        **vars(options),
        config=resolved,
        hardware=hardware,
        data=data,
        make_model=make_model,
        make_task=lambda parts: build(resolved["task"], "task", parts=parts),
        windows=windows,
    )


def _training_options(config: dict[str, Any], dataset: DataSet) -> TrainingOptions:
    (task, _), wanted = split_target(config["task"], "task"), task_type(dataset.task)
    if not (isinstance(task, type) and issubclass(task, wanted)):
        raise ConfigError(
            f"task.{TARGET}: this dataset is for {dataset.task}, so the task must be "
            f"seglab.parts.{wanted.__name__} or a subclass of it."
        )
    callbacks = _build_callbacks(config["callbacks"], task)
    stops_early = any(isinstance(callback, pl.callbacks.EarlyStopping) for callback in callbacks)
    select = config["select"] or ("best" if stops_early else "last")
    arguments = _trainer_arguments(config["trainer"])
    task.check_loss(loss := build_loss(config["loss"]))
    return TrainingOptions(
        settings=construct_from_root(Settings, config | {"select": select}),
        task_type=task,
        loss=loss,
        optimizer=build_optimizer(config["optimizer"]),
        logging=_build_logging(config["logger"], arguments.pop("logger", None)),
        callbacks=callbacks,
        trainer_arguments=arguments,
    )


def build_optimizer(node: dict[str, Any]) -> Optimizer:
    """Build the optimiser settings from a config whose `_target_` is a seglab or PyTorch class."""
    target, options = split_target(node, "optimizer")
    if inspect.isclass(target) and issubclass(target, Optimizer):
        return construct(target, options, "optimizer")
    if inspect.isclass(target) and not issubclass(target, torch.optim.Optimizer):
        raise ConfigError(f"optimizer.{TARGET} must be a subclass of torch.optim.Optimizer.")
    names = [field.name for field in dataclasses.fields(Optimizer)]
    shared = {name: options.pop(name) for name in names if name in options}
    factory = partial(_create_optimizer, target, {**options, "lr": shared.get("lr")})
    optimizer = construct(TorchOptimizer, shared, "optimizer", factory=factory)
    # A trial on one layer finds a wrong option before any data is read.
    layer = nn.ParameterList([torch.zeros(2, 2), torch.zeros(2)])
    trial = dataclasses.replace(optimizer, layer_decay=None).create(layer)
    if optimizer.weight_decay and "weight_decay" not in trial.defaults:
        raise ConfigError(f"optimizer.weight_decay: {type(trial).__name__} has none. Set it to 0.")
    return optimizer


def _create_optimizer(target: Any, options: dict[str, Any], groups: Any) -> torch.optim.Optimizer:
    optimizer = construct(partial(target, groups), options, "optimizer")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(f"optimizer.{TARGET} must give a torch.optim.Optimizer.")
    return optimizer


def _trainer_arguments(node: dict[str, Any]) -> dict[str, Any]:
    """Validate the `trainer` config, and return it as arguments for Lightning's Trainer."""
    known = inspect.signature(pl.Trainer).parameters
    types, given = {"overfit_batches": int | float, "fast_dev_run": bool | int}, {}
    for name, value in node.items():
        if instead := next((key for key, names in SET_BY_SEGLAB.items() if name in names), None):
            raise ConfigError(f"trainer.{name} is set by seglab. Use {instead}.")
        if name not in known:
            raise ConfigError(f"trainer.{name} is not an option. {suggest(name, known)}")
        if value is not None:
            given[name] = convert(value, types.get(name, Any), f"trainer.{name}")
    for name in types:
        Range(0).check(f"trainer.{name}", given.get(name))
    if given.get("overfit_batches"):
        given.setdefault("limit_val_batches", given["overfit_batches"])
    return given


def _build_callbacks(node: dict[str, Any] | None, task: type[Task]) -> list[pl.Callback]:
    """Build the Lightning callbacks in the `callbacks` config, skipping entries that are null.

    A null `monitor` or `mode` defaults to the task's main metric and its direction (min or max).
    """
    callbacks = []
    for name, options in (node or {}).items():
        if options is None:
            continue
        if isinstance(options, dict) and options.get("monitor", "") is None:
            options = {**options, "monitor": task.monitor}
        if isinstance(options, dict) and options.get("mode", "") is None:
            mode = "min" if "loss" in options.get("monitor", "") else task.mode
            options = {**options, "mode": mode}
        callbacks.append(build(options, f"callbacks.{name}"))
        if not isinstance(callbacks[-1], pl.Callback):
            raise ConfigError(f"callbacks.{name} must be a subclass of pytorch_lightning.Callback.")
    return callbacks


def _build_logging(node: dict[str, Any], trainers: Any) -> Logging:
    """Build the logging options, with the loggers of both `logger` and `trainer.logger`."""
    built = build(node, "logger")
    logging = Logging(external=built) if isinstance(built, Logger) else built
    if not isinstance(logging, Logging):
        raise ConfigError(f"logger.{TARGET} must be one of Lightning's loggers.")
    if isinstance(trainers, bool):
        raise ConfigError("trainer.logger takes a logger's _target_. For fewer files: logger=csv.")
    external = [*logging.loggers, *Logging(external=trainers).loggers]
    return dataclasses.replace(logging, external=external)
