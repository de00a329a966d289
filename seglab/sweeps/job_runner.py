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
from seglab.core.command import CommandContext, Pause, key_of, typed_values
from seglab.core.console import show_messages
from seglab.core.errors import Interrupted, SeglabError
from seglab.core.formatting import for_shell
from seglab.metrics.scores import TITLES, Result
from seglab.sweeps.jobs import REPEATS, SEED, JobRecord
from seglab.training.settings import INCIDENTAL, result_settings

log = logging.getLogger(__name__)

LONGEST_LABEL, BASELINE_LABEL = 56, "baseline"


@dataclass(frozen=True)
class JobRunner:
    """Trains the jobs that a Hydra launcher gives it, perhaps in another process."""

    sweep: RunFolder
    context: CommandContext
    swept_keys: list[str]
    ablations: list[str]
    baseline: list[str] | None
    """The overrides of the baseline, without its seed and fold."""
    pause: Pause | None = None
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
        job = HydraConfig.get()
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
        folder = job_folder(self.sweep.path, config, record, swept, is_added)
        earlier, was_finished = JobRecord.read(folder), RunFolder(folder).metrics.exists()
        record.seconds, record.pauses = earlier.seconds, earlier.pauses
        record.write(folder)
        config.name = f"{self.sweep.name}/{folder.name}"
        context = replace(self.context, overrides=typed, began=time.time(), pause=self.pause)
        began = time.monotonic()
        with show_messages():
            try:
                result, outcome = _train(config, context, record)
            finally:
                seconds = time.monotonic() - began
                record.seconds = record.seconds if was_finished else (record.seconds or 0) + seconds
                record.write(folder)
            place = f"{job.job.num + 1}/{self.total} " if self.total else ""
            label = [BASELINE_LABEL] * is_added + [f"{key}={x}" for key, x in swept.items()]
            taken = "already finished" if was_finished else f"{seconds:.0f} s"
            if self.prints:
                log.info(f"{place}{for_shell(*label) or 'job'}: {outcome} ({taken})")
        return result


def _train(
    config: DictConfig, context: CommandContext, record: JobRecord
) -> tuple[Result | None, str]:
    """Train a job, and note in `record` how it ended. Return its result and the text to print."""
    try:
        result = train_config(config, context)
    except Interrupted:
        raise KeyboardInterrupt from None  # Hydra would go on with the next job otherwise.
    except Exception as error:  # Whatever went wrong in this job, the others must run.
        if type(error).__name__ == "UncompletedJobError":  # submitit will not requeue it.
            return None, "its time is up"
        expected = isinstance(error, SeglabError | OSError)
        record.error = str(error) if expected else f"{type(error).__name__}: {error}"
        return None, f"failed: {error if expected else traceback.format_exc()}"
    if math.isnan(result.score):
        record.scoreless = True
        return result, "no score"
    name = result.metrics["metric"]
    outcome = f"{TITLES.get(name, name)} {result.score:.2%}"
    if result.metrics.get("paused"):
        step = result.metrics["step"]
        record.pauses = sorted((dict(record.pauses) | {step: result.score}).items())
        outcome += f" at step {step:,}"
    return result, outcome


def job_folder(
    sweep: Path, config: DictConfig, record: JobRecord, swept: Mapping[str, str], is_added: bool
) -> Path:
    """Return a job's output folder, reusing the folder of an earlier job with the same config.

    The name is a readable label plus a config hash. Folders are matched by the hash, because
    sweeping more keys changes the label. Jobs with equal hashes, such as those that differ only in
    `dataset.root`, are told apart by their saved overrides. A baseline that `is_added` to the grid
    has its own folder, since the keys that it leaves unset are autotuned after the hash is taken.
    """
    paths = [path for path in sweep.iterdir() if path.name.startswith(BASELINE_LABEL) == is_added]
    records = {path: JobRecord.read(path) for path in sorted(paths) if path.is_dir()}
    for path, other in records.items():  # Older formats had other options, and so other digests.
        changed = {key for key, _ in other.overrides.items() ^ record.overrides.items()}
        is_same = bool(other.overrides) and changed <= INCIDENTAL
        if is_same and RunFolder(path).first_format < FORMAT_VERSION:
            return path
    digest = _digest(settings := result_settings(plain(config)))
    outside_digest = {key: value for key, value in swept.items() if not _covers(settings, key)}
    given = {path: (other.choices | other.overrides).items() for path, other in records.items()}
    same = [x for x in records if x.name.endswith(digest) and outside_digest.items() <= given[x]]
    if same:
        return max(same, key=lambda path: len(given[path] & record.overrides.items()))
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
