"""The training loop on the Cerebras runtime, which Lightning's Trainer cannot drive."""

from __future__ import annotations

import copy
import logging
import re
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import cerebras.pytorch as cstorch
import numpy as np
import torch
from cerebras.pytorch.distributed import ClusterConfig
from cerebras.pytorch.utils.data import DataExecutor, DataLoader, Schedule
from torch import Tensor

from seglab.core.errors import DataError, SeglabError
from seglab.core.sample import Batch
from seglab.data.module import DataModule
from seglab.inspection.faults import precheck
from seglab.metrics.base import Scored
from seglab.metrics.scores import Result
from seglab.training import run as runs
from seglab.training.cerebras.backend import create_backend, lowering_faults, not_lowered
from seglab.training.cerebras.batches import TrainingBatches, cerebras_loader, logits_by_row
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.cerebras.runtime import Runtime
from seglab.training.distributed.ranks import Ranks
from seglab.training.experiment import Experiment
from seglab.training.run import Run

log = logging.getLogger(__name__)


def train(experiment: Experiment, ranks: Ranks, cluster: ClusterConfig) -> Result:
    """Train on a cluster, simulate, or only lower, by `hardware.mode`. Call it once a process."""
    hardware, data = experiment.hardware, experiment.data
    assert isinstance(hardware, CerebrasHardware)
    if hardware.chosen_mode != "simulate":  # Input workers start in a folder of their own.
        data.dataset = replace(data.dataset, root=data.dataset.folder().absolute())
    elif not hardware.cluster.get("mgmt_address"):
        log.info(
            "No hardware.cluster.mgmt_address is given, so this is a simulation: "
            "it trains on this machine's CPU, and no Cerebras system is used."
        )
    if hardware.chosen_mode != "validate":
        return runs.train(experiment, ranks, partial(fit, cluster))
    data.setup()
    experiment.task_type.check_loss(experiment.loss, data.labels)
    precheck(data)
    lower(cluster, experiment)
    return Result(experiment.settings.output_dir, {})


def fit(cluster: ClusterConfig, run: Run) -> None:
    """Train to the last step, in one execution for each stretch between validations."""
    loop = _Loop(cluster, run)
    with lowering_faults():
        for step in filter(run.validates, range(run.first_step, run.task.parts.steps + 1)):
            if step > run.first_step:
                loop.train_until(step)
            loop.validate()


def saving_steps(first: int, last: int, every: int | None) -> Schedule:
    """Schedule checkpoints in steps `first + 1` to `last`: at multiples of `every`, and last."""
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
        self._clock: tuple[float, float] | None = None
        create_backend(experiment, cluster, self.recorder.folder.path / "cerebras")
        self._simulated = not cstorch.use_cs()
        self._runtime = Runtime(experiment, run.task, last)
        self._on_host = experiment.why_host_validates()
        if self._on_host and not self._simulated:
            log.info("%s", self._on_host)

    def train_until(self, last: int) -> None:
        first, settings = self.recorder.step, self._run.experiment.settings
        loader = cerebras_loader(TrainingBatches, self._run.experiment.data)
        loader.load_state_dict(self._position)
        # A cluster pauses wherever weights may be read. In a simulation that costs nothing.
        every = 1 if self._simulated else settings.checkpoint_every
        executor = DataExecutor(loader, last - first, saving_steps(first, last, every))
        take_step = self._runtime.training_step()
        self._clock = None
        try:
            for step, batch in enumerate(executor, start=first + 1):
                if self._simulated or executor.is_initial_step:
                    torch.manual_seed(hash((settings.seed, step)))
                cstorch.step_closure(self._note)(step, take_step(batch), loader)
                cstorch.checkpoint_closure(self._save)(loader, step == last)
                cstorch.step_closure(self._stop_if_asked)()
        except DataError:
            if self._simulated and self.recorder.step > first:
                self._write_checkpoint({**self._position, "batch": self.recorder.step})
            raise

    def _note(self, step: int, loss: Tensor, loader: DataLoader) -> None:
        now = time.perf_counter(), loader.dataloader.seconds_waiting
        if self._simulated and self._clock is not None:
            self.recorder.record_time(now[0] - self._clock[0], now[1] - self._clock[1])
        self._clock = now
        self.recorder.record_step(step)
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
        """Stop on a signal. A simulation saves first, but a cluster saves only on its schedule."""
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

        def count(number: int, batch: Batch, scored: list[Scored]) -> None:
            task.review.add(batch, scored)
            self.recorder.show_validation_progress(number, len(loader))
            self._stop_if_asked()

        def receive(outputs: Batch) -> None:
            number, batch = next(batches)
            count(
                number, batch, task.scorer.update_from_logits(logits_by_row(outputs, batch), batch)
            )

        if not self._on_host:
            self._runtime.predict(data, len(loader), receive)
        for number, batch in batches:
            count(number, batch, task.scorer.update({**batch, "image": batch["image"].float()}))
        self.recorder.record_scores(
            task.scorer.scores("val", data.pipelines.resolution), self._weights
        )


def lower(cluster: ClusterConfig, experiment: Experiment) -> None:
    """Trace the run's steps and lower them to Cerebras' graph format, without any cluster."""
    data = experiment.data
    steps = experiment.settings.total_steps(data.batches_per_epoch)
    task = experiment.new_task(steps, None, val_groups=np.arange(0), fetch=False)
    on_host = experiment.why_host_validates()
    log.info(
        "Tracing and lowering for %s. No cluster is contacted.", experiment.hardware.description
    )
    with tempfile.TemporaryDirectory(prefix="seglab-") as artifacts:
        create_backend(experiment, cluster, Path(artifacts))
        runtime = Runtime(experiment, task)
        try:
            with lowering_faults():
                _trace(runtime, data, validation=data.validates and not on_host)
        except RuntimeError as error:
            raise not_lowered(re.split(r"\n|(?<=\.) ", str(error).strip())[0]) from error
        graphs = list(Path(artifacts).glob("executors/*/cirh.mlir"))
        if not graphs or not all(graph.stat().st_size for graph in graphs):
            raise SeglabError("The runtime's lowering program wrote no graph, and gave no reason.")
    lowered = "The training step lowers" if on_host else "The training and validation steps lower"
    log.info(f"{lowered} to Cerebras' graph format, and the loader can be sent to input workers.")
    if on_host:
        log.info("%s", on_host)
    log.info(
        "This does not show that a cluster's compiler accepts the graph, or that it fits. "
        "Nothing was trained: for that, use hardware.mode=simulate or cluster."
    )


def _trace(runtime: Runtime, data: DataModule, validation: bool) -> None:
    take_step = runtime.training_step()
    for batch in cstorch.utils.data.DataExecutor(
        cerebras_loader(TrainingBatches, data), num_steps=1
    ):
        # The closure never runs here, but it makes the loss an output of the graph.
        cstorch.step_closure(lambda loss: None)(take_step(batch))
    if validation:
        runtime.predict(data, 1, lambda outputs: None)
