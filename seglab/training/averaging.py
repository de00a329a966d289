"""An exponential moving average of a model's weights."""

from __future__ import annotations

import torch
from torch import nn

WARMUP_STEPS = 10


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, decay: float, step: int) -> None:
    """Move `average` towards `model`. Early steps decay less, so the first weights soon fade."""
    share = 1 - min(decay, step / (step + WARMUP_STEPS))
    pairs = zip(average.state_dict().values(), model.state_dict().values(), strict=True)
    for mean, value in pairs:
        if mean.is_floating_point():
            mean.lerp_(value, share)
        else:
            mean.copy_(value)
