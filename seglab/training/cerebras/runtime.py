"""The Cerebras versions of the optimiser, LR schedule, training step and prediction step."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import cerebras.pytorch as cstorch
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from seglab.checkpoint.format import Checkpoint
from seglab.core.errors import ConfigError
from seglab.core.sample import Batch
from seglab.data.module import DataModule
from seglab.tasks.base import AVERAGE_WARMUP_STEPS, Task
from seglab.training.cerebras.batches import ValidationBatches, cerebras_loader
from seglab.training.cerebras.upsampling import RepeatedPixels
from seglab.training.experiment import Experiment
from seglab.training.optimizers import SGD, Adam, AdamW, Optimizer, held_steps
from seglab.training.settings import in_steps
from seglab.training.state import task_state


def create_optimizer(options: Optimizer, model: nn.Module) -> cstorch.optim.Optimizer:
    """Create the Cerebras equivalent of a built-in optimiser, with the same parameter groups."""
    groups = options.parameter_groups(model)
    if type(options) is SGD:
        return cstorch.optim.SGD(groups, options.lr, options.momentum, nesterov=options.nesterov)
    if type(options) is AdamW:
        return cstorch.optim.AdamW(groups, options.lr, options.betas, options.eps)
    if type(options) is Adam:
        for group in groups:  # The runtime's Adam ignores a group's `weight_decay` key.
            group["l2_regularization_rate"] = group.pop("weight_decay")
        return cstorch.optim.Adam(groups, options.lr, options.betas, options.eps)
    raise ConfigError("optimizer: Cerebras lacks this one. Use optimizer=adamw, adam or sgd.")


class Schedule(cstorch.optim.lr_scheduler.LRScheduler):
    """The learning rate schedule for Cerebras: `Optimizer.lr_factor` in tensor operations.

    Cerebras traces the training step once, so Python arithmetic would freeze the learning rate.
    """

    def __init__(
        self, optimizer: cstorch.optim.Optimizer, options: Optimizer, step: int, steps: int
    ) -> None:
        self.options = options
        self.peaks = [group["lr"] for group in optimizer.param_groups]
        super().__init__(optimizer, total_iters=steps, last_epoch=step - 1)

    def get(self) -> list[Tensor]:
        factor = self._get_closed_form()
        return [peak * factor for peak in self.peaks]

    def _get_closed_form(self) -> Tensor:
        options, step, steps = self.options, self.last_epoch.float(), self.total_iters
        warmup, factor = options.warmup_steps(steps), torch.ones_like(step)
        progress = ((step - warmup) / max(steps - warmup, 1)).clamp(0, 1)
        if options.schedule == "polynomial":
            factor = (1 - progress) ** options.power
        elif options.schedule == "cosine":
            factor = (1 + torch.cos(math.pi * progress)) / 2
        elif options.schedule == "hold":
            factor = ((steps - step) / max(steps - held_steps(steps), 1)).clamp(0, 1)
        for mark in options.milestones:
            factor = torch.where(step >= in_steps(mark, steps), factor * options.gamma, factor)
        return torch.where(step < warmup, (step + 1) / (warmup + 1), factor)


class Network(nn.Module):
    """The module that Cerebras compiles. It returns the loss in training, and logits in eval.

    Cerebras sets `device` on the module that it compiles, which a LightningModule does not allow.
    """

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, batch: Batch) -> Tensor:
        batch = batch if cstorch.use_cs() else {**batch, "image": batch["image"].float()}
        with RepeatedPixels(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"You are trying to `self.log\(\)`")
            if self.training:
                return self.task.training_step(batch, 0)
            return self.task.scored_model(batch["image"]).float()  # cbfloat16 cannot be read back.


class Runtime:
    """Runs the compiled model and optimiser on Cerebras, resuming from checkpoint `last` if any."""

    def __init__(self, experiment: Experiment, task: Task, last: Checkpoint | None = None) -> None:
        self._options = options = experiment.optimizer
        self._backend, self._dtype = cstorch.backend(), experiment.hardware.compute_dtype
        self._task, self._network, steps = task, Network(task), task.parts.steps
        resume = last and last.resume
        self._compiled = cstorch.compile(self._network, self._backend)
        self._optimizer = create_optimizer(options, task)
        if resume:
            fresh = self._optimizer.state_dict()
            self._optimizer.load_state_dict({**fresh, "state": resume["optimizer"]})
        self._schedule = Schedule(self._optimizer, options, last.step if last else 0, steps)
        self._scaler = None  # The runtime's gradient scaler fails on its CPU backend.
        if self._backend.is_csx:  # Only bfloat16 has enough range to need no loss scaling.
            scale = 1.0 if cstorch.amp.get_half_dtype_str() == "bfloat16" else "dynamic"
            self._scaler = cstorch.amp.GradScaler(loss_scale=scale)
            self._scaler.load_state_dict(resume["loss_scale"] if resume else {})

    def training_step(self) -> Callable[[Batch], Tensor]:
        """Return the traced training step. Read its loss only in a `cstorch.step_closure`."""
        self._network.train()
        return cstorch.trace(self._training_step)

    def predict(self, data: DataModule, batches: int, receive: Callable[[Batch], None]) -> None:
        """Call `receive` with each val batch's `logits`, and the `index` or `label` of its rows."""

        @cstorch.trace
        @torch.no_grad()
        def step(batch: Batch) -> Batch:
            identifiers = {key: tensor for key, tensor in batch.items() if key != "image"}
            return {"logits": self._compiled(batch), **identifiers}

        self._network.eval()
        loader = cerebras_loader(ValidationBatches, data)
        for batch in cstorch.utils.data.DataExecutor(loader, num_steps=batches):
            cstorch.step_closure(receive)(step(batch))

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """In a `cstorch.checkpoint_closure`, return the weights to evaluate and to resume with."""
        resume: dict[str, Any] = task_state(self._task) | {
            "optimizer": self._optimizer.state_dict()["state"],
            "loss_scale": self._scaler.state_dict() if self._scaler else {},
        }
        both = dict(self._task.scored_model.state_dict()), resume
        # `detach` materialises a deferred tensor.
        return tree_map_only(Tensor, lambda tensor: self._backend.to_cpu(tensor).detach(), both)

    def _training_step(self, batch: Batch) -> Tensor:
        is_mixed = self._backend.is_cpu and self._dtype == torch.bfloat16
        with cstorch.amp.autocast(torch.bfloat16) if is_mixed else nullcontext():
            loss = self._compiled(batch)
        clip_norm = self._options.clip_norm
        if self._scaler is not None:
            cstorch.amp.optimizer_step(loss, self._optimizer, self._scaler, clip_norm)
        else:
            loss.backward()
            if clip_norm is not None:
                nn.utils.clip_grad_norm_(self._task.parameters(), clip_norm)
            self._optimizer.step()
            self._optimizer.zero_grad()
        self._update_average()
        self._schedule.step()
        return loss

    @torch.no_grad()
    def _update_average(self) -> None:
        """Update the weights' EMA in a form that Cerebras can trace: tensors only, no `lerp_`."""
        task, decay = self._task, self._options.ema_decay
        if task.average is None or decay is None:
            return
        step = self._schedule.last_epoch.float()
        share = 1 - (step / (step + AVERAGE_WARMUP_STEPS)).clamp(max=decay)
        values = task.model.state_dict(keep_vars=True)
        for name, mean in task.average.state_dict(keep_vars=True).items():
            mean.add_((values[name] - mean) * (share if mean.is_floating_point() else 1))
