"""Timing a stream of batches, each trial in a process of its own."""

from __future__ import annotations

import itertools
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import psutil
import torch

from benchmarks.workloads import WORKERS, Batches, Workload

Result = TypeVar("Result")


class Trial(NamedTuple):
    """One measurement of a steady stream."""

    rate: float
    """Samples a second."""
    worker_bytes: int
    """The private memory of the largest worker."""


@dataclass(frozen=True)
class Stopwatch:
    """How long a trial lasts, and on which clock."""

    seconds: float
    cpu_time: bool

    def now(self) -> float:
        """Wall time or, for a busy machine, the time the work would take on two idle cores."""
        if not self.cpu_time:
            return time.perf_counter()
        family = [psutil.Process(), *psutil.Process().children()]
        return sum(sum(process.cpu_times()[:2]) for process in family) / WORKERS

    def steady(self, work: Workload, batches: Batches) -> Trial:
        """The rate after a warm-up, with a consumer that takes no time."""
        check_batch(work, *next(batches))
        self._take(batches, WORKERS - 1)
        self._run_for(batches, self.seconds / 4)
        count, seconds = self._run_for(batches, self.seconds)
        workers = map(_private_bytes, psutil.Process().children())
        return Trial(count * work.batch_size / seconds, max(workers, default=0))

    def first_epoch(self, work: Workload, start: Callable[[], Batches]) -> float:
        """Samples a second over one pass, including listing the files and starting the workers."""
        count = len(work.files.images) // work.batch_size
        began = self.now()
        batches = start()
        self._take(batches, count)
        return count * work.batch_size / (self.now() - began)

    def _run_for(self, batches: Batches, seconds: float) -> tuple[int, float]:
        """Workers finish at about the same moment, so batches are taken a whole round at a time."""
        began, count, until = self.now(), 0, time.perf_counter() + seconds
        while time.perf_counter() < until:
            self._take(batches, WORKERS)
            count += WORKERS
        return count, self.now() - began

    def _take(self, batches: Batches, count: int) -> None:
        for _ in itertools.islice(batches, count):
            pass


def check_batch(work: Workload, images: torch.Tensor, targets: torch.Tensor) -> None:
    """Refuse a contestant that stops short of the finished batch."""
    assert images.dtype == torch.float32 and images.shape == (work.batch_size, 3, *work.size)
    assert -2.2 < images.min() < 0 < images.max() < 2.7, "the images are not normalised"
    if work.segments:
        assert targets.dtype == torch.int64 and targets.shape == (work.batch_size, *work.size)
        assert ((targets < 19) | (targets == 255)).all(), "the label table was not applied"
    else:
        assert targets.shape == (work.batch_size,)


def isolated(job: Callable[[], Result]) -> Result:
    """The result of `job`, run in a forked process so that it leaves no workers or threads."""
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, context, initializer=_jobs.append, initargs=(job,)) as pool:
        return pool.submit(_run_job).result()


_jobs: list[Callable[[], Any]] = []


def _run_job() -> Any:
    return _jobs.pop()()


def _private_bytes(process: psutil.Process) -> int:
    """Written pages that no other process has, leaving out shared batches and mapped files."""
    maps = process.memory_maps(grouped=False)
    return sum(each.private_dirty for each in maps if each.perms.endswith("p"))
