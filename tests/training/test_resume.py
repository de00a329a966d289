"""Runs that are stopped, killed, repeated or built upon."""

import json
import os
import shlex
import shutil
import signal

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

STOPPED = 130


@pytest.mark.parametrize(
    ("accident", "saved", "overrides"),
    [
        ("0:train:3:SIGTERM", 3, []),
        ("0:train:4:SIGINT", 4, ["optimizer=sgd", "loss.frequency_power=-0.5"]),
        ("0:train:5:SIGTERM", 3, ["accumulate=2", "optimizer.ema_decay=0.9"]),
        ("0:val:1:SIGTERM", 4, ["dataset=demo_classification", "model.pooled=true"]),
        ("0:train:8:SIGTERM", 8, []),
    ],
)
def test_a_stopped_run_prints_the_command_that_finishes_it_exactly(
    train, seglab_cli, left, monkeypatch, tmp_path, accident, saved, overrides
):
    handler = signal.getsignal(signal.SIGTERM)
    with monkeypatch.context() as patch:
        patch.setenv("TINY_ACCIDENT", accident)
        output = train(*overrides, status=STOPPED)
    (folder,) = (tmp_path / "outputs").iterdir()
    assert f"saved at step {saved} of 8" in output
    assert not (folder / "metrics.json").exists()
    assert signal.getsignal(signal.SIGTERM) == handler

    assert seglab_cli(*shlex.split(output.splitlines()[-1])[1:]).status == 0
    train(*overrides, "name=unbroken")
    left(folder.name).assert_same_as(left("unbroken"))


def test_a_killed_run_continues_exactly_without_replay(
    train, tiny, launch, waiting, left, tmp_path, monkeypatch
):
    settings = ["name=a", "checkpoint_every=3", "logger=tensorboard", "logger.every=1"]
    command = ["-m", "seglab", *tiny(*settings, "validate_every=5", "hardware.num_workers=2")]
    process = launch(*command, cwd=tmp_path, TINY_ACCIDENT="0:train:5:wait")
    waiting(process)
    assert "Another process is training" in train(*settings, "validate_every=5", status=1)
    process.kill()
    process.wait()

    monkeypatch.setenv("TINY_TRACE", str(tmp_path))
    assert "Continuing from step 3" in train(*settings, "validate_every=5")
    resumed = (tmp_path / "rank0").read_text().split()[1::2]
    (tmp_path / "rank0").unlink()
    train("name=unbroken", "logger.every=1", "validate_every=5")
    assert resumed == (tmp_path / "rank0").read_text().split()[1::2][6:]
    left("a").assert_same_as(left("unbroken"))
    assert [attempt["from_step"] for attempt in left("a").json("run")["attempts"]] == [0, 3]
    board = EventAccumulator(str(left("a").folder / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == list(range(1, 9))


def test_a_signal_to_the_workers_too_still_saves(tiny, launch, waiting, left, tmp_path):
    command = ["-m", "seglab", *tiny("name=a", "hardware.num_workers=2")]
    process = launch(*command, cwd=tmp_path, TINY_ACCIDENT="0:train:3:wait")
    cue = waiting(process)
    os.killpg(process.pid, signal.SIGTERM)
    cue.unlink()
    output = process.communicate(timeout=120)[0]
    assert process.returncode == STOPPED, output
    assert "Traceback" not in output
    assert "Warning" not in output
    assert left("a").checkpoint().step == 3


@pytest.mark.parametrize("recorded", [True, False])
def test_a_resumed_run_keeps_its_way_of_reading_a_large_image(
    train, write_pairs, left, tmp_path, monkeypatch, recorded
):
    """Earlier releases inspected 64 images, which here leaves out the second one."""
    data = [*write_pairs(tmp_path / "data", train=100), "dataset.classes=2"]
    for kind in ("images", "masks"):
        file = sorted((tmp_path / "data" / kind / "train").iterdir())[1]
        Image.open(file).resize((400, 240), Image.NEAREST).save(file)
    limit = "dataset.window_above=5000"
    whole = limit if recorded else "dataset.window_above=null"
    with monkeypatch.context() as patch:
        patch.setenv("TINY_ACCIDENT", "0:train:3:SIGTERM")
        train(*data, whole, "name=a", status=STOPPED)
    record = left("a").json("run")
    if not recorded:
        del record["reads_windows"]
        record["settings"]["dataset.window_above"] = 5000
    (left("a").folder / "run.json").write_text(json.dumps(record))
    assert ("images are large" in train(*data, limit, "name=a")) == recorded
    train(*data, whole, "name=unbroken")
    left("a").assert_same_as(left("unbroken"))


def test_the_clock_saves_by_default(train, left, monkeypatch):
    monkeypatch.setattr("seglab.training.recording.SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setenv("TINY_ACCIDENT", "0:train:3:error")
    with pytest.raises(ArithmeticError):
        train("name=a")
    assert left("a").checkpoint().step == 2


def test_a_checkpoint_without_optimiser_state_is_not_resumed(train, left, monkeypatch):
    monkeypatch.setenv("TINY_ACCIDENT", "0:train:6:SIGTERM")
    train("name=a", status=STOPPED)
    checkpoints = left("a").folder / "checkpoints"
    shutil.copy(checkpoints / "best.ckpt", checkpoints / "last.ckpt")
    assert "holds no optimiser state" in train("name=a", status=1)


def test_a_finished_run_is_reported_and_left_alone(train, left):
    first = train("name=a")
    shutil.rmtree(left("a").folder / "checkpoints")
    results = ("metrics.json", "curves.csv", "config.yaml", "run.json")
    before = [(left("a").folder / name).stat().st_mtime_ns for name in results]
    again = train("name=a", "hardware.num_workers=1", "cache=off", "checkpoint_every=2")
    assert "already finished" in again
    assert again[again.index("┏") :] == first[first.index("┏") :]
    assert [(left("a").folder / name).stat().st_mtime_ns for name in results] == before


def test_other_settings_are_refused_with_the_difference(train, left):
    train("name=a")
    output = train("name=a", "optimizer.lr=0.5", "transforms.train.random_crop=null", status=1)
    assert "optimizer.lr: was 0.02, now 0.5" in output
    assert "transforms.train.random_crop" in output
    assert left("a").checkpoint().config["optimizer"]["lr"] == 0.02


def test_moved_data_is_accepted_and_changed_data_is_not(train, write_pairs, tmp_path):
    settings = [*write_pairs(tmp_path / "old"), "dataset.classes=2", "name=a"]
    train(*settings)
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    assert "already finished" in train(*settings, "dataset.root=new")
    Image.new("L", (40, 24)).save(tmp_path / "new/masks/train/0.png")
    assert "other data" in train(*settings, "dataset.root=new", status=1)
    write_pairs(tmp_path / "new", train=7)
    assert "training images: was 6, now 7" in train(*settings, "dataset.root=new", status=1)


def test_a_name_is_free_again_if_its_run_never_began(train):
    train("name=a", "loss=bce", status=1)
    train("name=a")


def test_other_peoples_files_are_never_overwritten(train, left):
    left("a").folder.mkdir(parents=True)
    (left("a").folder / "config.yaml").write_text("mine")
    assert "not a run that seglab can continue" in train("name=a", status=1)
    assert (left("a").folder / "config.yaml").read_text() == "mine"


def test_each_unnamed_command_is_a_new_run(train, tmp_path):
    train("steps=1")
    train("steps=1")
    train("loss=bce", status=1)
    assert len(list((tmp_path / "outputs").iterdir())) == 2


@pytest.mark.parametrize("signal", ["SIGUSR1", "SIGUSR2"])
def test_a_requeued_slurm_job_finds_its_own_checkpoint(train, monkeypatch, tmp_path, signal):
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    with monkeypatch.context() as patch:
        patch.setenv("TINY_ACCIDENT", f"0:train:3:{signal}")
        train(status=STOPPED)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "Continuing" not in train("seed=1")
    assert "Continuing from step 3" in train()
    assert len(list(tmp_path.glob("outputs/slurm-41-*"))) == 2


def test_each_command_of_a_slurm_job_is_a_new_run(train, monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    (tmp_path / "outputs" / "a").mkdir(parents=True)
    for folder in (tmp_path, tmp_path / "outputs" / "a"):
        (folder / "hpc_ckpt_1.ckpt").write_text("another program's")
    train("steps=1", "name=a")
    for _ in range(2):
        train("steps=1")
    assert len(list(tmp_path.glob("outputs/slurm-41-*/metrics.json"))) == 2


def test_init_from_carries_weights_over_to_other_classes(train, left, write_pairs, tmp_path):
    train("name=a")
    data = [*write_pairs(tmp_path / "data"), "dataset.classes=2"]
    output = train(*data, "name=b", "init_from=outputs/a", "steps=1", "optimizer.lr=1e-9")
    assert "except for net.4" in output
    old, new = left("a").checkpoint().weights, left("b").checkpoint().weights
    torch.testing.assert_close(new["net.0.weight"], old["net.0.weight"])
    assert len(new["net.4.weight"]) == 2
    assert "tensors are in" in train("init_from=outputs/a", "model.width=5", status=1)
