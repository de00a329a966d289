"""Data that seglab makes for itself in the cache folder, once, whoever else is asking."""

from __future__ import annotations

import errno
import hashlib
import itertools
import marshal
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path

from filelock import FileLock

from seglab.core.errors import DataError
from seglab.core.locations import cache_folder

STATE = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")
FILES_AT_ONCE = 4096


def stamp_of(states: Sequence[os.stat_result]) -> bytes:
    """Changes with the files. Unlike the modification time, the change time cannot be set back."""
    return digest_of(list(map(STATE, states)))


def stamp_of_all(files: Iterable[str | os.PathLike[str]]) -> bytes | None:
    """The same for very many files. None if one is missing, or is not settled."""
    digest, states = hashlib.blake2b(digest_size=16), map(os.stat, files)
    try:
        while some := list(itertools.islice(states, FILES_AT_ONCE)):
            if not all(map(is_settled, some)):
                return None
            digest.update(marshal.dumps(list(map(STATE, some)), 2))
    except OSError:
        return None
    return digest.digest()


def is_settled(state: os.stat_result) -> bool:
    """False for a file so new that a further change might not move its clock."""
    tick = 0.02 if state.st_ctime_ns % 10**9 else 2.0
    return abs(time.time() - state.st_ctime) > tick


def digest_of(value: object) -> bytes:
    """Sixteen bytes that stand for a value's text."""
    return hashlib.blake2b(repr(value).encode(), digest_size=16).digest()


if sys.platform != "win32":
    import fcntl

FULLEST = 0.8
SECONDS_BETWEEN_TRIES = 0.0005
MOUNTS = Path("/proc/self/mounts")
LOCAL_FILE_SYSTEMS = {"btrfs", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


def room(folder: Path, fullest: float = FULLEST) -> int:
    """The bytes that may be added before the disk is `fullest` full, as `df` counts it."""
    usage = shutil.disk_usage(folder)
    return int(fullest * (usage.used + usage.free)) - usage.used


def is_lack_of_room(error: BaseException | None) -> bool:
    """Whether an error came of a full disk or quota. Nothing tells of a quota beforehand."""
    while error is not None and getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
        error = error.__context__
    return error is not None


def is_local(folder: Path) -> bool:
    """Whether a file here is sure to stay readable after somebody else deletes it."""
    try:
        mounts = [line.split()[1:3] for line in MOUNTS.read_text(errors="replace").splitlines()]
    except OSError:
        return False
    kinds = {Path(point.replace(r"\040", " ")): kind for point, kind in mounts}
    folder = folder.resolve()
    nearest = next((place for place in (folder, *folder.parents) if place in kinds), None)
    return nearest is not None and kinds[nearest] in LOCAL_FILE_SYSTEMS


@contextmanager
def locked(file: Path, seconds: float) -> Iterator[None]:
    """Hold a lock between processes, or raise TimeoutError.

    It is taken for every new cache entry, and `filelock` takes longer than decoding a JPEG.
    """
    if sys.platform == "win32":
        with FileLock(file, seconds):
            yield
        return
    deadline = time.monotonic() + seconds
    with file.open("ab", buffering=0) as handle:
        while not _try_to_lock(handle.fileno()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{file} is locked by another process.")
            time.sleep(SECONDS_BETWEEN_TRIES)
        yield


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


MANIFEST = "seglab-files.txt"
"""Arrives last, so marks a folder as complete. It lists all that `seglab cache` may delete."""


def generated(kind: str, name: str, write: Callable[[Path], None]) -> Path:
    """The folder `<cache>/<kind>/<name>`, filled by `write` on first use."""
    folder = cache_folder() / kind / name
    if (folder / MANIFEST).exists():
        return folder
    draft = folder.with_name(f".{name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{name}.lock")):
            if not (folder / MANIFEST).exists():
                _write_then_move(write, draft, folder)
    except OSError as error:
        raise DataError(
            f"Cannot write to {folder.parent}: {error.strerror or error}. "
            "Make room there, or set SEGLAB_CACHE_DIR to another folder."
        ) from None
    return folder


def _write_then_move(write: Callable[[Path], None], draft: Path, folder: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        write(draft)
        files = sorted(path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
        (draft / MANIFEST).write_text("".join(f"{file.as_posix()}\n" for file in files), "utf-8")
        for file in (*files, Path(MANIFEST)):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (draft / file).replace(folder / file)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
