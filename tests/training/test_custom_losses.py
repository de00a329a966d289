"""Third-party losses, against the same loss called by hand on what has a label."""

import pytest
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from torch import nn

import seglab
from seglab.config.losses import build_loss
from seglab.core.errors import ConfigError
from seglab.core.sample import NO_LABEL
from seglab.labels import LabelScheme
from seglab.parts import ClassificationTask, MultiLabelTask, SegmentationTask
from seglab.tasks.classification.task import ClassificationCriterion
from seglab.tasks.segmentation.task import SegmentationCriterion
from seglab.training.losses import CrossEntropy, check_masks

THREE, TWO = LabelScheme("three", ("a", "b", "c")), LabelScheme("two", ("a", "b"))
SMP = "segmentation_models_pytorch.losses."
OWN_LOSS = """
from dataclasses import dataclass
from seglab.training.losses import Loss

@dataclass(frozen=True, kw_only=True)
class Squares(Loss):
    {field}

    def compute(self, logits, target, valid, weights):
        return ((logits[:, 0] - target.reshape(valid.shape)) ** 2 * valid).mean()
"""


def criterion(target, labels=THREE, **options):
    return SegmentationCriterion(build_loss({"_target_": target, **options}), labels)


def plain(logits, target, weight=None):
    return F.cross_entropy(logits, target, weight)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(()))

    def forward(self, logits, target):
        return F.cross_entropy(logits * self.scale, target)


def case(classes=3, outputs=3, form="ssce"):
    """The last two columns are ignored, and the last sample is padding."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(3, outputs, 5, 7, generator=generator, requires_grad=True)
    mask = torch.randint(classes, (3, 5, 7), generator=generator)
    valid = torch.zeros(3, 5, 7, dtype=torch.bool)
    valid[:2, :, :5] = True
    if form == "ssce":
        batch = {"mask": mask.masked_fill(~valid, 255)}
    else:
        planes = mask[:, None] if form == "bce" else F.one_hot(mask, classes).movedim(-1, 1)
        batch = {"mask": planes.float() * valid[:, None], "valid_masks": valid}
    return logits, batch, (logits[:2, ..., :5], batch["mask"][:2, ..., :5].contiguous())


@pytest.mark.parametrize("name", ["DiceLoss", "FocalLoss", "TverskyLoss", "LovaszLoss"])
@pytest.mark.parametrize(
    ("mode", "labels", "outputs"),
    [("multiclass", THREE, 3), ("binary", TWO, 1), ("multilabel", THREE, 3)],
)
def test_the_losses_of_smp_see_labelled_pixels_only(name, mode, labels, outputs):
    ours = criterion(SMP + name, labels, mode=mode)
    logits, batch, labelled = case(labels.num_classes, outputs, ours.loss.mask_format)
    torch.testing.assert_close(ours(logits, batch), getattr(smp.losses, name)(mode)(*labelled))


@pytest.mark.parametrize(
    "target", ["torch.nn.CrossEntropyLoss", "torch.nn.functional.cross_entropy", plain]
)
def test_ignored_pixels_and_padding_never_count(target, monkeypatch):
    monkeypatch.setattr(F, "plain", plain, raising=False)
    ours = criterion(target if target is not plain else f"{F.__name__}.plain", weight=[1, 2, 5])
    weight = torch.tensor([1.0, 2, 5])
    logits, batch, labelled = case()
    torch.testing.assert_close(ours(logits, batch), F.cross_entropy(*labelled, weight))

    rows, labels = logits[:, :, 0, 0], torch.tensor([2, 0, NO_LABEL], dtype=torch.int32)
    expected = F.cross_entropy(rows[:2], labels[:2].long(), weight)
    ours = ClassificationCriterion(ours.loss, THREE)
    torch.testing.assert_close(ours(rows, {"label": labels}), expected)

    nothing = SegmentationCriterion(ours.loss, THREE)(logits, {"mask": torch.full((3, 5, 7), 255)})
    nothing.backward()
    assert nothing == 0 and not logits.grad.any()


def test_an_ignore_index_of_the_users_own_ignores_that_class_too():
    logits, batch, labelled = case()
    value = criterion("torch.nn.CrossEntropyLoss", ignore_index=0)(logits, batch)
    torch.testing.assert_close(value, F.cross_entropy(*labelled, ignore_index=0))


def test_sigmoid_losses_get_one_hot_targets_and_weights_by_class():
    ours = criterion("torch.nn.BCEWithLogitsLoss", pos_weight=[1, 2, 5])
    logits, batch, labelled = case(form="multilabel_bce")
    weight = torch.tensor([1.0, 2, 5])
    expected = F.binary_cross_entropy_with_logits(*labelled, pos_weight=weight[:, None, None])
    torch.testing.assert_close(ours(logits, batch), expected)

    rows = logits[:, :, 0, 0]
    expected = F.binary_cross_entropy_with_logits(rows[:2], torch.eye(3)[1:], pos_weight=weight)
    ours = ClassificationCriterion(ours.loss, THREE)
    torch.testing.assert_close(ours(rows, {"label": torch.tensor([1, 2, NO_LABEL])}), expected)


def test_matting_gives_a_custom_loss_probabilities():
    matting = LabelScheme("matting", ("background", "foreground"), soft=True)
    logits, opacity = torch.randn(1, 2, 1, 3), torch.tensor([[[0.25, 1, 255]]])
    expected = F.cross_entropy(logits[0, :, 0, :2].T, torch.tensor([[0.75, 0.25], [0, 1]]))
    value = criterion("torch.nn.CrossEntropyLoss", matting)(logits, {"mask": opacity})
    torch.testing.assert_close(value, expected)


def test_a_losss_parameters_are_the_criterions_and_start_alike(monkeypatch):
    monkeypatch.setattr(nn, "Tempered", Tempered, raising=False)
    first, second = criterion("torch.nn.Tempered"), criterion("torch.nn.Tempered")
    first(*case()[:2]).backward()
    (scale,) = first.parameters()
    assert scale.grad != 0 and scale == second.state_dict()["module.scale"]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("torch.nn.BCELoss", {}, "BCEWithLogitsLoss"),
        ("torch.nn.NLLLoss", {}, "CrossEntropyLoss"),
        ("torch.nn.CrossEntropyLoss", {"smoothing": 0.1}, "label_smoothing"),
        ("torch.nn.CrossEntropyLoss", {"reduction": "none"}, "one number"),
        ("torch.nn.functional.cross_entropy", {"smoothing": 0.1}, "smoothing"),
        ("torch.nn.MultiMarginLoss", {}, "loss.mask_format"),
        (SMP + "DiceLoss", {}, r"\+loss.mode="),
    ],
)
def test_mistakes_are_explained(target, options, message):
    with pytest.raises(ConfigError, match=message):
        criterion(target, **options)(*case()[:2])


def test_one_logit_is_refused_where_it_cannot_tell_the_classes_apart():
    loss = build_loss({"_target_": SMP + "DiceLoss", "mode": "binary"})
    with pytest.raises(ConfigError, match="two classes"):
        SegmentationTask.check_loss(loss, THREE)
    for task in (ClassificationTask, MultiLabelTask):
        with pytest.raises(ConfigError, match="a logit for each class"):
            task.check_loss(loss)


def test_a_loss_subclass_can_require_masks():
    class Boundary(CrossEntropy):
        def check(self, x, labels=None):
            check_masks(x)

    SegmentationTask.check_loss(Boundary(), THREE)
    for task in (ClassificationTask, MultiLabelTask):
        with pytest.raises(ConfigError, match="needs masks"):
            task.check_loss(Boundary(), THREE)


@pytest.mark.parametrize(
    ("dataset", "field"),
    [("demo_classification", "pass"), ("demo", "pass"), ("folder", 'mask_format: str = "bce"')],
)
def test_a_loss_subclass_trains_and_loads(train, album, tmp_path, monkeypatch, dataset, field):
    module = f"squares_{dataset}"
    (tmp_path / f"{module}.py").write_text(OWN_LOSS.format(field=field))
    monkeypatch.syspath_prepend(tmp_path)
    data = [f"dataset={dataset}"]
    if dataset == "folder":
        data = album.pairs(["train/a", "train/b", "val/c"])
    elif dataset == "demo_classification":
        data += ["model.pooled=true"]
    loss = ["~loss", f"+loss._target_={module}.Squares"]
    train(*data, *loss, "+transforms.batch.mixup.alpha=1", "steps=2", "name=a")
    (checkpoint,) = tmp_path.rglob("last.ckpt")
    seglab.load(checkpoint, trust=True)
