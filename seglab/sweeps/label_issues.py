"""Finds likely label errors from the out-of-fold predictions of a cross-validation."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from seglab.checkpoint.run_folder import LABEL_ISSUES_SHOWN, RunFolder
from seglab.drawing import panel_figure
from seglab.sweeps.jobs import Job
from seglab.sweeps.ranking import Ranking

LEAST_MASK_DISPUTE = 0.1
"""Every mask differs from its prediction a little, so it must be this far above the median."""


class LabelIssue(NamedTuple):
    """A possible label error: an image whose held-out prediction disagrees with its label."""

    file: str
    dispute: float
    """How strongly the prediction disagrees with the label, from 0 to 1."""
    label: str
    predicted: str
    """For a mask, `label` and `predicted` are the two classes confused on the most pixels."""
    thumbnail: Path | None
    is_mask: bool


def find_label_issues(rankings: Sequence[Ranking]) -> list[LabelIssue]:
    """Return the labels that the best setting's folds disagree with, likeliest error first."""
    folded = [ranking.settings[0].runs for ranking in rankings if ranking.folds]
    by_file = defaultdict(list)
    # Labels may have been fixed between two sweeps, so the newest one counts.
    for job in max(folded, key=_finished_at, default=()):
        run, is_mask = RunFolder(job.folder), job.metrics["metric"] == "miou"
        for row in run.read_json(run.disputes) if run.disputes.exists() else ():
            row["thumbnail"] = (name := row.get("thumbnail")) and run.thumbnails / Path(name).name
            by_file[row["file"]].append(LabelIssue(**row, is_mask=is_mask))
    merged = []
    for issues in by_file.values():  # An image can have one issue for each seed.
        shown = max(issues, key=lambda issue: (issue.thumbnail is not None, issue.dispute))
        merged.append(shown._replace(dispute=statistics.fmean(i.dispute for i in issues)))
    least = 0.0
    if merged and merged[0].is_mask:
        least = statistics.median(issue.dispute for issue in merged) + LEAST_MASK_DISPUTE
    real = (each for each in merged if each.label != each.predicted and each.dispute >= least)
    return sorted(real, key=lambda issue: (-issue.dispute, issue.file))


def _finished_at(jobs: Sequence[Job]) -> float:
    return max(RunFolder(job.folder).metrics.stat().st_mtime for job in jobs)


def draw_label_issues(issues: Sequence[LabelIssue]) -> Figure | None:
    """Draw the likeliest label errors with their predictions. None if no thumbnails exist."""
    images, captions = [], []
    for place, issue in enumerate(issues[:LABEL_ISSUES_SHOWN], start=1):
        if issue.thumbnail and issue.thumbnail.is_file():
            images.append(np.asarray(Image.open(issue.thumbnail).convert("RGB")))
            legend = f"{issue.label}, or {issue.predicted}?"
            legend = "image, label and prediction" if issue.is_mask else legend
            captions.append(f"{place}. {issue.file} ({issue.dispute:.0%})\n{legend}")
    if not images:
        return None
    columns = 2 if issues[0].is_mask else 4
    rows = [slice(start, start + columns) for start in range(0, len(images), columns)]
    return panel_figure(
        [images[row] for row in rows],
        captions=[captions[row] for row in rows],
        panel_inches=12.8 / columns,
    )
