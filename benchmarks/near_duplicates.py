"""Errors of the near-duplicate search: `python -m benchmarks.near_duplicates FOLDER ...`.

Each folder holds different images. Every image gets one altered copy per round, and the search
runs on the originals and the copies together.
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

from benchmarks.reporting import table
from seglab.duplicates.search import find_copies
from seglab.duplicates.signature import Signature
from seglab.index.metadata_cache import MetadataCache
from seglab.io.cache import Cache
from seglab.splits.grouping import components

ROUNDS, MOST_IMAGES, LONGEST_SIDE = 3, 125, 640
Edit = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def resized(image: np.ndarray, side: int) -> np.ndarray:
    scale = min(side / max(image.shape[:2]), 1)
    return cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def compressed(image: np.ndarray, quality: int) -> np.ndarray:
    data = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return cv2.imdecode(data, cv2.IMREAD_COLOR)


def flipped(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    pose = rng.integers(1, 8)
    return np.ascontiguousarray(np.rot90(image[:, ::-1] if pose >= 4 else image, pose))


def cropped(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    height, width = image.shape[:2]
    top, bottom, left, right = (rng.uniform(0, 0.2, 4) * (height, height, width, width)).astype(int)
    return image[top : height - bottom, left : width - right]


def rotated(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    height, width = image.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(-15, 15), 1)
    return cv2.warpAffine(image, matrix, (width, height))


def recoloured(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    gains = rng.uniform(0.6, 1.4) * rng.uniform(0.85, 1.15, 3)
    curves = 255 * gains * np.linspace(0, 1, 256)[:, None] ** rng.uniform(0.7, 1.4)
    return cv2.LUT(image, curves.clip(0, 255).astype(np.uint8)[None])


EDITS: dict[str, Edit] = {
    "Flipped or rotated by 90°": flipped,
    "Resized to 96 pixels": lambda image, rng: resized(image, 96),
    "JPEG quality 30": lambda image, rng: compressed(image, 30),
    "Colours changed": recoloured,
    "Rotated by up to 15°": rotated,
    "Cropped by up to a fifth a side": cropped,
    "Cropped, flipped, recoloured and compressed": lambda image, rng: compressed(
        recoloured(flipped(cropped(image, rng), rng), rng), 70
    ),
}


def rounds(folder: Path) -> Iterator[tuple[list[str], list[Signature]]]:
    """Yield the name of each image's edit, and the signatures of the originals, then the copies."""
    files = sorted(file for file in folder.rglob("*") if file.suffix in (".jpg", ".png"))
    chosen = files[:: len(files) // MOST_IMAGES or 1][:MOST_IMAGES]
    decoded = (cv2.imread(str(file)) for file in chosen)
    images = [resized(image, LONGEST_SIDE) for image in decoded if image is not None]
    originals, rng = [Signature.of(image) for image in images], np.random.default_rng(1)
    for start in range(ROUNDS):
        edits = [list(EDITS)[(2 * start + n) % len(EDITS)] for n in range(len(images))]
        copies = [EDITS[edit](image, rng) for edit, image in zip(edits, images, strict=True)]
        yield edits, originals + [Signature.of(copy) for copy in copies]


def search(signatures: list[Signature]) -> np.ndarray:
    """Return a group number for each image. Random numbers stand in for the pixel hashes."""
    order = np.random.default_rng(0).permutation(len(signatures))
    numbers = np.arange(len(order))
    with tempfile.TemporaryDirectory() as folder:
        cache = MetadataCache(Cache(dir=Path(folder)))
        pairs = find_copies(numbers, lambda at: [signatures[n] for n in order[at]], cache, numbers)
    return components(len(order), [(order[a], order[b]) for a, b in pairs])


def main(*folders: str) -> None:
    made, missed, rows = Counter[str](), Counter[str](), []
    for folder in folders:
        false_alarms = 0
        for edits, signatures in rounds(Path(folder)):
            count = len(edits)
            groups = search(signatures)
            for edit, original, copy in zip(edits, groups[:count], groups[count:], strict=True):
                made.update([edit, folder])
                missed.update([edit, folder] if original != copy else [])
            false_alarms += int((np.bincount(groups[:count])[groups[:count]] > 1).sum())
        rows.append((folder, f"{missed[folder]} of {made[folder]}", str(false_alarms)))
    print(table(("Images", "Copies missed", "Originals grouped with another"), rows))
    print(table(("Edit", "Copies missed"), [(e, f"{missed[e]} of {made[e]}") for e in EDITS]))


if __name__ == "__main__":
    main(*sys.argv[1:])
