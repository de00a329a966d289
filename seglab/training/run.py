"""What happens around any training loop: the run folder, the checks, resuming and the result."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.filesize import decimal
from torch import Tensor

from seglab.checkpoint.format import Checkpoint
from seglab.checkpoint.run_folder import RunFolder, claim_folder
from seglab.core.errors import ConfigError, DataError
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
from seglab.training.resuming import Start, begin_attempt, note_faulty_files
from seglab.training.signals import StopRequest
from seglab.training.state import restore_weights
from seglab.training.time_budget import MeasureThroughput, TimeBudget, decide_length

log = logging.getLogger(__name__)


def class_weights(loss: Loss, data: DataModule) -> Tensor | None:
    """The loss's weight for each class, as given or from the class counts of the train split."""
    if not isinstance(loss, WeightedLoss):
        return None
    if loss.frequency_power is None:
        return None if loss.class_weights is None else torch.tensor(loss.class_weights)
    source = data.source("train")
    counts = LabelStatistics(data.splits.index(source), source.positions).class_counts
    return torch.tensor(frequency_weights(counts, loss.frequency_power), dtype=torch.float32)


FEWEST_COPIES_OF_A_BATCH = 4


@dataclass(frozen=True, kw_only=True)
class Run:
    """The input of a training loop, which trains the task from `last` and validates at the end."""

    experiment: Experiment
    task: Task
    ranks: Ranks
    last: Checkpoint | None
    recorder: Recorder | None
    """None on every rank but rank zero."""
    stop: StopRequest
    time_budget: TimeBudget | None = None

    @property
    def first_step(self) -> int:
        """The number of steps that earlier attempts have done."""
        return self.last.step if self.last else 0

    def validates(self, step: int) -> bool:
        """Return whether the model is validated after this many steps."""
        return self.experiment.settings.validates(step, self.task.parts.steps)


def train(
    experiment: Experiment,
    ranks: Ranks,
    fit: Callable[[Run], None],
    measure_throughput: MeasureThroughput | None = None,
) -> Result:
    """Start or resume the run with the loop `fit`. A finished run only shows its result."""
    data, settings = experiment.data, experiment.settings
    with ExitStack() as stack:
        stack.callback(data.close)
        folder, start = None, Start()
        if ranks.is_rank_zero:
            _check_run_folder(settings.output_dir / (settings.name or "new"), data)
            folder = stack.enter_context(claim_folder(settings.output_dir, settings.name))
            stack.enter_context(folder.logging(experiment.messages))
            start = begin_attempt(folder, experiment)
            experiment.task_type.check_loss(experiment.loss, data.labels)
            _check_batch_fits(experiment)
            if settings.select == "best" and not data.validates:
                raise ConfigError("select=best needs a val split, and dataset.val_fraction is 0.")
            if not start.finished and start.last is None:
                precheck(data)
        start = ranks.share(start)
        if start.finished:
            log.info("This run has already finished. To train again, use another name.")
        else:
            _attempt(experiment, ranks, folder, start, fit, measure_throughput)
        result = ranks.share(_show_result(folder) if folder else None)
        assert result is not None
        return result


def _check_run_folder(place: Path, data: DataModule) -> None:
    refuse_output_in_dataset(place, data.dataset, data.splits.listed())
    root = data.dataset.root
    if root and root.resolve().is_relative_to(place.resolve()) and not is_run(place):
        raise ConfigError(f"{place} holds the dataset, so it cannot be a run. Use another name.")


def _check_batch_fits(experiment: Experiment) -> None:
    """Refuse a batch that cannot fit in memory, since the system would silently kill the run."""
    data, hardware = experiment.data, experiment.hardware
    pixels = math.prod(data.pipelines.train.output_size or ()) * data.batch_size // hardware.ranks
    needed = FEWEST_COPIES_OF_A_BATCH * pixels * data.dataset.input_channels * 4
    if needed > hardware.memory:
        raise ConfigError(
            f"batch_size={data.batch_size} needs over {decimal(needed)} of memory, and there are "
            f"{decimal(hardware.memory)}. Lower it, and raise accumulate for the same step."
        )


def _attempt(
    experiment: Experiment,
    ranks: Ranks,
    folder: RunFolder | None,
    start: Start,
    fit: Callable[[Run], None],
    measure_throughput: MeasureThroughput | None,
) -> None:
    task, last = _build_task(experiment, ranks, start), start.last
    seconds, time_budget = 0.0, None
    if measure_throughput and not last:  # A resumed run keeps the steps that it began with.
        seconds, time_budget = decide_length(experiment, task, ranks, measure_throughput)
    _announce(experiment, task, last)
    with ExitStack() as stack:
        stop = stack.enter_context(StopRequest())
        recorder = None
        if folder:
            recorder = stack.enter_context(Recorder(experiment, task, folder, last, stop, seconds))
        try:
            fit(
                Run(
                    experiment=experiment,
                    task=task,
                    ranks=ranks,
                    last=last,
                    recorder=recorder,
                    stop=stop,
                    time_budget=time_budget,
                )
            )
        except DataError as error:
            if recorder is None or not recorder.folder.last.exists():
                raise
            note_faulty_files(recorder.folder, experiment.data)
            advice = f"The run is saved. After the fix, continue:{recorder.resume_command()}"
            raise DataError(f"{error}\n{advice}", error.faults) from None
    if recorder is not None:
        recorder.write_result()


def _build_task(experiment: Experiment, ranks: Ranks, start: Start) -> Task:
    data, last = experiment.data, start.last
    assert start.record is not None
    data.pin(start.record)
    data.setup()
    steps = experiment.settings.total_steps(data.batches_per_epoch)
    if last and last.resume:
        weights, steps = last.resume.get("class_weights"), last.resume.get("steps", steps)
    else:
        weights = ranks.share(class_weights(experiment.loss, data) if ranks.is_rank_zero else None)
    groups = start.record.val["group"]
    task = experiment.new_task(steps, weights, groups, fetch=ranks.is_rank_zero and last is None)
    if last is not None:
        restore_weights(task, last)
    return task


def _announce(experiment: Experiment, task: Task, last: Checkpoint | None) -> None:
    hardware, data = experiment.hardware, experiment.data
    size = sum(parameter.numel() for parameter in task.parameters() if parameter.requires_grad)
    held_out = len(data.source("val")) if data.validates else 0
    images = data.batch_size * experiment.settings.accumulate
    log.info(
        f"Training {size:,} parameters for {task.parts.steps:,} steps of {images} images, on "
        f"{hardware.description}. Data: {len(data.source('train')):,} training and "
        f"{held_out:,} validation images, {data.labels.num_classes} classes."
    )
    for note in data.pipelines.notes:
        log.info("%s", note)
    if last is None:
        return
    log.info("Continuing from step %d.", last.step)
    before = last.config["hardware"]
    if before.get("devices", 1) * before.get("nodes", 1) != hardware.ranks:
        log.warning(
            "The number of devices has changed. The batches are the same, but the weights will "
            "not match an unbroken run bit for bit."
        )


def _show_result(folder: RunFolder) -> Result:
    """Print and return the result. It comes from metrics.json, so no checkpoint is needed."""
    result = Result(folder.path, folder.read_metrics())
    weights = f"checkpoints/{folder.result.name}, from step {result.metrics['step']}"
    if result.scores is None:
        log.info(
            "Nothing was held out or validated, so there is no score. The result is %s.", weights
        )
    else:
        result.print()
        chosen = ". They were chosen on these images, which flatters them"
        log.info("These are the scores of %s%s.", weights, chosen * (folder.select == "best"))
    log.info("Run folder: %s", folder.path)
    return result
