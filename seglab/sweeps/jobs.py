"""What the jobs of a sweep leave on disk, read back for comparison."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml

from seglab.errors import DataError
from seglab.files import RUN_RECORD, as_json, whole_file
from seglab.training.settings import UNSET, result_settings

RECORD = "job.json"
SEED, FOLD = REPEATS = ("seed", "dataset.fold")
"""Runs that differ only in these are one setting."""


@dataclass(frozen=True)
class JobRecord:
    """How a sweep started a job, and why it failed if it did. A lone run has an empty one."""

    overrides: dict[str, str] = field(default_factory=dict)
    choices: dict[str, str] = field(default_factory=dict)
    attempt: str = ""
    error: str | None = None
    scoreless: bool = False
    """The job went well, but held nothing out, or only lowered its steps for Cerebras."""

    @classmethod
    def of(cls, overrides: Iterable[str], choices: Mapping[str, Any], attempt: str) -> JobRecord:
        """The record of a job that is about to start."""
        pairs = (override.partition("=") for override in overrides)
        return cls(
            {key.lstrip("+~"): "removed" if key[0] == "~" else value for key, _, value in pairs},
            {group: str(option) for group, option in choices.items() if "/" not in group},
            attempt,
        )

    @classmethod
    def read(cls, folder: Path) -> JobRecord:
        """The record in a run's folder."""
        return cls(**_read(folder / RECORD) or {})

    def shares(self, values: Mapping[str, str]) -> int:
        """How many of these keys the job was started with, at these values."""
        own = {**self.choices, **self.overrides}
        return sum(own.get(key) == value for key, value in values.items())

    def failed_in(self, attempt: str) -> bool:
        """Whether the job failed under the given command."""
        return self.error is not None and self.attempt == attempt

    def write(self, folder: Path) -> None:
        """Save the record, whole or not at all."""
        with whole_file(folder / RECORD) as file:
            file.write(as_json(asdict(self)))


@dataclass(frozen=True)
class Job:
    """One run: finished if it has `metrics`."""

    folder: Path
    record: JobRecord
    settings: dict[str, Any]
    """Each config value that decides the result, by dotted key."""
    metrics: dict[str, Any] | None
    data: dict[str, Any]
    """The counts and fingerprints of what it was trained and scored on."""

    @property
    def metric(self) -> str:
        """The key of the monitored score."""
        return "miou" if "miou" in (self.metrics or {}) else "accuracy"

    @property
    def score(self) -> float | None:
        return (self.metrics or {}).get(self.metric)

    @property
    def outcome(self) -> str:
        """Why there is no score."""
        if self.record.error is not None:
            return "Failed"
        return "Passed with no score" if self.record.scoreless or self.metrics else "Not finished"

    @property
    def repeat(self) -> tuple[Any, Any]:
        """Its seed and its fold."""
        return self.settings.get(SEED), self.settings.get(FOLD)

    @property
    def folds(self) -> int | None:
        return self.settings.get("dataset.folds")

    def value(self, key: str) -> str:
        """The key's value as it would be typed, whether it was overridden or a default."""
        if key in self.record.choices:
            return self.record.choices[key]
        if key in self.settings:
            return _as_typed(self.settings[key])
        return self.record.overrides.get(key, _as_typed(UNSET.get(key, "-")))


def find_jobs(folder: Path) -> list[Job]:
    """Every run in or below the folder, without looking inside runs."""
    jobs = []
    for parent, children, files in os.walk(folder):
        if RECORD in files or "config.yaml" in files:
            jobs.append(_read_job(Path(parent)))
            children.clear()
        children[:] = sorted(child for child in children if not child.startswith("."))
    return jobs


def varied_keys(jobs: Sequence[Job]) -> list[str]:
    """The keys, other than seed and fold, that tell the jobs apart: as few as will do.

    Overrides come first, as one choice of a group stands for all the values that it changes.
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


def _read_job(folder: Path) -> Job:
    config, metrics = _read(folder / "config.yaml"), _read(folder / "metrics.json")
    settings = result_settings(config or {})
    if config:
        settings["dataset.root"] = config.get("dataset", {}).get("root")
    data = (_read(folder / RUN_RECORD) or {}).get("data", {})
    return Job(folder, JobRecord.read(folder), settings, metrics, data)


def _read(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    parse = json.loads if path.suffix == ".json" else yaml.safe_load
    try:
        return dict(parse(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise DataError(f"{path} is damaged ({error}). Move its run out of the folder.") from None


def _as_typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_as_typed, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
