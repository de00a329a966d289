"""Files that seglab can put in place itself: synthetic data, and the local copy of real data."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

from seglab.core.errors import ConfigError, DataError
from seglab.core.sample import Array, Box, Sample
from seglab.data import worker_cache
from seglab.data.cache import CachedMasks, CachedSamples
from seglab.data.coverage import Coverage
from seglab.data.options import LoaderOptions
from seglab.sources.base import DataSet
from seglab.sources.source import Source
from seglab.transforms.pipeline import Key

SECONDS_BEFORE_RETRIES = (0.0, 0.1, 0.5)


def in_place(dataset: DataSet, options: LoaderOptions) -> DataSet:
    """The data set to read from, with its files generated or copied first where that is needed."""
    folder = dataset.folder()
    if not options.use_worker_cache:
        return dataset
    if folder == Path() and dataset.root is None:
        raise ConfigError("loader.use_worker_cache copies dataset.root, which is not set.")
    root = options.worker_cache_root or worker_cache.default_root()
    copy = worker_cache.local_copy(
        folder, root, fullest=options.worker_cache_limit, force=options.force_worker_cache
    )
    return replace(dataset, root=copy)


class Samples:
    """A split's samples, whose files are put back if somebody clears them in mid-run."""

    def __init__(
        self,
        source: Source,
        cached: CachedSamples | None,
        dataset: DataSet,
        options: LoaderOptions,
        coverage: Coverage | None = None,
        lazily: bool = False,
        masks: CachedMasks | None = None,
    ) -> None:
        self._masks = masks
        self._cached, self._coverage, self._lazily = cached, coverage, lazily
        self._source, self._samples = source, cached or source
        self._dataset, self._options = dataset, replace(options, force_worker_cache=False)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Sample:
        return self._retrying(index, None)

    def visit(self, index: int, key: Key, visit: int | None = None) -> Sample:
        """The sample, or the window of a large one that a visit shows. None is any visit."""
        coverage = self._coverage
        return self._retrying(index, coverage.window(index, key, visit) if coverage else None)

    def _read(self, index: int, window: Box | None) -> Sample:
        if window is not None:
            sample = self._source.window(index, window, self._cached_mask(index))
            return self._cached.after_head(sample) if self._cached else sample
        return self._source.lazily(index) if self._lazily else self._samples[index]

    def _cached_mask(self, index: int) -> Array | None:
        if self._masks and self._coverage and self._coverage.whole_masks[index]:
            return self._masks[index].image
        return None

    def _retrying(self, index: int, window: Box | None) -> Sample:
        for pause in SECONDS_BEFORE_RETRIES:
            try:
                return self._read(index, window)
            except DataError as error:
                # Another worker may have put the file back already.
                was_missing = any(fault.kind == "missing file" for fault in error.faults)
                if not was_missing and all(file.exists() for file in self._source.files(index)):
                    raise
            time.sleep(pause)
            in_place(self._dataset, self._options)
        return self._read(index, window)
