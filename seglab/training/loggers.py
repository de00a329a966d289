"""Logging learning curves to CSV and TensorBoard, continuing them when a run resumes."""

from __future__ import annotations

import csv
import io
import math
import os
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

from seglab.core.errors import ConfigError
from seglab.core.files import atomic_write
from seglab.core.value_ranges import PositiveInt


class TensorBoardWriter(SummaryWriter):
    """A SummaryWriter that writes synchronously, so that the caller can handle a full disk.

    For a resumed run, it tells TensorBoard to discard previously logged points from `first_step`
    on.
    """

    file_writer: Any
    all_writers: Any

    def __init__(self, folder: Path, first_step: int) -> None:
        self._events = _EventFile(folder)
        super().__init__(str(folder))
        self._events.add_event(Event(file_version="brain.Event:2"), first_step)
        self._events.add_event(Event(session_log=SessionLog(status=SessionLog.START)), first_step)

    def close(self) -> None:
        with suppress(OSError):  # Any write error was already reported by `flush`.
            self._events.close()

    def _get_file_writer(self) -> FileWriter:
        self.file_writer, self.all_writers = self._events, {self.log_dir: self._events}
        return self._events


class _EventFile(FileWriter):
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        # TensorBoard reads a run's files in the order of their names.
        seconds, fraction = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.{fraction:09}.{socket.gethostname()}.{os.getpid()}"
        self._folder, self._records = folder, RecordWriter((folder / name).open("ab"))

    def get_logdir(self) -> str:
        return str(self._folder)

    def add_event(
        self, event: Event, step: int | None = None, walltime: float | None = None
    ) -> None:
        event.wall_time, event.step = walltime or time.time(), int(step or 0)
        self._records.write(event.SerializeToString())

    def flush(self) -> None:
        self._records.flush()

    def close(self) -> None:
        self._records.close()


@dataclass(frozen=True, kw_only=True)
class Logging:
    """The `logger.*` options: how often training metrics are logged, and where to."""

    every: PositiveInt = 10
    tensorboard: bool = True
    progress_bar: bool = True
    external: Any = None
    """An additional Lightning logger, such as `WandbLogger`, or a list of them."""

    def __post_init__(self) -> None:
        if not all(isinstance(logger, Logger) for logger in self.loggers):
            raise ConfigError("external must be a Lightning logger, given by its _target_.")

    @property
    def loggers(self) -> list[Logger]:
        """The user's additional Lightning loggers (the `external` option), always as a list."""
        external = self.external or []
        return external if isinstance(external, list) else [external]


class CurveLogger(Logger):
    """A Lightning logger that appends metrics to curves.csv and to TensorBoard.

    `monitor` names the main validation metric. When a run resumes from `step`, anything logged
    after that step is dropped first. So are that step's validation metrics, because it is validated
    again.
    """

    name = "lightning"
    version = 0

    def __init__(
        self,
        folder: Path,
        tensorboard: bool,
        monitor: str,
        step: int,
        on_failure: Callable[[OSError], None],
    ) -> None:
        super().__init__()
        self._on_failure = on_failure
        self._path = folder / "curves.csv"
        built_in = ("train/loss", "train/lr", "train/data_wait", monitor)
        self._column_of = {name: name.partition("/")[2] for name in built_in}
        self._columns = dict.fromkeys(["step", "epoch", *self._column_of.values()])
        self._rewrite(step, score=self._column_of[monitor])
        # Callbacks that log images look for TensorBoard's writer under this name.
        self.experiment = (
            TensorBoardWriter(folder / "tensorboard", step + 1) if tensorboard else None
        )

    @property
    def save_dir(self) -> str:
        return str(self._path.parent)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing, since config.yaml already holds the hyperparameters."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Log the metrics of a task or callback at `step + 1`, as Lightning counts from 0."""
        already_logged = {"epoch", *self._column_of}
        if others := {name: x for name, x in metrics.items() if name not in already_logged}:
            self.add((step or 0) + 1, others)

    def add(self, step: int, values: Mapping[str, float], epoch: float | None = None) -> None:
        """Append a row of metrics for this step to curves.csv, and log them to TensorBoard."""
        row = {self._column_of.get(name, name): f"{x:.6g}" for name, x in values.items()}
        if epoch is not None:
            row["epoch"] = f"{epoch:.6g}"
        if not row.keys() <= self._columns.keys():
            self._columns |= dict.fromkeys(row)
            self._rewrite()
        try:
            with self._path.open("a", encoding="utf-8", newline="") as file:
                self._writer(file).writerow({"step": step, **row})
            if self.experiment is not None:
                for name, value in values.items():
                    self.experiment.add_scalar(name, value, step)
                self.experiment.flush()
        except OSError as error:
            self._on_failure(error)

    def close(self) -> None:
        """Close the TensorBoard file."""
        if self.experiment is not None:
            self.experiment.close()

    def _rewrite(self, step: float = math.inf, score: str = "") -> None:
        """Rewrite curves.csv with the current columns, dropping the rows after `step`.

        The row of `step` itself is dropped too if it has a value in the column `score`.
        """
        text = self._path.read_text(encoding="utf-8-sig") if self._path.exists() else ""
        # The last piece is empty, or a row that a kill cut short.
        reader = csv.DictReader(text.split("\n")[:-1])
        rows = [row for row in reader if (row.get("step") or "").isdigit() and None not in row]
        rows = [row for row in rows if int(row["step"]) < (step if row.get(score) else step + 1)]
        self._columns |= dict.fromkeys(reader.fieldnames or ())
        writer = self._writer(table := io.StringIO())
        writer.writeheader()
        writer.writerows(rows)
        with atomic_write(self._path) as file:
            file.write(table.getvalue().encode())

    def _writer(self, file: Any) -> csv.DictWriter[str]:
        return csv.DictWriter(file, list(self._columns), lineterminator="\n")
