"""The types of the samples that datasets return, and of the batches that models receive."""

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
"""An image's class number or, in multi-label classification, its sorted class numbers."""

Batch = dict[str, Any]
"""`image` and either `mask` or `label`; docs/loading.md lists the other keys."""

NO_LABEL = -1
"""The label of a padding sample, which counts in no loss or score."""


def classes_of(label: Label | None) -> tuple[int, ...]:
    """Return a label's class numbers as a tuple, which is empty for no label."""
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
    """How the model's input aligns with the ground truth.

    The `image` box of the input shows the `source` box of the ground truth. Padding and repeated
    tiles are outside the `image` box, so each real pixel is scored once.
    """

    source: Box
    image: Box

    @classmethod
    def whole(cls, size: Size) -> Placement:
        """The placement of an image that reaches the model without any resizing or cropping."""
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
    """The inputs and targets that a pipeline needs the dataset to read for each sample."""

    image: str | None = None
    """The record key of the main input. None selects the format's default."""
    image_channels: int | None = None
    extras: tuple[tuple[str, int], ...] = ()
    """The name and channel count of each extra dense map, in the model's channel order."""
    matting: bool = False
    """Whether the mask holds opacity instead of classes."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One image with its target: a mask for segmentation, or a label for classification.

    Arrays may be read-only views of a cache, so create new ones and use `dataclasses.replace`.
    """

    id: str
    image: Array
    """(H, W, C): uint8 or uint16 until a transform needs floats, then float32."""
    mask: Array | None = None
    """(H, W): uint8 or uint16 class numbers, or float32 opacity for matting."""
    label: Label | None = None
    extras: Mapping[str, Array] = field(default_factory=dict)
    """Dense maps such as depth, each (H, W, C). Only geometric transforms affect them."""
    ignore_label: int = 255
    truth: Array | None = None
    """Evaluation only: the ground truth mask, at its original resolution."""
    placement: Placement | None = None
    """Evaluation only: how `image` aligns with `truth`."""
    image_info: Array | None = None
    """TF Model Garden's 4 x 2 record of a resize: original size, target size, scale, offset."""
    nodata_mask: Array | None = None
    """Before any transform: (H, W), true at nodata pixels. `mask` is ignored there."""

    @property
    def size(self) -> Size:
        return self.image.shape[0], self.image.shape[1]
