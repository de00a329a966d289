"""Scoring a model on a split, and writing what shows where it goes wrong."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch

from seglab.core.console import with_progress
from seglab.core.errors import ConfigError, DataError
from seglab.core.files import Output, as_json
from seglab.core.sample import Batch
from seglab.datasets.cityscapes import CityscapesSource
from seglab.inference.cityscapes import is_cityscapes
from seglab.inference.destination import Destination
from seglab.inference.predictor import Predictor, as_tensor
from seglab.io.tables import as_csv
from seglab.metrics.cityscapes import InstanceCounts, with_official_scores
from seglab.metrics.review import Review
from seglab.metrics.scorers import Scored, Scorer, SegmentationScorer
from seglab.metrics.scores import Scores
from seglab.sources.source import Source
from seglab.splits.unseen import Selection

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


def score(
    predictor: Predictor, data: DataModule, chosen: Selection, scorer: Scorer, review: Review
) -> Scores:
    """Score samples as validation does, by one model or by the mean of several."""
    instances = _Instances(chosen.source)
    if predictor.others or predictor.pipeline.output_size is None:
        batches = _one_by_one(predictor, scorer, chosen)
    else:
        batches = _batched(data, scorer, chosen)
    for batch, scored in batches:
        review.add(batch, scored)
        instances.add(scored)
    scores = scorer.scores(chosen.split, data.pipelines.resolution).under(**chosen.protocol)
    if isinstance(scorer, SegmentationScorer) and is_cityscapes(data.labels):
        scores = with_official_scores(scores, scorer.matrix.counts.numpy(), instances.counts)
    return scores


def write_results(scores: Scores, review: Review, output: Output) -> None:
    """Write the scores, the table of images and the two figures."""
    figures = {
        CONFUSION: review.confusion_figure(),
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
        for batch in with_progress(loader.indexed(), len(loader), "Scoring"):
            yield batch, scorer.update(batch)
    finally:
        data.close()


def _one_by_one(
    predictor: Predictor, scorer: Scorer, chosen: Selection
) -> Iterator[tuple[Batch, list[Scored]]]:
    """Images of any size, which unlike the loader's are not yet made of floats."""
    source = chosen.source
    for position in with_progress(range(len(source)), len(source), "Scoring"):
        try:
            sample = source.lazily(position)
        except DataError as error:
            if not (predictor.dataset.skip_unreadable and error.is_unreadable):
                raise
            log.warning("Skipped %s", str(error).splitlines()[0])
            continue
        prepared, images, _ = predictor.prepare(sample)
        batch = {"image": images, "index": torch.tensor([position])}
        if sample.label is not None:
            batch["label"] = as_tensor(source.labels.target_of(sample.label)[None])
        elif prepared.truth is not None:
            batch["truth"] = as_tensor(prepared.truth)[None]
            batch["placement"] = torch.tensor([prepared.placement])
        judges = list(itertools.compress(predictor.members, chosen.judges[position]))
        yield batch, scorer.update_from_predictor(partial(predictor.predict, sample, judges), batch)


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
