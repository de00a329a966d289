"""Turning `minutes` into steps, and telling the user what was chosen and how long it will take."""

from __future__ import annotations

import logging
import time
from dataclasses import replace
from typing import NamedTuple

from seglab.auto.choices import Choice, reasons, values_of, way_to_repeat
from seglab.tasks.base import Task
from seglab.training.experiment import Experiment
from seglab.training.pacing import Pace, Rehearse, fill_memory, measure_pace
from seglab.training.ranks import Ranks
from seglab.training.settings import result_settings
from seglab.training.timekeeper import Timekeeper

log = logging.getLogger(__name__)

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
    timekeeper: Timekeeper | None = None


def settle_length(
    experiment: Experiment, task: Task, ranks: Ranks, rehearse: Rehearse | None
) -> Outlook:
    """Give the task its steps. A resumed run has them, and is given no way to rehearse."""
    minutes, choices = experiment.settings.minutes, list(experiment.choices)
    if rehearse is None or not (minutes or choices):
        return Outlook()
    if choices:
        log.info("%s", reasons(choices))
    if minutes:
        steps, timekeeper = _steps_in_time(experiment, task, ranks, rehearse, 60 * minutes)
        task.parts = replace(task.parts, steps=steps)
        timed = Choice(
            {"minutes": None, "steps": steps}, f"{steps:,} steps fit in {minutes:g} min."
        )
        log.info("%s\n%s", timed.reason, way_to_repeat([*choices, timed]))
        return Outlook(experiment.invocation.began + 60 * minutes - time.time(), timekeeper)
    log.info("%s", way_to_repeat(choices))
    if "steps" not in values_of(choices):
        return Outlook()
    pace = measure_pace(experiment, task, ranks, rehearse, SECONDS_FOR_AN_ESTIMATE)
    seconds = pace.seconds(task.parts.steps, experiment.settings.validations(task.parts.steps))
    log.info("Expected time: about %d min. minutes=N sets another.", max(round(seconds / 60), 1))
    return Outlook(seconds)


def _steps_in_time(
    experiment: Experiment, task: Task, ranks: Ranks, rehearse: Rehearse, seconds: float
) -> tuple[int, Timekeeper | None]:
    """Jobs of a sweep whose steps cost alike take the first one's count, and keep to it."""
    invocation, settings = experiment.invocation, result_settings(experiment.config)
    topic = {key: value for key, value in settings.items() if key.startswith(COSTLY)}
    topic["root"] = experiment.config["dataset"].get("root")
    if known := ranks.share(invocation.agreed(topic) if ranks.leads else None):
        return int(known), None
    rehearsed = min(max(REHEARSED_SHARE * seconds, REHEARSED_SECONDS[0]), REHEARSED_SECONDS[1])
    all_seen = fill_memory(experiment, task, ranks, invocation.began + ENCODING_SHARE * seconds)
    pace = measure_pace(experiment, task, ranks, rehearse, rehearsed, all_seen)
    log.debug("%s", pace)
    steps = invocation.agreed(topic, _affordable(experiment, pace, seconds)) if ranks.leads else 0
    steps = int(ranks.share(steps))
    if invocation.sweep or not Timekeeper.suits(experiment.optimizer):
        return steps, None
    deadline = invocation.began + AIMED_SHARE * seconds - pace.seconds(0, validations=1)
    return steps, Timekeeper(deadline, seconds, steps, experiment.optimizer)


def _affordable(experiment: Experiment, pace: Pace, seconds: float) -> int:
    validations = experiment.settings.validations
    spent = time.time() - experiment.invocation.began
    steps = pace.steps_within(AIMED_SHARE * seconds - spent, validations)
    least = max(int(LEAST_TRAINING_SHARE * seconds / max(pace.first, pace.later)), 1)
    if steps < least:
        log.warning(
            "Starting and scoring leave no time to train, so the run will take about %d s. "
            "Raise minutes, or score fewer pictures.",
            spent + pace.seconds(least, validations(least)),
        )
    return max(steps, least)
