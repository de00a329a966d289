"""Sweeps that are killed in the middle of a job, and jobs that a sweep pauses."""

import json

import pytest

import seglab
from seglab.api.training import train_config
from seglab.config.compose import compose
from seglab.core.command import CommandContext, Pause


@pytest.fixture
def kill(tiny, launch, waiting, tmp_path):
    """Start a sweep as a process, and kill it when a job first reaches this step."""

    def run(step, *overrides):
        cue = {"TINY_ACCIDENT": f"0:train:{step}:wait"}
        waiting(process := launch("-m", "seglab", *tiny(*overrides), cwd=tmp_path, **cue))
        process.kill()
        process.wait()

    return run


def finished(sweep):
    return {path.parent: path.stat().st_mtime_ns for path in sweep.glob("*/metrics.json")}


def test_a_killed_sweep_skips_resumes_and_starts_jobs(kill, train, left, tmp_path):
    command, sweep = ["-m", "steps=2,7,8", "name=s"], tmp_path / "outputs" / "s"
    kill(6, *command)
    before = finished(sweep)
    assert len(before) == 1

    assert "(already finished)" in train(*command)
    assert before.items() <= finished(sweep).items()
    attempts = [left(job).json("run")["attempts"] for job in sorted(sweep.glob("steps-*"))]
    assert [[each["from_step"] for each in job] for job in attempts] == [[0], [0, 4], [0]]


def test_a_killed_timed_sweep_stops_the_loser_and_confirms_the_winner(kill, train, left, tmp_path):
    """The saved plan is edited to be out of time, so that no cut depends on the machine's speed."""
    command = ["-m", "steps=18", "optimizer.lr=1e-6,0.05", "sweep.minutes=10", "name=s"]
    command += ["validate_every=10"]
    sweep = tmp_path / "outputs" / "s"
    kill(16, *command)
    saved = left("s").json("budget")
    assert saved["progress"]["spent"] > 0
    saved["progress"] |= {"spent": 600, "stop": 0.7}
    (sweep / "budget.json").write_text(json.dumps(saved))

    assert "baseline seed=2: mIoU" in train(*command)
    jobs = {job: left(job).json("job") for job in sweep.glob("*-*/")}
    searched = [job for job, record in jobs.items() if not record["confirmation"]]
    assert [[step for step, _ in jobs[job]["pauses"]] for job in searched] == [[13]] * 3
    (stopped,) = set(searched) - set(finished(sweep))
    (winner,) = (job for job in searched if job != stopped and not jobs[job]["baseline"])
    assert left(stopped).checkpoint().step == 13
    assert jobs[winner]["pauses"] > jobs[stopped]["pauses"]
    fresh = [record["overrides"] for record in jobs.values() if record["confirmation"]]
    rates = (None, jobs[winner]["overrides"]["optimizer.lr"])
    assert len(fresh) == 4
    assert {(x["seed"], x.get("optimizer.lr")) for x in fresh} == {
        (seed, rate) for seed in "12" for rate in rates
    }

    train(*jobs[winner]["words"], "name=alone")
    left(winner).assert_same_as(left("alone"))
    assert {"experiment=tiny", "steps=18"} < set(seglab.report(sweep).best)

    before = finished(sweep)
    train(*command)
    assert finished(sweep) == before
    assert "holds a sweep of other jobs" in train(*command, "seed=5", status=1)


def test_a_pause_scores_only_a_part_of_the_val_split(tiny, tmp_path):
    _, _, folder, *words = tiny("dataset.val_samples=9", f"output_dir={tmp_path}")
    context = CommandContext(sweep=tmp_path, pause=Pause(step=0.25, images=3))
    result = train_config(compose(*words, config_dir=folder), context)
    assert [result.metrics[key] for key in ("step", "samples", "val_images")] == [2, 3, 9]
    assert not (result.folder / "metrics.json").exists()
