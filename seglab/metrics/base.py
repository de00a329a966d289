"""The base classes of a task's metrics: a scorer computes them, and a review ranks the images."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seglab.core.sample import Array, Batch, Label, Sample, Size
from seglab.drawing import short_path
from seglab.labels import LabelScheme
from seglab.metrics.confusion import Confusions, confusion_figure
from seglab.metrics.scores import Scores, mean_of, ratio
from seglab.sources.source import Source
from seglab.transforms.resample import Kernel, resize

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_UNITS = 2000
"""The bootstrap pools the groups into at most this many units, which bounds its memory."""
PANEL_SIDE = 512

ClassCounts = tuple[Array, Array, Array]
"""For each class: the true positives, the actual positives and the predicted positives."""


@dataclass
class Scored:
    """The prediction for one sample, which the scorer passes on to the review."""

    position: int
    """The sample's position in the split."""
    prediction: Tensor


class Scorer(ABC):
    """Accumulates a task's metrics over one pass through a split.

    `groups` has a group number for each sample; the confidence interval resamples whole groups.
    `engine` runs the model, and is an instance of the predictor's `engine_type`.
    With `label_issues`, the scorer also measures how strongly the model disagrees with each label.
    """

    dice_name = "dice"
    """The name under which the Dice score, which equals F1, is reported."""

    def __init__(
        self, labels: LabelScheme, groups: Array, engine: Any, label_issues: bool = False
    ) -> None:
        self.labels, self.engine, self._expected = labels, engine, len(groups)
        self._finds_label_issues = label_issues
        distinct, numbers = np.unique(groups, return_inverse=True)
        self._units, self._groups = numbers % MAX_UNITS, len(distinct)
        units = min(len(distinct), MAX_UNITS)
        self._by_unit = torch.zeros(units, self._create_counts(), dtype=torch.int64)
        self._losses = torch.zeros(units, dtype=torch.float64)
        self._samples = torch.zeros((), dtype=torch.int64)

    @abstractmethod
    def update(self, batch: Batch) -> list[Scored]:
        """Run the model on a batch, and count each row that is not padding."""

    @abstractmethod
    def update_from_logits(self, logits: Tensor, batch: Batch) -> list[Scored]:
        """Count a batch whose logits have already been computed."""

    @abstractmethod
    def update_from_predictor(self, predict: Callable[..., Tensor], batch: Batch) -> list[Scored]:
        """Count a batch of one, which `predict` (a bound `Predictor.predict`) is to predict."""

    @abstractmethod
    def targets(self, sample: Sample) -> Batch:
        """Return a transformed sample's ground truth, as the entries of a batch of one."""

    @abstractmethod
    def _create_counts(self) -> int:
        """Create the accumulators, and return how many counts the bootstrap keeps for each unit."""

    @abstractmethod
    def scores(self, split: str, resolution: str) -> Scores:
        """Return the scores of everything counted so far."""

    def add_benchmark_scores(self, source: Source) -> None:  # noqa: B027 (optional to override)
        """Also compute the official scores of the source's benchmark. `evaluate` calls this."""

    def tensors(self) -> list[Tensor]:
        """Return the accumulators. Sum each in place over all ranks before calling `scores`."""
        return [self._by_unit, self._losses, self._samples]

    def _add_sample(self, position: int, counts: Tensor, loss: float) -> None:
        self._by_unit[self._units[position]] += counts
        self._losses[self._units[position]] += loss
        self._samples += 1

    def _by_name(self, values: Array) -> dict[str, float]:
        named = enumerate(zip(self.labels.names, values.tolist(), strict=True))
        return {name: value for number, (name, value) in named if number != self.labels.void_class}

    def _make_scores(
        self, counts: ClassCounts, resolution: str, others: dict[str, float], **fields: Any
    ) -> Scores:
        """Complete a task's own `fields` and `others` with the scores that all tasks report."""
        hits, truths, predicted = counts
        by_class = {
            self.dice_name: self._by_name(ratio(2 * hits, truths + predicted)),
            # A class that occurs and is never predicted must lower the mean, not drop out of it.
            "precision": self._by_name(ratio(hits, np.maximum(predicted, truths > 0))),
            "recall": self._by_name(ratio(hits, truths)),
        }
        protocol = {"labels": self.labels.name, "resolution": resolution, **self.engine.describe()}
        if skipped := self._expected - int(self._samples):
            protocol["skipped_files"] = skipped
        fields.setdefault("loss", float(self._losses.sum()) / int(truths.sum()))
        return Scores(
            samples=int(self._samples),
            groups=min(self._groups, int(self._samples)),
            protocol=protocol,
            others={name: mean_of(values.values()) for name, values in by_class.items()} | others,
            breakdowns={f"per_class_{name}": values for name, values in by_class.items()},
            **fields,
        )


class ImageResult(NamedTuple):
    """One image's entry in a review. The lowest `quality` is the worst."""

    quality: float
    position: int
    truth: Label
    predicted: Label
    """For a mask, `truth` and `predicted` are the pair of classes confused on most pixels."""
    cells: tuple[Any, ...]
    """The image's row in images.csv, after its name."""


class Review(ABC):
    """Ranks the images of a split, and plots the `worst` of them and the confusion matrix."""

    header: ClassVar[tuple[str, ...]]
    """The column names of images.csv."""

    def __init__(self, source: Source, to_image: Callable[[Array], Array], worst: int) -> None:
        self.source, self.labels = source, source.labels
        self.to_image, self.worst = to_image, worst
        self._results: list[ImageResult] = []

    @abstractmethod
    def add(self, batch: Batch, scored: Sequence[Any]) -> None:
        """Add a batch, with the `Scored` rows that the scorer returned for it."""

    @abstractmethod
    def confusions(self) -> Confusions:
        """Return how often each class was predicted for each true class."""

    @abstractmethod
    def panels(self) -> list[tuple[int, list[Array]]]:
        """Return the position of each of the worst images, and the RGB panels that show it."""

    @abstractmethod
    def figure(self) -> Figure:
        """Plot the worst images."""

    def confusion_figure(self) -> Figure:
        """Plot the confusion matrix."""
        return confusion_figure(self.confusions(), self.labels)

    def rows(self) -> list[tuple[Any, ...]]:
        """Return the rows of images.csv, worst first."""
        return [(self.source.id(each.position), *each.cells) for each in sorted(self._results)]

    def label_issues(self) -> dict[int, dict[str, Any]]:
        """Return how strongly the model disagrees with each image's label, by position."""
        return {
            at: {
                "file": self.source.name(at),
                "dispute": round(1 - quality, 6),
                "label": self.labels.name_of(a),
                "predicted": self.labels.name_of(b),
            }
            for quality, at, a, b, _ in sorted(self._results)
        }

    def _caption(self, position: int) -> str:
        return short_path(self.source.name(position))

    def _panel(self, image: Array, size: Size) -> Array:
        step = max(len(image) // (4 * size[0]), 1)  # A huge image is subsampled, not copied.
        return self.to_image(resize(np.ascontiguousarray(image[::step, ::step]), size, Kernel()))


def panel_size(size: Size) -> Size:
    """Return the size at which an image of this `size` is shown in a figure."""
    height, width = (max(side * PANEL_SIDE // max(*size, PANEL_SIDE), 1) for side in size)
    return height, width


def positions_of(batch: Batch) -> list[int]:
    """Return the position in the split of each row of a batch, without the padding at its end."""
    return [position for position in batch["index"].tolist() if position >= 0]
