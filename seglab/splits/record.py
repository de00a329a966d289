"""What a run was trained on and what it held out, by content. A checkpoint carries this."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

import numpy as np

from seglab.core.sample import Array
from seglab.duplicates.perceptual_hash import IMPRINT_BYTES, nearest_imprints
from seglab.index.dataset_index import DatasetIndex
from seglab.sources.source import Source

ROW = np.dtype(
    [
        ("name", "<u8"),
        ("file", "<u8"),
        ("labels", "<u8"),
        ("pixels", "<u8"),
        ("imprint", "u1", IMPRINT_BYTES),
        ("group", "<i4"),
        ("faulty", "?"),
    ]
)
"""One sample, as hashes. This is part of the checkpoint format."""
MOST_LOOK_ALIKES = 0.25


class Role(IntEnum):
    """What an image was to a model."""

    NEW = 0
    TRAINED = 1
    HELD_OUT = 2
    LOOK_ALIKE = 3
    """It resembles a training image, in data whose different images do that too."""


@dataclass(frozen=True, eq=False)
class DataRecord:
    """A `ROW` for each sample."""

    train: Array
    val: Array
    inherited: Array = field(default_factory=lambda: np.zeros(0, ROW))
    """What the weights that the run started from were trained on."""
    divided: bool = False
    """Val was held out of the stored train split."""

    @property
    def trained(self) -> Array:
        """All that the weights have seen."""
        return np.concatenate([self.train, self.inherited])

    def roles(self, rows: Array) -> tuple[Array, Array]:
        """The `Role` of each of these samples, and its row of `val` or -1.

        Each held-out image is found once, so a copy of it cannot make it count twice.
        """
        partners = np.full(len(rows), -1)
        self._pair(rows, partners, ("name", "file"), np.ones(len(rows), bool))
        trained = self.trained
        seen = _among(rows, trained, "file") | _among(rows, trained, "pixels")
        # Equal images, such as blank ones, can be on both sides: then as many are held out.
        for keys in (("file", "labels"), ("file",), ("pixels",)):
            self._pair(rows, partners, keys, _surplus(rows, trained, keys[0]) | ~seen)
        unknown = np.flatnonzero((partners < 0) & ~seen & ~_among(rows, self.val, "pixels"))
        known = np.concatenate([trained, self.val])
        nearest = nearest_imprints(rows["imprint"][unknown], known["imprint"])
        roles = np.where(seen, Role.TRAINED, Role.NEW)
        if len(alike := unknown[(nearest >= 0) & (nearest < len(trained))]):
            roles[alike] = Role.TRAINED if self._imprints_tell else Role.LOOK_ALIKE
        paired = set(partners.tolist())
        for index, partner in zip(unknown, (nearest - len(trained)).tolist(), strict=True):
            if partner >= 0 and partner not in paired and self._imprints_tell:
                partners[index] = partner
                paired.add(partner)
        return np.where(partners >= 0, Role.HELD_OUT, roles), partners

    @cached_property
    def _imprints_tell(self) -> bool:
        """False for data such as a fixed camera's, where unseen images look as if seen."""
        if len(self.val):
            seen, unseen = self.train, self.val
        else:
            seen, unseen = np.array_split(self.train, 2)
        matches = nearest_imprints(unseen["imprint"], seen["imprint"]) >= 0
        return bool(matches.sum() <= MOST_LOOK_ALIKES * len(matches))

    def shared(self) -> Array:
        """Which held-out samples have the very pixels of one that was trained on."""
        return _among(self.val, self.trained, "pixels")

    def _pair(self, rows: Array, partners: Array, keys: tuple[str, ...], allowed: Array) -> None:
        waiting: dict[tuple[int, ...], list[int]] = {}
        for partner in np.setdiff1d(np.arange(len(self.val)), partners)[::-1].tolist():
            waiting.setdefault(tuple(int(self.val[key][partner]) for key in keys), []).append(
                partner
            )
        for index in np.flatnonzero((partners < 0) & allowed & _among(rows, self.val, keys[0])):
            if queue := waiting.get(tuple(int(rows[key][index]) for key in keys)):
                partners[index] = queue.pop()


def rows_of(source: Source, contents: DatasetIndex) -> Array:
    """The rows of a source, or of a part of one. Each sample is a group of its own."""
    rows, at = np.zeros(len(source), ROW), source.positions
    rows["name"], rows["faulty"] = contents.names[at], contents.faulty[at]
    rows["group"] = np.arange(len(rows))
    for key in ("file", "labels"):
        rows[key] = contents.hashes[key][at]
    for key in ("pixels", "imprint"):
        rows[key] = contents.looks[key][at]
    return rows


def _among(rows: Array, others: Array, key: str) -> Array:
    return np.isin(rows[key], others[key]) & (rows[key] != 0)


def _surplus(rows: Array, trained: Array, key: str) -> Array:
    """Which samples occur more often among these than they did in training."""
    before, now = np.sort(trained[key]), np.sort(rows[key])
    counts = [
        each.searchsorted(rows[key], "right") - each.searchsorted(rows[key])
        for each in (now, before)
    ]
    return counts[0] > counts[1]
