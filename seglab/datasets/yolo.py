"""Read Ultralytics' segmentation datasets, which have a polygon text file or a mask per image."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.formatting import for_shell
from seglab.core.sample import Array
from seglab.datasets.common.annotation_canvas import Boxes, Canvas
from seglab.datasets.common.annotation_listing import (
    BACKGROUND,
    IGNORED_LABELS,
    Content,
    Entries,
    Entry,
    Listing,
    split_of_image,
    splits_by_folder,
)
from seglab.datasets.common.annotation_reader import AnnotatedData, label_scheme
from seglab.datasets.common.class_files import read_names
from seglab.datasets.common.format_detection import Candidate, DataFolder
from seglab.datasets.yolo_yaml import IGNORED_VALUE, DataYaml, find_path
from seglab.io.tables import whole_number
from seglab.labels import LabelScheme, is_background_name
from seglab.sources.images import IMAGE_SUFFIXES
from seglab.sources.storage import SPLIT_FOLDERS, Folder, is_image, without_suffix

NAME_FILES = ("classes.txt", "labels/classes.txt", "obj.names")
FIRST_LINE = re.compile(rb"\D{0,8}[\d.]+(\s+[-+\d.e]+){4}")
IMAGES_PROBED = 200
MARGIN = 0.5
"""How far outside 0..1 a normalised coordinate may lie. Unnormalised pixel values exceed it."""
ORPHAN_FIX = "Give each label file the name of its image, or delete it."
SKIP_FIX = "Or train without the images that have no labels: dataset.unlabelled=skip."


@dataclass(frozen=True, kw_only=True)
class Yolo(AnnotatedData):
    """A dataset of YOLO polygons, or of masks in Ultralytics' semantic format.

    With polygons, class 0 is the background, so YOLO's class 0 becomes class 1.
    """

    data: str | None = None
    boxes: Boxes = "refuse"

    def label_names(self) -> Sequence[str]:
        return list(dict.fromkeys(self._names.values()))

    def labels(self) -> LabelScheme:
        if not self._yaml.masks_dir:
            return super().labels()
        # Masks give every pixel a named class, so no background is added.
        found = dict.fromkeys(n for n in self._class_of_label().values() if n not in IGNORED_LABELS)
        return label_scheme(self.classes if isinstance(self.classes, tuple) else tuple(found))

    @property
    def omits_empty_files(self) -> bool:
        return not self._yaml.masks_dir

    def list_images(self) -> Listing:
        store, masks_dir, entries = self.store, self._yaml.masks_dir, list[Entry]()
        for split, images in self._images_by_split().items():
            files = {name: _label_file(store, name, masks_dir) for name in images}
            if any(files.values()):
                entries += [Entry(n, file, self._content(file), split) for n, file in files.items()]
            elif split != "test":
                place = f"{masks_dir}/x.png" if masks_dir else "labels/x.txt"
                raise DataError(
                    f"No {split} image in {store.root} has YOLO labels. Those of images/x.jpg "
                    f"belong in {place}."
                )
        # An image that was renamed has lost its objects, and must not count as background.
        may_be_renamed = self.unlabelled == "auto" and not all(e.reference for e in entries)
        orphans = _labels_without_images(store, entries) if may_be_renamed else []
        faults = [replace(fault, fix=f"{fault.fix} {SKIP_FIX}") for fault in orphans]
        return Listing(Entries(entries), (), {"": faults})

    def _content(self, file: str) -> Content:
        if not file or _is_blank(self.store, file):
            return "empty" if file else "missing"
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
                return (
                    _labels_without_images(self.store, self.found.entries) + super().unused_files()
                )
        return []

    def drawing_options(self) -> object:
        return self._names, self._mask_values if self._yaml.masks_dir else self.boxes

    def draw(self, canvas: Canvas) -> Array:
        """Rasterise an image's YOLO polygons into a mask of class indices.

        As in Ultralytics, vertices are truncated to whole pixels and smaller objects go on top.
        """
        if self._yaml.masks_dir and canvas.annotation.data:
            return canvas.convert(canvas.annotation, self._mask_values, self._yaml.file)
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
    def _mask_values(self) -> dict[int, str | None]:
        """The label of each valid value in a mask file, or None for a value that is ignored."""
        names: dict[int, str | None] = {**self._names, IGNORED_VALUE: None}
        numbers = {number: number for number in names} | self._yaml.label_mapping()
        return {value: names[number] for value, number in numbers.items() if number in names}

    @cached_property
    def _yaml(self) -> DataYaml:
        return DataYaml(self.store, self.data, self.reader_version)

    @cached_property
    def _given_names(self) -> dict[int, str]:
        files = (path for name in NAME_FILES if (path := self.folder() / name).is_file())
        return self._yaml.names(map(read_names, files))

    @cached_property
    def _names(self) -> dict[int, str]:
        """The label of each class number. If no file names them, they are such as "class 3"."""
        if not (names := self._given_names):
            files = filter(None, self.found.entries.references)
            names = {n: f"class {n}" for n in sorted(set().union(*map(self._classes_in, files)))}
        if self._yaml.masks_dir and len(names) == 1:  # The one class of a binary mask is value 1.
            return dict(enumerate([BACKGROUND, *names.values()]))
        return names

    def _images_by_split(self) -> dict[str, list[str]]:
        found = {split: names for split in SPLIT_FOLDERS if (names := self._given_images(split))}
        if "train" not in found:
            given = set().union(*found.values())
            images = [name for name in self.store.images(".") if name not in given]
            inside = [name for name in images if "images" in name.split("/")]
            splits = splits_by_folder(inside or images, self.store.root)
            found = {s: [n for n in splits if splits[n] == s] for s in {*splits.values()}} | found
        elif self.reader_version == 1 and "val" not in found and self._yaml.places("val"):
            # The val folder may have been renamed.
            labelled = (name for name in self.store.images(".") if _label_file(self.store, name))
            if val := [n for n in labelled if split_of_image(n) == "val"]:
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
            found = find_path(self.store, place, ["."] * is_typed + self._yaml.homes)
            images += (names := list(self._yaml.images_in(found)) if found else [])
            if not names and (is_typed or split not in optional):
                fix = f"Correct the path, or give another with dataset.{split}=PATH."
                if split == "val":
                    fix += f" To hold out part of train instead, add {for_shell('dataset.val=[]')}."
                problem = "has no images" if found else "does not exist"
                raise DataError(
                    f"{self.store.describe(place)}, of the {split} split, {problem}. {fix}"
                )
        return list(dict.fromkeys(images))


def detect(folder: DataFolder) -> Iterator[Candidate]:
    """Suggest `dataset=yolo` if images have text files of polygons, or masks and a `data.yaml`."""
    store, probed = folder.store, folder.images[:: len(folder.images) // IMAGES_PROBED + 1]
    with suppress(DataError):
        masks_dir = DataYaml(store, None).masks_dir
        if masks_dir and any(_label_file(store, name, masks_dir) for name in probed):
            yield Candidate("masks in Ultralytics' semantic format", "yolo", Yolo)
    files = filter(None, (_label_file(store, name) for name in probed))
    if any(FIRST_LINE.match(store.read(file).data) for file in files):
        yield Candidate("YOLO's text files", "yolo", Yolo)


def _label_file(store: Folder, image: str, masks_dir: str = "") -> str:
    """Return the label file of `images/x.jpg`, or "" if it has none.

    It is `<masks_dir>/x.png` if `masks_dir` is given, and else `labels/x.txt` or `images/x.txt`.
    """
    stem = without_suffix(image)
    moved = f"/{masks_dir or 'labels'}/".join(f"/{stem}".rsplit("/images/", 1))[1:]
    files = [f"{moved}.txt", f"{stem}.txt"]
    if masks_dir:
        files = [moved + suffix for suffix in (".png", *IMAGE_SUFFIXES) if moved != stem]
    return next((file for file in files if store.path(file).is_file()), "")


def _is_blank(store: Folder, file: str) -> bool:
    """Return whether a label file holds no object. The shortest object takes 9 bytes."""
    return store.path(file).stat().st_size < 9 and not re.search(rb"\d", store.read(file).data)


def _labels_without_images(store: Folder, entries: Iterable[Entry]) -> list[Fault]:
    """Find the label files that match no image, in the folders that `entries` use."""
    faults = []
    pairs = {tuple(map(posixpath.dirname, entry[:2])) for entry in entries if entry.reference}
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
