"""seglab's checkpoint format: tensors and plain values only, so loading one runs no code."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn

from seglab.errors import SeglabError
from seglab.labels import LabelScheme
from seglab.sample import Task

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """Enough to score, predict and export; with `resume`, also to continue training."""

    config: dict[str, Any]
    labels: LabelScheme
    task: Task
    input_channels: int
    weights: dict[str, Tensor] = field(repr=False)
    """The weights that are scored: the averaged ones, where the run keeps an average."""
    step: int
    data: dict[str, Any] = field(default_factory=dict)
    """The counts and the fingerprint of the data that it was trained on."""
    scores: dict[str, Any] | None = None
    """The validation scores of `weights`, in the best checkpoint."""
    resume: dict[str, Any] | None = field(default=None, repr=False)
    """The optimiser's state and the like, in the last checkpoint."""


@contextmanager
def whole_file(path: Path) -> Iterator[IO[bytes]]:
    """Write `path` so that a kill or a full disk leaves the old file or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError.
        raise SeglabError(
            f"Cannot write {path}: {error.__context__ or error}. Free some space or mend the "
            "permissions; what was saved before is intact."
        ) from error
    finally:
        if partial.exists():
            partial.unlink()


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write a checkpoint atomically."""
    content = {item.name: getattr(checkpoint, item.name) for item in fields(checkpoint)}
    content |= {"format_version": FORMAT_VERSION, "labels": checkpoint.labels.to_dict()}
    with whole_file(path) as file:
        torch.save(content, file)


def find_checkpoint(path: Path | str) -> Path:
    """The existing checkpoint file that a user means. A run's folder stands for its best one."""
    path = Path(path).expanduser()
    if (path / "checkpoints").is_dir():
        path = path / "checkpoints" / "best.ckpt"
    if not path.is_file():
        raise SeglabError(
            f"There is no checkpoint file at {path}. A run leaves checkpoints/best.ckpt and "
            "checkpoints/last.ckpt in its folder."
        )
    return path


def load_checkpoint(path: Path | str) -> Checkpoint:
    """Read a checkpoint onto the CPU."""
    path = find_checkpoint(path)
    content = _read(path)
    if not isinstance(content, dict) or "format_version" not in content:
        raise SeglabError(f"{path} is not a seglab checkpoint. Use one that `seglab train` wrote.")
    version = content.pop("format_version")
    if version != FORMAT_VERSION:
        raise SeglabError(
            f"{path} has format version {version}, and this seglab reads version "
            f"{FORMAT_VERSION}. Use the seglab release that wrote it."
        )
    try:
        content["labels"] = LabelScheme.from_dict(content["labels"])
        return Checkpoint(**content)
    except (KeyError, TypeError) as error:
        raise SeglabError(f"{path} is incomplete ({error}). Copy it from its run again.") from error


def _read(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise SeglabError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # torch raises whatever its parser trips over.
        raise SeglabError(
            f"{path} is damaged, or is not a seglab checkpoint. Copy it from its run again."
        ) from error


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """A model's state on the CPU, as checkpoints hold it."""
    return {name: value.cpu() for name, value in model.state_dict().items()}
