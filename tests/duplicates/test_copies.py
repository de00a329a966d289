"""Copies are linked, and images that merely look alike are not."""

import cv2
import pytest
from scipy.cluster.hierarchy import DisjointSet

from seglab.duplicates import search
from seglab.duplicates.search import find_copies
from seglab.duplicates.signature import Signature

EDITS = ["mirrored", "flipped", "turned", "cropped", "rotated", "darkened", "brightened"]
EDITS += ["gamma", "grey", "halved", "compressed", "augmented"]


def groups(images):
    linked = DisjointSet(range(len(images)))
    for pair in find_copies([Signature.of(image) for image in images]):
        linked.merge(*pair)
    return sorted(sorted(group) for group in linked.subsets() if len(group) > 1)


def in_sets_of(size, count):
    return [list(range(start, start + size)) for start in range(0, size * count, size)]


@pytest.mark.parametrize("edit", EDITS)
def test_a_copy_is_linked_to_its_original(studio, edit):
    originals = [make() for make in (studio.street, studio.grid) for _ in range(3)]
    images = [p for original in originals for p in (original, getattr(studio, edit)(original))]
    assert groups(images) == in_sets_of(2, 6)


@pytest.mark.parametrize("kind", ["street", "grid", "smooth", "watermarked"])
def test_copies_are_linked_without_their_original(studio, kind):
    originals = [getattr(studio, kind)() for _ in range(5)]
    edits = studio.augmented, studio.cropped, studio.flipped
    assert groups([edit(original) for original in originals for edit in edits]) == in_sets_of(3, 5)


def test_crowds_of_close_copies_are_linked_to_each_other_by_few_pairs(studio):
    original = studio.street()
    versions = original, studio.cropped(original)
    images = [studio.compressed(p, quality) for p in versions for quality in range(70, 95)]
    assert len(find_copies([Signature.of(image) for image in images])) == 49


@pytest.mark.parametrize(
    "kind", ["street", "small_street", "shape", "bright_part", "noise", "smooth", "watermarked"]
)
def test_look_alikes_are_not_linked(studio, kind):
    assert groups([getattr(studio, kind)() for _ in range(40)]) == []


def test_flat_discs_are_not_crops_of_each_other(studio):
    assert groups([studio.flat_disc() for _ in range(20)]) == []


def test_frames_of_a_fixed_camera_are_not_copies(studio):
    scene = studio.smooth() // 2
    frames = [cv2.circle(scene.copy(), (100 + 2 * n, 90), 4, (255,) * 3, -1) for n in range(8)]
    assert groups(frames) == []


def test_unreadable_images_keep_their_places_and_order_does_not_matter(studio):
    originals = [studio.grid() for _ in range(6)]
    listed = [None, *(Signature.of(studio.augmented(p)) for p in originals * 3), None]
    pairs = find_copies(listed)
    assert len(pairs) == 12 and all(i < j and (j - i) % 6 == 0 for i, j in pairs)
    assert sorted((19 - j, 19 - i) for i, j in find_copies(listed[::-1])) == pairs
    assert find_copies([]) == find_copies([None, listed[1]]) == []


def test_each_image_costs_a_few_comparisons(studio, monkeypatch):
    compared = []
    monkeypatch.setattr(search, "is_copy", lambda *pair: compared.append(pair))
    find_copies([Signature.of(studio.watermarked()) for _ in range(60)])
    assert 0 < len(compared) <= 3 * 60


def test_augmented_photos_stay_with_their_originals(studio, photos):
    edits = studio.mirrored, studio.cropped, studio.brightened, studio.compressed, studio.augmented
    originals = photos("hymenoptera/val/*/*", 15) + photos("suite/wounds/val/images/*", 10)
    images = [p for photo in originals for p in (photo, *(edit(photo) for edit in edits))]
    assert groups(images) == in_sets_of(6, 25)


def test_neighbouring_frames_of_a_drive_are_not_copies(photos):
    assert groups(photos("camvid/val/*", 30)) == []
