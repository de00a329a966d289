"""One decoded sample as a file: a header, a JSON description, and the raw arrays.

The header is written last, so a half-written entry is never valid. An entry is never changed or
shortened afterwards, only unlinked, so it is safe to map.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import struct
from typing import Any, BinaryIO

import numpy as np

from seglab.core.sample import Array, Placement, Sample

HEADER = struct.Struct("<16sQQ")
"""The stamp of the source files, the checksum of the rest, and the length of the description."""
ALIGNMENT = 64
SMALLEST_MAPPED = 1 << 20
"""Below this, reading is quicker than mapping."""
ARRAY_FIELDS = ("image", "mask", "truth", "image_info")


def encode(sample: Sample, stamp: bytes) -> Array:
    """The bytes of a sample's entry."""
    arrays: list[Array] = []
    starts = [0]

    def place(array: Array) -> list[Any]:
        number = next((n for n, other in enumerate(arrays) if other is array), len(arrays))
        if number == len(arrays):  # The truth is often the mask itself, and is stored once.
            arrays.append(array)
            starts.append(starts[-1] + _aligned(array.nbytes))
        return [array.shape, array.dtype.str, starts[number]]

    fields = {name: getattr(sample, name) for name in ARRAY_FIELDS}
    description = {
        "id": sample.id,
        "label": sample.label,
        "ignore_label": sample.ignore_label,
        "placement": sample.placement,
        "arrays": {name: place(array) for name, array in fields.items() if array is not None},
        "extras": {name: place(array) for name, array in sample.extras.items()},
    }
    text = json.dumps(description, default=int).encode()
    base = _aligned(HEADER.size + len(text))
    content = np.zeros(base + starts[-1], np.uint8)
    content[HEADER.size : HEADER.size + len(text)] = np.frombuffer(text, np.uint8)
    for array, start in zip(arrays, starts, strict=False):
        np.ndarray(array.shape, array.dtype, content.data, base + start)[...] = array
    HEADER.pack_into(content.data, 0, stamp, _checksum(content), len(text))
    return content


def write(file: BinaryIO, content: Array) -> None:
    """Fill a newly made file with an encoded entry."""
    file.seek(HEADER.size)
    file.write(content.data[HEADER.size :])
    file.seek(0)
    file.write(content.data[: HEADER.size])


def read(path: str, stamp: bytes, *, verify: bool, may_map: bool) -> Sample | None:
    """The read-only sample at `path`, or None if it is absent, stale, unfinished or damaged."""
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
        return _decode(content, length)
    except (OSError, ValueError, TypeError, KeyError, struct.error):
        return None


def _decode(content: Any, length: int) -> Sample:
    description = json.loads(content[HEADER.size : HEADER.size + length])
    base = _aligned(HEADER.size + length)

    def views(places: dict[str, list[Any]]) -> dict[str, Any]:
        return {
            name: np.frombuffer(content, dtype, math.prod(shape), base + start).reshape(shape)
            for name, (shape, dtype, start) in places.items()
        }

    rows, label = description["placement"], description["label"]
    return Sample(
        id=description["id"],
        label=tuple(label) if isinstance(label, list) else label,
        ignore_label=description["ignore_label"],
        placement=rows and Placement.from_rows(rows),
        extras=views(description["extras"]),
        **views(description["arrays"]),
    )


def _checksum(content: Any) -> int:
    """A sum of words: as fast as memory, and enough to notice pages lost in a power cut."""
    return int(np.frombuffer(content, np.uint64, offset=HEADER.size).sum())


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
