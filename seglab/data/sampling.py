"""Choosing the samples of each batch, deterministically from the seed and the batch number."""

from __future__ import annotations

import math
from collections.abc import Sized
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed

from seglab.core.errors import ConfigError
from seglab.core.sample import Array
from seglab.data.options import LoaderOptions

ECHO_WINDOW = 32
"""An echo repeats one of this many most recent samples."""


@dataclass(frozen=True)
class Shard:
    """One process's part of the data in distributed training: `rank` of `count` processes."""

    rank: int = 0
    count: int = 1

    @classmethod
    def current(cls) -> Shard:
        """Return this process's shard under `torch.distributed`, or else rank 0 of 1."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return cls(torch.distributed.get_rank(), torch.distributed.get_world_size())
        return cls()

    def share(self, batch_size: int) -> int:
        """The number of samples that this rank takes from a global batch."""
        if batch_size % self.count:
            fix = math.ceil(batch_size / self.count) * self.count
            raise ConfigError(
                f"batch_size is the total over all devices, and {batch_size} cannot be split "
                f"evenly over {self.count}. Use batch_size={fix}."
            )
        return batch_size // self.count


class BatchIndices(NamedTuple):
    """Tells a loader worker which samples to put in one batch, and how to seed them."""

    indices: list[int]
    positions: list[int]
    """Each sample's position in the epoch's order, which seeds its random augmentation."""
    epoch: int = 0
    min_size: int = 0
    """A batch with fewer samples is padded with samples that every loss and metric ignores."""
    visits: tuple[int, ...] = ()
    """For each sample, which crop to read if an epoch takes several crops of its image."""
    with_index: bool = False
    with_mask: bool = True
    """Whether the batch needs `mask`. Scoring does not, as it reads the ground truth, `truth`."""
    compact: bool = False
    """Whether to leave images and masks as uint8, for `BatchFormat.expanded` to convert."""

    def part(self, rows: range) -> BatchIndices:
        cut = slice(rows.start, rows.stop)
        return self._replace(
            indices=self.indices[cut],
            positions=self.positions[cut],
            visits=self.visits[cut],
            min_size=len(rows) if self.min_size else 0,
        )


@dataclass
class TrainingPlan:
    """Decides which samples are in each of one rank's training batches, for every epoch."""

    samples: int
    batch_size: int
    shard: Shard
    seed: int
    options: LoaderOptions
    chances: Array | None = None
    """The probability of drawing each sample, when classes are balanced."""
    visits: Array | None = None
    """The number of crops that an epoch takes of each image. They add up to `samples`."""

    def __post_init__(self) -> None:
        self._share = self.shard.share(self.batch_size)
        self._readers, self._length = self.shard.count, self.samples
        if (sampler := self.options.sampler) is not None:
            self._length = len(sampler if isinstance(sampler, Sized) else self._sampled(0))
            if not self._length:
                raise ConfigError("loader.sampler gives no indices to train on.")
        if sampler is not None or self.options.duplicate_act_worker_data:
            self._readers = 1
        self._latest: tuple[int, Array] | None = None

    @property
    def batches_per_epoch(self) -> int:
        """The number of batches in an epoch. A tiny dataset is repeated to fill one batch."""
        whole, rest = divmod(self._length, self._share * self._readers)
        return max(whole + (rest > 0 and not self.options.drops_last), 1)

    def batch_indices(self, number: int) -> BatchIndices:
        """Return the sample indices of batch `number`, counted from the start of training."""
        epoch, batch = divmod(number, self.batches_per_epoch)
        if self._latest is None or self._latest[0] != epoch:
            self._latest = epoch, self._sequence(epoch)
        start, size = batch * self._share, self._share
        if not self.options.drops_last:  # Batch norm cannot train on a lone sample.
            size = min(max(math.ceil(self._length / self._readers) - start, 2), size)
        steps = np.arange(start, start + size)
        positions = steps * self.shard.count + self.shard.rank
        places = positions if self._readers > 1 else steps
        indices = self._latest[1].take(places, mode="wrap")
        if self.visits is None:
            return BatchIndices(indices.tolist(), positions.tolist(), epoch)
        firsts = self.visits.cumsum() - self.visits
        images = firsts.searchsorted(indices, side="right") - 1
        visits = tuple((indices - firsts[images]).tolist())
        return BatchIndices(images.tolist(), positions.tolist(), epoch, visits=visits)

    def _sequence(self, epoch: int) -> Array:
        options, echo = self.options, self.options.echo or 1
        if options.sampler is not None:
            return self._sampled(epoch)
        if options.shuffle is False:
            return np.arange(self.samples)
        seed = self.seed + self.shard.rank if options.duplicate_act_worker_data else self.seed
        generator = np.random.default_rng([seed, epoch])
        if epoch >= echo or echo == 1:
            return self._shuffled(generator)
        first_pass = self._shuffled(np.random.default_rng([seed, 0]))
        newest, turn = np.divmod(np.arange(self.samples) + epoch * self.samples, echo)
        age = generator.integers(np.minimum(newest + 1, ECHO_WINDOW))
        return first_pass[newest - age * (turn > 0)]

    def _shuffled(self, generator: np.random.Generator) -> Array:
        order = generator.permutation(self.samples)
        if self.chances is None:
            return order
        # Evenly spaced draws take each sample its expected number of times, to within one.
        draws = (np.arange(self.samples) + generator.random()) / self.samples
        places = self.chances[order].cumsum().searchsorted(draws)
        return generator.permutation(order.take(places, mode="clip"))

    def _sampled(self, epoch: int) -> Array:
        if hasattr(sampler := self.options.sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        # torch's samplers draw from the global generator, which a resumed run could not repeat.
        key = np.random.SeedSequence([self.seed, epoch, self.shard.rank])
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(key.generate_state(1)[0]))
            indices = np.fromiter(sampler, dtype=np.int64)
        out_of_range = indices[(indices < 0) | (indices >= self.samples)]
        if len(out_of_range):
            raise ConfigError(
                f"loader.sampler gives index {out_of_range[0]}, but the training samples are "
                f"numbered 0 to {self.samples - 1}."
            )
        return indices


@dataclass(frozen=True)
class EvaluationPlan:
    """Assigns samples to one rank's evaluation batches, so that each is evaluated just once."""

    samples: int
    batch_size: int
    """The batch size of this rank."""
    shard: Shard
    fill: bool = False
    """Whether to pad so that every rank gets the same number of full batches."""
    never_empty: bool = False
    """Whether a rank without samples gets one batch of padding."""

    @property
    def batches_per_epoch(self) -> int:
        first = 0 if self.fill else self.shard.rank
        own = len(range(first, self.samples, self.shard.count))
        return max(math.ceil(own / self.batch_size), int(self.never_empty))

    def batch_indices(self, number: int) -> BatchIndices:
        own = range(self.shard.rank, self.samples, self.shard.count)
        indices = list(own[number * self.batch_size : (number + 1) * self.batch_size])
        return BatchIndices(
            indices, indices, min_size=self.batch_size if self.fill else int(not indices)
        )
