"""What a source's files hold: hashes, the look of each image, and the classes of each mask."""

from __future__ import annotations

import hashlib
import inspect
import json
import logging
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

import cv2
import numpy as np

from seglab.core.errors import DataError
from seglab.core.parallel import MOST_THREADS, available_cores
from seglab.core.sample import Array, Label, classes_of
from seglab.duplicates.perceptual_hash import IMPRINT_BYTES
from seglab.duplicates.signature import Signature
from seglab.index.metadata_cache import MetadataCache
from seglab.io.cache import digest_of, is_settled, stamp_of, stamp_of_all
from seglab.sources.files import FileSource
from seglab.sources.source import Source

log = logging.getLogger(__name__)

MOST_COMPARED = 200_000
"""Images are decoded and compared up to this many. Beyond it, only equal files are known."""
PIXELS_IN_MEMORY = 200_000_000
HASHES = np.dtype([("file", "<u8"), ("labels", "<u8")])
LOOK = np.dtype([("pixels", "<u8"), ("imprint", "u1", IMPRINT_BYTES), ("blank", "?")])
"""`pixels` is a hash of the decoded image, and 0 for one that cannot be read."""


class DatasetIndex:
    """Facts about each sample of a whole source. Each is worked out once, when needed."""

    def __init__(self, source: Source, memory: MetadataCache) -> None:
        self.source, self.memory = source, memory
        self.cache = memory
        self._here = str(Path.cwd())
        self.compared = len(source) <= MOST_COMPARED

    @cached_property
    def names(self) -> Array:
        """A hash of each sample's name."""
        names = (self.source.name(i).encode(errors="surrogateescape") for i in self._indices)
        return np.frombuffer(b"".join(_hash([name]) for name in names), "<u8")

    @cached_property
    def hashes(self) -> Array:
        """A hash of each image's `file`, and of its `labels` and maps. 0 if one is missing."""
        rows = self._hashes_of_files()
        if len(rows) and self.source.label(0) is not None:
            rows["labels"] = [_as_number(self.source.label(index)) for index in self._indices]
        return rows

    @cached_property
    def looks(self) -> Array:
        """The small part of what is known about each image, as `LOOK`."""
        rows = np.zeros(len(self.source), LOOK)
        if not self.compared:
            log.info("Of over %s images, only equal files count as copies.", f"{MOST_COMPARED:,}")
            rows["pixels"] = self.hashes["file"]
            return rows
        for index, value in self._described(np.arange(len(rows))):
            if value:
                rows[index] = np.frombuffer(value, LOOK, 1)[0]
        return rows

    def signatures(self, indices: Array) -> list[Signature | None]:
        """What these images are compared by; None where that is not known."""
        found: list[Signature | None] = [None] * len(indices)
        for position, value in self._described(indices) if self.compared else ():
            if value:
                found[position] = Signature.from_bytes(value[LOOK.itemsize :])
        return found

    @cached_property
    def classes(self) -> list[tuple[int, ...] | None]:
        """The classes that each sample shows; None if its mask is faulty."""
        source = self.source
        if len(source) and source.label(0) is not None:
            return [classes_of(source.label(index)) for index in self._indices]
        found: list[tuple[int, ...] | None] = [()] * len(source)
        if not source.labels.num_classes or not self.compared:
            return found
        reading = digest_of(
            (source.labels.to_dict(), source.reading.decoder.unscaled, code_version())
        )
        keys = [b"classes" + reading + mask.tobytes() for mask in self.hashes["labels"]]
        for index, value in self.memory.values(keys, self._classes, "Reading masks", self._threads):
            found[index] = tuple(json.loads(value)) if value else None
        return found

    @cached_property
    def faulty(self) -> Array:
        """Which samples could not be read in full."""
        return (self.looks["pixels"] == 0) | np.array([c is None for c in self.classes], bool)

    @property
    def _indices(self) -> range:
        return range(len(self.source))

    def _hashes_of_files(self) -> Array:
        """One remembered answer while no file has changed, and else one for each sample."""
        source = self.source
        stamp = stamp_of_all(source.all_files()) if len(source) else None
        key = b"all" + digest_of((self._stamp(0), source.digest())) if stamp else b""
        if stamp and (known := self.memory.recall([key]).get(key, b"")).startswith(stamp):
            return np.frombuffer(known, HASHES, offset=len(stamp)).copy()
        rows = np.zeros(len(source), HASHES)
        keys = [self._stamp(index) for index in self._indices]
        for index, value in self.memory.values(keys, self._hash_files, "Reading files"):
            if value:
                rows[index] = np.frombuffer(value, HASHES)[0]
        if stamp and rows["file"].all():
            self.memory.keep({key: stamp + rows.tobytes()})
        return rows

    def _stamp(self, index: int) -> bytes | None:
        files = self.source.files(index)
        try:
            states = [file.stat() for file in files]
        except OSError:
            return None
        if not states or not all(map(is_settled, states)):
            return None
        place = [os.path.join(self._here, file) for file in files]  # noqa: PTH118 (Path is slow)
        return digest_of((place, stamp_of(states), self.source.name(index), self._format))

    @cached_property
    def _format(self) -> bytes:
        """What else decides the bytes of a sample that shares its file, such as a record's key."""
        kind = type(self.source)
        if kind is FileSource:
            return b""
        with suppress(OSError, TypeError):
            return digest_of((self.source.settings, Path(inspect.getfile(kind)).read_bytes()))
        return np.random.default_rng().bytes(16)  # Typed at a prompt, so any other may differ.

    def _hash_files(self, index: int) -> bytes:
        try:
            stored = self.source.stored(index)
            others = [blob for blob in (stored.mask, *stored.extras) if blob is not None]
            return _hash(stored.image.chunks()) + _hash(c for b in others for c in b.chunks())
        except DataError:
            return b""

    def _described(self, indices: Array) -> Iterator[tuple[int, bytes]]:
        reading = self.source.reading
        manner = digest_of((reading.decoder.unscaled, reading.channels, code_version()))
        keys = [b"image" + manner + file.tobytes() for file in self.hashes["file"][indices]]
        return self.memory.values(
            keys, lambda at: self._describe(int(indices[at])), "Reading images", self._threads
        )

    def _describe(self, index: int) -> bytes:
        image = self.image(index)
        if image is None:
            return b""
        signature = Signature.of(image)
        pixels = _hash([repr(image.shape).encode(), np.ascontiguousarray(image).data])
        return pixels + signature.imprint() + bytes([signature.blank]) + signature.to_bytes()

    def image(self, index: int) -> Array | None:
        """Decode an image for comparison with others. None if it is unreadable or has changed."""
        reading = self.source.reading
        try:
            blob = self.source.stored(index).image
            # It is remembered under its hash, so it must not have changed since that was taken.
            unchanged = _hash(blob.chunks()) == self.hashes["file"][index].tobytes()
            return reading.decoder.likeness(blob, reading.channels) if unchanged else None
        except DataError:
            return None

    def _classes(self, index: int) -> bytes:
        try:
            # As stored: which images are held out must not depend on their range.
            mask = self.source.labels.encode(self.source.raw_mask(index))
        except DataError:
            return b""
        if self.source.labels.soft:
            return b"[]"
        count = self.source.labels.num_classes
        pixels = cv2.calcHist([mask], [0], None, [count], [0, count])
        return json.dumps(np.flatnonzero(pixels).tolist()).encode()

    @cached_property
    def _threads(self) -> int:
        """Fewer for huge images, each of which takes its thread a gigabyte."""
        pixels = 1
        with suppress(DataError):
            size = self.source.stored(0).image.large_size() if len(self.source) else (1, 1)
            if size is None and (first := self.image(0)) is not None:
                size = first.shape[0], first.shape[1]
            pixels = math.prod(size or ())
        return max(min(available_cores(), MOST_THREADS, PIXELS_IN_MEMORY // pixels), 1)


@cache
def code_version() -> bytes:
    """Changes with the code that decodes, describes and compares images."""
    package = Path(__file__).parents[1]
    patterns = (
        "duplicates/*.py",
        "index/*.py",
        "splits/*.py",
        "sources/images.py",
        "io/*.py",
        "labels.py",
    )
    files = sorted(file for pattern in patterns for file in package.glob(pattern))
    return digest_of(([file.read_bytes() for file in files], cv2.__version__))


def _as_number(label: Label | None) -> int | None:
    if isinstance(label, tuple):
        return int.from_bytes(_hash([repr(label).encode()]), "little") >> 1
    return label


def _hash(parts: Iterable[bytes | memoryview]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()[:8]
