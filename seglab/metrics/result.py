"""The scores of a split, and the `Result` that `seglab.train` and `seglab.evaluate` return."""

from __future__ import annotations

import base64
import html
import io
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seglab.core.console import Console
from seglab.metrics.scores import Scores

IMAGES = ("predictions.png", "worst.png")


@dataclass(frozen=True)
class Result:
    """A folder of results and its metrics.json. A notebook shows scores and predictions."""

    folder: Path
    metrics: dict[str, Any] = field(repr=False)

    def __fspath__(self) -> str:
        """Return the folder, so that a run's result can be passed as a checkpoint."""
        return str(self.folder)

    @property
    def scores(self) -> Scores | None:
        return Scores.from_dict(self.metrics) if self.metrics.get("samples") else None

    @property
    def score(self) -> float:
        """The main score, such as the mIoU, from 0 to 1. NaN if nothing was scored."""
        return self.scores.value if self.scores else math.nan

    def print(self) -> None:
        """Print the table of scores."""
        if self.scores and not (console := Console()).is_jupyter:  # Jupyter calls _repr_html_.
            console.print(self.scores.table())

    def _repr_html_(self) -> str:
        text = io.StringIO()
        if self.scores:
            Console(file=text, width=100, force_jupyter=False).print(self.scores.table())
        files = [self.folder / name for name in IMAGES if (self.folder / name).is_file()]
        encoded = (base64.b64encode(file.read_bytes()).decode() for file in files)
        images = "".join(f'<img src="data:image/png;base64,{data}">' for data in encoded)
        return f"<pre>{html.escape(f'{text.getvalue()}{self.folder}')}</pre>{images}"
