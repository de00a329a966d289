"""What the caches need of a disk: its room, its kind, and a lock."""

from __future__ import annotations

import errno
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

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
