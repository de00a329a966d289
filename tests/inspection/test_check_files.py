"""What `check` makes of the files themselves, in every kind of dataset."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import seglab
from seglab.datasets.classification.dataset import ClassificationData
from seglab.datasets.folder import Pairs
from seglab.datasets.tfrecord import TFRecords
from seglab.index.scan import scan_workers
from seglab.inspection.check import check_dataset
from seglab.io.cache import Cache

GOLDEN = Path(__file__).parents[1] / "golden"


def names(finding):
    return sorted(Path(fault.file).name for fault in finding.faults)


def test_orphans_and_ambiguous_names_are_listed_once(folder):
    mask = folder.bands(0, 1)
    for stem in ("1", "10", "2", "3", "4"):
        folder.save(f"images/{stem}.png", folder.image())
        folder.save(f"masks/{stem}_L.png", mask)
    assert not folder.check(classes=2).findings

    (folder.root / "masks/10_L.png").unlink()
    folder.save("masks/77_L.png", mask)
    folder.save("images/2.jpg", folder.image())
    assert {finding.kind: names(finding) for finding in folder.check(classes=2).errors} == {
        "unpaired": ["10.png", "77_L.png"],
        "ambiguous name": ["2.jpg"],
    }


def test_exif_orientation_is_applied_and_named_in_a_size_mismatch(folder, only_finding):
    folder.fill(folder.bands(0, 1))
    exif = Image.Exif()
    exif[274] = 6
    folder.save("images/train/turned.jpg", folder.image(64, 48), exif=exif)
    folder.save("masks/train/turned.png", folder.bands(0, 1))
    assert not folder.check(classes=2).findings
    report = folder.check(classes=2, exif_orientation=False)
    assert "dataset.exif_orientation=true" in only_finding(report, "error", "size mismatch").fix


def test_images_of_every_mode_and_spelling_are_sound(folder):
    folder.fill(folder.bands(0, 1))
    kinds = {"a.png": "L", "b.png": "P", "c.png": "RGBA", "d.jpg": "CMYK", "e.JPG": "RGB"}
    for name, mode in kinds.items():
        folder.save(f"images/train/{name}", Image.fromarray(folder.image()).convert(mode))
    folder.save("images/train/f.jpeg", folder.image(), format="PNG")
    for stem in "abcdef":
        folder.save(f"masks/train/{stem}.png", folder.bands(0, 1))
    report = folder.check(classes=2)
    assert not report.findings
    assert (report.splits["train"].samples, len(report.splits["train"].mean)) == (9, 3)


def test_unreadable_files_are_errors_unless_skipping_is_chosen(folder, only_finding):
    folder.fill(folder.bands(0, 1))
    cut = folder.save("images/train/cut.jpg", folder.image())
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size * 3 // 4])
    folder.save("masks/train/cut.png", folder.bands(0, 1))
    (folder.root / "masks/val/0.png").write_bytes(b"")
    finding = only_finding(folder.check(classes=2), "error", "unreadable")
    assert names(finding) == ["0.png", "cut.jpg"]
    skipped = only_finding(folder.check(classes=2, skip_unreadable=True), "warning", "unreadable")
    assert len(skipped.faults) == 2
    (folder.root / "masks/val/1.png").write_bytes(b"")
    assert [f.kind for f in folder.check(classes=2, skip_unreadable=True).errors] == ["empty split"]


def test_every_fault_is_reported_at_once_and_no_file_changes(folder):
    folder.fill(folder.bands(0, 1, 2), train=30)
    folder.add("train/small", folder.bands(0, 1, 7)[:20])
    folder.add("train/broken", folder.bands(0, 9))
    (folder.root / "images/train/broken.png").write_bytes(b"no image")
    folder.save("images/val/orphan.png", folder.image())

    def snapshot():
        return {path: path.stat().st_mtime_ns for path in folder.root.rglob("*")}

    before = snapshot()
    assert {finding.kind: names(finding) for finding in folder.check(classes=3).errors} == {
        "unpaired": ["orphan.png"],
        "unreadable": ["broken.png"],
        "size mismatch": ["small.png"],
        "unknown label": ["broken.png", "small.png"],
    }
    assert snapshot() == before


def test_a_folder_that_is_not_there_is_one_error(folder):
    folder.fill(folder.bands(0, 1))
    (error,) = folder.check(classes=3, masks="labels").errors
    assert error.fix.startswith("Start from: dataset.")
    assert "dataset.masks=" in error.fix


def test_list_files_are_read_as_typed_and_a_bad_line_is_named(folder):
    for name in ("weed (272).jpg", "a/b.jpg", "c.jpg", "d.jpg"):
        folder.save(name, folder.image())
    (folder.root / "train.txt").write_bytes(
        "\ufeffweed (272).jpg 1\r\n\r\na\\b.jpg\t0\r\n".encode()
    )
    (folder.root / "val.txt").write_text("c.jpg 0\nd.jpg 1\n")
    dataset = ClassificationData(root=folder.root, train="train.txt", val="val.txt")
    report = check_dataset(dataset)
    assert not report.findings
    assert report.splits["train"].class_counts == [1, 1]

    (folder.root / "val.txt").write_text("c.jpg 0\nd.jpg 1 0\n")
    (error,) = check_dataset(replace(dataset)).errors
    assert "val.txt" in str(error.faults[0]) and "line 2" in str(error.faults[0])


def test_class_folders_keep_their_numbers_and_clutter_is_passed_over(folder, only_finding):
    for name in ("train/a", "train/b", "train/c", "train/.ipynb_checkpoints", "val/a", "val/c"):
        folder.save(f"{name}/x.jpg", folder.image())
    for clutter in (".DS_Store", "._x.jpg", "Thumbs.db"):
        (folder.root / "train/a" / clutter).write_bytes(b"clutter")
    report = check_dataset(ClassificationData(root=folder.root))
    assert report.labels.names == ("a", "b", "c")
    assert report.splits["val"].class_counts == [1, 0, 1]
    assert names(only_finding(report, "warning", "class with no images in val")) == ["b"]


def test_figures_equal_a_direct_computation(folder):
    images = [folder.image(), folder.image(), folder.image(24, 64)]
    depths = [image[..., 0].astype(np.uint16) * 20 for image in images]
    for number, (image, depth) in enumerate(zip(images, depths, strict=True)):
        mask = folder.bands(*[0] * 9, *[1] * 4, 2, 255, 255)[: len(image)]
        folder.add(f"train/{number}", mask, image)
        folder.save(f"depth/train/{number}.png", depth)
    folder.add("val/0", folder.bands(0, 1, 2))
    folder.save("depth/val/0.png", depths[0])
    report = seglab.check(*folder.overrides("dataset.classes=3", "dataset.extras={depth:{}}"))

    planes = [np.dstack([p / 255, d]) for p, d in zip(images, depths, strict=True)]
    pixels, train = np.concatenate(planes).reshape(-1, 4), report.splits["train"]
    assert train.mean == pytest.approx(pixels.mean(axis=0), abs=1e-5)
    assert train.std == pytest.approx(pixels.std(axis=0), abs=1e-5)
    assert [(s["width"], s["height"], s["samples"]) for s in train.sizes] == [
        (64, 48, 2),
        (64, 24, 1),
    ]
    assert train.ignored_share == 2 / 16
    assert report.class_weights == [0.545, 0.818, 1.64]


def test_files_inside_archives_are_named(folder):
    for split in ("train", "val"):
        folder.add_street(split, 0, folder.bands(7, 26))
    folder.add_street("val", 1, folder.bands(7, 26, 99))
    for part in ("leftImg8bit", "gtFine"):
        shutil.make_archive(folder.root / f"{part}_trainvaltest", "zip", folder.root, part)
        shutil.rmtree(folder.root / part)
    (error,) = seglab.check(*folder.streets()).errors
    assert error.faults[0].file.endswith(
        ".zip/gtFine/val/town/town_000000_000001_gtFine_labelIds.png"
    )
    assert error.thumbnails


def test_a_damaged_record_and_records_in_both_splits_are_named(tmp_path):
    content = bytearray((GOLDEN / "tf_parser/records.tfrecord").read_bytes())
    (tmp_path / "train-0").write_bytes(content)
    content[-20] ^= 1
    (tmp_path / "val-0").write_bytes(content)
    report = check_dataset(TFRecords(root=tmp_path, train="train-*", val="val-*", classes=19))
    errors = {finding.kind: finding for finding in report.errors}
    damaged, duplicates = errors["unreadable"], errors["duplicate across splits"]
    assert len(damaged.faults) == 1 and "val-0, record" in damaged.faults[0].file
    assert len(duplicates.faults) == report.splits["train"].samples - 1


def test_the_report_does_not_depend_on_the_number_of_threads(folder, tmp_path):
    for number in range(60):
        folder.add(str(number), folder.bands(0, 1, number % 5)[:8], folder.image(8))
    dataset = Pairs(root=folder.root, classes=4)
    with scan_workers(1):
        expected = check_dataset(dataset).to_dict()
    with scan_workers(4):
        elsewhere = replace(dataset, disk_cache=Cache(dir=tmp_path / "other"))
        assert check_dataset(elsewhere).to_dict() == expected


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("voc", "dataset=voc"),
        ("ade20k", "dataset=ade20k"),
        ("hymenoptera", "dataset=classification"),
        ("binary_membrane", "dataset.images=image dataset.masks=label dataset.classes=2"),
        ("rgbd_nyu", "dataset.images=rgb dataset.masks=labels dataset.classes=40"),
        ("matting", "dataset.images=input dataset.masks=alpha dataset.matting=true"),
    ],
)
def test_real_datasets_raise_no_false_alarm(real_data, name, overrides):
    group = [] if overrides.startswith("dataset=") else ["dataset=folder"]
    report = seglab.check(*group, *overrides.split(), f"dataset.root={real_data / name}")
    assert [f.kind for f in report.findings if not f.kind.startswith("class with no")] == []
