"""Read COCO JSON annotations, whose objects are polygons or run-length encoded (RLE) masks."""

import json
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

from seglab.core.sample import Array
from seglab.datasets.common.annotation_canvas import Boxes, Canvas, Region, coco_runs
from seglab.datasets.common.annotation_files import Parsed, PerSplitAnnotations, has_keys
from seglab.datasets.common.annotation_listing import Shape, content_of, has_added_boxes
from seglab.datasets.common.annotation_mark import MARK_FIELD
from seglab.datasets.common.format_detection import Candidate, DataFolder, near_top

KEYS = ("images", "annotations", "categories")


@dataclass(frozen=True, kw_only=True)
class Coco(PerSplitAnnotations):
    """A dataset in COCO JSON format. Class 0 is background, and the categories follow by id."""

    kind = "COCO"

    crowds: Literal["class", "ignore"] = "class"
    boxes: Boxes = "refuse"

    def find_files(self) -> list[str]:
        """Prefer the files named `instances*`, to skip those of keypoints and captions."""
        names = [name for level in near_top(self.store, (".json",)) for name in level]
        instances = [name for name in names if posixpath.basename(name).startswith("instances")]
        for candidates in (instances, names):
            if found := [name for name in candidates if has_keys(self.store.path(name), *KEYS)]:
                return found
        return []

    @staticmethod
    def parse(path: Path, option: None) -> Parsed:
        images, annotations, categories = itemgetter(*KEYS)(json.loads(path.read_bytes()))
        names = {str(each["id"]): str(each["name"]).strip() for each in categories}
        files = [x.get("file_name") or "/".join(x["coco_url"].split("/")[-2:]) for x in images]
        objects = {str(image["id"]): list[Any]() for image in images}
        if len(names) < len(categories) or min(len(set(files)), len(objects)) < len(images):
            raise ValueError("two images or categories share an id or a file name")
        for each in annotations:
            if "segments_info" in each:
                raise ValueError("it is panoptic, and only the instances format is read")
            image, category = str(each["image_id"]), str(each["category_id"])
            if image not in objects or category not in names:
                raise ValueError(f"image {image} or category {category} is used, but not listed")
            outline = each.get("segmentation") if each.get("segmentation") != [[]] else None
            # CVAT, recognised by `occluded`, sets `iscrowd` on every brush mask.
            is_cvat = "occluded" in (each.get("attributes") or ())
            is_crowd = bool(int(each.get("iscrowd") or 0)) and not is_cvat
            box = None if outline else each["bbox"]
            objects[image].append([names[category], is_crowd, outline, box])
        records = {}
        for file, image, found in zip(files, images, objects.values(), strict=True):
            if has_added_boxes(shapes := _shapes(found)):
                shapes = _shapes(found := [each for each in found if each[2]])
            record = [image.get("height"), image.get("width"), found]
            records[file] = content_of(shapes, image.get(MARK_FIELD)), record
        # Drop unused supercategories: Roboflow lists the project's name as one.
        used = {str(each["category_id"]) for each in annotations}
        parents = {parent for x in categories if (parent := x.get("supercategory")) != x["name"]}
        kept = [number for number in names if number in used or names[number] not in parents]
        return [names[number] for number in sorted(kept, key=lambda n: (len(n), n))], records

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
            lies_below = is_crowd or (box is not None and self.boxes == "ignore")
            regions.append(Region(number, coco_runs(outline, canvas.size), lies_below))
        return canvas.paint(regions, order="F")


def detect(folder: DataFolder) -> Iterator[Candidate]:
    if Coco(root=folder.store.root, output_dir=folder.store.runs).find_files():
        yield Candidate("COCO's JSON", "coco", Coco)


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
