"""Picks varied and typical images, by k-means clustering of their feature vectors."""

import numpy as np

from seglab.core.sample import Array
from seglab.duplicates.keypoints import unit_vectors

DIMENSIONS, MOST_FITTED = 64, 1000
RESTARTS, ITERATIONS = 5, 10
CENTRAL_IMAGES = 4
"""Of this many images nearest to a cluster's centre, the one with the most content is picked."""
ROWS_AT_ONCE = 1000


def representatives(features: Array, labelled: int, count: int, seed: int) -> dict[int, int]:
    """Cluster a ViT's pooled `features`, and return {a row near a centre: the cluster's size}.

    The first `labelled` rows are fixed centres, so the `count` new clusters form where those leave
    gaps. The largest cluster comes first.
    """
    rng = np.random.default_rng(seed)
    points = _principal_components(features, rng)
    fixed, free = points[:labelled], points[labelled:]
    covered = _nearest(free, fixed)[1] if labelled else np.full(len(free), -1.0)
    trials = (_k_means(free, covered, min(count, len(free)), rng) for _ in range(RESTARTS))
    centres = max(trials, key=lambda trial: np.maximum(_nearest(free, trial)[1], covered).sum())
    cluster, similarity = _nearest(free, centres)
    # The more kinds of patch an image has, the further their maximum lies above their mean.
    _, mean, peak = (third.mean(1, np.float32) for third in np.split(features[labelled:], 3, 1))
    picks: list[int] = []
    for number, centre in enumerate(centres):
        closeness = free @ centre
        closeness[picks] = -np.inf
        central = np.argsort(-closeness)[: min(CENTRAL_IMAGES, len(free) - number)]
        picks.append(int(max(central, key=lambda n: (cluster[n] == number, peak[n] - mean[n]))))
    sizes = np.bincount(cluster[similarity > covered], minlength=len(picks)).clip(1)
    return {labelled + picks[n]: int(sizes[n]) for n in np.argsort(-sizes, kind="stable")}


def _principal_components(features: Array, rng: np.random.Generator) -> Array:
    """Standardise the features, and reduce each row to a short unit vector by PCA on a sample."""
    sample = features[rng.permutation(len(features))[:MOST_FITTED]].astype(np.float32)
    mean, deviation = sample.mean(axis=0), sample.std(axis=0) + 1e-6
    axes = np.linalg.svd(unit_vectors((sample - mean) / deviation), full_matrices=False)[2]
    parts = [(part - mean) / deviation @ axes[:DIMENSIONS].T for part in _chunks(features)]
    return unit_vectors(np.concatenate(parts))


def _k_means(points: Array, covered: Array, count: int, rng: np.random.Generator) -> Array:
    """Return the centres of spherical k-means, started by k-means++.

    `covered` is each point's cosine similarity to its nearest fixed centre.
    """
    centres, closest = np.empty((count, points.shape[1]), np.float32), covered
    for number in range(count):
        distances = (1 - closest.astype(float)).clip(1e-9)
        centres[number] = rng.choice(points, p=distances / distances.sum())
        closest = np.maximum(closest, points @ centres[number])
    for _ in range(ITERATIONS):
        cluster, similarity = _nearest(points, centres)
        sums = 0.01 * centres  # An empty cluster keeps its centre.
        np.add.at(sums, cluster[similarity > covered], points[similarity > covered])
        centres = unit_vectors(sums)
    return centres


def _nearest(points: Array, centres: Array) -> tuple[Array, Array]:
    """Return the index of each point's nearest centre, and their cosine similarity."""
    nearest = np.concatenate([(part @ centres.T).argmax(axis=1) for part in _chunks(points)])
    return nearest, np.einsum("ij,ij->i", points, centres[nearest])


def _chunks(rows: Array) -> list[Array]:
    return np.split(rows, range(ROWS_AT_ONCE, len(rows), ROWS_AT_ONCE))
