"""A lightweight feature pyramid network (FPN) on a timm encoder, made to train fast on a CPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seglab.core.errors import ConfigError
from seglab.core.value_ranges import Positive, PositiveInt
from seglab.models.creation import create_timm_network
from seglab.models.vit import conv_block
from seglab.models.vit_branch import CachedFeatures, ViTBranch, ViTScale

OTHER_MODELS = "Use model=dinov2 for a plain ViT, or model=fpn."
DETAIL_CHANNELS = 16
VIT_STRIDE = 8
VIT_DROP_RATE = 0.1
"""The share of training samples that get no ViT features, so that the pyramid learns alone too."""


class Pyramid(nn.Module):
    """A feature pyramid network (FPN) for segmentation, on a timm `encoder`.

    With `output_stride=4`, the logits are a quarter of the input's height and width. With
    `output_stride=1`, they are full size, and an extra branch on the image recovers thin shapes.
    `vit` names a plain ViT whose features join the pyramid at stride 8, and add to the logits. The
    other `vit_` options are those of `ViTBranch`.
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
        vit: str | None = None,
        vit_scale: ViTScale | None = None,
        vit_lr_factor: Positive | None = None,
    ) -> None:
        super().__init__()
        options = {"in_chans": in_channels, "features_only": True}
        self.encoder = create_timm_network(encoder, pretrained, OTHER_MODELS, **options)
        levels, width = self.encoder.feature_info, decoder_channels
        if levels.reduction()[-4:] != [4, 8, 16, 32] or "swin" in encoder:
            needed = "channels-first features at strides 4, 8, 16 and 32"
            raise ConfigError(f"'{encoder}' does not give {needed}. {OTHER_MODELS}")
        self.lateral = nn.ModuleList(conv_block(n, width, 1) for n in levels.channels()[-4:])
        self.smooth = nn.ModuleList(conv_block(width, width) for _ in range(3))
        if output_stride == 1:
            self.head: nn.Module = _DetailHead(in_channels, width, num_classes)
        else:
            self.head = nn.Conv2d(width, num_classes, 1)
            self.head.uses_muon = False  # type: ignore[assignment]
        self.vit = self.projection = None
        if vit is not None:
            self.vit = ViTBranch(vit, pretrained, in_channels, vit_scale, vit_lr_factor, False)
            self.projection = _Projection(self.vit.channels, width, num_classes)

    def forward(self, images: Tensor, cached: CachedFeatures | None = None) -> Tensor:
        levels = self.encoder(images)[-4:]
        *finer, merged = (each(level) for each, level in zip(self.lateral, levels, strict=True))
        if self.vit is not None and self.projection is not None:
            joined, vit_logits = self.projection(self.vit(images, cached), cached, finer[1])
            finer[1] = finer[1] + joined.to(finer[1].dtype)
        for smooth, level in zip(self.smooth, reversed(finer), strict=True):
            merged = smooth(level + _upsample_2x(merged))
        is_fine = isinstance(self.head, _DetailHead)
        logits = self.head(merged, images) if is_fine else self.head(merged)
        if self.vit is None:
            return logits
        return logits + F.interpolate(vit_logits, logits.shape[2:], mode="bilinear")

    def head_parameters(self) -> Iterator[nn.Parameter]:
        for part in filter(None, (self.lateral, self.smooth, self.head, self.projection)):
            yield from part.parameters()


class _Projection(nn.Module):
    """Turns ViT features into a level of the pyramid and into logits, aligned with the images."""

    uses_muon = False

    def __init__(self, features: int, width: int, classes: int) -> None:
        super().__init__()
        self.width = width
        self.layers = nn.Sequential(
            nn.Dropout2d(0.1),
            conv_block(features, 2 * width, 1),
            conv_block(2 * width, 2 * width, padding_mode="replicate"),
            nn.Conv2d(2 * width, width + classes, 1),
        )

    def forward(self, maps: Tensor, cached: CachedFeatures | None, level: Tensor) -> list[Tensor]:
        maps, size = self.layers(maps), level.shape[2:]
        if cached is None:
            maps = F.interpolate(maps, size, mode="bilinear")
        else:
            maps = cached.moved(maps, size, VIT_STRIDE)
        if self.training:
            maps = maps * (torch.rand(len(maps), 1, 1, 1, device=maps.device) >= VIT_DROP_RATE)
        return [maps[:, : self.width], maps[:, self.width :]]


class _DetailHead(nn.Module):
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


def _upsample_2x(features: Tensor) -> Tensor:
    return F.interpolate(features, scale_factor=2.0, mode="bilinear")
