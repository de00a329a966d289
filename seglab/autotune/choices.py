"""The inputs of the rules besides the dataset statistics, and the choices that they return."""

from __future__ import annotations

import fnmatch
import math
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from seglab.core.formatting import override_value

DEFAULT_MINUTES = 10
SMALL_DATASET = 500
LONGEST_DEFAULT = 6
"""The largest default budget, in multiples of `DEFAULT_MINUTES`."""
LAPTOP_CORES = 2
CORES_IN_A_GPU = 100
SECONDS_OUTSIDE_TRAINING = 15
TRAINING_SHARE = 0.85
"""The share of the budget that the rules spend on training steps."""
FEWEST_STEPS = 300
WARMUP_STEPS = 30
FLIP = "transforms.train.random_horizontal_flip.p"

SHARED_KEYS = {
    "model": ("pretrained", "freeze"),
    "transforms": (),
    "tiling": (),
    "optimizer": (
        *("layer_decay", "clip_norm", "ema_decay", "schedule"),
        *("warmup", "power", "milestones", "gamma"),
    ),
}
"""The groups whose option the rules may choose, with the keys that all their options have."""


@dataclass(frozen=True)
class Choice:
    """Some chosen overrides, by dotted key or group name, and the reason for them."""

    values: dict[str, Any]
    reason: str

    @property
    def options(self) -> Collection[str]:
        """The groups that this choice selects an option of."""
        return self.values.keys() & SHARED_KEYS.keys()

    def overrides(self) -> list[str]:
        """Return the values as words of a shell command."""
        return [shlex.quote(f"{key}={override_value(value)}") for key, value in self.values.items()]


def values_of(choices: Iterable[Choice]) -> dict[str, Any]:
    """Return the values of all the choices, by key."""
    return {key: value for choice in choices for key, value in choice.values.items()}


def reasons(choices: Sequence[Choice]) -> str:
    """Return a message that gives each reason, with its overrides below it."""
    lines = [f"  {choice.reason}\n    {' '.join(choice.overrides())}" for choice in choices]
    return "\n".join(["Chosen for this data:", *lines])


def way_to_repeat(choices: Sequence[Choice]) -> str:
    """Return a message with the overrides that give the same settings under `auto=false`."""
    words = (word for choice in choices for word in choice.overrides())
    return f"To repeat it: auto=false {' '.join(words)}"


@dataclass(frozen=True)
class UserSettings:
    """The config before any choice is made, and which of its keys the user has set."""

    values: Mapping[str, Any]
    """Every value of the config, by dotted key."""
    keys: Collection[str]
    """The keys that the user has set, and the groups whose option the user has named."""
    swept: Collection[str] = ()

    def sets(self, key: str) -> bool:
        """Return whether the user has set this key, or any key below it."""
        return any(f"{own}.".startswith(f"{key}.") for own in self.keys)

    def has(self, glob: str) -> bool:
        """Return whether any key that matches the glob has a value other than null."""
        return any(self.values[key] is not None for key in fnmatch.filter(self.values, glob))

    def owns(self, group: str) -> bool:
        """Return whether the user has selected the group's option, or set a key specific to it."""
        shared = {f"{group}.{name}" for name in SHARED_KEYS[group]}
        return any(key.partition(".")[0] == group and key not in shared for key in self.keys)


@dataclass(frozen=True)
class Freedom:
    """Which of the larger decisions the user has left to the rules."""

    network: bool
    """Whether the rules may choose the model."""
    pipelines: bool
    """Whether the rules may replace the transforms and the tiling, and freeze the encoder."""


@dataclass(frozen=True)
class Budget:
    """The compute that a run may use. It is estimated, not measured, so choices are repeatable."""

    work: float
    """In seconds of one laptop core, which is taken to do 100 GFLOP a second."""
    memory: int
    """Bytes on each device."""
    on_gpu: bool

    @classmethod
    def of(cls, minutes: float | None, images: int, cores: int, gpus: int, memory: int) -> Budget:
        """Without `minutes`, the budget is ten minutes on a laptop, or more for a large dataset."""
        if minutes is None:
            growth = min(max(math.sqrt(images / SMALL_DATASET), 1), LONGEST_DEFAULT)
            minutes, cores = DEFAULT_MINUTES * growth, LAPTOP_CORES
        seconds = max(60 * minutes - SECONDS_OUTSIDE_TRAINING, 30 * minutes)
        # Small batches do not keep many cores busy.
        return cls(seconds * (gpus * CORES_IN_A_GPU or cores**0.85), memory, gpus > 0)


def length(steps: float) -> list[Choice]:
    """Choose the number of steps, and a learning rate schedule that suits any number of them."""
    return [
        Choice(
            {"optimizer.schedule": "hold", "optimizer.warmup": WARMUP_STEPS},
            "The learning rate decays only near the end, so a timed run can adjust its length.",
        ),
        Choice(
            {"steps": int(float(f"{max(steps, FEWEST_STEPS):.2g}")), "validate_every": 0},
            "The time goes into training, and only the last step is validated.",
        ),
    ]


def multiple_of(step: int, value: float) -> int:
    """Round a value to the nearest positive multiple of `step`."""
    return max(round(value / step), 1) * step
