"""Reading a split's samples through the disk cache, so that each file is decoded only once."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from seglab.core.errors import DataError
from seglab.core.sample import UNKNOWN_AFFINE, Box, Sample
from seglab.data.coverage import Coverage
from seglab.io.cache import Cache
from seglab.io.cache_keys import digest_of, has_reliable_stamp, stamp_of
from seglab.io.sample_files import SampleStore, shared_flags
from seglab.sources.base import DataSet
from seglab.sources.source import Source
from seglab.sources.user_dataset import SPLIT_OPTIONS
from seglab.transforms.pipeline import Pipeline
from seglab.transforms.step import RandomKey

SECONDS_BEFORE_RETRIES = (0.0, 0.1, 0.5)
NOT_IN_KEY = (
    *("root", "output_dir", "disk_cache", "skip_unreadable", "skip_copies", "keep_copies"),
    *SPLIT_OPTIONS,
)
"""The dataset options left out of the cache key, as they do not change a decoded sample."""


@dataclass
class SampleReader:
    """Reads the samples of one split. With `coverage`, it reads only a window of a large image."""

    source: Source
    restore: Callable[[], object]
    """Recreates the files that seglab generated or copied, if they are deleted in mid-run."""
    coverage: Coverage | None
    lazily: bool
    """Whether a large TIFF is returned as a `Raster`, which reads pixels only when it is sliced."""
    _head: Pipeline | None = None
    _store: SampleStore | None = None

    def use_cache(self, cache: Cache, dataset: DataSet, split: str, pipeline: Pipeline) -> Pipeline:
        """Cache samples after the leading fixed transforms of `pipeline`, and return the others.

        `split` names the split on disk that the samples are in, so that all folds share one entry.
        """
        if not (self.coverage and self.coverage.by_window.all()):
            self._head, pipeline = pipeline.split_fixed()
        title, whole = f"{dataset.folder().resolve()} ({split})", self.source.whole
        # A user's dataset class may have options that `Source.digest` does not cover.
        options = [getattr(dataset, f.name) for f in fields(dataset) if f.name not in NOT_IN_KEY]
        key = (title, options, whole.digest(), self.source.reading, repr(self._head))
        code: list[type] = [type(each) for _, each in self._head.transforms] if self._head else []
        code += [type(dataset), type(whole)]
        self._store = SampleStore(cache, key, title, code)
        self._positions, self._verified = self.source.positions, shared_flags(len(self))
        return pipeline

    def __len__(self) -> int:
        return len(self.source)

    def visit(self, index: int, key: RandomKey, visit: int | None = None) -> Sample:
        """Read sample `index`. If its image is large, read only the region needed for one crop.

        `visit` says which of the image's crops in this epoch. None picks one, seeded by `key`.
        """
        window = self.coverage.window(index, key, visit) if self.coverage else None
        for pause in SECONDS_BEFORE_RETRIES:
            try:
                return self._read(index, window)
            except DataError as error:
                # If the file was missing, another worker may have restored it since.
                was_missing = any(fault.kind == "missing file" for fault in error.faults)
                if not was_missing and all(file.exists() for file in self.source.files(index)):
                    raise
            time.sleep(pause)
            self.restore()
        return self._read(index, window)

    def _read(self, index: int, window: Box | None) -> Sample:
        source, mask = self.source, None
        if self.lazily:
            return source.lazily(index)
        if window is None:
            return self._cached(index, "sample", lambda: self._after_head(source[index]))
        if self.coverage and self.coverage.whole_masks[index]:
            mask = self._cached(index, "mask", lambda: Sample("", source.whole_mask(index))).image
        return self._after_head(replace(source.window(index, window, mask), affine=UNKNOWN_AFFINE))

    def _after_head(self, sample: Sample) -> Sample:
        return sample if self._head is None else self._head(sample, (0, 0, 0))

    def _cached(self, index: int, part: str, decode: Callable[[], Sample]) -> Sample:
        """Load a cached sample or mask, or else decode it. Verify its checksum once a run."""
        try:
            states = [file.stat() for file in self.source.files(index)] if self._store else []
        except OSError:
            states = []
        if self._store is None or not states:
            return decode()
        key = digest_of((int(self._positions[index]), self.source.id(index), part))
        sample = self._store.get(key, stamp := stamp_of(states), not self._verified[index])
        self._verified[index] = sample is not None
        if sample is None:
            is_reliable = all(map(has_reliable_stamp, states))
            sample = decode()
            self._verified[index] = is_reliable and self._store.put(key, sample, stamp)
        return sample
