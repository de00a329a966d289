"""COCO's JSON: polygons and run lengths, as CVAT, Roboflow and Label Studio also write it."""

import json
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array, Size
from seglab.datasets.common.annotation_index import (
    Index,
    IndexedData,
    IndexedSource,
    Rows,
    index_of,
)
from seglab.datasets.common.annotation_paths import file_of_each_split, near_top
from seglab.datasets.common.annotations import Boxes, has_keys, read_json
from seglab.datasets.common.rasterised_masks import box_refused, pixels_of_runs, points_of
from seglab.sources.images import Blob
from seglab.sources.source import Reading, Source
from seglab.sources.storage import Folder

KEYS = ("images", "annotations", "categories")


@dataclass(frozen=True, kw_only=True)
class Coco(IndexedData):
    """Classes are the categories in the order of their ids."""

    crowds: Literal["class", "ignore"] = "class"
    boxes: Boxes = "refuse"

    def _find_files(self) -> dict[str, list[str]]:
        found = file_of_each_split(self._store(), coco_files(self._store()), "COCO file")
        # A competition lists its test images with no objects, and a split may be empty.
        return {s: files for s, files in found.items() if s == "train" or self._has_objects(*files)}

    def _has_objects(self, file: str) -> bool:
        index = self._index(file)
        return any(json.loads(index.record(row))[2] for row in range(len(index.images())))

    def _index(self, file: str) -> Index:
        return index_of(self.folder() / file, _parse)

    def _scan(self, split: str, reading: Reading) -> tuple[Source, list[Fault]]:
        rows, faults = self._rows(split)
        return CocoSource(reading, rows, self), faults


def coco_files(store: Folder) -> list[str]:
    """The COCO files near the root. COCO's own has key points and more beside its `instances`."""
    names = [name for level in near_top(store, (".json",)) for name in level]
    instances = [name for name in names if posixpath.basename(name).startswith("instances")]
    for candidates in (instances, names):
        if found := [name for name in candidates if has_keys(store.path(name), *KEYS)]:
            return found
    return []


class CocoSource(IndexedSource):
    """Crowds and ignored boxes lie lowest. Among the rest, the smaller object lies on top."""

    def __init__(self, reading: Reading, rows: Rows, data: Coco) -> None:
        super().__init__(reading, rows, data.numbers(reading.labels))
        self._crowds, self._boxes = data.crowds, data.boxes

    def options(self) -> object:
        return self._crowds, self._boxes

    def draw(self, annotation: Blob, size: Size) -> Array:
        height, width, objects = json.loads(annotation.data)
        if height and width:
            self.check_size(annotation, (int(height), int(width)), size)
        regions = []
        for label, is_crowd, outline, box in objects:
            number = self.number(label, annotation)
            is_ignored = is_crowd and self._crowds == "ignore"
            if not outline:
                if self._boxes == "refuse":
                    raise box_refused(annotation)
                outline, is_ignored = [_corners(*box)], is_ignored or self._boxes == "ignore"
            if isinstance(outline, dict):
                self.check_size(annotation, tuple(outline["size"]), size)
            runs = _runs(outline, size)
            depth = (is_crowd or is_ignored, int(runs[1::2].sum()))
            regions.append((depth, self.labels.ignore_label if is_ignored else number, runs))
        columns = self.blank(size[::-1])
        for _, number, runs in sorted(regions, key=lambda region: region[0], reverse=True):
            columns.put(pixels_of_runs((runs.cumsum() - runs)[1::2], runs[1::2]), number)
        return columns.T


def _corners(x: float, y: float, width: float, height: float) -> list[float]:
    return [x, y, x + width, y, x + width, y + height, x, y + height]


def _runs(outline: Any, size: Size) -> Array:
    """The lengths of the runs down the columns: outside, inside, outside and so on."""
    counts = outline["counts"] if isinstance(outline, dict) else _rasterised(outline, size)
    runs = np.array(_decompressed(counts) if isinstance(counts, str) else counts, np.int64)
    if (runs < 0).any() or runs.sum() != size[0] * size[1]:
        raise ValueError("has run lengths that do not add up to the image")
    return runs


def _rasterised(polygons: list[Any], size: Size) -> str | list[int]:
    from pycocotools import mask

    parts = map(points_of, polygons if isinstance(polygons[0], list) else [polygons])
    # Two points have no area, and pycocotools would take them for a box.
    areas = [part.ravel().tolist() for part in parts if len(part) > 2]
    if not areas:
        return [size[0] * size[1]]
    return mask.merge(mask.frPyObjects(areas, *size))["counts"].decode()


def _decompressed(text: str) -> list[int]:
    """Five bits a character, and a sixth if more follow. pycocotools does not give the runs."""
    runs: list[int] = []
    value = shift = 0
    for character in text.encode():
        bits = character - ord("0")
        value, shift = value | (bits & 31) << shift, shift + 5
        if not bits & 32:
            value -= 1 << shift if bits & 16 else 0
            runs.append(value + runs[-2] if len(runs) > 2 else value)
            value = shift = 0
    return runs


def _parse(path: Path) -> tuple[Sequence[str], dict[str, Any]]:
    content = read_json(path)
    try:
        return _by_image(*(content[key] for key in KEYS))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DataError(f"{path} is not a sound COCO file: {reason}. Export it again.") from None


def _by_image(images: Any, annotations: Any, categories: Any) -> tuple[list[str], dict[str, Any]]:
    names = {str(each["id"]): str(each["name"]).strip() for each in categories}
    records, by_id = {}, {}
    for image in images:
        record: list[Any] = [image.get("height"), image.get("width"), []]
        name = image.get("file_name") or "/".join(image["coco_url"].split("/")[-2:])
        records[name] = by_id[str(image["id"])] = record
    if len(names) < len(categories) or min(len(records), len(by_id)) < len(images):
        raise ValueError("two images or categories share an id or a file name")
    used = set()
    for each in annotations:
        if "segments_info" in each:
            raise ValueError("it is panoptic, and only the instances format is read")
        image, category = str(each["image_id"]), str(each["category_id"])
        if image not in by_id or category not in names:
            raise ValueError(f"image {image} or category {category} is used, but not listed")
        outline = each.get("segmentation") if each.get("segmentation") != [[]] else None
        # CVAT, known by its `occluded`, marks whatever was drawn with the brush as a crowd.
        is_cvat = "occluded" in (each.get("attributes") or ())
        is_crowd = bool(int(each.get("iscrowd") or 0)) and not is_cvat
        box = None if outline else each["bbox"]
        by_id[image][2].append([names[category], is_crowd, outline, box])
        used.add(category)
    # Roboflow lists the project itself as a category, above the real ones.
    parents = {c.get("supercategory") for c in categories if c.get("supercategory") != c["name"]}
    kept = [number for number in names if number in used or names[number] not in parents]
    return [names[number] for number in sorted(kept, key=lambda n: (len(n), n))], records
