"""Queries of the dataset index about images, from which the automatic settings are chosen."""

from __future__ import annotations

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from seglab.core.errors import DataError
from seglab.core.parallel import parallel_map
from seglab.core.sample import Array
from seglab.index.dataset_index import DatasetIndex
from seglab.index.labels import LabelStatistics
from seglab.index.records import LEVELS
from seglab.io.cache_keys import digest_of
from seglab.io.pixels import Range

TAIL = 0.001
HEADROOM = 0.5
"""How far a pixel range may reach beyond the tails, as a share of the distance between them."""

MIN_COLOUR = 2 / 255
MIN_EXAMPLES = 6
ONE_SIDE, ONE_END = 0.92, 0.8
"""The share of a class that must lie in one half. Road traffic alone puts 80% on one side."""
IMAGES_COMPARED = 12
"""In larger groups of one label, even a faint asymmetry such as uneven lighting would stand out."""

KEPT_IOU = 0.97
FACTORS = (2, 4, 8, 16, 32)
# The grain is measured on random masks, plus a few for each class that those rarely show.
RANDOM_MASKS, MASKS_PER_CLASS, MAX_MASKS, MAX_MASK_PIXELS = 24, 3, 96, 64_000_000
MAX_MEASURED_SIDE = 2048


@dataclass(frozen=True)
class PixelTypes:
    """The pixel types and numbers of bands in a split, each with a file that has it."""

    types: dict[str, str]
    bands: dict[int, str]
    """Without alpha."""
    nodata: float | None
    """The value that marks nodata, if all the files agree on one."""
    files: int
    """The number of files that make up one image."""


def pixel_types(index: DatasetIndex) -> PixelTypes:
    """How the images are stored. Unreadable images and all-zero tiles are left out."""
    samples = index.scanned.samples
    telling = np.flatnonzero(samples["bands"])

    def examples(column: str) -> dict:
        values, firsts = np.unique(samples[column][telling], return_index=True)
        names = (index.source.stored(at).image.name for at in telling[firsts].tolist())
        return dict(zip(values.tolist(), names, strict=True))

    declared = np.unique(samples["declared_nodata"][telling]).tolist()
    marks = {None if math.isnan(value) else value for value in declared}
    if likely := set(samples["likely_nodata"][telling].astype(float).tolist()) - {0}:
        marks = (marks - {None}) | likely
    return PixelTypes(
        types={name.decode(): file for name, file in examples("type").items()},
        bands=examples("bands"),
        nodata=marks.pop() if len(marks) == 1 else None,
        files=int(samples["files"].max(initial=1)),
    )


def pixel_ranges(
    index: DatasetIndex, positions: Array | None = None, only: str | None = None
) -> tuple[Range, ...] | None:
    """A `robust_range` for each channel of the images of more than 8 bits, or of type `only`."""
    records = index.records.select(positions)
    rows = records.tables["quantiles"]["at_levels"]
    if only is not None:
        rows = rows[records.samples["type"][records.owners("quantiles")] == only.encode()]
    by_channel = rows.reshape(-1, index.source.reading.channels, len(LEVELS)).swapaxes(0, 1)
    return tuple(map(robust_range, by_channel)) if len(rows) else None


def robust_range(quantiles: Array) -> Range:
    """The range from the least value to the greatest, cut off at a margin beyond the tails.

    The margin keeps small bright objects and drops hot pixels. `quantiles` has a row of values at
    `LEVELS` for each image, and all images have the same weight.
    """
    values = quantiles.astype(np.float64).ravel()
    order = values.argsort()
    shares = np.diff([0, *(LEVELS[1:] + LEVELS[:-1]) / 2, 1]) / len(quantiles)
    weights = np.tile(shares, len(quantiles))[order]
    low, high = np.interp([TAIL, 1 - TAIL], weights.cumsum() - weights / 2, values[order])
    least, most = values.min(), values.max()
    if margin := HEADROOM * (high - low):
        least, most = max(least, low - margin), min(most, high + margin)
    least, most = float(f"{least:.7g}"), float(f"{most:.7g}")
    return least, most if most > least else least + max(abs(least), 1.0)


def channel_moments(index: DatasetIndex, positions: Array) -> tuple[list[float], list[float]]:
    """The mean and standard deviation of each channel: the image's from 0 to 1, then any maps'."""
    records, reading = index.scaled_records(), index.source.reading
    is_unsigned = np.isin(records.samples["type"], (b"uint8", b"uint16"))
    is_scaled = reading.decoder.pixel_range is not None
    usable = ~records.samples["failed"] & (is_unsigned | is_scaled)
    records = records.select(positions[usable[positions]])
    if not (weights := records.samples["valid_pixels"]).any():
        return [], []
    moments = records.tables["moments"].view("<f8").reshape(len(weights), -1, 2).copy()
    white = np.where((records.samples["type"] == b"uint8") & (not is_scaled), 255.0, 65535.0)
    moments[:, : reading.channels] /= white[:, None, None] ** [1, 2]
    mean, square = np.average(moments, 0, weights).T
    return mean.round(6).tolist(), np.sqrt((square - mean**2).clip(0)).round(6).tolist()


@dataclass(frozen=True, kw_only=True)
class DatasetStatistics:
    """What the automatic settings are chosen from. The values are plain, so JSON can hold them."""

    images: int
    size: Sequence[int]
    """The median height and width."""
    channels: int
    colour: bool
    """The images have three channels that differ, as photographs do."""
    images_by_class: Sequence[int]
    """How many images show each class. Empty for matting."""
    classes: int
    grain: float = 1.0
    """The factor by which the masks can be downsampled without losing their shapes."""
    sided: bool = False
    """Left differs from right, so a horizontal flip would teach the model something false."""
    upright: bool = True
    """Top differs from bottom, so the images must not be rotated."""
    soft: bool = False
    """The masks hold opacities."""

    @property
    def area(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def shown(self) -> list[int]:
        """`images_by_class` for those classes that occur."""
        return [count for count in self.images_by_class if count]


def dataset_statistics(index: DatasetIndex, positions: Array | None = None) -> DatasetStatistics:
    """The statistics of the samples at `positions`, or of all. Faulty samples are only counted."""
    positions = np.arange(len(index.source)) if positions is None else positions
    if not len(sound := positions[~index.faulty[positions]]):
        raise DataError("No training sample can be read. `seglab check` says why.")
    samples, reading = index.records.samples.take(sound), index.source.reading
    labels, found = reading.labels, LabelStatistics(index, sound)
    channels = reading.channels + sum(count for _, count in reading.extras)
    tint = samples["tint"].mean() / (samples["peak"].max() or 1)
    if samples["mask_read"].any():
        sided, upright = _one_sided_classes(found)
        coarsest = _grain_of_masks(index, sound)
    else:
        sided, upright, coarsest = _has_sided_labels(index, sound), True, 1.0
    counts = found.samples_by_class
    return DatasetStatistics(
        images=len(positions),
        size=np.median(samples["size"], axis=0).astype(int).tolist(),
        channels=channels,
        colour=channels == 3 and bool(tint > MIN_COLOUR),
        images_by_class=counts if any(counts) and not labels.soft else [],
        classes=labels.num_classes,
        grain=coarsest,
        sided=sided,
        upright=upright,
        soft=labels.soft,
    )


def _one_sided_classes(found: LabelStatistics) -> tuple[bool, bool]:
    """Whether some common class keeps to the left or right, and some to the top or bottom."""
    classes, quadrants = found.class_rows["class"], found.class_rows["quadrants"]
    top_left, top_right, bottom_left, bottom_right = quadrants.T
    points = top_left + top_right + bottom_left + bottom_right
    seen = (points > 0) & (classes < found.labels.num_classes)
    masks = np.bincount(classes[seen])
    common = masks >= max(MIN_EXAMPLES, found.samples / 2)

    def largest_share(half: Array) -> float:
        shares = np.bincount(classes[seen], half[seen] / points[seen])[common] / masks[common]
        return float(np.maximum(shares, 1 - shares).max(initial=0.5))

    across, down = largest_share(top_left + bottom_left), largest_share(top_left + top_right)
    return across >= ONE_SIDE, down >= ONE_END or found.samples < MIN_EXAMPLES


def _has_sided_labels(index: DatasetIndex, positions: Array) -> bool:
    """Whether the images of a label differ from their flips in the same way, as letters do."""
    rows, members = index.records.tables["asymmetry"]["direction"], defaultdict(list)
    owners = index.records.owners("asymmetry")
    for position in np.random.default_rng(0).permutation(positions).tolist():
        members[index.classes[position]].append(position)
    groups = (
        group
        for alike in members.values()
        for group in np.array_split(alike, max(len(alike) // IMAGES_COMPARED, 1))
    )
    agreeing = []
    for group in (group for group in groups if len(group) > 1):
        own = rows[owners.searchsorted(group)].astype(np.float32)
        own /= np.linalg.norm(own, axis=1, keepdims=True) + 1e-6
        agreeing += (((own.sum(0) - own) * own).sum(1) > 0).tolist()
    return len(agreeing) >= 2 * MIN_EXAMPLES and bool(np.mean(agreeing) >= ONE_END)


def _grain_of_masks(index: DatasetIndex, positions: Array) -> float:
    """The grain of a split.

    Measuring a mask costs many times as much as decoding it, so the scan leaves it out. It is
    done here for a few masks, and cached for each of them.
    """
    source, chosen = index.source, _masks_to_measure(index, positions)
    reading = digest_of((source.labels.to_dict(), source.reading.decoder.nodata, source.options()))
    keys = {b"grain" + reading + index.hashes[at].tobytes(): at for at in chosen}
    overlaps = index.cache.get_many(list(keys))

    def measure(key: bytes) -> bytes:
        mask = _busiest_part(source.mask(keys[key]))
        mask = (mask > 0.5).astype(np.uint8) if source.labels.soft else mask
        return json.dumps(downsampling_overlaps(mask, source.labels.num_classes)).encode()

    missing = [key for key in keys if key not in overlaps]
    threads = 1 if index.sizes[chosen].prod(axis=1).max() > MAX_MASK_PIXELS // 2 else None
    fresh = dict(zip(missing, parallel_map(measure, missing, threads), strict=True))
    index.cache.put_many(fresh)
    return grain([row for value in (overlaps | fresh).values() for row in json.loads(value)])


def _masks_to_measure(index: DatasetIndex, positions: Array) -> list[int]:
    chosen, seen = list[int](), Counter[int]()
    for position in np.random.default_rng(0).permutation(positions).tolist():
        shown = index.classes[position] or ()
        if len(chosen) < RANDOM_MASKS or any(seen[n] < MASKS_PER_CLASS for n in shown):
            chosen.append(position)
            seen.update(shown)
        if len(chosen) == MAX_MASKS:
            break
    affordable = index.sizes[chosen].prod(axis=1).cumsum() <= MAX_MASK_PIXELS
    return chosen[: max(int(affordable.sum()), 1)]


def _busiest_part(mask: Array) -> Array:
    """Of a large mask, the square with the most edges. A small mask is returned whole."""
    side = MAX_MEASURED_SIDE
    rows, columns = ([slice(at, at + side) for at in range(0, n, side)] for n in mask.shape)
    parts = (mask[part] for part in itertools.product(rows, columns))
    return max(parts, key=lambda part: np.count_nonzero(np.diff(part[::16])))


def downsampling_overlaps(mask: Array, classes: int) -> list[list[int]]:
    """How well each class of a mask survives downsampling and upsampling by each of `FACTORS`.

    A row holds a class, the factor, and the intersection and the union with the original.
    """
    (height, width), rows = mask.shape, []
    for number in np.flatnonzero(np.bincount(mask.ravel())[:classes]).tolist():
        original = mask == number
        levels, area = original.view(np.uint8) * 255, int(np.count_nonzero(original))
        for factor in FACTORS:
            small = math.ceil(width / factor), math.ceil(height / factor)
            shrunk = cv2.resize(levels, small, interpolation=cv2.INTER_AREA)
            restored = cv2.resize(shrunk, (width, height)) > 127
            both = int(np.count_nonzero(original & restored))
            rows.append([number, factor, both, area + int(np.count_nonzero(restored)) - both])
    return rows


def grain(overlaps: Sequence[Sequence[int]]) -> float:
    """The factor at which the mIoU of some `downsampling_overlaps` falls to `KEPT_IOU`."""
    rows, finer, kept_finer = np.array(overlaps, np.int64).reshape(-1, 4), 1, 1.0
    for factor in FACTORS:
        classes, _, intersections, unions = rows[rows[:, 1] == factor].T
        both, mask_union = np.bincount(classes, intersections), np.bincount(classes, unions)
        kept = (
            float(np.mean(both[mask_union > 0] / mask_union[mask_union > 0]))
            if mask_union.any()
            else 1.0
        )
        if kept < KEPT_IOU:
            share = (kept_finer - KEPT_IOU) / (kept_finer - kept)
            return round(finer + share * (factor - finer), 1)
        finer, kept_finer = factor, kept
    return finer
