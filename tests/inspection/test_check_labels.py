"""What `check` makes of the values in masks."""

import re
import shlex

import numpy as np
import pytest
from PIL import Image

from seglab.datasets.cityscapes import Cityscapes
from seglab.index.masks import histogram
from seglab.inspection.check import check_dataset

RED, GREEN, BLACK = (200, 0, 0), (0, 200, 0), (0, 0, 0)
BAND = 48 * 16


def offered(fix):
    """The overrides that a fix prints, as a shell would pass them on."""
    return [shlex.split(found)[0] for found in re.findall(r"'dataset\.\S+'|dataset\.\w+=\w+", fix)]


def test_palette_masks_count_as_their_indices(folder):
    mask = Image.fromarray(folder.bands(0, 1, 2, 2))
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    folder.fill(mask)
    report = folder.check(classes=3)
    assert not report.findings
    assert report.splits["train"].class_shares == [0.25, 0.25, 0.5]


def test_a_stray_colour_is_named_with_its_file_and_pixel_count(folder, only_finding):
    mask = folder.bands(BLACK, RED)
    folder.fill(mask)
    mask[3, 3] = (9, 8, 7)
    file = folder.add("val/stray", mask)
    report = folder.check(colours={"ground": BLACK, "roof": RED})
    finding = only_finding(report, "error", "unknown colour")
    assert [fault.file for fault in finding.faults] == [str(file)]
    assert "(9, 8, 7) on 1 pixel" in finding.faults[0].detail
    assert len(finding.thumbnails) == 1


@pytest.mark.parametrize("mode", ["L", "1", "RGB"])
def test_black_and_white_masks_give_two_classes(folder, mode):
    folder.fill(Image.fromarray(folder.bands(0, 0, 0, 255)).convert(mode))
    report = folder.check(classes=2)
    assert not report.findings
    assert report.splits["train"].class_shares == [0.75, 0.25]


def test_an_ignored_foreground_is_an_error_whose_override_mends_it(folder):
    folder.fill(folder.bands(0, 255))
    (error,) = folder.check(classes=3).errors
    assert error.kind == "ignored foreground"
    mended = folder.check_typed("dataset.classes=3", *offered(error.fix))
    assert mended.ok
    assert mended.splits["train"].class_shares == [0.5, 0.5, 0]


def test_sixteen_bit_values_are_kept(folder):
    deep = np.full((48, 64), 4000, np.uint16) + np.arange(64, dtype=np.uint16) % 2
    for name in ("train/a", "val/a"):
        folder.add(name, folder.bands(0, 1, 300, 300, dtype=np.uint16), deep + len(name))
    report = folder.check(classes=301, channels=1)
    assert report.ok
    assert report.splits["train"].class_shares[300] == 0.5
    assert report.splits["train"].mean == pytest.approx([4007.5 / 65535], abs=1e-6)


@pytest.mark.parametrize(
    ("stored", "options", "counts"),
    [
        ((0, 1, 2, 255), {"classes": 2, "zero_is_unlabelled": True}, [1, 1]),
        ((4, 5, 6, 6), {"classes": 5, "label_map": {4: 3, 5: 4, 6: 3}}, [0, 0, 0, 3, 1]),
    ],
)
def test_labels_are_mapped_once_in_every_split(folder, stored, options, counts):
    folder.fill(folder.bands(*stored), train=1, val=1)
    report = folder.check(**options)
    assert report.ok
    for split in report.splits.values():
        assert split.class_counts == [count * BAND for count in counts]


@pytest.mark.parametrize(
    ("stored", "classes", "shares"),
    [
        ((1, 2, 3, 3), 3, [0.25, 0.25, 0.5]),
        ((0, 128, 255, 255), 3, [0.25, 0.25, 0.5]),
        ((10, 20, 20, 255), 2, [1 / 3, 2 / 3]),
        ((0, 1, 1, 9), 2, [1 / 3, 2 / 3]),
    ],
)
def test_the_override_offered_for_unknown_labels_mends_them(folder, stored, classes, shares):
    folder.fill(folder.bands(*stored))
    (error,) = folder.check(classes=classes).errors
    assert len(error.faults) == 5
    mended = folder.check_typed(f"dataset.classes={classes}", *offered(error.fix))
    assert not mended.findings
    assert mended.splits["val"].class_shares == pytest.approx(shares)


def test_the_line_to_start_from_for_colour_masks_is_also_in_the_reports_overrides(folder):
    folder.fill(folder.bands(BLACK, RED))
    report = folder.check(classes=2)
    assert report.errors[0].fix.startswith(f"Start from: {shlex.join(report.overrides)}\n")


def test_one_value_too_many_offers_both_readings(folder):
    folder.fill(folder.bands(0, 1, 2, 3))
    (error,) = folder.check(classes=3).errors
    assert offered(error.fix) == ["dataset.zero_is_unlabelled=true", "dataset.label_map={3:ignore}"]


@pytest.mark.parametrize(
    ("stored", "shares"),
    [
        ((0, 0, 0, 255), [0.75, 0.25]),
        ((0, 1, 2, 255), [1 / 3] * 3),
        ((0, 128, 255, 255), [0.25, 0.25, 0.5]),
        ((0, 1, 1, 65535), [1 / 3, 2 / 3]),
        ((0, 0, 1000, 30000), [0.5, 0.25, 0.25]),
        ((BLACK, BLACK, BLACK, GREEN), [0.75, 0.25]),
    ],
)
def test_without_classes_it_lists_the_values_and_overrides_that_work(
    folder, only_finding, stored, shares
):
    folder.fill(folder.bands(*stored, dtype=np.uint16 if np.max(stored) > 255 else np.uint8))
    report = folder.check()
    finding = only_finding(report, "error", "classes not given")
    assert {value for value, _, _ in report.stored_values()} == set(stored)
    assert shlex.join(report.overrides) in finding.fix
    mended = folder.check_typed(*report.overrides)
    assert not mended.findings
    assert mended.splits["train"].class_shares == pytest.approx(shares)


def test_a_gradient_from_black_to_white_is_offered_as_matting(folder):
    folder.fill(folder.bands(*[0] * 20, *range(5, 245, 10), *[255] * 20))
    assert "dataset.matting=true" in folder.check().errors[0].fix
    assert not folder.check(matting=True).findings


def test_absent_classes_and_wholly_ignored_masks_are_warnings(folder):
    folder.add("train/a", folder.bands(0, 1, 2))
    blank = folder.add("train/b", folder.bands(255))
    folder.add("val/a", folder.bands(0, 1))
    report = folder.check(classes=("sky", "road", "car", "bus"))
    assert report.ok
    assert {f.kind: [fault.file for fault in f.faults] for f in report.warnings} == {
        "wholly ignored mask": [str(blank)],
        "class with no pixels in train": ["bus"],
        "class with no pixels in val": ["car"],
    }


def test_cityscapes_label_ids_need_no_conversion(folder):
    for split in ("train", "val"):
        folder.add_street(split, 0, folder.bands(7, 26, 0, 0))
    report = check_dataset(Cityscapes(root=folder.root))
    assert report.ok
    train = report.splits["train"]
    assert (train.class_shares[0], train.class_shares[13], train.ignored_share) == (0.5, 0.5, 0.5)


@pytest.mark.parametrize("train_ids", [(0, 0, 1, 2, 8, 13, 10), (0, 0, 1, 2, 13, 255)])
def test_one_file_of_train_ids_among_label_ids_is_an_error(folder, train_ids):
    for split in ("train", "val"):
        folder.add_street(split, 0, folder.bands(7, 26, 0))
    file = folder.add_street("train", 1, folder.bands(*train_ids))
    (error,) = check_dataset(Cityscapes(root=folder.root)).errors
    assert [fault.file for fault in error.faults] == [str(file)]
    assert "train ids" in error.fix


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32])
def test_counting_runs_equals_counting_pixels(dtype):
    random = np.random.default_rng(0)
    for _ in range(20):
        mask = random.integers(0, 200, random.integers(1, 9, 2)).repeat(3, axis=1).astype(dtype)
        assert np.array_equal(histogram(mask.ravel()), np.unique(mask, return_counts=True))
