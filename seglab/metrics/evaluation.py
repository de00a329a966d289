"""Scoring a model on a split, and writing what shows where it goes wrong."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from seglab.errors import ConfigError, DataError
from seglab.files import Output, as_json
from seglab.inference.cityscapes import InstanceCounts, is_cityscapes, with_official_scores
from seglab.inference.destination import Destination
from seglab.inference.ensemble import Ensemble
from seglab.inference.predictor import Predictor, as_tensor
from seglab.metrics.confusion_figure import confusion_figure
from seglab.metrics.review import Review, make_review
from seglab.metrics.scorers import Scored, Scorer, SegmentationScorer, make_scorer
from seglab.metrics.scores import Scores
from seglab.progress import with_progress
from seglab.sample import Batch, Sample
from seglab.sources.base import Source
from seglab.sources.cityscapes import CityscapesSource
from seglab.splits.unseen import Selection
from seglab.spreadsheet import as_csv

if TYPE_CHECKING:
    from seglab.data.module import DataModule

log = logging.getLogger(__name__)

FILES = METRICS, CONFUSION, WORST, IMAGES = (
    "metrics.json",
    "confusion.png",
    "worst.png",
    "images.csv",
)
MOST_WORST = 48


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(Destination):
    """The keys of `seglab evaluate`."""

    split: str = "val"
    worst: int = 6
    include_trained: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.worst <= MOST_WORST:
            raise ConfigError(f"worst must be from 1 to {MOST_WORST}; {IMAGES} ranks every image.")


def evaluate(
    members: Sequence[Predictor], data: DataModule, chosen: Selection, worst: int
) -> tuple[Scores, Review]:
    """Score samples as validation does, by one model or by the mean of several."""
    first, source = members[0], chosen.source
    scorer = make_scorer(
        data.task, data.labels, chosen.groups, first.model, first.windows, first.tta
    )
    review = make_review(data.task, source, first.pipeline.to_picture, worst)
    instances = _Instances(source)
    any_size = data.task == "segmentation" and first.pipeline.output_size is None
    if len(members) > 1 or any_size:
        batches = _one_by_one(members, scorer, chosen)
    else:
        batches = _batched(data, scorer, chosen)
    for batch, scored in batches:
        review.add(batch, scored)
        instances.add(scored)
    scores = scorer.scores(chosen.split, data.recipe.resolution).under(**chosen.protocol)
    if isinstance(scorer, SegmentationScorer) and is_cityscapes(data.labels):
        scores = with_official_scores(scores, scorer.matrix.counts.numpy(), instances.counts)
    return scores, review


def write_results(scores: Scores, review: Review, output: Output) -> None:
    """Write the scores, the table of images and the two figures."""
    figures = {
        CONFUSION: confusion_figure(review.confusions(), review.labels),
        WORST: review.figure(),
    }
    for name, figure in figures.items():
        with output.writing(name) as file:
            figure.savefig(file, format="png")
    output.write(IMAGES, as_csv(review.header, review.rows()))
    output.write(METRICS, as_json(scores.to_dict()))


def _batched(
    data: DataModule, scorer: Scorer, chosen: Selection
) -> Iterator[tuple[Batch, list[Scored]]]:
    data.serve(chosen.split, chosen.source)
    loader = data.eval_loader(chosen.split)
    try:
        for batch, positions in with_progress(loader.with_positions(), len(loader), "Scoring"):
            yield batch, scorer.update(batch, positions)
    finally:
        data.close()


def _one_by_one(
    members: Sequence[Predictor], scorer: Scorer, chosen: Selection
) -> Iterator[tuple[Batch, list[Scored]]]:
    """Images of any size, which unlike the loader's are not yet made of floats."""
    source = chosen.source
    for position in with_progress(range(len(source)), len(source), "Scoring"):
        try:
            sample = source[position]
        except DataError as error:
            if not (members[0].dataset.skip_unreadable and error.is_unreadable):
                raise
            log.warning("Skipped %s", str(error).splitlines()[0])
            continue
        batch = _batch_of(*members[0].prepare(sample))
        ensemble = Ensemble(list(itertools.compress(members, chosen.judges[position])))
        if len(members) == 1:
            yield batch, scorer.update(batch, [position])
        elif isinstance(scorer, SegmentationScorer):
            agreements = scorer.agreements(batch)
            _, classes = ensemble.predict(sample, agreements[0])
            yield batch, scorer.count([classes], agreements, batch, [position])
        else:
            yield (
                batch,
                scorer.update_from_logits(ensemble.predict(sample)[1][None], batch, [position]),
            )


def _batch_of(sample: Sample, images: torch.Tensor, normalise: Any) -> Batch:
    batch = {"image": images, "normalise": normalise}
    if sample.truth is None:
        return {**batch, "label": torch.tensor([sample.label])}
    placement = torch.tensor([sample.placement])
    return {**batch, "truth": as_tensor(sample.truth)[None], "placement": placement}


class _Instances:
    """Counts Cityscapes' instances for as long as every frame has them."""

    def __init__(self, source: Source) -> None:
        self._whole, self._positions = source.whole, source.positions
        countable = isinstance(self._whole, CityscapesSource) and is_cityscapes(source.labels)
        self.counts = InstanceCounts(source.labels) if countable else None

    def add(self, scored: Sequence[Scored]) -> None:
        if self.counts is None or not isinstance(self._whole, CityscapesSource):
            return
        try:
            for position, prediction, *_ in scored:
                instances = self._whole.instances(int(self._positions[position]))
                if instances.shape != prediction.shape:
                    raise DataError(
                        "the recipe resizes or crops the ground truth. With transforms=garden, "
                        "add transforms.resize_eval_groundtruth=false."
                    )
                self.counts.update(instances, prediction.cpu().numpy())
        except DataError as error:
            self.counts = None
            log.warning("The iIoU scores are left out: %s", str(error).splitlines()[0])
