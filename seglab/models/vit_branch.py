"""A plain ViT, such as DINOv2, as an encoder, and as the second branch of the default networks.

A frozen branch encodes each whole training image once. Its features are cached, and moved with each
crop, so the trained convolutional branch can learn from any augmentation at little cost.
"""

from __future__ import annotations

import math
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seglab.core.errors import ConfigError
from seglab.core.value_ranges import Range
from seglab.models.creation import create_timm_network
from seglab.models.feature_cache import FeatureCache

NOT_PLAIN = "This must be a plain ViT; model=fpn and model=timm take other encoders."
WINDOW_PATCHES = 44
"""Images are encoded in windows of at most this many patches a side, so cost follows area."""
SCALE_STEPS = 1000

ViTScale = Annotated[float, Range(0.01, 4)]


class PointwiseLinear(nn.Linear):
    """An `nn.Linear` that runs as a 1 x 1 convolution for inference on a CPU.

    PyTorch then uses oneDNN in place of MKL, which takes twice as long on AMD processors.
    """

    def forward(self, tokens: Tensor) -> Tensor:
        is_plain = tokens.is_cpu and tokens.dim() == 3 and not torch.jit.is_tracing()
        if torch.is_grad_enabled() or not (is_plain and torch.backends.mkldnn.is_available()):
            return super().forward(tokens)
        row = tokens[:, None].permute(0, 3, 1, 2)
        # The dilation has no effect on the result, but makes a single thread use oneDNN too.
        result = F.conv2d(row, self.weight[..., None, None], self.bias, dilation=2)
        return result.permute(0, 2, 3, 1)[:, 0]


class ViTEncoder(nn.Module):
    """Reads the blocks at the fractions `depths` of the plain timm ViT `name`, at any image size.

    The features are one map or, if `pools` is true, one vector for each image. For each block, the
    vector holds the class token, the mean of the patches and their maximum.
    """

    def __init__(
        self, name: str, pretrained: bool, depths: tuple[float, ...], pools: bool, **options: Any
    ) -> None:
        super().__init__()
        options |= {"num_classes": 0, "dynamic_img_size": True}
        self.encoder = create_timm_network(name, pretrained, NOT_PLAIN, **options)
        if not getattr(self.encoder, "dynamic_img_size", False):
            raise ConfigError(f"Cannot build it on '{name}'. {NOT_PLAIN}")
        for layer in self.encoder.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = PointwiseLinear
        self.pools, self.patch = pools, max(self.encoder.patch_embed.patch_size)
        self.blocks = sorted({math.ceil(len(self.encoder.blocks) * share) - 1 for share in depths})
        self.channels = self.encoder.embed_dim * len(self.blocks) * (3 if pools else 1)
        self.cache: FeatureCache | None = None

    def encode(self, images: Tensor) -> Tensor:
        levels = self.encoder.forward_intermediates(
            images, self.blocks, return_prefix_tokens=True, norm=True, intermediates_only=True
        )
        if not self.encoder.num_prefix_tokens:
            levels = [(patches, patches.mean((2, 3))[:, None]) for patches in levels]
        patches = torch.cat([patches for patches, _ in levels], 1)
        if not self.pools:
            return patches.contiguous(memory_format=torch.channels_last)
        # Max pooling keeps a feature that appears in only one patch, such as a small lesion.
        pooled = patches.mean((2, 3)), patches.amax((2, 3))
        return torch.cat([*(prefix[:, 0] for _, prefix in levels), *pooled], 1)


class CachedFeatures(NamedTuple):
    """The cached ViT features of the images that a training batch was made from."""

    values: Tensor
    """(N, C) pooled features, or (N, C, H, W) windows of the feature maps around the crops."""
    affine: Tensor | None = None
    """For windows, the (N, 2, 3) matrices from a crop's pixels to its window's patches."""
    period: tuple[int, ...] = ()
    """For windows, a crop's height and width. With `tiling=on`, the input repeats the crop."""

    def moved(self, maps: Tensor, size: torch.Size, stride: int) -> Tensor:
        """Interpolate `maps`, which are aligned with the windows, on a grid over the crops.

        The grid has this `size`, and a point for each `stride` pixels. This does what `grid_sample`
        does, whose gradient is not deterministic on CUDA and is missing on Apple's GPUs.
        """
        assert self.affine is not None
        count, channels, height, width = maps.shape
        y, x = (
            (torch.arange(side, device=maps.device) + 0.5) * stride % period
            for side, period in zip(size, self.period, strict=True)
        )
        by_x, by_y, shift = self.affine[..., None, None].unbind(2)
        column, row = (by_x * x + by_y * y[:, None] + shift - 0.5).unbind(1)
        column, row = column.clamp(0, width - 1), row.clamp(0, height - 1)
        first = torch.arange(count, device=maps.device)[:, None, None] * height * width
        patches = maps.permute(0, 2, 3, 1).reshape(-1, channels).float()

        def at(rows: Tensor, columns: Tensor) -> Tensor:
            return patches.index_select(0, (first + rows.long() * width + columns.long()).flatten())

        across, down = column.frac().view(-1, 1), row.frac().view(-1, 1)
        top, bottom = (
            at(rows, column.floor()).lerp(at(rows, column.ceil()), across)
            for rows in (row.floor(), row.ceil())
        )
        return top.lerp(bottom, down).view(count, *size, channels).permute(0, 3, 1, 2)


class ViTBranch(ViTEncoder):
    """Encodes images after resizing them by the factor `scale`.

    The ViT is frozen unless `lr_factor`, its learning rate as a multiple of `optimizer.lr`, is
    given. A run sets `cache`, so that validation images are encoded only once too.
    """

    def __init__(
        self,
        name: str,
        pretrained: bool,
        in_channels: int,
        scale: float | None,
        lr_factor: float | None,
        pools: bool,
    ) -> None:
        depths = (0.5, 0.75, 1.0) if pools else (0.75, 1.0)
        super().__init__(name, pretrained, depths, pools, in_chans=in_channels)
        self.requires_grad_(lr_factor is not None)
        self.scale, self.lr_factor = scale or 1.0, lr_factor

    @property
    def is_frozen(self) -> bool:
        return not self.encoder.patch_embed.proj.weight.requires_grad

    def forward(self, images: Tensor, cached: CachedFeatures | None = None) -> Tensor:
        if cached is not None:
            return cached.values.float()
        if not self.is_frozen or torch.jit.is_tracing():
            return self.encode(images)
        if self.cache is not None and not torch.is_grad_enabled():
            return self.cache.features(self, self.encode, images)
        with torch.no_grad():
            return self.encode(images).half().float()  # Rounded as the cached features are.

    def encode(self, images: Tensor) -> Tensor:
        """Run the ViT. Only whole numbers are computed from the size, so ONNX can trace this."""
        scale, unit = max(round(self.scale * SCALE_STEPS), 1), self.patch * SCALE_STEPS
        patches = [(side * scale + unit - 1) // unit for side in images.shape[2:]]
        down, across = (1 if self.pools else (side - 1) // WINDOW_PATCHES + 1 for side in patches)
        rows, columns = (patches[0] - 1) // down + 1, (patches[1] - 1) // across + 1
        height, width, channels = rows * self.patch, columns * self.patch, int(images.shape[1])
        size = [down * height, across * width]
        images = F.interpolate(images.float(), size, mode="bilinear", antialias=True)
        grid = images.reshape(-1, channels, down, height, across, width).permute(0, 2, 4, 1, 3, 5)
        features = super().encode(grid.reshape(-1, channels, height, width))
        if self.pools:
            return features
        grid = features.permute(0, 2, 3, 1).reshape(-1, down, across, rows, columns, self.channels)
        grid = grid.transpose(2, 3).reshape(-1, down * rows, across * columns, self.channels)
        return grid.permute(0, 3, 1, 2)

    def extra_repr(self) -> str:
        return f"scale={self.scale}, pools={self.pools}"


def vit_branch(model: nn.Module) -> ViTBranch | None:
    return next((module for module in model.modules() if isinstance(module, ViTBranch)), None)
