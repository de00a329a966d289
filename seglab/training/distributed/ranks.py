"""The processes of one run, and the little that they say to each other besides gradients."""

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
    """gloo listens where the host name resolves to, which on Debian and Ubuntu is 127.0.1.1."""
    store.set(f"host/{place.rank}", json.dumps([socket.gethostname(), _loopback_fault()]))
    hosts = dict(json.loads(store.get(f"host/{rank}")) for rank in range(place.count))
    if place.rank == 0:  # It serves the store, so it must not leave while others read.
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

MEETING_TIMEOUT = timedelta(minutes=10)
LEADER_TIMEOUT = timedelta(hours=24)
"""The others wait while the leader copies and checks the data, which can take hours."""
SECONDS_BETWEEN_LOOKS = 0.1
SECONDS_TO_BE_HEARD = 3.0
SECONDS_TO_LEAVE = 15.0

_runs_in_this_process = itertools.count()


@dataclass(frozen=True)
class Ranks:
    """This process among the others. Alone, every exchange returns what it was given."""

    place: DistributedEnvironment
    group: Any = None
    """A group on the CPU, so that small messages never wait for a GPU."""

    @property
    def is_rank_zero(self) -> bool:
        """The leading rank alone reads and writes the run's folder."""
        return self.place.rank == 0

    @property
    def shard(self) -> Shard:
        return Shard(self.place.rank, self.place.count)

    def share(self, value: Shared) -> Shared:
        """The leader's value."""
        values = [value]
        if self.group is not None:
            dist.broadcast_object_list(values, src=0, group=self.group)
        return values[0]

    def gather(self, value: Shared) -> list[Shared]:
        """Every rank's value."""
        values = [value] * self.place.count
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def mean(self, *numbers: float) -> list[float]:
        """Each number's mean over the ranks."""
        if self.group is None:
            return list(map(float, numbers))
        totals = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(totals, group=self.group)
        return (totals / self.place.count).tolist()

    def copy_leader(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor by the leader's."""
        for tensor in tensors if self.group is not None else ():
            dense = tensor.contiguous()
            dist.broadcast(dense, src=0)
            tensor.copy_(dense)


@contextmanager
def join_ranks(place: DistributedEnvironment, device: torch.device) -> Iterator[Ranks]:
    """Meet the other ranks. While in here, one rank's failure is raised on all of them."""
    if place.count == 1:
        yield Ranks(place)
        return
    # A failed job's Trainer holds its connections, and the other ranks wait until they close.
    gc.collect()
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(place.gpu(torch.cuda.device_count()))
    # A sweep meets once a job, and torchrun once a restart; each needs keys of its own.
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
            yield Ranks(place, dist.new_group(backend="gloo", timeout=LEADER_TIMEOUT))
    finally:
        dist.destroy_process_group()


@cache
def _connect(place: DistributedEnvironment) -> tuple[dist.Store, dist.Store]:
    """Two connections to the ranks' store, so that a wait on one never holds up the other."""
    if place.file is not None:
        return dist.FileStore(place.file, -1), dist.FileStore(place.file, -1)
    os.environ.update(MASTER_ADDR=place.address, MASTER_PORT=str(place.port))
    try:
        meeting = dist.rendezvous("env://", place.rank, place.count, timeout=MEETING_TIMEOUT)
        return next(meeting)[0], dist.TCPStore(place.address, place.port, timeout=MEETING_TIMEOUT)
    except RuntimeError as error:
        raise SeglabError(
            f"The {place.count} ranks did not meet at {place.address}:{place.port}: "
            f"{str(error).splitlines()[0]}\nCheck that all were started (under SLURM, with srun) "
            "and can reach that address; MASTER_ADDR and MASTER_PORT change it."
        ) from error


class _FailureWatch:
    """Publishes this rank's error, or swaps the "connection lost" that another's causes for it."""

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
        with suppress(RuntimeError):  # The store goes with a leader that was killed.
            self._publish(f"Rank {self._place.rank} failed: {text}")

    def _publish(self, message: str) -> None:
        self._store.compare_set("failure", "", message)
        deadline = time.monotonic() + SECONDS_TO_BE_HEARD
        heard = self._store.add("heard", 1 if self._failure is None else 0)
        while heard < self._place.count and time.monotonic() < deadline:
            time.sleep(SECONDS_BETWEEN_LOOKS)
            heard = self._store.add("heard", 0)

    def _watch(self) -> None:
        with suppress(RuntimeError):
            while not self._store.check(["failure"]):
                if self._leaving.wait(SECONDS_BETWEEN_LOOKS):
                    return
            self._failure = self._store.get("failure").decode()
            self._store.add("heard", 1)
        # A rank that waits in a GPU collective never notices that the other has gone.
        if self._failure is not None and not self._leaving.wait(SECONDS_TO_LEAVE):
            print(f"Error: {self._failure}", file=sys.stderr, flush=True)
            os._exit(1)
