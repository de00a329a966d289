import json
import re
import sys

import pytest
import torch
import yaml
from hydra.types import RunMode
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

import seglab
from seglab.config.compose import compose_in, hydra_session
from seglab.sweeps.planning import Plan

IN_PROCESS = "hardware.num_workers=0"
AUTOTUNED = [
    "auto=True",
    "dataset.train_samples=8",
    "dataset.val_samples=2",
    "dataset.size=[32,64]",
]
POLICY, CROP = "transforms.train.randaug", "transforms.train.random_crop.max_class_share=0.75"


def finished(sweep):
    return {path.parent.name: path.stat().st_mtime_ns for path in sweep.glob("*/metrics.json")}


def setting(job, *keys):
    node = yaml.safe_load((job / "config.yaml").read_text())
    for key in keys:
        node = node[key]
    return node


def test_a_repeat_with_more_values_and_keys_runs_only_the_new_jobs(seglab_cli, tiny, tmp_path):
    command = ["train", "-m", *tiny, IN_PROCESS, "name=grid"]
    sweep = tmp_path / "outputs" / "grid"
    assert seglab_cli(*command, "optimizer.lr=0.001,0.01").status == 0
    first = finished(sweep)
    assert sorted(re.sub(r"-\w{8}$", "", name) for name in first) == ["lr-0.001", "lr-0.01"]

    outcome = seglab_cli(*command, "optimizer.lr=0.001,0.01", "seed=0,1")
    assert outcome.status == 0
    assert len(finished(sweep)) == 4
    assert first.items() <= finished(sweep).items()
    assert outcome.output.endswith(seglab_cli("report", "outputs/grid").output)
    assert "seed noise" in outcome.output


def test_a_failed_job_spares_the_others_and_shows_in_the_status(seglab_cli, tiny, tmp_path):
    (tmp_path / "lost.ckpt").write_text("damaged")
    outcome = seglab_cli("train", "-m", *tiny, IN_PROCESS, "name=s", "init_from=lost.ckpt,null")
    assert outcome.status == 1
    assert len(finished(tmp_path / "outputs" / "s")) == 1
    assert re.search(r"Failed: init_from-lost.ckpt-\w+: .*lost.ckpt", outcome.output)
    assert "Traceback" not in outcome.output
    assert seglab_cli("train", "-m", *tiny, IN_PROCESS, "name=s", "init_from=null").status == 0


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        (["batch_size=2,0"], "batch_size=0 is not valid"),
        (["model=unet,timm"], "No job was started"),
        (["dataset=demo,camvid"], "dataset.root is not set"),
        (["hardware=gpu", "hardware.devices=64", "seed=0,1"], "needs 64 GPU"),
        (["seed=range(250)", "dataset=demo,demo_classification", "loss=ssce,dice"], "needs masks"),
        (["hardware=cpu", "hardware.devices=2", "batch_size=2,5"], "batch_size=5"),
        (["name=a,b"], "cannot be swept"),
        (["seed=0,1", "hardware.nodes=2"], "submitit_slurm"),
        (["seed=0,1", "hydra/launcher=submitit_slurm", "hardware.nodes=2"], "launcher.nodes=2"),
        (["seed=range(1000000000)"], "at most 10,000 jobs"),
        (["optimizer.lr=interval(0.1,1)"], "hydra/sweeper=optuna"),
        (["sweep=10", "batch_size=2,4"], "Set sweep.KEY=VALUE"),
        (["sweep.minutes=0", "batch_size=2,4"], "should be a number above 0"),
        (["sweep.minutes=5", "seed=0,1"], "needs settings to compare"),
        (["sweep.minutes=5", "steps=2,4"], "steps cannot be swept"),
        (["sweep.minutes=5", "batch_size=2,4", "hydra/launcher=submitit_local"], "in a queue"),
        (["sweep.minutes=5", "batch_size=2,4", "hydra/sweeper=optuna"], "all jobs in advance"),
    ],
)
def test_a_sweep_that_cannot_work_starts_no_job(seglab_cli, tmp_path, overrides, advice):
    outcome = seglab_cli("train", "-m", *overrides)
    assert outcome.status == 1
    assert advice in outcome.output
    assert not list(tmp_path.iterdir())


def test_job_folders_stay_short_and_inside_the_sweep(seglab_cli, tmp_path):
    values = f"'../../a b;$(c)','{'x' * 200}1','{'x' * 200}2'"
    seglab_cli("train", "-m", "dataset=cityscapes", "name=s", f"dataset.root={values}")
    names = [path.parent.name for path in (tmp_path / "outputs" / "s").glob("*/job.json")]
    assert len(names) == 3
    assert all(re.fullmatch(r"[A-Za-z0-9][\w.-]{,70}", name) for name in names)


def test_options_that_differ_only_in_their_root_are_jobs_of_their_own(seglab_cli, tmp_path):
    (tmp_path / "own/dataset").mkdir(parents=True)
    for name in "ab":
        option = f"defaults: [cityscapes, _self_]\nroot: {name}\n"
        (tmp_path / "own/dataset" / f"{name}.yaml").write_text(option)
    jobs = []
    for values in ("a", "a,b", "b"):
        seglab_cli("train", "-m", "-cd", "own", f"dataset={values}", "name=s")
        paths = (tmp_path / "outputs/s").glob("*/job.json")
        jobs.append({p.parent: json.loads(p.read_text())["overrides"]["dataset"] for p in paths})
    assert sorted(jobs[1].values()) == ["a", "b"]
    assert jobs[0].items() <= jobs[1].items() == jobs[2].items()


@pytest.mark.slow
def test_a_later_job_on_two_processes_trains_with_its_own_config(seglab_cli, tiny, tmp_path):
    (tmp_path / "own/experiment").mkdir(parents=True)
    for devices, kernel_size in ((1, 1), (2, 3)):
        option = {"hardware": {"devices": devices}, "model": {"kernel_size": kernel_size}}
        text = "# @package _global_\n" + yaml.safe_dump(option)
        (tmp_path / f"own/experiment/on{devices}.yaml").write_text(text)
    small = [*(item for item in tiny if "kernel_size" not in item), "+model.padding=same"]
    sweep = ["-m", "-cd", "own", "experiment=on1,on2", "hardware=cpu", "name=wide"]
    outcome = seglab_cli("train", *sweep, *small, IN_PROCESS)
    assert outcome.status == 0, outcome.output
    jobs = sorted(path.parent for path in (tmp_path / "outputs").rglob("metrics.json"))
    assert [setting(job, "hardware", "devices") for job in jobs] == [1, 2]
    for job, kernel_size in zip(jobs, (1, 3), strict=True):
        saved = torch.load(job / "checkpoints" / "last.ckpt", weights_only=True)
        assert saved["weights"]["net.weight"].shape[-1] == kernel_size


@pytest.fixture
def run_example(seglab_cli, tiny, repository, tmp_path):
    """Run a launcher's example of two jobs, and check that both finish."""

    def run(launcher):
        example = ["-cd", repository / "examples" / "sweeps", f"experiment={launcher}"]
        outcome = seglab_cli("train", *example, *tiny, "hardware.num_workers=1", "name=s")
        assert outcome.status == 0, outcome.output
        assert len(finished(tmp_path / "outputs" / "s")) == 2
        assert "Warning" not in outcome.output

    return run


@pytest.mark.slow
def test_the_submitit_example_runs(run_example):
    run_example("submitit")


@pytest.mark.slow
def test_the_joblib_example_runs_and_a_job_that_dies_ends_in_a_message(
    run_example, seglab_cli, tiny, tmp_path, monkeypatch
):
    """The second sweep reuses the worker processes of the first, and its failure ends them."""
    (tmp_path / "fatal.py").write_text(
        "import os, torch\nclass Net(torch.nn.Module):\n    def __init__(self):\n"
        "        os._exit(9)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    run_example("joblib")

    model = ["model=custom", "model._target_=fatal.Net"]
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    small = [item for item in tiny if "model" not in item]
    outcome = seglab_cli("train", "-m", *small, *model, *launcher, IN_PROCESS, "name=dies")
    assert outcome.status == 1
    assert "Not finished: job-" in outcome.output
    assert "To continue: seglab train -m" in outcome.output
    assert "Traceback" not in outcome.output


def test_optuna_maximises_and_a_repeat_finds_its_trials(seglab_cli, tiny, repository, tmp_path):
    example = ["-cd", repository / "examples" / "sweeps", "experiment=optuna"]
    command = ["train", *example, *tiny, IN_PROCESS, "hydra.sweeper.n_trials=2", "name=s"]
    sweep = tmp_path / "outputs" / "s"
    assert seglab_cli(*command).status == 0
    first = finished(sweep)
    scores = [json.loads((sweep / job / "metrics.json").read_text())["miou"] for job in first]
    results = yaml.safe_load((sweep / "optimization_results.yaml").read_text())
    assert len(set(scores)) == 2
    assert results["best_value"] == max(scores)
    assert seglab_cli(*command).status == 0
    assert finished(sweep) == first


def test_optuna_goes_on_after_a_failed_trial(seglab_cli, tmp_path):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=1"]
    space = "optimizer.lr=interval(0.01,0.1)"
    outcome = seglab_cli("train", "-m", "dataset=cityscapes", "dataset.root=gone", *search, space)
    assert outcome.status == 1
    assert outcome.output.count("Failed: lr-") == 3


@pytest.mark.parametrize("dataset", ["demo", "demo_classification"])
def test_the_policies_sweep_on_both_tasks(seglab_cli, tiny, tmp_path, dataset):
    classifier = [*(item for item in tiny if "model" not in item), "model.name=test_resnet"]
    small = tiny if dataset == "demo" else classifier
    policies = "transforms=randaug,autoaug,trivialaug,augmix"
    outcome = seglab_cli(
        "train", "-m", f"dataset={dataset}", *small, IN_PROCESS, policies, "name=p"
    )
    assert outcome.status == 0, outcome.output
    table = (tmp_path / "outputs" / "p" / "report.csv").read_text().splitlines()
    assert table[0].startswith('"transforms","metric"')
    assert len(table) == 5


def records(sweep):
    return {job: json.loads((job / "job.json").read_text()) for job in sweep.glob("[!.]*/")}


def test_an_ablation_from_python_prints_a_line_a_job_and_returns_the_report(tiny, tmp_path, capfd):
    words = [*tiny, IN_PROCESS, f"output_dir={tmp_path}", "name=s", "sweep.ablate=true"]
    report = seglab.sweep(*words, "auto=true")
    jobs = records(tmp_path / "s")
    (baseline,) = (job for job, record in jobs.items() if record["baseline"])
    whole = {name for name, x in setting(baseline, "transforms", "train").items() if x}
    kept = [{name for name, x in setting(job, "transforms", "train").items() if x} for job in jobs]
    assert sorted(len(whole - names) for names in kept) == [0] + [1] * (len(jobs) - 1)
    assert len(set(map(frozenset, kept))) == len(jobs) > 2
    assert report.folder == tmp_path / "s"
    assert (tmp_path / "s" / "report.csv").exists()

    output = capfd.readouterr().out.partition("Sweeping in")[2]
    _, settings, *lines = re.sub("Warning: .*\n", "", output).splitlines()
    assert settings.startswith("Automatic settings: ")
    assert len(lines) == len(jobs)
    assert re.fullmatch(rf"1/{len(jobs)} baseline: mIoU [\d.]+% \(\d+ s\)", lines[0])
    assert all(re.fullmatch(r"\d/\d transforms.train.\w+=null: .*", line) for line in lines[1:])
    assert all("Step 2/2: val mIoU" in (job / "train.log").read_text() for job in jobs)


def test_the_options_of_a_sweep_need_a_sweep(seglab_cli):
    assert "add -m" in seglab_cli("train", "sweep.minutes=5").output
    assert "sweep=5 is not valid" in seglab_cli("train", "sweep=5").output


@pytest.mark.parametrize(
    ("swept", "baseline", "settings"),
    [
        (["transforms=none,default", "seed=0,1"], ["transforms=default"], 2),
        (["transforms=none,randaug"], ["transforms=default"], 3),
        (["transforms=randaug", "optimizer.lr=0.1,0.2"], ["transforms=randaug"], 3),
        (["tiling=on,off"], ["tiling=off"], 2),
        (["transforms=randaug,scale_crop"], ["transforms=scale_crop"], 2),
        ([*AUTOTUNED, "tiling=on,off"], [*AUTOTUNED, "tiling=off"], 2),
        ([*AUTOTUNED, "optimizer=adamw,sgd"], AUTOTUNED, 3),
        (
            ["transforms=randaug", f"{POLICY}.magnitude=3,9", f"{POLICY}.num_ops=1", CROP],
            ["transforms=default", CROP],
            3,
        ),
    ],
)
def test_a_timed_sweep_starts_with_the_run_that_has_no_swept_override(swept, baseline, settings):
    with hydra_session() as hydra:
        config = compose_in(hydra, "train", [*swept, "sweep.minutes=5"], RunMode.MULTIRUN)
        plan = Plan(hydra, "train", config)
    assert plan.baseline == plan.settings[0] == baseline
    assert len(plan.settings) == settings


def test_a_notebook_shows_a_bar_of_the_jobs_and_removes_it(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it.
    InteractiveShell.instance()
    with capture_output() as shown:
        seglab.sweep(*tiny, IN_PROCESS, f"output_dir={tmp_path}", "seed=0,1")
    InteractiveShell.clear_instance()
    bars = [output.data["text/html"] for output in shown.outputs if "Jobs" in str(output.data)]
    assert bars[-1] == '<progress value="1" max="2"></progress> Jobs: 1/2'
    assert shown.outputs[-1].data == {"text/plain": ""}
