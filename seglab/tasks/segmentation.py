"""Segmentation: a class for each pixel."""

from seglab.inference.segmentation import SegmentationPredictor
from seglab.metrics.review import SegmentationReview
from seglab.metrics.scorers import SegmentationScorer
from seglab.tasks.base import Task


class SegmentationTask(Task):
    """Its batches hold an `image` and a `mask`; docs/loading.md lists the other keys."""

    monitor = "val/miou"
    scorer_type = SegmentationScorer
    review_type = SegmentationReview
    predictor_type = SegmentationPredictor
