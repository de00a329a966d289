"""Creating the Cerebras backend, which a process can do only once, and reading its errors."""

from __future__ import annotations

import json
import os
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cerebras.pytorch as cstorch
from cerebras.pytorch.distributed import ClusterConfig

from seglab.core.errors import ConfigError
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.cerebras.upsampling import MODELS_THAT_LOWER
from seglab.training.experiment import Experiment

LIBRARY_FRAMES = ("torch/", "cerebras/pytorch/", "seglab/training/cerebras/upsampling.py")


def create_backend(experiment: Experiment, cluster: ClusterConfig, artifacts: Path) -> None:
    """Create the backend for `hardware.mode`. Only the `cluster` mode uses the network."""
    hardware = experiment.hardware
    assert isinstance(hardware, CerebrasHardware)
    if hardware.chosen_mode == "simulate":
        cstorch.backend("CPU", artifact_dir=artifacts)
        return
    # Lowering runs a script of the package, which is not on PATH unless the venv is activated.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    validate_only = hardware.chosen_mode != "cluster"
    cstorch.backend(
        "CSX", artifact_dir=artifacts, validate_only=validate_only, cluster_config=cluster
    )
    cstorch.amp.set_half_dtype(hardware.half_dtype)


@contextmanager
def lowering_faults() -> Iterator[None]:
    """Raise a ConfigError if a step that is traced in this context fails to lower.

    The Cerebras launcher ignores the exit status of its lowering program, so the runtime continues
    with an empty graph and reports success. The failure shows only in the traceback files that it
    writes.
    """
    executions = cstorch.backend().artifact_dir / "executors"
    earlier = set(executions.glob("*/traceback_*.json"))
    try:
        yield
    finally:
        for report in set(executions.glob("*/traceback_*.json")) - earlier:
            raise not_lowered(_reason(json.loads(report.read_bytes())))


def not_lowered(reason: str) -> ConfigError:
    """Return the error for a step that cannot be traced or lowered."""
    return ConfigError(
        f"This run cannot be lowered for CS-X: {reason}\n"
        f"Replace that operation, or use another model: {MODELS_THAT_LOWER}"
    )


def _reason(report: dict[str, Any]) -> str:
    frames = [
        frame for frame in report["traceback"] if not frame["filename"].startswith(LIBRARY_FRAMES)
    ]
    where = f" at {frames[-1]['filename']}:{frames[-1]['line']}" if frames else ""
    return f"{report['message']}{where}."
