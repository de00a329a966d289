"""The scores of a split, and the `Result` that `seglab.train` and `seglab.evaluate` return."""

from __future__ import annotations

import base64
import html
import io
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Group
from rich.table import Table
from rich.text import Text

from seglab.core.console import Console
from seglab.core.formatting import counted
from seglab.core.sample import Array

MAX_ROWS_SHOWN = 200
ABSENT_SHOWN = 12
BY_CLASS = {"miou": "IoU", "map": "AP"}
IN_COLUMNS = ("dice", "f1", "precision", "recall")
PROTOCOL_NOTES = {
    "skipped_files": "Unreadable, and left out: {:,}.",
    "left_out_as_trained_on": "Left out, as the model was trained on them: {:,}.",
    "trained_on": "Not a held-out score: the model was trained on {:,} of these.",
    "limit_val_batches": "Only a part of the split was scored: trainer.limit_val_batches={}.",
    "unverified": "The checkpoint cannot tell whether it was trained on these.",
}
TITLES = {
    "miou": "mIoU",
    "accuracy": "accuracy",
    "map": "mAP",
    "dice": "Dice",
    "f1": "F1",
    "micro_f1": "micro F1",
    "precision": "precision",
    "recall": "recall",
    "pixel_accuracy": "pixel accuracy",
    "top5_accuracy": "top-5 accuracy",
    "mean_class_accuracy": "mean class accuracy",
    "class_iiou": "class iIoU",
    "category_iou": "category IoU",
    "category_iiou": "category iIoU",
}


def ratio(part: Any, whole: Any) -> Array:
    """Return `part / whole`, which is NaN without a warning where both are 0."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(np.true_divide(part, whole))


def mean_of(values: Iterable[float]) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    known = [float(value) for value in values if not math.isnan(value)]
    return math.fsum(known) / len(known) if known else math.nan


def percent(value: float) -> str:
    """Format a score from 0 to 1 as a percentage."""
    return "n/a" if math.isnan(value) else f"{100 * value:.2f}"


@dataclass(frozen=True)
class Scores:
    """The result of scoring a split. Scores run from 0 to 1; NaN means that one does not apply."""

    name: str
    """The name of the main metric, such as `miou`."""
    value: float
    per_class: Mapping[str, float]
    samples: int
    split: str
    protocol: Mapping[str, Any]
    """The conditions of the measurement, such as the label scheme, resolution and TTA."""
    others: Mapping[str, float] = field(default_factory=dict)
    """Further scores of the whole split, such as Dice."""
    breakdowns: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Further scores by class or category."""
    loss: float | None = None
    """The mean cross-entropy of a labelled pixel or image."""
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of the main metric."""
    groups: int | None = None
    """How many independent groups the samples form."""

    def to_dict(self) -> dict[str, Any]:
        """Return the content of metrics.json, with None for NaN."""
        breakdowns = {"per_class": self.per_class, **self.breakdowns}
        return {
            "metric": self.name,
            **_without_nan({self.name: self.value}),
            "interval": self.interval and list(self.interval),
            **_without_nan({**self.others, "loss": math.nan if self.loss is None else self.loss}),
            **{name: _without_nan(values) for name, values in breakdowns.items()},
            "not_scored": self.not_scored,
            "samples": self.samples,
            "groups": self.groups,
            "split": self.split,
            "protocol": dict(self.protocol),
        }

    @classmethod
    def from_dict(cls, metrics: Mapping[str, Any]) -> Scores:
        """Rebuild the scores from the content of metrics.json."""
        name = metrics["metric"]
        breakdowns = {
            key: {row: math.nan if x is None else x for row, x in values.items()}
            for key, values in metrics.items()
            if key.startswith("per_")
        }
        return cls(
            name=name,
            value=metrics[name],
            per_class=breakdowns.pop("per_class"),
            others={
                key: x
                for key, x in metrics.items()
                if key in TITLES and key != name and x is not None
            },
            breakdowns=breakdowns,
            interval=metrics.get("interval") and tuple(metrics["interval"]),
            loss=metrics.get("loss"),
            groups=metrics.get("groups"),
            **{key: metrics[key] for key in ("samples", "split", "protocol")},
        )

    @property
    def title(self) -> str:
        """The name of the main metric as it is printed, such as `mIoU`."""
        return TITLES.get(self.name, self.name)

    @property
    def not_scored(self) -> list[str]:
        """The classes that are absent from the split, and so are left out of the means."""
        return [name for name, value in self.per_class.items() if math.isnan(value)]

    def with_protocol(self, **entries: Any) -> Scores:
        """Return a copy with these entries added to the protocol. None removes an entry."""
        merged = {**self.protocol, **entries}
        return replace(
            self, protocol={k: v for k, v in merged.items() if entries.get(k, 0) is not None}
        )

    def logged(self) -> dict[str, float]:
        """Return the scores of the whole split under their logged names, such as `val/miou`."""
        values = {self.name: self.value, "loss": self.loss, **self.others}
        return {f"{self.split}/{name}": x for name, x in values.items() if x is not None}

    def table(self) -> Group:
        """Return a table of the scores in per cent: by class, then for the whole split."""
        columns = {BY_CLASS.get(self.name, self.name): self.per_class}
        for name in IN_COLUMNS:
            if f"per_class_{name}" in self.breakdowns:
                columns[name] = self.breakdowns[f"per_class_{name}"]
        names = [name for name, value in self.per_class.items() if not math.isnan(value)]
        notes = list(self._notes())
        if len(names) > MAX_ROWS_SHOWN:
            names = sorted(names, key=self.per_class.__getitem__)[:20]
            notes.append("These are the weakest classes; metrics.json has all.")
        title = f"{self.split}, {counted(self.samples, 'image')}"
        table = Table("class", title=Text(title), min_width=32)
        for heading in columns:
            table.add_column(f"{TITLES.get(heading, heading)} %", justify="right")
        for name in names:
            table.add_row(Text(name), *(percent(values[name]) for values in columns.values()))
        table.add_section()
        means = (percent(self.others[name]) for name in list(columns)[1:])
        table.add_row(self.title, percent(self.value), *means, style="bold")
        for name, value in self.others.items():
            if name not in IN_COLUMNS:
                table.add_row(TITLES.get(name, name), percent(value))
        return Group(table, Text("\n".join(notes)))

    def _notes(self) -> Iterator[str]:
        if self.interval is not None:
            low, high = map(percent, self.interval)
            units = counted(self.groups or 0, "image" if self.groups == self.samples else "group")
            yield f"95% interval of the {self.title}: {low} to {high}, from {units}."
        if self.loss is not None:
            yield f"Loss (cross-entropy): {self.loss:.4f}."
        if absent := self.not_scored:
            more = f" and {len(absent) - ABSENT_SHOWN:,} more" if absent[ABSENT_SHOWN:] else ""
            yield f"Not scored, as {self.split} has none: {', '.join(absent[:ABSENT_SHOWN])}{more}."
        for key, note in PROTOCOL_NOTES.items():
            if key in self.protocol:
                yield note.format(self.protocol[key])


def _without_nan(values: Mapping[str, float]) -> dict[str, float | None]:
    return {name: float(value) if math.isfinite(value) else None for name, value in values.items()}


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
