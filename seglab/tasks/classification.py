"""Classification: one class for each image."""

from seglab.inference.classification import ClassificationPredictor
from seglab.metrics.review import ClassificationReview
from seglab.metrics.scorers import ClassificationScorer
from seglab.tasks.base import Task


class ClassificationTask(Task):
    """Its batches hold an `image` and a `label`; docs/loading.md lists the other keys."""

    monitor = "val/accuracy"
    scorer_type = ClassificationScorer
    review_type = ClassificationReview
    predictor_type = ClassificationPredictor
