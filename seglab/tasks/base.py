"""What all tasks share: a training step, an optimiser, and validation by the task's own scorer."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from seglab.core.errors import ConfigError
from seglab.core.sample import Array, Batch
from seglab.data.module import DataModule
from seglab.inference.predictor import Predictor
from seglab.inference.windows import Windows
from seglab.metrics.review import Review
from seglab.metrics.scorers import Scorer
from seglab.metrics.scores import Scores
from seglab.models.devices import memory_format
from seglab.models.outputs import training_outputs

IMAGES_DRAWN = 4
AVERAGE_WARMUP_STEPS = 10


class OptimizerOptions(Protocol):
    """What a task needs of the `optimizer` group."""

    @property
    def ema_decay(self) -> float | None: ...

    def create(self, model: nn.Module) -> torch.optim.Optimizer: ...

    def lr_factor(self, step: int, steps: int) -> float: ...


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What seglab builds for a task. A subclass passes it on, and may read it as `self.parts`."""

    model: nn.Module
    criterion: nn.Module
    """Gives the configured loss of `criterion(logits, batch)`."""
    optimizer: OptimizerOptions
    steps: int
    """The length of the whole run."""
    data: DataModule
    val_groups: Array
    """For each validation sample, the group that the score's interval resamples it in."""
    windows: Windows | None = None
    prefers_own_loss: bool = True
    """A model that can work out its loss does so, unless the user has chosen one."""
    stride: int = 1
    """The loss reads one row and column in so many."""
    compile: bool = False


class Task(pl.LightningModule):
    """One kind of problem. Subclass a task and override `training_step` to train in another way.

    `aux_weight` is what the loss of each auxiliary head counts for, beside the main head's.
    """

    monitor: ClassVar[str]
    """The score that runs are judged by, as callbacks and loggers see it."""
    mode: ClassVar[str] = "max"
    scorer_type: ClassVar[type[Scorer]]
    review_type: ClassVar[type[Review]]
    """Ranks and draws the images."""
    predictor_type: ClassVar[type[Predictor]]
    """Gives a prediction its form, in Python and on disk."""

    def __init__(self, parts: Parts, aux_weight: float = 0.4) -> None:
        super().__init__()
        if not aux_weight >= 0:
            raise ConfigError(f"aux_weight must be 0 or more, not {aux_weight}.")
        self.parts, self.aux_weight = parts, aux_weight
        self.model, self.criterion = parts.model, parts.criterion
        self.average: nn.Module | None = None
        if parts.optimizer.ema_decay is not None:
            self.average = copy.deepcopy(parts.model).requires_grad_(False).eval()
        self._outputs = torch.compile(training_outputs) if parts.compile else training_outputs
        self.scores: Scores | None = None
        """Those of the latest validation."""

    @property
    def scored_model(self) -> nn.Module:
        """The model that is validated and saved: the moving average, if one is kept."""
        return self.model if self.average is None else self.average

    def forward(self, images: Tensor) -> Tensor:
        """The logits of the model that is being trained."""
        return self.model(images)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """The loss of a batch."""
        # A model's own loss would know nothing of the second label of a mixed batch.
        targets = batch if self.parts.prefers_own_loss and "share" not in batch else None
        outputs = self._outputs(self.model, batch["image"], targets, self.parts.stride)
        if outputs.loss is not None:
            return outputs.loss
        auxiliary = (self.aux_weight * self.criterion(each, batch) for each in outputs.auxiliary)
        return sum(auxiliary, self.criterion(outputs.logits, batch))

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        images = batch["image"].float()  # They may have travelled in 16 bits.
        if isinstance(images, Tensor):  # A large image is still in its file.
            images = images.to(memory_format=memory_format(self.device))
        return {**batch, "image": images}

    def configure_optimizers(self) -> Any:
        options = self.parts.optimizer
        optimizer = options.create(self)

        def factor(_: int) -> float:
            """It depends on the step alone, so a resumed run needs no state to find it."""
            return options.lr_factor(min(self.global_step, self.parts.steps), self.parts.steps)

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        step, decay = self.global_step, self.parts.optimizer.ema_decay
        super().optimizer_step(*args, **kwargs)
        if self.average is not None and decay is not None:
            update_average(self.average, self.model, decay, step)

    def begin_scoring(self, model: nn.Module, drawn: int = IMAGES_DRAWN, **options: bool) -> None:
        """Make a fresh `scorer` and `review` of the val split. `options` are the scorer's."""
        data = self.parts.data
        engine = self.predictor_type.engine_for(model, data.labels, self.parts.windows)
        self.scorer = self.scorer_type(data.labels, self.parts.val_groups, engine, **options)
        self.review = self.review_type(data.source("val"), data.pipelines.eval.to_image, drawn)

    def on_validation_epoch_start(self) -> None:
        self.begin_scoring(self.scored_model)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        with torch.autocast(self.device.type, enabled=False):  # As `seglab evaluate` does.
            self.review.add(batch, self.scorer.update(batch))

    def on_validation_epoch_end(self) -> None:
        # Shards differ in length, so the counts are summed once and not at each step.
        for counts in self.scorer.tensors() if self.trainer.world_size > 1 else ():
            counts.copy_(self.trainer.strategy.reduce(counts.to(self.device), reduce_op="sum"))
        self.scores = self.scorer.scores("val", self.parts.data.pipelines.resolution)
        # The run's recorder gives these to the loggers, under the number of the finished step.
        self.log_dict(self.scores.logged(), logger=False, sync_dist=True)


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """Move `average` towards `model`. Early steps decay less, so the first weights soon fade."""
    share = 1 - min(decay, step / (step + AVERAGE_WARMUP_STEPS))
    pairs = zip(average.state_dict().values(), model.state_dict().values(), strict=True)
    for mean, value in pairs:
        if mean.is_floating_point():
            mean.lerp_(value, share)
        else:
            mean.copy_(value)
