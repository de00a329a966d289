"""The compute that a run may use, and how many training steps fit in it.

Compute is counted in floating-point operations, never timed, so a command always gets the same
settings on the same kind of machine.
"""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass

from seglab.autotune.choices import Choice

DEFAULT_MINUTES = 10
SMALL_DATASET = 500
LONGEST_DEFAULT = 6
"""The longest default training time, for large datasets, as a multiple of `DEFAULT_MINUTES`."""
LAPTOP_CORES = 2
CORE_FLOPS = 40e9
"""The operations that one CPU core with AVX2 does each second, in a small network."""
AVX512_SPEEDUP = 2
GPU_FLOPS = 20e12
SECONDS_OUTSIDE_TRAINING = 15
TRAINING_SHARE = 0.9
"""The fraction of the compute that a default run plans to use, to leave a margin."""
FEWEST_STEPS, FEWEST_USEFUL_STEPS = 10, 300


@dataclass(frozen=True, kw_only=True)
class RunCost:
    """The floating-point operations of the parts of a run."""

    step: float
    encoding: float
    """What it costs to encode all training images, to fill a frozen ViT's feature cache."""
    first_pass_steps: float
    """The number of steps until every training image has been read."""
    validation: float

    def flops(self, steps: int) -> float:
        encoding = min(steps / self.first_pass_steps, 1) * self.encoding
        return steps * self.step + encoding + self.validation


@dataclass(frozen=True)
class Budget:
    """The compute and memory that autotuning may plan a training run for."""

    flops: float
    """The floating-point operations of the whole run."""
    memory: int
    """The memory of each device, in bytes."""
    gpus: int
    minutes: float

    @classmethod
    def of(
        cls, minutes: float | None, images: int, memory: int, cores: int, avx512: bool, gpus: int
    ) -> Budget:
        """Estimate the compute available in `minutes` on this many CPU cores or GPUs.

        If `minutes` is None, assume ten minutes, or longer if the number of training `images` is
        large, on two laptop cores or one GPU. More hardware then makes the run shorter.
        """
        if minutes is None:
            growth = min(max(math.sqrt(images / SMALL_DATASET), 1), LONGEST_DEFAULT)
            minutes, cores, avx512 = DEFAULT_MINUTES * growth / max(gpus, 1), LAPTOP_CORES, False
        seconds = max(60 * minutes - SECONDS_OUTSIDE_TRAINING / max(gpus, 1), 30 * minutes)
        # Small batches do not keep many cores busy.
        on_cpu = CORE_FLOPS * (AVX512_SPEEDUP if avx512 else 1) * cores**0.85
        return cls(seconds * (gpus * GPU_FLOPS or on_cpu), memory, gpus, minutes)

    def length(self, cost: RunCost, useful_steps: float) -> Choice:
        """Choose the number of steps that fit in the budget, up to `useful_steps`."""
        planned = TRAINING_SHARE * self.flops
        most = int(max(useful_steps, FEWEST_USEFUL_STEPS))
        steps = max(bisect.bisect(range(1, most + 1), planned, key=cost.flops), FEWEST_STEPS)
        steps = int(float(f"{steps:.2g}"))
        minutes = max(round(cost.flops(steps) / planned * self.minutes), 1)
        hardware = "the GPUs" if self.gpus > 1 else "a GPU" if self.gpus else "two laptop cores"
        reason = f"The run takes about {minutes} min on {hardware}. minutes=N changes that."
        return Choice({"steps": steps}, reason)
