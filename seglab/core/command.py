"""The context of a command: its arguments, its start time, and the sweep that it belongs to."""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from seglab.core.files import as_json, atomic_write

AGREED = ".agreed.json"
# seglab writes its own run folders and logs, so Hydra must not write any.
HYDRA_SETTINGS = [
    "hydra.job.chdir=false",
    "hydra.run.dir=.",
    "hydra.sweep.subdir=.",
    "hydra.output_subdir=null",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
]


class Pause(NamedTuple):
    """Where a sweep's job saves a checkpoint, is scored and returns, perhaps to continue later."""

    step: float
    """A number of steps, or below 1 a share of the run."""
    images: int
    """At least this many val images are scored, evenly spaced."""


@dataclass
class CommandContext:
    words: Sequence[str] = ()
    """The command line, as a list of arguments, that would run this command again."""
    overrides: Mapping[str, str] = field(default_factory=dict)
    """The `key=value` overrides by key. A run of format 1 resumes only with its original ones."""
    began: float = field(default_factory=time.time)
    """The Unix time from which the `minutes` time limit counts."""
    sweep: Path | None = None
    """The output folder of the Hydra sweep (multirun) that this job is in, or None."""
    attempt: str = ""
    """A unique id for this launch of the sweep."""
    pause: Pause | None = None

    @classmethod
    def of(cls, words: Sequence[str]) -> CommandContext:
        return cls(tuple(words), typed_values(words))

    @contextmanager
    def clock_paused(self) -> Iterator[None]:
        """Leave the time spent in this context, such as on a download, out of `minutes`."""
        paused = time.time()
        yield
        self.began += time.time() - paused

    def prints(self, record: logging.LogRecord) -> bool:
        """Return whether a log message goes to the terminal, besides train.log.

        The jobs of a sweep print only warnings and messages with a `shared` topic, once for all.
        """
        is_warning = record.levelno >= logging.WARNING
        topic = record.getMessage() if is_warning else getattr(record, "shared", None)
        if self.sweep is None or topic is None:
            return self.sweep is None
        job = [os.getpid(), record.created]
        return bool(self.agreed({"printed": topic, "attempt": self.attempt}, job) == job)

    def agreed(self, topic: Mapping[str, Any], proposal: Any = None) -> Any:
        """Return the value that all jobs of a Hydra sweep share for `topic`, such as a step count.

        The first job to give a `proposal` sets that value; until then the result is None. Outside a
        sweep, `proposal` itself is returned.
        """
        if self.sweep is None:
            return proposal
        key, path = json.dumps(topic, sort_keys=True, default=str), self.sweep / AGREED
        with filelock.FileLock(path.with_suffix(".lock")):
            known = json.loads(path.read_bytes()) if path.exists() else {}
            if key not in known:  # A topic from an older release lacks the options added since.
                items = json.loads(key).items()
                key = next((old for old in known if json.loads(old).items() <= items), key)
            if key not in known and proposal is not None:
                known[key] = proposal
                with atomic_write(path) as file:
                    file.write(as_json(known))
        return known.get(key)


def key_of(override: str) -> str:
    """Return the config key that an override sets, adds or deletes."""
    return override.partition("=")[0].lstrip("+~")


def typed_values(words: Iterable[str]) -> dict[str, str]:
    """Return the Hydra overrides (`key=value`) among command-line arguments, as a dict."""
    pairs = (word.partition("=") for word in words if "=" in word or word.startswith("~"))
    return {key.lstrip("+~"): "removed" if key.startswith("~") else x for key, _, x in pairs}
