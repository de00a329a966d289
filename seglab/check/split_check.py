"""Checks each sample of a split, and keeps only the totals and the faults."""

import math
import threading
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field

import cv2
import numpy as np

from seglab.check.blended_masks import blending_fault
from seglab.check.value_counts import Value, ValueCounts, count_values, meanings
from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array, Box, Sample, Size, classes_of
from seglab.datasets.cityscapes import (
    CITYSCAPES,
    CITYSCAPES_20,
    TRAIN_IDS_FIX,
    look_like_train_ids,
)
from seglab.labels import NO_DATA, Colour, LabelScheme
from seglab.sources.images import is_prediction
from seglab.sources.raster import Raster, strips
from seglab.sources.source import Source, Stored

MOST_PIXELS_IN_PARALLEL = 2**25
ONE_AT_A_TIME = threading.Lock()
PREDICTED_FIX = (
    "A score on these masks shows agreement with that model, not with the truth. "
    "Correct them, or keep them out of val and test."
)


@dataclass
class SampleCheck:
    """One sample's faults and figures. Whatever could not be read is left empty."""

    index: int
    faults: list[Fault] = field(default_factory=list)
    damage: Fault | None = None
    predicted: list[Fault] = field(default_factory=list)
    """The mask, if it is one of seglab's own predictions."""
    values: dict[Value, int] = field(default_factory=dict)
    palette: dict[tuple[Colour, int], str] = field(default_factory=dict)
    """Each colour that a palette mask shows, with its index, and the mask's name."""
    size: Size | None = None
    moments: Array | None = None
    """The mean and the mean square of each channel, extras last. Images are scaled to 0..1."""
    measured: int = 0
    """The pixels that have data, which the moments are of."""


def check_sample(source: Source, index: int) -> SampleCheck:
    """Read a sample in full. A broken image does not hide what is wrong with its mask."""
    check = SampleCheck(index)
    try:
        stored = source.stored(index)
    except DataError as error:
        check.faults += faults_of(error, source.id(index))
        return check
    is_large = math.prod(stored.image.stored_size() or (0, 0)) > MOST_PIXELS_IN_PARALLEL
    with ONE_AT_A_TIME if is_large else nullcontext():
        _check_stored(check, source, stored._replace(lazily=True))
    return check


def _check_stored(check: SampleCheck, source: Source, stored: Stored) -> None:
    mask = nodata_mask = None
    try:
        sample = source.reading.sample(source.id(check.index), stored)
        _measure(check, sample)
    except DataError as error:
        check.faults += faults_of(error, stored.image.name)
    else:
        mask, nodata_mask = sample.mask, sample.nodata_mask
        del sample  # A large image is not held while its mask is counted.
    if stored.label is not None:
        check.values = dict.fromkeys(classes_of(stored.label), 1)
    _check_mask(check, source, stored, mask, nodata_mask)


def check_mask(source: Source, index: int) -> SampleCheck:
    """Read only a sample's mask, which takes a fraction of the time."""
    check = SampleCheck(index)
    try:
        _check_mask(check, source, source.stored(index), None)
    except DataError as error:
        check.faults += faults_of(error, source.id(index))
    return check


def faults_of(error: DataError, file: str) -> tuple[Fault, ...]:
    """The faults behind an error, or else its message as one."""
    return error.faults or (Fault("cannot be used", file, str(error), ""),)


def _check_mask(
    check: SampleCheck,
    source: Source,
    stored: Stored,
    mask: Array | None,
    nodata_mask: Array | None = None,
) -> None:
    if stored.mask is None:
        return
    labels = source.labels
    try:
        if mask is None:
            mask = source.reading.decoder.mask(stored.mask, labels)
        if is_prediction(stored.mask.data, mask):
            detail = "is as `seglab predict` wrote it"
            check.predicted = [
                Fault("mask is a prediction", stored.mask.name, detail, PREDICTED_FIX)
            ]
        if not labels.soft:
            check.values = _values_outside(nodata_mask, mask)
        if not labels.soft and mask.ndim == 2:
            shown = _shown_colours(source.reading.decoder.palette(stored.mask), check.values)
            check.palette = dict.fromkeys(shown, stored.mask.name)
        if not labels.soft and not _takes_any_grey(labels):
            check.damage = blending_fault(stored.mask, mask, len(check.values))
        if labels.num_classes:
            encoded = labels.encode(mask, stored.mask.name, nodata_mask)
            if labels.soft:
                encoded = encoded if nodata_mask is None else encoded[~nodata_mask]
                opaque = round(float(encoded.sum(dtype=np.float64)))
                pixels = (encoded.size - opaque, opaque)
                check.values = {number: n for number, n in enumerate(pixels) if n}
            check.faults += _train_id_faults(check.values, labels, stored.mask.name)
    except DataError as error:
        check.faults += [f for f in faults_of(error, stored.mask.name) if f not in check.faults]


def _values_outside(nodata_mask: Array | None, mask: Array) -> dict[Value, int]:
    if nodata_mask is None:
        return count_values(mask)
    values = {} if nodata_mask.all() else count_values(mask[~nodata_mask][None])
    if mask.ndim == 2:
        values[NO_DATA] = values.get(NO_DATA, 0) + int(np.count_nonzero(nodata_mask))
    return values


def _shown_colours(palette: Array | None, used: dict[Value, int]) -> list[tuple[Colour, int]]:
    """A colour that a palette repeats is filler, and says nothing of a class."""
    colours = [] if palette is None else [(r, g, b) for r, g, b in palette.tolist()]
    return [
        (c, index) for index, c in enumerate(colours) if index in used and colours.count(c) == 1
    ]


def _takes_any_grey(labels: LabelScheme) -> bool:
    """A threshold reads blurred borders rightly."""
    return labels.num_classes == 2 and len(labels.stored_values) == 256


def _train_id_faults(values: dict[Value, int], labels: LabelScheme, file: str) -> list[Fault]:
    if labels.name not in (CITYSCAPES.name, CITYSCAPES_20.name) or not look_like_train_ids(values):
        return []
    detail = "holds only 0..18 and is mostly void: train ids"
    return [Fault("train ids", file, detail, TRAIN_IDS_FIX)]


def _measure(check: SampleCheck, sample: Sample) -> None:
    white = np.iinfo(sample.image.dtype).max
    layers = [(sample.image, white), *((values, 1) for values in sample.extras.values())]
    sums, measured = [], 0
    for box in (
        strips(sample.size) if isinstance(sample.image, Raster) else [Box(0, 0, *sample.size)]
    ):
        real = (
            None if sample.nodata_mask is None else (~sample.nodata_mask[box.slices]).view(np.uint8)
        )
        count = math.prod(box.size) if real is None else int(np.count_nonzero(real))
        parts = [_mean_and_deviation(np.asarray(v[box.slices]), real) / unit for v, unit in layers]
        mean, deviation = np.hstack(parts)
        sums.append(count * np.stack([mean, mean**2 + deviation**2]))
        measured += count
    check.size, check.measured = sample.size, measured
    check.moments = np.sum(sums, axis=0) / max(measured, 1)


def _mean_and_deviation(values: Array, real: Array | None) -> Array:
    # OpenCV takes four channels at a time.
    parts = [values[..., first : first + 4] for first in range(0, values.shape[2], 4)]
    return np.hstack([np.reshape(cv2.meanStdDev(part, mask=real), (2, -1)) for part in parts])


@dataclass
class SplitCheck:
    """What the samples of one split add up to."""

    source: Source
    samples_read: int = 0
    faults: list[Fault] = field(default_factory=list)
    damaged: list[Fault] = field(default_factory=list)
    predicted: list[Fault] = field(default_factory=list)
    suspects: dict[str, int] = field(default_factory=dict)
    """The sample that each faulty file belongs to."""
    mask_values: ValueCounts = field(default_factory=ValueCounts)
    undamaged: ValueCounts = field(default_factory=ValueCounts)
    palette: dict[tuple[Colour, int], str] = field(default_factory=dict)
    """Each colour and index that palette masks pair, with a mask that does."""
    samples_by_class: Counter[int] = field(default_factory=Counter)
    unlabelled: list[int] = field(default_factory=list)
    """Samples whose every pixel is ignored."""
    sizes: Counter[Size] = field(default_factory=Counter)
    readable: list[int] = field(default_factory=list)
    moments: Array | float = 0.0
    """The samples' moments, each multiplied by its pixel count."""
    measured: int = 0

    def __post_init__(self) -> None:
        self._meanings: dict[Value, int] = meanings(self.source.labels)

    @property
    def has_unknown_labels(self) -> bool:
        """Whether any mask holds a value that the scheme lacks."""
        return not self.mask_values.pixels.keys() <= self._meanings.keys()

    def add(self, result: SampleCheck) -> None:
        """Take in one more sample."""
        damage = [result.damage] if result.damage else []
        self.samples_read += 1
        self.faults += result.faults
        self.damaged += damage
        self.predicted += result.predicted
        self.suspects.update({fault.file: result.index for fault in result.faults + damage})
        self.mask_values.add(result.values)
        self.palette |= result.palette
        if not damage:
            self.undamaged.add(result.values)
        classes = {self._meanings.get(value) for value in result.values}
        self.samples_by_class.update(number for number in classes if number is not None)
        if classes == {self.source.labels.ignore_label} and self.source.labels.num_classes:
            self.unlabelled.append(result.index)
        if result.size and result.moments is not None:
            self.sizes[result.size] += 1
            self.readable.append(result.index)
            self.moments = self.moments + result.moments * result.measured
            self.measured += result.measured
