"""Find pictures that two splits share, as exact copies or saved again at another size or quality.

A small signature proposes a few candidates for each picture, and only those are compared in
full. The comparison looks at the largest local difference, so frames of a video, in which
something has moved, do not pass for copies.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import cv2
import numpy as np

from seglab.sample import Array

OUTLINE_SIDE = 4
OUTLINE_RADIUS = 0.06
CANDIDATES = 3
COMPARED_SIDE = 256
ASPECT_TOLERANCE = 0.03
# In units of the picture's contrast. Copies at JPEG quality 60 or half the size stay under 0.3;
# neighbouring CamVid frames, 1/15 s apart, are over 1.1.
LARGEST_DIFFERENCE = 0.3


class Signature(NamedTuple):
    """What is kept of each picture: a hash of its pixels, and its coarse layout of brightness."""

    digest: bytes
    outline: Array

    @classmethod
    def of(cls, image: Array) -> Signature:
        hashed = hashlib.sha256(repr(image.shape).encode())
        hashed.update(np.ascontiguousarray(image).data)
        outline = _grey(image, OUTLINE_SIDE, OUTLINE_SIDE).ravel()
        outline -= outline.mean()
        contrast = np.linalg.norm(outline)
        blank = contrast < 1e-3
        return cls(hashed.digest()[:16], np.zeros_like(outline) if blank else outline / contrast)

    @property
    def blank(self) -> bool:
        return not self.outline.any()


class Candidate(NamedTuple):
    """A held-out picture, and the pictures of the other split that may be the same."""

    sample: int
    others: list[int]
    identical: bool


def find_candidates(
    held_out: Mapping[int, Signature], seen: Mapping[int, Signature]
) -> Iterator[Candidate]:
    """Match signatures in n log n time. Matches that are not identical need `same_picture`."""
    from scipy.spatial import KDTree

    index_of = {signature.digest: index for index, signature in seen.items()}
    distinct = [index for index in index_of.values() if not seen[index].blank]
    tree = KDTree(np.reshape([seen[index].outline for index in distinct], (-1, OUTLINE_SIDE**2)))
    for index, signature in held_out.items():
        if signature.digest in index_of:
            yield Candidate(index, [index_of[signature.digest]], identical=True)
            continue
        _, rows = tree.query(signature.outline, CANDIDATES, distance_upper_bound=OUTLINE_RADIUS)
        if near := [distinct[row] for row in rows if row < len(distinct)]:
            yield Candidate(index, near, identical=False)


def same_picture(first: Array, second: Array) -> bool:
    """Whether two images differ by no more than resizing and compression explain."""
    aspects = [image.shape[0] / image.shape[1] for image in (first, second)]
    if abs(aspects[0] / aspects[1] - 1) > ASPECT_TOLERANCE:
        return False
    size = min(first.shape[:2], second.shape[:2])
    scale = min(0.5, COMPARED_SIDE / max(size))
    height, width = (max(1, round(side * scale)) for side in size)
    one, other = (cv2.GaussianBlur(_grey(i, height, width), (3, 3), 0) for i in (first, second))
    return bool(np.abs(one - other).max() < LARGEST_DIFFERENCE * one.std())


def _grey(image: Array, height: int, width: int) -> Array:
    planes = [image[..., channel].astype(np.float32) for channel in range(min(3, image.shape[2]))]
    small = [cv2.resize(plane, (width, height), interpolation=cv2.INTER_AREA) for plane in planes]
    return np.mean(small, axis=0)
