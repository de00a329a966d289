"""Turning `minutes` into steps, and telling the user what was chosen and how long it will take."""

from __future__ import annotations

import logging
import time
from dataclasses import replace

from seglab.auto.choices import Choice, explained
from seglab.tasks.base import Task
from seglab.training.experiment import Experiment
from seglab.training.pacing import Pace, Rehearse, measure_pace
from seglab.training.ranks import Ranks
from seglab.training.settings import result_settings

log = logging.getLogger(__name__)

REHEARSED_SHARE = 0.025
REHEARSED_SECONDS = (1, 12)
SECONDS_FOR_AN_ESTIMATE = 2
AIMED_SHARE = 0.98
LEAST_TRAINING_SHARE = 0.2
COSTLY = (
    *("minutes", "model.", "batch_size", "accumulate", "hardware.", "tiling.", "task."),
    *("transforms.size", "transforms.scale", "dataset._target_", "validate_every"),
)


def settle_length(
    experiment: Experiment, task: Task, ranks: Ranks, rehearse: Rehearse | None
) -> float:
    """Give the task and the config their steps. Returns the seconds to go, or 0 if not known.

    A resumed run has its steps, and is given no way to rehearse.
    """
    minutes, choices = experiment.settings.minutes, list(experiment.choices)
    if rehearse and minutes:
        steps = _steps_in_time(experiment, task, ranks, rehearse, 60 * minutes)
        task.parts = replace(task.parts, steps=steps)
        why = f"That many fit in {minutes:g} min on this machine."
        choices.append(Choice({"minutes": None, "steps": steps}, why))
    if minutes:
        experiment.config["steps"] = task.parts.steps
    if rehearse is None or not choices:
        return 0
    log.info("%s", explained(choices))
    if minutes:
        return experiment.invocation.began + 60 * minutes - time.time()
    if not any("steps" in choice.values for choice in choices):
        return 0
    pace = measure_pace(experiment, task, ranks, rehearse, SECONDS_FOR_AN_ESTIMATE)
    seconds = pace.seconds(task.parts.steps, experiment.settings.validations(task.parts.steps))
    log.info("Expected time: about %d min. minutes=N sets another.", max(round(seconds / 60), 1))
    return seconds


def _steps_in_time(
    experiment: Experiment, task: Task, ranks: Ranks, rehearse: Rehearse, seconds: float
) -> int:
    """Jobs of a sweep whose steps cost alike take the first one's count."""
    invocation, settings = experiment.invocation, result_settings(experiment.config)
    topic = {key: value for key, value in settings.items() if key.startswith(COSTLY)}
    topic["root"] = experiment.config["dataset"].get("root")
    if known := ranks.share(invocation.agreed(topic) if ranks.leads else None):
        return int(known)
    rehearsed = min(max(REHEARSED_SHARE * seconds, REHEARSED_SECONDS[0]), REHEARSED_SECONDS[1])
    pace = measure_pace(experiment, task, ranks, rehearse, rehearsed)
    steps = invocation.agreed(topic, _affordable(experiment, pace, seconds)) if ranks.leads else 0
    return int(ranks.share(steps))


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
