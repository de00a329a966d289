"""What a fold leaves for the sweep's report: how far its predictions dispute each label."""

from __future__ import annotations

import io
from dataclasses import replace

import numpy as np
from PIL import Image
from torch import nn

from seglab.data.module import DataModule
from seglab.data.sampling import Shard
from seglab.drawing import shrink
from seglab.files import as_json, whole_file
from seglab.inference.windows import Windows
from seglab.metrics.review import make_review
from seglab.metrics.scorers import SegmentationScorer, make_scorer
from seglab.run_folder import RunFolder
from seglab.sweeps.disputes import RECORD, SHOWN, THUMBNAILS

THUMBNAIL_SIDE = 256


def write_disputes(
    folder: RunFolder, model: nn.Module, data: DataModule, windows: Windows | None
) -> None:
    """Predict the fold's held-out pictures, and draw those whose labels are least believed."""
    source = data.source("val")
    scorer = make_scorer(data.task, data.labels, np.arange(len(source)), model.eval(), windows)
    if isinstance(scorer, SegmentationScorer):
        scorer.measures_disputes = True
    review = make_review(data.task, source, data.recipe.eval.to_picture, SHOWN, by_dispute=True)
    for batch, positions in data.eval_loader("val", Shard()).with_positions():
        review.add(batch, scorer.update({**batch, "image": batch["image"].float()}, positions))
    disputes = review.disputes()
    for rank, (position, panels) in enumerate(review.panels()):
        name = f"{THUMBNAILS}/{rank + 1}.jpg"
        disputes[position] = replace(disputes[position], thumbnail=name)
        strip = np.hstack([shrink(panel, THUMBNAIL_SIDE) for panel in panels])
        encoded = io.BytesIO()
        Image.fromarray(strip).save(encoded, "JPEG", quality=90)
        with whole_file(folder.path / name) as file:
            file.write(encoded.getvalue())
    with whole_file(folder.path / RECORD) as file:
        file.write(as_json([vars(dispute) for dispute in disputes.values()]))
