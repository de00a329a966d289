"""Builds the dataset index, decoding only the samples whose measurements are not yet cached.

A file's stamp is its size, timestamps and inode. Three cache keys are tried, the cheapest first:

1. The stamps of all the split's files, which find the measurements of the whole split at once.
2. The stamps of one sample's files.
3. A hash of one sample's bytes, so that files that were moved are not decoded again.
"""

from __future__ import annotations

import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import cv2

from seglab.core.console import ProgressBar
from seglab.core.errors import DataError, SeglabError
from seglab.core.parallel import MOST_THREADS, STOP_SIGNALS, available_cores
from seglab.core.sample import Array
from seglab.index.metadata_cache import MetadataCache
from seglab.index.records import EMPTY_ROW, Record, Records, encode, measure, signature_key
from seglab.io.cache_keys import code_version, digest_of, stamp_of_all
from seglab.sources.files import FileSource
from seglab.sources.source import Reading, Source

MAX_BATCH = 128
GROUP_PIXELS = 2**17
"""Small images are decoded in groups of about this many pixels."""
MIN_SAMPLES_FOR_PROCESSES = 1000
"""A scan of this many samples or more forks processes. On small files, threads wait for the GIL."""
MAX_PIXELS_IN_PARALLEL = 2**25
"""Images with more pixels than this are decoded one at a time, since each can take a gigabyte."""
SECONDS_BETWEEN_SAVES = 5

Batch = tuple[list[bytes], dict[bytes, bytes]]
"""A worker's result: each sample's serialised measurements, and the entries to add to the cache."""
_workers: ContextVar[int | None] = ContextVar("workers", default=None)
_forked_scanner: Scanner


@contextmanager
def scan_workers(count: int) -> Iterator[None]:
    """Index datasets with `count` workers inside the `with` block, instead of one per core."""
    token = _workers.set(count)
    try:
        yield
    finally:
        _workers.reset(token)


class Scanner:
    """Computes the records of a split's samples in parallel, and caches them."""

    def __init__(
        self, source: Source, reading: Reading, cache: MetadataCache, signatures: bool
    ) -> None:
        self._source, self._reading, self._cache = source, reading, cache
        self._signatures = signatures
        kind, drawing, listing = type(source.whole), None, None
        if kind.stored is not FileSource.stored or kind.files is not FileSource.files:
            # Such a dataset may rasterise its masks, or store many samples in one file.
            drawing = code_version(kind), source.whole.options(), source.labels.ignore_label
            listing = source.digest(), source.labels.to_dict()
        options = reading.labels.to_dict(), reading.decoder, reading.channels, reading.extras
        self._content_options = digest_of((options, self._signatures, drawing))
        self._stamp_options = digest_of((self._content_options, listing))

    def records(self, positions: Array) -> Records:
        """Return the records of the samples at `positions`, which must be sorted."""
        source, loaded = self._source, self._cache.loaded
        if not len(positions) or not source.files(0):
            return self._scan(positions)
        # The key leaves out the list of samples, so that a changed split replaces its old entry.
        key = digest_of((self._stamp_options, source.files(0), source.name(0)))
        samples = digest_of((source.digest(), positions.tobytes()))
        if (key, samples) not in loaded:
            loaded[key, samples] = self._load_split(key, samples, positions)
        return loaded[key, samples]

    def _load_split(self, key: bytes, samples: bytes, positions: Array) -> Records:
        """Load the whole split's measurements from one cache entry, or scan if a file changed."""
        if (stamp := stamp_of_all(self._source.all_files())) is None:
            return self._scan(positions)
        version, entry = samples + stamp, self._cache.get_many([key]).get(key, b"")
        if not entry.startswith(version):
            records = self._scan(positions)
            self._cache.put_many({key: version + records.to_bytes()})
            return records
        records = Records.from_bytes(memoryview(entry)[len(version) :])
        # A failure may have had a temporary cause, such as a missing decoder or a lack of memory.
        failed = positions[records.samples["failed"]]
        return records.updated(self._scan(failed)) if len(failed) else records

    def _scan(self, positions: Array) -> Records:
        """Look up or decode each sample. New results are cached often, in case of an interrupt."""
        encoded, unsaved, saved_at = list[bytes](), dict[bytes, bytes](), time.monotonic()
        bar = ProgressBar("Indexing", len(positions))
        with closing(bar), closing(self._in_parallel(positions)) as batches:
            for records, entries in batches:
                encoded += records
                unsaved |= entries
                bar.update(len(encoded))
                is_last = len(encoded) == len(positions)
                if is_last or time.monotonic() > saved_at + SECONDS_BETWEEN_SAVES:
                    self._cache.put_many(unsaved)
                    unsaved, saved_at = {}, time.monotonic()
        return Records.join(encoded, positions)

    def _in_parallel(self, positions: Array) -> Generator[Batch, None, None]:
        workers = _workers.get() or min(available_cores(), MOST_THREADS)
        size = min(len(positions) // (8 * workers) + 1, MAX_BATCH)
        batches = [positions[at : at + size].tolist() for at in range(0, len(positions), size)]
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        forks = can_fork and workers > 1 and len(positions) >= MIN_SAMPLES_FOR_PROCESSES
        context: Any = multiprocessing.get_context("fork") if forks else threading
        self._huge_image_lock, self._cancelled = context.Lock(), context.Event()
        pool: Executor = ThreadPoolExecutor(workers)
        if forks:
            pool = ProcessPoolExecutor(workers, context, _start_process, (self,))
        try:
            yield from pool.map(_scan_in_process if forks else self.scan_batch, batches)
        except BrokenExecutor:
            message = "A process that indexes the dataset was killed, perhaps for lack of memory."
            raise SeglabError(message) from None
        finally:
            self._cancelled.set()
            pool.shutdown(cancel_futures=True)

    def scan_batch(self, positions: Sequence[int]) -> Batch:
        """Measure samples in a worker. Return the results, and entries for the caller to cache."""
        stamps = {position: self._stamp_key(position) for position in positions}
        cached, entries = self._cache.get_many(stamps.values()), dict[bytes, bytes]()
        found = {position: cached[stamp] for position, stamp in stamps.items() if stamp in cached}
        for group, has_huge_image in self._read([at for at in positions if at not in found]):
            keys = {at: digest_of((self._content_options, group[at].hashes)) for at in group}
            cached = self._cache.get_many(keys.values())
            with self._huge_image_lock if has_huge_image else nullcontext():
                measure([group[at] for at in group if keys[at] not in cached], self._signatures)
            for (position, record), key in zip(group.items(), keys.values(), strict=True):
                found[position] = cached.get(key) or encode(record.row, record.tables)
                if record.signature:
                    entries[signature_key(record.row["pixels"])] = record.signature
                # A large TIFF is hashed and decoded in separate reads, and may change meanwhile.
                changed = record.on_disk and self._stamp_key(position) != stamps[position]
                if not (changed or record.row["failed"]):
                    entries[key] = entries[stamps[position] or key] = found[position]
        missing = encode(EMPTY_ROW | {"failed": True}, {})
        return [found.get(position, missing) for position in positions], entries

    def _stamp_key(self, position: int) -> bytes | None:
        """Return a sample's cache key, or None if its files' stamps cannot be trusted."""
        files = list(map(os.fspath, self._source.files(position)))
        stamp = stamp_of_all(files) if files else None
        return stamp and digest_of((self._stamp_options, files, stamp, self._source.name(position)))

    def _read(self, positions: list[int]) -> Iterator[tuple[dict[int, Record], bool]]:
        """Read samples in small groups, and say if one is huge. Missing samples are left out."""
        group, pixels = {}, 0
        for position in positions:
            with suppress(DataError):
                group[position] = record = Record(self._source.stored(position), self._reading)
                pixels += math.prod(record.stored.image.stored_size() or (GROUP_PIXELS,))
            if pixels >= GROUP_PIXELS:
                yield group, pixels > MAX_PIXELS_IN_PARALLEL
                group, pixels = {}, 0
                if self._cancelled.is_set():
                    return
        yield group, False


def _start_process(scanner: Scanner) -> None:
    """Set up a forked worker, so that its parent handles Ctrl-C and it exits with its parent."""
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
