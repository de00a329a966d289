"""A trained model together with the preprocessing that its validation used."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from seglab.errors import DataError
from seglab.inference.classifier import Classifier
from seglab.inference.resampling import Normalise
from seglab.inference.results import Classification, Segmentation
from seglab.inference.segmenter import Segmenter
from seglab.inference.tta import TTA
from seglab.inference.windows import Windows
from seglab.labels import LabelScheme
from seglab.sample import Array, Sample, TaskName
from seglab.sources.base import DataSet
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.pipeline import Pipeline

Picture = str | os.PathLike[str] | Image.Image | Array
PILLOW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True, repr=False, eq=False)
class Predictor:
    """Call it with a path, a Pillow image or an (H, W, C) array of uint8 or uint16."""

    model: nn.Module
    labels: LabelScheme
    dataset: DataSet
    """Says how files are decoded. Its own files need not be present."""
    pipeline: Pipeline
    windows: Windows | None = None
    tta: TTA | None = None

    def __post_init__(self) -> None:
        _ = self.engine  # Options that do not suit the task are refused now.

    @property
    def task(self) -> TaskName:
        """Segmentation or classification."""
        return self.dataset.task

    def __call__(
        self, picture: Picture, extras: Mapping[str, Array] | None = None
    ) -> Segmentation | Classification:
        """The prediction. `extras` are the maps, such as depth, of a picture in memory."""
        return self.predict(self.read(picture, extras))

    def read(self, picture: Picture, extras: Mapping[str, Array] | None = None) -> Sample:
        """The picture as training would have read it."""
        if isinstance(picture, str | os.PathLike):
            return self.dataset.read_input(Path(picture).expanduser())
        if isinstance(picture, Image.Image):
            picture = self._from_pillow(picture)
        image = _checked("The picture", picture, self.dataset.channels)
        if image.dtype not in (np.uint8, np.uint16):
            raise DataError(f"The picture is {image.dtype}. Give raw pixels, as uint8 or uint16.")
        maps = {}
        for name, channels in self.dataset.fields.extras:
            if name not in (extras or {}):
                raise DataError(f"The model also needs {name}. Add extras={{'{name}': array}}.")
            maps[name] = _checked(name, (extras or {})[name], channels)
            if maps[name].shape[:2] != image.shape[:2]:
                raise DataError(f"{name} must have the picture's size, {image.shape[:2]}.")
        return Sample("picture", image, extras=maps, ignore_label=self.labels.ignore_label)

    def prepare(self, sample: Sample) -> tuple[Sample, Tensor, Normalise]:
        """The transformed sample, its image as a batch of one, and what remains to be done to it.

        Normalising is put off where the recipe allows, since floats take four times the memory.
        """
        body, finish = self.pipeline.split_normalisation()
        prepared = body(sample)
        exact = finish.for_dtype(prepared.image.dtype) if finish else None

        def normalise(part: Tensor) -> Tensor:
            return _normalised(part, exact).to(self.pipeline.dtype).float()

        return prepared, as_tensor(prepared.image).permute(2, 0, 1)[None], normalise

    def predict(self, sample: Sample) -> Segmentation | Classification:
        """The prediction for a picture that has been read."""
        prepared, images, normalise = self.prepare(sample)
        if isinstance(self.engine, Classifier):
            return self.result(sample, prepared, self.engine.predict(normalise(images))[0])
        assert prepared.placement is not None
        (classes,) = self.engine.predict(images, [prepared.placement], normalise)
        return self.result(sample, prepared, classes)

    def result(
        self, sample: Sample, prepared: Sample, classes: Tensor
    ) -> Segmentation | Classification:
        """A class map, or the logarithms of class probabilities, as the picture's prediction."""
        if prepared.placement is None:
            return Classification(classes.exp().cpu().numpy(), self.labels)
        mask = classes.numpy()
        if mask.shape != sample.size:  # The recipe crops, and the model never saw the rest.
            mask = np.full(sample.size, self.labels.ignore_label, self.labels.dtype)
            mask[prepared.placement.source.slices] = classes.numpy()
        if mask.dtype != np.uint8:
            mask = mask.astype(np.uint16)
        return Segmentation(mask, self.labels, sample.image, self.pipeline.to_picture)

    def __repr__(self) -> str:
        return f"Predictor({self.task}, {self.labels.num_classes} classes, {self.pipeline})"

    @cached_property
    def engine(self) -> Segmenter | Classifier:
        """What runs the model on prepared images."""
        if self.task == "classification":
            return Classifier(self.model, self.windows, self.tta)
        return Segmenter(self.model, self.windows, self.tta, self.labels.num_classes)

    def _from_pillow(self, picture: Image.Image) -> Array:
        if self.dataset.exif_orientation:
            picture = ImageOps.exif_transpose(picture)
        if picture.mode.startswith(("I", "F")):  # `convert` would clip these to 8 bits.
            return np.dstack([np.asarray(picture)] * self.dataset.channels)
        return np.asarray(picture.convert(PILLOW_MODES.get(self.dataset.channels)))


def _checked(name: str, values: Array, channels: int) -> Array:
    values = np.asarray(values)
    if values.ndim not in (2, 3) or not values.size or np.atleast_3d(values).shape[2] != channels:
        raise DataError(
            f"{name} has the shape {values.shape}, but the model takes (height, width, {channels})."
        )
    return np.ascontiguousarray(np.atleast_3d(values))


def as_tensor(values: Array) -> Tensor:
    """A view of the array, or a copy if it is read-only, which torch would warn about."""
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))


def _normalised(images: Tensor, affine: ChannelAffine | None) -> Tensor:
    if affine is None:
        return images
    scale, offset = (
        torch.tensor(values).view(-1, 1, 1) for values in (affine.scale, affine.offset)
    )
    return images.float() * scale + offset
