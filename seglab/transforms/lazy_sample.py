"""The sample that transforms work on. It defers resizes, flips and normalisation, for speed."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import cv2
import numpy as np

from seglab.core.errors import ConfigError, DataError
from seglab.core.formatting import counted
from seglab.core.sample import UNKNOWN_AFFINE, Array, Box, Placement, Sample, Size
from seglab.transforms import resample
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.resample import Kernel, WarpInterpolation

Fill = float | tuple[float, ...] | Literal["mean"]
"""A padding colour: one value, one value per channel, or "mean" for the image's mean colour."""

IDENTITY = np.eye(3)
ROTATION_90 = np.array([[0.0, -1, 1], [1, 0, 0], [0, 0, 1]])
"""The `Sample.affine` of an image that was rotated anticlockwise by 90 degrees."""


class ChannelError(ConfigError):
    """A pipeline error that depends on the number of image channels."""


class LazySample:
    """An image with its mask and extra inputs (such as depth), kept aligned through transforms.

    For speed, resizing, flipping and normalising are deferred, and run in that order when the
    pixels are read. A crop after a resize thus resamples only the cropped window, and flips run on
    integers. The original arrays are never modified.
    """

    def __init__(self, sample: Sample, placement: Placement | None = None) -> None:
        self.original, self.placement = sample, placement
        self.size, self.image_info = sample.size, sample.image_info
        self.affine = IDENTITY if sample.affine is None else sample.affine
        self.is_tensor = False
        """Whether torchvision would hold a tensor at this point, rather than a Pillow image."""
        self.extra_affines: dict[str, ChannelAffine] = {}
        """The normalisation to apply to each extra input, such as depth, with its own mean/std."""
        self._image, self._mask, self._extras = sample.image, sample.mask, dict(sample.extras)
        self._kernel: Kernel | None = None
        self._snaps = self._hflip = self._vflip = False
        self._normalisation: ChannelAffine | None = None

    @property
    def channels(self) -> int:
        return self._image.shape[2]

    @property
    def has_maps(self) -> bool:
        """Whether the sample has a mask or an extra input (such as depth) to keep aligned."""
        return self._mask is not None or bool(self._extras)

    @property
    def image(self) -> Array:
        self._render()
        if self._normalisation is not None:
            self._image, self._normalisation = self._normalisation(self._image), None
        return self._image

    @image.setter
    def image(self, image: Array) -> None:
        self._render()
        self._image, self._normalisation = image, None
        self.size = image.shape[0], image.shape[1]

    @property
    def mask(self) -> Array | None:
        self._render()
        return self._mask

    @mask.setter
    def mask(self, mask: Array | None) -> None:
        self._render()
        if mask is not None and not (self._mask is not None and np.array_equal(mask, self._mask)):
            self.affine = UNKNOWN_AFFINE  # The caller moved the pixels itself.
        self._mask = mask

    @property
    def extras(self) -> dict[str, Array]:
        self._render()
        return self._extras

    @extras.setter
    def extras(self, extras: dict[str, Array]) -> None:
        self._render()
        self._extras = extras

    def normalise(self, affine: ChannelAffine) -> None:
        earlier = self._normalisation
        self._normalisation = affine if earlier is None else earlier.then(affine)
        self.is_tensor = True

    def resize(self, size: Size, kernel: Kernel, snap: bool = False) -> None:
        """With `snap`, a later crop may round its window to whole pixels of the unresized image."""
        if size == self.size:
            return
        self._image = self.image
        if self.placement:
            shown = _scaled(self.placement.image, self.size, size)
            self.placement = self.placement._replace(image=shown)
        self.size, self._kernel, self._snaps = size, kernel, snap

    def flip(self, horizontally: bool = False, vertically: bool = False) -> None:
        self._hflip ^= horizontally
        self._vflip ^= vertically
        if horizontally or vertically:
            x, y = int(horizontally), int(vertically)
            self.affine = self.affine @ [[1 - 2 * x, 0, x], [0, 1 - 2 * y, y], [0, 0, 1]]

    def crop(self, box: Box, fill: Fill = 0, mode: str = "constant") -> None:
        """Crop to a box. Where it extends past the image, pad by a mode of `resample.BORDERS`."""
        inside = _overlap(box, Box(0, 0, *self.size))
        if inside.size != self.size:
            window = self._window_of(inside).slices
            self._move(lambda array: array[window])
            self._track(inside, self.size)
        if inside != box:
            top, left = inside.top - box.top, inside.left - box.left
            margins = top, box.height - inside.height - top, left, box.width - inside.width - left
            self._move_and_fill(resample.pad, fill, margins, mode)
            self._track(Box(-top, -left, *box.size), inside.size)
            if mode not in ("constant", "edge"):
                self.affine = UNKNOWN_AFFINE

    def warp(self, matrix: Array, interpolation: WarpInterpolation, fill: Fill = 0) -> None:
        """Warp the sample with an affine `matrix` that maps output pixels to source pixels."""
        self._move_and_fill(resample.warp, fill, matrix, interpolation)
        height, width = self.size
        to_pixels = np.array([[width, 0, -0.5], [0, height, -0.5], [0, 0, 1]])
        in_pixels = np.vstack([matrix, IDENTITY[2]])
        self.affine = self.affine @ np.linalg.solve(to_pixels, in_pixels @ to_pixels)

    def rotate90(self, quarters: int) -> None:
        if quarters % 4 == 2:
            self.flip(horizontally=True, vertically=True)
        elif quarters % 4:
            self._render()
            self._move(lambda array: resample.rotate90(array, clockwise=quarters % 4 == 3))
            self.size = self.size[1], self.size[0]
            self.affine = self.affine @ np.linalg.matrix_power(ROTATION_90, quarters % 4)

    def labels_in(self, box: Box) -> Array | None:
        """Return the mask's classes (if any) inside a box, possibly not yet resized or flipped."""
        window = self._window_of(_overlap(box, Box(0, 0, *self.size))).slices
        return None if self._mask is None or self._mask.dtype.kind == "f" else self._mask[window]

    def flipped(self, box: Box) -> Box:
        """Return where the pending flips move a box."""
        top = self.size[0] - box.top - box.height if self._vflip else box.top
        left = self.size[1] - box.left - box.width if self._hflip else box.left
        return Box(top, left, box.height, box.width)

    def result(self) -> Sample:
        return Sample(
            id=self.original.id,
            image=self.image,
            mask=self._mask,
            label=self.original.label,
            extras=self._extras,
            ignore_label=self.original.ignore_label,
            truth=self.original.truth,
            placement=self.placement,
            image_info=self.image_info,
            affine=self.affine,
        )

    def _window_of(self, box: Box) -> Box:
        """Map a box back through the deferred resize and flips, onto the stored arrays."""
        if self._kernel is not None and not self._snaps:
            self._render()
        box = self.flipped(box)
        return box if self._kernel is None else _scaled(box, self.size, self._image.shape)

    def _track(self, box: Box, size: Size) -> None:
        """Update `size`, `affine` and `placement`, after `box` was cut from an image of `size`."""
        in_pixels = [[box.width, 0, box.left], [0, box.height, box.top], [0, 0, 1]]
        self.affine = self.affine @ np.divide(in_pixels, [[size[1]], [size[0]], [1]])
        self.size = box.size
        if self.placement:
            source, shown = self.placement
            kept = _overlap(shown, box)
            if min(kept.size) <= 0:
                raise DataError("An evaluation crop holds only padding. Crop less, or pad less.")
            part = _scaled(_relative_to(shown, kept), shown.size, source.size)
            source = Box(source.top + part.top, source.left + part.left, *part.size)
            self.placement = Placement(source, _relative_to(box, kept))

    def _render(self) -> None:
        if self._kernel is not None:
            kernel, self._kernel = self._kernel, None
            self._move(lambda array: resample.resize(array, self.size, kernel))
        if self._hflip or self._vflip:
            self._move(lambda array: resample.flip(array, self._hflip, self._vflip))
            self._hflip = self._vflip = False

    def _move(self, move: Callable[[Array], Array]) -> None:
        self._image = move(self._image)
        self._mask = None if self._mask is None else move(self._mask)
        self._extras = {name: move(array) for name, array in self._extras.items()}

    def _move_and_fill(self, move: Callable[..., Array], fill: Fill, *how: Any) -> None:
        """Give empty areas `fill` in the image, the ignore label in the mask, and 0 in extras."""
        image, label = self.image, self.original.ignore_label
        colour = _mean(image) if fill == "mean" else per_channel(fill, self.channels, "fill")
        self._image = move(image, colour, *how)
        if self._mask is not None:
            self._mask = move(resample.widened(self._mask, label), [label], *how)
        self._extras = {name: move(x, [0] * x.shape[2], *how) for name, x in self._extras.items()}


def per_channel(values: float | Sequence[float], channels: int, name: str) -> tuple[float, ...]:
    listed = tuple(np.ravel(values).tolist())
    if len(listed) not in (1, channels):
        raise ChannelError(
            f"{name} has {len(listed)} values, but the image has {counted(channels, 'channel')}. "
            "Give one value, or one for each channel."
        )
    return listed * (channels // len(listed))


def check_fill(fill: Fill, channels: int) -> None:
    if fill != "mean":
        per_channel(fill, channels, "fill")


def _mean(image: Array) -> Sequence[float]:
    is_narrow = image.shape[2] <= resample.OPENCV_CHANNELS
    return cv2.mean(image) if is_narrow else image.mean(axis=(0, 1)).tolist()


def _scaled(box: Box, old: Size, new: tuple[int, ...]) -> Box:
    """Scale a box for an image resized from `old` to `new`, to whole pixels and at least 1 x 1."""
    top = min(round(box.top * new[0] / old[0]), new[0] - 1)
    left = min(round(box.left * new[1] / old[1]), new[1] - 1)
    bottom = round((box.top + box.height) * new[0] / old[0])
    right = round((box.left + box.width) * new[1] / old[1])
    return Box(top, left, max(bottom - top, 1), max(right - left, 1))


def _overlap(first: Box, second: Box) -> Box:
    """The intersection of two boxes. A side is zero or negative if they do not intersect."""
    top, left = max(first.top, second.top), max(first.left, second.left)
    bottom = min(first.top + first.height, second.top + second.height)
    right = min(first.left + first.width, second.left + second.width)
    return Box(top, left, bottom - top, right - left)


def _relative_to(origin: Box, box: Box) -> Box:
    return Box(box.top - origin.top, box.left - origin.left, *box.size)
