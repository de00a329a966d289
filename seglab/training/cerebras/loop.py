"""The training loop on the Cerebras runtime, which Lightning's Trainer cannot drive."""

from __future__ import annotations

import copy
import json
import logging
import os
import re
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import cerebras.pytorch as cstorch
import numpy as np
import torch
from cerebras.pytorch.distributed import ClusterConfig
from cerebras.pytorch.utils.data import DataExecutor, DataLoader, Schedule
from torch import Tensor

from seglab.core.errors import ConfigError, DataError, SeglabError
from seglab.core.sample import Batch
from seglab.metrics.scores import Result
from seglab.training import run as runs
from seglab.training.cerebras.batches import TrainingBatches, cerebras_loader, logits_by_row
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.cerebras.runtime import Runtime
from seglab.training.cerebras.upsampling import MODELS_THAT_LOWER
from seglab.training.distributed.ranks import Ranks
from seglab.training.experiment import Experiment
from seglab.training.run import Run

log = logging.getLogger(__name__)

LIBRARY_FRAMES = ("torch/", "cerebras/pytorch/", "seglab/training/cerebras/upsampling.py")
VALIDATION_ON_HOST = (
    "Validation runs on this machine's CPU, because whole images and tiling=windows give batches "
    "of varying shape. With tiling=on or transforms=cerebras it runs on the systems."
)


def train(experiment: Experiment, ranks: Ranks, cluster: ClusterConfig) -> Result:
    """Train with the Cerebras runtime, as `hardware.mode` selects. Call only once per process."""
    hardware, data = experiment.hardware, experiment.data
    assert isinstance(hardware, CerebrasHardware)
    if hardware.chosen_mode != "simulate":  # Input workers start in another folder.
        data.dataset = replace(data.dataset, root=data.dataset.folder().absolute())
    elif not hardware.cluster.get("mgmt_address"):
        log.info(
            "No hardware.cluster.mgmt_address is given, so this is a simulation: "
            "it trains on this machine's CPU, and no Cerebras system is used."
        )
    if hardware.chosen_mode != "validate":
        return runs.train(experiment, ranks, partial(fit, cluster))
    data.setup()
    runs.check_before_training(experiment)
    lower(cluster, experiment)
    return Result(experiment.settings.output_dir, {})


def fit(cluster: ClusterConfig, run: Run) -> None:
    """Run the Cerebras training loop, with a new `DataExecutor` after each validation."""
    loop = _Loop(cluster, run)
    with lowering_faults():
        for step in filter(run.validates, range(run.first_step, run.task.parts.steps + 1)):
            if step > run.first_step:
                loop.train_until(step)
            loop.validate()


def saving_steps(first: int, last: int, every: int | None) -> Schedule:
    """Return the Cerebras checkpoint schedule for steps `first + 1` to `last`.

    It saves at each multiple of `every`, and at step `last`.
    """
    count, every = last - first, every or last
    start = min(-(first + 1) % every, count - 1)
    return Schedule([Schedule.Range(start, count, every, include_last=True)])


class _Loop:
    def __init__(self, cluster: ClusterConfig, run: Run) -> None:
        experiment, last = run.experiment, run.last
        assert run.recorder is not None
        self._run, self.recorder = run, run.recorder
        self._host_model = copy.deepcopy(run.task.model).eval()
        self._weights = last.weights if last else {}
        self._position = last.resume["loader"] if last and last.resume else {"batch": 0}
        create_backend(experiment, cluster, self.recorder.folder.path / "cerebras")
        self._simulated = not cstorch.use_cs()
        self._runtime = Runtime(experiment, run.task, last)
        self._on_host = _validates_on_host(experiment)
        if self._on_host and not self._simulated:
            log.info(VALIDATION_ON_HOST)

    def train_until(self, last: int) -> None:
        first, settings = self.recorder.step, self._run.experiment.settings
        loader = cerebras_loader(TrainingBatches, self._run.experiment.data)
        loader.load_state_dict(self._position)
        # A cluster pauses wherever weights may be read. In a simulation that costs nothing.
        every = 1 if self._simulated else settings.checkpoint_every
        executor = DataExecutor(loader, last - first, saving_steps(first, last, every))
        take_step = self._runtime.training_step()
        self.recorder.record_step(first, None)  # The new loader counts its waiting from 0.
        try:
            for step, batch in enumerate(executor, start=first + 1):
                if self._simulated or executor.is_initial_step:
                    torch.manual_seed(hash((settings.seed, step)))
                cstorch.step_closure(self._record_step)(step, take_step(batch), loader)
                cstorch.checkpoint_closure(self._save)(loader, step == last)
                cstorch.step_closure(self._stop_if_asked)()
        except DataError:
            if self._simulated and self.recorder.step > first:
                self._write_checkpoint({**self._position, "batch": self.recorder.step})
            raise

    def _record_step(self, step: int, loss: Tensor, loader: DataLoader) -> None:
        waited = loader.dataloader.seconds_waiting if self._simulated else None
        self.recorder.record_step(step, waited)
        self.recorder.record_loss(step, loss.item())

    def _save(self, loader: DataLoader, validating: bool) -> None:
        planned = validating or not self._simulated
        if planned or self._run.stop.requested or self.recorder.checkpoint_due():
            self._write_checkpoint(loader.state_dict())

    def _write_checkpoint(self, position: dict[str, int]) -> None:
        self._weights, resume = self._runtime.state()
        self._position = position
        self.recorder.save_last(self._weights, {**resume, "loader": position})

    def _stop_if_asked(self) -> None:
        """Raise an error to end training if a stop signal has arrived.

        A simulation first saves the current step. A cluster can save only at scheduled steps, so
        the run will resume from its latest checkpoint.
        """
        saved = self._position["batch"]
        if self._run.stop.requested and (saved == self.recorder.step or not self._simulated):
            self.recorder.step = saved
            raise self.recorder.interruption()

    def validate(self) -> None:
        data, task = self._run.experiment.data, self._run.task
        if not data.validates:
            return
        self._host_model.load_state_dict(self._weights)
        task.begin_scoring(self._host_model)
        loader = data.eval_loader("val", fill=not self._on_host)
        batches = enumerate(loader.indexed(), start=1)

        def report(number: int) -> None:
            self.recorder.show_validation_progress(number, len(loader))
            self._stop_if_asked()

        def receive(outputs: Batch) -> None:
            number, batch = next(batches)
            task.scorer.update_from_logits(logits_by_row(outputs, batch), batch)
            report(number)

        if not self._on_host:
            self._runtime.predict(data, len(loader), receive)
        for number, batch in batches:
            task.scorer.update({**batch, "image": batch["image"].float()})
            report(number)
        scores = task.scorer.scores("val", data.pipelines.resolution)
        self.recorder.record_scores(scores, self._weights)


def lower(cluster: ClusterConfig, experiment: Experiment) -> None:
    """Check, without a cluster or training, that the model converts to Cerebras' graph format."""
    data = experiment.data
    steps = experiment.settings.total_steps(data.batches_per_epoch)
    task = experiment.new_task(steps, None, val_groups=np.arange(0), fetch=False)
    on_host = _validates_on_host(experiment)
    log.info(
        f"Tracing and lowering for {experiment.hardware.description}. No cluster is contacted."
    )
    with tempfile.TemporaryDirectory(prefix="seglab-") as artifacts:
        create_backend(experiment, cluster, Path(artifacts))
        runtime = Runtime(experiment, task)
        try:
            with lowering_faults():
                take_step = runtime.training_step()
                for batch in DataExecutor(cerebras_loader(TrainingBatches, data), num_steps=1):
                    # The closure never runs here, but it makes the loss an output of the graph.
                    cstorch.step_closure(lambda loss: None)(take_step(batch))
                if data.validates and not on_host:
                    runtime.predict(data, 1, lambda outputs: None)
        except RuntimeError as error:
            raise not_lowered(re.split(r"\n|(?<=\.) ", str(error).strip())[0]) from error
        graphs = list(Path(artifacts).glob("executors/*/cirh.mlir"))
        if not graphs or not all(graph.stat().st_size for graph in graphs):
            raise SeglabError("The runtime's lowering program wrote no graph, and gave no reason.")
    lowered = "The training step lowers" if on_host else "The training and validation steps lower"
    log.info(f"{lowered} to Cerebras' graph format, and the loader can be sent to input workers.")
    if on_host:
        log.info(VALIDATION_ON_HOST)
    log.info(
        "This does not show that a cluster's compiler accepts the graph, or that it fits. "
        "Nothing was trained: for that, use hardware.mode=simulate or cluster."
    )


def _validates_on_host(experiment: Experiment) -> bool:
    return experiment.windows is not None or experiment.data.pipelines.eval.output_size is None


def create_backend(experiment: Experiment, cluster: ClusterConfig, artifacts: Path) -> None:
    """Create the Cerebras backend for `hardware.mode`. Only `cluster` mode uses the network."""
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
    """Raise ConfigError if code traced in this context cannot be converted to a Cerebras graph.

    Cerebras ignores the exit status of its conversion (lowering) program, continues with an empty
    graph and reports success. So this looks for the traceback files that the program writes.
    """
    executions = cstorch.backend().artifact_dir / "executors"
    earlier = set(executions.glob("*/traceback_*.json"))
    try:
        yield
    finally:
        for file in set(executions.glob("*/traceback_*.json")) - earlier:
            report = json.loads(file.read_bytes())
            where = ""
            for frame in report["traceback"]:
                if not frame["filename"].startswith(LIBRARY_FRAMES):
                    where = f" at {frame['filename']}:{frame['line']}"
            raise not_lowered(f"{report['message']}{where}.")


def not_lowered(reason: str) -> ConfigError:
    """Return the error for a model that cannot be converted to Cerebras' graph format."""
    return ConfigError(
        f"This run cannot be lowered for CS-X: {reason}\n"
        f"Replace that operation, or use another model: {MODELS_THAT_LOWER}"
    )
