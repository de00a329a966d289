"""The greyscale thumbnail and the perceptual hash by which near-duplicate images are recognised.

Checkpoints store perceptual hashes. Any change to the values of the thumbnail or of the hash
stops existing checkpoints from recognising their training images.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from functools import reduce

import cv2
import numpy as np

from seglab.core.sample import Array, Size

HEADER = struct.Struct("<IIfff")
SIDE, WORKING_SIDE = 64, 192
ANTIALIASING = 0.55
CLIPPED_LEVEL = 0.96
# In the thumbnail's grey levels, 0..255. Detail under `NOISE_LEVEL` does not survive compression.
NOISE_LEVEL, GENTLE_GRADIENT, STRONG_GRADIENT = 1.5, 3, 60
# Over 0.1 of a photo is gently shaded, unless it is all texture, with a detail energy over 0.35.
LEAST_SHADING, TEXTURE_ENERGY = 0.05, 0.3

HASH_BYTES, HASH_FREQUENCIES = 32, 16
LEAST_MEDIAN_COEFFICIENT = 0.02
# Below 1, so that the few large coefficients that similar images share do not decide every bit.
COEFFICIENT_POWER = 0.7
_SIGNS = np.unpackbits(np.frombuffer(bytes.fromhex("243f6a8885a308d3"), np.uint8)) * 2.0 - 1
_PROJECTION = _SIGNS[:, None] * reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6)
# The bits of a perceptual hash that are inverted by no flip, by either flip, and by both flips.
_FLIPPED_QUARTERS = np.array([[0, 0, 0, 0], [1, 0, 1, 0], [1, 1, 0, 0], [0, 1, 1, 0]], np.uint8)
FLIP_MASKS = 255 * _FLIPPED_QUARTERS.repeat(HASH_BYTES // 4, axis=1)


@dataclass(frozen=True, eq=False)
class Signature:
    """A 4 KB greyscale thumbnail of an image and a few statistics, to find near duplicates."""

    size: Size
    levels: tuple[float, float]
    """The intensities in the original image, on an 8-bit scale, of the thumbnail's 0 and 255."""
    clipped: float
    """The fraction of the image that is overexposed in some channel."""
    thumbnail: Array
    """The image as 64 x 64 uint8 grey, whatever its aspect ratio, contrast-stretched to 0..255."""

    @classmethod
    def of(cls, image: Array) -> Signature:
        """Summarise an 8-bit or 16-bit (H, W, C) image. Only its first 3 channels are used."""
        size, white = (image.shape[0], image.shape[1]), 256**image.itemsize - 1
        colour = image if image.shape[2] == 4 else image[..., :3]  # OpenCV skips a fourth channel.
        gray = image[..., 0] if image.shape[2] < 3 else cv2.cvtColor(colour, cv2.COLOR_RGB2GRAY)
        gray = _downsized(gray, WORKING_SIDE).astype(np.float32) * (255 / white)
        darkest, brightest = cv2.minMaxLoc(gray)[:2]
        if darkest == brightest:
            return cls(size, (darkest, darkest), 0, np.zeros((SIDE, SIDE), np.uint8))
        # Area averaging alone leaves aliasing, which differs between an image and a crop of it.
        down, across = (ANTIALIASING * max(length / SIDE - 1, 1e-3) for length in gray.shape)
        smooth = cv2.GaussianBlur(gray, (0, 0), across, sigmaY=down, borderType=cv2.BORDER_REFLECT)
        square = cv2.resize(_downsized(smooth, SIDE), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
        low, high = cv2.minMaxLoc(square)[:2]
        thumbnail = np.rint((square - low) * (255 / max(high - low, 1e-6))).astype(np.uint8)
        grid = image[:: size[0] // SIDE + 1, :: size[1] // SIDE + 1, :3]
        clipped = reduce(np.maximum, grid.transpose(2, 0, 1)) > CLIPPED_LEVEL * white
        return cls(size, (low, high), np.count_nonzero(clipped) / clipped.size, thumbnail)

    def to_bytes(self) -> bytes:
        return HEADER.pack(*self.size, *self.levels, self.clipped) + self.thumbnail.tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> Signature:
        height, width, low, high, clipped = HEADER.unpack_from(data)
        thumbnail = np.ndarray((SIDE, SIDE), np.uint8, data, HEADER.size)
        return cls((height, width), (low, high), clipped, thumbnail)

    @property
    def blank(self) -> bool:
        return self.levels[0] == self.levels[1]

    def perceptual_hash(self) -> bytes:
        """Return 256 bits that change little when the image is resized, recompressed or darkened.

        Each bit is the sign of a fixed mixture of low DCT coefficients of the thumbnail's detail.
        The hash is all zeros for an image so plain that its bits would not identify it.
        """
        fine = detail(self.thumbnail, 1.2, 1.0)
        # Row and column 0 are left out: borders and horizons make them similar in many images.
        coefficients = cv2.dct(fine)[1 : HASH_FREQUENCIES + 1, 1 : HASH_FREQUENCIES + 1]
        magnitudes = np.abs(coefficients)
        ordered, half = np.sort(magnitudes, axis=None), magnitudes.size // 2
        faint = (ordered[half - 1] + ordered[half]) / 2 < LEAST_MEDIAN_COEFFICIENT
        if faint or is_flat_drawing(self.thumbnail, np.square(fine).mean()):
            return bytes(HASH_BYTES)
        scaled = np.sign(coefficients) * magnitudes**COEFFICIENT_POWER
        # A flip negates the coefficients of odd rows or columns. Mixing each of the four
        # combinations separately makes a flip invert whole quarters of the hash.
        quarters = scaled.reshape(-1, 2, HASH_FREQUENCIES // 2, 2).transpose(1, 3, 0, 2)
        return np.packbits(quarters.reshape(4, -1) @ _PROJECTION > 0).tobytes()


def blurred(plane: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(plane, (0, 0), sigma, borderType=cv2.BORDER_REFLECT)


def dilated(plane: Array, window: int) -> Array:
    return cv2.dilate(plane, np.ones((window, window), np.uint8))


def detail(thumbnail: Array, sigma: float = 0.8, noise: float = NOISE_LEVEL) -> Array:
    """Return a thumbnail's fine detail: its difference of Gaussians, divided by local contrast.

    The division makes texture count as much as outlines, which unrelated images can share. It also
    makes the result nearly independent of brightness and gamma.
    """
    plane = thumbnail.astype(np.float32)
    band = blurred(plane, sigma) - blurred(plane, 2 * sigma)
    return band / np.sqrt(blurred(band * band, 2.5 * sigma) + noise**2)


def local_range(plane: Array, sigma: float = 0.8) -> Array:
    """Return the morphological gradient: the range of intensities around each pixel."""
    smooth = blurred(plane.astype(np.float32), sigma)
    return cv2.morphologyEx(smooth, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))


def is_flat_drawing(plane: Array, detail_energy: float, sigma: float = 0.8) -> bool:
    """Whether a thumbnail shows only a few outlines, with neither texture nor shading."""
    if detail_energy >= TEXTURE_ENERGY:
        return False
    ranges = local_range(plane, sigma)
    shading = (ranges > GENTLE_GRADIENT) & (dilated(ranges, 5) < STRONG_GRADIENT)
    return bool(np.count_nonzero(shading) / shading.size < LEAST_SHADING)


def _downsized(gray: Array, side: int) -> Array:
    size = min(gray.shape[1], side), min(gray.shape[0], side)
    return cv2.resize(gray, size, interpolation=cv2.INTER_AREA)
