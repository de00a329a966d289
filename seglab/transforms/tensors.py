"""Between seglab's (H, W, C) arrays and the tensors and Pillow images that other code holds."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from PIL import Image

from seglab.core.sample import Array

NATIVE_DTYPES = (np.uint8, np.uint16, np.int32, np.float32)
PLAIN_MODES = ("L", "LA", "RGB", "RGBA", "I", "F", "I;16")


def image_array(image: Any) -> Array:
    """A Pillow image, a (C, H, W) or (H, W) tensor, or a channel-last array, as (H, W, C)."""
    if isinstance(image, Image.Image) and image.mode not in PLAIN_MODES:
        image = image.convert("RGB")
    array = native_array(image)
    if array.ndim not in (2, 3):
        raise ValueError(f"An image has 2 or 3 axes, but this has the shape {array.shape}.")
    if array.ndim == 2:
        return array[..., None]
    channels_first = isinstance(image, torch.Tensor)
    return np.ascontiguousarray(array.transpose(1, 2, 0)) if channels_first else array


def native_array(values: Any) -> Array:
    """An array in a dtype that OpenCV can move."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    elif not isinstance(values, Image.Image | np.ndarray):
        raise TypeError(
            f"Expected a Pillow image, a tensor or an array, not {type(values).__name__}."
        )
    array = np.asarray(values)
    if array.dtype in NATIVE_DTYPES:
        return array
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int32)


def to_tensor(image: Array) -> torch.Tensor:
    """A (C, H, W) tensor that shares nothing with the array."""
    return torch.from_numpy(image.transpose(2, 0, 1).copy())


def to_pillow(image: Array) -> Image.Image:
    """A Pillow image in the mode that fits the array."""
    return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
