"""The folder of decoded samples: what it holds, how much more it may hold, and clearing it.

    decoded/seglab-usage                bytes in all entries; never less than the truth
    decoded/seglab-ceiling              a lower limit, for a day after the disk or a quota was full
    decoded/<shelf>/about.json          one shelf for each data set, split and cached steps
    decoded/<shelf>/<xx>/<name>.sample  one entry for each sample

Files are made at their full size, and removed, only under one lock, so the total stays right with
any number of processes. They are filled outside it.
"""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from seglab.io.cache import is_lack_of_room, locked, room

SHELF_NAME = re.compile(r"[0-9a-f]{16}")
DRAWER_NAME = re.compile(r"[0-9a-f]{2}")
ENTRY_NAME = re.compile(r"[0-9a-f]{30}\.sample")
BLOCK = 4096
IDLE_SECONDS = 3600
"""A shelf that no run has read for this long may give way to another."""
LEAST_GIVEN_BACK = 2 * 10**9
CEILING_SECONDS = 24 * 3600


@dataclass(frozen=True)
class CachedSplit:
    """The entries of one data set, split and series of cached steps."""

    folder: Path

    @property
    def marker(self) -> Path:
        """The file that describes the shelf. Its time is that of the last use."""
        return self.folder / "about.json"

    def title(self) -> str:
        """What the shelf holds, in words."""
        try:
            return str(json.loads(self.marker.read_text())["title"])
        except (OSError, ValueError, KeyError, TypeError):
            return "unfinished"

    def last_used(self) -> float:
        """Seconds since the epoch, or 0 if unknown."""
        try:
            return self.marker.stat().st_mtime
        except OSError:
            return 0.0

    def entries(self) -> Iterator[Path]:
        """Every entry's file."""
        for drawer in _children(self.folder, DRAWER_NAME):
            yield from _children(drawer, ENTRY_NAME)

    def size(self) -> int:
        """The bytes that the entries take."""
        return sum(map(_occupied, self.entries()))

    def remove(self) -> None:
        """Delete the entries and the marker, then whichever folders that leaves empty."""
        for entry in self.entries():
            entry.unlink(missing_ok=True)
        if self.title() != "unfinished":
            self.marker.unlink(missing_ok=True)
        for folder in (*_children(self.folder, DRAWER_NAME), self.folder):
            with suppress(OSError):
                folder.rmdir()


class CacheStore:
    """All the shelves under one cache folder, which together keep within `limit` bytes."""

    def __init__(self, cache_folder: Path, limit: int = 0) -> None:
        self.folder = cache_folder.absolute() / "decoded"
        self.limit = limit
        self._ledger, self._lock = self.folder / "seglab-usage", self.folder / "seglab.lock"
        self._ceiling = self.folder / "seglab-ceiling"

    def shelves(self) -> list[CachedSplit]:
        """The shelves, least recently used first."""
        shelves = map(CachedSplit, _children(self.folder, SHELF_NAME))
        ours = [s for s in shelves if s.title() != "unfinished" or any(s.entries())]
        return sorted(ours, key=CachedSplit.last_used)

    def make_room(self, shelf: CachedSplit, title: str, wanted: int) -> int:
        """Clear idle shelves until `shelf` can hold `wanted` bytes. Returns how much it can."""
        with self._locked(seconds=30):
            self._describe(shelf, title)
            if wanted <= self._room(self._usage()):
                return wanted
            sizes = {each: each.size() for each in self.shelves()}
            own = sizes.get(shelf, 0)
            for other in list(sizes):
                fits = wanted - own <= self._room(sum(sizes.values()))
                if not fits and time.time() - other.last_used() > IDLE_SECONDS:
                    other.remove()
                    del sizes[other]
            self._record(sum(sizes.values()))
            return min(wanted, own + max(self._room(sum(sizes.values())), 0))

    def create(self, shelf: CachedSplit, title: str, entry: Path, size: int) -> BinaryIO | None:
        """A new file of `size` bytes in place of `entry`, or None if there is no room."""
        with self._locked():
            usage = self._usage()
            if old := _occupied(entry):
                entry.unlink()
                usage = self._record(usage - old)
            if in_blocks(size) > self._room(usage):
                return None
            if not entry.parent.is_dir():
                self._describe(shelf, title)
                entry.parent.mkdir(exist_ok=True)
            self._record(usage + in_blocks(size))
            try:
                return _allocate(entry, size)
            except OSError as error:
                if is_lack_of_room(error):
                    self._shrink()
                raise

    def give_way(self, to: Path) -> bool:
        """Make room for a folder's files, if they are on the same disk. Returns whether it did."""
        with suppress(OSError):
            if to.stat().st_dev == self.folder.stat().st_dev:
                with self._locked(seconds=30):
                    return self._shrink()
        return False

    def remove(self, shelf: CachedSplit) -> None:
        """Clear one shelf. Runs that are using it decode their files again."""
        with self._locked(seconds=30):
            shelf.remove()
            self._ledger.unlink(missing_ok=True)
            self._ceiling.unlink(missing_ok=True)

    def _shrink(self) -> bool:
        sizes = {entry: _occupied(entry) for shelf in self.shelves() for entry in shelf.entries()}
        usage = before = sum(sizes.values())
        ceiling = max(min(usage // 2, usage - LEAST_GIVEN_BACK), 0)
        for entry, size in sizes.items():
            if usage > ceiling:
                entry.unlink(missing_ok=True)
                usage -= size
        self._record(usage)
        with suppress(OSError):
            self._ceiling.write_text(str(ceiling))
        return usage < before

    def _locked(self, seconds: float = 5) -> AbstractContextManager[None]:
        if not self.folder.is_dir():  # Private, since the images may be.
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return locked(self._lock, seconds)

    def _describe(self, shelf: CachedSplit, title: str) -> None:
        shelf.folder.mkdir(exist_ok=True)
        shelf.marker.write_text(json.dumps({"title": title}))

    def _room(self, usage: int) -> int:
        limit = self.limit
        with suppress(OSError, ValueError):
            if time.time() - self._ceiling.stat().st_mtime < CEILING_SECONDS:
                limit = min(limit, int(self._ceiling.read_bytes()))
        return min(limit - usage, room(self.folder))

    def _usage(self) -> int:
        try:
            return int(self._ledger.read_bytes())
        except (FileNotFoundError, ValueError):
            return self._record(sum(shelf.size() for shelf in self.shelves()))

    def _record(self, usage: int) -> int:
        # Overwritten in place at a fixed width: truncating would make ext4 wait for the disk.
        with os.fdopen(os.open(self._ledger, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(b"%20d" % max(usage, 0))
        return usage


def _allocate(path: Path, size: int) -> BinaryIO:
    path.unlink(missing_ok=True)
    file = path.open("xb")
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.truncate(size)
    except OSError:
        file.close()
        path.unlink()
        raise
    return file


def _children(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    """What `folder` holds under names like seglab's own. Links are somebody else's."""
    try:
        with os.scandir(folder) as items:
            return [Path(i) for i in items if pattern.fullmatch(i.name) and not i.is_symlink()]
    except OSError:
        return []


def _occupied(path: Path) -> int:
    try:
        return in_blocks(path.stat().st_size)
    except OSError:
        return 0


def in_blocks(size: int) -> int:
    """The bytes that a file of this size takes on disk."""
    return -(-size // BLOCK) * BLOCK
