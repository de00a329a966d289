"""Predicting a mask for an image, and writing the output files of `predict`."""

import io
import json
import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
from PIL import Image
from torch import Tensor

from seglab.core.console import with_progress
from seglab.core.errors import ConfigError, DataError
from seglab.core.files import OutputFolder
from seglab.core.formatting import counted
from seglab.core.sample import Array, Box, Sample
from seglab.datasets.labelme import has_labels_beside
from seglab.drawing import overlay
from seglab.inference import georeference as geo
from seglab.inference.georeference import GEO_EXTRA, Area, Georeference, has_rasterio
from seglab.inference.objects import measure_objects
from seglab.inference.outlines import as_labelme, shape_names, write_coco
from seglab.inference.predict import (
    AREAS,
    CLASS_LIST,
    COCO,
    COUNTS,
    LABELME,
    MASKS,
    OBJECTS,
    Writer,
)
from seglab.inference.predictor import ImageInput, Predictor
from seglab.inference.windows import split
from seglab.labels import LabelScheme
from seglab.sources.storage import Folder
from seglab.tasks.segmentation.cityscapes import is_cityscapes, label_ids
from seglab.tasks.segmentation.rasters import as_png, as_tiff, probability_writer, read_mask
from seglab.tasks.segmentation.segmenter import (
    LogitMap,
    Segmenter,
    choose_classes,
    with_background_logit,
)

log = logging.getLogger(__name__)

AREAS_HEADER = ("file", "class", "label", "pixels", "area_m2")
OBJECTS_HEADER = (
    *("file", "class", "object", "pixels", "area", "centroid_x", "centroid_y"),
    *("bbox_x", "bbox_y", "bbox_width", "bbox_height"),
)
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

    def areas(self) -> dict[str, Area]:
        """Return each class's area by name: in pixels, and in square metres if that is known."""
        areas = geo.class_areas(self.mask, self.labels.num_classes, self.georeference)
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

    def encoded(self, name: str) -> bytes:
        """Encode the mask: as a GeoTIFF if `name` ends in .tif or .tiff, otherwise as a PNG."""
        if name.lower().endswith((".tif", ".tiff")):
            return as_tiff(self.mask, self.labels, self.georeference)
        return as_png(self.mask, self.labels.colours)

    def save(self, file: str | Path) -> None:
        """Write the mask, in the format that the file's name implies."""
        OutputFolder((path := Path(file)).parent).write(path.name, self.encoded(path.name))

    def __repr__(self) -> str:
        height, width = self.mask.shape
        return f"Segmentation({height} x {width}, {self.labels.num_classes} classes)"

    def _repr_png_(self) -> bytes:
        self.overlay(longest_side=1024).save(encoded := io.BytesIO(), "PNG")
        return encoded.getvalue()


class SegmentationPredictor(Predictor):
    """Runs a segmentation model. Call it on an image to get a `Segmentation` result."""

    onnx_axes: ClassVar = {
        "logits": {0: "batch", 2: "height", 3: "width"},
        "classes": {0: "batch", 1: "height", 2: "width"},
    }

    def __call__(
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
            names = self.labels.names
            write = probability_writer(file, names, sample, region, georeference) if file else None
            classes = choose_classes(views, region.size, len(names), write).cpu()
        mask = self._full_size_mask(classes.numpy(), sample, region)
        return Segmentation(mask, self.labels, sample.image, self.pipeline.to_image, georeference)

    @cached_property
    def segmenter(self) -> Segmenter:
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
    """Writes the masks and areas.csv of `predict`, and the optional files that follow from them."""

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
        self.summaries += [AREAS, *[OBJECTS, COUNTS] * options.objects]
        self.summaries += [COCO] * (options.format == "coco")
        optional = [
            ("overlays", "jpg", options.overlays),
            ("polygons", "geojson", options.polygons),
            ("probabilities", "tif", options.probabilities),
            (LABELME, "json", options.format == "labelme"),
        ]
        stems = {name: Path(name).with_suffix("").as_posix() for name in images}
        uses = Counter(text.casefold() for text in (*stems.values(), *images))
        files, kept = {}, 0
        for name, stem in stems.items():
            unique = stem if uses[stem.casefold()] == 1 else name
            is_geotiff = options.format != "cityscapes" and _is_georeferenced(images[name])
            kinds = [(MASKS, "tif" if is_geotiff else "png", True), *optional]
            files[name] = [f"{kind}/{unique}.{end}" for kind, end, wanted in kinds if wanted]
            if options.format == "labelme" and (
                self._is_users(files[name][-1]) or has_labels_beside(images[name])
            ):
                files[name].pop()
                kept += 1
        if kept:
            log.info("Keeping %s that you have made or changed.", counted(kept, "labelme file"))
        return files

    def write_image(self, predictor: SegmentationPredictor, name: str, path: Path) -> None:
        files = {file.partition("/")[0]: file for file in self.files[name]}
        stream = self.writing(files["probabilities"]) if "probabilities" in files else None
        result = predictor(path, probabilities=stream)
        mask, labels, georeference = result.mask, result.labels, result.georeference
        if not has_rasterio() and geo.sidecars(path):
            self._warn(path, f"reading its georeference from a sidecar file needs {GEO_EXTRA}")
        with self.writing(files[MASKS], self._note(name, result)) as file:
            if self.options.format == "cityscapes":
                file.write(as_png(label_ids(mask, labels)))
            else:
                file.write(result.encoded(files[MASKS]))
        if "overlays" in files:
            result.overlay(LONGEST_JPEG_SIDE).save(image := io.BytesIO(), "JPEG", quality=90)
            with self.writing(files["overlays"]) as file:
                file.write(image.getvalue())
        del result  # Free the image, because tracing a large mask needs the memory.
        if LABELME in files:
            target = self.output.folder / files[LABELME]
            with self.writing(files[LABELME]) as file:
                file.write(as_labelme(mask, labels, self.options.min_area, path, target))
        if "polygons" in files:
            from seglab.inference.polygons import write_geojson

            try:
                with self.writing(files["polygons"]) as file:
                    in_degrees = write_geojson(file, mask, labels, georeference)
            except DataError as error:
                raise DataError(f"{path}: {error}") from None
            if georeference and not in_degrees:
                self._warn(path, "it is not located on Earth, so polygons use its map coordinates")

    def finish(self, results: list[Any]) -> None:
        """Write the files that cover every mask in the folder, those of earlier commands too."""
        folder, labels, options = self.output.folder, self.predictor.labels, self.options
        notes = [
            json.loads(note) | {"mask": folder / file}
            for file in Folder(folder).images(MASKS)
            if (note := (self.output.origin(file) or "").partition(" ")[2])
        ]
        if not notes:
            return
        notes.sort(key=lambda note: note["file"])
        if options.format == "labelme" and not self._is_users(CLASS_LIST):
            with self.writing(CLASS_LIST) as file:
                file.write("".join(f"{name}\n" for name in shape_names(labels)).encode())
        if options.format == "coco":
            tracing = with_progress(notes, len(notes), "Tracing outlines")
            masks = ((note["file"], read_mask(note["mask"])) for note in tracing)
            with self.writing(COCO) as file:
                write_coco(file, masks, labels, options.min_area)
        if options.objects:
            counts: list[tuple[str, str, int]] = []
            self.write_table(OBJECTS, OBJECTS_HEADER, self._object_rows(notes, counts))
            self.write_table(COUNTS, ("file", "class", "objects"), counts)
            total = counted(sum(count for *_, count in counts), "object")
            log.info("Found %s. %s has the count for each image.", total, COUNTS)
        self.write_table(AREAS, AREAS_HEADER, self._area_rows(notes))

    def _is_users(self, file: str) -> bool:
        return os.path.lexists(self.output.folder / file) and self.output.origin(file) is None

    def _note(self, name: str, result: Segmentation) -> str:
        """Return a mask's class areas as JSON, saved so that areas.csv need not reread the mask."""
        areas = list(result.areas().values())
        on_ground = areas[0].square_metres is not None
        if result.georeference and not on_ground:
            reason = "does not follow from its tags" if has_rasterio() else f"needs {GEO_EXTRA}"
            self._warn(self.images[name], f"its area on the ground {reason}")
        found = {label: area for label, area in enumerate(areas) if area.pixels}
        return json.dumps({"file": name, "on_ground": on_ground, "areas": found})

    def _area_rows(self, notes: list[Any]) -> Iterator[tuple[Any, ...]]:
        for note, (label, name) in product(notes, enumerate(self.predictor.labels.names)):
            pixels, ground = note["areas"].get(str(label), (0, 0))
            yield note["file"], name, label, pixels, _rounded(ground) if note["on_ground"] else None

    def _object_rows(self, notes: list[Any], counts: list[Any]) -> Iterator[tuple[Any, ...]]:
        """Yield the rows of objects.csv, and append those of counts.csv to `counts`."""
        labels, side = self.predictor.labels, self.options.pixel_size
        for note in with_progress(notes, len(notes), "Measuring objects"):
            mask, georeference, number = read_mask(note["mask"]), Georeference.of(note["mask"]), 0
            down, across = geo.pixel_areas(georeference, mask.shape)
            for label, name in enumerate(labels.names):
                if label == labels.background:
                    continue
                is_present = str(label) in note["areas"]
                found = measure_objects(mask, label) if is_present else np.empty((0, 1))
                found = found[found[:, 0] >= self.options.min_area]
                counts.append((note["file"], name, len(found)))
                for pixels, x, y, *box in map(np.ndarray.tolist, found):
                    on_map = georeference and not side
                    pixel = down[round(y)] @ across[round(x)] if on_map else (side or 1) ** 2
                    sizes, number = (int(pixels), _rounded(pixels * pixel)), number + 1
                    place = round(x, 2), round(y, 2), *map(int, box)
                    yield note["file"], name, number, *sizes, *place

    def _warn(self, path: Path, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            log.warning("%s: %s. This warning is shown only once.", path, problem)


def _rounded(area: float) -> float | None:
    # Ten digits exceed the real precision, and hide floating-point noise.
    return None if math.isnan(area) else float(f"{area:.10g}")


def _is_georeferenced(path: Path) -> bool:
    try:
        return Georeference.of(path) is not None
    except DataError:  # The error is reported when the image is predicted.
        return False
