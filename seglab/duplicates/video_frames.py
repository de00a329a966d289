"""Finds runs of consecutive images that are the frames of a video or the slices of a 3D scan.

Two neighbouring files belong to one run if they show the same view, perhaps after a camera pan.
Frames taken at long intervals fail that test. They still form a run if, over several files in a
row, each image is more similar to its neighbour than to the images a few files away.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache, lru_cache

import cv2
import numpy as np

from seglab.core.console import with_progress
from seglab.core.sample import Array
from seglab.duplicates.signature import SIDE, Signature, blurred, detail
from seglab.duplicates.verification import compare, correlation, correlation_under, warped

LONGEST_PAN, LONGEST_JITTER = SIDE * 3 // 8, 2
PANS, FFT_SIDE = np.arange(-LONGEST_PAN, LONGEST_PAN + 1), SIDE * 3 // 2
# At their best-matching shift, even unrelated smooth images have a correlation of up to 0.6.
STILL_CORRELATION, PANNED_CORRELATION = 0.5, 0.7
# Images that share only a border or a watermark mostly have a texture correlation under 0.25.
TEXTURE_CORRELATION = 0.5
# A wide border can raise even the texture correlation, but not the correlation of the centre.
CENTRE, CENTRE_CORRELATION = (slice(SIDE // 5, -(SIDE // 5)),) * 2, 0.3

# How many files apart the images of a "distant" pair are. These distances are short enough that a
# folder sorted by class does not look like a video.
DISTANT_LAGS = range(4, 12)
# A neighbouring pair's rank is the fraction of distant pairs that are less similar. Its moving
# average reaches 0.84 in numbered photos, and 0.95 in a drive filmed at one frame a second.
WINDOW, LEAST_MEAN_RANK = 7, 0.9
# A run ends at a pair whose rank or similarity is below its limit, or which is `CUT_RATIO` times
# as dissimilar as the pairs beside it.
LEAST_RANK, LEAST_SIMILARITY, CUT_RATIO = 0.6, 0.2, 2.5


def find_runs(
    signatures: Sequence[Signature | None], sequences: Sequence[Sequence[int]]
) -> list[list[int]]:
    """Find stretches of consecutive images that look like the frames of one video.

    Each of `sequences` lists indices into `signatures` in file order, and is searched separately.
    Return the indices of each stretch. A blank image ends a stretch; an unreadable one does not.
    """
    coarse_structure, spectrum = cache(_coarse_structure), lru_cache(2)(_detail_and_spectrum)

    @cache
    def same_view(first: Signature, second: Signature) -> bool:
        return _same_view(first, second, *spectrum(first), *spectrum(second))

    runs = []
    for sequence in sequences:
        readable = {at: image for at, n in enumerate(sequence) if (image := signatures[n])}
        images, places = list(readable.values()), list(readable)
        if len(images) < 2:
            continue
        pairs = with_progress(itertools.pairwise(images), len(images) - 1, "Looking for videos")
        joined = np.array([same_view(*pair) for pair in pairs])
        if len(joined) >= WINDOW:
            joined |= _consistently_similar(np.array([*map(coarse_structure, images)]), joined)
        ends = np.flatnonzero(np.diff(joined, prepend=False, append=False)).reshape(-1, 2)
        runs += [list(sequence[places[first] : places[last] + 1]) for first, last in ends]
    return runs


def _detail_and_spectrum(image: Signature) -> tuple[Array, Array]:
    plane, padding = detail(image.thumbnail, 1.0), FFT_SIDE - SIDE
    return plane, cv2.dft(cv2.copyMakeBorder(plane, 0, padding, 0, padding, cv2.BORDER_CONSTANT))


def _same_view(
    first: Signature, second: Signature, one: Array, one_dft: Array, other: Array, other_dft: Array
) -> bool:
    """Return whether two images show the same scene, allowing for a camera pan."""
    if first.blank or second.blank:
        return False
    product = cv2.mulSpectrums(other_dft, one_dft, 0, conjB=True)
    by_pan = cv2.idft(product, flags=cv2.DFT_REAL_OUTPUT).take(PANS, 0).take(PANS, 1)
    right, down = (at - LONGEST_PAN for at in cv2.minMaxLoc(by_pan)[3])
    warp = np.array([[1, 0, right], [0, 1, down]], np.float32)
    still = max(abs(right), abs(down)) <= LONGEST_JITTER
    if correlation_under(warp, one, other) < (STILL_CORRELATION if still else PANNED_CORRELATION):
        return False
    if correlation(one[CENTRE], warped(other, warp)[CENTRE]) < CENTRE_CORRELATION:
        return False
    found = compare(first, second, warp)
    if found is None or found.flat_drawing:
        return False
    return found.texture_correlation > TEXTURE_CORRELATION


def _coarse_structure(image: Signature) -> Array:
    """Return an image's low frequencies as a unit vector. Small camera moves hardly change it."""
    plane = blurred(image.thumbnail.astype(np.float32), 1.5)[::2, ::2]
    band = plane - blurred(plane, 4)
    normalised = (band / np.sqrt(blurred(band * band, 4) + 25)).ravel()
    return normalised / (np.linalg.norm(normalised) + 1e-6)


def _consistently_similar(vectors: Array, same_view: Array) -> Array:
    """For each pair of consecutive images, return whether it seems to be part of a video.

    In a video, neighbouring images are consistently more alike than images a few files apart.
    """

    def similarity(lag: int) -> Array:
        """The similarity of each image to the one `lag` files later, or NaN if there is none."""
        found = np.einsum("ij,ij->i", vectors[:-lag], vectors[lag:])
        return np.append(found, np.full(len(vectors) - len(found), np.nan))

    neighbours, ahead = similarity(1)[:-1], [similarity(lag) for lag in DISTANT_LAGS]
    distant = np.array([*ahead, *map(np.roll, ahead, DISTANT_LAGS)])
    distant = np.vstack([distant[:, :-1], distant[:, 1:]])
    ranks = (distant < neighbours).sum(axis=0) / np.maximum(np.isfinite(distant).sum(axis=0), 1)
    window = np.ones(WINDOW)
    in_video = np.convolve(np.convolve(ranks, window / WINDOW, "valid") >= LEAST_MEAN_RANK, window)
    distances = 1 - np.where(same_view, np.maximum(neighbours, PANNED_CORRELATION), neighbours)
    padded = np.pad(distances, 1)
    cuts = distances > CUT_RATIO * np.maximum(padded[:-2], padded[2:])
    return (in_video > 0) & (ranks >= LEAST_RANK) & (neighbours >= LEAST_SIMILARITY) & ~cuts
