"""The work that every contestant does, and the files that it is done on."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from seglab.core.sample import Array

WORKERS = 2
FRAME, CROP = (1024, 2048), (512, 1024)
PHOTO, PHOTO_CROP = (375, 500), (224, 224)
SCALES = (0.5, 2.0)
JITTER = 0.4
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FRAMES, PHOTOS = 48, 640

LABEL_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
TRAIN_IDS = np.full(256, 255, np.uint8)
TRAIN_IDS[list(LABEL_IDS)] = range(len(LABEL_IDS))
CAMVID_AS_LABEL_IDS = np.array([23, 11, 17, 7, 8, 21, 20, 13, 26, 24, 25, 0], np.uint8)

Batches = Iterator[tuple[torch.Tensor, torch.Tensor]]
"""Without end: normalised float32 images (N, C, H, W), and their masks or labels."""


@dataclass(frozen=True)
class Files:
    """The training split of a dataset: images, and a mask or a class number for each."""

    root: Path
    images: list[Path]
    masks: list[Path]
    labels: list[int]

    def warm(self) -> None:
        """Bring the files back into the page cache, which some machines empty when idle."""
        for file in self.images + self.masks:
            file.read_bytes()

    def decoded(self) -> list[tuple[Array, Array | int]]:
        """Every sample in memory, with the label table applied."""
        images = [np.array(Image.open(file)) for file in self.images]
        masks = [TRAIN_IDS[np.array(Image.open(file))] for file in self.masks]
        return list(zip(images, masks or self.labels, strict=True))


@dataclass(frozen=True)
class Workload:
    """One recipe on one set of files."""

    name: str
    files: Files
    targets: tuple[float, float, float]
    """The lead to aim for: over the baseline, over peers on arrays, and over peers on files."""

    @property
    def segments(self) -> bool:
        return bool(self.files.masks)

    @property
    def batch_size(self) -> int:
        return 8 if self.segments else 64

    @property
    def size(self) -> tuple[int, int]:
        return CROP if self.segments else PHOTO_CROP


def prepare(data: Path, scratch: Path) -> list[Workload]:
    """Write the files under `scratch`, from the real images in `data`."""
    frames = _write_frames(data / "camvid", scratch / "frames")
    photos = _write_photos(data / "hymenoptera", scratch / "photos")
    return [
        Workload("resize", frames, (40, 5, 1.1)),
        Workload("scale-crop", frames, (20, 2.5, 1.2)),
        Workload("imagenet", photos, (6, 2, 1.2)),
        Workload("randaug", photos, (6, 2, 1.2)),
    ]


def multiplied(files: Files, times: int) -> Files:
    """A dataset that holds each sample `times` over, as hard links with names of their own."""
    root = files.root.with_name(f"{files.root.name}-{times}")

    def link(file: Path, copy: int) -> Path:
        new = (root / file.relative_to(files.root)).with_name(f"x{copy}{file.name}")
        new.parent.mkdir(parents=True, exist_ok=True)
        os.link(file, new)
        return new

    images = [link(file, copy) for copy in range(times) for file in files.images]
    masks = [link(file, copy) for copy in range(times) for file in files.masks]
    return Files(root, images, masks, files.labels * times)


def listed(files: Files, lines: int) -> Files:
    """A dataset whose `list.txt` has this many different paths, through links to one folder."""
    root = files.root.with_name(f"{files.root.name}-listed")
    root.mkdir()
    count = len(files.images)
    for copy in range(-(-lines // count)):
        (root / str(copy)).symlink_to(files.root)
    rows = [
        f"{f.relative_to(files.root)} {n}" for f, n in zip(files.images, files.labels, strict=True)
    ]
    (root / "list.txt").write_text(
        "".join(f"{n // count}/{rows[n % count]}\n" for n in range(lines))
    )
    return Files(root, [], [], [])


def draw_window() -> tuple[int, int, int, int]:
    """Top, left, height and width of the part of a frame that a scale and a crop would show."""
    scale = random.uniform(*SCALES)
    height, width = (round(side / scale) for side in CROP)
    return random.randint(0, FRAME[0] - height), random.randint(0, FRAME[1] - width), height, width


def _write_frames(camvid: Path, root: Path) -> Files:
    """Mosaics of CamVid frames, in the size and layout of Cityscapes."""
    sources = sorted((camvid / "train").iterdir())
    images, masks = [], []
    for number in range(FRAMES):
        tiles = random.Random(number).sample(sources, 15)
        labels = [camvid / "trainannot" / f"{tile.stem}.png" for tile in tiles]
        stem = f"train/town/town_000000_{number:06d}"
        images.append(_save(_mosaic(tiles), root / f"leftImg8bit/{stem}_leftImg8bit.png"))
        mask = CAMVID_AS_LABEL_IDS[_mosaic(labels)]
        masks.append(_save(mask, root / f"gtFine/{stem}_gtFine_labelIds.png"))
    return Files(root, images, masks, [])


def _mosaic(files: list[Path]) -> Array:
    tiles = [np.array(Image.open(file)) for file in files]
    rows = [np.hstack(tiles[start : start + 5]) for start in range(0, len(tiles), 5)]
    return np.vstack(rows)[: FRAME[0], : FRAME[1]]


def _write_photos(folders: Path, root: Path) -> Files:
    """Photographs in class folders, all of ImageNet's commonest size."""
    sources = sorted(folders.glob("train/*/*.jpg"))
    classes = sorted({source.parent.name for source in sources})
    images, labels = [], []
    for number in range(PHOTOS):
        source = sources[number % len(sources)]
        photo = Image.open(source).convert("RGB").resize(PHOTO[::-1])
        images.append(_save(np.array(photo), root / f"train/{source.parent.name}/{number}.jpg"))
        labels.append(classes.index(source.parent.name))
    return Files(root, images, [], labels)


def _save(pixels: Array, file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(file, quality=90)
    return file
