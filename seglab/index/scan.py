"""The scan: get the record of each sample from the cache, or else by decoding it once.

The metadata cache holds a record under two keys. The stamp key changes when one of the sample's
files is rewritten. The content key is a hash of the bytes, so a touched or renamed file is read
again but not decoded. All the records of a split are also stored as one value, under one stamp.
"""

from __future__ import annotations

import gc
import marshal
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from seglab.core.console import ProgressBar
from seglab.core.errors import DataError, SeglabError
from seglab.core.parallel import MOST_THREADS, STOP_SIGNALS, available_cores, parallel_map
from seglab.core.sample import Array
from seglab.index.metadata_cache import MetadataCache
from seglab.index.records import MISSING, SAMPLE, TABLES, Record, encode, measure, short_hash
from seglab.io.cache_keys import code_version, digest_of, has_reliable_stamp, stamp_of, stamp_of_all
from seglab.sources.files import FileSource
from seglab.sources.source import Reading, Source, Stored

MAX_COMPARED = 200_000
"""In a split with more images than this, only identical files count as duplicates."""
MAX_BATCH = 128
GROUP_PIXELS = 2**17
"""Small images are decoded in groups of about this many pixels."""
MIN_SAMPLES_FOR_PROCESSES = 1000
"""On small files, threads mostly wait for the interpreter's lock, so big scans fork instead."""
MAX_PIXELS_IN_PARALLEL = 2**25
"""Larger images are decoded one at a time, since each can take a gigabyte."""
SECONDS_BETWEEN_SAVES = 5

Batch = tuple[list[bytes], dict[bytes, bytes]]
"""The encoded records of some samples, and the values to add to the metadata cache."""
_workers: ContextVar[int | None] = ContextVar("workers", default=None)
_forked_scanner: Scanner


@contextmanager
def scan_workers(count: int) -> Iterator[None]:
    """Use this many threads or processes for the scans in the block, instead of one a core."""
    token = _workers.set(count)
    try:
        yield
    finally:
        _workers.reset(token)


@dataclass(frozen=True)
class Records:
    """The records of many samples, as arrays."""

    samples: Array
    """A `SAMPLE` row for each sample."""
    tables: dict[str, Array]
    """For each of `TABLES`, the rows of all samples in order."""
    lengths: Array
    """How many rows each sample has in each table: (samples, tables)."""

    @classmethod
    def join(cls, encoded: Sequence[bytes]) -> Records:
        """Assemble the encoded records of single samples."""
        samples, *columns = zip(
            *map(marshal.loads, encoded), [b""] * (1 + len(TABLES)), strict=True
        )
        sizes = np.array([list(map(len, column[:-1])) for column in columns], np.int32).T
        lengths = sizes // np.array([dtype.itemsize for dtype in TABLES.values()], np.int32)
        return cls.from_parts([*map(b"".join, (samples, *columns)), lengths.tobytes()])

    @classmethod
    def from_parts(cls, parts: Sequence[bytes]) -> Records:
        """The inverse of `to_parts`."""
        samples, *tables, lengths = parts
        return cls(
            np.frombuffer(samples, SAMPLE),
            {name: np.frombuffer(t, TABLES[name]) for name, t in zip(TABLES, tables, strict=True)},
            np.frombuffer(lengths, np.int32).reshape(-1, len(TABLES)),
        )

    def to_parts(self) -> list[bytes]:
        """The bytes of each array."""
        return [array.tobytes() for array in (self.samples, *self.tables.values(), self.lengths)]

    def owners(self, table: str) -> Array:
        """The sample that each row of a table belongs to."""
        return np.arange(len(self.samples)).repeat(self.lengths[:, list(TABLES).index(table)])

    def select(self, positions: Array | None) -> Records:
        """The records at these positions, or all of them for None."""
        if positions is None:
            return self
        starts, lengths = self.lengths.cumsum(axis=0) - self.lengths, self.lengths[positions]
        shifts, tables = starts[positions] - (lengths.cumsum(axis=0) - lengths), {}
        for column, (name, table) in enumerate(self.tables.items()):
            shift = shifts[:, column].repeat(lengths[:, column])
            tables[name] = table.take(shift + np.arange(len(shift)))
        return Records(self.samples.take(positions), tables, lengths)

    def replaced(self, positions: Array, others: Records) -> Records:
        """A copy in which `others` take the place of the records at these positions."""
        pairs = zip(self.to_parts(), others.to_parts(), strict=True)
        order = np.arange(len(self.samples))
        order[positions] = len(order) + np.arange(len(positions))
        return Records.from_parts([own + other for own, other in pairs]).select(order)


class SampleFiles(NamedTuple):
    """A sample that has been read and hashed, but not decoded."""

    position: int
    stored: Stored
    hashes: tuple[int, int]
    key: bytes
    """The content key."""
    on_disk: bool
    """Some file is a long TIFF, of which only the header is in memory."""
    area: int
    """The image's pixels according to its header, or `GROUP_PIXELS` if that is unknown."""


class Scanner:
    """Gets the records of a source's samples, as `reading` decodes them."""

    def __init__(self, source: Source, reading: Reading, cache: MetadataCache) -> None:
        self._source, self._whole, self._reading = source, source.whole, reading
        self._cache, self._compared = cache, len(source.whole) <= MAX_COMPARED
        self._lock: AbstractContextManager[Any] = threading.Lock()
        whole, kind = self._whole, type(self._whole)
        options = reading.labels.to_dict(), reading.decoder, reading.channels, reading.extras
        drawing = listing = None
        if kind.stored is not FileSource.stored or kind.files is not FileSource.files:
            # Such a source may cut its samples out of shared files, or draw its masks.
            drawing = code_version(kind), whole.options(), whole.labels.ignore_label
            listing = whole.digest(), whole.labels.to_dict()
        self._content_options = digest_of((options, self._compared, drawing))
        self.key = digest_of((self._content_options, listing))
        """A hash of everything but the files that decides the records."""

    def records(self) -> Records:
        """Load all the records at once if no file has changed, and otherwise one by one."""
        source, positions = self._source, self._source.positions
        stamp = stamp_of_all(source.all_files()) if len(source) else None
        if stamp is None:
            return self._scan(positions)
        key = digest_of((self._content_options, source.files(0), source.name(0)))
        stamp += digest_of((self.key, source.digest()))
        stored = self._cache.get_many([key])
        stored_stamp, *parts = marshal.loads(stored.pop(key)) if stored else [b""]
        if stored_stamp != stamp:
            records = self._scan(positions)
            self._cache.put_many({key: marshal.dumps([stamp, *records.to_parts()])})
            return records
        records = Records.from_parts(parts)
        # A failure may have had a temporary cause, such as a missing decoder or a lack of memory.
        failed = np.flatnonzero(records.samples["failed"])
        return records.replaced(failed, self._scan(positions[failed])) if len(failed) else records

    def scan_batch(self, positions: Sequence[int]) -> Batch:
        """Get the records of some samples in a worker. The caller writes new ones to the cache."""
        stamps = {position: self._stamp(position) for position in positions}
        known, fresh = self._cache.get_many(stamps.values()), dict[bytes, bytes]()
        found = {position: known[stamp] for position, stamp in stamps.items() if stamp in known}
        for group in self._read([position for position in positions if position not in found]):
            known = self._cache.get_many(files.key for files in group)
            unknown = [files for files in group if files.key not in known]
            for files, record in zip(unknown, self._measure(unknown, fresh), strict=True):
                found[files.position] = encode(record.row, record.tables)
                # A long TIFF is hashed and decoded in separate reads, and may change meanwhile.
                changed = files.on_disk and self._stamp(files.position) != stamps[files.position]
                if not (record.row["failed"] or changed):
                    known[files.key] = fresh[files.key] = found[files.position]
            for files in (files for files in group if files.key in known):
                found.setdefault(files.position, known[files.key])
                if stamp := stamps[files.position]:
                    fresh[stamp] = known[files.key]
        return [found.get(position, MISSING) for position in positions], fresh

    def signatures(self, positions: Sequence[int]) -> dict[bytes, bytes]:
        """Decode some images again, and return their signatures by `signature_key`."""
        fresh: dict[bytes, bytes] = {}
        for group in self._read(positions):
            self._measure(group, fresh)
        return fresh

    def _scan(self, positions: Array) -> Records:
        workers = _workers.get() or min(available_cores(), MOST_THREADS)
        size = min(len(positions) // (8 * workers) + 1, MAX_BATCH)
        batches = [positions[at : at + size].tolist() for at in range(0, len(positions), size)]
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        if can_fork and workers > 1 and len(positions) >= MIN_SAMPLES_FOR_PROCESSES:
            results = self._in_processes(batches, workers)
        else:
            results = parallel_map(self.scan_batch, batches, workers)
        encoded: list[bytes] = []
        unsaved: dict[bytes, bytes] = {}
        save_at = time.monotonic() + SECONDS_BETWEEN_SAVES
        with closing(ProgressBar("Indexing", len(positions))) as bar:
            for records, fresh in results:
                encoded += records
                unsaved |= fresh
                bar.update(len(encoded))
                if time.monotonic() > save_at:  # So that an interrupted scan keeps its work.
                    self._cache.put_many(unsaved)
                    unsaved, save_at = {}, time.monotonic() + SECONDS_BETWEEN_SAVES
        self._cache.put_many(unsaved)
        return Records.join(encoded)

    def _in_processes(self, batches: list[list[int]], workers: int) -> Iterator[Batch]:
        context = multiprocessing.get_context("fork")
        self._lock = context.Lock()
        pool = ProcessPoolExecutor(workers, context, _start_process, (self,))
        try:
            yield from pool.map(_scan_in_process, batches)
        except BrokenExecutor:
            message = "A process that indexes the dataset was killed, perhaps for lack of memory."
            raise SeglabError(message) from None
        finally:
            pool.shutdown(cancel_futures=True)

    def _stamp(self, position: int) -> bytes | None:
        """The sample's stamp key, or None if a change of its files might go unnoticed."""
        files = list(map(os.fspath, self._whole.files(position)))
        try:
            states = list(map(os.stat, files))
        except OSError:
            return None
        if not states or not all(map(has_reliable_stamp, states)):
            return None
        return digest_of((self.key, files, stamp_of(states), self._whole.name(position)))

    def _read(self, positions: Sequence[int]) -> Iterator[list[SampleFiles]]:
        """Read and hash samples, in groups that fit in memory. Missing samples are left out."""
        group, pixels = [], 0
        for position in positions:
            try:
                stored = self._whole.stored(position)
                others = [blob for blob in (stored.mask, *stored.extras) if blob is not None]
                labels = short_hash(chunk for blob in others for chunk in blob.chunks())
                hashes = short_hash(stored.image.chunks()), labels
            except DataError:
                continue
            key = digest_of((self._content_options, hashes, stored.size))
            on_disk = any(blob.on_disk for blob in (stored.image, *others))
            area = math.prod(stored.image.stored_size() or (GROUP_PIXELS,))
            group.append(SampleFiles(position, stored, hashes, key, on_disk, area))
            if (pixels := pixels + area) >= GROUP_PIXELS:
                yield group
                group, pixels = [], 0
        yield group

    def _measure(self, group: Sequence[SampleFiles], fresh: dict[bytes, bytes]) -> list[Record]:
        """Decode a group of samples, and add their signatures to `fresh`."""
        is_huge = any(files.area > MAX_PIXELS_IN_PARALLEL for files in group)
        with self._lock if is_huge else nullcontext():
            records = measure([files.stored for files in group], self._reading, self._compared)
        for files, record in zip(group, records, strict=True):
            record.row["file"], record.row["labels"] = files.hashes
            if record.signature is not None:
                fresh[signature_key(record.row["pixels"])] = record.signature.to_bytes()
        return records


def signature_key(pixel_hash: int) -> bytes:
    """The key of an image's `Signature` in the metadata cache."""
    return b"signature %d" % pixel_hash


def _start_process(scanner: Scanner) -> None:
    """Prepare a forked worker, which leaves stop signals to its parent and ends with it."""
    global _forked_scanner
    _forked_scanner = scanner
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
    cv2.setNumThreads(0)
    gc.freeze()  # A collection would touch, and so copy, every object inherited from the parent.

    def follow_parent() -> None:
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _scan_in_process(positions: list[int]) -> Batch:
    return _forked_scanner.scan_batch(positions)
