"""The hashes by which a checkpoint recognises the images that it trained on or held out."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

import numpy as np

from seglab.core.console import with_progress
from seglab.core.sample import Array
from seglab.duplicates.signature import FLIP_MASKS, HASH_BYTES

ROW = np.dtype(
    [
        ("name", "<u8"),
        ("file", "<u8"),
        ("labels", "<u8"),
        ("pixels", "<u8"),
        ("perceptual_hash", "u1", HASH_BYTES),
        ("group", "<i4"),
        ("faulty", "?"),
    ]
)
"""How a checkpoint identifies one sample. The first five fields are hashes."""
MOST_FALSE_MATCHES = 0.25
# The largest Hamming distance at which two perceptual hashes count as the same image.
# Recompressed or darkened photos are mostly within 20 bits, and overexposed ones within 40.
# Unrelated photos are over 85 bits apart, and similar images of one kind nearly always over 45.
MOST_HASH_DISTANCE = 40
# Each sort key is made of 8 bytes of a perceptual hash, given here as (first byte, stride).
SORT_KEYS = [(first, stride) for stride in (1, 7) for first in range(HASH_BYTES)]
BITS_SET = np.unpackbits(np.arange(2**16, dtype=np.uint16)[:, None].view(np.uint8), 1).sum(1, "u1")
"""The number of set bits of each 16-bit value. NumPy has `bitwise_count` only from version 2."""


class Role(IntEnum):
    """How a model's training run used an image."""

    NEW = 0
    TRAINED = 1
    HELD_OUT = 2
    LOOK_ALIKE = 3
    """Its perceptual hash matches a training image, but so do those of many unseen images."""


@dataclass(frozen=True, eq=False)
class DataRecord:
    """The hashes of a run's training and validation samples, saved to recognise them later."""

    train: Array
    val: Array
    inherited: Array = field(default_factory=lambda: np.zeros(0, ROW))
    """The hashes of other samples that the weights have in effect been trained on: the training
    images of the initial weights, and the val images that have a duplicate in train.
    """
    divided: bool = False
    """Whether seglab held val out of the train split, instead of using the dataset's own val."""

    @property
    def trained(self) -> Array:
        """The hashes of all samples that the weights were trained on, in this or earlier runs."""
        return np.concatenate([self.train, self.inherited])

    def roles(self, rows: Array) -> tuple[Array, Array]:
        """Look up, by their hashes, whether samples were trained on, held out or never seen.

        Return each sample's `Role`, and its row number in `val` or -1. Each row of `val` is matched
        at most once, so a held-out image is never scored twice.
        """
        partners = np.full(len(rows), -1)
        self._match(rows, partners, ("name", "file"), np.ones(len(rows), bool))
        trained = self.trained
        seen = _among(rows, trained, "file") | _among(rows, trained, "pixels")
        # Identical images, such as blank ones, can be in both splits. Val gets as many as it had.
        for keys in (("file", "labels"), ("file",), ("pixels",)):
            surplus = Counter(rows[keys[0]].tolist()) - Counter(trained[keys[0]].tolist())
            is_spare = np.isin(rows[keys[0]], np.fromiter(surplus, np.uint64))
            self._match(rows, partners, keys, is_spare | ~seen)
        unknown = np.flatnonzero((partners < 0) & ~seen & ~_among(rows, self.val, "pixels"))
        known = np.concatenate([trained, self.val])
        nearest = nearest_hashes(rows["perceptual_hash"][unknown], known["perceptual_hash"])
        roles = np.where(seen, Role.TRAINED, Role.NEW)
        if len(alike := unknown[(nearest >= 0) & (nearest < len(trained))]):
            roles[alike] = Role.TRAINED if self._hashes_are_distinctive else Role.LOOK_ALIKE
        paired = set(partners.tolist())
        for index, partner in zip(unknown, (nearest - len(trained)).tolist(), strict=True):
            if partner >= 0 and partner not in paired and self._hashes_are_distinctive:
                partners[index] = partner
                paired.add(partner)
        return np.where(partners >= 0, Role.HELD_OUT, roles), partners

    @cached_property
    def _hashes_are_distinctive(self) -> bool:
        """False if different images often have matching hashes, as with a fixed camera."""
        seen, unseen = (self.train, self.val) if len(self.val) else np.array_split(self.train, 2)
        matches = nearest_hashes(unseen["perceptual_hash"], seen["perceptual_hash"]) >= 0
        return bool(matches.sum() <= MOST_FALSE_MATCHES * len(matches))

    def shared(self) -> Array:
        """For each val sample, whether the weights were trained on it or on a duplicate."""
        return _among(self.val, self.trained, "pixels")

    def _match(self, rows: Array, partners: Array, keys: tuple[str, ...], allowed: Array) -> None:
        """Fill in the `allowed` gaps of `partners` with unmatched val rows of the same `keys`."""
        waiting = defaultdict(list)
        for partner in np.setdiff1d(np.arange(len(self.val)), partners)[::-1].tolist():
            waiting[tuple(int(self.val[key][partner]) for key in keys)].append(partner)
        for index in np.flatnonzero((partners < 0) & allowed & _among(rows, self.val, keys[0])):
            if queue := waiting.get(tuple(int(rows[key][index]) for key in keys)):
                partners[index] = queue.pop()


def nearest_hashes(queries: Array, known: Array) -> Array:
    """For each perceptual hash in `queries`, return the index of its closest match in `known`.

    The index is -1 if no hash is within `MOST_HASH_DISTANCE` bits. Flipped images match, all-zero
    hashes match nothing, and ties go to the lowest index. Only hashes that sort next to each other
    are compared, so a few matches near the distance limit are missed.
    """
    usable = np.flatnonzero(known.any(axis=1))
    if not len(queries) or not len(usable):
        return np.full(len(queries), -1)
    rows = usable[np.unique(known[usable], axis=0, return_index=True)[1]]
    variants = (queries[:, None] ^ FLIP_MASKS).reshape(-1, HASH_BYTES)
    # One number holds distance and row, so its minimum is the nearest hash, then the lowest row.
    unmatched = (MOST_HASH_DISTANCE + 1) * len(known)
    best = np.full(len(variants), unmatched, np.int64)
    for first, stride in with_progress(SORT_KEYS, len(SORT_KEYS), "Recognising images"):
        columns = (first + stride * np.arange(8)) % HASH_BYTES
        keys, wanted = (h.take(columns, 1).view(">u8").ravel() for h in (known[rows], variants))
        order = np.argsort(keys, kind="stable")
        places = np.searchsorted(keys[order], wanted)
        for offset in range(-2, 2):
            adjacent = rows[order.take(places + offset, mode="clip")]
            differences = (variants ^ known.take(adjacent, axis=0)).view(np.uint16)
            distances = BITS_SET.take(differences).sum(axis=1, dtype=np.int64)
            best = np.minimum(best, distances * len(known) + adjacent)
    least = best.reshape(len(queries), -1).min(axis=1)
    return np.where((least < unmatched) & queries.any(axis=1), least % len(known), -1)


def _among(rows: Array, others: Array, key: str) -> Array:
    """For each row, whether its hash in the column `key` occurs in `others`. 0 never matches."""
    return np.isin(rows[key], others[key]) & (rows[key] != 0)
