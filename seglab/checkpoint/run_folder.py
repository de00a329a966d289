"""A training run's output folder: its files, its lock, and finding the checkpoints in it."""

from __future__ import annotations

import json
import math
import os
import platform
import shlex
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from importlib import metadata
from logging import FileHandler, LogRecord, getLogger
from pathlib import Path
from typing import Any

import filelock
import yaml

from seglab.checkpoint.migration import FORMAT_VERSION, from_format_1, metrics_from_format_1
from seglab.core.command import typed_values
from seglab.core.console import PlainFormatter, logging_to
from seglab.core.errors import SeglabError
from seglab.core.files import (
    RUN_RECORD,
    as_json,
    atomic_write,
    is_run,
    new_folder,
    refuse_output_in_run,
    remove_temporary_files,
)

log = getLogger(__name__)

# After a run is killed, its DataLoader workers hold the folder's lock for a moment longer.
SECONDS_TO_WAIT_FOR_LOCK = 1.5
RESULTS = (
    *(RUN_RECORD, "config.yaml", "metrics.json", "curves.csv", "predictions.png", "split.csv"),
    *("train.log", "checkpoints", "tensorboard", "cerebras", "disputes.json", "disputes"),
    "duplicates.csv",
)
JOB_RECORD = "job.json"
LABEL_ISSUES_SHOWN = 12
PACKAGES = (
    *("seglab", "torch", "torchvision", "pytorch-lightning", "segmentation-models-pytorch", "timm"),
    *("hydra-core", "numpy", "pillow", "opencv-python-headless", "cerebras-pytorch"),
)


class RunFolder:
    """Reads and writes the files of one training run, which are in `<output_dir>/<name>/`.

    Code that writes must get this object from `claim_folder`, which locks the folder.
    """

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path, self.name = path, name or path.name
        self.last = path / "checkpoints" / "last.ckpt"
        self.best = path / "checkpoints" / "best.ckpt"
        self.record = path / RUN_RECORD
        self.metrics = path / "metrics.json"
        """The file of final scores. It is written last, so it exists only if the run finished."""
        self.disputes = path / "disputes.json"
        """A cross-validation file: how much the model disagrees with each held-out label."""
        self.thumbnails = path / "disputes"
        """A cross-validation folder: thumbnails of the images most likely to be mislabelled."""

    @property
    def first_format(self) -> int:
        """The format version of the seglab that started the run."""
        versions = (start.get("format_version", 1) for start in self.read_record()["attempts"])
        return min(versions, default=FORMAT_VERSION)

    def read_config(self) -> dict[str, Any]:
        """Read the run's config.yaml, and upgrade it if an older seglab release wrote it."""
        config = _parsed(self.path / "config.yaml", lambda text: dict(yaml.safe_load(text)))
        return from_format_1(config) if self.first_format == 1 else config

    def read_metrics(self) -> dict[str, Any]:
        """Read the run's metrics.json, and upgrade it if an older seglab release wrote it."""
        return metrics_from_format_1(self.read_json(self.metrics))

    def first_overrides(self) -> dict[str, str]:
        if (job := self.path / JOB_RECORD).exists():
            return dict(self.read_json(job)["overrides"])
        return typed_values(shlex.split(self.read_record()["attempts"][0]["command"]))

    @property
    def select(self) -> str:
        """Which checkpoint is the run's final model: "best" or "last". Old runs used "best"."""
        return str(self.read_record().get("select", "best"))

    @property
    def result(self) -> Path:
        """The path of the checkpoint, best or last, whose scores are reported in metrics.json."""
        return self.best if self.select == "best" else self.last

    @property
    def has_begun(self) -> bool:
        """Whether the folder has checkpoints or scores that a fresh start would overwrite."""
        return any(path.exists() for path in (self.last, self.best, self.metrics))

    def read_record(self) -> dict[str, Any]:
        """Read run.json. Its `attempts` list has an entry for each start or resume of the run."""
        return {"attempts": [], **(self.read_json(self.record) if self.record.exists() else {})}

    def read_json(self, path: Path) -> Any:
        return _parsed(path, json.loads)

    def write_json(self, path: Path, content: Any) -> None:
        with atomic_write(path) as file:
            file.write(as_json(content))

    def write_config(self, config: dict[str, Any]) -> None:
        with atomic_write(self.path / "config.yaml") as file:
            yaml.safe_dump(config, file, encoding="utf-8", allow_unicode=True, sort_keys=False)

    def record_attempt(
        self, command: Sequence[str], step: int, changes: list[str], identity: dict[str, Any]
    ) -> None:
        """Note in run.json that `command` trains from `step`, and what identifies the run."""
        versions = {"python": platform.python_version()}
        for package in PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        attempt: dict[str, Any] = {
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "format_version": FORMAT_VERSION,
            "from_step": step,
            "command": shlex.join(command),
            "versions": versions,
        }
        record = self.read_record()
        record["attempts"].append(attempt | ({"changes": changes} if changes else {}))
        self.write_json(self.record, record | identity | {"format_version": FORMAT_VERSION})

    def logging(self, earlier: Iterable[LogRecord]) -> AbstractContextManager[None]:
        """Append the `earlier` log records to train.log, then return a context that logs there."""
        handler = FileHandler(self.path / "train.log", encoding="utf-8", delay=True)
        handler.setFormatter(PlainFormatter("%(asctime)s %(message)s"))
        for record in earlier:
            handler.handle(record)
        return logging_to(handler)


@contextmanager
def claim_folder(output_dir: Path, name: str | None) -> Iterator[RunFolder]:
    """Create a run's folder (timestamped if `name` is None), and lock out other processes."""
    folder = make_folder(output_dir, name)
    lock = filelock.FileLock(folder.path / ".lock")
    try:
        lock.acquire(timeout=SECONDS_TO_WAIT_FOR_LOCK)
    except filelock.Timeout:
        busy = f"Another process is training in {folder.path}."
        raise SeglabError(f"{busy} Wait for it, stop it, or use another name.") from None
    try:
        if not is_run(folder.path):
            _mark_as_run(folder)
        remove_temporary_files(folder.path)
        yield folder
    finally:
        lock.release()
        never_began = not (folder.path / "curves.csv").exists() and not folder.last.exists()
        if name is None and never_began:
            shutil.rmtree(folder.path, ignore_errors=True)


def make_folder(output_dir: Path, name: str | None) -> RunFolder:
    """Create `output_dir/name` if it is missing, or a timestamped folder if `name` is None."""
    refuse_output_in_run((output_dir / (name or "new")).parent)
    try:
        if name is not None:
            (output_dir / name).mkdir(parents=True, exist_ok=True)
            return RunFolder(output_dir / name, name)
        return RunFolder(new_folder(output_dir))
    except OSError as error:
        raise SeglabError(
            f"Cannot make a run folder in {output_dir}: {error.strerror}. "
            "Set output_dir to a folder that you may write to."
        ) from error


def find_checkpoints(path: Path | str) -> list[Path]:
    """Return the checkpoint files at `path`: a checkpoint, a run's folder or a folder of runs.

    Each run contributes its final checkpoint. In a folder of runs, unfinished runs are skipped.
    """
    path = Path(path).expanduser()
    found = [path]
    if (path / "checkpoints").is_dir():
        found = [RunFolder(path).result]
    elif path.is_dir():
        found = [run.result for run in _runs_below(path) if run.metrics.exists()] or found
    for file in found:
        if not file.is_file():
            raise SeglabError(f"There is no checkpoint file at {file}. Give a .ckpt file or a run.")
    return found


def find_checkpoint(path: Path | str) -> Path:
    """Return `path` if it is a checkpoint file, or the final checkpoint if it is a run folder."""
    file, *others = find_checkpoints(path)
    if others:
        raise SeglabError(f"{path} holds several runs. Name one, such as {file.parents[1]}.")
    return file


def warn_of_unfinished_runs(path: Path | str) -> None:
    """Warn if `path` is a folder of runs that lacks some models, as a stopped sweep does."""
    runs = list(_runs_below(Path(path).expanduser()))
    if finished := [run for run in runs if run.metrics.exists()]:
        # A fold that has not started has no folder yet.
        folds = finished[0].read_record().get("settings", {}).get("dataset.folds") or 1
        planned = math.ceil(len(runs) / folds) * folds
        if len(finished) < planned and runs[0].path != Path(path).expanduser():
            log.warning(
                f"Using {len(finished)} of the {planned} runs of {path}, as the rest have not "
                "finished. To finish them, repeat the command that trained them."
            )


def _runs_below(folder: Path) -> Iterator[RunFolder]:
    for parent, children, _ in os.walk(folder):
        children.sort()
        if is_run(path := Path(parent)):
            children.clear()
            yield RunFolder(path)


def _mark_as_run(folder: RunFolder) -> None:
    """Write run.json to mark a run's folder. Raise if the run would overwrite unrelated files."""
    if any(folder.path.glob(f"*/{JOB_RECORD}")):
        raise SeglabError(f"{folder.path} holds a sweep. Add -m to repeat it, or use another name.")
    if existing := [name for name in RESULTS if (folder.path / name).exists()]:
        raise SeglabError(
            f"{folder.path} holds {', '.join(existing)}, but is not a run that seglab can "
            "continue. Use another name."
        )
    folder.write_json(folder.record, folder.read_record())


def _parsed(path: Path, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(path.read_text(encoding="utf-8-sig"))
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise SeglabError(f"{path} is damaged ({error}). Move its run away.") from error
