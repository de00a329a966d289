"""The optimisers, and learning rate schedules that are functions of the step number alone."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from seglab.core.errors import ConfigError
from seglab.core.value_ranges import NonNegative, Positive, Range
from seglab.models.devices import device_of
from seglab.models.parameter_groups import head_parameters, layers_below_head
from seglab.models.vit_branch import vit_branch
from seglab.training.settings import in_steps

HELD_SHARE = 0.7
STEPS_PER_WARMUP_STEP = 5
"""With `schedule=hold`, the warm-up is limited to the total steps divided by this number."""
MUON_CHANNELS = range(32, 129)
"""On a CPU, orthogonalising larger matrices too would take longer than the rest of a step."""
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATIONS = 4
ADAM_UPDATE_SIZE = 0.2
"""The typical root mean square of an Adam update. Muon's updates are scaled to match it."""

Momentum = Annotated[float, Range(0, 1, exclude_high=True)]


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

    lr: Positive
    weight_decay: NonNegative = 0.0
    head_lr_factor: Positive = 1.0
    layer_decay: Annotated[float, Range(0, 1, exclude_low=True)] | None = None
    clip_norm: Positive | None = None
    ema_decay: Annotated[float, Range(0, 1, exclude_low=True, exclude_high=True)] | None = None
    schedule: Literal["polynomial", "hold", "cosine", "step", "constant"] = "polynomial"
    warmup: NonNegative = 0.0
    power: Positive = 0.9
    milestones: tuple[Positive, ...] = ()
    gamma: Positive = 0.1

    def __post_init__(self) -> None:
        if (self.schedule == "step") != bool(self.milestones):
            raise ConfigError("schedule=step and milestones, such as [0.6,0.9], go together.")

    @abstractmethod
    def create(self, model: nn.Module) -> torch.optim.Optimizer:
        """Create the torch optimiser for `parameter_groups(model)`."""

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """Group parameters by learning rate and weight decay, which is 0 for biases and norms."""
        depths = layers_below_head(model) if self.layer_decay else {}
        factors = dict.fromkeys(head_parameters(model), self.head_lr_factor)
        if (vit := vit_branch(model)) and vit.lr_factor:
            factors |= dict.fromkeys(vit.parameters(), vit.lr_factor)
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter in model.parameters():
            if parameter.requires_grad:
                lr = self.lr * factors.get(parameter, 1)
                lr *= (self.layer_decay or 1) ** depths.get(parameter, 0)
                decay = self.weight_decay if parameter.dim() > 1 else 0.0
                groups.setdefault((lr, decay), []).append(parameter)
        if not groups:
            raise ConfigError("model: it has no parameter to train.")
        return [
            {"params": parameters, "lr": lr, "weight_decay": decay}
            for (lr, decay), parameters in groups.items()
        ]

    def warmup_steps(self, steps: int) -> int:
        warmup = in_steps(self.warmup, steps)
        return min(warmup, steps // STEPS_PER_WARMUP_STEP) if self.schedule == "hold" else warmup

    def lr_factor(self, step: int, steps: int) -> float:
        """Return the fraction of the peak learning rate after `step` of `steps` updates."""
        warmup = self.warmup_steps(steps)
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

    momentum: Momentum = 0.9
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and not self.momentum:
            raise ConfigError("nesterov=true needs a momentum above 0.")

    def create(self, model: nn.Module) -> torch.optim.Optimizer:
        groups = self.parameter_groups(model)
        return torch.optim.SGD(groups, momentum=self.momentum, nesterov=self.nesterov)


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """Adam, with weight decay added to the gradient."""

    betas: tuple[Momentum, Momentum] = (0.9, 0.999)
    eps: Positive = 1e-8
    algorithm: ClassVar[type] = torch.optim.Adam

    def create(self, model: nn.Module) -> torch.optim.Optimizer:
        fused = device_of(model).type != "mps"  # Older releases of torch lack it on Apple GPUs.
        groups = self.parameter_groups(model)
        return self.algorithm(groups, betas=self.betas, eps=self.eps, fused=fused)


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam with decoupled weight decay."""

    algorithm: ClassVar[type] = torch.optim.AdamW


@dataclass(frozen=True, kw_only=True)
class TorchOptimizer(Optimizer):
    """Any torch optimiser. `factory` creates it from the parameter groups."""

    factory: Callable[[list[dict[str, Any]]], torch.optim.Optimizer]

    def create(self, model: nn.Module) -> torch.optim.Optimizer:
        return self.factory(self.parameter_groups(model))


class MuonWithAdamW(torch.optim.AdamW):
    """AdamW, except for the parameter groups that have `muon=True`."""

    def __init__(self, groups: list[dict[str, Any]], **options: Any) -> None:
        super().__init__(groups, **options)
        self._step_supports_amp_scaling = False  # Muon needs gradients that are unscaled already.

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["muon"]]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            for weight in group["params"] if group["muon"] else ():
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)
        return loss

    @torch.no_grad()
    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        beta, state = group["betas"][0], self.state[weight]
        if not state:  # AdamW loads only a state that has a step count.
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        momentum = state["exp_avg"].lerp_(gradient, 1 - beta)
        update = orthogonalised(gradient.lerp(momentum, beta).flatten(1))
        size = ADAM_UPDATE_SIZE * math.sqrt(max(update.shape))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.add_(update.reshape(weight.shape), alpha=-group["lr"] * size)


@dataclass(frozen=True, kw_only=True)
class Muon(AdamW):
    """Muon (Jordan et al., 2024) for small hidden weight matrices, and AdamW for all the rest.

    Input and output layers learn better with AdamW. Most have few channels on one side, and a
    module that holds others can set `uses_muon = False`.
    """

    muon_lr_factor: Positive = 3.0
    algorithm = MuonWithAdamW

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        excluded = (each for each in model.modules() if not getattr(each, "uses_muon", True))
        weights = set(model.parameters()).difference(*(each.parameters() for each in excluded))
        hidden = {x for x in weights if x.dim() in (2, 4) and min(x.shape[:2]) in MUON_CHANNELS}
        groups = []
        for group in super().parameter_groups(model):
            for is_hidden in (False, True):
                if members := [each for each in group["params"] if (each in hidden) == is_hidden]:
                    lr = group["lr"] * (self.muon_lr_factor if is_hidden else 1)
                    groups.append({**group, "params": members, "lr": lr, "muon": is_hidden})
        return groups


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return the matrix with all its singular values brought near 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = gram.addmm(gram, gram, beta=cubic, alpha=quintic)
        matrix = matrix.addmm(polynomial, matrix, beta=linear)
    return matrix
