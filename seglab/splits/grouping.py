"""Groups samples that must stay in the same split: near duplicates, video frames and folders."""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from seglab.core.console import with_progress
from seglab.core.errors import ConfigError
from seglab.core.formatting import counted
from seglab.core.sample import Array, classes_of
from seglab.duplicates.search import components, find_copies
from seglab.duplicates.signature import Signature
from seglab.duplicates.video_frames import find_runs
from seglab.index.dataset_index import DatasetIndex
from seglab.sources.files import FileSource
from seglab.sources.source import Source

Pairs = Sequence[tuple[int, int]]
SHORTEST_SEQUENCE = 5
LARGEST_SCENE_EXCESS = 0.2
"""Folders are storage, not scenes, if even the smallest exceeds the val fraction by this much."""


class Relations:
    """Lazily finds the samples of a split that are duplicates, video frames or in one folder."""

    def __init__(self, source: Source, index: DatasetIndex) -> None:
        self.source, self.index, self.positions = source, index, source.positions

    @cached_property
    def hashes(self) -> Array:
        return self.index.image_hashes[self.positions]

    @cached_property
    def names(self) -> list[str]:
        return [self.source.name(index) for index in range(len(self.source))]

    @cached_property
    def order(self) -> list[int]:
        """The sample indices, sorted naturally by file name, so that `9` comes before `10`."""
        parts = (re.split(r"(\d+)", name.rpartition(".")[0] or name) for name in self.names)
        keys = [[part.zfill(24) if part.isdigit() else part for part in name] for name in parts]
        return sorted(range(len(keys)), key=keys.__getitem__)

    @cached_property
    def copies(self) -> Pairs:
        """The pairs of sample indices whose images are identical or near duplicates."""
        return [*identical_pairs(self.hashes), *altered_copies([self])]

    @cached_property
    def frames(self) -> Pairs:
        """The pairs of sample indices whose images are neighbouring frames of a video."""
        if not self.index.compared:
            return []
        question = "runs", self.names, self.hashes["pixels"].tobytes()
        runs = self.index.cache.memoize(question, self._find_runs)
        return [pair for run in runs for pair in itertools.pairwise(run)]

    def scenes(self) -> list[tuple[str, ...]]:
        """For each image, the names of the folders in its path, which may identify its scene.

        Folders that all the images share, and folders that only give the class, are left out.
        """
        paths = [tuple(name.split("/")[:-1]) for name in self.names]
        common = len(os.path.commonprefix(paths))  # noqa: RUF071 (these are tuples of folders)
        paths = [path[common:] for path in paths]
        labels = [self.source.label(index) for index in range(len(paths))]
        if None in labels:
            return paths
        folders_of, labels_in = defaultdict(set), defaultdict(set)
        for path, label in zip(paths, labels, strict=True):
            folders_of[label].add(path[:1])
            labels_in[path[:1]].add(label)
        names = self.source.labels.names
        # A class folder has a class's name, or is the top folder of exactly one class.
        return [
            path[1:]
            if len(folders_of[label]) == len(labels_in[path[:1]]) == 1
            else tuple(part for part in path if part not in (names[n] for n in classes_of(label)))
            for path, label in zip(paths, labels, strict=True)
        ]

    def _find_runs(self) -> list[list[int]]:
        copy_of, runs = components(len(self.source), self.copies), []
        sequences = _frame_sequences(self.names, self.order)
        for members in with_progress(sequences, len(sequences), "Looking for videos"):
            # Augmented copies between the frames would hide a run, so also search without them.
            originals = sorted(np.unique(copy_of[members], return_index=True)[1])
            variants = dict.fromkeys([tuple(range(len(members))), tuple(originals)])
            found = find_runs(self.index.signatures(self.positions[members]), [*variants])
            runs += [[members[at] for at in run] for run in found]
        return [run for run in runs if len(run) > 2 or copy_of[run[0]] != copy_of[run[-1]]]


def identical_pairs(hashes: Array) -> Pairs:
    """Return pairs of pixel-identical images. Blank images are left out, as they leak nothing."""
    return pairs_sharing(np.where(hashes["blank"], 0, hashes["pixels"]).tolist())


def altered_copies(parts: Sequence[Relations], queries: Array | None = None) -> Pairs:
    """Find the near duplicates of `queries`, or of all. Indices run through all the `parts`."""
    if not all(part.index.compared for part in parts):
        return []
    pixels = np.concatenate([part.hashes["pixels"] for part in parts])
    # Sorting by pixel hash makes the result independent of the files' names and order.
    hashes, samples, hash_of = np.unique(pixels, return_index=True, return_inverse=True)
    searched = np.unique(hash_of if queries is None else hash_of[queries])
    part_of = np.repeat(range(len(parts)), [len(part.source) for part in parts])[samples]
    position_of = np.concatenate([part.positions for part in parts])[samples]

    def load(images: Array) -> list[Signature | None]:
        loaded = [
            iter(part.index.signatures(position_of[images[part_of[images] == number]]))
            for number, part in enumerate(parts)
        ]
        return [next(loaded[number]) for number in part_of[images]]

    question, cache = ("copies", hashes.tobytes(), searched.tobytes()), parts[0].index.cache
    found = cache.memoize(question, lambda: find_copies(hashes, load, cache, searched))
    return [(int(samples[a]), int(samples[b])) for a, b in found]


def pairs_sharing(keys: Iterable[Hashable]) -> Pairs:
    """Pair each repeated key with its first occurrence: "aba" gives [(0, 2)]. Skip falsy keys."""
    first: dict[Hashable, int] = {}
    pairs = ((first.setdefault(key, index), index) for index, key in enumerate(keys) if key)
    return [pair for pair in pairs if pair[0] != pair[1]]


def _frame_sequences(names: Sequence[str], order: Sequence[int]) -> list[list[int]]:
    """Return lists of file indices that, judging by the paths, may each be a video.

    Files are listed by folder, by camera (`007_left.jpg`) and across folders (`frame7/img.jpg`).
    """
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
    found = [*folders.values(), *(part for part in parts if len(part) >= SHORTEST_SEQUENCE)]
    return [list(members) for members in dict.fromkeys(map(tuple, found)) if len(members) > 1]


@dataclass(frozen=True)
class Grouping:
    """Assigns samples to groups. A group is never divided between train and val."""

    numbers: Array
    joined: tuple[str, ...] = ()
    """Describes what was grouped, as in "3 folders"."""
    keys: Sequence[str | None] | None = None
    """The user's name for each sample's group, such as its folder, where there is one."""

    @property
    def count(self) -> int:
        return int(self.numbers.max(initial=-1)) + 1


def groupings(relations: Relations, option: str, share: float) -> Iterator[Grouping]:
    """Yield candidate ways to group related samples for a train/val split, coarsest first.

    `option` is the value of `dataset.group`, and `share` is the fraction that will be held out.
    """
    count, source = len(relations.source), relations.source

    def described(pairs: Pairs, noun: str, of: str) -> tuple[str, ...]:
        sizes = np.bincount(components(count, pairs))
        sizes = sizes[sizes > 1]
        return (f"{counted(len(sizes), noun)} {of} ({sizes.sum():,} images)",) if pairs else ()

    def by_keys(keys: Sequence[str | None], noun: str, pairs: Pairs = (), *joined: str) -> Grouping:
        named = counted(len(set(filter(None, keys))), noun)
        return Grouping(components(count, pairs_sharing(keys), pairs), (named, *joined), keys)

    if option == "none":
        pairs = identical_pairs(relations.hashes)
        yield Grouping(components(count, pairs), described(pairs, "set", "of identical images"))
        return
    if option != "auto":
        named = [_group_name(option, name) for name in relations.names]
        yield by_keys(named, "folder" if option == "folder" else "named group")
        return
    linked = described(relations.copies, "set", "of copies")
    listed = [source.group(index) for index in range(count)]
    groups = source.whole.groups if isinstance(source.whole, FileSource) else None
    if any(listed) and not (groups and groups.guessed_from):
        yield by_keys(listed, "listed group", relations.copies, *linked)
        return
    # A column that seglab chose may be finer than the scenes or videos, so it only adds to them.
    same_id = pairs_sharing(listed)
    linked += described(same_id, "set", f"with one {groups.guessed_from}") if groups else ()
    runs = described(relations.frames, "run", "of frames")
    pairs, scenes = [*relations.frames, *relations.copies, *same_id], relations.scenes()
    for depth in range(1, max(map(len, scenes), default=0) + 1):
        keys = ["/".join(folders[:depth]) for folders in scenes]
        sizes = Counter(keys).values()
        if pairs_sharing(keys) and min(sizes) <= (share + LARGEST_SCENE_EXCESS) * count:
            yield by_keys(keys, "folder", pairs, *runs, *linked)
    yield Grouping(components(count, pairs), (*runs, *linked), listed)
    if runs:
        segment_length = max(round(share * count), 1)
        cut = f"{runs[0]}, cut into segments of about {segment_length:,} to allow a split"
        yield Grouping(_video_segments(relations, segment_length, same_id), (cut, *linked))


def _group_name(pattern: str, name: str) -> str:
    """Return an image's folder, or else what the regex captures from its path or file name."""
    folder, _, file = name.rpartition("/")
    if pattern == "folder":
        return folder or "."
    found = re.search(pattern, name) or re.search(pattern, file)
    if not (found and found[1]):
        raise ConfigError(
            f"dataset.group={pattern} finds no group in '{name}'. Its first brackets must "
            "capture some text in every image's path."
        )
    return found[1]


def _video_segments(relations: Relations, longest: int, joined: Pairs) -> Array:
    """Group long videos in segments of about `longest` frames, separating no `joined` pair."""
    count, frames = len(relations.source), relations.frames
    run_of, copy_of = components(count, frames), components(count, relations.copies)
    # In a slow pan each frame is a near duplicate of the next. Such chains are cut as well.
    chained = np.bincount(copy_of)[copy_of] > longest
    kept = [(a, b) for a, b in relations.copies if not (chained[a] and run_of[a] == run_of[b])]
    unit_of = components(count, identical_pairs(relations.hashes), kept, joined).tolist()
    sizes, group_of = np.bincount(unit_of), components(count, frames, relations.copies).tolist()
    filled = np.zeros(count, int)
    last_segment = np.maximum(np.rint(np.bincount(group_of) / longest) - 1, 0)
    segment_of: dict[int, tuple[int, float]] = {}
    for index in relations.order:
        if (unit := unit_of[index]) not in segment_of:
            group = group_of[index]
            segment_of[unit] = group, min(filled[group] // longest, last_segment[group])
            filled[group] += sizes[unit]
    return components(count, pairs_sharing(segment_of[unit] for unit in unit_of))
