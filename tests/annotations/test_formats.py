"""Each format's own rules, tested against independent answers."""

import base64
import hashlib
import json
import pickle
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from seglab.core.errors import ConfigError, DataError
from seglab.core.sample import Box
from seglab.datasets.coco import Coco
from seglab.datasets.common import annotation_files
from seglab.datasets.common.annotation_canvas import Canvas, Region
from seglab.datasets.common.annotation_listing import Entry, Listing
from seglab.datasets.common.annotation_reader import AnnotatedData
from seglab.datasets.folder import Pairs
from seglab.datasets.labelme import Labelme
from seglab.datasets.layers import Layers
from seglab.datasets.rle import RunLengths
from seglab.datasets.yolo import Yolo
from seglab.index import scan
from seglab.inspection.check import check_dataset
from seglab.labels import LabelScheme
from seglab.sources.decoder import Decoder
from seglab.sources.images import Blob
from seglab.sources.source import Reading


def coco_of(export, *annotations, categories=({"id": 5, "name": "a"}, {"id": 40, "name": "b"})):
    export.image("0.png", 0)
    images = [{"id": 1, "file_name": "0.png", "height": 32, "width": 40}]
    annotations = [{"image_id": 1, "category_id": 5, **each} for each in annotations]
    export.save("x.json", {"images": images, "annotations": annotations, "categories": categories})


def only_mask(dataset):
    (sample,) = dataset.open("train")
    return sample.mask


def square(low, high):
    return [[low, low, high, low, high, high, low, high]]


@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
@pytest.mark.parametrize("seed", range(6))
def test_coco_is_drawn_as_pycocotools_draws_it(export, seed):
    polygons = np.random.default_rng(seed).uniform(-5, 45, (2, 14)).tolist()
    encoded = coco_mask.merge(coco_mask.frPyObjects(polygons, 32, 40))
    expected = coco_mask.decode(encoded)
    changes = np.flatnonzero(np.diff(np.r_[0, expected.ravel("F")]))
    forms = [encoded["counts"].decode(), np.diff(np.r_[0, changes, expected.size]).tolist()]
    for outline in (polygons, *({"size": [32, 40], "counts": counts} for counts in forms)):
        coco_of(export, {"segmentation": outline})
        assert np.array_equal(only_mask(Coco(root=export.root)), expected)


def test_coco_puts_crowds_lowest_and_the_smaller_object_on_top(export):
    coco_of(
        export,
        {"segmentation": square(4, 8), "category_id": 40},
        {"segmentation": square(0, 16)},
        {"segmentation": square(14, 20), "category_id": 40, "iscrowd": 1},
    )
    for crowds, number in (("class", 2), ("ignore", 255)):
        diagonal = only_mask(Coco(root=export.root, crowds=crowds)).diagonal()
        assert diagonal[[2, 6, 15, 18, 25]].tolist() == [1, 2, 1, number, 0]


def test_a_box_is_never_used_as_an_outline_by_default(export):
    coco_of(export, {"segmentation": [], "bbox": [2, 2, 4, 4]})
    with pytest.raises(DataError, match="only a box"):
        only_mask(Coco(root=export.root))
    assert (only_mask(Coco(root=export.root, boxes="ignore")) == 255).sum() == 16
    export.save("0.txt", "0 0.5 0.5 0.2 0.2")
    with pytest.raises(DataError, match="only a box"):
        only_mask(Yolo(root=export.root))


def test_roboflow_lists_its_project_as_a_category_that_is_no_class(export):
    project = {"id": 0, "name": "pets", "supercategory": "none"}
    real = {"id": 5, "name": "a", "supercategory": "pets"}
    coco_of(export, {"segmentation": square(0, 4)}, categories=[project, real])
    assert Coco(root=export.root).labels().names == ("background", "a")


def test_coco_splits_find_their_own_images_and_classes_go_by_name(export):
    export.coco(range(3), "annotations/instances_train2017.json", "train2017")
    export.coco(range(2), "annotations/instances_val2017.json", "val2017")
    dataset = Coco(root=export.root, classes=("background", "cat"), others="ignore")
    assert dataset.open("val").name(0) == "val2017/0.png"
    assert np.array_equal(dataset.open("val")[0].mask, np.uint8([0, 255, 1])[export.mask(0)])
    with pytest.raises(ConfigError, match="Put background before it"):
        Coco(root=export.root, classes=("cat", "big dog")).labels()


def test_labels_for_an_image_of_another_size_are_refused(export):
    coco_of(export, {"segmentation": square(0, 4)})
    export.save("0.png", np.zeros((16, 20), np.uint8))
    with pytest.raises(DataError, match="is for 40x32, but the image is 20x16"):
        only_mask(Coco(root=export.root))


def test_a_large_file_is_parsed_once_and_workers_get_no_copy(export, monkeypatch):
    export.coco()
    monkeypatch.setattr(annotation_files, "SMALLEST_CACHED", 0)
    monkeypatch.setattr(annotation_files, "has_reliable_stamp", lambda state: True)
    source = Coco(root=export.root).open("train")
    sent = pickle.dumps(source)
    (annotation,) = source.stored(0).mask.drawn_from
    assert b"big dog" in annotation.data and annotation.data not in sent
    annotation_files._build_index.cache_clear()
    monkeypatch.setattr("seglab.datasets.coco.content_of", None)
    export.assert_reads_scenes(Coco(root=export.root))
    assert np.array_equal(pickle.loads(sent)[3].mask, export.mask(3))
    shutil.rmtree(Coco().disk_cache.root / "annotations")
    assert np.array_equal(pickle.loads(pickle.dumps(source))[3].mask, export.mask(3))


@pytest.mark.parametrize(
    ("kind", "points", "inside", "outside"),
    [
        ("polygon", [[2, 2], [20, 2], [2, 20]], [(2, 2), (20, 2), (10, 10)], [(13, 13)]),
        ("rectangle", [[20, 12], [5, 3]], [(5, 3), (20, 12)], [(21, 12), (5, 2)]),
        ("circle", [[15, 15], [18, 19]], [(10, 15), (15, 20)], [(9, 15), (19, 20)]),
        ("line", [[5, 15], [30, 15]], [(9, 11), (9, 19)], [(9, 9), (9, 22), (2, 15)]),
        ("linestrip", [[5, 6], [30, 6], [30, 28]], [(15, 6), (30, 20)], [(17, 17)]),
        ("point", [[10, 10]], [(5, 10), (10, 15)], [(4, 10)]),
        ("points", [[6, 6], [30, 20]], [(6, 6), (30, 20)], [(18, 13)]),
        ("mask", [[7, 9], [9, 10]], [(7, 9), (9, 10)], [(8, 9), (7, 10)]),
    ],
)
def test_every_labelme_shape(export, kind, points, inside, outside):
    def embedded(file):
        content = base64.b64encode(file.read_bytes()).decode()
        file.unlink()
        return content

    patch = embedded(export.save("patch.png", np.uint8([[1, 0, 0], [0, 0, 1]])))
    shape = {"label": "a", "shape_type": kind, "points": points, "mask": patch}
    image = embedded(export.image("0.png", 0))
    export.save("0.json", {"shapes": [shape], "imagePath": "..\\gone.png", "imageData": image})
    mask = only_mask(Labelme(root=export.root, partial=False))
    assert [mask[y, x] for x, y in inside + outside] == [1] * len(inside) + [0] * len(outside)


def test_labelme_puts_later_shapes_on_top_and_knows_its_special_labels(export):
    export.image("0.png", 0)
    export.image("not yet.png", 1)
    shapes = [
        {"label": label, "shape_type": "rectangle", "points": [[0, 0], [end, end]]}
        for label, end in (("hidden", 1), ("a", 20), ("__ignore__", 10), ("_background_", 5))
    ]
    export.save("0.json", {"shapes": shapes})
    dataset = Labelme(root=export.root)
    assert only_mask(dataset).diagonal()[[0, 8, 15, 25]].tolist() == [0, 255, 1, 0]
    assert "not yet.png" in dataset.unused_files()[0].file


def test_a_folder_of_objects_for_each_image_and_the_smaller_layer_on_top(export):
    for n in range(5):
        export.image(f"case{n}/images/case{n}.png", n)
        for value in (1, 2):
            export.save(f"case{n}/masks/{value:032x}.png", export.mask(n) == value)
    export.assert_reads_scenes(Layers(root=export.root), foreground=True)
    export.image("eye/a/0.png", 0)
    export.save("eye/b/0_cup.png", export.mask(0) == 1)
    export.save("eye/b/0_disc.png", export.mask(0) > 0)
    nested = Layers(root=export.root / "eye", images="a", masks="b")
    assert np.array_equal(only_mask(nested), export.mask(0))


@pytest.mark.parametrize("template", ["masks/{value}/{n}.png", "masks/{n}/{value}.png"])
def test_numbered_folders_are_classes_or_images(export, template):
    for n in range(5):
        export.image(f"images/{n}.png", n)
        for value in (1, 2):
            export.save(template.format(n=n, value=value), export.mask(n) == value)
    export.assert_reads_scenes(Layers(root=export.root), foreground=template.startswith("masks/{n"))


@pytest.mark.parametrize("named", [{"val": "images/val"}, {"train": "images/train"}])
def test_naming_one_split_of_layers_keeps_the_others(export, named):
    for n, split in enumerate(("train", "val", "test")):
        export.image(f"images/{split}/{n}.png", n)
        export.save(f"masks/{split}/{n}_cat.png", export.mask(n) == 2)
    dataset = Layers(root=export.root, **named)
    assert [len(dataset.open(split)) for split in ("train", "val", "test")] == [1, 1, 1]


def test_a_window_of_a_drawn_mask():
    values = np.arange(24, dtype=np.uint8).reshape(4, 6)
    window = Decoder().bands(Blob.of("drawn", values).cut(Box(1, 2, 2, 3)))
    assert np.array_equal(window[..., 0], values[1:3, 2:5])


@pytest.mark.parametrize(
    ("option", "table", "message"),
    [
        ("class_file", "Pixel Value,Class\n0,a\n0,b", "line 3"),
        ("class_file", "0 a\n1 b", "needs the header"),
        ("colours", "a:0,0,0::\nb:300,0,0::", "line 2"),
        ("colours", "a:::\nb:3,0,0::", "line 1"),
    ],
)
def test_a_faulty_row_never_moves_the_other_classes(export, option, table, message):
    file = export.save("table.txt", table)
    with pytest.raises(DataError, match=message):
        Pairs(root=export.root, **{option: file if option == "colours" else file.name}).labels()


def test_a_file_that_was_cut_short_is_reported(export):
    export.labelme()
    export.save("2.json", json.dumps({"version": "5", "flags": {}})[:-3])
    with pytest.raises(DataError, match=r"2\.json is not a valid labelme file"):
        Labelme(root=export.root).open("train")


def test_an_array_can_replace_a_file():
    values = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    assert np.array_equal(Decoder().image(Blob.of("scan", values), 3), values)


def test_a_cvat_brush_mask_is_no_crowd_and_shows_inside_a_polygon(export):
    dot = {"size": [32, 40], "counts": [5 * 32 + 5, 1, 35 * 32 - 6]}
    brush = {"segmentation": dot, "category_id": 40, "iscrowd": 1}
    coco_of(export, {"segmentation": square(0, 20)}, brush | {"attributes": {"occluded": False}})
    assert only_mask(Coco(root=export.root, crowds="ignore"))[5, 4:7].tolist() == [1, 2, 1]


def test_a_test_file_without_objects_is_not_scored_as_background(export):
    export.coco(range(3), "train.json", "train")
    export.coco([3], "test.json", "test")
    export.save(
        "test.json", json.loads((export.root / "test.json").read_text()) | {"annotations": []}
    )
    assert Coco(root=export.root).splits() == ("train",)
    assert Coco(root=export.root, test="test.json").splits() == ("train", "test")


@pytest.mark.parametrize("name", ["/data/local-files/?d=set%2Fa%20b.png", "http://x/a%20b.png?k=1"])
def test_label_studio_names_images_by_address(export, name):
    export.coco([0])
    (export.root / "images/0.png").rename(export.root / "images/a b.png")
    export.save("labels.json", (export.root / "labels.json").read_text().replace("0.png", name))
    assert np.array_equal(only_mask(Coco(root=export.root)), export.mask(0))


@pytest.mark.parametrize("order", ["C", "F"])
def test_each_pixel_gets_the_smallest_region_that_covers_it(order):
    random = np.random.default_rng(0)
    reading = Reading(LabelScheme("test", tuple("abcdef")), Decoder(), 3, ())
    for _ in range(30):
        size = tuple(random.integers(3, 8, 2).tolist())
        areas = random.permutation(9)[:5] + 1
        regions = [
            Region(number, random.permutation(np.prod(size))[:area], random.random() < 0.3)
            for number, area in enumerate(areas, 1)
        ]
        mask = Canvas(Blob("a", b""), size, reading, {}).paint(regions, order)
        assert mask.shape == size
        for pixel, value in enumerate(mask.ravel(order)):
            ranks = [(r.depth, len(r.pixels), r.number) for r in regions if pixel in r.pixels]
            assert value == (min(ranks)[2] if ranks else 0)


@dataclass(frozen=True, kw_only=True)
class PixelLists(AnnotatedData):
    """A JSON file beside each image gives the flat positions of each label's pixels."""

    def list_images(self):
        files = {name: name.replace(".png", ".json") for name in self.store.images(".")}
        entries = (
            Entry(name, "areas", file) if self.store.matches(file) else Entry(name)
            for name, file in files.items()
        )
        return Listing(entries, ["big dog", "cat"])

    def draw(self, canvas):
        shapes = json.loads(canvas.annotation.data or "{}").items()
        return canvas.paint(Region(canvas.number(label), pixels) for label, pixels in shapes)


def test_a_new_format_needs_only_to_pair_files_and_draw(export):
    for n, split in enumerate(["train", "train", "val"]):
        export.image(f"{split}/{n}.png", n)
        pixels = {export.names[v]: np.flatnonzero(export.mask(n) == v).tolist() for v in (1, 2)}
        export.save(f"{split}/{n}.json", pixels)
    export.image("val/new.png", 3)
    dataset = PixelLists(root=export.root)
    export.assert_reads_scenes(dataset, count=3)
    assert [fault.file for fault in dataset.unused_files()] == [str(export.root / "val/new.png")]
    assert not PixelLists(root=export.root, unlabelled="background").open("val")[1].mask.any()


@pytest.mark.parametrize(
    ("tool", "reader", "recorded"),
    [
        ("coco", Coco, "6bde3b4c8088"),
        ("labelme", Labelme, "4143fa83c997"),
        ("yolo", Yolo, "974c421da336"),
        ("rle", RunLengths, "7f24bb3a259b"),
        ("layers", Layers, "90e18cb12585"),
    ],
)
def test_annotations_keep_the_bytes_that_checkpoints_hash(export, tool, reader, recorded):
    getattr(export, tool)()
    data = reader(root=export.root).open("train").stored(0).mask.data
    data = data[:37] if tool == "layers" else data  # The rest depends on the PNG encoder.
    assert hashlib.sha256(data).hexdigest()[:12] == recorded


def test_editing_a_shared_file_decodes_only_the_samples_that_changed(export, monkeypatch):
    export.coco()
    dataset = {"root": export.root, "val_fraction": 0, "unlabelled": "background"}
    before = check_dataset(Coco(**dataset)).splits["train"].samples_with_class
    export.empty = {3}
    export.coco()
    export.empty = ()
    export.image("images/3.png", 3)
    decoded, measure = [], scan.measure

    def counting(records, *options):
        decoded.extend(record.stored.image.name for record in records)
        measure(records, *options)

    monkeypatch.setattr(scan, "measure", counting)
    after = check_dataset(Coco(**dataset)).splits["train"].samples_with_class
    assert (before, after) == ([5, 5, 5], [5, 4, 4])
    assert set(decoded) == {str(export.root / "images/3.png")}


def test_the_index_follows_every_option_that_changes_a_line(export):
    export.image("0.png", 0)
    line = {"label": "a", "shape_type": "linestrip", "points": [[5, 6], [30, 6], [12, 25]]}
    export.save("0.json", {"shapes": [line]})
    counts = set()
    for options in ({}, {"line_width": 4}, {"reader_version": 1}, {"partial": True}):
        dataset = Labelme(root=export.root, val_fraction=0, **{"partial": False} | options)
        counts.add(found := tuple(check_dataset(dataset).splits["train"].class_counts))
        assert found == tuple((only_mask(dataset) == number).sum() for number in (0, 1))
    assert len(counts) == 4


def test_a_mask_that_stays_on_disk_is_hashed_whole(export, monkeypatch):
    monkeypatch.setattr("seglab.sources.images.LARGEST_HELD", 100)
    monkeypatch.setattr("seglab.sources.images.HEADER_BYTES", 8)
    export.image("images/0.png", 0)
    export.save("data.yaml", "train: images\nmasks_dir: masks\nnames: [a, b, c]")
    file = export.save("masks/0.tif", export.mask(0))
    assert Yolo(root=export.root).open("train").stored(0).mask.data.endswith(file.read_bytes())


def test_a_yolo_line_with_a_word_is_named(export):
    export.image("0.png", 0)
    export.save("0.txt", "0 0 0 1 0 1 1\n0 0 0 1 0 1 oops")
    with pytest.raises(DataError, match="line 2 has a coordinate that is not a number"):
        only_mask(Yolo(root=export.root))


def test_the_folders_in_a_table_of_run_lengths_are_its_splits(export):
    names = ["train/0.png", "val/1.png"]
    for n, name in enumerate(names):
        export.image(name, n)
    export.save("all.csv", "\n".join(["ImageId,EncodedPixels", *(f"{n},1 5" for n in names)]))
    dataset = RunLengths(root=export.root, order="columns")
    assert [list(dataset.samples[s].images) for s in dataset.splits()] == [names[:1], names[1:]]
