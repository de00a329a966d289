"""Training an image classifier."""

import torch
from torch import Tensor

from seglab.core.errors import ConfigError
from seglab.core.sample import NO_LABEL, Batch
from seglab.core.task_kinds import CLASSIFICATION
from seglab.labels import LabelScheme
from seglab.tasks.base import Criterion, LossOptions, Task
from seglab.tasks.classification.metrics import ClassificationScorer
from seglab.tasks.classification.prediction import ClassificationPredictor


class ClassificationCriterion(Criterion):
    """Computes the classification loss of a batch. Padding samples are skipped."""

    def compute(self, logits: Tensor, batch: Batch, prefix: str) -> Tensor:
        target = batch[prefix + "label"].long()
        valid = target != NO_LABEL
        if self.loss.mask_format == "ssce":
            return self.loss.compute(logits, target * valid, valid, self.weights)
        one_hot = target[:, None] == torch.arange(self.outputs, device=target.device)[None]
        return self.loss.compute(logits, one_hot.to(logits.dtype), valid, self.weights)


class ClassifierTask(Task):
    """The base `LightningModule` of the single-label and multi-label classification tasks."""

    @classmethod
    def check_loss(cls, loss: LossOptions, labels: LabelScheme | None = None) -> None:
        super().check_loss(loss, labels)
        if loss.mask_format == "bce":
            raise ConfigError(
                "loss: a classifier has a logit for each class, but this loss takes a single "
                "logit. Use loss=cross_entropy, or ++loss.mask_format=multilabel_bce."
            )


class ClassificationTask(ClassifierTask):
    """The `LightningModule` for single-label classification.

    Each batch is a dict with `image` and `label`. docs/loading.md lists its other keys.
    """

    kind = CLASSIFICATION
    monitor = "val/accuracy"
    criterion_type = ClassificationCriterion
    scorer_type = ClassificationScorer
    predictor_type = ClassificationPredictor
