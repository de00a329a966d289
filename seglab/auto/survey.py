"""The few facts about a training split that settings are chosen from."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from seglab.auto.shapes import grain, lopsidedness, one_sided_classes
from seglab.errors import DataError
from seglab.parallel import in_parallel
from seglab.sample import Array, Label, Sample, Size
from seglab.sources.source import Source
from seglab.transforms.resample import Kernel, resize, resize_nearest

SPREAD_SAMPLES = 24
SAMPLES_OF_A_CLASS = {True: 3, False: 12}
"""By whether there are masks."""
MOST_SAMPLES = 96
MOST_PIXELS = 64_000_000
LONGEST_MEASURED_SIDE = 2048
THUMBNAIL = (16, 16)
LEAST_COLOUR = 2 / 255


@dataclass(frozen=True, kw_only=True)
class Survey:
    """Plain values, so that the jobs of a sweep can share them through a file."""

    pictures: int
    size: Sequence[int]
    """The median height and width."""
    channels: int
    colour: bool
    """Three channels that differ, as a photograph has."""
    pictures_by_class: Sequence[int]
    """How many pictures show each class; empty where that is not known."""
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
        """`pictures_by_class` for those classes that occur."""
        return [count for count in self.pictures_by_class if count]


@dataclass(frozen=True)
class Glance:
    """What is kept of one sample."""

    size: Size
    thumbnail: Array
    label: Label | None
    mask: Array | None


def survey(source: Source, shown: Sequence[Sequence[int] | None], has_masks: bool) -> Survey:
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
    return Survey(
        pictures=len(source),
        size=np.median([glance.size for glance in glances], axis=0).astype(int).tolist(),
        channels=channels,
        colour=channels == 3 and bool(tint > LEAST_COLOUR),
        pictures_by_class=[counts[number] for number in range(labels.num_classes)]
        if counts
        else [],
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
    """Of a large mask, the square with the most borders. Otherwise all of the picture."""
    if (mask := sample.mask) is None:
        return (slice(None),)
    side = LONGEST_MEASURED_SIDE
    rows, columns = ([slice(at, at + side) for at in range(0, n, side)] for n in sample.size)
    return max(
        itertools.product(rows, columns),
        key=lambda part: np.count_nonzero(np.diff(mask[part][::16])),
    )
