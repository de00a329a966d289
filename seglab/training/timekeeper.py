"""Ending a timed run on time, though the machine gets slower or faster than it was rehearsed."""

from __future__ import annotations

import math
import time
from collections import deque
from dataclasses import dataclass, field

from seglab.training.optimizers import HELD_SHARE, STEPS_A_WARMUP_STEP, Optimizer, held_steps

TOLERANCE = 0.03
"""Of the run's time. Within it, the steps stay as they are."""
MOST_GROWTH = 4
RECENT_SHARE = 0.15


@dataclass
class Timekeeper:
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
