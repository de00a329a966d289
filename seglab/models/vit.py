"""A plain vision transformer (ViT), such as DINOv2, with a head to segment or to classify."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seglab.core.errors import ConfigError
from seglab.core.parallel import available_memory
from seglab.core.value_ranges import PositiveInt
from seglab.models.creation import create_timm_network, timm_name
from seglab.models.pyramid import conv_block

FEATURE_DEPTHS = (0.5, 0.75, 1.0)
FINE_CHANNELS = 32
DROPOUT = 0.1
MEMORY_FRACTION = 0.3


class PointwiseLinear(nn.Linear):
    """An `nn.Linear` that runs as a 1 x 1 convolution for inference on a CPU.

    PyTorch runs matrix products with MKL and convolutions with oneDNN. On AMD processors oneDNN
    takes half the time for the same result.
    """

    def forward(self, tokens: Tensor) -> Tensor:
        is_plain = tokens.is_cpu and tokens.dim() == 3 and not torch.jit.is_tracing()
        if torch.is_grad_enabled() or not (is_plain and torch.backends.mkldnn.is_available()):
            return super().forward(tokens)
        row = tokens[:, None].permute(0, 3, 1, 2)
        # The dilation has no effect on the result, but makes a single thread use oneDNN too.
        result = F.conv2d(row, self.weight[..., None, None], self.bias, dilation=2)
        return result.permute(0, 2, 3, 1)[:, 0]


class FeatureCache:
    """A RAM cache of a frozen encoder's features, keyed by image hash. It stops growing when full.

    A hit and a miss give identical results, because images are encoded one at a time and features
    are always rounded to float16. A resumed run therefore matches an uninterrupted one.
    """

    def __init__(self) -> None:
        self._features: dict[bytes, Tensor] = {}
        self._bytes_left = MEMORY_FRACTION * available_memory()

    @torch.compiler.disable
    @torch.no_grad()
    def features(self, encode: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """Return the features of a batch, calling `encode` for the images that are not cached."""
        return torch.cat([self._lookup(encode, image[None]) for image in images]).float()

    def _lookup(self, encode: Callable[[Tensor], Tensor], image: Tensor) -> Tensor:
        pixels = image.permute(0, 2, 3, 1).float().cpu().contiguous().numpy()
        key = hashlib.sha256(pixels.data).digest() + repr(pixels.shape).encode()
        if (features := self._features.get(key)) is None:
            features = encode(image).half().cpu()
            if features.nbytes <= self._bytes_left:
                self._features[key] = features
                self._bytes_left -= features.nbytes
        return features.to(image.device)

    def __deepcopy__(self, _: object) -> FeatureCache:
        """Share the cache between copies of the model, whose frozen encoders are identical."""
        return self


class PlainViT(nn.Module):
    """A timm ViT `encoder` with a segmentation or classification head, for images of any size.

    The head reads the outputs of three blocks. It is a decoder if `segments` is true, or else a
    linear classifier. `remember` caches a frozen encoder's features during training.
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
        super().__init__()
        name = timm_name(encoder)
        options: dict[str, Any] = {
            "in_chans": in_channels,
            "num_classes": 0,
            "drop_path_rate": drop_path_rate,
            "dynamic_img_size": True,
            "dynamic_img_pad": not segments,
            **({"img_size": img_size} if img_size else {}),
        }
        advice = "model.encoder must be a plain ViT here; model=fpn and model=timm take the others."
        try:
            self.encoder = create_timm_network(name, pretrained, **options)
        except ConfigError as error:
            raise ConfigError(f"{error}\n{advice}") from error
        if not getattr(self.encoder, "dynamic_img_size", False):
            raise ConfigError(advice)
        for layer in self.encoder.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = PointwiseLinear
        self.segments = segments
        self.size_multiple = max(self.encoder.patch_embed.patch_size)
        depth, width = len(self.encoder.blocks), self.encoder.embed_dim
        self.blocks = sorted({math.ceil(depth * share) - 1 for share in FEATURE_DEPTHS})
        features = width * len(self.blocks)
        self.head = (
            _Decoder(features, decoder_channels, in_channels, num_classes)
            if segments
            else _linear_head(3 * features, num_classes)
        )
        self.cache = FeatureCache() if remember else None

    def forward(self, images: Tensor) -> Tensor:
        if self.cache is None or not self.training:
            features = self._encode(images)
        elif any(parameter.requires_grad for parameter in self.encoder.parameters()):
            raise ConfigError("model.remember needs model.freeze=encoder. Set it to false.")
        else:
            features = self.cache.features(self._encode, images)
        return self.head(features, images) if self.segments else self.head(features)

    def head_parameters(self) -> Iterator[nn.Parameter]:
        """Yield the parameters of the head on top of the ViT, which are not pretrained."""
        return self.head.parameters()

    def _encode(self, images: Tensor) -> Tensor:
        levels = self.encoder.forward_intermediates(
            images, self.blocks, return_prefix_tokens=True, norm=True, intermediates_only=True
        )
        if not self.encoder.num_prefix_tokens:
            levels = [(patches, patches.mean((2, 3))[:, None]) for patches in levels]
        patches = torch.cat([patches for patches, _ in levels], 1)
        if self.segments:
            return patches.contiguous(memory_format=torch.channels_last)
        # Max pooling keeps a feature that appears in only one patch, such as a small lesion.
        pooled = patches.mean((2, 3)), patches.amax((2, 3))
        return torch.cat([*(prefix[:, 0] for _, prefix in levels), *pooled], 1)


class _Decoder(nn.Module):
    """A segmentation head that classifies ViT patches, then refines edges using the image."""

    def __init__(self, features: int, width: int, in_channels: int, classes: int) -> None:
        super().__init__()
        self.patches = nn.Sequential(
            nn.Dropout2d(DROPOUT), conv_block(features, width, 1), conv_block(width, width)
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


class _BatchNorm(nn.BatchNorm1d):
    """Batch norm that uses the running statistics for a batch of one, which has no variance."""

    def forward(self, features: Tensor) -> Tensor:
        if not self.training or len(features) > 1:
            return super().forward(features)
        mean, variance = self.running_mean, self.running_var
        return F.batch_norm(features, mean, variance, self.weight, self.bias, eps=self.eps)


def _linear_head(features: int, classes: int) -> nn.Sequential:
    """Return a classification head: batch norm, then a zero-initialised linear layer.

    The batch norm lets one learning rate suit every encoder. The weights start at zero because the
    gradients from random weights would disturb the encoder's pretrained features.
    """
    linear = nn.Linear(features, classes)
    for parameter in linear.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(_BatchNorm(features), linear)
