"""What a user of Lightning expects: Trainer arguments, callbacks, loggers and tasks."""

import json
from pathlib import Path

import pytest
import torch

import seglab
from seglab.core.errors import ConfigError

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_task"
OWN = Path(__file__).parent / "own"
DEMO = ["dataset.train_samples=4", "dataset.val_samples=2", "dataset.size=[32,64]", "batch_size=2"]


def witness(file):
    return f"+callbacks.witness={{_target_:own_callbacks.Witness,file:{file}}}"


def test_a_callback_sees_the_steps_of_the_whole_run_and_its_state_resumes(
    train, tiny, left, monkeypatch
):
    train("name=a", witness("seen.json"))
    unbroken = json.loads(Path("seen.json").read_text())
    assert unbroken["steps"] == list(range(1, 9))
    assert unbroken["scores"][-1] == [8, pytest.approx(left("a").json()["miou"])]
    assert {"train/loss", "val/loss", "val/miou"} <= {*unbroken["names"]}

    monkeypatch.setenv("TINY_ACCIDENT", "0:train:6:error")
    with pytest.raises(ArithmeticError):
        seglab.train("experiment=tiny", *tiny()[4:], "name=b", witness("seen.json"), config_dir=OWN)
    monkeypatch.delenv("TINY_ACCIDENT")
    assert "Continuing from step 4" in train("name=b", witness("seen.json"))
    assert json.loads(Path("seen.json").read_text()) == unbroken
    left("a").assert_same_as(left("b"))


def test_early_stopping_ends_the_run_with_the_best_weights(train, left):
    stopping = ["callbacks=early_stopping", "callbacks.early_stopping.min_delta=1"]
    train("name=a", *stopping, "callbacks.early_stopping.patience=2", "validate_every=2")
    protocol = left("a").json()["protocol"]
    assert (protocol["stopped_at_step"], protocol["select"]) == (6, "best")
    assert left("a").json()["step"] == left("a").checkpoint("best").step


def test_a_rate_monitor_a_profiler_and_a_logger_write_their_files(train, left):
    logger = "+trainer.logger={_target_:pytorch_lightning.loggers.CSVLogger,save_dir:logs}"
    profiler = "++trainer.profiler={_target_:pytorch_lightning.profilers.SimpleProfiler,filename:t}"
    train("name=a", "callbacks=lr_monitor", profiler, logger)
    assert any(name.startswith("lr-AdamW") for row in left("a").curves() for name in row)
    header = next(Path("logs").rglob("metrics.csv")).read_text().splitlines()[0].split(",")
    assert {"train/loss", "val/loss", "val/miou"} <= {*header}
    assert "training_step" in (left("a").folder / "fit-t.txt").read_text()


def test_a_quick_trial_keeps_nothing(train):
    assert "mIoU" in train("trainer.fast_dev_run=true")
    assert not Path("outputs").exists()


def test_overfitting_repeats_its_batches_and_warnings_are_shown(train):
    with pytest.warns(UserWarning, match="of one's own"):
        train("trainer.overfit_batches=2", "+callbacks.images._target_=own_callbacks.Images")
    sums = Path("sums").read_text().split()
    assert sums == sums[:2] * 4 and sums[0] != sums[1]


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("+trainer.max_epochs=3", "Use epochs"),
        ("+trainer.devices=2", "Use hardware.devices"),
        ("+trainer.profilr=simple", "profiler"),
        ("+callbacks.x._target_=torch.nn.ReLU", "subclass of pytorch_lightning.Callback"),
        ("task=classification", "this dataset is for segmentation"),
    ],
)
def test_what_cannot_work_is_refused_with_the_key_to_use(override, advice, tmp_path):
    with pytest.raises(ConfigError, match=advice):
        seglab.train(override, f"output_dir={tmp_path}")


def test_the_example_task_trains_and_needs_none_of_its_code_afterwards(seglab_cli, left):
    model = ["model=custom", "model._target_=tiny_nets.TinyNet", "steps=2", "logger.every=1"]
    result = seglab.train(*DEMO, *model, "task=mirror", "name=a", config_dir=EXAMPLE)
    stock = seglab.train(*DEMO, *model, "name=b")
    assert any("train/disagreement" in row for row in left("a").curves())
    ours, theirs = (left(name).checkpoint().weights["net.0.weight"] for name in "ab")
    assert not torch.equal(ours, theirs) and result.folder != stock.folder

    scored = seglab.evaluate(result.folder, trust=True)
    assert scored.metrics["miou"] == pytest.approx(result.metrics["miou"])
    assert "mIoU" in scored._repr_html_() and (scored.folder / "metrics.json").exists()
    pytest.importorskip("onnxruntime")
    assert seglab_cli("export", "checkpoint=outputs/a", "trust=true", "output=a.onnx").status == 0
