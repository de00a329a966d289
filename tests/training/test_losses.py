"""The losses, against torch's own and against sums done by hand."""

import math

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F

import seglab
from seglab.core.errors import ConfigError
from seglab.core.sample import NO_LABEL
from seglab.labels import LabelScheme
from seglab.tasks.classification.task import ClassificationCriterion
from seglab.tasks.segmentation.task import SegmentationCriterion
from seglab.training.losses import BinaryCrossEntropy, CrossEntropy, Dice, Focal, Lovasz
from seglab.training.run import class_weights

THREE = LabelScheme("three", ("a", "b", "c"))
TWO = LabelScheme("two", ("a", "b"))
MATTING = LabelScheme("matting", ("background", "foreground"), soft=True)


def random_case(seed):
    generator = torch.Generator().manual_seed(seed)
    mask = torch.randint(4, (2, 5, 7), generator=generator)
    return torch.randn(2, 3, 5, 7, generator=generator), mask.masked_fill(mask == 3, 255)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("weights", [None, torch.tensor([0.5, 2.0, 0.0])])
def test_cross_entropy_is_that_of_torch(seed, smoothing, weights):
    logits, mask = random_case(seed)
    criterion = SegmentationCriterion(CrossEntropy(label_smoothing=smoothing), THREE, weights)
    expected = F.cross_entropy(logits, mask, weights, ignore_index=255, label_smoothing=smoothing)
    torch.testing.assert_close(criterion(logits, {"mask": mask.int()}), expected)


IGNORED = {"mask": torch.full((2, 4, 4), 255)}
INVALID = {"valid_masks": torch.zeros(2, 4, 4, dtype=torch.bool)}


@pytest.mark.parametrize(
    ("loss", "labels", "batch"),
    [
        (CrossEntropy(label_smoothing=0.1, dice_weight=1), THREE, IGNORED),
        (Dice(), THREE, IGNORED),
        (Focal(), THREE, IGNORED),
        (Lovasz(), THREE, IGNORED),
        (Dice(smooth=0), THREE, IGNORED),
        (CrossEntropy(), MATTING, {"mask": torch.full((2, 4, 4), 255.0)}),
        (BinaryCrossEntropy(), TWO, {"mask": torch.zeros(2, 1, 4, 4), **INVALID}),
        (
            BinaryCrossEntropy(mask_format="multilabel_bce"),
            THREE,
            {"mask": torch.zeros(2, 3, 4, 4), **INVALID},
        ),
    ],
)
def test_a_wholly_ignored_batch_costs_nothing_and_has_a_gradient(loss, labels, batch):
    logits = torch.randn(2, loss.outputs(labels), 4, 4, requires_grad=True)
    value = SegmentationCriterion(loss, labels)(logits, batch)
    value.backward()
    assert value.item() == 0
    assert torch.equal(logits.grad, torch.zeros_like(logits))


@pytest.mark.parametrize("loss", [CrossEntropy(), Dice(), CrossEntropy(dice_weight=0.5)])
def test_logits_of_ignored_pixels_change_nothing(loss):
    logits, mask = random_case(0)
    changed = torch.where((mask == 255)[:, None], 50 * torch.randn_like(logits), logits)
    criterion = SegmentationCriterion(loss, THREE)
    assert criterion(changed, {"mask": mask}) == criterion(logits, {"mask": mask})


def test_dice_averages_over_the_classes_that_are_present():
    truth, predicted = torch.tensor([[[0, 0, 1, 1]]]), torch.tensor([[[0, 0, 0, 1]]])
    logits = 100.0 * F.one_hot(predicted, 3).permute(0, 3, 1, 2)
    value = SegmentationCriterion(Dice(smooth=0), THREE)(logits, {"mask": truth})
    assert value.item() == pytest.approx(1 - (4 / 5 + 2 / 3) / 2)


def test_dice_is_added_with_its_weight():
    logits, mask = random_case(1)
    both, plain, dice = (
        SegmentationCriterion(loss, THREE)(logits, {"mask": mask})
        for loss in (CrossEntropy(dice_weight=0.5), CrossEntropy(), Dice())
    )
    torch.testing.assert_close(both, plain + 0.5 * dice)


def test_matting_trains_against_soft_opacity_over_valid_pixels():
    logits = torch.tensor([0.2, 0.8]).log().view(1, 2, 1, 1).expand(1, 2, 1, 3)
    value = SegmentationCriterion(CrossEntropy(), MATTING)(
        logits, {"mask": torch.tensor([[[0.25, 1, 255]]])}
    )
    soft = -(0.75 * math.log(0.2) + 0.25 * math.log(0.8))
    assert value.item() == pytest.approx((soft - math.log(0.8)) / 2)


@pytest.mark.parametrize(("mask_format", "channels"), [("bce", 1), ("multilabel_bce", 2)])
def test_binary_losses_average_over_valid_pixels(mask_format, channels):
    logits, target = torch.randn(2, channels, 4, 6), torch.rand(2, channels, 4, 6).round()
    valid = (torch.arange(6) < 4).expand(2, 4, 6)
    criterion = SegmentationCriterion(BinaryCrossEntropy(mask_format=mask_format), TWO)
    expected = F.binary_cross_entropy_with_logits(logits[..., :4], target[..., :4])
    torch.testing.assert_close(criterion(logits, {"mask": target, "valid_masks": valid}), expected)


def test_classification_leaves_out_padding():
    logits, labels = torch.randn(3, 3), torch.tensor([2, 0, NO_LABEL], dtype=torch.int32)
    value = ClassificationCriterion(CrossEntropy(label_smoothing=0.1), THREE)(
        logits, {"label": labels}
    )
    expected = F.cross_entropy(logits[:2], labels[:2].long(), label_smoothing=0.1)
    torch.testing.assert_close(value, expected)


def test_a_model_with_the_wrong_number_of_logits_is_named():
    with pytest.raises(ConfigError, match=r"gives 5 logits.*need 3"):
        SegmentationCriterion(CrossEntropy(), THREE)(torch.zeros(2, 5, 4, 4), IGNORED)


@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
def test_focal_follows_its_formula_for_masks_and_for_labels(gamma):
    (logits, mask), weights = random_case(0), torch.tensor([0.5, 2.0, 1.0])
    rows, labels = logits.movedim(1, -1).reshape(-1, 3), mask.flatten()
    pairs = [(row.softmax(0)[y], weights[y]) for row, y in zip(rows, labels, strict=True) if y < 3]
    expected = -sum(w * (1 - p) ** gamma * p.log() for p, w in pairs) / sum(w for _, w in pairs)
    criterion = SegmentationCriterion(Focal(gamma=gamma), THREE, weights)
    torch.testing.assert_close(criterion(logits, {"mask": mask}), expected)
    labels = labels.masked_fill(labels == 255, NO_LABEL)
    criterion = ClassificationCriterion(Focal(gamma=gamma), THREE, weights)
    torch.testing.assert_close(criterion(rows, {"label": labels}), expected)


def test_two_strokes_are_carried_out_to_the_edge_of_a_disc_from_coarse_logits():
    rows, columns = torch.meshgrid(torch.arange(64), torch.arange(64), indexing="ij")
    disc = (rows - 30) ** 2 + (columns - 33) ** 2 < 17**2
    image = 2 * disc.float().expand(1, 3, -1, -1)
    mask = torch.full((1, 64, 64), 255)
    mask[0, 2:5, 4:20], mask[0, 29:32, 26:42] = 0, 1
    criterion = SegmentationCriterion(CrossEntropy(pairwise_weight=2, background_weight=0.3), TWO)
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.AvgPool2d(4), torch.nn.Conv2d(3, 2, 1))
    optimizer = torch.optim.Adam(network.parameters(), 0.3)
    for _ in range(150):
        optimizer.zero_grad()
        logits = F.interpolate(network(image), scale_factor=4, mode="bilinear")
        criterion(logits, {"image": image, "mask": mask}).backward()
        optimizer.step()
    found = logits.argmax(1)[0] == 1
    assert (found & disc).sum() / (found | disc).sum() > 0.95


def test_only_pixels_that_are_like_no_object_are_taken_for_the_background():
    """Three bands of colour: an object's, the background's, and one that no stroke touches."""
    image = torch.tensor([2.0, 0, -2]).repeat_interleave(6).expand(1, 3, 18, 18)
    mask = torch.full((1, 18, 18), 255)
    mask[0, 0, :6], mask[0, 0, 6:12] = 1, 2
    labels = LabelScheme("three", ("a", "b", "background"))
    criterion = SegmentationCriterion(CrossEntropy(background_weight=1), labels)

    def pulls_to_background(mask):
        logits = torch.zeros(1, 3, 18, 18, requires_grad=True)
        criterion(logits, {"image": image, "mask": mask}).backward()
        return [-band.sum().item() for band in logits.grad[0, 2, 1:].chunk(3, dim=1)]

    whole = 1 / 3 * 2 / 3  # a band's share of the pixels, times the chance of another class
    assert pulls_to_background(mask) == pytest.approx([0, whole, whole], abs=0.005)
    assert pulls_to_background(mask.masked_fill(mask == 1, 255)) == [0, 0, 0]


def test_focal_has_a_gradient_where_the_model_is_certain():
    logits = torch.tensor([[100.0, 0, 0]], requires_grad=True)
    ClassificationCriterion(Focal(gamma=0.5), THREE)(
        logits, {"label": torch.tensor([0])}
    ).backward()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("seed", range(3))
def test_lovasz_is_that_of_smp_with_its_gradient(seed):
    logits, mask = random_case(seed)
    logits, mask = logits.requires_grad_(), mask.masked_fill(mask == seed + 1, 0)
    ours = SegmentationCriterion(Lovasz(), THREE)(logits, {"mask": mask})
    theirs = smp.losses.LovaszLoss("multiclass", ignore_index=255)(logits, mask)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in (ours, theirs)))


def test_lovasz_of_a_certain_prediction_is_one_minus_its_mean_iou():
    truth, predicted = torch.tensor([[[0, 0, 1, 1]]]), torch.tensor([[[0, 0, 0, 1]]])
    logits = 100.0 * F.one_hot(predicted, 3).permute(0, 3, 1, 2)
    value = SegmentationCriterion(Lovasz(), THREE)(logits, {"mask": truth})
    assert value.item() == pytest.approx(1 - (2 / 3 + 1 / 2) / 2)


def test_a_mixed_batch_costs_what_its_soft_labels_would():
    logits, first, second = torch.randn(2, 3), torch.tensor([0, 2]), torch.tensor([2, 0])
    batch = {"label": first, "second_label": second, "share": torch.full((2,), 0.3)}
    soft = 0.3 * F.one_hot(first, 3) + 0.7 * F.one_hot(second, 3)
    value = ClassificationCriterion(CrossEntropy(label_smoothing=0.1), THREE)(logits, batch)
    torch.testing.assert_close(value, F.cross_entropy(logits, soft, label_smoothing=0.1))


def test_the_weights_that_check_prints_are_those_of_the_power(album):
    for name in ("train/a", "train/b", "val/c"):
        album.pair(name, mask=np.arange(48 * 64).reshape(48, 64) % 10 == 0)
    overrides = [*album.as_pairs(), "dataset.classes=3"]
    counted = class_weights(CrossEntropy(frequency_power=-0.5), seglab.datamodule(*overrides))
    assert seglab.check(*overrides).class_weights == pytest.approx(counted.tolist(), rel=5e-3)
