"""The folder of a run: who may write to it, and what it records about how the run was made."""

from __future__ import annotations

import itertools
import json
import logging
import platform
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import yaml

from seglab.errors import SeglabError
from seglab.training.checkpoint import whole_file

# A killed run's loader workers hold its lock for a moment longer.
SECONDS_TO_WAIT_FOR_LOCK = 1.5
RESULTS = ("config.yaml", "metrics.json", "curves.csv", "predictions.png", "checkpoints")
PACKAGES = (
    "seglab",
    "torch",
    "torchvision",
    "pytorch-lightning",
    "segmentation-models-pytorch",
    "timm",
    "hydra-core",
    "numpy",
    "pillow",
    "opencv-python-headless",
    "cerebras-pytorch",
)


@dataclass(frozen=True)
class RunFolder:
    """`<output_dir>/<name>/`. Get one from `claim_folder`."""

    path: Path
    name: str

    @property
    def last(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def best(self) -> Path:
        return self.path / "checkpoints" / "best.ckpt"

    @property
    def metrics(self) -> Path:
        """Written last of all, so it marks a finished run."""
        return self.path / "metrics.json"

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def has_begun(self) -> bool:
        """Whether there is a result here that starting afresh would lose."""
        return any(path.exists() for path in (self.last, self.best, self.metrics))

    def read_record(self) -> dict[str, Any]:
        """The content of run.json."""
        return self.read_json(self.record) if self.record.exists() else {"attempts": []}

    def read_json(self, path: Path) -> dict[str, Any]:
        """The content of one of the folder's JSON files."""
        try:
            return json.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise SeglabError(f"{path} is damaged ({error}). Use another name.") from error

    def write_json(self, path: Path, content: dict[str, Any]) -> None:
        """Write one of the folder's JSON files atomically."""
        with whole_file(path) as file:
            file.write(json.dumps(content, indent=2).encode() + b"\n")

    def write_config(self, config: dict[str, Any]) -> None:
        """Write config.yaml."""
        with whole_file(self.path / "config.yaml") as file:
            yaml.safe_dump(config, file, encoding="utf-8", allow_unicode=True, sort_keys=False)

    def record_attempt(self, command: Sequence[str], step: int, identity: dict[str, Any]) -> None:
        """Add this start to run.json. `identity` is what a later start must match."""
        attempt = {
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "from_step": step,
            "command": shlex.join(command),
            "versions": _versions(),
        }
        attempts = [*self.read_record()["attempts"], attempt]
        self.write_json(self.record, {"attempts": attempts, **identity})

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Append seglab's messages to train.log."""
        handler = logging.FileHandler(self.path / "train.log", encoding="utf-8", delay=True)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logging.getLogger("seglab").addHandler(handler)
        try:
            yield
        finally:
            logging.getLogger("seglab").removeHandler(handler)
            handler.close()


@contextmanager
def claim_folder(output_dir: Path, name: str | None) -> Iterator[RunFolder]:
    """Hold the run's folder against other processes. Without a name it is a new one."""
    folder = make_folder(output_dir, name)
    lock = filelock.FileLock(folder.path / ".lock")
    try:
        lock.acquire(timeout=SECONDS_TO_WAIT_FOR_LOCK)
    except filelock.Timeout:
        raise SeglabError(
            f"Another process is training in {folder.path}. Wait for it, stop it, or use "
            "another name."
        ) from None
    try:
        _mark_as_ours(folder)
        yield folder
    finally:
        lock.release()
        never_began = not (folder.path / "curves.csv").exists() and not folder.last.exists()
        if name is None and never_began:
            shutil.rmtree(folder.path, ignore_errors=True)


def make_folder(output_dir: Path, name: str | None) -> RunFolder:
    """The named folder, or a new one that is named by the time."""
    try:
        if name is not None:
            (output_dir / name).mkdir(parents=True, exist_ok=True)
            return RunFolder(output_dir / name, name)
        output_dir.mkdir(parents=True, exist_ok=True)
        return _new_folder(output_dir)
    except OSError as error:
        raise SeglabError(
            f"Cannot make a run folder in {output_dir}: {error.strerror}. "
            "Set output_dir to a folder that you may write to."
        ) from error


def _new_folder(output_dir: Path) -> RunFolder:
    stamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    names = itertools.chain([stamp], (f"{stamp}-{number}" for number in itertools.count(2)))
    while True:
        name = next(names)
        with suppress(FileExistsError):
            (output_dir / name).mkdir()
            return RunFolder(output_dir / name, name)


def _mark_as_ours(folder: RunFolder) -> None:
    if folder.record.exists():
        return
    if any(folder.path.glob("*/job.json")):
        raise SeglabError(
            f"{folder.path} holds a sweep. Repeat its command with -m, or use another name."
        )
    foreign = [name for name in RESULTS if (folder.path / name).exists()]
    if foreign:
        raise SeglabError(
            f"{folder.path} holds {', '.join(foreign)} but no run.json, so it is not a run that "
            "seglab can continue. Use another name."
        )
    folder.write_json(folder.record, folder.read_record())


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
