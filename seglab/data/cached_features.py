"""Gives a training batch the cached ViT features of the images that its crops were taken from."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from seglab.core.sample import UNKNOWN_AFFINE, Array, Batch
from seglab.data.module import DataModule
from seglab.models.feature_cache import FeatureCache
from seglab.models.vit_branch import CachedFeatures, ViTBranch, vit_branch

CORNERS = np.array([[0, 1, 0, 1], [0, 0, 1, 1], [1, 1, 1, 1]])
MARGIN = 1.5
"""The patches kept around a crop: half of one to interpolate, and one for a 3 x 3 convolution."""


class TrainingFeatures:
    """Encodes each training image once, as validation would show it, and reuses the features."""

    def __init__(self, data: DataModule) -> None:
        self.cache = FeatureCache(data.cache)
        self._data = data
        self._encoded: dict[int, tuple[bytes, Array]] = {}
        """Each image's cache key, and the matrix from its source image to what was encoded."""

    @classmethod
    def attach(cls, data: DataModule, model: nn.Module) -> TrainingFeatures | None:
        """Prepare `data` and `model` for cached features, if the model has a frozen ViT branch."""
        if (vit := vit_branch(model)) is None or not vit.is_frozen:
            return None
        features = cls(data)
        data.with_affine, vit.cache = True, features.cache
        return features

    def add_to(self, batch: Batch, model: nn.Module) -> Batch:
        """Return a batch on the CPU with `features` in place of its `affine`.

        `features` is None if a transform moved pixels in a way that cannot be followed. The model
        then encodes the transformed images themselves.
        """
        batch = batch | {"features": None}
        affines, vit = batch.pop("affine").numpy(), vit_branch(model)
        if vit is not None and vit.is_frozen and not np.isnan(affines).any():
            batch["features"] = self._of(batch, affines, vit)
        return batch

    def _of(self, batch: Batch, affines: Array, vit: ViTBranch) -> CachedFeatures | None:
        found = [self._features(index, vit) for index in batch["index"].tolist()]
        maps = [features[0] for features, _ in found]
        if vit.pools:
            return CachedFeatures(_stacked(maps))
        affines = np.stack([matrix for _, matrix in found]) @ affines
        if np.isnan(affines).any():  # Evaluation shows only a part of some image.
            return None
        size = self._data.pipelines.copy_size or batch["image"].shape[2:]
        return cut_windows(maps, affines, size)

    def _features(self, index: int, vit: ViTBranch) -> tuple[Tensor, Array]:
        key, matrix = self._encoded.get(index, (b"", np.eye(3)))
        if not key or (features := self.cache.get(key)) is None:
            pipeline = replace(self._data.pipelines.eval, scoring=None)
            shown = pipeline(replace(self._data.source("train")[index], mask=None))
            height, width = self._data.pipelines.copy_size or shown.size
            image = torch.tensor(shown.image[:height, :width])[None].permute(0, 3, 1, 2)
            key, features = self.cache.lookup(vit, vit.encode, image)
            assert shown.affine is not None
            seen = (shown.affine @ CORNERS)[:2]
            is_whole = (seen.min(1) < 0.01).all() and (seen.max(1) > 0.99).all()
            matrix = np.linalg.inv(shown.affine) if is_whole else UNKNOWN_AFFINE
            self._encoded[index] = key, matrix
        return features, matrix


def cut_windows(maps: list[Tensor], affines: Array, size: tuple[int, int]) -> CachedFeatures:
    """Cut from each (C, H, W) feature map the window that its crop of this `size` covers.

    `affines` maps each crop to its feature map, as `Sample.affine` does. All the windows get the
    size of the largest, and repeat the map's border where they pass it.
    """
    sides = np.array([each.shape[:0:-1] for each in maps])  # Width, then height.
    in_patches = affines[:, :2] * sides[..., None]
    corners = (in_patches @ CORNERS).clip(0, sides[..., None])
    starts = np.floor(corners.min(2) - MARGIN).astype(int)
    width, height = (np.ceil(corners.max(2) + MARGIN) - starts).max(0).astype(int).tolist()
    windows = []
    for features, (left, top) in zip(maps, starts.tolist(), strict=True):
        rows = torch.arange(top, top + height).clamp(0, features.shape[1] - 1)
        columns = torch.arange(left, left + width).clamp(0, features.shape[2] - 1)
        patches = (rows[:, None] * features.shape[2] + columns).ravel()
        windows.append(features.movedim(0, -1).flatten(0, 1).index_select(0, patches))
    in_patches[..., 2] -= starts
    from_pixels = torch.from_numpy(in_patches / [size[1], size[0], 1]).float()
    values = _stacked(windows).unflatten(1, (height, width)).movedim(-1, 1)
    return CachedFeatures(values, from_pixels, tuple(size))


def _stacked(features: list[Tensor]) -> Tensor:
    with torch.autocast("cpu", enabled=False):  # Under bfloat16, autocast refuses float16.
        return torch.stack(features)
