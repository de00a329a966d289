"""`Predictor`, the base class that preprocesses an image and runs a trained model on it."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor, nn

from seglab.core.errors import ConfigError, DataError
from seglab.core.sample import Array, Sample
from seglab.core.task_kinds import TaskName
from seglab.inference.windows import LazyImage, Windows, prepare_lazily
from seglab.io.pixels import Pixels, convert_range
from seglab.labels import LabelScheme
from seglab.sources.base import DataSet
from seglab.sources.raster import Raster
from seglab.transforms.pipeline import Pipeline

ImageInput = str | os.PathLike[str] | Image.Image | Array
PILLOW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
LARGEST_SCALE = 8


@dataclass(frozen=True)
class TTA:
    """Test-time augmentation: average the probabilities over `scales` and an optional `flip`."""

    scales: tuple[float, ...] = (1.0,)
    flip: bool = False

    def __post_init__(self) -> None:
        if not self.scales or not all(0 < scale <= LARGEST_SCALE for scale in self.scales):
            raise ConfigError(
                f"scales must be factors above 0 and up to {LARGEST_SCALE}, such as "
                f"[0.75,1,1.25], not {list(self.scales)}."
            )

    @property
    def rescales(self) -> bool:
        return self.scales != (1.0,)


NO_TTA = TTA()


@dataclass(frozen=True, repr=False, eq=False)
class Predictor(ABC):
    """A trained model with its preprocessing. Call it on an image to get the prediction.

    The image may be a path, a Pillow image or an (H, W, C) array of raw pixel values. Validation
    and `evaluate` also run the model through this class. The model must be in eval mode.
    """

    onnx_axes: ClassVar[dict[str, dict[int, str]]]
    """The dynamic axes of each output of the ONNX export, by output name. The logits come first."""

    model: nn.Module
    labels: LabelScheme
    dataset: DataSet
    """The dataset options, used to decode images as in training. Its files need not exist."""
    pipeline: Pipeline
    windows: Windows | None = None
    tta: TTA = NO_TTA
    others: Sequence[Predictor] = ()
    """If this predictor is an ensemble, the other models, each with its own preprocessing."""
    read_as: DataSet | None = None
    """The dataset of the ensemble's first model, which decodes the images. None for that model."""

    @property
    def task(self) -> TaskName:
        return self.dataset.task

    @abstractmethod
    def __call__(self, image: ImageInput, extras: Mapping[str, Array] | None = None) -> Any:
        """Predict one image. For an in-memory image, pass inputs such as depth in `extras`."""

    @property
    def members(self) -> list[Predictor]:
        return [self, *self.others]

    def read(self, image: ImageInput, extras: Mapping[str, Array] | None = None) -> Sample:
        """Decode an image in the same way as in training."""
        if isinstance(image, str | os.PathLike):
            return self.dataset.read_input(Path(image).expanduser())
        dataset, extras = self.dataset, extras or {}
        if isinstance(image, Image.Image):
            image = self._from_pillow(image)
        pixels = _checked("The image", image, dataset.channels)
        can_scale = dataset.pixel_range is not None and pixels.dtype.kind in "uif"
        if not can_scale and pixels.dtype not in (np.uint8, np.uint16):
            raise DataError(f"The image is {pixels.dtype}. Give raw pixels, as uint8 or uint16.")
        pixels, nodata_mask, _ = dataset.decoder.convert_pixels(
            Pixels(pixels), dataset.channels, "The image"
        )
        maps = {}
        for name, channels in dataset.fields.extras:
            if name not in extras:
                raise DataError(f"The model also needs {name}. Add extras={{'{name}': array}}.")
            maps[name] = _checked(name, extras[name], channels)
            if maps[name].shape[:2] != pixels.shape[:2]:
                raise DataError(f"{name} must have the image's size, {pixels.shape[:2]}.")
        ignored = self.labels.ignore_label
        return Sample("image", pixels, extras=maps, ignore_label=ignored, nodata_mask=nodata_mask)

    def prepare(self, sample: Sample) -> tuple[Sample, LazyImage]:
        """Apply the eval transforms. Return the new sample and its (1, C, H, W) model input."""
        if self.read_as is not None:
            ranges = self.read_as.pixel_range, self.dataset.pixel_range
            sample = replace(sample, image=convert_range(sample.image, *ranges))
        return prepare_lazily(sample, self.pipeline, in_strips=isinstance(sample.image, Raster))

    def describe(self) -> dict[str, Any]:
        """Return the sliding-window and test-time augmentation settings, for metrics.json."""
        tta = {"scales": list(self.tta.scales), "flip": self.tta.flip}
        windows = self.windows and self.windows.to_dict()
        return {"windows": windows, "tta": None if self.tta == NO_TTA else tta}

    @abstractmethod
    def onnx_outputs(self, logits: Tensor, align: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
        """Compute the outputs of the exported ONNX graph from the model's logits.

        `align` maps dense logits back onto the input image, by undoing any padding and resizing.
        """

    def __repr__(self) -> str:
        kind = f"{len(self.members)} runs" if self.others else self.pipeline
        return f"Predictor({self.task}, {self.labels.num_classes} classes, {kind})"

    def _from_pillow(self, image: Image.Image) -> Array:
        if self.dataset.exif_orientation:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):  # `convert` would clip these to 8 bits.
            return np.dstack([np.asarray(image)] * self.dataset.channels)
        if image.mode in ("RGBA", "LA", "P") and image.has_transparency_data:
            layer = Pixels(np.asarray(image.convert("RGBA")))
            return self.dataset.decoder.channels_of(layer, self.dataset.channels, "The image")[0]
        return np.asarray(image.convert(PILLOW_MODES.get(self.dataset.channels)))


def _checked(name: str, values: Array, channels: int) -> Array:
    values = np.asarray(values)
    if values.ndim not in (2, 3) or not values.size or np.atleast_3d(values).shape[2] != channels:
        raise DataError(
            f"{name} has the shape {values.shape}, but the model takes (height, width, {channels})."
        )
    return np.ascontiguousarray(np.atleast_3d(values))
