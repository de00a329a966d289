"""Proposes pairs of images that may be copies, without comparing all with all.

The keypoints of all images are dealt into small heaps of similar ones. Within its heap each votes
for the image that holds its best match, and for the pose which that match implies.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from seglab.core.console import with_progress
from seglab.core.parallel import in_parallel
from seglab.core.sample import Array
from seglab.duplicates.keypoints import EVEN
from seglab.duplicates.poses import NO_POSE, POSES, implied_poses, similarities

DEALS = 4
LARGEST_HEAP = 384
MOST_BRANCHES = 48
ROWS_AT_ONCE = 16_384
IMAGES_AT_ONCE = 512
FEWEST_VOTES = 2
PROPOSALS = 3


class Candidate(NamedTuple):
    """Two images, and the pose in which the second may show the first."""

    first: int
    second: int
    pose: int


class KeypointIndex:
    """The keypoints of many images."""

    def __init__(self, keypoints: Sequence[Array]) -> None:
        counts = [len(points) for points in keypoints]
        self.points = np.frombuffer(b"".join(p.tobytes() for p in keypoints), keypoints[0].dtype)
        self.starts = np.cumsum([0, *counts])
        self.owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        # What all of a data set's keypoints have in common tells none from another.
        sample = self.points["descriptor"][:: len(self.points) // ROWS_AT_ONCE + 1]
        self.centre = sample.mean(axis=0, dtype=np.float32)
        self.centre[EVEN:] = 0
        self.spread = np.sqrt(np.square(sample - self.centre).mean(axis=0) + 1)

    def propose(self, groups: Array, seed: int) -> list[Candidate]:
        """The likeliest few partners of each image outside its group, the best pairs first."""
        deals = in_parallel(lambda deal: self._matches(groups, [seed, deal]), range(DEALS))
        matches = np.stack(list(with_progress(deals, DEALS, "Looking for copies")), axis=1)
        starts = range(0, len(groups), IMAGES_AT_ONCE)
        proposals = np.concatenate([self._count_votes(matches, start) for start in starts])
        ranked = proposals[np.argsort(-proposals[:, 0], kind="stable")]
        return [Candidate(*row) for row in ranked[:, 1:].tolist()]

    def _descriptors(self, rows: Array) -> Array:
        scaled = (self.points["descriptor"][rows] - self.centre) / self.spread
        return scaled / np.sqrt(np.einsum("ij,ij->i", scaled, scaled) + 1e-6)[:, None]

    def _matches(self, groups: Array, seed: list[int]) -> Array:
        """For each keypoint, the row of the most similar in its heap from another group, or -1."""
        matches = np.full(len(self.points), -1, np.int32)
        for rows in self._heaps(np.random.default_rng(seed)):
            descriptors, group = self._descriptors(rows), groups[self.owners[rows]]
            alike = similarities(descriptors, descriptors)
            np.putmask(alike, group[:, None] == group, -1)
            best = alike.argmax(axis=1)
            matches[rows] = np.where(group[best] == group, -1, rows[best])
        return matches

    def _heaps(self, rng: np.random.Generator) -> Iterator[Array]:
        pending = [np.arange(len(self.points), dtype=np.int32)]
        while pending:
            rows = pending.pop()
            if len(rows) <= LARGEST_HEAP:
                yield rows
                continue
            branches = min(MOST_BRANCHES, 2 * len(rows) // LARGEST_HEAP + 1)
            pivots = self._descriptors(rng.choice(rows, branches, replace=False))
            parts = np.array_split(rows, len(rows) // ROWS_AT_ONCE + 1)
            nearest = np.concatenate(
                [similarities(self._descriptors(part), pivots).argmax(axis=1) for part in parts]
            ).astype(np.uint8)
            sizes = np.bincount(nearest)
            if sizes.max() > 0.95 * len(rows):  # Equal keypoints, as of a watermark, never part.
                pending += np.array_split(rng.permutation(rows), branches)
                continue
            heaps = np.split(rows[np.argsort(nearest, kind="stable")], np.cumsum(sizes)[:-1])
            pending += [heap for heap in heaps if len(heap) > 1]

    def _count_votes(self, matches: Array, start: int) -> Array:
        """Rows of (votes, image, other, pose) for a stretch of images."""
        images = len(self.starts) - 1
        begin, end = self.starts[[start, min(start + IMAGES_AT_ONCE, images)]]
        found = np.sort(matches[begin:end], axis=1)
        voters, deals = np.nonzero(np.diff(found, axis=1, prepend=-1))  # Each match counts once.
        rows, others = voters + begin, found[voters, deals]
        poses = implied_poses(self.points[rows], self.points[others])
        shape = images, images, POSES
        ballots = np.array([self.owners[rows], self.owners[others], poses])[:, poses != NO_POSE]
        choices, votes = np.unique(np.ravel_multi_index(tuple(ballots), shape), return_counts=True)
        table = np.column_stack([votes, *np.unravel_index(choices, shape)])[votes >= FEWEST_VOTES]
        table = table[np.lexsort((-table[:, 0], table[:, 1]))]
        rank = np.arange(len(table)) - np.searchsorted(table[:, 1], table[:, 1])
        return table[rank < PROPOSALS]
