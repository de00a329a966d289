"""Queries on the dataset index about pixel values: their types, ranges, means and deviations."""

import math
from dataclasses import dataclass

import numpy as np

from seglab.core.sample import Array, Box
from seglab.index.dataset_index import DatasetIndex
from seglab.index.labels import LabelStatistics
from seglab.index.records import LEVELS
from seglab.io.pixels import Range, ScaleOffset

TAIL, HEADROOM = 0.001, 0.5
"""A pixel range may pass the quantiles `TAIL` and `1 - TAIL` by this share of their distance."""
ACROSS_IMAGES = (0.1, 0.5, 0.9)
"""The quantiles over all images that are taken of a class's low, median and high pixel value."""


@dataclass(frozen=True)
class PixelTypes:
    """The dtypes and channel counts that occur in a split's images, each with an example file."""

    types: dict[str, str]
    bands: dict[int, str]
    """Maps each number of channels, not counting alpha, to a file that has that many."""
    nodata: float | None
    """The value that marks nodata, if all the files agree on one."""
    files: int
    """The number of files that make up one image."""
    scale_offset: ScaleOffset | None
    """The scale and offset of each band, in the first file that declares any."""


def pixel_types(index: DatasetIndex) -> PixelTypes:
    """Summarise the dtypes, channels and nodata value of a split's readable, non-zero images."""
    samples = index.raw_records.samples
    usable = np.flatnonzero(samples["bands"])

    def examples(column: str) -> dict:
        values, firsts = np.unique(samples[column][usable], return_index=True)
        names = (index.source.stored(at).image.name for at in usable[firsts].tolist())
        return dict(zip(values.tolist(), names, strict=True))

    declared = np.unique(samples["declared_nodata"][usable]).tolist()
    marks = {None if math.isnan(value) else value for value in declared}
    if likely := set(samples["likely_nodata"][usable].astype(float).tolist()) - {0}:
        marks = (marks - {None}) | likely
    units = None
    for first in np.flatnonzero(samples["scale_offset"])[:1].tolist():
        corner = index.source.stored(first).image.cut(Box(0, 0, 1, 1))
        units = index.source.reading.decoder.shown(corner).scale_offset
    return PixelTypes(
        types={name.decode(): file for name, file in examples("type").items()},
        bands=examples("bands"),
        nodata=marks.pop() if len(marks) == 1 else None,
        files=int(samples["files"].max(initial=1)),
        scale_offset=units,
    )


def pixel_ranges(index: DatasetIndex, positions: Array | None = None) -> tuple[Range, ...] | None:
    """Return each channel's `robust_range` over the images of more than 8 bits, if any."""
    split, channels = LabelStatistics(index, positions), index.source.reading.channels
    rows = split.rows(index.records.quantiles)["numbers"]
    by_channel = rows.reshape(-1, channels, len(LEVELS)).swapaxes(0, 1)
    labelled = np.hstack([np.empty((channels, 0)), *class_spans(split).values()])
    return tuple(map(robust_range, by_channel, labelled)) if len(rows) else None


def class_spans(split: LabelStatistics) -> dict[int, Array]:
    """Map each class to its (C, 3) low, median and high values in images of more than 8 bits."""
    rows = split.rows(split.index.records.spans).reshape(-1, split.index.source.reading.channels)
    classes, spans = split.index.classes_of_keys(rows["key"][:, 0]), {}
    for number in np.intersect1d(classes, np.arange(split.labels.num_classes)).tolist():
        quantiles = np.quantile(rows["numbers"][classes == number], ACROSS_IMAGES, axis=0)
        spans[number] = quantiles.diagonal(axis1=0, axis2=2)
    return spans


def outside_range(split: LabelStatistics) -> list[int]:
    """Return the positions of the images that the pixel range clips to one flat colour."""
    reading = split.index.source.reading
    if reading.decoder.pixel_range is None:
        return []
    low, high = np.reshape(reading.decoder.pixel_range, (-1, 2)).T
    rows = split.rows(split.index.records.quantiles).reshape(-1, reading.channels)
    is_outside = (rows["numbers"][..., -1] < low) | (rows["numbers"][..., 0] > high)
    return rows["sample"][is_outside.all(axis=1), 0].tolist()


def robust_range(quantiles: Array, labelled: Array | tuple[()] = ()) -> Range:
    """Return the (minimum, maximum) of one channel over many images, with outliers cut off.

    `HEADROOM` keeps small bright objects but drops hot pixels. `quantiles` has a row for each
    image, and all images weigh the same. The range always covers the classes' values, `labelled`.
    """
    values = quantiles.astype(np.float64).ravel()
    order = values.argsort()
    shares = np.diff([0, *(LEVELS[1:] + LEVELS[:-1]) / 2, 1]) / len(quantiles)
    weights = np.tile(shares, len(quantiles))[order]
    low, high = np.interp([TAIL, 1 - TAIL], weights.cumsum() - weights / 2, values[order])
    low, high = np.min(labelled, initial=low), np.max(labelled, initial=high)
    least, most = min(values.min(), low), max(values.max(), high)
    if margin := HEADROOM * (high - low):
        least, most = max(least, low - margin), min(most, high + margin)
    least, most = float(f"{least:.7g}"), float(f"{most:.7g}")
    return least, most if most > least else least + max(abs(least), 1.0)


def channel_moments(index: DatasetIndex, positions: Array) -> tuple[list[float], list[float]]:
    """Return the mean and the standard deviation of each input channel over the given samples.

    Image channels are scaled to 0..1. Extra inputs, such as depth, come last and are not scaled.
    """
    reading = index.source.reading
    is_scaled = reading.decoder.pixel_range is not None
    # Scaling to the pixel range clips values, so the scaled images must be measured separately.
    records = index.scan(reading) if is_scaled else index.records
    is_unsigned = np.isin(records.samples["type"], (b"uint8", b"uint16"))
    usable = ~records.samples["failed"] & (is_unsigned | is_scaled)
    samples = records.samples.take(np.sort(positions[usable[positions]]))
    if not (weights := samples["valid_pixels"]).any():
        return [], []
    rows = records.moments[np.isin(records.moments["sample"], samples["sample"])]
    moments = rows["numbers"].reshape(len(samples), -1, 2)
    white = np.where((samples["type"] == b"uint8") & (not is_scaled), 255.0, 65535.0)
    moments[:, : reading.channels] /= white[:, None, None] ** [1, 2]
    mean, square = np.average(moments, 0, weights).T
    return mean.round(6).tolist(), np.sqrt((square - mean**2).clip(0)).round(6).tolist()
