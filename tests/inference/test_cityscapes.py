"""seglab's Cityscapes scores and label-id files against the benchmark's own evaluator."""

import copy
import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

from seglab.datasets.cityscapes import CLASSES

official = pytest.importorskip("cityscapesscripts.evaluation.evalPixelLevelSemanticLabeling")

# Void, road, pole, terrain, a crowd of people, and instances of person, rider, car, bus, caravan.
TRUTHS = [0, 3, 7, 7, 17, 22, 24, 24000, 24001, 25000, 26000, 26001, 26002, 28000, 29000]
SCORES = {
    "miou": ("averageScoreClasses", "per_class", "classScores"),
    "class_iiou": ("averageScoreInstClasses", "per_class_iiou", "classInstScores"),
    "category_iou": ("averageScoreCategories", "per_category_iou", "categoryScores"),
    "category_iiou": ("averageScoreInstCategories", "per_category_iiou", "categoryInstScores"),
}


def write_frames(root, classes):
    """Frames whose red channel says what to predict: the truth, and a third of the time not."""
    rng = np.random.default_rng(classes)
    first = classes - len(CLASSES)
    class_of = np.zeros(34, np.uint8)
    class_of[[entry.label_id for entry in CLASSES]] = range(first, classes)
    for frame in range(3):
        instances = np.kron(rng.choice(TRUTHS, (6, 8)), np.ones((4, 5), int))
        label_ids = np.where(instances > 1000, instances // 1000, instances)
        mistakes = rng.integers(classes - 2, size=instances.shape)
        predicted = np.where(rng.random(instances.shape) < 0.3, mistakes, class_of[label_ids])
        for part, suffix, values in [
            ("leftImg8bit", "", np.dstack([predicted * 10] * 3).astype(np.uint8)),
            ("gtFine", "_labelIds", label_ids.astype(np.uint8)),
            ("gtFine", "_instanceIds", instances.astype(np.uint16)),
        ]:
            file = root / part / "val/town" / f"town_000000_{frame:06}_{part}{suffix}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(file)


def nearest_level_weights(classes):
    """A 1 x 1 convolution that picks the class whose red level is nearest."""
    levels = (torch.arange(classes) * 10 / 255 - 0.485) / 0.229
    weight = torch.zeros(classes, 3, 1, 1)
    weight[:, 0, 0, 0] = levels
    return {"net.weight": weight, "net.bias": -(levels**2) / 2}


def official_scores(root, predictions, monkeypatch):
    # The evaluator calls a function that NumPy 2.4 removed.
    monkeypatch.setattr(np, "in1d", lambda values, among: np.isin(values, among).ravel(), False)
    settings = copy.copy(official.args)
    settings.predictionPath, settings.quiet, settings.JSONOutput = str(predictions), True, False
    truths = sorted(map(str, root.rglob("*_labelIds.png")))
    found = [official.getPrediction(settings, truth) for truth in truths]
    return official.evaluateImgLists(found, truths, settings)


@pytest.mark.parametrize("classes", [19, 20])
def test_all_four_scores_match_the_official_evaluator(
    classes, seglab_cli, make_checkpoint, tmp_path, monkeypatch
):
    root = tmp_path / "cityscapes"
    write_frames(root, classes)
    training = ("dataset=cityscapes", f"dataset.num_classes={classes}")
    checkpoint = f"checkpoint={make_checkpoint(*training, weights=nearest_level_weights(classes))}"
    for command in [
        ("evaluate", f"dataset.root={root}", "output=scored", "worst=1"),
        ("predict", f"input={root}/leftImg8bit/val", "format=cityscapes", "output=predicted"),
    ]:
        outcome = seglab_cli(*command, checkpoint)
        assert outcome.status == 0, outcome.output

    ours = json.loads((tmp_path / "scored/metrics.json").read_text())
    theirs = official_scores(root, tmp_path / "predicted", monkeypatch)
    assert ours["per_class"]["bicycle"] is None
    for name, (their_name, breakdown, their_breakdown) in SCORES.items():
        assert 0.05 < ours[name] < 0.95
        assert ours[name] == pytest.approx(theirs[their_name], abs=1e-6)
        expected = {k: v for k, v in theirs[their_breakdown].items() if not math.isnan(v)}
        given = {key: value for key, value in ours[breakdown].items() if value is not None}
        assert given == pytest.approx(expected, abs=1e-6)


def test_without_instance_files_the_other_scores_remain(seglab_cli, make_checkpoint, tmp_path):
    write_frames(tmp_path, 19)
    next(tmp_path.rglob("*1_gtFine_instanceIds.png")).unlink()
    checkpoint = make_checkpoint("dataset=cityscapes", f"dataset.root={tmp_path}")
    outcome = seglab_cli("evaluate", f"checkpoint={checkpoint}", "output=scored", "worst=1")
    scores = json.loads((tmp_path / "scored/metrics.json").read_text())
    assert "iIoU scores are left out" in outcome.output
    assert "category_iou" in scores
    assert "class_iiou" not in scores


def test_the_test_split_is_refused_with_a_pointer_to_predict(seglab_cli, make_checkpoint):
    checkpoint = make_checkpoint("dataset=cityscapes")
    outcome = seglab_cli("evaluate", f"checkpoint={checkpoint}", "dataset.root=.", "split=test")
    assert outcome.status == 1
    assert "seglab predict" in outcome.output
