"""What cannot run on Cerebras. A simulation would accept it all, so every mode checks first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from seglab.data.module import DataModule
from seglab.errors import ConfigError
from seglab.sample import Task
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.plan import Plan

MODELS_THAT_LOWER: dict[Task, str] = {
    "segmentation": "model=unet and model=cerebras_unet work.",
    "classification": "model=timm with model.name=resnet18 works.",
}


def check_settings(plan: Plan, data: DataModule) -> None:
    """Refuse settings that the runtime cannot follow. No data is read."""
    assert isinstance(plan.hardware, CerebrasHardware)
    if plan.settings.accumulate > 1:
        raise ConfigError(
            "accumulate: Cerebras' compiler cuts a batch into parts by itself. Use accumulate=1 "
            f"batch_size={data.batch_size * plan.settings.accumulate}."
        )
    if not data.options.drops_last:
        raise ConfigError(
            "loader.drop_last: Cerebras compiles for one size of batch, so it cannot train on a "
            "short one. Leave drop_last at true."
        )
    if data.batch_size < plan.hardware.systems:
        raise ConfigError(
            f"batch_size is the total over all systems, so {data.batch_size} is too few for "
            f"hardware.cluster.num_csx={plan.hardware.systems}."
        )


def why_host_validates(plan: Plan, data: DataModule) -> str | None:
    """A sentence on why validation cannot run on the systems, or None if it can."""
    if plan.windows is not None:
        return "Validation runs on this machine's CPU, because tiling=windows varies its batches."
    if data.recipe.eval.output_size is None:
        return (
            "Validation runs on this machine's CPU, because this recipe scores whole images of "
            "any size. With tiling=on or transforms=cerebras it runs on the systems."
        )
    return None


def check_model(model: nn.Module, data: DataModule) -> None:
    """Run one training image through the model, and refuse any upsampling but nearest."""
    image = next(iter(data.stream(0, 1)))["image"][:1].float()
    modes = {module: module.training for module in model.modules()}
    with torch.no_grad(), _NearestOnly(data.task):
        model.eval()(image)
    for module, training in modes.items():
        module.training = training


class _NearestOnly(TorchFunctionMode):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self._task = task

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate and kwargs.get("mode") in ("bilinear", "bicubic"):
            raise ConfigError(
                f"model: it uses {kwargs['mode']} upsampling, which Cerebras cannot compile. "
                f"{MODELS_THAT_LOWER[self._task]}"
            )
        return func(*args, **kwargs)
