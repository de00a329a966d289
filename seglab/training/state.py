"""The state of the task and the Trainer that a run needs to resume exactly."""

from __future__ import annotations

import io
import logging
import pickle
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from seglab.tasks.base import Task

log = logging.getLogger(__name__)


def task_state(task: Task) -> dict[str, Any]:
    """Return the task's tensors, other than the weights to evaluate, which are stored apart."""
    own = {k: x for k, x in task.state_dict().items() if not k.startswith(("model.", "average."))}
    return {
        "trained_weights": None if task.average is None else dict(task.model.state_dict()),
        "task_weights": own,
        "class_weights": own["criterion.weights"],
    }


def trainer_state(trainer: Any) -> dict[str, Any]:
    """Collect the state needed to resume: the optimiser, schedulers, callbacks and so on."""
    hooked: dict[str, Any] = {}
    trainer.lightning_module.on_save_checkpoint(hooked)
    states = {callback.state_key: callback.state_dict() for callback in trainer.callbacks}
    schedulers = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
    return task_state(trainer.lightning_module) | {
        "optimizer": trainer.optimizers[0].state_dict(),
        "schedulers": [_plain("The scheduler", state) for state in schedulers],
        "precision": trainer.precision_plugin.state_dict(),
        "callbacks": {key: _plain(key, state) for key, state in states.items() if state},
        "task": _plain("The task", hooked),
    }


def restore_trainer(trainer: Any, state: dict[str, Any]) -> None:
    """Load the state from `trainer_state`. The trainer must already have its optimiser."""
    optimizer = trainer.optimizers[0]
    fresh = [dict(group) for group in optimizer.param_groups]
    optimizer.load_state_dict(state["optimizer"])
    for group, initial in zip(optimizer.param_groups, fresh, strict=True):
        if group.get("fused") is False:  # The gradient scaler must then unscale for it.
            optimizer._step_supports_amp_scaling = False
        if "schedulers" not in state:  # Format 1 set the learning rate before each step, not after.
            group.update(lr=initial["lr"], initial_lr=initial["initial_lr"])
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    for scheduler, saved in zip(schedulers, state.get("schedulers", ()), strict=False):
        if saved:
            scheduler.load_state_dict(saved)
    if state["precision"]:  # Empty if the run began on hardware with no gradient scaler.
        trainer.precision_plugin.load_state_dict(state["precision"])
    for callback in trainer.callbacks:
        if saved := state.get("callbacks", {}).get(callback.state_key):
            callback.load_state_dict(saved)
    if state.get("task"):
        trainer.lightning_module.on_load_checkpoint(state["task"])


def _plain(owner: str, state: dict[str, Any]) -> dict[str, Any]:
    """Return `state` if it can be loaded with `weights_only=True`. Else warn and return {}."""
    try:
        torch.save(tree_map_only(np.generic, np.generic.item, state), file := io.BytesIO())
        return dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu"))
    except (pickle.PickleError, TypeError, AttributeError):
        log.warning(f"{owner}: its state is not saved. Use tensors, numbers, text, lists, dicts.")
        return {}
