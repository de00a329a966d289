"""Training with Lightning's Trainer, on one device or as one rank of many."""

from __future__ import annotations

import gc
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy

from seglab.allocator import keep_freed_memory
from seglab.errors import ConfigError, SeglabError
from seglab.models.networks import with_shared_batch_norm
from seglab.tasks.base import Learner
from seglab.terminal import quiet
from seglab.training.callbacks import Keeper
from seglab.training.hardware import Hardware
from seglab.training.launchers import Place
from seglab.training.run import Run

PRECISIONS: dict[torch.dtype, Any] = {
    torch.float32: "32-true",
    torch.bfloat16: "bf16-mixed",
    torch.float16: "16-mixed",
}
LIGHTNING_LOGGERS = ("pytorch_lightning", "lightning_fabric")
MODEL_FAULTS = {
    "more than 1 value per channel": (
        "This model's batch norm needs more than one value a channel, and got one image on a "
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
}


def fit(run: Run) -> None:
    """Train to the last step. To Lightning, all the steps that are left are one epoch."""
    hardware, place = run.plan.hardware, run.ranks.place
    model = run.model
    if hardware.device.type == "cuda":
        gc.collect()  # A sweep's earlier job holds GPU memory until its Trainer is collected.
        model = with_shared_batch_norm(model) if place.count > 1 else model
    else:
        keep_freed_memory(1 << 30)
    learner = Learner(run.plan, model, run.criterion, run.steps, run.last)
    learner.to(torch.device("cuda", place.local_rank) if hardware.device.type == "cuda" else "cpu")
    keeper = Keeper(learner, run)
    with _quiet_lightning(), _threads(hardware), _explained_failures():
        keeper.catch_up()
        if learner.step < run.steps:
            _trainer(run, keeper).fit(learner, train_dataloaders=keeper.stream)


def _trainer(run: Run, keeper: Keeper) -> pl.Trainer:
    hardware, place = run.plan.hardware, run.ranks.place
    on_gpu = hardware.device.type == "cuda"
    # Looking for unused parameters also stops DDP from regrouping its gradients after the first
    # step, which would change the order of sums and so spoil an exact resume.
    strategy = DDPStrategy(find_unused_parameters=True) if place.count > 1 else "auto"
    return pl.Trainer(
        accelerator=hardware.device.type,
        devices=place.devices,
        num_nodes=place.nodes,
        strategy=strategy,
        plugins=[_Placed(place)],
        precision=PRECISIONS[hardware.compute_dtype],
        benchmark=on_gpu and run.data.recipe.eval.output_size is not None,
        accumulate_grad_batches=run.plan.settings.accumulate,
        gradient_clip_val=run.plan.optimizer.clip_norm,
        max_epochs=1,
        callbacks=[keeper],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )


class _Placed(LightningEnvironment):
    """Tells Lightning that the ranks are running, so it starts none and detects no cluster."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self._place = place

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._place.local_rank

    def node_rank(self) -> int:
        return self._place.rank // self._place.devices

    def teardown(self) -> None:
        """Leave the launcher's variables for the next job of a sweep."""


@contextmanager
def _threads(hardware: Hardware) -> Iterator[None]:
    """Keep to this rank's cores. Workers do not count, or they would change the rounding."""
    before = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(before, hardware.cores))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Hide tips about choices that seglab has made on purpose."""
    with quiet(*LIGHTNING_LOGGERS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(pytorch_lightning|lightning_fabric)\b")
        warnings.filterwarnings("ignore", "Grad strides do not match|find_unused_parameters=True")
        yield


@contextmanager
def _explained_failures() -> Iterator[None]:
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        raise SeglabError(
            "The GPU ran out of memory. Halve batch_size and double accumulate, or lower "
            "transforms.size."
        ) from error
    except (ValueError, RuntimeError, AssertionError) as error:
        for symptom, advice in MODEL_FAULTS.items():
            if symptom in str(error):
                raise ConfigError(advice.format(error=error)) from error
        raise
