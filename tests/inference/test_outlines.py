"""`predict format=labelme` and `format=coco`, read back by Pillow, pycocotools and seglab."""

import io
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from pycocotools.coco import COCO

import seglab
from seglab.core.errors import ConfigError, DataError
from seglab.datasets.common.annotation_mark import is_unchanged
from seglab.datasets.labelme import Labelme
from seglab.inference import outlines
from seglab.labels import LabelScheme

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")  # pycocotools

LABELS = LabelScheme("custom", ("background", "leaf", "spot"))
NUMBERS = {"leaf": 1, "spot": 2, "__ignore__": 255}


def leaf():
    """A leaf with a spot, and with a hole that has an island in it."""
    mask = np.zeros((150, 200), np.uint8)
    cv2.ellipse(mask, (100, 75), (110, 60), 20, 0, 360, 1, -1)
    for centre, radius, label in (((60, 60), 28, 0), ((60, 60), 12, 1), ((140, 90), 18, 2)):
        cv2.circle(mask, centre, radius, label, -1)
    return mask


def blobs(seed):
    coarse = np.random.default_rng(seed).random((8, 10, 3))
    return cv2.resize(coarse, (400, 320), interpolation=cv2.INTER_CUBIC).argmax(2).astype(np.uint8)


def miou(a, b):
    return np.mean([((a == n) & (b == n)).sum() / ((a == n) | (b == n)).sum() for n in range(3)])


def drawn_as_labelme_does(content):
    image = Image.new("L", (content["imageWidth"], content["imageHeight"]))
    for shape in content["shapes"]:
        number, points = NUMBERS[shape["label"]], list(map(tuple, shape["points"]))
        ImageDraw.Draw(image).polygon(points, outline=number, fill=number)
    return np.asarray(image)


def through(form, mask, min_area=0, labels=LABELS):
    """Return the mask that a tool draws from seglab's file, and each polygon's vertex count."""
    if form == "labelme":
        content = json.loads(outlines.as_labelme(mask, labels, min_area, Path("a"), Path("b")))
        return drawn_as_labelme_does(content), [len(each["points"]) for each in content["shapes"]]
    outlines.write_coco(file := io.BytesIO(), [("a.png", mask)], labels, min_area)
    coco, result = COCO(), np.zeros_like(mask)
    coco.dataset = json.loads(file.getvalue())
    coco.createIndex()
    for each in coco.anns.values():
        result[coco.annToMask(each) > 0] = NUMBERS[coco.cats[each["category_id"]]["name"]]
    return result, [len(each["segmentation"][0]) // 2 for each in coco.anns.values()]


@pytest.fixture(params=["labelme", "coco"])
def form(request):
    return request.param


@pytest.fixture
def predict(brightest_channel, monkeypatch):
    masks = {"a.png": leaf(), "b.png": blobs(0), "sub/a.png": blobs(1)}
    monkeypatch.chdir(brightest_channel.folder(masks))
    words = "input=in", "output=out", "overlays=false"
    return lambda *more: seglab.predict(brightest_channel.checkpoint, *words, *more)


def test_outlines_have_few_vertices_and_give_the_mask_back(form):
    for mask in (leaf(), *map(blobs, range(5))):
        result, vertices = through(form, mask)
        assert miou(result, mask) > 0.98
        edges = sum(np.count_nonzero(np.diff(mask, axis=axis)) for axis in (0, 1))
        assert min(vertices) >= 3 and sum(vertices) < edges / 3


def test_holes_and_islands_survive(form):
    result, vertices = through(form, leaf())
    assert len(vertices) == 3
    assert (result[60, [10, 40, 60, 80, 100]].tolist(), result[90, 140]) == ([1, 0, 1, 0, 1], 2)


@pytest.mark.parametrize("seed", range(4))
def test_the_cuts_to_many_holes_leave_no_trace(form, seed, monkeypatch):
    monkeypatch.setattr(outlines, "MOST_TOLERANCE", 0)
    coarse = np.random.default_rng(seed).random((20, 20)) > 0.2
    mask = np.pad(coarse, 1, constant_values=1).repeat(6, 0).repeat(6, 1).astype(np.uint8)
    assert (through(form, mask)[0] != mask).mean() < (0.003 if form == "labelme" else 1e-9)


def test_min_area_drops_specks_and_fills_pinholes(form):
    mask = leaf()
    mask[2:5, 180:183], mask[70:73, 100:103] = 2, 0
    assert len(through(form, mask, min_area=9)[1]) == 4
    np.testing.assert_array_equal(through(form, mask, min_area=10)[0], through(form, leaf())[0])


def test_pixels_without_a_prediction_stay_ignored(form):
    mask = leaf()
    mask[:, :20] = 255
    np.testing.assert_array_equal(through(form, mask)[0] == 255, mask == 255)


def test_a_labelme_file_finds_its_image_from_where_it_is_written(predict):
    Path("elsewhere/deep").mkdir(parents=True)
    Path("out").symlink_to("elsewhere/deep")
    assert predict("format=labelme") == Path("out")
    file = Path("out/labelme/sub/a.json")
    content = json.loads(file.read_text())
    assert (file.parent / content["imagePath"]).samefile("in/sub/a.png")
    assert miou(drawn_as_labelme_does(content), blobs(1)) > 0.98
    assert is_unchanged([(shape["label"], shape["points"]) for shape in content["shapes"]])
    assert Path("out/labelme/labels.txt").read_text() == "leaf\nspot\n"


def test_a_rotated_photo_is_outlined_upright_as_the_tools_show_it(predict):
    exif = Image.Exif()
    exif[274] = 6
    Image.open("in/a.png").save("in/a.png", exif=exif)
    predict("format=labelme", "dataset.exif_orientation=false")
    content = json.loads(Path("out/labelme/a.json").read_text())
    assert miou(drawn_as_labelme_does(content), np.rot90(leaf(), -1)) > 0.98
    with pytest.raises(ConfigError, match=r"masks/a\.png .*exist"):  # Its mask would be another.
        predict("objects=true", "dataset.exif_orientation=false")


def test_predicting_again_keeps_corrected_labelme_files_and_replaces_the_rest(predict):
    predict("format=labelme")
    mine = {Path(f"out/labelme/{name}"): "mine" for name in ("a.json", "new.json", "labels.txt")}
    for file, text in mine.items():
        file.write_text(text)
    before = Path("out/labelme/b.json").read_text()
    predict("format=labelme", "overwrite=true", "min_area=500")
    assert Path("out/labelme/b.json").read_text() != before
    predict("overwrite=true")
    assert {file: file.read_text() for file in Path("out/labelme").rglob("*")} == mine


def test_a_coco_file_covers_a_resumed_folder_and_is_kept_once_corrected(predict):
    predict("format=coco")
    whole = (file := Path("out/annotations.json")).read_text()
    assert [each["file_name"] for each in COCO(file).imgs.values()][1:] == ["b.png", "sub/a.png"]
    file.unlink()
    Path("out/masks/b.png").unlink()
    predict("format=coco")
    assert file.read_text() == whole
    file.write_text("mine")
    with pytest.raises(ConfigError, match="never replaced"):
        predict("format=coco", "overwrite=true")
    assert file.read_text() == "mine"


def test_a_classifier_has_no_outlines_or_objects(classifier_checkpoint, predict):
    for word in ("format=labelme", "objects=true"):
        with pytest.raises(ConfigError, match="is a classifier"):
            seglab.predict(classifier_checkpoint, "input=in", word)
    assert not list(Path("outputs").iterdir())


def test_seglab_reads_only_the_corrected_prediction_and_predicts_beside_it_again(form, predict):
    predict(f"format={form}")
    file = Path("out/labelme/a.json" if form == "labelme" else "out/annotations.json")
    content = json.loads(file.read_text())
    del content["shapes" if form == "labelme" else "annotations"][2]  # The island in the hole.
    file.write_text(json.dumps(content))
    data = [f"dataset={form}", f"dataset.root={file.parent}"]
    data += ["dataset.images=../in"] * (form == "coco")
    (sample,) = seglab.datamodule(*data, "dataset.val_fraction=0", "cache=off").source("train")
    expected = cv2.circle(leaf(), (60, 60), 12, 0, -1)
    assert miou(sample.mask, expected) > 0.98
    if form == "labelme":
        predict("format=labelme", "overwrite=true", *data)
        assert json.loads(file.read_text()) == content


def scored_on(checkpoint, *data):
    return seglab.evaluate(checkpoint, *data, "split=train", "include_trained=true", "worst=1")


def test_unchanged_polygons_are_never_scored(predict, brightest_channel, form):
    predict(f"format={form}")
    place = ["dataset.root=out", "dataset.images=../in"] if form == "coco" else ["dataset.root=."]
    with pytest.raises(DataError, match="only unchanged predictions"):
        scored_on(brightest_channel.checkpoint, f"dataset={form}", *place)


def test_geojson_is_scored_only_once_it_is_changed(predict, brightest_channel):
    predict("input=in/b.png", "polygons=true")
    data = "dataset=geojson", "dataset.root=.", "dataset.images=in", "dataset.unlabelled=skip"
    with pytest.raises(DataError, match="only unchanged predictions"):
        scored_on(brightest_channel.checkpoint, *data)
    file = Path("out/polygons/b.geojson")
    file.write_text(file.read_text().replace('"leaf"', '"spot"', 1))
    assert scored_on(brightest_channel.checkpoint, *data).metrics["samples"] == 1


def test_a_score_on_unchanged_masks_says_so(predict, brightest_channel, capsys):
    predict()
    Image.fromarray(blobs(2)).save("out/masks/b.png")
    data = "dataset.root=.", "dataset.images=in", "dataset.masks=out/masks"
    result = scored_on(brightest_channel.checkpoint, *data)
    assert result.metrics["protocol"]["predicted_masks"] == 2
    assert "Not a true score" in capsys.readouterr().out


def accept(*files):
    for file in map(Path, files):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"flags": {"checked": True}}))


@pytest.mark.parametrize("classes", [None, ("road", "sky", "tree")])
def test_gaps_between_polygons_are_no_background(brightest_channel, classes):
    root = brightest_channel.folder({"a.png": (mask := blobs(0))})
    labels, file = LabelScheme("custom", ("road", "sky", "tree")), root / "a.json"
    file.write_bytes(outlines.as_labelme(mask, labels, 0, root / "in/a.png", file))
    accept(file)
    found = Labelme(root=root, classes=classes).open("train")[0].mask
    assert np.unique(found).tolist() == ([0, 1, 2, 255] if classes else [1, 2, 3, 255])
    assert (found == mask + (not classes)).mean() > 0.98


@pytest.mark.parametrize(("output", "root"), [("out", "out/labelme"), ("outputs/new", ".")])
def test_labels_beside_the_images_and_corrections_are_read_together(predict, output, root):
    shapes = [{"label": "leaf", "points": [[0, 0], [9, 0], [9, 9]]}]
    Path("in/b.json").write_text(json.dumps({"shapes": shapes, "imagePath": "b.png"}))
    folder = predict("format=labelme", f"output={output}") / "labelme"
    assert not (folder / "b.json").exists()
    accept(folder / "a.json")
    source = Labelme(root=Path(root), output_dir=Path("outputs")).open("train")
    assert sorted(Path(source.name(at)).name for at in range(len(source))) == ["a.png", "b.png"]


def test_objects_are_counted_beside_pending_polygons(predict, form):
    predict(f"format={form}")
    before = {file: file.read_bytes() for file in Path("out").rglob("[a-z]*.json")}
    predict("objects=true")
    assert before and before == {file: file.read_bytes() for file in before}
    assert Path("out/counts.csv").exists()
    predict("objects=true", "overwrite=true")
    assert Path("out/labelme/labels.txt").exists() == (form == "labelme")


def test_corrections_score_a_checkpoint_whose_classes_are_only_numbered(predict, make_checkpoint):
    weights = {"net.weight": torch.eye(3).view(3, 3, 1, 1), "net.bias": torch.zeros(3)}
    data = "dataset=folder", "dataset.channels=3", "dataset.classes=3"
    checkpoint = make_checkpoint(*data, weights=weights)
    seglab.predict(checkpoint, "input=in/b.png", "output=out", "format=labelme")
    accept("out/labelme/b.json")
    words = "dataset=labelme", "dataset.root=out/labelme", "split=train", "include_trained=true"
    assert seglab.evaluate(checkpoint, *words, "worst=1").metrics["miou"] > 0.98
