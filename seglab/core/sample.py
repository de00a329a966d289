"""What travels from a data set to the model: samples, and batches of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Size = tuple[int, int]
"""Height, then width."""

Label = int | tuple[int, ...]
"""An image's class, or in multi-label classification all of its classes in order."""

Batch = dict[str, Any]
"""`image` and either `mask` or `label`; docs/loading.md lists the other keys."""

NO_LABEL = -1
"""The label of a sample that only fills a batch, and counts in no loss or score."""


def classes_of(label: Label | None) -> tuple[int, ...]:
    """The classes that an image is labelled with, be they one, several or none."""
    return label if isinstance(label, tuple) else () if label is None else (label,)


class Box(NamedTuple):
    """A rectangle of whole pixels."""

    top: int
    left: int
    height: int
    width: int

    @property
    def size(self) -> Size:
        return self.height, self.width

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


class Placement(NamedTuple):
    """Where the ground truth lies in the model's input: `image` shows the `source` part of it.

    Padding and repeated tiles lie outside `image`, so each real pixel is scored once.
    """

    source: Box
    image: Box

    @classmethod
    def whole(cls, size: Size) -> Placement:
        """The placement of an image that the model receives as it is."""
        return cls(Box(0, 0, *size), Box(0, 0, *size))

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[int]]) -> Placement:
        """The inverse of `to_array().tolist()`."""
        return cls(Box(*rows[0]), Box(*rows[1]))

    def to_array(self) -> Array:
        """The 2 x 4 form that batches carry."""
        return np.array(self, dtype=np.int64)


@dataclass(frozen=True)
class Fields:
    """What a recipe asks a data set to read for each sample."""

    image: str | None = None
    """The record key of the main input; None is the format's usual one."""
    image_channels: int | None = None
    extras: tuple[tuple[str, int], ...] = ()
    """Name and channel count of each further dense map, in the model's order."""
    matting: bool = False
    """The mask is opacity, not classes."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One image with its targets. Classification is the case with no mask.

    Arrays may be read-only views of a cache: make new ones, and use `dataclasses.replace`.
    """

    id: str
    image: Array
    """(H, W, C): uint8 or uint16 for as long as the recipe allows, then float32."""
    mask: Array | None = None
    """(H, W): uint8 or uint16 class numbers, or float32 opacity for matting."""
    label: Label | None = None
    extras: Mapping[str, Array] = field(default_factory=dict)
    """Dense maps such as depth, each (H, W, C). Geometry moves them; colour does not."""
    ignore_label: int = 255
    truth: Array | None = None
    """Evaluation only: the mask that is scored, at its own resolution."""
    placement: Placement | None = None
    """Evaluation only: how `image` lies over `truth`."""
    image_info: Array | None = None
    """TF Model Garden's 4 x 2 record of a fit: size before, target, scale and offset."""
    nodata_mask: Array | None = None
    """As read only: (H, W), true where the image has no data. `mask` is ignored there."""

    @property
    def size(self) -> Size:
        return self.image.shape[0], self.image.shape[1]
