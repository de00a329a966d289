"""Keeping what a frozen encoder made of each image, so that it is worked out only once."""

from __future__ import annotations

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from seglab.core.parallel import available_memory

SHARE_OF_MEMORY = 0.3


def remembers_features(model: nn.Module) -> bool:
    """Whether some part of the model has a `FeatureCache`."""
    return any(isinstance(getattr(part, "memory", None), FeatureCache) for part in model.modules())


class FeatureCache:
    """Features by the content of the image. Once it is full, the rest are worked out each time.

    Images are encoded one by one and always rounded to 16 bits, so a result does not depend on
    what is remembered, and a resumed run stays exact.
    """

    def __init__(self) -> None:
        self._features: dict[bytes, Tensor] = {}
        self._room = SHARE_OF_MEMORY * available_memory()

    @torch.compiler.disable
    @torch.no_grad()
    def recall(self, encode: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """What `encode` gives for a batch of images."""
        return torch.cat([self._of(encode, image[None]) for image in images]).float()

    def _of(self, encode: Callable[[Tensor], Tensor], image: Tensor) -> Tensor:
        pixels = image.permute(0, 2, 3, 1).float().cpu().contiguous().numpy()
        key = hashlib.sha256(pixels.data).digest() + repr(pixels.shape).encode()
        if (features := self._features.get(key)) is None:
            features = encode(image).half().cpu()
            if features.nbytes <= self._room:
                self._features[key] = features
                self._room -= features.nbytes
        return features.to(image.device)

    def __deepcopy__(self, _: object) -> FeatureCache:
        """A copy of a frozen encoder gives the same features."""
        return self
