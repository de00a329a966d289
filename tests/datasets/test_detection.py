"""Follows the advice that `check` gives for a folder of unknown layout."""

import json
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from seglab.core.errors import DataError
from seglab.datasets.cityscapes import Cityscapes
from seglab.datasets.classification.dataset import ClassificationData
from seglab.datasets.demo import Demo
from seglab.datasets.folder import Pairs
from seglab.datasets.rle import RunLengths
from seglab.inspection.advice import layout_advice, with_advice
from seglab.inspection.check import check_dataset

DOCS = Path(__file__).parents[2] / "docs/datasets.md"


@pytest.fixture
def follow(tmp_path, configured):
    """The dataset that results from pasting the suggested line, or a given line."""

    def paste(line=None):
        words = shlex.split(line) if line else layout_advice(Pairs(root=tmp_path))[1].overrides
        return configured("dataset=folder", f"dataset.root={tmp_path}", *words)

    return paste


def masks(dataset, split):
    return {int(sample.image[0, 0, 0]): sample.mask.tolist() for sample in dataset.open(split)}


def advice_for(dataset):
    fault, advice = layout_advice(dataset)
    return f"{fault.detail}\n{advice.fix}"


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{split}/{city}/{}_leftImg8bit.png", "gtFine/{split}/{city}/{}"),
        ("{split}/images/{}_leftImg8bit.png", "{split}/masks/{}"),
        ("x/imgsFine/leftImg8bit/{split}/{}_leftImg8bit.png", "x/gtFine/{split}/{city}/{}"),
        ("images/{}.png", "masks/{}"),
    ],
)
def test_cityscapes_is_recognised_by_its_file_names(save_pair, save, follow, image, mask):
    cities = {"aachen": "train", "ulm": "train", "lindau": "val", "bonn": "test"}
    for n, (city, split) in enumerate(cities.items()):
        names = (
            each.format(f"{city}_000000_000019", split=split, city=city) for each in (image, mask)
        )
        save_pair(next(names), (stem := next(names)) + "_gtFine_labelIds.png", n, [[7, 26, 4]])
        if "gtFine" in mask:
            save(f"{stem}_gtFine_color.png")
    dataset = follow()
    assert dataset.labels().num_classes == 19
    assert masks(dataset, "train") == {0: [[0, 13, 255]], 1: [[0, 13, 255]]}
    assert list(masks(dataset, "val")) == [2]


def test_a_cityscapes_export_with_other_labels_keeps_its_own_classes(save_pair, save, follow):
    save("label_colors.txt", b"0 0 0 background\n9 90 200 puddle\n")
    stem = "default/ulm_000000_000019"
    image, colours = f"imgsFine/leftImg8bit/{stem}_leftImg8bit.png", [[[0, 0, 0], [9, 90, 200]]]
    save_pair(image, f"gtFine/{stem}_gtFine_color.png", mask=colours)
    save(f"gtFine/{stem}_gtFine_labelIds.png", [[0, 1]])
    assert follow().labels().names == ("background", "puddle")


@pytest.mark.parametrize(
    ("layout", "regions"),
    [
        ("{split}/r{region}/{kind}_png", 2),
        ("r{region}/{kind}/{split}", 7),
        ("x/r{region}/{split}_{kind}", 2),
    ],
)
def test_one_line_reads_parallel_folders(tmp_path, save_pair, save, follow, layout, regions):
    for region in range(regions):
        for n, split in enumerate(("Train", "Val")):
            folders = (
                layout.format(split=split, region=region, kind=k) for k in ("images", "masks")
            )
            save_pair(*(f"{name}/1.png" for name in folders), 2 * region + n, [[0, 1, 2 + region]])
    save(layout.format(split="Test", region=0, kind="images") + "/1.png")
    dataset = follow()
    assert masks(dataset, "val") == {2 * r + 1: [[0, 1, 2 + r]] for r in range(regions)}
    assert len(dataset.open("train")) == regions
    printed = advice_for(Pairs(root=tmp_path))
    assert re.search(r"reads nothing from: \S*Test\S*\.$", printed)
    line, instead = re.findall(r"(?:Start from|use instead): (.*)", printed)
    assert masks(follow(f"{line} {instead}"), "train")[0] == [[255, 0, 1]]


def test_masks_that_differ_from_their_images_only_in_type_are_no_class_images(tmp_path, save_pair):
    save_pair("dent/1.jpg", "dent/1.png"), save_pair("crack/1.jpg", "crack/1.png")
    assert "dataset.masks=**/*.png" in layout_advice(Pairs(root=tmp_path))[1].overrides


def test_a_parallel_folder_without_masks_is_left_out_and_named(tmp_path, save_pair, save):
    save_pair("done/images/1.png", "done/masks/1.png"), save("todo/images/2.png")
    printed = advice_for(Pairs(root=tmp_path))
    assert "dataset.images=done/images " in printed and "nothing from: todo/images." in printed


def test_each_choice_between_mask_folders_can_be_pasted(tmp_path, save_pair, follow):
    for value, name in enumerate(["anna", "ben"]):
        save_pair("photos/1.png", f"by {name}/labels/1.png", mask=[[value]])
    lines = advice_for(Pairs(root=tmp_path)).splitlines()[2:]
    chosen = [follow(f"{line} dataset.classes=3 dataset.val_fraction=0") for line in lines]
    assert [masks(dataset, "train")[0] for dataset in chosen] == [[[0]], [[1]]]


@pytest.mark.parametrize("products", [[""], ["nut/", "tile/"]])
def test_mvtec_is_read_whole_with_sound_parts_as_background(save_pair, save, follow, products):
    expected = {}
    for home in products:
        for folder in ("train/good", "test/good", "test/cut", "test/hole"):
            n, (_, kind) = len(expected), folder.split("/")
            expected[n] = [[int(at == n and kind != "good") for at in range(8)]]
            save(f"{home}{folder}/000.png", np.full((1, 8, 3), n, np.uint8))
            if kind != "good":
                save(f"{home}ground_truth/{kind}/000_mask.png", np.uint8(expected[n]) * 255)
    assert masks(dataset := follow(), "train") == expected
    assert len({re.match(dataset.group, s.id)[1] for s in dataset.open("train")}) == len(expected)


def test_a_root_alone_is_advised_its_format(tmp_path, save_pair, save):
    with pytest.raises(DataError, match="choose a format"):
        Demo(root=tmp_path).open("train")
    save_pair("images/1.png", "masks/1.png", mask=[[0, 1, 2]])
    overrides = layout_advice(Demo(root=tmp_path))[1].overrides
    assert overrides == ("dataset=folder", "dataset.classes=3")
    save("masks/1.png", b"")
    assert re.search(r"(?s)add dataset=folder\n.*cannot be read", advice_for(Demo(root=tmp_path)))


def test_cityscapes_is_not_trained_on_with_the_demos_settings(tmp_path, save_pair):
    for stem in ("train/ulm/ulm_000000_000019", "val/lindau/lindau_000000_000019"):
        save_pair(f"leftImg8bit/{stem}_leftImg8bit.png", f"gtFine/{stem}_gtFine_labelIds.png", 7)
    with pytest.raises(DataError, match="other images than the demo's"):
        Demo(root=tmp_path).open("train")
    assert layout_advice(Demo(root=tmp_path))[1].overrides == ("dataset=cityscapes",)
    assert len(Demo(root=tmp_path, reader_version=1).open("val")) == 1


def test_a_choice_between_tables_of_labels_comes_with_the_format(tmp_path, save):
    save("1.png"), save("2.png")
    for name in ("old.csv", "new.csv"):
        save(name, b"file,label\n1.png,ant\n2.png,bee\n")
    words = re.findall(r"dataset[.=]\S+", advice_for(Pairs(root=tmp_path)))
    assert words == ["dataset=classification", "dataset.train=new.csv", "dataset.train=old.csv"]


def test_class_folders_are_offered_as_classification(save, follow):
    save("ant/1.png"), save("bee/2.png")
    assert follow().labels().names == ("ant", "bee")


@pytest.mark.parametrize("has_common_class", [False, True])
def test_tiles_of_numbered_objects_are_told_from_many_classes(tmp_path, save, has_common_class):
    random = np.random.default_rng(0)
    for n in range(24):
        values = random.permutation(np.arange(2, 60))[:4]
        values[0] = 1 if has_common_class and n % 2 else values[0]
        mask = np.kron(values.reshape(2, 2), np.pad(np.ones((4, 4)), 2)).astype(np.uint8)
        save(f"masks/train/{n}.png", mask)
        save(f"images/train/{n}.png", random.integers(0, 255, (16, 16), np.uint8))
    overrides = check_dataset(Pairs(root=tmp_path, val_fraction=0)).overrides
    assert (overrides == ("dataset.objects=true",)) != has_common_class


@pytest.mark.parametrize("suffixes", [("png", "npy"), ("npy", "npy")])
def test_arrays_are_paired_like_images(tmp_path, save, follow, suffixes):
    for n in range(2):
        pair = np.full((1, 5), n, np.uint8), np.uint8([[0, n, 2, 2, 2]])
        for folder, suffix, values in zip(("rgb", "labels"), suffixes, pair, strict=True):
            file = save(f"{folder}/{n}.{suffix}", b"" if suffix == "npy" else values)
            if suffix == "npy":
                np.save(file, values)
    assert masks(follow(), "train") == {0: [[0, 0, 2, 2, 2]], 1: [[0, 1, 2, 2, 2]]}


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("project.json", {"a": {"regions": [{"shape_attributes": {}}]}}, "VIA"),
        ("ds/ann/1.png.json", {"size": {}, "objects": []}, "Supervisely"),
        ("out/task-1-annotation-1-by-1-tag-cat-0.png", b"", "dataset=label_studio"),
        ("1_RoiSet.zip", b"", "ImageJ"),
        ("rois/0012-0034.roi", b"", "ImageJ"),
        ("images/1_seg.npy", b"", "Cellpose"),
        ("masks/1.nii.gz", b"", "NIfTI"),
        ("study/IM0001", bytes(128) + b"DICM", "DICOM"),
        ("roofs.shp", b"", "dataset=geojson"),
        ("data/train-00000-of-00001.parquet", b"", "Parquet"),
        ("masks.h5", b"", "array containers"),
        ("masks.tar.gz", b"", "Unpack"),
    ],
)
def test_other_formats_are_named_with_a_way_out(tmp_path, save, file, content, named):
    save("images/1.png")
    save(file, content if isinstance(content, bytes) else json.dumps(content).encode())
    assert named in (printed := advice_for(Pairs(root=tmp_path)))
    assert f"such as {file}\n" in printed


@pytest.mark.parametrize(
    ("kind", "other"), [(Pairs, "masks/1.png"), (ClassificationData, "x/2.dcm")]
)
def test_dicom_is_named_although_its_files_are_listed(tmp_path, save, kind, other):
    save("images/1.dcm", b""), save(other, b"")
    assert "DICOM files, such as images/1.dcm" in advice_for(kind(root=tmp_path))


def test_the_command_for_a_zip_archive_unpacks_it(tmp_path, save_pair):
    save_pair("x/images/1.png", "x/masks/1.png")
    root = tmp_path / "my data"
    shutil.make_archive(root / "cells", "zip", tmp_path / "x")
    for kind in (ClassificationData, Cityscapes, Pairs):
        message = str(with_advice(DataError("No images."), kind(root=root)))
        command = shlex.split(message.partition("one: python ")[2])
        assert command[:2] == ["-m", "zipfile"]
    zipfile.main(command[2:])
    assert len(Pairs(root=root, classes=3).open("train")) == 1
    assert layout_advice(Pairs(root=root, images="none", masks="none"))[1].overrides


def test_leftover_files_do_not_hide_a_fault_in_readable_data(tmp_path, save, save_pair):
    save_pair("images/cat.png", "masks/dog.png")
    save("download.tar.gz", b""), save("via.json", b'{"regions": [{"shape_attributes": {}}]}')
    save("notes.csv", b"file,label\nimages/cat.png,a\nmasks/dog.png,b\n")
    assert layout_advice(Pairs(root=tmp_path)) is None


@pytest.fixture
def run_documented_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scripts = re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.S)
    return lambda word: exec(next(script for script in scripts if word in script), {})


def test_side_by_side_pairs_are_named_and_the_documented_script_cuts_them(
    tmp_path, save, run_documented_script
):
    photo = np.random.default_rng(0).integers(0, 30, (8, 8, 3), np.uint8)
    save("pairs/train/1.png", np.hstack([photo, photo]))
    assert layout_advice(Pairs(root=tmp_path)) is None
    save("pairs/train/1.png", np.hstack([photo, np.full_like(photo, 200)]))
    for kind in (Pairs, Cityscapes):
        assert "side by side" in advice_for(kind(root=tmp_path))
    run_documented_script("crop")
    (sample,) = Pairs(root=tmp_path, threshold=128).open("train")
    assert np.array_equal(sample.image, photo) and sample.mask.all()


def test_relative_run_lengths_are_named_and_the_documented_script_converts_them(
    tmp_path, save, run_documented_script
):
    save("train/a.png"), save("train/b.png")
    save("relative.csv", b"ImageId, EncodedPixels\na, 9 2 2 2 2 2 2 1\nb, -1\n")
    for kind in (Pairs, RunLengths):
        assert "relative run lengths" in advice_for(kind(root=tmp_path))
    run_documented_script("accumulate")
    options = {"first_pixel": 0, "order": "columns", "unlabelled": "background"}
    first, second = RunLengths(root=tmp_path, train="absolute.csv", **options).open("train")
    assert np.flatnonzero(first.mask.T).tolist() == [9, 10, 13, 14, 17, 18, 21]
    assert not second.mask.any()
