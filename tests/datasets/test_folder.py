import dataclasses
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

from seglab.core.errors import ConfigError, DataError
from seglab.core.sample import Fields
from seglab.datasets.folder import Pairs


@pytest.fixture
def pairs(tmp_path):
    return lambda **options: Pairs(
        **{"root": tmp_path, "classes": 50, "val_fraction": 0, **options}
    )


def values(dataset, split="train"):
    """The value of each sample, after checking that its image and its mask share it."""
    samples = list(dataset.open(split))
    assert all(sample.image[0, 0, 0] == sample.mask[0, 0] for sample in samples)
    return [int(sample.mask[0, 0]) for sample in samples]


def fault_files(dataset, tmp_path):
    return {(f.kind, f.file.removeprefix(f"{tmp_path}/")) for f in dataset.scan("train")[1]}


@pytest.mark.parametrize(
    ("image", "mask", "options"),
    [
        ("images/{}.png", "masks/{}_L.png", {}),
        ("images/{}.png", "masks/{}_L.png", {"mask_suffix": "_L.png"}),
        ("images/{}_sat.PNG", "masks/{}_mask.tif", {}),
        ("images/a.b/{}.x.bmp", "masks/a.b/{}.x.png", {}),
        ("images/city/{}.png", "masks/{}.png", {}),
        ("{}.png", "{}_mask.png", {"images": ".", "masks": ".", "mask_suffix": "_mask"}),
        ("all/{}.png", "all/{}-gt.png", {"images": "all/*.png", "masks": "all/*-gt.png"}),
        ("all/{}.bmp", "all/{}.png", {"images": "**/*.bmp", "masks": "**/*.png"}),
        ("{}/scan.png", "{}/truth.png", {"images": "*/scan.png", "masks": "*/truth.png"}),
        ("{}/rgb/0.png", "{}/gt/0.png", {"images": "*/rgb", "masks": "*/gt/*.png"}),
        ("set [v2]/{}.png", "masks/{}.png", {"images": "set [v2]/"}),
    ],
)
def test_files_are_paired_by_name_and_never_by_position(pairs, save_pair, image, mask, options):
    for number in (2, 10, 1):
        save_pair(image.format(number), mask.format(number), number)
    assert sorted(values(pairs(**options))) == [1, 2, 10]


def test_orphans_on_either_side_are_listed(pairs, save_pair, save, tmp_path):
    for number in (1, 10):
        save_pair(f"images/{number}.png", f"masks/{number}_L.png", number)
    save("images/2.png")
    save("masks/3_L.png")
    expected = {("unpaired", "images/2.png"), ("unpaired", "masks/3_L.png")}
    assert fault_files(pairs(), tmp_path) == expected
    with pytest.raises(DataError, match=r"2\.png: has no mask"):
        pairs().open("train")


def test_leaving_orphans_out_is_opt_in_and_counted(pairs, save_pair, save, caplog):
    save_pair("images/1.png", "masks/1.png", 1)
    save("images/2.png")
    assert values(pairs(skip_unpaired=True)) == [1]
    assert "left out: 1" in caplog.text


def test_one_stem_in_two_folders_is_paired_by_its_folder(pairs, save_pair):
    save_pair("images/a/1.png", "masks/a/1.png", 3)
    save_pair("images/b/1.png", "masks/b/1.png", 4)
    assert values(pairs()) == [3, 4]


@pytest.mark.parametrize("names", [("a/1.png", "b/1.png"), ("1.jpg", "1.png")])
def test_two_images_for_one_mask_are_ambiguous(pairs, save_pair, names):
    for name in names:
        save_pair(f"images/{name}", "masks/1.png")
    with pytest.raises(DataError, match=f"{names[0]}: has the same stem as images/{names[1]}"):
        pairs().open("train")


@pytest.mark.parametrize("names", [("a/1.png", "b/1.png"), ("cat.png", "dog.png")])
def test_unrelated_names_are_not_forced_into_a_pair(pairs, save_pair, names):
    save_pair(f"images/{names[0]}", f"masks/{names[1]}")
    source, faults = pairs().scan("train")
    assert (len(source), len(faults)) == (0, 2)


def test_clutter_is_ignored_and_links_are_followed_once(pairs, save_pair, save, tmp_path):
    save_pair("elsewhere/1.png", "masks/linked/1.png", 1)
    for name in (".DS_Store", "._1.png", "Thumbs.db", ".ipynb_checkpoints/1.png", "__MACOSX/1.png"):
        save(f"images/{name}", b"x")
    (tmp_path / "images/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "images")
    assert values(pairs()) == [1]


@pytest.mark.parametrize(
    ("image", "mask", "val", "options"),
    [
        ("images/{}/x.png", "masks/{}/x.png", "validation", {}),
        ("{}/images/x.png", "{}/masks/x.png", "valid", {}),
        ("images/{}/x.png", "masks/{}/x.png", "Val", {"images": "images/*.png"}),
        ("{}/i/x.png", "{}/m/x.png", "val", {"images": "*/i/*.png", "masks": "*/m/*.png"}),
        ("{}/x.png", "{}_gt/x.png", "val", {"images": "{split}", "masks": "{split}_gt"}),
    ],
)
def test_split_folders_are_recognised(pairs, save_pair, save, image, mask, val, options):
    save_pair(image.format("train"), mask.format("train"), 1)
    save_pair(image.format(val), mask.format(val), 2)
    save(image.format("test"))
    dataset = pairs(**options)
    assert dataset.splits() == ("train", "val")
    assert (values(dataset), values(dataset, "val")) == ([1], [2])


def test_images_beside_the_split_folders_are_not_dropped_silently(pairs, save_pair, tmp_path):
    save_pair("images/train/1.png", "masks/train/1.png")
    save_pair("images/bus/2.png", "masks/bus/2.png")
    assert fault_files(pairs(), tmp_path) == {("outside every split", "images/bus/2.png")}


def test_a_size_mismatch_names_both_files(pairs, save):
    save("images/1.png"), save("masks/1.png", [[0, 1]])
    with pytest.raises(DataError, match=r"masks/1\.png: is 2x1, but .*images/1\.png is 6x4"):
        pairs().open("train")[0]


def test_a_size_mismatch_that_exif_causes_names_the_option(pairs, save):
    exif = Image.Exif()
    exif[274] = 6
    path = save("images/1.jpg", exif=exif)
    save("masks/1.png", np.zeros((4, 6), np.uint8))
    with pytest.raises(DataError, match=r"dataset\.exif_orientation=false"):
        pairs().open("train")[0]
    as_stored = pairs(exif_orientation=False)
    assert as_stored.open("train")[0].size == as_stored.read_input(path).size == (4, 6)
    assert pairs().read_input(path).size == (6, 4)


def test_dense_maps_are_read_in_training_and_beside_a_new_image(pairs, save_pair, save):
    save_pair("images/a/1.png", "masks/a/1.png")
    save("depth/a/1_d.png", np.full((4, 6), 4000, np.uint16))
    save("new/depth/9.png", np.full((4, 6), 5000, np.uint16))
    dataset = pairs(fields=Fields(extras=(("depth", 1),)))
    assert dataset.input_channels == 4
    assert dataset.open("train")[0].extras["depth"].tolist() == [[[4000]] * 6] * 4
    elsewhere = dataclasses.replace(dataset, root=None)
    assert elsewhere.read_input(save("new/rgb/9.png")).extras["depth"].max() == 5000
    with pytest.raises(DataError, match=r"needs its depth map, such as .*new/depth/8\.png"):
        elsewhere.read_input(save("new/rgb/8.png"))


def test_a_copy_has_the_same_settings_and_other_options_do_not(pairs, save_pair, tmp_path):
    def identity(source):
        return source.digest(), source.reading

    save_pair("a/images/1.png", "a/masks/1.png", 7)
    dataset = pairs(root=tmp_path / "a")
    settings = identity(dataset.open("train"))
    shutil.move(tmp_path / "a", tmp_path / "b")
    copy = dataclasses.replace(dataset, root=tmp_path / "b")
    source = pickle.loads(pickle.dumps(copy.open("train")))
    assert (identity(source), source[0].mask.max()) == (settings, 7)
    for change in ({"channels": 1}, {"exif_orientation": False}, {"label_map": {7: 1}}):
        assert identity(dataclasses.replace(copy, **change).open("train")) != settings


def test_missing_folders_say_what_to_set(pairs, save, tmp_path):
    save("rgb/1.png")
    with pytest.raises(ConfigError, match=r"dataset\.root is not set"):
        pairs(root=None).open("train")
    with pytest.raises(DataError, match="nowhere is not a folder"):
        pairs(root=tmp_path / "nowhere").open("train")
    with pytest.raises(DataError, match=r"dataset\.images .* holds: rgb"):
        pairs().open("train")
    with pytest.raises(ConfigError, match="mask_suffix"):
        pairs(images="rgb", masks="rgb").open("train")


@pytest.mark.parametrize("suffix", [None, ".jpg.png"])
def test_a_mask_may_be_named_after_the_whole_file_name(pairs, save, suffix):
    for number in range(3):
        save(f"images/{number}.jpg", np.full((4, 6, 3), number, np.uint8))
        save(f"masks/{number}.jpg.png", np.full((4, 6), number, np.uint8))
    assert values(pairs(mask_suffix=suffix)) == [0, 1, 2]


def test_masks_that_are_not_divided_like_their_images_are_explained(pairs, save_pair):
    save_pair("images/train/1.png", "masks/1.png")
    with pytest.raises(DataError, match=r"no train masks .* the same split folders"):
        pairs().open("train")


@pytest.mark.parametrize(("kind", "fix"), [("folder", "dataset.images"), ("tfrecord", "a glob")])
def test_a_folder_given_for_a_splits_files_is_explained(configured, tmp_path, save, kind, fix):
    save("2024/1.png")
    options = f"dataset.root={tmp_path}", "dataset.classes=3", "dataset.train=2024"
    with pytest.raises(DataError, match=f"2024 is a folder.*{fix}"):
        configured(f"dataset={kind}", *options).open("train")
