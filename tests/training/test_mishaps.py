"""Overflows, dead workers, full disks and absurd numbers: a run goes on, or says why it stops."""

import errno
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import _utils

FLOAT16 = ["hardware._target_=own_hardware.InFloat16", "optimizer.clip_norm=1", "name=a"]


def callback(name, **options):
    node = {"_target_": f"own_hardware.{name}", **options}
    return [f"+callbacks.mine.{key}={value}" for key, value in node.items()]


def test_an_overflow_in_float16_skips_its_step(train, left):
    output = train(*FLOAT16, *callback("Overflow", batches="[2]"), "optimizer.ema_decay=0.9")
    assert re.findall(r"Step (\d+) overflowed", output) == ["3"]
    last = left("a").checkpoint()
    assert last.resume["optimizer"]["param_groups"][0]["fused"]
    assert last.resume["precision"]["scale"] < 2**16
    for weights in (last.weights, last.resume["trained_weights"]):
        assert all(tensor.isfinite().all() for tensor in weights.values())


def test_a_run_that_began_unfused_continues_in_float16(train, left, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TINY_ACCIDENT", "0:train:3:SIGTERM")
        train(*FLOAT16, status=130)
    saved = torch.load(file := left("a").folder / "checkpoints" / "last.ckpt", weights_only=True)
    for group in saved["resume"]["optimizer"]["param_groups"]:
        group["fused"] = False
    torch.save(saved, file)
    assert "Continuing from step 3" in train(*FLOAT16)


def test_nothing_but_overflows_ends_the_run(train):
    always = str(list(range(30))).replace(" ", "")
    output = train(*FLOAT16, *callback("Overflow", batches=always), "steps=30", status=1)
    assert "The loss became nan at step 21" in output


def test_clipping_in_float16_is_of_the_true_gradients(train, left):
    options = ["steps=1", "optimizer.clip_norm=0.001", "model.width=4"]
    train(*FLOAT16[:1], *options, "name=a")
    moments = left("a").checkpoint().resume["optimizer"]["state"].values()
    norm = torch.cat([state["exp_avg"].flatten() for state in moments]).norm()
    assert norm == pytest.approx(0.1 * 0.001, rel=0.01)


def test_the_loss_is_read_only_when_it_is_logged(train):
    output = train(*callback("Readings"), "steps=12", "logger.every=5", "validate_every=0")
    assert set(re.findall(r"Read at step (\d+)", output)) == {"5", "10", "12"}


@pytest.mark.skipif(sys.platform != "linux", reason="Workers are found as forked children.")
@pytest.mark.parametrize("step", [3, 6], ids=["training", "idle validation"])
def test_a_killed_worker_stops_the_run_once_it_has_saved(train, left, monkeypatch, step):
    monkeypatch.setattr(_utils, "MP_STATUS_CHECK_INTERVAL", 0.2)
    words = [*callback("KillWorker", step=step), "hardware.num_workers=1", "steps=50", "name=a"]
    output = train(*words, status=1)
    assert "A loader worker has died" in output
    assert "The run is saved" in output
    assert "Traceback" not in output
    assert step <= left("a").checkpoint().step < 10


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["batch_size=100000"], "batch_size=100000 is not valid"),
        (["batch_size=60000", "transforms.size=[2048,2048]"], "batch_size=60000 needs over"),
        (["steps=null", "epochs=1e300"], "epochs=1e+300 is not valid"),
        ([f"seed={10**22}"], f"seed={10**22} is not valid"),
    ],
)
def test_an_absurd_number_is_refused_by_name(train, overrides, message):
    output = train(*overrides, status=1)
    assert message in output
    assert "Traceback" not in output


@pytest.mark.skipif(sys.platform != "linux", reason="It needs /dev/full.")
def test_a_full_disk_under_tensorboard_stops_the_run_once_it_has_saved(train, left, monkeypatch):

    real_open = Path.open

    def on_a_full_disk(path, *arguments, **options):
        return real_open(
            Path("/dev/full") if "tfevents" in path.name else path, *arguments, **options
        )

    words = ["logger=tensorboard", "logger.every=2", "cache=off", "name=a"]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", on_a_full_disk)
        output = train(*words, status=1)
    assert "No space left on device.\nStopped and saved at step 3" in output
    assert "Traceback" not in output
    train(*words)
    events = EventAccumulator(str(left("a").folder / "tensorboard")).Reload()
    assert [point.step for point in events.Scalars("train/loss")] == [4, 6, 8]


def test_the_cache_gives_way_to_a_checkpoint(train, left, tmp_path, monkeypatch):
    def under_a_quota(descriptor):
        if len(list(tmp_path.glob("cache/decoded/*/*/*.sample"))) > 8:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(os, "fsync", under_a_quota)
    output = train("name=a", f"cache.dir={tmp_path}/cache", "checkpoint_every=6")
    assert output.count("part of the decoded cache was cleared") == 1
    assert left("a").json()["step"] == 8
