"""Training a segmentation model."""

import torch
from torch import Tensor

from seglab.core.sample import Batch
from seglab.core.task_kinds import SEGMENTATION
from seglab.data.collate import BatchFormat
from seglab.labels import LabelScheme
from seglab.tasks.base import Criterion, LossOptions, Task
from seglab.tasks.segmentation.metrics import SegmentationScorer
from seglab.tasks.segmentation.prediction import SegmentationPredictor


class SegmentationCriterion(Criterion):
    """Computes the segmentation loss of a batch, skipping pixels that have the ignore label."""

    def compute(self, logits: Tensor, batch: Batch, prefix: str) -> Tensor:
        target = _subsampled(batch[prefix + "mask"], logits)
        target = target.float() if target.is_floating_point() else target.long()
        if self.loss.mask_format == "ssce":
            valid = target != self.ignore_label
            target = target * valid
        else:  # Binary and one-hot masks cannot hold the ignore label.
            valid = _subsampled(batch[prefix + "valid_masks"], logits)
        value = self.loss.compute(logits, target, valid, self.weights)
        if "image" not in batch:
            return value
        images = batch["image"]
        return value + self.loss.compute_unlabelled(logits, target, valid, images, self.background)


class SegmentationTask(Task):
    """The `LightningModule` for semantic segmentation.

    Each batch is a dict with `image` and `mask`. docs/loading.md lists its other keys.
    """

    kind = SEGMENTATION
    monitor = "val/miou"
    criterion_type = SegmentationCriterion
    scorer_type = SegmentationScorer
    predictor_type = SegmentationPredictor

    @classmethod
    def check_loss(cls, loss: LossOptions, labels: LabelScheme | None = None) -> None:
        super().check_loss(loss, labels)
        if labels:
            BatchFormat(mask_format=loss.mask_format).check(labels)


def _subsampled(mask: Tensor, logits: Tensor) -> Tensor:
    """Downsample a mask to the size of `logits`, taking the mask pixel at each logit's centre."""
    for axis in (-2, -1):
        if (have := mask.shape[axis]) != (want := logits.shape[axis]):
            centres = (torch.arange(want, device=mask.device) * 2 + 1) * have // (2 * want)
            mask = mask.index_select(axis, centres)
    return mask
