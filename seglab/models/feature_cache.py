"""The cache of a frozen encoder's features, in memory and on disk, keyed by the image's pixels."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor, nn

from seglab.core.parallel import available_memory
from seglab.core.sample import Sample
from seglab.io.cache import Cache
from seglab.io.sample_files import SampleStore
from seglab.models.devices import device_of

MEMORY_FRACTION = 0.3
KEY_BYTES = 16


class FeatureCache:
    """Stores the features that one frozen encoder gives for each image.

    A hit and a miss give identical results, because images are encoded one at a time and features
    are always rounded to float16. A resumed run therefore matches an uninterrupted one. With a
    `disk` cache, the jobs of a sweep and later runs share the features.
    """

    def __init__(self, disk: Cache | None = None, in_memory: bool = True) -> None:
        self._disk = disk
        self._store: SampleStore | None = None
        self._features: dict[bytes, Tensor] = {}
        self._bytes_left = in_memory * MEMORY_FRACTION * available_memory()

    @torch.compiler.disable
    def features(
        self, encoder: nn.Module, encode: Callable[[Tensor], Tensor], images: Tensor
    ) -> Tensor:
        """Return the features of a batch, calling `encode` for the images that are not cached."""
        found = [self.lookup(encoder, encode, image[None])[1] for image in images]
        return torch.cat(found).to(images.device).float()

    @torch.no_grad()
    def lookup(
        self, encoder: nn.Module, encode: Callable[[Tensor], Tensor], image: Tensor
    ) -> tuple[bytes, Tensor]:
        """Return the cache key of a batch of one image, and its float16 features on the CPU."""
        device = device_of(encoder)
        pixels = image.permute(0, 2, 3, 1).float().cpu().contiguous().numpy()
        digest = hashlib.sha256(pixels.data)
        digest.update(repr((pixels.shape, torch.is_autocast_enabled(device.type))).encode())
        key = digest.digest()[:KEY_BYTES]
        if self._disk is not None and self._store is None:
            # Not before the first lookup, since a resumed run loads its weights after it is built.
            title = "features of a frozen encoder"
            self._store = SampleStore(self._disk, _identity(encoder), title)
        if (features := self.get(key)) is None:
            features = self._hold(key, encode(image.to(device)).half().cpu())
            if self._store is not None:
                self._store.put(key, Sample("", features.movedim(1, -1).numpy()), stamp=key)
        return key, features

    def get(self, key: bytes) -> Tensor | None:
        """Return the features that `lookup` stored under `key`, or None if they were not kept."""
        if key in self._features or self._store is None:
            return self._features.get(key)
        stored = self._store.get(key, stamp=key)
        return self._hold(key, torch.tensor(stored.image).movedim(-1, 1)) if stored else None

    def _hold(self, key: bytes, features: Tensor) -> Tensor:
        if features.nbytes <= self._bytes_left:
            self._features[key] = features
            self._bytes_left -= features.nbytes
        return features

    def __deepcopy__(self, _: object) -> FeatureCache:
        """Share the cache between copies of the model, whose frozen encoders are identical."""
        return self


def _identity(encoder: nn.Module) -> str:
    """Hash everything but the image that decides the features: weights, options and code."""
    digest = hashlib.sha256(Path(inspect.getfile(type(encoder))).read_bytes())
    digest.update(f"{encoder.extra_repr()} {device_of(encoder).type} {version('timm')}".encode())
    for weight in encoder.parameters():
        digest.update(weight.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()
