"""How each image of a split fared: a ranking, a picture of the worst, and what was confused."""

from __future__ import annotations

import heapq
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor

from seglab.drawing import classes_in, overlay, panel_figure
from seglab.inference.confusion import Confusions
from seglab.inference.scores import ConfusionMatrix
from seglab.inference.scoring import placements_of
from seglab.sample import Array, Batch, Size
from seglab.sources.base import Source
from seglab.transforms.resample import Kernel, resize, resize_nearest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PANEL_SIDE = 512
PICTURES_IN_A_ROW = 6
ERROR_COLOUR = (255, 40, 40)


class Review(ABC):
    """Collects, batch by batch, what the scores alone do not tell."""

    header: ClassVar[tuple[str, ...]]

    def __init__(self, source: Source, to_picture: Callable[[Array], Array], worst: int) -> None:
        self.source, self.labels = source, source.labels
        self.to_picture, self.worst = to_picture, worst

    @abstractmethod
    def add(self, batch: Batch, indices: Sequence[int], predictions: Sequence[Tensor]) -> None:
        """Take in a batch, the positions of its samples, and their class maps or logits."""

    @abstractmethod
    def rows(self) -> list[tuple[Any, ...]]:
        """A line of the table for each image, worst first."""

    @abstractmethod
    def confusions(self) -> Confusions:
        """How often each class was taken for each other."""

    @abstractmethod
    def figure(self) -> Figure:
        """The worst images."""

    def _picture(self, image: Array, size: Size) -> Array:
        step = max(len(image) // (4 * size[0]), 1)  # A huge image is thinned out, not copied.
        return self.to_picture(resize(np.ascontiguousarray(image[::step, ::step]), size, Kernel()))


class SegmentationReview(Review):
    """Ranks images by the share of their labelled pixels that are right."""

    header = ("image", "pixel_accuracy", "miou", "labelled_pixels")

    def __init__(self, source: Source, to_picture: Callable[[Array], Array], worst: int) -> None:
        super().__init__(source, to_picture, worst)
        self._total = ConfusionMatrix(self.labels).counts
        self._results: list[tuple[float, int, float, int]] = []
        self._kept: list[tuple[float, int, Array, Array, Array]] = []

    def add(self, batch: Batch, indices: Sequence[int], predictions: Sequence[Tensor]) -> None:
        for row, place in enumerate(placements_of(batch)):
            truth, prediction = batch["truth"][row][place.source.slices], predictions[row].cpu()
            matrix = ConfusionMatrix(self.labels)
            matrix.update(truth, prediction)
            if not (pixels := int(matrix.counts.sum())):
                continue
            self._total += matrix.counts
            accuracy = int(matrix.counts.trace()) / pixels
            self._results.append((accuracy, indices[row], matrix.miou(), pixels))
            if len(self._kept) < self.worst or accuracy < self._kept[-1][0]:
                image = batch["image"][row].permute(1, 2, 0)[place.image.slices]
                self._keep(accuracy, indices[row], image, truth, prediction)

    def _keep(self, accuracy: float, index: int, image: Tensor, *masks: Tensor) -> None:
        size = _panel_size((masks[0].shape[0], masks[0].shape[1]))
        truth, prediction = (resize_nearest(mask.numpy(), size).copy() for mask in masks)
        picture = self._picture(
            (image.float() if image.is_floating_point() else image).numpy(), size
        )
        entry = (accuracy, index, picture, truth, prediction)
        self._kept = heapq.nsmallest(self.worst, [*self._kept, entry])

    def rows(self) -> list[tuple[Any, ...]]:
        return [
            (self.source.id(index), round(accuracy, 6), round(miou, 6), pixels)
            for accuracy, index, miou, pixels in sorted(self._results)
        ]

    def confusions(self) -> Confusions:
        cells = self._total.nonzero().tolist()
        return {(true, predicted): int(self._total[true, predicted]) for true, predicted in cells}

    def figure(self) -> Figure:
        rows, captions = [], []
        for accuracy, index, picture, truth, prediction in self._kept:
            tinted = [overlay(picture, mask, self.labels) for mask in (truth, prediction)]
            rows.append([picture, *tinted, self._errors(picture, truth, prediction)])
            wrong = f"{1 - accuracy:.1%} wrong"
            captions.append([self.source.id(index), "truth", "prediction", wrong])
        shown = classes_in((mask for entry in self._kept for mask in entry[3:]), self.labels)
        return panel_figure(rows, labels=self.labels, captions=captions, classes=shown)

    def _errors(self, picture: Array, truth: Array, prediction: Array) -> Array:
        unscored = (truth == self.labels.ignore_label) | (truth == self.labels.void_class)
        marked = picture // 2
        marked[(truth != prediction) & ~unscored] = ERROR_COLOUR
        return marked


class ClassificationReview(Review):
    """Ranks images by the probability given to their true class."""

    header = ("image", "probability_of_truth", "truth", "predicted")

    def __init__(self, source: Source, to_picture: Callable[[Array], Array], worst: int) -> None:
        super().__init__(source, to_picture, worst)
        self._results: list[tuple[float, int, int, int]] = []

    def add(self, batch: Batch, indices: Sequence[int], predictions: Sequence[Tensor]) -> None:
        for index, truth, logits in zip(indices, batch["label"].tolist(), predictions, strict=True):
            probability = float(logits.softmax(0)[truth])
            self._results.append((probability, index, truth, int(logits.argmax())))

    def rows(self) -> list[tuple[Any, ...]]:
        names = self.labels.names
        return [
            (self.source.id(index), round(probability, 6), names[truth], names[predicted])
            for probability, index, truth, predicted in sorted(self._results)
        ]

    def confusions(self) -> Confusions:
        return Counter((truth, predicted) for _, _, truth, predicted in self._results)

    def figure(self) -> Figure:
        pictures, captions, names = [], [], self.labels.names
        for probability, index, truth, predicted in heapq.nsmallest(self.worst, self._results):
            sample = self.source[index]
            pictures.append(self._picture(sample.image, _panel_size(sample.size)))
            verdict = f"truth: {names[truth]} ({probability:.0%})\npredicted: {names[predicted]}"
            captions.append(f"{sample.id}\n{verdict}")
        starts = range(0, len(pictures), PICTURES_IN_A_ROW)
        lines = [slice(start, start + PICTURES_IN_A_ROW) for start in starts]
        return panel_figure([pictures[at] for at in lines], captions=[captions[at] for at in lines])


def _panel_size(size: Size) -> Size:
    height, width = (max(side * PANEL_SIDE // max(*size, PANEL_SIDE), 1) for side in size)
    return height, width
