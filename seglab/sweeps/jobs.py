"""Read the run folders of a sweep's jobs, so that the jobs can be compared."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from seglab.checkpoint.run_folder import JOB_RECORD, RunFolder
from seglab.core.command import typed_values
from seglab.core.files import as_json, atomic_write
from seglab.training.settings import INCIDENTAL, result_settings

SEED, FOLD = REPEATS = ("seed", "dataset.fold")
"""Runs that differ only in these keys are repeats of one setting."""


@dataclass(frozen=True)
class JobRecord:
    """The overrides that a sweep gave a job, and its error. Empty for a run outside a sweep."""

    overrides: dict[str, str] = field(default_factory=dict)
    choices: dict[str, str] = field(default_factory=dict)
    attempt: str = ""
    error: str | None = None
    scoreless: bool = False
    """The job succeeded without a score: it had no val split, or only compiled for Cerebras."""

    @classmethod
    def of(cls, overrides: Iterable[str], choices: Mapping[str, Any], attempt: str) -> JobRecord:
        """Create the record of a job that is about to start."""
        return cls(
            typed_values(overrides),
            {group: str(option) for group, option in choices.items() if "/" not in group},
            attempt,
        )

    @classmethod
    def read(cls, folder: Path) -> JobRecord:
        """Read the record in a run's folder, or return an empty one."""
        file = folder / JOB_RECORD
        return cls(**RunFolder(folder, folder.name).read_json(file)) if file.exists() else cls()

    def shares(self, values: Mapping[str, str]) -> int:
        """Count how many of these key-value pairs the job was started with."""
        own = {**self.choices, **self.overrides}
        return sum(own.get(key) == value for key, value in values.items())

    def asks_as(self, other: JobRecord) -> bool:
        """Return whether two jobs have the same overrides, among those that affect the result."""
        changed = self.overrides.items() ^ other.overrides.items()
        return bool(self.overrides) and INCIDENTAL.issuperset(key for key, _ in changed)

    def write(self, folder: Path) -> None:
        """Write the record atomically."""
        with atomic_write(folder / JOB_RECORD) as file:
            file.write(as_json(asdict(self)))


@dataclass(frozen=True)
class Job:
    """One run of a sweep. It has finished if it has `metrics`."""

    folder: Path
    record: JobRecord
    settings: dict[str, Any]
    """Each config value that affects the result, by dotted key."""
    metrics: dict[str, Any] | None
    data: dict[str, Any]
    """The counts and fingerprints of the training and validation data."""

    @property
    def metric(self) -> str:
        """The key of the monitored score."""
        return (self.metrics or {}).get("metric", "")

    @property
    def score(self) -> float | None:
        return (self.metrics or {}).get(self.metric)

    @property
    def outcome(self) -> str:
        """The status to show for a job that has no score."""
        if self.record.error is not None:
            return "Failed"
        return "Passed with no score" if self.record.scoreless or self.metrics else "Not finished"

    @property
    def repeat(self) -> tuple[Any, Any]:
        """The job's seed and fold."""
        return self.settings.get(SEED), self.settings.get(FOLD)

    @property
    def folds(self) -> int | None:
        return self.settings.get("dataset.folds")

    def value(self, key: str) -> str:
        """Return a key's value in override syntax, whether it was overridden or a default."""
        if key in self.record.choices:
            return self.record.choices[key]
        if key in self.settings:
            return _as_typed(self.settings[key])
        return self.record.overrides.get(key, "-")


def find_jobs(folder: Path) -> list[Job]:
    """Return every run in or below a folder. Run folders are not searched for further runs."""
    jobs = []
    for parent, children, files in os.walk(folder):
        if JOB_RECORD in files or "config.yaml" in files:
            jobs.append(_read_job(Path(parent)))
            children.clear()
        children[:] = sorted(child for child in children if not child.startswith("."))
    return jobs


def varied_keys(jobs: Sequence[Job]) -> list[str]:
    """Return the fewest keys, other than seed and fold, that distinguish the jobs.

    Overrides come first, because one option of a config group explains all the values that it sets.
    """
    typed = dict.fromkeys(key for job in jobs for key in job.record.overrides)
    keys = [
        key for key in typed if key not in (*REPEATS, "name", "output_dir") and _varies(key, jobs)
    ]
    alike: dict[tuple[str, ...], list[Job]] = {}
    for job in jobs:
        alike.setdefault(tuple(map(job.value, keys)), []).append(job)
    others = dict.fromkeys(key for job in jobs for key in job.settings if key not in REPEATS)
    return keys + [key for key in others if any(_varies(key, group) for group in alike.values())]


def _varies(key: str, jobs: Sequence[Job]) -> bool:
    return len({job.value(key) for job in jobs}) > 1


def _read_job(path: Path) -> Job:
    folder, settings = RunFolder(path, path.name), {}
    if (path / "config.yaml").exists():
        config = folder.read_config()
        settings = result_settings(config) | {"dataset.root": config.get("dataset", {}).get("root")}
    metrics = folder.read_metrics() if folder.metrics.exists() else None
    return Job(path, JobRecord.read(path), settings, metrics, folder.read_record().get("data", {}))


def _as_typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_as_typed, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
