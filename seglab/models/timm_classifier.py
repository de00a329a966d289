"""A wrapper for the image classification models of the timm library."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from seglab.core.value_ranges import Positive
from seglab.models.creation import create_timm_network
from seglab.models.vit import linear_head, zeroed
from seglab.models.vit_branch import CachedFeatures, ViTBranch, ViTScale

CONVNEXT_STRIDE = 32
"""ConvNeXt cannot run on an image that is smaller than its stride, so such images are enlarged."""


class TimmClassifier(nn.Module):
    """The timm classifier called `name`. Options that are not listed go to `timm.create_model`.

    `vit` names a plain ViT with a linear classifier of its own, whose logits are averaged with
    those of `name`. The other `vit_` options are those of `ViTBranch`.
    """

    def __init__(
        self,
        name: str,
        pretrained: bool,
        in_channels: int,
        num_classes: int,
        vit: str | None = None,
        vit_scale: ViTScale | None = None,
        vit_lr_factor: Positive | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        options = {"in_chans": in_channels, "num_classes": num_classes, **options}
        self.net = create_timm_network(name, pretrained, **options)
        fresh_head = num_classes != self.net.pretrained_cfg.get("num_classes")
        if pretrained and fresh_head and isinstance(self.net.get_classifier(), nn.Linear):
            zeroed(self.net.get_classifier())
        self.smallest_side = CONVNEXT_STRIDE if name.startswith("convnext") else 0
        self.vit = self.probe = None
        if vit is not None:
            self.vit = ViTBranch(vit, pretrained, in_channels, vit_scale, vit_lr_factor, pools=True)
            self.probe = linear_head(self.vit.channels, num_classes)

    def forward(self, images: Tensor, cached: CachedFeatures | None = None) -> Any:
        if min(images.shape[2:]) < self.smallest_side:
            images = F.interpolate(images, [self.smallest_side] * 2, mode="bilinear")
        logits = self.net(images)
        if self.vit is None or self.probe is None:
            return logits
        vit_logits = self.probe(self.vit(images, cached))
        # Each branch is also an auxiliary head, so that neither leaves the work to the other.
        return (logits + vit_logits) / 2, logits, vit_logits

    def head_parameters(self) -> Iterator[nn.Parameter]:
        heads = self.net.get_classifier()
        heads = heads if isinstance(heads, tuple) else [heads]
        return nn.ModuleList([*heads, *filter(None, [self.probe])]).parameters()
