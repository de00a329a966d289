"""Autotuning's inputs (the user's settings and the compute budget) and its output, `Choice`."""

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
"""The longest default training time, for large datasets, as a multiple of `DEFAULT_MINUTES`."""
LAPTOP_CORES = 2
CORES_IN_A_GPU = 100
SECONDS_OUTSIDE_TRAINING = 15
TRAINING_SHARE = 0.85
"""The fraction of the compute budget that autotuning plans to spend on training steps."""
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
"""The config groups in which autotuning may select an option, as in `model=dinov2`.

Each maps to the keys that all its options share. A user can set those keys without stopping
autotuning from selecting the option.
"""


@dataclass(frozen=True)
class Choice:
    """One autotuning decision: values for config keys or groups, and a reason to show the user."""

    values: dict[str, Any]
    reason: str

    @property
    def options(self) -> Collection[str]:
        """The keys of `values` that name a whole config group, like `model` in `model=dinov2`."""
        return self.values.keys() & SHARED_KEYS.keys()

    def overrides(self) -> list[str]:
        """Return the chosen values as `key=value` overrides, quoted for a shell."""
        return [shlex.quote(f"{key}={override_value(value)}") for key, value in self.values.items()]


def values_of(choices: Iterable[Choice]) -> dict[str, Any]:
    """Merge the config values of all the autotuning decisions into one dict, by config key."""
    return {key: value for choice in choices for key, value in choice.values.items()}


def reasons(choices: Sequence[Choice]) -> str:
    """Format the autotuned settings for the user: each reason, with its overrides below it."""
    lines = [f"  {choice.reason}\n    {' '.join(choice.overrides())}" for choice in choices]
    return "\n".join(["Chosen for this data:", *lines])


def format_overrides(choices: Sequence[Choice]) -> str:
    """Return a message listing the overrides that reproduce the autotuned settings by hand."""
    words = (word for choice in choices for word in choice.overrides())
    return f"To repeat it: auto=false {' '.join(words)}"


@dataclass(frozen=True)
class UserSettings:
    """The config's values before autotuning, and which of its keys the user has set."""

    values: Mapping[str, Any]
    """Every value of the config, by dotted key."""
    keys: Collection[str]
    """The keys that the user has set, including config groups, as `model` in `model=unet`."""
    swept: Collection[str] = ()

    def sets(self, key: str) -> bool:
        """Return whether the user has set this config key, or any key nested inside it."""
        return any(f"{own}.".startswith(f"{key}.") for own in self.keys)

    def has(self, glob: str) -> bool:
        """Return whether any config key that matches the glob has a value other than null."""
        return any(self.values[key] is not None for key in fnmatch.filter(self.values, glob))

    def owns(self, group: str) -> bool:
        """Return whether the user has configured a config group, so autotuning must not replace it.

        Selecting an option, as in `model=unet`, counts. So does setting an option-specific key.
        """
        shared = {f"{group}.{name}" for name in SHARED_KEYS[group]}
        return any(key.partition(".")[0] == group and key not in shared for key in self.keys)


@dataclass(frozen=True)
class Freedom:
    """Whether the user's settings leave autotuning free to choose the model and the transforms."""

    network: bool
    """Whether autotuning may choose the model."""
    pipelines: bool
    """Whether autotuning may replace the transforms and the tiling, and freeze the encoder."""


@dataclass(frozen=True)
class Budget:
    """The compute and memory that autotuning may plan a training run for.

    The compute is estimated instead of measured, so that the same settings are chosen every time.
    """

    work: float
    """The total compute, in seconds of one laptop CPU core, assumed to run at 100 GFLOP/s."""
    memory: int
    """The memory of each device, in bytes."""
    on_gpu: bool

    @classmethod
    def of(cls, minutes: float | None, images: int, cores: int, gpus: int, memory: int) -> Budget:
        """Estimate the compute available in `minutes` on this many CPU cores or GPUs.

        If `minutes` is None, assume two CPU cores and ten minutes, or longer if the number of
        training `images` is large.
        """
        if minutes is None:
            growth = min(max(math.sqrt(images / SMALL_DATASET), 1), LONGEST_DEFAULT)
            minutes, cores = DEFAULT_MINUTES * growth, LAPTOP_CORES
        seconds = max(60 * minutes - SECONDS_OUTSIDE_TRAINING, 30 * minutes)
        # Small batches do not keep many cores busy.
        return cls(seconds * (gpus * CORES_IN_A_GPU or cores**0.85), memory, gpus > 0)


def length(steps: float) -> list[Choice]:
    """Return the settings for a run of about `steps` steps: its length, schedule and validation."""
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
