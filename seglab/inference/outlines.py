"""Turning a mask into polygons that people can edit, in the formats of labelme and COCO."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np

from seglab.core.sample import Array
from seglab.datasets.common.annotation_listing import IGNORED
from seglab.datasets.common.annotation_mark import MARK_FIELD, marked
from seglab.inference.objects import class_boxes
from seglab.labels import LabelScheme

TOLERANCE, MOST_TOLERANCE = 0.04, 2.0
"""How far a simplified outline may stray: a share of area over perimeter, up to some pixels."""
ANCHORS_TRIED = 4096
"""How many vertices are searched for the end of the cut to a hole. This keeps the time linear."""


def shape_names(labels: LabelScheme) -> list[str]:
    """Return the names of the classes that get polygons: all but the background."""
    return [name for label, name in enumerate(labels.names) if label != labels.background]


def as_labelme(mask: Array, labels: LabelScheme, min_area: int, image: Path, file: Path) -> bytes:
    """Encode the mask of `image` as the labelme file that will be written to `file`."""
    polygons, mark = _polygons(mask, labels, min_area, on_edges=False)
    path = image.parent.resolve() / image.name
    if path.drive == file.resolve().drive:
        path = Path(os.path.relpath(path, file.parent.resolve()))
    shape: dict[str, Any] = {"group_id": None, "shape_type": "polygon", "flags": {}}
    content = {
        "version": "5.0.0",
        "flags": {"checked": False},
        "shapes": [{"label": name, "points": points, **shape} for name, points in polygons],
        "imagePath": path.as_posix(),
        "imageData": None,
        "imageHeight": mask.shape[0],
        "imageWidth": mask.shape[1],
        MARK_FIELD: mark,
    }
    return json.dumps(content).encode()


def write_coco(
    file: IO[bytes], masks: Iterable[tuple[str, Array]], labels: LabelScheme, min_area: int
) -> None:
    """Write a COCO file of (image name, mask) pairs, with an annotation for each object."""
    ids = {name: number for number, name in enumerate(shape_names(labels), start=1)}
    images, count = list[dict[str, Any]](), 0
    file.write(b'{"annotations": [')
    for image_id, (image, mask) in enumerate(masks, start=1):
        polygons, mark = _polygons(mask, labels, min_area, on_edges=True)
        size = {"height": mask.shape[0], "width": mask.shape[1]}
        images.append({"id": image_id, "file_name": image, **size, MARK_FIELD: mark})
        for name, points in polygons:
            corners, count = np.array(points, np.int32), count + 1
            annotation = {
                "id": count,
                "image_id": image_id,
                "category_id": ids.setdefault(name, len(ids) + 1),
                "segmentation": [np.ravel(points).tolist()],
                "area": cv2.contourArea(corners),
                "bbox": [*corners.min(0).tolist(), *np.ptp(corners, axis=0).tolist()],
                "iscrowd": 0,
            }
            file.write(f"{',' * (count > 1)}\n{json.dumps(annotation)}".encode())
    categories = [{"id": number, "name": name, "supercategory": ""} for name, number in ids.items()]
    rest = json.dumps({"images": images, "categories": categories, "info": {}, "licenses": []})
    file.write(f"\n], {rest[1:]}\n".encode())


def _polygons(
    mask: Array, labels: LabelScheme, min_area: int, on_edges: bool
) -> tuple[list[tuple[str, Any]], str]:
    """Return each object's class name and polygon, largest first, and the mark of a prediction.

    With `on_edges`, a polygon runs along the object's outer pixel edges, as COCO expects. Otherwise
    it runs through the centres of its outer pixels, because labelme fills the outline too.
    """
    found = []
    for label, box in class_boxes(mask):
        if label != labels.background:
            name = labels.names[label] if label < labels.num_classes else IGNORED
            origin = np.add((box[1].start, box[0].start), 0 if on_edges else 0.5)
            for area, polygon in _outlines(mask[box] == label, min_area, on_edges):
                found.append((-area, name, (polygon + origin).tolist()))
    polygons = [(name, points) for _, name, points in sorted(found)]
    moved, mark = marked(polygons)
    return [(name, points) for (name, _), points in zip(polygons, moved, strict=True)], mark


def _outlines(inside: Array, min_area: int, on_edges: bool) -> Iterator[tuple[float, Array]]:
    """Yield the area, holes included, and the simplified polygon of each object in a mask."""
    # OpenCV traces pixel centres. At twice the size, they round to either centres or corners.
    doubled = cv2.resize(inside.view(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings, areas = defaultdict(list), {}
    for number, contour in enumerate(contours):
        corners, parent = (contour + 1) // 2, hierarchy[0, number, 3]
        areas[number] = area = cv2.contourArea(corners)
        tolerance = TOLERANCE * area / cv2.arcLength(corners, closed=True)
        # The floor smooths the pixels' staircase, which is deeper along edges than centres.
        tolerance = min(max(tolerance, 0.75 if on_edges else 0.5), MOST_TOLERANCE)
        ring = cv2.approxPolyDP(corners if on_edges else contour // 2, tolerance, closed=True)
        if area >= min_area and len(ring) > 1:  # A line repeats a point, as polygons need three.
            ring = np.resize(ring, (max(len(ring), 3), 2))
            rings[number if parent < 0 else parent].append(ring)
    return ((areas[number], _keyholed(each)) for number, each in rings.items())


def _keyholed(rings: list[Array]) -> Array:
    """Join an outline and its holes into one polygon, since the labelling tools have no holes.

    A cut of no width runs from each hole's leftmost vertex to the nearest vertex to its left.
    """
    points = np.concatenate(rings)
    by_x = np.argsort(points[:, 0], kind="stable")
    ranks, pending, path = np.argsort(by_x), [], []
    detours: dict[int, list[int]] = defaultdict(list)
    for ring in np.split(np.arange(len(points)), np.cumsum([*map(len, rings[:-1])], dtype=int)):
        start, *rest = np.roll(ring, -ranks[ring].argmin()).tolist()
        if len(left := by_x[: ranks[start]][-ANCHORS_TRIED:]):
            anchor = left[np.hypot(*(points[left] - points[start]).T).argmin()]
            detours[anchor] += [anchor, start, *rest, start]
        else:
            pending = [*rest, start]
    while pending:
        path.append(vertex := pending.pop())
        pending += detours.pop(vertex, [])
    return points[path]
