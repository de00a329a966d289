"""The disk cache, which stores decoded samples, dataset indexes and generated files.

An entry is a folder `<root>/<kind>/<name>`. Its name is a hash of the entry's key and of
`code_version`, so an entry that another version of the code wrote is never read.

    <kind>/<name>/about.json           the entry's title; its mtime records the last use
    <kind>/<name>/seglab-files.txt     the files that seglab wrote, and so may delete
    decoded/<name>/<xx>/<hash>.sample  decoded samples, which are recognised by their names
    decoded/seglab-usage               the running total of bytes in the entries of every kind
    decoded/seglab-ceiling             a reduced size limit, for a day after a full disk or quota

At the size limit, entries that were not used for an hour are evicted, the oldest first. Decoded
samples are optional, so they get only the room that is left; all other entries are written
regardless of the limit. Any entry may be deleted while in use, so its reader must recreate it.
"""

import errno
import functools
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs
from filelock import FileLock

from seglab.core.errors import DataError
from seglab.core.value_ranges import NonNegative
from seglab.io.cache_keys import code_version, digest_of

if sys.platform != "win32":
    import fcntl

DECODED = "decoded"
KINDS = (DECODED, "annotations", "demo", "index", "records")
ABOUT, MANIFEST, DRAFT = "about.json", "seglab-files.txt", ".seglab-draft"
USAGE, CEILING = "seglab-usage", "seglab-ceiling"
UNLISTED_FILE = re.compile(r"[0-9a-f]{2}/[0-9a-f]{30}\.sample|memory\.sqlite|\.seglab-draft/.+")
"""seglab's files that no manifest lists: samples, an earlier release's hashes, and drafts."""
BLOCK = 4096
MAX_DISK_USAGE = 0.8
IDLE_SECONDS = 3600
MIN_BYTES_FREED = 2 * 10**9
CEILING_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Entry:
    """One folder in the disk cache. Files that a user has put in it are never deleted."""

    kind: str
    folder: Path
    title: str

    def files(self) -> dict[Path, int]:
        """Map each file that seglab cached in this entry to its bytes on disk. Skip symlinks."""
        listed, sizes = set(), {}
        with suppress(OSError, ValueError):
            listed = set((self.folder / MANIFEST).read_text("utf-8").splitlines())
        for folder, _, names in os.walk(self.folder):
            prefix = "".join(f"{part}/" for part in Path(folder).relative_to(self.folder).parts)
            for name in names:
                is_ours = prefix + name in listed or UNLISTED_FILE.fullmatch(prefix + name)
                if is_ours and not (file := Path(folder, name)).is_symlink():
                    sizes[file] = _bytes_on_disk(file)
        return sizes

    def size(self) -> int:
        return sum(self.files().values())

    def last_used(self) -> float:
        with suppress(OSError):
            return (self.folder / ABOUT).stat().st_mtime
        return 0.0

    def touch(self) -> None:
        with suppress(OSError):
            os.utime(self.folder / ABOUT)

    def lock(self) -> FileLock:
        return FileLock(self.folder.with_name(f".{self.folder.name}.lock"))

    def create(self, names: Iterable[str] = ()) -> None:
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # Images may be private.
        self.folder.mkdir(exist_ok=True)
        (self.folder / ABOUT).write_text(json.dumps({"title": self.title}))
        (self.folder / MANIFEST).write_text("".join(f"{name}\n" for name in names), "utf-8")

    def is_complete(self) -> bool:
        return _bytes_on_disk(self.folder / MANIFEST) > 0 and not (self.folder / DRAFT).exists()

    def fill(self, write: Callable[[Path], None]) -> None:
        """Let `write` fill a draft folder, and move its files into this entry.

        The draft is inside the entry, so a killed process's leftovers are evicted like any file.
        """
        draft = self.folder / DRAFT
        try:
            self.delete()
            self.create()
            draft.mkdir(exist_ok=True)
            write(draft)
            files = filter(Path.is_file, draft.rglob("*"))
            names = [file.relative_to(draft).as_posix() for file in files]
            self.create(names)
            for name in names:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).replace(self.folder / name)
        except BaseException:
            self.delete()
            raise
        shutil.rmtree(draft)

    def shrink(self, excess: int) -> int:
        """Free `excess` bytes of decoded samples, or all of another entry. Return the bytes."""
        files, freed = self.files(), 0
        with suppress(PermissionError):  # The files are another user's, or open on Windows.
            if self.kind != DECODED or sum(files.values()) <= excess:
                with self.lock():
                    self.delete()
                return sum(files.values())
            for file, size in files.items():
                if freed < excess:
                    file.unlink(missing_ok=True)
                    freed += size
        return freed

    def delete(self) -> None:
        """Delete the files that seglab cached in this entry, and any folders left empty."""
        markers = [MANIFEST, ABOUT] if _stored_title(self.folder) else [MANIFEST]
        for file in [*(self.folder / name for name in markers), *self.files()]:
            file.unlink(missing_ok=True)
        for folder, _, _ in os.walk(self.folder, topdown=False):
            with suppress(OSError):  # It holds a user's files.
                Path(folder).rmdir()


@dataclass(frozen=True, kw_only=True)
class Cache:
    """The disk cache, with its `cache.*` options. Constructing one does not touch the disk.

    `enabled=False` turns off only the caching of decoded samples.
    """

    enabled: bool = True
    dir: Path | None = None
    max_gb: NonNegative = 50.0

    @property
    def root(self) -> Path:
        folder = self.dir or os.environ.get("SEGLAB_CACHE_DIR")
        return Path(folder or platformdirs.user_cache_dir("seglab")).expanduser().absolute()

    @property
    def limit(self) -> int:
        """`max_gb` in bytes."""
        return int(self.max_gb * 1e9)

    def entry(self, kind: str, key: object, title: str, code: Sequence[Any] = ()) -> Entry:
        """Return the entry for `key`, which may not exist yet, and mark it as just used.

        `kind` is one of `KINDS`. The `repr` of `key` must cover every option and input that affects
        the content. `title` is shown by `seglab cache`. `code` lists the classes and functions that
        produce the content, so that editing them invalidates the entry.
        """
        name = digest_of((key, code_version(*code))).hex()[:16]
        entry = Entry(kind, self.root / kind / name, title)
        entry.touch()
        return entry

    def entries(self) -> list[Entry]:
        """List all cache entries, even those of older releases, least recently used first."""
        patterns = [f"{kind}/[!.]*/{MANIFEST}" for kind in KINDS]
        patterns += [f"{DECODED}/{'[0-9a-f]' * 16}/{ABOUT}", "contents/memory.sqlite"]  # Older.
        folders = {marker.parent for pattern in patterns for marker in self.root.glob(pattern)}
        entries = (
            Entry(
                folder.relative_to(self.root).parts[0], folder, _stored_title(folder) or folder.name
            )
            for folder in sorted(folders)
            if not folder.is_symlink()
        )
        return sorted(entries, key=Entry.last_used)

    def generate(self, entry: Entry, write: Callable[[Path], None]) -> Path:
        """Return an entry's folder, first calling `write(folder)` if it is not cached.

        Of several processes, one writes while the others wait. A failure leaves no entry.
        """
        if entry.is_complete():
            return entry.folder
        try:
            entry.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self.updating(entry), entry.lock():
                if not entry.is_complete():
                    entry.fill(write)
        except OSError as error:
            raise DataError(
                f"Cannot write to {entry.folder.parent}: {error.strerror or error}. "
                "Make room there, or set cache.dir or SEGLAB_CACHE_DIR to another folder."
            ) from None
        return entry.folder

    @contextmanager
    def updating(self, entry: Entry, *names: str) -> Iterator[Path]:
        """Yield an entry's folder to change the files `names` in, and then count its growth.

        If the cache is not writable, no error is raised here, and the folder may not exist.
        """
        with suppress(OSError):
            if names and not entry.is_complete():
                entry.create(names)
        entry.touch()
        before = entry.size()
        yield entry.folder
        with suppress(OSError), self._locked():
            is_counted = (self._state / USAGE).exists()  # Otherwise `_usage` counts everything.
            if self._record(self._usage() + is_counted * (entry.size() - before)) > self.limit:
                self._evict(0, time.time(), keep=entry)

    def allocate(self, entry: Entry, file: Path, size: int, began: float) -> BinaryIO:
        """Create and open a decoded sample's file of `size` bytes. Raise OSError if it has no room.

        The file gets its full size while the cache is locked, so the byte count stays right with
        any number of processes. Only entries that were idle when the run `began` give way to it.
        """
        blocks = _in_blocks(size)
        with self._locked(seconds=5):
            if file.exists():  # It is stale or damaged.
                self._record(self._usage() - _bytes_on_disk(file))
                file.unlink()
            if blocks > self._room_for_samples(usage := self._usage()):
                self._evict(blocks, began, keep=entry)
                if blocks > self._room_for_samples(usage := self._usage()):
                    raise OSError(f"it is at its limit, or its disk is {MAX_DISK_USAGE:.0%} full")
            if not file.parent.is_dir():
                entry.create()
                file.parent.mkdir(exist_ok=True)
            self._record(usage + blocks)
            with file.open("xb") as created:
                if hasattr(os, "posix_fallocate"):  # It makes the write a fifth quicker on ext4.
                    os.posix_fallocate(created.fileno(), 0, size)
                else:
                    created.truncate(size)
            return file.open("r+b")

    def free_space_for(self, folder: Path) -> bool:
        """Recover from `folder`'s full disk: halve the cached samples, and stop growth for a day.

        Returns whether anything was deleted. Nothing is if the cache is on another disk.
        """
        freed = 0
        with suppress(OSError):
            if folder.stat().st_dev != self._state.stat().st_dev:
                return False
            with self._locked():
                entries = [entry for entry in self.entries() if entry.kind == DECODED]
                excess = max(sum(map(Entry.size, entries)) // 2, MIN_BYTES_FREED)
                for entry in entries:
                    if freed < excess:
                        freed += entry.shrink(excess - freed)
                (self._state / CEILING).write_text(str(self._recount()))
        return freed > 0

    def clear(self, entry: Entry) -> None:
        """Remove an entry, even one in use."""
        with entry.lock():
            entry.delete()
        if self._state.is_dir():
            with self._locked():
                for name in (USAGE, CEILING):
                    (self._state / name).unlink(missing_ok=True)

    @functools.cached_property
    def _state(self) -> Path:
        """The folder that holds the cache's byte count and its lock. Users may share it."""
        return self.root / DECODED

    def _evict(self, wanted: int, now: float, keep: Entry) -> None:
        """Evict entries that are idle at time `now`, until `wanted` more bytes fit."""
        wanted = max(wanted, self.limit // 20)  # A margin, so that recounts are rare.
        is_full = self._usage() + wanted > self.limit
        idle = [
            entry
            for entry in self.entries()
            if entry.folder != keep.folder and now - entry.last_used() > IDLE_SECONDS
            if is_full or entry.kind == DECODED  # Only samples give way to a nearly full disk.
        ]
        usage = self._recount() if idle else 0
        for entry in idle:
            room = self._room_for_samples(usage) if entry.kind == DECODED else self.limit - usage
            if wanted > room:
                usage = self._record(usage - entry.shrink(wanted - room))

    def _room_for_samples(self, usage: int) -> int:
        limit, ceiling = self.limit, self._state / CEILING
        with suppress(OSError, ValueError):
            if time.time() - ceiling.stat().st_mtime < CEILING_SECONDS:
                limit = min(limit, int(ceiling.read_bytes()))
        return min(limit - usage, free_bytes(self._state))

    def _usage(self) -> int:
        with suppress(FileNotFoundError, ValueError):
            return int((self._state / USAGE).read_bytes())
        return self._recount()

    def _recount(self) -> int:
        return self._record(sum(map(Entry.size, self.entries())))

    def _record(self, usage: int) -> int:
        # Overwritten in place at a fixed width: truncating would make ext4 wait for the disk.
        descriptor = os.open(self._state / USAGE, os.O_WRONLY | os.O_CREAT, 0o666)
        with os.fdopen(descriptor, "wb") as file:
            file.write(b"%20d" % max(usage, 0))
        return usage

    @contextmanager
    def _locked(self, seconds: float = 30) -> Iterator[None]:
        """Lock the cache's byte count, or raise TimeoutError after waiting `seconds`.

        Every newly cached sample takes this lock, and `filelock` is slower than a small JPEG.
        """
        self._state.mkdir(mode=0o700, parents=True, exist_ok=True)
        file, deadline = self._state / "seglab.lock", time.monotonic() + seconds
        if sys.platform == "win32":
            with FileLock(file, seconds):
                yield
            return
        with file.open("ab", buffering=0) as handle:
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{file} is locked by another process")
                time.sleep(0.0005)
            yield


def free_bytes(folder: Path, max_usage: float = MAX_DISK_USAGE) -> int:
    """Return how many bytes fit on `folder`'s disk until `df` shows it as `max_usage` full."""
    usage = shutil.disk_usage(folder)
    return int(max_usage * (usage.used + usage.free)) - usage.used


def is_disk_full(error: BaseException | None) -> bool:
    """Whether an error, or one that led to it, was caused by a full disk or quota."""
    while error is not None and getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
        error = error.__context__
    return error is not None


def _in_blocks(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _bytes_on_disk(file: Path) -> int:
    with suppress(OSError):
        return _in_blocks(file.stat().st_size)
    return 0


def _stored_title(folder: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((folder / ABOUT).read_text())["title"])
    return None
