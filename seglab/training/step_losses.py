"""The losses of the latest steps, left on their device: reading one makes a GPU catch up."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from seglab.training.precision import OverflowGuard
from seglab.training.ranks import Ranks


class StepLosses:
    """Every rank must `read` at the same steps."""

    def __init__(self, ranks: Ranks, guard: OverflowGuard | None) -> None:
        self._ranks, self._guard = ranks, guard
        self._batches: list[Tensor] = []
        self._steps: dict[int, list[Tensor]] = {}

    def add(self, loss: Tensor) -> None:
        """Take one batch's part of the coming step's loss."""
        self._batches.append(loss.detach().reshape(()))

    def end_step(self, step: int) -> None:
        """The batches so far make up this step."""
        self._steps[step], self._batches = self._batches, []

    def read(self) -> Iterator[tuple[int, float | None]]:
        """Each ended step with its mean over the ranks; None if it overflowed and was skipped."""
        steps, self._steps = self._steps, {}
        sums = (sum(torch.stack(parts).tolist()) if parts else 0.0 for parts in steps.values())
        for step, loss in zip(steps, self._ranks.mean(*sums), strict=True):
            finite = math.isfinite(loss)
            forgiven = self._guard is not None and self._guard.forgives(finite)
            yield step, None if forgiven and not finite else loss
        if self._guard is not None:
            self._guard.mend()
