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

import torch
import torch.distributed as dist
from torch import Tensor

from seglab.core.console import quiet
from seglab.core.errors import Interrupted, SeglabError
from seglab.data.sampling import Shard
from seglab.training.distributed.environment import DistributedEnvironment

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
    """Broadcasts, gathers and averages values across ranks. One rank needs no process group."""

    environment: DistributedEnvironment
    group: Any = None
    """A gloo process group on the CPU, so that small messages never wait for a GPU."""

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is rank zero, which alone reads and writes the run folder."""
        return self.environment.rank == 0

    @property
    def shard(self) -> Shard:
        return Shard(self.environment.rank, self.environment.count)

    def share(self, value: Shared) -> Shared:
        """Broadcast rank zero's value to all ranks."""
        values = [value]
        if self.group is not None:
            dist.broadcast_object_list(values, src=0, group=self.group)
        return values[0]

    def gather(self, value: Shared) -> list[Shared]:
        values = [value] * self.environment.count
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def mean(self, *numbers: float) -> list[float]:
        if self.group is None:
            return list(map(float, numbers))
        totals = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(totals, group=self.group)
        return (totals / self.environment.count).tolist()

    def copy_from_rank_zero(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor in place with rank zero's."""
        for tensor in tensors if self.group is not None else ():
            dense = tensor.contiguous()
            dist.broadcast(dense, src=0)
            tensor.copy_(dense)


@contextmanager
def join_ranks(environment: DistributedEnvironment, device: torch.device) -> Iterator[Ranks]:
    """Set up `torch.distributed` for this context. An error on one rank is raised on all."""
    rank, count = environment.rank, environment.count
    if count == 1:
        yield Ranks(environment)
        return
    # A failed job's Trainer holds its connections, and the other ranks wait until they close.
    gc.collect()
    if on_gpu := device.type == "cuda":
        torch.cuda.set_device(environment.gpu(torch.cuda.device_count()))
    # Each job of a sweep, and each torchrun restart, needs its own keys in the store.
    prefix = f"seglab/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs_in_this_process)}"
    store, watched = (dist.PrefixStore(prefix, store) for store in _connect(environment))
    if environment.nodes > 1:
        check_reachable(store, environment)
    backend = "nccl" if on_gpu and dist.is_nccl_available() else "gloo"  # Windows has no NCCL.
    dist.init_process_group(backend, store=store, rank=rank, world_size=count)
    silent = ["seglab"] if rank else []
    try:
        with _shared_failures(watched, environment), quiet(*silent, level=logging.WARNING):
            yield Ranks(environment, dist.new_group(backend="gloo", timeout=RANK_ZERO_TIMEOUT))
    finally:
        dist.destroy_process_group()


@cache
def _connect(environment: DistributedEnvironment) -> tuple[dist.Store, dist.Store]:
    """Open two connections to torch's rendezvous store, so one can wait while the other works."""
    if environment.file is not None:
        return dist.FileStore(environment.file, -1), dist.FileStore(environment.file, -1)
    address, port, count = environment.address, environment.port, environment.count
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    try:
        rendezvous = dist.rendezvous("env://", environment.rank, count, timeout=RENDEZVOUS_TIMEOUT)
        return next(rendezvous)[0], dist.TCPStore(address, port, timeout=RENDEZVOUS_TIMEOUT)
    except RuntimeError as error:
        raise SeglabError(
            f"The {count} ranks could not connect at {address}:{port}: "
            f"{str(error).splitlines()[0]}\nCheck that all were started (under SLURM, with srun) "
            "and can reach that address; MASTER_ADDR and MASTER_PORT change it."
        ) from error


def check_reachable(store: dist.Store, environment: DistributedEnvironment) -> None:
    """Raise an error on every rank if any node's host name resolves to a loopback address.

    gloo listens on the address of the host name, which on Debian and Ubuntu is 127.0.1.1.
    """
    host, address, ranks = socket.gethostname(), "no address", range(environment.count)
    with suppress(OSError):
        address = str(socket.getaddrinfo(host, None)[0][4][0])
    is_local = address.startswith(("127.", "::1", "no ")) and not os.getenv("GLOO_SOCKET_IFNAME")
    store.set(f"host/{environment.rank}", json.dumps([host, address if is_local else None]))
    hosts = dict(json.loads(store.get(f"host/{rank}")) for rank in ranks)
    store.set(f"read/{environment.rank}", "")
    if environment.rank == 0:  # Rank zero hosts the store, so it waits until all have read.
        store.wait([f"read/{rank}" for rank in ranks])
    for host, address in hosts.items():
        if address and len(hosts) > 1:
            raise SeglabError(
                f"The host name {host} resolves to {address}, so other machines cannot reach it.\n"
                "On each machine, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to its interface "
                "(`ip address` lists them), or give the name its real address in /etc/hosts."
            )


@contextmanager
def _shared_failures(store: dist.Store, environment: DistributedEnvironment) -> Iterator[None]:
    """Send an error to the other ranks, so they report it instead of the connection they lose."""
    received: list[str] = []
    leaving = threading.Event()

    def watch() -> None:
        with suppress(RuntimeError):  # The store is gone if rank zero was killed.
            while not store.check(["failure"]):
                if leaving.wait(POLL_SECONDS):
                    return
            received.append(store.get("failure").decode())
            store.add("informed", 1)
        # A rank that waits in a GPU collective never notices that the other has gone.
        if received and not leaving.wait(EXIT_GRACE_SECONDS):
            print(f"Error: {received[0]}", file=sys.stderr, flush=True)
            os._exit(1)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        try:
            yield
        finally:
            leaving.set()
            watcher.join()
    except Interrupted:
        raise
    except Exception as error:
        if received and not isinstance(error, SeglabError):
            raise SeglabError(received[0]) from None
        text = error if isinstance(error, SeglabError) else f"{type(error).__name__}: {error}"
        with suppress(RuntimeError):
            store.compare_set("failure", "", f"Rank {environment.rank} failed: {text}")
            store.add("informed", 0 if received else 1)
            # The store closes when rank zero exits, so wait until every rank has read the message.
            deadline = time.monotonic() + ACKNOWLEDGE_SECONDS
            while store.add("informed", 0) < environment.count and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
        raise
