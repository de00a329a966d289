"""Read Ultralytics' segmentation datasets, which have a polygon text file or a mask per image."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml

from seglab.core.errors import DataError, Fault
from seglab.core.formatting import for_shell
from seglab.core.sample import Array
from seglab.core.task_kinds import MAX_MASK_CLASSES
from seglab.datasets.common import annotation_listing as listing
from seglab.datasets.common.annotation_canvas import Boxes, Canvas
from seglab.datasets.common.annotation_listing import IGNORED_LABELS, Content, Entry, Listing
from seglab.datasets.common.annotation_reader import AnnotatedData, label_scheme
from seglab.datasets.common.class_files import read_names
from seglab.datasets.common.format_detection import Candidate, DataFolder, near_top
from seglab.datasets.common.list_files import ListFile
from seglab.io.tables import whole_number
from seglab.labels import LabelScheme, is_background_name
from seglab.sources.images import IMAGE_SUFFIXES
from seglab.sources.split_names import is_split_name
from seglab.sources.storage import SPLIT_FOLDERS, Folder, is_image, without_suffix

NAME_FILES = ("classes.txt", "labels/classes.txt", "obj.names")
FIRST_LINE = re.compile(rb"\D{0,8}[\d.]+(\s+[-+\d.e]+){4}")
NULL = ("", "null", "~")
IGNORED_VALUE = 255
IMAGES_PROBED = 200
SHORTEST_LINE = len("0 0 0 1 1")
MARGIN = 0.5
"""How far outside 0..1 a normalised coordinate may lie. Unnormalised pixel values exceed it."""
ORPHAN_FIX = "Give each the name of its image, or delete it. Or add dataset.unlabelled=skip."


@dataclass(frozen=True, kw_only=True)
class Yolo(AnnotatedData):
    """YOLO polygons, whose class 0 becomes class 1, or masks in Ultralytics' semantic format."""

    data: str | None = None
    boxes: Boxes = "refuse"

    def label_names(self) -> Sequence[str]:
        return list(dict.fromkeys(self._names.values()))

    def labels(self) -> LabelScheme:
        if not self._yaml.masks_dir:
            return super().labels()
        # Masks give every pixel a named class, so no background is added.
        found = dict.fromkeys(n for n in self._class_of_label.values() if n not in IGNORED_LABELS)
        return label_scheme(self.classes if isinstance(self.classes, tuple) else tuple(found))

    def omits_empty_files(self) -> bool:
        return not self._yaml.masks_dir

    def list_images(self) -> Listing:
        store, masks_dir, entries = self.store, self._yaml.masks_dir, list[Entry]()
        for split, images in self._images_by_split().items():
            files = {name: _label_file(store, name, masks_dir) for name in images}
            if any(files.values()):
                entries += [Entry(n, self._content(f), f, split=split) for n, f in files.items()]
            elif split != "test":
                place = f"{masks_dir}/x.png" if masks_dir else "labels/x.txt"
                fix = f"Those of images/x.jpg belong in {place}."
                raise DataError(f"No {split} image in {store.root} has YOLO labels. {fix}")
        # An image that was renamed has lost its objects, and must not count as background.
        may_be_renamed = self.unlabelled == "auto" and not all(e.files for e in entries)
        return Listing(entries, faults={"": _orphans(store, entries) if may_be_renamed else []})

    def _content(self, file: str) -> Content:
        if not file:
            return "missing"
        is_short = self.store.path(file).stat().st_size < SHORTEST_LINE
        if is_short and not re.search(rb"\d", self.store.read(file).data):
            return "empty"
        backgrounds = {n for n, name in self._given_names.items() if is_background_name(name)}
        is_drawn = backgrounds and not self._yaml.masks_dir and backgrounds & self._classes_in(file)
        return "background" if is_drawn else "areas"

    def _classes_in(self, file: str) -> set[int]:
        lines = map(bytes.split, self.store.read(file).data.splitlines())
        firsts = {words[0].decode("utf-8-sig", "replace") for words in lines if words}
        return {number for number in map(whole_number, firsts) if number is not None}

    def unused_files(self) -> list[Fault]:
        with suppress(DataError):  # `scan` reports the same error.
            if not self.found.faults[""]:
                return _orphans(self.store, self.found) + super().unused_files()
        return []

    def drawing_options(self) -> object:
        names = self._names
        return names, self._yaml.mask_labels(names) if self._yaml.masks_dir else self.boxes

    def draw(self, canvas: Canvas) -> Array:
        """As in Ultralytics, vertices are truncated to pixels, and smaller objects go on top."""
        if self._yaml.masks_dir and canvas.annotation.data:
            labels = self._yaml.mask_labels(self._names)
            return canvas.convert(canvas.annotation, labels, self._yaml.file)
        lines = enumerate(canvas.annotation.data.decode("utf-8-sig").splitlines(), 1)
        shapes = [self._parse_line(line, at, canvas) for at, line in lines if line.strip()]
        scale = np.array(canvas.size[::-1], np.float32)
        polygons = [(number, (corners * scale).astype(np.int32)) for number, corners in shapes]
        polygons.sort(key=lambda each: (each[0] != canvas.ignore_label, -cv2.contourArea(each[1])))
        mask = canvas.blank()
        for number, corners in polygons:
            cv2.fillPoly(mask, [corners], (number,))
        return mask

    def _parse_line(self, line: str, at: int, canvas: Canvas) -> tuple[int, Array]:
        """Parse one line of a YOLO label file into a class index and normalised (x, y) vertices."""
        first, *rest = line.split()
        if (kind := whole_number(first)) is None or kind not in self._names:
            raise ValueError(f"line {at} starts with '{first[:20]}', which is not a class number")
        number = canvas.number(self._names[kind])
        try:
            values = np.array(rest, np.float32)
        except ValueError:
            raise ValueError(f"line {at} has a coordinate that is not a number") from None
        if len(values) % 2 or len(values) < 4 or not (np.abs(values - 0.5) <= 0.5 + MARGIN).all():
            raise ValueError(f"line {at} is not a class and pairs of x and y within 0..1")
        if len(values) > 4:
            return number, values.reshape(-1, 2)
        corners = values[:2] + values[2:] / 2 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
        return canvas.box_number(number, self.boxes), corners

    @cached_property
    def _yaml(self) -> "DataYaml":
        return DataYaml(self.store, self.data, self.reader_version)

    @cached_property
    def _given_names(self) -> dict[int, str]:
        files = (path for name in NAME_FILES if (path := self.folder() / name).is_file())
        return self._yaml.names(map(read_names, files))

    @cached_property
    def _names(self) -> dict[int, str]:
        """The label of each class number. If no file names them, they are such as "class 3"."""
        if not (names := self._given_names):
            files = filter(None, self.found.files)
            names = {n: f"class {n}" for n in sorted(set().union(*map(self._classes_in, files)))}
        if self._yaml.masks_dir and len(names) == 1:  # The one class of a binary mask is value 1.
            return dict(enumerate([listing.BACKGROUND, *names.values()]))
        return names

    def _images_by_split(self) -> dict[str, list[str]]:
        found = {split: names for split in SPLIT_FOLDERS if (names := self._given_images(split))}
        if "train" not in found:
            given = set().union(*found.values())
            images = [name for name in self.store.images(".") if name not in given]
            inside = [name for name in images if "images" in name.split("/")]
            splits = listing.splits_by_folder(inside or images, self.store.root)
            found = {s: [n for n in splits if splits[n] == s] for s in {*splits.values()}} | found
        elif self.reader_version == 1 and "val" not in found and self._yaml.places("val"):
            # The val folder may have been renamed.
            labelled = (name for name in self.store.images(".") if _label_file(self.store, name))
            if val := [n for n in labelled if listing.split_of_image(n) == "val"]:
                found["val"] = val
        if not found:
            raise DataError(f"There are no images in {self.store.root}. Check dataset.root.")
        # YOLO requires a val split, so users often repeat train there. Drop such a copy, so that
        # seglab holds out validation images from train instead.
        return {s: n for s, n in found.items() if s == "train" or n != found.get("train")}

    def _given_images(self, split: str) -> list[str]:
        """List the images that `dataset.<split>`, or else `data.yaml`, gives a split."""
        is_typed, images = getattr(self, split) is not None, list[str]()
        # Roboflow names a test split even if it exported none, and Ultralytics accepts that.
        optional = ("val", "test") if self.reader_version == 1 else ("test",)
        for place in self._patterns(split) if is_typed else self._yaml.places(split):
            found = _find_path(self.store, place, ["."] * is_typed + self._yaml.homes)
            images += (names := list(self._yaml.images_in(found)) if found else [])
            if not names and (is_typed or split not in optional):
                problem = "has no images" if found else "does not exist"
                fix = f"Correct the path, or give another with dataset.{split}=PATH."
                if split == "val":
                    fix += f" To hold out part of train instead, add {for_shell('dataset.val=[]')}."
                path = self.store.describe(place)
                raise DataError(f"{path}, of the {split} split, {problem}. {fix}")
        return list(dict.fromkeys(images))


class DataYaml:
    """The `data.yaml` of the dataset in `store`. `file` is "" if the dataset has none."""

    def __init__(self, store: Folder, named: str | None, reader_version: int | None = 2) -> None:
        """Read the file `named`, or else the YAML file nearest the root that describes data."""
        self.store, self.file, self.content = store, "", dict[str, Any]()
        self._reads_all_keys = reader_version != 1
        for level in [[named]] if named else near_top(store, (".yaml", ".yml")):
            contents = {name: _read_yaml(store.path(name)) for name in level}
            found = [name for name in level if "names" in contents[name]]
            if self._reads_all_keys and not found:
                found = [name for name in level if _gives_splits(contents[name])]
            if named and not found:
                raise DataError(f"{store.describe(named)} has neither `names` nor `train`.")
            if found[1:]:
                raise DataError(f"{store.root} has {' and '.join(found)}. Set dataset.data=FILE.")
            if found:
                self.file, self.content = found[0], contents[found[0]]
                break
        if "kpt_shape" in self.content:
            raise self.error("it is for keypoints, not for polygons.")
        beside, path = posixpath.dirname(self.file) or ".", self.content.get("path", ".")
        top = _find_path(store, path, [beside]) if isinstance(path, str) else None
        self.homes = [top or beside, beside]
        """The folders that the paths may be relative to: `path`, then the YAML file's own."""
        folders = store.subfolders(self.homes[0]) if "train" in self.content else []
        usual = "masks" if "masks" in folders and "labels" not in folders else ""
        self.masks_dir = str(self.content.get("masks_dir", usual))
        """The folder name of the masks in the semantic format, or "" if the labels are polygons."""

    def error(self, problem: str) -> DataError:
        return DataError(f"{self.store.describe(self.file)}: {problem}")

    def names(self, lists: Iterator[list[str]]) -> dict[int, str]:
        """Return {class number: name} from `names`, else from the first of `lists`, else `nc`."""
        count = whole_number(str(self.content.get("nc", 0))) if self._reads_all_keys else 0
        if count is None or count > MAX_MASK_CLASSES:
            raise self.error(f"`nc` must be the number of classes, at most {MAX_MASK_CLASSES:,}.")
        given = self.content.get("names") or next(lists, None) or [""] * count
        try:
            entries = enumerate(given) if isinstance(given, list) else given.items()
            names = dict(sorted((int(n), name.strip() or f"class {n}") for n, name in entries))
        except (AttributeError, ValueError):
            raise self.error("`names` must be a list, or numbers with names.") from None
        if count and count != len(names):
            raise self.error(f"`nc` is {count}, but {len(names)} classes have names. Correct one.")
        return names

    def mask_labels(self, names: dict[int, str]) -> dict[int, str | None]:
        """Return the label of each valid value in a mask, or None for a value that is ignored."""
        labels: dict[int, str | None] = {**names, IGNORED_VALUE: None}
        numbers = {number: number for number in labels}
        try:
            for value, to in self.content.get("label_mapping", {}).items():
                numbers[int(value)] = IGNORED_VALUE if to in ("ignore_label", *NULL) else int(to)
        except (AttributeError, TypeError, ValueError):
            raise self.error("`label_mapping` must map mask values to class numbers.") from None
        return {value: labels[number] for value, number in numbers.items() if number in labels}

    def places(self, split: str) -> list[str]:
        """Return the folders and list files of a split's images, as they are written."""
        keys = SPLIT_FOLDERS[split] if self._reads_all_keys else (split,)
        places: Any = next(filter(None, map(self.content.get, keys)), [])
        places = places if isinstance(places, list) else [places]
        if not all(isinstance(place, str) for place in places):
            raise self.error(f"`{split}` must be a path, or a list of paths.")
        return places

    def images_in(self, place: str) -> Iterator[str]:
        """Yield the images in an existing folder, or those that a list file names."""
        if self.store.path(place).is_dir():
            yield from self.store.images(place)
            return
        homes, folders = [posixpath.dirname(place), *self.homes], dict[str, str]()
        for line, cells in (table := ListFile(self.store.path(place))):
            if len(images := list(filter(is_image, cells))) != 1:
                raise table.error(line, "write the path of one image on each line.")
            folder, name = posixpath.split(images[0].replace("\\", "/"))
            if folder not in folders and (found := _find_path(self.store, images[0], homes)):
                folders[folder] = posixpath.dirname(found)
            yield posixpath.join(folders.get(folder, folder), name)


def detect(folder: DataFolder) -> Iterator[Candidate]:
    store, probed = folder.store, folder.images[:: len(folder.images) // IMAGES_PROBED + 1]
    with suppress(DataError):
        masks_dir = DataYaml(store, None).masks_dir
        if masks_dir and any(_label_file(store, name, masks_dir) for name in probed):
            yield Candidate("masks in Ultralytics' semantic format", "yolo", Yolo)
    files = filter(None, (_label_file(store, name) for name in probed))
    if any(FIRST_LINE.match(store.read(file).data) for file in files):
        yield Candidate("YOLO's text files", "yolo", Yolo)


def _label_file(store: Folder, image: str, masks_dir: str = "") -> str:
    """For `images/x.jpg`, return `<masks_dir>/x.png`, `labels/x.txt`, `images/x.txt` or ""."""
    stem = without_suffix(image)
    moved = f"/{masks_dir or 'labels'}/".join(f"/{stem}".rsplit("/images/", 1))[1:]
    files = [f"{moved}.txt", f"{stem}.txt"]
    if masks_dir:
        files = [moved + suffix for suffix in (".png", *IMAGE_SUFFIXES) if moved != stem]
    return next((file for file in files if store.path(file).is_file()), "")


def _orphans(store: Folder, entries: Iterable[Entry]) -> list[Fault]:
    """Find the label files that match no image, in the folders that `entries` use."""
    faults = []
    pairs = {(posixpath.dirname(e.image), posixpath.dirname(e.files)) for e in entries if e.files}
    for images, labels in sorted(pairs):
        stems = set(map(without_suffix, filter(is_image, store.loose_files(images))))
        for name in store.loose_files(labels):
            (stem, suffix), file = posixpath.splitext(name), posixpath.join(labels, name)
            if stem in stems:
                continue
            if is_image(name) or (suffix == ".txt" and FIRST_LINE.match(store.read(file).data)):
                path = store.describe(file)
                faults.append(Fault("labels without image", path, "has no image", ORPHAN_FIX))
    return faults


def _find_path(store: Folder, path: str, homes: Sequence[str]) -> str | None:
    """Find a path in one of `homes`. It may be from another machine, so its endings count too."""
    path = path.replace("\\", "/")
    parts = [part for part in path.split("/") if part not in ("", "..")]
    ends = ["/".join(parts[start:]) for start in range(len(parts))]
    if parts[1:] and is_split_name(parts[-2]) and not is_image(path):
        ends.pop()  # A missing `valid/images` must not become `images`, which may hold every split.
    for name in (posixpath.join(home, end) for end in (path, *ends) for home in homes):
        if os.path.exists(store.describe(name)):  # noqa: PTH110 (a Path raises without permission)
            return _from_root(store, posixpath.normpath(name))
    return None


def _from_root(store: Folder, name: str) -> str:
    """Make a path relative to the dataset's root, if it leads into the root."""
    for spell in (os.path.abspath, os.path.realpath):
        if (path := Path(spell(store.path(name)))).is_relative_to(root := spell(store.root)):
            return path.relative_to(root).as_posix()
    return name


def _gives_splits(content: dict[str, Any]) -> bool:
    """Return whether a YAML file's `train` holds paths, and not a training script's settings."""
    train = content.get("train", {})
    return not isinstance(train, dict) and str(train).lower() not in ("true", "false")


def _read_yaml(path: Path) -> dict[str, Any]:
    """Parse a YAML file into a dict with lower-case keys, leaving out null values."""
    try:
        # BaseLoader keeps text: otherwise the classes `no` and `010` would be False and 8.
        content = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise DataError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        return {}
    return {key.strip().lower(): value for key, value in content.items() if value not in NULL}
