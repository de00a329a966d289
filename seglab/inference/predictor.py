"""A trained model together with the preprocessing that its validation used."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from seglab.core.errors import DataError
from seglab.core.sample import Array, Sample
from seglab.core.task_kinds import TaskName
from seglab.inference.destination import PredictOptions
from seglab.inference.job import Job
from seglab.inference.lazy_image import prepare_unread
from seglab.inference.resampling import Normalise
from seglab.inference.segmenter import Watcher
from seglab.inference.threads import twin
from seglab.inference.tta import TTA
from seglab.inference.windows import Windows
from seglab.io.pixels import Pixels, relevelled
from seglab.labels import LabelScheme
from seglab.sources.base import DataSet
from seglab.sources.raster import Raster
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.pipeline import Pipeline

ImageInput = str | os.PathLike[str] | Image.Image | Array
Kind = TypeVar("Kind", bound="Predictor")
PILLOW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True, repr=False, eq=False)
class Predictor(ABC):
    """Call it with a path, a Pillow image or an (H, W, C) array of raw values."""

    summaries: ClassVar[tuple[str, ...]] = ()
    """Files about all results in a folder, which each `predict` there writes anew at its end."""

    model: nn.Module
    labels: LabelScheme
    dataset: DataSet
    """Says how files are decoded. Its own files need not be present."""
    pipeline: Pipeline
    windows: Windows | None = None
    tta: TTA | None = None
    others: Sequence[Predictor] = ()
    """Further members of an ensemble, each of which prepares an image in its own way."""
    read_as: DataSet | None = None
    """For such a member: the data set of the first, which reads the images for all."""

    def __post_init__(self) -> None:
        _ = self.engine  # Options that do not suit the task are refused now.

    @property
    def task(self) -> TaskName:
        """Segmentation or classification."""
        return self.dataset.task

    @abstractmethod
    def __call__(self, image: ImageInput, extras: Mapping[str, Array] | None = None) -> Any:
        """The prediction. `extras` are the maps, such as depth, of an image in memory."""

    @property
    def members(self) -> list[Predictor]:
        return [self, *self.others]

    def twin(self: Kind) -> Kind:
        """One that another thread may use meanwhile. The weights are shared."""
        return replace(self, model=twin(self.model), others=[each.twin() for each in self.others])

    def read(self, image: ImageInput, extras: Mapping[str, Array] | None = None) -> Sample:
        """The image as training would have read it."""
        if isinstance(image, str | os.PathLike):
            return self.dataset.read_input(Path(image).expanduser())
        if isinstance(image, Image.Image):
            image = self._from_pillow(image)
        pixels = _checked("The image", image, self.dataset.channels)
        if pixels.dtype.kind not in "uif":
            raise DataError(f"The image is {pixels.dtype}. Give raw pixels, as numbers.")
        dataset = self.dataset
        if pixels.dtype not in (np.uint8, np.uint16) and dataset.pixel_range is None:
            raise DataError(f"The image is {pixels.dtype}. Give raw pixels, as uint8 or uint16.")
        pixels, nodata_mask, _ = dataset.decoder.levelled(
            Pixels(pixels), dataset.channels, "The image"
        )
        maps = {}
        for name, channels in self.dataset.fields.extras:
            if name not in (extras or {}):
                raise DataError(f"The model also needs {name}. Add extras={{'{name}': array}}.")
            maps[name] = _checked(name, (extras or {})[name], channels)
            if maps[name].shape[:2] != pixels.shape[:2]:
                raise DataError(f"{name} must have the image's size, {pixels.shape[:2]}.")
        return Sample(
            "image",
            pixels,
            extras=maps,
            ignore_label=self.labels.ignore_label,
            nodata_mask=nodata_mask,
        )

    def prepare(self, sample: Sample) -> tuple[Sample, Tensor, Normalise]:
        """The transformed sample, its image as a batch of one, and what remains to be done to it.

        Normalising is put off where the recipe allows, since floats take four times the memory.
        """
        if self.read_as is not None:
            ranges = self.read_as.pixel_range, self.dataset.pixel_range
            sample = replace(sample, image=relevelled(sample.image, *ranges))
        if isinstance(sample.image, Raster) and self.dataset.has_masks:
            return *prepare_unread(sample, self.pipeline), Tensor.float
        sample = replace(sample, image=np.asarray(sample.image))
        body, finish = self.pipeline.split_normalisation()
        prepared = body(sample)
        exact = finish.for_dtype(prepared.image.dtype) if finish else None

        def normalise(part: Tensor) -> Tensor:
            return _normalised(part, exact).to(self.pipeline.dtype).float()

        return prepared, as_tensor(prepared.image).permute(2, 0, 1)[None], normalise

    @classmethod
    @abstractmethod
    def engine_for(
        cls, model: nn.Module, labels: LabelScheme, windows: Windows | None, tta: TTA | None = None
    ) -> Any:
        """What runs a model on prepared images, here and in validation."""

    @abstractmethod
    def predict(
        self, sample: Sample, members: Sequence[Predictor], watcher: Watcher | None = None
    ) -> Tensor:
        """What the task's scorer counts, from the mean class probabilities of these members."""

    @abstractmethod
    def files(self, images: Mapping[str, Path], options: PredictOptions) -> dict[str, list[str]]:
        """For each of these named images, the files that will hold its result."""

    @abstractmethod
    def write(self, job: Job) -> None:
        """Predict the job's images, and write their results."""

    @cached_property
    def engine(self) -> Any:
        return self.engine_for(self.model, self.labels, self.windows, self.tta)

    @staticmethod
    def decide(logits: Tensor) -> Tensor:
        """The classes that a batch's logits stand for, as an exported graph gives them."""
        return logits.argmax(1)

    def __repr__(self) -> str:
        kind = f"{len(self.members)} runs" if self.others else self.pipeline
        return f"Predictor({self.task}, {self.labels.num_classes} classes, {kind})"

    def _from_pillow(self, image: Image.Image) -> Array:
        if self.dataset.exif_orientation:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):  # `convert` would clip these to 8 bits.
            return np.dstack([np.asarray(image)] * self.dataset.channels)
        return np.asarray(image.convert(PILLOW_MODES.get(self.dataset.channels)))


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
    return images.to(torch.float32, copy=True).mul_(scale).add_(offset)
