"""Finds runs of consecutive images that are the frames of a video or the slices of a 3D scan.

Two neighbouring files belong to one run if they show the same view, perhaps after a camera pan, and
other files do not show it just as well. Frames taken at long intervals fail that test. They still
form a run if, over several files in a row, each image is more similar to its neighbour than to the
images a few files away.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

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
LEAST_TEXTURE = 0.5
# A wide border can raise even the texture correlation, but not the correlation of the centre.
CENTRE, CENTRE_CORRELATION = (slice(SIDE // 5, -(SIDE // 5)),) * 2, 0.3
# Among thousands of smooth images, two or three in a row can match after a pan by chance.
SHORTEST_PANNED_RUN = 4
# Neighbours must differ `RIVAL_RATIO` times less from each other than from the `RIVALS` most
# similar of the `NEARBY` files on either side, unless they hardly differ at all.
RIVAL_RATIO, RIVALS, NEARBY, UNCHANGED_CORRELATION = 3, 3, 200, 0.993

# How many files apart the images of a "distant" pair are. These distances are short enough that a
# folder sorted by class does not look like a video.
DISTANT_LAGS = range(4, 12)
# Chance, or batches of similar parts, can give high ranks too. Only in a video do some neighbours
# also outrank the pairs at `NEAR_LAGS`, with a similarity over `VIDEO_SIMILARITY`.
NEAR_LAGS, VIDEO_SIMILARITY = range(2, 6), 0.5
# A neighbouring pair's rank is the fraction of distant pairs that are less similar. Its moving
# average reaches 0.84 in numbered photos, and 0.95 in a drive filmed at one frame a second.
WINDOW, LEAST_MEAN_RANK = 7, 0.9
# A run ends at a pair whose rank or similarity is below its limit, or which is `CUT_RATIO` times
# as dissimilar as the pairs beside it.
LEAST_RANK, LEAST_SIMILARITY, CUT_RATIO = 0.6, 0.2, 2.5
LONGEST_GAP = 2 * WINDOW
"""A run continues through this many dissimilar pairs, as when a camera turns between frames."""


class Pan(NamedTuple):
    """The shift that best aligns two images, and how well their detail then correlates."""

    warp: Array
    still: bool
    correlation: float
    centre_correlation: float

    def beats(self, rival: Pan) -> bool:
        """Whether this pair matches clearly better than a `rival` pair from the same viewpoint."""
        is_alike = rival.still and rival.correlation >= STILL_CORRELATION
        if not is_alike or self.correlation > UNCHANGED_CORRELATION:
            return True
        return RIVAL_RATIO * (1 - self.correlation) < 1 - rival.correlation


def find_runs(
    signatures: Sequence[Signature | None], sequences: Sequence[Sequence[int]]
) -> list[list[int]]:
    """Find stretches of consecutive images that look like the frames of one video.

    Each of `sequences` lists indices into `signatures` in file order, and is searched separately.
    Return the indices of each stretch. A blank image ends a stretch; an unreadable one does not.
    """
    coarse_structure = cache(_coarse_structure)
    spectrum = lru_cache(2 * RIVALS + 2)(_detail_and_spectrum)
    pan = cache(lambda first, second: _best_pan(*spectrum(first), *spectrum(second)))
    runs = []
    for sequence in sequences:
        readable = {at: image for at, n in enumerate(sequence) if (image := signatures[n])}
        images, places = list(readable.values()), list(readable)
        if len(images) < 2:
            continue
        vectors = np.array([*map(coarse_structure, images)])
        pairs = with_progress(itertools.pairwise(images), len(images) - 1, "Looking for videos")
        joined = np.array([_same_view(*pair, pan(*pair)) for pair in pairs])
        for first, last in _stretches(joined):
            for at in range(first, last):
                found = pan(images[at], images[at + 1])
                rivals = (pan(images[at], images[n]) for n in _rivals(vectors, at, first, last))
                by_chance = not found.still and last - first + 1 < SHORTEST_PANNED_RUN
                joined[at] = not by_chance and all(map(found.beats, rivals))
        if len(joined) >= WINDOW:
            joined |= _consistently_similar(vectors, joined)
        runs += [list(sequence[places[a] : places[b] + 1]) for a, b in _stretches(joined)]
    return runs


def _stretches(joined: Array) -> list[list[int]]:
    """Return [start, stop] for each stretch of true values."""
    return np.flatnonzero(np.diff(joined, prepend=False, append=False)).reshape(-1, 2).tolist()


def _rivals(vectors: Array, image: int, first: int, last: int) -> Array:
    """Find the images most like `image`, if possible outside its run from `first` to `last`."""
    nearby = np.arange(max(image - NEARBY, 0), min(image + NEARBY, len(vectors)))
    nearby = nearby[np.abs(nearby - image) >= DISTANT_LAGS[0]]
    outside = nearby[(nearby < first) | (nearby > last)]
    others = outside if len(outside) else nearby
    return others[np.argsort(-np.einsum("ij,j->i", vectors[others], vectors[image]))[:RIVALS]]


def _detail_and_spectrum(image: Signature) -> tuple[Array, Array]:
    plane, padding = detail(image.thumbnail, 1.0), FFT_SIDE - SIDE
    return plane, cv2.dft(cv2.copyMakeBorder(plane, 0, padding, 0, padding, cv2.BORDER_CONSTANT))


def _best_pan(one: Array, one_dft: Array, other: Array, other_dft: Array) -> Pan:
    product = cv2.mulSpectrums(other_dft, one_dft, 0, conjB=True)
    by_pan = cv2.idft(product, flags=cv2.DFT_REAL_OUTPUT).take(PANS, 0).take(PANS, 1)
    right, down = (at - LONGEST_PAN for at in cv2.minMaxLoc(by_pan)[3])
    warp = np.array([[1, 0, right], [0, 1, down]], np.float32)
    centre = correlation(one[CENTRE], warped(other, warp, cv2.INTER_NEAREST)[CENTRE])
    still = max(abs(right), abs(down)) <= LONGEST_JITTER
    return Pan(warp, still, correlation_under(warp, one, other), centre)


def _same_view(first: Signature, second: Signature, pan: Pan) -> bool:
    """Return whether two images show the same scene, once `pan` has aligned them."""
    least = STILL_CORRELATION if pan.still else PANNED_CORRELATION
    if pan.correlation < least or pan.centre_correlation < CENTRE_CORRELATION:
        return False
    found = compare(first, second, pan.warp)
    return bool(found and found.texture_correlation > LEAST_TEXTURE and not found.flat_drawing)


def _coarse_structure(image: Signature) -> Array:
    """Return an image's low frequencies as a unit vector. Small camera moves hardly change it."""
    plane = blurred(image.thumbnail.astype(np.float32), 1.5)[::2, ::2]
    band = plane - blurred(plane, 4)
    normalised = (band / np.sqrt(blurred(band * band, 4) + 25)).ravel()
    return normalised / (np.linalg.norm(normalised) + 1e-6)


def _consistently_similar(vectors: Array, same_view: Array) -> Array:
    """Flag the neighbouring pairs that are steadily more alike than images a few files apart."""

    def similarity(lag: int) -> Array:
        """The similarity of each image to the one `lag` files later, or NaN if there is none."""
        found = np.einsum("ij,ij->i", vectors[:-lag], vectors[lag:])
        return np.append(found, np.full(len(vectors) - len(found), np.nan))

    def ranks_among(lags: range) -> tuple[Array, Array]:
        """Return each neighbouring pair's rank, and whether it lies in a window of high ranks."""
        ahead = [similarity(lag) for lag in lags]
        others = np.array([*ahead, *map(np.roll, ahead, lags)])
        others = np.vstack([others[:, :-1], others[:, 1:]])
        ranks = (others < neighbours).sum(axis=0) / np.maximum(np.isfinite(others).sum(axis=0), 1)
        high = np.convolve(ranks, window / WINDOW, "valid") >= LEAST_MEAN_RANK
        return ranks, np.convolve(high, window) > 0

    neighbours, window = similarity(1)[:-1], np.ones(WINDOW)
    ranks, in_video = ranks_among(DISTANT_LAGS)
    in_video &= (ranks_among(NEAR_LAGS)[1] & (neighbours > VIDEO_SIMILARITY)).any()
    distances = 1 - np.where(same_view, np.maximum(neighbours, PANNED_CORRELATION), neighbours)
    padded = np.pad(distances, 1)
    cuts = distances > CUT_RATIO * np.maximum(padded[:-2], padded[2:])
    joined = in_video & (ranks >= LEAST_RANK) & (neighbours >= LEAST_SIMILARITY) & ~cuts
    # A turn of the camera loses the view over several frames. A cut loses it at once.
    sides, views = np.pad(joined | same_view, 1), np.pad(same_view, 1)
    cuts |= (neighbours < LEAST_SIMILARITY) & ((sides[:-2] & sides[2:]) | views[:-2] | views[2:])
    for start, stop in _stretches(~sides[1:-1]):
        leaves_video = start > 0 and joined[start - 1] and not cuts[start]
        enters_video = stop < len(joined) and joined[stop] and not cuts[stop - 1]
        if stop - start <= LONGEST_GAP and (leaves_video or enters_video):
            joined[start:stop] = ~cuts[start:stop]
    return joined
