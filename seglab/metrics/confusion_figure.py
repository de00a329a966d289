"""The image of a confusion matrix."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from seglab.labels import LabelScheme
from seglab.metrics.scores import ratio

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Confusions = Mapping[tuple[int, int], int]
"""Counts by true and predicted class. Only cells that are not zero, as classes can be many."""

MOST_CLASSES = 40
CELL_INCHES = 0.34
NAME_LENGTH = 24


def confusion_figure(
    confusions: Confusions, labels: LabelScheme, truths: Mapping[int, int] | None = None
) -> Figure:
    """What each class was taken for, in per cent. Of many classes, those confused most.

    `truths` is how often each class occurs, where that is not the sum of its row.
    """
    from matplotlib.figure import Figure

    totals, errors = np.zeros(labels.num_classes), Counter[int]()
    for (true, predicted), count in confusions.items():
        totals[true] += count
        errors[true] += count * (true != predicted)
        errors[predicted] += count * (true != predicted)
    for true, count in (truths or {}).items():
        totals[true] = count
        errors[true] += count - confusions.get((true, true), 0)
    shown = sorted(number for number, _ in errors.most_common(MOST_CLASSES))
    counts = [[confusions.get((true, predicted), 0) for predicted in shown] for true in shown]
    shares = 100 * ratio(counts, totals[shown, None])

    side = max(CELL_INCHES * len(shown) + 2, 4.5)
    figure = Figure(figsize=(side, side), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    for row, column in np.argwhere(shares >= 0.5):
        share = shares[row, column]
        colour = "white" if share > 55 else "black"
        axes.text(column, row, f"{share:.0f}", ha="center", va="center", color=colour, size=8)
    names = [labels.names[number][:NAME_LENGTH] for number in shown]
    axes.set_yticks(range(len(shown)), names, parse_math=False)
    axes.set_xticks(range(len(shown)), names, parse_math=False, rotation=90)
    title = "Per cent of each true class"
    if len(errors) > len(shown):
        title += f", for the {len(shown)} most confused of {len(errors):,}"
    axes.set(title=title, xlabel="predicted", ylabel="truth")
    return figure
