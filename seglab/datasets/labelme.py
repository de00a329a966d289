"""Read annotations from the labelme tool: one JSON file, or one exported folder, per image."""

import base64
import glob
import io
import json
import math
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array
from seglab.datasets.common.annotation_canvas import Canvas, points_of
from seglab.datasets.common.annotation_files import has_keys, parsing
from seglab.datasets.common.annotation_listing import Entry, Listing, Shape, by_stem, content_of
from seglab.datasets.common.annotation_mark import MARK_FIELD
from seglab.datasets.common.annotation_reader import AnnotatedData
from seglab.datasets.common.class_files import LABELME_NAMES, read_names
from seglab.datasets.common.format_detection import Candidate, DataFolder
from seglab.index.dataset_index import faults_of
from seglab.sources.images import Blob, missing_file, unreadable
from seglab.sources.storage import Folder, without_suffix

LINE_WIDTH = 10
"""The width of lines and points in labelme's own exports, in pixels."""
NO_SHAPES = b'{"shapes": []}'
LINE_KINDS = ("line", "linestrip", "point", "points")
POINT_COUNTS = {"circle": 2, "rectangle": 2, "line": 2, "mask": 2, "oriented_rectangle": 4}


@dataclass(frozen=True, kw_only=True)
class Labelme(AnnotatedData):
    """A dataset annotated with labelme. Classes are ordered as in `labels.txt`, or else by name."""

    def list_images(self) -> Listing:
        store, images = self.store, by_stem(self.store.images("."))
        if not (files := _labelme_files(store)):
            raise DataError(f"There are no labelme files in {store.root}. Check dataset.root.")
        labels, faults, entries = set(), list[Fault](), dict[str, Entry]()
        for file in _with_other_rounds(store, files, entries.values()):
            try:
                entry, used = _entry_and_labels(store, file, images)
            except DataError as error:
                faults += faults_of(error, store.describe(file))
                continue
            labels |= used
            other = entries.setdefault(entry.image, entry)
            if other.content == "predicted":
                entries[entry.image] = entry
            elif other != entry and entry.content != "predicted":
                detail, fix = f"labels the same image as {other.files}", "Keep one of them."
                faults.append(Fault("ambiguous name", store.describe(file), detail, fix))
        if not entries:
            raise DataError.of(*faults)
        folders = {posixpath.dirname(n) for n in entries if entries[n].files.endswith(".json")}
        for name in (n for names in images.values() for n in names):
            if posixpath.dirname(name) in folders:
                entries.setdefault(name, Entry(name))
        return Listing(entries.values(), labels, {"": faults})

    def label_names(self) -> list[str]:
        order = read_names(file) if (file := self.folder() / "labels.txt").is_file() else ()
        return list(dict.fromkeys([*order, *self.found.labels]))

    def read_image(self, image: str) -> Blob:
        blob = self.store.read(image)
        if not image.endswith(".json"):
            return blob
        try:
            return Blob(blob.name, base64.b64decode(json.loads(blob.data)["imageData"]))
        except (ValueError, KeyError, TypeError) as error:
            raise unreadable(blob.name, error) from None

    def read_annotation(self, entry: Entry) -> Blob:
        if not entry.files.endswith("label.png"):
            return super().read_annotation(entry) if entry.files else Blob(entry.image, NO_SHAPES)
        names, mask = entry.files.splitlines()
        png, header = self.store.read(mask), json.dumps(read_names(self.store.path(names)))
        return Blob(png.name, f"{header}\n".encode() + png.data)

    def draw(self, canvas: Canvas) -> Array:
        if canvas.annotation.name.endswith("label.png"):
            names, _, png = canvas.annotation.data.partition(b"\n")
            labels = {255: None, **dict(enumerate(json.loads(names)))}
            if canvas.is_partial:
                labels[0] = None  # The export fills what no shape covers with 0.
            return canvas.convert(Blob(canvas.annotation.name, png), labels, LABELME_NAMES)
        content, dtype = json.loads(canvas.annotation.data), canvas.reading.labels.dtype
        canvas.check_size(content.get("imageHeight"), content.get("imageWidth"))
        mask = Image.fromarray(canvas.blank()).convert("L" if dtype is np.uint8 else "I")
        width = canvas.line_width(self.line_width)
        for shape in content["shapes"]:
            if width != 0 or shape.get("shape_type") not in LINE_KINDS:
                number = canvas.number(str(shape["label"]).strip())
                _paint(mask, shape, number, width or LINE_WIDTH, self.reader_version != 1)
        return np.asarray(mask).astype(dtype)


def detect(folder: DataFolder) -> Iterator[Candidate]:
    if _labelme_files(folder.store):
        yield Candidate("labelme's files", "labelme", Labelme)


def has_labels_beside(image: Path) -> bool:
    """Return whether an image has a labelme file where labelme saves it by default."""
    return (file := image.with_suffix(".json")).is_file() and has_keys(file, "shapes")


def _labelme_files(store: Folder) -> list[str]:
    """Return labelme's JSON files, or else the `label_names.txt` of each exported folder."""
    files = store.files(".", lambda name: name.endswith(".json"))
    if not (with_shapes := {name for name in files if has_keys(store.path(name), "shapes")}):
        return store.files(".", lambda name: name == LABELME_NAMES)
    # A truncated file may lack the key. Include it if an image has its name, so it is reported.
    stems = set(map(without_suffix, store.images(".")))
    return [name for name in files if name in with_shapes or name[:-5] in stems]


def _with_other_rounds(store: Folder, files: list[str], read: Iterable[Entry]) -> Iterator[str]:
    """Yield `files`, and then the labels of other rounds of labelling, which they would miss.

    These are the predictions in an `output_dir` under the root, which listings skip, and the files
    beside predicted images outside the root. `read` is a live view of the entries so far.
    """
    yield from files
    predicted = (entry.image for entry in read if entry.content in ("predicted", "corrected"))
    root, folders = store.root.resolve(), set(map(posixpath.dirname, predicted))
    places = [f"{glob.escape(x)}/*.json" for x in sorted(folders) if x.startswith("..")]
    if store.runs and root in store.runs.parents:
        places.append(f"{glob.escape(store.runs.relative_to(root).as_posix())}/*/labelme")
    for place in places:
        found = store.files(place, lambda name: name.endswith(".json"))
        yield from (name for name in found if has_keys(store.path(name), "shapes"))


def _entry_and_labels(
    store: Folder, file: str, images: Mapping[str, list[str]]
) -> tuple[Entry, set[str]]:
    """Pair a labelme file with its image, and return the label names that the file uses."""
    if file.endswith(LABELME_NAMES):
        folder, names = file.removesuffix(LABELME_NAMES), read_names(store.path(file))
        return Entry(f"{folder}img.png", "areas", f"{file}\n{folder}label.png"), set(names)
    with parsing(store.path(file), "labelme"):
        saved = json.loads(store.path(file).read_bytes())
        shapes = list(map(_shape, saved["shapes"]))
    checked = flags.get("checked") if isinstance(flags := saved.get("flags"), dict) else None
    content = content_of(shapes, saved.get(MARK_FIELD), bool(checked))
    if content == "empty" and checked is False:  # Only the flag is left of an empty prediction.
        content = "predicted"
    return Entry(_image_of(store, file, saved, images), content, file), {s.label for s in shapes}


def _shape(saved: Mapping[str, Any]) -> Shape:
    label, kind = str(saved["label"]).strip(), str(saved.get("shape_type") or "polygon")
    return Shape(label, "line" if kind in LINE_KINDS else kind, saved.get("points"))


def _image_of(
    store: Folder, file: str, saved: Mapping[str, Any], images: Mapping[str, list[str]]
) -> str:
    """Return the path of a labelme file's image, or of the file if the image is only embedded."""
    folder, path = posixpath.dirname(file), str(saved.get("imagePath")).replace("\\", "/")
    named = posixpath.normpath(posixpath.join(folder, path))
    same_stem = images.get(posixpath.basename(file)[:-5], [])
    # Users rename an image together with its JSON file, which leaves imagePath out of date.
    if beside := [name for name in same_stem if posixpath.dirname(name) == folder]:
        return named if named in beside else beside[0]
    if store.path(named).is_file():
        return named
    if saved.get("imageData"):
        return file
    if len(same_stem) == 1:
        return same_stem[0]
    raise DataError.of(missing_file(store.describe(named), f"is named in {file}, but is not there"))


def _paint(
    mask: Image.Image, shape: Mapping[str, Any], number: int, width: int, round_joints: bool
) -> None:
    """Fill a labelme shape and its outline with `number`, using Pillow to match labelme's masks."""
    kind = shape.get("shape_type") or "polygon"
    points = [(x, y) for x, y in points_of(shape["points"]).tolist()]
    if kind == "rectangle" and len(points) == 4:  # X-AnyLabeling writes every corner.
        points = points[::2]
    fewest = {"polygon": 3, "linestrip": 2}.get(kind, 1)
    if len(points) < fewest or len(points) != POINT_COUNTS.get(kind, len(points)):
        raise ValueError(f"has a {kind} '{shape['label']}' with {len(points)} points")
    pen = ImageDraw.Draw(mask)
    if kind in ("polygon", "oriented_rectangle", "rotation"):
        pen.polygon(points, fill=number, outline=number)
    elif kind == "rectangle":
        pen.rectangle(np.sort(points, axis=0).ravel().tolist(), fill=number, outline=number)
    elif kind in ("line", "linestrip"):
        pen.line(points, fill=number, width=width, joint="curve" if round_joints else None)
    elif kind in ("circle", "point", "points"):
        radius = math.dist(*points) if kind == "circle" else width // 2
        for x, y in points[:1] if kind == "circle" else points:
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), number, number)
    elif kind == "mask":
        patch = Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"])
        inside = Image.fromarray(np.asarray(patch.convert("L")) > 0)
        mask.paste(number, (int(points[0][0]), int(points[0][1])), inside)
    else:
        raise ValueError(f"has a shape of the unknown type '{kind}'")
