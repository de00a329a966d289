"""The `trainer`, `callbacks` and `logger` groups: what a Lightning user brings along."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger

from seglab.config.build import TARGET, build, convert
from seglab.core.errors import ConfigError, suggest
from seglab.tasks.base import Task
from seglab.training.loggers import Logging

OWNED_BY_SEGLAB = {
    "accelerator": "hardware=cpu or hardware=gpu",
    "devices": "hardware.devices",
    "strategy": "hardware.devices, which trains with DDP",
    "sync_batchnorm": "hardware.sync_batchnorm",
    "use_distributed_sampler": "loader.sampler",
    "num_nodes": "hardware.nodes",
    "precision": "hardware.mixed_precision",
    "plugins": "the hardware group",
    "max_steps": "steps",
    "limit_train_batches": "steps",
    "max_epochs": "epochs",
    "min_epochs": "trainer.min_steps",
    "reload_dataloaders_every_n_epochs": "loader.sampler",
    "accumulate_grad_batches": "accumulate",
    "gradient_clip_val": "optimizer.clip_norm",
    "gradient_clip_algorithm": "optimizer.clip_norm",
    "val_check_interval": "validate_every",
    "check_val_every_n_epoch": "validate_every",
    "enable_checkpointing": "checkpoint_every",
    "default_root_dir": "output_dir",
    "log_every_n_steps": "logger.every",
    "enable_progress_bar": "logger.progress_bar",
    "barebones": "logger=csv",
    "callbacks": f"+callbacks.NAME.{TARGET}",
}


def trainer_arguments(node: dict[str, Any]) -> dict[str, Any]:
    """The arguments for Lightning's Trainer that the user has set."""
    known = inspect.signature(pl.Trainer).parameters.keys() - OWNED_BY_SEGLAB.keys()
    for name in node:
        if name in OWNED_BY_SEGLAB:
            raise ConfigError(f"trainer.{name} is set by seglab. Use {OWNED_BY_SEGLAB[name]}.")
        if name not in known:
            raise ConfigError(f"trainer.{name} is not an option. {suggest(name, known)}")
    types = {"overfit_batches": int | float, "fast_dev_run": bool | int}
    given = {
        name: convert(value, types.get(name, Any), f"trainer.{name}")
        for name, value in node.items()
        if value is not None
    }
    for name in types:
        if given.get(name, 0) < 0:
            raise ConfigError(f"trainer.{name} must be 0 or more, not {given[name]}.")
    if given.get("overfit_batches"):
        given.setdefault("limit_val_batches", given["overfit_batches"])
    return given


def build_callbacks(node: dict[str, Any] | None, task: type[Task]) -> list[pl.Callback]:
    """Each named callback that is not null. A null `monitor` and `mode` are the task's."""
    callbacks = []
    for name, options in (node or {}).items():
        if options is None:
            continue
        if isinstance(options, dict) and options.get("monitor", "") is None:
            options = {**options, "monitor": task.monitor}
        if isinstance(options, dict) and options.get("mode", "") is None:
            options = {
                **options,
                "mode": "min" if "loss" in options.get("monitor", "") else task.mode,
            }
        callbacks.append(build(options, f"callbacks.{name}"))
        if not isinstance(callbacks[-1], pl.Callback):
            raise ConfigError(f"callbacks.{name} must be a subclass of pytorch_lightning.Callback.")
    return callbacks


def build_logging(node: dict[str, Any], trainers: Any) -> Logging:
    """The group's options, with any of Lightning's loggers that it or `trainer.logger` names."""
    built = build(node, "logger")
    logging = Logging(external=built) if isinstance(built, Logger) else built
    if not isinstance(logging, Logging):
        raise ConfigError(f"logger.{TARGET} must be one of Lightning's loggers.")
    if isinstance(trainers, bool):
        raise ConfigError("trainer.logger takes a logger's _target_. For fewer files: logger=csv.")
    return replace(logging, external=[*logging.loggers, *Logging(external=trainers).loggers])
