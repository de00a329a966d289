"""Detects keypoints in thumbnails, to match near duplicates that are cropped, rotated or flipped.

Keypoints are the peaks of the determinant of the Hessian on a small image pyramid. A descriptor
holds the low DCT coefficients of the patch around a peak, after the patch has been rotated and
flipped into a canonical orientation. Every operation works on a whole batch of thumbnails.

A pose is one of the eight symmetries of a square. Pose `4 * flipped + n` is an optional horizontal
flip, followed by `n` clockwise 90-degree rotations.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from seglab.core.parallel import parallel_map
from seglab.core.sample import Array
from seglab.duplicates.signature import NOISE_LEVEL, SIDE, Signature, blurred, dilated

Pyramid = Mapping[int, int]
"""Maps the side of each level of an image pyramid, in pixels, to its number of keypoints."""
COARSE_PYRAMID = {40: 16, 32: 14, 25: 10, 20: 8}
FINE_PYRAMID = {64: 40, 52: 36, 42: 28, 34: 20, 27: 12}
THREAD_BATCH_SIZE, LARGEST_SERIAL_PRODUCT = 125, 250_000
SIGMA, PATCH_SIDE, PATCH_SPACING, DESCRIPTOR_LENGTH = 1.1, 6, 1.55, 24
KEYPOINT = np.dtype(
    [("xy", "u1", 2), ("angle", "u1"), ("flipped", "?"), ("descriptor", "i1", DESCRIPTOR_LENGTH)]
)
"""One keypoint. `xy` is in 256ths of the thumbnail's side, and `angle` in 256ths of a full turn."""
BLACK, DARK_CORNER = 3, 32

POSES = 8
# How far matching keypoints may differ, in the units of `KEYPOINT`. The limits allow for an uneven
# crop and a rotation of 15 degrees.
MOST_ROTATION, MOST_SHIFT = 22, 72
_ROTATIONS = [np.linalg.matrix_power([[0, -1], [1, 0]], n) for n in range(4)]
POSE_MATRICES = np.array([r * [sign, 1] for sign in (1, -1) for r in _ROTATIONS], np.float32)
"""The 2 x 2 matrix of each flip and 90-degree rotation, for (x, y) offsets from the centre."""

_FREQUENCIES: Array = np.array(
    sorted(np.ndindex(PATCH_SIDE, PATCH_SIDE), key=lambda xy: np.dot(xy, xy))[:DESCRIPTOR_LENGTH]
)
_GRID = np.indices((PATCH_SIDE, PATCH_SIDE), np.float32).reshape(2, -1)[::-1] - (PATCH_SIDE - 1) / 2
_NARROW, _WIDE = (np.exp(-0.5 * np.square(_GRID / (s * PATCH_SIDE)).sum(0)) for s in (0.3, 0.45))
"""Gaussian windows over a patch: one for its orientation, and one for its descriptor."""
_WAVES = np.cos(np.pi * _FREQUENCIES[..., None] * (_GRID / PATCH_SIDE + 0.5)).prod(axis=1)


def find_keypoints(signatures: Sequence[Signature], pyramid: Pyramid) -> list[Array]:
    """Detect keypoints in each image's thumbnail. Return one structured array for each image."""
    thumbnails = np.array([signature.thumbnail for signature in signatures])
    starts = range(0, len(signatures), THREAD_BATCH_SIZE)
    batches = [thumbnails[start : start + THREAD_BATCH_SIZE] for start in starts]
    found = parallel_map(lambda batch: _batch_keypoints(batch, pyramid), batches)
    return [points for batch in found for points in batch]


def implied_poses(first: Array, second: Array) -> Array:
    """Return the pose that maps each keypoint of `second` near its match in `first`, or -1."""
    flipped, angle = first["flipped"] != second["flipped"], second["angle"].astype(np.int32)
    rotation = (first["angle"] - np.where(flipped, 128 - angle, angle) + 32) % 256
    poses = 4 * flipped + rotation // 64
    moved = np.einsum("nij,nj->ni", POSE_MATRICES[poses], second["xy"] - np.float32(127.5))
    shift = np.maximum(*np.abs(first["xy"] - np.float32(127.5) - moved).T)
    plausible = (np.abs(rotation % 64 - 32) <= MOST_ROTATION) & (shift <= MOST_SHIFT)
    return np.where(plausible, poses, -1)


def near_black(plane: Array, window: int) -> Array:
    """Return a boolean mask of the black pixels, dilated by a square of side `window`."""
    return dilated((plane < BLACK).astype(np.uint8), window).astype(bool)


def inpainted(plane: Array, known: Array, sigma: float) -> Array:
    """Fill the pixels outside the mask `known` with a weighted mean of the known pixels nearby."""
    weights = blurred(known.astype(np.float32), sigma)
    return np.where(known, plane, blurred(plane * known, sigma) / (weights + 1e-6))


def unit_vectors(rows: Array) -> Array:
    rows = rows.astype(np.float32)
    return rows / np.sqrt(np.einsum("ij,ij->i", rows, rows) + 1e-6)[:, None]


def serial_matmul(left: Array, right: Array) -> Array:
    """Return `left @ right`, computed in blocks so small that BLAS starts no threads.

    BLAS threads wait by spinning. On busy cores they multiply the CPU time of a search by ten.
    """
    block = max(min(LARGEST_SERIAL_PRODUCT // right.size, len(left)), 1)
    padded = np.zeros((-(-len(left) // block) * block, left.shape[1]), np.float32)
    padded[: len(left)] = left
    product = padded.reshape(-1, block, left.shape[1]) @ right.astype(np.float32, order="C")
    return product.reshape(-1, right.shape[1])[: len(left)]


def _batch_keypoints(thumbnails: Array, pyramid: Pyramid) -> list[Array]:
    planes = thumbnails.astype(np.float32)
    # Rotation leaves black corners, whose edges would be the strongest features of the copy.
    for n in np.flatnonzero(thumbnails[:, :: SIDE - 1, :: SIDE - 1].max(axis=(1, 2)) < DARK_CORNER):
        planes[n] = inpainted(planes[n], ~near_black(planes[n], 5), 3)
    levels = [_level_keypoints(planes, side, count) for side, count in pyramid.items()]
    owners, points = (np.concatenate(column) for column in zip(*levels, strict=True))
    ends = np.bincount(owners, minlength=len(planes)).cumsum()
    return np.split(points.take(np.argsort(owners, kind="stable")), ends[:-1])


def _level_keypoints(planes: Array, side: int, count: int) -> tuple[Array, Array]:
    """Find up to `count` keypoints per image at size `side`. Return (image indices, keypoints)."""
    smooth = _resampled(planes, side, SIGMA)
    band = smooth - _resampled(smooth, side, 3**0.5 * SIGMA)
    contrast = np.sqrt(_resampled(band * band, side, 2.5 * SIGMA) + NOISE_LEVEL**2)
    # OpenCV filters the whole batch as one tall image. Peaks at the seams get no weight.
    tall = smooth.reshape(-1, side)
    xx, yy, xy = (cv2.Sobel(tall, -1, *order, ksize=1) for order in ((2, 0), (0, 2), (1, 1)))
    response = np.sqrt(np.abs(xx * yy - xy * xy / 16)) / contrast.reshape(-1, side)
    owners, x, y = _strongest_peaks(response, count)
    normalised = (band / contrast).reshape(-1, side)

    def patches(cos: Array, sin: Array) -> Array:
        grid = np.vstack([_GRID * PATCH_SPACING, np.ones(PATCH_SIDE**2)])
        across = serial_matmul(np.column_stack([cos, -sin, x]), grid).clip(0, side - 1)
        down = serial_matmul(np.column_stack([sin, cos, y]), grid).clip(0, side - 1)
        down += (owners * side).astype(np.float32)[:, None]
        return cv2.remap(normalised, across, down, cv2.INTER_LINEAR)

    points = np.zeros(len(owners), KEYPOINT)
    if not len(points):
        return owners, points
    gradient = serial_matmul(patches(np.ones_like(x), np.zeros_like(x)), (_GRID * _NARROW).T)
    angles = np.arctan2(gradient[:, 1], gradient[:, 0])
    basis = (unit_vectors(_WAVES) * _WIDE).T
    descriptors = serial_matmul(patches(np.cos(angles), np.sin(angles)), basis)
    # Flipping the rotated patch vertically negates its odd vertical frequencies.
    points["flipped"] = descriptors[:, _FREQUENCIES.tolist().index([1, 1])] < 0
    descriptors[points["flipped"]] *= 1 - 2 * (_FREQUENCIES[:, 1] % 2)
    points["descriptor"] = np.rint(127 * unit_vectors(descriptors))
    points["angle"] = np.rint(angles * (128 / np.pi)) % 256
    points["xy"] = (np.column_stack([x, y]) + 0.5) * (256 / side)
    return owners, points


def _strongest_peaks(response: Array, count: int) -> tuple[Array, Array, Array]:
    """Return (image index, x, y) arrays for the `count` strongest local maxima of each image."""
    side = response.shape[1]
    # Peaks near the centre are preferred, because a crop keeps them.
    margin = np.minimum(np.arange(side), np.arange(side)[::-1])
    weight = np.where(margin < 2, 0, np.minimum(margin / side, 0.25))
    weights = np.minimum.outer(weight, weight).ravel()
    is_peak = (response >= dilated(response, 3)) & (response > 0.005)
    peaks, values = np.flatnonzero(is_peak.reshape(-1, side**2) & (weights > 0)), response.ravel()
    owners, pixels = np.divmod(peaks, side**2)
    order = np.argsort(owners + 1 / (1 + values[peaks] * weights[pixels]), kind="stable")
    best = order[np.arange(len(order)) - np.searchsorted(owners, owners) < count]
    peaks, (y, x) = peaks[best], np.divmod(pixels[best], side)

    def subpixel(position: Array, stride: int) -> Array:
        before, after = values[peaks - stride], values[peaks + stride]
        curvature = (before - values[peaks]) + (after - values[peaks]) - 1e-6
        return (position + (before - after) / (2 * curvature)).astype(np.float32)

    return owners[best], subpixel(x, 1), subpixel(y, side)


def _resampled(planes: Array, side: int, sigma: float) -> Array:
    """Resize a batch of square images to `side`, with a Gaussian blur of `sigma` output pixels."""
    source = planes.shape[1]
    offsets = np.arange(side)[:, None] + 0.5 - (np.arange(source) + 0.5) * side / source
    # Rounding removes the subnormal weights, which are very slow to multiply.
    weights = np.exp(-0.5 * (offsets / sigma) ** 2).round(6).astype(np.float32)
    weights /= weights.sum(axis=1, keepdims=True)
    return weights @ planes @ weights.T.copy()
