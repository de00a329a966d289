"""Very large images, which are read from their file and normalised one window at a time."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from seglab.core.sample import Array, Box, Sample
from seglab.sources.raster import resized
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.builtin.resizing import Rescale
from seglab.transforms.pipeline import Pipeline
from seglab.transforms.step import SampleSpec


class LazyImage:
    """Acts as a normalised (1, C, H, W) or (C, H, W) tensor, but reads no pixels until `read`."""

    device = torch.device("cpu")

    def __init__(self, pixels: Array, affine: ChannelAffine, dtype: torch.dtype) -> None:
        self._pixels, self._affine, self._dtype = pixels, affine, dtype
        self._rows, self._columns = map(range, pixels.shape[:2])
        self._batched = True

    @property
    def shape(self) -> tuple[int, ...]:
        sides = self._pixels.shape[2], len(self._rows), len(self._columns)
        return (1, *sides) if self._batched else sides

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[LazyImage]:
        yield self[0]

    def __getitem__(self, key: int | tuple[Any, ...] | None) -> LazyImage:
        view = copy.copy(self)
        if isinstance(key, tuple):
            view._rows, view._columns = self._rows[key[-2]], self._columns[key[-1]]
        else:
            view._batched = key is None
        return view

    def read(self) -> Tensor:
        """Read and normalise the selected rows and columns."""
        key = tuple(slice(span.start, span.stop, span.step) for span in (self._rows, self._columns))
        values = torch.from_numpy(self._affine(np.asarray(self._pixels[key])))
        values = values.to(self._dtype).float().permute(2, 0, 1)
        return values[None] if self._batched else values

    def float(self) -> LazyImage:
        return self


def prepare_unread(sample: Sample, pipeline: Pipeline) -> tuple[Sample, Tensor]:
    """Return the transformed sample, and its normalised image as a `LazyImage` batch of one."""
    body, affine = pipeline.split_normalisation()
    transforms = [transform for _, transform in body.transforms]
    if affine is not None and not transforms:
        prepared = body(sample)
    elif affine is not None and len(transforms) == 1 and isinstance(transforms[0], Rescale):
        prepared = _rescaled(replace(body, transforms=())(sample), transforms[0])
    else:  # Other transforms need the whole image in memory.
        prepared = body(replace(sample, image=np.asarray(sample.image)))
    affine = affine or ChannelAffine.shift(prepared.image.shape[2])
    return prepared, cast(Tensor, LazyImage(prepared.image, affine, pipeline.dtype))


def _rescaled(sample: Sample, rescale: Rescale) -> Sample:
    size = rescale.after(SampleSpec(size=sample.size)).size
    assert size is not None and sample.placement is not None
    placement = sample.placement._replace(image=Box(0, 0, *size))
    image = cast(Array, resized(sample.image, size))
    return replace(sample, image=image, mask=None, placement=placement)


def materialise(images: Tensor) -> Tensor:
    """Read the images if they are a `LazyImage`, and return them as a real tensor."""
    return images.read() if isinstance(images, LazyImage) else images
