"""Training a multi-label classifier."""

from torch import Tensor

from seglab.core.sample import NO_LABEL, Batch
from seglab.core.task_kinds import MULTI_LABEL
from seglab.tasks.base import Criterion
from seglab.tasks.classification.task import ClassifierTask
from seglab.tasks.multi_label.metrics import MultiLabelScorer
from seglab.tasks.multi_label.prediction import MultiLabelPredictor


class MultiLabelCriterion(Criterion):
    """Computes the loss of a batch against multi-hot labels. Padding samples are skipped."""

    def compute(self, logits: Tensor, batch: Batch, prefix: str) -> Tensor:
        labels = batch[prefix + "label"]
        valid, target = labels[:, 0] != NO_LABEL, labels.float().clamp(min=0)
        return self.loss.compute_multi_label(logits, target, valid, self.weights)


class MultiLabelTask(ClassifierTask):
    """The multi-label `LightningModule`. A batch is a dict of `image` and multi-hot `label`."""

    kind = MULTI_LABEL
    monitor = "val/map"
    criterion_type = MultiLabelCriterion
    scorer_type = MultiLabelScorer
    predictor_type = MultiLabelPredictor
