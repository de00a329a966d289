"""The `hardware.*` options, such as devices and precision, and their machine-based defaults."""

from __future__ import annotations

import logging
import os
import re
import subprocess
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from seglab.core import slurm
from seglab.core.errors import ConfigError
from seglab.core.parallel import available_cores, available_memory
from seglab.core.value_ranges import NonNegativeInt, PositiveInt
from seglab.models.devices import memory_format, with_contiguous_batch_norm, with_sync_batch_norm

log = logging.getLogger(__name__)

GPU_QUERY = ("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
MOST_WORKERS = 16
CORES_PER_CPU_WORKER = 4
WORKERS_SHARE_OF_MEMORY = 0.25


def why_gpu_is_unused() -> str | None:
    """Explain why PyTorch cannot use this machine's NVIDIA GPU, unless the user has hidden it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    if hidden or torch.cuda.is_available():
        return None
    try:
        found = subprocess.check_output(GPU_QUERY, stderr=subprocess.DEVNULL, text=True, timeout=10)
        name, driver = found.partition("\n")[0].rsplit(", ", 1)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
    return (
        f"PyTorch {torch.__version__} cannot use the {name}: it {build}, and the driver is "
        f"{driver}. `nvidia-smi` shows the newest CUDA that this driver runs. Install torch and "
        "torchvision for that version or an older one, or update the driver."
    )


def _check_kernels(gpu: int) -> None:
    """Raise an error if this build of PyTorch has no code that runs on this NVIDIA GPU."""
    major, minor = torch.cuda.get_device_capability(gpu)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # A binary (sm) runs on later GPUs of its generation, and PTX (compute) on all later ones.
    earlier = [(kind, int(a)) for kind, a, b in built if (int(a), int(b)) <= (major, minor)]
    if built and not any(kind == "compute" or generation == major for kind, generation in earlier):
        raise ConfigError(
            f"hardware: PyTorch {torch.__version__} has no kernels for the "
            f"{torch.cuda.get_device_name(gpu)}, whose compute capability is {major}.{minor}. "
            f"Install torch and torchvision built for {'a newer' if earlier else 'an older'} CUDA "
            f"than {torch.version.cuda}{'' if earlier else ', such as 12.6'}, or use hardware=cpu."
        )


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The `hardware.*` options. An option left as None gets a default that suits the machine."""

    accelerator: Literal["auto", "cpu", "gpu"] = "auto"
    devices: PositiveInt = 1
    nodes: PositiveInt = 1
    num_workers: NonNegativeInt | None = None
    prefetch_factor: PositiveInt = 2
    persistent_workers: bool = True
    mixed_precision: bool | Literal["auto"] | None = None
    pin_memory: bool | None = None
    compile: bool = False
    sync_batchnorm: bool = True

    @property
    def device(self) -> torch.device:
        """The type of device that trains: CUDA, Apple's MPS or the CPU."""
        if self.accelerator == "cpu":
            return torch.device("cpu")
        if torch.backends.mps.is_available() and self.ranks == 1:
            return torch.device("mps")
        on_gpu = self.accelerator == "gpu" or torch.cuda.is_available()
        return torch.device("cuda" if on_gpu else "cpu")

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    @property
    def description(self) -> str:
        if self.device.type == "cuda":
            return f"{self.ranks} x {torch.cuda.get_device_name()}"
        if self.device.type == "mps":
            return "Apple's GPU"
        return "the CPU" if self.ranks == 1 else f"{self.ranks} CPU processes"

    @property
    def cores(self) -> int:
        """The number of CPU cores for one rank: its equal share of this machine or SLURM job."""
        usable = available_cores()
        return max(min(usable, (slurm.cores_on_node() or usable) // self.devices), 1)

    @property
    def memory(self) -> int:
        """The bytes of memory available to one rank's model and batches."""
        if self.device.type == "cuda" and torch.cuda.is_available():
            return torch.cuda.get_device_properties(0).total_memory
        return available_memory() // self.devices

    @property
    def workers(self) -> int:
        """The number of loader workers for each rank. By default, CPU training uses few."""
        if self.num_workers is not None:
            return self.num_workers
        spare = self.cores - 1 if self.device.type == "cuda" else self.cores // CORES_PER_CPU_WORKER
        return min(spare, MOST_WORKERS)

    @property
    def worker_memory(self) -> float | None:
        """The bytes that the workers of one loader may use, or None if the user set their count."""
        share = WORKERS_SHARE_OF_MEMORY * available_memory() / self.devices
        return share if self.num_workers is None else None

    @property
    def pins_memory(self) -> bool:
        return self.pin_memory is not False and self.device.type == "cuda"

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype that the model computes in. By default it has 16 bits only on CUDA GPUs."""
        on_gpu, is_mixed = self.device.type == "cuda", self.mixed_precision
        if is_mixed == "auto":
            cpu: Any = getattr(torch.cpu, "get_capabilities", dict)()  # Older releases cannot tell.
            has_bfloat16 = cpu.get("avx512_bf16") or cpu.get("amx_bf16")
            is_mixed = on_gpu or bool(self.device.type == "cpu" and has_bfloat16)
        if not (on_gpu if is_mixed is None else is_mixed):
            return torch.float32
        if on_gpu and not torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.float16
        return torch.float16 if self.device.type == "mps" else torch.bfloat16

    @property
    def image_dtype(self) -> torch.dtype:
        """The dtype of image batches: float32, unless `mixed_precision` is true."""
        return self.compute_dtype if self.mixed_precision is True else torch.float32

    def prepare(self, model: nn.Module) -> nn.Module:
        """Convert a model to the memory format and the batch norm that suit the devices."""
        if self.device.type == "mps":
            model = with_contiguous_batch_norm(model)
        if self.device.type == "cuda" and self.ranks > 1 and self.sync_batchnorm:
            model = with_sync_batch_norm(model)
        return model.to(memory_format=memory_format(self.device))  # type: ignore[call-overload]

    def check_present(self) -> None:
        """Raise an error if this machine lacks the requested GPUs, or PyTorch cannot run them.

        The constructor does not check this, because a sweep may be planned on a login node.
        """
        found = torch.cuda.device_count()
        if self.device.type == "cuda" and found < self.devices:
            fix = f"hardware.devices={found}" if found else "hardware=cpu"
            raise ConfigError(
                f"hardware: the run needs {self.devices} GPU(s), but PyTorch "
                f"{torch.__version__} finds {found}. {why_gpu_is_unused() or f'Use {fix}.'}"
            )
        for gpu in range(self.devices) if self.device.type == "cuda" else ():
            _check_kernels(gpu)

    def warn_of_unused_gpu(self) -> None:
        """Warn if `hardware=auto` falls back to the CPU on a machine that has a GPU."""
        if self.accelerator == "auto" and (cause := why_gpu_is_unused()):
            log.warning("This runs on the CPU. %s", cause)
