"""Logging learning curves to CSV and TensorBoard, continuing them when a run resumes."""

from __future__ import annotations

import csv
import io
import math
import os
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

OnFailure = Callable[[OSError], None]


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
        external = self.external or []
        return external if isinstance(external, list) else [external]


class TensorBoardWriter(SummaryWriter):
    """A SummaryWriter without a thread, so that `flush` reports a full disk to its caller."""

    def __init__(self, folder: Path, step: int) -> None:
        self.events = _EventFile(folder)
        super().__init__(str(folder))
        self.all_writers: Any = {self.log_dir: self.events}
        # These two make TensorBoard discard the points after `step` that earlier files hold.
        self.events.add_event(Event(file_version="brain.Event:2"), step + 1)
        self.events.add_event(Event(session_log=SessionLog(status=SessionLog.START)), step + 1)

    def _get_file_writer(self) -> FileWriter:
        return self.events


class _EventFile(FileWriter):
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        # TensorBoard reads a run's files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._folder, self.event_writer = folder, RecordWriter((folder / name).open("ab"))

    def get_logdir(self) -> str:
        return str(self._folder)

    def add_event(self, event: Event, step: Any = None, walltime: float | None = None) -> None:
        event.wall_time, event.step = walltime or time.time(), int(step or 0)
        self.event_writer.write(event.SerializeToString())


class CurveLogger(Logger):
    """A Lightning logger that appends metrics to curves.csv and to TensorBoard.

    `monitor` names the main validation metric. When a run resumes from `step`, anything logged
    after it is dropped. So are that step's validation metrics, because it is validated again.
    """

    name = "lightning"
    version = 0

    def __init__(
        self, folder: Path, tensorboard: bool, monitor: str, step: int, on_failure: OnFailure
    ) -> None:
        super().__init__()
        self._path, self._on_failure = folder / "curves.csv", on_failure
        built_in = ("train/loss", "train/lr", "train/data_wait", monitor)
        self._column_of = {name: name.partition("/")[2] for name in built_in}
        self._columns = dict.fromkeys(["step", "epoch", *self._column_of.values()])
        self._rewrite(step, score=self._column_of[monitor])
        # Callbacks that log images look for TensorBoard's writer under this name.
        self.experiment = TensorBoardWriter(folder / "tensorboard", step) if tensorboard else None

    @property
    def save_dir(self) -> str:
        return str(self._path.parent)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing, since config.yaml already holds the hyperparameters."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Log the metrics of a task or callback at `step + 1`, as Lightning counts from 0."""
        if others := {k: x for k, x in metrics.items() if k not in ("epoch", *self._column_of)}:
            self.add((step or 0) + 1, others)

    def add(self, step: int, values: Mapping[str, float], **csv_only: float) -> None:
        """Append a row of metrics for this step to curves.csv, and log them to TensorBoard."""
        row = {self._column_of.get(k, k): f"{x:.6g}" for k, x in {**values, **csv_only}.items()}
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

    def finalize(self, status: str) -> None:
        if self.experiment is not None:
            with suppress(OSError):  # `add` has already reported any write error.
                self.experiment.events.close()

    def _rewrite(self, step: float = math.inf, score: str = "") -> None:
        """Rewrite curves.csv with the current columns, up to `step` but without its `score`."""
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
