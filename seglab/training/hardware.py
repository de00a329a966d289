"""What a run computes on, and the defaults that follow from the machine."""

from __future__ import annotations

import logging
import os
import subprocess
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from seglab.core import slurm
from seglab.core.errors import ConfigError
from seglab.core.parallel import available_cores, available_memory
from seglab.models.devices import memory_format, with_shared_batch_norm

log = logging.getLogger(__name__)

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


MOST_WORKERS = 16
CORES_PER_CPU_WORKER = 4


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The `hardware` group. None leaves the choice to the machine; properties give it."""

    accelerator: Literal["auto", "cpu", "gpu"] = "auto"
    devices: int = 1
    nodes: int = 1
    num_workers: int | None = None
    prefetch_factor: int = 2
    persistent_workers: bool = True
    mixed_precision: bool | None = None
    pin_memory: bool | None = None
    compile: bool = False
    sync_batchnorm: bool = True

    def __post_init__(self) -> None:
        for key in ("devices", "nodes", "prefetch_factor"):
            if getattr(self, key) < 1:
                raise ConfigError(f"{key} must be 1 or more, not {getattr(self, key)}.")
        if self.num_workers is not None and self.num_workers < 0:
            raise ConfigError(f"num_workers must be 0 or more, not {self.num_workers}.")

    @property
    def device(self) -> torch.device:
        if self.accelerator == "cpu":
            return torch.device("cpu")
        if torch.backends.mps.is_available() and self.ranks == 1:
            return torch.device("mps")
        on_gpu = self.accelerator == "gpu" or torch.cuda.is_available()
        return torch.device("cuda" if on_gpu else "cpu")

    @property
    def ranks(self) -> int:
        """The number of training processes over all machines."""
        return self.devices * self.nodes

    @property
    def description(self) -> str:
        """What the run's first line calls this hardware."""
        if self.device.type == "cuda":
            return f"{self.ranks} x {torch.cuda.get_device_name()}"
        if self.device.type == "mps":
            return "Apple's GPU"
        return "the CPU" if self.ranks == 1 else f"{self.ranks} CPU processes"

    @property
    def cores(self) -> int:
        """One rank's share of this machine's cores. srun may have bound it to just that share."""
        mine = available_cores()
        return max(min(mine, (slurm.cores_here() or mine) // self.devices), 1)

    @property
    def memory(self) -> int:
        """The bytes that one rank's model and batches may take."""
        if self.device.type == "cuda" and torch.cuda.is_available():
            return torch.cuda.get_device_properties(0).total_memory
        return available_memory() // self.devices

    @property
    def workers(self) -> int:
        """Loader processes for each rank. A model on the CPU needs most of the cores itself."""
        if self.num_workers is not None:
            return self.num_workers
        spare = self.cores - 1 if self.device.type == "cuda" else self.cores // CORES_PER_CPU_WORKER
        return min(spare, MOST_WORKERS)

    @property
    def pins_memory(self) -> bool:
        return self.pin_memory is not False and self.device.type == "cuda"

    @property
    def compute_dtype(self) -> torch.dtype:
        """The type that the model runs in: 16 bits on a CUDA GPU unless switched off."""
        on_gpu = self.device.type == "cuda"
        if not (on_gpu if self.mixed_precision is None else self.mixed_precision):
            return torch.float32
        if on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.float16
        return torch.float16 if self.device.type == "mps" else torch.bfloat16

    @property
    def image_dtype(self) -> torch.dtype:
        """16 bits only on request, since somebody else's Trainer may well run in float32."""
        return self.compute_dtype if self.mixed_precision else torch.float32

    def prepare(self, model: nn.Module) -> nn.Module:
        """The model as it is trained here: channels-last, with batch norm over all GPUs."""
        if self.device.type == "cuda" and self.ranks > 1 and self.sync_batchnorm:
            model = with_shared_batch_norm(model)
        return model.to(memory_format=memory_format(self.device))  # type: ignore[call-overload]

    def check_present(self) -> None:
        """Refuse GPUs that this machine lacks. Not done on construction: sweeps plan elsewhere."""
        found = torch.cuda.device_count()
        if self.device.type == "cuda" and found < self.devices:
            fix = f"hardware.devices={found}" if found else "hardware=cpu"
            raise ConfigError(
                f"hardware: the run needs {self.devices} GPU(s), but PyTorch "
                f"{torch.__version__} finds {found}. {why_gpu_is_unused() or f'Use {fix}.'}"
            )

    def warn_of_unused_gpu(self) -> None:
        """Say why `auto` has come to the CPU on a machine with a GPU."""
        if self.accelerator == "auto" and (cause := why_gpu_is_unused()):
            log.warning("This runs on the CPU. %s", cause)
