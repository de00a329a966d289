"""Measures what two aligned thumbnails have in common, and how they differ."""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np

from seglab.core.sample import Array
from seglab.duplicates.alignment import displacement, is_rotated, laid_over, near_black, overlap
from seglab.duplicates.signature import Signature
from seglab.duplicates.thumbnails import (
    SIDE,
    blurred,
    correlation,
    detail,
    greatest,
    is_flat_drawing,
    relief,
    shading,
)

SMALLEST_OVERLAP = 0.2
TONE_KNOTS = np.arange(0, 256, 32, dtype=np.float32)
# Both in levels of the thumbnail.
FLAT = 0.15
LEAST_RELIEF = 20
QUIET_PERCENT = 40
FEWEST_QUIET_PIXELS = 80


class Comparison(NamedTuple):
    """Of the part that two images share."""

    agreement: float
    """The correlation of their detail."""
    quiet_agreement: float
    """The same, far from bold edges, which look-alikes, frames and watermarks have in common."""
    evidence: float
    """The area of agreeing detail, as a share of the image."""
    shading: float
    """The share of the image that varies gently."""
    blemish: float
    """The largest local difference, relative to the contrast there."""
    prominence: float
    """How many times larger that is than ordinary differences."""
    parallax: float
    """The share of the difference that parts moving on their own would explain."""
    moved: float
    """How far, in pixels of the thumbnail, cropping or rotating moved a corner."""
    retoned: float
    """The difference in brightness, relative to the brightness."""
    clipped: float
    """The share of one image that is overexposed where the other is not."""
    flat_drawing: bool


def compare(first: Signature, second: Signature, warp: Array, pose: int) -> Comparison | None:
    """None if they share too little under this warp."""
    moved = displacement(warp, pose)
    if abs(np.linalg.det(warp[:, :2])) < 1:  # Compare at the coarser of the two scales.
        first, second, warp = second, first, cv2.invertAffineTransform(warp)
    one = first.thumbnail.astype(np.float32)
    other = laid_over(second.thumbnail.astype(np.float32), warp)
    shared = overlap(warp)
    if is_rotated(warp):
        shared &= ~near_black(np.minimum(one, other))
        # Or the edges of its black corners would reach into the detail.
        one, other = _continued(one, shared), _continued(other, shared)
    if shared.mean() < SMALLEST_OVERLAP:
        return None
    levels = [np.interp(p[shared], (0, 255), s.levels) for p, s in ((one, first), (other, second))]
    # A tone curve can clip and blur, but not undo that: the better image imitates the worse.
    clipped = first.clipped - second.clipped
    if clipped < 0 if abs(clipped) > 0.02 else min(first.size) > min(second.size):
        one, other = other, one
    imitation = _imitation(one, other, shared)
    sigma = max(0.8, 0.6 * SIDE / min(*first.size, *second.size))
    details = detail(one, sigma) * shared, detail(imitation, sigma) * shared
    contrast = relief(one, sigma)
    evidence = float(np.vdot(*details)) / SIDE**2
    rest = blurred((one - imitation) * shared, sigma)
    differences = (np.abs(rest - blurred(rest, 2)) / (contrast + LEAST_RELIEF))[shared]
    return Comparison(
        agreement=correlation(*details),
        quiet_agreement=_quiet_agreement(one, other, shared, sigma),
        evidence=evidence,
        shading=shading(contrast),
        blemish=float(differences.max()),
        prominence=float(differences.max() / (_percentile(differences, 90) + 0.005)),
        parallax=_parallax(*details),
        moved=moved,
        retoned=float(np.abs(levels[0] - levels[1]).mean() / (np.abs(levels).mean() + 1e-6)),
        clipped=abs(clipped),
        flat_drawing=is_flat_drawing(contrast, evidence),
    )


def _continued(plane: Array, known: Array) -> Array:
    """The plane, with the known part smoothly continued over the rest."""
    weights = blurred(known.astype(np.float32), 2)
    return np.where(known, plane, blurred(plane * known, 2) / (weights + 1e-6))


def _imitation(target: Array, source: Array, shared: Array) -> Array:
    """The source, given the target's tone curve and sharpness."""
    ramps = np.maximum(source - TONE_KNOTS[:, None, None], 0)
    bends = [cv2.Sobel(source, -1, across, down, ksize=1) for across, down in ((2, 0), (0, 2))]
    terms = np.array([*ramps, *bends, np.full_like(source, 100)])
    used = terms[:, shared].astype(np.float64)
    weights = np.linalg.solve(used @ used.T + 100 * np.eye(len(used)), used @ target[shared])
    return np.tensordot(weights.astype(np.float32), terms, 1)


def _quiet_agreement(one: Array, other: Array, shared: Array, sigma: float) -> float:
    bands = [blurred(plane, sigma) - blurred(plane, 1.6 * sigma) for plane in (one, other)]
    loudest = greatest(np.maximum(*np.abs(bands)), 7)
    alive = shared & (np.minimum(*(blurred(band * band, 1.5) for band in bands)) > FLAT**2)
    if alive.sum() * QUIET_PERCENT / 100 < FEWEST_QUIET_PIXELS:
        return 0.0
    quiet = alive & (loudest <= _percentile(loudest[alive], QUIET_PERCENT))
    return correlation(*(band[quiet] / (loudest[quiet] + 1e-6) for band in bands))


def _parallax(one: Array, other: Array) -> float:
    rest = one - other
    explained = sum(
        float((blurred(rest * slope, 4) ** 2 / (blurred(slope * slope, 4) + 0.01)).sum())
        for slope in np.gradient(one + other)
    )
    return explained / (float(np.vdot(rest, rest)) + 1)


def _percentile(values: Array, percent: int) -> float:
    rank = len(values) * percent // 100
    return float(np.partition(values, rank)[rank])
