"""The optimisers and learning rate schedules.

The learning rate is a function of the step number alone, so resuming needs no scheduler state.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from seglab.core.errors import ConfigError
from seglab.models.devices import device_of
from seglab.models.parameter_groups import head_parameters, layers_below_head
from seglab.training.settings import in_steps

HELD_SHARE = 0.7
STEPS_A_WARMUP_STEP = 5


def held_steps(steps: int) -> int:
    """With `schedule=hold`, return the step at which the learning rate starts to decay."""
    return int(HELD_SHARE * steps)


@dataclass(frozen=True, kw_only=True)
class Optimizer(ABC):
    """The options that all optimisers share: learning rates, schedule, clipping and EMA.

    `lr` is the encoder's peak learning rate, and the head uses `head_lr_factor` times that.
    `layer_decay` multiplies the learning rate once for each block or stage below the head.
    docs/models.md explains the other keys.
    """

    lr: float
    weight_decay: float = 0.0
    head_lr_factor: float = 1.0
    layer_decay: float | None = None
    clip_norm: float | None = None
    ema_decay: float | None = None
    schedule: Literal["polynomial", "hold", "cosine", "step", "constant"] = "polynomial"
    warmup: float = 0.0
    power: float = 0.9
    milestones: tuple[float, ...] = ()
    gamma: float = 0.1

    def __post_init__(self) -> None:
        for key in ("lr", "head_lr_factor", "clip_norm", "power", "gamma"):
            value = getattr(self, key)
            if value is not None and not 0 < value < math.inf:
                raise ConfigError(f"{key} must be above 0, not {value}.")
        for key in ("weight_decay", "warmup"):
            if not 0 <= getattr(self, key) < math.inf:
                raise ConfigError(f"{key} must be 0 or more, not {getattr(self, key)}.")
        if self.ema_decay is not None and not 0 < self.ema_decay < 1:
            raise ConfigError(f"ema_decay must lie between 0 and 1, not {self.ema_decay}.")
        if self.layer_decay is not None and not 0 < self.layer_decay <= 1:
            raise ConfigError(f"layer_decay must lie in (0, 1], not {self.layer_decay}.")
        if (self.schedule == "step") != bool(self.milestones):
            raise ConfigError("schedule=step and milestones, such as [0.6,0.9], go together.")
        if not all(0 < milestone < math.inf for milestone in self.milestones):
            raise ConfigError(f"milestones must be above 0, not {list(self.milestones)}.")

    @abstractmethod
    def create(self, model: nn.Module) -> torch.optim.Optimizer:
        """Create the torch optimiser for `parameter_groups(model)`."""

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """Group parameters by learning rate and weight decay. Biases and norms do not decay."""
        head = head_parameters(model)
        depths = layers_below_head(model) if self.layer_decay else {}
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter in model.parameters():
            if parameter.requires_grad:
                lr = self.lr * (self.head_lr_factor if parameter in head else 1)
                lr *= (self.layer_decay or 1) ** depths.get(parameter, 0)
                decay = self.weight_decay if parameter.dim() > 1 else 0.0
                groups.setdefault((lr, decay), []).append(parameter)
        if not groups:
            raise ConfigError("model: it has no parameter to train.")
        return [
            {"params": parameters, "lr": lr, "weight_decay": decay}
            for (lr, decay), parameters in groups.items()
        ]

    def lr_factor(self, step: int, steps: int) -> float:
        """Return the fraction of the peak learning rate after `step` of `steps` updates."""
        warmup = in_steps(self.warmup, steps)
        if self.schedule == "hold":
            warmup = min(warmup, steps // STEPS_A_WARMUP_STEP)
        if step < warmup:
            return (step + 1) / (warmup + 1)
        if self.schedule == "hold":
            return min((steps - step) / max(steps - held_steps(steps), 1), 1)
        progress = (step - warmup) / max(steps - warmup, 1)
        if self.schedule == "polynomial":
            return (1 - progress) ** self.power
        if self.schedule == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        return self.gamma ** sum(step >= in_steps(mark, steps) for mark in self.milestones)


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Stochastic gradient descent with momentum."""

    momentum: float = 0.9
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.momentum < 1 or (self.nesterov and not self.momentum):
            raise ConfigError(
                f"momentum must lie in [0, 1), and above 0 for nesterov, not {self.momentum}."
            )

    def create(self, model: nn.Module) -> torch.optim.Optimizer:
        groups = self.parameter_groups(model)
        return torch.optim.SGD(groups, momentum=self.momentum, nesterov=self.nesterov)


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """Adam, with weight decay added to the gradient."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ConfigError(f"betas must lie in [0, 1), not {list(self.betas)}.")
        if not self.eps > 0:
            raise ConfigError(f"eps must be above 0, not {self.eps}.")

    def create(self, model: nn.Module) -> torch.optim.Optimizer:
        groups = self.parameter_groups(model)
        return torch.optim.Adam(groups, betas=self.betas, eps=self.eps, fused=_can_fuse(model))


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam with decoupled weight decay."""

    def create(self, model: nn.Module) -> torch.optim.Optimizer:
        groups = self.parameter_groups(model)
        return torch.optim.AdamW(groups, betas=self.betas, eps=self.eps, fused=_can_fuse(model))


@dataclass(frozen=True, kw_only=True)
class TorchOptimizer(Optimizer):
    """Any torch optimiser. `factory` creates it from the parameter groups."""

    factory: Callable[[list[dict[str, Any]]], torch.optim.Optimizer]

    def create(self, model: nn.Module) -> torch.optim.Optimizer:
        return self.factory(self.parameter_groups(model))


def _can_fuse(model: nn.Module) -> bool:
    """Whether to use the faster fused update, which older torch releases lack on Apple GPUs."""
    return device_of(model).type != "mps"
