"""Everything about a run that is known, and checked, before any data is read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn

from seglab.data.module import DataModule
from seglab.inference.windows import Windows
from seglab.models.initial_weights import transfer_weights
from seglab.training.curves import Logging
from seglab.training.hardware import Hardware
from seglab.training.losses import Loss
from seglab.training.optimizers import Optimizer
from seglab.training.settings import Settings


class ModelMaker(Protocol):
    """Builds the configured model. With `download` false it fetches no pretrained weights."""

    def __call__(self, channels: int, outputs: int, download: bool) -> nn.Module: ...


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """The checked parts of a run, beside the resolved config that they came from."""

    config: dict[str, Any] = field(repr=False)
    settings: Settings
    hardware: Hardware
    make_model: ModelMaker
    loss: Loss
    optimizer: Optimizer
    logging: Logging
    windows: Windows | None = None
    command: tuple[str, ...] = ()
    """The words that the user typed, if the run came from a command line."""

    def starting_model(self, data: DataModule, fetch: bool) -> nn.Module:
        """The seeded model. Without `fetch` the caller supplies the weights, so none are read."""
        torch.manual_seed(self.settings.seed)
        source, outputs = self.settings.init_from, self.loss.outputs(data.labels)
        model = self.make_model(data.dataset.input_channels, outputs, fetch and source is None)
        if fetch and source is not None:
            transfer_weights(source, model)
        return model
