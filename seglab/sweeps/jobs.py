"""Read the run folders of a sweep's jobs, so that the jobs can be compared."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from seglab.checkpoint.run_folder import JOB_RECORD, RunFolder
from seglab.splits.holdout import TABLE, val_digest
from seglab.training.settings import result_settings

SEED, FOLD = REPEATS = ("seed", "dataset.fold")
"""Runs that differ only in these keys are repeats of one setting."""


@dataclass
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
    confirmation: bool = False
    """True for a run on a fresh seed, made after `sweep.minutes` had picked its winner."""
    seconds: float | None = None
    """The job's run time, over all its launches."""
    pauses: list[tuple[int, float]] = field(default_factory=list)
    """The step and validation score of each pause at which `sweep.minutes` compared the jobs."""

    @classmethod
    def read(cls, folder: Path) -> JobRecord:
        file = folder / JOB_RECORD
        return cls(**RunFolder(folder).read_json(file)) if file.exists() else cls()

    def write(self, folder: Path) -> None:
        RunFolder(folder).write_json(folder / JOB_RECORD, asdict(self))


class Job:
    """One run of a sweep. `settings` has each config value that affects the result, by dotted key.

    Until the run has finished, `metrics` is empty and `score` is None.
    """

    def __init__(self, path: Path) -> None:
        self.folder, self.record, run = path, JobRecord.read(path), RunFolder(path)
        self.settings: dict[str, Any] = {}
        if (path / "config.yaml").exists():
            self.settings = result_settings(config := run.read_config())
            self.settings["dataset.root"] = config.get("dataset", {}).get("root")
        self.seed, self.fold, self.folds = map(self.settings.get, (*REPEATS, "dataset.folds"))
        self.metrics: dict[str, Any] = run.read_metrics() if run.metrics.exists() else {}
        self.score: Any = self.metrics.get(self.metrics.get("metric", ""))
        self.protocol: dict[str, Any] = self.metrics.get("protocol", {})
        # The step at which `sweep.minutes` stopped the job for good, or 0.
        self.stopped_at = 0 if self.metrics else max(dict(self.record.pauses), default=0)
        saved = run.read_record()
        self.data: dict[str, Any] = saved.get("data", {})  # The splits' counts and fingerprints.
        # The format versions of the releases that started the job and that last worked on it.
        self.formats = run.first_format, saved.get("format_version", run.first_format)

    def held_out(self) -> str | None:
        """Return a hash of the images that were held out of train for val, unless as a fold."""
        table = self.folder / TABLE
        return val_digest(table.read_bytes()) if table.is_file() and not self.folds else None

    def section(self, name: str) -> dict[str, Any]:
        """Return the settings in one section of the config, such as `model`, without its prefix."""
        prefix = f"{name}."
        return {k.removeprefix(prefix): x for k, x in self.settings.items() if k.startswith(prefix)}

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
            jobs.append(Job(Path(parent)))
            children.clear()
        children[:] = sorted(child for child in children if not child.startswith("."))
    return jobs


def varied_keys(jobs: Sequence[Job]) -> list[str]:
    """Return the fewest config keys, other than seed and fold, that tell the jobs apart.

    Command-line keys are preferred, since one such as `model` explains many differing values.
    """
    typed = dict.fromkeys(key for job in jobs for key in job.record.overrides)
    keys = [k for k in typed if k not in (*REPEATS, "name", "output_dir") and _varies(k, jobs)]
    # An option that only a newer release has does not tell two jobs apart.
    alike = grouped(jobs, lambda job: [job.formats, *map(job.value, keys)])
    others = dict.fromkeys(key for job in jobs for key in job.settings if key not in REPEATS)
    return keys + [key for key in others if any(_varies(key, group) for group in alike)]


def grouped(jobs: Sequence[Job], key: Callable[[Job], Any]) -> list[list[Job]]:
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        groups.setdefault(json.dumps(key(job), sort_keys=True, default=str), []).append(job)
    return list(groups.values())


def _varies(key: str, jobs: Sequence[Job]) -> bool:
    return len({job.value(key) for job in jobs}) > 1


def _as_typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_as_typed, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
