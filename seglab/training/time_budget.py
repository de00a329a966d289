"""Choosing how many training steps fit in the `minutes` time limit, by timing a few steps."""

from __future__ import annotations

import bisect
import copy
import itertools
import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import scipy.stats
import torch

from seglab.autotune.choices import Choice, format_overrides, reasons
from seglab.core.sample import Batch
from seglab.tasks.base import Task
from seglab.training.distributed.ranks import Ranks
from seglab.training.experiment import Experiment
from seglab.training.optimizers import HELD_SHARE, STEPS_PER_WARMUP_STEP, Optimizer, held_steps
from seglab.training.settings import result_settings

log = logging.getLogger(__name__)

MeasureThroughput = Callable[[Experiment, Task, Ranks, Iterable[Batch]], None]
"""The type of a function that trains on some batches, without saving, so they can be timed."""

MEASURED_SHARE = 0.015
MEASURED_SECONDS = (1, 12)
"""The least and most seconds for measuring speed, which takes `MEASURED_SHARE` of a run."""
FEWEST_BATCHES = 3
MOST_BATCHES = 1000
MOST_STEPS = 10**8
SECONDS_TO_FINISH = 2.5
"""The seconds allowed at the end of a run to save its metrics, draw its figure and exit."""
SECONDS_TO_SAVE_A_BYTE = 4e-9
FORWARD_SHARE = 0.7
"""The estimated time of sliding-window inference, relative to training on the same area."""
AIMED_SHARE = 0.99
"""A run plans to use this fraction of its `minutes` time limit, to leave a margin."""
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
"""The prefixes of the config keys that affect how many steps fit in the time limit."""


@dataclass
class TimeBudget:
    """Adjusts a run's total steps while it trains, so that it ends at its time limit.

    The total changes only while the learning rate is constant. Until the decay starts, runs of any
    length are identical. So the weights match, bit for bit, those of a run that was given the final
    number of steps from the start.
    """

    deadline: float
    """The Unix time by which the last training step should be done."""
    seconds: float
    steps: int
    optimizer: Optimizer
    _ticks: deque[float] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self.most_steps = MOST_GROWTH * self.steps

    def tick(self) -> tuple[float, float]:
        """Record the end of a step. Return the seconds left, and the recent seconds per step."""
        now, ticks = time.time(), self._ticks
        ticks.append(now)
        while len(ticks) > 2 and now - ticks[0] > RECENT_SHARE * self.seconds:
            ticks.popleft()
        return self.deadline - now, (now - ticks[0]) / max(len(ticks) - 1, 1)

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
    """The measured durations, in seconds, of one training step and of one full validation."""

    first: float
    """The seconds of a training step whose decoded images or features are not cached yet."""
    later: float
    """The seconds of a training step once its images are cached."""
    fresh_steps: int
    """The number of initial training steps that are slower because the cache is filling."""
    validation: float

    def seconds(self, steps: int, validations: int) -> float:
        """Estimate the seconds of a whole run, from its first step until the command exits."""
        extra = min(steps, self.fresh_steps) * max(self.first - self.later, 0)
        return steps * self.later + extra + validations * self.validation + SECONDS_TO_FINISH

    def steps_within(self, seconds: float, validations: Callable[[int], int]) -> int:
        """Return how many training steps fit in `seconds`. It is 0 if not even one fits.

        `validations(n)` gives the number of validations in a run of `n` steps.
        """
        return bisect.bisect(
            range(1, MOST_STEPS), seconds, key=lambda n: self.seconds(n, validations(n))
        )


def decide_length(
    experiment: Experiment, task: Task, ranks: Ranks, measure_throughput: MeasureThroughput
) -> tuple[float, TimeBudget | None]:
    """Set the total training steps from `minutes`, if given, and log the automatic settings.

    Returns the expected seconds of training (0 if unknown), and a `TimeBudget` that adjusts the
    total steps during training (None if they are fixed).
    """
    minutes, choices = experiment.settings.minutes, list(experiment.choices)
    measure = partial(_measure_pace, experiment, task, ranks, measure_throughput)
    if choices:
        log.info("%s", reasons(choices))
    seconds, budget = 0.0, None
    if minutes:
        steps, budget = _steps_in_time(experiment, ranks, measure, 60 * minutes)
        task.parts = replace(task.parts, steps=steps)
        log.info("%s", reason := f"{steps:,} steps fit in {minutes:g} min.")
        choices.append(Choice({"minutes": None, "steps": steps}, reason))
        seconds = experiment.context.began + 60 * minutes - time.time()
    if choices and experiment.context.sweep:
        words = " ".join(word for choice in choices for word in choice.overrides())
        log.info("Automatic settings: %s", words, extra={"shared": "settings"})
    elif choices:
        log.info("%s", format_overrides(choices))
    return seconds, budget


def speed_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that decide what a step costs. Sweep jobs that agree share a length."""
    settings = result_settings(config)
    found = {key: value for key, value in settings.items() if key.startswith(SPEED_SETTINGS)}
    return found | {"root": config["dataset"].get("root")}


def _steps_in_time(
    experiment: Experiment, ranks: Ranks, measure: Callable[[float], Pace], seconds: float
) -> tuple[int, TimeBudget | None]:
    """Return how many training steps fit in `seconds`, and any `TimeBudget` to revise that.

    Jobs of a Hydra sweep share one step count if they agree in all settings that affect speed.
    """
    context, optimizer = experiment.context, experiment.optimizer
    topic, validations = speed_settings(experiment.config), experiment.settings.validations
    if known := ranks.share(context.agreed(topic) if ranks.is_rank_zero else None):
        return int(known), None
    pace = measure(min(max(MEASURED_SHARE * seconds, MEASURED_SECONDS[0]), MEASURED_SECONDS[1]))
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


def _measure_pace(
    experiment: Experiment,
    task: Task,
    ranks: Ranks,
    measure_throughput: MeasureThroughput,
    seconds: float,
) -> Pace:
    """Time about `seconds` of training, and some validation, on a copy of the model."""
    parts, data = task.parts, experiment.data
    model, criterion = copy.deepcopy((parts.model, parts.criterion))
    replica = experiment.make_task(replace(parts, model=model, criterion=criterion))
    batches = _TimedBatches(experiment, ranks, seconds / 2)
    measure_throughput(experiment, replica, ranks, batches)
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    validation = SECONDS_TO_SAVE_A_BYTE * weights
    # The first batch of each pass is left out, since it includes the start-up of the workers.
    later = scipy.stats.trim_mean(batches.later[1:], 0.05)
    first_epoch = batches.first[1 : max(data.first_pass_batches, FEWEST_BATCHES)]
    first = statistics.median(first_epoch or [later])
    if data.validates and data.coverage:  # Even one large image would take too long to time.
        share = len(data.source("val")) / len(data.source("train"))
        validation += FORWARD_SHARE * later * data.batches_per_epoch * share
    elif data.validates:
        validation += _validation_seconds(experiment, replica, seconds / 4)
    accumulate = experiment.settings.accumulate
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
        before = time.perf_counter()
        for batch in stream:
            yield batch
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            elif torch.backends.mps.is_available():
                torch.mps.synchronize()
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
    times = [after - before for before, after in itertools.pairwise(marks)]
    return len(loader) * statistics.median(times[1:] or times or [0])
