"""Decodes PNG photographs about a quarter faster than libpng does by itself.

Most of libpng's time goes to zlib. libdeflate inflates twice as fast, so it unpacks the pixel
data first, and libpng receives a file that only needs its row filters undone.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator

import imagecodecs

from seglab.sample import Array

HEADER_END = 33
CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}
LARGEST_CHUNK = 2**30


def decode_png(data: bytes) -> Array:
    """The (H, W, C) pixels of a PNG that has no palette."""
    width, height, depth, colour_type, _, _, interlaced = struct.unpack_from(">IIBBBBB", data, 16)
    size = height * (1 + width * CHANNELS[colour_type] * depth // 8)
    # Masks shrink so far that inflating them costs next to nothing.
    if depth >= 8 and not interlaced and size < min(10 * len(data), LARGEST_CHUNK):
        data = _inflated(data, size)
    pixels: Array = imagecodecs.png_decode(data)
    # A colour that is marked as transparent comes back as an alpha channel, which was not stored.
    return pixels.reshape(height, width, -1)[..., : CHANNELS[colour_type]]


def _inflated(data: bytes, size: int) -> bytes:
    try:
        rows = imagecodecs.deflate_decode(b"".join(_pixel_chunks(data)), out=size)
    except imagecodecs.DeflateError:
        return data  # libpng says what is wrong, and forgives some faults.
    stored = bytes(imagecodecs.deflate_encode(rows, level=0))
    return b"".join([data[:HEADER_END], *_chunk(b"IDAT", stored), *_chunk(b"IEND", b"")])


def _pixel_chunks(data: bytes) -> Iterator[memoryview]:
    view, position = memoryview(data), HEADER_END
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        if kind == b"IDAT":
            yield view[position + 8 : position + 8 + length]
        position += length + 12


def _chunk(kind: bytes, content: bytes) -> list[bytes]:
    checksum = zlib.crc32(kind)
    if content:
        checksum = imagecodecs.deflate_crc32(content, checksum)
    return [struct.pack(">I4s", len(content), kind), content, struct.pack(">I", checksum)]
