"""The sample that transforms work on. It defers resizes, flips and normalisation, for speed."""

from collections.abc import Callable, Sequence
from typing import Literal

import cv2
import numpy as np

from seglab.core.errors import ConfigError, DataError
from seglab.core.formatting import counted
from seglab.core.sample import UNKNOWN_AFFINE, Array, Box, Placement, Sample, Size
from seglab.transforms import resample
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.resample import Kernel, Margins, PaddingMode, WarpInterpolation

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
        self.original = sample
        self.size = sample.size
        self.placement = placement
        self.image_info = sample.image_info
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
        """The image array, after any pending resize, flips and normalisation have been run."""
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
        """Schedule a normalisation of the image, to run when its pixels are next read."""
        earlier = self._normalisation
        self._normalisation = affine if earlier is None else earlier.then(affine)
        self.is_tensor = True

    def resize(self, size: Size, kernel: Kernel, snap: bool = False) -> None:
        """Schedule a resize, to run when the pixels are next read.

        With `snap`, a later crop may round its window to whole pixels of the unresized image, so
        that only the window has to be resampled.
        """
        if size == self.size:
            return
        self._image = self.image
        if self.placement:
            shown = _scaled_box(self.placement.image, self.size, size)
            self.placement = self.placement._replace(image=shown)
        self.size, self._kernel, self._snaps = size, kernel, snap

    def flip(self, horizontally: bool = False, vertically: bool = False) -> None:
        """Schedule a flip, to run when the pixels are next read."""
        self._hflip ^= horizontally
        self._vflip ^= vertically
        if horizontally or vertically:
            x, y = int(horizontally), int(vertically)
            self.affine = self.affine @ [[1 - 2 * x, 0, x], [0, 1 - 2 * y, y], [0, 0, 1]]

    def crop(self, box: Box) -> None:
        """Crop to a box that lies inside the image."""
        if box.size == self.size:
            return
        window = self._window_of(box).slices
        self._move(lambda array: array[window])
        self.affine = self.affine @ _affine_of(box, self.size)
        if self.placement:
            self.placement = _cropped(self.placement, box)
        self.size = box.size

    def labels_in(self, box: Box) -> Array | None:
        """Return the mask (if any) inside a box, possibly not yet resized or flipped."""
        window = self._window_of(_overlap(box, Box(0, 0, *self.size)))
        return None if self._mask is None else self._mask[window.slices]

    def flipped_position(self, row: int, column: int) -> tuple[int, int]:
        """Return the row and column that a pixel moves to when the pending flips are applied."""
        height, width = self.size
        return (
            height - 1 - row if self._vflip else row,
            width - 1 - column if self._hflip else column,
        )

    def crop_or_pad(self, box: Box, fill: Fill = 0, mode: PaddingMode = "constant") -> None:
        """Crop to a box, padding wherever it extends past the image."""
        inside = _overlap(box, Box(0, 0, *self.size))
        self.crop(inside)
        top, left = inside.top - box.top, inside.left - box.left
        bottom, right = box.height - inside.height - top, box.width - inside.width - left
        self.pad(Margins(top, bottom, left, right), fill, mode)

    def pad(self, margins: Margins, fill: Fill = 0, mode: str = "constant") -> None:
        """Pad the image with `fill`, the mask with the ignore label, and extra inputs with 0.

        These values apply only if `mode`, a key of `resample.BORDERS`, is `constant`.
        """
        if not any(margins):
            return
        size = self.size
        self._move_and_fill(lambda array, value: resample.pad(array, margins, value, mode), fill)
        padded = _affine_of(Box(-margins.top, -margins.left, *self.size), size)
        self.affine = self.affine @ padded if mode in ("constant", "edge") else UNKNOWN_AFFINE
        if self.placement:
            shown = _shifted(self.placement.image, margins.top, margins.left)
            self.placement = self.placement._replace(image=shown)

    def warp(self, matrix: Array, interpolation: WarpInterpolation, fill: Fill = 0) -> None:
        """Warp the sample with an affine `matrix` that maps output pixels to source pixels.

        Empty areas get `fill` in the image, the ignore label in the mask, and 0 in extra inputs.
        """
        self._move_and_fill(
            lambda array, value: resample.warp(array, matrix, interpolation, value), fill
        )
        height, width = self.size
        to_pixels = np.array([[width, 0, -0.5], [0, height, -0.5], [0, 0, 1]])
        in_pixels = np.vstack([matrix, IDENTITY[2]])
        self.affine = self.affine @ np.linalg.solve(to_pixels, in_pixels @ to_pixels)

    def rotate90(self, quarters: int) -> None:
        """Rotate anticlockwise by a multiple of 90 degrees."""
        if quarters % 4 == 2:
            self.flip(horizontally=True, vertically=True)
        elif quarters % 4:
            self._render()
            self._move(lambda array: resample.rotate90(array, quarters % 4))
            self.size = self.size[1], self.size[0]
            self.affine = self.affine @ np.linalg.matrix_power(ROTATION_90, quarters % 4)

    def result(self) -> Sample:
        """Run any pending resize, flips and normalisation, and return a plain `Sample`."""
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
        if self._hflip:
            box = box._replace(left=self.size[1] - box.left - box.width)
        if self._vflip:
            box = box._replace(top=self.size[0] - box.top - box.height)
        if self._kernel is None:
            return box
        return _scaled_box(box, self.size, (self._image.shape[0], self._image.shape[1]))

    def _render(self) -> None:
        if self._kernel is not None:
            kernel, self._kernel = self._kernel, None
            self._move(lambda array: resample.resize(array, self.size, kernel))
        if self._hflip or self._vflip:
            self._move(lambda array: resample.flip(array, self._hflip, self._vflip))
            self._hflip = self._vflip = False

    def _move(self, move: Callable[[Array], Array]) -> None:
        self._image = move(self._image)
        if self._mask is not None:
            self._mask = move(self._mask)
        self._extras = {name: move(array) for name, array in self._extras.items()}

    def _move_and_fill(self, move: Callable[[Array, Sequence[float]], Array], fill: Fill) -> None:
        self.image = move(self.image, self._fill_values(fill))
        if self._mask is not None:
            label = self.original.ignore_label
            self._mask = move(resample.widened(self._mask, label), [label])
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
    """Return one value for each channel, given either that many values or a single one."""
    listed = tuple(np.ravel(values).tolist())
    if len(listed) not in (1, channels):
        raise ChannelError(
            f"{name} has {len(listed)} values, but the image has {counted(channels, 'channel')}. "
            "Give one value, or one for each channel."
        )
    return listed * (channels // len(listed))


def _affine_of(box: Box, size: Size) -> Array:
    """Return the `Sample.affine` of the part `box` of an image of this `size`."""
    across, down = [box.width, 0, box.left], [0, box.height, box.top]
    return np.divide([across, down, [0, 0, 1]], [[size[1]], [size[0]], [1]])


def _scaled_box(box: Box, old: Size, new: Size) -> Box:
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


def _shifted(box: Box, down: int, right: int) -> Box:
    """The box moved by whole pixels."""
    return Box(box.top + down, box.left + right, box.height, box.width)


def _cropped(placement: Placement, window: Box) -> Placement:
    """Update where the model's input lies on the ground truth mask, after a crop to `window`."""
    source, shown = placement
    kept = _overlap(shown, window)
    if min(kept.size) <= 0:
        raise DataError("An evaluation crop holds only padding. Crop less, or pad less.")
    part = _scaled_box(_shifted(kept, -shown.top, -shown.left), shown.size, source.size)
    return Placement(
        _shifted(part, source.top, source.left), _shifted(kept, -window.top, -window.left)
    )
