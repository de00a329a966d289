"""seglab's data loaders. They are plain iterables, so Lightning cannot replace their sampling."""

from __future__ import annotations

import itertools
import logging
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from seglab.core.errors import SeglabError
from seglab.core.sample import Batch
from seglab.data.batch_maker import BatchMaker, nothing_readable
from seglab.data.sampling import BatchIndices, TrainingPlan
from seglab.data.workers import WorkerPool, Workers

log = logging.getLogger(__name__)
MAX_SKIPS_LOGGED = 10


class SplitBatches:
    """Runs the loader workers of one split, reusing them across epochs, and counts bad files."""

    def __init__(self, maker: BatchMaker, workers: Workers) -> None:
        self.maker, self._workers = maker, workers
        self.skipped: set[int] = set()
        self.times_closed = 0
        self._pools: weakref.WeakSet[WorkerPool] = weakref.WeakSet()
        self._idle: WorkerPool | None = None

    def batches(self, requests: Iterable[BatchIndices]) -> Iterator[Batch]:
        """Yield a batch for each `BatchIndices`. Concurrent iterations get separate workers."""
        pool, self._idle = self._idle, None
        if pool is None or pool.owner != os.getpid():
            pool = WorkerPool(self.maker, self._workers)
            self._pools.add(pool)
        try:
            for built in pool.serve(requests):
                if isinstance(built, SeglabError):
                    raise built
                for index, fault in built.skipped.items():
                    if index not in self.skipped and len(self.skipped) < MAX_SKIPS_LOGGED:
                        log.warning("Skipped %s: %s", fault.file, fault.detail)
                    self.skipped.add(index)
                if built.batch is not None:
                    yield built.batch
                elif len(self.skipped) == len(self.maker.samples):
                    raise nothing_readable(built.skipped)
        except GeneratorExit:  # The caller has left its loop, and the workers are unharmed.
            pass
        except BaseException:
            pool.close()
            raise
        if self._workers.persistent and self._idle is None:
            self._idle = pool
        else:
            pool.close()

    def close(self) -> None:
        self.times_closed += 1
        for pool in self._pools:
            pool.close()


class Loader:
    """Yields the batches with these `numbers` at every iteration.

    `split` builds the batches. If `indexed_split` is given, it builds those of `indexed()`.
    """

    def __init__(
        self,
        split: SplitBatches,
        batch_indices: Callable[[int], BatchIndices],
        numbers: range,
        indexed_split: SplitBatches | None = None,
    ) -> None:
        self._split, self._indices, self._numbers = split, batch_indices, numbers
        self._indexed_split = indexed_split or split
        self.dataset = split.maker.samples.source
        self.seconds_waiting = 0.0
        """How long callers have waited for batches, over all iterations."""

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Batch]:
        # Nothing starts until the first batch is asked for: Lightning creates unused iterators.
        asked = time.perf_counter()
        for batch in self._pass():
            self.seconds_waiting += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def indexed(self, with_mask: bool = False) -> Loader:
        """Return a loader for scoring. Batches add `index`: each sample's, or -1 for padding."""
        return self._requesting(self._indexed_split, with_index=True, with_mask=with_mask)

    def compact(self) -> Loader:
        """Return a loader whose images and masks stay uint8, so that they reach a GPU sooner."""
        return self._requesting(self._split, compact=True)

    def repeating(self, count: int) -> Loader:
        """Return a loader that cycles through the first `count` batches."""
        return Loader(self._split, lambda n: self._indices(n % count), self._numbers)

    def part(self, numbers: range, rows: range) -> Loader:
        """Return a loader of some `rows` of some batches, for one Cerebras input worker."""
        return Loader(self._split, lambda n: self._indices(n).part(rows), numbers)

    def _requesting(self, split: SplitBatches, **flags: Any) -> Loader:
        return Loader(split, lambda n: self._indices(n)._replace(**flags), self._numbers)

    def _pass(self) -> Iterator[Batch]:
        return self._split.batches(map(self._indices, self._numbers))


class EpochCounter:
    """Holds the next training epoch's number, which Lightning sets by calling `set_epoch`."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class EpochLoader(Loader):
    """A loader that yields one new epoch per iteration. `prefetch` starts the next one early."""

    def __init__(
        self, split: SplitBatches, plan: TrainingPlan, counter: EpochCounter, prefetch: bool
    ) -> None:
        super().__init__(split, plan.batch_indices, range(plan.batches_per_epoch))
        self.sampler, self._prefetch = counter, prefetch
        self._paused: dict[tuple[int, int], Iterator[Batch]] = {}
        """The iterator left from the last epoch, keyed by (next batch number, `times_closed`)."""

    def _pass(self) -> Iterator[Batch]:
        start = self.sampler.epoch * len(self)
        stop = start + len(self)
        self.sampler.epoch += 1
        numbers = itertools.count(start) if self._prefetch else range(start, stop)
        paused = self._paused.pop((start, self._split.times_closed), None)
        self._paused.clear()
        batches = paused or self._split.batches(map(self._indices, numbers))
        for number, batch in zip(range(start, stop), batches, strict=False):
            if self._prefetch and number == stop - 1:
                self._paused[stop, self._split.times_closed] = batches
            yield batch
