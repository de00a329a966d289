"""`seglab train hardware=cerebras`, which gives each run a process of its own."""

import json
from pathlib import Path

import pytest
import torch

from seglab.checkpoint.format import load_checkpoint

pytest.importorskip("cerebras.pytorch")


@pytest.fixture(autouse=True)
def own_models(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "own")


def read_json(path):
    return json.loads(path.read_text())


def test_a_stopped_run_continues_to_the_weights_of_an_unbroken_run(
    seglab_cli, small_demo, tmp_path, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = ["train", "model=custom", "model._target_=nets.Stoppable", *small_demo, "tiling=on"]
    command += ["steps=7", "validate_every=3", "optimizer.ema_decay=0.5"]
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "4")
        stopped = seglab_cli(*command, "name=broken")
    assert stopped.status == 130, stopped.output
    assert "this is a simulation" in stopped.output
    assert "Stopped and saved at step 4 of 7" in stopped.output

    for name in ("broken", "whole"):
        outcome = seglab_cli(*command, f"name={name}")
        assert outcome.status == 0, outcome.output
        assert ("Continuing from step 4" in outcome.output) == (name == "broken")
        assert "arning" not in outcome.output
    broken, whole = tmp_path / "outputs" / "broken", tmp_path / "outputs" / "whole"
    ends = [load_checkpoint(run / "checkpoints" / "last.ckpt") for run in (broken, whole)]
    torch.testing.assert_close(ends[0].weights, ends[1].weights, rtol=0, atol=0)
    assert read_json(broken / "metrics.json") == read_json(whole / "metrics.json")


def test_each_job_of_a_sweep_scores_as_evaluate_does(seglab_cli, tiny, tmp_path):
    """With tiling the runtime validates, on filled batches; without, the host does."""
    outcome = seglab_cli("train", "-m", *tiny, "tiling=on,off", "steps=3", "name=sweep")
    assert outcome.status == 0, outcome.output
    jobs = sorted((tmp_path / "outputs" / "sweep").glob("*/metrics.json"))
    assert len(jobs) == 2
    for job in jobs:
        checkpoint, output = job.parent / "checkpoints" / "best.ckpt", job.parent / "again"
        outcome = seglab_cli("evaluate", f"checkpoint='{checkpoint}'", f"output='{output}'")
        assert outcome.status == 0, outcome.output
        trained, evaluated = read_json(job), read_json(output / "metrics.json")
        assert trained["samples"] == evaluated["samples"] == 5
        assert trained["per_class"] == pytest.approx(evaluated["per_class"], abs=1e-3)


def validate(seglab_cli, *overrides):
    outcome = seglab_cli("train", *overrides, "hardware.mode=validate")
    assert outcome.status == 0, outcome.output
    assert "does not show that a cluster's compiler accepts" in outcome.output
    return outcome.output


def test_the_default_segmenter_lowers_with_tiling(seglab_cli, small_demo, tmp_path):
    output = validate(seglab_cli, *small_demo, "tiling=on", "loss.dice_weight=1")
    assert "training and validation steps lower" in output
    assert not list(tmp_path.iterdir())


def test_the_default_classifier_lowers(seglab_cli, small_demo):
    output = validate(seglab_cli, *small_demo, "dataset=demo_classification", "batch_size=2")
    assert "training and validation steps lower" in output


def test_loss_scaling_clipping_and_averaging_lower(seglab_cli, tiny):
    options = ["hardware.half_dtype=cbfloat16", "optimizer.clip_norm=1", "optimizer.ema_decay=0.9"]
    output = validate(seglab_cli, *tiny, *options, "loss=multilabel_bce", "optimizer.schedule=hold")
    assert "Validation runs on this machine's CPU" in output


def test_a_failure_that_the_runtime_hides_is_reported(seglab_cli, small_demo):
    model = ["model=custom", "model._target_=nets.Unlowerable"]
    outcome = seglab_cli("train", *model, *small_demo, "hardware.mode=validate")
    assert outcome.status == 1
    assert "torch.aten.lerp.Tensor' at nets.py" in outcome.output
    assert "Traceback" not in outcome.output
