"""Recognising images by their perceptual hashes."""

import cv2
import numpy as np
import pytest

from seglab.duplicates.signature import HASH_BYTES, Signature
from seglab.splits.record import MOST_HASH_DISTANCE, nearest_hashes


def hashes(images):
    return np.array([np.frombuffer(Signature.of(p).perceptual_hash(), np.uint8) for p in images])


def with_flipped_bits(rows, count, rng):
    flips = rng.permuted(np.tile(np.arange(256) < count, (len(rows), 1)), axis=1)
    return rows ^ np.packbits(flips, axis=1)


@pytest.mark.parametrize("edit", ["mirrored", "flipped", "darkened", "halved", "compressed"])
def test_edited_images_are_recognised(studio, edit):
    images = [make() for make in (studio.street, studio.grid, studio.smooth) for _ in range(4)]
    edited = hashes(map(getattr(studio, edit), images))
    assert nearest_hashes(edited, hashes(images)).tolist() == list(range(12))


@pytest.mark.parametrize("kind", ["street", "shape", "bright_part", "flat_disc", "watermarked"])
def test_look_alikes_are_not(studio, kind):
    found = hashes(getattr(studio, kind)() for _ in range(40))
    assert (nearest_hashes(found[:20], found[20:]) == -1).all()


def test_the_nearest_wins_then_the_lowest_and_zeros_match_nothing(studio):
    query = studio.rng.integers(0, 256, (1, HASH_BYTES), dtype=np.uint8)
    far, near, as_near = (with_flipped_bits(query, bits, studio.rng) for bits in (20, 5, 5))
    zeros = np.zeros_like(query)
    queries = np.vstack([query, zeros, with_flipped_bits(zeros, 1, studio.rng)])
    known = np.vstack([zeros, far, near, as_near, near])
    assert nearest_hashes(queries, known).tolist() == [2, -1, -1]
    assert nearest_hashes(query, known[:0]).tolist() == [-1]
    assert nearest_hashes(query[:0], known).tolist() == []


def test_the_search_finds_those_within_the_limit_among_many(studio):
    known = studio.rng.integers(0, 256, (20_000, HASH_BYTES), dtype=np.uint8)
    within = with_flipped_bits(known[:500], MOST_HASH_DISTANCE, studio.rng)
    beyond = with_flipped_bits(known[:500], MOST_HASH_DISTANCE + 1, studio.rng)
    assert np.mean(nearest_hashes(within, known) == np.arange(500)) > 0.98
    assert (nearest_hashes(beyond, known) == -1).all()


def test_hashes_in_released_checkpoints_stay_valid():
    cells = (np.arange(16 * 16 * 3) ** 3 % 251).astype(np.uint8).reshape(16, 16, 3)
    (found,) = hashes([cv2.resize(cells, (300, 200), interpolation=cv2.INTER_LINEAR)])
    stored = bytes.fromhex("2bfc03034ca4d32d3a3f2aa5f424f7acb2f51ec61e1d5ec4fc05dd472511a222")
    # Builds of OpenCV round differently.
    assert np.unpackbits(found ^ np.frombuffer(stored, np.uint8)).sum() <= 3
