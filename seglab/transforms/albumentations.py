"""An Albumentations transform as a step. The library itself is never imported here."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from seglab.transforms import tensors
from seglab.transforms.frame import Frame
from seglab.transforms.third_party import ThirdPartyTransform
from seglab.transforms.tracking import coordinates, follow

RESIZING = (
    "albumentations.augmentations.geometric.resize",
    "albumentations.augmentations.crops.transforms",
)


def is_albumentations(transform: object) -> bool:
    """Whether this is one of that library's transforms or containers, or derives from one."""
    return any(kind.__module__.startswith("albumentations.") for kind in type(transform).__mro__)


@dataclass(frozen=True)
class Albumentations(ThirdPartyTransform):
    """Sends each pixel's coordinates along as a second mask, to see where it came from."""

    transform: Any

    def __post_init__(self) -> None:
        self.transform.add_targets({"origins": "mask"})
        _centre_masks(self.transform)

    @property
    def _moves_maps(self) -> bool:
        return True

    def _call(self, frame: Frame) -> None:
        # `set_random_seed` would give all the members of a container the same draws.
        seed = random.getrandbits(64)
        self.transform.set_random_state(np.random.default_rng(seed), random.Random(seed))
        given = {"image": frame.image.copy()}
        if frame.mask is not None:
            given["mask"] = frame.mask.copy()
        if frame.has_maps:
            given["origins"] = np.dstack(tuple(coordinates(frame.size)))
        result = self.transform(**given)
        if frame.mask is not None:
            frame.mask = tensors.native_array(result["mask"]).astype(frame.mask.dtype)
        if result.get("origins") is not given.get("origins"):
            follow(frame, np.moveaxis(tensors.native_array(result["origins"]), -1, 0))
        frame.image = tensors.image_array(result["image"])


def _centre_masks(transform: Any) -> None:
    """OpenCV's plain nearest rule shifts a resized mask up and left. Its warps do not."""
    for member in getattr(transform, "transforms", ()):
        _centre_masks(member)
    resizes = any(kind.__module__ in RESIZING for kind in type(transform).__mro__)
    if resizes and hasattr(transform, "mask_interpolation"):
        transform.mask_interpolation = cv2.INTER_NEAREST_EXACT
