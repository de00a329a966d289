"""The eight ways to mirror and quarter-turn a square.

Pose `4 * mirrored + quarters` mirrors left to right or not, and then turns clockwise.
"""

from __future__ import annotations

import numpy as np

from seglab.core.sample import Array
from seglab.duplicates.keypoints import EVEN

POSES = 8
NO_POSE = -1
# In 256ths of a turn and of the side. An uneven crop and a rotation of 15 degrees stay within.
MOST_TURN = 22
MOST_SHIFT = 72

_QUARTERS = [np.linalg.matrix_power([[0, -1], [1, 0]], quarters) for quarters in range(4)]
MATRICES = np.array([turn * [side, 1] for side in (1, -1) for turn in _QUARTERS], np.float32)
"""For each pose, what it does to an (x, y) that is measured from the centre."""


def similarities(first: Array, second: Array) -> Array:
    """Between all rows of two lists of descriptors, mirrored or not, whichever is greater."""
    result = first[:, EVEN:] @ second[:, EVEN:].T
    np.abs(result, out=result)
    result += first[:, :EVEN] @ second[:, :EVEN].T
    return result


def implied_poses(first: Array, second: Array) -> Array:
    """For pairs of keypoints, the pose that brings the second near the first, or `NO_POSE`."""
    odd = [points["descriptor"][:, EVEN:].astype(np.float32) for points in (first, second)]
    mirrored = np.einsum("ij,ij->i", *odd) < 0
    angle = second["angle"].astype(np.int32)
    turn = (first["angle"] - np.where(mirrored, 128 - angle, angle) + 32) % 256
    poses = 4 * mirrored + turn // 64
    moved = np.einsum("nij,nj->ni", MATRICES[poses], second["place"] - 127.5)
    shift = np.abs(first["place"] - 127.5 - moved).max(axis=1)
    return np.where((np.abs(turn % 64 - 32) <= MOST_TURN) & (shift <= MOST_SHIFT), poses, NO_POSE)
