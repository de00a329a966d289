"""Synthetic demo datasets, which are written to the disk cache as image files on first use."""

import colorsys
import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
from PIL import Image

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array, Size
from seglab.core.value_ranges import PositiveInt, Range
from seglab.datasets import cityscapes
from seglab.datasets.cityscapes import CLASSES
from seglab.datasets.classification.dataset import ClassificationData
from seglab.sources.base import DataSet, Reading, Source

log = logging.getLogger(__name__)

Paint = Sequence[float] | Array
LABEL_IDS = {entry.name: entry.label_id for entry in CLASSES} | {"ego vehicle": 1}
CHOOSE_FORMAT = "This is dataset=demo. For your own data, choose a format, such as dataset=folder."
SHAPES = ("circle", "cross", "star", "triangle")


class Scene:
    """A synthetic image and its instance mask, drawn together. Coordinates run from 0 to 1."""

    def __init__(self, size: Size, rng: np.random.Generator) -> None:
        self.rng = rng
        self.image = np.zeros((*size, 3), np.uint8)
        self.instances = np.zeros(size, np.uint16)
        self._count = 0

    def new_instance(self, name: str) -> int:
        self._count += 1
        return LABEL_IDS[name] * 1000 + self._count

    def polygon(self, points: Array | list[tuple[float, float]], paint: Paint, label: int) -> None:
        corners = [np.rint(np.multiply(points, self.image.shape[1::-1])).astype(np.int32)]
        cv2.fillPoly(self.image, corners, np.clip(paint, 0, 255).tolist())
        cv2.fillPoly(self.instances, corners, [label])

    def box(self, x: float, y: float, w: float, h: float, paint: Paint, label: int) -> None:
        """Draw a rectangle whose bottom edge is centred on (x, y)."""
        left, right = x - w / 2, x + w / 2
        self.polygon([(left, y), (left, y - h), (right, y - h), (right, y)], paint, label)

    def oval(self, x: float, y: float, w: float, h: float, paint: Paint, label: int) -> None:
        self.polygon(_ring(np.ones(24)) * (w / 2, h / 2) + (x, y), paint, label)

    def shade(self, colour: Paint, spread: float = 12) -> Array:
        return np.add(colour, self.rng.normal(0, spread) + self.rng.normal(0, spread / 3, 3))

    def photograph(self) -> Array:
        light = self.rng.uniform(0.8, 1.15) * self.rng.uniform(0.96, 1.04, 3)
        grain = self.rng.integers(-6, 7, (*self.instances.shape, 1), dtype=np.int8)
        lit = cv2.GaussianBlur(self.image, (3, 3), 0.6) * light.astype(np.float32)
        return np.clip(lit + grain, 0, 255).astype(np.uint8)


def street(size: Size, rng: np.random.Generator) -> tuple[Array, Array]:
    """Generate a random street scene. Return its RGB image and Cityscapes-style instance ids."""
    scene = Scene(size, rng)
    horizon, centre = rng.uniform(0.42, 0.55), rng.uniform(0.35, 0.65)
    scene.box(0.5, 1, 1, 1, scene.shade((150, 195, 240)), LABEL_IDS["sky"])
    for x in rng.uniform(0, 1, rng.integers(4, 8)):
        _building(scene, x, horizon)
    _ground(scene, centre, horizon)
    for x in rng.uniform(0, 1, rng.integers(2, 5)):
        _tree(scene, x, horizon)
    kinds = [_car] * rng.integers(1, 4) + [_person] * rng.integers(1, 4)
    kinds += [_bus] * (rng.random() < 0.5)
    nearness = np.sort(rng.uniform(0.35, 0.9, len(kinds)))
    for kind, near in zip(rng.permutation(len(kinds)), nearness, strict=True):
        reach = rng.uniform(-0.55, 0.55) * near
        kinds[kind](scene, centre + reach, horizon + near * (1 - horizon), near)
    scene.oval(0.5, 1.03, 0.7, 0.16, scene.shade((25, 25, 30), 4), LABEL_IDS["ego vehicle"])
    return scene.photograph(), scene.instances


def shape(name: str, size: Size, rng: np.random.Generator) -> Array:
    """Generate an image of the named shape, such as "star", at a random place, size and angle."""
    scene = Scene(size, rng)
    scene.box(0.5, 1, 1, 1, scene.shade((60, 60, 60), 20), 0)
    for x, y, w, h in rng.uniform(0.05, 0.9, (5, 4)):
        scene.box(x, y, w / 2, h / 2, scene.shade((60, 60, 60), 20), 0)
    radii = {
        "circle": np.full(32, 0.85),
        "cross": np.tile([1, 1, 1, 0.3, 0.3, 0.3], 4),
        "star": np.tile([1.1, 0.45], 5),
        "triangle": np.full(3, 1.1),
    }[name]
    # Each class has a typical hue, so that a short run from random weights learns something.
    hue = SHAPES.index(name) / len(SHAPES) + rng.normal(0, 0.04)
    paint = np.multiply(colorsys.hsv_to_rgb(hue % 1, rng.uniform(0.6, 1), 1), 240)
    outline = _ring(radii, rng.uniform(0, 2 * np.pi)) * rng.uniform(0.28, 0.42)
    scene.polygon(outline + rng.uniform(0.42, 0.58, 2), paint, 0)
    return scene.photograph()


def _ring(radii: Array, angle: float = 0) -> Array:
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False) + angle
    return np.stack([np.cos(angles), np.sin(angles)], axis=1) * radii[:, None]


def _ground(scene: Scene, centre: float, horizon: float) -> None:
    width = scene.rng.uniform(0.35, 0.5)
    strips = [
        ("terrain", (150, 185, 90), 2, 2),
        ("sidewalk", (195, 185, 180), 0.14, width + 0.4),
        ("road", (85, 85, 95), 0.05, width),
        ("road", (230, 230, 220), 0.001, 0.008),
    ]
    for name, colour, far, near in strips:
        left = [(0.5 - near, 1), (centre - far, horizon)]
        right = [(centre + far, horizon), (0.5 + near, 1)]
        scene.polygon(left + right, scene.shade(colour, 8), LABEL_IDS[name])


def _building(scene: Scene, x: float, horizon: float) -> None:
    width, height = scene.rng.uniform((0.1, 0.18), (0.24, 0.48))
    wall, label = scene.shade((160, 120, 95), 18), LABEL_IDS["building"]
    scene.box(x, horizon, width, height, wall, label)
    for floor in np.arange(0.04, height - 0.06, 0.09):
        for column in (-0.3, 0, 0.3):
            scene.box(x + column * width, horizon - floor, width / 7, 0.04, wall * 0.6, label)


def _tree(scene: Scene, x: float, horizon: float) -> None:
    size, label = scene.rng.uniform(0.16, 0.28), LABEL_IDS["vegetation"]
    scene.box(x, horizon + 0.02, size / 12, size / 2, (70, 60, 35), label)
    for dx, dy in scene.rng.uniform(-0.2, 0.2, (5, 2)) * size:
        leaves = scene.shade((45, 110, 50), 9)
        scene.oval(x + dx / 2, horizon - 0.6 * size + dy, size / 2, size * 0.8, leaves, label)


def _wheels(scene: Scene, x: float, y: float, w: float, size: float, label: int) -> None:
    for side in (-0.3, 0.3):
        scene.oval(x + side * w, y, size / 2, size, (20, 20, 20), label)


def _car(scene: Scene, x: float, y: float, near: float) -> None:
    w, h, label = 0.3 * near, 0.3 * near, scene.new_instance("car")
    paint = scene.shade((35, scene.rng.uniform(50, 120), 190), 16)
    scene.oval(x, y - 0.55 * h, 0.7 * w, 0.9 * h, paint, label)
    scene.box(x, y - 0.55 * h, 0.45 * w, 0.28 * h, (170, 200, 215), label)
    scene.box(x, y, w, 0.55 * h, paint, label)
    _wheels(scene, x, y, w, 0.35 * h, label)


def _bus(scene: Scene, x: float, y: float, near: float) -> None:
    w, h, label = 0.38 * near, 0.42 * near, scene.new_instance("bus")
    scene.box(x, y, w, h, scene.shade((235, 190, 35)), label)
    for column in (-0.36, -0.12, 0.12, 0.36):
        scene.box(x + column * w, y - 0.55 * h, 0.17 * w, 0.28 * h, (70, 90, 105), label)
    _wheels(scene, x, y, w, 0.25 * h, label)


def _person(scene: Scene, x: float, y: float, near: float) -> None:
    w, h, label = 0.09 * near, 0.5 * near, scene.new_instance("person")
    coat = scene.shade((205, 40, scene.rng.uniform(40, 120)), 14)
    scene.box(x, y, 0.7 * w, 0.45 * h, coat * 0.6, label)
    scene.box(x, y - 0.4 * h, w, 0.4 * h, coat, label)
    scene.oval(x, y - 0.89 * h, 0.65 * w, 0.24 * h, scene.shade((205, 150, 120), 25), label)


@dataclass(frozen=True, kw_only=True)
class Synthetic(DataSet):
    """Base class of the demo datasets, whose images are generated unless `root` names a folder."""

    train_samples: PositiveInt = 192
    val_samples: PositiveInt = 24
    size: Annotated[Size, Range(8, 8192)] = (128, 256)

    def folder(self) -> Path:
        if self.root is not None:
            return super().folder()
        height, width = self.size
        title = f"{self.task}, {self.train_samples}+{self.val_samples} images of {height}x{width}"
        entry = self.disk_cache.entry("demo", title, title, [type(self)])
        return self.disk_cache.generate(entry, self._write)

    def _write(self, folder: Path) -> None:
        log.info("Drawing %d synthetic images.", self.train_samples + self.val_samples)
        for seed, split, count in ((0, "train", self.train_samples), (1, "val", self.val_samples)):
            for number in range(count):
                rng = np.random.default_rng([seed, number])
                for name, pixels in self._draw(split, number, rng).items():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    Image.fromarray(pixels).save(folder / name, compress_level=1, quality=92)

    @abstractmethod
    def _draw(self, split: str, number: int, rng: np.random.Generator) -> dict[str, Array]:
        """Generate one sample. Return a dict from each file's relative path to its pixels."""


@dataclass(frozen=True, kw_only=True)
class Demo(Synthetic, cityscapes.Cityscapes):
    """A dataset of synthetic street scenes in the Cityscapes layout, using nine of its classes."""

    def _scan(self, split: str, reading: Reading) -> tuple[Source, list[Fault]]:
        source, faults = super()._scan(split, reading)
        # The real Cityscapes has this layout too, but must not get the demo's small settings.
        if len(source) and f"/{split}town_" not in source.name(0) and self.reader_version != 1:
            raise DataError(f"{self.root} holds other images than the demo's. {CHOOSE_FORMAT}")
        return source, faults

    def _where_to_get_it(self) -> str:
        return CHOOSE_FORMAT

    def _draw(self, split: str, number: int, rng: np.random.Generator) -> dict[str, Array]:
        image, instances = street(self.size, rng)
        label_ids = np.where(instances >= 1000, instances // 1000, instances).astype(np.uint8)
        stem = f"{split}/{split}town/{split}town_000000_{number:06d}"
        return {
            f"{cityscapes.IMAGES}/{stem}{cityscapes.IMAGE_SUFFIX}.png": image,
            f"{cityscapes.MASKS}/{stem}{cityscapes.MASK_SUFFIX}.png": label_ids,
            f"{cityscapes.MASKS}/{stem}{cityscapes.INSTANCE_SUFFIX}.png": instances,
        }


@dataclass(frozen=True, kw_only=True)
class DemoClassification(Synthetic, ClassificationData):
    """A synthetic classification dataset of four coloured shapes, with one folder per class."""

    classes: tuple[str, ...] = SHAPES

    def _draw(self, split: str, number: int, rng: np.random.Generator) -> dict[str, Array]:
        name = SHAPES[number % len(SHAPES)]
        return {f"{split}/{name}/{number:06d}.jpg": shape(name, self.size, rng)}
