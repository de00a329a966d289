"""Tests whether flips and 90-degree rotations keep the meaning of a dataset's labels.

A quick linear probe is fitted to some of the images. It then classifies the others as they are,
flipped, and rotated. If a class is recognised less often after the change, the change is harmful.
The probe sees random features of small patches, so it needs no pretrained weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from seglab.core.sample import Array
from seglab.transforms.resample import Kernel, resize

RADIUS, LEVELS = 4, 4
"""A point is described by patches of this radius, from the image at this many halvings of size."""
POINTS_PER_CLASS, POINTS_PER_IMAGE, MOST_CLASSES = 16, 48, 32
CLASSIFIED_SIDE = 64
FEATURES_PER_LEVEL = 128
FOLDS = 4
RIDGE = 0.1
FLIP_TOLERANCE, ROTATION_TOLERANCE = 0.3, 0.15
"""The recall that a class may lose under a flip or a rotation, beyond twice the standard error.

Flips get more room, since mere hints, such as the side that traffic keeps to, cost up to 0.25.
"""


class Points(NamedTuple):
    """Some points of one image, with their surroundings."""

    patches: Array
    """(points, `LEVELS`, height, width) grey patches that are centred on the points."""
    colours: Array
    classes: Array
    """Each point's class. For a classification image, the image's own classes instead."""


def _shrunk(array: Array, scale: float) -> Array:
    height, width = (max(round(side * min(scale, 1)), 1) for side in array.shape[:2])
    return resize(array, (height, width), Kernel())


def points_of_mask(image: Array, mask: Array, scale: float, classes: int, seed: int) -> Points:
    """Shrink an image and its mask by `scale`, and sample points of each class."""
    image, mask, rng = _shrunk(image, scale), _shrunk(mask, scale), np.random.default_rng(seed)
    present = rng.permutation(np.flatnonzero(np.bincount(mask.ravel())[:classes]))[:MOST_CLASSES]
    picks = [rng.choice(np.flatnonzero(mask == each), POINTS_PER_CLASS) for each in present]
    pixels = np.array(picks, int).ravel()
    return _points(image, pixels, mask.ravel()[pixels].astype(int))


def points_of_image(image: Array, classes: Sequence[int], seed: int) -> Points:
    """Shrink a classification image, and sample points from it, mostly where it has edges."""
    image = _shrunk(image, CLASSIFIED_SIDE / math.sqrt(image.shape[0] * image.shape[1]))
    grey = image.mean(2, dtype=np.float32)
    edges = np.square(cv2.Laplacian(cv2.GaussianBlur(grey, (3, 3), 0), -1), dtype=float) + 1e-9
    chances = edges.ravel() / edges.sum()
    pixels = np.random.default_rng(seed).choice(grey.size, POINTS_PER_IMAGE, p=chances)
    return _points(image, pixels, np.array(classes, int))


def _points(image: Array, pixels: Array, classes: Array) -> Points:
    rows, columns = np.divmod(pixels, image.shape[1])
    grey, offsets, levels = image.mean(2, dtype=np.float32), np.arange(-RADIUS, RADIUS + 1), []
    for level in range(LEVELS):
        blurred = cv2.blur(grey, (2**level | 1,) * 2)
        down = (rows[:, None] + offsets * 2**level).clip(0, grey.shape[0] - 1)
        across = (columns[:, None] + offsets * 2**level).clip(0, grey.shape[1] - 1)
        levels.append(blurred[down[:, :, None], across[:, None]])
    return Points(np.stack(levels, 1), image[rows, columns].astype(np.float32), classes)


def harmful_changes(images: Sequence[Points], pooled: bool) -> tuple[bool, bool]:
    """Return whether a horizontal flip is harmful, and whether a 90-degree rotation is.

    With `pooled`, the probe classifies whole images, and otherwise single points. Both changes
    count as harmful if there are too few images to tell.
    """
    images = [each for each in images if len(each.classes)]
    if len(images) < FOLDS:
        return True, True
    patches, colours, classes = map(np.concatenate, zip(*images, strict=True))
    changed = patches[..., ::-1], np.rot90(patches, axes=(2, 3)), patches[..., ::-1, ::-1]
    views = [_features(each, colours) for each in (patches, *changed)]
    owners = np.repeat(np.arange(len(images)), [len(each.classes) for each in images])
    names, columns = np.unique(classes, return_inverse=True)
    truth = columns[:, None] == np.arange(len(names))
    if pooled:
        views = [view.reshape(len(images), POINTS_PER_IMAGE, -1).mean(1) for view in views]
        truth = np.logical_or.reduceat(truth, owners.searchsorted(range(len(images))))
        owners = np.arange(len(images))
    original, *others = _recognised(views, truth, owners % FOLDS).astype(float)
    flip, *rotations = (_worst_loss(original - hits, truth, owners) for hits in others)
    return flip > FLIP_TOLERANCE, max(rotations) > ROTATION_TOLERANCE


def _features(patches: Array, colours: Array) -> Array:
    patches = patches.reshape(len(patches), LEVELS, -1)
    patches = patches - patches.mean(2, keepdims=True)
    contrast = np.linalg.norm(patches, axis=2, keepdims=True)
    patches = (patches / (contrast + 0.5 * contrast.mean(0) + 1e-9)).swapaxes(0, 1)
    shapes = np.maximum(patches @ _filters() - 0.5, 0).swapaxes(0, 1).reshape(len(colours), -1)
    return np.hstack([shapes, (colours - colours.mean(0)) / (colours.std() + 1e-9)])


def _filters() -> Array:
    """Return smooth random filters, as columns. Each responds to some edge, corner or spot."""
    side, rng = 2 * RADIUS + 1, np.random.default_rng(0)
    coarse = rng.standard_normal((4, 4, FEATURES_PER_LEVEL), np.float32)
    filters = cv2.resize(coarse, (side, side)).reshape(side * side, -1)
    return filters / filters.std(0)


def _recognised(views: Sequence[Array], truth: Array, folds: Array) -> Array:
    """Cross-validate a ridge classifier that is fitted to `views[0]`, on each of the `views`.

    Return whether each class of each example is among its best guesses, as (views, *truth.shape).
    """
    mean, scores = views[0].mean(0), np.zeros((len(views), *truth.shape))
    centred, targets = views[0] - mean, (truth - truth.mean(0)) / np.sqrt(truth.mean(0))
    gram, moments = centred.T @ centred, centred.T @ targets
    penalty = (RIDGE * gram.diagonal().mean() + 1e-9) * np.eye(len(gram))
    for fold in range(FOLDS):
        held = folds == fold
        left_out = centred[held]
        weights = np.linalg.solve(
            gram - left_out.T @ left_out + penalty, moments - left_out.T @ targets[held]
        )
        scores[:, held] = [(view[held] - mean) @ weights for view in views]
    return (-scores).argsort(2).argsort(2) < truth.sum(1, keepdims=True)


def _worst_loss(lost: Array, truth: Array, owners: Array) -> float:
    """Return the largest loss of recall of any class, less twice its standard error over images."""
    losses = [0.0]
    for of_class, is_shown in zip(lost.T, truth.T, strict=True):
        image_of = np.unique(owners[is_shown], return_inverse=True)[1]
        by_image = np.bincount(image_of, of_class[is_shown]) / np.bincount(image_of)
        if len(by_image) >= FOLDS:
            losses.append(by_image.mean() - 2 * by_image.std(ddof=1) / np.sqrt(len(by_image)))
    return float(max(losses))
