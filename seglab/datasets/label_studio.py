"""Read Label Studio's JSON export, whose shapes are polygons, rectangles, ellipses and brushes."""

import itertools
import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from seglab.core.errors import DataError
from seglab.core.formatting import counted, dataset_override, for_shell
from seglab.core.sample import Array, Size
from seglab.datasets.common import annotation_listing as listing
from seglab.datasets.common.annotation_canvas import Runs, polygon_runs, rotated, runs_of
from seglab.datasets.common.annotation_files import ExportedShapes, Parsed, has_keys, path_in_url
from seglab.datasets.common.annotation_listing import FOREGROUND, Shape, content_of, has_added_boxes
from seglab.datasets.common.format_detection import Candidate, DataFolder, near_top
from seglab.sources.storage import is_image

UPLOAD = re.compile(r"(?:.*/)?upload/(?:\d+/)?([\da-f]{8}-([^/]+))")
"""An uploaded file's address. The groups are its name with and without the random prefix."""


@dataclass(frozen=True, kw_only=True)
class LabelStudio(ExportedShapes):
    """A dataset exported by Label Studio as JSON. Classes are in alphabetical order."""

    kind = "Label Studio"

    annotator: int | str | tuple[int | str, ...] = ()
    """The ids or email addresses of the annotators whose work is used, the preferred one first."""

    def find_files(self) -> list[str]:
        names = itertools.chain(*near_top(self.store, (".json",)))
        return [name for name in names if has_keys(self.store.path(name), "original_width")]

    def parse_option(self) -> tuple[str, ...]:
        chosen = self.annotator if isinstance(self.annotator, tuple) else (self.annotator,)
        return tuple(map(str, chosen))

    @staticmethod
    def parse(path: Path, option: tuple[str, ...]) -> Parsed:
        tasks, submitted = json.loads(path.read_bytes()), defaultdict[str, list[Any]](list)
        for task in tasks if isinstance(tasks, list) else [tasks]:
            if "data" not in task:
                raise DataError(f"{path} has no tasks. Export it as JSON, and not as JSON-MIN.")
            kept = (each for each in task.get("annotations", ()) if not each.get("was_cancelled"))
            submitted[_image_of(task["data"])] += kept
        labels, records = set[str](), {}
        for name, annotation in _choose(path, submitted, option).items():
            size, shapes = _shapes(annotation["result"] if annotation else [])
            records[name] = content_of(shapes) if annotation else "missing", [*size, shapes]
            labels.update(shape.label for shape in shapes)
        return listing.in_natural_order(labels), records

    def renamed(self, names: list[str], file: str, split: str) -> list[str]:
        # On upload, a file's name gets a prefix and loses its spaces and punctuation.
        files = map(posixpath.basename, self.image_files(split))
        on_disk = {re.sub(r"[^-\w.]", "", name.replace(" ", "_")): name for name in files}
        for row, upload in enumerate(map(UPLOAD.fullmatch, names)):
            if upload:
                names[row] = on_disk.get(upload[1]) or on_disk.get(upload[2], upload[2])
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise DataError(
                f"{self.store.describe(file)} has several uploads called {repeated[0]}. Use the "
                "images from Label Studio's folder media/upload, whose prefixes tell them apart."
            )
        return names

    def pixels(self, kind: str, geometry: Any, size: Size) -> Runs:
        if kind != "brush":
            return polygon_runs(kind, geometry, size)
        opacity = _brush_opacity(geometry, size)
        return runs_of(opacity > opacity.max() // 2, size)


def detect(folder: DataFolder) -> Iterator[Candidate]:
    if LabelStudio(root=folder.store.root, output_dir=folder.store.runs).find_files():
        yield Candidate("Label Studio's JSON", "label_studio", LabelStudio)


def _image_of(data: dict[str, Any]) -> str:
    paths = {key: path_in_url(value) for key, value in data.items() if isinstance(value, str)}
    images = [paths["image"]] if "image" in paths else list(filter(is_image, paths.values()))
    if len(images) != 1:
        raise ValueError(f"a task has {len(images)} images, and none under the key 'image'")
    return images[0]


def _annotator(annotation: dict[str, Any]) -> str:
    user = annotation.get("completed_by")
    return str(user.get("email") or user["id"] if isinstance(user, dict) else user)


def _choose(path: Path, annotations: dict[str, list[Any]], wanted: Sequence[str]) -> dict[str, Any]:
    """Return each image's annotation, or None. Raise DataError if the user must choose."""
    chosen, problem = {}, ""
    for name, offered in annotations.items():
        offered = sorted(offered, key=lambda each: each.get("updated_at") or "")
        if not wanted:
            offered = [each for each in offered if each.get("ground_truth")] or offered
        latest = {_annotator(each): each for each in offered}
        if len(latest) > 1 and not wanted:
            problem = f"has several annotators for {name}"
        chosen[name] = next((latest[user] for user in wanted or latest if user in latest), None)
    counts = Counter(user for each in annotations.values() for user in set(map(_annotator, each)))
    if unknown := [user for user in wanted if user not in counts]:
        problem = f"has no annotator {unknown[0]}"
    if not problem:
        return chosen
    users = sorted(counts, key=lambda user: (-counts[user], user))
    choices = [(user, f"Only the {counted(counts[user], 'image')} by {user}") for user in users]
    lines = [
        f"{text}: {for_shell(dataset_override('annotator', value))}"
        for value, text in [*choices, (tuple(users), "All images, preferring the first annotator")]
    ]
    raise DataError("\n".join([f"{path} {problem}. Choose whose labels to use.", *lines]))


def _shapes(results: list[Any]) -> tuple[list[int], list[Shape]]:
    regions, size = defaultdict[Any, dict[str, Any]](dict), [0, 0]
    for number, result in enumerate(results):
        if "original_width" in result:  # The others, such as choices, describe the whole image.
            size = [result["original_height"], result["original_width"]]
            # A shape and its label may be separate results, which then share an id.
            regions[result.get("id") or number] |= {"type": result["type"], **result["value"]}
    shapes = [_shape(value, np.array(size[::-1]) / 100) for value in regions.values()]
    return size, [s for s in shapes if s.kind != "box"] if has_added_boxes(shapes) else shapes


def _shape(value: dict[str, Any], scale: Array) -> Shape:
    """Convert a region to a shape. `scale` turns its x and y from percentages into pixels."""
    names = next((value[key] for key in value if key.endswith("labels") and value[key]), ())
    label = " + ".join(sorted(name.strip() for name in names)) or FOREGROUND
    if "rle" in value:
        return Shape(label, "brush", bytes(list(value["rle"])).hex())
    if "points" in value:
        return Shape(label, "polygon", (value["points"] * scale).round(6).tolist())
    if "x" not in value:
        return Shape(label, value["type"])
    place, degrees = scale * (value["x"], value["y"]), value.get("rotation") or 0
    if "radiusX" in value:
        radii = scale * (value["radiusX"], value["radiusY"])
        return Shape(label, "ellipse", [place.tolist(), radii.tolist(), degrees])
    if "height" not in value:  # A keypoint.
        return Shape(label, "line", place.tolist())
    sides = scale * (value["width"], value["height"])
    corners = place + sides * [(0, 0), (1, 0), (1, 1), (0, 1)]
    return Shape(label, "box", rotated(corners, place, degrees))


def _brush_opacity(hexadecimal: str, size: Size) -> Array:
    """Decode a brush, which is an RGBA image compressed to a stream of bits, to its alpha channel.

    The header gives the number of bytes and four widths for counts. Each block then has a flag, the
    index of a width and a count, followed by either one byte to repeat or that many literal bytes.
    """
    bits, position = f"{int('1' + hexadecimal, 16):b}", 1

    def read(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise ValueError("has a brush that is cut short")
        return int(bits[position - count : position], 2)

    total, value_bits, widths = read(32), read(5) + 1, [read(4) + 1 for _ in range(4)]
    if (total, value_bits) != (4 * size[0] * size[1], 8):
        raise ValueError("has a brush that does not fit the image")
    rgba = bytearray()
    while len(rgba) < total:
        repeats, count = read(1), read(widths[read(2)]) + 1
        rgba += bytes([read(8)]) * count if repeats else read(8 * count).to_bytes(count, "big")
    return np.frombuffer(rgba, np.uint8)[3:total:4].reshape(size)
