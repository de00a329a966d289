"""The base class of a task's scorer, which computes the metrics and ranks the images."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seglab.core.sample import Array, Batch, Label, Sample, Size
from seglab.drawing import short_path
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


class ImageResult(NamedTuple):
    """One image's entry in the ranking. The lowest `quality` is the worst."""

    quality: float
    position: int
    """The image's position in the split."""
    truth: Label
    predicted: Label
    """For a mask, `truth` and `predicted` are the pair of classes confused on most pixels."""
    cells: tuple[Any, ...]
    """The image's row in images.csv, after its name."""


@dataclass(eq=False)
class Scorer(ABC):
    """Accumulates a task's metrics over one pass through a split, and ranks the split's images.

    Every tensor attribute must be an accumulator, because `tensors` are summed over the ranks.
    """

    header: ClassVar[tuple[str, ...]]
    """The column names of images.csv."""
    dice_name: ClassVar[str] = "dice"
    """The name under which the Dice score, which equals F1, is reported."""

    source: Source
    groups: Array
    """Each sample's group number. The confidence interval resamples whole groups."""
    predictor: Any
    """An instance of the task's `predictor_type`, which runs the model."""
    worst: int
    """The number of images that `figure` shows."""
    finds_label_issues: bool = False
    """Whether to rank the images for `label_issues`, which may be slower."""

    def __post_init__(self) -> None:
        self.labels = self.source.labels
        distinct, numbers = np.unique(self.groups, return_inverse=True)
        self._units, self._group_count = numbers % MAX_UNITS, len(distinct)
        self._losses = torch.zeros(min(len(distinct), MAX_UNITS), dtype=torch.float64)
        self._samples = torch.zeros((), dtype=torch.int64)
        self._results: list[ImageResult] = []

    @abstractmethod
    def update(self, batch: Batch) -> None:
        """Run the model on a batch, and count each row that is not padding."""

    @abstractmethod
    def update_from_logits(self, logits: Tensor, batch: Batch) -> None:
        """Count a batch whose logits have already been computed."""

    @abstractmethod
    def update_from_sample(self, position: int, sample: Sample, members: Sequence[Any]) -> None:
        """Predict an untransformed sample with these members of the ensemble, and count it."""

    @abstractmethod
    def scores(self, split: str, resolution: str) -> Scores:
        """Return the scores of everything counted so far."""

    @abstractmethod
    def confusion_figure(self) -> Figure:
        """Plot the confusion matrix."""

    @abstractmethod
    def panels(self) -> list[tuple[int, list[Array]]]:
        """Return the position of each of the worst images, and the RGB panels that show it."""

    @abstractmethod
    def figure(self) -> Figure:
        """Plot the worst images."""

    def add_benchmark_scores(self) -> None:  # noqa: B027 (optional to override)
        """Also compute the official scores of the source's benchmark. `evaluate` calls this."""

    def tensors(self) -> list[Tensor]:
        """Return the accumulators. Sum each in place over all ranks before calling `scores`."""
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    def rows(self) -> list[tuple[Any, ...]]:
        """Return the rows of images.csv, worst first."""
        return [(self.source.id(each.position), *each.cells) for each in sorted(self._results)]

    def label_issues(self) -> dict[int, dict[str, Any]]:
        """Return how strongly the model disagrees with each image's label, by position."""
        return {
            position: {
                "file": self.source.name(position),
                "dispute": round(1 - quality, 6),
                "label": self.labels.name_of(truth),
                "predicted": self.labels.name_of(predicted),
            }
            for quality, position, truth, predicted, _ in sorted(self._results)
        }

    def _add_loss(self, position: int, loss: float) -> None:
        self._losses[self._units[position]] += loss
        self._samples += 1

    def _by_name(self, values: Array) -> dict[str, float]:
        named = enumerate(zip(self.labels.names, values.tolist(), strict=True))
        return {name: value for number, (name, value) in named if number != self.labels.void_class}

    def _make_scores(
        self, counts: ClassCounts, resolution: str, others: dict[str, float], **fields: Any
    ) -> Scores:
        """Add the scores that all tasks report to the task's `fields` and `others`."""
        hits, truths, predicted = counts
        by_class = {
            self.dice_name: self._by_name(ratio(2 * hits, truths + predicted)),
            # A class that occurs and is never predicted must lower the mean, not drop out of it.
            "precision": self._by_name(ratio(hits, np.maximum(predicted, truths > 0))),
            "recall": self._by_name(ratio(hits, truths)),
        }
        protocol: dict[str, Any] = {"labels": self.labels.name, "resolution": resolution}
        protocol |= self.predictor.describe()
        if skipped := len(self.groups) - int(self._samples):
            protocol["skipped_files"] = skipped
        fields.setdefault("loss", float(self._losses.sum()) / int(truths.sum()))
        return Scores(
            samples=int(self._samples),
            groups=min(self._group_count, int(self._samples)),
            protocol=protocol,
            others={name: mean_of(values.values()) for name, values in by_class.items()} | others,
            breakdowns={f"per_class_{name}": values for name, values in by_class.items()},
            **fields,
        )

    def _caption(self, position: int) -> str:
        return short_path(self.source.name(position))

    def _panel(self, image: Array, size: Size) -> Array:
        step = max(len(image) // (4 * size[0]), 1)  # A huge image is subsampled, not copied.
        shrunk = resize(np.ascontiguousarray(image[::step, ::step]), size, Kernel())
        return self.predictor.pipeline.to_image(shrunk)


def panel_size(size: Size) -> Size:
    """Return the size at which an image of this `size` is shown in a figure."""
    height, width = (max(side * PANEL_SIDE // max(*size, PANEL_SIDE), 1) for side in size)
    return height, width


def positions_of(batch: Batch) -> list[int]:
    """Return the position in the split of each row of a batch, without the padding at its end."""
    return [position for position in batch["index"].tolist() if position >= 0]
