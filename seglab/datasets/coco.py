"""Read COCO JSON annotations, whose objects are polygons or run-length encoded (RLE) masks.

CVAT, Roboflow and Label Studio also export this format.
"""

import json
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from seglab.core.sample import Array
from seglab.datasets.common.annotation_canvas import Boxes, Canvas, Region
from seglab.datasets.common.annotation_files import (
    Parsed,
    Parser,
    PerSplitAnnotations,
    file_of_each_split,
    has_keys,
    parsing,
    read_json,
)
from seglab.datasets.common.annotation_listing import Shape, content_of, has_added_boxes
from seglab.datasets.common.annotation_mark import MARK_FIELD
from seglab.datasets.common.format_detection import Candidate, DataFolder, near_top
from seglab.datasets.common.shapes import coco_runs
from seglab.sources.storage import Folder

KEYS = ("images", "annotations", "categories")


@dataclass(frozen=True, kw_only=True)
class Coco(PerSplitAnnotations):
    """A dataset in COCO JSON format. Class 0 is background, and the categories follow by id."""

    crowds: Literal["class", "ignore"] = "class"
    boxes: Boxes = "refuse"

    def find_files(self) -> dict[str, list[str]]:
        return file_of_each_split(self.store, _coco_files(self.store), "COCO file")

    def parser(self) -> Parser:
        return _parse, ()

    def drawing_options(self) -> object:
        return self.crowds, self.boxes

    def draw(self, canvas: Canvas) -> Array:
        height, width, objects = json.loads(canvas.annotation.data)
        canvas.check_size(height, width)
        regions = []
        for label, is_crowd, outline, box in objects:
            number = canvas.number(label)
            if not outline:
                number = canvas.box_number(number, self.boxes)
                x, y, w, h = box
                outline = [[x, y, x + w, y, x + w, y + h, x, y + h]]
            if is_crowd and self.crowds == "ignore":
                number = canvas.ignore_label
            if isinstance(outline, dict):
                canvas.check_size(*outline["size"])
            is_ignored_box = box is not None and self.boxes == "ignore"
            regions.append(
                Region(number, coco_runs(outline, canvas.size), is_crowd or is_ignored_box)
            )
        return canvas.paint(regions, order="F")


def detect(folder: DataFolder) -> Iterator[Candidate]:
    """Suggest `dataset=coco` if a JSON file has the keys images, annotations and categories."""
    if _coco_files(folder.store):
        yield Candidate("COCO's JSON", "coco", Coco)


def _coco_files(store: Folder) -> list[str]:
    """Return the COCO JSON files in the dataset's root or up to two folders below it.

    If some are named `instances*`, only those are returned, to skip keypoint and caption files.
    """
    names = [name for level in near_top(store, (".json",)) for name in level]
    instances = [name for name in names if posixpath.basename(name).startswith("instances")]
    for candidates in (instances, names):
        if found := [name for name in candidates if has_keys(store.path(name), *KEYS)]:
            return found
    return []


def _parse(path: Path) -> Parsed:
    content = read_json(path)
    with parsing(path, "COCO"):
        return _by_image(*(content[key] for key in KEYS))


def _by_image(images: Any, annotations: Any, categories: Any) -> Parsed:
    names = {str(each["id"]): str(each["name"]).strip() for each in categories}
    files = [each.get("file_name") or "/".join(each["coco_url"].split("/")[-2:]) for each in images]
    objects = {str(image["id"]): list[Any]() for image in images}
    if len(names) < len(categories) or min(len(set(files)), len(objects)) < len(images):
        raise ValueError("two images or categories share an id or a file name")
    used = set()
    for each in annotations:
        if "segments_info" in each:
            raise ValueError("it is panoptic, and only the instances format is read")
        image, category = str(each["image_id"]), str(each["category_id"])
        if image not in objects or category not in names:
            raise ValueError(f"image {image} or category {category} is used, but not listed")
        outline = each.get("segmentation") if each.get("segmentation") != [[]] else None
        # CVAT, recognised by `occluded`, sets `iscrowd` on every brush mask, so ignore that flag.
        is_cvat = "occluded" in (each.get("attributes") or ())
        is_crowd = bool(int(each.get("iscrowd") or 0)) and not is_cvat
        box = None if outline else each["bbox"]
        objects[image].append([names[category], is_crowd, outline, box])
        used.add(category)
    records = {}
    for file, image in zip(files, images, strict=True):
        found = objects[str(image["id"])]
        if has_added_boxes(shapes := _shapes(found)):
            shapes = _shapes(found := [each for each in found if each[2]])
        record = [image.get("height"), image.get("width"), found]
        records[file] = content_of(shapes, image.get(MARK_FIELD)), record
    # Drop unused supercategories: Roboflow lists the project's name as one.
    parents = {c.get("supercategory") for c in categories if c.get("supercategory") != c["name"]}
    kept = [number for number in names if number in used or names[number] not in parents]
    return [names[number] for number in sorted(kept, key=lambda n: (len(n), n))], records


def _shapes(objects: list[Any]) -> list[Shape]:
    """Convert an image's objects to shapes, with one for each polygon."""
    shapes = []
    for label, _, outline, box in objects:
        if box is None and isinstance(outline, list) and isinstance(outline[0], list):
            points = (list(zip(part[::2], part[1::2], strict=False)) for part in outline)
            shapes += [Shape(label, "polygon", each) for each in points]
        else:
            shapes.append(Shape(label, "mask" if outline else "box"))
    return shapes
