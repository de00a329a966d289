"""A model on the runtime's backend: its traced steps, and its state."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import cerebras.pytorch as cstorch
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from seglab.checkpoint import Checkpoint
from seglab.data.module import DataModule
from seglab.sample import Batch
from seglab.training.averaging import WARMUP_STEPS
from seglab.training.cerebras.batches import ValidationBatches, sendable
from seglab.training.cerebras.updates import Schedule, create_optimizer
from seglab.training.cerebras.upsampling import RepeatedPixels
from seglab.training.experiment import Experiment
from seglab.training.losses import Criterion


class Network(nn.Module):
    """The one module that the runtime compiles: the loss in training, and otherwise logits."""

    def __init__(self, model: nn.Module, criterion: Criterion, averaged: bool) -> None:
        super().__init__()
        self.model, self.criterion = model, criterion
        self.average = copy.deepcopy(model).requires_grad_(False) if averaged else None

    @property
    def scored(self) -> nn.Module:
        return self.model if self.average is None else self.average

    def forward(self, batch: Batch) -> Tensor:
        images = batch["image"] if cstorch.use_cs() else batch["image"].float()
        with RepeatedPixels():
            logits = (self.model if self.training else self.scored)(images)
        # cbfloat16 cannot be read back.
        return self.criterion(logits, batch) if self.training else logits.float()


class Runtime:
    """Trains `model` for `steps` steps on the process's backend, from the start or from `last`."""

    def __init__(
        self,
        plan: Experiment,
        model: nn.Module,
        criterion: Criterion,
        steps: int,
        last: Checkpoint | None = None,
    ) -> None:
        self._options = options = plan.optimizer
        self._backend, self._dtype = cstorch.backend(), plan.hardware.compute_dtype
        if self._backend.is_cpu:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._network = Network(model, criterion, averaged=options.ema_decay is not None)
        resume = last and last.resume
        if last and resume:
            model.load_state_dict(resume["trained_weights"] or last.weights)
            self._network.scored.load_state_dict(last.weights)
        self._class_weights = criterion.weights.clone()
        self._compiled = cstorch.compile(self._network, self._backend)
        self._optimizer = create_optimizer(options, model)
        if resume:
            fresh = self._optimizer.state_dict()
            self._optimizer.load_state_dict({**fresh, "state": resume["optimizer"]})
        self._schedule = Schedule(self._optimizer, options, last.step if last else 0, steps)
        self._scaler = None
        if self._backend.is_csx:  # bfloat16 alone has the range to do without loss scaling.
            scale = 1.0 if cstorch.amp.get_half_dtype_str() == "bfloat16" else "dynamic"
            self._scaler = cstorch.amp.GradScaler(loss_scale=scale)
            self._scaler.load_state_dict(resume["loss_scale"] if resume else {})

    def training_step(self) -> Callable[[Batch], Tensor]:
        """The step for one execution. The loss that it returns may be read only in a closure."""
        self._network.train()
        return cstorch.trace(self._training_step)

    def predict(self, data: DataModule, batches: int, receive: Callable[[Batch], None]) -> None:
        """Hand over each validation batch's `logits`, with its `index` or `label`."""

        @cstorch.trace
        @torch.no_grad()
        def step(batch: Batch) -> Batch:
            riders = {key: tensor for key, tensor in batch.items() if key != "image"}
            return {"logits": self._compiled(batch), **riders}

        self._network.eval()
        loader = sendable(ValidationBatches, data)
        for batch in cstorch.utils.data.DataExecutor(loader, num_steps=batches):
            cstorch.step_closure(receive)(step(batch))

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The scored weights, and what resuming needs. Call it in a checkpoint closure."""
        network = self._network
        resume = {
            "trained_weights": None if network.average is None else network.model.state_dict(),
            "optimizer": self._optimizer.state_dict()["state"],
            "loss_scale": self._scaler.state_dict() if self._scaler else {},
            "class_weights": self._class_weights,
        }
        return tree_map_only(Tensor, self._fetch, (dict(network.scored.state_dict()), resume))

    def _fetch(self, tensor: Tensor) -> Tensor:
        return self._backend.to_cpu(tensor).detach()  # Which makes a deferred tensor a plain one.

    def _training_step(self, batch: Batch) -> Tensor:
        if self._backend.is_cpu and self._dtype == torch.bfloat16:
            with cstorch.amp.autocast(torch.bfloat16):
                loss = self._compiled(batch)
        else:
            loss = self._compiled(batch)
        self._update(loss)
        self._update_average()
        self._schedule.step()
        return loss

    def _update(self, loss: Tensor) -> None:
        clip_norm = self._options.clip_norm
        if self._scaler is not None:
            cstorch.amp.optimizer_step(loss, self._optimizer, self._scaler, clip_norm)
            return
        loss.backward()
        if clip_norm is not None:
            nn.utils.clip_grad_norm_(self._network.model.parameters(), clip_norm)
        self._optimizer.step()
        self._optimizer.zero_grad()

    @torch.no_grad()
    def _update_average(self) -> None:
        """As `averaging.update_average`, but the step is a tensor, and `lerp_` does not lower."""
        network, decay = self._network, self._options.ema_decay
        if network.average is None or decay is None:
            return
        step = self._schedule.last_epoch.float()
        share = 1 - (step / (step + WARMUP_STEPS)).clamp(max=decay)
        values = network.model.state_dict(keep_vars=True)
        for name, mean in network.average.state_dict(keep_vars=True).items():
            mean.add_((values[name] - mean) * (share if mean.is_floating_point() else 1))
