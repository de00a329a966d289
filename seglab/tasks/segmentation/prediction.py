"""Predicting a mask for an image, and writing the output files of `predict`."""

from __future__ import annotations

import io
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
from PIL import Image
from torch import Tensor

from seglab.core.errors import ConfigError, DataError
from seglab.core.files import OutputFolder
from seglab.core.sample import Array, Box, Sample
from seglab.drawing import overlay
from seglab.inference.georeference import (
    GEO_EXTRA,
    Area,
    Georeference,
    class_areas,
    has_rasterio,
    sidecars,
)
from seglab.inference.predict import Writer
from seglab.inference.predictor import ImageInput, Predictor
from seglab.inference.windows import split
from seglab.io.tables import as_csv
from seglab.labels import LabelScheme
from seglab.sources.storage import Folder
from seglab.tasks.segmentation.cityscapes import is_cityscapes, label_ids
from seglab.tasks.segmentation.rasters import ProbabilityFile, as_png, as_tiff
from seglab.tasks.segmentation.segmenter import (
    LogitMap,
    Segmenter,
    choose_classes,
    with_background_logit,
)

log = logging.getLogger(__name__)

MASKS, OVERLAYS, POLYGONS, PROBABILITIES = "masks", "overlays", "polygons", "probabilities"
AREAS, AREAS_HEADER = "areas.csv", ("file", "class", "label", "pixels", "area_m2")
LONGEST_JPEG_SIDE = 65500
OVERLAY_PIXELS_AT_ONCE = 2**18


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The predicted mask of an image. A notebook shows it as an overlay."""

    mask: Array
    """(H, W) class indices at the image's original size: uint8, or uint16 past 256 classes.

    Nodata pixels, and pixels that the pipeline crops away, hold the ignore label.
    """
    labels: LabelScheme
    image: Array
    """The input image as it was decoded, before any resizing or normalisation."""
    to_image: Callable[[Array], Array]
    """Converts `image` to 8-bit RGB for display."""
    georeference: Georeference | None = None
    """The GeoTIFF tags that locate the image on a map, or None if it is not georeferenced."""

    def areas(self) -> dict[str, Area]:
        """Return each class's area by name: in pixels, and in square metres if that is known."""
        areas = class_areas(self.mask, self.labels.num_classes, self.georeference)
        return dict(zip(self.labels.names, areas, strict=True))

    def overlay(self, longest_side: int | None = None) -> Image.Image:
        """Return the image tinted with the class colours, subsampled to fit `longest_side`."""
        step = -(-max(self.mask.shape) // longest_side) if longest_side else 1
        image, mask = self.image[::step, ::step], self.mask[::step, ::step]
        height, width = mask.shape
        result = Image.new("RGB", (width, height))
        for rows in split(height, OVERLAY_PIXELS_AT_ONCE // width):
            strip = slice(rows.start, rows.stop)
            tinted = overlay(self.to_image(image[strip]), mask, self.labels, strip)
            result.paste(Image.fromarray(tinted), (0, rows.start))
        return result

    def save(self, file: str | Path) -> None:
        """Write the mask: as a GeoTIFF if the name ends in .tif or .tiff, otherwise as a PNG."""
        if (path := Path(file)).suffix.lower() in (".tif", ".tiff"):
            content = as_tiff(self.mask, self.labels, self.georeference)
        else:
            content = as_png(self.mask, self.labels.colours)
        OutputFolder(path.parent).write(path.name, content)

    def __repr__(self) -> str:
        height, width = self.mask.shape
        return f"Segmentation({height} x {width}, {self.labels.num_classes} classes)"

    def _repr_png_(self) -> bytes:
        encoded = io.BytesIO()
        self.overlay(longest_side=1024).save(encoded, "PNG")
        return encoded.getvalue()


class SegmentationPredictor(Predictor):
    """Runs a segmentation model. Call it on an image to get a `Segmentation` result."""

    onnx_axes: ClassVar = {
        "logits": {0: "batch", 2: "height", 3: "width"},
        "classes": {0: "batch", 1: "height", 2: "width"},
    }

    def __call__(
        self, image: ImageInput, extras: Mapping[str, Array] | None = None
    ) -> Segmentation:
        return self.segment(image, extras)

    def segment(
        self,
        image: ImageInput,
        extras: Mapping[str, Array] | None = None,
        probabilities: AbstractContextManager[IO[bytes]] | None = None,
    ) -> Segmentation:
        """Predict one image's mask, and write a TIFF to the `probabilities` file if given."""
        georeference, reader = None, self
        if isinstance(image, str | os.PathLike):
            georeference = Georeference.of(Path(image).expanduser())
        if georeference is not None:  # As in a GIS, the orientation tag is ignored.
            reader = replace(self, dataset=replace(self.dataset, exif_orientation=False))
        sample = reader.read(image, extras)
        views, region = self.views(sample, self.members)
        with probabilities or nullcontext() as file:
            names, callback = self.labels.names, None
            if file is not None:
                callback = ProbabilityFile(
                    file, names, sample.size, region, georeference, sample.nodata_mask
                )
            classes = choose_classes(views, region.size, len(names), callback).cpu()
        mask = self._full_size_mask(classes.numpy(), sample, region)
        return Segmentation(mask, self.labels, sample.image, self.pipeline.to_image, georeference)

    @cached_property
    def segmenter(self) -> Segmenter:
        """The `Segmenter` that runs this predictor's model on preprocessed images."""
        return Segmenter(self.model, self.windows, self.tta, self.labels.num_classes)

    def describe(self) -> dict[str, Any]:
        described = super().describe()
        if windows := self.segmenter.automatic:
            described["windows"] = {**windows.to_dict(), "only_for_large_images": True}
        return described

    def onnx_outputs(self, logits: Tensor, align: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
        logits = with_background_logit(align(logits))
        return logits, logits.argmax(1)

    def views(self, sample: Sample, members: Sequence[Any]) -> tuple[list[LogitMap], Box]:
        """Return a sample's logits for each model in `members` at each test-time scale.

        Also returns the region of the original image that they cover, since transforms may crop it.
        """
        views, parts = [], set()
        for member in members:
            prepared, images = member.prepare(sample)
            assert prepared.placement is not None
            views += next(member.segmenter.views(images, [prepared.placement.image]))
            parts.add(prepared.placement.source)
        if len(parts) > 1:
            raise ConfigError(
                "These runs crop or resize the ground truth in different ways, so their "
                "predictions cannot be averaged. Give a folder of runs that agree, or one run."
            )
        return views, parts.pop()

    def _full_size_mask(self, classes: Array, sample: Sample, region: Box) -> Array:
        if region.size == sample.size and sample.nodata_mask is None:
            return classes if classes.dtype == np.uint8 else classes.astype(np.uint16)
        mask = np.full(sample.size, self.labels.ignore_label, self.labels.dtype)
        mask[region.slices] = classes
        if sample.nodata_mask is not None:
            mask[sample.nodata_mask] = self.labels.ignore_label
        return mask


@dataclass
class SegmentationWriter(Writer):
    """Writes the masks and areas.csv of `predict`, and any overlays, polygons and probabilities."""

    outputs = (MASKS, OVERLAYS, POLYGONS, PROBABILITIES, AREAS)
    summaries = (AREAS,)

    _warned: set[str] = field(default_factory=set)

    def file_names(self) -> dict[str, list[str]]:
        """Map each image to its output files. Images that share a stem keep their extension."""
        images, options, labels = self.images, self.options, self.predictor.labels
        if options.format == "cityscapes" and not is_cityscapes(labels):
            raise ConfigError(
                "format=cityscapes needs a model with the classes of Cityscapes, and this one has "
                f"those of '{labels.name}'. Leave the key out."
            )
        if options.polygons and not (has_rasterio() and find_spec("shapely")):
            raise ConfigError(f"polygons=true needs {GEO_EXTRA}.")
        optional = [
            (OVERLAYS, "jpg", options.overlays),
            (POLYGONS, "geojson", options.polygons),
            (PROBABILITIES, "tif", options.probabilities),
        ]
        stems = {name: Path(name).with_suffix("").as_posix() for name in images}
        uses = Counter(text.casefold() for text in (*stems.values(), *images))
        files = {}
        for name, stem in stems.items():
            unique = stem if uses[stem.casefold()] == 1 else name
            is_geotiff = options.format != "cityscapes" and _is_georeferenced(images[name])
            kinds = [(MASKS, "tif" if is_geotiff else "png", True), *optional]
            files[name] = [f"{kind}/{unique}.{end}" for kind, end, wanted in kinds if wanted]
        return files

    def write_image(self, predictor: SegmentationPredictor, name: str, path: Path) -> None:
        files = {file.partition("/")[0]: file for file in self.files[name]}
        stream = self.writing(files[PROBABILITIES]) if PROBABILITIES in files else None
        result = predictor.segment(path, probabilities=stream)
        if not has_rasterio() and sidecars(path):
            self._warn(path, f"reading its georeference from a sidecar file needs {GEO_EXTRA}")
        self.write(files[MASKS], self._encode(result, files[MASKS]), self._areas(name, result))
        if OVERLAYS in files:
            result.overlay(LONGEST_JPEG_SIDE).save(image := io.BytesIO(), "JPEG", quality=90)
            self.write(files[OVERLAYS], image.getvalue())
        if POLYGONS in files:
            from seglab.inference.polygons import write_geojson

            mask, georeference = result.mask, result.georeference
            del result  # Free the image, because vectorising a large mask needs the memory.
            try:
                with self.writing(files[POLYGONS]) as file:
                    in_degrees = write_geojson(file, mask, predictor.labels, georeference)
            except DataError as error:
                raise DataError(f"{path}: {error}") from None
            if georeference and not in_degrees:
                self._warn(path, "it is not located on Earth, so polygons use its map coordinates")

    def finish(self, results: list[Any]) -> None:
        notes = filter(None, map(self.note, Folder(self.output.folder).images(MASKS)))
        if ordered := sorted(notes, key=lambda note: note["file"]):
            rows = (row for note in ordered for row in self._area_rows(note))
            self.write(AREAS, as_csv(AREAS_HEADER, rows))

    def _encode(self, result: Segmentation, file: str) -> bytes:
        if self.options.format == "cityscapes":
            return as_png(label_ids(result.mask, result.labels))
        if file.endswith(".tif"):
            return as_tiff(result.mask, result.labels, result.georeference)
        return as_png(result.mask, result.labels.colours)

    def _areas(self, name: str, result: Segmentation) -> dict[str, Any]:
        """Return a mask's class areas as JSON data, saved so areas.csv need not reread the mask."""
        areas = class_areas(result.mask, result.labels.num_classes, result.georeference)
        on_ground = areas[0].square_metres is not None
        if result.georeference and not on_ground:
            reason = "does not follow from its tags" if has_rasterio() else f"needs {GEO_EXTRA}"
            self._warn(self.images[name], f"its area on the ground {reason}")
        found = {label: area for label, area in enumerate(areas) if area.pixels}
        return {"file": name, "on_ground": on_ground, "areas": found}

    def _area_rows(self, note: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
        for label, name in enumerate(self.predictor.labels.names):
            pixels, ground = note["areas"].get(str(label), (0, 0))
            # Ten digits exceed the real precision, and hide floating-point noise.
            metres = float(f"{ground:.10g}") if note["on_ground"] else None
            yield note["file"], name, label, pixels, metres

    def _warn(self, path: Path, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            log.warning("%s: %s. This warning is shown only once.", path, problem)


def _is_georeferenced(path: Path) -> bool:
    try:
        return Georeference.of(path) is not None
    except DataError:  # The error is reported when the image is predicted.
        return False
