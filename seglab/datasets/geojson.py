"""Read GeoJSON: QuPath's annotations in pixels, or a GIS's features in map coordinates."""

import itertools
import json
import posixpath
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from seglab.core.errors import DataError, Fault, suggest
from seglab.core.formatting import dataset_override, for_shell
from seglab.core.parallel import without_warnings
from seglab.core.sample import Array, Size
from seglab.datasets.common import annotation_listing as listing
from seglab.datasets.common.annotation_canvas import Canvas, Runs, check_outline, pixels_of_runs
from seglab.datasets.common.annotation_files import has_keys, parsing
from seglab.datasets.common.annotation_listing import Entry, Listing, Shape, split_of_image
from seglab.datasets.common.annotation_mark import MARK_FIELD
from seglab.datasets.common.annotation_reader import AnnotatedData
from seglab.datasets.common.format_detection import Candidate, DataFolder
from seglab.sources.images import Blob
from seglab.sources.split_names import is_split_name
from seglab.sources.storage import Folder, without_suffix

PIXELS, WGS84 = "pixels", "EPSG:4326"
LABEL_COLUMNS = ("classification", "class", "classname", "class_name", "label", "category")
DRIVERS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
MOST_CLASSES = 255
PLACE_FIX = (
    "Name a file in pixels after its image, as in 1.geojson for 1.tif. A file in map coordinates "
    "needs georeferenced images. If its coordinate system is wrong or unstated, give it with "
    "dataset.crs=EPSG:CODE or dataset.crs=pixels."
)


@dataclass(frozen=True, kw_only=True)
class GeoJson(AnnotatedData):
    """A dataset of GeoJSON files. Classes are in alphabetical order.

    A file that is named after an image annotates that image. Any other file annotates every
    georeferenced image.
    """

    images: str = "."
    annotations: str = "."
    label_column: str | None = None
    crs: str | None = None

    def list_images(self) -> Listing:
        store, images = self.store, self.store.images(self.images)
        if not (files := _geojson_files(store, self.annotations)):
            raise DataError(f"There are no GeoJSON files in {store.root}. Check dataset.root.")
        layers = {file: Layer(store.path(file), self.label_column, self.crs) for file in files}
        _check_label_column(store.root, layers.values(), self.label_column)
        own, shared = _pair(files, images)
        mosaic = cache(lambda names, crs: Mosaic({name: layers[name] for name in names}, crs))
        has_maps = any(layer.crs != PIXELS and layer.shapes for layer in layers.values())
        sizes, hits = {}, {}
        for image in images:
            raster = _georeference(store.path(image)) if has_maps else None
            as_pixels, size = [PIXELS] if raster else [PIXELS, None], (0, 0)
            found = {f: layers[f].shapes if layers[f].crs in as_pixels else [] for f in own[image]}
            if raster:
                crs, transform, size = raster
                found |= mosaic(tuple(own[image]), crs).on(transform, size)
                found |= mosaic(shared, crs).on(transform, size)
            if found or (raster and shared):
                sizes[image], hits[image] = size, found
        has_labels = any(shape.label for layer in layers.values() for shape in layer.shapes)
        default = dict.fromkeys(files, "unclassified" if has_labels else listing.FOREGROUND)
        if self.label_column != "none":
            default |= _file_classes(shared, hits.values())
        entries, labels = {image: Entry(image) for image in images}, set[str]()
        for image, found in hits.items():
            shapes = [s._replace(label=s.label or default[f]) for f in found for s in found[f]]
            record = json.dumps([*sizes[image], shapes], default=np.ndarray.tolist)
            is_prediction = any(layers[file].is_prediction for file in found)
            content = "predicted" if is_prediction else listing.content_of(shapes)
            entries[image] = Entry(image, content, "\n".join(found), record)
            labels.update(shape.label for shape in shapes)
        used = {file for found in hits.values() for file in found if found[file]}
        detail = "has no shape that lies on an image"
        unused = (file for file in files if file not in used and layers[file].shapes)
        faults = [Fault("wrong place", store.describe(file), detail, PLACE_FIX) for file in unused]
        if faults and not used:
            raise DataError.of(*faults)
        return Listing(entries.values(), labels, {"": faults})

    def read_annotation(self, entry: Entry) -> Blob:
        file = self.store.describe(entry.files.partition("\n")[0])
        return Blob(f"{file} ({entry.image})", entry.record.encode() or b"[]")

    def draw(self, canvas: Canvas) -> Array:
        regions = canvas.regions(self._filled, "C", "refuse", self.line_width)
        # Without a georeference, nothing else has checked that the shapes lie on the image.
        is_blank = regions and not any(len(region.pixels) for region in regions)
        if is_blank and json.loads(canvas.annotation.data)[0] == 0:
            raise canvas.error("wrong place", "has no shape that covers a pixel", PLACE_FIX)
        return canvas.paint(regions)

    def _filled(self, kind: str, geometry: Any, size: Size) -> Runs:
        """Fill the pixels whose centres are inside a polygon, as GDAL does.

        Along each row, every crossing of the outline or a hole switches between outside and inside.
        """
        x0, y0 = np.concatenate(geometry).T
        x1, y1 = np.concatenate([np.roll(ring, 1, axis=0) for ring in geometry]).T
        first, last = np.ceil(np.sort([y0, y1], axis=0) - 0.5).clip(0, size[0]).astype(np.int64)
        check_outline((last - first).sum())
        rows, at = pixels_of_runs(first, last - first), np.repeat(np.arange(len(x0)), last - first)
        across = x0[at] + (rows + 0.5 - y0[at]) * (x1 - x0)[at] / (y1 - y0)[at]
        edges = np.sort(rows * size[1] + np.floor(across + 0.5).clip(0, size[1]).astype(np.int64))
        return Runs(edges[::2], edges[1::2] - edges[::2])


class Layer:
    """The shapes of one GeoJSON file. A shape's geometry is a list of (N, 2) arrays of points."""

    def __init__(self, path: Path, label_column: str | None, crs: str | None) -> None:
        with parsing(path, "GeoJSON"):
            content = json.loads(data := path.read_bytes())
            content = {"features": content} if isinstance(content, list) else content
            mark = content.get(MARK_FIELD)  # `predict` writes a checksum after the last feature.
            self.is_prediction = mark is not None and mark == zlib.crc32(data.rpartition(b"\n]")[0])
            features = [each for each in content.get("features", [content]) if each["geometry"]]
            self.rows = [each.get("properties") or {} for each in features]
            titles = {key.lower(): key for row in self.rows for key in row}
            is_qupath = {"objectType", "object_type"}.intersection(titles.values())
            known = (titles[title] for title in LABEL_COLUMNS if title in titles)
            self.column = label_column or next(known, "classification" if is_qupath else "")
            self.path, self.crs = path, crs or (PIXELS if is_qupath else _stated_crs(content))
            self.shapes = [
                Shape(_label(row.get(self.column)), kind, list(map(_points, rings)))
                for feature, row in zip(features, self.rows, strict=True)
                for kind, rings in _parts(feature["geometry"])
                if rings and all(rings)
            ]

    def projected(self, target: Any) -> list[Shape]:
        """Return the shapes in the coordinate system `target`, or [] if they are in pixels."""
        from rasterio._err import CPLE_BaseError  # rasterio raises it, and has no public name.
        from rasterio.warp import transform

        if self.crs == PIXELS or not self.shapes:
            return []
        points = np.concatenate(rings := [ring for s in self.shapes for ring in s.geometry])
        # The standard prescribes degrees, but many files are in their raster's system instead.
        source = self.crs or (WGS84 if (np.abs(points) <= (180, 90)).all() else target)
        try:
            if target and source != target:
                points = np.column_stack(transform(source, target, *points.T))
        except (CPLE_BaseError, ValueError) as error:
            detail = f"cannot be transformed from {source} to the image's system: {error}"
            raise DataError.of(Fault("wrong place", str(self.path), detail, PLACE_FIX)) from None
        moved = iter(np.split(points, np.cumsum([len(ring) for ring in rings])))
        return [s._replace(geometry=[next(moved) for _ in s.geometry]) for s in self.shapes]


class Mosaic:
    """The shapes of several files in one coordinate system, indexed by their bounding boxes."""

    def __init__(self, layers: dict[str, Layer], crs: Any) -> None:
        self._shapes = [(file, shape) for file in layers for shape in layers[file].projected(crs)]
        boxes = [(shape.geometry[0].min(0), shape.geometry[0].max(0)) for _, shape in self._shapes]
        self._low, self._high = np.reshape(boxes, (-1, 2, 2)).transpose(1, 2, 0).copy()

    def on(self, transform: Any, size: Size) -> dict[str, list[Shape]]:
        """Return each file's shapes that reach into an image, in that image's pixels."""
        (height, width), found = size, defaultdict(list)
        to_map, to_pixels = np.reshape([transform, ~transform], (2, 3, 3))[:, :2]
        corners = to_map @ [(0, width, 0, width), (0, 0, height, height), (1, 1, 1, 1)]
        overlaps = (self._low < corners.max(1)[:, None]) & (self._high > corners.min(1)[:, None])
        for file, shape in (self._shapes[at] for at in np.flatnonzero(overlaps.all(0))):
            rings = [(r @ to_pixels[:, :2].T + to_pixels[:, 2]).round(6) for r in shape.geometry]
            found[file].append(shape._replace(geometry=rings))
        return found


def detect(folder: DataFolder) -> Iterator[Candidate]:
    if _geojson_files(folder.store, "."):
        yield Candidate("GeoJSON files", "geojson", GeoJson)


def _geojson_files(store: Folder, place: str) -> list[str]:
    names, keys = store.files(place, lambda n: n.lower().endswith("json")), ("Feature", "geometry")
    return [n for n in names if n.lower().endswith(".geojson") or has_keys(store.path(n), *keys)]


def _pair(files: list[str], images: list[str]) -> tuple[dict[str, list[str]], tuple[str, ...]]:
    """Return the files that are named after each image, and the files that are named after none."""
    stems, own = listing.by_stem(images), defaultdict[str, list[str]](list)
    for file in files:
        stem, split = without_suffix(Path(file).stem).removesuffix(".ome"), split_of_image(file)
        named = stems[stem] + stems[f"{stem}.ome"]
        found = [image for image in named if split in (None, split_of_image(image))]
        beside = [image for image in found if posixpath.dirname(image) == posixpath.dirname(file)]
        if len(found := beside or found) > 1:
            raise DataError(f"{file} could belong to {found[0]} or {found[1]}. Set dataset.images.")
        own[found[0] if found else ""].append(file)
    return own, tuple(own[""])


def _file_classes(files: Iterable[str], covering: Iterable[Iterable[str]]) -> dict[str, str]:
    """Return the class that each of `files` is named after. `covering` has each image's files.

    The names are classes only if two cover one image. Otherwise they may be places, like `austin`.
    """
    stems = {file: re.sub(r"[\W_]*\d+", "", Path(file).stem) for file in files}
    stems = {file: stem for file, stem in stems.items() if stem and not is_split_name(stem)}
    do_overlap = any(len({stems[f] for f in each if f in stems}) > 1 for each in covering)
    return stems if do_overlap else {}


def _check_label_column(root: Path, layers: Collection[Layer], column: str | None) -> None:
    """Raise DataError if no file has `column`, or if an unread property seems to hold classes."""
    columns = {key for layer in layers for row in layer.rows for key in row}
    if column and column not in {*columns, "none"}:
        raise DataError(f"dataset.label_column: no file has '{column}'. {suggest(column, columns)}")
    values = defaultdict[str, Counter[Any]](Counter)
    for row in (row for layer in layers if not layer.column for row in layer.rows):
        for key, value in row.items():
            values[key].update([value] if isinstance(value, str | int) else [])
    choices = [
        for_shell(dataset_override("label_column", key))
        for key, counts in values.items()
        if 1 < len(counts) <= MOST_CLASSES
        and (len(counts) < counts.total() or isinstance(next(iter(counts)), str))
    ]
    if choices:
        first = f"The shapes in {root} have no property called class. Choose which is the class:"
        last = "If all shapes are of one class, add dataset.label_column=none"
        raise DataError("\n".join([first, *choices, last]))


def _label(value: Any) -> str:
    if isinstance(value, dict):  # QuPath's classification.
        value = value.get("name") or ": ".join(value.get("names", ()))
    return "" if value is None else str(value).strip()


def _points(ring: list[Any]) -> Array:
    return np.asarray_chkfinite(np.array(ring, float)[:, [0, 1]])


def _stated_crs(content: dict[str, Any]) -> str | None:
    """Return the coordinate system that a file names, as a GIS writes it, or None."""
    if not content.get("crs"):
        return None
    name = content["crs"]["properties"]["name"].replace("CRS84", WGS84)
    if not (code := re.search(r"EPSG\b.*\b(\d+)$", name, re.IGNORECASE)):
        raise ValueError(f"its coordinate system '{name[:80]}' has no EPSG code")
    return f"EPSG:{code[1]}"


def _parts(geometry: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """Yield ("rings", its outline and holes) or ("line", [its points]) for each part."""
    kind = geometry["type"]
    if any((geometry.get("plane") or {}).get(axis) for axis in "zt"):
        raise ValueError("it annotates several planes of a z-stack or a time series")
    if kind == "GeometryCollection":
        yield from itertools.chain.from_iterable(map(_parts, geometry["geometries"]))
        return
    for part in geometry["coordinates"] if kind.startswith("Multi") else [geometry["coordinates"]]:
        if kind.endswith("Polygon"):
            yield "rings", part
        else:
            yield "line", [[part] if kind.endswith("Point") else part]


def _georeference(path: Path) -> tuple[Any, Any, Size] | None:
    """Return an image's coordinate system, affine transform and size, or None if it has none."""
    if not find_spec("rasterio"):
        raise DataError(
            "GeoJSON in map coordinates needs the `geo` extra, which is `pip install rasterio "
            "shapely`. If its coordinates are pixels, add dataset.crs=pixels."
        )
    import rasterio

    driver = DRIVERS.get(path.suffix.lower(), "GTiff")
    with (
        suppress(rasterio.errors.RasterioError),  # If the image is damaged, decoding reports that.
        without_warnings(rasterio.errors.NotGeoreferencedWarning),
        rasterio.open(path.absolute(), driver=driver) as file,
    ):
        if not (file.transform.is_identity or file.transform.is_degenerate):
            return file.crs, file.transform, file.shape
    return None
