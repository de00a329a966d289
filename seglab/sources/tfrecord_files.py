"""The TFRecord container and the `tf.train.Example` message, without TensorFlow."""

from __future__ import annotations

import gzip
import hashlib
import logging
import shutil
import struct
import zlib
from array import array
from functools import cache
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, message, message_factory, text_format

from seglab.errors import DataError, Fault
from seglab.sources.generated import generated
from seglab.sources.images import unreadable

log = logging.getLogger(__name__)

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")
SHARD_FIX = "Copy or write the file again. Records must be plain or GZIP."

# The part of TensorFlow's schema that is read here. A map is a list of entries on the wire.
SCHEMA = """
name: "seglab_example.proto" package: "seglab" syntax: "proto3"
message_type { name: "Bytes"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Numbers"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "bytes_list" number: 1 type: TYPE_MESSAGE type_name: ".seglab.Bytes" }
  field { name: "int64_list" number: 3 type: TYPE_MESSAGE type_name: ".seglab.Numbers" } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".seglab.Feature" } }
message_type { name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED
          type: TYPE_MESSAGE type_name: ".seglab.Entry" } }
message_type { name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".seglab.Features" } }
"""


def record_name(file: Path, number: int) -> str:
    """What a message calls a record. They are numbered from 0."""
    return f"{file}, record {number}"


def index_records(file: Path) -> tuple[array[int], list[Fault]]:
    """Where each record starts, up to the first damage that hides the rest."""
    offsets = array("q")
    try:
        plain = plain_file(file)
        size, offset = plain.stat().st_size, 0
        with plain.open("rb", buffering=0) as stream:
            while offset < size:
                stream.seek(offset)
                end = offset + HEADER.size + _length(stream.read(HEADER.size)) + FOOTER.size
                if end > size:
                    raise ValueError("the file is cut short")
                offsets.append(offset)
                offset = end
    except (ValueError, OSError) as error:
        return offsets, [
            Fault("damaged shard", record_name(file, len(offsets)), str(error), SHARD_FIX)
        ]
    except DataError as error:
        if not error.faults:
            raise
        return offsets, list(error.faults)
    return offsets, []


def read_features(plain: Path, offset: int, name: str) -> dict[str, Any]:
    """The features of one record by key, after its checksum has been verified."""
    try:
        with plain.open("rb") as stream:
            stream.seek(offset)
            payload = stream.read(_length(stream.read(HEADER.size)))
            if stream.read(FOOTER.size) != FOOTER.pack(_checksum(payload)):
                raise ValueError("its checksum is wrong")
        example = _example_class().FromString(payload)
    except (ValueError, OSError, message.DecodeError) as error:
        raise unreadable(name, error) from None
    return {entry.key: entry.value for entry in example.features.feature}


def plain_file(file: Path) -> Path:
    """The file itself, or for GZIP, which cannot be read out of order, an unpacked copy."""
    with file.open("rb") as stream:
        start = stream.read(HEADER.size)
    if not start.startswith(b"\x1f\x8b") or _is_header(start):
        return file
    status = file.stat()
    version = repr((file.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    name = f"{file.name[:60]}-{hashlib.sha256(version.encode()).hexdigest()[:16]}"
    return generated("records", name, lambda folder: _unpack(file, folder / "records")) / "records"


def _unpack(file: Path, copy: Path) -> None:
    log.debug("Unpacking %s.", file)
    try:
        with gzip.open(file) as packed, copy.open("wb") as unpacked:
            start = packed.read(HEADER.size)
            unpacked.write(start)
            if _is_header(start):  # Anything else is refused by its header, however large it is.
                shutil.copyfileobj(packed, unpacked)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        place = f"{file}, near record {len(index_records(copy)[0])}"
        raise DataError.of(Fault("damaged shard", place, f"bad GZIP: {error}", SHARD_FIX)) from None


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _is_header(header: bytes) -> bool:
    return len(header) == HEADER.size and HEADER.unpack(header)[1] == _checksum(header[:8])


def _length(header: bytes) -> int:
    if not _is_header(header):
        raise ValueError("its header is damaged, or this is no TFRecord file")
    return int(HEADER.unpack(header)[0])


@cache
def _example_class() -> Any:
    schema = text_format.Parse(SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])["seglab.Example"]
