"""Storing decoded samples in the disk cache, one file each.

A file has a header, a JSON description and the raw arrays. The header is written last, so a
half-written file is never valid. A file is never changed afterwards, only deleted, so it is safe to
memory-map.
"""

import json
import logging
import math
import mmap
import os
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import psutil

from seglab.core.sample import Array, Sample
from seglab.io.cache import DECODED, Cache, is_disk_full

log = logging.getLogger(__name__)

HEADER = struct.Struct("<16sQQ")
"""The sample's stamp, a checksum of the rest of the file, and the length of the description."""
ALIGNMENT = 64
EXTRA = "extras/"
SMALLEST_MAPPED = 1 << 20
"""Files of fewer bytes are read, which is quicker than memory-mapping them."""
LOCAL_FILE_SYSTEMS = {"btrfs", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
SECONDS_BETWEEN_RETRIES, SECONDS_BETWEEN_TOUCHES = 30, 60


class SampleStore:
    """The samples of one cache entry, by 16-byte keys. A failure only makes a sample absent.

    A 16-byte `stamp` identifies the state of the files that a sample was made from. The
    constructor's arguments are those of `Cache.entry`.
    """

    def __init__(self, cache: Cache, key: object, title: str, code: Sequence[Any] = ()) -> None:
        self._cache, self._entry = cache, cache.entry(DECODED, key, title, code)
        self._may_map = _is_local(self._entry.folder)
        self._began = self._write_after = self._touch_after = time.time()
        self._has_failed = shared_flags(1)

    def get(self, key: bytes, stamp: bytes, verify: bool = True) -> Sample | None:
        """Load a read-only sample. Return None if it is absent, stale, partial or damaged."""
        if time.time() >= self._touch_after:
            self._touch_after = time.time() + SECONDS_BETWEEN_TOUCHES
            self._entry.touch()
        with suppress(OSError, ValueError, TypeError, KeyError, struct.error):
            with open(self._path(key), "rb", buffering=0) as file:  # noqa: PTH123 (Path is slow.)
                found, checksum, length = HEADER.unpack(file.read(HEADER.size))
                if found != stamp:
                    return None
                file.seek(0)
                maps = self._may_map and os.fstat(file.fileno()).st_size >= SMALLEST_MAPPED
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if maps else file.read()
            if not verify or _checksum(data) == checksum:
                return _parse(data, length)
        return None

    def put(self, key: bytes, sample: Sample, stamp: bytes) -> bool:
        """Store a sample if the cache has room, and return whether it was stored."""
        if time.time() < self._write_after:
            return False
        path, content = Path(self._path(key)), _encode(sample, stamp)
        try:
            with self._cache.allocate(self._entry, path, len(content), self._began) as file:
                _write(file, content)
            return True
        except FileNotFoundError:  # The folder was deleted just now. The next sample creates it.
            return False
        except OSError as error:
            self._back_off(path, error)
            return False

    def _back_off(self, path: Path, error: OSError) -> None:
        self._write_after = time.time() + SECONDS_BETWEEN_RETRIES
        with suppress(OSError):
            path.unlink()
        if is_disk_full(error):
            self._cache.free_space_for(self._entry.folder.parent)
        if not self._has_failed[0]:
            self._has_failed[0] = True
            log.info(
                f"Cannot add to the decoded cache in {self._cache.root}: "
                f"{error.strerror or error}. The rest is read from the files. "
                "To cache more, raise cache.max_gb, move cache.dir or run `seglab cache clear`."
            )

    def _path(self, key: bytes) -> str:
        return f"{self._entry.folder}/{key[:1].hex()}/{key[1:].hex()}.sample"


def shared_flags(count: int) -> Array:
    """Return an array of false flags that forked loader workers share with this process."""
    return np.frombuffer(mmap.mmap(-1, count), bool)


def _is_local(folder: Path) -> bool:
    """Whether the folder is on a local disk, where deleting a memory-mapped file is safe."""
    with suppress(OSError):
        kinds = {Path(disk.mountpoint): disk.fstype for disk in psutil.disk_partitions(all=True)}
        mounts = (kinds[place] for place in folder.resolve().parents if place in kinds)
        return next(mounts, None) in LOCAL_FILE_SYSTEMS
    return False


def _encode(sample: Sample, stamp: bytes) -> Array:
    named = {name: getattr(sample, name) for name in ("image", "mask", "image_info", "affine")}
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


def _write(file: BinaryIO, content: Array) -> None:
    file.seek(HEADER.size)
    file.write(content.data[HEADER.size :])
    file.seek(0)
    file.write(content.data[: HEADER.size])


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
    """Sum a file's 64-bit words, as a fast check for pages lost in a power cut."""
    return int(np.frombuffer(content, np.uint64, offset=HEADER.size).sum())


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
