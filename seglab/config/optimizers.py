"""The `optimizer` group."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from seglab.config.build import TARGET, build, construct, import_target, plain
from seglab.core.errors import ConfigError
from seglab.training.optimizers import Optimizer, TorchOptimizer

KEY = "optimizer"


def build_optimizer(node: dict[str, Any]) -> Optimizer:
    """Build the `optimizer` group, which names one of seglab's optimisers or any of torch's."""
    options = plain(node)
    target = import_target(str(options.pop(TARGET, None)), KEY)
    if inspect.isclass(target) and issubclass(target, Optimizer):
        return build(node, KEY)
    if inspect.isclass(target) and not issubclass(target, torch.optim.Optimizer):
        raise ConfigError(f"{KEY}.{TARGET} must be a subclass of torch.optim.Optimizer.")
    names = [field.name for field in dataclasses.fields(Optimizer)]
    shared = {name: options.pop(name) for name in names if name in options}
    factory = partial(_create, target, {**options, "lr": shared.get("lr")})
    optimizer = construct(TorchOptimizer, shared, KEY, factory=factory)
    # A trial on one layer finds a wrong option before any data is read.
    layer = nn.ParameterList([torch.zeros(2, 2), torch.zeros(2)])
    trial = dataclasses.replace(optimizer, layer_decay=None).create(layer)
    if optimizer.weight_decay and "weight_decay" not in trial.defaults:
        raise ConfigError(f"{KEY}.weight_decay: {type(trial).__name__} has none. Set it to 0.")
    return optimizer


def _create(
    target: Callable[..., Any], options: dict[str, Any], groups: list[dict[str, Any]]
) -> torch.optim.Optimizer:
    optimizer = construct(partial(target, groups), options, KEY)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(f"{KEY}.{TARGET} must give a torch.optim.Optimizer.")
    return optimizer
