"""`seglab suggest`. A tiny ViT with seeded weights stands in for the download of DINOv2."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image

import seglab
from seglab.autotune.networks import DINOV2_SMALL
from seglab.cli.completion import complete
from seglab.core.errors import DataError
from seglab.inference.predict import OutputOptions, find_images
from seglab.labelling.selection import representatives
from seglab.models.vit_branch import ViTBranch
from seglab.sources import images as image_files

QUICK = ["auto=false", "steps=2", "batch_size=2", "hardware=cpu", "hardware.num_workers=0"]
QUICK += ["logger=csv", "model.pretrained=false", "model.vit=test_vit", "dataset.val_fraction=0.25"]
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


@pytest.fixture(autouse=True)
def encoded(monkeypatch, tmp_path):
    """One item for each image that a ViT encodes."""
    calls, create, encode = [], timm.create_model, ViTBranch.encode

    def without_download(name, pretrained=False, **options):
        torch.manual_seed(0)
        return create("test_vit" if name == DINOV2_SMALL else name, False, **options)

    monkeypatch.setattr(timm, "create_model", without_download)
    monkeypatch.setattr(ViTBranch, "encode", lambda vit, x: calls.append(1) or encode(vit, x))
    monkeypatch.setenv("SEGLAB_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return calls


def tinted(album, colour, size=(64, 64)):
    return Image.blend(album.image(size), Image.new("RGB", size[::-1], COLOURS[colour]), 0.75)


def names(*overrides):
    return [row.file for row in seglab.suggest("input=data/pool", *overrides)]


def blobs(rng, sizes):
    kinds = rng.permutation(np.repeat(range(len(sizes)), sizes))
    return kinds, rng.normal(size=(len(sizes), 90))[kinds] + rng.normal(0, 0.01, (len(kinds), 90))


@pytest.mark.parametrize("seed", range(5))
def test_each_cluster_gets_one_pick_and_the_largest_comes_first(seed):
    sizes = [600, 400, 150, 50]
    kinds, features = blobs(np.random.default_rng(seed), sizes)
    picks = representatives(features.astype(np.float16), 0, 4, seed)
    assert [(kinds[row], size) for row, size in picks.items()] == list(enumerate(sizes))


@pytest.mark.parametrize("seed", range(5))
def test_clusters_with_a_labelled_image_get_no_pick(seed):
    kinds, features = blobs(np.random.default_rng(seed), [50] * 5)
    labelled = [np.flatnonzero(kinds == kind)[0] for kind in (0, 1, 2)]
    picks = representatives(np.vstack([features[labelled], features]), 3, 2, seed)
    assert {kinds[row - 3] for row in picks} == {3, 4}


def test_equal_features_still_give_distinct_picks():
    assert sorted(representatives(np.ones((7, 9)), 2, 10, 0)) == [2, 3, 4, 5, 6]


def test_the_command_writes_one_image_of_each_kind_and_never_encodes_twice(
    album, seglab_cli, encoded
):
    for number, colour in enumerate(["red"] * 5 + ["green"] * 4 + ["blue"] * 3):
        album.save(f"pool/{colour}/{number}.png", tinted(album, colour))
    command = "suggest", "input=data/pool", "count=3", "output=data/pool/first"
    assert seglab_cli(*command).status == 0
    with Path("data/pool/first/suggestions.csv").open() as file:
        header, *rows = csv.reader(file)
    assert header == ["file", "rank", "reason"]
    assert [(file.partition("/")[0], rank, reason) for file, rank, reason in rows] == [
        (colour, str(rank), f"typical of {6 - rank} similar images")
        for rank, colour in enumerate(COLOURS, 1)
    ]
    assert Image.open("data/pool/first/suggestions.png").width > 500
    assert "overwrite=true" in seglab_cli(*command).output
    assert names("count=3") == [row[0] for row in rows]
    assert len(encoded) == 12


def test_every_readable_kind_of_image_is_suggested_once(album, capfd, monkeypatch):
    monkeypatch.setattr(image_files, "LARGE_PIXELS", 500 * 500)
    original = album.save("pool/photo.png", album.image((200, 240)))
    Image.open(original).resize((180, 150)).save(original.with_name("smaller.jpg"))
    album.save("pool/grey.png", album.image().convert("L"))
    album.save("pool/deep.png", Image.fromarray(np.asarray(album.image())[..., 0] * np.uint16(4)))
    album.save("pool/blank.png", Image.new("RGB", (40, 40)))
    tifffile.imwrite("data/pool/large.tif", np.asarray(album.image((1400, 400))), tile=(256, 256))
    Path("data/pool/broken.jpg").write_text("not an image")
    assert sorted(names()) == ["deep.png", "grey.png", "large.tif", "photo.png"]
    output = "".join(capfd.readouterr())
    assert "Skipped data/pool/broken.jpg" in output
    assert "Only 4 images" in output


def test_dim_images_of_many_bands_are_told_apart(album):
    (album.root / "pool").mkdir(parents=True)
    for number, colour in enumerate([*COLOURS] * 3):
        bands = np.dstack([tinted(album, colour)] * 2).astype(np.float32) / 1000
        tifffile.imwrite(f"data/pool/{colour}_{number}.tif", bands, planarconfig="contig")
    assert {name.partition("_")[0] for name in names("count=3")} == set(COLOURS)


def test_a_segmenters_images_and_their_copies_are_left_out(album, encoded):
    used = [album.pair(str(number), album.image((128, 128))) for number in range(4)]
    run = seglab.train(*album.as_pairs(), "model=pyramid", "model.encoder=test_resnet", *QUICK)
    new = [album.save(f"pool/new{number}.png") for number in range(3)]
    for number, file in enumerate(used * 2):
        shutil.copy(file, f"data/pool/renamed{number}.png")
    cropped = album.save("pool/crop.jpg", Image.open(used[0]).crop((12, 8, 120, 124)))
    found = seglab.suggest("input=data/pool", f"checkpoint={run.folder}")
    assert {row.file for row in found} == {file.name for file in new}

    predictor, scores = seglab.load(run.folder), []
    for row in found:
        with torch.no_grad():
            logits = predictor.model(predictor.prepare(predictor.read(row.path))[1].read())
        scores.append(float(2 * logits.softmax(1).amin(1).mean()))
        assert float(row.reason.split()[1].rstrip(";")) == pytest.approx(scores[-1], abs=1e-3)
    assert scores == sorted(scores, reverse=True)

    encoded.clear()
    cropped.unlink()
    album.pairs(range(4))  # The run's images are now only among the inputs.
    assert names(f"checkpoint={run.folder}") == [row.file for row in found]
    shutil.rmtree("data/images")
    assert names(f"checkpoint={run.folder}") == [row.file for row in found]
    assert not encoded


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_classifiers_least_certain_images_are_suggested_and_training_reuses_their_features(
    album, encoded, multi_label
):
    for number, colour in enumerate(["red", "green"] * 3):
        album.save(f"train/{colour}/{number}.png", tinted(album, colour))
    pool = [album.save(f"pool/{colour}.png", tinted(album, colour)) for colour in COLOURS]
    words = [*album.as_classes(), "model=timm", "model.name=test_resnet", *QUICK, "steps=3"]
    run = seglab.train(*words, f"dataset.multi_label={multi_label}").folder
    predictor = seglab.load(run)

    def margin(file):
        probabilities = predictor(file).probabilities
        return np.abs(2 * probabilities - 1).mean() if multi_label else np.ptp(probabilities)

    expected = sorted(pool, key=margin)[:2]
    assert names(f"checkpoint={run}", "count=2") == [file.name for file in expected]
    if not multi_label:
        for file in expected:
            shutil.copy(file, f"data/train/red/{file.name}")
        encoded.clear()
        seglab.train(*words)
        assert not encoded


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "input"),
        (["input=absent"], "absent"),
        (["input=data/pool", "count=0"], "count"),
        (["input=data/pool", "output=data/pool"], "holds the input images"),
        (["input=data/pool"], "no image to suggest"),
    ],
)
def test_bad_input_is_explained(album, seglab_cli, overrides, message):
    album.save("pool/blank.png", Image.new("RGB", (9, 9)))
    outcome = seglab_cli("suggest", *overrides)
    assert outcome.status == 1
    assert message in outcome.output


def test_the_command_has_help_and_completion(seglab_cli):
    output = seglab_cli("suggest", "--help").output
    assert "count=10" in output
    assert "checkpoint=null" in output
    assert complete("seglab sug") == ["suggest"]
    assert complete("seglab suggest cou") == ["count="]


def test_predict_takes_the_table_of_suggestions(album, tmp_path):
    Path("pool/sub").mkdir(parents=True)
    for colour in COLOURS:
        tinted(album, colour).save(f"pool/sub/{colour}.png")
    rows = seglab.suggest("input=pool", "count=2", "output=round")
    options = OutputOptions()
    found = find_images(table := Path("round/suggestions.csv"), options, ())
    assert found == {row.file: tmp_path / "pool" / row.file for row in rows} and len(found) == 2
    table.write_text("file\nred.png\n")
    with pytest.raises(DataError, match="as `seglab suggest` wrote it"):
        find_images(table, options, ())
