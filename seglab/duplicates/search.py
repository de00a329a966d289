"""Finds the images that are copies of each other, however they were edited."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from seglab.core.console import with_progress
from seglab.duplicates.candidates import Candidate, KeypointIndex
from seglab.duplicates.signature import Signature
from seglab.duplicates.verdict import is_copy

# An image with many close copies proposes only those. Later rounds look beyond what is linked.
MOST_ROUNDS = 4


def find_copies(signatures: Sequence[Signature | None]) -> list[tuple[int, int]]:
    """Pairs (i < j) that show one image; just enough of them to connect all its copies.

    Copies may be mirrored, quarter-turned, slightly rotated, cropped by up to a fifth on each side,
    resized, changed in tone, made grey or compressed again. None stands for an unreadable image.
    """
    from scipy.cluster.hierarchy import DisjointSet

    usable = {n: s for n, s in enumerate(signatures) if s is not None and len(s.keypoints)}
    if len(usable) < 2:
        return []
    # Ordered by content, so that renaming files changes nothing.
    numbers = sorted(usable, key=lambda n: hashlib.sha256(usable[n].to_bytes()).digest())
    images = [usable[number] for number in numbers]
    index = KeypointIndex([image.keypoints for image in images])
    linked = DisjointSet(range(len(images)))
    refused: set[Candidate] = set()
    pairs: list[tuple[int, int]] = []
    for seed in range(MOST_ROUNDS):
        before = len(pairs)
        groups = np.array([linked[n] for n in range(len(images))], np.int32)
        candidates = index.propose(groups, seed)
        for candidate in with_progress(candidates, len(candidates), "Comparing images"):
            first, second, pose = candidate
            if candidate in refused or linked.connected(first, second):
                continue
            if is_copy(images[first], images[second], pose):
                linked.merge(first, second)
                one, other = sorted((numbers[first], numbers[second]))
                pairs.append((one, other))
            else:
                refused.add(candidate)
        if len(pairs) == before:
            break
    return sorted(pairs)
