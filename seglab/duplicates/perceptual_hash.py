"""Short hashes by which a checkpoint recognises the images that it was trained on.

Each bit is the sign of a mixture of waves in the thumbnail's detail. An imprint holds no
brightness, no colour and nothing finer than a sixteenth of the image's side. Checkpoints store
imprints: a change to how they are made, here or in `thumbnails`, makes old ones useless.
"""

from __future__ import annotations

from functools import reduce

import cv2
import numpy as np

from seglab.core.console import with_progress
from seglab.core.sample import Array
from seglab.duplicates.thumbnails import detail, is_flat_drawing, relief

IMPRINT_BYTES = 32
WAVES = 16
WEAKEST_WAVES = 0.02
# Below 1, so that the few strong waves that look-alikes share do not decide every bit.
EVENING = 0.7
MIXED_SIGNS = np.unpackbits(np.frombuffer(bytes.fromhex("243f6a8885a308d3"), np.uint8)) * 2.0 - 1
HADAMARD = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6)
# The bits that change when an image is mirrored in neither, either or both directions.
MIRRORINGS = 255 * np.array([[0, 0, 0, 0], [1, 0, 1, 0], [1, 1, 0, 0], [0, 1, 1, 0]], np.uint8)
MIRRORINGS = MIRRORINGS.repeat(IMPRINT_BYTES // 4, axis=1)

# Photos compressed again or darkened are mostly within 20 bits, and overexposed ones within 40.
# Unrelated photos are over 85 apart, and look-alikes nearly always over 45.
MOST_BITS_APART = 40
# Each ordering sorts the known imprints by 8 of their bytes: (the first, the step between them).
ORDERINGS = [(first, step) for step in (1, 7) for first in range(IMPRINT_BYTES)]
NEIGHBOURS = range(-2, 2)
MOST_KEY_BITS_APART = 20


def imprint_of(thumbnail: Array) -> bytes:
    """All zeros for a thumbnail so plain that its bits would be chance, or those of many others."""
    structure = detail(thumbnail, 1.2, 1.0)
    # Waves along one axis alone are left out: borders and horizons make them alike everywhere.
    waves = cv2.dct(structure)[1 : WAVES + 1, 1 : WAVES + 1]
    drawing = is_flat_drawing(relief(thumbnail.astype(np.float32)), np.square(structure).mean())
    if drawing or np.median(np.abs(waves)) < WEAKEST_WAVES:
        return bytes(IMPRINT_BYTES)
    evened = np.sign(waves) * np.abs(waves) ** EVENING
    # Mirroring negates whole quarters. Mixing within each spares smooth images, whose fast waves
    # are only noise, from bits that are chance.
    quarters = np.array([evened[down::2, across::2].ravel() for down, across in np.ndindex(2, 2)])
    return np.packbits((quarters * MIXED_SIGNS) @ HADAMARD > 0).tobytes()


def nearest_imprints(queries: Array, known: Array) -> Array:
    """For each query, the row of the nearest known imprint of the same image, or -1.

    Ties go to the lowest row. Only neighbours in some orderings are compared, which always finds
    an equal imprint, and misses few of those that are near the limit.
    """
    nearest = np.full(len(queries), -1, np.int64)
    asked, usable = (np.flatnonzero(imprints.any(axis=-1)) for imprints in (queries, known))
    if not len(asked) or not len(usable):
        return nearest
    distinct, firsts = np.unique(_as_strings(known[usable]), return_index=True)
    rows = usable[firsts]
    listed = known[rows]
    variants = (queries[asked, None] ^ MIRRORINGS).reshape(-1, IMPRINT_BYTES)
    # Distance and row in one number, so that the least is the nearest and then the lowest.
    unmatched = (MOST_BITS_APART + 1) * len(known)
    best = np.full(len(variants), unmatched, np.int64)

    def compare(variant: Array, other: Array) -> None:
        apart = _bits((variants[variant] ^ listed[other]).view(np.uint64)).sum(axis=1)
        best[variant] = np.minimum(best[variant], apart * len(known) + rows[other])

    equal = np.searchsorted(distinct, _as_strings(variants)).clip(max=len(rows) - 1)
    compare(np.arange(len(variants)), equal)
    for first, step in with_progress(ORDERINGS, len(ORDERINGS), "Recognising images"):
        keys, wanted = _keys(listed, first, step), _keys(variants, first, step)
        order, turns = np.argsort(keys, kind="stable"), np.argsort(wanted)
        keys, wanted = keys[order], wanted[turns]
        places = np.searchsorted(keys, wanted)
        for offset in NEIGHBOURS:
            beside = (places + offset).clip(0, len(keys) - 1)
            near = _bits(keys[beside] ^ wanted) <= MOST_KEY_BITS_APART
            compare(turns[near], order[beside[near]])
    least = best.reshape(len(asked), -1).min(axis=1)
    nearest[asked] = np.where(least < unmatched, least % len(known), -1)
    return nearest


def _as_strings(imprints: Array) -> Array:
    return np.ascontiguousarray(imprints).view(f"S{IMPRINT_BYTES}").ravel()


def _keys(imprints: Array, first: int, step: int) -> Array:
    chosen = imprints.take((first + step * np.arange(8)) % IMPRINT_BYTES, axis=1)
    return np.ascontiguousarray(chosen).view(">u8").ravel().astype(np.uint64)


def _bits(words: Array) -> Array:
    """The set bits of each 64-bit word. NumPy has `bitwise_count` only from version 2."""
    word = np.uint64
    twos = words - ((words >> word(1)) & word(0x5555555555555555))
    fours = (twos & word(0x3333333333333333)) + ((twos >> word(2)) & word(0x3333333333333333))
    eights = (fours + (fours >> word(4))) & word(0x0F0F0F0F0F0F0F0F)
    return ((eights * word(0x0101010101010101)) >> word(56)).astype(np.int64)
