"""Training in 16 bits: with fused optimisers that are clipped, and through an overflow."""

from __future__ import annotations

from typing import Any

import torch
from pytorch_lightning.plugins.precision import MixedPrecision, Precision
from torch import Tensor, nn

MOST_OVERFLOWS_IN_A_ROW = 20


def precision_plugin(dtype: torch.dtype, device: torch.device) -> Precision:
    """What makes Lightning compute in this type."""
    if dtype == torch.float32:
        return Precision()
    if dtype == torch.bfloat16:
        return _Clippable("bf16-mixed", device.type)
    return _Clippable("16-mixed", device.type, torch.amp.GradScaler(device.type))


class _Clippable(MixedPrecision):
    """Lightning will not clip for a fused optimiser, which unscales the gradients itself."""

    def clip_gradients(
        self, optimizer: torch.optim.Optimizer, clip_val: float = 0.0, *how: Any, **named: Any
    ) -> None:
        if clip_val and self.scaler and getattr(optimizer, "_step_supports_amp_scaling", False):
            self.scaler.unscale_(optimizer)
        Precision.clip_gradients(self, optimizer, clip_val, *how, **named)


class OverflowGuard:
    """In float16 a batch may overflow. The scaler skips its step, but not its batch statistics."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._in_a_row, self._overflowed = model, 0, False
        self._sound: list[Tensor] = []

    def forgives(self, finite: bool) -> bool:
        """Count a step. False once so many have overflowed that the run is lost."""
        self._in_a_row = 0 if finite else self._in_a_row + 1
        self._overflowed |= not finite
        return self._in_a_row <= MOST_OVERFLOWS_IN_A_ROW

    def mend(self) -> None:
        """Put each statistic that has overflowed back to what it was at the last call."""
        now = [buffer for buffer in self._model.buffers() if buffer.is_floating_point()]
        for buffer, sound in zip(now, self._sound, strict=True) if self._overflowed else ():
            buffer.copy_(buffer.where(buffer.isfinite(), sound))
        self._sound, self._overflowed = [buffer.clone() for buffer in now], False
