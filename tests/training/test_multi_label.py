"""Multi-label classification, from its scores to an exported graph."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchmetrics.functional import classification as reference
from torchvision.ops import sigmoid_focal_loss

import seglab
from seglab.config.losses import build_loss
from seglab.core.errors import ConfigError
from seglab.labels import LabelScheme
from seglab.splits.holdout import Group, hold_out
from seglab.tasks.classification.metrics import MultiLabelScorer, average_precisions
from seglab.tasks.classification.prediction import MultiLabelPredictor
from seglab.tasks.classification.task import MultiLabelCriterion, MultiLabelTask

LABELS = LabelScheme("custom", tuple("abcd"))


def outcome(seed, count=60):
    """Logits with many ties, and truths that they partly tell."""
    rng = np.random.default_rng(seed)
    truths = rng.random((count, 4)) < [0.5, 0.3, 0.2, 0.15]
    logits = (2 * truths - 1 + rng.normal(size=truths.shape)).round() + 0.25
    return torch.tensor(logits, dtype=torch.float32), torch.tensor(truths).int()


def scorer_of(logits, truths, groups=None, rows=slice(None)):
    groups = np.arange(len(logits)) if groups is None else groups
    predictor = MultiLabelPredictor(torch.nn.Identity(), LABELS, dataset=None, pipeline=None)
    scorer = MultiLabelScorer(SimpleNamespace(labels=LABELS), groups, predictor, worst=0)
    batch = {"label": truths[rows], "index": torch.arange(len(logits))[rows]}
    scorer.update_from_logits(logits[rows], batch)
    return scorer


@pytest.mark.parametrize("seed", range(3))
def test_scores_are_those_of_torchmetrics(seed):
    logits, truths = outcome(seed)
    scores, given = scorer_of(logits, truths).scores("val", "own"), (logits / 16 + 0.5, truths, 4)
    by_class = reference.multilabel_average_precision(*given, average=None)
    assert list(scores.per_class.values()) == pytest.approx(by_class.tolist())
    assert scores.interval[0] < scores.value == pytest.approx(float(by_class.mean()))
    assert scores.others == pytest.approx(
        {
            "f1": float(reference.multilabel_f1_score(*given)),
            "micro_f1": float(reference.multilabel_f1_score(*given, average="micro")),
            "precision": float(reference.multilabel_precision(*given)),
            "recall": float(reference.multilabel_recall(*given)),
        }
    )
    loss = F.binary_cross_entropy_with_logits(logits, truths.float())
    assert scores.loss == pytest.approx(float(loss))


def test_a_weight_counts_as_that_many_copies():
    logits, truths = (each.numpy() for each in outcome(0))
    units, weights = np.arange(60) // 3, np.random.default_rng(0).integers(0, 4, (1, 20))
    copies = np.repeat(np.arange(60), weights[0, units])
    given = torch.tensor(logits[copies]) / 16 + 0.5, torch.tensor(truths[copies]), 4
    expected = reference.multilabel_average_precision(*given, average=None).tolist()
    assert average_precisions(logits, truths > 0, units, weights)[0] == pytest.approx(expected)


def test_ranks_add_up_to_the_whole_and_an_absent_class_is_left_out():
    logits, truths = outcome(0)
    truths[:, 3] = 0
    first, second = (scorer_of(logits, truths, rows=slice(at, None, 2)) for at in (0, 1))
    for own, other in zip(first.tensors(), second.tensors(), strict=True):
        own += other
    scores = first.scores("val", "own").to_dict()
    assert scores == scorer_of(logits, truths).scores("val", "own").to_dict()
    assert scores["not_scored"] == ["d"]


def test_the_interval_holds_the_score_of_endless_data():
    def scores(seed, count):
        return scorer_of(*outcome(seed, count)).scores("val", "own")

    logits, truths = (each.numpy() for each in outcome(99, 50_000))
    endless = average_precisions(logits, truths > 0, np.zeros(50_000, int), np.ones((1, 1))).mean()
    intervals = [scores(seed, 40).interval for seed in range(20)]
    assert sum(low <= endless <= high for low, high in intervals) >= 18
    assert np.mean([high - low for low, high in intervals]) < 0.45


def test_copies_in_one_group_do_not_narrow_the_interval():
    logits, truths = (each.repeat(8, 1) for each in outcome(0))
    apart, grouped = (
        np.ptp(scorer_of(logits, truths, groups).scores("val", "own").interval)
        for groups in (np.arange(480), np.arange(480) % 60)
    )
    assert grouped > 2 * apart


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], F.binary_cross_entropy_with_logits),
        (["loss=multilabel_bce"], F.binary_cross_entropy_with_logits),
        (["loss=focal"], lambda x, y: sigmoid_focal_loss(x, y, alpha=-1, reduction="mean")),
        (
            ["loss=custom", "loss._target_=torch.nn.MultiLabelSoftMarginLoss"],
            F.binary_cross_entropy_with_logits,
        ),
    ],
)
def test_losses_judge_each_class_alone_and_skip_padding(overrides, expected):
    logits, truths = outcome(0)
    truths[50:] = -1
    loss = build_loss(seglab.compose(*overrides).loss)
    MultiLabelTask.check_loss(loss, LABELS)
    value = MultiLabelCriterion(loss, LABELS)(logits, {"label": truths})
    assert float(value) == pytest.approx(float(expected(logits[:50], truths[:50].float())))


def test_a_softmax_loss_is_refused():
    logits, truths = outcome(0)
    loss = build_loss({"_target_": "torch.nn.CrossEntropyLoss"})
    with pytest.raises(ConfigError, match="takes one class per image"):
        MultiLabelCriterion(loss, LABELS)(logits, {"label": truths})


@pytest.mark.parametrize("seed", range(10))
def test_each_class_is_on_both_sides_of_a_split(seed):
    rng = np.random.default_rng(seed)
    shown = [{0} | ({1} if rng.random() < 0.4 else set()) for _ in range(40)]
    for at, image in enumerate(rng.permutation(40)[:28]):
        shown[image].add(2 + at // 2)
    groups = [Group(rng.bytes(8), n, 1, frozenset(own)) for n, own in enumerate(shown)]
    held = hold_out(groups, 0.2, keep_classes=True)
    for side in (held, set(range(40)) - held):
        assert set().union(*(shown[number] for number in side)) == set(range(16))


def test_a_table_goes_through_every_command(album, seglab_cli, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    cells = ["rust", "scab", "rust scab", "", "mite rust", "mite"] * 3
    for number in range(len(cells)):
        album.save(f"images/{number}.png")
    rows = (f"{number},{cell}" for number, cell in enumerate(cells))
    (album.root / "train.csv").write_text("\n".join(["id,labels", *rows]))
    advice = seglab.check(*album.as_classes(), "output=advice")
    assert not advice.ok
    assert advice.overrides == ("dataset.train=train.csv", "dataset.multi_label=true")
    data = [*album.as_classes(), *advice.overrides]

    report = seglab.check(*data)
    counts = [split.samples_with_class for split in report.splits.values()]
    assert not report.findings and np.sum(counts, 0).tolist() == [6, 9, 6]
    captions = [
        text.get_text()
        for text in seglab.preview(*data, "count=14").figure.findobj(
            lambda a: hasattr(a, "get_text")
        )
    ]
    assert any("rust | scab" in caption for caption in captions)

    model = ["model.name=test_resnet", "model.pretrained=false", "hardware.num_workers=0"]
    options = ["steps=2", "batch_size=4", "logger=csv", "+transforms.batch.mixup.alpha=1"]
    run = seglab.train(*data, *model, *options, "loss.frequency_power=-0.5")
    scored = seglab.evaluate(run, "hardware.num_workers=0")
    assert run.metrics["metric"] == "map" and scored.score == pytest.approx(run.score)

    image, given = album.root / "images/0.png", f"checkpoint={run.folder}"
    result = seglab.load(run)(image)
    assert seglab_cli("predict", given, f"input={image}", "output=out").status == 0
    (row,) = csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines())
    found = [float(row[name]) for name in ("mite", "rust", "scab")]
    assert found == pytest.approx(result.probabilities.tolist(), abs=1e-5)
    assert row["classes"] == "|".join(n for n in ("mite", "rust", "scab") if float(row[n]) > 0.5)

    assert seglab_cli("export", given, "output=model.onnx").status == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    logits, classes = session.run(None, {"image": seglab.load(run).read(image).image[None]})
    assert 1 / (1 + np.exp(-logits[0])) == pytest.approx(found, abs=0.01)
    assert classes.tolist() == (logits > 0).tolist()
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"])[0] == "mite"
