"""How each image of a split fared: a ranking, an image of the worst, and what was confused."""

from __future__ import annotations

import heapq
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from seglab.core.sample import Array, Batch, Label, Size, classes_of
from seglab.drawing import classes_in, overlay, panel_figure, short_path
from seglab.inference.lazy_image import as_read
from seglab.metrics.confusion_figure import Confusions, confusion_figure
from seglab.metrics.scorers import Scored, placements_of, truths_of
from seglab.metrics.scores import ConfusionMatrix
from seglab.sources.source import Source
from seglab.transforms.resample import Kernel, resize, resize_nearest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PANEL_SIDE = 512
IMAGES_IN_A_ROW = 6
ERROR_COLOUR = (255, 40, 40)


class Result(NamedTuple):
    """How one image fared. Those of least `merit` are the worst."""

    merit: float
    position: int
    truth: Label
    predicted: Label
    """Of a mask, the two classes that are mistaken for each other on most pixels."""
    cells: tuple[Any, ...]


class Review(ABC):
    """Collects, batch by batch, what the scores alone do not tell."""

    header: ClassVar[tuple[str, ...]]

    def __init__(self, source: Source, to_image: Callable[[Array], Array], worst: int) -> None:
        self.source, self.labels = source, source.labels
        self.to_image, self.worst = to_image, worst
        self._results: list[Result] = []

    @abstractmethod
    def add(self, batch: Batch, scored: Sequence[Scored]) -> None:
        """Take in a batch, and what the scorer made of its rows."""

    @abstractmethod
    def confusions(self) -> Confusions:
        """How often each class was taken for each other."""

    @abstractmethod
    def panels(self) -> list[tuple[int, list[Array]]]:
        """The worst images: the position of each, and images of it."""

    @abstractmethod
    def figure(self) -> Figure:
        """The worst images."""

    def confusion_figure(self) -> Figure:
        """The image of the confusions."""
        return confusion_figure(self.confusions(), self.labels)

    def rows(self) -> list[tuple[Any, ...]]:
        """A line of the table for each image, worst first."""
        return [(self.source.id(each.position), *each.cells) for each in sorted(self._results)]

    def disputes(self) -> dict[int, dict[str, Any]]:
        """How far each image's label is doubted, by its position."""
        return {
            at: {
                "file": self.source.name(at),
                "dispute": round(1 - merit, 6),
                "label": self.labels.name_of(a),
                "predicted": self.labels.name_of(b),
            }
            for merit, at, a, b, _ in sorted(self._results)
        }

    def _caption(self, position: int) -> str:
        return short_path(self.source.name(position))

    def _image(self, image: Array, size: Size) -> Array:
        step = max(len(image) // (4 * size[0]), 1)  # A huge image is thinned out, not copied.
        return self.to_image(resize(np.ascontiguousarray(image[::step, ::step]), size, Kernel()))


class SegmentationReview(Review):
    """Ranks images by the share of their labelled pixels that are right, or by any dispute."""

    header = ("image", "pixel_accuracy", "miou", "labelled_pixels")

    def __init__(self, source: Source, to_image: Callable[[Array], Array], worst: int) -> None:
        super().__init__(source, to_image, worst)
        self._total = ConfusionMatrix(self.labels).counts
        self._kept: list[tuple[float, int, Array, Array, Array]] = []

    def add(self, batch: Batch, scored: Sequence[Scored]) -> None:
        rows = zip(scored, batch["image"], truths_of(batch), placements_of(batch), strict=False)
        for (position, prediction, counts, agreement), image, truth, place in rows:
            assert counts is not None and agreement is not None
            if not (pixels := int(counts.sum())):
                continue
            self._total += counts
            matrix, accuracy = ConfusionMatrix(self.labels), int(counts.trace()) / pixels
            matrix.counts = counts
            merit = accuracy if agreement.dispute is None else 1 - agreement.dispute
            mistaken = divmod(int(counts.clone().fill_diagonal_(0).argmax()), len(counts))
            cells = (round(accuracy, 6), round(matrix.miou(), 6), pixels)
            self._results.append(Result(merit, position, *mistaken, cells))
            if len(self._kept) < self.worst or merit < self._kept[-1][0]:
                step = max(place.image.height // (4 * PANEL_SIDE), 1)
                shown = image[(..., *place.image.slices)][..., ::step, ::step]
                shown = as_read(shown).permute(1, 2, 0)
                self._keep(merit, position, shown.cpu(), truth.cpu(), prediction.cpu())

    def _keep(self, merit: float, position: int, image: Tensor, *masks: Tensor) -> None:
        size = _panel_size((masks[0].shape[0], masks[0].shape[1]))
        truth, prediction = (resize_nearest(mask.numpy(), size).copy() for mask in masks)
        shown = self._image((image.float() if image.is_floating_point() else image).numpy(), size)
        entry = (merit, position, shown, truth, prediction)
        self._kept = heapq.nsmallest(self.worst, [*self._kept, entry])

    def confusions(self) -> Confusions:
        cells = self._total.nonzero().tolist()
        return {(true, predicted): int(self._total[true, predicted]) for true, predicted in cells}

    def panels(self) -> list[tuple[int, list[Array]]]:
        return [
            (position, [image, *(overlay(image, mask, self.labels) for mask in masks)])
            for _, position, image, *masks in self._kept
        ]

    def figure(self) -> Figure:
        rows, captions = [], []
        for (position, panels), kept in zip(self.panels(), self._kept, strict=True):
            rows.append([*panels, self._errors(*kept[2:])])
            captions.append(
                [self._caption(position), "truth", "prediction", f"{1 - kept[0]:.1%} wrong"]
            )
        shown = classes_in((mask for entry in self._kept for mask in entry[3:]), self.labels)
        return panel_figure(rows, labels=self.labels, captions=captions, classes=shown)

    def _errors(self, image: Array, truth: Array, prediction: Array) -> Array:
        unscored = (truth == self.labels.ignore_label) | (truth == self.labels.void_class)
        marked = image // 2
        marked[(truth != prediction) & ~unscored] = ERROR_COLOUR
        return marked


class ClassificationReview(Review):
    """Ranks images by the probability given to their true class."""

    header = ("image", "probability_of_truth", "truth", "predicted")

    def add(self, batch: Batch, scored: Sequence[Scored]) -> None:
        names = self.labels.names
        for (position, logarithms, *_), truth in zip(scored, batch["label"].tolist(), strict=False):
            probability, predicted = float(logarithms[truth].exp()), int(logarithms.argmax())
            cells = (round(probability, 6), names[truth], names[predicted])
            self._results.append(Result(probability, position, truth, predicted, cells))

    def confusions(self) -> Confusions:
        return Counter((classes_of(e.truth)[0], classes_of(e.predicted)[0]) for e in self._results)

    def panels(self) -> list[tuple[int, list[Array]]]:
        worst = [(each.position, self.source[each.position]) for each in self._worst]
        return [(at, [self._image(sample.image, _panel_size(sample.size))]) for at, sample in worst]

    def figure(self) -> Figure:
        images, names = [panels[0] for _, panels in self.panels()], self.labels.name_of
        captions = [
            f"{self._caption(at)}\ntruth: {names(truth)} ({merit:.0%})\n"
            f"predicted: {names(predicted)}"
            for merit, at, truth, predicted, _ in self._worst
        ]
        starts = range(0, len(images), IMAGES_IN_A_ROW)
        lines = [slice(start, start + IMAGES_IN_A_ROW) for start in starts]
        return panel_figure([images[at] for at in lines], captions=[captions[at] for at in lines])

    @property
    def _worst(self) -> list[Result]:
        return heapq.nsmallest(self.worst, self._results)


def _panel_size(size: Size) -> Size:
    height, width = (max(side * PANEL_SIDE // max(*size, PANEL_SIDE), 1) for side in size)
    return height, width
