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

from seglab.core.errors import DataError
from seglab.core.sample import Array, Batch, Label, Sample, Size
from seglab.drawing import Grid, panel_figure, text_style
from seglab.metrics.scores import Scores, mean_of, ratio
from seglab.sources.source import Source
from seglab.transforms.resample import Kernel, resize

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_UNITS = 2000
"""The most image groups that the bootstrap resamples. Any more are merged, to bound memory."""
PANEL_SIDE = 512
MAX_CLASSES_PLOTTED = 40

Pair = tuple[int, int]
"""A true class and a predicted class."""


class ImageResult(NamedTuple):
    """How well one image was predicted. Sorting puts the worst image (lowest `quality`) first."""

    quality: float
    position: int
    truth: Label
    predicted: Label
    """The predicted label. For a mask, `truth` and this are the most confused pair of classes."""
    cells: tuple[Any, ...]
    """The image's row of images.csv, after its name."""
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

    source: Source
    groups: Array
    """For each sample, the index of its group of related images, which are resampled together."""
    predictor: Any
    worst: int
    """How many of the worst-predicted images can be drawn."""
    finds_label_issues: bool = False
    """Whether to rank the images by how likely they are to be mislabelled, which may be slower."""

    def __post_init__(self) -> None:
        self.labels = self.source.labels
        distinct, numbers = np.unique(self.groups, return_inverse=True)
        self._units, self._group_count = numbers % MAX_UNITS, len(distinct)
        self._losses = torch.zeros(min(len(distinct), MAX_UNITS), dtype=torch.float64)
        self._samples = torch.zeros((), dtype=torch.int64)
        self._by_class = torch.zeros(3, self.labels.num_classes, dtype=torch.int64)
        """Each class's true positives, actual positives and predicted positives."""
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
    def task_scores(self) -> dict[str, Any]:
        """Return the task's own fields of `Scores`: at least `name`, `value` and `per_class`."""

    @abstractmethod
    def grid(self, positions: Sequence[int], pair: Pair | None = None) -> Grid:
        """Draw some of the `worst` images. With `pair`, mark only that confusion as an error."""

    def add_benchmark_scores(self) -> None:  # noqa: B027 (optional to override)
        """Turn on the dataset's official metrics, such as Cityscapes' iIoU, for `evaluate`."""

    def tensors(self) -> list[Tensor]:
        """Return the running totals. Distributed runs must sum them in place before scoring."""
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    def scores(self, split: str, resolution: str) -> Scores:
        """Compute the task's metrics, with Dice (or F1), precision and recall for each class."""
        hits, truths, predicted = self._by_class.numpy()
        if not truths.any():
            raise DataError(
                f"Nothing in the split '{split}' has a class, so there is nothing to score. "
                "For images without labels, use `seglab predict`."
            )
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
        own = {"loss": float(self._losses.sum()) / int(truths.sum()), **self.task_scores()}
        means = {name: mean_of(values.values()) for name, values in by_class.items()}
        return Scores(
            split=split,
            samples=int(self._samples),
            groups=min(self._group_count, int(self._samples)),
            protocol=protocol,
            others=means | own.pop("others", {}),
            breakdowns={f"per_class_{name}": values for name, values in by_class.items()},
            **own,
        )

    @property
    def results(self) -> list[ImageResult]:
        """The result of each image that this process has scored, worst first."""
        return sorted(self._results.values())

    def rows(self) -> list[tuple[Any, ...]]:
        """Return the rows of images.csv."""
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

    def figure(self) -> Figure:
        """Plot the worst-predicted images with their ground truth and predictions."""
        return panel_figure(*self.grid([each.position for each in self.results[: self.worst]]))

    def panels(self) -> list[tuple[int, Sequence[Array]]]:
        """Return each worst image's index, and thumbnails of it with its masks, if it has any."""
        worst = [each.position for each in self.results[: self.worst]]
        return [(position, self.grid([position]).rows[0][:3]) for position in worst]

    def pair_counts(self) -> Counter[Pair]:
        """Return the non-zero cells of the confusion matrix. A dense one could be too large."""
        counts = Counter[Pair]()
        for each in self._results.values():
            counts.update(each.counts)
        return counts

    def confusion_figure(self) -> Figure:
        """Plot the confusion matrix of the classes with the most errors, in per cent of a row."""
        from matplotlib.figure import Figure

        counts, truths = self.pair_counts(), self._by_class.numpy()[1]
        errors = Counter({true: int(size) for true, size in enumerate(truths) if size})
        for (true, predicted), count in counts.items():
            errors[predicted] += -count if true == predicted else count
        shown = sorted(number for number, _ in errors.most_common(MAX_CLASSES_PLOTTED))
        matrix = [[counts[true, predicted] for predicted in shown] for true in shown]
        shares = 100 * ratio(matrix, truths[shown, None])

        inches = max(0.34 * len(shown) + 2, 4.5)
        figure = Figure(figsize=(inches, inches), dpi=110, layout="constrained")
        axes = figure.subplots()
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
        for row, column in np.argwhere(shares >= 0.5):
            share = shares[row, column]
            colour = "white" if share > 55 else "black"
            axes.text(column, row, f"{share:.0f}", ha="center", va="center", color=colour, size=8)
        names = [self.labels.names[number][:24] for number in shown]
        axes.set_yticks(range(len(shown)), names, **text_style("".join(names)))
        axes.set_xticks(range(len(shown)), names, rotation=90, **text_style("".join(names)))
        title = "Per cent of each true class"
        if len(errors) > len(shown):
            title += f", for the {len(shown)} most confused of {len(errors):,}"
        axes.set(title=title, xlabel="predicted", ylabel="ground truth")
        return figure

    def _add_loss(self, position: int, loss: float) -> None:
        self._losses[self._units[position]] += loss
        self._samples += 1

    def _by_name(self, values: Array) -> dict[str, float]:
        named = enumerate(zip(self.labels.names, values.tolist(), strict=True))
        return {name: value for number, (name, value) in named if number != self.labels.void_class}

    def _thumbnail(self, image: Array, size: Size) -> Array:
        """Shrink an image to the shape of `size` within `PANEL_SIDE`, as 8-bit RGB."""
        height, width = (max(side * PANEL_SIDE // max(*size, PANEL_SIDE), 1) for side in size)
        step = max(len(image) // (4 * height), 1)  # Subsample, to avoid copying a large image.
        shrunk = resize(np.ascontiguousarray(image[::step, ::step]), (height, width), Kernel())
        return self.predictor.pipeline.to_image(shrunk)


def positions_of(batch: Batch) -> list[int]:
    """Return the dataset indices of a batch's samples, leaving out padding samples."""
    return [position for position in batch["index"].tolist() if position >= 0]
