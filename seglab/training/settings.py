"""A run's top-level settings, and the keys of a config that can change a run's result."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from seglab.core.errors import ConfigError
from seglab.core.value_ranges import NonNegative, Range

VALIDATIONS_BY_DEFAULT = 5
FEWEST_STEPS_BETWEEN_VALIDATIONS = 100
MOST_STEPS = 10**9

Duration = Annotated[float, Range(0, 10**6, exclude_low=True)]
StepCount = Annotated[int, Range(1, MOST_STEPS)]

# These config keys affect only a run's location and speed, so they may change when it resumes.
# The dataset is identified by a hash of its content, not by `dataset.root`.
INCIDENTAL = {
    *("name", "output_dir", "checkpoint_every", "logger", "cache", "hydra", "set_by", "sweep"),
    *("trainer.logger", "trainer.profiler", "trainer.detect_anomaly"),
    *("dataset.root", "dataset.suggested", "loader.use_fast_dataloader", "loader.use_worker_cache"),
    *("loader.worker_cache_root", "loader.worker_cache_limit", "loader.force_worker_cache"),
    *("hardware.accelerator", "hardware.devices", "hardware.nodes", "hardware.cluster"),
    *("hardware.num_workers", "hardware.prefetch_factor", "hardware.persistent_workers"),
    *("hardware.pin_memory", "hardware.compile", "hardware.sync_batchnorm"),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The top-level training options of train.yaml, such as the seed and the run's length."""

    output_dir: Path = Path("outputs")
    name: str | None = None
    init_from: Path | None = None
    seed: int = 0
    minutes: Duration | None = None
    steps: StepCount | None = None
    epochs: Duration | None = None
    accumulate: Annotated[int, Range(1, 10**5)] = 1
    validate_every: NonNegative | None = None
    checkpoint_every: StepCount | None = None
    select: Literal["last", "best"] = "last"

    def __post_init__(self) -> None:
        if [self.minutes, self.steps, self.epochs].count(None) != 2:
            raise ConfigError("Give either steps or epochs or minutes, and set the others to null.")
        path = Path(self.name or "")
        if self.name is not None and (path.is_absolute() or ".." in path.parts or not path.parts):
            raise ConfigError(f"name={self.name!r} must name a folder inside output_dir.")

    def total_steps(self, batches_per_epoch: int) -> int:
        """Return the run's total optimiser steps, or 0 if its length is given in `minutes`."""
        return self.steps or math.ceil((self.epochs or 0) * batches_per_epoch / self.accumulate)

    def validates(self, step: int, steps: int) -> bool:
        """Return whether the model is validated after `step` of `steps` steps."""
        return step == steps or (step > 0 and step % self._validation_gap(steps) == 0)

    def validations(self, steps: int) -> int:
        """Return how many times a run of this many steps is validated."""
        return math.ceil(steps / self._validation_gap(steps))

    def _validation_gap(self, steps: int) -> int:
        if self.validate_every is None:
            return max(math.ceil(steps / VALIDATIONS_BY_DEFAULT), FEWEST_STEPS_BETWEEN_VALIDATIONS)
        return max(in_steps(self.validate_every or steps, steps), 1)


def in_steps(length: float, steps: int) -> int:
    """Return `length` as a number of steps. Below 1, it is a fraction of the total `steps`."""
    return round(length * steps if length < 1 else length)


def result_settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten a config to dotted keys, omitting those that cannot affect the trained model."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if (key := f"{prefix}{name}") not in INCIDENTAL:
            is_section = isinstance(value, Mapping) and value
            flat |= result_settings(value, f"{key}.") if is_section else {key: value}
    return flat
