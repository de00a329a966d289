"""The LightningModule: one optimiser step, as a function of the weights and the step's number."""

from __future__ import annotations

import copy
import random
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from seglab.checkpoint import Checkpoint, weights_of
from seglab.sample import Batch
from seglab.training.averaging import update_average
from seglab.training.experiment import Experiment
from seglab.training.losses import Criterion


class Learner(pl.LightningModule):
    """Trains a segmenter or a classifier for `steps` steps, from the start or from `last`."""

    def __init__(
        self,
        plan: Experiment,
        model: nn.Module,
        criterion: Criterion,
        steps: int,
        last: Checkpoint | None = None,
    ) -> None:
        super().__init__()
        self.plan, self.steps = plan, steps
        self.model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.criterion = criterion
        self.average = None
        if plan.optimizer.ema_decay is not None:
            self.average = copy.deepcopy(model).requires_grad_(False).eval()
        if plan.hardware.ranks > 1:
            # DDP is told to look for unused parameters, and prints a warning if it finds none.
            self.unused = nn.Parameter(torch.zeros(1))
        self.first_step = last.step if last else 0
        self._resumed = last.resume if last else None
        if last and last.resume:
            self.model.load_state_dict(last.resume["trained_weights"] or last.weights)
            self.scored.load_state_dict(last.weights)
        self._logits = torch.compile(self.forward) if plan.hardware.compile else self.forward

    @property
    def step(self) -> int:
        """Optimiser steps done, over all attempts at the run."""
        return self.first_step + self.global_step

    @property
    def scored(self) -> nn.Module:
        """The model that is validated and saved."""
        return self.model if self.average is None else self.average

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = self.plan.optimizer.create(self.model)
        if self._resumed:
            optimizer.load_state_dict(self._resumed["optimizer"])
            if self._resumed["precision"]:  # Empty if the run began on hardware with no scaler.
                self.trainer.precision_plugin.load_state_dict(self._resumed["precision"])
            self._resumed = None
        return optimizer

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        """Set the rate and the random state from the position alone: neither needs saving."""
        factor = self.plan.optimizer.lr_factor(self.step, self.steps)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = group["peak_lr"] * factor
        number = self.first_step * self.plan.settings.accumulate + batch_idx
        key = np.random.SeedSequence([self.plan.settings.seed, number, self.global_rank])
        seed = int(key.generate_state(1)[0])
        for reseed in (torch.manual_seed, np.random.seed, random.seed):
            reseed(seed)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self.criterion(self._logits(batch["image"].float()), batch)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        step = self.step
        super().optimizer_step(*args, **kwargs)
        if self.average is not None and self.plan.optimizer.ema_decay is not None:
            update_average(self.average, self.model, self.plan.optimizer.ema_decay, step)

    def resume_state(self) -> dict[str, Any]:
        """What continuing needs, beyond the scored weights and the step."""
        return {
            "trained_weights": None if self.average is None else weights_of(self.model),
            "optimizer": self.trainer.optimizers[0].state_dict(),
            "precision": self.trainer.precision_plugin.state_dict(),
            "class_weights": self.criterion.weights.cpu(),
        }
