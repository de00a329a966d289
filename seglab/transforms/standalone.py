"""Steps as an ordinary transform, for use outside seglab's data module."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image

from seglab.core.sample import Array, Sample
from seglab.transforms import tensors
from seglab.transforms.frame import Frame
from seglab.transforms.normalising import ToDtype
from seglab.transforms.pipeline import Key, NamedTransforms, Pipeline, describe
from seglab.transforms.step import Layout


@dataclass(frozen=True, repr=False)
class Transform:
    """Takes a Pillow image or a channel-first tensor, and optionally its mask.

    What comes back is of the same kind, until a step makes a tensor of it. Draws come from torch's
    global generator, so `torch.manual_seed` repeats them and loader workers differ.
    """

    steps: NamedTransforms
    dtype: torch.dtype | None = None
    """The type of a final cast."""

    def __call__(self, image: Any, mask: Any = None, ignore_label: int = 255) -> Any:
        """The image, or the image and the mask."""
        key = (int(torch.randint(2**62, ())),)
        if isinstance(image, torch.Tensor) and image.ndim > 3:
            masks = [None] * len(image) if mask is None else mask
            pairs = [self._run(*pair, ignore_label, key) for pair in zip(image, masks, strict=True)]
            images, moved = zip(*pairs, strict=True)
            return (
                torch.stack(images) if mask is None else (torch.stack(images), torch.stack(moved))
            )
        image, moved = self._run(image, mask, ignore_label, key)
        return image if mask is None else (image, moved)

    def __repr__(self) -> str:
        return describe(self.steps)

    def _run(self, image: Any, mask: Any, ignore_label: int, key: Key) -> tuple[Any, Any]:
        pixels = tensors.image_array(image)
        labels = None if mask is None else tensors.native_array(mask).reshape(pixels.shape[:2])
        frame = Frame(Sample("image", pixels, labels, ignore_label=ignore_label))
        frame.is_tensor = isinstance(image, torch.Tensor)
        layout = Layout(pixels.shape[2], masked=mask is not None, for_model=False)
        if pixels.dtype.kind == "f":
            layout = replace(layout, values="zero_to_one")
        Pipeline(self.steps, layout).run(frame, key)
        return self._like_image(frame, image), _like_mask(frame.mask, mask)

    def _like_image(self, frame: Frame, original: Any) -> Any:
        casts = [step.dtype for _, step in self.steps if isinstance(step, ToDtype)]
        dtype = self.dtype or (casts[-1] if casts else None)
        if not (frame.is_tensor or dtype):
            is_pillow = isinstance(original, Image.Image)
            return tensors.to_pillow(frame.image) if is_pillow else frame.image.copy()
        result = tensors.to_tensor(frame.image)
        if isinstance(original, torch.Tensor):
            kept = result.is_floating_point() == original.is_floating_point()
            result = result.to(original.device, original.dtype if kept else result.dtype)
            result = result[0] if original.ndim == 2 else result
        return result.to(dtype) if dtype else result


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
