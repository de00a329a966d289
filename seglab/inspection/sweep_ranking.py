"""Ranking the settings of a sweep, and judging the lead against the noise between seeds."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scipy import stats

from seglab.inspection.sweep_jobs import Job

CONFIDENCE = 0.95
TRUTH_KEYS = frozenset(
    {"images", "masks", "val", "split_seed", "label_map", "ignore_classes", "zero_is_unlabelled"}
)
"""The keys of `dataset` that can change what is scored, and leave the counts as they are."""


@dataclass(frozen=True)
class Setting:
    """One combination of the varied keys, with its score from each seed."""

    values: dict[str, str]
    scores: tuple[float, ...]

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.values.items()) or "all runs"

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def spread(self) -> float | None:
        """The sample standard deviation; None for a single seed."""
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
        return "mIoU" if self.metric == "miou" else self.metric

    @property
    def noise(self) -> float | None:
        """The largest lead over the runner-up that seeds alone would plausibly give.

        This is a two-sided t-test with the variance pooled over all settings, since each has few
        seeds. None if there is nothing to compare, or no setting has two seeds.
        """
        freedom = sum(len(setting.scores) - 1 for setting in self.settings)
        if freedom == 0 or len(self.settings) < 2:
            return None
        squares = sum((score - row.mean) ** 2 for row in self.settings for score in row.scores)
        error = math.sqrt(squares / freedom * sum(1 / len(s.scores) for s in self.settings[:2]))
        return float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom)) * error

    def verdict(self) -> str:
        """One sentence on the best setting, and on whether to believe its lead."""
        if len(self.settings) < 2:
            return "There is one setting, so nothing to rank."
        lead = self.best.mean - self.settings[1].mean
        claim = f"Best: {self.best.label}, ahead by {100 * lead:.2f} points"
        if self.noise is None:
            return f"{claim}. One seed cannot tell that from seed noise: add seed=0,1,2."
        relation = "within" if lead <= self.noise else "more than"
        return f"{claim}, which is {relation} seed noise ({100 * self.noise:.2f} points)."


def rank(jobs: Sequence[Job], keys: Sequence[str]) -> list[Ranking]:
    """One ranking for each protocol among the finished jobs."""
    by_protocol: dict[str, list[Job]] = {}
    for job in jobs:
        by_protocol.setdefault(json.dumps(_protocol(job), sort_keys=True), []).append(job)
    return [
        Ranking(group[0].metric, _protocol(group[0]), _settings(group, keys))
        for group in by_protocol.values()
    ]


def _protocol(job: Job) -> dict[str, Any]:
    metrics = job.metrics or {}
    return {
        "score": job.metric,
        "data": job.settings.get("dataset.root"),
        **{key: value for key, value in job.settings.items() if _decides_truth(key, value)},
        "split": metrics.get("split"),
        "images": metrics.get("samples"),
        "classes": list(metrics.get("per_class", ())),
        **metrics.get("protocol", {}),
    }


def _decides_truth(key: str, value: Any) -> bool:
    group, _, rest = key.partition(".")
    return group == "dataset" and rest.partition(".")[0] in TRUTH_KEYS and value is not None


def _settings(jobs: Sequence[Job], keys: Sequence[str]) -> tuple[Setting, ...]:
    # Keyed by seed: a repeat of one seed gives the same score, and says nothing about noise.
    scores: dict[tuple[str, ...], dict[Any, float]] = {}
    for job in jobs:
        assert job.score is not None
        scores.setdefault(tuple(map(job.value, keys)), {})[job.seed] = job.score
    settings = [
        Setting(dict(zip(keys, values, strict=True)), tuple(by_seed.values()))
        for values, by_seed in scores.items()
    ]
    return tuple(sorted(settings, key=lambda setting: -setting.mean))
