import numpy as np
import pytest
from PIL import Image

import seglab
from seglab.config.datasets import build_dataset
from seglab.core.errors import ConfigError, DataError
from seglab.splits.splits import Splits


@pytest.fixture
def configured():
    """Build a dataset from the data config alone, which composes faster than the training one."""
    return lambda *overrides: build_dataset(seglab.compose(*overrides, config_name="data"))


def sizes(dataset):
    splits = Splits(dataset, dataset.labels())
    return {split: len(splits.open(split)) for split in splits.names}


def test_voc_follows_the_lists_of_the_official_download(configured, save, save_pair, tmp_path):
    voc = "VOCdevkit/VOC2012"
    for stem in "abc":
        save_pair(f"{voc}/JPEGImages/{stem}.jpg", f"{voc}/SegmentationClass/{stem}.png", 20)
    save(f"{voc}/JPEGImages/for_detection_only.jpg")
    for split, stems in {"train": b"a\nc\n", "val": b"b\n", "test": b"secret\n"}.items():
        save(f"{voc}/ImageSets/Segmentation/{split}.txt", stems)
    dataset = configured("dataset=voc", f"dataset.root={tmp_path}")
    assert sizes(dataset) == {"train": 2, "val": 1}
    assert dataset.labels().names[dataset.open("val")[0].mask.max()] == "tvmonitor"


def test_ade20k_reads_the_official_download(configured, save_pair, tmp_path):
    for split in ("training", "validation"):
        names = f"images/{split}/a.jpg", f"annotations/{split}/a.png"
        save_pair(*(f"ADEChallengeData2016/{name}" for name in names), mask=[[0, 1, 150]])
    dataset = configured("dataset=ade20k", f"dataset.root={tmp_path}")
    assert sizes(dataset) == {"train": 1, "val": 1}
    assert dataset.open("val")[0].mask.tolist() == [[255, 0, 149]]


def test_camvid_reads_the_png_download_with_its_test_split(configured, save_pair, tmp_path):
    for split in ("train", "val", "test"):
        save_pair(f"CamVid/{split}/a.png", f"CamVid/{split}annot/a.png", mask=[[0, 10, 11]])
    dataset = configured("dataset=camvid", f"dataset.root={tmp_path}")
    assert dataset.open("test")[0].mask.tolist() == [[0, 10, 255]]
    with pytest.raises(DataError, match="Did you mean 'val'"):
        dataset.open("valid")


def test_tables_can_be_typed_on_the_command_line(configured):
    mapped = configured(
        "dataset=folder", "dataset.classes=[1,b]", "dataset.label_map={7:b,9:ignore}"
    )
    assert mapped.labels().encode(np.uint8([[7, 9]])).tolist() == [[1, 255]]
    coloured = configured("dataset=folder", "dataset.colours={sky:[0,0,255],road:'#804080'}")
    assert coloured.labels().colours == ((0, 0, 255), (128, 64, 128))
    indexed = configured("dataset=classification", "dataset.class_indexing={10:1,a:0}")
    assert indexed.labels().names == ("a", "10")
    assert configured("dataset=classification", "dataset.train=2023").train == "2023"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dataset.num_classes=21", "19 or 20"),
        ("dataset.size=[0,8]", r"dataset\.size=.* at least 8"),
        ("dataset=folder dataset.extras={depth:{channels:0}}", "channels=0"),
        ("dataset=folder dataset.val_fraction=20", "val_fraction=20.* at most 1"),
        ("dataset.channels=0", "at least 1"),
        ("dataset._target_=argparse.Namespace", "subclass"),
    ],
)
def test_impossible_values_are_config_errors(configured, override, message):
    with pytest.raises(ConfigError, match=message):
        configured(*override.split())


@pytest.mark.parametrize(
    ("folder", "overrides", "expected", "change"),
    [
        ("camvid", "dataset=camvid", (367, 101), {11: 255}),
        ("voc", "dataset=voc", (3, 1), {}),
        ("ade20k", "dataset=ade20k", (2, 1), {value: (value - 1) % 256 for value in range(151)}),
        (
            "binary_membrane",
            "dataset=folder dataset.images=image dataset.masks=label dataset.classes=2",
            (2, 1),
            {255: 1},
        ),
    ],
)
def test_real_sets_load_as_pillow_reads_them(
    configured, real_data, folder, overrides, expected, change
):
    dataset = configured(*overrides.split(), f"dataset.root={real_data / folder}")
    assert tuple(sizes(dataset).values()) == expected
    table = np.array([change.get(value, value) for value in range(256)])
    for source in map(dataset.open, dataset.splits()):
        for index in range(0, len(source), 1 + len(source) // 10):
            with (
                Image.open(source.files(index)[0]) as image,
                Image.open(source.files(index)[1]) as mask,
            ):
                assert np.array_equal(source[index].image, image.convert("RGB"))
                assert np.array_equal(source[index].mask, table[np.asarray(mask)])


def test_real_class_folders_load(configured, real_data):
    dataset = configured("dataset=classification", f"dataset.root={real_data}/hymenoptera")
    assert dataset.labels().names == ("ants", "bees")
    for split, counts in {"train": [53, 50], "val": [25, 25]}.items():
        labels = [sample.label for sample in dataset.open(split) if sample.image.shape[2] == 3]
        assert np.bincount(labels).tolist() == counts


def test_real_depth_keeps_its_sixteen_bits(configured, real_data):
    options = "images=rgb masks=labels classes=40 extras={depth:{channels:1}} val_fraction=0"
    overrides = [f"dataset.{option}" for option in options.split()]
    dataset = configured("dataset=folder", f"dataset.root={real_data}/rgbd_nyu", *overrides)
    assert dataset.input_channels == 4
    assert [sample.extras["depth"].max() for sample in dataset.open("train")] == [29649, 26142]


def test_real_opacity_stays_soft(configured, real_data):
    overrides = "dataset.images=input", "dataset.masks=alpha", "dataset.matting=true"
    source = configured("dataset=folder", f"dataset.root={real_data}/matting", *overrides).open(
        "train"
    )
    with Image.open(source.files(0)[1]) as alpha:
        assert np.allclose(source[0].mask, np.asarray(alpha)[..., 0] / 255)


def test_a_real_colour_table_loads(configured, real_data):
    root = f"dataset.root={real_data}/lists/camvid32_class_dict"
    labels = configured("dataset=folder", root, "dataset.colours=class_dict.csv").labels()
    assert labels.num_classes == 31
    encoded = labels.encode(np.uint8([[[0, 128, 192], [0, 0, 0], [64, 192, 0]]]))
    assert encoded.tolist() == [[labels.names.index("Bicyclist"), 255, labels.names.index("Wall")]]
