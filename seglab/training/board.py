"""TensorBoard's writer without its thread, which answers a full disk with a traceback."""

from __future__ import annotations

import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter


class Board(SummaryWriter):
    """Writes in the caller's thread. Earlier files' points from `first_step` on are void."""

    file_writer: Any
    all_writers: Any

    def __init__(self, folder: Path, first_step: int) -> None:
        self._events = _EventFile(folder)
        super().__init__(str(folder))
        self._events.add_event(Event(file_version="brain.Event:2"), first_step)
        self._events.add_event(Event(session_log=SessionLog(status=SessionLog.START)), first_step)

    def close(self) -> None:
        with suppress(OSError):  # It was reported when the points were flushed.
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
