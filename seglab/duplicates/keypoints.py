"""An image's most striking spots, each described so that a copy's can be recognised."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np

from seglab.core.sample import Array
from seglab.duplicates.thumbnails import SIDE, squared, stretched

SEARCHED_SIDE = 96
MOST_KEYPOINTS = 48
CELL, CROWDING = SEARCHED_SIDE // 4, 0.6
# Mirroring an image keeps the first `EVEN` numbers of a descriptor, and negates the others.
EVEN, LENGTH = 18, 36
# Places and angles are in 256ths of the side and of a turn.
KEYPOINT = np.dtype([("place", "u1", 2), ("angle", "u1"), ("descriptor", "i1", LENGTH)])
DESCRIPTOR_GAIN = 250


def find_keypoints(grey: Array) -> Array:
    """Up to `MOST_KEYPOINTS` records of `KEYPOINT`."""
    image = stretched(squared(grey, SEARCHED_SIDE))
    sift = cv2.SIFT.create(contrastThreshold=0.004, edgeThreshold=12)
    chosen = _choose(sift.detect(image))
    if not chosen:
        return np.zeros(0, KEYPOINT)
    points, histograms = sift.compute(image, chosen)
    roots = np.sqrt(histograms / np.maximum(histograms.sum(axis=1, keepdims=True), 1))
    found = np.zeros(len(points), KEYPOINT)
    # OpenCV reports places a quarter of a pixel too far right and down.
    places = (np.array([point.pt for point in points]) + 0.25) / SEARCHED_SIDE
    found["place"] = np.clip(places * 256, 0, 255)
    found["angle"] = [round(point.angle / 360 * 256) % 256 for point in points]
    found["descriptor"] = np.clip(np.rint(roots @ _waves() * DESCRIPTOR_GAIN), -127, 127)
    return found


def thumbnail_places(keypoints: Array) -> Array:
    """(x, y) in pixels of the thumbnail."""
    return (keypoints["place"].astype(np.float32) + 0.5) * (SIDE / 256) - 0.5


def _choose(points: Sequence[cv2.KeyPoint]) -> list[cv2.KeyPoint]:
    """The worthiest, spread over the image so that a bold watermark does not take them all."""
    rivals: Counter[tuple[float, float]] = Counter()
    scored = []
    for point in sorted(points, key=lambda point: (-_worth(point), *point.pt, point.angle)):
        cell = point.pt[0] // CELL, point.pt[1] // CELL
        scored.append((_worth(point) * CROWDING ** rivals[cell], point))
        rivals[cell] += 1
    return [point for _, point in sorted(scored, key=lambda pair: -pair[0])[:MOST_KEYPOINTS]]


def _worth(point: cv2.KeyPoint) -> float:
    """Strong and large spots outlast compression, and central ones outlast a crop."""
    margin = min(*point.pt, *(SEARCHED_SIDE - along for along in point.pt)) / SEARCHED_SIDE
    return point.response * point.size * min(margin, 0.25)


@cache
def _waves() -> Array:
    """The slowest waves over SIFT's 4 x 4 cells and 8 directions, (128, `LENGTH`), even first."""
    cells = np.cos(np.outer(np.arange(4), np.arange(4) + 0.5) * np.pi / 4)
    turn = np.arange(8) * np.pi / 4
    ranked: tuple[list[tuple[float, Array]], ...] = ([], [])
    for down, across, harmonic, sine in np.ndindex(4, 4, 3, 2):
        if harmonic == 0 and (sine or down == across == 0):
            continue
        directions = (np.sin if sine else np.cos)(harmonic * turn)
        wave = np.einsum("i,j,k->ijk", cells[down], cells[across], directions).ravel()
        speed = down**2 + across**2 + (3, 0, 2)[harmonic]
        ranked[(down + sine) % 2].append((speed, wave / np.linalg.norm(wave)))
    even, odd = ([wave for _, wave in sorted(half, key=lambda w: w[0])] for half in ranked)
    return np.array(even[:EVEN] + odd[: LENGTH - EVEN], np.float32).T
