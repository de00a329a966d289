"""Following where the ground truth lies in the model's input, and what of it is scored."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from seglab.core.errors import DataError
from seglab.core.sample import Array, Box, Placement, Sample, Size
from seglab.transforms import resample


def scaled_box(box: Box, old: Size, new: Size) -> Box:
    """The nearest whole-pixel box, never empty, after an image is resized from `old` to `new`."""
    top, height = _scaled_span(box.top, box.height, old[0], new[0])
    left, width = _scaled_span(box.left, box.width, old[1], new[1])
    return Box(top, left, height, width)


def overlap(first: Box, second: Box) -> Box:
    """What two boxes share. A side is zero or less if they do not meet."""
    top, left = max(first.top, second.top), max(first.left, second.left)
    bottom = min(first.top + first.height, second.top + second.height)
    right = min(first.left + first.width, second.left + second.width)
    return Box(top, left, bottom - top, right - left)


def shifted(box: Box, down: int, right: int) -> Box:
    """The box moved by whole pixels."""
    return Box(box.top + down, box.left + right, box.height, box.width)


def cropped(placement: Placement, window: Box) -> Placement:
    """The placement after the model's input is cut down to a window."""
    source, shown = placement
    kept = overlap(shown, window)
    if min(kept.size) <= 0:
        raise DataError("An evaluation crop holds only padding. Crop less, or pad less.")
    part = scaled_box(shifted(kept, -shown.top, -shown.left), shown.size, source.size)
    return Placement(
        shifted(part, source.top, source.left), shifted(kept, -window.top, -window.left)
    )


@dataclass(frozen=True)
class Scoring:
    """Which ground truth an evaluation pipeline hands on. By default, the mask as it was read."""

    resized: bool = False
    """Score the mask that has followed the image instead."""
    padded_size: Size | None = None
    """Pad the unresized mask, at the bottom and right, to this size."""

    def attach(self, result: Sample, original: Sample) -> Sample:
        """The transformed sample with its `truth`."""
        if result.mask is None or original.mask is None or result.placement is None:
            return result
        mask = _hardened(result.mask, result.ignore_label)
        placement = result.placement
        if self.resized:
            truth, placement = mask, Placement(placement.image, placement.image)
        else:
            truth = self._padded(_hardened(original.mask, original.ignore_label), original)
        if truth.dtype.kind == "f":
            truth = truth.astype(np.int32)
        return replace(result, mask=mask, truth=truth, placement=placement)

    def _padded(self, mask: Array, sample: Sample) -> Array:
        if self.padded_size is None:
            return mask
        bottom, right = np.subtract(self.padded_size, mask.shape).tolist()
        if bottom < 0 or right < 0:
            raise DataError(
                f"{sample.id}: its mask, {list(mask.shape)}, is larger than the canvas, "
                f"{list(self.padded_size)}. Raise transforms.groundtruth_padded_size."
            )
        margins = resample.Margins(0, bottom, 0, right)
        mask = widened(mask, sample.ignore_label)
        return resample.pad(mask, margins, [sample.ignore_label], "constant")


def widened(mask: Array, label: int) -> Array:
    """The mask in a dtype that can hold the label, which would else be clamped to a class."""
    fits = mask.dtype.kind != "u" or 0 <= label < 256**mask.itemsize
    return mask if fits else mask.astype(np.int32)


def _hardened(mask: Array, ignore_label: int) -> Array:
    """Opacity is scored as two classes, parted at one half."""
    if mask.dtype.kind != "f":
        return mask
    return np.where(mask == ignore_label, mask, (mask > 0.5).astype(mask.dtype))


def _scaled_span(start: int, length: int, old: int, new: int) -> tuple[int, int]:
    first = min(round(start * new / old), new - 1)
    return first, max(round((start + length) * new / old) - first, 1)
