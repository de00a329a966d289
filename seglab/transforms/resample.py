"""Geometric operations on arrays. Images are (H, W, C) and masks are (H, W)."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Literal, NamedTuple

import cv2
import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from seglab.core.sample import Array, Size

Interpolation = Literal[
    "nearest", "nearest-exact", "bilinear", "bicubic", "box", "hamming", "lanczos"
]
WarpInterpolation = Literal["nearest", "nearest-exact", "bilinear", "bicubic", "lanczos"]
PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]
Margins = tuple[int, int, int, int]

OPENCV_CHANNELS = 4
WARP_FLAGS = {
    "nearest": cv2.INTER_NEAREST,
    "nearest-exact": cv2.INTER_NEAREST,
    "bilinear": cv2.INTER_LINEAR,
    "bicubic": cv2.INTER_CUBIC,
    "lanczos": cv2.INTER_LANCZOS4,
}
BORDERS = {
    "constant": cv2.BORDER_CONSTANT,
    "edge": cv2.BORDER_REPLICATE,
    "reflect": cv2.BORDER_REFLECT_101,
    "symmetric": cv2.BORDER_REFLECT,
    "repeat": cv2.BORDER_WRAP,
}


class Kernel(NamedTuple):
    interpolation: Interpolation = "bilinear"
    antialias: bool = True
    arithmetic: Literal["fastest", "float", "pillow"] = "fastest"
    """`fastest` may work on 8-bit integers, `float` rounds only once, and `pillow` is Pillow's."""
    halvings: int = 0
    """How many times the image's size is halved with a box filter before the final resize."""


def resize(image: Array, size: Size, kernel: Kernel) -> Array:
    """Resize an array, keeping its dtype. A mask is always resized by nearest neighbour."""
    for _ in range(kernel.halvings if image.ndim == 3 else 0):
        image = _resize_by_pillow(image, (image.shape[0] // 2, image.shape[1] // 2), "box")
    if image.shape[:2] == size:
        return image
    if image.ndim == 2 or kernel.interpolation.startswith("nearest"):
        return resize_nearest(image, size)
    if kernel.arithmetic == "pillow" or kernel.interpolation not in ("bilinear", "bicubic"):
        return _resize_by_pillow(image, size, kernel.interpolation)
    if kernel.arithmetic == "fastest" and image.dtype == np.uint8:
        shrinks = size[0] < image.shape[0] or size[1] < image.shape[1]
        if kernel.interpolation == "bilinear" and not (shrinks and kernel.antialias):
            return cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR).reshape(*size, -1)
        return _resize_by_torch(image, size, kernel, np.uint8)
    if not kernel.antialias:
        return _resize_by_torch(image, size, kernel)
    # torch antialiases floats twice as fast one channel at a time.
    planes = [_resize_by_torch(plane[..., None], size, kernel) for plane in cv2.split(image)]
    return cv2.merge(planes).reshape(*size, -1)


def resize_nearest(array: Array, size: Size) -> Array:
    """Resize by nearest neighbour, sampling at pixel centres so that the array does not shift."""
    rows = array[_centres(array.shape[0], size[0])]
    columns = _centres(array.shape[1], size[1])
    if array.ndim == 2:
        # Copying whole rows of the transpose is twice as fast as picking columns.
        return cv2.transpose(cv2.transpose(rows)[columns])
    return rows.take(columns, axis=1)


def warp(array: Array, fill: Sequence[float], matrix: Array, method: WarpInterpolation) -> Array:
    """Warp affinely, reading pixel (x, y) from `matrix @ (x, y, 1)`. Masks are not interpolated."""
    flags = WARP_FLAGS["nearest" if array.ndim == 2 else method] | cv2.WARP_INVERSE_MAP
    warped = partial(cv2.warpAffine, M=matrix, dsize=array.shape[1::-1], flags=flags)
    return _by_opencv(lambda part, value: warped(part, borderValue=value), array, fill)


def pad(array: Array, fill: Sequence[float], margins: Margins, mode: str) -> Array:
    """Pad the top, bottom, left and right. `fill` has one value for each channel."""
    border = *margins, BORDERS[mode]
    return _by_opencv(lambda part, x: cv2.copyMakeBorder(part, *border, value=x), array, fill)


def flip(array: Array, horizontally: bool, vertically: bool) -> Array:
    code = -1 if horizontally and vertically else int(horizontally)
    return cv2.flip(array, code).reshape(array.shape)


def rotate90(array: Array, clockwise: bool) -> Array:
    code = cv2.ROTATE_90_CLOCKWISE if clockwise else cv2.ROTATE_90_COUNTERCLOCKWISE
    return _by_opencv(lambda part, _: cv2.rotate(part, code), array, ())


def cast_like(values: Array, like: Array) -> Array:
    """Cast floats to the dtype of `like`, rounding and clamping them if that is an integer type."""
    if like.dtype.kind == "f" or values.dtype == like.dtype:
        return values.astype(like.dtype, copy=False)
    limits = np.iinfo(like.dtype)
    return np.rint(values).clip(limits.min, limits.max).astype(like.dtype)


@lru_cache(maxsize=256)
def _centres(source: int, target: int) -> Array:
    # In float32, as TensorFlow and torch do: ties fall differently in float64.
    step = np.float32(source) / np.float32(target)
    positions = (np.arange(target, dtype=np.float32) + np.float32(0.5)) * step
    return np.minimum(positions.astype(np.intp), source - 1)


def _resize_by_torch(image: Array, size: Size, kernel: Kernel, dtype: type = np.float32) -> Array:
    # A copy, because torch wants a writable array and its vectorised kernel needs a contiguous one.
    values = torch.from_numpy(image.astype(dtype, order="C"))
    # NumPy's own new axis has stride 0, which hides the channels-last layout from torch.
    batch = values.unsqueeze(0).permute(0, 3, 1, 2)
    batch = interpolate(batch, size, mode=kernel.interpolation, antialias=kernel.antialias)
    return cast_like(np.ascontiguousarray(batch.numpy()[0].transpose(1, 2, 0)), image)


def _resize_by_pillow(image: Array, size: Size, interpolation: str) -> Array:
    method = Image.Resampling[interpolation.upper()]
    planes = np.moveaxis(image if image.dtype == np.uint8 else image.astype(np.float32), 2, 0)
    images = [Image.fromarray(plane).resize(size[::-1], method) for plane in planes]
    return cast_like(np.dstack([np.asarray(pil_image) for pil_image in images]), image)


def _by_opencv(operation: Callable[..., Array], array: Array, fill: Sequence[float]) -> Array:
    """Run an OpenCV operation on at most four channels at a time, and keep the channel axis."""
    if array.ndim == 3 and array.shape[2] > OPENCV_CHANNELS:
        starts = range(0, array.shape[2], OPENCV_CHANNELS)
        groups = [slice(start, start + OPENCV_CHANNELS) for start in starts]
        return np.dstack([operation(array[..., group], fill[group]) for group in groups])
    result = operation(array, fill)
    return result.reshape(result.shape[:2] + array.shape[2:])


def widened(mask: Array, label: int) -> Array:
    """Cast a mask to int32 if it cannot hold `label`, which OpenCV would clamp to a real class."""
    fits = mask.dtype.kind != "u" or 0 <= label < 256**mask.itemsize
    return mask if fits else mask.astype(np.int32)
