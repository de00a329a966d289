"""The types of the samples that datasets return, and of the batches that models receive."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Size = tuple[int, int]
"""An image size in pixels, as (height, width)."""

Label = int | tuple[int, ...]
"""An image's class index or, in multi-label classification, its sorted class indices."""

Batch = dict[str, Any]
"""A dict of tensors with `image` and `mask` or `label`. docs/loading.md lists other keys."""

NO_LABEL = -1
"""The class label of a dummy sample that pads a batch. Losses and metrics ignore it."""

DISPLAYED_SIDE = 512

UNKNOWN_AFFINE = np.full((3, 3), np.nan)
"""The `Sample.affine` of an image whose pixels cannot be traced back to the untransformed image."""


def classes_of(label: Label | None) -> tuple[int, ...]:
    return label if isinstance(label, tuple) else () if label is None else (label,)


class Box(NamedTuple):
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
    """Maps a resized, cropped or padded model input back to the original ground truth mask.

    `image` is a box in the model's input, and `source` is the same region in the ground truth.
    Pixels added by padding or by repeating the image lie outside `image`, so they are not scored.
    """

    source: Box
    image: Box

    @classmethod
    def whole(cls, size: Size) -> Placement:
        """Return the identity mapping, for an image that is not resized, cropped or padded."""
        return cls(Box(0, 0, *size), Box(0, 0, *size))

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[int]]) -> Placement:
        return cls(Box(*rows[0]), Box(*rows[1]))

    def to_array(self) -> Array:
        """Return both boxes as a 2 x 4 array: first in the ground truth, then in the input."""
        return np.array(self, dtype=np.int64)


@dataclass(frozen=True)
class Fields:
    """Tells a dataset what to read for each sample: which image, extra inputs and mask type."""

    image: str | None = None
    """The TFRecord feature that holds the input image. None selects the dataset's default."""
    image_channels: int | None = None
    extras: tuple[tuple[str, int], ...] = ()
    """The name and channel count of each extra input, such as depth, in the model's order."""
    matting: bool = False
    """Whether the mask holds opacity instead of classes."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One image with its target: a mask for segmentation, or a label for classification.

    Do not modify the arrays in place, as they may be read-only views of a cache. Create new arrays,
    and put them in a copy of the sample with `dataclasses.replace`.
    """

    id: str
    image: Array
    """(H, W, C): uint8 or uint16 until a transform needs floats, then float32."""
    mask: Array | None = None
    """(H, W): uint8 or uint16 class indices, or float32 opacity for matting."""
    label: Label | None = None
    extras: Mapping[str, Array] = field(default_factory=dict)
    """Extra inputs such as depth, each (H, W, C). Only geometric transforms affect them."""
    ignore_label: int = 255
    truth: Array | None = None
    """Evaluation only: the ground truth mask, at its original resolution."""
    placement: Placement | None = None
    """Evaluation only: which region of `image` shows which region of the ground truth."""
    image_info: Array | None = None
    """TensorFlow Model Garden's 4 x 2 array: original size, target size, scale and offset."""
    nodata_mask: Array | None = None
    """(H, W): true where the untransformed image has no data. `mask` is ignored there."""
    affine: Array | None = None
    """The 3 x 3 matrix that maps a point of `image` to the same point of the untransformed image.

    Points are (x, y, 1), with x and y from 0 to 1, so a resize does not change the matrix. It is
    None before any transform, and `UNKNOWN_AFFINE` if pixels were moved in some other way.
    """
    colours: Sequence[tuple[int, int, int]] = ()
    """The colour of each class, in which Jupyter shows the mask beside the image."""

    @property
    def size(self) -> Size:
        return self.image.shape[0], self.image.shape[1]

    def __repr__(self) -> str:
        target = "" if self.label is None else f", label {self.label}"
        mask = "" if self.mask is None else ", with a mask"
        return f"<Sample {self.id!r}: {self.image.dtype} image {self.image.shape}{target}{mask}>"

    def _repr_png_(self) -> bytes:
        from PIL import Image

        step = math.ceil(max(self.size) / DISPLAYED_SIDE)
        panels = [as_rgb(np.asarray(self.image[::step, ::step]))]
        if self.mask is not None:
            mask = np.asarray(self.mask[::step, ::step])
            if self.colours and mask.ndim == 2 and mask.dtype.kind != "f":
                palette = np.array([*self.colours, (0, 0, 0)], np.uint8)
                panels.append(palette.take(mask, axis=0, mode="clip"))
            else:
                panels.append(as_rgb(np.atleast_3d(mask * (mask != self.ignore_label) * 1.0)))
        Image.fromarray(np.hstack(panels)).save(file := io.BytesIO(), "PNG")
        return file.getvalue()


def as_rgb(image: Array) -> Array:
    """Convert an (H, W, C) array to 8-bit RGB. Values of any other type are stretched to fit."""
    image = image[..., :3] if image.shape[2] >= 3 else image[..., [0, 0, 0]]
    if image.dtype == np.uint8:
        return image
    return ((image - image.min()) * (255 / (float(np.ptp(image)) or 1))).astype(np.uint8)
