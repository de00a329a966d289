"""The file format in which the disk cache stores a decoded sample.

A file has a header, a JSON description and the raw arrays. The header is written last, so a
half-written file is never valid. A file is never changed afterwards, only deleted, so it is safe to
memory-map.
"""

import json
import math
import mmap
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from seglab.core.sample import Array, Sample
from seglab.io.cache import Cache, Entry

HEADER = struct.Struct("<16sQQ")
"""A cache file's header, which has three fields.

They are a hash of the original files' sizes and times, a checksum of the rest of the cache file,
and the length of its JSON description.
"""
ALIGNMENT = 64
EXTRA = "extras/"
SMALLEST_MAPPED = 1 << 20
"""Cache files of fewer bytes than this are read, which is quicker than memory-mapping them."""


def encode(sample: Sample, stamp: bytes) -> Array:
    """Return the bytes of a sample's cache file."""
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


def store(cache: Cache, entry: Entry, path: Path, content: Array) -> bool:
    """Write bytes from `encode` to a new file of a cache entry. Return False if it has no room."""
    if (file := cache.allocate(entry, path, len(content))) is None:
        return False
    with file:
        write(file, content)
    return True


def write(file: BinaryIO, content: Array) -> None:
    """Write a sample's bytes from `encode` to a new cache file. The header is written last."""
    file.seek(HEADER.size)
    file.write(content.data[HEADER.size :])
    file.seek(0)
    file.write(content.data[: HEADER.size])


def read(path: str, stamp: bytes, *, verify: bool, may_map: bool) -> Sample | None:
    """Load a read-only cached sample. Return None if it is absent, stale, partial or damaged."""
    with suppress(OSError, ValueError, TypeError, KeyError, struct.error):
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (Path is slow for a hot loop.)
            found, checksum, length = HEADER.unpack(file.read(HEADER.size))
            if found != stamp:
                return None
            file.seek(0)
            maps = may_map and os.fstat(file.fileno()).st_size >= SMALLEST_MAPPED
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if maps else file.read()
        if not verify or _checksum(content) == checksum:
            return _parse(content, length)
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
