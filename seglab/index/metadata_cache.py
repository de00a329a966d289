"""Remembering what was worked out about a file, so that it is read only once."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from seglab.core.console import with_progress
from seglab.core.parallel import in_parallel

FILE = Path("contents", "memory.sqlite")
"""Below the cache folder."""
ROWS_AT_ONCE = 500
SECONDS_TO_WAIT_FOR_LOCK = 10


class MetadataCache:
    """A table of keys and values in the cache folder. If it fails, the work is done again."""

    def __init__(self, cache_folder: Path) -> None:
        self._file = cache_folder.expanduser() / FILE

    def values(
        self,
        keys: Sequence[bytes | None],
        work: Callable[[int], bytes],
        title: str,
        threads: int | None = None,
    ) -> Iterator[tuple[int, bytes]]:
        """Each key's position and value, in any order. `work` is given the positions not known.

        Neither a key of None nor an empty value, which stands for a failure, is remembered.
        """
        unknown = []
        for start in range(0, len(keys), ROWS_AT_ONCE):
            some = keys[start : start + ROWS_AT_ONCE]
            known = self.recall(some)
            for position, key in enumerate(some, start):
                if key in known:
                    yield position, known[key]
                else:
                    unknown.append(position)
        if not unknown:
            return
        fresh: dict[bytes, bytes] = {}
        results = with_progress(in_parallel(work, unknown, threads), len(unknown), title)
        for value, position in zip(results, unknown, strict=True):
            yield position, value
            if (key := keys[position]) is not None and value:
                fresh[key] = value
            if len(fresh) == ROWS_AT_ONCE:  # So that a stopped command keeps what it has done.
                self.keep(fresh)
                fresh = {}
        self.keep(fresh)

    def recall(self, keys: Sequence[bytes | None]) -> dict[bytes, bytes]:
        """The values of those keys that are known."""
        marks = ",".join("?" * len(keys))
        query = f"SELECT key, value FROM memory WHERE key IN ({marks})"
        return dict(self._run(lambda database: database.execute(query, keys)))

    def keep(self, entries: dict[bytes, bytes]) -> None:
        """Remember values by their keys."""
        query = "INSERT OR REPLACE INTO memory VALUES (?, ?)"
        self._run(lambda database: database.executemany(query, entries.items()))

    get_many, put_many = recall, keep

    def _run(
        self, query: Callable[[sqlite3.Connection], sqlite3.Cursor]
    ) -> list[tuple[bytes, bytes]]:
        try:
            self._file.parent.parent.mkdir(parents=True, exist_ok=True)
            self._file.parent.mkdir(mode=0o700, exist_ok=True)  # It holds thumbnails.
            with (
                closing(sqlite3.connect(self._file, timeout=SECONDS_TO_WAIT_FOR_LOCK)) as database,
                database,
            ):
                database.execute("CREATE TABLE IF NOT EXISTS memory (key BLOB PRIMARY KEY, value)")
                return query(database).fetchall()
        except (OSError, sqlite3.OperationalError):  # Full, read-only or locked.
            return []
        except sqlite3.DatabaseError:  # Damaged.
            with suppress(OSError):
                self._file.unlink()
            return []
