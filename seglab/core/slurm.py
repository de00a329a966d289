"""Reading the current SLURM job's properties from environment variables."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

GPU_BINDINGS = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_BIND", "SLURMD_TRES_BIND")


def number(name: str, default: int = 0) -> int:
    return int(os.environ.get(f"SLURM_{name}") or default)


def tasks_started() -> int:
    """Return how many processes srun started for this command, or 1 if it was run directly."""
    return 1 if _typed_in_a_shell() else number("STEP_NUM_TASKS", 1)


def _typed_in_a_shell() -> bool:
    """Whether this command was typed in an interactive SLURM shell (`srun --pty bash`)."""
    if "SLURM_PTY_PORT" not in os.environ or number("TASK_PID") == os.getpid():
        return False
    # A further srun in that shell inherits the variable, but its tasks have no terminal.
    with suppress(psutil.Error):
        return psutil.Process(number("TASK_PID")).terminal() is not None
    return True


def cores_on_node() -> int | None:
    return number("CPUS_ON_NODE") or None


def memory_on_node() -> int | None:
    """Return the bytes of memory allocated to the job on this node."""
    megabytes = number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE")
    return megabytes << 20 or None


def gives_each_a_gpu(tasks_here: int) -> bool:
    """Whether each task has a GPU to itself, even if the other GPUs are hidden from it."""
    bound = any(os.environ.get(name) for name in GPU_BINDINGS)
    return bound or number("GPUS_ON_NODE") >= tasks_here


def folder_name(output_dir: Path, request: Any) -> str | None:
    """Return a folder name for a training run under SLURM, or None outside a SLURM job.

    The name is the job ID and a hash of `request`, which describes the run. It is not yet used in
    `output_dir`, except that a requeued job gets its previous name back so that it resumes.
    """
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return None
    digest = hashlib.sha256(json.dumps(request, default=str).encode()).hexdigest()[:8]
    names = [f"slurm-{job}-{digest}"]
    while (output_dir / names[-1]).exists():
        names.append(f"{names[0]}-{len(names) + 1}")
    restarted = number("RESTART_COUNT") or int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    return names[-2] if restarted and names[1:] else names[-1]
