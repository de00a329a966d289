"""Finds near duplicates among many images, without comparing every pair.

Each keypoint finds an approximate nearest neighbour in a few random partition trees, and votes for
the image of that neighbour. Only the pairs of images with the most votes are verified.

A large dataset is searched with coarse keypoints. Those confuse very similar images, such as the
frames of a video, so images that have a look-alike are searched again with fine keypoints.
"""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from seglab.core.console import with_progress
from seglab.core.parallel import parallel_map
from seglab.core.sample import Array
from seglab.duplicates import keypoints
from seglab.duplicates.keypoints import KEYPOINT, Pyramid, serial_matmul, unit_vectors
from seglab.duplicates.signature import Signature
from seglab.duplicates.verification import Match, match_images

Pair = tuple[int, int]
Candidate = tuple[int, int, int]
"""Two images that may be near duplicates, and the pose that aligns them."""
SignatureLoader = Callable[[Array], Sequence[Signature | None]]

# An image with many close duplicates matches only those, so the search is repeated without them.
MOST_ROUNDS = 4
LARGEST_FINE_SEARCH = 1000
TREES, MOST_BRANCHES, LARGEST_LEAF = 4, 48, 384
# A keypoint match adds its cosine similarity, raised to `VOTE_POWER`, to the score of its image
# pair. A candidate must exceed `LEAST_SCORE`, so one match alone is never enough.
VOTE_POWER, LEAST_SCORE, CANDIDATES_PER_IMAGE = 4, 1.0, 4
# About 2% of near duplicates score under `STRONG_SCORE`, as do most of the false candidates.
STRONG_SCORE, MOST_WEAK_CANDIDATES = 2.5, 3000
LEAST_SIMILAR_SHARE = 0.1
"""Comparing stops after a batch with no copy and under this share of similar pairs."""
BATCH_SIZE, KEYPOINT_BATCH_SIZE = 500, 4096
# A family is a connected set of similar images. Augmentation usually changes the framing, so a
# family with many images in the same framing consists of look-alikes. "Many" is more than an eighth
# of the dataset, with that number limited to these bounds.
SMALLEST_FAMILY, LARGEST_FAMILY, FAMILY_SHARE = 4, 12, 1 / 8
# The ratio test is used if such families hold this share of the images that have a similar image
# in the same framing. It then applies to the whole dataset, since small families are suspect too.
LOOK_ALIKE_SHARE, DISTANCE_RATIO = 0.25, 0.4


class Cache(Protocol):
    """A persistent mapping from bytes to bytes, such as the metadata cache."""

    def get_many(self, keys: Iterable[bytes]) -> dict[bytes, bytes]: ...

    def put_many(self, entries: dict[bytes, bytes]) -> None: ...


def find_copies(hashes: Array, load: SignatureLoader, cache: Cache, queries: Array) -> list[Pair]:
    """Find near-duplicate images, and return them as pairs of indices into `hashes`.

    `hashes` has the pixel hash of each distinct image, and `queries` indexes those to search for.
    `load` gives None for an unreadable image. The pairs connect each set of duplicates, but not
    every two of its images. The cache saves time, but never changes the result.
    """
    search, images = _Search(hashes, load, cache), np.arange(len(hashes))
    if len(images) > LARGEST_FINE_SEARCH:
        images = search.run(images, queries, keypoints.COARSE_PYRAMID)
    search.run(images, queries, keypoints.FINE_PYRAMID)
    return search.pairs


def components(count: int, *pair_lists: Iterable[Pair]) -> Array:
    """Label each of `count` images with its connected component. The index pairs are the edges."""
    from scipy.sparse import coo_matrix, csgraph  # Slow to import.

    ends = np.array([pair for pairs in pair_lists for pair in pairs], np.int64).reshape(-1, 2)
    graph = coo_matrix((np.ones(len(ends), bool), ends.T), (count, count))
    return csgraph.connected_components(graph, directed=False)[1]


class _Search:
    """The state of one near-duplicate search. Thumbnails are loaded only on a cache miss."""

    def __init__(self, hashes: Array, load: SignatureLoader, cache: Cache) -> None:
        from scipy.cluster.hierarchy import DisjointSet  # Slow to import.

        self._keys, self._load, self._cache = [value.tobytes() for value in hashes], load, cache
        self._certain, self._weak_allowed = DisjointSet(range(len(hashes))), MOST_WEAK_CANDIDATES
        self._matches: dict[Pair, Match] = {}
        self.pairs: list[Pair] = []

    def run(self, images: Array, queries: Array, pyramid: Pyramid) -> Array:
        """Update `self.pairs`. Return the images that resemble another without being its copy."""
        batches = _batches(images.tolist(), "Finding keypoints")
        index = KeypointIndex(images, [k for b in batches for k in self._keypoints(b, pyramid)])
        groups, searched = components(len(self._keys), self.pairs), set[int]()
        for attempt in range(MOST_ROUNDS):
            strong, weak = index.candidates(queries, groups, attempt)
            candidates, before = strong + weak[: self._weak_allowed], set(self.pairs)
            self._weak_allowed = max(self._weak_allowed - len(weak), 0)
            for batch in _batches(candidates, "Comparing images"):
                # Most pairs are proposed in both orders. A certain match skips the second order.
                self._verify([(a, b, pose) for a, b, pose in batch if a < b])
                self._verify([(a, b, pose) for a, b, pose in batch if a > b])
                if self._is_fruitless([(min(a, b), max(a, b)) for a, b, _ in batch]):
                    break
            searched.update(queries.tolist())
            self.pairs, undecided = self._judge()
            groups = components(len(groups), self.pairs)
            grown = np.isin(groups, [groups[first] for first, _ in set(self.pairs) - before])
            queries = np.union1d(np.flatnonzero(grown), np.fromiter(undecided - searched, int))
            if not len(queries):
                break
        return np.unique([(a, b) for a, b in self._matches if groups[a] != groups[b]]).astype(int)

    def _verify(self, candidates: list[Candidate]) -> None:
        """Compare the images of each candidate pair, and add similar pairs to `self._matches`."""
        names = {
            (a, b, pose): b"match%d" % pose + self._keys[a] + self._keys[b]
            for a, b, pose in candidates
            if not self._certain.connected(a, b)
        }
        known, new = self._cache.get_many(names.values()), {}
        needed = sorted({n for c, name in names.items() if name not in known for n in c[:2]})
        signatures = self._signatures(needed)
        points = dict(zip(needed, self._keypoints(needed, keypoints.FINE_PYRAMID), strict=True))
        for (a, b, pose), name in names.items():
            if self._certain.connected(a, b):
                continue
            if name not in known and a in signatures and b in signatures:
                match = match_images(signatures[a], signatures[b], points[a], points[b], pose)
                known[name] = new[name] = json.dumps(match).encode()
            if fields := json.loads(known.get(name, b"null")):
                # A pair may be compared in both orders and in several poses. The best one counts.
                pair, match = (min(a, b), max(a, b)), Match(*fields)
                earlier = self._matches.get(pair, match)
                self._matches[pair] = min(earlier, match, key=lambda m: (not m.plausible, m))
                if match.certain:
                    self._certain.merge(a, b)
        self._cache.put_many(new)

    def _is_fruitless(self, batch: list[Pair]) -> bool:
        """Whether the pairs in `batch` were chance matches, as weaker ones will then be."""
        found = [self._matches[pair].plausible for pair in batch if pair in self._matches]
        has_copy = any(found) or any(self._certain.connected(*pair) for pair in batch)
        return not has_copy and len(found) < LEAST_SIMILAR_SHARE * len(batch)

    def _judge(self) -> tuple[list[Pair], set[int]]:
        """Return the near duplicates, and the images whose look-alikes could overturn that verdict.

        Two solar cells can differ less than a photo differs from its compressed copy. So where
        many images resemble each other, a pair must be much closer to each other than to the rest.
        """
        count, matches, certain = len(self._keys), self._matches, self._certain
        pairs = [pair for pair, match in matches.items() if match.certain]
        # From here on, the root of a set of certain copies stands for all of them.
        distances: dict[int, dict[int, float]] = defaultdict(dict)
        doubtful, same_framing = list[Pair](), set[int]()
        for pair, match in sorted(matches.items(), key=lambda item: item[1].distance):
            first, second = (certain[image] for image in pair)
            if first != second:
                distances[first].setdefault(second, match.distance)
                distances[second].setdefault(first, match.distance)
                if match.plausible:
                    doubtful.append(pair)
                if match.same_framing:
                    same_framing |= {first, second}

        def stands_out(pair: Pair) -> bool:
            ends = {certain[image] for image in pair}
            rivals = sorted(d for end in ends for n, d in distances[end].items() if n not in ends)
            # The nearest other image may be a further copy, so the second nearest counts.
            return len(rivals) < 2 or matches[pair].distance < DISTANCE_RATIO * rivals[1]

        family = components(count, matches)
        sizes = Counter(family[image] for image in same_framing).values()
        many = min(max(FAMILY_SHARE * count, SMALLEST_FAMILY), LARGEST_FAMILY)
        if sum(size for size in sizes if size > many) > LOOK_ALIKE_SHARE * sum(sizes):
            return pairs + list(filter(stands_out, doubtful)), set()
        undecided = {family[first] for first, _ in doubtful}
        return pairs + doubtful, {image for image in distances if family[image] in undecided}

    def _keypoints(self, images: list[int], pyramid: Pyramid) -> list[Array]:
        names = {n: b"keypoints%d" % max(pyramid) + self._keys[n] for n in images}
        known = self._cache.get_many(names.values())
        missing = self._signatures([n for n in images if names[n] not in known])
        found = keypoints.find_keypoints(list(missing.values()), pyramid)
        new = {names[n]: points.tobytes() for n, points in zip(missing, found, strict=True)}
        self._cache.put_many(new)
        known |= new
        return [np.frombuffer(known.get(name, b""), KEYPOINT) for name in names.values()]

    def _signatures(self, images: list[int]) -> dict[int, Signature]:
        loaded = zip(images, self._load(np.array(images, int)), strict=True)
        return {n: signature for n, signature in loaded if signature is not None}


def _batches(items: list, title: str) -> Iterator[list]:
    batches = [items[start : start + BATCH_SIZE] for start in range(0, len(items), BATCH_SIZE)]
    return with_progress(batches, len(batches), title)


class KeypointIndex:
    """An approximate nearest-neighbour index over the keypoints of many images."""

    def __init__(self, images: Array, points: Sequence[Array]) -> None:
        self._points = np.frombuffer(b"".join(each.view("u1").data for each in points), KEYPOINT)
        self._owners = images.astype(np.int32).repeat(np.fromiter(map(len, points), int))
        # Centring and partial whitening remove what all the keypoints of a dataset have in common.
        raw = self._points["descriptor"]
        self._descriptors = np.empty_like(raw)
        for start in range(0, len(raw), KEYPOINT_BATCH_SIZE):
            part = raw[start : start + KEYPOINT_BATCH_SIZE].astype(np.float32)
            if not start:
                mean, scale = part.mean(axis=0), np.sqrt(part.std(axis=0) + 1)
            whitened = np.rint(127 * unit_vectors((part - mean) / scale))
            self._descriptors[start : start + KEYPOINT_BATCH_SIZE] = whitened

    def candidates(self, searched: Array, groups: Array, seed: int) -> tuple[list, list]:
        """Propose possible near duplicates of each `searched` image, by matching keypoints.

        Images with the same number in `groups` are already known duplicates, and are not proposed.
        Return the strong candidates and the weak ones, each list best first.
        """
        is_query = np.isin(np.arange(len(groups)), searched)[self._owners]
        point_groups, queries = groups[self._owners], np.flatnonzero(is_query)
        if not len(queries):
            return [], []
        seeds = range(seed * TREES, (seed + 1) * TREES)
        trees = parallel_map(lambda s: self._neighbours(is_query, point_groups, s)[queries], seeds)
        neighbours = np.stack(list(with_progress(trees, TREES, "Looking for copies")), axis=1)
        # Votes are counted in chunks, and an image's keypoints are never split between chunks.
        owners = self._owners[queries]
        cuts = np.searchsorted(owners, owners[KEYPOINT_BATCH_SIZE::KEYPOINT_BATCH_SIZE])
        parts = map(self._count_votes, np.split(queries, cuts), np.split(neighbours, cuts))
        scores, rows = (np.concatenate(column) for column in zip(*parts, strict=True))
        ranked = rows[np.argsort(-scores, kind="stable")].tolist()
        strong = np.count_nonzero(scores >= STRONG_SCORE)
        return ranked[:strong], ranked[strong:]

    def _similarity(self, rows: Array, columns: Array) -> Array:
        return serial_matmul(self._descriptors.take(rows, 0), self._descriptors.take(columns, 0).T)

    def _neighbours(self, is_query: Array, groups: Array, seed: int) -> Array:
        """Return each query keypoint's nearest neighbour outside its group, in one tree, or -1."""
        neighbours = np.full(len(is_query), -1, np.int32)
        for queries, rows in self._leaves(is_query, seed):
            similarity = self._similarity(queries, rows)
            np.putmask(similarity, groups[queries, None] == groups[rows], -np.inf)
            best = rows[similarity.argmax(axis=1)]
            neighbours[queries] = np.where(groups[best] == groups[queries], -1, best)
        return neighbours

    def _leaves(self, is_query: Array, seed: int) -> Iterator[tuple[Array, Array]]:
        """Build a random partition tree. Yield each leaf's (query keypoints, all keypoints)."""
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
            parts = np.array_split(rows, len(rows) // KEYPOINT_BATCH_SIZE + 1)
            nearest = np.hstack([self._similarity(p, pivots).argmax(1).astype("u1") for p in parts])
            sizes = np.bincount(nearest)
            if sizes.max() > 0.95 * len(rows):  # No pivot separates equal descriptors.
                pending += [rows[start::branches] for start in range(branches)]
            else:
                pending += np.split(rows[np.argsort(nearest, kind="stable")], sizes.cumsum()[:-1])

    def _count_votes(self, queries: Array, neighbours: Array) -> tuple[Array, Array]:
        """Return the scores of each image's best candidates, and those candidates as rows."""
        neighbours = np.sort(neighbours, axis=1)
        # A match that several trees have found votes only once.
        voters, trees = np.nonzero(np.diff(neighbours, axis=1, prepend=-1))
        matches = np.array([queries[voters], neighbours[voters, trees]])
        poses = keypoints.implied_poses(*self._points.take(matches))
        matches, poses = matches[:, poses >= 0], poses[poses >= 0]
        cosines = np.einsum("ij,ij->i", *self._descriptors[matches].astype(np.float32)) / 127**2
        shape = self._owners[-1] + 1, self._owners[-1] + 1, keypoints.POSES
        ballots = np.ravel_multi_index((*self._owners[matches], poses), shape)
        choices, votes = np.unique(ballots, return_inverse=True)
        scores = np.bincount(votes, cosines.clip(0, 1) ** VOTE_POWER)
        rows = np.column_stack(np.unravel_index(choices, shape))
        order = np.lexsort((-scores, rows[:, 0]))
        rank = np.arange(len(rows)) - np.searchsorted(rows[:, 0], rows[:, 0])
        best = order[(rank < CANDIDATES_PER_IMAGE) & (scores[order] > LEAST_SCORE)]
        return scores[best], rows[best]
