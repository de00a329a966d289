"""16-bit training: gradient clipping for fused optimisers, and recovery from float16 overflow."""

from __future__ import annotations

from typing import Any

import torch
from pytorch_lightning.plugins.precision import MixedPrecision, Precision
from torch import Tensor, nn

MOST_OVERFLOWS_IN_A_ROW = 20


def precision_plugin(dtype: torch.dtype, device: torch.device) -> Precision:
    """Return the Lightning precision plugin that computes in this dtype."""
    if dtype == torch.float32:
        return Precision()
    if dtype == torch.bfloat16:
        return _Clippable("bf16-mixed", device.type)
    return _Clippable("16-mixed", device.type, torch.amp.GradScaler(device.type))


class _Clippable(MixedPrecision):
    """Mixed precision that also clips gradients for fused optimisers, which Lightning refuses."""

    def clip_gradients(
        self, optimizer: torch.optim.Optimizer, clip_val: float = 0.0, *how: Any, **named: Any
    ) -> None:
        if clip_val and self.scaler and getattr(optimizer, "_step_supports_amp_scaling", False):
            self.scaler.unscale_(optimizer)
        Precision.clip_gradients(self, optimizer, clip_val, *how, **named)


class OverflowGuard:
    """Undoes the damage that a float16 overflow does to batch norm statistics.

    The gradient scaler skips the optimiser step after an overflow, but the forward pass has already
    written infinite values into the running statistics.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._in_a_row, self._overflowed = model, 0, False
        self._saved: list[Tensor] = []

    def record_step(self, finite: bool) -> bool:
        """Record whether a loss was finite. Returns False after too many overflows in a row."""
        self._in_a_row = 0 if finite else self._in_a_row + 1
        self._overflowed |= not finite
        return self._in_a_row <= MOST_OVERFLOWS_IN_A_ROW

    def restore_buffers(self) -> None:
        """Reset each non-finite buffer value to what it was at the previous call."""
        now = [buffer for buffer in self._model.buffers() if buffer.is_floating_point()]
        for buffer, saved in zip(now, self._saved, strict=True) if self._overflowed else ():
            buffer.copy_(buffer.where(buffer.isfinite(), saved))
        self._saved, self._overflowed = [buffer.clone() for buffer in now], False
