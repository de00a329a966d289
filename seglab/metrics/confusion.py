"""Confusion matrices: counting them, deriving IoU from them, and plotting them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from seglab.core.errors import DataError
from seglab.core.sample import Array
from seglab.drawing import text_style
from seglab.labels import LabelScheme
from seglab.metrics.scores import ratio

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PIXELS_AT_ONCE = 2**22
MAX_CLASSES_PLOTTED = 40
CELL_INCHES = 0.34
NAME_LENGTH = 24


def confusion_matrix(truth: Tensor, prediction: Tensor, labels: LabelScheme) -> Tensor:
    """Count pixels by true class (rows) and predicted class (columns), and return a CPU tensor.

    Pixels whose ground truth is the ignore label or the void (unlabelled) class are skipped.
    Predicting the void class for any other pixel counts as a misclassification.
    """
    if truth.shape != prediction.shape:
        raise ValueError(f"Ground truth is {tuple(truth.shape)}, not {tuple(prediction.shape)}.")
    classes, device = labels.num_classes, prediction.device
    counts = torch.zeros(classes**2 + 1, dtype=torch.int64, device=device)
    chunks = (mask.flatten().split(PIXELS_AT_ONCE) for mask in (truth, prediction))
    for chunk in zip(*chunks, strict=True):
        true, predicted = (values.to(device).int() for values in chunk)
        unscored = true == labels.ignore_label
        if labels.void_class is not None:
            unscored |= true == labels.void_class
        # Unscored pixels go to a spare cell, which is quicker than selecting the others.
        cells = (true * classes + predicted).masked_fill_(unscored, classes**2)
        stray = ((true < 0) | (true >= classes) | (predicted >= classes)) & ~unscored
        if stray.any():
            raise DataError(
                f"Cannot score class {int(predicted[stray][0])} against label "
                f"{int(true[stray][0])}: the label scheme has {classes} classes. Check "
                "dataset.classes and the model's outputs, and run `seglab check`."
            )
        counts += torch.bincount(cells, minlength=classes**2 + 1)
    return counts[:-1].view(classes, classes).cpu()


def class_iou(counts: Array, void_class: int | None = None) -> Array:
    """Return per-class IoU from a confusion matrix: NaN for `void_class` or an empty union."""
    hits = counts.diagonal()
    values = ratio(hits, counts.sum(0) + counts.sum(1) - hits)
    if void_class is not None:
        values[void_class] = np.nan
    return values


def confusion_figure(
    confusions: Mapping[tuple[int, int], int], truths: Array, labels: LabelScheme
) -> Figure:
    """Plot a confusion matrix, with each row as percentages of its true class.

    If there are many classes, only those with the most errors are shown. `confusions` maps (true,
    predicted) class pairs to their non-zero counts. `truths` has the total of each true class.
    """
    from matplotlib.figure import Figure

    errors = Counter({true: int(size) for true, size in enumerate(truths) if size})
    for (true, predicted), count in confusions.items():
        errors[predicted] += -count if true == predicted else count
    shown = sorted(number for number, _ in errors.most_common(MAX_CLASSES_PLOTTED))
    counts = [[confusions.get((true, predicted), 0) for predicted in shown] for true in shown]
    shares = 100 * ratio(counts, truths[shown, None])

    side = max(CELL_INCHES * len(shown) + 2, 4.5)
    figure = Figure(figsize=(side, side), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    for row, column in np.argwhere(shares >= 0.5):
        share = shares[row, column]
        colour = "white" if share > 55 else "black"
        axes.text(column, row, f"{share:.0f}", ha="center", va="center", color=colour, size=8)
    names = [labels.names[number][:NAME_LENGTH] for number in shown]
    axes.set_yticks(range(len(shown)), names, **text_style("".join(names)))
    axes.set_xticks(range(len(shown)), names, rotation=90, **text_style("".join(names)))
    title = "Per cent of each true class"
    if len(errors) > len(shown):
        title += f", for the {len(shown)} most confused of {len(errors):,}"
    axes.set(title=title, xlabel="predicted", ylabel="ground truth")
    return figure
