"""Reading this process's place in a run from what torchrun or SLURM has set."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass
from typing import Any

from seglab.errors import ConfigError
from seglab.training.hardware import Hardware
from seglab.training.settings import result_settings

TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
SLURM_PORTS = range(15_000, 25_000)


@dataclass(frozen=True, kw_only=True)
class Place:
    """Rank `rank` of `count`, with `devices` on each machine. They meet at a file or an address."""

    rank: int = 0
    count: int = 1
    devices: int = 1
    file: str | None = None
    address: str = ""
    port: int = 0

    @property
    def local_rank(self) -> int:
        return self.rank % self.devices

    @property
    def nodes(self) -> int:
        return self.count // self.devices


def launched_place(hardware: Hardware) -> Place | None:
    """The place that a launcher gave this process; None if seglab must start the ranks itself."""
    place = _torchrun_place() or _slurm_place(hardware)
    if place is None:
        if hardware.nodes > 1:
            raise ConfigError(
                f"hardware.nodes={hardware.nodes} needs a launcher to start the ranks on each "
                "machine: `torchrun --nnodes ... -m seglab train ...`, or srun under SLURM."
            )
        return Place() if hardware.devices == 1 else None
    agrees = hardware.devices in (1, place.devices) and hardware.nodes in (1, place.nodes)
    if place.count % place.devices or not agrees:
        raise ConfigError(
            f"hardware.devices={hardware.devices} and hardware.nodes={hardware.nodes}, but the "
            f"launcher started {place.count} processes, {place.devices} on this machine. Start the "
            "same number on every machine, and leave both keys out or make them agree."
        )
    return place


def _torchrun_place() -> Place | None:
    if not all(name in os.environ for name in TORCHRUN_VARIABLES):
        return None
    count = int(os.environ["WORLD_SIZE"])
    return Place(
        rank=int(os.environ["RANK"]),
        count=count,
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", count)),
        address=os.environ["MASTER_ADDR"],
        port=int(os.environ["MASTER_PORT"]),
    )


def _slurm_place(hardware: Hardware) -> Place | None:
    # A batch script sees SLURM_NTASKS even where it starts one process, without srun.
    allocated = os.environ.get("SLURM_NTASKS", 1) if hardware.ranks > 1 else 1
    count = int(os.environ.get("SLURM_STEP_NUM_TASKS", allocated))
    if count == 1 or "SLURM_PROCID" not in os.environ:
        return None
    from pytorch_lightning.plugins.environments import SLURMEnvironment

    setting = os.environ.get
    nodes = setting("SLURM_STEP_NUM_NODES") or setting("SLURM_NNODES") or hardware.nodes
    hosts = setting("SLURM_STEP_NODELIST") or setting("SLURM_NODELIST") or "127.0.0.1"
    # Jobs and steps that share a machine need ports of their own.
    offset = int(setting("SLURM_JOB_ID", 0)) * 17 + int(setting("SLURM_STEP_ID", 0))
    place = Place(
        rank=int(os.environ["SLURM_PROCID"]),
        count=count,
        devices=max(count // int(nodes), 1),
        address=setting("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(hosts),
        port=int(setting("MASTER_PORT") or SLURM_PORTS[offset % len(SLURM_PORTS)]),
    )
    if place.local_rank != int(setting("SLURM_LOCALID", place.local_rank)):
        raise ConfigError(
            "SLURM has spread the tasks unevenly or in turns over the machines. "
            "Give srun --ntasks-per-node and --distribution=block."
        )
    return place


def slurm_batch_job() -> str | None:
    """The id of the SLURM job, unless it is interactive: those are never requeued."""
    interactive = os.environ.get("SLURM_JOB_NAME") in ("bash", "zsh", "interactive")
    return None if interactive else os.environ.get("SLURM_JOB_ID")


def slurm_name(config: dict[str, Any]) -> str | None:
    """A run name that a requeued SLURM job gets again, and its script's other commands do not."""
    job = slurm_batch_job()
    if job is None:
        return None
    settings = [result_settings(config), config["dataset"].get("root")]
    return f"slurm-{job}-{hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]}"
