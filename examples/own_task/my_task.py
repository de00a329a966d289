"""A custom training step: the configured loss, plus a flip consistency loss."""

from torch.nn import functional

from seglab.tasks.segmentation import SegmentationTask


class MirrorConsistency(SegmentationTask):
    """Also learns from unlabelled pixels: the image and its flip should get the same mask."""

    def __init__(self, parts, weight=1.0):
        super().__init__(parts)
        self.weight = weight

    def training_step(self, batch, batch_idx):
        logits = self(batch["image"])
        flipped = self(batch["image"].flip(-1)).flip(-1)
        disagreement = functional.mse_loss(logits.softmax(1), flipped.softmax(1))
        self.log("train/disagreement", disagreement)
        return self.criterion(logits, batch) + self.weight * disagreement
