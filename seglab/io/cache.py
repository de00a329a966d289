"""The disk cache, which stores decoded samples, dataset indexes and generated files.

An entry is a folder `<root>/<kind>/<name>`. Its name is a hash of the entry's key and of
`code_version`, so an entry that another version of the code wrote is never read.

    <kind>/<name>/about.json           the entry's title; its mtime records the last use
    <kind>/<name>/seglab-files.txt     the files that seglab wrote, and so may delete
    decoded/<name>/<xx>/<hash>.sample  decoded samples, which are recognised by their names
    decoded/seglab-usage               the running total of bytes in the entries of every kind
    decoded/seglab-ceiling             a reduced size limit, for a day after a full disk or quota

When the limit is reached, entries are evicted in order of last use. An entry that was used in the
last hour, or that a running process has pinned, is never evicted. Decoded samples are optional, so
they get only the room that is left; all other entries are written regardless of the limit.
"""

import errno
import functools
import json
import os
import re
import shutil
import sys
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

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
"""Matches the cache files that seglab may delete although no manifest lists them.

They are decoded samples, an earlier release's database of hashes, and unfinished files.
"""
BLOCK = 4096
MAX_DISK_USAGE = 0.8
IDLE_SECONDS = 3600
MIN_BYTES_FREED = 2 * 10**9
CEILING_SECONDS = 24 * 3600

_pins: Counter[Path] = Counter()
"""For each cache entry's folder, how many times this process has protected it from eviction."""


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
        """The bytes that the cached files take on disk."""
        return sum(self.files().values())

    def last_used(self) -> float:
        """Return the Unix time at which this cache entry was last used, or 0 if unknown."""
        with suppress(OSError):
            return (self.folder / ABOUT).stat().st_mtime
        return 0.0

    def touch(self) -> None:
        """Mark this cache entry as just used, which delays its eviction."""
        with suppress(OSError):
            os.utime(self.folder / ABOUT)

    def create(self, names: Iterable[str] = ()) -> None:
        """Create the entry's folder, and save its title and its list of files (`names`)."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # Images may be private.
        self.folder.mkdir(exist_ok=True)
        (self.folder / ABOUT).write_text(json.dumps({"title": self.title}))
        (self.folder / MANIFEST).write_text("".join(f"{name}\n" for name in names), "utf-8")

    def is_complete(self) -> bool:
        """Whether this cache entry is fully written, with no temporary folder left in it."""
        return _bytes_on_disk(self.folder / MANIFEST) > 0 and not (self.folder / DRAFT).exists()

    def fill(self, write: Callable[[Path], None]) -> None:
        """Write this cache entry: `write` fills a temporary folder, whose files are moved in.

        The temporary folder is inside the entry, so that the leftovers of a killed process can be
        evicted and cleared like any cached file.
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

    def lock(self) -> FileLock:
        """Return the file lock that a process holds while it writes or deletes this entry."""
        return FileLock(self.folder.with_name(f".{self.folder.name}.lock"))

    def sample_path(self, key: bytes) -> str:
        """Return the path of the decoded sample with this 16-byte key."""
        return f"{self.folder}/{key[:1].hex()}/{key[1:].hex()}.sample"

    def shrink(self, excess: int) -> int:
        """Try to free `excess` bytes of this cache entry, and return how many were freed.

        Decoded samples are deleted one by one. Any other entry is removed entirely.
        """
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

    `enabled=False` turns off only the caching of decoded samples. Other data, such as dataset
    indexes, is always cached.
    """

    enabled: bool = True
    dir: Path | None = None
    max_gb: NonNegative = 50.0

    @property
    def root(self) -> Path:
        """The cache's folder: `cache.dir`, else `SEGLAB_CACHE_DIR`, else the OS's default."""
        folder = self.dir or os.environ.get("SEGLAB_CACHE_DIR")
        return Path(folder or platformdirs.user_cache_dir("seglab")).expanduser().absolute()

    @property
    def limit(self) -> int:
        """The cache's size limit (`max_gb`) in bytes."""
        return int(self.max_gb * 1e9)

    def entry(self, kind: str, key: object, title: str, code: Sequence[Any] = ()) -> Entry:
        """Return the cache entry (a folder, which may not exist yet) for `key`.

        `kind` is one of `KINDS`. The `repr` of `key` must cover every option and input that affects
        the content. `title` is shown by `seglab cache`. `code` lists the classes and functions that
        produce the content, so that editing them invalidates the entry.
        """
        name = digest_of((key, code_version(*code))).hex()[:16]
        return Entry(kind, self.root / kind / name, title)

    def entries(self) -> list[Entry]:
        """List all cache entries, even those of older releases, least recently used first."""
        patterns = [f"{kind}/[!.]*/{MANIFEST}" for kind in KINDS]
        patterns.append(f"{DECODED}/{'[0-9a-f]' * 16}/{ABOUT}")  # Earlier ones have no manifest.
        folders = {marker.parent for pattern in patterns for marker in self.root.glob(pattern)}
        entries = [Entry(f.parent.name, f, _stored_title(f) or f.name) for f in sorted(folders)]
        if (self.root / "contents/memory.sqlite").exists():
            entries.append(Entry("contents", self.root / "contents", "an earlier release's hashes"))
        return sorted((e for e in entries if not e.folder.is_symlink()), key=Entry.last_used)

    def generate(self, entry: Entry, write: Callable[[Path], None]) -> Path:
        """Return a cache entry's folder, first calling `write(folder)` if it is not cached.

        If several processes call this at once, one writes while the others wait. A failure leaves
        no entry.
        """
        self.pin(entry)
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
        """Yield a cache entry's folder, in which the caller may change the files `names`.

        The caller should first protect the entry from eviction with `pin`. At the end of the block,
        the entry's growth is counted against the cache's size limit. If the cache is not writable,
        no error is raised here, and the folder may not exist.
        """
        with suppress(OSError):
            if names and not entry.is_complete():
                entry.create(names)
        before = entry.size()
        yield entry.folder
        with suppress(OSError), self._locked():
            is_counted = (self._state / USAGE).exists()  # Otherwise `_usage` counts everything.
            if self._record(self._usage() + is_counted * (entry.size() - before)) > self.limit:
                self._evict(self.limit // 20)  # A margin, so that recounts are rare.

    def pin(self, entry: Entry, owner: object = None) -> None:
        """Protect an entry from eviction until `owner` is freed (by default, until exit)."""
        entry.touch()
        _count_pin(entry, 1)
        if owner is not None:
            weakref.finalize(owner, _count_pin, entry, -1).atexit = False

    def make_room(self, entry: Entry, wanted: int) -> int:
        """Evict other entries so `entry` can hold `wanted` bytes. Return how many bytes fit."""
        with self._locked():
            entry.create()
            if wanted <= self._room_for_samples(self._usage()):
                return wanted
            present = entry.size()
            self._evict(wanted - present)
            return min(wanted, present + max(self._room_for_samples(self._usage()), 0))

    def allocate(self, entry: Entry, file: Path, size: int) -> BinaryIO | None:
        """Create and open a cache file of `size` bytes. Return None if the cache is full.

        The file is for one decoded sample. It is created at its full size while the cache is
        locked, so the cache's byte count stays right with any number of processes. The caller
        writes the content after the lock is released.
        """
        with self._locked(seconds=5):
            if file.exists():  # It is stale or damaged.
                self._record(self._usage() - _bytes_on_disk(file))
                file.unlink()
            usage = self._usage()
            if in_blocks(size) > self._room_for_samples(usage):
                return None
            if not file.parent.is_dir():
                entry.create()
                file.parent.mkdir(exist_ok=True)
            self._record(usage + in_blocks(size))
            try:
                with file.open("xb") as created:
                    if hasattr(os, "posix_fallocate"):
                        os.posix_fallocate(created.fileno(), 0, size)
                    else:
                        created.truncate(size)
                return file.open("r+b")
            except OSError as error:
                file.unlink(missing_ok=True)
                if is_disk_full(error):
                    self._halve_samples()
                raise

    def free_space_for(self, folder: Path) -> bool:
        """Delete cached samples if they are on `folder`'s disk. Return whether any were deleted."""
        with suppress(OSError):
            if folder.stat().st_dev == self._state.stat().st_dev:
                with self._locked():
                    return self._halve_samples()
        return False

    def clear(self, entry: Entry) -> None:
        """Remove a cache entry, even one in use. A process that uses it will create it again."""
        with entry.lock():
            entry.delete()
        if self._state.is_dir():
            with self._locked():
                for name in (USAGE, CEILING):
                    (self._state / name).unlink(missing_ok=True)

    @functools.cached_property
    def _state(self) -> Path:
        """The folder that holds the cache's size counter and lock files. Users may share it."""
        return self.root / DECODED

    def _evict(self, wanted: int) -> None:
        """Evict unused entries until `wanted` more bytes fit, or no unused entry is left."""
        idle = (e for e in self.entries() if time.time() - e.last_used() > IDLE_SECONDS)
        unused = [entry for entry in idle if not _is_pinned(entry)]
        usage = self._usage(recount=True) if unused else 0
        for entry in unused:
            # Only decoded samples are evicted because the disk as a whole is nearly full.
            room = self._room_for_samples(usage) if entry.kind == DECODED else self.limit - usage
            if wanted > room and not _is_pinned(entry):  # A run may have started by now.
                usage = self._record(usage - entry.shrink(wanted - room))

    def _halve_samples(self) -> bool:
        """Recover from a full disk: delete half the cached samples, and stop growth for a day."""
        entries = [entry for entry in self.entries() if entry.kind == DECODED]
        excess, freed = max(sum(entry.size() for entry in entries) // 2, MIN_BYTES_FREED), 0
        for entry in entries:
            if freed < excess:
                freed += entry.shrink(excess - freed)
        with suppress(OSError):
            (self._state / CEILING).write_text(str(self._usage(recount=True)))
        return freed > 0

    def _room_for_samples(self, usage: int) -> int:
        limit, ceiling = self.limit, self._state / CEILING
        with suppress(OSError, ValueError):
            if time.time() - ceiling.stat().st_mtime < CEILING_SECONDS:
                limit = min(limit, int(ceiling.read_bytes()))
        return min(limit - usage, free_bytes(self._state))

    def _usage(self, recount: bool = False) -> int:
        """Return the bytes in the cache, by its running total or else by counting its files."""
        with suppress(FileNotFoundError, ValueError):
            if not recount:
                return int((self._state / USAGE).read_bytes())
        return self._record(sum(entry.size() for entry in self.entries()))

    def _record(self, usage: int) -> int:
        # Overwritten in place at a fixed width: truncating would make ext4 wait for the disk.
        descriptor = os.open(self._state / USAGE, os.O_WRONLY | os.O_CREAT, 0o666)
        with os.fdopen(descriptor, "wb") as file:
            file.write(b"%20d" % max(usage, 0))
        return usage

    @contextmanager
    def _locked(self, seconds: float = 30) -> Iterator[None]:
        """Lock the cache's byte count, or raise TimeoutError after waiting `seconds`.

        This uses `flock` directly where it can. The lock is taken for every newly cached sample,
        and the `filelock` package takes longer than decoding a JPEG.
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
                    raise TimeoutError(f"{file} is locked by another process.")
                time.sleep(0.0005)
            yield


def _count_pin(entry: Entry, change: int) -> None:
    _pins[entry.folder] += change
    if change > 0 or not _pins[entry.folder]:
        _lock_byte(entry, "LOCK_SH" if change > 0 else "LOCK_UN")


def _is_pinned(entry: Entry) -> bool:
    """Whether this process or another one has pinned an entry."""
    is_free = not _pins[entry.folder] and _lock_byte(entry, "LOCK_EX")
    return not (is_free and _lock_byte(entry, "LOCK_UN"))


def _lock_byte(entry: Entry, operation: Literal["LOCK_SH", "LOCK_EX", "LOCK_UN"]) -> bool:
    """Try to change the lock that tells other processes that `entry` is pinned.

    Each entry locks one byte of a shared file, so a process needs only one open file for all.
    """
    if sys.platform == "win32":  # There, a file that is open cannot be deleted.
        return True
    file = entry.folder.parents[1] / DECODED / "seglab-pins.lock"
    offset = zlib.crc32(f"{entry.kind}/{entry.folder.name}".encode())
    flags = getattr(fcntl, operation) | (0 if operation == "LOCK_UN" else fcntl.LOCK_NB)
    with suppress(OSError):
        if operation != "LOCK_UN" and not file.exists():
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.touch()
        fcntl.lockf(_OpenFile(file, file.stat().st_ino).descriptor, flags, 1, offset)
        return True
    return False


@functools.lru_cache(maxsize=16)
class _OpenFile:
    """Holds a lock file open, because closing it would release this process's locks on it."""

    def __init__(self, file: Path, inode: int) -> None:
        self.descriptor = os.open(file, os.O_RDWR)
        weakref.finalize(self, os.close, self.descriptor)


def free_bytes(folder: Path, max_usage: float = MAX_DISK_USAGE) -> int:
    """Return how many bytes fit on `folder`'s disk until `df` shows it as `max_usage` full."""
    usage = shutil.disk_usage(folder)
    return int(max_usage * (usage.used + usage.free)) - usage.used


def is_disk_full(error: BaseException | None) -> bool:
    """Whether an error, or one that led to it, was caused by a full disk or quota."""
    while error is not None and getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
        error = error.__context__
    return error is not None


def in_blocks(size: int) -> int:
    """Round a file size up to whole disk blocks, giving the bytes that it takes on disk."""
    return -(-size // BLOCK) * BLOCK


def _bytes_on_disk(file: Path) -> int:
    with suppress(OSError):
        return in_blocks(file.stat().st_size)
    return 0


def _stored_title(folder: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((folder / ABOUT).read_text())["title"])
    return None
