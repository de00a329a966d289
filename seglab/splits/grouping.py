"""Groups the samples that a split must keep together: near duplicates, video frames and scenes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from seglab.core.formatting import counted
from seglab.core.sample import Array
from seglab.splits.links import Links, Pairs, components, pairs_sharing

SEGMENTS_TO_RESAMPLE = 5
"""A lone video is cut into this many segments for the bootstrap confidence interval."""


@dataclass(frozen=True)
class Grouping:
    """A group number for each sample, from 0 up, and phrases that describe what was grouped."""

    numbers: Array
    joined: tuple[str, ...] = ()
    keys: Sequence[str | None] | None = None
    """The user's name for each sample's group, such as its folder, where there is one."""

    @property
    def count(self) -> int:
        return int(self.numbers.max(initial=-1)) + 1

    def names(self, links: Links) -> list[str]:
        """Return each sample's group name: the user's, or else the group's first file name."""
        names: dict[int, str] = {}
        numbers = self.numbers.tolist()
        for index in links.order:
            key = self.keys[index] if self.keys else None
            names.setdefault(numbers[index], key or links.names[index])
        return [names[number] for number in numbers]


def groupings(links: Links, option: str, share: float) -> Iterator[Grouping]:
    """Yield the groupings that the option `dataset.group` allows, from coarsest to finest.

    A caller takes the first one that can separate the fraction `share` from the other samples.
    """
    count = len(links.source)
    if option == "none":
        yield Grouping(np.arange(count))
    elif option != "auto":
        by_folder = option == "folder"
        keys = (
            [name.rpartition("/")[0] or "." for name in links.names]
            if by_folder
            else links.captured(option)
        )
        named = counted(len(set(keys)), "folder" if by_folder else "named group")
        yield Grouping(components(count, pairs_sharing(keys)), (named,), keys)
    else:
        yield from _automatic(links, max(round(share * count), 1))


def independent_groups(links: Links, option: str) -> Array:
    """Return the coarsest grouping with two or more groups, for the bootstrap to resample."""
    for grouping in groupings(links, option, 1 / SEGMENTS_TO_RESAMPLE):
        if grouping.count > 1:
            break
    return grouping.numbers


def _automatic(links: Links, segment_length: int) -> Iterator[Grouping]:
    count = len(links.source)
    copies = _described(components(count, links.copies), "set", " of copies")
    listed = [links.source.group(index) for index in range(count)]
    if any(listed):
        named = counted(len(set(filter(None, listed))), "listed group")
        yield Grouping(
            components(count, pairs_sharing(listed), links.copies), (named, *copies), listed
        )
        return
    frames = [pair for run in links.runs for pair in itertools.pairwise(run)]
    runs = _described(components(count, frames), "run", " of frames")
    for depth in range(1, max(map(len, links.scenes), default=0) + 1):
        keys = ["/".join(folders[:depth]) for folders in links.scenes]
        if scenes := pairs_sharing(keys):
            named = counted(len(set(filter(None, keys))), "folder")
            yield Grouping(
                components(count, scenes, frames, links.copies), (named, *runs, *copies), keys
            )
    yield Grouping(components(count, frames, links.copies), (*runs, *copies))
    if frames:
        cut = f"{runs[0]}, cut into stretches of about {segment_length:,} to leave a choice"
        yield Grouping(_video_segments(links, frames, segment_length), (cut, *copies))


def _video_segments(links: Links, frames: Pairs, longest: int) -> Array:
    """Return groups in which each long run of frames is cut into segments of about `longest`."""
    count = len(links.source)
    run_of, copy_of = components(count, frames), components(count, links.copies)
    # In a slow pan each frame is a near duplicate of the next. Such chains are cut as well.
    chained = np.bincount(copy_of)[copy_of] > longest
    kept = [(a, b) for a, b in links.copies if not (chained[a] and run_of[a] == run_of[b])]
    unit_of = components(count, links.identical, kept).tolist()
    sizes, group_of = np.bincount(unit_of), components(count, frames, links.copies).tolist()
    filled = np.zeros(count, int)
    last_segment = np.maximum(np.rint(np.bincount(group_of) / longest) - 1, 0)
    segment_of: dict[int, tuple[int, float]] = {}
    for index in links.order:
        if (unit := unit_of[index]) not in segment_of:
            group = group_of[index]
            segment_of[unit] = group, min(filled[group] // longest, last_segment[group])
            filled[group] += sizes[unit]
    return components(count, pairs_sharing(segment_of[unit] for unit in unit_of))


def _described(numbers: Array, noun: str, of: str) -> tuple[str, ...]:
    sizes = np.bincount(numbers)
    sizes = sizes[sizes > 1]
    return (f"{counted(len(sizes), noun)}{of} ({sizes.sum():,} images)",) if len(sizes) else ()
