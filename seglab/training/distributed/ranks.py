"""Connecting the ranks of a run, and exchanging values other than gradients between them."""

from __future__ import annotations

import gc
import itertools
import json
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from seglab.core.console import quiet
from seglab.core.errors import Interrupted, SeglabError
from seglab.data.sampling import Shard
from seglab.training.distributed.environment import DistributedEnvironment


def check_reachable(store: dist.Store, place: DistributedEnvironment) -> None:
    """Raise an error on every rank if any node's host name resolves to a loopback address.

    gloo listens on the address of the host name, which on Debian and Ubuntu is 127.0.1.1.
    """
    store.set(f"host/{place.rank}", json.dumps([socket.gethostname(), _loopback_fault()]))
    hosts = dict(json.loads(store.get(f"host/{rank}")) for rank in range(place.count))
    if place.rank == 0:  # Rank zero hosts the store, so it waits until the others have read.
        store.wait([f"read/{rank}" for rank in range(1, place.count)])
    else:
        store.set(f"read/{place.rank}", "")
    if len(hosts) > 1 and (faults := [fault for fault in hosts.values() if fault]):
        raise SeglabError(
            f"{faults[0]}\nOn each machine, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the "
            "interface that leads to the others, or give the name its real address in /etc/hosts."
        )


def _loopback_fault() -> str | None:
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    host = socket.gethostname()
    try:
        address = str(socket.getaddrinfo(host, None)[0][4][0])
    except OSError:
        address = "no address"
    if not address.startswith(("127.", "::1", "no address")):
        return None
    interfaces = ", ".join(name for name in psutil.net_if_addrs() if not name.startswith("lo"))
    return (
        f"The host name {host} resolves to {address}, so the other machines cannot reach it. "
        f"Its network interfaces: {interfaces or 'none'}."
    )


Shared = TypeVar("Shared")

RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
RANK_ZERO_TIMEOUT = timedelta(hours=24)
"""The other ranks wait while rank zero copies and checks the data, which can take hours."""
POLL_SECONDS = 0.1
ACKNOWLEDGE_SECONDS = 3.0
EXIT_GRACE_SECONDS = 15.0

_runs_in_this_process = itertools.count()


@dataclass(frozen=True)
class Ranks:
    """Collective operations between the ranks. With one rank, each returns its input."""

    place: DistributedEnvironment
    group: Any = None
    """A gloo process group on the CPU, so that small messages never wait for a GPU."""

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is rank zero, which alone reads and writes the run folder."""
        return self.place.rank == 0

    @property
    def shard(self) -> Shard:
        return Shard(self.place.rank, self.place.count)

    def share(self, value: Shared) -> Shared:
        """Broadcast rank zero's value to all ranks."""
        values = [value]
        if self.group is not None:
            dist.broadcast_object_list(values, src=0, group=self.group)
        return values[0]

    def gather(self, value: Shared) -> list[Shared]:
        """Return the values of all ranks, in rank order."""
        values = [value] * self.place.count
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def mean(self, *numbers: float) -> list[float]:
        """Average each number over the ranks."""
        if self.group is None:
            return list(map(float, numbers))
        totals = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(totals, group=self.group)
        return (totals / self.place.count).tolist()

    def copy_from_rank_zero(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor in place with rank zero's."""
        for tensor in tensors if self.group is not None else ():
            dense = tensor.contiguous()
            dist.broadcast(dense, src=0)
            tensor.copy_(dense)


@contextmanager
def join_ranks(place: DistributedEnvironment, device: torch.device) -> Iterator[Ranks]:
    """Initialise the process group. Inside this context, one rank's error is raised on all."""
    if place.count == 1:
        yield Ranks(place)
        return
    # A failed job's Trainer holds its connections, and the other ranks wait until they close.
    gc.collect()
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(place.gpu(torch.cuda.device_count()))
    # Each job of a sweep, and each torchrun restart, needs its own keys in the store.
    prefix = f"seglab/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs_in_this_process)}"
    store, watched = (dist.PrefixStore(prefix, store) for store in _connect(place))
    if place.nodes > 1:
        check_reachable(store, place)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo", store=store, rank=place.rank, world_size=place.count
    )
    silent = ["seglab"] if place.rank else []
    try:
        with _FailureWatch(watched, place), quiet(*silent, level=logging.WARNING):
            yield Ranks(place, dist.new_group(backend="gloo", timeout=RANK_ZERO_TIMEOUT))
    finally:
        dist.destroy_process_group()


@cache
def _connect(place: DistributedEnvironment) -> tuple[dist.Store, dist.Store]:
    """Open two connections to the store, so that waiting on one does not block the other."""
    if place.file is not None:
        return dist.FileStore(place.file, -1), dist.FileStore(place.file, -1)
    os.environ.update(MASTER_ADDR=place.address, MASTER_PORT=str(place.port))
    try:
        meeting = dist.rendezvous("env://", place.rank, place.count, timeout=RENDEZVOUS_TIMEOUT)
        return next(meeting)[0], dist.TCPStore(
            place.address, place.port, timeout=RENDEZVOUS_TIMEOUT
        )
    except RuntimeError as error:
        raise SeglabError(
            f"The {place.count} ranks did not meet at {place.address}:{place.port}: "
            f"{str(error).splitlines()[0]}\nCheck that all were started (under SLURM, with srun) "
            "and can reach that address; MASTER_ADDR and MASTER_PORT change it."
        ) from error


class _FailureWatch:
    """Shares a rank's error with the other ranks through the store.

    They then report that error instead of the lost connection that it causes.
    """

    def __init__(self, store: dist.Store, place: DistributedEnvironment) -> None:
        self._store, self._place = store, place
        self._failure: str | None = None
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._leaving.set()
        self._thread.join()
        if not isinstance(error, Exception) or isinstance(error, Interrupted):
            return
        if self._failure is not None and not isinstance(error, SeglabError):
            raise SeglabError(self._failure) from None
        text = str(error) if isinstance(error, SeglabError) else f"{type(error).__name__}: {error}"
        with suppress(RuntimeError):  # The store is gone if rank zero was killed.
            self._publish(f"Rank {self._place.rank} failed: {text}")

    def _publish(self, message: str) -> None:
        self._store.compare_set("failure", "", message)
        deadline = time.monotonic() + ACKNOWLEDGE_SECONDS
        heard = self._store.add("heard", 1 if self._failure is None else 0)
        while heard < self._place.count and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            heard = self._store.add("heard", 0)

    def _watch(self) -> None:
        with suppress(RuntimeError):
            while not self._store.check(["failure"]):
                if self._leaving.wait(POLL_SECONDS):
                    return
            self._failure = self._store.get("failure").decode()
            self._store.add("heard", 1)
        # A rank that waits in a GPU collective never notices that the other has gone.
        if self._failure is not None and not self._leaving.wait(EXIT_GRACE_SECONDS):
            print(f"Error: {self._failure}", file=sys.stderr, flush=True)
            os._exit(1)
