"""The base classes for training a task: `Task`, a `LightningModule`, and `Criterion`, its loss."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from seglab.core.errors import ConfigError
from seglab.core.sample import Array, Batch
from seglab.core.task_kinds import TaskKind
from seglab.core.value_ranges import NonNegative
from seglab.data.cached_features import TrainingFeatures
from seglab.data.collate import MaskFormat
from seglab.data.module import DataModule
from seglab.inference.predictor import Predictor
from seglab.inference.windows import Windows
from seglab.labels import LabelScheme
from seglab.metrics.base import Scorer
from seglab.metrics.scores import Scores
from seglab.models.adapters import training_outputs
from seglab.models.devices import memory_format
from seglab.transforms.builtin.mixing import SECOND

IMAGES_DRAWN = 4
AVERAGE_WARMUP_STEPS = 10


class OptimizerOptions(Protocol):
    """What a `Task` needs from the `optimizer` config: an optimiser, LR schedule and EMA decay."""

    @property
    def ema_decay(self) -> float | None: ...

    def create(self, model: nn.Module) -> torch.optim.Optimizer: ...

    def lr_factor(self, step: int, steps: int) -> float: ...


class LossOptions(Protocol):
    """The methods that a `Task` calls on the configured loss, `seglab.training.losses.Loss`."""

    @property
    def mask_format(self) -> MaskFormat: ...

    def check(self, task: TaskKind, labels: LabelScheme | None = None, /) -> None: ...

    def outputs(self, labels: LabelScheme) -> int: ...

    def module(self) -> nn.Module | None: ...

    def compute(self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor) -> Tensor: ...

    def compute_unlabelled(
        self, logits: Tensor, target: Tensor, valid: Tensor, images: Tensor, background: int
    ) -> Tensor | float: ...

    def compute_multi_label(
        self, logits: Tensor, target: Tensor, valid: Tensor, weights: Tensor
    ) -> Tensor: ...


class Criterion(nn.Module, ABC):
    """The class-weighted training loss as a module. Call it as `criterion(logits, batch)`.

    For a MixUp or CutMix batch, it returns the weighted mean of the losses for the two targets. Any
    learnable parameters of the loss are registered here, so that they are optimised and saved.
    """

    weights: Tensor

    def __init__(
        self, loss: LossOptions, labels: LabelScheme, weights: Tensor | None = None
    ) -> None:
        super().__init__()
        self.loss, self.module = loss, loss.module()
        self.ignore_label, self.background = labels.ignore_label, labels.background or 0
        self.outputs = loss.outputs(labels)
        weights = torch.ones(labels.num_classes) if weights is None else weights.float()
        self.register_buffer("weights", weights)

    def forward(self, logits: Tensor, batch: Batch) -> Tensor:
        if logits.shape[1] != self.outputs:
            raise ConfigError(
                f"model: it gives {logits.shape[1]} logits, but this dataset and loss need "
                f"{self.outputs}. Give its constructor a `num_classes` argument; seglab fills it."
            )
        logits = logits.float()
        value = self.compute(logits, batch, "")
        if "share" not in batch:
            return value
        share = batch["share"].mean()
        return share * value + (1 - share) * self.compute(logits, batch, SECOND)

    @abstractmethod
    def compute(self, logits: Tensor, batch: Batch, prefix: str) -> Tensor:
        """Return the loss of `logits` against `batch[prefix + "mask"]` or its `"label"` entry.

        `prefix` is empty, except when scoring the second target of a MixUp or CutMix batch.
        """


@dataclass(frozen=True, kw_only=True)
class Parts:
    """The model, loss, data and settings that seglab passes to a `Task`, stored as `self.parts`."""

    model: nn.Module
    criterion: nn.Module
    optimizer: OptimizerOptions
    steps: int
    """The number of optimiser steps in the whole run."""
    data: DataModule
    val_groups: Array
    """For each validation sample, the index of its group of related images, such as a patient's."""
    windows: Windows | None = None
    prefers_own_loss: bool = True
    """Whether to use the model's built-in loss, if it has one, instead of `criterion`."""
    stride: int = 1
    """The loss is computed on every `stride`-th row and column of the mask."""
    compile: bool = False
    features: TrainingFeatures | None = None
    """The cached features of the training images, if the model has a frozen ViT branch."""


class Task(pl.LightningModule):
    """The `LightningModule` that trains and validates a model. Each task has a subclass.

    To change how a model is trained, subclass a task and override `training_step`. `aux_weight` is
    the weight of each auxiliary head's loss, relative to the main head's.
    """

    kind: ClassVar[TaskKind]
    monitor: ClassVar[str]
    """The logged name of the main metric, which selects the best checkpoint."""
    mode: ClassVar[str] = "max"
    criterion_type: ClassVar[type[Criterion]]
    scorer_type: ClassVar[type[Scorer]]
    predictor_type: ClassVar[type[Predictor]]

    def __init__(self, parts: Parts, aux_weight: NonNegative = 0.4) -> None:
        super().__init__()
        self.parts, self.aux_weight = parts, aux_weight
        self.model, self.criterion = parts.model, parts.criterion
        self.average: nn.Module | None = None
        if parts.optimizer.ema_decay is not None:
            self.average = copy.deepcopy(parts.model).requires_grad_(False).eval()
        self._outputs = torch.compile(training_outputs) if parts.compile else training_outputs
        self.scores: Scores | None = None
        """The scores of the latest validation."""

    @classmethod
    def check_loss(cls, loss: LossOptions, labels: LabelScheme | None = None) -> None:
        """Raise `ConfigError` if the loss cannot be used for this task or with these `labels`."""
        loss.check(cls.kind, labels)

    @property
    def scored_model(self) -> nn.Module:
        """The model to validate and save: the EMA copy if there is one, or else `self.model`."""
        return self.model if self.average is None else self.average

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the loss of a batch, including the weighted losses of any auxiliary heads."""
        # A model's own loss would ignore the second target of a mixed batch.
        targets = batch if self.parts.prefers_own_loss and "share" not in batch else None
        cached = batch.get("features")
        outputs = self._outputs(self.model, batch["image"], targets, self.parts.stride, cached)
        if outputs.loss is not None:
            return outputs.loss
        auxiliary = (self.aux_weight * self.criterion(each, batch) for each in outputs.auxiliary)
        return sum(auxiliary, self.criterion(outputs.logits, batch))

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        if self.parts.features is None or "affine" not in batch:
            return batch
        with self.trainer.precision_plugin.forward_context():
            return self.parts.features.add_to(batch, self.model)

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        if isinstance(batch["image"], Tensor):  # A very large image is a `LazyImage` instead.
            batch = self.parts.data.batch_format.expanded(batch)
            batch["image"] = batch["image"].to(memory_format=memory_format(self.device))
        return batch

    def configure_optimizers(self) -> Any:
        options = self.parts.optimizer
        optimizer = options.create(self)

        def factor(_: int) -> float:
            """Return the LR multiplier. It uses `global_step`, so it is right after a resume."""
            return options.lr_factor(min(self.global_step, self.parts.steps), self.parts.steps)

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        step, decay = self.global_step, self.parts.optimizer.ema_decay
        super().optimizer_step(*args, **kwargs)
        if self.average is not None and decay is not None:
            update_average(self.average, self.model, decay, step)

    def begin_scoring(
        self, model: nn.Module, drawn: int = IMAGES_DRAWN, label_issues: bool = False
    ) -> None:
        """Create `self.scorer` for a validation pass of `model`. See `Scorer` for the options."""
        data, groups = self.parts.data, self.parts.val_groups
        predictor = self.predictor_type(
            model, data.labels, data.dataset, data.pipelines.eval, self.parts.windows
        )
        self.scorer = self.scorer_type(data.source("val"), groups, predictor, drawn, label_issues)

    def on_validation_epoch_start(self) -> None:
        self.begin_scoring(self.scored_model)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        with torch.autocast(self.device.type, enabled=False):  # As `seglab evaluate` does.
            self.scorer.update(batch)

    def on_validation_epoch_end(self) -> None:
        # Ranks may run different numbers of batches, so their counts are summed only at the end.
        for counts in self.scorer.tensors() if self.trainer.world_size > 1 else ():
            counts.copy_(self.trainer.strategy.reduce(counts.to(self.device), reduce_op="sum"))
        self.scores = self.scorer.scores("val", self.parts.data.pipelines.resolution)
        # A callback sends these scores to the loggers, under the number of the finished step.
        self.log_dict(self.scores.logged(), logger=False, sync_dist=True)


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """Update `average`, an exponential moving average (EMA) of the weights of `model`."""
    # The decay is lower in the first steps, so that the initial weights are soon forgotten.
    share = 1 - min(decay, step / (step + AVERAGE_WARMUP_STEPS))
    pairs = zip(average.state_dict().values(), model.state_dict().values(), strict=True)
    for mean, value in pairs:
        if mean.is_floating_point():
            mean.lerp_(value, share)
        else:
            mean.copy_(value)
