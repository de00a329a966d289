"""The disk cache of decoded samples, so that each image file is decoded only once."""

from __future__ import annotations

import logging
import math
import mmap
import time
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from seglab.core.errors import DataError
from seglab.core.sample import Array, Sample
from seglab.data.sampling import Shard
from seglab.io.cache import DECODED, MAX_DISK_USAGE, Cache, in_blocks
from seglab.io.cache_keys import digest_of, has_reliable_stamp, stamp_of
from seglab.io.sample_files import encode, read, store
from seglab.sources.base import DataSet
from seglab.sources.source import Source
from seglab.sources.user_dataset import SPLIT_OPTIONS
from seglab.transforms.pipeline import Pipeline

log = logging.getLogger(__name__)

SAMPLES_MEASURED = 4
LOCAL_FILE_SYSTEMS = {"btrfs", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
SECONDS_BETWEEN_RETRIES = 30
SECONDS_BETWEEN_TOUCHES = 60
NOT_IN_KEY = (
    *("root", "output_dir", "disk_cache", "skip_unreadable", "skip_copies", "keep_copies"),
    *SPLIT_OPTIONS,
)
"""The dataset options left out of the cache key, as they do not change a decoded sample."""


class CachedSamples:
    """Caches a split's samples on disk, after decoding and the deterministic transforms.

    `head` is the deterministic transforms at the start of the pipeline. `split` names the split on
    disk that `source` is part of, so that all cross-validation folds share one cache entry. If the
    cache fails in any way, the samples are decoded from their files instead.
    """

    def __init__(
        self, dataset: DataSet, split: str, source: Source, head: Pipeline, cache: Cache
    ) -> None:
        self._source, self._head, self._cache = source, head, cache
        self._positions = source.positions
        title = f"{dataset.folder().resolve()} ({split})"
        # A user's dataset class may have options that `Source.digest` does not cover.
        options = [getattr(dataset, f.name) for f in fields(dataset) if f.name not in NOT_IN_KEY]
        key = (title, options, source.whole.digest(), source.reading, repr(head))
        code: list[type] = [type(transform) for _, transform in head.transforms]
        self._entry = cache.entry(DECODED, key, title, [type(dataset), type(source.whole), *code])
        cache.pin(self._entry, owner=self)
        self._may_map = _is_local(self._entry.folder)
        # Each file's checksum is verified once a run. Forked workers share these flags.
        self._verified = np.frombuffer(mmap.mmap(-1, len(source)), bool)
        self._write_after = self._touch_after = 0.0

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Sample:
        try:
            states = [file.stat() for file in self._source.files(index)]
        except OSError:
            states = []
        if not states:
            return self._decode(index)
        key = digest_of((int(self._positions[index]), self._source.id(index)))
        path, stamp = self._entry.sample_path(key), stamp_of(states)
        if time.monotonic() >= self._touch_after:
            self._touch_after = time.monotonic() + SECONDS_BETWEEN_TOUCHES
            self._entry.touch()
        sample = read(path, stamp, verify=not self._verified[index], may_map=self._may_map)
        self._verified[index] = sample is not None
        if sample is None:
            is_reliable = all(map(has_reliable_stamp, states))
            sample = self._decode(index)
            self._verified[index] = is_reliable and self._store(path, sample, stamp)
        return sample

    def after_head(self, sample: Sample) -> Sample:
        """Apply the pipeline's initial deterministic transforms to an uncached sample."""
        return self._head(sample, (0, 0, 0))

    def reserve(self, name: str, indices: Array) -> None:
        """Make room in the disk cache for the samples at `indices`, and log how many bytes fit.

        Their size is estimated from a few samples, so that the first batch is not delayed.
        """
        sizes = []
        for index in indices[:: math.ceil(len(indices) / SAMPLES_MEASURED)].tolist():
            with suppress(DataError):  # The loader reports or skips it later.
                sizes.append(in_blocks(len(encode(self[index], b""))))
        wanted = sum(sizes) * len(indices) // max(len(sizes), 1)
        message = self._make_room(name, wanted)
        self._write_after = 0.0  # The cache may have been full until now.
        if wanted and Shard.current().rank == 0:
            log.info("%s", message)

    def _make_room(self, name: str, wanted: int) -> str:
        folder, limit = self._entry.folder.parent, decimal(self._cache.limit)
        try:
            granted = self._cache.make_room(self._entry, wanted)
        except OSError as error:
            return (
                f"Cannot add to the decoded cache in {folder} "
                f"({error.strerror or 'it is locked'}), so uncached samples are read from their "
                "files. Set cache.dir to another folder, or cache=off."
            )
        start = f"Decoded cache for {name}: about {decimal(wanted)} in {folder}"
        if granted >= wanted:
            return f"{start} (limit {limit} in all)."
        return (
            f"{start}, of which {decimal(granted)} fits (limit {limit} in all, and a disk "
            f"{MAX_DISK_USAGE:.0%} full). The rest is read from the files. For more, raise "
            "cache.max_gb, move cache.dir or run `seglab cache clear`."
        )

    def _decode(self, index: int) -> Sample:
        return self.after_head(self._source[index])

    def _store(self, path: str, sample: Sample, stamp: bytes) -> bool:
        if time.monotonic() < self._write_after:
            return False
        try:
            if store(self._cache, self._entry, Path(path), encode(sample, stamp)):
                return True
        except FileNotFoundError:
            return False  # The folder was deleted just now. The next sample creates it again.
        except OSError:
            pass
        self._write_after = time.monotonic() + SECONDS_BETWEEN_RETRIES
        return False


class CachedMasks(CachedSamples):
    """Caches large images' full masks (in `Sample.image`), so crops need not decode them."""

    def _decode(self, index: int) -> Sample:
        return Sample(self._source.id(index), self._source.whole_mask(index))


def _is_local(folder: Path) -> bool:
    """Whether the folder is on a local disk, where deleting a memory-mapped file is safe."""
    try:
        lines = Path("/proc/self/mounts").read_text(errors="replace").splitlines()
    except OSError:
        return False
    mounts = (line.split()[1:3] for line in lines)
    kinds = {Path(point.replace(r"\040", " ")): kind for point, kind in mounts}
    folder = folder.resolve()
    nearest = next((place for place in (folder, *folder.parents) if place in kinds), None)
    return nearest is not None and kinds[nearest] in LOCAL_FILE_SYSTEMS
