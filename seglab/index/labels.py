"""Queries of the dataset index about labels: stored mask values, class counts and class balance."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from seglab.core.errors import ConfigError
from seglab.core.sample import Array
from seglab.index.dataset_index import (
    DatasetIndex,
    Value,
    colour_of,
    value_keys,
    value_of,
)
from seglab.labels import NO_DATA, Colour


@dataclass
class ValueCounts:
    """How many pixels, and how many masks, hold each stored value. An image label counts as one."""

    pixels: Counter[Value] = field(default_factory=Counter)
    masks: Counter[Value] = field(default_factory=Counter)

    @classmethod
    def of(cls, rows: Array) -> ValueCounts:
        """Add up rows of the index's table of values."""
        keys, row_of, masks = np.unique(value_keys(rows), return_inverse=True, return_counts=True)
        values = list(map(value_of, keys.tolist()))
        pixels = np.bincount(row_of, rows["pixels"]).astype(np.int64)
        return cls(*(Counter(dict(zip(values, n.tolist(), strict=True))) for n in (pixels, masks)))

    def __add__(self, other: ValueCounts) -> ValueCounts:
        return ValueCounts(self.pixels + other.pixels, self.masks + other.masks)

    @property
    def values(self) -> list[int]:
        """The plain values, in order."""
        return sorted(value for value in self.pixels.keys() - {NO_DATA} if isinstance(value, int))

    @property
    def colours(self) -> list[Colour]:
        """The colours, commonest first. If any mask is in colour, grey values count as colours."""
        if not any(isinstance(value, tuple) for value in self.pixels):
            return []
        ranked = (value for value, _ in self.pixels.most_common())
        return list(dict.fromkeys((v, v, v) if isinstance(v, int) else v for v in ranked))


class LabelStatistics:
    """The labels of the samples at `positions` of an index, or of all its samples."""

    def __init__(self, index: DatasetIndex, positions: Array | None = None) -> None:
        self.index, self.labels = index, index.source.labels
        self.positions = np.arange(len(index.source)) if positions is None else positions
        self.samples = len(self.positions)
        self._is_chosen = np.zeros(len(index.source), bool)
        self._is_chosen[self.positions] = True

    def flagged(self, flags: Array) -> list[int]:
        """The positions of the chosen samples whose flag is set. `flags` covers the whole index."""
        return np.flatnonzero(flags & self._is_chosen).tolist()

    @property
    def readable(self) -> list[int]:
        """The positions of the samples whose files can all be read and fit together."""
        return self.flagged(~self.index.records.samples["failed"])

    @cached_property
    def mask_values(self) -> ValueCounts:
        """The counts of the values or colours that the masks store."""
        return ValueCounts.of(self._rows("values", self._is_chosen))

    @cached_property
    def undamaged_values(self) -> ValueCounts:
        """`mask_values` without the masks that are `damaged`."""
        if not self.flagged(self.damaged):
            return self.mask_values
        return ValueCounts.of(self._rows("values", self._is_chosen & ~self.damaged))

    @cached_property
    def damaged(self) -> Array:
        """For each sample of the index, whether its mask is a JPEG or was smoothly resized."""
        samples = self.index.records.samples
        is_thresholded = self.labels.num_classes == 2 and len(self.labels.stored_values) == 256
        return (samples["jpeg_mask"] | samples["blended_mask"]) & (not is_thresholded)

    @cached_property
    def palette(self) -> dict[tuple[Colour, int], int]:
        """Each (colour, palette index) that some mask uses, with the position of such a mask."""
        owners = self.index.records.owners("palette")
        rows = self._rows("palette", self._is_chosen).tolist()
        found = dict(zip(rows, owners[self._is_chosen[owners]].tolist(), strict=True))
        return {(colour_of(code), index): at for (code, index), at in found.items()}

    @cached_property
    def class_rows(self) -> Array:
        """The rows of `DatasetIndex.class_rows` that belong to these samples."""
        return self.index.class_rows.compress(self._is_chosen[self.index.class_rows["sample"]])

    @cached_property
    def class_counts(self) -> list[int]:
        """The pixels of each class, or for image labels the images."""
        return self._by_class(self.class_rows["count"])

    @cached_property
    def samples_by_class(self) -> list[int]:
        """How many samples show each class."""
        return self._by_class(None)

    @property
    def ignored_pixels(self) -> int:
        """How many pixels the scheme maps to the ignore label."""
        rows = self.class_rows
        return int(rows["count"][rows["class"] == self.labels.ignore_label].sum())

    @property
    def wholly_ignored(self) -> list[int]:
        """The positions of the masks in which every pixel has the ignore label."""
        samples, is_ignored = self.class_rows["sample"], self.class_rows["class"] >= self._classes
        found = np.setdiff1d(samples[is_ignored], samples[~is_ignored])
        return found[~self.index.faulty[found]].tolist() if self._classes else []

    @property
    def has_unknown_labels(self) -> bool:
        """Whether any mask holds a value that the scheme lacks."""
        return bool(self.index.unknown_labels[self.positions].any())

    @property
    def _classes(self) -> int:
        return self.labels.num_classes

    def _rows(self, table: str, is_chosen: Array) -> Array:
        records = self.index.records
        return records.tables[table].compress(is_chosen[records.owners(table)])

    def _by_class(self, weights: Array | None) -> list[int]:
        totals = np.bincount(self.class_rows["class"], weights, self._classes)
        return totals[: self._classes].astype(np.int64).tolist()


def values_found(splits: Iterable[LabelStatistics]) -> ValueCounts:
    """The stored values of some splits. Damaged masks are left out, unless most are damaged."""
    splits = list(splits)
    damaged = sum(len(split.flagged(split.damaged)) for split in splits)
    if 2 * damaged < sum(split.samples for split in splits):
        return sum((split.undamaged_values for split in splits), ValueCounts())
    return sum((split.mask_values for split in splits), ValueCounts())


def hides_colours(splits: Iterable[LabelStatistics]) -> bool:
    """Whether the classes of palette masks are their colours, and not their indices.

    That is so if other masks are in colour, or if the palettes number one colour differently.
    """
    splits = list(splits)
    pairs = {pair for split in splits for pair in split.palette}
    colours, indices = ({pair[side] for pair in pairs} for side in (0, 1))
    is_shuffled = len(pairs) > len(colours) >= len(indices)
    return is_shuffled or (bool(pairs) and any(split.mask_values.colours for split in splits))


def mask_value_counts(index: DatasetIndex) -> Iterator[dict[int, int]]:
    """For each sample, the number of pixels of each value of its mask. Colours are left out."""
    rows, owners = index.scanned.tables["values"], index.scanned.owners("values")
    plain = ~rows["colour"]
    values, pixels = rows["code"][plain].tolist(), rows["pixels"][plain].tolist()
    bounds = owners[plain].searchsorted(np.arange(len(index.source) + 1)).tolist()
    for start, stop in itertools.pairwise(bounds):
        yield dict(zip(values[start:stop], pixels[start:stop], strict=True))


def frequency_weights(counts: Sequence[float] | Array, power: float) -> Array:
    """Each class's share of the counts to this power, scaled to a mean of 1."""
    counts = np.asarray(counts)
    # A class that was not found is taken to be as rare as the rarest that was.
    counts = np.maximum(counts, counts[counts > 0].min() if counts.any() else 1)
    weights = (counts / counts.sum()) ** power
    return weights / weights.mean()


def balanced_chances(index: DatasetIndex, positions: Array) -> Array:
    """Each sample's probability, if a class is drawn uniformly and then a sample that shows it.

    A sample that shows no class is as likely as the least likely of the others.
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
