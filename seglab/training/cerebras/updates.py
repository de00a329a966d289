"""seglab's optimisers and schedules, in the runtime's terms: their state lives in its graph."""

from __future__ import annotations

import math

import cerebras.pytorch as cstorch
import torch
from torch import Tensor, nn

from seglab.errors import ConfigError
from seglab.training.optimizers import SGD, Adam, AdamW, Optimizer
from seglab.training.settings import in_steps


def create_optimizer(options: Optimizer, model: nn.Module) -> cstorch.optim.Optimizer:
    """The runtime's counterpart of a shipped optimiser, over the same parameter groups."""
    groups = options.parameter_groups(model)
    if type(options) is SGD:
        return cstorch.optim.SGD(groups, options.lr, options.momentum, nesterov=options.nesterov)
    if type(options) is AdamW:
        return cstorch.optim.AdamW(groups, options.lr, options.betas, options.eps)
    if type(options) is Adam:
        for group in groups:  # The runtime's Adam drops a group's decay under its usual name.
            group["l2_regularization_rate"] = group.pop("weight_decay")
        return cstorch.optim.Adam(groups, options.lr, options.betas, options.eps)
    raise ConfigError(
        "optimizer: Cerebras has no counterpart of this one. Use optimizer=adamw, adam or sgd."
    )


class Schedule(cstorch.optim.lr_scheduler.LRScheduler):
    """`Optimizer.lr_factor` as tensor operations, since one traced step serves the whole run."""

    def __init__(
        self, optimizer: cstorch.optim.Optimizer, options: Optimizer, step: int, steps: int
    ) -> None:
        self.options = options
        self.peaks = [group["lr"] for group in optimizer.param_groups]
        super().__init__(optimizer, total_iters=steps, last_epoch=step - 1)

    def get(self) -> list[Tensor]:
        """The rate of each parameter group."""
        factor = self._get_closed_form()
        return [peak * factor for peak in self.peaks]

    def _get_closed_form(self) -> Tensor:
        step = self.last_epoch.float()
        warmup = in_steps(self.options.warmup, self.total_iters)
        progress = ((step - warmup) / max(self.total_iters - warmup, 1)).clamp(0, 1)
        return torch.where(step < warmup, (step + 1) / (warmup + 1), self._decay(step, progress))

    def _decay(self, step: Tensor, progress: Tensor) -> Tensor:
        options = self.options
        if options.schedule == "polynomial":
            return (1 - progress) ** options.power
        if options.schedule == "cosine":
            return (1 + torch.cos(math.pi * progress)) / 2
        factor = torch.ones_like(step)
        for mark in options.milestones:
            passed = step >= in_steps(mark, self.total_iters)
            factor = torch.where(passed, factor * options.gamma, factor)
        return factor
