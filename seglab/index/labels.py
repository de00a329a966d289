"""Label statistics from the dataset index: mask values, class counts and class weights."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import numpy as np

from seglab.core.errors import ConfigError
from seglab.core.sample import Array
from seglab.index.dataset_index import DatasetIndex, Value, value_of
from seglab.index.masks import COLOUR_BIT, VALUE
from seglab.labels import NO_DATA, Colour


@dataclass
class ValueCounts:
    """How many pixels and how many masks have each value or colour. An image label is one pixel."""

    pixels: Counter[Value] = field(default_factory=Counter)
    masks: Counter[Value] = field(default_factory=Counter)

    @property
    def values(self) -> list[int]:
        """The sorted values of the single-channel (not RGB) masks, excluding `NO_DATA`."""
        return sorted(value for value in self.pixels.keys() - {NO_DATA} if isinstance(value, int))

    @property
    def colours(self) -> list[Colour]:
        """The RGB colours in the masks, commonest first. Empty if no mask is in colour.

        If only some masks are in colour, each value `v` of the others is listed as `(v, v, v)`.
        """
        if not any(isinstance(value, tuple) for value in self.pixels):
            return []
        ranked = (value for value, _ in self.pixels.most_common())
        return list(dict.fromkeys((v, v, v) if isinstance(v, int) else v for v in ranked))


class LabelStatistics:
    """Class counts and mask values for a split's samples. `positions` selects a subset."""

    def __init__(self, index: DatasetIndex, positions: Array | None = None) -> None:
        self.index, self.labels = index, index.source.labels
        self.positions = np.arange(len(index.source)) if positions is None else positions
        self.samples = len(self.positions)
        self._included = np.isin(np.arange(len(index.source)), self.positions)

    def where(self, flags: Array) -> list[int]:
        """Return the `self.positions` at which `flags`, a boolean per sample, is true."""
        return np.flatnonzero(flags & self._included).tolist()

    def rows(self, table: Array) -> Array:
        """Return the rows of `table` whose `sample` column is one of `self.positions`."""
        return table.compress(self._included[table["sample"]])

    @property
    def readable(self) -> list[int]:
        """The positions of the samples whose files all decode and match in size and orientation."""
        return self.where(~self.index.records.samples["failed"])

    @cached_property
    def damaged(self) -> Array:
        """For each sample of the whole split, whether JPEG or smooth resizing spoilt its mask."""
        samples = self.index.records.samples
        is_thresholded = self.labels.num_classes == 2 and len(self.labels.stored_values) == 256
        return (samples["jpeg_mask"] | samples["blended_mask"]) & (not is_thresholded)

    @cached_property
    def palette(self) -> dict[tuple[Colour, int], int]:
        """Maps each (RGB colour, palette index) in the masks to one sample that uses it."""
        values = self.index.records.values
        rows = self.rows(values.compress(values["palette"]))[["palette", "key", "sample"]].tolist()
        return {(cast(Colour, value_of(colour)), index): at for colour, index, at in rows}

    @cached_property
    def class_rows(self) -> Array:
        return self.rows(self.index.class_rows)

    @cached_property
    def class_counts(self) -> list[int]:
        """The number of pixels of each class. For classification, the number of images."""
        return self._by_class(self.class_rows["count"])

    @cached_property
    def samples_by_class(self) -> list[int]:
        """For each class, the number of samples in which it occurs."""
        return self._by_class(None)

    @property
    def ignored_pixels(self) -> int:
        rows = self.class_rows
        return int(rows["count"][rows["class"] == self.labels.ignore_label].sum())

    @property
    def wholly_ignored(self) -> list[int]:
        """The positions of the masks in which every pixel has the ignore label."""
        samples, classes = self.class_rows["sample"], self.labels.num_classes
        found = np.setdiff1d(samples, samples[self.class_rows["class"] < classes])
        return found[~self.index.faulty[found]].tolist() if classes else []

    def _by_class(self, weights: Array | None) -> list[int]:
        totals = np.bincount(self.class_rows["class"], weights, self.labels.num_classes)
        return totals[: self.labels.num_classes].astype(np.int64).tolist()


def all_values(splits: Iterable[LabelStatistics]) -> ValueCounts:
    """Count the values or colours in all the mask files of the given splits."""
    rows = np.concatenate([np.zeros(0, VALUE), *(s.rows(s.index.records.values) for s in splits)])
    keys, row_of, masks = np.unique(rows["key"], return_inverse=True, return_counts=True)
    values = list(map(value_of, keys.tolist()))
    pixels = np.bincount(row_of, rows["pixels"]).astype(np.int64)
    counts = (Counter(dict(zip(values, each.tolist(), strict=True))) for each in (pixels, masks))
    return ValueCounts(*counts)


def values_found(splits: Collection[LabelStatistics]) -> ValueCounts:
    """Like `all_values`, but skip the stray values of damaged masks, if most masks are intact."""
    intact = [LabelStatistics(s.index, np.array(s.where(~s.damaged), int)) for s in splits]
    most_are_intact = 2 * sum(s.samples for s in intact) > sum(s.samples for s in splits)
    return all_values(intact if most_are_intact else splits)


def classes_are_colours(splits: Collection[LabelStatistics]) -> bool:
    """Return whether palette masks should be read as RGB colours instead of palette indices.

    They should if other masks are RGB, or if a colour's palette index differs between masks.
    """
    pairs = {pair for split in splits for pair in split.palette}
    colours, indices = ({pair[side] for pair in pairs} for side in (0, 1))
    is_shuffled = len(pairs) > len(colours) >= len(indices)
    return is_shuffled or bool(pairs and all_values(splits).colours)


def mask_value_counts(index: DatasetIndex) -> Iterator[dict[int, int]]:
    """Yield a {mask value: number of pixels} dict for each sample. It is empty for an RGB mask."""
    rows = index.raw_records.values
    rows = rows.compress(rows["key"] < COLOUR_BIT)
    values, pixels = rows["key"].tolist(), rows["pixels"].tolist()
    bounds = rows["sample"].searchsorted(np.arange(len(index.source) + 1)).tolist()
    for start, stop in itertools.pairwise(bounds):
        yield dict(zip(values[start:stop], pixels[start:stop], strict=True))


def frequency_weights(counts: Sequence[float] | Array, power: float) -> Array:
    """Return class weights: each class's frequency raised to `power`, scaled to a mean of 1."""
    counts = np.asarray(counts)
    # A class that never occurs gets the count of the rarest class that does.
    counts = np.maximum(counts, counts[counts > 0].min() if counts.any() else 1)
    weights = (counts / counts.sum()) ** power
    return weights / weights.mean()


def balanced_chances(index: DatasetIndex, positions: Array) -> Array:
    """Return each sample's probability under class-balanced sampling.

    A class is drawn uniformly, and then a sample that contains it. A sample without any class is as
    likely as the least likely of the others.
    """
    shown = [index.classes[position] or () for position in positions.tolist()]
    samples = Counter(number for classes in shown for number in classes)
    if not samples:
        raise ConfigError(
            "loader.balance_classes: no training sample shows a class, as with matting. "
            "Leave it out, or use loader.sampler."
        )
    chances = np.array([sum(1 / samples[number] for number in classes) for classes in shown])
    chances = np.maximum(chances, chances[chances > 0].min())
    return chances / chances.sum()
