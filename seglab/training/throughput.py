"""How long a run will take on this machine, from a short rehearsal on a copy of its model."""

from __future__ import annotations

import bisect
import copy
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import scipy.stats
import torch

from seglab.core.console import with_progress
from seglab.core.sample import Batch
from seglab.models.feature_cache import remembers_features
from seglab.tasks.base import Task
from seglab.training.distributed.ranks import Ranks
from seglab.training.experiment import Experiment

MeasureThroughput = Callable[[Experiment, Task, Ranks, Iterable[Batch]], None]
"""Trains a task on some batches, and records nothing."""

FEWEST_BATCHES = 3
MOST_BATCHES = 1000
MOST_STEPS = 10**8
SECONDS_TO_FINISH = 2.5
"""To save, draw and exit."""
SECONDS_TO_SAVE_A_BYTE = 4e-9
FORWARD_SHARE = 0.7
"""Of a training step: the forward pass, over windows that overlap."""


@dataclass(frozen=True)
class Pace:
    """Seconds for each part of a run."""

    first: float
    """A step on images that have yet to be decoded, or to be encoded by a frozen network."""
    later: float
    fresh_steps: int
    """How many steps are of the first kind."""
    validation: float

    def seconds(self, steps: int, validations: int) -> float:
        """The whole run, from its first step to the command's end."""
        extra = min(steps, self.fresh_steps) * max(self.first - self.later, 0)
        return steps * self.later + extra + validations * self.validation + SECONDS_TO_FINISH

    def steps_within(self, seconds: float, validations: Callable[[int], int]) -> int:
        """The most steps that end in time; 0 if there is time for none."""
        return bisect.bisect(
            range(1, MOST_STEPS), seconds, key=lambda n: self.seconds(n, validations(n))
        )


@torch.no_grad()
def fill_memory(experiment: Experiment, task: Task, ranks: Ranks, deadline: float) -> bool:
    """Let a frozen encoder see each training image now, so that its time need not be guessed.

    Returns whether it has seen them all by the deadline.
    """
    data, hardware = experiment.data, experiment.hardware
    if not remembers_features(task.model) or hardware.ranks > 1 or hardware.device.type != "cpu":
        return False
    model = copy.deepcopy(task.model)  # Its head's batch norms would learn from this.
    batches = data.stream(0, data.batches_per_epoch, ranks.shard)
    for batch in with_progress(batches, len(batches), "Encoding"):
        for images in (batch["image"], batch["image"].flip(-1))[: data.pipelines.views]:
            with torch.autocast("cpu", enabled=hardware.compute_dtype != torch.float32):
                model(images.float())
        if time.time() > deadline:
            return False
    return True


def measure_pace(
    experiment: Experiment,
    task: Task,
    ranks: Ranks,
    measure_throughput: MeasureThroughput,
    seconds: float,
    all_seen: bool = False,
) -> Pace:
    """Time about `seconds` of training and some validation, on every rank at once."""
    parts, data = task.parts, experiment.data
    model, criterion = copy.deepcopy((parts.model, parts.criterion))
    understudy = experiment.make_task(replace(parts, model=model, criterion=criterion))
    batches = _TimedBatches(experiment, ranks, seconds, all_seen)
    measure_throughput(experiment, understudy, ranks, batches)
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    validation = SECONDS_TO_SAVE_A_BYTE * weights
    first, later = batches.seconds_a_batch()
    if data.validates and data.coverage:  # Even one such image would take too long to try.
        share = len(data.source("val")) / len(data.source("train"))
        validation += FORWARD_SHARE * later * data.batches_per_epoch * share
    elif data.validates:
        validation += _validation_seconds(experiment, understudy, seconds / 4)
    accumulate = experiment.settings.accumulate
    first, later, validation = ranks.mean(first, later, validation)
    fresh = max(data.batches_per_epoch * data.pipelines.views - len(batches.first), 0)
    return Pace(first * accumulate, later * accumulate, fresh // accumulate, validation)


class _TimedBatches:
    """The run's first batches, then the same ones again, with the time that each one took."""

    def __init__(
        self, experiment: Experiment, ranks: Ranks, seconds: float, all_seen: bool
    ) -> None:
        self._data, self._ranks, self._seconds = experiment.data, ranks, seconds
        self._all_seen = all_seen
        self.first: list[float] = []
        self.later: list[float] = []

    def __len__(self) -> int:
        return 2 * MOST_BATCHES

    def __iter__(self) -> Iterator[Batch]:
        stream = self._data.stream(0, MOST_BATCHES, self._ranks.shard)
        if self._all_seen:
            yield from self._timed(stream, self.later, self._seconds)
            return
        yield from self._timed(stream, self.first, self._seconds / 2)
        yield from self._timed(stream.repeating(len(self.first)), self.later, self._seconds / 2)

    def seconds_a_batch(self) -> tuple[float, float]:
        """On first meeting and later. The batch that starts the workers counts for neither."""
        later = scipy.stats.trim_mean(self.later[1:], 0.05)
        fresh = self.first[1 : max(self._data.batches_per_epoch, FEWEST_BATCHES)]
        return statistics.median(fresh or [later]), later

    def _timed(
        self, stream: Iterable[Batch], times: list[float], seconds: float
    ) -> Iterator[Batch]:
        before = time.perf_counter()
        for batch in stream:
            yield batch
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            elif torch.backends.mps.is_available():
                torch.mps.synchronize()
            (spent,) = self._ranks.mean(sum(times[1:]))  # All ranks must stop at one batch.
            times.append(time.perf_counter() - before)
            before += times[-1]
            if len(times) >= FEWEST_BATCHES and spent >= seconds:
                return


@torch.no_grad()
def _validation_seconds(experiment: Experiment, task: Task, seconds: float) -> float:
    loader, device = experiment.data.val_dataloader().indexed(), experiment.hardware.device
    task.begin_scoring(task.to(device).eval().scored_model)
    marks = [time.perf_counter()]
    for batch in loader:
        task.scorer.update({**batch, "image": batch["image"].float()})
        marks.append(time.perf_counter())
        if marks[-1] - marks[0] >= (seconds if len(marks) > 2 else 4 * seconds):
            break
    times = [after - before for before, after in itertools.pairwise(marks)]
    return len(loader) * statistics.median(times[1:] or times or [0])
