"""Ranks a sweep's settings by score, and compares each one with the baseline."""

from __future__ import annotations

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from scipy.special import stdtrit

from seglab.checkpoint.run_folder import RunFolder
from seglab.core.formatting import counted
from seglab.metrics.scores import TITLES, labelled_pixels
from seglab.sweeps.jobs import FOLD, SEED, Job
from seglab.training.settings import result_settings

CONFIDENCE = 0.95
FEWEST_PAIRED_DEGREES = 4
"""Pairing by seed costs degrees of freedom. With fewer left than this, it costs too many."""
SAME_GROUND_TRUTH = frozenset(
    {"root", "download", "train", "test", "train_samples", "val_fraction", "fold", "keep_copies"}
    | {"channels", "exact_channels", "channel_files", "input_mode", "pixel_range", "pixel_type"}
    | {"scale_offset", "transparent", "max_pixels", "window_above", "skip_unreadable"}
)
"""The keys of `dataset` that keep the ground truth, or whose effect on it is recorded anyway."""
PREDICTION_PROTOCOL = ("windows", "tta", "stopped_at_step", "trained_on")
"""The keys of a run's `protocol` that describe its predictions, and not the ground truth."""


class Difference(NamedTuple):
    """The difference between two mean scores, and half the width of its confidence interval."""

    value: float
    margin: float | None
    """None if there are too few runs to measure the noise."""


@dataclass(frozen=True, eq=False)
class Setting:
    """One row of a report: its swept values, its network, and its run for each seed and fold."""

    values: dict[str, str]
    network: str
    runs: tuple[Job, ...]
    typed: dict[str, str]
    """Those of `values` that the sweep set, as they were typed. The others are defaults."""
    marked: bool
    """Whether the sweep named this row as its baseline."""
    stopped: int | None
    """The step at which the sweep's time budget stopped these runs, if it did so early."""

    @cached_property
    def scores(self) -> list[float]:
        """The validation score of each run."""
        return [job.stopped[1] if job.stopped else job.score or 0.0 for job in self.runs]

    @cached_property
    def mean(self) -> float:
        """The mean validation score over the seeds and folds."""
        return statistics.fmean(self.scores)

    @property
    def std(self) -> float | None:
        """The sample standard deviation of the runs' scores, or None for a single run."""
        return statistics.stdev(self.scores) if len(self.runs) > 1 else None

    @property
    def seconds(self) -> float | None:
        """The mean duration of a run, or None if the runs did not record it."""
        return _known_mean(job.record.seconds for job in self.runs)

    @property
    def per_class(self) -> dict[str, float | None]:
        """The mean score of each class, or None for a class that no run scored."""
        scores = [job.metrics.get("per_class", {}) for job in self.runs]
        return {name: _known_mean(run.get(name) for run in scores) for name in scores[0]}

    @property
    def identity(self) -> Hashable:
        """What a row and its repeat on fresh seeds have in common."""
        return *self.values.values(), self.network

    @property
    def is_fresh(self) -> bool:
        """Whether a time budget ran this setting again, on fresh seeds, after the ranking."""
        return self.runs[0].record.confirmation

    @property
    def complete(self) -> bool:
        """Whether the runs finished, with every fold of every seed. If not, the mean is biased."""
        seeds = {job.settings.get(SEED) for job in self.runs}
        return not self.stopped and len(self.runs) == len(seeds) * (self.runs[0].folds or 1)

    @property
    def trained_on(self) -> int:
        """How many val images were also trained on, summed over the folds of one seed."""
        by_fold = {job.settings.get(FOLD): job.metrics.get("protocol", {}) for job in self.runs}
        return sum(protocol.get("trained_on", 0) for protocol in by_fold.values())

    @property
    def caveat(self) -> str:
        """Why this row's score is not an ordinary one, such as "folds missing". Usually empty."""
        if self.stopped:
            return f"stopped at step {self.stopped:,}"
        if not self.complete:
            return "folds missing"
        return f"trained on {self.trained_on:,} of these" if self.trained_on else ""


@dataclass(frozen=True)
class Ranking:
    """The settings of a sweep that were scored on the same ground truth, best first."""

    protocol: dict[str, Any]
    title: str
    """A heading, such as "mIoU on 100 val images", and how other rankings differ from this one."""
    settings: tuple[Setting, ...]
    """The ranked settings, followed by those that a time budget stopped early."""
    fresh: tuple[Setting, ...] = ()

    @property
    def metric(self) -> str:
        """The display name of the metric that is ranked by, such as "mIoU"."""
        return TITLES.get(self.protocol["score"], self.protocol["score"])

    @property
    def folds(self) -> int | None:
        """The number of cross-validation folds, or None without cross-validation."""
        return self.protocol.get("dataset.folds")

    @property
    def keys(self) -> list[str]:
        """The config keys whose values differ between the rows of the report."""
        return list(self.settings[0].values)

    @cached_property
    def baseline(self) -> Setting:
        """The row that the others are compared with.

        It is the one that the sweep marked. Otherwise it is the row with the most default values,
        and among those the one that was listed first.
        """
        defaults = _default_settings(self.settings[0].runs[0].folder.parent)

        def order(row: Setting) -> tuple[Any, ...]:
            changed = sum(not _has_default(row.runs[0], key, defaults) for key in self.keys)
            return not row.marked, changed, min(map(_launch_order, row.runs))

        return min(self.settings, key=order)

    @cached_property
    def compared(self) -> list[Setting]:
        """The rows whose scores can be compared with the best one's, best first."""
        trained_on = self.settings[0].trained_on
        return [row for row in self.settings if row.complete and row.trained_on == trained_on]

    @cached_property
    def differences(self) -> dict[Setting, Difference]:
        """Each row's gain over the baseline. The intervals hold together (Bonferroni)."""
        others = [row for row in self.compared if row is not self.baseline]
        if self.baseline not in self.compared:
            return {}
        return {row: self.difference(row, self.baseline, len(others)) for row in others}

    @cached_property
    def confirmation(self) -> Ranking | None:
        """The best row other than the baseline, and then the baseline, both on fresh seeds."""
        fresh = {row.identity: row for row in self.fresh if row.complete}
        baseline = fresh.pop(self.baseline.identity, None)
        rival = next((fresh[row.identity] for row in self.settings if row.identity in fresh), None)
        return replace(self, settings=(rival, baseline), fresh=()) if rival and baseline else None

    @property
    def winner(self) -> Setting:
        """The best row, unless the runs on fresh seeds tell the other of their two to be better."""
        if fresh := self.confirmation:
            gain, margin = fresh.difference(fresh.settings[0], fresh.settings[1])
            if margin is not None and abs(gain) > margin:
                better = fresh.settings[gain < 0]
                return next(row for row in self.settings if row.identity == better.identity)
        return self.settings[0]

    @property
    def at_first_cut(self) -> Ranking | None:
        """All the rows, ranked as a time budget first compared them. None if it stopped none."""
        if not any(row.stopped for row in self.settings):
            return None
        early = [
            replace(job, metrics={}, record=replace(job.record, pauses=job.record.pauses[:1]))
            for row in self.settings
            for job in row.runs
            if job.record.pauses
        ]
        rows = tuple(replace(row, stopped=None) for row in _settings(early, self.keys))
        return Ranking(self.protocol, f"{self.metric} at the first early stop", rows)

    @property
    def rows(self) -> tuple[Setting, ...]:
        """All the rows to show: the settings, and then the two rows of the confirmation."""
        return self.settings + (self.confirmation.settings if self.confirmation else ())

    def gain(self, row: Setting) -> Difference | None:
        """Return the difference of any of `rows` from the baseline, or None if it has none."""
        if self.confirmation and row is self.confirmation.settings[0]:
            return self.confirmation.difference(row, self.confirmation.settings[1])
        return self.differences.get(row)

    @cached_property
    def pairs_seeds(self) -> bool:
        """Whether scores are paired by seed, which needs the same seeds in every row."""
        repeats = {frozenset(map(_repeat, row.runs)) for row in self.compared}
        if len(repeats) != 1 or len({seed for seed, _ in min(repeats)}) == 1:
            return False
        return (len(self.compared) - 1) * (len(min(repeats)) - 1) >= FEWEST_PAIRED_DEGREES

    def difference(self, row: Setting, other: Setting, comparisons: int = 1) -> Difference:
        """Subtract the mean score of `other` from that of `row`, with a two-sided t-interval.

        The interval is widened for the number of `comparisons`.
        """
        squares, degrees = self._residuals
        if degrees <= 0:
            return Difference(row.mean - other.mean, None)
        error = math.sqrt(squares / degrees * (1 / len(row.runs) + 1 / len(other.runs)))
        quantile = float(stdtrit(degrees, 1 - (1 - CONFIDENCE) / 2 / comparisons))
        return Difference(row.mean - other.mean, quantile * error)

    @cached_property
    def _residuals(self) -> tuple[float, int]:
        """The sum of squares of the noise between runs, and its degrees of freedom.

        Runs are few, so all rows are pooled. What the rows share, which is the effect of each fold
        and perhaps each seed, is not noise (a randomised block design).
        """
        blocks = defaultdict(list)
        for row in self.compared:
            for (seed, fold), score in zip(map(_repeat, row.runs), row.scores, strict=True):
                blocks[seed if self.pairs_seeds else None, fold].append(score - row.mean)
        squares = sum(len(block) * float(np.var(block)) for block in blocks.values())
        return squares, sum(len(row.runs) - 1 for row in self.compared) - (len(blocks) - 1)


def rank(jobs: Sequence[Job], keys: Sequence[str]) -> list[Ranking]:
    """Rank a sweep's settings by mean score. `keys` are the config keys that vary.

    Jobs that were scored on different ground truth go into separate rankings.
    """
    finished = [job for job in jobs if job.score is not None]
    # With equal options, a different fingerprint means that the files changed between the jobs.
    alike = _grouped(finished, lambda job: _as_key(_section(job, "dataset") | {"fold": None}))
    changed = any(len({job.data.get("fingerprint") for job in each}) > 1 for each in alike)
    val_data = partial(_val_data, ignored=SAME_GROUND_TRUTH | _newer_options(jobs))
    groups = _grouped(finished, lambda job: _as_key(_protocol(job, keys, changed) | val_data(job)))
    protocols = [_protocol(group[0], keys, changed) | val_data(group[0]) for group in groups]
    rankings = []
    for protocol, group in zip(protocols, groups, strict=True):
        stopped = (job for job in jobs if job.stopped and val_data(job) == val_data(group[0]))
        rows = _settings([*group, *stopped], keys)
        fresh = tuple(row for row in rows if row.is_fresh)
        ranked = tuple(row for row in rows if not row.is_fresh)
        title = _title(protocol, protocols, group[0])
        rankings.append(Ranking(protocol, title, ranked or fresh, fresh))
    return rankings


def _protocol(job: Job, keys: Sequence[str], with_files: bool) -> dict[str, Any]:
    """Return how a job was scored. Scores are comparable if this and `_val_data` are equal."""
    protocol = {
        "score": job.metrics["metric"],
        "split": job.metrics.get("split"),
        "images": job.metrics.get("samples"),
        "classes": list(job.metrics.get("per_class", ())),
        "files": job.data.get("fingerprint") if with_files else None,
    }
    protocol |= {
        key: value
        for key, value in job.metrics.get("protocol", {}).items()
        if key not in (*PREDICTION_PROTOCOL, *keys)
    }
    # The input's size changes the ground truth only if that is resized or cropped with it.
    if not any(word in protocol.get("resolution", "") for word in ("resized", "crop")):
        protocol["resolution"] = "full size"
    if job.folds:  # Each fold has its own counts, and together the folds cover all the images.
        parts = ("training images", "validation images", "copies left out")
        protocol |= {"images": sum(job.data.get(part, 0) for part in parts), "skipped_files": None}
    return protocol


def _newer_options(jobs: Sequence[Job]) -> set[str]:
    """Return the `dataset` options that only the jobs of some seglab releases have."""
    known = [
        {name.partition(".")[0] for job in release for name in _section(job, "dataset")}
        for release in _grouped(jobs, lambda job: job.formats)
    ]
    return set.union(*known) - set.intersection(*known)


def _val_data(job: Job, ignored: Collection[str]) -> dict[str, Any]:
    """Return what identifies a job's val images and labels, even if it has not finished."""
    options = {
        f"dataset.{name}": value
        for name, value in _section(job, "dataset").items()
        if name.partition(".")[0] not in ignored and value is not None and value is not False
    }
    return {
        "data": job.settings.get("dataset.root"),
        **options,
        "val files": job.data.get("val fingerprint"),
        "held-out images": None if job.folds else job.held_out(),
    }


def _title(protocol: dict[str, Any], protocols: Sequence[dict[str, Any]], job: Job) -> str:
    images = counted(protocol["images"] or 0, f"{protocol['split']} image")
    if folds := protocol.get("dataset.folds"):
        images = f"{counted(protocol['images'], 'image')} in {folds} folds"
    if share := job.metrics.get("labelled_share"):
        images += f", on only {labelled_pixels(share)}"
    differences = [
        f"{key}: {len(value) if key == 'classes' else value}"
        for key, value in protocol.items()
        if any(other.get(key) != value for other in protocols)
    ]
    metric = TITLES.get(protocol["score"], protocol["score"])
    return "; ".join([f"{metric} on {images}", *differences])


def _settings(jobs: Sequence[Job], keys: Sequence[str]) -> list[Setting]:
    """Group the jobs into rows, and sort the rows from the best to the least comparable."""
    options = defaultdict(set)
    for job in jobs:
        for name, value in _section(job, "model").items():
            options[name].add(repr(value))

    def network(job: Job) -> str:
        """Describe a job's network by its class, the names of its parts and what else varies."""
        model = _section(job, "model")
        kind = str(model.pop("_target_", "")).rpartition(".")[2]
        shown = [name for name, x in model.items() if isinstance(x, str) or len(options[name]) > 1]
        return " ".join([kind, *(f"{name}={job.value(f'model.{name}')}" for name in shown)])

    def identity(job: Job) -> Hashable:
        stage = job.record.confirmation, job.stopped and job.stopped[0]
        return *map(job.value, keys), network(job), stage

    rows = []
    for group in _grouped(jobs, identity):
        # Runs with the same seed and fold count once, because they do not measure seed noise.
        runs = tuple({_repeat(job): job for job in group}.values())
        values, stopped = {key: runs[0].value(key) for key in keys}, runs[0].stopped
        typed = {k: x for job in group for k, x in job.record.overrides.items() if k in values}
        marked = any(job.record.baseline for job in group)
        rows.append(Setting(values, network(runs[0]), runs, typed, marked, stopped and stopped[0]))

    def order(row: Setting) -> tuple[float, ...]:
        return -(row.stopped or math.inf), not row.complete, row.trained_on, -row.mean

    return sorted(rows, key=order)


def _grouped(jobs: Iterable[Job], key: Callable[[Job], Hashable]) -> list[list[Job]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[key(job)].append(job)
    return list(groups.values())


def _as_key(content: dict[str, Any]) -> str:
    return json.dumps(content, sort_keys=True, default=str)


def _section(job: Job, name: str) -> dict[str, Any]:
    """Return a job's settings in one section of the config, such as `model`, without its prefix."""
    prefix = f"{name}."
    return {k.removeprefix(prefix): x for k, x in job.settings.items() if k.startswith(prefix)}


def _repeat(job: Job) -> tuple[Any, Any]:
    return job.settings.get(SEED), job.settings.get(FOLD)


def _default_settings(sweep: Path) -> dict[str, Any]:
    """Return the config that a sweep's jobs would have without the swept values."""
    file = sweep / "multirun.yaml"
    return result_settings(yaml.safe_load(file.read_bytes())) if file.exists() else {}


def _has_default(job: Job, key: str, defaults: dict[str, Any]) -> bool:
    """Whether a swept key or config group has its default value in a job."""
    names = [name for name in defaults if f"{name}.".startswith(f"{key}.")]
    is_equal = bool(names) and all(job.settings.get(name) == defaults[name] for name in names)
    return is_equal or job.value(key) in ("default", "auto")


def _launch_order(job: Job) -> tuple[int, list[str], Path]:
    """Sort jobs as their sweep listed them. Other runs are sorted by when they were started."""
    attempts = RunFolder(job.folder).read_record()["attempts"]
    return job.record.number, [attempt["started"] for attempt in attempts], job.folder


def _known_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
