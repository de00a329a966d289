"""A large image on its way to a model, of which only a window at a time becomes floats."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from seglab.core.sample import Array, Box, Sample
from seglab.sources.raster import resized
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.pipeline import Pipeline
from seglab.transforms.resizing import Rescale
from seglab.transforms.step import Layout


class LazyImage:
    """Stands for a normalised tensor, (C, H, W) or (1, C, H, W), that can be cut and then read."""

    device = torch.device("cpu")

    def __init__(self, part: _Part, batched: bool = True) -> None:
        self._part, self._batched = part, batched
        sides = part.levels.shape[2], len(part.rows), len(part.columns)
        self.shape = (1, *sides) if batched else sides

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[LazyImage]:
        yield self[0]

    def __getitem__(self, key: int | tuple[Any, ...] | None) -> LazyImage:
        if not isinstance(key, tuple):
            return LazyImage(self._part, batched=key is None)
        down, across = cast(tuple[slice, slice], key[-2:])
        rows, columns = self._part.rows[down], self._part.columns[across]
        return LazyImage(replace(self._part, rows=rows, columns=columns), self._batched)

    def read(self) -> Tensor:
        """The tensor that this stands for."""
        part = self._part
        key = tuple(slice(span.start, span.stop, span.step) for span in (part.rows, part.columns))
        values = torch.from_numpy(part.affine(np.asarray(part.levels[key])))
        values = values.to(part.dtype).float().permute(2, 0, 1)
        return values[None] if self._batched else values

    def float(self) -> LazyImage:
        return self


@dataclass(frozen=True)
class _Part:
    levels: Array
    affine: ChannelAffine
    dtype: torch.dtype
    rows: range
    columns: range


def prepare_unread(sample: Sample, pipeline: Pipeline) -> tuple[Sample, Tensor]:
    """The transformed sample, and its normalised image as a batch of one, which is `LazyImage`."""
    body, affine = pipeline.split_normalisation()
    steps = [step for _, step in body.steps]
    if affine is not None and not steps:
        prepared = body(sample)
    elif affine is not None and len(steps) == 1 and isinstance(steps[0], Rescale):
        prepared = _rescaled(replace(body, steps=())(sample), steps[0])
    else:  # Other steps work on whole arrays.
        prepared = body(replace(sample, image=np.asarray(sample.image)))
    affine = affine or ChannelAffine.shift(prepared.image.shape[2])
    part = _Part(prepared.image, affine, pipeline.dtype, *map(range, prepared.size))
    return prepared, cast(Tensor, LazyImage(part))


def _rescaled(sample: Sample, step: Rescale) -> Sample:
    size = step.after(Layout(size=sample.size)).size
    assert size is not None and sample.placement is not None
    placement = sample.placement._replace(image=Box(0, 0, *size))
    image = cast(Array, resized(sample.image, size))
    return replace(sample, image=image, mask=None, placement=placement)


def as_read(images: Tensor) -> Tensor:
    """A real tensor, whether or not the images were one."""
    return images.read() if isinstance(images, LazyImage) else images
