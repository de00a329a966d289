"""Measures how close two images are to being near duplicates, by aligning their thumbnails.

A warp is a 2 x 3 affine matrix that maps pixels of the first thumbnail to pixels of the second.
"""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np

from seglab.core.sample import Array
from seglab.duplicates import keypoints
from seglab.duplicates.keypoints import POSE_MATRICES, inpainted
from seglab.duplicates.signature import (
    SIDE,
    Signature,
    blurred,
    detail,
    dilated,
    is_flat_drawing,
    local_range,
)

CENTRE = np.full(2, (SIDE - 1) / 2, np.float32)
IDENTITY = np.eye(3, dtype=np.float32)
CORNERS = np.array([[0, SIDE, 0, SIDE], [0, 0, SIDE, SIDE], [1, 1, 1, 1]])
# Filters give other values at the edge of a crop than at the same place in the whole image.
MARGIN = 3
INTERIOR = np.pad(np.ones((SIDE - 2 * MARGIN,) * 2, np.uint8), MARGIN)
FEWEST_MATCHES, MATCH_RADIUS = 3, 1.5
# A warp is refined only if it gives at least this correlation. Unrelated photos stay under 0.3.
LEAST_INITIAL_CORRELATION = 0.4
ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 1e-3)
# Cropping a fifth from both ends magnifies 1.67 times, and moves the centre by at most a sixth.
MOST_ZOOM, MOST_SHEAR, MOST_SHIFT, LEAST_OVERLAP = 1.8, 0.6, 0.3 * SIDE, 0.2
TONE_CURVE_KNOTS = np.arange(0, 256, 32, dtype=np.float32)
# Both are in the thumbnail's grey levels, 0..255.
LEAST_TEXTURE, CONTRAST_FLOOR = 0.15, 20
TEXTURE_PERCENTILE, FEWEST_TEXTURE_PIXELS = 40, 80

# Each triple holds the least `correlation`, `texture_correlation` and `evidence` of a copy.
# Nearly all copies of photos have a correlation over 0.97. Drawn shapes of one kind reach 0.96.
CLOSE = (0.97, 0.6, 0.13)
# Compression, overexposure and a small size destroy detail. Such pairs have lower thresholds, and
# the lowest if the warp moves no corner by `MOST_UNCROPPED_SHIFT` pixels or more.
DEGRADED, UNCROPPED = (0.8, 0.45, 0.2), (0.62, 0.35, 0.2)
MOST_UNCROPPED_SHIFT, SMALL_SIDE, OVEREXPOSED = 2.2, 128, 0.05
# Most copies have a `Match.distance` under 0.06. Different solar cells are further apart.
CERTAIN_DISTANCE, LEAST_SIMILAR_CORRELATION = 0.06, 0.55
# Degrading an image does not move its outlines. Different images that pass the thresholds above
# have a parallax over 0.17.
RIGID_PARALLAX = 0.14
# A copy's residual is under 0.55, or 0.9 if overexposed. A different object's is usually over 1.
MOST_RESIDUAL, MOST_DEGRADED_RESIDUAL, RESIDUAL_PER_CLIPPED = 0.55, 0.4, 1.5
# Any flat disc or box is a crop of any other, so flat drawings must match without a crop.
MOST_DRAWING_DISPLACEMENT = 0.5
# Neighbouring video frames differ by less than this shift (thumbnail pixels) and brightness change.
FRAME_DISPLACEMENT, FRAME_BRIGHTNESS_CHANGE = 5.0, 0.1
# Compression gives a peak ratio under 4.5. A dot of 8 pixels that moves by 2 in 256 gives over 14.
OBJECT_PEAK_RATIO, OBJECT_RESIDUAL = 6.0, 0.1
# CamVid frames 1/15 s apart correlate to 0.984 at most, with a moving object or parallax over 0.15.
FRAME_CORRELATION, FRAME_PARALLAX = 0.988, 0.12


class Comparison(NamedTuple):
    """Similarity measures for two aligned thumbnails, taken over the region where they overlap."""

    correlation: float
    """The correlation between the two thumbnails' fine detail, as extracted by `detail`."""
    texture_correlation: float
    """The correlation of faint texture only, since different images can share strong edges."""
    evidence: float
    """The area in which the fine detail matches, as a fraction of the thumbnail."""
    residual: float
    """The largest local difference between the thumbnails, relative to the contrast there."""
    peak_ratio: float
    """The largest local difference divided by the 90th percentile of the local differences."""
    parallax: float
    """The fraction of the difference between the thumbnails that local motion would explain."""
    brightness_change: float
    """The mean difference in intensity, relative to the mean intensity."""
    clipped: float
    """The difference between the overexposed fractions of the two images."""
    flat_drawing: bool


class Match(NamedTuple):
    """How much two similar images differ, and whether that is little enough for near duplicates."""

    distance: float
    """The largest local difference, weighted by how poorly the faint textures correlate."""
    plausible: bool
    """Whether the images are near duplicates, unless many other images are about as similar."""
    certain: bool
    """Whether they differ no more than resampling and mild compression explain."""
    same_framing: bool
    """Whether they line up without a flip, a rotation or much of a crop."""


def match_images(
    first: Signature, second: Signature, first_points: Array, second_points: Array, pose: int
) -> Match | None:
    """Align two images by their keypoints and `pose`, and compare them. None if they differ."""
    linear = POSE_MATRICES[pose].T
    uncropped_warp = np.column_stack([linear, CENTRE - linear @ CENTRE])
    guess = _keypoint_warp(first_points, second_points, pose)
    warp = _align(first, second, [uncropped_warp] if guess is None else [uncropped_warp, guess])
    found = compare(first, second, warp) if warp is not None and _is_crop(warp, pose) else None
    if found is None:
        return None
    displacement = float(np.abs((warp - uncropped_warp) @ CORNERS).max())
    same_framing = pose == 0 and displacement < MOST_UNCROPPED_SHIFT
    small = min(*first.size, *second.size) <= SMALL_SIDE
    moved = pose == 0 and displacement <= FRAME_DISPLACEMENT and _has_motion(found, first, second)
    plausible = not moved and _could_be_copy(found, displacement, small)
    if not plausible and found.correlation < LEAST_SIMILAR_CORRELATION:
        return None
    distance = found.residual * max(1 - found.texture_correlation, 0) ** 0.25
    return Match(distance, plausible, plausible and distance < CERTAIN_DISTANCE, same_framing)


def _could_be_copy(found: Comparison, displacement: float, small: bool) -> bool:
    """Whether editing one image could give the other. `displacement` is how far a corner moves."""
    allowance = RESIDUAL_PER_CLIPPED * found.clipped
    if found.residual > MOST_RESIDUAL + allowance:
        return False
    if found.flat_drawing and displacement > MOST_DRAWING_DISPLACEMENT:
        return False
    low_residual = found.residual < MOST_DEGRADED_RESIDUAL + allowance / 2
    rigid = low_residual and found.parallax < RIGID_PARALLAX
    least = DEGRADED if rigid else CLOSE
    if displacement < MOST_UNCROPPED_SHIFT and (rigid or small or found.clipped > OVEREXPOSED):
        least = UNCROPPED
    scores = np.array([found.correlation, found.texture_correlation, found.evidence])
    return bool((scores >= CLOSE).all() or (scores >= least).all())


def compare(first: Signature, second: Signature, warp: Array) -> Comparison | None:
    """Align two thumbnails with `warp` and score their similarity. None if they hardly overlap."""
    if abs(np.linalg.det(warp[:, :2])) < 1:  # Compare at the coarser of the two scales.
        first, second, warp = second, first, cv2.invertAffineTransform(warp)
    one, other, shared = _aligned(first, second, warp)
    if shared.mean() < LEAST_OVERLAP:
        return None
    levels = [np.interp(p[shared], (0, 255), s.levels) for p, s in ((one, first), (other, second))]
    # Clipping and blur cannot be undone, so the better image is fitted to the worse one.
    clipped = first.clipped - second.clipped
    if clipped < 0 if abs(clipped) > 0.02 else min(first.size) > min(second.size):
        one, other = other, one
    fitted = _fit_tone_and_blur(other, one, shared)
    sigma = max(0.8, 0.6 * SIDE / min(*first.size, *second.size))
    details = detail(one, sigma) * shared, detail(fitted, sigma) * shared
    contrast, evidence = local_range(one, sigma), float(np.vdot(*details)) / SIDE**2
    error = blurred((one - fitted) * shared, sigma)
    residuals = (np.abs(error - blurred(error, 2)) / (contrast + CONTRAST_FLOOR))[shared]
    return Comparison(
        correlation=correlation(*details),
        texture_correlation=_texture_correlation(one, other, shared, sigma),
        evidence=evidence,
        residual=float(residuals.max()),
        peak_ratio=float(residuals.max() / (_percentile(residuals, 90) + 0.005)),
        parallax=_parallax(*details),
        brightness_change=float(np.abs(np.subtract(*levels)).mean() / (np.mean(levels) + 1e-6)),
        clipped=float(abs(clipped)),
        flat_drawing=is_flat_drawing(one, evidence, sigma),
    )


def correlation(first: Array, second: Array) -> float:
    """Return the correlation of two arrays that both have a mean of about zero."""
    energy = float(np.vdot(first, first)) * float(np.vdot(second, second))
    return float(np.vdot(first, second)) / max(energy, 1e-12) ** 0.5


def correlation_under(warp: Array, first: Array, second: Array) -> float:
    """Align two high-pass images with the affine `warp`, and correlate them where they overlap."""
    shared = _overlap(warp)
    return correlation(first[shared], warped(second, warp, cv2.INTER_LINEAR)[shared])


def _has_motion(found: Comparison, first: Signature, second: Signature) -> bool:
    """Whether two images have the same lighting but something moved, as between video frames."""
    if found.brightness_change > FRAME_BRIGHTNESS_CHANGE or found.clipped > OVEREXPOSED:
        return False
    if found.peak_ratio > OBJECT_PEAK_RATIO and found.residual > OBJECT_RESIDUAL:
        return True
    has_parallax = found.correlation < FRAME_CORRELATION and found.parallax > FRAME_PARALLAX
    return has_parallax and first.size == second.size


def _keypoint_warp(first: Array, second: Array, pose: int) -> Array | None:
    """Fit an affine crop transform to matching keypoints with RANSAC. Return None if none fits."""
    if min(len(first), len(second)) < FEWEST_MATCHES:
        return None
    similarity = keypoints.serial_matmul(first["descriptor"], second["descriptor"].T)
    partners = second.take(similarity.argmax(axis=1))
    fits = keypoints.implied_poses(first, partners) == pose
    if fits.sum() < FEWEST_MATCHES:
        return None
    one, other = ((p["xy"][fits] + np.float32(0.5)) * (SIDE / 256) - 0.5 for p in (first, partners))
    warp, _ = cv2.estimateAffine2D(
        one, other, ransacReprojThreshold=MATCH_RADIUS, maxIters=100, refineIters=2
    )
    return warp.astype(np.float32) if warp is not None and _is_crop(warp, pose) else None


def _align(first: Signature, second: Signature, starts: list[Array]) -> Array | None:
    """Align two thumbnails by refining the best affine matrix in `starts`. None if that fails."""
    one, other = detail(first.thumbnail, 1.0), detail(second.thumbnail, 1.0)
    scores = [correlation_under(start, one, other) for start in starts]
    if max(scores) < LEAST_INITIAL_CORRELATION:
        return None
    warp = _refined(one, other, starts[scores.index(max(scores))], INTERIOR)
    if warp is None:
        return None
    # A crop changes the scale and the borders of the detail, so extract it again after warping.
    one, other, shared = _aligned(first, second, warp)
    one, other = (detail(inpainted(plane, shared, 2)) for plane in (one, other))
    step = _refined(one, other, IDENTITY[:2], 1 - dilated((~shared).astype(np.uint8), 3))
    return warp if step is None else warp @ np.vstack([step, IDENTITY[2]])


def _aligned(first: Signature, second: Signature, warp: Array) -> tuple[Array, Array, Array]:
    """Return the first thumbnail, the second warped onto it, and a mask of where they overlap."""
    one = first.thumbnail.astype(np.float32)
    other, shared = warped(second.thumbnail.astype(np.float32), warp), _overlap(warp)
    is_tilted = np.abs(warp[:, :2]).min(axis=1).max() > 0.01
    if is_tilted:  # The edges of a copy's black corners must not count as detail.
        shared &= ~keypoints.near_black(np.minimum(one, other), 2 * MARGIN + 1)
        one, other = inpainted(one, shared, 2), inpainted(other, shared, 2)
    return one, other, shared


def _refined(first: Array, second: Array, warp: Array, mask: Array) -> Array | None:
    """Refine the affine `warp` to maximise the correlation of two images. None if that fails."""
    options = cv2.MOTION_AFFINE, ECC_CRITERIA, mask, 1
    try:
        return cv2.findTransformECC(first, second, warp.copy(), *options)[1]
    except cv2.error:  # OpenCV raises an error when the planes are uncorrelated.
        return None


def _is_crop(warp: Array, pose: int) -> bool:
    """Whether an affine transform is a plausible crop, apart from the flip and rotation `pose`."""
    if not np.isfinite(warp).all():  # RANSAC was given collinear keypoints.
        return False
    (wide, right), (down, tall) = (POSE_MATRICES[pose] @ warp[:, :2]).tolist()
    return (
        1 / MOST_ZOOM < min(wide, tall) <= max(wide, tall) < MOST_ZOOM
        and max(abs(right), abs(down)) < MOST_SHEAR
        and np.abs(warp[:, :2] @ CENTRE + warp[:, 2] - CENTRE).max() < MOST_SHIFT
    )


def warped(plane: Array, warp: Array, method: int = cv2.INTER_CUBIC) -> Array:
    """Resample a thumbnail with the affine `warp`, which maps output pixels to input pixels."""
    flags = method | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(plane, warp, (SIDE, SIDE), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _overlap(warp: Array) -> Array:
    """Return a mask of the first thumbnail's pixels that the second covers, excluding margins."""
    return (warped(INTERIOR, warp, cv2.INTER_NEAREST) & INTERIOR).astype(bool)


def _fit_tone_and_blur(source: Array, target: Array, shared: Array) -> Array:
    """Return `source` adjusted to the tone curve and sharpness of `target`, by ridge regression."""
    ramps = np.maximum(source - TONE_CURVE_KNOTS[:, None, None], 0)
    curvatures = [cv2.Sobel(source, -1, *order, ksize=1) for order in ((2, 0), (0, 2))]
    terms = np.array([*ramps, *curvatures, np.full_like(source, 100)])
    used = terms[:, shared].astype(np.float64)
    weights = np.linalg.solve(used @ used.T + 100 * np.eye(len(used)), used @ target[shared])
    return np.tensordot(weights.astype(np.float32), terms, 1)


def _texture_correlation(one: Array, other: Array, shared: Array, sigma: float) -> float:
    bands = [blurred(plane, sigma) - blurred(plane, 1.6 * sigma) for plane in (one, other)]
    strength = dilated(np.maximum(*np.abs(bands)), 7)
    textured = shared & (np.minimum(*(blurred(b * b, 1.5) for b in bands)) > LEAST_TEXTURE**2)
    if textured.sum() * TEXTURE_PERCENTILE / 100 < FEWEST_TEXTURE_PIXELS:
        return 0.0
    faint = textured & (strength <= _percentile(strength[textured], TEXTURE_PERCENTILE))
    return correlation(*(band[faint] / (strength[faint] + 1e-6) for band in bands))


def _parallax(one: Array, other: Array) -> float:
    error = one - other
    explained = sum(
        float((blurred(error * slope, 4) ** 2 / (blurred(slope * slope, 4) + 0.01)).sum())
        for slope in np.gradient(one + other)
    )
    return explained / (float(np.vdot(error, error)) + 1)


def _percentile(values: Array, percent: int) -> float:
    rank = len(values) * percent // 100
    return float(np.partition(values, rank)[rank])
