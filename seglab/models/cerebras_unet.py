"""The UNet of the Cerebras Model Zoo."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn

from seglab.core.errors import ConfigError


class CerebrasUNet(nn.Module):
    """A UNet with group norm. `widths` lists each level's channels, ending with the bottleneck."""

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        widths: tuple[int, ...] = (32, 64, 128, 256, 512),
        groups: int = 16,
    ) -> None:
        super().__init__()
        if groups < 1 or not widths or any(width < 1 or width % groups for width in widths):
            raise ConfigError(f"widths {list(widths)} must be multiples of groups={groups}.")
        down, up = pairwise((in_channels, *widths)), list(pairwise(reversed(widths)))
        self.encoder = nn.ModuleList(_block(before, width, groups) for before, width in down)
        self.pool = nn.MaxPool2d(2)
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*channels, 2, stride=2) for channels in up)
        self.decoder = nn.ModuleList(_block(2 * width, width, groups) for _, width in up)
        self.head = nn.Conv2d(widths[0], num_classes, 1)
        self.apply(_initialise)

    def forward(self, images: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.encoder:
            skips.append(block(self.pool(skips[-1]) if skips else images))
        features = skips.pop()
        for enlarge, block in zip(self.enlarge, self.decoder, strict=True):
            features = block(torch.cat([enlarge(features), skips.pop()], dim=1))
        return self.head(features)


def _block(before: int, width: int, groups: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (before, width):
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(groups, width), nn.ReLU()]
    return nn.Sequential(*layers)


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d | nn.ConvTranspose2d) and module.bias is not None:
        nn.init.xavier_uniform_(module.weight)
        nn.init.zeros_(module.bias)
