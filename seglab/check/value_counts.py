"""Counts of what masks hold, as stored, before any label scheme has had its say."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from seglab.core.sample import Array
from seglab.labels import NO_DATA, Colour, LabelScheme

Value = int | Colour
"""What one pixel of a stored mask holds."""

# A colour mask saved as JPEG has tens of thousands, and the rare ones say nothing new.
COLOURS_KEPT = 1024


def count_values(mask: Array) -> dict[Value, int]:
    """The pixels of each value or colour. Masks are long runs, so only the runs are sorted."""
    flat = codes(mask).ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    found, run_kinds = np.unique(flat[starts], return_inverse=True)
    pixels = np.bincount(run_kinds, np.diff(starts, append=flat.size)).astype(np.int64)
    if mask.ndim == 2:
        return dict(zip(found.tolist(), pixels.tolist(), strict=True))
    kept = np.argsort(-pixels, kind="stable")[:COLOURS_KEPT]
    pairs = zip(found[kept].tolist(), pixels[kept].tolist(), strict=True)
    return {(code >> 16, code >> 8 & 255, code & 255): count for code, count in pairs}


def codes(mask: Array) -> Array:
    """One number a pixel: the value itself, or its colour as 0xRRGGBB."""
    if mask.ndim == 2:
        return mask
    red, green, blue = (mask[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def meanings(labels: LabelScheme) -> dict[Value, int]:
    """The class, or the ignore label, of every value or colour that a scheme accepts."""
    if labels.stored_colours:
        return dict(labels.stored_colours)
    unchanged = [(value, value) for value in (*range(labels.num_classes), labels.ignore_label)]
    return {**dict(labels.stored_values or unchanged), NO_DATA: labels.ignore_label}


@dataclass
class ValueCounts:
    """How many pixels, and how many masks, hold each stored value. Class labels count as one."""

    pixels: Counter[Value] = field(default_factory=Counter)
    masks: Counter[Value] = field(default_factory=Counter)

    def add(self, counts: Mapping[Value, int]) -> None:
        """Count one more mask."""
        self.pixels.update(counts)
        self.masks.update(counts.keys())

    def __add__(self, other: ValueCounts) -> ValueCounts:
        return ValueCounts(self.pixels + other.pixels, self.masks + other.masks)

    @property
    def values(self) -> list[int]:
        """The plain values found, in order."""
        return sorted(value for value in self.pixels.keys() - {NO_DATA} if isinstance(value, int))

    @property
    def colours(self) -> list[Colour]:
        """The colours found, commonest first. Among colour masks, a wholly grey one is a colour."""
        if not any(isinstance(value, tuple) for value in self.pixels):
            return []
        ranked = (value for value, _ in self.pixels.most_common())
        return list(dict.fromkeys((v, v, v) if isinstance(v, int) else v for v in ranked))

    def by_class(self, labels: LabelScheme) -> Counter[int]:
        """The pixels of each class and of the ignore label. Unknown values are left out."""
        known, counts = meanings(labels), Counter[int]()
        for value in self.pixels.keys() & known.keys():
            counts[known[value]] += self.pixels[value]
        return counts
