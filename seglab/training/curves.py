"""Learning curves in CSV and TensorBoard, which carry on where a resumed run does."""

from __future__ import annotations

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seglab.errors import ConfigError
from seglab.files import whole_file


@dataclass(frozen=True, kw_only=True)
class Logging:
    """The `logger` group."""

    every: int = 10
    tensorboard: bool = True
    progress_bar: bool = True
    external: Any = None

    def __post_init__(self) -> None:
        if self.every < 1:
            raise ConfigError(f"every must be 1 or more, not {self.every}.")
        if self.external is not None and not hasattr(self.external, "log_metrics"):
            raise ConfigError("external must be a Lightning logger, given by its _target_.")


class Curves:
    """Writes points as they come. Points after `step`, left by a killed run, are dropped first."""

    def __init__(self, folder: Path, logging: Logging, score: str, step: int, steps: int) -> None:
        self._score = score
        self._columns = ["step", "epoch", "loss", "lr", "data_wait", score]
        self._path = folder / "curves.csv"
        self._earlier = self._cut_back(step, steps)
        self._external = logging.external
        self._board = None
        if logging.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)

    def _cut_back(self, step: int, steps: int) -> list[dict[str, str]]:
        text = self._path.read_text(encoding="utf-8-sig") if self._path.exists() else ""
        # The last piece is empty, or a row that a kill cut short.
        rows = csv.DictReader(text.split("\n")[1:-1], self._columns)
        kept = [row for row in rows if row["step"].isdigit() and int(row["step"]) <= step]
        # The last validation gives the result, so a run that has none must do it again.
        kept = [row for row in kept if not (int(row["step"]) == steps and row[self._score])]
        lines = [self._line({name: name for name in self._columns}), *map(self._line, kept)]
        with whole_file(self._path) as file:
            file.write("".join(lines).encode())
        return kept

    def _line(self, row: dict[str, Any]) -> str:
        return ",".join(str(row.get(name, "")) for name in self._columns) + "\n"

    def scored_earlier(self, step: int) -> bool:
        """Whether an earlier attempt completed the validation of this step."""
        return any(int(row["step"]) == step and row[self._score] for row in self._earlier)

    def add(self, step: int, epoch: float, **values: float) -> None:
        """Record one point of some of the curves."""
        row = {name: f"{value:.6g}" for name, value in {"epoch": epoch, **values}.items()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(self._line({"step": step, **row}))
        if self._board is not None:
            for name, value in values.items():
                group = "val" if name == self._score else "train"
                self._board.add_scalar(f"{group}/{name}", value, step)
            self._board.flush()
        if self._external is not None:
            self._external.log_metrics(values, step)

    def close(self, status: str) -> None:
        """End the curves with a status in Lightning's words: "success" or "failed"."""
        if self._board is not None:
            self._board.close()
        if self._external is not None:
            self._external.finalize(status)
