"""Running one job of a sweep: finding its folder, training it, and recording how it ended."""

from __future__ import annotations

import hashlib
import json
import logging
import math
import re
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from seglab.api.training import train_config
from seglab.checkpoint.migration import FORMAT_VERSION
from seglab.checkpoint.run_folder import RunFolder
from seglab.config.build import plain
from seglab.core.command import CommandContext, key_of, typed_values
from seglab.core.console import show_messages
from seglab.core.errors import Interrupted, SeglabError
from seglab.core.formatting import for_shell
from seglab.metrics.scores import TITLES, Result
from seglab.sweeps.jobs import REPEATS, SEED, JobRecord
from seglab.training.settings import INCIDENTAL, result_settings

log = logging.getLogger(__name__)

LONGEST_LABEL = 56
BASELINE_LABEL = "baseline"


@dataclass(frozen=True)
class JobRunner:
    """Trains the jobs that a Hydra launcher gives it, perhaps in another process."""

    output_dir: Path
    name: str
    context: CommandContext
    """What the jobs' contexts share, such as the sweep's command and the step to pause at."""
    swept_keys: list[str]
    ablations: list[str]
    baseline: list[str] | None
    """The overrides of the baseline, without its seed and fold."""
    confirmation: bool = False
    total: int = 0
    """The number of the sweep's jobs, if that is known in advance."""
    prints: bool = True

    def score(self, config: DictConfig) -> float | None:
        """Train a job for a sweeper. Optuna counts None as a failure; NaN would end its study."""
        result = self.train(config)
        return None if result is None or math.isnan(result.score) else result.score

    def train(self, config: DictConfig) -> Result | None:
        """Train a job, and print one line about it. Return None if it failed or ran out of time."""
        job, sweep = HydraConfig.get(), self.output_dir / self.name
        words = list(job.overrides.task)
        typed, groups = typed_values(words), job.runtime.choices.items()
        record = JobRecord(
            overrides=typed,
            choices={key: typed.get(key, str(x)) for key, x in groups if "/" not in key},
            attempt=self.context.attempt,
            words=[word for word in words if key_of(word) not in ("name", "output_dir")],
            number=job.job.num,
            baseline=[word for word in words if key_of(word) not in REPEATS] == self.baseline,
            confirmation=self.confirmation,
        )
        swept = {key: typed[key] for key in self.swept_keys if key in typed}
        is_added = record.baseline and bool(self.ablations or len(swept) < len(self.swept_keys))
        swept |= typed_values(word for word in words if word in self.ablations)
        swept |= {SEED: typed[SEED]} if self.confirmation else {}
        folder = job_folder(sweep, config, record, swept, is_added)
        earlier, was_finished = JobRecord.read(folder), RunFolder(folder).metrics.exists()
        record = replace(record, seconds=earlier.seconds, pauses=earlier.pauses)
        record.write(folder)
        config.name = f"{self.name}/{folder.name}"
        context = replace(self.context, overrides=record.overrides, began=time.time())
        result, began = None, time.monotonic()
        with show_messages():
            try:
                result = train_config(config, context)
                record, outcome = _with_result(record, result), _describe(result)
            except Interrupted:
                raise KeyboardInterrupt from None  # Hydra would go on with the next job otherwise.
            except Exception as error:  # Whatever went wrong in this job, the others must run.
                record, outcome = _with_error(record, error)
            finally:
                seconds = time.monotonic() - began
                total = record.seconds if was_finished else (record.seconds or 0) + seconds
                replace(record, seconds=total).write(folder)
            place = f"{job.job.num + 1}/{self.total} " if self.total else ""
            label = [BASELINE_LABEL] * is_added + [f"{key}={x}" for key, x in swept.items()]
            taken = "already finished" if was_finished else f"{seconds:.0f} s"
            if self.prints:
                log.info(f"{place}{for_shell(*label) or 'job'}: {outcome} ({taken})")
        return result


def _with_result(record: JobRecord, result: Result) -> JobRecord:
    if math.isnan(result.score):
        return replace(record, scoreless=True)
    if not result.metrics.get("paused"):
        return record
    pauses = dict(record.pauses) | {result.metrics["step"]: result.score}
    return replace(record, pauses=sorted(pauses.items()))


def _describe(result: Result) -> str:
    if math.isnan(result.score):
        return "no score"
    metrics, name = result.metrics, result.metrics["metric"]
    step = f" at step {metrics['step']:,}" if metrics.get("paused") else ""
    return f"{TITLES.get(name, name)} {100 * result.score:.2f}%{step}"


def _with_error(record: JobRecord, error: Exception) -> tuple[JobRecord, str]:
    """Return the record of a job that raised an error, and the text to print about it."""
    if type(error).__name__ == "UncompletedJobError":  # submitit will not requeue it.
        return record, "its time is up"
    expected = isinstance(error, SeglabError | OSError)
    summary = str(error) if expected else f"{type(error).__name__}: {error}"
    details = error if expected else traceback.format_exc()
    return replace(record, error=summary), f"failed: {details}"


def job_folder(
    sweep: Path, config: DictConfig, record: JobRecord, swept: Mapping[str, str], is_added: bool
) -> Path:
    """Return a job's output folder, reusing the folder of an earlier job with the same config.

    The name is a readable label plus a config hash. Folders are matched by the hash, because
    sweeping more keys changes the label. Jobs with equal hashes, such as those that differ only in
    `dataset.root`, are told apart by their saved overrides. A baseline that `is_added` to the grid
    has its own folder, since the keys that it leaves unset are autotuned after the hash is taken.
    """
    folders = [path for path in sorted(sweep.iterdir()) if path.is_dir()]
    records = {
        path: JobRecord.read(path)
        for path in folders
        if path.name.startswith(BASELINE_LABEL) == is_added
    }
    for path, other in records.items():  # Older formats had other options, and so other digests.
        changed = {key for key, _ in other.overrides.items() ^ record.overrides.items()}
        is_same = bool(other.overrides) and changed <= INCIDENTAL
        if is_same and RunFolder(path).first_format < FORMAT_VERSION:
            return path
    settings = result_settings(plain(config))
    digest = _digest(settings)
    outside_digest = {key: value for key, value in swept.items() if not _covers(settings, key)}
    same = [
        path
        for path, other in records.items()
        if path.name.endswith(digest) and other.count_matches(outside_digest) == len(outside_digest)
    ]
    if same:
        return max(same, key=lambda path: records[path].count_matches(record.overrides))
    words = [f"{key.rpartition('.')[2]}-{_tail(value)}" for key, value in swept.items()]
    label = re.sub(r"[^A-Za-z0-9._-]+", "-", "_".join([BASELINE_LABEL] * is_added + words))
    # Two values, such as two paths, can give one label.
    mark = f"-{_digest(outside_digest)[:4]}" if outside_digest else ""
    return sweep / f"{label[:LONGEST_LABEL].strip('.-_') or 'job'}{mark}-{digest}"


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:8]


def _covers(settings: Mapping[str, Any], key: str) -> bool:
    """Return whether `settings` contains every config value that overriding `key` can change."""
    if any(name.startswith(f"{key}.") for name in INCIDENTAL):
        return False
    return any(name == key or name.startswith(f"{key}.") for name in settings)


def _tail(value: str) -> str:
    """Shorten a swept value for a folder name: a path to its last part, a float to three digits."""
    name = value.strip("'\"[]").rstrip("/").rpartition("/")[2]
    return f"{float(name):.3g}" if re.fullmatch(r"-?\d+\.\d{6,}(e-?\d+)?", name) else name
