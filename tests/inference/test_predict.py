"""`seglab predict` and `seglab.load`."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import seglab
from seglab.core.errors import DataError
from seglab.core.sample import Placement
from seglab.io.tables import as_csv
from seglab.tasks.segmentation.segmenter import choose_classes


def save_image(path, size=(21, 34)):
    pixels = np.random.default_rng(size).integers(256, size=(*size, 3), dtype=np.uint8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return pixels


def files_in(folder):
    return sorted(file.relative_to(folder).as_posix() for file in Path(folder).rglob("[!.]*.*"))


@pytest.fixture
def predict(seglab_cli, segmenter_checkpoint):
    def run(*overrides, checkpoint=segmenter_checkpoint):
        return seglab_cli("predict", f"checkpoint={checkpoint}", *overrides)

    return run


def test_a_folder_gives_palette_masks_and_overlays_in_its_own_layout(predict, segmenter_checkpoint):
    pixels = save_image("in/deep/a.b.png", (40, 25))
    for name in ("in/same.png", "in/Same.JPG"):
        save_image(name)
    assert predict("input=in", "output=out").status == 0
    assert files_in("out/masks") == ["Same.JPG.png", "deep/a.b.png", "same.png.png"]
    model, mask = seglab.load(segmenter_checkpoint), Image.open("out/masks/deep/a.b.png")
    np.testing.assert_array_equal(mask, model(pixels).mask)
    np.testing.assert_array_equal(mask.convert("RGB"), model.labels.colourise(np.asarray(mask)))
    assert Image.open("out/overlays/deep/a.b.jpg").size == mask.size == (25, 40)


def test_a_glob_keeps_the_folders_below_its_fixed_part(predict):
    for name in ("in/x/1.png", "in/y/1.png", "in/y/2.jpg"):
        save_image(name)
    assert predict("input=in/**/*.png", "output=out", "overlays=false").status == 0
    assert files_in("out") == ["areas.csv", "masks/x/1.png", "masks/y/1.png"]


def test_an_unreadable_file_is_reported_and_the_rest_go_on(predict):
    save_image("in/b.png")
    Path("in/a.png").write_bytes(Path("in/b.png").read_bytes()[:200])
    outcome = predict("input=in", "output=out")
    assert outcome.status == 1
    assert "a.png: cannot be read" in outcome.output
    assert files_in("out/masks") == ["b.png"]


def test_earlier_results_are_replaced_only_when_asked_and_are_not_inputs(predict):
    save_image("in/a.png")
    assert predict("input=in", "output=in/out").status == 0
    assert "overwrite=true" in predict("input=in", "output=in/out").output
    assert predict("input=in", "output=in/out", "overwrite=true").status == 0
    assert files_in("in/out") == ["areas.csv", "masks/a.png", "overlays/a.jpg"]


def test_an_input_is_never_replaced(predict):
    pixels = save_image("data/masks/a.png")
    refused = predict("input=data/masks", "output=data", "overwrite=true")
    assert "holds the input images" in refused.output
    np.testing.assert_array_equal(Image.open("data/masks/a.png"), pixels)


def test_a_sweep_over_checkpoints_gives_each_its_own_config_and_folder(
    predict, segmenter_checkpoint, classifier_checkpoint
):
    save_image("a.png")
    both = f"{segmenter_checkpoint},{classifier_checkpoint}"
    assert predict("-m", "input=a.png", checkpoint=both).status == 0
    written = [files_in(folder) for folder in sorted(Path("outputs").iterdir())]
    assert written == [["areas.csv", "masks/a.png", "overlays/a.jpg"], ["predictions.csv"]]


def test_a_folder_never_mixes_the_results_of_two_tasks(predict, classifier_checkpoint):
    save_image("a.png")
    words = "input=a.png", "output=out"
    assert predict(*words).status == 0
    assert "overwrite=true" in predict(*words, checkpoint=classifier_checkpoint).output
    assert predict(*words, "overwrite=true", checkpoint=classifier_checkpoint).status == 0
    assert files_in("out") == ["predictions.csv"]


def test_masks_have_sixteen_bits_past_256_classes(predict, make_checkpoint):
    weights = {"net.weight": torch.zeros(300, 3, 1, 1), "net.bias": torch.arange(300.0)}
    checkpoint = make_checkpoint("dataset=folder", "dataset.classes=300", weights=weights)
    save_image("a.png")
    assert predict("input=a.png", "output=out", checkpoint=checkpoint).status == 0
    assert np.unique(Image.open("out/masks/a.png")).tolist() == [299]
    assert "Cityscapes" in predict("input=a.png", "format=cityscapes", checkpoint=checkpoint).output


def test_a_classifier_writes_a_table_in_which_names_stay_text(predict, classifier_checkpoint):
    save_image("in/=1+1.png")
    assert predict("input=in", "output=out", checkpoint=classifier_checkpoint).status == 0
    (row,) = csv.DictReader(Path("out/predictions.csv").read_text().splitlines())
    result = seglab.load(classifier_checkpoint)("in/=1+1.png")
    assert (row["file"], row["class"], int(row["label"])) == (
        "'=1+1.png",
        result.name,
        result.label,
    )
    assert float(row["probability"]) == pytest.approx(result.probability, abs=1e-6)


def test_csv_cells_that_a_spreadsheet_would_run_are_marked_as_text():
    lines = as_csv(["@x"], [["-1"], ["\t=A1"], [-1], ['a,"b"']]).decode().splitlines()
    assert lines == ['"\'@x"', '"\'-1"', '"\'\t=A1"', "-1", '"a,""b"""']


@pytest.mark.parametrize(
    "training",
    [
        (),
        ("tiling=on", "transforms.size=[24,40]"),
        ("transforms=cerebras", "transforms.size=[16,48]"),
        ("+transforms.eval.to_dtype.mp_type=bfloat16",),
    ],
    ids=" ".join,
)
def test_predictions_are_those_that_validation_scores(make_checkpoint, training):
    model = seglab.load(make_checkpoint(*training))
    tiny = ("dataset.train_samples=8", "dataset.val_samples=4", "dataset.size=[32,64]")
    data = seglab.datamodule(*tiny, *training, "cache=off")
    batch = next(iter(data.val_dataloader()))
    place = Placement.from_rows(batch["placement"][0].tolist())
    views = next(model.segmenter.views(batch["image"], [place.image]))
    validated = choose_classes(views, place.source.size, model.labels.num_classes)
    np.testing.assert_array_equal(model(data.source("val").files(0)[0]).mask, validated)


def test_a_path_a_pillow_image_and_an_array_are_the_same_image(segmenter_checkpoint, tmp_path):
    model, file = seglab.load(segmenter_checkpoint), tmp_path / "turned.png"
    pixels, exif = save_image(file), Image.Exif()
    exif[274] = 6
    Image.fromarray(pixels).save(file, exif=exif)
    expected = model(np.rot90(pixels, -1)).mask
    for image in (file, Image.open(file), np.rot90(pixels, -1).astype(np.uint16) * 257):
        np.testing.assert_array_equal(model(image).mask, expected)
    with pytest.raises(DataError, match="raw pixels"):
        model(pixels / 255)
    with pytest.raises(DataError, match=r"takes \(height, width, 3\)"):
        model(pixels.transpose(2, 0, 1))


def test_what_the_pipeline_crops_away_is_marked_as_ignored(segmenter_checkpoint):
    model = seglab.load(segmenter_checkpoint, "+transforms.eval.crop_or_pad.size=[2,8]")
    mask = model(np.zeros((4, 6, 3), np.uint8)).mask
    assert (mask == 255).sum(axis=1).tolist() == [6, 0, 0, 6]


def test_earlier_results_inside_the_input_are_not_predicted(
    seglab_cli, segmenter_checkpoint, tmp_path
):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    for _ in range(2):
        outcome = seglab_cli("predict", f"checkpoint={segmenter_checkpoint}", "input=.")
        assert "Predicted 1 image into" in outcome.output
