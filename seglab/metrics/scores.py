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

FIGURES = ("predictions.png", "worst.png")
MAX_ROWS_SHOWN = 200
ABSENT_SHOWN = 12
FEWEST_IMAGES = 10
"""A score on fewer images than this is said to mean little."""
BY_CLASS = {"miou": "IoU", "map": "AP"}
IN_COLUMNS = ("dice", "f1", "precision", "recall")
PROTOCOL_NOTES = {
    "skipped_files": "Unreadable, and left out: {:,}.",
    "left_out_as_trained_on": "Left out, as the model was trained on them: {:,}.",
    "trained_on": "Not a held-out score: the model was trained on {:,} of these, or on copies.",
    "predicted_masks": "Not a true score: the labels of {:,} of these are unchanged predictions.",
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
    """Return `part / whole` element-wise. 0 / 0 gives NaN without a NumPy warning."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(np.true_divide(part, whole))


def class_iou(counts: Array, void_class: int | None = None) -> Array:
    """Return per-class IoU from a confusion matrix: NaN for `void_class` or an empty union."""
    hits = counts.diagonal()
    values = ratio(hits, counts.sum(0) + counts.sum(1) - hits)
    if void_class is not None:
        values[void_class] = np.nan
    return values


def mean_of(values: Iterable[float]) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    known = [float(value) for value in values if not math.isnan(value)]
    return math.fsum(known) / len(known) if known else math.nan


def percent(value: float | None) -> str:
    """Format a score from 0 to 1 as a percentage."""
    return "n/a" if value is None or math.isnan(value) else f"{100 * value:.2f}"


def labelled_pixels(share: float) -> str:
    """Describe the pixels that a score on sparse labels covers."""
    figure = np.format_float_positional(100 * share, 2, fractional=False, trim="-")
    return f"the {figure}% of pixels that are labelled"


@dataclass(frozen=True)
class Scores:
    """A model's metrics on one split. Scores run from 0 to 1, and are NaN where undefined."""

    name: str
    """The name of the main metric, such as `miou`."""
    value: float
    per_class: Mapping[str, float]
    samples: int
    split: str
    protocol: Mapping[str, Any]
    """The settings that the scores depend on: classes, resolution, test-time augmentation, etc."""
    others: Mapping[str, float] = field(default_factory=dict)
    """Secondary metrics over the whole split, such as Dice, by name."""
    breakdowns: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Secondary metrics for each class or category, as `{metric: {class name: score}}`."""
    loss: float | None = None
    """The cross-entropy, averaged over the labelled pixels (or images, in classification)."""
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of the main metric."""
    groups: int | None = None
    """The number of independent groups of images, such as patients, among the scored samples."""
    labelled_share: float | None = None
    """The share of the pixels that are labelled and so scored, if they are few, as with strokes."""

    def to_dict(self) -> dict[str, Any]:
        """Return the scores as the dict that is saved as metrics.json. NaN becomes None."""
        breakdowns = {"per_class": self.per_class, **self.breakdowns}
        return {
            "metric": self.name,
            **_without_nan({self.name: self.value}),
            "interval": self.interval and list(self.interval),
            **_without_nan({**self.others, "loss": math.nan if self.loss is None else self.loss}),
            **{name: _without_nan(values) for name, values in breakdowns.items()},
            "not_scored": [name for name, value in self.per_class.items() if math.isnan(value)],
            "samples": self.samples,
            "groups": self.groups,
            **({"labelled_share": self.labelled_share} if self.labelled_share else {}),
            "split": self.split,
            "protocol": dict(self.protocol),
        }

    @property
    def title(self) -> str:
        """The name of the main metric as it is printed, such as `mIoU`."""
        title, share = TITLES.get(self.name, self.name), self.labelled_share
        return f"{title} (on only {labelled_pixels(share)})" if share else title

    def with_protocol(self, **entries: Any) -> Scores:
        """Return a copy with updated `protocol` (evaluation settings). A None entry is removed."""
        merged = {**self.protocol, **entries}
        kept = {key: x for key, x in merged.items() if x is not None or key not in entries}
        return replace(self, protocol=kept)

    def logged(self) -> dict[str, float]:
        """Return the overall metrics to log, keyed by names such as `val/miou`."""
        values = {self.name: self.value, "loss": self.loss, **self.others}
        return {f"{self.split}/{name}": x for name, x in values.items() if x is not None}


def _without_nan(values: Mapping[str, float]) -> dict[str, float | None]:
    return {name: float(value) if math.isfinite(value) else None for name, value in values.items()}


def score_table(metrics: Mapping[str, Any]) -> Group:
    """Format a metrics.json dict as a Rich table of per-class and overall percentages."""
    main, per_class = metrics["metric"], metrics["per_class"]
    columns = [key for key in IN_COLUMNS if f"per_class_{key}" in metrics]
    names = [name for name, value in per_class.items() if value is not None]
    notes = list(_notes(metrics))
    if len(names) > MAX_ROWS_SHOWN:
        names = sorted(names, key=per_class.get)[:20]
        notes.append("These are the weakest classes; metrics.json has all.")
    title = f"{metrics['split']}, {counted(metrics['samples'], 'image')}"
    table = Table("class", title=Text(title), min_width=32)
    titles = TITLES | ({"dice": "F1"} if main == "accuracy" else {})  # Classifiers' name for Dice.
    for heading in (BY_CLASS.get(main, main), *columns):
        table.add_column(f"{titles.get(heading, heading)} %", justify="right")
    for name in names:
        values = (per_class[name], *(metrics[f"per_class_{key}"][name] for key in columns))
        table.add_row(Text(name), *map(percent, values))
    table.add_section()
    means = (percent(metrics[key]) for key in (main, *columns))
    table.add_row(TITLES.get(main, main), *means, style="bold")
    for key, value in metrics.items():
        if key in TITLES and key not in (main, *IN_COLUMNS) and value is not None:
            table.add_row(TITLES[key], percent(value))
    return Group(table, Text("\n".join(notes)))


def _notes(metrics: Mapping[str, Any]) -> Iterator[str]:
    if share := metrics.get("labelled_share"):
        yield (
            f"These scores cover only {labelled_pixels(share)}. Whole images may score far "
            "lower, as strokes avoid the edges of objects. To find out, label a few in full."
        )
    if metrics.get("interval"):
        low, high = map(percent, metrics["interval"])
        title, groups = TITLES.get(metrics["metric"], metrics["metric"]), metrics["groups"]
        units = counted(groups, "image" if groups == metrics["samples"] else "group")
        yield f"95% interval of the {title}: {low} to {high}, from {units}."
    if metrics["samples"] < FEWEST_IMAGES:
        yield f"A score on only {counted(metrics['samples'], 'image')} means little."
    if metrics.get("loss") is not None:
        yield f"Loss (cross-entropy): {metrics['loss']:.4f}."
    if absent := [name for name, value in metrics["per_class"].items() if value is None]:
        more = f" and {len(absent) - ABSENT_SHOWN:,} more" if absent[ABSENT_SHOWN:] else ""
        listed = ", ".join(absent[:ABSENT_SHOWN]) + more
        yield f"Not scored, as {metrics['split']} has none: {listed}."
    for key, note in PROTOCOL_NOTES.items():
        if key in metrics["protocol"]:
            yield note.format(metrics["protocol"][key])


@dataclass(frozen=True)
class Result:
    """What `seglab.train` and `seglab.evaluate` return: the output folder and its metrics.json.

    In a notebook, it is displayed as a table of scores and a figure of predictions.
    """

    folder: Path
    metrics: dict[str, Any] = field(repr=False)

    def __fspath__(self) -> str:
        """Return the folder's path, so that this object can be passed as a checkpoint path."""
        return str(self.folder)

    @property
    def score(self) -> float:
        """The main score, such as the mIoU, from 0 to 1. NaN if nothing was scored."""
        return self.metrics[self.metrics["metric"]] if self.metrics.get("samples") else math.nan

    def print(self) -> None:
        """Print the table of scores. Does nothing in Jupyter, which displays the result itself."""
        if self.metrics.get("samples") and not Console().is_jupyter:
            Console().print(score_table(self.metrics))

    def _repr_html_(self) -> str:
        text = io.StringIO()
        if self.metrics.get("samples"):
            Console(file=text, width=100, force_jupyter=False).print(score_table(self.metrics))
        files = [self.folder / name for name in FIGURES if (self.folder / name).is_file()]
        encoded = (base64.b64encode(file.read_bytes()).decode() for file in files)
        images = "".join(f'<img src="data:image/png;base64,{data}">' for data in encoded)
        return f"<pre>{html.escape(f'{text.getvalue()}{self.folder}')}</pre>{images}"
