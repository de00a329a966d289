"""Image and mask statistics from the dataset index, used to choose unset options automatically."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from seglab.core.errors import DataError
from seglab.core.sample import Array
from seglab.index import symmetry
from seglab.index.dataset_index import DatasetIndex
from seglab.index.labels import LabelStatistics
from seglab.sources.images import LARGE_PIXELS

RANDOM_MASKS, MASKS_PER_CLASS, MOST_MASKS = 32, 6, 96
IMAGES_PER_CLASS, MOST_IMAGES = 40, 400
MOST_PIXELS, FEWEST_SAMPLES = 100_000_000, 16
"""Samples are measured until they have this many pixels in all, and are at least this many."""
KEPT_IOU = 0.97
FACTORS = (2, 4, 8, 16, 32, 128)
MOST_GRAIN = 32
MAX_MEASURED_SIDE = 2048
VARIED_SIZES = 3
"""Images vary in size if their shorter sides differ by at least this factor."""
SPARSE_MASKS = 1 / 3
"""The labels count as sparse if this share of the masks is mostly the ignore label."""


@dataclass(frozen=True, kw_only=True)
class DatasetStatistics:
    """A JSON-serialisable summary of the training data, from which unset options are chosen."""

    images: int
    size: Sequence[int]
    """The median height and median width of the images."""
    images_by_class: Sequence[int]
    """For each class, the number of images in which it occurs. Empty for matting."""
    classes: int
    val_images: int = 0
    grain: float = 1.0
    """The largest factor by which the masks can be downsampled and still match at 97% mIoU.
    For strokes, it is the widest blur that keeps 97% of their contrast."""
    grows_with_size: bool = False
    """Whether the images vary in size, and larger ones show the same shapes at a larger scale."""
    sided: bool = False
    """Whether left and right matter, as in letters, so that the images must not be flipped."""
    upright: bool = True
    """Whether directions matter, so that the images must not be rotated."""
    sparse: bool = False
    """Whether the labels are strokes or points, which leave most of an image unlabelled."""
    has_background: bool = False
    soft: bool = False
    """Whether the masks hold opacities, as in matting, instead of class indices."""

    @property
    def area(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def shown(self) -> list[int]:
        """The number of images of each class, leaving out the classes that never occur."""
        return [count for count in self.images_by_class if count]


def dataset_statistics(index: DatasetIndex, positions: Array | None = None) -> DatasetStatistics:
    """Summarise a split's image sizes, classes and symmetry. `positions` selects a subset.

    Faulty samples count towards the number of images, but towards no other statistic.
    """
    positions = np.arange(len(index.source)) if positions is None else positions
    usable = positions[~index.faulty[positions]]
    if not len(usable):
        raise DataError("No training sample can be read. Run `seglab check` to list the faults.")
    source, labels = index.source, index.source.labels
    found = LabelStatistics(index, usable)
    counts = found.samples_by_class
    size = np.median(index.sizes[usable], axis=0).astype(int).tolist()
    if source.label(0) is None:
        chosen = _masks_to_measure(index, usable)
        measure = partial(_measure_masks, index, chosen, counts, min(size))
    else:
        chosen = _images_to_measure(index, usable)
        measure = partial(_measure_images, index, chosen)
    options = labels.to_dict(), source.reading.decoder, source.options(), size, counts
    measured = index.cache.memoize(("shapes", options, index.hashes[chosen].tobytes()), measure)
    ignored = found.class_rows[found.class_rows["class"] == labels.ignore_label]
    shares = ignored["count"] / index.sizes[ignored["sample"]].prod(axis=1, dtype=np.int64)
    return DatasetStatistics(
        images=len(positions),
        size=size,
        images_by_class=counts if any(counts) and not labels.soft else [],
        classes=labels.num_classes,
        sparse=bool(((shares > 0.5) & (shares < 1)).sum() >= SPARSE_MASKS * len(usable)),
        has_background=labels.background is not None,
        soft=labels.soft,
        **measured,
    )


def _masks_to_measure(index: DatasetIndex, positions: Array) -> list[int]:
    """Return a random sample of masks, led by the largest, the smallest and each class's first."""
    shuffled = np.random.default_rng(0).permutation(positions)
    sides = index.sizes[shuffled].min(axis=1)
    ranks = dict.fromkeys(shuffled[[sides.argmin(), sides.argmax()]].tolist(), 0)
    seen = Counter[int]()
    for number, position in enumerate(shuffled.tolist()):
        shown = index.classes[position] or ()
        fewest = min((seen[each] for each in shown), default=MASKS_PER_CLASS)
        if number < RANDOM_MASKS or fewest < MASKS_PER_CLASS:
            ranks.setdefault(position, fewest)
            seen.update(shown)
    return _affordable(index, sorted(ranks, key=ranks.__getitem__)[:MOST_MASKS])


def _images_to_measure(index: DatasetIndex, positions: Array) -> list[int]:
    """Return a random sample of classification images, with about as many of each class."""
    seen, ranks = Counter[tuple[int, ...] | None](), {}
    for position in np.random.default_rng(0).permutation(positions).tolist():
        seen[label := index.classes[position]] += 1
        if seen[label] <= IMAGES_PER_CLASS:
            # A class joins with eight images at a time, as the probe learns nothing from one.
            ranks[position] = (seen[label] - 1) // 8, label
    return _affordable(index, sorted(ranks, key=ranks.__getitem__)[:MOST_IMAGES])


def _affordable(index: DatasetIndex, chosen: list[int]) -> list[int]:
    pixels = index.sizes[chosen].astype(np.int64).prod(axis=1).cumsum()
    fewest = min(FEWEST_SAMPLES, int((pixels <= FEWEST_SAMPLES * LARGE_PIXELS).sum()))
    return chosen[: max(int((pixels <= MOST_PIXELS).sum()), fewest, 1)]


def _measure_images(index: DatasetIndex, chosen: list[int]) -> dict[str, float]:
    def points(position: int) -> symmetry.Points:
        image = np.asarray(index.source[position].image)
        return symmetry.points_of_image(image, index.classes[position] or (), position)

    return {"sided": symmetry.harmful_changes(list(index.map(points, chosen)), pooled=True)[0]}


def _measure_masks(
    index: DatasetIndex, chosen: list[int], counts: list[int], side: int
) -> dict[str, float]:
    """Measure the grain and the symmetry of some masks. `side` is the median shorter side."""
    source, classes = index.source, index.source.labels.num_classes

    def prepared(mask: Array | None, position: int) -> tuple[Array, tuple[slice, slice]]:
        """Return a mask's class indices, and the part that best shows its rarest class."""
        assert mask is not None
        mask = (mask > 0.5).astype(np.uint8) if source.labels.soft else mask
        rarest = min(index.classes[position] or (), key=counts.__getitem__, default=None)
        return mask, _busiest_part(mask, rarest)

    def overlaps_of(position: int) -> Array:
        mask, part = prepared(source.mask(position), position)
        if 0.5 < (mask[part] >= classes).mean() < 1:
            image = np.asarray(source.lazily(position).image[part])
            return stroke_contrasts(image, mask[part], classes)
        return downsampling_overlaps(mask[part], classes)

    overlaps, sides = list(index.map(overlaps_of, chosen)), index.sizes[chosen].min(axis=1)
    grains = np.array(list(map(grain, overlaps)))
    varied = sides.max() >= VARIED_SIZES * sides.min()
    grows = bool(varied and np.polyfit(np.log(sides), np.log(grains), 1)[0] > 0.5)
    found = np.median(grains / sides) * side if grows else grain(np.sum(overlaps, axis=0))
    found = min(round(float(found), 1), MOST_GRAIN)

    def points(position: int) -> symmetry.Points:
        sample = source.lazily(position)
        image, (mask, part) = sample.image, prepared(sample.mask, position)
        scale = (side / min(mask.shape) if grows else 1) / found
        if mask.size > LARGE_PIXELS:
            image, mask = image[part], mask[part]
        return symmetry.points_of_mask(np.asarray(image), mask, scale, classes, position)

    sided, upright = symmetry.harmful_changes(list(index.map(points, chosen)), pooled=False)
    return {"grain": found, "grows_with_size": grows, "sided": sided, "upright": upright}


def _busiest_part(mask: Array, number: int | None) -> tuple[slice, slice]:
    """Return the tile of a large mask with the most edges of class `number`, or of any class."""
    side = MAX_MEASURED_SIDE
    rows, columns = ([slice(at, at + side) for at in range(0, n, side)] for n in mask.shape)

    def edges(part: tuple[slice, slice]) -> int:
        values = mask[part] if number is None else mask[part] == number
        return int(np.count_nonzero(np.diff(values)))

    parts = list(itertools.product(rows, columns))
    return max(parts, key=edges) if len(parts) > 1 else parts[0]


def stroke_contrasts(image: Array, mask: Array, classes: int) -> Array:
    """Return each class's (kept, whole) contrast after the image is blurred by each factor.

    A contrast is the difference of the strokes' mean colour from the image's. Blurring washes it
    out once it reaches past the objects, so it shows their size, which the strokes' shapes do not.
    """
    image = np.nan_to_num(image.reshape(*mask.shape, -1).astype(np.float32))
    image -= image.mean((0, 1), np.float64)
    labelled, contrasts = np.nonzero(mask < classes), np.zeros((classes, len(FACTORS), 2))
    blurred = (cv2.blur(image, (side, side)).reshape(image.shape) for side in (1, *FACTORS))
    colours, variance = np.stack([each[labelled] for each in blurred]), image.var() or 1
    for number in np.unique(mask[labelled]):
        drawn = mask[labelled] == number
        sharp, *others = colours[:, drawn].mean(axis=1)
        contrasts[number] = [(other @ sharp, sharp @ sharp) for other in others]
        contrasts[number] *= drawn.sum() / variance
    return contrasts


def downsampling_overlaps(mask: Array, classes: int) -> Array:
    """Return each class's (intersection, union) with itself after shrinking by each factor."""
    (height, width), overlaps = mask.shape, np.zeros((classes, len(FACTORS), 2))
    for number in np.flatnonzero(np.bincount(mask.ravel())[:classes]).tolist():
        original = mask == number
        levels, area = original.view(np.uint8) * 255, np.count_nonzero(original)
        for column, factor in enumerate(FACTORS):
            small = math.ceil(width / factor), math.ceil(height / factor)
            shrunk = cv2.resize(levels, small, interpolation=cv2.INTER_AREA)
            restored = cv2.resize(shrunk, (width, height)) > 127
            both = np.count_nonzero(original & restored)
            overlaps[number, column] = both, area + np.count_nonzero(restored) - both
    return overlaps


def grain(overlaps: Array) -> float:
    """Interpolate the factor at which the mIoU, or the strokes' contrast, falls to `KEPT_IOU`."""
    intersections, unions = overlaps[overlaps[:, 0, 1] > 0].T
    scores = (intersections / unions).mean(axis=1).tolist() if unions.size else []
    curve = [(1, 1.0), *zip(FACTORS, scores, strict=False)]
    for (finer, above), (coarser, below) in itertools.pairwise(curve):
        if below < KEPT_IOU:
            return round(finer + (above - KEPT_IOU) / (above - below) * (coarser - finer), 1)
    return FACTORS[-1]
