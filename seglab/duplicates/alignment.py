"""Finds how one thumbnail lies over another. A warp maps pixels of the first to the second."""

from __future__ import annotations

import cv2
import numpy as np

from seglab.core.sample import Array
from seglab.duplicates.keypoints import thumbnail_places
from seglab.duplicates.poses import MATRICES, implied_poses, similarities
from seglab.duplicates.signature import Signature
from seglab.duplicates.thumbnails import SIDE, correlation, detail, greatest

CENTRE = np.full(2, (SIDE - 1) / 2, np.float32)
CORNERS = np.array([[0, SIDE, 0, SIDE], [0, 0, SIDE, SIDE], [1, 1, 1, 1]])
# Before refining, which is slow. Unrelated photos are under 0.3.
PROMISING = 0.4
FEW_KEYPOINTS = 24
COARSE = 3.0
FEWEST_MATCHES = 3
MATCH_RADIUS = 1.5
# Cropping a fifth from both ends magnifies 1.67 times, and moves the centre by at most a sixth.
MOST_ZOOM = 1.8
MOST_SHEAR = 0.6
MOST_SHIFT = 0.3 * SIDE
# Filters see something else near the edge of a crop than they do there in the whole image.
MARGIN = 3
LEAST_ROTATION = 0.01
BLACK = 3
REFINEMENT = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 1e-3)

_INNER = np.pad(np.ones((SIDE - 2 * MARGIN,) * 2, np.uint8), MARGIN)


def align(first: Signature, second: Signature, pose: int) -> Array | None:
    """The crop and slight rotation under which the images agree best; None if they hardly do."""
    starts = [plain_warp(pose)]
    if (guess := keypoint_warp(first.keypoints, second.keypoints, pose)) is not None:
        starts.append(guess)
    if min(len(first.keypoints), len(second.keypoints)) < FEW_KEYPOINTS:
        # Such an image is smooth, so its coarse detail leads to the crop from far away.
        coarse = [detail(image.thumbnail, COARSE) for image in (first, second)]
        if (guess := refined(coarse[0], coarse[1], starts[-1])) is not None:
            starts.append(guess)
    one, other = detail(first.thumbnail, 1.0), detail(second.thumbnail, 1.0)
    scores = [agreement_under(start, one, other) for start in starts]
    if max(scores) < PROMISING:
        return None
    warp = refined(one, other, starts[scores.index(max(scores))])
    if warp is not None and is_rotated(warp):
        warp = refined(
            one * ~near_black(first.thumbnail), other * ~near_black(second.thumbnail), warp
        )
    return warp if warp is not None and is_crop(warp, pose) else None


def is_rotated(warp: Array) -> bool:
    """Whether by other than quarter turns, which leaves black corners in a copy."""
    return bool(np.abs(warp[:, :2]).min(axis=1).max() > LEAST_ROTATION)


def near_black(plane: Array) -> Array:
    """The pixels whose detail a black corner may have changed."""
    return greatest((plane < BLACK).astype(np.uint8), 2 * MARGIN + 1).astype(bool)


def agreement_under(warp: Array, first: Array, second: Array) -> float:
    """The correlation of two planes of detail, where they overlap."""
    shared = overlap(warp)
    return correlation(first[shared], laid_over(second, warp, cv2.INTER_LINEAR)[shared])


def displacement(warp: Array, pose: int) -> float:
    """The farthest that the warp moves a corner from where the pose alone puts it."""
    return float(np.abs((warp - plain_warp(pose)) @ CORNERS).max())


def plain_warp(pose: int) -> Array:
    """The warp of a copy that was not cropped."""
    linear = MATRICES[pose].T
    return np.column_stack([linear, CENTRE - linear @ CENTRE])


def keypoint_warp(first: Array, second: Array, pose: int) -> Array | None:
    """The warp on which most matching keypoints agree, if a crop could explain it."""
    descriptors = [points["descriptor"].astype(np.float32) for points in (first, second)]
    one, other = (d / (np.linalg.norm(d, axis=1, keepdims=True) + 1e-6) for d in descriptors)
    partners = second[similarities(one, other).argmax(axis=1)]
    fitting = implied_poses(first, partners) == pose
    if fitting.sum() < FEWEST_MATCHES:
        return None
    places = thumbnail_places(first[fitting]), thumbnail_places(partners[fitting])
    warp, _ = cv2.estimateAffine2D(
        *places, ransacReprojThreshold=MATCH_RADIUS, maxIters=100, refineIters=2
    )
    return warp.astype(np.float32) if warp is not None and is_crop(warp, pose) else None


def refined(first: Array, second: Array, warp: Array) -> Array | None:
    """The nearby warp under which two planes agree best."""
    try:
        return cv2.findTransformECC(
            first, second, warp.copy(), cv2.MOTION_AFFINE, REFINEMENT, _INNER, 1
        )[1]
    except cv2.error:  # How OpenCV says that they do not agree at all.
        return None


def is_crop(warp: Array, pose: int) -> bool:
    """Whether cropping and a slight rotation explain what the pose does not."""
    if not np.isfinite(warp).all():  # From keypoints that lie on one line.
        return False
    (wide, right), (down, tall) = (MATRICES[pose] @ warp[:, :2]).tolist()
    return (
        1 / MOST_ZOOM < min(wide, tall) <= max(wide, tall) < MOST_ZOOM
        and max(abs(right), abs(down)) < MOST_SHEAR
        and np.abs(warp[:, :2] @ CENTRE + warp[:, 2] - CENTRE).max() < MOST_SHIFT
    )


def laid_over(plane: Array, warp: Array, method: int = cv2.INTER_CUBIC) -> Array:
    """A plane of the second image, as it lies over the first."""
    flags = method | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(plane, warp, (SIDE, SIDE), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def overlap(warp: Array) -> Array:
    """The pixels of the first thumbnail that are well inside both."""
    return (laid_over(_INNER, warp, cv2.INTER_NEAREST) & _INNER).astype(bool)
