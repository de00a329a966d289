"""A plain vision transformer, such as DINOv2, with a light head."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from seglab.errors import ConfigError
from seglab.models.creation import create_network, timm_name

BLOCKS_READ = 4


class PlainViT(nn.Module):
    """The timm ViT called `encoder`, at any picture size.

    If it `segments`, four evenly spaced blocks feed a decoder that is `decoder_channels` wide.
    Otherwise a linear head reads the class token beside the mean patch token.
    """

    def __init__(
        self,
        encoder: str,
        pretrained: bool,
        in_channels: int,
        num_classes: int,
        segments: bool = True,
        decoder_channels: int = 128,
        drop_path_rate: float = 0.0,
    ) -> None:
        super().__init__()
        import timm

        name = timm_name(encoder)
        options: dict[str, Any] = {
            "in_chans": in_channels,
            "num_classes": 0,
            "drop_path_rate": drop_path_rate,
        }
        options |= {"dynamic_img_size": True, "dynamic_img_pad": not segments}
        advice = "model.encoder must be a plain ViT here; model=fpn and model=timm take the others."
        try:
            self.encoder = create_network(
                lambda download: timm.create_model(name, download, **options),
                name,
                pretrained,
            )
        except ConfigError as error:
            raise ConfigError(f"{error}\n{advice}") from error
        if not getattr(self.encoder, "dynamic_img_size", False):
            raise ConfigError(advice)
        if decoder_channels < 1:
            raise ConfigError(f"decoder_channels must be 1 or more, not {decoder_channels}.")
        self.segments = segments
        self.size_multiple = max(self.encoder.patch_embed.patch_size)
        depth, width = len(self.encoder.blocks), self.encoder.embed_dim
        self.blocks = sorted({(depth * (n + 1) - 1) // BLOCKS_READ for n in range(BLOCKS_READ)})
        self.head = (
            _decoder(width * len(self.blocks), decoder_channels, num_classes)
            if segments
            else _linear_head(2 * width, num_classes)
        )

    def forward(self, images: Tensor) -> Tensor:
        if self.segments:
            maps = self.encoder.forward_intermediates(
                images, self.blocks, norm=True, intermediates_only=True
            )
            return self.head(torch.cat(maps, 1))
        tokens, prefix = self.encoder.forward_features(images), self.encoder.num_prefix_tokens
        mean = tokens[:, prefix:].mean(1)
        return self.head(torch.cat([tokens[:, 0] if prefix else mean, mean], 1))

    def head_parameters(self) -> Iterator[nn.Parameter]:
        """The parameters that pretraining does not supply."""
        return self.head.parameters()


def _decoder(features: int, width: int, classes: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(features, width, 1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Conv2d(width, width, 3, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Conv2d(width, classes, 1),
    )


def _linear_head(features: int, classes: int) -> nn.Sequential:
    """The norm lets one rate suit all encoders. A random head would disturb their features."""
    linear = nn.Linear(features, classes)
    for parameter in linear.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(nn.LayerNorm(features), linear)
