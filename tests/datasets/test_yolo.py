"""YOLO datasets, compared with the answers that Ultralytics gave for them (yolo/record.py)."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from seglab.core.errors import DataError
from seglab.datasets.folder import Pairs
from seglab.datasets.formats import detect_format
from seglab.datasets.yolo import Yolo

RECORDING = runpy.run_path(str(Path(__file__).parent / "yolo/record.py"))
ANSWERS = json.loads((Path(__file__).parent / "yolo/answers.json").read_text())
TRIANGLE = b"0 .1 .1 .9 .1 .5 .9"
write_form = RECORDING["write_form"]


def stems(dataset):
    sources = {split: dataset.open(split) for split in dataset.splits()}
    return {s: sorted(Path(x.name(i)).stem for i in range(len(x))) for s, x in sources.items()}


@pytest.mark.parametrize("form", [form for form in RECORDING["FORMS"] if "mask" in ANSWERS[form]])
def test_data_yaml_is_read_as_ultralytics_reads_it(tmp_path, form):
    dataset, answer = Yolo(root=write_form(tmp_path, form)), ANSWERS[form]
    assert stems(dataset) == {"train": answer["train"], "val": answer["val"]}
    names = [x.replace("class_", "class ") or f"class {n}" for n, x in enumerate(answer["names"])]
    mask = np.array([row.split() for row in answer["mask"]], int)
    if not answer["has_masks"]:
        mask = (mask + 1) % (len(names) + 1)  # Ultralytics puts the background last.
    if not answer["has_masks"] or len(names) == 1:
        names.insert(0, "background")
    assert list(dataset.labels().names) == names
    assert np.array_equal(dataset.open("val")[0].mask, mask)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("nc differs", "`nc` is 3, but 2 classes have names"),
        ("missing val", r"typo\.txt, of the val split, does not exist"),
        ("missing val among several", r"typo\.txt, of the val split, does not exist"),
        ("missing train", "typo, of the train split, does not exist"),
        ("masks with an unknown value", r"data2\.png: has the value 2, which is no class"),
    ],
)
def test_what_ultralytics_refuses_is_refused(tmp_path, form, message):
    assert "error" in ANSWERS[form]
    with pytest.raises(DataError, match=message):
        Yolo(root=write_form(tmp_path, form)).open("val")[0]


def test_a_missing_val_split_can_be_left_out(tmp_path, configured):
    root = write_form(tmp_path, "missing val")
    with pytest.raises(DataError, match=r"dataset\.val=\[\]"):
        Yolo(root=root).splits()
    assert configured("dataset=yolo", f"dataset.root={root}", "dataset.val=[]").splits() == (
        "train",
    )


def test_names_stay_relative_to_a_root_that_the_yaml_file_spells_out(tmp_path):
    (tmp_path / "link").symlink_to(write_form(tmp_path, "absolute path"))
    for root in ("data", "link"):
        assert Yolo(root=tmp_path / root).open("val").name(0) == "v2/images/b/v22.png"


def test_val_images_stay_out_of_a_train_split_that_is_not_named(tmp_path, save):
    for stem in "ab":
        save(f"images/{stem}.png"), save(f"labels/{stem}.txt", TRIANGLE)
    save("held.txt", b"Held out\r\n\r\n.\\images\\b.png\r\n")
    save("data.yaml", b"Valid: held.txt\nnames: [cat]")
    assert stems(Yolo(root=tmp_path)) == {"train": ["a"], "val": ["b"]}


def test_a_yaml_file_without_classes_still_gives_the_splits(tmp_path, save):
    for stem in "ab":
        save(f"images/{stem}.png"), save(f"labels/{stem}.txt", TRIANGLE)
        save(f"{stem}.txt", f"./images/{stem}.png".encode())
    save("data.yaml", b"train: a.txt\nval: b.txt"), save("classes.txt", b"cat")
    save("settings.yaml", b"train:\n  epochs: 3"), save("switches.yaml", b"train: True")
    dataset = Yolo(root=tmp_path)
    assert (stems(dataset), dataset.labels().names[1]) == ({"train": ["a"], "val": ["b"]}, "cat")


@pytest.mark.parametrize("top", [".", "pets"])
def test_paths_of_another_machine_and_a_split_that_was_not_exported(tmp_path, save, top):
    for stem, split in zip("ab", ("train", "val"), strict=True):
        save(f"{top}/images/{split}/{stem}.png"), save(f"{top}/labels/{split}/{stem}.txt", TRIANGLE)
    places = b"path: /content/pets\ntrain: images/train\nval: images/val\ntest: ../test/images"
    save("data.yaml", places + b"\nnames: [a]")
    assert stems(Yolo(root=tmp_path)) == {"train": ["a"], "val": ["b"]}


def test_names_stay_text_and_an_image_without_a_file_may_be_background(tmp_path, save):
    for number in range(2):
        save(f"images/train/{number}.png", np.zeros((32, 40, 3), np.uint8))
    save("labels/train/0.txt", b"1 .2 .2 .4 .2 .4 .4 .2 .4\r\n0 0 0 1 0 1 1 0 1\r\n")
    save("x.yaml", b"path: /old/pc\ntrain: images/train\nnames:\n  1: 010\n  0: no\n")
    save("model.yaml", b"nc: 80\nbackbone: []")
    dataset = Yolo(root=tmp_path, unlabelled="background")
    assert dataset.labels().names == ("background", "no", "010")
    painted, empty = (sample.mask for sample in dataset.open("train"))
    assert (painted[10, 12], painted[30, 30], empty.any()) == (2, 1, False)


@pytest.mark.parametrize("line", ["2 0 0 1 0 1 1", "0 0 0 30 0 30 30", "0 0 0 1 0 1 1 0.9"])
def test_faulty_lines_are_named(tmp_path, save, line):
    save("images/4.png"), save("labels/4.txt", line.encode()), save("classes.txt", b"cat\ndog")
    with pytest.raises(DataError, match=r"4\.txt: line 1"):
        Yolo(root=tmp_path).open("train")[0]


@pytest.mark.parametrize("title", ["classes", "Class name", "Pet classes", "Spring batch:"])
def test_a_title_above_the_names_never_becomes_a_class(tmp_path, save, title):
    save("images/1.png"), save("labels/1.txt", TRIANGLE)
    save("classes.txt", f"{title}\nlabel\ncap".encode())
    with pytest.raises(DataError, match=f"'{title}' does not look like a class"):
        Yolo(root=tmp_path).labels()
    save("classes.txt", f"# {title}\nlabel\ncap".encode())
    assert Yolo(root=tmp_path).labels().names == ("background", "label", "cap")


@pytest.mark.parametrize("folder", ["labels", "images"])
def test_label_files_without_an_image_are_named(tmp_path, save, folder):
    for number in range(20):
        save(f"images/{number}.png"), save(f"{folder}/{number}.txt", TRIANGLE)
    save(f"{folder}/notes.txt", b"Labelled in spring")
    orphan = [str(tmp_path / folder / "7.txt")]
    (tmp_path / "images/7.png").rename(tmp_path / "images/7 copy.png")
    assert [fault.file for fault in Yolo(root=tmp_path).scan("train")[1]] == orphan
    assert len(Yolo(root=tmp_path, unlabelled="skip").open("train")) == 19
    (tmp_path / "images/7 copy.png").unlink()
    assert len(Yolo(root=tmp_path).open("train")) == 19
    assert [fault.file for fault in Yolo(root=tmp_path).unused_files()] == orphan


def test_semantic_masks_are_detected_and_an_image_without_one_is_left_out(tmp_path):
    root = write_form(tmp_path, "masks in the usual folder")
    (root / "masks/a/data1.png").unlink()
    given = Pairs(root=root)
    dataset = detect_format(given).candidate.dataset(given)
    assert dataset.labels().names == ("sky", "road", "car", "tree")
    assert stems(dataset) == {"train": ["data0"], "val": ["data2"]}
    assert [fault.file for fault in dataset.unused_files()] == [str(root / "images/a/data1.png")]


def test_semantic_classes_are_mapped_by_name(tmp_path):
    root = write_form(tmp_path, "masks")
    mapped = Yolo(root=root, label_map={"sky": "ignore", "tree": "road"})
    assert mapped.labels().names == ("road", "car")
    table = {0: 255, 1: 0, 2: 1, 3: 0, 255: 255}
    expected = [[table[int(value)] for value in row.split()] for row in ANSWERS["masks"]["mask"]]
    assert mapped.open("val")[0].mask.tolist() == expected


def test_classes_without_names_are_in_the_order_of_their_numbers(tmp_path, save):
    save("images/0.png")
    save("labels/0.txt", "".join(f"{n} 0 0 1 0 1 1\n" for n in (40, 3, 17, 0, 8)).encode())
    assert Yolo(root=tmp_path).labels().names[1:] == tuple(f"class {n}" for n in (0, 3, 8, 17, 40))
