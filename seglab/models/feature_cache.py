"""Caching a frozen encoder's features, so that each image is encoded only once."""

from __future__ import annotations

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from seglab.core.parallel import available_memory

MEMORY_FRACTION = 0.3


def remembers_features(model: nn.Module) -> bool:
    """Return whether any submodule of the model has a `FeatureCache`."""
    return any(isinstance(getattr(part, "cache", None), FeatureCache) for part in model.modules())


class FeatureCache:
    """Encoder features in RAM, keyed by a hash of the image. A full cache adds no more entries.

    Images are encoded one at a time and features are always rounded to float16. So the result is
    the same whether or not it was cached, and a resumed run stays exact.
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
