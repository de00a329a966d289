"""The work around any training loop: locking the run folder, checks, resuming, final metrics."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch
from rich.filesize import decimal
from torch import Tensor

from seglab.autotune.choices import Choice, format_overrides, reasons
from seglab.checkpoint.format import Checkpoint
from seglab.checkpoint.run_folder import RunFolder, claim_folder
from seglab.core.errors import ConfigError
from seglab.core.files import is_run
from seglab.data.module import DataModule
from seglab.index.labels import LabelStatistics, frequency_weights
from seglab.inspection.faults import precheck
from seglab.metrics.scores import Result
from seglab.sources.output_guard import refuse_output_in_dataset
from seglab.tasks.base import Task
from seglab.training.distributed.ranks import Ranks
from seglab.training.experiment import Experiment
from seglab.training.losses import Loss, WeightedLoss
from seglab.training.recording import Recorder
from seglab.training.resuming import Start, begin_attempt
from seglab.training.settings import in_steps
from seglab.training.signals import StopRequest
from seglab.training.time_budget import TimeBudget, steps_in_time

log = logging.getLogger(__name__)

MIN_BATCH_COPIES = 4
"""Training holds at least this many float32 copies of a batch's images in memory."""


@dataclass(frozen=True)
class Run:
    """The objects that a training loop needs. `last` is the checkpoint to resume from, if any."""

    experiment: Experiment
    task: Task
    ranks: Ranks
    last: Checkpoint | None
    recorder: Recorder | None
    """Writes the logs and checkpoints. It is None on every rank but rank zero."""
    stop: StopRequest
    time_budget: TimeBudget | None

    @property
    def first_step(self) -> int:
        return self.last.step if self.last else 0

    @property
    def last_step(self) -> int:
        """The step at which this launch ends: the run's last, or that of a sweep's pause."""
        pause, steps = self.experiment.context.pause, self.task.parts.steps
        return min(max(in_steps(pause.step, steps), self.first_step, 1), steps) if pause else steps

    def validates(self, step: int) -> bool:
        return self.pauses(step) or self.experiment.settings.validates(step, self.task.parts.steps)

    def pauses(self, step: int) -> bool:
        """Return whether a sweep pauses the run at this step, to compare it with other runs."""
        return self.experiment.context.pause is not None and step == self.last_step


def train(experiment: Experiment, ranks: Ranks, fit: Callable[[Run], None]) -> Result:
    """Start or resume a run with the loop `fit`, unless it has finished. Return its metrics."""
    settings, data = experiment.settings, experiment.data
    with ExitStack() as stack:
        stack.callback(data.close)
        folder = start = paused = None
        if ranks.is_rank_zero:
            _check_location(settings.output_dir / (settings.name or "new"), data)
            folder = stack.enter_context(claim_folder(settings.output_dir, settings.name))
            stack.enter_context(folder.logging(experiment.messages))
            experiment.config["name"] = folder.name
            if start := begin_attempt(folder, experiment):
                check_before_training(experiment, resumed=start.last is not None)
        if start := ranks.share(start):
            task, stop = _build_task(experiment, ranks, start), StopRequest()
            budget = None if start.last else _decide_length(experiment, task, ranks)
            _announce(experiment, task, start.last)
            recorder = Recorder(experiment, task, folder, start.last, stop) if folder else None
            with stop, recorder or nullcontext():
                fit(run := Run(experiment, task, ranks, start.last, recorder, stop, budget))
            if recorder and run.pauses(recorder.step):
                paused = recorder.paused_result()
            elif recorder:
                recorder.write_result()
        else:
            log.info("This run has already finished. To train again, use another name.")
        return cast(Result, ranks.share(paused or (folder and _show_result(folder, experiment))))


def check_before_training(experiment: Experiment, resumed: bool = False) -> None:
    """Check that the settings suit the data and memory. A new run also checks the data files."""
    data, hardware = experiment.data, experiment.hardware
    experiment.task_type.check_loss(experiment.loss, data.labels)
    pixels = math.prod(data.pipelines.train.output_size or ()) * data.batch_size // hardware.ranks
    needed = MIN_BATCH_COPIES * pixels * data.dataset.input_channels * 4
    if needed > hardware.memory:  # The system would kill the run without a message.
        raise ConfigError(
            f"batch_size={data.batch_size} needs over {decimal(needed)} of memory, and there are "
            f"{decimal(hardware.memory)}. Lower it, and raise accumulate by the same factor."
        )
    if experiment.settings.select == "best" and not data.validates:
        raise ConfigError("select=best needs a val split, and dataset.val_fraction is 0.")
    if not resumed:
        precheck(data)


def class_weights(loss: Loss, data: DataModule) -> Tensor | None:
    """Return the loss's class weights (configured, or from class frequencies), or None."""
    if not isinstance(loss, WeightedLoss):
        return None
    if loss.frequency_power is None:
        return None if loss.class_weights is None else torch.tensor(loss.class_weights)
    source = data.source("train")
    counts = LabelStatistics(data.splits.index(source), source.positions).class_counts
    return torch.tensor(frequency_weights(counts, loss.frequency_power), dtype=torch.float32)


def _check_location(folder: Path, data: DataModule) -> None:
    refuse_output_in_dataset(folder, data.dataset, data.splits.listed())
    root = data.dataset.root
    if root and root.resolve().is_relative_to(folder.resolve()) and not is_run(folder):
        raise ConfigError(f"{folder} holds the dataset, so give the run another name.")


def _build_task(experiment: Experiment, ranks: Ranks, start: Start) -> Task:
    """Build a new run's task, or restore a resumed run's weights, EMA and loss parameters."""
    data, last, groups = experiment.data, start.last, start.record.val["group"]
    data.pin(start.record)
    data.reads_windows = start.reads_windows
    data.setup()
    steps = experiment.settings.total_steps(data.batches_per_epoch)
    if last is None:
        weights = ranks.share(class_weights(experiment.loss, data) if ranks.is_rank_zero else None)
        return experiment.new_task(steps, weights, groups, fetch=ranks.is_rank_zero)
    assert last.resume is not None
    steps, weights = last.resume.get("steps", steps), last.resume.get("class_weights")
    task = experiment.new_task(steps, weights, groups, fetch=False)
    task.model.load_state_dict(last.resume["trained_weights"] or last.weights)
    task.scored_model.load_state_dict(last.weights)
    task.load_state_dict(last.resume.get("task_weights", {}), strict=False)
    return task


def _decide_length(experiment: Experiment, task: Task, ranks: Ranks) -> TimeBudget | None:
    """Set a new run's total steps from `minutes`, if given, and log its automatic settings."""
    minutes, choices, budget = experiment.settings.minutes, list(experiment.choices), None
    if choices:
        log.info("%s", reasons(choices))
    if minutes:
        steps, budget = steps_in_time(experiment, task, ranks, 60 * minutes)
        task.parts = replace(task.parts, steps=steps)
        log.info(reason := f"{steps:,} steps fit in {minutes:g} min.")
        choices.append(Choice({"minutes": None, "steps": steps}, reason))
    if choices and experiment.context.sweep:
        words = " ".join(word for choice in choices for word in choice.overrides())
        log.info("Automatic settings: %s", words, extra={"shared": "settings"})
    elif choices:
        log.info("%s", format_overrides(choices))
    return budget


def _announce(experiment: Experiment, task: Task, last: Checkpoint | None) -> None:
    data = experiment.data
    size = sum(parameter.numel() for parameter in task.parameters() if parameter.requires_grad)
    held_out = len(data.source("val")) if data.validates else 0
    images = data.batch_size * experiment.settings.accumulate
    log.info(
        f"Training {size:,} parameters for {task.parts.steps:,} steps of {images} images, on "
        f"{experiment.hardware.description}. Data: {len(data.source('train')):,} training and "
        f"{held_out:,} validation images, {data.labels.num_classes} classes."
    )
    for note in data.pipelines.notes:
        log.info("%s", note)
    if last:
        log.info("Continuing from step %d.", last.step)


def _show_result(folder: RunFolder, experiment: Experiment) -> Result:
    result = Result(folder.path, folder.read_metrics())
    weights = f"checkpoints/{folder.result.name}, from step {result.metrics['step']}"
    if not result.metrics.get("samples"):
        log.info("Nothing was validated, so there is no score. The result is %s.", weights)
    else:
        if experiment.context.sweep is None:
            result.print()
        chosen = ". It was selected on these images, so they are optimistic"
        log.info("These are the scores of %s%s.", weights, chosen * (folder.select == "best"))
    log.info("Run folder: %s", folder.path)
    return result
