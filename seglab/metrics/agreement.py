"""How well an image's class probabilities agree with its mask."""

from __future__ import annotations

import torch
from torch import Tensor

from seglab.inference.resampling import cut
from seglab.labels import LabelScheme

SLIGHT_SHARE = 0.002
"""A class that covers less of an image than this counts for less in its dispute."""


class Agreement:
    """Is shown one image's logits strip by strip, and keeps only sums."""

    def __init__(self, truth: Tensor, labels: LabelScheme, by_class: bool = False) -> None:
        self._truth, self._labels = truth, labels
        self.loss = 0.0
        """The cross-entropy, summed over the labelled pixels."""
        self._sums = torch.zeros(3, labels.num_classes, dtype=torch.float64) if by_class else None

    def __call__(self, rows: range, columns: range, logits: Tensor) -> None:
        truth = cut(self._truth, rows, columns).to(logits.device).long()
        scored = truth < min(self._labels.num_classes, len(logits))
        if self._labels.void_class is not None:
            scored &= truth != self._labels.void_class
        truth = (truth * scored)[..., None]
        logarithms = logits.movedim(0, -1).log_softmax(-1)
        of_truth = logarithms.gather(-1, truth)[..., 0]
        precise = torch.float32 if logits.is_mps else torch.float64  # Apple's GPUs lack float64.
        self.loss -= float(of_truth.masked_fill(~scored, 0).sum(dtype=precise))
        if self._sums is not None:
            classes, length = truth[scored][:, 0].cpu(), len(self._sums[0])
            self._sums[0] += torch.bincount(classes, of_truth[scored].exp().cpu(), length)
            self._sums[1] += torch.bincount(classes, minlength=length)
            self._sums[2] += logarithms[scored].exp().square().sum(0).cpu()

    @property
    def dispute(self) -> float | None:
        """From 0 to 1: one minus the soft Dice score of the classes that either side shows.

        Probabilities count by their square, so that a faint doubt over a large area adds little.
        None unless it was measured `by_class`.
        """
        if self._sums is None:
            return None
        overlap, area, claimed = self._sums
        weights = ((area + claimed) / (2 * SLIGHT_SHARE * area.sum())).clamp(max=1)
        misses = 1 - 2 * overlap / (area + claimed).clamp(min=1e-9)
        return float((misses * weights).sum() / weights.sum())
