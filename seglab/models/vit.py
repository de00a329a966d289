"""A plain vision transformer (ViT), such as DINOv2, with a head to segment or to classify."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from seglab.core.errors import ConfigError
from seglab.core.value_ranges import PositiveInt
from seglab.models.feature_cache import FeatureCache
from seglab.models.vit_branch import ViTEncoder

FINE_CHANNELS = 32


class PlainViT(ViTEncoder):
    """A timm ViT `encoder` with a decoder if `segments` is true, or else a linear classifier.

    `remember` caches a frozen encoder's features during training.
    """

    def __init__(
        self,
        encoder: str,
        pretrained: bool,
        in_channels: int,
        num_classes: int,
        segments: bool = True,
        decoder_channels: PositiveInt = 128,
        drop_path_rate: float = 0.0,
        remember: bool = False,
        img_size: int | tuple[int, int] | None = None,
    ) -> None:
        options: dict[str, Any] = {"in_chans": in_channels, "drop_path_rate": drop_path_rate}
        options |= {"dynamic_img_pad": not segments, "img_size": img_size or None}
        super().__init__(encoder, pretrained, (0.5, 0.75, 1.0), pools=not segments, **options)
        self.size_multiple, self.cache = self.patch, FeatureCache() if remember else None
        self.head = (
            _Decoder(self.channels, decoder_channels, in_channels, num_classes)
            if segments
            else linear_head(self.channels, num_classes)
        )

    def forward(self, images: Tensor) -> Tensor:
        if self.cache is None or not self.training:
            features = self.encode(images)
        elif any(parameter.requires_grad for parameter in self.encoder.parameters()):
            raise ConfigError("model.remember needs model.freeze=encoder. Set it to false.")
        else:
            features = self.cache.features(self.encoder, self.encode, images)
        return self.head(features) if self.pools else self.head(features, images)

    def head_parameters(self) -> Iterator[nn.Parameter]:
        return self.head.parameters()


class _Decoder(nn.Module):
    """A segmentation head that classifies ViT patches, then refines edges using the image."""

    def __init__(self, features: int, width: int, in_channels: int, classes: int) -> None:
        super().__init__()
        self.patches = nn.Sequential(
            nn.Dropout2d(0.1), conv_block(features, width, 1), conv_block(width, width)
        )
        self.narrow = nn.Conv2d(width, FINE_CHANNELS, 1)
        self.edges = nn.Sequential(
            conv_block(in_channels, FINE_CHANNELS // 2, stride=2),
            conv_block(FINE_CHANNELS // 2, FINE_CHANNELS, stride=2),
        )
        self.classes = nn.Sequential(
            conv_block(FINE_CHANNELS, FINE_CHANNELS), nn.Conv2d(FINE_CHANNELS, classes, 1)
        )
        self.coarse_classes = nn.Conv2d(width, classes, 1)

    def forward(self, features: Tensor, images: Tensor) -> Tensor:
        patches, edges = self.patches(features), self.edges(images)
        narrow, coarse = (
            F.interpolate(layer(patches), edges.shape[-2:], mode="bilinear")
            for layer in (self.narrow, self.coarse_classes)
        )
        return coarse + self.classes(narrow + edges)


def conv_block(before: int, after: int, kernel: int = 3, **options: Any) -> nn.Sequential:
    """Return a convolution, batch norm and ReLU, from `before` to `after` channels."""
    convolution = nn.Conv2d(before, after, kernel, padding=kernel // 2, bias=False, **options)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True))


class _BatchNorm(nn.BatchNorm1d):
    """Batch norm that uses the running statistics for a batch of one, which has no variance."""

    def forward(self, features: Tensor) -> Tensor:
        if not self.training or len(features) > 1:
            return super().forward(features)
        mean, variance = self.running_mean, self.running_var
        return F.batch_norm(features, mean, variance, self.weight, self.bias, eps=self.eps)


def linear_head(features: int, classes: int) -> nn.Sequential:
    """Return a linear classifier, after a batch norm that lets one learning rate suit any ViT."""
    return nn.Sequential(_BatchNorm(features), zeroed(nn.Linear(features, classes)))


def zeroed(head: nn.Module) -> nn.Module:
    """Zero a new head, as a random one's first gradients would disturb the pretrained features."""
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head
