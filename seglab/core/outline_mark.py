"""Marking predicted polygons, so that seglab can tell whether anyone has corrected them.

CVAT and Label Studio drop the JSON keys that they do not know, but keep coordinates to 0.01 pixels.
So the mark is in the coordinates: each is lowered by up to 0.09 pixels, which changes no mask, and
these offsets spell a hash of all the image's polygons. Any edit in that image breaks the mark.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from seglab.core.sample import Array

PREDICTED_SHAPES = "seglab_predicted_shapes"
"""The key, in a labelme file or a COCO image entry, for how many polygons were predicted."""


def marked(polygons: Iterable[tuple[str, Any]]) -> list[tuple[str, Array]]:
    """Snap an image's (label, points) polygons to half pixels, and mark them as predicted."""
    halves = [(label, np.rint(np.reshape(xy, (-1, 2)) * 2).astype(int)) for label, xy in polygons]
    texts = [f"{label.strip()}{xy.tolist()}".encode(errors="replace") for label, xy in halves]
    whole = hashlib.sha256(b"".join(sorted(texts))).digest()  # Tools reorder the polygons.
    result = []
    for (label, xy), text in zip(halves, texts, strict=True):
        offsets = np.frombuffer(hashlib.shake_128(whole + text).digest(xy.size), np.uint8) % 10
        result.append((label, np.maximum(xy * 50 - offsets.reshape(-1, 2), 0) / 100))
    return result


def is_unchanged(shapes: Iterable[tuple[str, Any]], entry: Mapping[str, Any] | None = None) -> bool:
    """Whether an image's (label, points in pixels) shapes are a prediction that nobody has edited.

    `entry` is the labelme file or COCO image entry. Only it can mark a prediction with no shapes.
    """
    if not (shapes := list(shapes)):
        return (entry or {}).get(PREDICTED_SHAPES) == 0
    try:
        given = np.concatenate([np.ravel(xy) for _, xy in shapes]).astype(float)
        if not ((0.005 - given) % 0.5 < 0.1).all():  # This quickly rules out most other shapes.
            return False
        expected = np.concatenate([xy.ravel() for _, xy in marked(shapes)])
    except (ValueError, TypeError):  # The shapes are not all lists of points.
        return False
    return bool(given.any() and np.abs(given - expected).max() < 0.005)
