"""Colour operations that match torchvision's results, implemented with OpenCV for speed.

Each takes a grey or RGB image of uint8, uint16, or float32 from 0 to 1, and returns a new one.
"""

from collections.abc import Callable

import cv2
import numpy as np

from seglab.core.sample import Array
from seglab.transforms.resample import cast_like

LUMA = np.array([0.2989, 0.587, 0.114])
TRUNCATE = -0.499
"""Added to integer results so that OpenCV, which rounds, matches torchvision, which truncates."""


def white(image: Array) -> float:
    """Return the value of a white pixel in the image's dtype: 255, 65535 or 1.0."""
    return 1.0 if image.dtype.kind == "f" else 256**image.itemsize - 1


def on_colour_channels(change: Callable[..., Array], image: Array, *arguments: object) -> Array:
    """Apply `change` to the grey or RGB channels only, and not to alpha, infrared or others."""
    if image.shape[2] in (1, 3):
        return change(image, *arguments)
    count = 3 if image.shape[2] > 3 else 1
    changed = change(np.ascontiguousarray(image[..., :count]), *arguments)
    return np.dstack([changed, image[..., count:]])


def brightness(image: Array, factor: float) -> Array:
    """Scale the brightness by `factor`, by blending with black."""
    return _blend(image, factor, image, 0.0)


def contrast(image: Array, factor: float) -> Array:
    """Scale the contrast by `factor`, by blending with the mean grey level."""
    means = cv2.mean(image)
    grey = means[0] if image.shape[2] == 1 else LUMA @ means[:3] + _truncation(image)
    return _blend(image, factor, image, 0.0, (1 - factor) * grey)


def saturation(image: Array, factor: float) -> Array:
    """Scale the saturation by `factor`, by blending each pixel with its own grey level."""
    if image.shape[2] == 1:
        return image
    matrix = np.empty((3, 4))
    matrix[:, :3] = (1 - factor) * LUMA
    matrix.flat[::5] += factor
    matrix[:, 3] = (2 - factor) * _truncation(image)
    return _clamped(cv2.transform(image, matrix))


def greyscale(image: Array) -> Array:
    if image.shape[2] == 1:
        return image
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def hue(image: Array, turns: float) -> Array:
    """Shift the hue by a fraction of the colour wheel, in floats because 8-bit HSV is inexact."""
    if image.shape[2] == 1:
        return image
    hsv: Array = cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2HSV)
    hsv[..., 0] += 360 * (turns % 1)
    hsv[..., 0] -= np.float32(360) * (hsv[..., 0] >= 360)
    rgb = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB, dst=hsv)
    return cv2.convertScaleAbs(rgb) if image.dtype == np.uint8 else cast_like(rgb, image)


def sharpness(image: Array, factor: float) -> Array:
    """Sharpen (`factor` above 1) or blur by blending with a 3 x 3 blur. The border is unchanged."""
    weight = (1 - factor) / 13
    result = _blend(image, factor + 4 * weight, cv2.blur(image, (3, 3)), 9 * weight)
    result[[0, -1]] = image[[0, -1]]
    result[:, [0, -1]] = image[:, [0, -1]]
    return result


def posterize(image: Array, bits: int) -> Array:
    if image.dtype.kind == "f":
        levels = 2**bits
        return np.floor(image * levels).clip(0, levels - 1) / np.float32(levels)
    return image & image.dtype.type((2**bits - 1) << (8 * image.itemsize - bits))


def invert(image: Array) -> Array:
    return 1 - image if image.dtype.kind == "f" else ~image


def solarize(image: Array, threshold: float) -> Array:
    """Invert the pixel values at or above `threshold`, which runs from 0 (black) to 1 (white)."""
    if image.dtype != np.uint8:
        return np.where(image >= threshold * white(image), invert(image), image)
    # The comparison gives 255 or 0, and x ^ 255 is 255 - x.
    first = int(np.ceil(np.float32(threshold * 255)))
    return image ^ np.negative((image >= first).view(np.uint8))


def autocontrast(image: Array) -> Array:
    """Stretch each channel until it runs from black to white."""
    rows = image.reshape(len(image), -1)
    low = rows.min(axis=0).reshape(image.shape[1:]).min(axis=0).astype(np.float64)
    high = rows.max(axis=0).reshape(image.shape[1:]).max(axis=0)
    flat = high == low
    gain = white(image) / np.where(flat, white(image), high - low)
    offset = np.where(flat, 0, -low * gain)
    matrix = np.column_stack([np.diag(gain), offset])
    return _clamped(cv2.transform(image, matrix)).reshape(image.shape)


def equalize(image: Array) -> Array:
    """Equalise the histogram of each channel, using 256 levels."""
    if image.dtype != np.uint8:
        step = np.float32(white(image) / 255)
        levels = cv2.convertScaleAbs(image, alpha=float(1 / step)).reshape(image.shape)
        return cast_like(equalize(levels) * step, image)
    tables = [_flattening_table(image, channel) for channel in range(image.shape[2])]
    return cv2.LUT(image, np.dstack(tables)).reshape(image.shape)


def _flattening_table(image: Array, channel: int) -> Array:
    counts = cv2.calcHist([image], [channel], None, [256], [0, 256]).ravel().astype(np.int64)
    below = counts.cumsum() - counts
    step = below[counts.nonzero()[0][-1]] // 255
    table = np.minimum((below + step // 2) // step, 255) if step else np.arange(256)
    return table.astype(np.uint8)


def _blend(
    image: Array, weight: float, other: Array, other_weight: float, offset: float = 0.0
) -> Array:
    blended = cv2.addWeighted(image, weight, other, other_weight, offset + _truncation(image))
    return _clamped(blended).reshape(image.shape)


def _truncation(image: Array) -> float:
    return 0.0 if image.dtype.kind == "f" else TRUNCATE


def _clamped(result: Array) -> Array:
    """Clamp floats to 0..1. OpenCV has already clamped integers."""
    return result.clip(0, 1, out=result) if result.dtype.kind == "f" else result
