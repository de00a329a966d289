"""A worker's job: read, transform and batch the samples of one order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Batch, Sample
from seglab.data.batching import Allocate, BatchBuilder, BatchFormat, private_memory
from seglab.data.sampling import BatchIndices
from seglab.data.staging import Samples
from seglab.labels import LabelScheme
from seglab.transforms.mixing import Mixer
from seglab.transforms.pipeline import Key, Pipeline

STAND_INS_TRIED = 200


class BuiltBatch(NamedTuple):
    """A batch (None if all its samples were skipped) and what was skipped, by source index."""

    batch: Batch | None
    skipped: dict[int, Fault]


class BatchMaker:
    """Turns orders into batches. The result depends on the order alone."""

    def __init__(
        self,
        samples: Samples,
        pipeline: Pipeline,
        *,
        labels: LabelScheme,
        layout: BatchFormat,
        seed: int,
        training: bool,
        skip_unreadable: bool,
        mixer: Mixer | None = None,
    ) -> None:
        self.samples = samples
        self._body, self._finish = pipeline.split_normalisation()
        self._labels, self._seed, self._mixer = labels, seed, mixer
        self._layout = replace(layout, image_dtype=layout.image_dtype or pipeline.dtype)
        self._training, self._skip_unreadable = training, skip_unreadable

    def make(self, order: BatchIndices, allocate: Allocate = private_memory) -> BuiltBatch:
        """Build one batch in memory from `allocate`."""
        rows = max(len(order.indices), order.least)
        builder = BatchBuilder(rows, self._layout, self._labels, self._finish, allocate)
        skipped: dict[int, Fault] = {}
        sample = None
        for read, index, key in self.read(order, skipped):
            sample = self._body(_in_memory(read), key)
            builder.add(sample, index)
        while builder.count < order.least:
            key = (self._seed, order.epoch, 0)
            sample = sample or self._body(_in_memory(self._stand_in(key, {})), key)
            builder.add_filler(sample)
        batch = builder.batch() if builder.count else None
        if batch and self._mixer:
            self._mixer(batch, (self._seed, order.epoch, order.positions[0]), allocate)
        return BuiltBatch(batch, skipped)

    def read(
        self, order: BatchIndices, skipped: dict[int, Fault]
    ) -> Iterator[tuple[Sample, int, Key]]:
        """An order's samples as they are read, each with its index and the key of its draws."""
        for row, (index, position) in enumerate(zip(order.indices, order.positions, strict=True)):
            key = (self._seed, order.epoch, position)
            sample = self._read(index, key, skipped, order.visits[row] if order.visits else None)
            if sample is None and self._training:  # Training batches keep their size.
                sample = self._stand_in(key, skipped)
            if sample is not None:
                yield sample, index, key

    def _read(
        self, index: int, key: Key, skipped: dict[int, Fault], visit: int | None = None
    ) -> Sample | None:
        try:
            return self.samples.visit(index, key, visit)
        except DataError as error:
            if not (self._skip_unreadable and error.is_unreadable):
                raise
            skipped[index] = error.faults[0]
            return None

    def _stand_in(self, key: tuple[int, ...], skipped: dict[int, Fault]) -> Sample:
        for index in self._candidates(key):
            if (sample := self._read(index, key, skipped)) is not None:
                return sample
        raise nothing_readable(skipped)

    def _candidates(self, key: tuple[int, ...]) -> Iterator[int]:
        count = len(self.samples)
        generator = np.random.default_rng(key)
        return map(int, generator.choice(count, min(count, STAND_INS_TRIED), replace=False))


def _in_memory(sample: Sample) -> Sample:
    is_array = isinstance(sample.image, np.ndarray)
    return sample if is_array else replace(sample, image=np.asarray(sample.image))


def nothing_readable(skipped: dict[int, Fault]) -> DataError:
    """The error for a split that skipping has emptied."""
    fix = "Too few files are readable to skip the rest. `seglab check` lists the damaged ones."
    return DataError.of(*(replace(fault, fix=fix) for fault in skipped.values()))
