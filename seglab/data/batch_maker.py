"""Building one batch in a loader worker: reading, transforming and collating its samples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from seglab.core.errors import DataError, Fault
from seglab.core.sample import UNKNOWN_AFFINE, Array, Batch, Sample
from seglab.data.collate import PADDING, Allocate, BatchBuilder, BatchFormat
from seglab.data.reader import SampleReader
from seglab.data.sampling import BatchIndices
from seglab.inference.windows import prepare_lazily
from seglab.labels import LabelScheme
from seglab.transforms.builtin.mixing import Mixer, MixUp
from seglab.transforms.pipeline import Pipeline
from seglab.transforms.step import RandomKey

MAX_REPLACEMENTS_TRIED = 200
PADDING_SIZE = (64, 64)

Skipped = dict[int, Fault]
"""The faults of the unreadable samples that were left out, by index."""


class BuiltBatch(NamedTuple):
    batch: Batch | None
    """None if no sample was readable."""
    skipped: Skipped


def private_memory(key: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)


@dataclass
class BatchMaker:
    """Reads, transforms and collates samples. Repeating a request gives an identical batch."""

    samples: SampleReader
    pipeline: Pipeline
    labels: LabelScheme
    batch_format: BatchFormat
    skip_unreadable: bool
    seed: int = 0
    training: bool = False
    mixer: Mixer | None = None

    def __post_init__(self) -> None:
        self._transform, self._normalisation = self.pipeline.split_normalisation()
        self._dtype = self.batch_format.image_dtype or self.pipeline.dtype
        self._blends = self.mixer and any(isinstance(x, MixUp) for x in self.mixer.transforms)

    def make(self, request: BatchIndices, allocate: Allocate = private_memory) -> BuiltBatch:
        skipped: Skipped = {}
        samples: Iterable[tuple[Sample, int]] = self._transformed(request, skipped)
        dtype, now, on_device = self._dtype, self._normalisation, None
        if request.compact and now and dtype == torch.float32 and not self._blends:
            samples = list(samples)
            if all(sample.image.dtype == np.uint8 for sample, _ in samples):
                dtype, now, on_device = torch.uint8, None, now
        rows = max(len(request.indices), request.min_size)
        builder = BatchBuilder(
            rows, self.batch_format, self.labels, allocate, dtype, now, request.compact
        )
        batch = builder.build(samples, request.with_index)
        if batch and on_device:
            batch["normalisation"] = torch.tensor([on_device.scale, on_device.offset]).float()
        if batch and self.mixer:
            self.mixer(batch, (self.seed, request.epoch, request.positions[0]), allocate)
        return BuiltBatch(batch, skipped)

    def read(
        self, request: BatchIndices, skipped: Skipped
    ) -> Iterator[tuple[Sample, int, RandomKey]]:
        """Yield each requested sample, untransformed, with its index and augmentation seed."""
        visits = request.visits or [None] * len(request.indices)
        for index, position, visit in zip(request.indices, request.positions, visits, strict=True):
            key = (self.seed, request.epoch, position)
            sample = self._read(index, key, skipped, visit)
            if sample is None and self.training:  # Training batches keep their size.
                sample = self._replacement(key, skipped)
            if sample is not None:
                yield sample, index, key

    def _transformed(self, request: BatchIndices, skipped: Skipped) -> Iterator[tuple[Sample, int]]:
        """Yield the transformed samples with their indices, and then any padding."""

        def transform(sample: Sample, key: RandomKey) -> Sample:
            sample = self._transform(sample, key)
            return sample if request.with_mask else replace(sample, mask=None)

        missing, last = request.min_size, None
        for sample, index, key in self.read(request, skipped):
            missing, last = missing - 1, transform(sample, key)
            yield last, index
        if missing > 0:
            key = (self.seed, request.epoch, 0)
            padding = _ignored(last or transform(self._replacement(key, {}), key))
            yield from [(padding, PADDING)] * missing

    def _read(
        self, index: int, key: RandomKey, skipped: Skipped, visit: int | None = None
    ) -> Sample | None:
        try:
            return self.samples.visit(index, key, visit)
        except DataError as error:
            if not (self.skip_unreadable and error.is_unreadable):
                raise
            skipped[index] = error.faults[0]
            return None

    def _replacement(self, key: RandomKey, skipped: Skipped) -> Sample:
        """Draw a readable sample to take the place of an unreadable one."""
        count, generator = len(self.samples), np.random.default_rng(key)
        candidates = generator.choice(count, min(count, MAX_REPLACEMENTS_TRIED), replace=False)
        for index in candidates.tolist():
            if (sample := self._read(index, key, skipped)) is not None:
                return replace(sample, affine=UNKNOWN_AFFINE)
        raise nothing_readable(skipped)


class LazyBatchMaker(BatchMaker):
    """Builds one-image validation batches, for images too large to convert to floats at once.

    `image` is a `LazyImage`, which reads the file while the model runs, so no worker can build it.
    """

    def make(self, request: BatchIndices, allocate: Allocate = private_memory) -> BuiltBatch:
        skipped: Skipped = {}
        for sample, index, _ in self.read(request, skipped):
            return BuiltBatch(self._batch(sample, index), skipped)
        spec = self.pipeline.spec
        extras = {name: np.zeros((*PADDING_SIZE, count), np.uint8) for name, count in spec.extras}
        image = np.zeros((*PADDING_SIZE, spec.channels), np.uint8)
        padding = Sample("padding", image, np.zeros(PADDING_SIZE, np.uint8), extras=extras)
        return BuiltBatch(self._batch(padding, PADDING) if request.min_size else None, skipped)

    def _batch(self, sample: Sample, index: int) -> Batch:
        prepared, images = prepare_lazily(replace(sample, nodata_mask=None), self.pipeline)
        assert prepared.truth is not None and prepared.placement is not None
        dtype = np.uint8 if prepared.truth.dtype == np.uint8 else np.int32
        return {
            "image": images,
            "truth": torch.from_numpy(np.require(prepared.truth, dtype, ["C", "W"]))[None],
            "placement": torch.from_numpy(prepared.placement.to_array())[None],
            "index": torch.tensor([index]),
        }


def _ignored(sample: Sample) -> Sample:
    """Return a copy of a sample whose masks hold only the ignore label."""

    def blank(mask: Array | None) -> Array | None:
        label, dtype = sample.ignore_label, np.min_scalar_type(sample.ignore_label)
        return None if mask is None else np.full(mask.shape, label, np.result_type(mask, dtype))

    return replace(sample, mask=blank(sample.mask), truth=blank(sample.truth))


def nothing_readable(skipped: Skipped) -> DataError:
    fix = "Too few files are readable to skip the rest. `seglab check` lists the damaged ones."
    return DataError.of(*(replace(fault, fix=fix) for fault in skipped.values()))
