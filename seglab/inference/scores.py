"""Scores of a whole split, and the confusion matrix that they come from."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from rich.table import Table
from rich.text import Text
from torch import Tensor

from seglab.errors import DataError
from seglab.inference.outputs import drafted
from seglab.labels import LabelScheme
from seglab.sample import Array
from seglab.wording import counted

PIXELS_AT_ONCE = 2**22
MOST_ROWS_SHOWN = 200
TITLES = {
    "miou": "mIoU",
    "accuracy": "accuracy",
    "pixel_accuracy": "pixel accuracy",
    "top5_accuracy": "top-5 accuracy",
    "mean_class_accuracy": "mean class accuracy",
    "class_iiou": "class iIoU",
    "category_iou": "category IoU",
    "category_iiou": "category iIoU",
}


class ConfusionMatrix:
    """Counts of pixels by true class (rows) and predicted class (columns).

    Ignored and void truth counts nowhere. Predicting void on a real class is a miss.
    """

    def __init__(self, labels: LabelScheme, device: torch.device | str = "cpu") -> None:
        self.labels = labels
        self.counts = torch.zeros((labels.num_classes,) * 2, dtype=torch.int64, device=device)

    def update(self, truth: Tensor, prediction: Tensor) -> None:
        """Count two maps of class numbers that have the same shape."""
        if truth.shape != prediction.shape:
            raise ValueError(f"Truth is {tuple(truth.shape)}, not {tuple(prediction.shape)}.")
        parts = (maps.flatten().split(PIXELS_AT_ONCE) for maps in (truth, prediction))
        for true, predicted in zip(*parts, strict=True):
            self.counts += self._count(*(p.to(self.counts.device).int() for p in (true, predicted)))

    def _count(self, true: Tensor, predicted: Tensor) -> Tensor:
        classes = self.labels.num_classes
        unscored = true == self.labels.ignore_label
        if self.labels.void_class is not None:
            unscored |= true == self.labels.void_class
        # Unscored pixels go to a spare cell, which is quicker than picking out the others.
        cells = (true * classes + predicted).masked_fill_(unscored, classes**2)
        stray = ((true < 0) | (true >= classes) | (predicted >= classes)) & ~unscored
        if stray.any():
            raise DataError(
                f"Cannot score class {int(predicted[stray][0])} against label "
                f"{int(true[stray][0])}: the label scheme has {classes} classes. Check "
                "dataset.classes and the model's outputs, and run `seglab check`."
            )
        return torch.bincount(cells, minlength=classes**2 + 1)[:-1].view(classes, classes)

    def iou(self) -> Array:
        """Intersection over union of each class; NaN where it is neither present nor predicted."""
        values = iou_of(self.counts.cpu().numpy())
        if self.labels.void_class is not None:
            values[self.labels.void_class] = np.nan
        return values

    def miou(self) -> float:
        """The mean over the classes that have an IoU."""
        return mean_of(self.iou())


def ratio(part: Any, whole: Any) -> Array:
    """`part / whole`, and NaN where there is nothing to divide by."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(np.true_divide(part, whole))


def iou_of(counts: Array) -> Array:
    """Each class's intersection over union, from a confusion matrix."""
    hits = counts.diagonal()
    return ratio(hits, counts.sum(0) + counts.sum(1) - hits)


def mean_of(values: Iterable[float]) -> float:
    """The mean of the values that are not NaN; NaN if there are none."""
    known = [float(value) for value in values if not math.isnan(value)]
    return math.fsum(known) / len(known) if known else math.nan


def percent(value: float) -> str:
    """A score from 0 to 1 as tables show it."""
    return "n/a" if math.isnan(value) else f"{100 * value:.2f}"


@dataclass(frozen=True)
class Scores:
    """The result of scoring a split. Scores run from 0 to 1; NaN means that one does not apply."""

    name: Literal["miou", "accuracy"]
    value: float
    per_class: Mapping[str, float]
    samples: int
    split: str
    protocol: Mapping[str, Any]
    others: Mapping[str, float] = field(default_factory=dict)
    """Further scores of the whole split, such as top-5 accuracy."""
    breakdowns: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Further scores by class or category."""

    def to_dict(self) -> dict[str, Any]:
        """The content of metrics.json, with None for NaN."""
        breakdowns = {"per_class": self.per_class, **self.breakdowns}
        return {
            **_without_nan({self.name: self.value, **self.others}),
            **{name: _without_nan(values) for name, values in breakdowns.items()},
            "samples": self.samples,
            "split": self.split,
            "protocol": dict(self.protocol),
        }

    def write(self, path: Path) -> None:
        """Write metrics.json, whole or not at all."""
        with drafted(path) as draft:
            draft.write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")

    def table(self) -> Table:
        """The scores in per cent: by class, then over the split."""
        rows = list(self.per_class.items())
        title = f"{self.split}, {counted(self.samples, 'image')}"
        table = Table(title=Text(title), min_width=32)
        if len(rows) > MOST_ROWS_SHOWN:
            rows = sorted(rows, key=lambda row: (math.isnan(row[1]), row[1]))[:20]
            table.caption = "The weakest classes; metrics.json has all."
        table.add_column("class")
        table.add_column("IoU %" if self.name == "miou" else "accuracy %", justify="right")
        for name, value in rows:
            table.add_row(Text(name), percent(value))
        table.add_section()
        table.add_row(TITLES[self.name], percent(self.value), style="bold")
        for name, value in self.others.items():
            table.add_row(TITLES.get(name, name), percent(value))
        return table


def _without_nan(values: Mapping[str, float]) -> dict[str, float | None]:
    return {name: None if math.isnan(value) else float(value) for name, value in values.items()}
