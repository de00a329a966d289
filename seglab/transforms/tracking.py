"""Taking a mask and extra maps through a torchvision v2 transform without harm.

Left alone, torchvision fills masks with 0, which is a class, and resizes them with a nearest rule
that shifts them up and left. It has no type for depth, which must move but not be recoloured.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as F

from seglab.core.sample import Array, Size
from seglab.transforms.frame import Frame
from seglab.transforms.placing import widened

FIRST_INDEX = 2**17
"""Rows and columns are numbered from here, above any value that a transform would fill with."""


class CentredMask(tv_tensors.Mask):
    """A mask that is resized by the pixel under each centre."""


@F.register_kernel(F.resize, CentredMask)
def _resize(mask: CentredMask, size: Any, max_size: int | None = None, **_: Any) -> CentredMask:
    plain = mask.as_subclass(torch.Tensor)
    resized = F.resize(plain, size, InterpolationMode.NEAREST_EXACT, max_size, antialias=False)
    return resized.as_subclass(CentredMask)


@F.register_kernel(F.resized_crop, CentredMask)
def _resized_crop(
    mask: CentredMask, top: int, left: int, height: int, width: int, size: Any, **_: Any
) -> CentredMask:
    return _resize(F.crop(mask, top, left, height, width), size)


def move_together(transform: Callable[..., Any], image: Any, frame: Frame) -> Any:
    """The transformed image. The frame's mask and extras are moved to match it."""
    if not frame.has_maps:
        return transform(image)
    origins = _as_mask(coordinates(frame.size))
    mask = None if frame.mask is None else _as_mask(frame.mask[None])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is currently passing through inputs")
        result, new_origins, new_mask = transform(image, origins, mask)
    if frame.mask is not None:
        frame.mask = new_mask.numpy()[0].astype(frame.mask.dtype)
    if new_origins is not origins:
        follow(frame, new_origins.numpy())
    return result


def follow(frame: Frame, moved: Array) -> None:
    """From the moved `coordinates`, fill what came from outside, and fetch the extras."""
    origins = moved.astype(np.intp) - FIRST_INDEX
    outside = origins.min(axis=0) < 0
    if frame.mask is not None:
        label = frame.sample.ignore_label
        mask = widened(frame.mask, label)
        frame.mask = np.where(outside, mask.dtype.type(label), mask)
    rows, columns = np.where(outside, 0, origins)
    frame.extras = {
        name: array[rows, columns] * ~outside[..., None] for name, array in frame.extras.items()
    }


def coordinates(size: Size) -> Array:
    """Each pixel's row and column as (2, H, W), to be moved like a mask."""
    return np.indices(size, dtype=np.float32) + FIRST_INDEX


def _as_mask(planes: Array) -> CentredMask:
    return torch.from_numpy(planes.astype(np.float32)).as_subclass(CentredMask)
