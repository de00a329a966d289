"""The disk cache of decoded samples, so that each image file is decoded only once.

Each sample is cached in one file: a header, a JSON description and the raw arrays. The header is
written last, so a half-written file is never valid. A file is never changed afterwards, only
deleted, so it is safe to memory-map.
"""

from __future__ import annotations

import json
import logging
import math
import mmap
import os
import struct
import time
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from rich.filesize import decimal

from seglab.core.errors import DataError
from seglab.core.sample import Array, Sample
from seglab.data.sampling import Shard
from seglab.io.cache import DECODED, MAX_DISK_USAGE, Cache, in_blocks
from seglab.io.cache_keys import digest_of, has_reliable_stamp, stamp_of
from seglab.sources.base import DataSet
from seglab.sources.source import Source
from seglab.transforms.pipeline import Pipeline

log = logging.getLogger(__name__)

HEADER = struct.Struct("<16sQQ")
"""A cache file's header, which has three fields.

They are a hash of the original files' sizes and times, a checksum of the rest of the cache file,
and the length of its JSON description.
"""
ALIGNMENT = 64
EXTRA = "extras/"
SAMPLES_MEASURED = 4
SMALLEST_MAPPED = 1 << 20
"""Cache files of fewer bytes than this are read, which is quicker than memory-mapping them."""
LOCAL_FILE_SYSTEMS = {"btrfs", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
SECONDS_BETWEEN_RETRIES = 30
SECONDS_BETWEEN_TOUCHES = 60
NOT_IN_KEY = (
    *("root", "output_dir", "disk_cache", "skip_unreadable", "skip_copies"),
    *("val_fraction", "split_seed", "group", "folds", "fold"),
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
        name = digest_of((int(self._positions[index]), self._source.id(index))).hex()
        path, stamp = f"{self._entry.folder}/{name[:2]}/{name[2:]}.sample", stamp_of(states)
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
        content = encode(sample, stamp)
        try:
            if file := self._cache.allocate(self._entry, Path(path), len(content)):
                with file:
                    write(file, content)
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


def encode(sample: Sample, stamp: bytes) -> Array:
    """Return the bytes of a sample's cache file."""
    named = {name: getattr(sample, name) for name in ("image", "mask", "image_info")}
    named |= {EXTRA + name: array for name, array in sample.extras.items()}
    arrays = {name: array for name, array in named.items() if array is not None}
    layout = [(name, array.shape, array.dtype.str) for name, array in arrays.items()]
    text = json.dumps([sample.id, sample.label, sample.ignore_label, layout], default=int).encode()
    start = _aligned(HEADER.size + len(text))
    content = np.zeros(start + sum(_aligned(array.nbytes) for array in arrays.values()), np.uint8)
    content[HEADER.size : HEADER.size + len(text)] = np.frombuffer(text, np.uint8)
    for array in arrays.values():
        np.ndarray(array.shape, array.dtype, content.data, start)[...] = array
        start += _aligned(array.nbytes)
    HEADER.pack_into(content.data, 0, stamp, _checksum(content), len(text))
    return content


def write(file: BinaryIO, content: Array) -> None:
    """Write a sample's bytes from `encode` to a new cache file. The header is written last."""
    file.seek(HEADER.size)
    file.write(content.data[HEADER.size :])
    file.seek(0)
    file.write(content.data[: HEADER.size])


def read(path: str, stamp: bytes, *, verify: bool, may_map: bool) -> Sample | None:
    """Load a read-only cached sample. Return None if it is absent, stale, partial or damaged."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (Path is slow for a hot loop.)
            found, checksum, length = HEADER.unpack(file.read(HEADER.size))
            if found != stamp:
                return None
            file.seek(0)
            content: mmap.mmap | bytes
            if may_map and os.fstat(file.fileno()).st_size >= SMALLEST_MAPPED:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            else:
                content = file.readall()
        if verify and _checksum(content) != checksum:
            return None
        return _parse(content, length)
    except (OSError, ValueError, TypeError, KeyError, struct.error):
        return None


def _parse(content: Any, length: int) -> Sample:
    sample_id, label, ignore_label, layout = json.loads(content[HEADER.size : HEADER.size + length])
    start, arrays = _aligned(HEADER.size + length), dict[str, Any]()
    for name, shape, dtype in layout:
        arrays[name] = np.frombuffer(content, dtype, math.prod(shape), start).reshape(shape)
        start += _aligned(arrays[name].nbytes)
    extras = {key.removeprefix(EXTRA): arrays.pop(key) for key in list(arrays) if EXTRA in key}
    label = tuple(label) if isinstance(label, list) else label
    return Sample(sample_id, label=label, ignore_label=ignore_label, extras=extras, **arrays)


def _checksum(content: Any) -> int:
    """Sum a cache file's 64-bit words, as a fast check for pages lost in a power cut."""
    return int(np.frombuffer(content, np.uint64, offset=HEADER.size).sum())


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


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
