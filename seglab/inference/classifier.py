"""From images to class probabilities."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from seglab.errors import ConfigError
from seglab.inference.segmenter import device_of
from seglab.inference.tta import TTA
from seglab.inference.windows import Windows


class Classifier:
    """Runs a classification model, on the mirror image too if asked."""

    def __init__(
        self, model: nn.Module, windows: Windows | None = None, tta: TTA | None = None
    ) -> None:
        self.model = model
        self.tta = tta or TTA()
        if windows is not None:
            raise ConfigError("tiling=windows is for segmentation. Use tiling=off to classify.")
        if self.tta.rescales:
            raise ConfigError("tta.scales is for segmentation. A classifier takes tta.flip only.")

    def describe(self) -> dict[str, Any]:
        """How predictions are made, for the scores' protocol."""
        return {"windows": None, "tta": self.tta.describe()}

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """The (N, K) logarithms of the class probabilities of (N, C, H, W) images."""
        images = images.to(device_of(self.model)).float()
        views = [images, images.flip(-1)] if self.tta.flip else [images]
        each = torch.stack([self.model(view).float().log_softmax(1) for view in views])
        return each.logsumexp(0).log_softmax(1)
