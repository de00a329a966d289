"""labelme's JSON file for each image, or the folder for each image that it exports."""

import base64
import io
import json
import math
import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array, Size
from seglab.datasets.common.annotation_paths import by_split
from seglab.datasets.common.annotations import (
    AnnotatedData,
    Unlabelled,
    has_keys,
    in_natural_order,
    read_json,
)
from seglab.datasets.common.class_files import LABELME_NAMES, read_names
from seglab.datasets.common.rasterised_masks import FAULTY, MEND, DrawnSource, points_of
from seglab.sources.files import Column, Names
from seglab.sources.images import Blob, missing_file, unreadable
from seglab.sources.source import NO_CLASSES, Reading, Source
from seglab.sources.storage import SPLIT_FOLDERS, Folder, without_suffix

LINE_WIDTH, POINT_RADIUS = 10, 5
"""As labelme's own exports draw them."""
POINT_COUNTS = {"circle": 2, "rectangle": 2, "line": 2, "mask": 2, "oriented_rectangle": 4}


class Listing(NamedTuple):
    """What the files say, without their shapes."""

    labels: list[str]
    splits: dict[str, tuple[Names, Names]]
    """The images, and the file of each. An image that only its file holds has that name."""
    faults: list[Fault]
    unlabelled: Names


@dataclass(frozen=True, kw_only=True)
class Labelme(AnnotatedData):
    """Classes are the labels in order, or in the order of a `labels.txt` in the root."""

    unlabelled: Unlabelled = "skip"

    def splits(self) -> tuple[str, ...]:
        return tuple(split for split in SPLIT_FOLDERS if split in self._listing.splits)

    def label_names(self) -> Sequence[str]:
        order = self.folder() / "labels.txt"
        listed = read_names(order) if order.is_file() else []
        return list(dict.fromkeys([*listed, *self._listing.labels]))

    def _without_labels(self) -> tuple[Names, Unlabelled]:
        return self._listing.unlabelled, self.unlabelled

    def _scan(self, split: str, reading: Reading) -> tuple[Source, list[Fault]]:
        images, files = self._listing.splits[split]
        column, numbers = Column(self._store(), images), self.numbers(reading.labels)
        return LabelmeSource(reading, column, numbers, files), list(self._listing.faults)

    @cached_property
    def _listing(self) -> Listing:
        store = self._store()
        if not (files := labelme_files(store)):
            raise DataError(f"There are no labelme files in {store.root}. Check dataset.root.")
        by_stem = defaultdict(list)
        for name in store.images("."):
            by_stem[posixpath.basename(without_suffix(name))].append(name)
        labels, faults, file_of = set(), list[Fault](), dict[str, str]()
        for file in files:
            try:
                image, used = _describe(store, file, by_stem)
            except DataError as error:
                faults += error.faults or [Fault(FAULTY, store.describe(file), str(error), "")]
                continue
            labels |= used
            if file_of.setdefault(image, file) != file:
                detail, fix = f"labels the same image as {file_of[image]}", "Keep one of them."
                faults.append(Fault("ambiguous name", store.describe(file), detail, fix))
        if not file_of:
            raise DataError.of(*faults)
        folders = {posixpath.dirname(p) for p, file in file_of.items() if file.endswith(".json")}
        images = (name for names in by_stem.values() for name in names)
        rest = [p for p in images if p not in file_of and posixpath.dirname(p) in folders]
        file_of |= dict.fromkeys(rest if self.unlabelled == "background" else (), "")
        splits = {
            split: (Names(names), Names(file_of[name] for name in names))
            for split, names in by_split(file_of, store.root).items()
        }
        return Listing(in_natural_order(labels), splits, faults, Names(rest))


def labelme_files(store: Folder) -> list[str]:
    """labelme's JSON files, or else the `label_names.txt` of each exported folder."""
    files = store.files(".", lambda name: name.endswith(".json"))
    is_labelme = [has_keys(store.path(name), "shapes") for name in files]
    # A file that was cut short has lost its keys, and must be reported all the same.
    folders = {posixpath.dirname(n) for n, own in zip(files, is_labelme, strict=True) if own}
    stems = set(map(without_suffix, store.images("."))) if folders else set()
    found = [n for n, own in zip(files, is_labelme, strict=True) if own or n[:-5] in stems]
    return found or store.files(".", lambda name: name == LABELME_NAMES)


def _describe(store: Folder, file: str, by_stem: Mapping[str, list[str]]) -> tuple[str, set[str]]:
    """A file's image and its labels."""
    folder = posixpath.dirname(file)
    if file.endswith(LABELME_NAMES):
        return posixpath.join(folder, "img.png"), set(read_names(store.path(file)))
    content = read_json(store.path(file))
    try:
        labels = {str(shape["label"]).strip() for shape in content["shapes"]}
        path = str(content.get("imagePath")).replace("\\", "/")
    except (KeyError, TypeError):
        detail = "has no list of shapes with labels"
        raise DataError.of(Fault(FAULTY, store.describe(file), detail, MEND)) from None
    named = posixpath.normpath(posixpath.join(folder, path))
    same_stem = by_stem.get(posixpath.basename(file)[:-5], [])
    beside = [name for name in same_stem if posixpath.dirname(name) == folder]
    # Files are renamed in pairs, which leaves imagePath behind.
    if beside:
        return named if named in beside else beside[0], labels
    if store.path(named).is_file():
        return named, labels
    if content.get("imageData"):
        return file, labels
    if len(same_stem) == 1:
        return same_stem[0], labels
    raise DataError.of(missing_file(store.describe(named), f"is named in {file}, but is not there"))


class LabelmeSource(DrawnSource):
    """A later shape lies on top of an earlier one, as in labelme."""

    def __init__(
        self, reading: Reading, images: Column, numbers: dict[str, int], files: Names
    ) -> None:
        super().__init__(reading, images, numbers)
        self._files = files

    def id(self, index: int) -> str:
        return super().id(index).removesuffix(".json")

    def files(self, index: int) -> tuple[Path, ...]:
        return *super().files(index), *map(self.store.path, self._label_files(index))

    def image(self, index: int) -> Blob:
        blob = super().image(index)
        if self.name(index) != self._files[index]:
            return blob
        try:
            return Blob(blob.name, base64.b64decode(json.loads(blob.data)["imageData"]))
        except (ValueError, KeyError, TypeError) as error:
            raise unreadable(blob.name, error) from None

    def annotation(self, index: int) -> Blob:
        blobs = [self.store.read(name) for name in self._label_files(index)]
        if len(blobs) < 2:
            return blobs[0] if blobs else Blob(self.name(index), b'{"shapes": []}')
        names = json.dumps(read_names(Path(blobs[0].name))).encode()
        return Blob(blobs[1].name, names + b"\n" + blobs[1].data)

    def draw(self, annotation: Blob, size: Size) -> Array:
        if annotation.name.endswith("label.png"):
            return self._renumbered(annotation, size)
        content = json.loads(annotation.data)
        canvas = Image.new("L" if self.labels.dtype is np.uint8 else "I", size[::-1])
        if content.get("imageHeight") and content.get("imageWidth"):
            claimed = int(content["imageHeight"]), int(content["imageWidth"])
            self.check_size(annotation, claimed, size)
        for shape in content["shapes"]:
            _paint(canvas, shape, self.number(str(shape["label"]).strip(), annotation))
        return np.asarray(canvas).astype(self.labels.dtype)

    def _label_files(self, index: int) -> list[str]:
        file = self._files[index]
        if file.endswith(LABELME_NAMES):
            return [file, file.removesuffix(LABELME_NAMES) + "label.png"]
        return [file] if file else []

    def _renumbered(self, annotation: Blob, size: Size) -> Array:
        names, _, png = annotation.data.partition(b"\n")
        numbers = [self.number(name, annotation) for name in json.loads(names)]
        values = self.reading.decoder.mask(Blob(annotation.name, png), NO_CLASSES)
        self.check_size(annotation, (values.shape[0], values.shape[1]), size)
        if values.ndim == 3 or ((values >= len(numbers)) & (values != 255)).any():
            raise ValueError(f"holds colours, or values that {LABELME_NAMES} does not name")
        table = np.array([*numbers, self.labels.ignore_label], self.labels.dtype)
        return table.take(values, mode="clip")


def _paint(canvas: Image.Image, shape: Mapping[str, Any], number: int) -> None:
    """labelme draws with Pillow, outline included."""
    kind = shape.get("shape_type") or "polygon"
    points = [(x, y) for x, y in points_of(shape["points"]).tolist()]
    if kind == "rectangle" and len(points) == 4:  # X-AnyLabeling writes every corner.
        points = points[::2]
    fewest = {"polygon": 3, "linestrip": 2}.get(kind, 1)
    if len(points) < fewest or len(points) != POINT_COUNTS.get(kind, len(points)):
        raise ValueError(f"has a {kind} '{shape['label']}' with {len(points)} points")
    pen = ImageDraw.Draw(canvas)
    if kind in ("polygon", "oriented_rectangle", "rotation"):
        pen.polygon(points, fill=number, outline=number)
    elif kind == "rectangle":
        across, down = (sorted(axis) for axis in zip(*points, strict=True))
        pen.rectangle((across[0], down[0], across[1], down[1]), fill=number, outline=number)
    elif kind in ("line", "linestrip"):
        pen.line(points, fill=number, width=LINE_WIDTH)
    elif kind in ("circle", "point", "points"):
        radius = math.dist(*points) if kind == "circle" else POINT_RADIUS
        for x, y in points[:1] if kind == "circle" else points:
            pen.ellipse(
                (x - radius, y - radius, x + radius, y + radius), fill=number, outline=number
            )
    elif kind == "mask":
        patch = Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"])
        inside = Image.fromarray(np.asarray(patch.convert("L")) > 0)
        canvas.paste(number, (int(points[0][0]), int(points[0][1])), inside)
    else:
        raise ValueError(f"has a shape of the unknown type '{kind}'")
