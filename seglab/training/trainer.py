"""Training with Lightning's Trainer, on one device or as one of several ranks."""

from __future__ import annotations

import gc
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.plugins.precision import MixedPrecision, Precision
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from seglab.core.allocator import keep_freed_memory
from seglab.core.errors import ConfigError, Interrupted, SeglabError
from seglab.core.sample import Batch
from seglab.models.devices import DeterministicResizes
from seglab.tasks.base import Task
from seglab.training.callbacks import CheckpointCallback, NoBenchmarkInValidation, StepSeeding
from seglab.training.distributed.environment import DistributedEnvironment
from seglab.training.distributed.ranks import Ranks
from seglab.training.experiment import Experiment
from seglab.training.run import Run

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
ARGUMENTS_THAT_SET_SPEED = ("benchmark", "deterministic", "detect_anomaly")
OUT_OF_MEMORY = (
    "The machine ran out of memory. Halve batch_size and double accumulate, or lower "
    "transforms.size."
)
MODEL_FAULTS = {
    "can't allocate memory": OUT_OF_MEMORY,
    "MPS backend out of memory": OUT_OF_MEMORY,
    "more than 1 value per channel": (
        "This model's batch norm needs more than one value per channel, and got one image on a "
        "device. Raise batch_size to 2 or more for each device."
    ),
    "view size is not compatible": (
        "model: seglab's tensors are channels-last, which `.view` cannot flatten. "
        "Use `.reshape` or `.flatten` in its place."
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


def fit(run: Run) -> None:
    """Train with Lightning's Trainer, which sees all the run's remaining steps as one epoch."""
    if not run.task.automatic_optimization:
        raise ConfigError("task: seglab steps the optimiser, so automatic_optimization stays on.")
    experiment, recorder, callbacks = run.experiment, run.recorder, run.experiment.callbacks
    defaults = {"enable_model_summary": False, "num_sanity_val_steps": 0}
    arguments = defaults | experiment.trainer_arguments
    arguments.pop("overfit_batches", None)  # The stream of batches repeats itself instead.
    if experiment.data.pipelines.eval.output_size is None:
        callbacks = [NoBenchmarkInValidation(), *callbacks]
    has_bar = any(isinstance(each, pl.callbacks.ProgressBar) for each in callbacks)
    checkpointing = CheckpointCallback(run)
    with _running_lightning(experiment):
        trainer = _new_trainer(
            experiment,
            run.ranks.environment,
            # A resumed run with only its final validation left must still enter the loop.
            max_steps=max(run.last_step, run.first_step + 1),
            check_val_every_n_epoch=None,
            val_check_interval=sys.maxsize,  # CheckpointCallback starts each validation.
            callbacks=[StepSeeding(run), *callbacks, checkpointing],
            logger=[recorder.curves, *experiment.logging.loggers] if recorder else DummyLogger(),
            log_every_n_steps=experiment.logging.every,
            default_root_dir=recorder.folder.path if recorder else None,
            enable_progress_bar=has_bar,
            **arguments,
        )
        # Lightning has no public way to set the first step, except by loading its own checkpoint.
        loop = trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = run.first_step
        loop._batches_that_stepped = run.first_step
        trainer.fit(run.task, checkpointing.training_batches, checkpointing.validation_batches)


def measure_throughput(
    experiment: Experiment, task: Task, ranks: Ranks, batches: Iterable[Batch]
) -> None:
    """Train on `batches` so that the caller can time them, without callbacks, logs or files."""
    given = experiment.trainer_arguments
    with _running_lightning(experiment):
        trainer = _new_trainer(
            experiment,
            ranks.environment,
            limit_val_batches=0,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            **{name: given[name] for name in ARGUMENTS_THAT_SET_SPEED if name in given},
        )
        try:
            trainer.fit(task, batches)
        except SystemExit:  # Lightning exits on a signal, and with status 0 for SIGTERM.
            raise Interrupted("Stopped before the first step.") from None


def _new_trainer(
    experiment: Experiment, environment: DistributedEnvironment, **arguments: Any
) -> pl.Trainer:
    hardware, device = experiment.hardware, experiment.hardware.device
    if device.type == "cpu":
        keep_freed_memory(1 << 30)
    else:
        gc.collect()  # An earlier Trainer holds GPU memory until it is collected.
    if device.type == "cuda":
        device = torch.device("cuda", environment.gpu(torch.cuda.device_count()))
        fixed_size = experiment.data.pipelines.train.output_size is not None
        arguments.setdefault("benchmark", fixed_size)
    if arguments.get("deterministic"):
        arguments["benchmark"] = False
    # Lightning counts this machine's ranks by this list, but uses only this rank's entry.
    devices = [device] * environment.devices
    trainer = pl.Trainer(
        accelerator=device.type,
        devices=1,
        num_nodes=environment.nodes,
        strategy=_UnevenDDP(devices) if environment.count > 1 else SingleDeviceStrategy(device),
        plugins=[_ExternalCluster(environment), _precision(hardware.compute_dtype, device)],
        accumulate_grad_batches=experiment.settings.accumulate,
        gradient_clip_val=experiment.optimizer.clip_norm,
        use_distributed_sampler=False,
        max_epochs=1,
        **arguments,
    )
    # Otherwise, under SLURM, Lightning would load any hpc_ckpt_N.ckpt in this folder.
    trainer._checkpoint_connector._user_managed = True
    return trainer


def _precision(dtype: torch.dtype, device: torch.device) -> Precision:
    """Return the Lightning precision plugin that computes in this dtype."""
    if dtype == torch.float32:
        return Precision()
    if dtype == torch.bfloat16:
        return _Clippable("bf16-mixed", device.type)
    return _Clippable("16-mixed", device.type, torch.amp.GradScaler(device.type))


class _Clippable(MixedPrecision):
    """Lightning's mixed precision plugin, changed to allow clipping with fused optimisers."""

    def clip_gradients(
        self, optimizer: torch.optim.Optimizer, clip_val: float = 0.0, *args: Any, **kwargs: Any
    ) -> None:
        if clip_val and self.scaler and getattr(optimizer, "_step_supports_amp_scaling", False):
            self.scaler.unscale_(optimizer)
        Precision.clip_gradients(self, optimizer, clip_val, *args, **kwargs)


class _UnevenDDP(DDPStrategy):
    """DDP that resumes exactly, and whose ranks may validate different numbers of batches."""

    def __init__(self, devices: list[torch.device]) -> None:
        # Searching for unused parameters also stops DDP from regrouping its gradients after the
        # first step, which would change the order of sums.
        super().__init__(parallel_devices=devices, find_unused_parameters=True)

    def configure_ddp(self) -> None:
        # Once in a process, DDP prints advice against a search that finds nothing. A throwaway
        # model uses that up. A dummy parameter would too, but makes every step wait for the GPU.
        throwaway = self._setup_model(torch.nn.Linear(1, 1, device=self.root_device))
        with _stderr_discarded():
            throwaway(torch.zeros(1, device=self.root_device))
        super().configure_ddp()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.validation_step(*args, **kwargs)


class _ExternalCluster(LightningEnvironment):
    """Stops Lightning from launching processes or detecting SLURM, as the ranks already run."""

    def __init__(self, environment: DistributedEnvironment) -> None:
        super().__init__()
        self._environment = environment

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._environment.local_rank

    def node_rank(self) -> int:
        return self._environment.rank // self._environment.devices

    def teardown(self) -> None:
        """Do nothing, so the launcher's environment variables remain for a sweep's next job."""


@contextmanager
def _stderr_discarded() -> Iterator[None]:
    """Discard what C++ code prints to standard error, which no Python filter can reach."""
    with os.fdopen(os.dup(2), "wb") as original, Path(os.devnull).open("wb") as null:
        os.dup2(null.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)


@contextmanager
def _running_lightning(experiment: Experiment) -> Iterator[None]:
    """Set up torch for training, hide Lightning's needless messages, and undo both afterwards."""
    hardware, cudnn = experiment.hardware, torch.backends.cudnn

    def is_needed(record: logging.LogRecord) -> bool:
        return not HIDDEN_MESSAGES.search(record.getMessage())

    with ExitStack() as stack:
        # The Trainer sets these two for the whole process, including a sweep's later jobs.
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        deterministic = experiment.trainer_arguments.get("deterministic")
        if hardware.device.type == "mps" or (deterministic and hardware.device.type != "cpu"):
            stack.enter_context(DeterministicResizes())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        # The loader workers are not subtracted, because the thread count affects rounding.
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(torch.get_num_threads(), hardware.cores))
        for name in ("utilities.rank_zero", "accelerators.cuda"):
            logger = logging.getLogger(f"pytorch_lightning.{name}")
            logger.addFilter(is_needed)
            stack.callback(logger.removeFilter, is_needed)
        with warnings.catch_warnings(), _explained_failures():
            warnings.filterwarnings("ignore", "|".join(HIDDEN_WARNINGS))
            yield


@contextmanager
def _explained_failures() -> Iterator[None]:
    """Turn known errors, such as out of memory, into messages that name the option to change."""
    try:
        yield
    except MisconfigurationException as error:
        raise ConfigError(f"Lightning refuses a trainer argument or a callback: {error}") from error
    except torch.cuda.OutOfMemoryError as error:
        raise SeglabError(OUT_OF_MEMORY.replace("machine", "GPU")) from error
    except MemoryError as error:
        raise SeglabError(OUT_OF_MEMORY) from error
    except (ValueError, RuntimeError, AssertionError) as error:
        for symptom, advice in MODEL_FAULTS.items():
            if symptom in str(error):
                raise ConfigError(advice.format(error=error)) from error
        raise
