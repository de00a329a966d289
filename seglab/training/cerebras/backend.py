"""Creating the runtime's backend, which a process can do only once."""

from __future__ import annotations

import os
import sysconfig
from pathlib import Path

import cerebras.pytorch as cstorch
from cerebras.pytorch.distributed import ClusterConfig

from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.plan import Plan


def create_backend(plan: Plan, cluster: ClusterConfig, artifacts: Path) -> None:
    """Create the backend of the hardware's mode. Only `cluster` mode contacts anything."""
    hardware = plan.hardware
    assert isinstance(hardware, CerebrasHardware)
    if hardware.chosen_mode == "simulate":
        cstorch.backend("CPU", artifact_dir=artifacts)
        return
    # Lowering runs a program of the package, which an environment that is not activated hides.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    validate_only = hardware.chosen_mode != "cluster"
    cstorch.backend(
        "CSX", artifact_dir=artifacts, validate_only=validate_only, cluster_config=cluster
    )
    cstorch.amp.set_half_dtype(hardware.half_dtype)
