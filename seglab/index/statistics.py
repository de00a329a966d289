"""The few facts about a training split that settings are chosen from."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from seglab.core.errors import DataError
from seglab.core.parallel import in_parallel
from seglab.core.sample import Array, Label, Sample, Size
from seglab.sources.source import Source
from seglab.transforms.resample import Kernel, resize, resize_nearest

KEPT_IOU = 0.97
SHRINKINGS = (2, 4, 8, 16, 32)
GRID = (32, 32)
FEWEST_EXAMPLES = 6
ONE_SIDE, ONE_END = 0.92, 0.8
"""The share of a class that must lie in one half. Traffic alone puts 80% of some on one side."""


def grain(masks: Sequence[Array], classes: int) -> float:
    """The factor by which shrinking and enlarging the masks lowers their mIoU to `KEPT_IOU`."""
    finer, kept_finer = 1, 1.0
    for factor in SHRINKINGS:
        kept = _iou_after_shrinking(masks, classes, factor)
        if kept < KEPT_IOU:
            way = (kept_finer - KEPT_IOU) / (kept_finer - kept)
            return round(finer + way * (factor - finer), 1)
        finer, kept_finer = factor, kept
    return finer


def _iou_after_shrinking(masks: Sequence[Array], classes: int, factor: int) -> float:
    both, either = np.zeros(classes), np.zeros(classes)
    for mask in masks:
        height, width = mask.shape
        small = math.ceil(width / factor), math.ceil(height / factor)
        for number in np.flatnonzero(np.bincount(mask.ravel())[:classes]):
            truth = mask == number
            shrunk = cv2.resize(truth.view(np.uint8) * 255, small, interpolation=cv2.INTER_AREA)
            restored = cv2.resize(shrunk, (width, height)) > 127
            both[number] += np.count_nonzero(truth & restored)
            either[number] += np.count_nonzero(truth | restored)
    return float(np.mean(both[either > 0] / either[either > 0])) if either.any() else 1.0


def one_sided_classes(masks: Sequence[Array], classes: int) -> tuple[bool, bool]:
    """Whether some common class keeps to the left or right, and one to the top or bottom."""
    grids = np.stack([resize_nearest(mask, GRID) for mask in masks])
    across = down = 0.5
    for number in np.unique(grids[grids < classes]):
        places = (grids == number)[(grids == number).any((1, 2))]
        if len(places) >= max(FEWEST_EXAMPLES, len(masks) / 2):
            layout = (places / places.sum((1, 2), keepdims=True)).mean(0)
            left, top = layout[:, : GRID[1] // 2].sum(), layout[: GRID[0] // 2].sum()
            across, down = max(across, left, 1 - left), max(down, top, 1 - top)
    return bool(across >= ONE_SIDE), bool(down >= ONE_END or len(masks) < FEWEST_EXAMPLES)


def lopsidedness(thumbnails: Array, labels: Sequence[object]) -> bool:
    """Whether the images of a class tell left from right alike, as letters and X-rays do."""
    leanings = (thumbnails - thumbnails[:, :, ::-1]).reshape(len(thumbnails), -1)
    leanings /= np.linalg.norm(leanings, axis=1, keepdims=True) + 1e-6
    agreeing = []
    for label in set(labels):
        own = leanings[[each == label for each in labels]]
        if len(own) > 1:
            agreeing += list(((own.sum(0) - own) * own).sum(1) > 0)
    return len(agreeing) >= 2 * FEWEST_EXAMPLES and bool(np.mean(agreeing) >= ONE_END)


SPREAD_SAMPLES = 24
SAMPLES_OF_A_CLASS = {True: 3, False: 12}
"""By whether there are masks."""
MOST_SAMPLES = 96
MOST_PIXELS = 64_000_000
LONGEST_MEASURED_SIDE = 2048
THUMBNAIL = (16, 16)
LEAST_COLOUR = 2 / 255


@dataclass(frozen=True, kw_only=True)
class DatasetStatistics:
    """Plain values, so that the jobs of a sweep can share them through a file."""

    images: int
    size: Sequence[int]
    """The median height and width."""
    channels: int
    colour: bool
    """Three channels that differ, as a photograph has."""
    images_by_class: Sequence[int]
    """How many images show each class; empty where that is not known."""
    classes: int
    grain: float = 1.0
    """How many times the masks can be shrunk and enlarged again without losing their shapes."""
    sided: bool = False
    """Left differs from right, so a mirror image would teach something false."""
    upright: bool = True
    soft: bool = False
    """The masks hold opacities."""

    @property
    def area(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def shown(self) -> list[int]:
        """`images_by_class` for those classes that occur."""
        return [count for count in self.images_by_class if count]


@dataclass(frozen=True)
class Glance:
    """What is kept of one sample."""

    size: Size
    thumbnail: Array
    label: Label | None
    mask: Array | None


def survey(
    source: Source, shown: Sequence[Sequence[int] | None], has_masks: bool
) -> DatasetStatistics:
    """Look at a few samples of each class. `shown` has each one's classes, or None if faulty."""
    glances = _glances(source, _chosen(shown, SAMPLES_OF_A_CLASS[has_masks]))
    labels, counts = source.labels, Counter(number for found in shown for number in found or ())
    thumbnails = np.stack([glance.thumbnail for glance in glances])
    channels = source.reading.channels + sum(count for _, count in source.reading.extras)
    tint = np.ptp(thumbnails, axis=-1).mean() / (thumbnails.max() or 1)
    facts = {}
    if masks := [glance.mask for glance in glances if glance.mask is not None]:
        masks = [(mask > 0.5).astype(np.uint8) for mask in masks] if labels.soft else masks
        across, down = one_sided_classes(masks, labels.num_classes)
        facts = {"grain": grain(masks, labels.num_classes), "sided": across, "upright": down}
    else:
        facts = {"sided": lopsidedness(thumbnails, [glance.label for glance in glances])}
    return DatasetStatistics(
        images=len(source),
        size=np.median([glance.size for glance in glances], axis=0).astype(int).tolist(),
        channels=channels,
        colour=channels == 3 and bool(tint > LEAST_COLOUR),
        images_by_class=[counts[number] for number in range(labels.num_classes)] if counts else [],
        classes=labels.num_classes,
        soft=labels.soft,
        **facts,  # type: ignore[arg-type]
    )


def _chosen(shown: Sequence[Sequence[int] | None], each: int) -> list[int]:
    """Samples from all over the split, with a few of every class among them."""
    order = [
        int(i) for i in np.random.default_rng(0).permutation(len(shown)) if shown[i] is not None
    ]
    chosen = order[:SPREAD_SAMPLES]
    seen = Counter(number for index in chosen for number in shown[index] or ())
    for index in order[SPREAD_SAMPLES:]:
        if len(chosen) < MOST_SAMPLES and any(seen[n] < each for n in shown[index] or ()):
            chosen.append(index)
            seen.update(shown[index])
    return chosen


def _glances(source: Source, indices: list[int]) -> list[Glance]:
    def glance(index: int) -> Glance | None:
        try:
            return _glance(source.lazily(index))
        except DataError:
            return None  # Whatever reads the sample for its own sake reports it.

    first = next(filter(None, map(glance, indices)), None)
    if first is None:
        raise DataError("No training sample can be read. `seglab check` says why.")
    affordable = MOST_PIXELS // math.prod(first.size)
    return list(filter(None, in_parallel(glance, indices[:affordable]))) or [first]


def _glance(sample: Sample) -> Glance:
    part = _busiest_part(sample)
    image = np.asarray(sample.image[part])
    skip = max(min(image.shape[:2]) // (4 * THUMBNAIL[0]), 1)
    coarse = resize_nearest(image, (image.shape[0] // skip, image.shape[1] // skip))
    thumbnail = resize(coarse.astype(np.float32), THUMBNAIL, Kernel())
    mask = None if sample.mask is None else np.array(sample.mask[part])
    return Glance(sample.size, thumbnail, sample.label, mask)


def _busiest_part(sample: Sample) -> tuple[slice, ...]:
    """Of a large mask, the square with the most borders. Otherwise all of the image."""
    if (mask := sample.mask) is None:
        return (slice(None),)
    side = LONGEST_MEASURED_SIDE
    rows, columns = ([slice(at, at + side) for at in range(0, n, side)] for n in sample.size)
    return max(
        itertools.product(rows, columns),
        key=lambda part: np.count_nonzero(np.diff(mask[part][::16])),
    )
