"""Read GeoJSON: QuPath's annotations in pixels, or a GIS's features in map coordinates."""

import hashlib
import itertools
import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from seglab.core.errors import DataError, Fault, suggest
from seglab.core.formatting import dataset_override, for_shell
from seglab.core.parallel import without_warnings
from seglab.core.sample import Array, Size
from seglab.datasets.common.annotation_canvas import Canvas, Region, Runs, pixels_of_runs
from seglab.datasets.common.annotation_files import has_keys, parsing, read_json
from seglab.datasets.common.annotation_listing import (
    FOREGROUND,
    Entries,
    Entry,
    Listing,
    Shape,
    content_of,
    in_natural_order,
    split_of_image,
)
from seglab.datasets.common.format_detection import Candidate, DataFolder
from seglab.datasets.common.shapes import ShapeData, check_outline
from seglab.sources.images import Blob
from seglab.sources.split_names import is_split_name
from seglab.sources.storage import Folder, without_suffix

PIXELS, WGS84, UNCLASSIFIED = "pixels", "EPSG:4326", "unclassified"
LABEL_COLUMNS = ("classification", "class", "classname", "class_name", "label", "category")
DRIVERS = {".tif": "GTiff", ".tiff": "GTiff", ".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
MOST_CLASSES = 255
PLACE_FIX = (
    "Name a file in pixels after its image, as in 1.geojson for 1.tif. A file in map coordinates "
    "needs georeferenced images. If its coordinate system is wrong or unstated, give it with "
    "dataset.crs=EPSG:CODE or dataset.crs=pixels."
)


class Raster(NamedTuple):
    """A georeferenced image's coordinate system, and its place in that system."""

    crs: Any
    size: Size
    to_pixels: Array
    """The 2 x 3 matrix from (x, y, 1) on the map to (column, row)."""
    corners: Array

    def overlapping(self, boxes: Array) -> Array:
        """Return the indices of the (N, 2, 2) bounding boxes that reach into the image's."""
        overlaps = (boxes[:, 0] < self.corners.max(0)) & (boxes[:, 1] > self.corners.min(0))
        return np.flatnonzero(overlaps[:, 0] & overlaps[:, 1])


class Layer:
    """The shapes of one GeoJSON file. A shape's geometry is a list of (N, 2) arrays of points."""

    def __init__(self, path: Path, label_column: str | None, crs: str | None) -> None:
        content = read_json(path)
        with parsing(path, "GeoJSON"):
            content = {"features": content} if isinstance(content, list) else content
            features = [each for each in content.get("features", [content]) if each["geometry"]]
            rows = [each.get("properties") or {} for each in features]
            is_qupath = any(row.keys() & {"objectType", "object_type"} for row in rows)
            titles = {key.lower(): key for row in rows for key in row}
            known = (titles[title] for title in LABEL_COLUMNS if title in titles)
            column = label_column or next(known, "classification" if is_qupath else "")
            self.columns = {key for row in rows for key in row}
            self.unread_rows = [] if column else rows
            self.crs = crs or (PIXELS if is_qupath else _stated_crs(content))
            self.shapes = [
                Shape(_label(row.get(column)), kind, [np.array(r, float)[:, :2] for r in rings])
                for feature, row in zip(features, rows, strict=True)
                for kind, rings in _parts(feature["geometry"])
                if rings and all(rings)
            ]
            rings = (ring for shape in self.shapes for ring in shape.geometry)
            if not all(ring.shape[1] == 2 and np.isfinite(ring).all() for ring in rings):
                raise ValueError("its coordinates are not pairs of finite numbers")
        self._path, self._projected = path, dict[Any, tuple[list[list[Array]], Array]]()

    def on(self, raster: Raster | None) -> list[Shape]:
        """Return the shapes in an image's pixels. `raster` is None if it has no georeference."""
        if raster is None or self.crs == PIXELS or not self.shapes:
            usable = self.shapes if self.crs in (None, PIXELS) else []
            return [Shape(s.label, s.kind, [r.tolist() for r in s.geometry]) for s in usable]
        geometries, bounds = self._project(raster.crs)
        matrix, offset = raster.to_pixels[:, :2].T, raster.to_pixels[:, 2]
        return [
            self.shapes[at]._replace(
                geometry=[(r @ matrix + offset).round(6).tolist() for r in geometries[at]]
            )
            for at in raster.overlapping(bounds)
        ]

    def extent(self, crs: Any) -> Array:
        """Return the bounding box of all shapes in the system `crs`. It is NaN if there is none."""
        if self.crs == PIXELS or not self.shapes:
            return np.full((2, 2), np.nan)
        bounds = self._project(crs)[1]
        return np.array([bounds.min((0, 1)), bounds.max((0, 1))])

    def _project(self, target: Any) -> tuple[list[list[Array]], Array]:
        """Return each shape's geometry in the system `target`, and its bounding box."""
        if target in self._projected:
            return self._projected[target]
        from rasterio._err import CPLE_BaseError  # rasterio raises it, and has no public name.
        from rasterio.warp import transform

        rings = [ring for shape in self.shapes for ring in shape.geometry]
        points = np.concatenate(rings)
        # The standard prescribes degrees, but many files are in their raster's system instead.
        source = self.crs or (WGS84 if (np.abs(points) <= (180, 90)).all() else target)
        try:
            if target and source != target:
                points = np.column_stack(transform(source, target, *points.T))
        except (CPLE_BaseError, ValueError) as error:
            detail = f"cannot be transformed from {source} to the image's system: {error}"
            raise DataError.of(Fault("wrong place", str(self._path), detail, PLACE_FIX)) from None
        moved = iter(np.split(points, np.cumsum([len(ring) for ring in rings])))
        geometries = [[next(moved) for _ in shape.geometry] for shape in self.shapes]
        bounds = np.array([(each[0].min(0), each[0].max(0)) for each in geometries])
        return self._projected.setdefault(target, (geometries, bounds))


@dataclass(frozen=True, kw_only=True)
class GeoJson(ShapeData):
    """A dataset of GeoJSON files. Classes are in alphabetical order.

    A file that is named after an image annotates that image. Any other file annotates every
    georeferenced image. An image's reference is two lines of JSON: its files, and its record.
    """

    order = "C"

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
        extents = cache(lambda crs: np.array([layers[file].extent(crs) for file in shared]))
        in_pixels = all(layer.crs == PIXELS or not layer.shapes for layer in layers.values())
        sizes, hits = {}, {}
        for image in images:
            raster = None if in_pixels else _raster(store.path(image))
            near = raster.overlapping(extents(raster.crs)) if raster and shared else ()
            found = {f: layers[f].on(raster) for f in [*own[image], *(shared[at] for at in near)]}
            if own[image] or (raster and shared):
                hits[image] = {f: s for f, s in found.items() if s or f in own[image]}
                sizes[image] = raster.size if raster else (None, None)
        may_be_classes = [] if self.label_column == "none" else shared
        unnamed = _default_labels(layers, may_be_classes, hits.values())
        entries, labels = {image: Entry(image, "", "missing") for image in images}, set[str]()
        for image, found in hits.items():
            shapes = [s._replace(label=s.label or unnamed[f]) for f in found for s in found[f]]
            reference = f"{json.dumps(list(found))}\n{json.dumps([*sizes[image], shapes])}"
            entries[image] = Entry(image, reference, content_of(shapes))
            labels.update(shape.label for shape in shapes)
        used = {file for found in hits.values() for file in found if found[file]}
        detail = "has no shape that lies on an image"
        unused = (file for file in files if file not in used and layers[file].shapes)
        faults = [Fault("wrong place", store.describe(file), detail, PLACE_FIX) for file in unused]
        if faults and not used:
            raise DataError.of(*faults)
        return Listing(Entries(entries.values()), in_natural_order(labels), {"": faults})

    def annotation_files(self, reference: str) -> list[str]:
        return json.loads(reference.partition("\n")[0] or "[]")

    def read_annotation(self, image: str, reference: str) -> Blob:
        file, *_ = self.annotation_files(reference) or [image]
        record = reference.partition("\n")[2]
        return Blob(f"{self.store.describe(file)} ({image})", record.encode() or b"[]")

    def content_hash(self, split: str) -> str:
        return hashlib.sha256(self.samples[split].references.text).hexdigest()

    def regions(self, canvas: Canvas) -> list[Region]:
        regions = super().regions(canvas)
        # Without a georeference, nothing else has checked that the shapes lie on the image.
        is_blank = regions and not any(len(region.pixels) for region in regions)
        if is_blank and json.loads(canvas.annotation.data)[0] is None:
            detail = "has no shape that covers a pixel of the image"
            raise canvas.error("wrong place", detail, PLACE_FIX)
        return regions

    def pixels(self, kind: str, geometry: Any, size: Size) -> Runs:
        return _filled(geometry, size)


def detect(folder: DataFolder) -> Iterator[Candidate]:
    """Suggest `dataset=geojson` if there are GeoJSON files."""
    if _geojson_files(folder.store, "."):
        yield Candidate("GeoJSON files", "geojson", GeoJson)


def _geojson_files(store: Folder, place: str) -> list[str]:
    def is_geojson(name: str) -> bool:
        return name.lower().endswith(".geojson") or has_keys(
            store.path(name), "Feature", "geometry"
        )

    return list(filter(is_geojson, store.files(place, lambda name: name.lower().endswith("json"))))


def _pair(files: list[str], images: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Return the files that are named after each image, and the files that are named after none."""

    def key(name: str) -> tuple[str | None, str]:
        return split_of_image(name), posixpath.basename(without_suffix(name)).removesuffix(".ome")

    named, own, shared = defaultdict(list), defaultdict[str, list[str]](list), list[str]()
    for image in images:
        named[key(image)].append(image)
    for file in files:
        split, stem = key(file.rpartition(".")[0])
        splits = [split] if split else [None, "train", "val", "test"]
        found = [image for each in splits for image in named[each, stem]]
        beside = [image for image in found if posixpath.dirname(image) == posixpath.dirname(file)]
        if len(found := beside or found) > 1:
            raise DataError(f"{file} could belong to {found[0]} or {found[1]}. Set dataset.images.")
        (own[found[0]] if found else shared).append(file)
    return own, shared


def _default_labels(
    layers: dict[str, Layer], shared: list[str], covering: Iterable[Collection[str]]
) -> dict[str, str]:
    """Return the label for each file's shapes that have none. `covering` has each image's files.

    The names of the `shared` files are classes only if two of them cover one image. Otherwise they
    may be places, such as `austin` and `chicago`.
    """
    stems = {file: re.sub(r"[\W_]*\d+", "", Path(file).stem) for file in shared}
    stems = {file: stem for file, stem in stems.items() if not is_split_name(stem)}
    if all(len({stems[file] for file in files if file in stems}) < 2 for files in covering):
        stems = {}
    has_labels = any(shape.label for layer in layers.values() for shape in layer.shapes)
    return {
        file: stems.get(file) or (UNCLASSIFIED if has_labels else FOREGROUND) for file in layers
    }


def _check_label_column(root: Path, layers: Collection[Layer], column: str | None) -> None:
    """Raise DataError if no file has `column`, or if an unread property seems to hold classes."""
    columns = {column for layer in layers for column in layer.columns}
    if column and column not in {*columns, "none"}:
        raise DataError(f"dataset.label_column: no file has '{column}'. {suggest(column, columns)}")
    values = defaultdict[str, Counter[Any]](Counter)
    for row in itertools.chain.from_iterable(layer.unread_rows for layer in layers):
        for key, value in row.items():
            values[key].update([value] if isinstance(value, str | int) else [])
    likely = [
        key
        for key, counts in values.items()
        if 1 < len(counts) <= MOST_CLASSES
        and (len(counts) < counts.total() or isinstance(next(iter(counts)), str))
    ]
    if choices := "\n".join(for_shell(dataset_override("label_column", key)) for key in likely):
        raise DataError(
            f"The shapes in {root} have no property called class. Choose the one that holds the "
            f"class:\n{choices}\nIf all shapes are of one class, add dataset.label_column=none"
        )


def _label(value: Any) -> str:
    if isinstance(value, dict):  # QuPath's classification.
        value = value.get("name") or ": ".join(value.get("names", ()))
    return "" if value is None else str(value).strip()


def _stated_crs(content: dict[str, Any]) -> str | None:
    """Return the coordinate system that a file names, as a GIS writes it, or None."""
    if not content.get("crs"):
        return None
    name = str(content["crs"]["properties"]["name"])
    if code := re.search(r"EPSG\b.*\b(\d+)$", name, re.IGNORECASE):
        return f"EPSG:{code[1]}"
    if name.endswith("CRS84"):
        return WGS84
    raise ValueError(f"its coordinate system '{name[:80]}' has no EPSG code")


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


def _raster(path: Path) -> Raster | None:
    """Read an image's georeference with GDAL, or return None if it has none."""
    if not find_spec("rasterio"):
        raise DataError(
            "GeoJSON in map coordinates needs the `geo` extra, which is `pip install rasterio "
            "shapely`. If its coordinates are pixels, add dataset.crs=pixels."
        )
    import rasterio
    from rasterio.errors import NotGeoreferencedWarning, RasterioError

    driver = DRIVERS.get(path.suffix.lower(), "GTiff")
    try:
        with (
            without_warnings(NotGeoreferencedWarning),
            rasterio.open(path.absolute(), driver=driver) as file,
        ):
            place, (height, width), crs = file.transform, file.shape, file.crs
    except RasterioError:  # If the image is damaged, decoding it reports that.
        return None
    if place.is_identity or place.is_degenerate:
        return None
    corners = np.reshape(place, (3, 3))[:2] @ [
        (0, width, 0, width),
        (0, 0, height, height),
        [1] * 4,
    ]
    return Raster(crs, (height, width), np.reshape(~place, (3, 3))[:2], corners.T)


def _filled(rings: list[Any], size: Size) -> Runs:
    """Return the row-major runs of the pixels whose centres are inside a polygon, as GDAL does.

    Along each row, every crossing of the outline or of a hole switches between outside and inside.
    """
    x0, y0 = np.concatenate(rings).T
    x1, y1 = np.concatenate([np.roll(ring, 1, axis=0) for ring in rings]).T
    first, last = np.ceil(np.sort([y0, y1], axis=0) - 0.5).clip(0, size[0]).astype(np.int64)
    check_outline((last - first).sum())
    rows, at = pixels_of_runs(first, last - first), np.repeat(np.arange(len(x0)), last - first)
    across = x0[at] + (rows + 0.5 - y0[at]) * (x1 - x0)[at] / (y1 - y0)[at]
    edges = np.sort(rows * size[1] + np.floor(across + 0.5).clip(0, size[1]).astype(np.int64))
    return Runs(edges[::2], edges[1::2] - edges[::2])
