"""What a split's images are made of: their type, their bands and the range of their values."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from seglab.core.errors import DataError
from seglab.core.sample import Array, Box
from seglab.io import codecs
from seglab.io.pixels import HUGE, Pixels, Range, type_of
from seglab.sources.decoder import Decoder
from seglab.sources.images import Blob
from seglab.sources.source import Source

FILES_FOR_KIND, FILES_FOR_RANGE = 32, 128
PIXELS_SAMPLED, VALUES_SAMPLED = 2**20, 2**24
PATCHES_A_SIDE, PATCH = 6, 128
USUAL_MARKS = (-9999, -32767, -32768)
TAIL = 0.001
HEADROOM = 0.5
"""Of the span between the tails. Small bright objects are kept apart, and hot pixels cut off."""


@dataclass(frozen=True)
class Kinds:
    """Each type and count of bands that was met, with a file that has it."""

    types: dict[str, str]
    bands: dict[int, str]
    """Without alpha. JPEGs and 8-bit PNGs are not opened, and count as three."""
    nodata: float | None
    """The value that the files mark no data with, if they agree."""
    files: int
    """How many make one image."""


def find_kinds(source: Source) -> Kinds:
    """Look at a few images from all over a split."""
    types: dict[str, str] = {}
    bands: dict[int, str] = {}
    undeclared: set[float] = set()
    marks, files = set(), 1
    for blob in _spread(source, FILES_FOR_KIND):
        kind, count, mark, files = "uint8", 3, None, 1 + len(blob.further)
        if blob.further or not codecs.is_plain_photo(blob.data):
            try:
                patches = list(_patches(source.reading.decoder, blob))
            except DataError:
                continue  # Reported by whatever reads the sample for its own sake.
            kind, mark = type_of(patches[0].values), patches[0].nodata
            count = max(each.values.shape[2] - each.ends_in_alpha for each in patches)
            if not any(each.values.any() for each in patches):
                continue  # An empty tile cannot tell alpha from a band.
        types.setdefault(kind, blob.name)
        bands.setdefault(count, blob.name)
        if mark is None and kind in ("int16", "int32", "float32"):
            undeclared.update(*(_usual_marks_in(each.values) for each in patches))
        marks.add(mark if mark is not None and abs(mark) < HUGE else None)
    if undeclared:
        marks = (marks - {None}) | undeclared
    return Kinds(types, bands, marks.pop() if len(marks) == 1 else None, files)


def find_ranges(source: Source, only: str | None = None) -> tuple[Range, ...] | None:
    """For each channel, a range that outliers and gaps do not widen. `only` is a pixel type."""
    decoder, channels = source.reading.decoder, source.reading.channels
    total = min(PIXELS_SAMPLED, VALUES_SAMPLED // channels)
    share, random = total // min(len(source), FILES_FOR_RANGE), np.random.default_rng(0)
    rows = [np.empty((0, channels), np.float32)]
    for blob in _spread(source, FILES_FOR_RANGE):
        with suppress(DataError):
            patches = [p for p in _patches(decoder, blob) if only in (None, type_of(p.values))]
            for patch in patches:
                values, nodata_mask = decoder.channels_of(patch, channels, blob.name)
                real = values.reshape(-1, channels) if nodata_mask is None else values[~nodata_mask]
                if len(real) > (count := math.ceil(share / len(patches))):
                    real = real[random.integers(len(real), size=count)]
                rows.append(real.astype(np.float32))
    sampled = np.concatenate(rows)
    return tuple(map(robust_range, sampled.T)) if len(sampled) else None


def robust_range(values: Array) -> Range:
    """From the least value to the greatest, but no further than a margin beyond the tails."""
    least, low, high, most = np.quantile(values.astype(np.float64), [0, TAIL, 1 - TAIL, 1])
    if margin := HEADROOM * (high - low):
        least, most = max(least, low - margin), min(most, high + margin)
    least, most = float(f"{least:.7g}"), float(f"{most:.7g}")
    return least, most if most > least else least + max(abs(least), 1.0)


def _usual_marks_in(values: Array) -> set[float]:
    """A customary mark of no data, if it is the least value and no other comes near it."""
    real = values[values > -HUGE]
    if not real.size or (least := float(real.min())) not in USUAL_MARKS:
        return set()
    return set() if ((real > least) & (real < least / 2)).any() else {least}


def _spread(source: Source, count: int) -> Iterator[Blob]:
    chosen = np.random.default_rng(0).choice(len(source), min(count, len(source)), replace=False)
    for index in chosen.tolist():
        with suppress(DataError):
            yield source.stored(index).image


def _patches(decoder: Decoder, blob: Blob) -> Iterator[Pixels]:
    """The whole image, or a grid of windows on a large raster."""
    if (size := blob.large_size()) is None:
        yield decoder.shown(blob)
        return
    height, width = (min(side, PATCH) for side in size)
    for top in np.linspace(0, size[0] - height, PATCHES_A_SIDE, dtype=int).tolist():
        for left in np.linspace(0, size[1] - width, PATCHES_A_SIDE, dtype=int).tolist():
            yield decoder.shown(blob.cut(Box(top, left, height, width)))
