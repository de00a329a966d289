"""The files that `predict` makes of segmented images: their names, and writing them."""

from __future__ import annotations

import io
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seglab.core.errors import ConfigError, DataError
from seglab.core.sample import Array
from seglab.inference.areas import class_areas
from seglab.inference.cityscapes import is_cityscapes, label_ids
from seglab.inference.destination import (
    AREAS,
    MASKS,
    OVERLAYS,
    POLYGONS,
    PROBABILITIES,
    PredictOptions,
)
from seglab.inference.georeference import (
    GEO_EXTRA,
    Georeference,
    has_rasterio,
    sidecars,
)
from seglab.inference.job import Job
from seglab.inference.polygons import write_geojson
from seglab.inference.rasters import as_png, as_tiff
from seglab.io.tables import as_csv
from seglab.labels import LabelScheme
from seglab.sources.storage import Folder

if TYPE_CHECKING:
    from seglab.inference.segmentation import Segmentation, SegmentationPredictor

log = logging.getLogger(__name__)

LONGEST_JPEG_SIDE = 65500
AREAS_HEADER = ("file", "class", "label", "pixels", "area_m2")


def files_for(
    images: Mapping[str, Path], options: PredictOptions, labels: LabelScheme
) -> dict[str, list[str]]:
    """Each named image's files. `a.jpg` and `a.png` keep their suffixes, to stay apart."""
    if options.format == "cityscapes" and not is_cityscapes(labels):
        raise ConfigError(
            "format=cityscapes needs a model with the classes of Cityscapes, and this one has "
            f"those of '{labels.name}'. Leave the key out."
        )
    if options.polygons and not (has_rasterio() and find_spec("shapely")):
        raise ConfigError(f"polygons=true needs {GEO_EXTRA}.")
    further = [
        (OVERLAYS, "jpg", options.overlays),
        (POLYGONS, "geojson", options.polygons),
        (PROBABILITIES, "tif", options.probabilities),
    ]
    stems = {name: Path(name).with_suffix("").as_posix() for name in images}
    uses = Counter(text.casefold() for text in (*stems.values(), *images))
    files = {}
    for name, stem in stems.items():
        unique = stem if uses[stem.casefold()] == 1 else name
        placed = options.format != "cityscapes" and _has_place(images[name])
        kinds = [(MASKS, "tif" if placed else "png", True), *further]
        files[name] = [f"{kind}/{unique}.{end}" for kind, end, wanted in kinds if wanted]
    return files


def _has_place(path: Path) -> bool:
    try:
        return Georeference.of(path) is not None
    except DataError:  # It is reported when the image's turn comes.
        return False


class MaskWriter:
    """Does a job with a predictor."""

    def __init__(self, job: Job, predictor: SegmentationPredictor) -> None:
        self._job, self._predictor, self._labels = job, predictor, predictor.labels
        self._warned: set[str] = set()

    def write(self) -> None:
        """Write each image's files, and then the areas of all masks in the folder."""
        self._job.each(self._predictor, self._write_image)
        notes = filter(None, map(self._job.note, Folder(self._job.output.folder).images(MASKS)))
        if ordered := sorted(notes, key=lambda note: note["file"]):
            rows = (row for note in ordered for row in self._area_rows(note))
            self._job.write(AREAS, as_csv(AREAS_HEADER, rows))

    def _write_image(self, predictor: SegmentationPredictor, name: str, path: Path) -> None:
        job = self._job
        files = {file.partition("/")[0]: file for file in job.files[name]}
        stream = job.writing(files[PROBABILITIES]) if PROBABILITIES in files else None
        result = predictor.segment(path, probabilities=stream)
        if not has_rasterio() and sidecars(path):
            self._warn(path, f"the place that a file beside it gives is read only with {GEO_EXTRA}")
        job.write(
            files[MASKS], self._encoded(result, files[MASKS]), self._areas(name, path, result)
        )
        if OVERLAYS in files:
            result.overlay(LONGEST_JPEG_SIDE).save(image := io.BytesIO(), "JPEG", quality=90)
            job.write(files[OVERLAYS], image.getvalue())
        if POLYGONS in files:
            mask, place = result.mask, result.georeference
            del result  # Tracing a huge mask needs the memory that its image holds.
            self._write_polygons(files[POLYGONS], path, mask, place)

    def _encoded(self, result: Segmentation, file: str) -> bytes:
        if self._job.options.format == "cityscapes":
            return as_png(label_ids(result.mask, self._labels))
        if file.endswith(".tif"):
            return as_tiff(result.mask, self._labels, result.georeference)
        return as_png(result.mask, self._labels.colours)

    def _write_polygons(
        self, name: str, path: Path, mask: Array, place: Georeference | None
    ) -> None:
        try:
            with self._job.writing(name) as file:
                in_degrees = write_geojson(file, mask, self._labels, place)
        except DataError as error:
            raise DataError(f"{path}: {error}") from None
        if place and not in_degrees:
            self._warn(path, "its polygons keep its own coordinates, as it has no place on Earth")

    def _areas(self, name: str, path: Path, result: Segmentation) -> dict[str, Any]:
        """The note that goes with a mask, so that a later command need not measure it again."""
        areas = class_areas(result.mask, self._labels.num_classes, result.georeference)
        on_ground = areas[0].square_metres is not None
        if result.georeference and not on_ground:
            reason = "cannot be told from its file" if has_rasterio() else f"needs {GEO_EXTRA}"
            self._warn(path, f"its area on the ground {reason}")
        found = {label: area for label, area in enumerate(areas) if area.pixels}
        return {"file": name, "on_ground": on_ground, "areas": found}

    def _area_rows(self, note: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
        for label, name in enumerate(self._labels.names):
            pixels, ground = note["areas"].get(str(label), (0, 0))
            # Ten digits are more than is known, and hide the noise of binary fractions.
            metres = float(f"{ground:.10g}") if note["on_ground"] else None
            yield note["file"], name, label, pixels, metres

    def _warn(self, path: Path, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            log.warning("%s: %s. Further images like it are not named.", path, problem)
