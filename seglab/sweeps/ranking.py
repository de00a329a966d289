"""Rank the settings of a sweep, and test whether the best one's lead exceeds seed noise."""

from __future__ import annotations

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scipy import stats

from seglab.sweeps.jobs import FOLD, Job

CONFIDENCE = 0.95
GROUND_TRUTH_KEYS = frozenset(
    {"images", "masks", "val", "label_map", "ignore_classes", "zero_is_unlabelled"}
    | {"split_seed", "group", "folds", "skip_copies"}
)
"""The keys of `dataset` that can change the ground truth without changing the number of images."""
COUNTS = ("skipped_files", "trained_on")


@dataclass(frozen=True)
class Setting:
    """One combination of the varied keys, with its run for each seed and fold."""

    values: dict[str, str]
    runs: tuple[Job, ...]

    @property
    def scores(self) -> tuple[float, ...]:
        return tuple(job.score or 0.0 for job in self.runs)

    @property
    def complete(self) -> bool:
        """Whether every seed has all its folds. A mean over only some folds is biased."""
        seeds = {job.repeat[0] for job in self.runs}
        return len(self.runs) == len(seeds) * (self.runs[0].folds or 1)

    @property
    def trained_on(self) -> int:
        """How many validation images were also training images, summed over one seed's folds."""
        counts = {job.repeat[1]: (job.metrics or {}).get("protocol", {}) for job in self.runs}
        return sum(protocol.get("trained_on", 0) for protocol in counts.values())

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.values.items()) or "all runs"

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def std(self) -> float | None:
        """The sample standard deviation; None for a single run."""
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None


@dataclass(frozen=True)
class Ranking:
    """Settings that were scored in the same way on the same images, best first."""

    metric: str
    protocol: dict[str, Any]
    settings: tuple[Setting, ...]

    @property
    def best(self) -> Setting:
        return self.settings[0]

    @property
    def metric_title(self) -> str:
        return {"miou": "mIoU", "map": "mAP"}.get(self.metric, self.metric)

    @property
    def folds(self) -> int | None:
        return self.best.runs[0].folds

    @property
    def noise(self) -> float | None:
        """The smallest lead of the best setting over the second that is statistically significant.

        This is a two-sided t-test with the variance pooled over all settings, since each has few
        runs. The mean effect of each fold is subtracted first. None if there is only one setting,
        or if no setting has two runs.
        """
        rows = [row for row in self.settings if row.complete]
        by_fold = defaultdict(list)
        for row in rows:
            for job, score in zip(row.runs, row.scores, strict=True):
                by_fold[job.repeat[1]].append(score - row.mean)
        degrees = sum(len(row.runs) - 1 for row in rows) - (len(by_fold) - 1)
        if degrees <= 0 or len(rows) < 2:
            return None
        squares = sum(len(each) * statistics.pvariance(each) for each in by_fold.values())
        error = math.sqrt(squares / degrees * sum(1 / len(row.runs) for row in rows[:2]))
        return float(stats.t.ppf((1 + CONFIDENCE) / 2, degrees)) * error

    def verdict(self) -> str:
        """Return a sentence that names the best setting, and says if its lead is significant."""
        if len(self.settings) < 2:
            return "There is one setting, so nothing to rank."
        if not self.settings[1].complete:
            return "Some folds are missing, so the settings cannot be compared yet."
        if self.best.trained_on != self.settings[1].trained_on:
            return "A score on training images cannot be compared with a held-out one."
        lead = self.best.mean - self.settings[1].mean
        claim = f"Best: {self.best.label}, ahead by {100 * lead:.2f} points"
        if self.noise is None:
            return f"{claim}. One seed cannot tell that from seed noise: add seed=0,1,2."
        relation = "within" if lead <= self.noise else "more than"
        noise = "the noise between folds" if self.folds else "seed noise"
        return f"{claim}, which is {relation} {noise} ({100 * self.noise:.2f} points)."


def rank(jobs: Sequence[Job], keys: Sequence[str]) -> list[Ranking]:
    """Return a ranking for each evaluation protocol, since only equal protocols are comparable."""
    versions: dict[str, set[str | None]] = defaultdict(set)
    for job in jobs:
        versions[_data_options(job)].add(job.data.get("fingerprint"))
    # With equal options, a different fingerprint means that the files changed between the jobs.
    changed = any(len(each) > 1 for each in versions.values())
    by_protocol: dict[str, list[Job]] = {}
    for job in jobs:
        protocol = _protocol(job) | ({"files": job.data.get("fingerprint")} if changed else {})
        by_protocol.setdefault(json.dumps(protocol), []).append(job)
    return [
        Ranking(group[0].metric, json.loads(protocol), _settings(group, keys))
        for protocol, group in by_protocol.items()
    ]


def _data_options(job: Job) -> str:
    options = {k: v for k, v in job.settings.items() if k.startswith("dataset.") and k != FOLD}
    return json.dumps(options, sort_keys=True, default=str)


def _protocol(job: Job) -> dict[str, Any]:
    metrics = job.metrics or {}
    protocol = {
        "score": job.metric,
        "data": job.settings.get("dataset.root"),
        **{key: value for key, value in job.settings.items() if _affects_ground_truth(key, value)},
        "split": metrics.get("split"),
        "images": metrics.get("samples"),
        "val files": job.data.get("val fingerprint"),
        "classes": list(metrics.get("per_class", ())),
        **metrics.get("protocol", {}),
    }
    protocol.pop("stopped_at_step", None)
    if job.folds:  # Each fold has its own counts, and together they cover all the images.
        protocol["images"] = job.data["training images"] + job.data["validation images"]
        protocol = {key: value for key, value in protocol.items() if key not in COUNTS}
    return dict(sorted(protocol.items()))


def _affects_ground_truth(key: str, value: Any) -> bool:
    group, _, rest = key.partition(".")
    return group == "dataset" and rest.partition(".")[0] in GROUND_TRUTH_KEYS and value is not None


def _settings(jobs: Sequence[Job], keys: Sequence[str]) -> tuple[Setting, ...]:
    # Runs with the same seed and fold count once, because they say nothing about seed noise.
    runs: dict[tuple[str, ...], dict[Any, Job]] = {}
    for job in jobs:
        runs.setdefault(tuple(map(job.value, keys)), {})[job.repeat] = job
    settings = [
        Setting(dict(zip(keys, values, strict=True)), tuple(repeats.values()))
        for values, repeats in runs.items()
    ]
    return tuple(sorted(settings, key=lambda row: (not row.complete, row.trained_on, -row.mean)))
