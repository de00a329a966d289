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
        return runs.train(experiment, ranks, lambda run: _Loop(hardware, cluster, run).fit())
    data.setup()
    runs.check_before_training(experiment)
    steps = experiment.settings.total_steps(data.batches_per_epoch)
    task = experiment.new_task(steps, None, val_groups=np.arange(0), fetch=False)
    log.info("Tracing and lowering for %s. No cluster is contacted.", hardware.description)
    with tempfile.TemporaryDirectory(prefix="seglab-") as artifacts:
        create_backend(hardware, cluster, Path(artifacts))
        lower(experiment, Runtime(experiment, task), Path(artifacts))
    return Result(experiment.settings.output_dir, {})


def saving_steps(first: int, last: int, every: int | None) -> Schedule:
    """Plan checkpoints for the steps after `first`: at each multiple of `every`, and at `last`."""
    count, every = last - first, every or last
    start = min(-(first + 1) % every, count - 1)
    return Schedule([Schedule.Range(start, count, every, include_last=True)])


class _Loop:
    def __init__(self, hardware: CerebrasHardware, cluster: ClusterConfig, run: Run) -> None:
        assert run.recorder is not None
        self._run, self._recorder = run, run.recorder
        self._host_model = copy.deepcopy(run.task.model).eval()
        self._saved_step, self._weights = run.first_step, run.last.weights if run.last else {}
        create_backend(hardware, cluster, run.recorder.folder.path / "cerebras")
        self._simulated, self._on_host = not cstorch.use_cs(), _validates_on_host(run.experiment)
        self._runtime = Runtime(run.experiment, run.task, run.last)

    def fit(self) -> None:
        run = self._run
        with lowering_faults():
            for step in filter(run.validates, range(run.first_step, run.task.parts.steps + 1)):
                if step > run.first_step:
                    self.train_until(step)
                if run.experiment.data.validates:
                    self.validate()

    def train_until(self, last: int) -> None:
        first, settings = self._recorder.step, self._run.experiment.settings
        loader = cerebras_loader(TrainingBatches, self._run.experiment.data, first)
        # A cluster pauses wherever weights may be read. In a simulation that costs nothing.
        every = 1 if self._simulated else settings.checkpoint_every
        executor = DataExecutor(loader, last - first, saving_steps(first, last, every))
        take_step = self._runtime.training_step()
        self._recorder.record_step(first, None)  # The new loader counts its waiting from 0.
        try:
            for step, batch in enumerate(executor, start=first + 1):
                if self._simulated or executor.is_initial_step:
                    torch.manual_seed(hash((settings.seed, step)))
                cstorch.step_closure(self._record_step)(step, take_step(batch), loader)
                cstorch.checkpoint_closure(self._save)(step == last or not self._simulated)
                cstorch.step_closure(self._stop_if_asked)()
        except DataError:
            if self._simulated and self._recorder.step > first:
                self._save()
            raise

    def _record_step(self, step: int, loss: Tensor, loader: DataLoader) -> None:
        waited = loader.dataloader.loader.seconds_waiting if self._simulated else None
        self._recorder.record_step(step, waited)
        self._recorder.record_loss(step, loss.item())

    def _save(self, planned: bool = True) -> None:
        if planned or self._run.stop.requested or self._recorder.checkpoint_due():
            self._weights, resume = self._runtime.state()
            self._recorder.save_last(self._weights, resume)
            self._saved_step = self._recorder.step

    def _stop_if_asked(self) -> None:
        """A simulation stops once it has saved. A cluster stops at once, as it cannot save now."""
        is_saved = self._saved_step == self._recorder.step
        if self._run.stop.requested and (is_saved or not self._simulated):
            self._recorder.step = self._saved_step
            raise self._recorder.interruption()

    def validate(self) -> None:
        data, task = self._run.experiment.data, self._run.task
        self._host_model.load_state_dict(self._weights)
        task.begin_scoring(self._host_model)
        loader = data.eval_loader("val", fill=not self._on_host)
        batches = enumerate(loader.indexed(), start=1)

        def report(number: int) -> None:
            self._recorder.show_validation_progress(number, len(loader))
            self._stop_if_asked()

        def receive(outputs: Batch) -> None:
            number, batch = next(batches)
            task.scorer.update_from_logits(logits_by_row(outputs, batch), batch)
            report(number)

        if not self._on_host:
            self._runtime.predict(data, len(loader), receive)
        for number, batch in batches:
            task.scorer.update(batch)
            report(number)
        scores = task.scorer.scores("val", data.pipelines.resolution)
        self._recorder.record_scores(scores, self._weights)


def lower(experiment: Experiment, runtime: Runtime, artifacts: Path) -> None:
    """Check, without a cluster or training, that the model converts to Cerebras' graph format."""
    data, on_host = experiment.data, _validates_on_host(experiment)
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
    graphs = list(artifacts.glob("executors/*/cirh.mlir"))
    if not graphs or not all(graph.stat().st_size for graph in graphs):
        raise SeglabError("The runtime's lowering program wrote no graph, and gave no reason.")
    lowered = "The training step lowers" if on_host else "The training and validation steps lower"
    log.info(
        f"{lowered} to Cerebras' graph format, and the loader can be sent to input workers.\n"
        "This does not show that a cluster's compiler accepts the graph, or that it fits. "
        "Nothing was trained: for that, use hardware.mode=simulate or cluster."
    )


def _validates_on_host(experiment: Experiment) -> bool:
    on_host = experiment.windows is not None or experiment.data.pipelines.eval.output_size is None
    if on_host and cstorch.use_cs():
        log.info(
            "Validation runs on this machine's CPU, because whole images and tiling=windows vary "
            "in shape. With tiling=on or transforms=cerebras it runs on the systems."
        )
    return on_host


def create_backend(hardware: CerebrasHardware, cluster: ClusterConfig, artifacts: Path) -> None:
    """Create the Cerebras backend for `hardware.mode`. Only `cluster` mode uses the network."""
    if hardware.chosen_mode == "simulate":
        cstorch.backend("CPU", artifact_dir=artifacts)
        return
    # Lowering runs a script of the package, which is not on PATH unless the venv is activated.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    offline = hardware.chosen_mode != "cluster"
    cstorch.backend("CSX", artifact_dir=artifacts, validate_only=offline, cluster_config=cluster)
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
            own = [x for x in report["traceback"] if not x["filename"].startswith(LIBRARY_FRAMES)]
            where = f" at {own[-1]['filename']}:{own[-1]['line']}" if own else ""
            raise not_lowered(f"{report['message']}{where}.")


def not_lowered(reason: str) -> ConfigError:
    return ConfigError(
        f"This run cannot be lowered for CS-X: {reason}\n"
        f"Replace that operation, or use another model: {MODELS_THAT_LOWER}"
    )
