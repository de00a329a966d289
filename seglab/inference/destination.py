"""Where a command's folder of results goes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from seglab.core.errors import ConfigError
from seglab.core.files import Output, is_run, keep_out_of_runs, new_folder

MASKS, OVERLAYS, POLYGONS, PROBABILITIES = "masks", "overlays", "polygons", "probabilities"
FOLDERS = (MASKS, OVERLAYS, POLYGONS, PROBABILITIES)
TABLE, AREAS = "predictions.csv", "areas.csv"
"""What `predict` may write in its folder."""


@dataclass(frozen=True, kw_only=True)
class Destination:
    """The options that say where a command writes its folder of results."""

    checkpoint: Path
    output: Path | None = None
    output_dir: Path = Path("outputs")
    overwrite: bool = False

    @property
    def place(self) -> Path:
        """The folder that the results will be in, or below."""
        return self.output or self.output_dir

    @contextmanager
    def folder(self, command: str) -> Iterator[Output]:
        """`output`, or a new folder named by the time. One made for nothing is removed again."""
        if self.output is not None and is_run(self.output):
            raise ConfigError(
                f"output={self.output} is a run's folder, whose files these results would be "
                "taken for. Choose another output."
            )
        keep_out_of_runs(self.place, but=self.checkpoint)
        folder = self.output or new_folder(self.output_dir, f"{command}-")
        try:
            yield Output(folder, of_run=self.checkpoint)
        finally:
            if self.output is None:
                with suppress(OSError):
                    folder.rmdir()


@dataclass(frozen=True, kw_only=True)
class PredictOptions(Destination):
    """The keys of `seglab predict`."""

    input: Path
    format: Literal["palette", "cityscapes"] = "palette"
    overlays: bool = True
    polygons: bool = False
    probabilities: bool = False
