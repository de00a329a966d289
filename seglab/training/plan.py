"""Everything about a run that is known, and checked, before any data is read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import nn

from seglab.inference.windows import Windows
from seglab.training.curves import Logging
from seglab.training.hardware import Hardware
from seglab.training.losses import Loss
from seglab.training.optimizers import Optimizer
from seglab.training.settings import Settings


class ModelMaker(Protocol):
    """Builds the configured model. With `download` false it fetches no pretrained weights."""

    def __call__(self, channels: int, outputs: int, download: bool) -> nn.Module: ...


@dataclass(frozen=True, kw_only=True)
class Plan:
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
