"""A wrapper for the image classification models of the timm library."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from seglab.models.creation import create_timm_network


class TimmClassifier(nn.Module):
    """The timm classifier called `name`. Other options go to `timm.create_model`."""

    def __init__(
        self, name: str, pretrained: bool, in_channels: int, num_classes: int, **options: Any
    ) -> None:
        super().__init__()
        options = {"in_chans": in_channels, "num_classes": num_classes, **options}
        self.net = create_timm_network(name, pretrained, **options)
        fresh_head = num_classes != self.net.pretrained_cfg.get("num_classes")
        if pretrained and fresh_head and isinstance(self.net.get_classifier(), nn.Linear):
            # A random head's first gradients would disturb the pretrained features.
            for parameter in self.head_parameters():
                nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def head_parameters(self) -> Iterator[nn.Parameter]:
        """Yield the parameters of the final classification layer, which is trained as the head."""
        heads = self.net.get_classifier()
        return nn.ModuleList(heads if isinstance(heads, tuple) else [heads]).parameters()
