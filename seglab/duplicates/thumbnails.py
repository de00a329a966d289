"""Small grey versions of an image, and the fine detail in them."""

from __future__ import annotations

import cv2
import numpy as np

from seglab.core.sample import Array

SIDE = 64
WORKING_SIDE = 192
# Halves what a crop differs by from the same part of the whole image.
SMOOTHING = 0.55
CLIPPED = 0.96
# Of the 255 levels of a stretched thumbnail. Fainter detail does not outlast compression.
FAINT = 1.5
GENTLE_RELIEF, BOLD_RELIEF = 3, 60
# Photos have over 0.1 of shading, unless they are all texture, which has over 0.35 of detail.
LEAST_SHADING, RICH_DETAIL = 0.05, 0.3


def working_copy(image: Array) -> Array:
    """The brightness as floats on the scale of 8 bits, with no side over `WORKING_SIDE`."""
    if image.shape[2] < 3:
        grey = image[..., 0]
    else:
        grey = cv2.cvtColor(image if image.shape[2] == 4 else image[..., :3], cv2.COLOR_RGB2GRAY)
    return _shrunk(grey, WORKING_SIDE).astype(np.float32) * (255 / np.iinfo(image.dtype).max)


def squared(grey: Array, side: int) -> Array:
    """Resized to a square, so that it makes no difference how a copy was stretched."""
    # Averaging areas alone leaves aliases, which differ between an image and its crop.
    down, across = (SMOOTHING * max(length / side - 1, 1e-3) for length in grey.shape)
    smooth = cv2.GaussianBlur(grey, (0, 0), across, sigmaY=down, borderType=cv2.BORDER_REFLECT)
    return cv2.resize(_shrunk(smooth, side), (side, side), interpolation=cv2.INTER_CUBIC)


def clipped_share(image: Array) -> float:
    """The share of pixels in which a colour is as bright as it can be."""
    down, across = (length // SIDE + 1 for length in image.shape[:2])
    brightest = image[::down, ::across, :3].max(axis=2)
    return float(np.mean(brightest > CLIPPED * np.iinfo(image.dtype).max))


def stretched(grey: Array) -> Array:
    """As bytes, from 0 at the darkest to 255 at the brightest."""
    low, high = float(grey.min()), float(grey.max())
    return np.rint((grey - low) * (255 / max(high - low, 1e-6))).astype(np.uint8)


def blurred(plane: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(plane, (0, 0), sigma, borderType=cv2.BORDER_REFLECT)


def detail(thumbnail: Array, sigma: float = 0.8, faint: float = FAINT) -> Array:
    """Fine structure, at one strength wherever it is more than faint.

    Texture then counts as much as the bold outlines that look-alikes share, and a change of
    tone hardly counts at all.
    """
    plane = thumbnail.astype(np.float32)
    band = blurred(plane, sigma) - blurred(plane, 2 * sigma)
    return band / np.sqrt(blurred(band * band, 2.5 * sigma) + faint**2)


def greatest(plane: Array, window: int) -> Array:
    """The greatest value in the square about each pixel."""
    return cv2.dilate(plane, np.ones((window, window), np.uint8))


def relief(plane: Array, sigma: float = 0.8) -> Array:
    """The range of levels about each pixel."""
    return cv2.morphologyEx(blurred(plane, sigma), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))


def shading(ranges: Array) -> float:
    """From a `relief`, the share of the image that varies gently, away from bold edges."""
    return float(np.mean((ranges > GENTLE_RELIEF) & (greatest(ranges, 5) < BOLD_RELIEF)))


def is_flat_drawing(ranges: Array, detail_energy: float) -> bool:
    """Whether there is nothing to go by but a few outlines."""
    return bool(detail_energy < RICH_DETAIL and shading(ranges) < LEAST_SHADING)


def correlation(first: Array, second: Array) -> float:
    """Of two arrays that each vary about zero."""
    energy = float(np.vdot(first, first)) * float(np.vdot(second, second))
    return float(np.vdot(first, second)) / max(energy, 1e-12) ** 0.5


def _shrunk(grey: Array, side: int) -> Array:
    size = min(grey.shape[1], side), min(grey.shape[0], side)
    return cv2.resize(grey, size, interpolation=cv2.INTER_AREA)
