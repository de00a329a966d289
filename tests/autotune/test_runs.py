"""Runs with chosen settings: they repeat, resume, sweep, and predict at full size."""

import importlib
import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from PIL import Image

import seglab
from seglab.api.preparation import choose_length
from seglab.autotune.budget import Budget
from seglab.checkpoint.format import load_checkpoint
from seglab.config.data import build_datamodule
from seglab.training import time_budget
from seglab.training.hardware import Hardware
from seglab.training.optimizers import AdamW
from seglab.training.time_budget import SECONDS_TO_FINISH, Pace, TimeBudget

QUICK = ["hardware=cpu", "hardware.num_workers=0", "logger=csv", "model.pretrained=false"]
POINTWISE = ["model=custom", "model._target_=torch.nn.Conv2d", "+model.kernel_size=1"]


@pytest.fixture
def train(seglab_cli):
    def run(*overrides, status=0):
        quick = QUICK[:-1] if "model=custom" in overrides else QUICK
        outcome = seglab_cli("train", *quick, *overrides)
        assert outcome.status == status, outcome.output
        return outcome.output

    return run


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    """Write a module that `_target_` can name."""

    def write(name, code):
        (tmp_path / f"{name}.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)

    return write


def config_of(run):
    return yaml.safe_load(Path("outputs", run, "config.yaml").read_text())


def weights_of(run):
    return load_checkpoint(Path("outputs", run)).weights


def test_a_timed_run_is_repeated_exactly_by_the_overrides_that_it_prints(drawn, train, seglab_cli):
    data = [*drawn("hairlines", 8, (16, 16)), "batch_size=2", "minutes=0.01"]
    output = train(*data, "name=timed")
    repeated = shlex.split(re.search("To repeat it: (.*)", output)[1])
    config = config_of("timed")
    assert "${" not in json.dumps(config)
    assert config["model"]["_target_"] == "seglab.parts.Pyramid"
    assert f"steps={config['steps']}" in repeated
    assert config["steps"] == json.loads(Path("outputs/timed/metrics.json").read_text())["step"]

    shown = seglab_cli("check", *QUICK, *data).output
    assert shlex.split(re.search("To repeat it: (.*)", shown)[1]) == repeated[:-2]
    assert "Chosen" not in train(*data, *repeated, "name=again")
    torch.testing.assert_close(weights_of("timed"), weights_of("again"), rtol=0, atol=0)
    assert "already finished" in train(*data, "name=timed")
    assert "minutes: was 0.01, now 5" in train(*data, "minutes=5", "name=timed", status=1)

    train(*data[:-1], "steps=1", "optimizer.warmup=1", "init_from=outputs/timed", "name=further")
    for group in ("model", "optimizer", "transforms"):
        assert config_of("further")[group] == config[group]


def test_a_timed_run_resumes_with_its_own_steps(drawn, train, own_module):
    own_module(
        "stop_once",
        "import os, pathlib, signal, pytorch_lightning as pl\n"
        "class Stop(pl.Callback):\n"
        "    def on_train_batch_start(self, *_):\n"
        "        if not (flag := pathlib.Path('stopped')).exists():\n"
        "            flag.touch()\n"
        "            os.kill(os.getpid(), signal.SIGTERM)\n",
    )
    data = [*drawn("blobs", 8, (16, 16)), *POINTWISE, "+callbacks.stop._target_=stop_once.Stop"]
    train(*data, "minutes=0.03", "name=cut", status=130)
    steps, warmup = config_of("cut")["steps"], config_of("cut")["optimizer"]["warmup"]
    assert "Continuing from step 1" in train(*data, "minutes=0.03", "name=cut")
    train(*data, f"steps={steps}", f"optimizer.warmup={warmup}", "name=whole")
    assert config_of("cut")["steps"] == steps
    torch.testing.assert_close(weights_of("cut"), weights_of("whole"), rtol=0, atol=0)


def test_folds_in_a_timed_sweep_differ_in_nothing_else(drawn, train, album):
    data = drawn("blobs", 2, (200, 200))
    for number in range(2):
        mask = np.eye(24, dtype=np.uint8)
        album.pair(f"train/{'xy'[number]}", album.image((24, 24)), mask)
    folds = ["dataset.folds=4", "dataset.fold=0,1,2,3", "dataset.group=none"]
    train("-m", *data, *POINTWISE, *folds, "minutes=0.01", "name=folds")
    configs = [
        config_of(run.parent.relative_to("outputs")) for run in Path().glob("*/*/*/run.json")
    ]
    for config in configs:
        del config["name"], config["dataset"]["fold"]
    assert configs == [configs[0]] * 4


def test_the_chosen_precision_is_used_on_a_cpu_that_has_it(drawn, train, own_module, monkeypatch):
    own_module(
        "precision",
        "import pytorch_lightning as pl\n"
        "class Say(pl.Callback):\n"
        "    def on_train_start(self, trainer, _):\n"
        "        print('precision', trainer.precision)\n",
    )
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True}, raising=False)
    data = [*drawn("blobs", 5, (16, 16)), "transforms.size=32", "batch_size=2", "steps=1"]
    assert "precision bf16-mixed" in train(*data, "+callbacks.say._target_=precision.Say")


def test_a_job_of_a_sweep_is_the_run_that_its_overrides_give_alone(drawn, train):
    data = [*drawn("blobs", 8, (40, 40)), *POINTWISE, "dataset.suggested.size=[48,48]", "steps=1"]
    train("-m", *data, "tiling=off,on", "name=sweep")
    train(*data, "tiling=off", "name=alone")
    (job,) = Path("outputs").glob("sweep/tiling-off*")
    assert config_of(job.relative_to("outputs")) | {"name": "alone"} == config_of("alone")


def test_the_default_length_follows_the_cost_of_a_step(drawn):
    data = [*drawn("blobs", 8, (1024, 1024)), *QUICK[:-1], *POINTWISE[:-1], "+model.padding=0"]

    def length(kernel, *more):
        config = seglab.compose(*data, f"+model.kernel_size={kernel}", "transforms.scale=1", *more)
        module = build_datamodule(config)
        return choose_length(config, module, Hardware(accelerator="cpu"))[0]

    small = length(51, "transforms.size=128", "batch_size=4")
    # A step costs three forward passes of a convolution, with two operations for each product.
    step_flops = 3 * 4 * (128 - 50) ** 2 * 51**2 * 3 * 2 * 2
    validation = 2 * 64 * step_flops / 12
    ten_minutes = 0.9 * Budget.of(None, 8, 2**33, 2, False, 0).flops
    assert small.values["steps"] == pytest.approx((ten_minutes - validation) / step_flops, rel=0.05)
    assert "about 10 min on two laptop cores" in small.reason
    tiled = length(51, "transforms.size=128", "batch_size=4", "tiling=on")
    assert tiled.values["steps"] < small.values["steps"] / 2


def test_a_run_with_no_length_announces_one_and_resumes_with_it(drawn, train):
    data = [*drawn("blobs", 5, (16, 16)), *POINTWISE, "transforms.size=16", "batch_size=4"]
    output = train(*data, "name=run")
    assert output.index("The run takes about 1 min") < output.index("for 300 steps")
    assert "already finished" in train(*data, "name=run")


def test_predict_says_when_an_image_is_far_larger_than_those_of_training(
    drawn, train, seglab_cli, album
):
    train(*drawn("blobs", 5, (40, 50)), *POINTWISE, "steps=1", "name=run")
    for side, warns in ((70, False), (120, True)):
        image = album.save(f"new/{side}.png", album.image((side, side)))
        outcome = seglab_cli("predict", "checkpoint=outputs/run", f"input={image}")
        assert outcome.status == 0, outcome.output
        assert ("tta.scales=[0.33]" in outcome.output) == warns


def test_the_working_scale_reaches_evaluate_predict_and_export(drawn, train, seglab_cli, album):
    data = drawn("blobs", 8, (90, 121))
    train(*data, *POINTWISE, "transforms.scale=0.37", "steps=30", "optimizer.lr=0.1", "name=run")
    scores = json.loads(Path("outputs/run/metrics.json").read_text())
    assert scores["miou"] > 0.7
    assert seglab.evaluate("outputs/run", "trust=true").metrics["miou"] == scores["miou"]
    image = album.root / "images/train/train-0.png"
    for command in (["predict", f"input={image}", "output=out"], ["export", "output=m.onnx"]):
        outcome = seglab_cli(*command, "checkpoint=outputs/run")
        assert outcome.status == 0, outcome.output
    mask = np.asarray(Image.open("out/masks/train-0.png"))
    feed = {"image": np.asarray(Image.open(image))[None]}
    (exported,) = onnxruntime.InferenceSession("m.onnx").run(["classes"], feed)
    assert mask.shape == (90, 121)
    assert (exported[0] == mask).mean() > 0.995


def test_minutes_replace_a_recipes_steps_but_not_typed_ones(train):
    demo = ["dataset.train_samples=4", "dataset.val_samples=1", "dataset.size=[32,32]", *POINTWISE]
    assert "either steps or epochs or minutes" in train(*demo, "minutes=1", "steps=5", status=1)
    assert "above 0" in train(*demo, "minutes=0", status=1)


def test_the_steps_are_the_most_that_fit():
    rng = np.random.default_rng(0)
    for _ in range(100):
        first, later, validation = rng.uniform(0.01, 1, 3)
        fresh, seconds = int(rng.integers(200)), rng.uniform(10, 100)
        spent, steps = validation + SECONDS_TO_FINISH, 0
        while (spent := spent + (max(first, later) if steps < fresh else later)) <= seconds:
            steps += 1
        assert Pace(first, later, fresh, validation).steps_within(seconds, lambda _: 1) == steps


def test_a_changing_machine_ends_on_time_with_the_schedule_of_its_final_length():
    rng, optimizer = np.random.default_rng(0), AdamW(lr=1, schedule="hold", warmup=30)
    for _ in range(40):
        pace = 0.1 * rng.uniform(0.4, 2.5)  # It was measured at 0.1 s a step.
        keeper, rates = TimeBudget(100, 100, 1000, optimizer), []
        while len(rates) < keeper.steps:
            rates.append(optimizer.lr_factor(len(rates), keeper.steps))
            keeper.revise(len(rates), 100 - pace * len(rates), pace)
        assert pace * len(rates) == pytest.approx(100, rel=0.031)
        assert rates == [optimizer.lr_factor(step, len(rates)) for step in range(len(rates))]
        assert rates[-1] < 0.01


def test_a_run_that_moves_its_end_is_the_run_of_that_length(drawn, train, own_module, monkeypatch):
    own_module(
        "slow",
        "import time, types, pytorch_lightning as pl\n"
        "clock = types.SimpleNamespace(skipped=0, perf_counter=time.perf_counter)\n"
        "clock.time = lambda: time.time() + clock.skipped\n"
        "class Slow(pl.Callback):\n"  # The throughput is measured without callbacks.
        "    def on_train_batch_start(self, *_):\n"
        "        clock.skipped += 2\n",
    )
    monkeypatch.setattr(time_budget, "time", importlib.import_module("slow").clock)
    data = [*drawn("blobs", 8, (16, 16)), *POINTWISE, "transforms.size=16", "optimizer.warmup=0"]
    output = train(*data, "+callbacks.slow._target_=slow.Slow", "minutes=1", "name=moved")
    steps = config_of("moved")["steps"]
    assert f"the run now has steps={steps}." in output
    train(*data, f"steps={steps}", "name=fixed")
    torch.testing.assert_close(weights_of("moved"), weights_of("fixed"), rtol=0, atol=0)


def test_a_signal_in_the_throughput_measurement_is_no_success(drawn, train, own_module):
    own_module(
        "signalling",
        "import os, signal, torch\n"
        "class Net(torch.nn.Conv2d):\n"
        "    def forward(self, images):\n"
        "        os.kill(os.getpid(), signal.SIGTERM)\n"
        "        return super().forward(images)\n",
    )
    data = [*drawn("blobs", 8, (16, 16)), *POINTWISE, "model._target_=signalling.Net"]
    assert "Stopped before the first step" in train(*data, "minutes=1", status=130)
