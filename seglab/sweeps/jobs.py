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
    """What a sweep saves about one job: its overrides and any error. Empty for a single run."""

    overrides: dict[str, str] = field(default_factory=dict)
    choices: dict[str, str] = field(default_factory=dict)
    """The option selected in each Hydra config group, such as `model`."""
    attempt: str = ""
    error: str | None = None
    scoreless: bool = False
    """True if the job succeeded with no score: it had no val, or only compiled for Cerebras."""
    words: list[str] = field(default_factory=list)
    """The overrides that repeat this job as a single run, as Hydra takes them."""
    number: int = 0
    """The job's position in the order in which the sweep first started its jobs."""
    baseline: bool = False
    """True if this is a run of the setting that the others are compared with."""
    confirmation: bool = False
    """True for a run on a fresh seed, made after `sweep.minutes` had picked its winner."""
    seconds: float | None = None
    """The job's run time, over all its launches."""
    pauses: list[tuple[int, float]] = field(default_factory=list)
    """The step and validation score of each pause at which `sweep.minutes` compared the jobs."""

    @classmethod
    def read(cls, folder: Path) -> JobRecord:
        """Load a job's overrides and outcome from its folder. Use defaults if none were saved."""
        file = folder / JOB_RECORD
        return cls(**RunFolder(folder).read_json(file)) if file.exists() else cls()

    def count_matches(self, values: Mapping[str, str]) -> int:
        """Count the (config key, value) items of `values` that this job was launched with."""
        return len((self.choices | self.overrides).items() & values.items())

    def write(self, folder: Path) -> None:
        """Save the job's overrides and outcome as JSON in its run folder, atomically."""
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
    formats: tuple[int, ...] = ()
    """The format versions of the seglab releases that started the job and last worked on it."""

    @classmethod
    def read(cls, path: Path) -> Job:
        """Load a job's config, metrics and overrides from its run folder."""
        folder, settings = RunFolder(path), {}
        if (path / "config.yaml").exists():
            config = folder.read_config()
            settings = result_settings(config)
            settings["dataset.root"] = config.get("dataset", {}).get("root")
        metrics = folder.read_metrics() if folder.metrics.exists() else {}
        record = folder.read_record()
        formats = folder.first_format, record.get("format_version", folder.first_format)
        return cls(path, JobRecord.read(path), settings, metrics, record.get("data", {}), formats)

    @property
    def score(self) -> float | None:
        """The value of the job's main validation metric, such as mIoU, or None if it has none."""
        return self.metrics.get(self.metrics.get("metric", ""))

    @property
    def stopped(self) -> tuple[int, float] | None:
        """The last step and validation score of a job that `sweep.minutes` stopped early."""
        return self.record.pauses[-1] if self.record.pauses and not self.metrics else None

    @property
    def folds(self) -> int | None:
        """The number of folds, if the job is part of a cross-validation."""
        return self.settings.get("dataset.folds")

    def held_out(self) -> str | None:
        """Return a hash of the val images' names, or None if val was not held out of train."""
        table = self.folder / TABLE
        return val_digest(table.read_bytes()) if table.is_file() else None

    def value(self, key: str) -> str:
        """Return the job's value for any config key in command-line syntax, or "-" if absent."""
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
    """Return the fewest config keys, other than seed and fold, that tell the jobs apart.

    Command-line keys are preferred, since one such as `model` explains many differing values.
    """
    typed = dict.fromkeys(key for job in jobs for key in job.record.overrides)
    keys = [
        key for key in typed if key not in (*REPEATS, "name", "output_dir") and _varies(key, jobs)
    ]
    alike: dict[tuple[Any, ...], list[Job]] = {}
    for job in jobs:  # An option that only a newer release has does not tell two jobs apart.
        alike.setdefault((job.formats, *map(job.value, keys)), []).append(job)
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
