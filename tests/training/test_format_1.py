"""Runs that the first release wrote keep their meaning. See `tests/released`."""

import csv
import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from seglab.checkpoint.format import load_checkpoint

WRITTEN = Path(__file__).parents[1] / "released" / "format1"


@pytest.fixture(autouse=True)
def released(tmp_path):
    shutil.copytree(WRITTEN, tmp_path, dirs_exist_ok=True)


def read(path):
    return json.loads(Path(path).read_text())


def images(folder):
    rows = csv.DictReader(Path(folder, "images.csv").read_text().splitlines())
    return sorted(row["image"] for row in rows)


def command_of(run):
    return shlex.split(read(f"runs/{run}/run.json")["attempts"][0]["command"])[1:]


def trained_here(run):
    """Point the checkpoint at this copy of its data, as if it had been trained on it."""
    content = torch.load(file := f"runs/{run}/checkpoints/best.ckpt", weights_only=True)
    content["config"]["dataset"]["root"] = str(Path("cells").resolve())
    torch.save(content, file)


@pytest.mark.parametrize(
    ("run", "data", "score"),
    [
        ("finished", ["dataset.root=cells"], "miou"),
        ("classifier", ["dataset.root=pets", "trust=true"], "accuracy"),
    ],
)
def test_a_checkpoint_gives_the_same_score_on_the_same_images(seglab_cli, run, data, score):
    outcome = seglab_cli("evaluate", f"checkpoint=runs/{run}", *data, "output=now")
    assert outcome.status == 0, outcome.output
    assert images("now") == images(f"scored/{run}")
    now = read("now/metrics.json")
    assert now[score] == pytest.approx(read(f"runs/{run}/metrics.json")[score])
    assert now["protocol"]["select"] == "best" and "unverified" not in now["protocol"]


def test_a_renamed_copy_is_known_by_the_data_that_is_still_in_place(seglab_cli):
    trained_here("finished")
    for file in list(Path(shutil.copytree("cells", "copy")).glob("*/*.png")):
        file.rename(file.with_name(f"x{file.name}"))
    assert (
        seglab_cli("evaluate", "checkpoint=runs/finished", "dataset.root=copy", "output=now").status
        == 0
    )
    assert [name.replace("/x", "/") for name in images("now")] == images("scored/finished")


def test_data_that_changed_in_place_is_never_passed_off_as_held_out(seglab_cli, album):
    trained_here("finished")
    album.root = Path("cells")
    album.pair("new")
    assert seglab_cli("evaluate", "checkpoint=runs/finished", "output=now").status == 0
    assert set(images("now")) - {"images/new"} == set(images("scored/finished"))
    assert read("now/metrics.json")["protocol"]["unverified"]
    for file in list(Path("cells").glob("*/*.png")):
        file.rename(file.with_name(f"x{file.name}"))
    assert "renamed or removed" in seglab_cli("evaluate", "checkpoint=runs/finished").output


def test_an_unfinished_run_continues_with_its_own_split(seglab_cli):
    outcome = seglab_cli(*command_of("stopped"))
    assert "Continuing from step 3" in outcome.output, outcome.output
    now, then = (
        load_checkpoint(f"runs/{run}/checkpoints/last.ckpt") for run in ("stopped", "unbroken")
    )
    # Another version of torch rounds differently, and Adam amplifies the difference.
    for name in ("net.0.weight", "net.4.weight"):
        torch.testing.assert_close(now.weights[name], then.weights[name], atol=5e-3, rtol=0)
    assert read("runs/stopped/metrics.json")["protocol"]["select"] == "best"
    assert seglab_cli("evaluate", "checkpoint=runs/stopped", "trust=true", "output=now").status == 0
    assert images("now") == images("scored/finished")
    assert "already finished" in seglab_cli(*command_of("stopped")).output


def test_a_finished_run_is_shown_and_other_data_is_refused(seglab_cli):
    output = seglab_cli(*command_of("finished")).output
    assert "already finished" in output and "best.ckpt, from step 6" in output
    shutil.copy("cells/masks/0.png", "cells/masks/1.png")
    assert "other data" in seglab_cli(*command_of("finished")).output


def test_a_sweep_finds_its_jobs_finished_and_writes_its_report_again(seglab_cli):
    before = Path("runs/sweep/report.csv").read_text()
    outcome = seglab_cli(*command_of(next(Path("runs/sweep").glob("seed-0*")).relative_to("runs")))
    assert outcome.status == 0 and outcome.output.count("already finished") == 2, outcome.output
    lines = Path("runs/sweep/report.csv").read_text().splitlines()
    assert all(map(str.startswith, lines, before.splitlines())) and len(lines) == 2


@pytest.mark.parametrize("share", [[], ["dataset.val_fraction=0.4"]])
def test_moved_data_with_a_corrected_mask_keeps_its_held_out_images(seglab_cli, share):
    shutil.copy("cells/masks/0.png", "cells/masks/1.png")
    shutil.move("cells", "moved")
    seglab_cli("evaluate", "checkpoint=runs/finished", "dataset.root=moved", "output=now", *share)
    assert images("now") == images("scored/finished")
