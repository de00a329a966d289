import copy
import csv
import json
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy import stats

import seglab
from seglab.core.errors import DataError
from seglab.sweeps.jobs import Job, JobRecord
from seglab.sweeps.ranking import rank
from seglab.sweeps.tables import latex_table


def write_run(folder, name, score, seed=0, resolution="whole", **config):
    run = folder / name
    run.mkdir(parents=True)
    settings = {"name": name, "seed": seed, "steps": 10, **config}
    (run / "config.yaml").write_text(yaml.safe_dump(settings))
    if score is not None:
        metrics = {"miou": score, "samples": 5, "split": "val", "per_class": {"a": score}}
        metrics["protocol"] = {"resolution": resolution}
        (run / "metrics.json").write_text(json.dumps(metrics))
    return run


def write_job(folder, overrides, score, seed=0, config=None, **record):
    """Write one job of a sweep, after those that the folder already has."""
    number = len(list(folder.glob("*/job.json")))
    run = write_run(folder, f"job{99 - number}", score, seed, **config or {})
    JobRecord({**overrides, "seed": str(seed)}, number=number, **record).write(run)
    return run


def write_grid(folder, key, scores, **more):
    for value, score in scores.items():
        for seed in (0, 1):
            write_job(folder, {key: str(value), **more}, score + seed / 100, seed)


def said(report):
    return " ".join(repr(report).split())


def ranking_of(scores):
    """Rank a (settings, seeds) array of scores, whose first row is the baseline."""
    jobs, blank = [], Job(Path("none"))
    for (lr, seed), score in np.ndenumerate(scores):
        jobs.append(job := copy.copy(blank))
        job.record, job.settings, job.seed = JobRecord(baseline=not lr), {"lr": lr}, seed
        job.metrics, job.score = {"metric": "miou"}, float(score)
    return rank(jobs, ["lr"])[0]


def labels(ticks):
    return [tick.get_text() for tick in ticks]


def test_a_row_is_one_setting_with_its_mean_and_spread(tmp_path):
    for number, (lr, seed, score) in enumerate(
        [(1, 0, 0.5), (1, 1, 0.7), (2, 0, 0.9), (2, 1, 0.9)]
    ):
        write_run(tmp_path, f"run{number}", score, seed, optimizer={"lr": lr, "decay": 0})
    report = seglab.report(tmp_path)
    assert report.keys == ["optimizer.lr"]
    best, other = report.table
    assert (best["optimizer.lr"], best["mean"], best["std"], best["rank"]) == ("2", 0.9, 0, 1)
    assert (other["mean"], other["std"], other["class/a"]) == pytest.approx((0.6, 0.02**0.5, 0.6))
    assert report.best == ["optimizer.lr=2"]


def test_the_verdict_on_seed_noise_agrees_with_a_t_test(tmp_path):
    rng = np.random.default_rng(0)
    verdicts = []
    for trial in range(10):
        scores = [rng.normal(mean, 0.01, rng.integers(2, 5)) for mean in (0.70, 0.72)]
        for lr, column in enumerate(scores):
            for seed, score in enumerate(column):
                write_run(tmp_path / str(trial), f"{lr}-{seed}", float(score), seed, lr=lr)
        verdict = said(seglab.report(tmp_path / str(trial)))
        verdicts.append("within seed noise" in verdict)
        assert verdicts[-1] == (stats.ttest_ind(*scores).pvalue > 0.05)
    assert set(verdicts) == {True, False}


def test_repeats_of_one_seed_say_nothing_about_noise(tmp_path):
    for name, lr, score in [("a", 1, 0.5), ("b", 1, 0.5), ("c", 2, 0.6), ("d", 2, 0.6)]:
        write_run(tmp_path, name, score, lr=lr)
    assert "One seed cannot tell" in said(seglab.report(tmp_path))


def test_protocols_are_ranked_apart_and_unfinished_runs_are_listed(seglab_cli, tmp_path):
    write_run(tmp_path / "runs", "whole", 0.5, size=1)
    write_run(tmp_path / "runs", "halved", 0.9, resolution="resized ground truth", size=2)
    write_run(tmp_path / "runs", "stopped", None, size=3)
    output = seglab_cli("report", "runs").output
    assert "different ground truth" in output
    assert "resolution: resized" in output
    assert "Best" not in output and "2 90.00" in " ".join(output.split())
    assert "Not finished: stopped" in output
    report = seglab.report(tmp_path / "runs")
    assert len({axes.get_xlim() for axes in report.plot().axes}) == 1
    with pytest.raises(DataError, match="no one setting is best"):
        assert report.best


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
    assert (tmp_path / "runs" / "report.png").read_bytes().startswith(b"\x89PNG")
    assert b"/FontFile2" in (tmp_path / "runs" / "report.pdf").read_bytes()
    latex = (tmp_path / "runs" / "report.tex").read_text()
    assert r"\$\texttt{\char92}bad\{\$ &" in latex and "{[}bold{]}x" in latex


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
    for trial in range(10):
        hardness = rng.normal(0.7, 0.05, 4)
        scores = [hardness + rng.normal(lead, 0.01, 4) for lead in (0, 0.02)]
        for lr, column in enumerate(scores):
            for fold, score in enumerate(column):
                folder, dataset = tmp_path / str(trial), {"folds": 4, "fold": fold}
                write_run(folder, f"{lr}-{fold}", float(score), lr=lr, dataset=dataset)
                data = {"training images": 15, "validation images": 5}
                (folder / f"{lr}-{fold}/run.json").write_text(json.dumps({"data": data}))
        verdict = said(seglab.report(tmp_path / str(trial)))
        verdicts.append("within the noise between folds" in verdict)
        assert verdicts[-1] == (stats.ttest_rel(*scores).pvalue > 0.05)
    assert set(verdicts) == {True, False}


@pytest.mark.parametrize(
    ("settings", "seeds", "seed_effect"), [(12, 2, 0.03), (3, 2, 0), (6, 3, 0)]
)
def test_all_intervals_cover_the_true_differences_19_times_in_20(settings, seeds, seed_effect):
    rng, covered = np.random.default_rng(0), []
    truth = rng.normal(0.6, 0.05, settings)
    for _ in range(300):
        noise = rng.normal(0, seed_effect, seeds) + rng.normal(0, 0.01, (settings, seeds))
        gains = ranking_of(truth[:, None] + noise).gains
        errors = {row: gains[row].value - truth[int(row.values["lr"])] + truth[0] for row in gains}
        assert len(errors) == settings - 1
        covered.append(all(abs(error) <= gains[row].margin for row, error in errors.items()))
    assert 0.925 <= np.mean(covered) <= 0.99


def test_with_many_shared_seeds_the_interval_is_that_of_a_paired_t_test():
    rng = np.random.default_rng(0)
    scores = rng.normal(0.6, 0.05, 6) + rng.normal(0, 0.01, (2, 6))
    ((value, margin),) = ranking_of(scores).gains.values()
    expected = stats.ttest_rel(scores[1], scores[0]).confidence_interval()
    assert (value - margin, value + margin) == pytest.approx(tuple(expected))


def test_one_seed_gives_a_difference_but_no_interval(tmp_path):
    write_job(tmp_path, {"lr": "1"}, 0.5, seconds=30)
    write_job(tmp_path, {"lr": "2"}, 0.7, seconds=90)
    report = seglab.report(tmp_path)
    best = report.table[0]
    assert best["difference"] == pytest.approx(0.2)
    assert (best["difference_low"], best["difference_high"], best["seconds"]) == (None, None, 90)
    assert "+20.00 1:30" in said(report) and "interval" not in said(report)


@pytest.mark.parametrize(
    ("values", "baseline"), [(["b", "default", "a"], "default"), ([7, 9, 5], "7")]
)
def test_the_baseline_has_the_value_default_or_else_the_first(tmp_path, values, baseline):
    for score, value in enumerate(values):
        write_job(tmp_path, {"size": str(value)}, score / 10, config={"size": value})
    report = seglab.report(tmp_path)
    assert [row["size"] for row in report.table if row["baseline"]] == [baseline]
    assert f"Baseline: size={baseline}." in said(report)


def test_seeds_that_a_later_launch_adds_join_the_baselines_row(tmp_path):
    write_job(tmp_path, {"lr": "2"}, 0.7)
    write_job(tmp_path, {"lr": "1"}, 0.5, baseline=True)
    write_job(tmp_path, {"lr": "1"}, 0.6, seed=1)
    rows = [(row["seeds"], row["baseline"]) for row in seglab.report(tmp_path).table]
    assert rows == [(1, False), (2, True)]


def test_runs_on_the_same_ground_truth_share_a_table_that_shows_their_networks(tmp_path):
    for tiling, size, encoder in [("off", "whole images", "vit"), ("on", "64x128 input", "resnet")]:
        model = {"_target_": "seglab.parts.Pyramid", "encoder": encoder}
        config = {"resolution": f"full-size ground truth, {size}", "model": model}
        write_job(tmp_path, {"tiling": tiling}, 0.5, config=config)
    report = seglab.report(tmp_path)
    assert len(report.rankings) == 1
    assert "Network 1 is Pyramid encoder=vit. Network 2 is Pyramid encoder=resnet." in said(report)


def test_a_time_budget_reports_the_gain_on_fresh_seeds_and_ranks_no_stopped_job(tmp_path):
    write_job(tmp_path, {"lr": "1"}, 0.5, baseline=True, pauses=[(4, 0.2)])
    write_job(tmp_path, {"lr": "2"}, 0.8, pauses=[(4, 0.3)])
    write_job(tmp_path, {"lr": "3"}, None, pauses=[(4, 0.9)])
    for seed, scores in [(1, (0.50, 0.53)), (2, (0.52, 0.51))]:
        for lr, score in zip("12", scores, strict=True):
            write_job(tmp_path, {"lr": lr}, score, seed, baseline=lr == "1", confirmation=True)
    write_job(tmp_path, {"lr": "1"}, 0.9, seed=3, baseline=True, confirmation=True)  # No pair.
    report = seglab.report(tmp_path)
    assert [(row["lr"], row["rank"], row["status"]) for row in report.table] == [
        *[("2", 1, "Finished"), ("1", 2, "Finished"), ("3", None, "Stopped at step 4")],
        *[("2", None, "Fresh seeds"), ("1", None, "Fresh seeds")],
    ]
    assert report.table[0]["mean"] == 0.8 and report.best == ["lr=2"]
    assert "it differs from the baseline by +1.00 points, which is within" in said(report)
    scores, _, early = report.plot().axes
    assert labels(scores.texts) == [" stopped at step 4"]
    np.testing.assert_allclose(early.lines[0].get_xydata(), [[1, 20], [2, 30], [3, 90]])


def test_a_time_budget_over_two_keys_has_a_heat_map_of_its_first_cut(tmp_path):
    write_job(tmp_path, {}, 0.5, baseline=True, pauses=[(4, 0.2)])
    for magnitude, ops, score in [(15, 1, None), (15, 2, None), (5, 1, 0.9), (5, 2, None)]:
        pauses = [(4, (magnitude + ops) / 100), *[(7, 0.8)] * (magnitude == 5)]
        write_job(tmp_path, {"magnitude": str(magnitude), "ops": str(ops)}, score, pauses=pauses)
    (image,) = (image for axes in seglab.report(tmp_path).plot().axes for image in axes.images)
    np.testing.assert_allclose(image.get_array(), [[6, 16], [7, 17]])


def test_heat_maps_of_one_metric_share_their_colours(tmp_path):
    for number, (width, magnitude, ops) in enumerate(np.ndindex(2, 2, 2)):
        config = {"dataset": {"line_width": width}, "magnitude": magnitude, "ops": ops}
        write_run(tmp_path, f"run{number}", number / 10, **config)
    first, second = (image for axes in seglab.report(tmp_path).plot().axes for image in axes.images)
    assert first.get_clim() == second.get_clim()


def test_a_winner_that_fresh_seeds_refute_gives_way_to_the_baseline(tmp_path):
    for seed, scores in enumerate([(0.5, 0.8), (0.600, 0.550), (0.601, 0.551)]):
        for lr, score in zip("12", scores, strict=True):
            words = [f"lr={lr}", "steps=137", f"seed={seed}"]
            roles = {"baseline": lr == "1", "confirmation": seed > 0}
            write_job(tmp_path, {"lr": lr}, score, seed, words=words, **roles)
    report = seglab.report(tmp_path)
    assert report.best == ["lr=1", "steps=137"]
    assert "Best: lr=1. On fresh seeds, lr=2 differs from the baseline by -5.00" in said(report)


@pytest.mark.parametrize(("option", "tables"), [("line_width", 2), ("channels", 1)])
def test_a_dataset_option_splits_the_table_unless_it_keeps_the_labels(tmp_path, option, tables):
    for value in (1, 3):
        write_run(tmp_path, f"run{value}", 0.5, dataset={option: value})
    assert len(seglab.report(tmp_path).rankings) == tables


def test_an_ablation_names_what_each_row_drops(tmp_path):
    shared = {"transforms.train.blur": "{}"}
    write_job(tmp_path, shared, 0.5, baseline=True)
    for name, score in [("flip", 0.6), ("blur", 0.4)]:
        write_job(tmp_path, shared | {f"transforms.train.{name}": "null"}, score)
    report = seglab.report(tmp_path)
    assert "transforms.train.flip=null" in report.best
    rows = labels(report.plot().axes[0].get_yticklabels())
    assert rows == ["without flip", "whole pipeline (baseline)", "without blur"]


def test_long_names_fit_80_columns_and_the_winner_stays_one_line(tmp_path):
    for score, value in enumerate(["[1,2]", "x" * 70]):
        overrides = {f"transforms.train.a_long_name.option_{n}": value for n in range(4)}
        words = [f"+{key}={value}" for key in overrides]
        write_job(tmp_path, overrides, score / 10, words=["dataset=demo", *words, "seed=0"])
    report = seglab.report(tmp_path)
    *lines, winner = repr(report).splitlines()
    assert max(map(len, lines)) <= 80 and "…" not in repr(report) and "+10.00" in repr(report)
    assert shlex.split(winner) == report.best == ["dataset=demo", *words]


def test_a_numeric_key_is_a_curve_in_order(tmp_path):
    write_grid(tmp_path, "magnitude", {15: 0.7, "inf": 0.1, 5: 0.6, "null": 0.2, 25: 0.5})
    (axes,) = (figure := seglab.report(tmp_path).plot()).axes
    assert labels(axes.get_xticklabels()) == ["null", "5", "15", "25", "inf"]
    np.testing.assert_allclose(axes.lines[0].get_xydata(), [[1, 60.5], [2, 70.5], [3, 50.5]])
    assert "standard deviation over 2 runs" in figure.subfigs[0].get_supxlabel()


@pytest.mark.parametrize(
    ("values", "positions", "scale"),
    [
        ([25, 3, 9], [3, 9, 25], "linear"),
        ([0.1, 0.001, 0.01], [0.001, 0.01, 0.1], "log"),
        ([0.1, 0, 0.01], [0, 1, 2], "linear"),
    ],
)
def test_a_curve_has_the_scale_that_spreads_its_values(tmp_path, values, positions, scale):
    write_grid(tmp_path, "lr", dict.fromkeys(values, 0.5))
    (axes,) = seglab.report(tmp_path).plot().axes
    assert (list(axes.lines[0].get_xdata()), axes.get_xscale()) == (positions, scale)


def test_two_keys_are_a_heat_map_without_the_added_baseline(tmp_path):
    write_job(tmp_path, {"transforms": "default"}, 0.9, baseline=True)
    write_grid(tmp_path, "magnitude", {15: 0.1, 5: 0.2, 25: 0.3}, ops="2", transforms="randaug")
    write_grid(tmp_path, "magnitude", {15: 0.4, 5: 0.5, 25: 0.6}, ops="1", transforms="randaug")
    axes = seglab.report(tmp_path).plot().axes[0]
    assert labels(axes.get_xticklabels() + axes.get_yticklabels()) == ["5", "15", "25", "1", "2"]
    np.testing.assert_allclose(axes.images[0].get_array() - 0.5, [[50, 40, 60], [20, 10, 30]])


def test_learning_curves_are_averaged_over_seeds_where_they_exist(tmp_path):
    runs = [write_job(tmp_path, {}, 0.5, seed) for seed in (0, 1)]
    assert seglab.report(tmp_path).plot_curves() is None
    for seed, run in enumerate(runs):
        (run / "curves.csv").write_text(f"step,loss,miou\n5,1,0.{seed}\n8,,0.5\n9,,0.")
    (line, *_) = seglab.report(tmp_path).plot_curves().axes[0].lines
    np.testing.assert_allclose(line.get_xydata(), [[5, 5], [8, 50]])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="It needs LaTeX.")
def test_the_latex_table_compiles_whatever_the_values(tmp_path):
    write_grid(tmp_path, "a_b", {"[x]": 0.1, "*": 0.2, r"\input{x}#%&~^": 0.3, "é" * 90: 0.4})
    table = latex_table(seglab.report(tmp_path).rankings[0])
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "a.tex").write_text(rf"{start}{table}\end{{document}}", encoding="utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, check=True, input=b"")
    assert (tmp_path / "a.pdf").exists()
