"""A sample on its way through a pipeline, with the work that is planned but not yet done."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import cv2
import numpy as np

from seglab.core.errors import ConfigError
from seglab.core.formatting import counted
from seglab.core.sample import Array, Box, Placement, Sample, Size
from seglab.transforms import placing, resample
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.resample import Kernel, Margins, PaddingMode, WarpInterpolation

Fill = float | tuple[float, ...] | Literal["mean"]
"""One value, one for each channel, or the image's own mean colour."""


class ChannelError(ConfigError):
    """A mistake in a pipeline that another number of image channels might not have."""


class Frame:
    """Moves an image, its mask and its extra maps together, as late as it can.

    A resize, flips and a normalisation wait, in that order, until pixels are asked for. So a crop
    can choose its source window first, and flips run on integers. Arrays are never written to.
    """

    def __init__(self, sample: Sample, placement: Placement | None = None) -> None:
        self.sample = sample
        self.size = sample.size
        self.placement = placement
        self.image_info = sample.image_info
        self.is_tensor = False
        """Whether the reference pipelines would hold a tensor here, and not a Pillow image."""
        self.extra_affines: dict[str, ChannelAffine] = {}
        """What the next normalisation does to the extras that have statistics of their own."""
        self._image, self._mask, self._extras = sample.image, sample.mask, dict(sample.extras)
        self._kernel: Kernel | None = None
        self._loose = self._mirrored = self._upended = False
        self._affine: ChannelAffine | None = None

    @property
    def channels(self) -> int:
        return self._image.shape[2]

    @property
    def has_maps(self) -> bool:
        """Whether anything must stay aligned with the image."""
        return self._mask is not None or bool(self._extras)

    @property
    def image(self) -> Array:
        """The image with everything planned so far carried out."""
        self._render()
        if self._affine is not None:
            self._image, self._affine = self._affine(self._image), None
        return self._image

    @image.setter
    def image(self, image: Array) -> None:
        self._render()
        self._image, self._affine, self.size = image, None, (image.shape[0], image.shape[1])

    @property
    def mask(self) -> Array | None:
        self._render()
        return self._mask

    @mask.setter
    def mask(self, mask: Array | None) -> None:
        self._render()
        self._mask = mask

    @property
    def extras(self) -> dict[str, Array]:
        self._render()
        return self._extras

    @extras.setter
    def extras(self, extras: dict[str, Array]) -> None:
        self._render()
        self._extras = extras

    def rescale(self, affine: ChannelAffine) -> None:
        """Plan a normalisation of the image."""
        self._affine = affine if self._affine is None else self._affine.then(affine)
        self.is_tensor = True

    def resize(self, size: Size, kernel: Kernel, loose: bool = False) -> None:
        """Plan a resize. If it is `loose`, a later crop may snap to whole source pixels."""
        if size == self.size:
            return
        self._image = self.image
        if self.placement:
            shown = placing.scaled_box(self.placement.image, self.size, size)
            self.placement = self.placement._replace(image=shown)
        self.size, self._kernel, self._loose = size, kernel, loose

    def flip(self, horizontally: bool = False, vertically: bool = False) -> None:
        """Plan a mirroring."""
        self._mirrored ^= horizontally
        self._upended ^= vertically

    def crop(self, box: Box) -> None:
        """Keep a box that lies inside the image."""
        if box.size == self.size:
            return
        window = self._window_of(box).slices
        self._move(lambda array: array[window])
        if self.placement:
            self.placement = placing.cropped(self.placement, box)
        self.size = box.size

    def labels_in(self, box: Box) -> Array | None:
        """The part of the mask that a crop would show, at whatever scale is cheapest."""
        window = self._window_of(placing.overlap(box, Box(0, 0, *self.size)))
        return None if self._mask is None else self._mask[window.slices]

    def as_flipped(self, row: int, column: int) -> tuple[int, int]:
        """Where the planned flips take a pixel."""
        height, width = self.size
        return (
            height - 1 - row if self._upended else row,
            width - 1 - column if self._mirrored else column,
        )

    def cut(self, box: Box, fill: Fill = 0, mode: PaddingMode = "constant") -> None:
        """Keep a box that may reach past the image, padding where it does."""
        inside = placing.overlap(box, Box(0, 0, *self.size))
        self.crop(inside)
        top, left = inside.top - box.top, inside.left - box.left
        bottom, right = box.height - inside.height - top, box.width - inside.width - left
        self.pad(Margins(top, bottom, left, right), fill, mode)

    def pad(self, margins: Margins, fill: Fill = 0, mode: PaddingMode = "constant") -> None:
        """Add margins. Constant ones are ignored in the mask, and zero in extra maps."""
        if not any(margins):
            return
        self._move_and_fill(lambda array, value: resample.pad(array, margins, value, mode), fill)
        if self.placement:
            shown = placing.shifted(self.placement.image, margins.top, margins.left)
            self.placement = self.placement._replace(image=shown)

    def warp(self, matrix: Array, interpolation: WarpInterpolation, fill: Fill = 0) -> None:
        """Apply an affine map from output to source pixels, filling as `pad` does."""

        def warped(array: Array, value: Sequence[float]) -> Array:
            method = "nearest" if array.ndim == 2 else interpolation
            return resample.warp(array, matrix, method, value)

        self._move_and_fill(warped, fill)

    def turn(self, quarters: int) -> None:
        """Turn anticlockwise."""
        if quarters % 4 == 2:
            self.flip(horizontally=True, vertically=True)
        elif quarters % 4:
            self._render()
            self._move(lambda array: resample.turn(array, quarters % 4))
            self.size = self.size[1], self.size[0]

    def repeat(self, size: Size) -> None:
        """Repeat the image until it is at least this large."""
        grown = max(size[0], self.size[0]), max(size[1], self.size[1])
        if grown != self.size:
            self._render()
            self._move(lambda array: resample.repeat(array, grown))
            self.size = grown

    def result(self) -> Sample:
        """The sample as it now stands."""
        return Sample(
            id=self.sample.id,
            image=self.image,
            mask=self._mask,
            label=self.sample.label,
            extras=self._extras,
            ignore_label=self.sample.ignore_label,
            truth=self.sample.truth,
            placement=self.placement,
            image_info=self.image_info,
        )

    def _window_of(self, box: Box) -> Box:
        """Where a box of the planned image lies in the arrays."""
        if self._kernel is not None and not self._loose:
            self._render()
        if self._mirrored:
            box = box._replace(left=self.size[1] - box.left - box.width)
        if self._upended:
            box = box._replace(top=self.size[0] - box.top - box.height)
        if self._kernel is None:
            return box
        return placing.scaled_box(box, self.size, (self._image.shape[0], self._image.shape[1]))

    def _render(self) -> None:
        if self._kernel is not None:
            kernel, self._kernel = self._kernel, None
            self._move(
                lambda array: (
                    resample.resize_nearest(array, self.size)
                    if array.ndim == 2
                    else resample.resize(array, self.size, kernel)
                )
            )
        if self._mirrored or self._upended:
            self._move(lambda array: resample.flip(array, self._mirrored, self._upended))
            self._mirrored = self._upended = False

    def _move(self, move: Callable[[Array], Array]) -> None:
        self._image = move(self._image)
        if self._mask is not None:
            self._mask = move(self._mask)
        if self._extras:
            self._extras = {name: move(array) for name, array in self._extras.items()}

    def _move_and_fill(self, move: Callable[[Array, Sequence[float]], Array], fill: Fill) -> None:
        self.image = move(self.image, self._fill_values(fill))
        if self._mask is not None:
            label = self.sample.ignore_label
            self._mask = move(placing.widened(self._mask, label), [label])
        self._extras = {
            name: move(array, [0] * array.shape[2]) for name, array in self._extras.items()
        }

    def _fill_values(self, fill: Fill) -> Sequence[float]:
        if fill == "mean":
            if self.channels > resample.OPENCV_CHANNELS:
                return self.image.mean(axis=(0, 1)).tolist()
            return cv2.mean(self.image)
        return per_channel(fill, self.channels, "fill")


def per_channel(values: float | Sequence[float], channels: int, name: str) -> tuple[float, ...]:
    """One value for each channel, from that many values or a single one."""
    listed = tuple(np.ravel(values).tolist())
    if len(listed) not in (1, channels):
        raise ChannelError(
            f"{name} has {len(listed)} values, but the image has {counted(channels, 'channel')}. "
            "Give one value, or one for each channel."
        )
    return listed * (channels // len(listed))
