"""seglab's checkpoint format: tensors and plain values only, so loading one runs no code."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import torch
from torch import Tensor, nn

from seglab.checkpoint.migration import FORMAT_VERSION, from_format_1
from seglab.checkpoint.run_folder import find_checkpoint
from seglab.core.errors import SeglabError
from seglab.core.files import atomic_write
from seglab.core.task_kinds import TASK_KINDS, TaskKind, TaskName
from seglab.labels import LabelScheme
from seglab.splits.record import ROW, DataRecord

TRAINED_SIDES = ("least side", "greatest side")
"""The keys of `Checkpoint.data` that give the range of the training images' shorter sides."""
RECORD_PARTS = ("train", "val", "inherited")
STORED_RECORD = "pictures"
"""The key under which a checkpoint file stores the hashes of the train and val images."""
COPY_AGAIN = "Copy it from its run again."


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A checkpoint file's contents: all that is needed to evaluate, predict and export."""

    config: dict[str, Any]
    labels: LabelScheme
    task: TaskName
    input_channels: int
    weights: dict[str, Tensor] = field(repr=False)
    """The state dict to evaluate. If the run uses an EMA of the weights, this is the EMA."""
    step: int
    data: dict[str, Any] = field(default_factory=dict)
    """The number of images in the run's dataset, and a fingerprint (hash) of that data."""
    record: DataRecord | None = field(default=None, repr=False)
    """Hashes of the training and validation images. None in files of format version 1."""
    scores: dict[str, Any] | None = None
    """The validation scores of the saved weights. They are stored in best.ckpt."""
    resume: dict[str, Any] | None = field(default=None, repr=False)
    """The optimiser and other state needed to resume training. Only last.ckpt has it."""

    @property
    def task_kind(self) -> TaskKind:
        return TASK_KINDS[self.task]


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write a checkpoint atomically."""
    content = {item.name: getattr(checkpoint, item.name) for item in fields(checkpoint)}
    content |= {"format_version": FORMAT_VERSION, "labels": checkpoint.labels.to_dict()}
    content[STORED_RECORD] = None
    if (record := content.pop("record")) is not None:
        rows = {part: np.ascontiguousarray(getattr(record, part)) for part in RECORD_PARTS}
        content[STORED_RECORD] = {part: torch.tensor(x.view(np.uint8)) for part, x in rows.items()}
        content[STORED_RECORD]["divided"] = record.divided
    with atomic_write(path) as file:
        torch.save(content, file)


def load_checkpoint(path: Path | str) -> Checkpoint:
    """Read a checkpoint onto the CPU."""
    path = find_checkpoint(path)
    content = _read(path)
    if not isinstance(content, dict) or "format_version" not in content:
        raise SeglabError(f"{path} is not a seglab checkpoint. Use one that `seglab train` wrote.")
    version = content.pop("format_version")
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise SeglabError(
            f"{path} has format version {version!r:.20}, and this seglab reads up to "
            f"{FORMAT_VERSION}. Use the seglab release that wrote it."
        )
    try:
        if version == 1:
            content["config"] = from_format_1(content["config"])
        if not all(isinstance(value, str | int) for value in dict.values(content["data"])):
            raise ValueError("its record of the data is malformed")
        content["labels"] = pydantic.TypeAdapter(LabelScheme).validate_python(content["labels"])
        if (record := content.pop(STORED_RECORD, None)) is not None:
            rows = {part: record[part].view(-1).numpy().view(ROW) for part in RECORD_PARTS}
            content["record"] = DataRecord(**rows, divided=bool(record["divided"]))
        return Checkpoint(**content)
    except pydantic.ValidationError:  # Its message would quote the whole input, however long.
        raise SeglabError(f"{path}: its labels are malformed. {COPY_AGAIN}") from None
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise SeglabError(f"{path} is incomplete ({error}). {COPY_AGAIN}") from error


def _read(path: Path) -> Any:
    if path.suffix.lower() == ".onnx":
        raise SeglabError(
            f"{path} is an ONNX export, which runs in ONNX Runtime and not in seglab. Give the "
            "folder of the run that it was exported from, or a .ckpt file."
        )
    try:
        _verify_archive(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise SeglabError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # torch's parser raises many types of exception.
        raise SeglabError(f"{path} is damaged, or not a seglab checkpoint. {COPY_AGAIN}") from error


def _verify_archive(path: Path) -> None:
    """Raise unless the file is an intact, uncompressed zip archive, like those of `torch.save`.

    `torch.load` does not verify checksums. Older torch releases also load legacy files and
    TorchScript programs even with `weights_only=True`, and such a program can write files.
    """
    with path.open("rb") as file, zipfile.ZipFile(path) as archive:
        if file.read(4) != b"PK\x03\x04":
            raise ValueError("It does not begin as an archive.")
        if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
            raise ValueError("It unpacks to more than its own size.")
        if (damaged := archive.testzip()) is not None:
            raise ValueError(f"The checksum of {damaged} is wrong.")
        file.seek(0)  # Use torch's zip reader, as a crafted archive can hide members from zipfile.
        if "constants.pkl" in torch._C.PyTorchFileReader(file).get_all_records():
            raise ValueError("It is a TorchScript program.")


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's state dict on the CPU, as checkpoints store it."""
    return {name: value.cpu() for name, value in model.state_dict().items()}
