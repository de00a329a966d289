"""A light feature pyramid on any timm encoder, made to learn quickly on a CPU."""

from __future__ import annotations

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor, nn

from seglab.core.errors import ConfigError
from seglab.models.creation import create_network, timm_name

FINEST_LEVEL = 4
DETAIL_CHANNELS = 16


class Pyramid(nn.Module):
    """The timm network called `encoder`, its levels added up from the coarsest to the finest.

    With `output_stride=4` the logits have a quarter of the input's size. With 1, a branch on the
    input itself restores thin shapes.
    """

    size_multiple = 32

    def __init__(
        self,
        encoder: str,
        pretrained: bool,
        in_channels: int,
        num_classes: int,
        decoder_channels: int = 48,
        output_stride: int = FINEST_LEVEL,
    ) -> None:
        super().__init__()
        import timm

        if output_stride not in (1, FINEST_LEVEL):
            raise ConfigError(f"output_stride must be 1 or {FINEST_LEVEL}, not {output_stride}.")
        if decoder_channels < 1:
            raise ConfigError(f"decoder_channels must be 1 or more, not {decoder_channels}.")
        name, width = timm_name(encoder), decoder_channels
        self.encoder = create_network(
            lambda download: timm.create_model(
                name, download, in_chans=in_channels, features_only=True
            ),
            name,
            pretrained,
        )
        levels = self.encoder.feature_info
        if levels.reduction()[-4:] != [4, 8, 16, 32] or "swin" in name:
            raise ConfigError(
                f"'{name}' does not give channels-first features at strides 4, 8, 16 and 32. "
                "Use model=dinov2 for a plain ViT, or model=fpn."
            )
        self.lateral = nn.ModuleList(block(count, width, 1) for count in levels.channels()[-4:])
        self.smooth = nn.ModuleList(block(width, width) for _ in range(3))
        self.head = (
            DetailHead(in_channels, width, num_classes)
            if output_stride == 1
            else _Classes(width, num_classes, 1)
        )

    def forward(self, images: Tensor) -> Tensor:
        levels = self.encoder(images)[-4:]
        *finer, merged = (each(level) for each, level in zip(self.lateral, levels, strict=True))
        for smooth, level in zip(self.smooth, reversed(finer), strict=True):
            merged = smooth(level + _doubled(merged))
        return self.head(merged, images)

    def head_parameters(self) -> Iterator[nn.Parameter]:
        """The parameters that pretraining does not supply."""
        for part in (self.lateral, self.smooth, self.head):
            yield from part.parameters()


class DetailHead(nn.Module):
    """Joins the pyramid with the image's own edges at half size, for logits at full size."""

    def __init__(self, in_channels: int, width: int, classes: int) -> None:
        super().__init__()
        self.edges = block(in_channels, DETAIL_CHANNELS, stride=2)
        self.narrow = nn.Conv2d(width, DETAIL_CHANNELS, 1)
        self.join = block(DETAIL_CHANNELS, DETAIL_CHANNELS)
        self.classes = nn.Conv2d(DETAIL_CHANNELS, 4 * classes, 1)

    def forward(self, features: Tensor, images: Tensor) -> Tensor:
        joined = self.join(self.edges(images) + _doubled(self.narrow(features)))
        return F.pixel_shuffle(self.classes(joined), 2)


class _Classes(nn.Conv2d):
    def forward(self, features: Tensor, _: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(features)


def block(before: int, after: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    """A convolution, batch norm and ReLU."""
    return nn.Sequential(
        nn.Conv2d(before, after, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(after),
        nn.ReLU(inplace=True),
    )


def _doubled(features: Tensor) -> Tensor:
    return F.interpolate(features, scale_factor=2.0, mode="bilinear")
