"""A large picture on its way to a model, of which only a window at a time becomes floats."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from seglab.sample import Array, Sample
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.pipeline import Pipeline


class Unread:
    """Stands for a normalised tensor, (C, H, W) or (1, C, H, W), that can be cut and then read."""

    device = torch.device("cpu")

    def __init__(self, part: _Part, batched: bool = True) -> None:
        self._part, self._batched = part, batched
        sides = part.levels.shape[2], len(part.rows), len(part.columns)
        self.shape = (1, *sides) if batched else sides

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Unread]:
        yield self[0]

    def __getitem__(self, key: Any) -> Unread:
        if not isinstance(key, tuple):
            return Unread(self._part, batched=key is None)
        rows, columns = self._part.rows[key[-2]], self._part.columns[key[-1]]
        return Unread(replace(self._part, rows=rows, columns=columns), self._batched)

    def read(self) -> Tensor:
        """The tensor that this stands for."""
        part = self._part
        key = tuple(slice(span.start, span.stop, span.step) for span in (part.rows, part.columns))
        values = torch.from_numpy(part.affine(np.asarray(part.levels[key])))
        values = values.to(part.dtype).float().permute(2, 0, 1)
        return values[None] if self._batched else values

    def float(self) -> Unread:
        return self


@dataclass(frozen=True)
class _Part:
    levels: Array
    affine: ChannelAffine
    dtype: torch.dtype
    rows: range
    columns: range


def prepare_unread(sample: Sample, pipeline: Pipeline) -> tuple[Sample, Tensor]:
    """The transformed sample, and its normalised image as a batch of one, which is `Unread`."""
    body, affine = pipeline.split_normalisation()
    if len(body) or affine is None:  # Steps work on whole arrays.
        sample = replace(sample, image=np.asarray(sample.image))
    prepared = body(sample)
    affine = affine or ChannelAffine.shift(prepared.image.shape[2])
    part = _Part(prepared.image, affine, pipeline.dtype, *map(range, prepared.size))
    return prepared, cast(Tensor, Unread(part))


def as_read(images: Tensor) -> Tensor:
    """A real tensor, whether or not the images were one."""
    return images.read() if isinstance(images, Unread) else images
