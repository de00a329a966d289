"""Scores on inputs small enough to count by hand."""

import json
import math

import numpy as np
import pytest
import torch
from rich.console import Console
from torch import nn
from torch.nn import functional

from seglab.errors import DataError
from seglab.inference.scores import ConfusionMatrix
from seglab.inference.scoring import make_scorer
from seglab.labels import LabelScheme
from seglab.sample import NO_LABEL, Box, Placement


def scheme(count, **options):
    return LabelScheme("test", tuple("abcdefgh"[:count]), **options)


def digits(*rows):
    return torch.tensor([[int(digit) for digit in row] for row in rows])


def batch_of(truths, predictions, classes, placement=None):
    """A batch whose images are the logits of the wanted predictions, for an identity model."""
    truth = torch.stack(truths)
    images = functional.one_hot(torch.stack(predictions), classes).permute(0, 3, 1, 2).float()
    placement = placement or Placement(Box(0, 0, *truth.shape[1:]), Box(0, 0, *images.shape[2:]))
    places = torch.tensor([placement] * len(truth))
    return {"image": images, "truth": truth, "placement": places, "index": torch.arange(len(truth))}


def scores_of(labels, *batches, task="segmentation"):
    scorer = make_scorer(task, labels, nn.Identity())
    for batch in batches:
        scorer.update(batch)
    return scorer.scores("val", "test")


def test_miou_comes_from_the_whole_split_at_any_batch_size():
    truths, predictions = [digits("0001"), digits("0111")], [digits("0001"), digits("0000")]
    together = scores_of(scheme(2), batch_of(truths, predictions, 2))
    apart = scores_of(scheme(2), *(batch_of([truths[i]], [predictions[i]], 2) for i in (0, 1)))
    assert together.value == apart.value == pytest.approx(0.4107, abs=1e-4)
    assert together.samples == apart.samples == 2


def test_an_absent_class_is_left_out_of_the_mean(tmp_path):
    scores = scores_of(scheme(3), batch_of([digits("0100")], [digits("0101")], 3))
    scores.write(tmp_path / "metrics.json")
    written = json.loads((tmp_path / "metrics.json").read_text())
    assert written["miou"] == pytest.approx(0.5833, abs=1e-4)
    assert written["per_class"] == {"a": pytest.approx(2 / 3), "b": 0.5, "c": None}


def test_an_absent_class_that_is_predicted_scores_zero():
    scores = scores_of(scheme(2), batch_of([digits("0000")], [digits("0001")], 2))
    assert scores.per_class == {"a": 0.75, "b": 0}


def test_logits_are_enlarged_to_the_truth():
    batch = batch_of([digits(*["0001"] * 4)], [digits("00", "00")], 2)
    assert scores_of(scheme(2), batch).value == 0.375


def test_void_truth_counts_nowhere_and_a_void_prediction_is_a_miss():
    batch = batch_of([digits("001122")], [digits("121022")], 3)
    scores = scores_of(scheme(3, void_class=0), batch)
    assert scores.per_class == {"b": 0.5, "c": 1}
    assert scores.value == 0.75


def test_only_the_first_copy_of_a_repeated_picture_is_scored():
    batch = batch_of([digits("011")], [digits("011100")], 2, Placement.whole((1, 3)))
    scorer = make_scorer("segmentation", scheme(2), nn.Identity())
    scorer.update_from_logits(batch["image"], batch)
    assert scorer.matrix.counts.tolist() == [[1, 0], [0, 2]]


def test_fillers_count_for_nothing():
    batch = batch_of([digits("01"), digits("01")], [digits("01"), digits("10")], 2)
    batch["index"][1] = -1
    scores = scores_of(scheme(2), batch)
    assert (scores.value, scores.samples) == (1, 1)


@pytest.mark.parametrize("classes", [2, 19, 300])
def test_the_matrix_counts_each_labelled_pixel_once(classes):
    rng = np.random.default_rng(classes)
    ignore = 255 if classes < 255 else 65535
    labels = LabelScheme("test", tuple(map(str, range(classes))), ignore_label=ignore)
    truth, prediction = rng.integers(classes, size=(2, 50, 70)).astype(labels.dtype)
    truth[rng.random(truth.shape) < 0.2] = ignore
    expected = np.zeros((classes, classes), int)
    np.add.at(expected, (truth[truth != ignore], prediction[truth != ignore]), 1)
    matrix = ConfusionMatrix(labels)
    matrix.update(torch.from_numpy(truth), torch.from_numpy(prediction))
    np.testing.assert_array_equal(matrix.counts, expected)


def test_a_label_beyond_the_classes_is_an_error():
    with pytest.raises(DataError, match="label 7"):
        ConfusionMatrix(scheme(3)).update(digits("07"), digits("00"))


def test_a_split_with_nothing_labelled_points_to_predict():
    with pytest.raises(DataError, match="seglab predict"):
        scores_of(scheme(2), batch_of([torch.full((1, 2), 255)], [digits("01")], 2))


def test_top1_top5_and_per_class_accuracy():
    logits = torch.arange(8.0).expand(5, 8)
    batch = {"image": logits, "label": torch.tensor([7, 7, 3, 2, NO_LABEL], dtype=torch.int32)}
    scores = scores_of(scheme(8), batch, task="classification")
    assert (scores.value, scores.others["top5_accuracy"], scores.samples) == (0.5, 0.75, 4)
    assert (scores.per_class["h"], scores.per_class["d"]) == (1, 0)
    assert math.isnan(scores.per_class["a"])


def test_class_names_are_printed_as_they_are():
    labels = LabelScheme("test", ("[bold]a", "[/b]"))
    console = Console(record=True)
    console.print(scores_of(labels, batch_of([digits("01")], [digits("01")], 2)).table())
    text = console.export_text()
    assert "[bold]a" in text
    assert "[/b]" in text
