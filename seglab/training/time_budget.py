"""Turning `minutes` into steps, and telling the user what was chosen and how long it will take."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from seglab.autotune.choices import Choice, reasons, values_of, way_to_repeat
from seglab.tasks.base import Task
from seglab.training.distributed.ranks import Ranks
from seglab.training.experiment import Experiment
from seglab.training.optimizers import HELD_SHARE, STEPS_A_WARMUP_STEP, Optimizer, held_steps
from seglab.training.settings import result_settings
from seglab.training.throughput import MeasureThroughput, Pace, fill_memory, measure_pace

log = logging.getLogger(__name__)

TOLERANCE = 0.03
"""Of the run's time. Within it, the steps stay as they are."""
MOST_GROWTH = 4
RECENT_SHARE = 0.15


@dataclass
class TimeBudget:
    """Moves the last step only while the rate is held, which no length can tell from another.

    So the run is, bit for bit, the one that its final number of steps would have given.
    """

    deadline: float
    """When the last step should be done, by `time.time`."""
    seconds: float
    steps: int
    optimizer: Optimizer
    _ticks: deque[float] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self.most_steps = MOST_GROWTH * self.steps

    @staticmethod
    def suits(optimizer: Optimizer) -> bool:
        """Whether the early rates are the same for any length."""
        return optimizer.schedule == "hold" and not 0 < optimizer.warmup < 1

    def tick(self) -> tuple[float, float]:
        """Note the end of a step. Returns the seconds left, and those that a step takes of late."""
        now, ticks = time.time(), self._ticks
        ticks.append(now)
        while len(ticks) > 2 and now - ticks[0] > RECENT_SHARE * self.seconds:
            ticks.popleft()
        return self.deadline - now, (now - ticks[0]) / max(len(ticks) - 1, 1)

    def revise(self, step: int, left: float, pace: float) -> bool:
        """Whether `steps` has changed, now that `step` of them are done."""
        soonest, before = math.ceil(step / HELD_SHARE) + 1, self.steps
        is_warm = min(soonest, before) >= STEPS_A_WARMUP_STEP * self.optimizer.warmup
        if step > held_steps(before) or not is_warm or not pace:
            return False
        late = (before - step) * pace - left
        if late > TOLERANCE * self.seconds and (soonest - step) * pace >= left:
            self.steps = min(soonest, before)
        elif late < -TOLERANCE * self.seconds and step == held_steps(before):
            self.steps = min(step + int(left / pace), self.most_steps)
        return self.steps != before


REHEARSED_SHARE = 0.015
REHEARSED_SECONDS = (1, 12)
SECONDS_FOR_AN_ESTIMATE = 2
ENCODING_SHARE = 0.7
AIMED_SHARE = 0.99
LEAST_TRAINING_SHARE = 0.05
COSTLY = (
    *("minutes", "model.", "batch_size", "accumulate", "hardware.", "tiling.", "task."),
    *("transforms.size", "transforms.scale", "dataset._target_", "validate_every"),
)


class Outlook(NamedTuple):
    """How long the rest of the command should take; 0 if that is not known."""

    seconds: float = 0
    time_budget: TimeBudget | None = None


def settle_length(
    experiment: Experiment, task: Task, ranks: Ranks, measure_throughput: MeasureThroughput | None
) -> Outlook:
    """Give the task its steps. A resumed run has them, and is given no way to rehearse."""
    minutes, choices = experiment.settings.minutes, list(experiment.choices)
    if measure_throughput is None or not (minutes or choices):
        return Outlook()
    if choices:
        log.info("%s", reasons(choices))
    if minutes:
        steps, time_budget = _steps_in_time(
            experiment, task, ranks, measure_throughput, 60 * minutes
        )
        task.parts = replace(task.parts, steps=steps)
        timed = Choice(
            {"minutes": None, "steps": steps}, f"{steps:,} steps fit in {minutes:g} min."
        )
        log.info("%s\n%s", timed.reason, way_to_repeat([*choices, timed]))
        return Outlook(experiment.context.began + 60 * minutes - time.time(), time_budget)
    log.info("%s", way_to_repeat(choices))
    if "steps" not in values_of(choices):
        return Outlook()
    pace = measure_pace(experiment, task, ranks, measure_throughput, SECONDS_FOR_AN_ESTIMATE)
    seconds = pace.seconds(task.parts.steps, experiment.settings.validations(task.parts.steps))
    log.info("Expected time: about %d min. minutes=N sets another.", max(round(seconds / 60), 1))
    return Outlook(seconds)


def _steps_in_time(
    experiment: Experiment,
    task: Task,
    ranks: Ranks,
    measure_throughput: MeasureThroughput,
    seconds: float,
) -> tuple[int, TimeBudget | None]:
    """Jobs of a sweep whose steps cost alike take the first one's count, and keep to it."""
    context, settings = experiment.context, result_settings(experiment.config)
    topic = {key: value for key, value in settings.items() if key.startswith(COSTLY)}
    topic["root"] = experiment.config["dataset"].get("root")
    if known := ranks.share(context.agreed(topic) if ranks.is_rank_zero else None):
        return int(known), None
    rehearsed = min(max(REHEARSED_SHARE * seconds, REHEARSED_SECONDS[0]), REHEARSED_SECONDS[1])
    all_seen = fill_memory(experiment, task, ranks, context.began + ENCODING_SHARE * seconds)
    pace = measure_pace(experiment, task, ranks, measure_throughput, rehearsed, all_seen)
    log.debug("%s", pace)
    steps = (
        context.agreed(topic, _affordable(experiment, pace, seconds)) if ranks.is_rank_zero else 0
    )
    steps = int(ranks.share(steps))
    if context.sweep or not TimeBudget.suits(experiment.optimizer):
        return steps, None
    deadline = context.began + AIMED_SHARE * seconds - pace.seconds(0, validations=1)
    return steps, TimeBudget(deadline, seconds, steps, experiment.optimizer)


def _affordable(experiment: Experiment, pace: Pace, seconds: float) -> int:
    validations = experiment.settings.validations
    spent = time.time() - experiment.context.began
    steps = pace.steps_within(AIMED_SHARE * seconds - spent, validations)
    least = max(int(LEAST_TRAINING_SHARE * seconds / max(pace.first, pace.later)), 1)
    if steps < least:
        log.warning(
            "Starting and scoring leave no time to train, so the run will take about %d s. "
            "Raise minutes, or score fewer images.",
            spent + pace.seconds(least, validations(least)),
        )
    return max(steps, least)
