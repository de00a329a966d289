"""Finds the input images that are worth labelling, and the images that are labelled already."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import numpy as np

from seglab.core.formatting import counted
from seglab.core.sample import Array
from seglab.datasets.folder import Pairs
from seglab.drawing import shrink
from seglab.index.dataset_index import DatasetIndex
from seglab.index.pixels import pixel_ranges
from seglab.io.cache import Cache
from seglab.io.cache_keys import digest_of
from seglab.sources.base import DataSet
from seglab.sources.source import NO_CLASSES, Source, Stored, Subset
from seglab.splits.grouping import Relations, altered_copies, components, pairs_sharing
from seglab.splits.record import DataRecord, Role
from seglab.splits.splits import Splits

log = logging.getLogger(__name__)

THUMBNAIL_SIDE = 336
MOST_LABELLED = 1000
"""Suggestions are compared with at most this many labelled images, since each must be encoded."""


class Inputs(Source):
    """Unlabelled image files by name, which are read as `predict` reads them."""

    def __init__(self, dataset: DataSet, files: dict[str, Path]) -> None:
        super().__init__(dataset.reading(NO_CLASSES))
        self._dataset, self._names, self._paths = dataset, list(files), list(files.values())

    def __len__(self) -> int:
        return len(self._paths)

    def id(self, index: int) -> str:
        return self._names[index]

    def files(self, index: int) -> tuple[Path, ...]:
        return (self._paths[index],)

    def stored(self, index: int) -> Stored:
        return self._dataset.stored_input(self._paths[index])

    def digest(self) -> str:
        return digest_of(self._names).hex()


class IndexedImage(NamedTuple):
    """The image at `position` in the input files, or in a split of the run's dataset."""

    dataset_index: DatasetIndex
    position: int

    def thumbnail(self) -> Array:
        """Decode the image to small 8-bit RGB. Of a multi-band image, the first three are used."""
        index, position = self
        decoder, blob = index.source.reading.decoder, index.source.stored(position).image
        if index.records.samples["type"][position] == b"uint8" and decoder.pixel_type is None:
            decoder = replace(decoder, pixel_range=None)  # That range is the deeper images'.
        image = decoder.decode(blob, index.source.reading.channels, lazily=True).levels
        step = max(image.shape[:2]) // (4 * THUMBNAIL_SIDE) + 1
        bands = np.asarray(image[::step, ::step])[..., [0, 1, 2] if image.shape[2] > 2 else [0] * 3]
        return (shrink(bands, THUMBNAIL_SIDE) >> 8 * (image.itemsize - 1)).astype(np.uint8)


def measured_dataset(files: dict[str, Path], cache: Cache) -> DataSet:
    """Return options for reading `files` with no checkpoint: their usual channels and range."""

    def index_of(dataset: DataSet) -> DatasetIndex:
        return Splits(dataset).index(Inputs(dataset, files))

    dataset = Pairs(disk_cache=cache, nodata="auto", transparent="auto")
    channels = index_of(dataset).raw_records.samples["channels"]
    dataset = replace(dataset, channels=mode(channels[channels > 0].tolist() or [3]))
    return replace(dataset, pixel_range=pixel_ranges(index_of(dataset)))


def find_candidates(
    splits: Splits, inputs: Inputs, records: Sequence[DataRecord]
) -> tuple[list[IndexedImage], list[IndexedImage]]:
    """Return the labelled images, and the inputs that may be suggested.

    An image is labelled if a run in `records` trained or validated on it. It is looked for in the
    inputs and in `splits`. One image stands for each set of near duplicates: the largest.
    """
    sources: list[Source] = [inputs]
    for split in splits.listed() if records and splits.dataset.root else ():
        sources.append(Subset(split, np.flatnonzero(_is_labelled(splits.rows(split), records))))
    parts = [Relations(source, splits.index(source)) for source in sources]
    images = [IndexedImage(part.index, at) for part in parts for at in part.positions.tolist()]
    pixels = np.concatenate([part.hashes["pixels"] for part in parts])
    altered = altered_copies(parts) if splits.options.group != "none" else []
    groups = components(len(images), pairs_sharing(pixels.tolist()), altered)

    is_labelled = np.ones(len(images), bool)
    is_labelled[: len(inputs)] = _is_labelled(splits.rows(inputs), records)
    is_known = np.isin(groups, groups[is_labelled])
    # Sorting by content makes the suggestions independent of the files' names.
    areas = np.concatenate([part.index.sizes[part.positions].prod(axis=1) for part in parts])
    order = np.lexsort((pixels, -areas))
    distinct = order[np.sort(np.unique(groups[order], return_index=True)[1])]
    labelled, new = distinct[is_known[distinct]], distinct[~is_known[distinct]]
    new = new[~parts[0].hashes["blank"][new]]
    if count := len(inputs) - len(new):
        log.info("Left out as labelled already, duplicate or blank: %s.", counted(count, "image"))
    labelled = labelled[:: len(labelled) // MOST_LABELLED + 1]
    return [images[n] for n in labelled], [images[n] for n in new]


def _is_labelled(rows: Array, records: Sequence[DataRecord]) -> Array:
    """For each row of hashes, whether a run in `records` trained or validated on that image."""
    found = np.zeros(len(rows), bool)
    for record in records:
        # `roles` matches a val image only once. As a trained image, all its copies match too.
        used = replace(record, inherited=np.concatenate([record.inherited, record.val]))
        found |= np.isin(used.roles(rows)[0], (Role.TRAINED, Role.HELD_OUT))
    return found
