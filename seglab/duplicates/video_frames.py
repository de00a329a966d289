"""Finds stretches of images that are the frames of a video, or the slices of a scan.

Two neighbours belong together if they plainly show the same view. Frames that are further apart in
time do not, but they give themselves away by being, one after another, more like their neighbours
than like the images a few places on.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import cv2
import numpy as np

from seglab.core.console import with_progress
from seglab.core.sample import Array
from seglab.duplicates.alignment import agreement_under, laid_over
from seglab.duplicates.comparison import compare
from seglab.duplicates.signature import Signature
from seglab.duplicates.thumbnails import SIDE, blurred, correlation, detail

LONGEST_PAN = SIDE * 3 // 8
# Searching all pans finds chance agreement of up to 0.6 between smooth images.
STILL_AGREEMENT, PANNED_AGREEMENT = 0.5, 0.7
STILL = 2
# Images that share only a frame or a watermark are mostly under 0.25.
QUIET_AGREEMENT = 0.5
# A wide frame can make even the quiet parts agree, but not the middle.
BORDER, MIDDLE_AGREEMENT = SIDE // 5, 0.3

# Near enough that a folder sorted by class or by session does not pass for a video.
FAR = range(4, 12)
# Over this many steps, neighbours outrank about half of the far pairs in numbered photos, and 0.84
# at the most. In a drive filmed at one frame a second, they outrank 0.95.
STEPS, STEADY_RANK = 7, 0.9
# A step in such a stretch is still a cut if it is below these, or so much longer than those beside.
LEAST_RANK, LEAST_LIKENESS = 0.6, 0.2
JUMP = 2.5


def find_runs(signatures: Sequence[Signature | None]) -> list[range]:
    """The disjoint runs of two or more among one folder's images, given in order of name.

    An unreadable image, None, does not end a run. A blank one does.
    """
    readable = {n: signature for n, signature in enumerate(signatures) if signature is not None}
    if len(readable) < 2:
        return []
    same_view, likeness = _measure(list(readable.values()))
    joined = same_view | _steady_steps(same_view, likeness)
    ends = np.flatnonzero(np.diff(joined, prepend=False, append=False))
    numbers = list(readable)
    return [range(numbers[first], numbers[last] + 1) for first, last in ends.reshape(-1, 2)]


def _measure(images: list[Signature]) -> tuple[Array, Array]:
    """Whether each step keeps the view; and how like image n is to n + lag, at [n, lag]."""
    same_view = np.zeros(len(images) - 1, bool)
    likeness = np.full((len(images), FAR.stop), np.nan, np.float32)
    layouts: deque[Array] = deque(maxlen=FAR.stop)
    for n, image in enumerate(with_progress(images, len(images), "Looking for videos")):
        layouts.appendleft(_layout(image))
        lags = np.arange(len(layouts))
        likeness[n - lags, lags] = np.array(layouts) @ layouts[0]
        if n:
            same_view[n - 1] = _show_one_view(images[n - 1], image)
    return same_view, likeness


def _layout(image: Signature) -> Array:
    """Coarse structure, which a step of the camera hardly changes, as a unit vector."""
    plane = blurred(image.thumbnail.astype(np.float32), 1.5)[::2, ::2]
    band = plane - blurred(plane, 4)
    even = (band / np.sqrt(blurred(band * band, 4) + 25)).ravel()
    return even / (np.linalg.norm(even) + 1e-6)


def _show_one_view(first: Signature, second: Signature) -> bool:
    """Whether their detail agrees, as they lie or after a pan."""
    if first.blank or second.blank:
        return False
    one, other = detail(first.thumbnail, 1.0), detail(second.thumbnail, 1.0)
    padded = np.pad(other, LONGEST_PAN)
    right, down = np.subtract(
        cv2.minMaxLoc(cv2.matchTemplate(padded, one, cv2.TM_CCORR))[3], LONGEST_PAN
    )
    warp = np.array([[1, 0, right], [0, 1, down]], np.float32)
    least = STILL_AGREEMENT if max(abs(right), abs(down)) <= STILL else PANNED_AGREEMENT
    if agreement_under(warp, one, other) < least:
        return False
    middle = slice(BORDER, -BORDER), slice(BORDER, -BORDER)
    if correlation(one[middle], laid_over(other, warp)[middle]) < MIDDLE_AGREEMENT:
        return False
    found = compare(first, second, warp, pose=0)
    return found is not None and not found.flat_drawing and found.quiet_agreement > QUIET_AGREEMENT


def _steady_steps(same_view: Array, likeness: Array) -> Array:
    """Which steps lie in a stretch where neighbours are steadily the most alike."""
    steps = likeness[:-1, 1]
    if len(steps) < STEPS:
        return np.zeros(len(steps), bool)
    ranks = _ranks(likeness)
    window = np.ones(STEPS)
    steady = np.convolve(np.convolve(ranks, window / STEPS, "valid") >= STEADY_RANK, window) > 0
    lengths = np.pad(np.where(same_view, np.minimum(1 - steps, 1 - PANNED_AGREEMENT), 1 - steps), 1)
    jumps = lengths[1:-1] > JUMP * np.maximum(lengths[:-2], lengths[2:])
    return steady & (ranks >= LEAST_RANK) & (steps >= LEAST_LIKENESS) & ~jumps


def _ranks(likeness: Array) -> Array:
    """For each step, the share of far pairs with either of its images that are less alike."""
    ahead = likeness[:, FAR.start :]
    # What rolls round from the end is NaN, as there is nothing before the first image.
    behind = np.column_stack([np.roll(likeness[:, lag], lag) for lag in FAR])
    far = np.hstack([ahead[:-1], behind[:-1], ahead[1:], behind[1:]])
    return (far < likeness[:-1, 1:2]).sum(axis=1) / np.maximum((~np.isnan(far)).sum(axis=1), 1)
