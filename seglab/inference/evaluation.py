"""Scoring a model on a split, and writing what shows where it goes wrong."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from seglab.errors import ConfigError, DataError
from seglab.inference.cityscapes import InstanceCounts, is_cityscapes, with_official_scores
from seglab.inference.confusion import confusion_figure
from seglab.inference.outputs import Destination, drafted, protect
from seglab.inference.predictor import Predictor, as_tensor
from seglab.inference.review import ClassificationReview, Review, SegmentationReview
from seglab.inference.scores import Scores
from seglab.inference.scoring import ClassificationScorer, SegmentationScorer, make_scorer
from seglab.progress import with_progress
from seglab.sample import Batch
from seglab.sources.base import Source
from seglab.sources.cityscapes import CityscapesSource
from seglab.spreadsheet import write_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from seglab.data.module import DataModule

log = logging.getLogger(__name__)

METRICS, CONFUSION, WORST, IMAGES = "metrics.json", "confusion.png", "worst.png", "images.csv"
MOST_WORST = 48


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(Destination):
    """The keys of `seglab evaluate`."""

    split: str = "val"
    worst: int = 6

    def __post_init__(self) -> None:
        if not 1 <= self.worst <= MOST_WORST:
            raise ConfigError(f"worst must be from 1 to {MOST_WORST}; {IMAGES} ranks every image.")


def evaluate(
    predictor: Predictor, data: DataModule, options: EvaluateOptions
) -> tuple[Scores, Path]:
    """Score a split as validation does. Returns the scores and the folder of the report."""
    source = data.source(options.split)
    with options.folder("evaluate") as folder:
        inputs = (file for index in range(len(source)) for file in source.files(index))
        targets = [folder / name for name in (METRICS, CONFUSION, WORST, IMAGES)]
        protect(targets, options.overwrite, inputs)
        kind = SegmentationReview if predictor.task == "segmentation" else ClassificationReview
        review = kind(source, predictor.pipeline.to_picture, options.worst)
        scores = _score(predictor, data, options.split, review)
        scores.write(folder / METRICS)
        with drafted(folder / IMAGES) as draft:
            write_csv(draft, review.header, review.rows())
        _save(confusion_figure(review.confusions(), source.labels), folder / CONFUSION)
        _save(review.figure(), folder / WORST)
    return scores, folder


def _score(predictor: Predictor, data: DataModule, split: str, review: Review) -> Scores:
    scorer = make_scorer(data.task, data.labels, predictor.model, predictor.windows, predictor.tta)
    source = data.source(split)
    instances = _Instances(source)
    any_size = data.task == "segmentation" and predictor.pipeline.output_size is None
    for batch, indices in _whole_images(predictor, source) if any_size else _batches(data, split):
        if isinstance(scorer, ClassificationScorer):  # whose review needs the probabilities
            logits = scorer.classifier.predict(batch["image"])
            scorer.update_from_logits(logits, batch)
            predictions = list(logits.cpu())
        else:
            predictions = scorer.update(batch)
        review.add(batch, indices, predictions)
        instances.add(indices, predictions)
    scores = scorer.scores(split, data.recipe.resolution)
    if skipped := len(source) - scores.samples:
        scores = replace(scores, protocol={**scores.protocol, "skipped_files": skipped})
    if isinstance(scorer, SegmentationScorer) and is_cityscapes(data.labels):
        return with_official_scores(scores, scorer.matrix.counts.cpu().numpy(), instances.counts)
    return scores


def _batches(data: DataModule, split: str) -> Iterator[tuple[Batch, list[int]]]:
    """Each batch with the positions of its samples, which a classifier's batches do not carry."""
    loader = data.eval_loader(split)
    position = 0
    try:
        for batch in with_progress(loader, len(loader), "Scoring"):
            indices: list[int] = []
            while len(indices) < len(batch["image"]):
                if position not in loader.skipped:
                    indices.append(position)
                position += 1
            yield batch, indices
    finally:
        data.close()


def _whole_images(predictor: Predictor, source: Source) -> Iterator[tuple[Batch, list[int]]]:
    """Batches of one image of any size, which unlike the loader's is not yet made of floats."""
    for index in with_progress(range(len(source)), len(source), "Scoring"):
        try:
            sample, images, normalise = predictor.prepare(source[index])
        except DataError as error:
            kinds = {fault.kind for fault in error.faults}
            if not predictor.dataset.skip_unreadable or kinds != {"unreadable"}:
                raise
            log.warning("Skipped %s", str(error).splitlines()[0])
            continue
        assert sample.truth is not None and sample.placement is not None
        batch = {
            "image": images,
            "normalise": normalise,
            "truth": as_tensor(sample.truth)[None],
            "placement": torch.tensor([sample.placement]),
            "index": torch.tensor([index]),
        }
        yield batch, [index]


class _Instances:
    """Counts Cityscapes' instances for as long as every frame has them."""

    def __init__(self, source: Source) -> None:
        self._source = source
        countable = isinstance(source, CityscapesSource) and is_cityscapes(source.labels)
        self.counts = InstanceCounts(source.labels) if countable else None

    def add(self, indices: Sequence[int], predictions: Sequence[Tensor]) -> None:
        if self.counts is None or not isinstance(self._source, CityscapesSource):
            return
        try:
            for index, prediction in zip(indices, predictions, strict=True):
                instances = self._source.instances(index)
                if instances.shape != prediction.shape:
                    raise DataError(
                        "the recipe resizes or crops the ground truth. With transforms=garden, "
                        "add transforms.resize_eval_groundtruth=false."
                    )
                self.counts.update(instances, prediction.cpu().numpy())
        except DataError as error:
            self.counts = None
            log.warning("The iIoU scores are left out: %s", str(error).splitlines()[0])


def _save(figure: Figure, path: Path) -> None:
    with drafted(path) as draft:
        figure.savefig(draft, format="png")
