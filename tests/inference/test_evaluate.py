"""`seglab evaluate`, from a checkpoint to its report."""

import csv
import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import seglab
from seglab.tasks.segmentation import segmenter


@pytest.fixture
def evaluate(seglab_cli, tmp_path):
    def run(checkpoint, *overrides):
        words = (f"checkpoint={checkpoint}", "output=scored", "worst=2", *overrides)
        outcome = seglab_cli("evaluate", *words)
        assert outcome.status == 0, outcome.output
        return json.loads((tmp_path / "scored/metrics.json").read_text())

    return run


def ranking(folder):
    with (folder / "scored/images.csv").open() as file:
        return list(csv.DictReader(file))


def write_pairs(root, values):
    rng = np.random.default_rng(0)
    masks = {}
    for name, size in {"a": (20, 30), "b": (33, 17)}.items():
        masks[name] = rng.choice(values, size).astype(np.uint8)
        for kind, pixels in [
            ("images", rng.integers(256, size=(*size, 3))),
            ("masks", masks[name]),
        ]:
            (root / kind / "val").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(root / kind / "val" / f"{name}.png")
    return masks


def test_it_repeats_the_score_of_the_run_that_wrote_the_checkpoint(seglab_cli, evaluate, tmp_path):
    data = ("dataset.train_samples=8", "dataset.val_samples=4", "dataset.size=[32,64]")
    training = ("model.encoder=test_resnet", "tiling=windows", "tiling.size=32", "steps=2")
    assert seglab_cli("train", *data, *training, "name=run").status == 0
    trained = json.loads((tmp_path / "outputs/run/metrics.json").read_text())
    scored = evaluate("outputs/run")
    assert scored["protocol"]["windows"] == {"size": [32, 32], "stride": [24, 24]}
    for key in ("miou", "per_class", "samples", "split", "protocol", "interval", "loss", "dice"):
        assert scored[key] == trained[key]
    accuracies = [float(row["pixel_accuracy"]) for row in ranking(tmp_path)]
    assert len(accuracies) == 4
    assert accuracies == sorted(accuracies)
    for image in ("confusion.png", "worst.png"):
        assert np.asarray(Image.open(tmp_path / "scored" / image)).std() > 10


def test_the_protocol_records_automatic_windows(segmenter_checkpoint, evaluate, monkeypatch):
    monkeypatch.setattr(segmenter, "MAX_WHOLE_PIXELS", 100)
    assert evaluate(segmenter_checkpoint)["protocol"]["windows"]["only_for_large_images"]


def test_overrides_apply_on_top_of_a_checkpoint_from_other_hardware(make_checkpoint, evaluate):
    def elsewhere(config):
        config["hardware"] = {"_target_": "absent.Cluster", "accelerator": "gpu", "devices": 8}
        config["loader"]["sampler"] = {"_target_": "absent.Sampler"}
        config["transforms"]["train"]["mine"] = {"_target_": "absent.Augmentation"}

    overrides = ("split=train", "tiling=windows", "tta.flip=true", "tta.scales=[1,2]")
    scores = evaluate(make_checkpoint(edit=elsewhere), "hardware=cpu", *overrides)
    assert (scores["split"], scores["samples"]) == ("train", 8)
    assert scores["protocol"]["windows"]["size"] == [32, 64]
    assert scores["protocol"]["tta"] == {"scales": [1, 2], "flip": True}


@pytest.mark.parametrize(
    ("stored", "overrides"),
    [((10, 20, 30), ()), ((5, 6, 7), ("dataset=folder", "dataset.label_map={5:0,6:1,7:2}"))],
    ids=["the saved scheme", "masks stored another way"],
)
def test_another_root_is_scored_with_the_checkpoints_classes(
    make_checkpoint, evaluate, tmp_path, stored, overrides
):
    training = ("dataset=folder", "dataset.classes=[x,y,z]", "dataset.label_map={10:0,20:1,30:2}")
    checkpoint = make_checkpoint(*training, "dataset.root=/gone")
    masks = write_pairs(tmp_path / "other", stored)
    scores = evaluate(checkpoint, *overrides, "dataset.root=other")
    model = seglab.load(checkpoint)
    right = [np.take(stored, model(f"other/images/val/{n}.png").mask) == masks[n] for n in masks]
    assert list(scores["per_class"]) == ["x", "y", "z"]
    assert scores["pixel_accuracy"] == pytest.approx(np.concatenate(right, axis=None).mean())


OWN_TASK = """
from dataclasses import replace
from seglab.tasks.segmentation import SegmentationTask

class ErrorScorer(SegmentationTask.scorer_type):
    def scores(self, split, resolution):
        scores = super().scores(split, resolution)
        return replace(scores, name="error_rate", value=1 - scores.others["pixel_accuracy"])

class ErrorTask(SegmentationTask):
    scorer_type = ErrorScorer
"""


def test_a_task_subclass_scores_only_a_trusted_checkpoint(
    make_checkpoint, seglab_cli, evaluate, tmp_path, monkeypatch
):
    checkpoint = make_checkpoint("task._target_=error_task.ErrorTask")
    without_code = seglab_cli("evaluate", f"checkpoint={checkpoint}", "trust=true", "worst=1")
    assert without_code.status == 0
    assert "cannot import 'error_task.ErrorTask'" in without_code.output

    (tmp_path / "error_task.py").write_text(OWN_TASK)
    monkeypatch.syspath_prepend(tmp_path)
    untrusted = evaluate(checkpoint)
    assert untrusted["metric"] == "miou" and "error_task" not in sys.modules
    trusted = evaluate(checkpoint, "trust=true", "overwrite=true")
    assert trusted["metric"] == "error_rate"
    assert trusted["error_rate"] == 1 - untrusted["pixel_accuracy"]


def test_checkpoints_with_odd_names_can_be_swept(seglab_cli, segmenter_checkpoint, tmp_path):
    for name in ("été.ckpt", "b.ckpt"):
        shutil.copy(segmenter_checkpoint, tmp_path / name)
    outcome = seglab_cli("evaluate", "-m", "checkpoint=été.ckpt,b.ckpt", "worst=1")
    assert "The scores of été.ckpt" in outcome.output
    assert len(list(tmp_path.glob("outputs/*/metrics.json"))) == 2


def test_an_unreadable_image_stops_scoring_unless_it_may_be_skipped(
    seglab_cli, make_checkpoint, evaluate, tmp_path
):
    checkpoint = make_checkpoint("dataset=folder", "dataset.classes=3", "dataset.root=data")
    write_pairs(tmp_path / "data", (0, 1, 2))
    (tmp_path / "data/images/val/a.png").write_text("")
    assert "a.png: cannot be read" in seglab_cli("evaluate", f"checkpoint={checkpoint}").output
    scores = evaluate(checkpoint, "dataset.skip_unreadable=true")
    assert (scores["samples"], scores["protocol"]["skipped_files"]) == (1, 1)


def test_a_classifier_is_scored_and_skipped_files_shift_no_names(
    classifier_checkpoint, evaluate, tmp_path
):
    model = seglab.load(classifier_checkpoint)
    for number, name in enumerate(model.labels.names[1:3]):
        (folder := tmp_path / "other/val" / name).mkdir(parents=True)
        (folder / "a_broken.png").write_text("")
        Image.new("RGB", (40, 30), (250 * number, 0, 90)).save(folder / "b.png")
    data = ("dataset=classification", "dataset.root=other", "dataset.skip_unreadable=true")
    scores = evaluate(classifier_checkpoint, *data)
    assert (scores["samples"], scores["protocol"]["skipped_files"]) == (2, 2)
    for row in ranking(tmp_path):
        assert row["image"].endswith(f"{row['truth']}/b")
        found = dict(model(f"other/val/{row['truth']}/b.png").top())
        assert float(row["probability_of_truth"]) == pytest.approx(found[row["truth"]], abs=1e-5)


def test_a_pipeline_chosen_again_follows_the_checkpoints_task(classifier_checkpoint):
    again = seglab.load(classifier_checkpoint, "transforms=randaug")
    assert again.pipeline == seglab.load(classifier_checkpoint).pipeline


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dataset=camvid", "dataset.root=."], "this dataset has 11 classes"),
        (["dataset=demo_classification"], "The checkpoint is for segmentation"),
        (["dataset.channels=1"], "takes 3 input channel"),
        (["dataset.rot=x"], "Did you mean 'dataset.root'?"),
        (["split=vall"], "Did you mean 'val'?"),
        (["model=fpn"], "The checkpoint decides the model"),
        (["tiling=windows", "tiling.stride=99"], "leaves gaps"),
        (["tta.scales=0.5"], "tta.scales=0.5 is not valid: it should be a valid list"),
        (["output=earlier", "overwrite=true"], "never replaced"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(
    seglab_cli, segmenter_checkpoint, tmp_path, overrides, message
):
    (tmp_path / "earlier").mkdir()
    (tmp_path / "earlier/metrics.json").write_text("mine")
    outcome = seglab_cli("evaluate", f"checkpoint={segmenter_checkpoint}", *overrides)
    assert outcome.status == 1
    assert message in outcome.output
    assert [file.read_text() for file in tmp_path.rglob("*.*")] == ["mine"]
