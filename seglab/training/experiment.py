"""The `Experiment`: the data, model, loss and other objects that a run's config describes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from logging import LogRecord
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn

from seglab.autotune.choices import Choice
from seglab.core.command import CommandContext
from seglab.core.sample import Array
from seglab.data.cached_features import TrainingFeatures
from seglab.data.loader import Loader
from seglab.data.module import DataModule
from seglab.data.sampling import Shard
from seglab.inference.windows import Windows
from seglab.models.initial_weights import transfer_weights
from seglab.tasks.base import Parts, Task
from seglab.training.hardware import Hardware
from seglab.training.loggers import Logging
from seglab.training.losses import CrossEntropy, Loss
from seglab.training.optimizers import Optimizer
from seglab.training.settings import Settings


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The training settings that need no data, so they are checked before the dataset is read."""

    settings: Settings
    task_type: type[Task]
    loss: Loss
    optimizer: Optimizer
    logging: Logging
    callbacks: list[pl.Callback]
    trainer_arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Experiment(TrainingOptions):
    """Everything built from the config for one training run: data, hardware, loss and so on."""

    config: dict[str, Any] = field(repr=False)
    hardware: Hardware
    data: DataModule
    make_model: Callable[[int, int, bool], nn.Module]
    """Builds the model from (input channels, output channels, load pretrained weights)."""
    make_task: Callable[[Parts], Task]
    windows: Windows | None = None
    context: CommandContext = field(default_factory=CommandContext)
    choices: Sequence[Choice] = ()
    """The settings that seglab chose automatically, with reasons. `config` includes them."""
    messages: Sequence[LogRecord] = ()
    """The log records from before the run's folder existed, to be written first in train.log."""

    def training_batches(self, start: int, stop: int, shard: Shard) -> Loader:
        """Return a loader of the training batches `start` to `stop - 1`, for the `Task`."""
        return self._for_device(self.data.stream(start, stop, shard))

    def validation_batches(self, images: int | None = None) -> Loader:
        """Return a loader of the val split, or of at least so many evenly spaced val images."""
        stride = max(len(self.data.source("val")) // images, 1) if images else 1
        # Only the user's own code reads `mask`.
        has_own_code = bool(self.callbacks) or not self.task_type.__module__.startswith("seglab.")
        return self._for_device(self.data.val_dataloader(stride).indexed(with_mask=has_own_code))

    def _for_device(self, loader: Loader) -> Loader:
        return loader if self.hardware.device.type == "cpu" else loader.compact()

    def new_task(
        self, steps: int, class_weights: torch.Tensor | None, val_groups: Array, fetch: bool
    ) -> Task:
        """Seed torch and build the model's `Task`. `fetch` loads pretrained or initial weights."""
        torch.manual_seed(self.settings.seed)
        data, source = self.data, self.settings.init_from
        outputs = self.loss.outputs(data.labels)
        make = partial(self.make_model, data.dataset.input_channels)
        with self.context.clock_paused():
            model = make(outputs, fetch and source is None)
            if fetch and source is not None:
                classes = data.labels.names if outputs == data.labels.num_classes else ()
                pretrained = partial(make, outputs, True)
                transfer_weights(source, model, pretrained, classes, lambda n: make(n, False))
        parts = Parts(
            model=self.hardware.prepare(model),
            criterion=self.task_type.criterion_type(self.loss, data.labels, class_weights),
            optimizer=self.optimizer,
            steps=steps,
            data=data,
            val_groups=val_groups,
            windows=self.windows,
            prefers_own_loss=self.loss == CrossEntropy(),
            stride=self.loss.stride or 1,
            compile=self.hardware.compile,
            features=TrainingFeatures.attach(data, model),
        )
        return self.make_task(parts)
