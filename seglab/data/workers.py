"""Worker processes: torch's DataLoader, with shared batch memory and orderly ends."""

import gc
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils.signal_handling import _remove_worker_pids, _set_worker_pids

from seglab.core.allocator import collection_paused, keep_freed_memory
from seglab.core.errors import DataError, SeglabError
from seglab.core.parallel import STOP_SIGNALS
from seglab.data.batch_maker import BatchMaker, BuiltBatch
from seglab.data.sampling import BatchIndices
from seglab.data.shared_memory import SharedMemory, WorkerMemory

log = logging.getLogger(__name__)

FORKS = sys.platform == "linux"
SECONDS_BETWEEN_PARENT_CHECKS = 0.2
WORKER_DIED = (
    "A loader worker has died, most often for lack of memory. Lower hardware.num_workers or "
    "batch_size; with hardware.num_workers=0, any other cause will show."
)


@dataclass(frozen=True, kw_only=True)
class Workers:
    """How batches are made: by `count` processes, or with 0 in the caller's own."""

    count: int = 0
    prefetch_factor: int = 2
    persistent: bool = True
    pin_memory: bool = False


class WorkerPool:
    """A group of workers that serves one series of orders at a time."""

    def __init__(self, maker: BatchMaker, workers: Workers) -> None:
        self.owner = os.getpid()
        self._orders = _Orders()
        # A daemonic process, such as one of a multiprocessing.Pool, may have no children.
        count = 0 if multiprocessing.current_process().daemon else workers.count
        options: dict[str, Any] = {}
        if count:
            options = {
                "prefetch_factor": workers.prefetch_factor,
                "persistent_workers": True,
                "worker_init_fn": _start_worker,
                # Named outright, because joblib's own start method cannot start these workers.
                "multiprocessing_context": "fork" if FORKS else "spawn",
            }
        self._loader = _QuietDataLoader(
            _BatchDataset(maker, count, workers.prefetch_factor),
            batch_size=None,
            sampler=self._orders,
            num_workers=count,
            collate_fn=_unchanged,
            pin_memory=workers.pin_memory,
            generator=torch.Generator(),  # Else each pass would draw from the global one.
            **options,
        )

    def serve(self, orders: Iterable[BatchIndices]) -> Iterator[BuiltBatch | SeglabError]:
        """Start on `orders`, dropping whatever is left of earlier ones."""
        self._orders.current = orders
        starts = self._loader.num_workers > 0 and self._loader._iterator is None
        # A new worker must not run the finalisers of its parent's garbage, such as older loaders.
        with (
            _stop_signals_blocked(),
            collection_paused(),
            _script_hidden(self._loader, starts),
            _death_explained(),
        ):
            batches: Any = iter(self._loader)
        if not self._loader.num_workers:
            return batches
        if starts:  # torch would report a worker's death from a signal handler, in mid-step.
            _remove_worker_pids(id(batches))
            batches._worker_pids_set = False
        return _watched(batches)

    def close(self) -> None:
        """Stop the processes now."""
        running, self._loader._iterator = self._loader._iterator, None
        if running is not None and os.getpid() == self.owner:
            running._shutdown_workers()  # type: ignore[attr-defined]


def _watched(batches: Any) -> Iterator[BuiltBatch | SeglabError]:
    """torch's handler is on only while waiting: a worker may die with half a message sent."""
    while True:
        with _death_explained():
            try:
                _set_worker_pids(id(batches), tuple(each.pid for each in batches._workers))
                if not all(each.is_alive() for each in batches._workers):
                    raise DataError(WORKER_DIED)
                made = next(batches, None)
            finally:
                _remove_worker_pids(id(batches))
        if made is None:
            return
        yield made


@contextmanager
def _death_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker (pid"):
            raise
        raise DataError(WORKER_DIED) from error


class _QuietDataLoader(DataLoader):
    def check_worker_number_rationality(self) -> None:
        """More workers than cores is a fair choice for slow storage."""


class _Orders:
    """The DataLoader's sampler, whose content changes while the workers live on."""

    current: Iterable[BatchIndices] = ()

    def __iter__(self) -> Iterator[BatchIndices]:
        return iter(self.current)


class _BatchDataset(Dataset):
    """Errors travel as values, because torch would wrap them in a traceback."""

    def __init__(self, maker: BatchMaker, workers: int, prefetch: int) -> None:
        self._maker, self._prefetch = maker, prefetch
        self._parent = os.getpid()
        self._memory: WorkerMemory | None = None
        self._shared = None
        if workers and FORKS:
            try:
                self._shared = SharedMemory(workers)
            except (OSError, AttributeError) as error:
                log.warning(
                    "There is no shared memory for batches (%s), so they are slowly copied. "
                    "Lift `ulimit -v` and `ulimit -f`, or set hardware.num_workers=0.",
                    error,
                )

    def start_in(self, worker: int) -> None:
        if FORKS:
            self._memory = WorkerMemory(self._shared, worker, self._prefetch)
            threading.Thread(target=_follow_parent, args=[self._parent], daemon=True).start()
        else:
            for number in STOP_SIGNALS - {signal.SIGTERM}:
                signal.signal(number, signal.SIG_IGN)

    def __getitem__(self, order: BatchIndices) -> BuiltBatch | SeglabError:
        try:
            if self._memory is None:
                return self._maker.make(order)
            batch, skipped = self._maker.make(order, self._memory.empty)
        except SeglabError as error:
            return error
        packed = batch and {key: self._memory.pack(key, tensor) for key, tensor in batch.items()}
        return BuiltBatch(packed, skipped)


def _unchanged(made: Any) -> Any:
    return made


def _start_worker(worker: int) -> None:
    cv2.setNumThreads(0)
    gc.freeze()  # A collection would touch, and so copy, every object inherited from the parent.
    gc.enable()
    keep_freed_memory(256 << 20)
    info = torch.utils.data.get_worker_info()
    assert info is not None and isinstance(info.dataset, _BatchDataset)
    info.dataset.start_in(worker)


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Workers forked in here stay deaf to signals meant for the run, which may want to save."""
    if not FORKS:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _script_hidden(loader: DataLoader, starts: bool) -> Iterator[None]:
    """A spawned worker runs the user's script again. Spare it, unless it needs a class of that."""
    script = sys.modules["__main__"]
    if starts and not FORKS and b"__main__" not in pickle.dumps(loader.dataset):
        sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _follow_parent(parent: int) -> None:
    """End this worker when its parent dies or terminates it, even in the middle of a batch."""
    while os.getppid() == parent:
        received = signal.sigtimedwait({signal.SIGTERM}, SECONDS_BETWEEN_PARENT_CHECKS)
        if received is not None and received.si_pid == parent:
            break
    os._exit(0)
