"""Worker processes: torch's DataLoader, with shared batch memory and clean shutdown."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils.signal_handling import _remove_worker_pids, _set_worker_pids

from seglab.core.allocator import gc_paused, keep_freed_memory
from seglab.core.errors import DataError, SeglabError
from seglab.core.parallel import STOP_SIGNALS
from seglab.data.batch_maker import BatchMaker, BuiltBatch
from seglab.data.sampling import BatchIndices
from seglab.data.shared_memory import SharedMemory

FORKS = sys.platform == "linux"
SECONDS_BETWEEN_PARENT_CHECKS = 0.2
FORKED_WORKER_BYTES, SPAWNED_WORKER_BYTES = 128 << 20, 512 << 20
"""The memory of a worker without its batches. A spawned worker imports its own copy of torch."""
MOST_SPAWNED_WORKERS = 4
WORKER_DIED = (
    "A loader worker has died, most often for lack of memory. Lower hardware.num_workers or "
    "batch_size; with hardware.num_workers=0, any other cause will show."
)


@dataclass(frozen=True, kw_only=True)
class Workers:
    """The options of the loader's worker processes. `count=0` loads in the main process."""

    count: int = 0
    prefetch_factor: int = 2
    persistent: bool = True
    pin_memory: bool = False
    memory: float | None = None
    """The bytes that the workers of one loader may use. None keeps `count` as it is."""

    def fitted(self, batch_bytes: int) -> "Workers":
        """Return these options with no more workers than fit in `memory`, but at least one."""
        if self.memory is None:
            return self
        # A worker builds one batch while others wait, and pinning copies each that waits.
        batches = 1 + self.prefetch_factor * (2 if self.pin_memory else 1)
        each = batches * batch_bytes + (FORKED_WORKER_BYTES if FORKS else SPAWNED_WORKER_BYTES)
        count = self.count if FORKS else min(self.count, MOST_SPAWNED_WORKERS)
        return replace(self, count=min(count, max(int(self.memory // each), 1)))


class WorkerPool(DataLoader):
    """A set of loader worker processes, which serves one iteration over batches at a time."""

    def __init__(self, maker: BatchMaker, workers: Workers) -> None:
        self._requests = _Requests()
        self.owner: int | None = os.getpid()
        """The process that may use the workers. None once they are closed."""
        # A daemonic process, such as one of a multiprocessing.Pool, may have no children.
        count = 0 if multiprocessing.current_process().daemon else workers.count
        dataset = _BatchDataset(maker, count, workers.prefetch_factor)
        for_workers: dict[str, Any] = {
            "num_workers": count,
            "prefetch_factor": workers.prefetch_factor,
            "persistent_workers": True,
            "worker_init_fn": dataset.start_worker,
            # Given explicitly, because joblib's own start method cannot start these workers.
            "multiprocessing_context": "fork" if FORKS else "spawn",
        }
        super().__init__(
            dataset,
            batch_size=None,
            sampler=self._requests,
            pin_memory=workers.pin_memory,
            generator=torch.Generator(),  # Or each pass would use the global generator.
            **(for_workers if count else {}),
        )

    def serve(self, requests: Iterable[BatchIndices]) -> Iterator[BuiltBatch | SeglabError]:
        """Yield the requested batches, and discard what is left of earlier requests."""
        self._requests.current = requests
        if not self.num_workers:
            yield from self
            return
        try:
            batches = self._start() if self._iterator is None else iter(self)
            while built := _next_batch(batches):
                yield built
        except RuntimeError as error:
            if not str(error).startswith("DataLoader worker (pid"):
                raise
            raise DataError(WORKER_DIED) from error

    def close(self) -> None:
        running: Any = self._iterator
        if running is not None and self.owner == os.getpid():
            running._shutdown_workers()
        self._iterator = self.owner = None

    def check_worker_number_rationality(self) -> None:
        """Skip torch's warning, as more workers than cores is reasonable on slow storage."""

    def _start(self) -> Any:
        # A new worker must not run the finalisers of its parent's garbage, such as older loaders.
        with gc_paused(), ExitStack() as undo:
            if FORKS:  # Workers keep Ctrl-C and SIGTERM blocked, so that training can save first.
                before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
                undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
            elif b"__main__" not in pickle.dumps(self.dataset):  # Do not rerun the user's script.
                undo.callback(sys.modules.update, {"__main__": sys.modules["__main__"]})
                sys.modules["__main__"] = ModuleType("__main__")
            batches: Any = iter(self)
        _remove_worker_pids(id(batches))
        batches._worker_pids_set = False
        return batches


def _next_batch(batches: Any) -> BuiltBatch | SeglabError | None:
    """Wait for a batch. Only meanwhile may torch's signal handler raise for a dead worker."""
    try:
        _set_worker_pids(id(batches), tuple(each.pid for each in batches._workers))
        if not all(each.is_alive() for each in batches._workers):
            raise DataError(WORKER_DIED)
        return next(batches, None)
    finally:
        _remove_worker_pids(id(batches))


class _Requests:
    """The DataLoader's sampler. Setting `current` starts a new pass with the same workers."""

    current: Iterable[BatchIndices] = ()

    def __iter__(self) -> Iterator[BatchIndices]:
        return iter(self.current)


class _BatchDataset(Dataset):
    """A torch Dataset of whole batches. It returns a `SeglabError` to avoid torch's traceback."""

    def __init__(self, maker: BatchMaker, workers: int, prefetch: int) -> None:
        self._maker, self._parent = maker, os.getpid()
        self._memory = SharedMemory(workers, prefetch) if workers and FORKS else None

    def start_worker(self, worker: int) -> None:
        cv2.setNumThreads(0)
        gc.freeze()  # A collection would touch, and so copy, every object of the parent.
        gc.enable()
        keep_freed_memory(256 << 20)
        if self._memory:
            self._memory.claim(worker)
            threading.Thread(target=self._follow_parent, daemon=True).start()
        else:
            for number in STOP_SIGNALS - {signal.SIGTERM}:
                signal.signal(number, signal.SIG_IGN)

    def __getitem__(self, request: BatchIndices) -> BuiltBatch | SeglabError:
        try:
            if self._memory is None:
                return self._maker.make(request)
            batch, skipped = self._maker.make(request, self._memory.empty)
        except SeglabError as error:
            return error
        packed = batch and {key: self._memory.pack(key, tensor) for key, tensor in batch.items()}
        return BuiltBatch(packed, skipped)

    def _follow_parent(self) -> None:
        """Exit this worker, even mid-batch, when its parent process dies or sends it SIGTERM."""
        while os.getppid() == self._parent:
            received = signal.sigtimedwait({signal.SIGTERM}, SECONDS_BETWEEN_PARENT_CHECKS)
            if received is not None and received.si_pid == self._parent:
                break
        os._exit(0)
