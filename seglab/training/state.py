"""Saving and restoring the task and Trainer state that a run needs to resume exactly."""

from __future__ import annotations

import io
import logging
import pickle
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils._pytree import tree_map_only

from seglab.checkpoint.format import Checkpoint, weights_of
from seglab.tasks.base import Task

log = logging.getLogger(__name__)


def restore_weights(task: Task, last: Checkpoint) -> None:
    """Load a checkpoint into a new task: model weights, EMA weights and loss parameters."""
    assert last.resume is not None
    task.model.load_state_dict(last.resume["trained_weights"] or last.weights)
    task.scored_model.load_state_dict(last.weights)
    task.load_state_dict(last.resume.get("task_weights", {}), strict=False)


def task_weights(task: Task) -> dict[str, Any]:
    """Return the task's tensors that are not part of the model, such as those of its loss."""
    return {k: x for k, x in task.state_dict().items() if not k.startswith(("model.", "average."))}


def trainer_state(trainer: pl.Trainer) -> dict[str, Any]:
    """Collect the state needed to resume: the optimiser, schedulers, callbacks and so on.

    The step number and the weights used for evaluation are left out, as the checkpoint stores them
    separately.
    """
    task: Any = trainer.lightning_module
    hooked: dict[str, Any] = {}
    task.on_save_checkpoint(hooked)
    states = {callback.state_key: callback.state_dict() for callback in trainer.callbacks}  # type: ignore[attr-defined]
    return {
        "trained_weights": None if task.average is None else weights_of(task.model),
        "task_weights": task_weights(task),
        "class_weights": task.criterion.weights.cpu(),
        "optimizer": trainer.optimizers[0].state_dict(),
        "schedulers": [
            _plain("The scheduler", c.scheduler.state_dict()) for c in trainer.lr_scheduler_configs
        ],
        "precision": trainer.precision_plugin.state_dict(),
        "callbacks": {key: _plain(key, state) for key, state in states.items() if state},
        "task": _plain("The task", hooked),
    }


def restore_trainer(trainer: pl.Trainer, last: Checkpoint) -> None:
    """Load the state from `trainer_state`. The trainer must already have its optimiser."""
    assert last.resume is not None
    state, optimizer = last.resume, trainer.optimizers[0]
    fresh = [dict(group) for group in optimizer.param_groups]
    optimizer.load_state_dict(state["optimizer"])
    if any(group.get("fused") is False for group in optimizer.param_groups):
        # The saved optimiser was not fused, so the gradient scaler must unscale for it.
        optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
    if "schedulers" not in state:  # Format 1 set the learning rate before each step, not after.
        for group, initial in zip(optimizer.param_groups, fresh, strict=True):
            group.update(lr=initial["lr"], initial_lr=initial["initial_lr"])
    for config, saved in zip(
        trainer.lr_scheduler_configs, state.get("schedulers", ()), strict=False
    ):
        if saved:
            config.scheduler.load_state_dict(saved)
    if state["precision"]:  # Empty if the run began on hardware with no scaler.
        trainer.precision_plugin.load_state_dict(state["precision"])
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if saved := state.get("callbacks", {}).get(callback.state_key):
            callback.load_state_dict(saved)
    if state.get("task"):
        trainer.lightning_module.on_load_checkpoint(state["task"])


def _plain(owner: str, state: dict[str, Any]) -> dict[str, Any]:
    """Return `state` if it can be loaded with `weights_only=True`. Else warn and return {}."""
    state = tree_map_only(np.generic, lambda number: number.item(), state)
    try:
        torch.save(state, file := io.BytesIO())
        file.seek(0)
        return dict(torch.load(file, weights_only=True, map_location="cpu"))
    except (pickle.PickleError, TypeError, AttributeError):
        log.warning(
            "%s: its state is not saved. Use tensors, numbers, text, lists and dicts.", owner
        )
        return {}
