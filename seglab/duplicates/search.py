"""Finds near duplicates among many images, without comparing every pair.

Each keypoint finds an approximate nearest neighbour in a few random partition trees, and votes for
the image that owns that neighbour. Only the pairs of images with the most votes are verified.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from seglab.core.console import with_progress
from seglab.core.parallel import in_parallel
from seglab.core.sample import Array
from seglab.duplicates.keypoints import (
    COARSE_PYRAMID,
    FINE_PYRAMID,
    KEYPOINT,
    NO_POSE,
    POSES,
    find_keypoints,
    implied_poses,
    serial_matmul,
    unit_vectors,
)
from seglab.duplicates.signature import Signature
from seglab.duplicates.verification import is_copy

Item = TypeVar("Item")
SignatureLoader = Callable[[Array], Sequence[Signature | None]]
"""Returns the signatures of the images at given positions, with None for an unreadable image."""

# An image with many close copies votes only for those, so it is searched again without them.
MOST_ROUNDS = 4
TREES, MOST_BRANCHES, LARGEST_LEAF = 4, 48, 384
# A vote counts its cosine similarity to this power, so that one vote alone is never enough.
VOTE_POWER, LEAST_SCORE, CANDIDATES_PER_IMAGE = 4, 1.0, 3
# About 2% of copies score under `STRONG_SCORE`, as do nearly all the candidates that are no copies.
STRONG_SCORE, MOST_WEAK_CANDIDATES = 2.5, 3000
BATCH_SIZE, KEYPOINT_BATCH_SIZE = 500, 4096


class Cache(Protocol):
    """A persistent mapping from bytes to bytes, such as the metadata cache."""

    def get_many(self, keys: Sequence[bytes]) -> dict[bytes, bytes]: ...

    def put_many(self, entries: dict[bytes, bytes]) -> None: ...


class Candidate(NamedTuple):
    """Two images that may be near duplicates, and the pose that maps the second onto the first."""

    first: int
    second: int
    pose: int


def find_copies(
    hashes: Array, load: SignatureLoader, cache: Cache, queries: Array
) -> list[tuple[int, int]]:
    """Return just enough pairs of positions to connect each query image to all its copies.

    A copy may be flipped, rotated, cropped by up to a fifth on each side, resized, recoloured or
    recompressed. `hashes` holds the distinct pixel hashes of all images, and `queries` holds
    positions in it. Keypoints and verified pairs are cached, which never changes the result.
    """
    images = _Images([value.tobytes() for value in hashes], load, cache)
    index, linked = KeypointIndex([*images.keypoint_bytes()]), _UnionFind(len(hashes))
    groups, weak_allowed = np.arange(len(hashes)), MOST_WEAK_CANDIDATES
    searched = np.isin(groups, queries)
    pairs: list[tuple[int, int]] = []
    for attempt in range(MOST_ROUNDS):
        strong, weak = index.candidates(searched, groups, attempt)
        candidates, before = strong + weak[:weak_allowed], len(pairs)
        weak_allowed = max(weak_allowed - len(weak), 0)
        for batch in _batches(candidates, "Comparing images"):
            # Most copies are proposed in both directions, and the second is then skipped unloaded.
            pairs += images.link_copies([c for c in batch if c.first < c.second], linked)
            pairs += images.link_copies([c for c in batch if c.first > c.second], linked)
        if len(pairs) == before:
            break
        groups = np.array([linked.root(n) for n in range(len(hashes))])
        searched = np.isin(groups, groups[np.ravel(pairs[before:])])
    return pairs


class _UnionFind:
    """Disjoint sets of images. Importing SciPy's `DisjointSet` would take about a second."""

    def __init__(self, count: int) -> None:
        self.parents = list(range(count))

    def root(self, image: int) -> int:
        while (parent := self.parents[image]) != image:
            self.parents[image], image = self.parents[parent], parent
        return image


@dataclass(frozen=True)
class _Images:
    """The images of one search. A signature is loaded only if the cache lacks a result."""

    keys: list[bytes]
    load: SignatureLoader
    cache: Cache

    def keypoint_bytes(self) -> Iterator[bytes]:
        """Yield the coarse keypoints of each image, as bytes."""
        for batch in _batches(range(len(self.keys)), "Finding keypoints"):
            names = {n: b"keypoints" + self.keys[n] for n in batch}
            known = self.cache.get_many(list(names.values()))
            loaded = self._describe([n for n in batch if names[n] not in known], COARSE_PYRAMID)
            new = {names[n]: points.tobytes() for n, (_, points) in loaded.items()}
            self.cache.put_many(new)
            yield from (known.get(name) or new.get(name, b"") for name in names.values())

    def link_copies(self, candidates: list[Candidate], linked: _UnionFind) -> list[tuple[int, int]]:
        """Merge the candidates that are copies in `linked`, and return the new pairs."""
        names = {
            c: b"copy%d" % c.pose + self.keys[c.first] + self.keys[c.second]
            for c in candidates
            if linked.root(c.first) != linked.root(c.second)
        }
        known, new, pairs = self.cache.get_many(list(names.values())), {}, []
        needed = {n for c, name in names.items() if name not in known for n in c[:2]}
        loaded = self._describe(sorted(needed), FINE_PYRAMID)
        for (first, second, pose), name in names.items():
            if linked.root(first) == linked.root(second):
                continue
            if name not in known and first in loaded and second in loaded:
                known[name] = new[name] = bytes([is_copy(*loaded[first], *loaded[second], pose)])
            if known.get(name) == bytes([True]):
                linked.parents[linked.root(first)] = linked.root(second)
                pairs.append((first, second))
        self.cache.put_many(new)
        return pairs

    def _describe(
        self, positions: list[int], pyramid: dict[int, int]
    ) -> dict[int, tuple[Signature, Array]]:
        """Return the signature and keypoints of each of these images that can be read."""
        signatures = zip(positions, self.load(np.array(positions, int)), strict=True)
        readable = {n: signature for n, signature in signatures if signature is not None}
        points = find_keypoints(list(readable.values()), pyramid)
        return {n: (readable[n], each) for n, each in zip(readable, points, strict=True)}


def _batches(items: Sequence[Item], title: str) -> Iterator[list[Item]]:
    progress = iter(with_progress(items, len(items), title))
    while batch := list(itertools.islice(progress, BATCH_SIZE)):
        yield batch


class KeypointIndex:
    """An approximate nearest-neighbour index over the keypoints of many images."""

    def __init__(self, keypoint_bytes: Sequence[bytes]) -> None:
        counts = [len(data) // KEYPOINT.itemsize for data in keypoint_bytes]
        self._points = np.frombuffer(b"".join(keypoint_bytes), KEYPOINT)
        self._owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        # Centring and partial whitening remove what all the keypoints of a dataset have in common.
        raw = self._points["descriptor"]
        self._descriptors = np.empty_like(raw)
        for start in range(0, len(raw), KEYPOINT_BATCH_SIZE):
            part = raw[start : start + KEYPOINT_BATCH_SIZE].astype(np.float32)
            if not start:
                mean, scale = part.mean(axis=0), np.sqrt(part.std(axis=0) + 1)
            whitened = np.rint(127 * unit_vectors((part - mean) / scale))
            self._descriptors[start : start + KEYPOINT_BATCH_SIZE] = whitened

    def candidates(
        self, searched: Array, groups: Array, seed: int
    ) -> tuple[list[Candidate], list[Candidate]]:
        """Propose copies of each `searched` image from outside its group.

        Returns the candidates with a strong score and those with a weak score, each best first.
        """
        is_query, point_groups = searched[self._owners], groups.astype(np.int32)[self._owners]
        queries = np.flatnonzero(is_query)
        if not len(queries):
            return [], []
        seeds = range(seed * TREES, (seed + 1) * TREES)
        trees = in_parallel(lambda s: self._neighbours(is_query, point_groups, s)[queries], seeds)
        neighbours = np.stack(list(with_progress(trees, TREES, "Looking for copies")), axis=1)
        # The votes are counted in parts, each of which holds whole images.
        owners = self._owners[queries]
        cuts = np.searchsorted(owners, owners[KEYPOINT_BATCH_SIZE::KEYPOINT_BATCH_SIZE])
        parts = map(self._count_votes, np.split(queries, cuts), np.split(neighbours, cuts))
        scores, rows = (np.concatenate(column) for column in zip(*parts, strict=True))
        ranked = [Candidate(*row) for row in rows[np.argsort(-scores, kind="stable")].tolist()]
        strong = np.count_nonzero(scores >= STRONG_SCORE)
        return ranked[:strong], ranked[strong:]

    def _similarities(self, rows: Array, columns: Array) -> Array:
        return serial_matmul(self._descriptors.take(rows, 0), self._descriptors.take(columns, 0).T)

    def _nearest_pivots(self, rows: Array, pivots: Array) -> Array:
        parts = np.array_split(rows, len(rows) // KEYPOINT_BATCH_SIZE + 1)
        return np.concatenate([self._similarities(p, pivots).argmax(1).astype("u1") for p in parts])

    def _neighbours(self, is_query: Array, groups: Array, seed: int) -> Array:
        """For each query keypoint, return its best match from another group in its leaf, or -1."""
        neighbours = np.full(len(is_query), -1, np.int32)
        for queries, rows in self._leaves(is_query, seed):
            similarity = self._similarities(queries, rows)
            np.putmask(similarity, groups[queries, None] == groups[rows], -np.inf)
            best = rows[similarity.argmax(axis=1)]
            neighbours[queries] = np.where(groups[best] == groups[queries], -1, best)
        return neighbours

    def _leaves(self, is_query: Array, seed: int) -> Iterator[tuple[Array, Array]]:
        """Split the keypoints recursively by nearest pivot. Yield each leaf's queries and rows."""
        # Pivots are chosen by a hash of their content, so a new image leaves most leaves unchanged.
        multipliers = np.random.default_rng(seed).integers(2**64, size=3, dtype=np.uint64)
        pending = [np.arange(len(is_query), dtype=np.int32)]
        while pending:
            rows = pending.pop()
            if not len(queries := rows[is_query[rows]]):
                continue
            size = (len(queries) * len(rows)) ** 0.5
            if size <= LARGEST_LEAF or len(queries) <= MOST_BRANCHES // 2:
                yield queries, rows
                continue
            branches = min(MOST_BRANCHES, int(2 * size // LARGEST_LEAF) + 1, len(queries) - 1)
            draws = self._descriptors[queries].view(np.uint64) @ multipliers
            pivots = queries[np.sort(draws.argpartition(branches)[:branches])]
            nearest = self._nearest_pivots(rows, pivots)
            sizes = np.bincount(nearest)
            if sizes.max() > 0.95 * len(rows):  # No pivot separates equal descriptors.
                pending += [rows[start::branches] for start in range(branches)]
            else:
                pending += np.split(rows[np.argsort(nearest, kind="stable")], sizes.cumsum()[:-1])

    def _count_votes(self, queries: Array, neighbours: Array) -> tuple[Array, Array]:
        """Return the score, and the (image, other image, pose), of each image's best candidates."""
        neighbours = np.sort(neighbours, axis=1)
        # A match that several trees have found votes only once.
        voters, trees = np.nonzero(np.diff(neighbours, axis=1, prepend=-1))
        matches = np.array([queries[voters], neighbours[voters, trees]])
        poses = implied_poses(*self._points.take(matches))
        matches, poses = matches[:, poses != NO_POSE], poses[poses != NO_POSE]
        cosines = np.einsum("ij,ij->i", *self._descriptors[matches].astype(np.float32)) / 127**2
        shape = self._owners[-1] + 1, self._owners[-1] + 1, POSES
        ballots = np.ravel_multi_index((*self._owners[matches], poses), shape)
        choices, votes = np.unique(ballots, return_inverse=True)
        scores = np.bincount(votes, cosines.clip(0, 1) ** VOTE_POWER)
        rows = np.column_stack(np.unravel_index(choices, shape))
        order = np.lexsort((-scores, rows[:, 0]))
        rank = np.arange(len(rows)) - np.searchsorted(rows[:, 0], rows[:, 0])
        best = order[(rank < CANDIDATES_PER_IMAGE) & (scores[order] > LEAST_SCORE)]
        return scores[best], rows[best]
