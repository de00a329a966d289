"""Everything about a run that is built, and checked, before any data is read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from logging import LogRecord
from typing import Any, Protocol

import pytorch_lightning as pl
import torch
from torch import nn

from seglab.autotune.choices import Choice
from seglab.core.command import CommandContext
from seglab.core.sample import Array
from seglab.data.module import DataModule
from seglab.inference.windows import Windows
from seglab.models.initial_weights import transfer_weights
from seglab.tasks.base import Parts, Task
from seglab.training.hardware import Hardware
from seglab.training.loggers import Logging
from seglab.training.losses import Criterion, CrossEntropy, Loss
from seglab.training.optimizers import Optimizer
from seglab.training.settings import Settings


class ModelMaker(Protocol):
    """Builds the configured model. With `download` false it fetches no pretrained weights."""

    def __call__(self, channels: int, outputs: int, download: bool) -> nn.Module: ...


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """The parts of a run, beside the resolved config that they came from."""

    config: dict[str, Any] = field(repr=False)
    settings: Settings
    hardware: Hardware
    data: DataModule
    make_model: ModelMaker
    make_task: Callable[[Parts], Task]
    loss: Loss
    optimizer: Optimizer
    logging: Logging
    callbacks: list[pl.Callback]
    trainer_arguments: dict[str, Any]
    windows: Windows | None = None
    context: CommandContext = field(default_factory=CommandContext)
    choices: Sequence[Choice] = ()
    """What was chosen from the data, and is in the config now."""
    messages: Sequence[LogRecord] = ()
    """What was said while it was built."""

    def new_task(
        self, steps: int, class_weights: torch.Tensor | None, val_groups: Array, fetch: bool
    ) -> Task:
        """The task with its seeded model. Without `fetch`, the caller supplies the weights."""
        torch.manual_seed(self.settings.seed)
        data, source = self.data, self.settings.init_from
        outputs = self.loss.outputs(data.labels)
        model = self.make_model(data.dataset.input_channels, outputs, fetch and source is None)
        if fetch and source is not None:
            transfer_weights(source, model)
        parts = Parts(
            model=self.hardware.prepare(model),
            criterion=Criterion(self.loss, data.labels, class_weights),
            optimizer=self.optimizer,
            steps=steps,
            data=data,
            val_groups=val_groups,
            windows=self.windows,
            prefers_own_loss=self.loss == CrossEntropy(),
            stride=self.loss.stride or 1,
            compile=self.hardware.compile,
        )
        return self.make_task(parts)
