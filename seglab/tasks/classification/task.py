"""Training an image classifier."""

import torch
from torch import Tensor

from seglab.core.errors import ConfigError
from seglab.core.sample import NO_LABEL, Batch
from seglab.core.task_kinds import CLASSIFICATION, MULTI_LABEL
from seglab.labels import LabelScheme
from seglab.tasks.base import Criterion, LossOptions, Task
from seglab.tasks.classification.metrics import ClassificationScorer, MultiLabelScorer
from seglab.tasks.classification.prediction import ClassificationPredictor, MultiLabelPredictor


class ClassificationCriterion(Criterion):
    def compute(self, logits: Tensor, batch: Batch, prefix: str) -> Tensor:
        target = batch[prefix + "label"].long()
        valid = target != NO_LABEL
        if self.loss.mask_format == "ssce":
            return self.loss.compute(logits, target * valid, valid, self.weights)
        one_hot = target[:, None] == torch.arange(self.outputs, device=target.device)[None]
        return self.loss.compute(logits, one_hot.to(logits.dtype), valid, self.weights)


class MultiLabelCriterion(Criterion):
    def compute(self, logits: Tensor, batch: Batch, prefix: str) -> Tensor:
        labels = batch[prefix + "label"]
        valid, target = labels[:, 0] != NO_LABEL, labels.float().clamp(min=0)
        return self.loss.compute_multi_label(logits, target, valid, self.weights)


class ClassifierTask(Task):
    @classmethod
    def check_loss(cls, loss: LossOptions, labels: LabelScheme | None = None) -> None:
        super().check_loss(loss, labels)
        if loss.mask_format == "bce":
            raise ConfigError(
                "loss: a classifier has a logit for each class, but this loss takes a single "
                "logit. Use loss=cross_entropy, or ++loss.mask_format=multilabel_bce."
            )


class ClassificationTask(ClassifierTask):
    """The single-label `LightningModule`. A batch is a dict with `image` and `label`."""

    kind = CLASSIFICATION
    monitor = "val/accuracy"
    criterion_type = ClassificationCriterion
    scorer_type = ClassificationScorer
    predictor_type = ClassificationPredictor


class MultiLabelTask(ClassifierTask):
    """The multi-label `LightningModule`. A batch is a dict with `image` and multi-hot `label`."""

    kind = MULTI_LABEL
    monitor = "val/map"
    criterion_type = MultiLabelCriterion
    scorer_type = MultiLabelScorer
    predictor_type = MultiLabelPredictor
