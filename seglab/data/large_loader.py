"""Validation on images that are too large to become a batch of floats."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from seglab.core.errors import Fault
from seglab.core.sample import Batch, Sample
from seglab.data.batch_maker import BuiltBatch
from seglab.data.loader import Loader, SplitBatches
from seglab.data.sampling import BatchIndices
from seglab.inference.lazy_image import prepare_unread
from seglab.transforms.pipeline import Pipeline

FILLER_SIDE = 64


class LargeLoader(Loader):
    """Batches of one image. Those of `indexed()`, which seglab scores, have an `LazyImage` image.

    They are made in this process, since the file is read while the model runs.
    """

    def __init__(
        self,
        split: SplitBatches,
        order: Callable[[int], BatchIndices],
        numbers: range,
        steps: Pipeline,
    ) -> None:
        super().__init__(split, order, numbers)
        self._steps = steps

    def indexed(self) -> Loader:
        return _UnreadLoader(self._split, self._order, self._numbers, self._steps)


class _UnreadLoader(LargeLoader):
    def _pass(self) -> Iterator[Batch]:
        for order in map(self._order, self._numbers):
            skipped: dict[int, Fault] = {}
            batches = [self._batch(*read[:2]) for read in self._split.maker.read(order, skipped)]
            self._split.count_skips(BuiltBatch(batches[0] if batches else None, skipped))
            if not batches and order.least:
                batches = [self._batch(self._filler(), -1)]
            while batches:  # Not kept here while the next is read.
                yield batches.pop()

    def _batch(self, sample: Sample, index: int) -> Batch:
        prepared, images = prepare_unread(replace(sample, nodata_mask=None), self._steps)
        assert prepared.truth is not None and prepared.placement is not None
        dtype = np.uint8 if prepared.truth.dtype == np.uint8 else np.int32
        return {
            "image": images,
            "truth": torch.from_numpy(np.require(prepared.truth, dtype, ["C", "W"]))[None],
            "placement": torch.from_numpy(prepared.placement.to_array())[None],
            "index": torch.tensor([index]),
        }

    def _filler(self) -> Sample:
        def black(channels: int) -> np.ndarray:
            return np.zeros((FILLER_SIDE, FILLER_SIDE, channels), np.uint8)

        layout = self._steps.layout
        extras = {name: black(channels) for name, channels in layout.extras}
        return Sample("filler", black(layout.channels), black(1)[..., 0], extras=extras)
