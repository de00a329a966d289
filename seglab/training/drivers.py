"""Why PyTorch cannot use an NVIDIA GPU that this machine has."""

from __future__ import annotations

import os
import subprocess

import torch

QUERY = ("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
SECONDS_TO_ANSWER = 10


def why_gpu_is_unused() -> str | None:
    """The cause and the fix. None if there is no GPU, PyTorch has it, or the user hid it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    if hidden or torch.cuda.is_available() or not (found := _first_gpu()):
        return None
    name, _, driver = found.rpartition(", ")
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
    return (
        f"PyTorch {torch.__version__} cannot use the {name}: it {build}, and the driver is "
        f"{driver}. `nvidia-smi` shows the newest CUDA that this driver runs. Install torch and "
        "torchvision for that version or an older one, or update the driver."
    )


def _first_gpu() -> str:
    try:
        answer = subprocess.run(
            QUERY, capture_output=True, text=True, check=True, timeout=SECONDS_TO_ANSWER
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return answer.stdout.partition("\n")[0]
