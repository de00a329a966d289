"""Ranks a sweep's settings by score, and compares each one with the baseline."""

from __future__ import annotations

import copy
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from seglab.core.formatting import counted
from seglab.metrics.scores import TITLES, labelled_pixels
from seglab.sweeps.jobs import Job, grouped

CONFIDENCE = 0.95
SAME_GROUND_TRUTH = frozenset(
    {"root", "download", "train", "test", "train_samples", "val_fraction", "fold", "keep_copies"}
    | {"channels", "exact_channels", "channel_files", "input_mode", "pixel_range", "pixel_type"}
    | {"scale_offset", "transparent", "max_pixels", "window_above", "skip_unreadable"}
)
"""The keys of `dataset` that keep the ground truth, or whose effect on it is recorded anyway."""
PREDICTION_PROTOCOL = ("windows", "tta", "stopped_at_step", "trained_on")
"""The keys of a run's `protocol` that describe its predictions, and not the ground truth."""


class Setting:
    """One row of a report: the runs that differ only in their seed and fold."""

    def __init__(self, jobs: Sequence[Job], keys: Sequence[str], network: str) -> None:
        # Runs with the same seed and fold count once, because they do not measure seed noise.
        self.runs = runs = list({(job.seed, job.fold): job for job in jobs}.values())
        self.values, self.network = {key: runs[0].value(key) for key in keys}, network
        # A row and its repeat on fresh seeds have the same identity.
        self.identity = (*self.values.values(), network)
        self.typed = {key for job in jobs for key in job.record.overrides if key in keys}
        self.is_marked_baseline = any(job.record.baseline for job in jobs)
        self.is_fresh, self.stopped_at = runs[0].record.confirmation, runs[0].stopped_at

        self.scores = [job.record.pauses[-1][1] if job.stopped_at else job.score for job in runs]
        self.mean: float = statistics.fmean(self.scores)
        self.std: float | None = statistics.stdev(self.scores) if runs[1:] else None
        self.seconds = _known_mean(job.record.seconds for job in runs)
        by_run = [job.metrics.get("per_class", {}) for job in runs]
        self.per_class = {name: _known_mean(run.get(name) for run in by_run) for name in by_run[0]}

        # The mean is biased unless every seed has every fold, and no val image was trained on.
        seeds, by_fold = {job.seed for job in runs}, {job.fold: job.protocol for job in runs}
        self.complete = not self.stopped_at and len(runs) == len(seeds) * (runs[0].folds or 1)
        self.trained_on = sum(protocol.get("trained_on", 0) for protocol in by_fold.values())

    @property
    def caveat(self) -> str:
        """Why this row's score is not an ordinary one, such as "folds missing". Usually empty."""
        if self.stopped_at:
            return f"stopped at step {self.stopped_at:,}"
        if not self.complete:
            return "folds missing"
        return f"trained on {self.trained_on:,} of these" if self.trained_on else ""


class Difference(NamedTuple):
    """The difference between two mean scores, and half the width of its confidence interval."""

    value: float
    margin: float | None
    """None if there are too few runs to measure the noise."""


def differences(
    rows: Sequence[Setting], reference: Setting, pooled: Sequence[Setting]
) -> dict[Setting, Difference]:
    """Subtract the reference from each row, with t-intervals that hold together (Bonferroni).

    Runs are few, so the noise is measured over all the `pooled` rows. The effect that a fold, and
    perhaps a seed, has on all of them is not noise (a randomised block design).
    """
    blocks, by_seed = defaultdict(list), pairs_seeds(pooled)
    for row in pooled:
        for job, score in zip(row.runs, row.scores, strict=True):
            blocks[job.fold, job.seed if by_seed else None].append(score - row.mean)
    degrees = sum(len(row.runs) - 1 for row in pooled) - (len(blocks) - 1)
    squares = sum(len(block) * float(np.var(block)) for block in blocks.values())

    def margin(row: Setting) -> float:
        error = math.sqrt(squares / degrees * (1 / len(row.runs) + 1 / len(reference.runs)))
        return error * float(stdtrit(degrees, 1 - (1 - CONFIDENCE) / 2 / len(rows)))

    return {
        row: Difference(row.mean - reference.mean, margin(row) if degrees > 0 else None)
        for row in rows
    }


def pairs_seeds(rows: Sequence[Setting]) -> bool:
    """Whether all rows have the same seeds, and pairing them leaves four degrees of freedom."""
    seeds = {frozenset(job.seed for job in row.runs) for row in rows}
    if len(seeds) != 1 or len(seeds.pop()) == 1:
        return False
    return (len(rows) - 1) * (len(rows[0].runs) - 1) >= 4


class Ranking:
    """The settings that were scored on the same ground truth, and their gains over the baseline.

    `settings` has the best first, and last those that a time budget stopped. `fresh` is empty, or
    has the best setting other than the baseline and then the baseline, both on fresh seeds.
    """

    def __init__(self, title: str, rows: Sequence[Setting]) -> None:
        self.settings = settings = [row for row in rows if not row.is_fresh] or list(rows)
        best, job = settings[0], settings[0].runs[0]
        self.title, self.keys, self.folds = title, list(best.values), job.folds
        self.score_key: str = job.metrics.get("metric", "")
        self.metric = TITLES.get(self.score_key, self.score_key)
        self.baseline = baseline = min(settings, key=_baseline_order)
        self.compared = [x for x in settings if x.complete and x.trained_on == best.trained_on]
        others = [row for row in self.compared if row is not baseline]
        is_compared = baseline in self.compared
        self.gains = differences(others, baseline, self.compared) if is_compared else {}

        fresh = {row.identity: row for row in rows if row.is_fresh and row.complete}
        rival = next((row for row in others if row.identity in fresh), None)
        self.fresh: list[Setting] = []
        self.winner = best
        if rival and baseline.identity in fresh:
            self.fresh = _on_shared_seeds(fresh[rival.identity], fresh[baseline.identity])
            self.gains |= differences(self.fresh[:1], self.fresh[1], self.fresh)
            gain, margin = self.gains[self.fresh[0]]
            if margin is not None and abs(gain) > margin:  # Fresh seeds overrule the ranking.
                self.winner = rival if gain > 0 else baseline
        self.rows = settings + self.fresh

        # In a grid, each row but an added baseline sets every swept key. An ablation is no grid.
        self.swept = set().union(*(row.typed for row in settings))
        grid = [row for row in settings if row.typed == self.swept]
        self.grid = grid if {*grid, baseline} == {*settings} else []

    def at_first_cut(self) -> Ranking:
        """Rank the settings by their scores when a time budget first compared them all."""
        jobs = [copy.copy(job) for row in self.settings for job in row.runs if job.record.pauses]
        for job in jobs:
            _, job.score = job.record.pauses[0]
            job.metrics, job.stopped_at = {"metric": self.score_key}, 0
        title = f"{self.metric} at the first cut, perhaps on only a part of val"
        return Ranking(title, _settings(jobs, self.keys))


def _on_shared_seeds(*rows: Setting) -> list[Setting]:
    """Leave out a seed that only one row had time for, as its luck would count as a gain."""
    shared = set.intersection(*({job.seed for job in row.runs} for row in rows))
    kept = {row: [job for job in row.runs if job.seed in shared] or row.runs for row in rows}
    return [Setting(jobs, list(row.values), row.network) for row, jobs in kept.items()]


def _baseline_order(row: Setting) -> tuple[Any, ...]:
    """Prefer the row that the sweep marked, then `default` values, then the first one listed."""
    defaults = sum(value in ("default", "auto") for value in row.values.values())
    first = min((job.record.number, job.folder) for job in row.runs)
    return not row.is_marked_baseline, -defaults, first


def rank(jobs: Sequence[Job], keys: Sequence[str]) -> list[Ranking]:
    """Rank a sweep's settings by mean score. `keys` are the config keys that vary.

    Jobs that were scored on different ground truth go into separate rankings.
    """
    finished = [job for job in jobs if job.score is not None]
    # With equal options, a different fingerprint means that the files changed between the jobs.
    alike = grouped(finished, lambda job: job.section("dataset") | {"fold": None})
    changed = any(len({job.data.get("fingerprint") for job in each}) > 1 for each in alike)
    known = [
        {name.partition(".")[0] for job in release for name in job.section("dataset")}
        for release in grouped(jobs, lambda job: job.formats)
    ]  # An option that only some of seglab's releases have does not tell two jobs apart.
    ignored = SAME_GROUND_TRUTH | (set.union(*known) - set.intersection(*known))

    def ground_truth(job: Job) -> dict[str, Any]:
        return _protocol(job, keys, changed) | _val_data(job, ignored)

    groups, rankings = grouped(finished, ground_truth), []
    truths = [ground_truth(group[0]) for group in groups]
    for group, truth in zip(groups, truths, strict=True):
        val_data = _val_data(group[0], ignored)
        stopped = [job for job in jobs if job.stopped_at and _val_data(job, ignored) == val_data]
        rankings.append(Ranking(_title(group[0], truth, truths), _settings(group + stopped, keys)))
    return rankings


def _protocol(job: Job, keys: Sequence[str], with_files: bool) -> dict[str, Any]:
    """Return how a job was scored. Scores are comparable if this and `_val_data` are equal."""
    protocol = {
        "score": job.metrics["metric"],
        "split": job.metrics.get("split"),
        "images": job.metrics.get("samples"),
        "classes": list(job.metrics.get("per_class", ())),
        "files": job.data.get("fingerprint") if with_files else None,
        **{key: x for key, x in job.protocol.items() if key not in (*PREDICTION_PROTOCOL, *keys)},
    }
    # The input's size changes the ground truth only if that is resized or cropped with it.
    if not any(word in protocol.get("resolution", "") for word in ("resized", "crop")):
        protocol["resolution"] = "full size"
    if job.folds:  # Each fold has its own counts, and together the folds cover all the images.
        parts = ("training images", "validation images", "copies left out")
        protocol |= {"images": sum(job.data.get(part, 0) for part in parts), "skipped_files": None}
    return protocol


def _val_data(job: Job, ignored: Collection[str]) -> dict[str, Any]:
    """Return what identifies a job's val images and labels, even if it has not finished."""
    options = {
        f"dataset.{name}": value
        for name, value in job.section("dataset").items()
        if name.partition(".")[0] not in ignored and value is not None and value is not False
    }
    root, files = job.settings.get("dataset.root"), job.data.get("val fingerprint")
    return {"data": root, **options, "val files": files, "held-out images": job.held_out()}


def _title(job: Job, truth: dict[str, Any], truths: Sequence[dict[str, Any]]) -> str:
    """Return a heading such as "mIoU on 100 val images", with what sets this ground truth apart."""
    images = counted(truth["images"] or 0, "image" if job.folds else f"{truth['split']} image")
    title = f"{TITLES.get(truth['score'], truth['score'])} on {images}"
    title += f" in {job.folds} folds" if job.folds else ""
    if share := job.metrics.get("labelled_share"):
        title += f", on only {labelled_pixels(share)}"
    for key, value in truth.items():
        if any(other.get(key) != value for other in truths):
            title += f"; {key}: {len(value) if key == 'classes' else value}"
    return title


def _settings(jobs: Sequence[Job], keys: Sequence[str]) -> list[Setting]:
    """Group the jobs into rows, and sort the rows from the best to the least comparable."""
    options = defaultdict(set)
    for job in jobs:
        for name, value in job.section("model").items():
            options[name].add(repr(value))

    def network(job: Job) -> str:
        """Describe a job's network by its class, the names of its parts and what else varies."""
        model = job.section("model")
        kind = str(model.pop("_target_", "")).rpartition(".")[2]
        shown = [name for name, x in model.items() if isinstance(x, str) or len(options[name]) > 1]
        return " ".join([kind, *(f"{name}={job.value(f'model.{name}')}" for name in shown)])

    def identity(job: Job) -> list[Any]:
        return [*map(job.value, keys), network(job), job.record.confirmation, job.stopped_at]

    def order(row: Setting) -> tuple[float, ...]:
        return -(row.stopped_at or math.inf), not row.complete, row.trained_on, -row.mean

    rows = (Setting(group, keys, network(group[0])) for group in grouped(jobs, identity))
    return sorted(rows, key=order)


def _known_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
