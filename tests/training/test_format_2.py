"""Runs of format 2 keep their scores and held-out images, and unfinished ones continue.

A released seglab wrote these runs. `tests/released/write_format_2.py` says how.
"""

import csv
import json
import lzma
import runpy
import shlex
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from seglab.checkpoint.format import load_checkpoint

RELEASED = Path(__file__).parents[1] / "released"
DATASETS = {"pyramid": "cells", "dinov2": "fields", "classifier": "pets"}
STOPPED_AT = {"pyramid": 45, "dinov2": 45, "classifier": 285}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """The fixtures with their checkpoints decompressed, and the encoders that they were made on."""
    folder = shutil.copytree(RELEASED / "format2", tmp_path_factory.mktemp("released") / "format2")
    for file in list(folder.glob("**/*.xz")):
        file.with_suffix("").write_bytes(lzma.decompress(file.read_bytes()))
        file.unlink()
    with runpy.run_path(str(RELEASED / "write_format_2.py"))["narrow_encoders"]():
        yield folder


@pytest.fixture(autouse=True)
def released(unpacked, tmp_path):
    shutil.copytree(unpacked, tmp_path, dirs_exist_ok=True)


def read(path):
    return json.loads(Path(path).read_text())


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def scored_images(folder):
    return sorted(row["image"] for row in rows(f"{folder}/images.csv"))


def held_out(run):
    return sorted(row["file"] for row in rows(f"{run}/split.csv") if row["split"] == "val")


def command_of(run):
    return shlex.split(read(f"{run}/run.json")["attempts"][0]["command"])[1:]


def weights(run):
    """The run's last weights as one vector."""
    tensors = load_checkpoint(f"{run}/checkpoints/last.ckpt").weights.values()
    return torch.cat([tensor.flatten() for tensor in tensors if tensor.is_floating_point()])


def assert_same_scores(now, then, tolerance):
    now, then = read(f"{now}/metrics.json"), read(f"{then}/metrics.json")
    for key in (then["metric"], "loss"):
        assert now[key] == pytest.approx(then[key], abs=tolerance)
    for key in ("metric", "samples", "groups", "protocol"):
        assert now[key] == then[key]


@pytest.mark.parametrize("run", DATASETS)
def test_a_checkpoint_gives_the_same_score_on_the_same_images(seglab_cli, run):
    data = f"dataset.root={DATASETS[run]}"
    outcome = seglab_cli("evaluate", f"checkpoint=unbroken/{run}", data, "output=now")
    assert outcome.status == 0, outcome.output
    assert scored_images("now") == scored_images(f"scored/{run}")
    assert_same_scores("now", f"scored/{run}", tolerance=1e-3)


def test_renamed_images_stay_held_out(seglab_cli):
    for file in list(Path("cells").glob("*/*.png")):
        file.rename(file.with_name(f"x{file.name}"))
    seglab_cli("evaluate", "checkpoint=unbroken/pyramid", "dataset.root=cells", "output=now")
    names = [name.replace("/x", "/") for name in scored_images("now")]
    assert names == scored_images("scored/pyramid")


@pytest.mark.parametrize("run", DATASETS)
def test_a_stopped_run_ends_like_its_unbroken_twin(seglab_cli, run):
    stopped, unbroken = f"stopped/{run}", f"unbroken/{run}"
    remaining = (weights(stopped) - weights(unbroken)).norm()
    outcome = seglab_cli(*command_of(stopped))
    assert outcome.status == 0, outcome.output
    assert f"Continuing from step {STOPPED_AT[run]}" in outcome.output
    # Other versions of torch and other processors round differently. Another torch may also draw
    # other dropout masks, which only the DINOv2 head uses: torch 2.4 then deviates by 13%.
    same_torch = read(f"{unbroken}/run.json")["attempts"][0]["versions"]["torch"] == version(
        "torch"
    )
    tolerance = 0.02 if same_torch or run != "dinov2" else 0.25
    assert (weights(stopped) - weights(unbroken)).norm() < tolerance * remaining
    assert held_out(stopped) == held_out(unbroken)
    assert_same_scores(stopped, unbroken, tolerance=5e-3)


@pytest.mark.parametrize("run", DATASETS)
def test_a_finished_run_is_not_trained_again(seglab_cli, run):
    outcome = seglab_cli(*command_of(f"unbroken/{run}"))
    assert outcome.status == 0 and "already finished" in outcome.output, outcome.output


def test_other_settings_and_other_data_are_refused(seglab_cli):
    command = command_of("stopped/pyramid")
    assert "other settings" in seglab_cli(*command, "optimizer.lr=0.1").output
    shutil.copy("cells/masks/2.png", "cells/masks/3.png")
    assert "other data" in seglab_cli(*command).output


def test_an_unfinished_sweep_continues_with_the_same_folds_and_settings(seglab_cli):
    """Its first job is finished, the second was stopped, and the third has not started."""
    for file in Path("stopped/sweep").glob("*/config.yaml"):  # A report ranks each root apart.
        file.write_text(file.read_text().replace("/tmp/format2", str(Path.cwd())))
    outcome = seglab_cli(*command_of(next(Path("stopped/sweep").glob("fold-0*"))))
    assert outcome.status == 0, outcome.output
    assert outcome.output.count("already finished") == 1
    jobs, twins = (sorted(Path(folder).glob("sweep/fold-*")) for folder in ("stopped", "unbroken"))
    assert "Continuing from step 2" in (jobs[1] / "train.log").read_text()
    assert [job.name for job in jobs[:2]] == [twin.name for twin in twins[:2]]
    for job, twin in zip(jobs, twins, strict=True):
        assert held_out(job) == held_out(twin)
        now, then = (read(each / "run.json")["settings"] for each in (job, twin))
        assert {key: now[key] for key in then} == then  # Newer releases have more options.
    assert_same_scores(jobs[1], twins[1], tolerance=5e-3)
    assert [row["status"] for row in rows("stopped/sweep/report.csv")] == ["Finished"]


@pytest.mark.parametrize(
    ("run", "added"), [("coco", []), ("yolo", []), ("table", ["dataset.group_column=none"])]
)
def test_a_run_keeps_the_rules_by_which_it_read_its_data(seglab_cli, tmp_path, run, added):
    shutil.copytree(RELEASED / "reader1", tmp_path, dirs_exist_ok=True)
    stopped = f"stopped/{run}"
    outcome = seglab_cli("evaluate", f"checkpoint={stopped}", f"dataset.root={run}", "output=now")
    assert outcome.status == 0, outcome.output
    assert scored_images("now") == scored_images(f"scored/{run}")
    assert_same_scores("now", f"scored/{run}", tolerance=1e-3)
    assert "other settings" in seglab_cli(*command_of(stopped), "dataset.transparent=white").output
    outcome = seglab_cli(*command_of(stopped), *added)
    assert outcome.status == 0 and "Continuing from step 2" in outcome.output, outcome.output
    assert_same_scores(stopped, f"unbroken/{run}", tolerance=1e-3)
