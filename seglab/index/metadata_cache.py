"""A key-value store on disk for results computed from a dataset, such as hashes and statistics."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from functools import cached_property
from typing import Any

from seglab.io.cache import Cache, Entry
from seglab.io.cache_keys import digest_of

FILE = "index.sqlite"
KEYS_PER_QUERY = 500
LOCK_TIMEOUT_SECONDS = 10
EVICT_OLDER_HALF = "DELETE FROM data WHERE rowid <= (SELECT avg(rowid) FROM data)"
"""Every run uses the file, so the disk cache never evicts it, and it must limit its own size."""


class MetadataCache:
    """A persistent key-value store for dataset hashes and statistics, in one SQLite file.

    All datasets share the file, so a dataset that was moved still finds its entries. The cache
    never raises: if the disk is full, read-only or locked, values are computed again.
    """

    def __init__(self, disk: Cache) -> None:
        self.disk = disk
        self.loaded: dict[object, Any] = {}
        """Scan results held in memory. Their files are not checked for changes again."""
        self._has_written = False

    def get_many(self, keys: Iterable[bytes | None]) -> dict[bytes, bytes]:
        """Return {key: value} for those of `keys` that are in the cache."""
        wanted, found = list(keys), dict[bytes, bytes]()
        with suppress(sqlite3.Error), closing(self._connect("rw")) as database:
            for start in range(0, len(wanted), KEYS_PER_QUERY):
                some = wanted[start : start + KEYS_PER_QUERY]
                query = f"SELECT key, value FROM data WHERE key IN ({','.join('?' * len(some))})"
                found.update(database.execute(query, some))
        return found

    def put_many(self, values: Mapping[bytes, bytes]) -> None:
        if not values:
            return
        with self.disk.updating(self._entry, FILE, f"{FILE}-journal") as folder:
            try:
                with closing(self._connect("rwc")) as database, database:
                    database.execute("PRAGMA auto_vacuum = FULL")  # Deleting shrinks the file.
                    database.execute("CREATE TABLE IF NOT EXISTS data(key BLOB PRIMARY KEY, value)")
                    if not self._has_written and self._entry.size() > self.disk.limit:
                        database.execute(EVICT_OLDER_HALF)
                    self._has_written = True
                    database.executemany("REPLACE INTO data VALUES (?, ?)", values.items())
            except (sqlite3.OperationalError, sqlite3.DataError, OverflowError):
                pass  # The disk is full, read-only or locked, or a value is over SQLite's 1 GB.
            except sqlite3.DatabaseError:  # The file is damaged.
                with suppress(OSError):
                    (folder / FILE).unlink()

    def memoize(self, inputs: object, compute: Callable[[], Any]) -> Any:
        """Return the cached result for `inputs`, or call `compute()` and cache its result.

        The key is `repr(inputs)`. The result is stored as JSON, so tuples come back as lists.
        """
        key = digest_of(inputs)
        if (value := self.get_many([key]).get(key)) is None:
            value = json.dumps(compute()).encode()
            self.put_many({key: value})
        return json.loads(value)

    @cached_property
    def _entry(self) -> Entry:
        return self.disk.entry("index", FILE, "hashes and statistics of dataset files")

    def _connect(self, mode: str) -> sqlite3.Connection:
        uri = f"{(self._entry.folder / FILE).as_uri()}?mode={mode}"
        return sqlite3.connect(uri, timeout=LOCK_TIMEOUT_SECONDS, uri=True)
