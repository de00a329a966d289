"""What the caches need to know about a disk."""

from __future__ import annotations

import shutil
from pathlib import Path

FULLEST = 0.8
MOUNTS = Path("/proc/self/mounts")
LOCAL_FILE_SYSTEMS = {"btrfs", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


def room(folder: Path, fullest: float = FULLEST) -> int:
    """The bytes that may be added before the disk is `fullest` full, as `df` counts it."""
    usage = shutil.disk_usage(folder)
    return int(fullest * (usage.used + usage.free)) - usage.used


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
