"""A lightweight feature pyramid network (FPN) on a timm encoder, made to train fast on a CPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from seglab.core.errors import ConfigError
from seglab.core.value_ranges import PositiveInt
from seglab.models.creation import create_timm_network

DETAIL_CHANNELS = 16


class Pyramid(nn.Module):
    """A feature pyramid network (FPN) for segmentation, on a timm `encoder`.

    With `output_stride=4`, the logits are a quarter of the input's height and width. With
    `output_stride=1`, they are full size, and an extra branch on the image recovers thin shapes.
    """

    size_multiple = 32

    def __init__(
        self,
        encoder: str,
        pretrained: bool,
        in_channels: int,
        num_classes: int,
        decoder_channels: PositiveInt = 48,
        output_stride: Literal[1, 4] = 4,
    ) -> None:
        super().__init__()
        self.encoder = create_timm_network(
            encoder, pretrained, in_chans=in_channels, features_only=True
        )
        levels, width = self.encoder.feature_info, decoder_channels
        if levels.reduction()[-4:] != [4, 8, 16, 32] or "swin" in encoder:
            raise ConfigError(
                f"'{encoder}' does not give channels-first features at strides 4, 8, 16 and 32. "
                "Use model=dinov2 for a plain ViT, or model=fpn."
            )
        self.lateral = nn.ModuleList(
            conv_block(count, width, 1) for count in levels.channels()[-4:]
        )
        self.smooth = nn.ModuleList(conv_block(width, width) for _ in range(3))
        self.head = (
            DetailHead(in_channels, width, num_classes)
            if output_stride == 1
            else _CoarseHead(width, num_classes, 1)
        )

    def forward(self, images: Tensor) -> Tensor:
        levels = self.encoder(images)[-4:]
        *finer, merged = (each(level) for each, level in zip(self.lateral, levels, strict=True))
        for smooth, level in zip(self.smooth, reversed(finer), strict=True):
            merged = smooth(level + _upsample_2x(merged))
        return self.head(merged, images)

    def head_parameters(self) -> Iterator[nn.Parameter]:
        """Yield the parameters of all layers after the encoder, which are not pretrained."""
        for part in (self.lateral, self.smooth, self.head):
            yield from part.parameters()


class DetailHead(nn.Module):
    """A full-resolution head that recovers thin shapes from shallow features of the input image."""

    def __init__(self, in_channels: int, width: int, classes: int) -> None:
        super().__init__()
        self.edges = conv_block(in_channels, DETAIL_CHANNELS, stride=2)
        self.narrow = nn.Conv2d(width, DETAIL_CHANNELS, 1)
        self.join = conv_block(DETAIL_CHANNELS, DETAIL_CHANNELS)
        self.classes = nn.Conv2d(DETAIL_CHANNELS, 4 * classes, 1)

    def forward(self, features: Tensor, images: Tensor) -> Tensor:
        joined = self.join(self.edges(images) + _upsample_2x(self.narrow(features)))
        return F.pixel_shuffle(self.classes(joined), 2)


class _CoarseHead(nn.Conv2d):
    """A 1 x 1 convolution to logits, called with the same arguments as `DetailHead`."""

    def forward(self, features: Tensor, _: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(features)


def conv_block(before: int, after: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    """Return a convolution, batch norm and ReLU, from `before` to `after` channels."""
    return nn.Sequential(
        nn.Conv2d(before, after, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(after),
        nn.ReLU(inplace=True),
    )


def _upsample_2x(features: Tensor) -> Tensor:
    return F.interpolate(features, scale_factor=2.0, mode="bilinear")
