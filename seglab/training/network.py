"""Finding, before the ranks wait for each other, a machine that the others cannot reach."""

from __future__ import annotations

import json
import os
import socket

import psutil
import torch.distributed as dist

from seglab.errors import SeglabError
from seglab.training.launchers import Place


def check_reachable(store: dist.Store, place: Place) -> None:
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
