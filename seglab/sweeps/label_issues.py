"""The labels that out-of-fold predictions dispute most, which are likely to be wrong."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from seglab.checkpoint.run_folder import DISPUTES_DRAWN, RunFolder
from seglab.drawing import panel_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Dispute:
    """How little a model that was not trained on an image believes its label."""

    file: str
    dispute: float
    """From 0 to 1."""
    label: str
    predicted: str
    """For a mask, these two are the classes that are mistaken for each other on most pixels."""
    thumbnail: str | None = None


def read_disputes(folds: Sequence[Path]) -> list[Dispute]:
    """Each image of these runs, with its mean dispute over them, the most disputed first."""
    by_file = defaultdict(list)
    for folder in (RunFolder(path, path.name) for path in folds):
        for row in folder.read_json(folder.disputes) if folder.disputes.exists() else ():
            found = Dispute(**row)
            thumbnail = found.thumbnail and str(folder.thumbnails / Path(found.thumbnail).name)
            by_file[found.file].append(replace(found, thumbnail=thumbnail))
    merged = [
        replace(
            max(each, key=lambda found: (found.thumbnail is not None, found.dispute)),
            dispute=statistics.fmean(found.dispute for found in each),
        )
        for each in by_file.values()
    ]
    return sorted(merged, key=lambda found: (-found.dispute, found.file))


def disputes_figure(disputes: Sequence[Dispute], of_masks: bool) -> Figure | None:
    """The first few, each with its label and the prediction. None if there are no thumbnails."""
    ranked = enumerate(disputes[:DISPUTES_DRAWN], start=1)
    shown = [(n, d) for n, d in ranked if d.thumbnail and Path(d.thumbnail).is_file()]
    if not shown:
        return None
    images = [np.asarray(Image.open(str(found.thumbnail)).convert("RGB")) for _, found in shown]
    captions = [
        f"{rank}. {found.file} ({found.dispute:.0%})\n"
        + ("image, label and prediction" if of_masks else f"{found.label}, or {found.predicted}?")
        for rank, found in shown
    ]
    columns = 2 if of_masks else 4
    lines = [slice(start, start + columns) for start in range(0, len(shown), columns)]
    return panel_figure(
        [images[line] for line in lines],
        captions=[captions[line] for line in lines],
        panel_inches=12.8 / columns,
    )
