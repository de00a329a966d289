"""Reading this process's rank and the world size from torchrun's or SLURM's variables."""

from __future__ import annotations

import os
from dataclasses import dataclass

from seglab.core import slurm
from seglab.core.errors import ConfigError
from seglab.training.hardware import Hardware

TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
SLURM_PORTS = range(15_000, 25_000)


@dataclass(frozen=True, kw_only=True)
class DistributedEnvironment:
    """This process's `rank` among `count` processes, with `devices` processes on each node.

    The ranks rendezvous through `file` if it is set, and otherwise at `address` and `port`.
    """

    rank: int = 0
    count: int = 1
    devices: int = 1
    file: str | None = None
    address: str = ""
    port: int = 0
    own_gpu: bool = False
    """Whether SLURM reserved a GPU for this rank, in which case the others may be hidden."""

    @property
    def local_rank(self) -> int:
        return self.rank % self.devices

    @property
    def nodes(self) -> int:
        return self.count // self.devices

    def gpu(self, visible: int) -> int:
        """Return this rank's CUDA device index, given the number of `visible` GPUs."""
        return self.local_rank % visible


def launched_environment(hardware: Hardware) -> DistributedEnvironment | None:
    """Return this process's rank and world size, as set by torchrun or SLURM's srun.

    Without such a launcher, one device is rank 0 of 1. For several devices the result is None,
    which means that seglab must start the processes itself.
    """
    environment = _from_torchrun() or _from_slurm()
    if environment is None:
        if hardware.nodes > 1:
            raise ConfigError(
                f"hardware.nodes={hardware.nodes} needs a launcher to start the ranks on each "
                "machine: `torchrun --nnodes ... -m seglab train ...`, or srun under SLURM."
            )
        return DistributedEnvironment() if hardware.devices == 1 else None
    count, devices = environment.count, environment.devices
    agrees = hardware.devices in (1, devices) and hardware.nodes in (1, environment.nodes)
    if count % devices or not agrees:
        raise ConfigError(
            f"hardware.devices={hardware.devices} and hardware.nodes={hardware.nodes}, but the "
            f"launcher started {count} processes, {devices} on this machine. Start the same "
            "number on every machine, and leave both keys out or make them agree."
        )
    return environment


def _from_torchrun() -> DistributedEnvironment | None:
    if not all(name in os.environ for name in TORCHRUN_VARIABLES):
        return None
    count = int(os.environ["WORLD_SIZE"])
    return DistributedEnvironment(
        rank=int(os.environ["RANK"]),
        count=count,
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", count)),
        address=os.environ["MASTER_ADDR"],
        port=int(os.environ["MASTER_PORT"]),
    )


def _from_slurm() -> DistributedEnvironment | None:
    if (count := slurm.tasks_started()) == 1:
        return None
    # Not at the top, so that a spawned rank imports Lightning inside `importing`, which is faster.
    from pytorch_lightning.plugins.environments import SLURMEnvironment

    devices = max(count // slurm.number("STEP_NUM_NODES", slurm.number("NNODES", 1)), 1)
    hosts = os.getenv("SLURM_STEP_NODELIST") or os.getenv("SLURM_NODELIST") or "127.0.0.1"
    # Jobs and steps that share a machine need different ports.
    offset = slurm.number("JOB_ID") * 17 + slurm.number("STEP_ID")
    environment = DistributedEnvironment(
        rank=slurm.number("PROCID"),
        count=count,
        devices=devices,
        address=os.getenv("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(hosts),
        port=int(os.getenv("MASTER_PORT") or SLURM_PORTS[offset % len(SLURM_PORTS)]),
        own_gpu=slurm.gives_each_a_gpu(devices),
    )
    if environment.local_rank != slurm.number("LOCALID", environment.local_rank):
        raise ConfigError(
            "SLURM has spread the tasks unevenly or cyclically over the machines. "
            "Give srun --ntasks-per-node and --distribution=block."
        )
    return environment
