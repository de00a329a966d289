"""What is kept of an image in order to compare it with others."""

from __future__ import annotations

import struct
from dataclasses import dataclass

import numpy as np

from seglab.core.sample import Array, Size
from seglab.duplicates.keypoints import KEYPOINT, find_keypoints
from seglab.duplicates.perceptual_hash import imprint_of
from seglab.duplicates.thumbnails import SIDE, clipped_share, squared, stretched, working_copy

HEADER = struct.Struct("<IIfff")


@dataclass(frozen=True, eq=False)
class Signature:
    """A grey thumbnail and some keypoints: 6 KB at most."""

    size: Size
    levels: tuple[float, float]
    """The brightness, on the scale of 8 bits, that 0 and 255 in the thumbnail stand for."""
    clipped: float
    """The share of the image that is overexposed in some colour."""
    thumbnail: Array
    keypoints: Array

    @classmethod
    def of(cls, image: Array) -> Signature:
        """From (H, W, C) of 8 or 16 bits. Channels after the third are not looked at."""
        size = image.shape[0], image.shape[1]
        grey = working_copy(image)
        if grey.min() == grey.max():
            level = float(grey[0, 0])
            return cls(
                size, (level, level), 0, np.zeros((SIDE, SIDE), np.uint8), np.zeros(0, KEYPOINT)
            )
        small = squared(grey, SIDE)
        levels = float(small.min()), float(small.max())
        return cls(size, levels, clipped_share(image), stretched(small), find_keypoints(grey))

    def to_bytes(self) -> bytes:
        header = HEADER.pack(*self.size, *self.levels, self.clipped)
        return header + self.thumbnail.tobytes() + self.keypoints.tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> Signature:
        height, width, low, high, clipped = HEADER.unpack_from(data)
        thumbnail = np.frombuffer(data, np.uint8, SIDE * SIDE, HEADER.size).reshape(SIDE, SIDE)
        keypoints = np.frombuffer(data, KEYPOINT, offset=HEADER.size + SIDE * SIDE)
        return cls((height, width), (low, high), clipped, thumbnail, keypoints)

    @property
    def blank(self) -> bool:
        """Whether the image is of one flat colour."""
        return self.levels[0] == self.levels[1]

    def imprint(self) -> bytes:
        """A perceptual hash for `nearest_imprints`; all zeros if the image is too plain."""
        return imprint_of(self.thumbnail)
