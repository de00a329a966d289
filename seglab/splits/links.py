"""Which samples of a source belong together: as copies, as frames of a video, or by their names."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property

import numpy as np

from seglab.core.console import with_progress
from seglab.core.errors import ConfigError
from seglab.core.sample import Array, classes_of
from seglab.duplicates.search import find_copies
from seglab.duplicates.video_frames import find_runs
from seglab.index.dataset_index import DatasetIndex, code_version
from seglab.io.cache import digest_of
from seglab.sources.source import Source

Pairs = Sequence[tuple[int, int]]
SHORTEST_SERIES = 5


class Links:
    """The pairs of samples that each kind of likeness joins, in a source or a part of one."""

    def __init__(self, source: Source, contents: DatasetIndex) -> None:
        self.source, self._contents, self._positions = source, contents, source.positions

    @cached_property
    def names(self) -> list[str]:
        return [self.source.name(index) for index in range(len(self.source))]

    @cached_property
    def order(self) -> list[int]:
        """The samples as a file manager lists them, with `9` before `10`."""
        keys = [_natural(name) for name in self.names]
        return sorted(range(len(keys)), key=keys.__getitem__)

    @cached_property
    def identical(self) -> Pairs:
        return identical_pairs(self._contents.looks[self._positions])

    @cached_property
    def copies(self) -> Pairs:
        """Identical images, and those that were mirrored, cropped, brightened or saved again."""
        return [*self.identical, *altered_copies([(self._contents, self._positions)])]

    @cached_property
    def runs(self) -> list[list[int]]:
        """Each run of neighbouring frames, in order."""
        if not self._contents.compared:
            return []
        pixels = self._contents.looks["pixels"][self._positions]
        return _remembered(self._contents, ("runs", self.names, pixels.tobytes()), self._find_runs)

    @cached_property
    def listed(self) -> Pairs:
        """By a list's group column."""
        return pairs_sharing(map(self.source.group, range(len(self.source))))

    @cached_property
    def scenes(self) -> list[tuple[str, ...]]:
        """The folders above each image, less those that all share or that stand for its class."""
        paths = [tuple(name.split("/")[:-1]) for name in self.names]
        shared = next(
            (n for n, level in enumerate(zip(*paths, strict=False)) if len(set(level)) > 1), None
        )
        paths = [path[min(map(len, paths)) if shared is None else shared :] for path in paths]
        labels = [self.source.label(index) for index in range(len(paths))]
        if None in labels:
            return paths
        folders_of, labels_in = defaultdict(set), defaultdict(set)
        for path, label in zip(paths, labels, strict=True):
            folders_of[label].add(path[:1])
            labels_in[path[:1]].add(label)
        names = self.source.labels.names
        return [
            path[1:]
            if len(folders_of[label]) == len(labels_in[path[:1]]) == 1
            else tuple(part for part in path if part not in (names[n] for n in classes_of(label)))
            for path, label in zip(paths, labels, strict=True)
        ]

    def captured(self, pattern: str) -> list[str]:
        """What the pattern's first brackets find in each path, or else in its file name."""
        search, keys = re.compile(pattern).search, []
        for name in self.names:
            found = search(name) or search(name.rpartition("/")[2])
            if not (found and found[1]):
                raise ConfigError(
                    f"dataset.group={pattern} finds no group in '{name}'. Its first brackets must "
                    "capture some text in every image's path."
                )
            keys.append(found[1])
        return keys

    def _find_runs(self) -> list[list[int]]:
        signatures = self._contents.signatures(self._positions)
        copy_of, runs = components(len(signatures), self.copies), []
        candidates = _series(self.names, self.order)
        for members in with_progress(candidates, len(candidates), "Looking for videos"):
            # Copies that are filed beside their frames would hide the run.
            originals = [members[at] for at in sorted(np.unique(copy_of[members], True)[1])]
            for series in (members, originals) if len(originals) < len(members) else (members,):
                found = find_runs([signatures[index] for index in series])
                runs += [series[run.start : run.stop] for run in found]
        return [run for run in runs if len(run) > 2 or copy_of[run[0]] != copy_of[run[-1]]]


def identical_pairs(looks: Array) -> Pairs:
    """Images with the same pixels. Blank ones have nothing to give away."""
    telling = (looks["pixels"] != 0) & ~looks["blank"]
    return pairs_sharing(
        p if t else None for p, t in zip(looks["pixels"].tolist(), telling, strict=True)
    )


def altered_copies(parts: Sequence[tuple[DatasetIndex, Array]]) -> Pairs:
    """Copies that differ in their pixels, among samples of these sources, numbered in turn."""
    pixels = np.concatenate([contents.looks["pixels"][positions] for contents, positions in parts])
    # In the order of their hashes, so that neither names nor order change what is found.
    distinct, first = np.unique(pixels, return_index=True)
    if not all(contents.compared for contents, _ in parts):
        return []

    def search() -> list[list[int]]:
        signatures = [s for contents, positions in parts for s in contents.signatures(positions)]
        return [[int(a), int(b)] for a, b in find_copies([signatures[index] for index in first])]

    found = _remembered(parts[0][0], ("copies", distinct.tobytes()), search)
    return [(int(first[a]), int(first[b])) for a, b in found]


def pairs_sharing(keys: Iterable[Hashable]) -> Pairs:
    """Each position with the first that has its key. An empty key joins nothing."""
    first: dict[Hashable, int] = {}
    pairs = ((first.setdefault(key, index), index) for index, key in enumerate(keys) if key)
    return [pair for pair in pairs if pair[0] != pair[1]]


def components(count: int, *links: Pairs) -> Array:
    """A number for each sample, shared by all that the links join, and counted from 0."""
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    ends = np.concatenate([np.reshape(pairs, (-1, 2)) for pairs in ([], *links)]).astype(np.int64)
    graph = coo_matrix((np.ones(len(ends), bool), ends.T), (count, count))
    return connected_components(graph, directed=False)[1]


def _remembered(
    contents: DatasetIndex, question: object, answer: Callable[[], list[list[int]]]
) -> list[list[int]]:
    key = digest_of((question, code_version()))
    value = contents.memory.recall([key]).get(key)
    if value is None:
        value = json.dumps(answer()).encode()
        contents.memory.keep({key: value})
    return json.loads(value)


def _series(names: Sequence[str], order: Sequence[int]) -> list[list[int]]:
    """What may be a video: a folder, one camera's files in it, or numbered folders' files."""
    folders, cameras, across = defaultdict(list), defaultdict(list), defaultdict(list)
    for index in order:
        folder, _, file = names[index].rpartition("/")
        number = max(re.finditer(r"\d+|$", file), key=lambda found: len(found[0]))
        folders[folder].append(index)
        cameras[folder, file[number.end() :] if number[0] else file].append(index)
    for (folder, _), (first, *others) in cameras.items():
        if not others:
            across[re.sub(r"\d+", "#", folder), names[first].rpartition("/")[2]].append(first)
    parts = [*cameras.values(), *across.values()]
    found = [*folders.values(), *(part for part in parts if len(part) >= SHORTEST_SERIES)]
    return [list(members) for members in dict.fromkeys(map(tuple, found))]


def _natural(name: str) -> list[str]:
    stem = name.rpartition(".")[0] or name
    return [part.zfill(24) if part.isdigit() else part for part in re.split(r"(\d+)", stem)]
