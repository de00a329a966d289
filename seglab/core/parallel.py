"""Counting the usable CPU cores and memory, and a parallel map that uses threads."""

from __future__ import annotations

import math
import os
import signal
import threading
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
CONTAINER_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
CONTAINER_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
WARNING_SIGNALS = {number for number in signal.Signals if number.name.startswith("SIGUSR")}
"""The signals that a scheduler sends shortly before a job's time limit. Windows has none."""
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, *WARNING_SIGNALS}

_FILTERS = threading.RLock()


def available_cores() -> int:
    """Return the number of usable cores, within the affinity mask and job or container limits."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(filter(None, [cores or 1, slurm.cores_on_node()]))
    try:
        quota, period = CONTAINER_CPU_QUOTA.read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # No container, or a quota of "max".
        return cores


def available_memory() -> int:
    """Return this machine's memory in bytes, within job or container limits."""
    memory = min(filter(None, [psutil.virtual_memory().total, slurm.memory_on_node()]))
    try:
        return min(memory, int(CONTAINER_MEMORY_LIMIT.read_text()))
    except (OSError, ValueError):  # No container, or a limit of "max".
        return memory


@contextmanager
def without_warnings(kind: type[Warning] = Warning) -> Iterator[None]:
    """Suppress warnings. The lock is needed because `catch_warnings` is not thread-safe."""
    with _FILTERS, warnings.catch_warnings():
        warnings.simplefilter("ignore", kind)
        yield


def parallel_map(
    work: Callable[[Job], Result], jobs: Sequence[Job], threads: int | None = None
) -> Iterator[Result]:
    """Yield `work(job)` for each job, in order, using a thread pool.

    Threads suffice because image decoders release the GIL, and unlike processes they work in
    notebooks. Jobs well under a millisecond contend for the GIL, so pass those in batches.
    """
    with ThreadPoolExecutor(threads or min(available_cores(), MOST_THREADS)) as pool:
        for start in range(0, len(jobs), JOBS_QUEUED):
            yield from pool.map(work, jobs[start : start + JOBS_QUEUED])
