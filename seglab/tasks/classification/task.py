"""Training an image classifier."""

from __future__ import annotations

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
    """The loss against a batch's labels, over the rows that are not padding."""

    def compute(self, logits: Tensor, batch: Batch, prefix: str) -> Tensor:
        target = batch[prefix + "label"].long()
        valid = target != NO_LABEL
        if self.loss.mask_format == "ssce":
            return self.loss.compute(logits, target * valid, valid, self.weights)
        one_hot = target[:, None] == torch.arange(self.outputs, device=target.device)[None]
        return self.loss.compute(logits, one_hot.to(logits.dtype), valid, self.weights)


class ClassifierTask(Task):
    """The base class of single-label and multi-label classification."""

    @classmethod
    def check_loss(cls, loss: LossOptions, labels: LabelScheme | None = None) -> None:
        super().check_loss(loss, labels)
        if loss.mask_format == "bce":
            raise ConfigError(
                "loss: a classifier has a logit for each class, but this loss takes a single "
                "logit. Use loss=cross_entropy, or ++loss.mask_format=multilabel_bce."
            )


class ClassificationTask(ClassifierTask):
    """Trains on batches of `image` and `label`. docs/loading.md lists a batch's other keys."""

    kind = CLASSIFICATION
    monitor = "val/accuracy"
    criterion_type = ClassificationCriterion
    scorer_type = ClassificationScorer
    predictor_type = ClassificationPredictor
