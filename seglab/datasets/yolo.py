"""Ultralytics' segmentation format: a text file of polygons for each image, and `data.yaml`."""

import os
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array, Size
from seglab.datasets.common.annotation_paths import by_split, near_top, split_of_folder
from seglab.datasets.common.annotations import AnnotatedData, Boxes, Unlabelled
from seglab.datasets.common.class_files import read_names
from seglab.datasets.common.rasterised_masks import DrawnSource, box_refused
from seglab.io import tables
from seglab.sources.files import Column, Names
from seglab.sources.images import Blob
from seglab.sources.source import Reading, Source
from seglab.sources.split_names import is_split_name
from seglab.sources.storage import SPLIT_FOLDERS, Folder, without_suffix

NAME_FILES = ("classes.txt", "labels/classes.txt", "obj.names")
FIRST_LINE = re.compile(rb"\D{0,8}[\d.]+(\s+[-+\d.e]+){4}")
MARGIN = 0.5
"""Tools let a shape reach over the edge, but coordinates in pixels go much further."""


@dataclass(frozen=True, kw_only=True)
class Yolo(AnnotatedData):
    """YOLO's class 0 is class 1 here, after the background."""

    data: str | None = None
    boxes: Boxes = "refuse"
    unlabelled: Unlabelled = "background"

    def splits(self) -> tuple[str, ...]:
        return tuple(split for split in SPLIT_FOLDERS if split in self._pairs)

    def label_names(self) -> Sequence[str]:
        return list(dict.fromkeys(self._names.values()))

    def _without_labels(self) -> tuple[Sequence[str], Unlabelled]:
        pairs = (pair for each in self._pairs.values() for pair in zip(*each, strict=True))
        return [image for image, file in pairs if not file], self.unlabelled

    def _scan(self, split: str, reading: Reading) -> tuple[Source, list[Fault]]:
        images, files = self._pairs[split]
        if self.unlabelled == "skip":
            images = Names(name for name, file in zip(images, files, strict=True) if file)
            files = Names(filter(None, files))
        column = Column(self._store(), images)
        return YoloSource(reading, column, files, self._names, self), []

    @cached_property
    def _description(self) -> tuple[str, dict[str, Any]]:
        """The name and the content of `data.yaml`, if there is one."""
        store = self._store()
        for level in [[self.data]] if self.data else near_top(store, (".yaml", ".yml")):
            contents = {name: _read_yaml(store.path(name)) for name in level}
            found = [name for name in level if "names" in contents[name]]
            if self.data and not found:
                raise DataError(f"{store.describe(self.data)} has no `names` of classes.")
            if found[1:]:
                raise DataError(
                    f"{store.root}: say which YAML file has the classes' names, with "
                    f"dataset.data=FILE. There is {' and '.join(found)}."
                )
            if found and "kpt_shape" in contents[found[0]]:
                raise DataError(f"{store.describe(found[0])} is for key points, not for outlines.")
            if found:
                return found[0], contents[found[0]]
        return "", {}

    @cached_property
    def _names(self) -> dict[int, str]:
        file, content = self._description
        names = content.get("names")
        if names is None:
            listed = (path for name in NAME_FILES if (path := self.folder() / name).is_file())
            names = next(map(read_names, listed), None) or self._numbered()
        try:
            entries = enumerate(names) if isinstance(names, list) else names.items()
            return dict(sorted((int(number), str(name).strip()) for number, name in entries))
        except (AttributeError, ValueError):
            raise DataError(f"{file}: names must be a list, or numbers with names.") from None

    def _numbered(self) -> dict[int, str]:
        files = (file for _, files in self._pairs.values() for file in files if file)
        lines = (line for file in files for line in self._store().read(file).data.splitlines())
        firsts = {line.split()[0].decode("utf-8-sig", "replace") for line in lines if line.split()}
        return {n: f"class {n}" for n in map(tables.whole_number, firsts) if n is not None}

    @cached_property
    def _pairs(self) -> dict[str, tuple[Names, Names]]:
        """The images of each split that has labels, and the file of each, if it has one."""
        store, pairs = self._store(), {}
        for split, images in self._images().items():
            files = [label_file(store, name) for name in images]
            if any(files):
                pairs[split] = Names(images), Names(files)
            elif split != "test":
                raise DataError(
                    f"No {split} image in {store.root} has YOLO labels. Those of images/x.jpg "
                    "belong in labels/x.txt."
                )
        return pairs

    def _images(self) -> dict[str, list[str]]:
        store, (_, content) = self._store(), self._description
        found = {}
        for split in SPLIT_FOLDERS:
            places = self._patterns(split) or content.get(split) or []
            places = [places] if isinstance(places, str) else places
            if names := [name for place in places for name in self._images_at(str(place), split)]:
                found[split] = list(dict.fromkeys(names))
        if "train" not in found:
            images = store.images(".")
            inside = [name for name in images if "images" in name.split("/")]
            found = by_split(inside or images, store.root) | found
        elif content.get("val") and "val" not in found:  # Its folder may have been renamed.
            labelled = (name for name in store.images(".") if label_file(store, name))
            if val := [p for p in labelled if split_of_folder(posixpath.dirname(p)) == "val"]:
                found["val"] = val
        if not found:
            raise DataError(f"There are no images in {store.root}. Check dataset.root.")
        # YOLO insists on a val, so people repeat train. seglab then holds one out.
        return {s: n for s, n in found.items() if s == "train" or n != found.get("train")}

    def _images_at(self, place: str, split: str) -> list[str]:
        store, (file, content) = self._store(), self._description
        home = posixpath.dirname(file)
        top = str(content.get("path", "."))
        tops = [posixpath.join(home, top), _existing(store, top, [home]) or home]
        found = _existing(store, place, [home, *tops])
        if found is None and (split == "train" or getattr(self, split)):
            raise DataError(f"{store.describe(place)}, of the {split} split, does not exist.")
        if found is None:
            return []  # Roboflow names every split, even one that it did not export.
        if store.path(found).is_dir():
            return store.images(found)
        lines = [line.strip() for _, line in tables.lines(store.path(found))]
        return [_existing(store, line, [posixpath.dirname(found), home]) or line for line in lines]


def label_file(store: Folder, image: str) -> str:
    """The text file of an image: under `labels` for its last `images`, or beside it. Or ''."""
    name = f"{without_suffix(image)}.txt"
    moved = "/labels/".join(f"/{name}".rsplit("/images/", 1))[1:]
    return next((file for file in (moved, name) if store.path(file).is_file()), "")


def has_outline_files(store: Folder, images: Sequence[str]) -> bool:
    """Whether some of these images have a text file that starts as YOLO's do."""
    files = filter(None, (label_file(store, name) for name in images[:: len(images) // 200 + 1]))
    return any(FIRST_LINE.match(store.read(file).data) for file in files)


def _existing(store: Folder, path: str, homes: Sequence[str]) -> str | None:
    """The longest end of a path that exists under the root, for exports name other machines'."""
    parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", "..")]
    # A missing `valid/images` must not become `images`, which may hold every split.
    last = max((at for at, part in enumerate(parts) if is_split_name(part)), default=len(parts))
    ends = ["/".join(parts[start:]) for start in range(len(parts))]
    ends[last + 1 :] = [end for end in ends[last + 1 :] if not _holds_splits(store, end, homes)]
    for name in [*(posixpath.join(home, end) for end in ends for home in homes), path]:
        if os.path.exists(store.describe(name)):  # noqa: PTH110 (a Path raises without permission)
            return posixpath.normpath(name)
    return None


def _holds_splits(store: Folder, place: str, homes: Sequence[str]) -> bool:
    folders = (posixpath.join(home, place) for home in homes)
    existing = (f for f in folders if os.path.isdir(store.describe(f)))  # noqa: PTH112
    return any(is_split_name(name) for folder in existing for name in store.subfolders(folder))


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        # As text, or the classes `no` and `010` would become False and 8.
        content = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise DataError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        return {}
    return {key: value for key, value in content.items() if value not in ("", "null", "~")}


class YoloSource(DrawnSource):
    """Drawn as Ultralytics does: corners cut to whole pixels, and the smaller object on top."""

    def __init__(
        self, reading: Reading, images: Column, files: Names, names: dict[int, str], data: Yolo
    ) -> None:
        super().__init__(reading, images, data.numbers(reading.labels))
        self._files, self._names, self._boxes = files, names, data.boxes

    def options(self) -> object:
        return self._names, self._boxes

    def files(self, index: int) -> tuple[Path, ...]:
        file = self._files[index]
        return *super().files(index), *([self.store.path(file)] if file else [])

    def annotation(self, index: int) -> Blob:
        file = self._files[index]
        return self.store.read(file) if file else Blob(self.name(index), b"")

    def draw(self, annotation: Blob, size: Size) -> Array:
        lines = enumerate(annotation.data.decode("utf-8-sig").splitlines(), 1)
        shapes = [self._shape(line, at, annotation) for at, line in lines if line.strip()]
        mask, ignored = self.blank(size), self.labels.ignore_label
        polygons = [(n, (p * np.array(size[::-1], np.float32)).astype(np.int32)) for n, p in shapes]
        polygons.sort(key=lambda each: (each[0] != ignored, -cv2.contourArea(each[1])))
        for number, corners in polygons:
            cv2.fillPoly(mask, [corners], (number,))
        return mask

    def _shape(self, line: str, at: int, annotation: Blob) -> tuple[int, Array]:
        """A line's class and its corners."""
        first, *rest = line.split()
        if (kind := tables.whole_number(first)) is None or kind not in self._names:
            raise ValueError(f"line {at} starts with '{first[:20]}', which is no class's number")
        number = self.number(self._names[kind], annotation)
        values = np.array([np.nan], np.float32)
        with suppress(ValueError):
            values = np.array(rest, np.float32)
        if len(values) % 2 or len(values) < 4 or not (np.abs(values - 0.5) <= 0.5 + MARGIN).all():
            raise ValueError(f"line {at} is not a class and pairs of x and y within 0..1")
        if len(values) > 4:
            return number, values.reshape(-1, 2)
        if self._boxes == "refuse":
            raise box_refused(annotation)
        corners = values[:2] + values[2:] / 2 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
        return number if self._boxes == "fill" else self.labels.ignore_label, corners
