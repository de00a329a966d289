"""Choosing how many training steps fit in the `minutes` time limit, by timing a few steps."""

from __future__ import annotations

import bisect
import copy
import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.stats
import torch

from seglab.core.errors import Interrupted
from seglab.core.sample import Batch
from seglab.tasks.base import Task
from seglab.training.distributed.ranks import Ranks
from seglab.training.experiment import Experiment
from seglab.training.lightning import new_trainer
from seglab.training.optimizers import HELD_SHARE, STEPS_PER_WARMUP_STEP, Optimizer, held_steps
from seglab.training.settings import MOST_STEPS, result_settings

log = logging.getLogger(__name__)

MEASURED_SHARE, MEASURED_SECONDS = 0.015, (1, 12)
"""Measuring the speed takes this share of a run, but stays within this range of seconds."""
FEWEST_BATCHES, MOST_BATCHES = 3, 1000
SECONDS_TO_FINISH = 2.5
"""The seconds allowed at the end of a run to save its metrics, draw its figure and exit."""
SECONDS_TO_SAVE_A_BYTE = 4e-9
FORWARD_SHARE = 0.7
"""The estimated time of sliding-window inference, relative to training on the same area."""
AIMED_SHARE = 0.99
LEAST_TRAINING_SHARE = 0.05
TOLERANCE = 0.03
"""Total steps are adjusted only if a run would end early or late by this share of its time."""
MOST_GROWTH = 4
RECENT_SHARE = 0.15
SPEED_SETTINGS = (
    *("minutes", "model.", "batch_size", "accumulate", "hardware.", "tiling.", "task."),
    *("transforms.size", "transforms.scale", "transforms.shorter_side"),
    *("dataset._target_", "validate_every", "loader.echo"),
)
SPEED_ARGUMENTS = ("benchmark", "deterministic", "detect_anomaly")


class TimeBudget:
    """Adjusts the total `steps` of a run of `seconds`, so that they end at Unix time `deadline`.

    The total changes only while the learning rate is constant. Until the decay starts, runs of any
    length are identical. So the weights match, bit for bit, those of a run that was given the final
    number of steps from the start.
    """

    def __init__(self, deadline: float, seconds: float, steps: int, optimizer: Optimizer) -> None:
        self.deadline, self.seconds, self.optimizer = deadline, seconds, optimizer
        self.steps, self.most_steps = steps, MOST_GROWTH * steps
        self._recent_ends: deque[float] = deque()

    def end_step(self, step: int, ranks: Ranks) -> bool:
        """Revise the total steps by all ranks' recent speed. Return True if they have changed."""
        now, ends = time.time(), self._recent_ends
        ends.append(now)
        while len(ends) > 2 and now - ends[0] > RECENT_SHARE * self.seconds:
            ends.popleft()
        pace = (now - ends[0]) / max(len(ends) - 1, 1)
        return self.revise(step, *ranks.mean(self.deadline - now, pace))

    def revise(self, step: int, left: float, pace: float) -> bool:
        """Fit the total steps to `left` seconds at `pace` seconds each. Return True if changed."""
        soonest, before = math.ceil(step / HELD_SHARE) + 1, self.steps
        is_warm = min(soonest, before) >= STEPS_PER_WARMUP_STEP * self.optimizer.warmup
        if step > held_steps(before) or not is_warm or not pace:
            return False
        late = (before - step) * pace - left
        if late > TOLERANCE * self.seconds and (soonest - step) * pace >= left:
            self.steps = min(soonest, before)
        elif late < -TOLERANCE * self.seconds and step == held_steps(before):
            self.steps = min(step + int(left / pace), self.most_steps)
        return self.steps != before


@dataclass(frozen=True)
class Pace:
    """The measured seconds of a training step and of a full validation.

    The first `fresh_steps` steps take `first` seconds, as they fill the cache. Others take `later`.
    """

    first: float
    later: float
    fresh_steps: int
    validation: float

    def seconds(self, steps: int, validations: int) -> float:
        """Estimate the seconds of a whole run, from its first step until the command exits."""
        extra = min(steps, self.fresh_steps) * max(self.first - self.later, 0)
        return steps * self.later + extra + validations * self.validation + SECONDS_TO_FINISH

    def steps_within(self, seconds: float, validations: Callable[[int], int]) -> int:
        """Return how many steps fit in `seconds`, if `n` steps have `validations(n)`."""
        lengths = range(1, MOST_STEPS)
        return bisect.bisect(lengths, seconds, key=lambda n: self.seconds(n, validations(n)))


def speed_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that decide what a step costs. Sweep jobs that agree share a length."""
    found = {key: x for key, x in result_settings(config).items() if key.startswith(SPEED_SETTINGS)}
    return found | {"root": config["dataset"].get("root")}


def steps_in_time(
    experiment: Experiment, task: Task, ranks: Ranks, seconds: float
) -> tuple[int, TimeBudget | None]:
    """Return how many training steps fit in `seconds`, and any `TimeBudget` to revise that."""
    context, optimizer = experiment.context, experiment.optimizer
    topic, validations = speed_settings(experiment.config), experiment.settings.validations
    if known := ranks.share(context.agreed(topic) if ranks.is_rank_zero else None):
        return int(known), None
    pace = _measure(experiment, task, ranks, np.clip(MEASURED_SHARE * seconds, *MEASURED_SECONDS))
    log.debug("%s", pace)
    began, spent = ranks.share((context.began, time.time() - context.began))
    steps = pace.steps_within(AIMED_SHARE * seconds - spent, validations)
    least = max(int(LEAST_TRAINING_SHARE * seconds / max(pace.first, pace.later)), 1)
    if steps < least and ranks.is_rank_zero:
        log.warning(
            "Starting and scoring leave no time to train, so the run will take about %d s. "
            "Raise minutes, or score fewer images.",
            spent + pace.seconds(least, validations(least)),
        )
    steps = ranks.share(context.agreed(topic, max(steps, least)) if ranks.is_rank_zero else 0)
    # With any other schedule, the learning rate of the early steps depends on the total steps.
    if context.sweep or optimizer.schedule != "hold" or 0 < optimizer.warmup < 1:
        return steps, None
    deadline = began + AIMED_SHARE * seconds - pace.seconds(0, validations=1)
    return steps, TimeBudget(deadline, seconds, steps, optimizer)


def _measure(experiment: Experiment, task: Task, ranks: Ranks, seconds: float) -> Pace:
    """Time about `seconds` of training, and some validation, on a copy of the model."""
    data, accumulate = experiment.data, experiment.settings.accumulate
    model, criterion = copy.deepcopy((task.parts.model, task.parts.criterion))
    replica = experiment.make_task(replace(task.parts, model=model, criterion=criterion))
    batches = _TimedBatches(experiment, ranks, seconds / 2)
    given = {key: x for key, x in experiment.trainer_arguments.items() if key in SPEED_ARGUMENTS}
    given |= {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
    with new_trainer(experiment, ranks.environment, limit_val_batches=0, **given) as trainer:
        try:
            trainer.fit(replica, batches)
        except SystemExit:  # Lightning exits on a signal, and with status 0 for SIGTERM.
            raise Interrupted("Stopped before the first step.") from None
    # The first batch of each pass is left out, since it includes the start-up of the workers.
    later = scipy.stats.trim_mean(batches.later[1:], 0.05)
    uncached = batches.first[1 : max(data.first_pass_batches, FEWEST_BATCHES)]
    first = statistics.median(uncached or [later])
    validation = SECONDS_TO_SAVE_A_BYTE * sum(x.nbytes for x in model.state_dict().values())
    if data.validates and data.coverage:  # Even one large image would take too long to time.
        share = len(data.source("val")) / len(data.source("train"))
        validation += FORWARD_SHARE * later * data.batches_per_epoch * share
    elif data.validates:
        validation += _validation_seconds(experiment, replica, seconds / 4)
    first, later, validation = ranks.mean(first, later, validation)
    fresh = max(data.first_pass_batches - len(batches.first), 0)
    return Pace(first * accumulate, later * accumulate, fresh // accumulate, validation)


@dataclass
class _TimedBatches:
    """Times training on batches for `seconds`, then on the same batches once they are cached."""

    experiment: Experiment
    ranks: Ranks
    seconds: float
    first: list[float] = field(default_factory=list)
    later: list[float] = field(default_factory=list)

    def __len__(self) -> int:
        return 2 * MOST_BATCHES

    def __iter__(self) -> Iterator[Batch]:
        stream = self.experiment.training_batches(0, MOST_BATCHES, self.ranks.shard)
        yield from self._timed(stream, self.first)
        yield from self._timed(stream.repeating(len(self.first)), self.later)

    def _timed(self, stream: Iterable[Batch], times: list[float]) -> Iterator[Batch]:
        before, device = time.perf_counter(), self.experiment.hardware.device.type
        for batch in stream:
            yield batch
            if device in ("cuda", "mps"):
                getattr(torch, device).synchronize()
            (spent,) = self.ranks.mean(sum(times[1:]))  # All ranks must stop at one batch.
            times.append(time.perf_counter() - before)
            before += times[-1]
            if len(times) >= FEWEST_BATCHES and spent >= self.seconds:
                return


@torch.no_grad()
def _validation_seconds(experiment: Experiment, task: Task, seconds: float) -> float:
    """Estimate the seconds of a full validation, by timing its batches for about `seconds`."""
    loader, device = experiment.validation_batches(), experiment.hardware.device
    task.begin_scoring(task.to(device).eval().scored_model)
    marks = [time.perf_counter()]
    for batch in loader:
        moved = task.transfer_batch_to_device(batch, device, 0)
        task.scorer.update(task.on_after_batch_transfer(moved, 0))
        marks.append(time.perf_counter())
        if marks[-1] - marks[0] >= (seconds if len(marks) > 2 else 4 * seconds):
            break
    times = np.diff(marks).tolist()
    return len(loader) * statistics.median(times[1:] or times or [0])
