"""The loaders that callers iterate over. They are plain iterables, which Lightning leaves as is."""

from __future__ import annotations

import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch

from seglab.core.errors import Fault, SeglabError
from seglab.core.sample import Batch, Sample
from seglab.data.batch_maker import BatchMaker, BuiltBatch, nothing_readable
from seglab.data.sampling import BatchIndices, TrainingPlan
from seglab.data.workers import WorkerPool, Workers
from seglab.inference.windows import prepare_lazily
from seglab.transforms.pipeline import Pipeline

log = logging.getLogger(__name__)
SKIPS_NAMED = 10


class SplitBatches:
    """Builds one split's batches. It keeps its workers between passes, and counts skipped files."""

    def __init__(self, maker: BatchMaker, workers: Workers) -> None:
        self.maker, self._workers = maker, workers
        self.skipped: set[int] = set()
        self._pools: list[WorkerPool] = []
        self._idle: WorkerPool | None = None
        self.times_closed = 0

    def batches(self, requests: Iterable[BatchIndices]) -> Iterator[Batch]:
        """Yield the batch for each request. Concurrent passes each get their own workers."""
        pool = self._take_pool()
        try:
            for built in pool.serve(requests):
                if isinstance(built, SeglabError):
                    raise built
                self.count_skips(built)
                if built.batch is not None:
                    yield built.batch
        except GeneratorExit:
            self._keep_pool(pool)
            raise
        except BaseException:
            self._close_pool(pool)
            raise
        self._keep_pool(pool)

    def close(self) -> None:
        """Stop all workers. A later pass starts new ones."""
        self._idle = None
        self.times_closed += 1
        for pool in list(self._pools):
            self._close_pool(pool)

    def _take_pool(self) -> WorkerPool:
        pool, self._idle = self._idle, None
        if pool is None or pool.owner != os.getpid():
            pool = WorkerPool(self.maker, self._workers)
            self._pools.append(pool)
        return pool

    def _keep_pool(self, pool: WorkerPool) -> None:
        if self._workers.persistent and self._idle is None and pool in self._pools:
            self._idle = pool
        else:
            self._close_pool(pool)

    def _close_pool(self, pool: WorkerPool) -> None:
        if pool in self._pools:
            self._pools.remove(pool)
            pool.close()

    def count_skips(self, built: BuiltBatch) -> None:
        """Record and log a batch's skipped files. Raise DataError once all have been skipped."""
        for index, fault in built.skipped.items():
            if index not in self.skipped:
                self.skipped.add(index)
                if len(self.skipped) <= SKIPS_NAMED:
                    log.warning("Skipped %s: %s", fault.file, fault.detail)
        if len(self.skipped) == len(self.maker.samples) and built.batch is None:
            raise nothing_readable(built.skipped)


class Loader:
    """Yields the batches with the given `numbers`, the same ones at each iteration."""

    def __init__(
        self, split: SplitBatches, batch_indices: Callable[[int], BatchIndices], numbers: range
    ) -> None:
        self._split, self._batch_indices, self._numbers = split, batch_indices, numbers
        self.dataset = split.maker.samples
        self.seconds_waiting = 0.0
        """How long callers have waited for batches, over all iterations."""

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Batch]:
        # Nothing starts until the first batch is asked for: Lightning creates unused iterators.
        batches = self._pass()
        while True:
            asked = time.perf_counter()
            batch = next(batches, None)
            self.seconds_waiting += time.perf_counter() - asked
            if batch is None:
                return
            yield batch

    @property
    def skipped(self) -> set[int]:
        """The source indices of the unreadable samples met so far."""
        return self._split.skipped

    def indexed(self) -> Loader:
        """A loader whose batches also hold `index`: each row's index in the split, or -1."""
        return _IndexedLoader(self._split, self._batch_indices, self._numbers)

    def repeating(self, count: float) -> Loader:
        """A loader that cycles through the first `count` batches, or that share of an epoch."""
        epoch = len(self.dataset) / len(self._batch_indices(0).indices)
        distinct = max(round(count * epoch if count < 1 else count), 1)
        return Loader(
            self._split, lambda number: self._batch_indices(number % distinct), self._numbers
        )

    def part(self, numbers: range, rows: range) -> Loader:
        """A loader of only these rows of these batches, for Cerebras' uneven worker shares."""
        return Loader(self._split, lambda number: self._batch_indices(number).part(rows), numbers)

    def _pass(self) -> Iterator[Batch]:
        return self._split.batches(map(self._batch_indices, self._numbers))


class _IndexedLoader(Loader):
    def _pass(self) -> Iterator[Batch]:
        requests = map(self._batch_indices, self._numbers)
        for batch in super()._pass():
            for request in requests:  # A request whose samples were all skipped gives no batch.
                positions = [index for index in request.indices if index not in self.skipped]
                if positions or request.min_size:
                    padding = [-1] * (len(batch["image"]) - len(positions))
                    yield {**batch, "index": torch.tensor(positions + padding)}
                    break


class EpochCounter:
    """The number of the next training pass. Lightning sets it, as it would on a sampler."""

    def __init__(self) -> None:
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass."""
        self.epoch = epoch


class EpochLoader(Loader):
    """Yields the next training epoch at each iteration."""

    def __init__(
        self, split: SplitBatches, plan: TrainingPlan, counter: EpochCounter, endless: bool
    ) -> None:
        super().__init__(split, plan.batch_indices, range(plan.batches_per_epoch))
        self.sampler = counter
        self._endless = endless
        self._ahead: tuple[tuple[int, int], Iterator[Batch]] | None = None

    def _pass(self) -> Iterator[Batch]:
        start = self.sampler.epoch * len(self)
        self.sampler.epoch += 1
        if self._endless:
            return self._endless_pass(start)
        return self._split.batches(map(self._batch_indices, range(start, start + len(self))))

    def _endless_pass(self, start: int) -> Iterator[Batch]:
        """Yield one epoch, and leave the workers prefetching for the next pass."""
        if self._ahead is not None and self._ahead[0] == (start, self._split.times_closed):
            batches = self._ahead[1]
        else:
            batches = self._split.batches(map(self._batch_indices, itertools.count(start)))
        self._ahead = None
        yield from itertools.islice(batches, len(self) - 1)
        last = next(batches)
        self._ahead = (start + len(self), self._split.times_closed), batches
        yield last


PADDING_SIDE = 64


class LargeLoader(Loader):
    """Validation batches of one image that is too large to convert to floats as a whole.

    The batches of `indexed()`, which seglab scores, hold a `LazyImage`. They are built in this
    process, since the file is read while the model runs.
    """

    def __init__(
        self,
        split: SplitBatches,
        batch_indices: Callable[[int], BatchIndices],
        numbers: range,
        pipeline: Pipeline,
    ) -> None:
        super().__init__(split, batch_indices, numbers)
        self._pipeline = pipeline

    def indexed(self) -> Loader:
        return _LazyImageLoader(self._split, self._batch_indices, self._numbers, self._pipeline)


class _LazyImageLoader(LargeLoader):
    def _pass(self) -> Iterator[Batch]:
        for request in map(self._batch_indices, self._numbers):
            skipped: dict[int, Fault] = {}
            batches = [self._batch(*read[:2]) for read in self._split.maker.read(request, skipped)]
            self._split.count_skips(BuiltBatch(batches[0] if batches else None, skipped))
            if not batches and request.min_size:
                batches = [self._batch(self._padding(), -1)]
            while batches:  # Popped, so that it can be freed while the next is read.
                yield batches.pop()

    def _batch(self, sample: Sample, index: int) -> Batch:
        prepared, images = prepare_lazily(replace(sample, nodata_mask=None), self._pipeline)
        assert prepared.truth is not None and prepared.placement is not None
        dtype = np.uint8 if prepared.truth.dtype == np.uint8 else np.int32
        return {
            "image": images,
            "truth": torch.from_numpy(np.require(prepared.truth, dtype, ["C", "W"]))[None],
            "placement": torch.from_numpy(prepared.placement.to_array())[None],
            "index": torch.tensor([index]),
        }

    def _padding(self) -> Sample:
        def black(channels: int) -> np.ndarray:
            return np.zeros((PADDING_SIDE, PADDING_SIDE, channels), np.uint8)

        spec = self._pipeline.spec
        extras = {name: black(channels) for name, channels in spec.extras}
        return Sample("padding", black(spec.channels), black(1)[..., 0], extras=extras)
