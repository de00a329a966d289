"""Read Ultralytics YOLO segmentation datasets: `data.yaml` and a polygon text file per image."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml

from seglab.core.errors import DataError
from seglab.core.sample import Array
from seglab.datasets.common.annotation_files import (
    PairedFiles,
    PerImageAnnotations,
    by_split,
    split_of_folder,
)
from seglab.datasets.common.annotation_reader import Boxes, Canvas, Unlabelled
from seglab.datasets.common.class_files import read_names
from seglab.datasets.common.format_detection import Candidate, DataFolder, near_top
from seglab.io import tables
from seglab.sources.split_names import is_split_name
from seglab.sources.storage import SPLIT_FOLDERS, Folder, without_suffix

NAME_FILES = ("classes.txt", "labels/classes.txt", "obj.names")
FIRST_LINE = re.compile(rb"\D{0,8}[\d.]+(\s+[-+\d.e]+){4}")
IMAGES_PROBED = 200
MARGIN = 0.5
"""How far outside 0..1 a normalised coordinate may lie. Unnormalised pixel values exceed it."""


@dataclass(frozen=True, kw_only=True)
class Yolo(PerImageAnnotations):
    """A dataset of YOLO polygons. Class 0 is the background, so YOLO's class 0 becomes class 1."""

    data: str | None = None
    boxes: Boxes = "refuse"
    unlabelled: Unlabelled = "background"

    def label_names(self) -> Sequence[str]:
        return list(dict.fromkeys(self._names.values()))

    def pair_files(self) -> PairedFiles:
        references, splits = dict[str, str](), {}
        for split, images in self._images_by_split().items():
            files = {name: _label_file(self.store, name) for name in images}
            if any(files.values()):
                references |= files
                splits[split] = images
            elif split != "test":
                raise DataError(
                    f"No {split} image in {self.store.root} has YOLO labels. Those of images/x.jpg "
                    "belong in labels/x.txt."
                )
        return PairedFiles(self, references, splits=splits)

    def drawing_options(self) -> object:
        return self._names, self.boxes

    def draw(self, canvas: Canvas) -> Array:
        """Rasterise an image's YOLO polygons into a mask of class indices.

        As in Ultralytics, vertices are truncated to whole pixels and smaller objects go on top.
        """
        lines = enumerate(canvas.annotation.data.decode("utf-8-sig").splitlines(), 1)
        shapes = [self._parse_line(line, at, canvas) for at, line in lines if line.strip()]
        scale = np.array(canvas.size[::-1], np.float32)
        polygons = [(number, (corners * scale).astype(np.int32)) for number, corners in shapes]
        polygons.sort(key=lambda each: (each[0] != canvas.ignore_label, -cv2.contourArea(each[1])))
        mask = np.zeros(canvas.size, canvas.reading.labels.dtype)
        for number, corners in polygons:
            cv2.fillPoly(mask, [corners], (number,))
        return mask

    def _parse_line(self, line: str, at: int, canvas: Canvas) -> tuple[int, Array]:
        """Parse one line of a YOLO label file into a class index and normalised (x, y) vertices."""
        first, *rest = line.split()
        if (kind := tables.whole_number(first)) is None or kind not in self._names:
            raise ValueError(f"line {at} starts with '{first[:20]}', which is not a class number")
        number = canvas.number(self._names[kind])
        values = np.array([np.nan], np.float32)
        with suppress(ValueError):
            values = np.array(rest, np.float32)
        if len(values) % 2 or len(values) < 4 or not (np.abs(values - 0.5) <= 0.5 + MARGIN).all():
            raise ValueError(f"line {at} is not a class and pairs of x and y within 0..1")
        if len(values) > 4:
            return number, values.reshape(-1, 2)
        corners = values[:2] + values[2:] / 2 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
        return canvas.box_number(number, self.boxes), corners

    @cached_property
    def _yaml(self) -> tuple[str, dict[str, Any]]:
        """The path and parsed content of the dataset's `data.yaml`, both empty if there is none."""
        store = self.store
        for level in [[self.data]] if self.data else near_top(store, (".yaml", ".yml")):
            contents = {name: _read_yaml(store.path(name)) for name in level}
            found = [name for name in level if "names" in contents[name]]
            if self.data and not found:
                raise DataError(f"{store.describe(self.data)} has no `names` of classes.")
            if found[1:]:
                raise DataError(
                    f"{store.root}: {' and '.join(found)} each have class names. "
                    "Choose one with dataset.data=FILE."
                )
            if found and "kpt_shape" in contents[found[0]]:
                raise DataError(f"{store.describe(found[0])} is for keypoints, not for polygons.")
            if found:
                return found[0], contents[found[0]]
        return "", {}

    @cached_property
    def _names(self) -> dict[int, str]:
        file, content = self._yaml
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
        """Make up names such as "class 3" for the classes in use, when no file names them."""
        files = (file for split in self.splits() for file in self.samples(split).references if file)
        lines = (line for file in files for line in self.store.read(file).data.splitlines())
        firsts = {line.split()[0].decode("utf-8-sig", "replace") for line in lines if line.split()}
        return {n: f"class {n}" for n in map(tables.whole_number, firsts) if n is not None}

    def _images_by_split(self) -> dict[str, list[str]]:
        store, (_, content) = self.store, self._yaml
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
            labelled = (name for name in store.images(".") if _label_file(store, name))
            if val := [p for p in labelled if split_of_folder(posixpath.dirname(p)) == "val"]:
                found["val"] = val
        if not found:
            raise DataError(f"There are no images in {store.root}. Check dataset.root.")
        # YOLO requires a val split, so users often repeat train there. Drop such a copy, so that
        # seglab holds out validation images from train instead.
        return {s: n for s, n in found.items() if s == "train" or n != found.get("train")}

    def _images_at(self, place: str, split: str) -> list[str]:
        store, (file, content) = self.store, self._yaml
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
        lines = [line.strip() for _, line in tables.read_records(store.path(found))]
        return [_existing(store, line, [posixpath.dirname(found), home]) or line for line in lines]


def detect(folder: DataFolder) -> Iterator[Candidate]:
    """Suggest `dataset=yolo` if an image's text file starts with a class index and coordinates."""
    probed = folder.images[:: len(folder.images) // IMAGES_PROBED + 1]
    files = filter(None, (_label_file(folder.store, name) for name in probed))
    if any(FIRST_LINE.match(folder.store.read(file).data) for file in files):
        yield Candidate("YOLO's text files", "yolo", Yolo)


def _label_file(store: Folder, image: str) -> str:
    """Return the label file of `images/x.jpg`: `labels/x.txt`, else `images/x.txt`, else ""."""
    name = f"{without_suffix(image)}.txt"
    moved = "/labels/".join(f"/{name}".rsplit("/images/", 1))[1:]
    return next((file for file in (moved, name) if store.path(file).is_file()), "")


def _existing(store: Folder, path: str, homes: Sequence[str]) -> str | None:
    """Find a file or folder whose `path` may have been written on another machine, or return None.

    Ever shorter endings of the path are looked for in each of the local folders `homes`.
    """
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
        # BaseLoader keeps text: otherwise the classes `no` and `010` would be False and 8.
        content = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise DataError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        return {}
    return {key: value for key, value in content.items() if value not in ("", "null", "~")}
