"""`Scorer`, the base class for computing a task's metrics and finding its worst predictions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seglab.core.sample import Array, Batch, Label, Sample, Size
from seglab.drawing import Grid, panel_figure
from seglab.metrics.confusion import confusion_figure
from seglab.metrics.scores import Scores, mean_of, ratio
from seglab.sources.source import Source
from seglab.transforms.resample import Kernel, resize

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_UNITS = 2000
"""The most image groups that the bootstrap resamples. Any more are merged, to bound memory."""
PANEL_SIDE = 512

Pair = tuple[int, int]
"""A true class and a predicted class."""


class ImageResult(NamedTuple):
    """How well one image was predicted. Sorting puts the worst image (lowest `quality`) first."""

    quality: float
    position: int
    """The image's index within the split that is being scored."""
    truth: Label
    predicted: Label
    """The predicted label. For a mask, `truth` and this are the most confused pair of classes."""
    cells: tuple[Any, ...]
    """The values in the image's row of images.csv, apart from the first column, its name."""
    counts: Mapping[Pair, int]
    """The non-zero cells of the image's confusion matrix."""

    @property
    def confusions(self) -> dict[Pair, int]:
        """How many pixels (or 1, for a classifier) of each true class were taken for another."""
        return {pair: count for pair, count in self.counts.items() if pair[0] != pair[1]}


@dataclass(eq=False)
class Scorer(ABC):
    """Accumulates a task's metrics over a split, and ranks its images by prediction quality.

    In distributed runs every tensor attribute is summed over the ranks, so a subclass may store
    only running totals as tensors.
    """

    header: ClassVar[tuple[str, ...]]
    """The column names of images.csv, the table of per-image scores."""
    dice_name: ClassVar[str] = "dice"
    """The name under which the Dice score, which equals F1, is reported."""

    source: Source
    groups: Array
    """For each sample, the index of its group of related images, such as those of one patient.

    The bootstrap confidence interval resamples whole groups, not single images.
    """
    predictor: Any
    """The task's `Predictor`, which runs the model that is being scored."""
    worst: int
    """How many of the worst-predicted images the `figure` method shows."""
    finds_label_issues: bool = False
    """Whether to rank the images by how likely they are to be mislabelled, which may be slower."""

    def __post_init__(self) -> None:
        self.labels = self.source.labels
        distinct, numbers = np.unique(self.groups, return_inverse=True)
        self._units, self._group_count = numbers % MAX_UNITS, len(distinct)
        self._losses = torch.zeros(min(len(distinct), MAX_UNITS), dtype=torch.float64)
        self._samples = torch.zeros((), dtype=torch.int64)
        self._results: dict[int, ImageResult] = {}

    @abstractmethod
    def update(self, batch: Batch) -> None:
        """Run the model on a batch and update the metrics. Padding samples are skipped."""

    @abstractmethod
    def update_from_logits(self, logits: Tensor, batch: Batch) -> None:
        """Add a batch to the metrics, given logits that were already computed for it."""

    @abstractmethod
    def update_from_sample(self, position: int, sample: Sample, members: Sequence[Any]) -> None:
        """Predict the raw sample at index `position` with the ensemble `members`, and score it."""

    @abstractmethod
    def scores(self, split: str, resolution: str) -> Scores:
        """Compute the metrics over all the samples that have been added so far."""

    @abstractmethod
    def class_counts(self) -> Sequence[Array]:
        """Return each class's true positives, actual positives and predicted positives."""

    @abstractmethod
    def grid(self, positions: Sequence[int], pair: Pair | None = None) -> Grid:
        """Draw some of the `worst` images. With `pair`, mark only that confusion as an error."""

    @property
    def results(self) -> list[ImageResult]:
        """The result of each image that this process has scored, worst first."""
        return sorted(self._results.values())

    def figure(self) -> Figure:
        """Plot the worst-predicted images with their ground truth and predictions."""
        return panel_figure(*self.grid([each.position for each in self.results[: self.worst]]))

    def panels(self) -> list[tuple[int, Sequence[Array]]]:
        """Return each worst image's index, and thumbnails of it with its masks, if it has any."""
        worst = [each.position for each in self.results[: self.worst]]
        return [(position, self.grid([position]).rows[0][:3]) for position in worst]

    def confusion_figure(self) -> Figure:
        """Plot the confusion matrix."""
        counts = Counter[Pair]()
        for each in self._results.values():
            counts.update(each.counts)
        return confusion_figure(counts, self.class_counts()[1], self.labels)

    def add_benchmark_scores(self) -> None:  # noqa: B027 (optional to override)
        """Turn on the dataset's official metrics, such as Cityscapes' iIoU, for `evaluate`."""

    def tensors(self) -> list[Tensor]:
        """Return the running totals. Distributed runs must sum them in place before scoring."""
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    def rows(self) -> list[tuple[Any, ...]]:
        """Return the rows of images.csv, the table of per-image scores, worst image first."""
        return [(self.source.id(each.position), *each.cells) for each in self.results]

    def label_issues(self) -> dict[int, dict[str, Any]]:
        """Return how strongly the model disagrees with each image's label, keyed by image index."""
        return {
            position: {
                "file": self.source.name(position),
                "dispute": round(1 - quality, 6),
                "label": self.labels.name_of(truth),
                "predicted": self.labels.name_of(predicted),
            }
            for quality, position, truth, predicted, *_ in self.results
        }

    def _add_loss(self, position: int, loss: float) -> None:
        self._losses[self._units[position]] += loss
        self._samples += 1

    def _by_name(self, values: Array) -> dict[str, float]:
        named = enumerate(zip(self.labels.names, values.tolist(), strict=True))
        return {name: value for number, (name, value) in named if number != self.labels.void_class}

    def _make_scores(
        self, name: str, per_class: Array, resolution: str, others: dict[str, float], **fields: Any
    ) -> Scores:
        """Build `Scores` for the main metric `name`, adding Dice (or F1), precision and recall."""
        hits, truths, predicted = self.class_counts()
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
            name=name,
            value=fields.pop("value", mean_of(per_class)),
            per_class=self._by_name(per_class),
            samples=int(self._samples),
            groups=min(self._group_count, int(self._samples)),
            protocol=protocol,
            others={key: mean_of(values.values()) for key, values in by_class.items()} | others,
            breakdowns={f"per_class_{key}": values for key, values in by_class.items()},
            **fields,
        )

    def _panel(self, image: Array, size: Size) -> Array:
        step = max(len(image) // (4 * size[0]), 1)  # Subsample, to avoid copying a large image.
        shrunk = resize(np.ascontiguousarray(image[::step, ::step]), size, Kernel())
        return self.predictor.pipeline.to_image(shrunk)


def panel_size(size: Size) -> Size:
    """Return the thumbnail size for an image of this `size`."""
    height, width = (max(side * PANEL_SIDE // max(*size, PANEL_SIDE), 1) for side in size)
    return height, width


def positions_of(batch: Batch) -> list[int]:
    """Return the dataset indices of a batch's samples, leaving out padding samples."""
    return [position for position in batch["index"].tolist() if position >= 0]
