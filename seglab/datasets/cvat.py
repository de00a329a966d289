"""Read the XML that CVAT exports as "CVAT for images"."""

import itertools
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from seglab.core.errors import DataError
from seglab.core.sample import Size
from seglab.datasets.common.annotation_canvas import Runs, polygon_runs, rotated, runs_of
from seglab.datasets.common.annotation_files import ExportedShapes, Parsed
from seglab.datasets.common.annotation_listing import Shape, content_of
from seglab.datasets.common.format_detection import Candidate, DataFolder, near_top

BYTES_PROBED = 4096


@dataclass(frozen=True, kw_only=True)
class Cvat(ExportedShapes):
    """A dataset exported by CVAT. Classes follow the order of its labels; subsets are splits."""

    kind = "CVAT"

    def find_files(self) -> list[str]:
        found = []
        for name in itertools.chain(*near_top(self.store, (".xml",))):
            with suppress(OSError), self.store.path(name).open("rb") as file:
                found += [name] if b"<annotations>" in file.read(BYTES_PROBED) else []
        return found

    @staticmethod
    def parse(path: Path, option: None) -> Parsed:
        # The entities of a DOCTYPE could expand without limit. The zero bytes are those of UTF-16.
        if b"<!DOCTYPE" in (text := path.read_bytes()).replace(b"\0", b""):
            raise ValueError("it has a DOCTYPE, which CVAT does not write")
        root, records = ElementTree.fromstring(text), {}
        if root.find("track") is not None:
            raise DataError(f'{path} holds video tracks. Export it as "CVAT for images".')
        listed = (each for each in root.iterfind("meta//label") if each.findtext("type") != "tag")
        labels = [each.findtext("name", "").strip() for each in listed]
        for image in root.iterfind("image"):
            name = posixpath.join(image.get("subset", ""), image.attrib["name"])
            if name in records:
                raise ValueError(f"it lists {name} twice")
            shapes = [shape for element in image for shape in _shapes(element)]
            records[name] = content_of(shapes), [image.get("height"), image.get("width"), shapes]
            labels += [shape.label for shape in shapes]
        return list(dict.fromkeys(labels)), records

    def pixels(self, kind: str, geometry: Any, size: Size) -> Runs:
        if kind != "mask":
            return polygon_runs(kind, geometry, size)
        top, left, height, width, text = geometry
        # A mask that touches the image's border may pass it by one pixel.
        if min(top, left) < 0 or top + height > size[0] + 1 or left + width > size[1] + 1:
            raise ValueError("has a mask that lies outside the image")
        lengths = [int(length) for length in text.split(",")]
        if min(*lengths, height, width) < 0 or sum(lengths) != height * width:
            raise ValueError("has a mask whose run lengths do not add up to its size")
        inside = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(height, width)
        return runs_of(inside[: size[0] - top, : size[1] - left], size, top=top, left=left)


def detect(folder: DataFolder) -> Iterator[Candidate]:
    if Cvat(root=folder.store.root, output_dir=folder.store.runs).find_files():
        yield Candidate("CVAT's XML", "cvat", Cvat)


def _shapes(element: ElementTree.Element) -> list[Shape]:
    """Convert a child of an `image` element to shapes. A higher `z_order` is drawn on top."""
    kind, given = element.tag, element.attrib
    if kind == "tag" or given.get("outside") == "1":
        return []
    parts: list[Any] = [None]
    degrees = float(given.get("rotation", 0))
    if kind == "box":
        x0, y0, x1, y1 = (float(given[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
        centre = (x0 + x1) / 2, (y0 + y1) / 2
        parts = [rotated([(x0, y0), (x1, y0), (x1, y1), (x0, y1)], centre, degrees)]
    elif kind == "ellipse":
        cx, cy, rx, ry = (float(given[key]) for key in ("cx", "cy", "rx", "ry"))
        parts = [[(cx, cy), (rx, ry), degrees]]
    elif kind == "mask":
        parts = [[*(int(given[key]) for key in ("top", "left", "height", "width")), given["rle"]]]
    elif kind in ("polygon", "polyline", "points", "skeleton"):
        texts = (each.attrib["points"] for each in element.findall("points") or [element])
        points = [list(map(float, pair.split(","))) for pair in ";".join(texts).split(";")]
        parts = [points] if kind.startswith("poly") else points
        kind = "polygon" if kind == "polygon" else "line"
    label, depth = given["label"].strip(), -int(given.get("z_order", 0))
    return [Shape(label, kind, part, depth) for part in parts]
