"""A training step of one's own: the usual loss, and agreement with the mirrored image."""

from torch.nn import functional

from seglab.tasks.segmentation import SegmentationTask


class MirrorConsistency(SegmentationTask):
    """Unlabelled pixels teach too, since their two predictions should agree."""

    def __init__(self, parts, weight=1.0):
        super().__init__(parts)
        self.weight = weight

    def training_step(self, batch, batch_idx):
        logits = self(batch["image"])
        mirrored = self(batch["image"].flip(-1)).flip(-1)
        disagreement = functional.mse_loss(logits.softmax(1), mirrored.softmax(1))
        self.log("train/disagreement", disagreement)
        return self.criterion(logits, batch) + self.weight * disagreement
