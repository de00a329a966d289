"""Multi-label classification: any number of classes for each image."""

from seglab.inference.multi_label import MultiLabelPredictor
from seglab.metrics.multi_label import MultiLabelReview, MultiLabelScorer
from seglab.tasks.base import Task


class MultiLabelTask(Task):
    """Its batches hold an `image`, and a `label` of one 0 or 1 for each class."""

    monitor = "val/map"
    scorer_type = MultiLabelScorer
    review_type = MultiLabelReview
    predictor_type = MultiLabelPredictor
