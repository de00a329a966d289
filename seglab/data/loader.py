"""What callers iterate over. These are plain iterables, so Lightning never shards them again."""

from __future__ import annotations

import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator

import torch

from seglab.core.errors import SeglabError
from seglab.core.sample import Batch
from seglab.data.batch_maker import BatchMaker, BuiltBatch, nothing_readable
from seglab.data.sampling import BatchIndices, TrainingPlan
from seglab.data.workers import WorkerPool, Workers

log = logging.getLogger(__name__)
SKIPS_NAMED = 10


class SplitBatches:
    """The batches of one split. It keeps its workers between passes, and counts skipped files."""

    def __init__(self, maker: BatchMaker, workers: Workers) -> None:
        self.maker, self._workers = maker, workers
        self.skipped: set[int] = set()
        self._pools: list[WorkerPool] = []
        self._idle: WorkerPool | None = None
        self.times_closed = 0

    def batches(self, orders: Iterable[BatchIndices]) -> Iterator[Batch]:
        """The batch for each order. Passes that overlap in time each get workers of their own."""
        pool = self._take_pool()
        try:
            for made in pool.serve(orders):
                if isinstance(made, SeglabError):
                    raise made
                self.count_skips(made)
                if made.batch is not None:
                    yield made.batch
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

    def count_skips(self, made: BuiltBatch) -> None:
        """Name the files that a batch has passed over. If no other is left, that is an error."""
        for index, fault in made.skipped.items():
            if index not in self.skipped:
                self.skipped.add(index)
                if len(self.skipped) <= SKIPS_NAMED:
                    log.warning("Skipped %s: %s", fault.file, fault.detail)
        if len(self.skipped) == len(self.maker.samples) and made.batch is None:
            raise nothing_readable(made.skipped)


class Loader:
    """Certain batches of a plan, the same ones at each iteration."""

    def __init__(
        self, split: SplitBatches, order: Callable[[int], BatchIndices], numbers: range
    ) -> None:
        self._split, self._order, self._numbers = split, order, numbers
        self.dataset = split.maker.samples
        self.seconds_waiting = 0.0
        """How long callers have waited for batches, over all iterations."""

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Batch]:
        # Nothing starts until the first batch is asked for: Lightning makes iterators to spare.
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
        """These evaluation batches with `index`: each row's position in the split, or -1."""
        return _IndexedLoader(self._split, self._order, self._numbers)

    def repeating(self, count: float) -> Loader:
        """As many batches, all repeats of the first `count`. Below 1: a share of an epoch."""
        epoch = len(self.dataset) / len(self._order(0).indices)
        distinct = max(round(count * epoch if count < 1 else count), 1)
        return Loader(self._split, lambda number: self._order(number % distinct), self._numbers)

    def part(self, numbers: range, rows: range) -> Loader:
        """Only these rows of these batches, for a runtime that deals out uneven shares."""
        return Loader(self._split, lambda number: self._order(number).part(rows), numbers)

    def _pass(self) -> Iterator[Batch]:
        return self._split.batches(map(self._order, self._numbers))


class _IndexedLoader(Loader):
    def _pass(self) -> Iterator[Batch]:
        orders = map(self._order, self._numbers)
        for batch in super()._pass():
            for order in orders:  # An order whose samples were all skipped gives no batch.
                positions = [index for index in order.indices if index not in self.skipped]
                if positions or order.least:
                    fillers = [-1] * (len(batch["image"]) - len(positions))
                    yield {**batch, "index": torch.tensor(positions + fillers)}
                    break


class EpochCounter:
    """The number of the next training pass. Lightning sets it, as it would on a sampler."""

    def __init__(self) -> None:
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`."""
        self.epoch = epoch


class EpochLoader(Loader):
    """Each iteration is the next epoch of training."""

    def __init__(
        self, split: SplitBatches, plan: TrainingPlan, counter: EpochCounter, endless: bool
    ) -> None:
        super().__init__(split, plan.order, range(plan.batches_per_epoch))
        self.sampler = counter
        self._endless = endless
        self._ahead: tuple[tuple[int, int], Iterator[Batch]] | None = None

    def _pass(self) -> Iterator[Batch]:
        start = self.sampler.epoch * len(self)
        self.sampler.epoch += 1
        if self._endless:
            return self._endless_pass(start)
        return self._split.batches(map(self._order, range(start, start + len(self))))

    def _endless_pass(self, start: int) -> Iterator[Batch]:
        """Workers run on into the next epoch, whose pass takes over their batches."""
        if self._ahead is not None and self._ahead[0] == (start, self._split.times_closed):
            batches = self._ahead[1]
        else:
            batches = self._split.batches(map(self._order, itertools.count(start)))
        self._ahead = None
        yield from itertools.islice(batches, len(self) - 1)
        last = next(batches)
        self._ahead = (start + len(self), self._split.times_closed), batches
        yield last
