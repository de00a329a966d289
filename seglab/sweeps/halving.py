"""`sweep.minutes`: fit a sweep into a time budget by successive halving, then confirm its winner.

Every job has the same length. All settings train to a first cut, where they pause and are scored.
The best of them continue from their checkpoints, as many as there is time for. The remaining time
goes to runs of the baseline and its best rival on fresh seeds.
"""

from __future__ import annotations

import bisect
import logging
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from seglab.core.command import Pause
from seglab.core.errors import ConfigError, SeglabError
from seglab.core.formatting import counted
from seglab.training.settings import Settings

log = logging.getLogger(__name__)

FIRST_CUTS = (0.4, 0.3, 0.2)
"""The share of its steps at which a job is first scored. The earlier cuts are for lack of time."""
SECOND_CUT = 0.7
FEWEST_STEPS, MOST_STEPS = 20, 10**8
EARLY_STEPS = 50
FEWEST_FINISHERS, FEWEST_FRESH_RUNS = 2, 4
FEWEST_IMAGES = 15
SCORING_SHARE = 0.12
"""The share of the budget for scoring the first cut. It sets how many val images a cut scores."""
SECONDS_TO_FINISH, SECONDS_TO_REPORT = 1.0, 3.0
RECENT_LAUNCHES = 5
BASELINE = 0


class Trainer(Protocol):
    """Trains the settings of a sweep, which are numbered. The baseline is setting 0."""

    def probe(self, pause: Pause) -> Mapping[str, Any]:
        """Start throwaway runs of the baseline, and return what one had measured at the pause."""

    def search(self, settings: Sequence[int], pause: Pause | None) -> Sequence[float | None]:
        """Train to the pause, or else to the end. Return each mean score, or None for a failure."""

    def confirm(self, runs: Sequence[tuple[int, int]]) -> bool:
        """Train each (setting, number of a fresh seed). Return whether all of them succeeded."""

    def save(self) -> None:
        """Store the sweep's `Progress`."""


@dataclass
class Progress:
    """A sweep's measured costs, its plan and how far it has come: all that it needs to resume."""

    spent: float = 0.0
    steps: int = 0
    """The length of each job, or 0 until the sweep is planned."""
    costs: dict[str, float] = field(default_factory=dict)
    """The seconds of a job's `start`, a `step`, a `validation`, and `caching` the val features."""
    validate_every: float | None = None
    scored_share: float = 1.0
    scored_images: int = 0
    slowdowns: list[float] = field(default_factory=lambda: [1.0])
    """The measured time of each recent launch, divided by its estimate."""
    start: float = 0.0
    stop: float = 0.0
    """The current round trains its settings from the share `start` of the steps to `stop`."""
    waiting: list[int] = field(default_factory=list)
    scores: list[tuple[float, int]] = field(default_factory=list)
    """The score and number of each setting that has completed the current round."""
    failed: list[int] = field(default_factory=list)
    fresh_runs: int = 0


@dataclass
class Halving:
    """Decides which jobs of a sweep to run next, from their scores and the time that is left."""

    minutes: float
    settings: int
    repeats: int
    """The jobs that make up one setting in the search: its seeds times its folds."""
    folds: int
    parallel: int
    """How many jobs run at a time."""
    chooses_length: bool
    began: float
    progress: Progress
    clock: Callable[[], float] = time.time

    def run(self, trainer: Trainer) -> None:
        """Plan the sweep, or resume it, and run it to its end."""
        state = self.progress
        self.began -= state.spent
        if not state.steps:
            self._plan(trainer)
        state.waiting, state.failed = state.failed + state.waiting, []
        self._record(trainer)
        while not state.fresh_runs:
            while wave := self._next_wave():
                self._search(trainer, wave)
            if len(state.scores) < 2:
                raise SeglabError(
                    "Every setting but the baseline failed. To retry, repeat the command."
                )
            if state.stop == 1:
                break
            self._cut()
        pair = self._ranked()[:2]
        while runs := self._next_fresh_runs():
            if not state.fresh_runs:
                log.info("The baseline and the best other setting now run on fresh seeds.")
            began = self.clock()
            if not trainer.confirm([(pair[run % 2], run // 2) for run in runs]):
                return
            state.fresh_runs += len(runs)
            self._record(trainer, began, self._confirmation(len(runs)))

    def _search(self, trainer: Trainer, wave: list[int]) -> None:
        """Train some of the waiting settings to the end of the round."""
        state, began = self.progress, self.clock()
        pause = Pause(state.stop, state.scored_images) if state.stop < 1 else None
        scores = dict(zip(wave, trainer.search(wave, pause), strict=True))
        state.scores += [(score, number) for number, score in scores.items() if score is not None]
        state.failed += (failed := [number for number in wave if scores[number] is None])
        del state.waiting[: len(wave)]
        estimate = 0 if failed else self._round(len(wave), state.start, state.stop)
        self._record(trainer, began, estimate)
        if BASELINE in failed:
            raise SeglabError("The baseline failed. To retry it, repeat the command.")

    def _plan(self, trainer: Trainer) -> None:
        """Time a few steps, then choose the jobs' length, unless it is given, and the first cut."""
        state = self.progress
        steps, caching = self._measure(trainer)

        def needed(steps: int, cut: float, finishers: int) -> float:
            state.steps = steps
            search = self._round(self.settings, 0, cut) + self._round(finishers, cut, 1)
            return caching(steps) + search + self._reserve()

        left, finishers = self._left(), max(math.ceil(self.settings / 3), 3)
        usual = (FIRST_CUTS[0], finishers) if finishers < self.settings else (1, 0)
        lengths = range(1, MOST_STEPS)
        fitting = bisect.bisect(lengths, left, key=lambda steps: needed(steps, *usual))
        if self.chooses_length:
            steps = max(fitting, FEWEST_STEPS)
        plans = [(1, 0), *((cut, FEWEST_FINISHERS) for cut in FIRST_CUTS)]
        cuts = [plan[0] for plan in plans if needed(steps, *plan) <= left]
        if not cuts:
            minutes = self.minutes + (needed(steps, *usual) - left) / 60
            shorter = f", or steps={fitting}" if fitting >= FEWEST_STEPS else ""
            raise ConfigError(
                f"sweep.minutes={self.minutes:g} is too short for {self.settings} settings of "
                f"{steps:,} steps and {FEWEST_FRESH_RUNS} runs on fresh seeds. "
                f"Give fewer settings, or sweep.minutes={math.ceil(10 * minutes) / 10:g}{shorter}."
            )
        state.steps, state.stop, state.waiting = steps, cuts[0], list(range(self.settings))
        first = f" All {self.settings} settings train to {state.stop:.0%} of them."
        log.info(f"Each job has {steps:,} steps.{first if state.stop < 1 else ''}")
        if state.stop * steps < EARLY_STEPS:
            log.warning("So few steps favour weak augmentation. Give more time, or fewer settings.")

    def _measure(self, trainer: Trainer) -> tuple[int, Callable[[int], float]]:
        """Measure the costs. Return a job's steps, and the seconds to cache what n steps read.

        The same short run is made twice. The first fills the caches for the images that it reads,
        so the second shows the speed of later jobs.
        """
        state, extent = self.progress, min(math.ceil(self.minutes), 60)
        pause = Pause(step=4 + extent, images=FEWEST_IMAGES + 4 * extent)
        cold = trainer.probe(pause)
        began = self.clock()
        warm = trainer.probe(pause)
        step, scoring = warm["step_seconds"], warm["validation_seconds"]
        parts = warm["val_images"] / warm["samples"]
        state.costs = {
            "start": max(self.clock() - began - warm["step"] * step - scoring, 0),
            "step": step,
            "validation": parts * scoring,
            "caching": (parts - 1) * max(cold["validation_seconds"] - scoring, 0),
        }
        allowed = SCORING_SHARE * 60 * self.minutes / self._waves(self.settings * self.repeats)
        stride = min(math.ceil(parts * scoring / allowed), warm["val_images"] // FEWEST_IMAGES) or 1
        state.scored_share, state.scored_images = 1 / stride, warm["val_images"] // stride
        state.validate_every = warm["validate_every"]
        extra, uncached = max(cold["step_seconds"] - step, 0), warm["epoch_steps"] - warm["step"]
        return warm["steps"], lambda steps: extra * max(min(steps, uncached), 0)

    def _next_wave(self) -> list[int]:
        """Return the best waiting settings that can run at once, or none if time is too short."""
        state = self.progress
        wave = state.waiting[: self.parallel // math.gcd(self.parallel, self.repeats)]
        required = FEWEST_FINISHERS - len(state.scores) if state.start else len(wave)
        return wave[: max(required, self._affordable(len(wave), state.stop, len(state.scores)))]

    def _cut(self) -> None:
        """Begin the next round. It ends at a second cut only if more settings can then continue."""
        state = self.progress
        state.waiting, state.start = self._ranked(), state.stop
        state.scores, state.failed = [], []
        direct, halved = (self._affordable(len(state.waiting), stop) for stop in (1, SECOND_CUT))
        state.stop = SECOND_CUT if state.start < SECOND_CUT and halved > direct else 1
        log.info(
            f"The baseline and the best of {counted(len(state.waiting) - 1, 'other setting')} "
            f"continue to {state.stop:.0%} of the steps, as many as there is time for."
        )

    def _ranked(self) -> list[int]:
        """Return the settings that have completed the round: the baseline, then best first."""
        scores = sorted(self.progress.scores, key=lambda each: (each[1] != BASELINE, -each[0]))
        return [number for _, number in scores]

    def _affordable(self, most: int, stop: float, done: int = 0) -> int:
        """Return how many more settings can train to `stop`, so that half of them can finish."""

        def needed(count: int) -> float:
            finishers = max(math.ceil((done + count) / 2), FEWEST_FINISHERS)
            this_round = self._round(count, self.progress.start, stop)
            return this_round + self._round(finishers, stop, 1) + self._reserve()

        return bisect.bisect(range(1, most + 1), self._left(), key=needed)

    def _next_fresh_runs(self) -> range:
        """Return the numbers of the next runs on fresh seeds, unless the deadline is nearer now."""
        done, count = self.progress.fresh_runs, max(self.parallel // self.folds, 1)
        fits = done < FEWEST_FRESH_RUNS or self._left() > self._confirmation(count) / 2
        return range(done, done + count * fits)

    def _reserve(self) -> float:
        """Estimate the seconds that must be left for the runs on fresh seeds and for caching."""
        return self._confirmation(FEWEST_FRESH_RUNS) + self.progress.costs["caching"]

    def _confirmation(self, runs: int) -> float:
        return self._waves(runs * self.folds) * self._job(0, 1)

    def _round(self, settings: int, start: float, stop: float) -> float:
        return self._waves(settings * self.repeats) * self._job(start, stop) if start < 1 else 0

    def _job(self, start: float, stop: float) -> float:
        """Estimate the seconds that a job takes from the share `start` of its steps to `stop`."""
        state, costs = self.progress, self.progress.costs
        validations = Settings(steps=1, validate_every=state.validate_every).validations
        whole = state.steps * costs["step"] + (validations(state.steps) - 1) * costs["validation"]
        scoring = state.scored_share * costs["validation"]
        end = scoring if stop < 1 else costs["validation"] + SECONDS_TO_FINISH
        return costs["start"] + (stop - start) * whole + end

    def _waves(self, jobs: int) -> int:
        return math.ceil(jobs / self.parallel)

    def _left(self) -> float:
        """Return the time that is left, in the seconds of the estimates at the current speed."""
        seconds = self.began + 60 * self.minutes - SECONDS_TO_REPORT - self.clock()
        return seconds / statistics.median(self.progress.slowdowns)

    def _record(self, trainer: Trainer, began: float = 0, estimate: float = 0) -> None:
        """Save the progress, with how long the launch that started at `began` really took."""
        state = self.progress
        if estimate:
            state.slowdowns = [*state.slowdowns, (self.clock() - began) / estimate]
            del state.slowdowns[:-RECENT_LAUNCHES]
        if state.scores and state.stop == 1:  # A job has now read every val image.
            state.costs["caching"] = 0
        state.spent = self.clock() - self.began
        trainer.save()
