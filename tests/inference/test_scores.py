"""Scores on inputs small enough to count by hand."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from rich.console import Console
from torch import nn
from torch.nn import functional

from seglab.config.inference import task_type
from seglab.core.errors import DataError
from seglab.core.sample import NO_LABEL, Box, Placement
from seglab.labels import LabelScheme
from seglab.metrics.intervals import bootstrap_interval
from seglab.metrics.scores import score_table
from seglab.tasks.segmentation.metrics import confusion_matrix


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


def scorer_of(labels, groups, task="segmentation"):
    task = task_type(task)
    predictor = task.predictor_type(nn.Identity(), labels, dataset=None, pipeline=None)
    return task.scorer_type(SimpleNamespace(labels=labels), groups, predictor, worst=0)


def scores_of(labels, *batches, task="segmentation", groups=None):
    real = [batch.get("index", batch.get("label")) >= 0 for batch in batches]
    counts = [int(rows.sum()) for rows in real]
    scorer = scorer_of(labels, np.arange(sum(counts)) if groups is None else groups, task)
    for batch, rows, stop in zip(batches, real, np.cumsum(counts), strict=True):
        positions = torch.arange(len(rows)) + stop - rows.sum()
        scorer.update({**batch, "index": positions.where(rows, -1)})
    return scorer.scores("val", "test")


def printed(scores):
    console = Console(record=True, width=200)
    console.print(score_table(scores.to_dict()))
    return console.export_text()


def classified(right):
    """A batch of two classes in turn, predicted rightly where `right` says so."""
    labels = torch.arange(len(right)) % 2
    predicted = torch.where(torch.as_tensor(right), labels, 1 - labels)
    return {"image": functional.one_hot(predicted, 2).float(), "label": labels}


def test_miou_comes_from_the_whole_split_at_any_batch_size():
    truths, predictions = [digits("0001"), digits("0111")], [digits("0001"), digits("0000")]
    together = scores_of(scheme(2), batch_of(truths, predictions, 2))
    apart = scores_of(scheme(2), *(batch_of([truths[i]], [predictions[i]], 2) for i in (0, 1)))
    assert together.value == apart.value == pytest.approx(0.4107, abs=1e-4)
    assert together.samples == apart.samples == 2


def test_an_absent_class_is_left_out_of_the_mean():
    scores = scores_of(scheme(3), batch_of([digits("0100")], [digits("0101")], 3))
    written = json.loads(json.dumps(scores.to_dict(), allow_nan=False))
    assert written["not_scored"] == ["c"]
    assert "Not scored, as val has none: c." in printed(scores)
    assert written["miou"] == pytest.approx(0.5833, abs=1e-4)
    assert written["per_class"] == {"a": pytest.approx(2 / 3), "b": 0.5, "c": None}


def test_an_absent_class_that_is_predicted_scores_zero():
    scores = scores_of(scheme(2), batch_of([digits("0000")], [digits("0001")], 2))
    assert scores.per_class == {"a": 0.75, "b": 0}


def test_a_score_on_strokes_says_how_few_pixels_it_covers():
    strokes = torch.full((20, 40), 255)
    strokes[0, :3] = torch.tensor([0, 1, 1])
    scores = scores_of(scheme(2), batch_of([strokes], [torch.ones(20, 40, dtype=torch.long)], 2))
    assert scores.to_dict()["labelled_share"] == 3 / 800
    assert "only the 0.38% of pixels that are labelled" in scores.title
    assert "cover only the 0.38% of pixels that are labelled" in printed(scores)


def test_a_score_with_some_void_pixels_is_not_called_sparse():
    scores = scores_of(scheme(3, void_class=0), batch_of([digits("01122")], [digits("11122")], 3))
    assert "labelled" not in f"{scores.to_dict()} {scores.title} {printed(scores)}"


def test_each_image_lists_its_confused_classes():
    scorer = scorer_of(scheme(3), np.arange(2))
    scorer.update(batch_of([digits("0112")] * 2, [digits("0112"), digits("0220")], 3))
    found = [(each.position, each.confusions) for each in scorer.results]
    assert found == [(1, {(1, 2): 2, (2, 0): 1}), (0, {})]


def test_logits_are_enlarged_to_the_truth():
    batch = batch_of([digits(*["0001"] * 4)], [digits("00", "00")], 2)
    assert scores_of(scheme(2), batch).value == 0.375


def test_void_truth_counts_nowhere_and_a_void_prediction_is_a_miss():
    batch = batch_of([digits("001122")], [digits("121022")], 3)
    scores = scores_of(scheme(3, void_class=0), batch)
    assert scores.per_class == {"b": 0.5, "c": 1}
    assert scores.value == 0.75


def test_only_the_first_copy_of_a_repeated_image_is_scored():
    batch = batch_of([digits("011")], [digits("011100")], 2, Placement.whole((1, 3)))
    scorer = scorer_of(scheme(2), np.arange(1))
    scorer.update_from_logits(batch["image"], batch)
    assert scorer.matrix.tolist() == [[1, 0], [0, 2]]


def test_padding_rows_count_for_nothing():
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
    matrix = confusion_matrix(torch.from_numpy(truth), torch.from_numpy(prediction), labels)
    np.testing.assert_array_equal(matrix, expected)


def test_a_label_beyond_the_classes_is_an_error():
    with pytest.raises(DataError, match="label 7"):
        confusion_matrix(digits("07"), digits("00"), scheme(3))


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
    text = printed(scores_of(labels, batch_of([digits("01")], [digits("01")], 2)))
    assert "[bold]a" in text
    assert "[/b]" in text


def test_dice_precision_and_recall_by_hand():
    scores = scores_of(scheme(4), batch_of([digits("00001122")], [digits("00011100")], 4)).to_dict()
    assert scores["per_class_dice"] == pytest.approx({"a": 6 / 9, "b": 4 / 5, "c": 0, "d": None})
    assert scores["per_class_recall"] == {"a": 3 / 4, "b": 1, "c": 0, "d": None}
    # The class that is never predicted counts as 0, or missing it would raise the mean.
    assert scores["precision"] == pytest.approx((3 / 5 + 2 / 3 + 0) / 3)
    assert scores["dice"] == pytest.approx((6 / 9 + 4 / 5) / 3)


def test_the_loss_is_the_cross_entropy_at_the_truths_size():
    generator = torch.Generator().manual_seed(0)
    logits, truth = torch.randn(3, 4, 5, 6, generator=generator), torch.full((3, 10, 12), 255)
    truth[:, 2:] = torch.randint(4, (3, 8, 12), generator=generator)
    places = torch.tensor([Placement(Box(0, 0, 10, 12), Box(0, 0, 5, 6))] * 3)
    batch = {"image": logits, "truth": truth, "placement": places, "index": torch.arange(3)}
    enlarged = functional.interpolate(logits, (10, 12), mode="bilinear")
    expected = functional.cross_entropy(enlarged, truth, ignore_index=255)
    assert scores_of(scheme(4), batch).loss == pytest.approx(float(expected), rel=1e-5)
    labelled = {"image": logits[..., 0, 0], "label": torch.tensor([0, 3, 1])}
    expected = functional.cross_entropy(labelled["image"], labelled["label"])
    assert scores_of(scheme(4), labelled, task="classification").loss == pytest.approx(expected)


def test_twelve_right_answers_are_not_certainty():
    scores = scores_of(scheme(2), classified([True] * 12), task="classification")
    assert scores.interval == pytest.approx((0.7575, 1), abs=1e-3)
    assert "75.75 to 100.00, from 12 images" in printed(scores)


def test_copies_do_not_narrow_the_interval_once_they_are_grouped():
    right = np.random.default_rng(0).random(20) < 0.7
    widths = [
        np.ptp(
            scores_of(scheme(2), classified(hits), task="classification", groups=groups).interval
        )
        for hits, groups in [
            (right, None),
            (right.repeat(10), None),
            (right.repeat(10), np.arange(20).repeat(10)),
        ]
    ]
    assert widths[1] < widths[0] / 2
    assert widths[2] == pytest.approx(widths[0], rel=0.1)


@pytest.mark.parametrize("images", [4, 12, 30])
def test_the_interval_holds_the_true_score_about_95_times_in_100(images):
    rng = np.random.default_rng(images)
    unions = rng.integers(200, 1000, 50_000)
    population = np.column_stack([(unions * rng.beta(8, 3, len(unions))).round(), unions])
    true_score = population[:, 0].sum() / unions.sum()
    intervals = [
        bootstrap_interval(
            population[rng.integers(50_000, size=images)], lambda n: n[:, 0] / n[:, 1]
        )
        for _ in range(200)
    ]
    assert 0.9 <= np.mean([low <= true_score <= high for low, high in intervals]) <= 0.99
