"""Read the run folders of a sweep's jobs, so that the jobs can be compared."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from seglab.checkpoint.run_folder import JOB_RECORD, RunFolder
from seglab.splits.holdout import TABLE, val_digest
from seglab.training.settings import result_settings

SEED, FOLD = REPEATS = ("seed", "dataset.fold")
"""Runs that differ only in these keys are repeats of one setting."""


@dataclass(frozen=True)
class JobRecord:
    """The overrides that a sweep gave a job, and its error. Empty for a run outside a sweep."""

    overrides: dict[str, str] = field(default_factory=dict)
    choices: dict[str, str] = field(default_factory=dict)
    """The option of each config group."""
    attempt: str = ""
    error: str | None = None
    scoreless: bool = False
    """The job succeeded without a score: it had no val split, or only compiled for Cerebras."""

    @classmethod
    def read(cls, folder: Path) -> JobRecord:
        """Read the record in a run's folder, or return an empty one."""
        file = folder / JOB_RECORD
        return cls(**RunFolder(folder).read_json(file)) if file.exists() else cls()

    def count_matches(self, values: Mapping[str, str]) -> int:
        """Count how many of these key-value pairs the job was started with."""
        return len((self.choices | self.overrides).items() & values.items())

    def write(self, folder: Path) -> None:
        """Write the record atomically."""
        RunFolder(folder).write_json(folder / JOB_RECORD, asdict(self))


@dataclass(frozen=True)
class Job:
    """One run of a sweep. Its `metrics` are empty until it has finished."""

    folder: Path
    record: JobRecord
    settings: dict[str, Any]
    """Each config value that affects the result, by dotted key."""
    metrics: dict[str, Any]
    data: dict[str, Any]
    """The counts and fingerprints of the training and validation data."""

    @classmethod
    def read(cls, path: Path) -> Job:
        """Read a job from its folder."""
        folder, settings = RunFolder(path), {}
        if (path / "config.yaml").exists():
            config = folder.read_config()
            settings = result_settings(config)
            settings["dataset.root"] = config.get("dataset", {}).get("root")
        metrics = folder.read_metrics() if folder.metrics.exists() else {}
        data = folder.read_record().get("data", {})
        return cls(path, JobRecord.read(path), settings, metrics, data)

    @property
    def score(self) -> float | None:
        """The value of the monitored metric."""
        return self.metrics.get(self.metrics.get("metric", ""))

    @property
    def folds(self) -> int | None:
        """The number of folds, if the job is part of a cross-validation."""
        return self.settings.get("dataset.folds")

    def held_out(self) -> str | None:
        """Return a hash of the names of the images that seglab held out, if it held out any."""
        table = self.folder / TABLE
        return val_digest(table.read_bytes()) if table.is_file() else None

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
            jobs.append(Job.read(Path(parent)))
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


def _as_typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_as_typed, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
