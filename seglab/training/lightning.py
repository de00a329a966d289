"""Building Lightning's Trainer for a run's hardware, and explaining its common failures."""

from __future__ import annotations

import gc
import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.plugins.precision import MixedPrecision, Precision
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from seglab.core.allocator import keep_freed_memory
from seglab.core.errors import ConfigError
from seglab.models.devices import DeterministicResizes
from seglab.training.distributed.environment import DistributedEnvironment
from seglab.training.experiment import Experiment

# Lightning's messages about settings that seglab chose on purpose. All others are shown.
HIDDEN_MESSAGES = re.compile(
    r"[GTH]PU available|💡 Tip|LOCAL_RANK|`Trainer.fit` stopped|Automatic Mixed Precision"
    r"|`Trainer\(limit_val_batches=1|Running in `fast_dev_run`|Setting `max_steps"
)
HIDDEN_WARNINGS = (
    "Grad strides do not match",
    "The number of training batches .* is smaller than the logging interval",
    r"Found \d+ module\(s\) in eval mode",
    "GPU available but not used",
    "The `srun` command is available",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    "You defined a `validation_step` but have no `val_dataloader`",
)
USE_LESS_MEMORY = "Halve batch_size and double accumulate, or lower transforms.size."
ADVICE = {
    "OutOfMemoryError|MPS backend out of memory": f"The GPU ran out of memory. {USE_LESS_MEMORY}",
    "MemoryError|can't allocate memory": f"The machine ran out of memory. {USE_LESS_MEMORY}",
    "more than 1 value per channel": (
        "model: its batch norm got only one image. Raise batch_size to 2 or more for each device."
    ),
    "view size is not compatible": (
        "model: seglab's tensors are channels-last, which `.view` cannot flatten. Use `.reshape`."
    ),
    "doesn't match model": (
        "model: it takes one input size only. {error}\nSet transforms.size to that size, or add "
        "+model.dynamic_img_size=true for a ViT."
    ),
    "Kernel size can't be greater": (
        "model: the images are too small for it. Raise transforms.size, or use another model."
    ),
    "does not have a deterministic implementation": (
        "trainer.deterministic: this model needs an operation that this device cannot repeat "
        "exactly. Use ++trainer.deterministic=warn, or another model.\n{error}"
    ),
    "Early stopping conditioned on metric": "callbacks: {error}",
}
"""Patterns of errors from torch, timm and Lightning, each with the message that replaces it."""


@contextmanager
def new_trainer(
    experiment: Experiment, environment: DistributedEnvironment, **arguments: Any
) -> Iterator[pl.Trainer]:
    """Yield a Trainer for one epoch. Errors that an option can fix become `ConfigError`s."""
    hardware, device = experiment.hardware, experiment.hardware.device
    if device.type == "cpu":
        keep_freed_memory(1 << 30)
    else:
        gc.collect()  # An earlier Trainer holds GPU memory until it is collected.
    if device.type == "cuda":
        device = torch.device("cuda", environment.gpu(torch.cuda.device_count()))
        arguments.setdefault("benchmark", experiment.data.pipelines.train.output_size is not None)
    if deterministic := arguments.get("deterministic"):
        arguments["benchmark"] = False
    precision = Precision()
    if (dtype := hardware.compute_dtype) != torch.float32:
        precision = _Clippable("16-mixed" if dtype == torch.float16 else "bf16-mixed", device.type)
    with ExitStack() as stack:
        # These are set for the whole process, including a sweep's later jobs.
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        # The loader workers are not subtracted, because the thread count affects rounding.
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(torch.get_num_threads(), hardware.cores))
        if device.type == "mps" or (deterministic and device.type != "cpu"):
            stack.enter_context(DeterministicResizes())
        for name in ("utilities.rank_zero", "accelerators.cuda"):
            (logger := logging.getLogger(f"pytorch_lightning.{name}")).addFilter(_is_shown)
            stack.callback(logger.removeFilter, _is_shown)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "|".join(HIDDEN_WARNINGS))
        stack.enter_context(_explained_failures())
        # Lightning counts this machine's ranks by this list, but uses only this rank's entry.
        devices = [device] * environment.devices
        trainer = pl.Trainer(
            accelerator=device.type,
            devices=1,
            num_nodes=environment.nodes,
            strategy=_UnevenDDP(devices) if environment.count > 1 else SingleDeviceStrategy(device),
            plugins=[_ExternalCluster(environment), precision],
            accumulate_grad_batches=experiment.settings.accumulate,
            gradient_clip_val=experiment.optimizer.clip_norm,
            use_distributed_sampler=False,
            max_epochs=1,
            **{"enable_model_summary": False, "num_sanity_val_steps": 0, **arguments},
        )
        # Otherwise, under SLURM, Lightning would load any hpc_ckpt_N.ckpt in this folder.
        trainer._checkpoint_connector._user_managed = True
        yield trainer


def _is_shown(record: logging.LogRecord) -> bool:
    return not HIDDEN_MESSAGES.search(record.getMessage())


@contextmanager
def _explained_failures() -> Iterator[None]:
    try:
        yield
    except MisconfigurationException as error:
        raise ConfigError(f"Lightning refuses a trainer argument or a callback: {error}") from error
    except (MemoryError, ValueError, RuntimeError, AssertionError) as error:
        for symptom, advice in ADVICE.items():
            if re.search(symptom, f"{type(error).__name__}: {error}"):
                raise ConfigError(advice.format(error=error)) from error
        raise


class _Clippable(MixedPrecision):
    """Lightning's mixed precision plugin, changed to allow clipping with fused optimisers."""

    def clip_gradients(self, optimizer: Any, clip_val: float = 0, *args: Any, **more: Any) -> None:
        if clip_val and self.scaler and getattr(optimizer, "_step_supports_amp_scaling", False):
            self.scaler.unscale_(optimizer)
        Precision.clip_gradients(self, optimizer, clip_val, *args, **more)


class _UnevenDDP(DDPStrategy):
    """DDP that resumes exactly, and whose ranks may validate different numbers of batches."""

    def __init__(self, devices: list[torch.device]) -> None:
        # Searching for unused parameters also stops DDP from regrouping its gradients after the
        # first step, which would change the order of sums.
        super().__init__(parallel_devices=devices, find_unused_parameters=True)

    def configure_ddp(self) -> None:
        # Once in a process, DDP's C++ code prints advice against a search that finds nothing. A
        # throwaway model uses that up. A dummy parameter would make every step wait for the GPU.
        throwaway = self._setup_model(torch.nn.Linear(1, 1, device=self.root_device))
        with os.fdopen(os.dup(2), "wb") as stderr, Path(os.devnull).open("wb") as null:
            os.dup2(null.fileno(), 2)
            try:
                throwaway(torch.zeros(1, device=self.root_device))
            finally:
                os.dup2(stderr.fileno(), 2)
        super().configure_ddp()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.validation_step(*args, **kwargs)


class _ExternalCluster(LightningEnvironment):
    """Stops Lightning from launching processes or detecting SLURM, as the ranks already run."""

    creates_processes_externally = True

    def __init__(self, environment: DistributedEnvironment) -> None:
        super().__init__()
        self._environment = environment

    def local_rank(self) -> int:
        return self._environment.local_rank

    def node_rank(self) -> int:
        return self._environment.rank // self._environment.devices

    def teardown(self) -> None:
        """Do nothing, so the launcher's environment variables remain for a sweep's next job."""
