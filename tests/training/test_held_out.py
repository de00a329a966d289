"""Scores use only images that the model has not seen, even after files are moved or changed."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image, ImageOps


@pytest.fixture(autouse=True)
def without_rendering(monkeypatch):
    """No test here looks at a figure, and rendering them would take most of the time."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.fixture
def evaluate(seglab_cli):
    """The stems of the scored images and the metrics, or else the error."""

    def run(*overrides, status=0):
        words = ["checkpoint=outputs/a", "trust=true", "output=scored", "overwrite=true", "worst=1"]
        outcome = seglab_cli("evaluate", *words, *overrides)
        assert outcome.status == status, outcome.output
        if status:
            return outcome.output
        stems = sorted(Path(row["image"]).name for row in rows_of("scored/images.csv"))
        return stems, json.loads(Path("scored/metrics.json").read_text())

    return run


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("held_out")


@pytest.fixture
def held_out(train, album, shared_folder, monkeypatch):
    """Enter a folder with unsplit data and a run on it. Return the stems that the run held out.

    The run is trained once. It stores the data's path, so every test gets the same folder afresh.
    """
    work, run = shared_folder / "work", shared_folder / "run"
    shutil.rmtree(work, ignore_errors=True)
    album.root = work / "data"
    data = album.pairs(range(15))
    monkeypatch.chdir(work)
    if run.exists():
        shutil.copytree(run, "outputs/a")
    else:
        train(*data, "name=a", "steps=2")
        shutil.copytree("outputs/a", run)
    rows = rows_of("outputs/a/split.csv")
    return sorted(Path(row["file"]).stem for row in rows if row["split"] == "val")


def test_renamed_copied_and_added_files_leave_the_same_held_out_images(
    held_out, evaluate, album, left
):
    stems, metrics = evaluate()
    assert stems == held_out and len(stems) == 3
    assert {**metrics, "step": 2} == left("a", Path.cwd()).json()

    (album.root / "images").rename(album.root / "photos")
    assert evaluate("dataset.images=photos") == (stems, metrics)
    (album.root / "photos").rename(album.root / "images")
    for file in list(album.root.glob("*/*.png")):
        file.rename(file.with_name(f"x{file.name}"))
        shutil.copy(file.with_name(f"x{file.name}"), file.with_name(f"y{file.name}"))
    album.pairs(["new1", "new2"])
    copy = shutil.move(album.root, Path("copy"))
    with Image.open(mended := copy / "masks/x0.png") as mask:
        mask.putpixel((0, 0), 1 - mask.getpixel((0, 0)))
        mask.save(mended)
    found, _ = evaluate("dataset=folder", "dataset.root=copy")
    assert sorted(stem[1:] for stem in found) == held_out


def test_images_that_were_saved_again_are_still_known(held_out, evaluate, album):
    for file in list(album.root.glob("images/*.png")):
        Image.open(file).save(file.with_suffix(".jpg"), quality=90)
        file.unlink()
    assert evaluate()[0] == held_out


def test_another_folder_is_scored_whole_less_what_was_trained_on(held_out, evaluate, album):
    trained = next(str(number) for number in range(15) if str(number) not in held_out)
    image = Image.open(album.root / f"images/{trained}.png")
    album.root = album.root.with_name("other")
    album.pairs("abcd")
    assert evaluate("dataset.root=other")[0] == list("abcd")
    assert len(evaluate("dataset.root=other", "dataset.val_fraction=0.5")[0]) == 2
    album.pair("same", image)
    album.pair("mirrored", ImageOps.mirror(image))
    stems, metrics = evaluate("dataset.root=other")
    assert (stems, metrics["protocol"]["left_out_as_trained_on"]) == (list("abcd"), 2)


def test_another_share_or_seed_never_brings_in_training_images(held_out, evaluate):
    assert evaluate("dataset.val_fraction=1")[0] == held_out
    assert set(evaluate("dataset.val_fraction=0.8", "dataset.split_seed=5")[0]) <= set(held_out)
    assert not set(evaluate("split=train")[0]) & set(held_out)


def test_a_folder_that_was_trained_on_by_a_list_is_scored_only_on_request(train, evaluate, album):
    for scene in ("scene1", "scene2"):
        album.root = album.root.parent / scene
        data = album.pairs(range(5))
        lines = [f"{scene}/images/{n}.png {scene}/masks/{n}.png\n" for n in range(5)]
        Path(f"{scene}.txt").write_text("".join(lines))
    train(*data, "dataset.root=.", "dataset.train=scene2.txt", "dataset.val=scene1.txt", "name=a")
    other = ["dataset=folder", "dataset.root=scene2"]
    assert "trained on all 5 images" in evaluate(*other, status=1)
    assert "trained on all" in evaluate(*other, "dataset.val_fraction=0.4", status=1)
    _, metrics = evaluate(*other, "include_trained=true")
    assert (metrics["split"], metrics["protocol"]["trained_on"]) == ("all", 5)


def test_a_val_split_that_copies_train_stops_the_run_or_is_replaced(train, evaluate, album, left):
    data = album.pairs(f"train/{number}" for number in range(10))
    for kind in ("images", "masks"):
        shutil.copytree(album.root / kind / "train", album.root / kind / "val")
    assert "dataset.skip_copies=true" in train(*data, status=1)
    train(*data, "dataset.skip_copies=true", "name=a", "steps=1")
    assert len(left("a").checkpoint().record.train) == 8
    assert evaluate()[1]["samples"] == 2


def test_copies_of_val_and_test_are_left_out_or_else_mark_the_score(train, evaluate, album, left):
    data = [*album.pairs(f"{s}/{s}{n}" for s in ("train", "val", "test") for n in range(3))]
    for split in ("val", "test"):
        image = Image.open(f"data/images/{split}/{split}0.png")
        album.pair(f"train/{split}", image.crop((7, 5, 60, 48)))
    assert "Left out of train" in train(*data, "name=a", "steps=1")
    assert [Path(row["file"]).stem for row in rows_of("outputs/a/duplicates.csv")] == [
        "val",
        "test",
    ]
    assert "inflated" in train(*data, "name=b", "steps=1", "dataset.keep_copies=true")
    for name, marked in (("a", None), ("b", 1)):
        tested = evaluate(f"checkpoint=outputs/{name}", "split=test")[1]
        for metrics in (left(name).json(), tested):
            assert (metrics["samples"], metrics["protocol"].get("trained_on")) == (3, marked)
    shutil.rmtree("data/images/train")
    shutil.rmtree("data/masks/train")
    assert evaluate("checkpoint=outputs/b")[1]["protocol"]["trained_on"] == 1


def test_weights_that_are_built_upon_keep_their_training_images_out_of_val(
    held_out, train, evaluate, album
):
    data = album.pairs(f"new{number}" for number in range(15))
    said = train(*data, "init_from=outputs/a", "dataset.split_seed=1", "name=b", "steps=1")
    assert "Val has 3 of the 3 val images of the init_from run, and 3 others" in said
    stems, metrics = evaluate("checkpoint=outputs/b")
    assert len(stems) == 6 and [stem for stem in stems if "new" not in stem] == held_out
    assert "trained_on" not in metrics["protocol"]


def test_rounds_of_labelling_never_score_an_image_that_any_round_trained_on(train, album):
    trained, held = set(), set()
    for number, added in enumerate([5, 2, 9]):
        data = album.pairs(f"round{number}_{index}" for index in range(added))
        start = [f"init_from=outputs/r{number - 1}"] if number else []
        train(*data, *start, f"name=r{number}", "steps=1", f"dataset.split_seed={number}")
        rows = rows_of(f"outputs/r{number}/split.csv")
        val = {row["file"] for row in rows if row["split"] == "val"}
        assert held <= val and not val & trained
        trained, held = trained | {row["file"] for row in rows} - val, val
    assert (len(trained), len(held)) == (13, 3)


def test_training_on_everything_reports_no_score(train, evaluate, album, left, seglab_cli):
    data = [*album.pairs(range(6)), "dataset.val_fraction=0"]
    assert "there is no score" in train(*data, "name=a")
    assert left("a").json() == {"step": 8, "samples": 0}
    assert len(left("a").checkpoint().record.train) == 6
    assert "already finished" in train(*data, "name=a")
    assert "trained on all 6" in evaluate(status=1)
    assert (
        seglab_cli("predict", "checkpoint=outputs/a", "input=data/images", "trust=true").status == 0
    )
    assert seglab_cli("check", *data).status == 0
    assert "needs a val split" in train(*data, "select=best", status=1)


def test_content_that_changes_at_the_same_size_and_time_is_other_data(train, album):
    images = [album.pair(number, suffix="bmp") for number in range(6)]
    train(*album.as_pairs(), "name=a", "steps=1")
    before = images[0].stat()
    ImageOps.invert(Image.open(images[0])).save(images[0])
    os.utime(images[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert images[0].stat().st_size == before.st_size
    assert "other data" in train(*album.as_pairs(), "name=a", "steps=1", status=1)


def test_the_final_weights_are_the_result_unless_the_best_are_selected(
    train, evaluate, album, left
):
    noise = np.random.default_rng(0)
    for number in range(10):
        album.pair(number, mask=noise.integers(2, size=(48, 64)))
    data = [
        *album.as_pairs(),
        "validate_every=1",
        "optimizer.lr=0.5",
        "optimizer.schedule=constant",
    ]
    train(*data, "name=a")
    assert "optimistic" in train(*data, "name=b", "select=best")
    scores = [float(row["miou"]) for row in left("a").curves() if "miou" in row]
    assert max(scores) > scores[-1]
    for name, select, score in (("a", "last", scores[-1]), ("b", "best", max(scores))):
        for metrics in (left(name).json(), evaluate(f"checkpoint=outputs/{name}")[1]):
            assert metrics["miou"] == pytest.approx(score, rel=1e-5)
            assert metrics["protocol"]["select"] == select


def test_skipped_files_are_recorded_with_the_score(train, album, left):
    data = album.pairs(f"{split}/{number}" for split in ("train", "val") for number in range(10))
    for name in ("train/0", *(f"val/{number}" for number in range(7))):
        (album.root / f"images/{name}.png").write_bytes(b"")
    assert "left out: 7" in train(*data, "dataset.skip_unreadable=true", "name=a")
    metrics = left("a").json()
    assert (metrics["samples"], metrics["protocol"]["skipped_files"]) == (3, 7)
    assert metrics["skipped_training_files"] == 1


def test_frozen_parameters_are_not_said_to_train(train):
    assert f"Training {2 * 8 + 9 * 19} parameters" in train("+model.frozen=true", "steps=1")


def test_new_images_of_a_fixed_camera_are_scored_but_not_vouched_for(train, evaluate, album):
    scene = album.image((96, 128))

    def shoot(names):
        for name in names:
            image, (left, top) = scene.copy(), places.integers(0, 88, 2).tolist()
            image.paste("white", (left, top, left + 8, top + 8))
            album.pair(name, image)

    places = np.random.default_rng(0)
    shoot(f"{split}/{number}" for split in ("train", "val") for number in range(5))
    train(*album.as_pairs(), "name=a", "steps=1")
    album.root = album.root.with_name("later")
    shoot("abcd")
    stems, metrics = evaluate("dataset.root=later")
    assert stems == list("abcd") and metrics["protocol"]["unverified"]


def test_the_share_that_was_trained_with_can_be_asked_of_another_folder(held_out, evaluate, album):
    assert evaluate("dataset.val_fraction=0.2")[0] == held_out
    album.root = album.root.with_name("other")
    album.pairs(range(100, 110))
    assert len(evaluate("dataset.root=other", "dataset.val_fraction=0.2")[0]) == 2


def test_two_known_images_do_not_make_a_new_folder_the_training_data(held_out, evaluate, album):
    trained = next(str(number) for number in range(15) if str(number) not in held_out)
    known = {name: Image.open(album.root / f"images/{name}.png") for name in (trained, held_out[0])}
    album.root = album.root.with_name("other")
    album.pairs(range(100, 110))
    for name, image in known.items():
        album.pair(name, image)
    stems, metrics = evaluate("dataset.root=other")
    assert (len(stems), metrics["protocol"]["left_out_as_trained_on"]) == (11, 1)


def test_crops_of_training_images_are_left_out_of_a_test_split(train, evaluate, album):
    train(*album.pairs([f"{s}/{s}{n}" for s in ("train", "val") for n in range(4)]), "name=a")
    for n in range(3):
        album.pair(f"test/{n}", Image.open(f"data/images/train/train{n}.png").crop((7, 5, 60, 48)))
    assert "only copies" in evaluate("split=test", "dataset.skip_copies=true", status=1)
    album.pairs(["test/new"])
    stems, metrics = evaluate("split=test")
    assert (stems, metrics["protocol"]["left_out_as_trained_on"]) == (["new"], 3)


def test_folds_that_start_from_weights_trained_on_them_say_so(train, album):
    data = [*album.pairs(range(8)), "steps=1"]
    train(*data, "name=all", "dataset.val_fraction=0")
    folds = ["-m", "name=cv", "dataset.folds=2", "dataset.fold=0,1", "init_from=outputs/all"]
    assert "Likely label errors" not in train(*data, *folds)
    assert rows_of("outputs/cv/report.csv")[0]["status"] == "Trained on 8 of these"


def test_results_stay_out_of_a_copy_of_the_data_and_of_their_own_input(held_out, seglab_cli, album):
    shutil.copytree(album.root, "copy")
    predict = ["predict", "checkpoint=outputs/a", "trust=true", "overwrite=true"]
    for place in ("copy/images/new", "copy/masks"):
        assert "lies among" in seglab_cli(*predict, "input=copy/images", f"output={place}").output
    assert seglab_cli(*predict, "input=copy/images/0.png", "output=p").status == 0
    assert "holds the input" in seglab_cli(*predict, "input=p/overlays", "output=p").output
    assert list(Path("p/overlays").iterdir())
    claim = seglab_cli("train", *album.as_pairs(), "output_dir=.", "name=data")
    assert "holds the dataset" in claim.output and not Path("data/run.json").exists()


def test_evaluate_names_each_folder_before_it_reads_there(held_out, evaluate, album):
    shutil.rmtree(album.root)
    said = evaluate("dataset.masks=../private", status=1)
    assert said.index(f"Reading the data in {album.root}.") < said.index("Error")
    assert "Reading ../private, which dataset.masks names." in said


def test_a_resumed_run_leaves_out_the_same_copies_and_notices_new_images(train, album, left):
    data = [*album.pairs(f"{s}/{n}" for s in ("train", "val") for n in range(3)), "name=a"]
    album.pair("train/copy", Image.open("data/images/val/0.png"))
    train(*data, "steps=1")
    Path("outputs/a/metrics.json").unlink()
    assert "3 training and 3 validation images" in train(*data, "steps=1")
    Path("outputs/a/metrics.json").unlink()
    record = json.loads(Path("outputs/a/run.json").read_text())
    del record["settings"]["dataset.keep_copies"]  # As in a run from before that option.
    Path("outputs/a/run.json").write_text(json.dumps(record))
    assert "other settings" in train(*data, "steps=1", "dataset.keep_copies=true", status=1)
    album.pairs(["train/new"])
    assert "other data" in train(*data, "steps=1", status=1)
