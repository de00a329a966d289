"""Runs seglab's transforms as a plain callable on tensors or Pillow images, as torchvision does."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from seglab.core.sample import Array, Sample
from seglab.transforms.lazy_sample import LazySample
from seglab.transforms.pipeline import NamedTransforms, Pipeline, describe, last_cast
from seglab.transforms.step import RandomKey, SampleSpec, Values

NATIVE_DTYPES = (np.uint8, np.uint16, np.int32, np.float32)
PLAIN_MODES = ("L", "LA", "RGB", "RGBA", "I", "F", "I;16")


@dataclass(frozen=True, repr=False)
class StandaloneTransform:
    """A callable that transforms a Pillow image or a channel-first tensor, and optionally a mask.

    The result has the input's type, unless a transform such as `to_tensor` converts it. Random
    numbers come from torch's global generator, so `torch.manual_seed` makes results repeatable, and
    each DataLoader worker gets different ones.
    """

    transforms: NamedTransforms
    dtype: torch.dtype | None = None
    """The dtype that the result is cast to, if any."""

    def __call__(self, image: Any, mask: Any = None, ignore_label: int = 255) -> Any:
        """Return the transformed image or, if a mask is given, the image and the mask."""
        key = (int(torch.randint(2**62, ())),)
        if isinstance(image, torch.Tensor) and image.ndim > 3:  # A batch shares one random seed.
            pairs = zip(image, [None] * len(image) if mask is None else mask, strict=True)
            images, masks = zip(*(self._run(*x, ignore_label, key) for x in pairs), strict=True)
            image, mask = torch.stack(images), None if mask is None else torch.stack(masks)
        else:
            image, mask = self._run(image, mask, ignore_label, key)
        return image if mask is None else (image, mask)

    def __repr__(self) -> str:
        return describe(self.transforms)

    def _run(self, image: Any, mask: Any, ignore_label: int, key: RandomKey) -> tuple[Any, Any]:
        pixels = image_array(image)
        labels = None if mask is None else native_array(mask).reshape(pixels.shape[:2])
        lazy = LazySample(Sample("image", pixels, labels, ignore_label=ignore_label))
        lazy.is_tensor = isinstance(image, torch.Tensor)
        values: Values = "zero_to_one" if pixels.dtype.kind == "f" else "integers"
        spec = SampleSpec(lazy.channels, masked=lazy.has_maps, fixed_channels=False, values=values)
        Pipeline(self.transforms, spec).run(lazy, key)
        return self._like_image(lazy, image), _like_mask(lazy.mask, mask)

    def _like_image(self, lazy: LazySample, original: Any) -> Any:
        dtype = self.dtype or last_cast(self.transforms)
        if not (lazy.is_tensor or dtype):
            return to_pillow(lazy.image) if isinstance(original, Image.Image) else lazy.image.copy()
        result = to_tensor(lazy.image)
        if isinstance(original, torch.Tensor):
            kept = result.is_floating_point() == original.is_floating_point()
            result = result.to(original.device, original.dtype if kept else result.dtype)
            result = result[0] if original.ndim == 2 else result
        return result.to(dtype or result.dtype)


def _like_mask(mask: Array | None, original: Any) -> Any:
    if mask is None:
        return None
    if isinstance(original, torch.Tensor):
        return torch.from_numpy(mask.copy()).to(original).reshape(original.shape[:-2] + mask.shape)
    if not isinstance(original, Image.Image):
        return mask.astype(original.dtype)
    image = Image.fromarray(mask)
    if original.mode == "P":
        image.putpalette(original.getpalette() or ())
    return image


def image_array(image: Any) -> Array:
    """Convert a Pillow image, a channel-first tensor or a channel-last array to (H, W, C)."""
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
    """Convert a tensor, Pillow image or array to an array of a dtype that OpenCV supports."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    elif not isinstance(values, Image.Image | np.ndarray):
        raise TypeError(f"Expected a Pillow image, tensor or array, not {type(values).__name__}.")
    array = np.asarray(values)
    if array.dtype in NATIVE_DTYPES:
        return array
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int32)


def to_tensor(image: Array) -> torch.Tensor:
    """Copy an (H, W, C) image to a (C, H, W) tensor, or an (H, W) mask to one of its shape."""
    return torch.from_numpy((image.transpose(2, 0, 1) if image.ndim == 3 else image).copy())


def to_pillow(image: Array) -> Image.Image:
    return Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
