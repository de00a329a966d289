"""What this machine offers, and doing one job for each of many items on its cores."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import psutil

from seglab.core import slurm

Job = TypeVar("Job")
Result = TypeVar("Result")

JOBS_QUEUED = 256
MOST_THREADS = 16
QUICK_SECONDS = 0.0003
"""Threads make shorter jobs slower, as they spend the time passing the interpreter's lock."""
CONTAINER_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
CONTAINER_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
WARNING_SIGNALS = {number for number in signal.Signals if number.name.startswith("SIGUSR")}
"""What a scheduler sends some time before a job's end. Windows has none."""
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, *WARNING_SIGNALS}

_FILTERS = threading.RLock()


def available_cores() -> int:
    """The cores that this process may use, within its affinity mask, job and container."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(filter(None, [cores or 1, slurm.cores_here()]))
    try:
        quota, period = CONTAINER_CPU_QUOTA.read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # No container, or a quota of "max".
        return cores


def available_memory() -> int:
    """The bytes that this machine has, within the limits of the job and the container."""
    memory = min(filter(None, [psutil.virtual_memory().total, slurm.memory_here()]))
    try:
        return min(memory, int(CONTAINER_MEMORY_LIMIT.read_text()))
    except (OSError, ValueError):  # No container, or a limit of "max".
        return memory


@contextmanager
def without_warnings(kind: type[Warning] = Warning) -> Iterator[None]:
    """One thread at a time: two that overlapped would leave the filter on for good."""
    with _FILTERS, warnings.catch_warnings():
        warnings.simplefilter("ignore", kind)
        yield


def in_parallel(
    work: Callable[[Job], Result], jobs: Sequence[Job], threads: int | None = None
) -> Iterator[Result]:
    """Results in order. Decoders release the interpreter's lock, and threads work in notebooks."""
    with ThreadPoolExecutor(threads or min(available_cores(), MOST_THREADS)) as pool:
        for start in range(0, len(jobs), JOBS_QUEUED):
            waiting = iter(jobs[start : start + JOBS_QUEUED])
            if start:  # A few long jobs must not wait for the first of them.
                yield from _while_quick(work, waiting)
            yield from pool.map(work, waiting)


def _while_quick(work: Callable[[Job], Result], jobs: Iterator[Job]) -> Iterator[Result]:
    """Does jobs in this thread, until they prove worth handing to others."""
    seconds = 0.0
    for done, job in enumerate(jobs, 1):
        began = time.perf_counter()
        result = work(job)
        seconds += time.perf_counter() - began
        yield result
        if seconds > QUICK_SECONDS * done:
            return
