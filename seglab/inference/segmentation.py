"""A class for each pixel of an image: predicting it, saving it and showing it."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from seglab.core.errors import ConfigError
from seglab.core.files import Output
from seglab.core.sample import Array, Box, Sample
from seglab.drawing import overlay
from seglab.inference.areas import Area, class_areas
from seglab.inference.destination import AREAS, PredictOptions
from seglab.inference.georeference import Georeference
from seglab.inference.job import Job
from seglab.inference.mask_files import MaskWriter, files_for
from seglab.inference.predictor import ImageInput, Predictor
from seglab.inference.rasters import ProbabilityFile, as_png, as_tiff
from seglab.inference.resampling import split
from seglab.inference.segmenter import LogitMap, Segmenter, Watcher, choose_classes
from seglab.inference.tta import TTA
from seglab.inference.windows import Windows
from seglab.labels import LabelScheme

OVERLAY_PIXELS_AT_ONCE = 2**18


@dataclass(frozen=True, eq=False)
class Segmentation:
    """A class for each pixel of an image. A notebook shows it as an overlay."""

    mask: Array = field(repr=False)
    """(H, W) class numbers at the image's own size: uint8, or uint16 past 256 classes.

    Pixels without data, and those that the recipe crops away, hold the ignore label.
    """
    labels: LabelScheme = field(repr=False)
    image: Array = field(repr=False)
    """The image as it was read."""
    to_image: Callable[[Array], Array] = field(repr=False)
    georeference: Georeference | None = field(default=None, repr=False)
    """Where the image lies on a map, if its file says so."""

    def areas(self) -> dict[str, Area]:
        """The pixels of each class by name, and its square metres of ground if they are known."""
        areas = class_areas(self.mask, self.labels.num_classes, self.georeference)
        return dict(zip(self.labels.names, areas, strict=True))

    def overlay(self, longest_side: int | None = None) -> Image.Image:
        """The image tinted with the classes' colours, thinned out if it is longer than asked."""
        step = -(-max(self.mask.shape) // longest_side) if longest_side else 1
        image, mask = self.image[::step, ::step], self.mask[::step, ::step]
        height, width = mask.shape
        result = Image.new("RGB", (width, height))
        for rows in split(height, OVERLAY_PIXELS_AT_ONCE // width):
            strip = slice(rows.start, rows.stop)
            tinted = overlay(self.to_image(image[strip]), mask, self.labels, strip)
            result.paste(Image.fromarray(tinted), (0, rows.start))
        return result

    def save(self, file: str | Path | IO[bytes]) -> None:
        """Write the class numbers: as a TIFF with the image's place if so named, else a PNG."""
        if not isinstance(file, str | Path):
            file.write(as_png(self.mask, self.labels.colours))
            return
        if (path := Path(file)).suffix.lower() in (".tif", ".tiff"):
            content = as_tiff(self.mask, self.labels, self.georeference)
        else:
            content = as_png(self.mask, self.labels.colours)
        Output(path.parent).write(path.name, content)

    def __repr__(self) -> str:
        height, width = self.mask.shape
        return f"Segmentation({height} x {width}, {self.labels.num_classes} classes)"

    def _repr_png_(self) -> bytes:
        encoded = io.BytesIO()
        self.overlay(longest_side=1024).save(encoded, "PNG")
        return encoded.getvalue()


class SegmentationPredictor(Predictor):
    """Gives a `Segmentation`, and writes a mask, and what else is asked for, for each image."""

    summaries = (AREAS,)

    @classmethod
    def engine_for(
        cls, model: nn.Module, labels: LabelScheme, windows: Windows | None, tta: TTA | None = None
    ) -> Segmenter:
        return Segmenter(model, windows, tta, labels.num_classes)

    def __call__(
        self, image: ImageInput, extras: Mapping[str, Array] | None = None
    ) -> Segmentation:
        return self.segment(image, extras)

    @torch.no_grad()
    def segment(
        self,
        image: ImageInput,
        extras: Mapping[str, Array] | None = None,
        probabilities: AbstractContextManager[IO[bytes]] | None = None,
    ) -> Segmentation:
        """The prediction. The class probabilities go, as a TIFF, into a file if one is given."""
        place, reader = None, self
        if isinstance(image, str | os.PathLike):
            place = Georeference.of(Path(image).expanduser())
        if place is not None:  # A place is that of the stored pixels, which no GIS turns.
            reader = replace(self, dataset=replace(self.dataset, exif_orientation=False))
        sample = reader.read(image, extras)
        views, seen = self._views(sample, self.members)
        with probabilities or nullcontext() as file:
            names, watcher = self.labels.names, None
            if file is not None:
                watcher = ProbabilityFile(file, names, sample.size, seen, place, sample.nodata_mask)
            classes = choose_classes(views, seen.size, len(names), watcher).cpu()
        mask = self._whole_mask(classes.numpy(), sample, seen)
        return Segmentation(mask, self.labels, sample.image, self.pipeline.to_image, place)

    @torch.no_grad()
    def predict(
        self, sample: Sample, members: Sequence[Predictor], watcher: Watcher | None = None
    ) -> Tensor:
        views, seen = self._views(sample, members)
        return choose_classes(views, seen.size, self.labels.num_classes, watcher).cpu()

    def files(self, images: Mapping[str, Path], options: PredictOptions) -> dict[str, list[str]]:
        return files_for(images, options, self.labels)

    def write(self, job: Job) -> None:
        MaskWriter(job, self).write()

    def _views(self, sample: Sample, members: Sequence[Predictor]) -> tuple[list[LogitMap], Box]:
        """Every member's logits, and the part of the image that they are of."""
        views, parts = [], set()
        for member in members:
            prepared, images, normalise = member.prepare(sample)
            assert prepared.placement is not None
            views += member.engine.views(images[0], prepared.placement, normalise)
            parts.add(prepared.placement.source)
        if len(parts) > 1:
            raise ConfigError(
                "These runs crop or resize the ground truth in different ways, so their "
                "predictions cannot be averaged. Give a folder of runs that agree, or one run."
            )
        return views, parts.pop()

    def _whole_mask(self, classes: Array, sample: Sample, seen: Box) -> Array:
        if seen.size == sample.size and sample.nodata_mask is None:
            return classes if classes.dtype == np.uint8 else classes.astype(np.uint16)
        mask = np.full(sample.size, self.labels.ignore_label, self.labels.dtype)
        mask[seen.slices] = classes
        if sample.nodata_mask is not None:
            mask[sample.nodata_mask] = self.labels.ignore_label
        return mask
