import csv
import json

import numpy as np
import pytest
import yaml
from PIL import Image
from scipy import stats

import seglab
from seglab.sweeps.jobs import JobRecord


def write_run(folder, name, score, seed=0, resolution="whole", **config):
    run = folder / name
    run.mkdir(parents=True)
    settings = {"name": name, "seed": seed, "steps": 10, **config}
    (run / "config.yaml").write_text(yaml.safe_dump(settings))
    if score is not None:
        metrics = {"miou": score, "samples": 5, "split": "val", "per_class": {"a": score}}
        metrics["protocol"] = {"resolution": resolution}
        (run / "metrics.json").write_text(json.dumps(metrics))


def test_a_row_is_one_setting_with_its_mean_and_spread(tmp_path):
    for number, (lr, seed, score) in enumerate(
        [(1, 0, 0.5), (1, 1, 0.7), (2, 0, 0.9), (2, 1, 0.9)]
    ):
        write_run(tmp_path, f"run{number}", score, seed, optimizer={"lr": lr, "decay": 0})
    report = seglab.report(tmp_path)
    assert report.keys == ["optimizer.lr"]
    best, other = report.rankings[0].settings
    assert (best.label, best.mean, best.std) == ("optimizer.lr=2", 0.9, 0)
    assert (other.mean, other.std) == pytest.approx((0.6, 0.02**0.5))


def test_the_verdict_on_seed_noise_agrees_with_a_t_test(tmp_path):
    rng = np.random.default_rng(0)
    verdicts = []
    for trial in range(20):
        scores = [rng.normal(mean, 0.01, rng.integers(2, 5)) for mean in (0.70, 0.72)]
        for lr, column in enumerate(scores):
            for seed, score in enumerate(column):
                write_run(tmp_path / str(trial), f"{lr}-{seed}", float(score), seed, lr=lr)
        verdict = seglab.report(tmp_path / str(trial)).rankings[0].verdict()
        verdicts.append("within seed noise" in verdict)
        assert verdicts[-1] == (stats.ttest_ind(*scores).pvalue > 0.05)
    assert set(verdicts) == {True, False}


def test_repeats_of_one_seed_say_nothing_about_noise(tmp_path):
    for name, lr, score in [("a", 1, 0.5), ("b", 1, 0.5), ("c", 2, 0.6), ("d", 2, 0.6)]:
        write_run(tmp_path, name, score, lr=lr)
    assert "One seed cannot tell" in seglab.report(tmp_path).rankings[0].verdict()


def test_protocols_are_ranked_apart_and_unfinished_runs_are_listed(seglab_cli, tmp_path):
    write_run(tmp_path / "runs", "whole", 0.5, size=1)
    write_run(tmp_path / "runs", "halved", 0.9, resolution="half", size=2)
    write_run(tmp_path / "runs", "stopped", None, size=3)
    output = seglab_cli("report", "runs").output
    assert "different protocols" in output
    assert "resolution: half" in output
    assert "Best" not in output
    assert "Not finished: stopped" in output


def test_a_job_that_trains_nothing_is_not_called_unfinished(seglab_cli, tmp_path):
    JobRecord(scoreless=True).write(tmp_path / "runs" / "lowered")
    assert "Passed with no score: lowered" in seglab_cli("report", "runs").output


def test_names_stay_text_in_the_table_the_csv_and_the_plot(seglab_cli, tmp_path):
    notes = ["=1+1", "[bold]x[/red]", r"$\bad{$"]
    for number, note in enumerate(notes):
        write_run(tmp_path / "runs", f"run{number}", 0.9 - number / 10, note=note)
    outcome = seglab_cli("report", "runs")
    assert all(note in outcome.output for note in notes)
    with (tmp_path / "runs" / "report.csv").open(encoding="utf-8-sig") as file:
        assert [row["note"] for row in csv.DictReader(file)] == ["'=1+1", *notes[1:]]
    assert Image.open(tmp_path / "runs" / "report.png").width == 960


def test_a_folder_without_runs_is_refused(seglab_cli):
    outcome = seglab_cli("report", ".")
    assert outcome.status == 1
    assert "holds no runs" in outcome.output


def test_runs_that_held_out_other_samples_are_ranked_apart(tmp_path):
    for seed in (0, 1):
        write_run(tmp_path, f"run{seed}", 0.5, dataset={"split_seed": seed})
    assert len(seglab.report(tmp_path).rankings) == 2


@pytest.mark.parametrize(("held_out", "tables"), [("aa", 1), ("ab", 2)])
def test_runs_with_equal_options_are_compared_only_on_the_same_images(tmp_path, held_out, tables):
    for seed, name in enumerate(held_out):
        write_run(tmp_path, f"run{seed}", 0.5, seed)
        rows = [f"{file},{'val' if file == name else 'train'},group{seed}" for file in "abc"]
        (tmp_path / f"run{seed}/split.csv").write_text("\n".join(["file,split,group", *rows]))
    assert len(seglab.report(tmp_path).rankings) == tables


def test_runs_on_changed_training_files_are_ranked_apart(tmp_path):
    for lr, fingerprint in enumerate("aab"):
        write_run(tmp_path, f"run{lr}", 0.5, lr=lr)
        record = {"data": {"fingerprint": fingerprint, "val fingerprint": "same"}}
        (tmp_path / f"run{lr}/run.json").write_text(json.dumps(record))
    assert [len(ranking.settings) for ranking in seglab.report(tmp_path).rankings] == [2, 1]


def test_the_verdict_on_folds_agrees_with_a_paired_t_test(tmp_path):
    rng, verdicts = np.random.default_rng(0), []
    for trial in range(20):
        hardness = rng.normal(0.7, 0.05, 4)
        scores = [hardness + rng.normal(lead, 0.01, 4) for lead in (0, 0.02)]
        for lr, column in enumerate(scores):
            for fold, score in enumerate(column):
                folder, dataset = tmp_path / str(trial), {"folds": 4, "fold": fold}
                write_run(folder, f"{lr}-{fold}", float(score), lr=lr, dataset=dataset)
                data = {"training images": 15, "validation images": 5}
                (folder / f"{lr}-{fold}/run.json").write_text(json.dumps({"data": data}))
        verdict = seglab.report(tmp_path / str(trial)).rankings[0].verdict()
        verdicts.append("within the noise between folds" in verdict)
        assert verdicts[-1] == (stats.ttest_rel(*scores).pvalue > 0.05)
    assert set(verdicts) == {True, False}
