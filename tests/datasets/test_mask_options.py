from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from seglab.core.errors import ConfigError, DataError
from seglab.datasets.common.class_files import read_colour_table
from seglab.datasets.folder import Pairs

SKY, ROAD, BLACK = [10, 20, 200], [128, 64, 1], [0, 0, 0]
TABLE = {"sky": tuple(SKY), "wet road": tuple(ROAD)}


@pytest.fixture
def with_masks(tmp_path, save_pair):
    """A dataset with these masks in both of its splits."""

    def make(*masks, **options):
        for split in ("train", "val"):
            for number, mask in enumerate(masks):
                save_pair(f"images/{split}/{number}.png", f"masks/{split}/{number}.png", mask=mask)
        return Pairs(root=tmp_path, **options)

    return make


def rows(dataset, split="train"):
    return [sample.mask[0].tolist() for sample in dataset.open(split)]


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        ([0, 1, 2, 255], {"classes": 2, "zero_is_unlabelled": True}, [255, 0, 1, 255]),
        ([4, 5, 6, 1], {"classes": 5, "label_map": {4: 3, 5: 4, 6: 3}}, [3, 4, 3, 1]),
        ([7, 9], {"classes": ("a", "b"), "label_map": {7: "b", 9: "ignore"}}, [1, 255]),
        ([0, 2, 11], {"classes": 3, "ignore_label": 11}, [0, 2, 11]),
        ([0, 127, 128, 255], {"threshold": 128}, [0, 0, 1, 1]),
    ],
)
def test_one_table_is_applied_once_in_every_split(with_masks, split, stored, options, expected):
    assert rows(with_masks([stored], **options), split) == [expected]


def test_more_than_255_classes_keep_their_numbers(with_masks):
    dataset = with_masks(np.array([[0, 1, 255, 300]], np.uint16), classes=301)
    assert rows(dataset) == [[0, 1, 255, 300]]
    assert dataset.open("train")[0].ignore_label == 65535


def test_a_label_out_of_range_is_an_error_with_file_and_value(with_masks):
    source = with_masks([[0, 19]], classes=19).open("train")
    with pytest.raises(DataError, match=r"masks/train/0\.png: unknown label 19 on 1 pixel"):
        source[0]
    assert source.raw(0).mask.tolist() == source.raw_mask(0).tolist() == [[0, 19]]


@pytest.mark.parametrize("mode", ["L", "1", "RGB", "RGBA"])
def test_black_and_white_masks_train_both_classes(with_masks, mode):
    masks = [Image.fromarray(np.uint8([row])).convert(mode) for row in ([0, 0], [0, 255])]
    assert rows(with_masks(*masks, classes=2)) == [[0, 0], [0, 1]]


def test_a_rare_foreground_is_found_among_many_empty_masks(with_masks):
    assert [0, 1] in rows(with_masks(*[[[0, 0]]] * 40, [[0, 255]], classes=2))


def test_255_is_unlabelled_where_a_mask_also_holds_1(with_masks):
    assert rows(with_masks([[0, 1, 255]], [[0, 0, 255]], classes=2)) == [[0, 1, 255], [0, 0, 255]]


def test_masks_that_disagree_on_the_foreground_stop_with_both_overrides(with_masks):
    masks = [[0, 1]], [[0, 255]]
    with pytest.raises(DataError, match=r"label_map=\{255:1\}.*ignore_label=255"):
        rows(with_masks(*masks, classes=2))
    assert rows(with_masks(*masks, classes=2, label_map={255: 1})) == [[0, 1], [0, 1]]
    assert rows(with_masks(*masks, classes=2, ignore_label=255)) == [[0, 1], [0, 255]]


def test_the_only_foreground_cannot_be_ignored(with_masks):
    with pytest.raises(DataError, match=r"label_map=\{255:1\}"):
        with_masks([[0, 255]], classes=2, ignore_label=255).open("train")


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_colour_masks_are_mapped_through_the_table(with_masks, mode):
    mask = Image.fromarray(np.uint8([[ROAD, SKY, BLACK]]))
    mask = mask.quantize(3) if mode == "P" else mask.convert(mode)
    dataset = with_masks(mask, colours={"Void": "#000000", **TABLE})
    assert rows(dataset) == [[1, 0, 255]]
    assert dataset.labels().names == ("sky", "wet road")
    assert dataset.labels().colours == tuple(TABLE.values())


def test_a_stray_colour_is_an_error_with_file_colour_and_count(with_masks):
    dataset = with_masks([[SKY, [1, 2, 3]]], colours=TABLE)
    with pytest.raises(DataError, match=r"0\.png: unknown colour \(1, 2, 3\) on 1 pixel"):
        rows(dataset)


def test_colour_masks_without_a_table_ask_for_one(with_masks):
    with pytest.raises(DataError, match=r"dataset\.colours="):
        rows(with_masks([[SKY, ROAD]], classes=3))


def test_classes_order_a_table_and_ignore_classes_trim_it(with_masks):
    table, mask = {**TABLE, "void": tuple(BLACK)}, [[SKY, ROAD, BLACK]]
    assert rows(with_masks(mask, colours=table, classes=("wet road", "sky"))) == [[1, 0, 255]]
    assert rows(with_masks(mask, colours=table, ignore_classes=("sky",))) == [[255, 0, 1]]
    assert rows(with_masks(mask, colours=tuple(table.values()), classes=3)) == [[0, 1, 2]]


def test_a_table_under_the_root_may_give_a_class_several_colours(with_masks, save):
    save("table.csv", b"name,r,g,b\nground,0,0,0\nsky,10,20,200\nground,128,64,1\n")
    assert rows(with_masks([[ROAD, SKY, BLACK]], colours=Path("table.csv"))) == [[0, 1, 0]]


@pytest.mark.parametrize(
    "content",
    [
        "name,r,g,b\nsky,10,20,200\nwet road,128, 64, 1",
        "\ufeffName;R;G;B\r\n\r\nsky;10;20;200\r\n;;;\r\nwet road;128;64;1\r\n",
        "Colours, 2024 edition\n\nclass\tred\tgreen\tblue\nsky\t10\t20\t200\nwet road\t128\t64\t1",
        "b,g,r,name\n200,20,10,sky\n1,64,128,wet road",
        "id,name,r,g,b,a\n1,wet road,128,64,1,255\n0,sky,10,20,200,255",
        ",name,r,g,b\n0,sky,10.0,20.0,2e2\n1,wet road,128.0,64.0,1.0",
        'label,colour\nsky,"10,20,200"\n"wet road","(128, 64, 1)"',
        "label;rgb\nsky;10,20,200\nwet road;128,64,1",
        "name,hex\nsky,#0A14C8\nwet road,#804001",
        "sky,10,20,200\nwet road,128,64,1",
        "sky (10, 20, 200)\nwet road (128, 64, 1)",
        "10 20 200\tsky\n128 64 1\t\twet road",
        "# r g b name\n10  20 200 sky\n128 64   1 wet road",
    ],
)
def test_tables_read_the_same_however_they_were_saved(save, content):
    assert read_colour_table(save("table.csv", content.encode())) == list(TABLE.items())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"name,r,g,b\nsky,10,20,200\nroad,300,0,0", "line 3"),
        (b"name,r,g,b\nsky,10,20", "line 2"),
        (b"0,sky,10,20,200\n1,road,1,2,3", "header"),
        (b"", "no row"),
        ("name,r,g,b\ncafé,1,2,3".encode("cp1252"), "UTF-8"),
    ],
)
def test_an_unclear_table_is_refused_with_its_cause(save, content, message):
    with pytest.raises(DataError, match=rf"table\.csv.*{message}"):
        read_colour_table(save("table.csv", content))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": 1}, "background included"),
        ({"classes": ("a", "b", "a")}, "'a' twice"),
        ({"classes": 3, "label_map": {4: 3}}, "no class"),
        ({"classes": 3, "label_map": {-1: 0}}, "0..65535"),
        ({"classes": 3, "ignore_label": 0}, "zero_is_unlabelled"),
        ({"matting": True, "ignore_label": 1}, "above the last class"),
        ({"matting": True, "classes": 3}, "two classes"),
        ({"colours": TABLE, "label_map": {1: 0}}, "cannot be combined"),
        ({"colours": {"a": "#000000", "b": (0, 0, 0)}}, "both 'a' and 'b'"),
        ({"colours": {"a": "red", "b": "blue"}}, "not a colour"),
        ({"colours": TABLE, "ignore_classes": ("skye",)}, "Did you mean 'sky'"),
        ({"colours": TABLE, "classes": 3}, "differs"),
    ],
)
def test_impossible_options_are_refused_before_any_data_is_read(options, message):
    with pytest.raises(ConfigError, match=message):
        Pairs(**options)


def test_masks_can_be_looked_at_before_the_classes_are_known(with_masks):
    dataset = with_masks([[3, 9]])
    source, faults = dataset.scan("train")
    assert (source.raw(0).mask.tolist(), faults) == ([[3, 9]], [])
    with pytest.raises(ConfigError, match=r"dataset\.classes"):
        dataset.open("train")


def test_a_checkpoints_scheme_replaces_the_options(with_masks):
    trained = Pairs(classes=3, label_map={9: 2}).labels()
    assert with_masks([[0, 9]]).open("val", trained)[0].mask.tolist() == [[0, 2]]


@pytest.mark.parametrize("row", ["facade,10,20,200", "facade #0a14c8", "0a14c8,facade"])
def test_a_name_that_reads_as_hex_is_still_a_name(save, row):
    assert read_colour_table(save("table.csv", row.encode())) == [("facade", tuple(SKY))]


def test_a_white_mask_does_not_make_255_unlabelled_where_it_is_also_foreground(with_masks):
    with pytest.raises(DataError, match="unknown label 255"):
        rows(with_masks([[0, 1]], [[0, 255]], [[255, 255]], classes=2))


def test_one_mask_with_a_stray_1_does_not_make_the_foreground_unlabelled(with_masks):
    source = with_masks(*[[[0, 255]]] * 40, [[1, 255]], classes=2).open("train")
    assert source[0].mask.tolist() == [[0, 1]]
    with pytest.raises(DataError, match=r"40\.png: unknown label 1"):
        list(source)
