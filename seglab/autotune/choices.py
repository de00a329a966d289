"""What the rules work from besides the data, and what they give back."""

from __future__ import annotations

import math
import shlex
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from seglab.core.formatting import spelt

DEFAULT_MINUTES = 10
SMALL_SET = 500
LONGEST_DEFAULT = 6
"""In multiples of `DEFAULT_MINUTES`."""
LAPTOP_CORES = 2
CORES_IN_A_GPU = 100
SECONDS_OUTSIDE_TRAINING = 15
FEWEST_STEPS = 300
WARMUP_STEPS = 30


@dataclass(frozen=True)
class Choice:
    """Values by dotted key, or a group's option by the group's name, and why they were chosen."""

    values: dict[str, Any]
    reason: str

    def overrides(self) -> Iterator[str]:
        """The values as they are typed."""
        for key, value in self.values.items():
            yield shlex.quote(f"{key}={spelt(value)}")


def values_of(choices: Iterable[Choice]) -> dict[str, Any]:
    """The values of all the choices, by key."""
    return {key: value for choice in choices for key, value in choice.values.items()}


def narrowed(choices: Iterable[Choice], keys: Container[str]) -> list[Choice]:
    """The choices with only these keys, less those that are then empty."""
    parts = (({k: v for k, v in c.values.items() if k in keys}, c.reason) for c in choices)
    return [Choice(values, reason) for values, reason in parts if values]


def reasons(choices: Sequence[Choice]) -> str:
    """Each reason, with what it led to."""
    lines = [f"  {choice.reason}\n    {' '.join(choice.overrides())}" for choice in choices]
    return "\n".join(["Chosen for this data:", *lines])


def way_to_repeat(choices: Sequence[Choice]) -> str:
    """One line of overrides that gives the same settings without a survey."""
    words = (word for choice in choices for word in choice.overrides())
    return f"To repeat it: auto=false {' '.join(words)}"


@dataclass(frozen=True)
class Budget:
    """What a run may spend. It comes from counts and never from a clock, so choices repeat."""

    work: float
    """Seconds of one laptop core, which does 100 GFLOP in each."""
    memory: int
    """Bytes on each device."""
    on_gpu: bool

    @classmethod
    def of(cls, minutes: float | None, images: int, cores: int, gpus: int, memory: int) -> Budget:
        """Without `minutes`, a laptop's ten, and more for a large set."""
        if minutes is None:
            growth = min(max(math.sqrt(images / SMALL_SET), 1), LONGEST_DEFAULT)
            minutes, cores = DEFAULT_MINUTES * growth, LAPTOP_CORES
        seconds = max(60 * minutes - SECONDS_OUTSIDE_TRAINING, 30 * minutes)
        # Small batches do not keep many cores busy.
        return cls(seconds * (gpus * CORES_IN_A_GPU or cores**0.85), memory, gpus > 0)


@dataclass(frozen=True)
class Freedom:
    """Which of the larger decisions the user has left open."""

    network: bool
    pipelines: bool
    """The recipe, the tiling and the pretrained encoder are all seglab's to replace."""


def length(steps: float) -> list[Choice]:
    """The steps, and a schedule that suits any number of them."""
    return [
        Choice(
            {"optimizer.schedule": "hold", "optimizer.warmup": WARMUP_STEPS},
            "The rate falls only near the end, so that a timed run can move its end.",
        ),
        Choice(
            {"steps": int(float(f"{max(steps, FEWEST_STEPS):.2g}")), "validate_every": 0},
            "The time goes into training, and only the end is scored.",
        ),
    ]


def multiple_of(step: int, value: float) -> int:
    """The nearest multiple, but not 0."""
    return max(round(value / step), 1) * step
