"""`use_worker_cache`: a copy of the dataset on each machine's local disk."""

from __future__ import annotations

import filecmp
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from rich.filesize import decimal
from rich.progress import track

from seglab.core.console import Console
from seglab.core.errors import ConfigError, DataError
from seglab.io.cache import MAX_DISK_USAGE, free_bytes

if TYPE_CHECKING:  # `seglab cache` does not need the image libraries.
    from seglab.data.options import LoaderOptions
    from seglab.sources.base import DataSet

log = logging.getLogger(__name__)

LOCK, MARKER, PARTIAL = ".seglab-lock", ".seglab-copy", ".seglab-partial"
Listing = dict[str, os.stat_result]


def default_root() -> Path:
    """A folder under `TMPDIR`, which on clusters is on the node's local disk."""
    root = Path(tempfile.gettempdir(), "seglab-worker-cache")
    if hasattr(os, "getuid"):  # Elsewhere each user has a temporary folder of their own.
        root = root.with_name(f"{root.name}-{os.getuid()}")
        if root.exists() and root.lstat().st_uid != os.getuid():
            raise ConfigError(f"{root} belongs to another user. Set loader.worker_cache_root.")
    return root


def local_copy(
    source: Path, root: Path, *, max_usage: float = MAX_DISK_USAGE, force: bool = False
) -> Path:
    """Bring the copy of `source` under `root` up to date, and return it."""
    source, root = source.resolve(), root.resolve()
    if source.is_relative_to(root) or root.is_relative_to(source):
        raise ConfigError(
            f"The data ({source}) and the worker cache ({root}) lie one inside the other. "
            "Set loader.worker_cache_root to another folder, or loader.use_worker_cache=false."
        )
    copy = root / source.relative_to(source.anchor)
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(_beside(copy, LOCK)):
            _claim(copy)
            _update(source, copy, max_usage, force)
    except OSError as error:
        raise DataError(
            f"Cannot copy {source} to the worker cache: {error}.\n"
            "Set loader.worker_cache_root to a local folder that you may write to."
        ) from None
    return copy


def copies(root: Path) -> Iterator[Path]:
    """The copies that seglab has made under `root`, except those nested in other copies."""
    for folder, subfolders, names in os.walk(root):
        marked = [name.removesuffix(MARKER) for name in names if name.endswith(MARKER)]
        yield from (Path(folder, name) for name in marked if name in subfolders)
        subfolders[:] = [name for name in subfolders if name not in marked]


def remove(copy: Path) -> None:
    """Delete a copy that `copies` found."""
    with FileLock(_beside(copy, LOCK)):
        shutil.rmtree(copy)
        _beside(copy, MARKER).unlink()


def listing(folder: Path) -> Listing:
    """Stat every file and folder by relative path, following links. Folders end in a slash."""
    found: Listing = {}

    def visit(place: Path, prefix: str, above: frozenset[tuple[int, int]]) -> None:
        for item in os.scandir(place):
            if item.name.endswith((LOCK, MARKER)):
                continue
            if item.is_file():
                found[prefix + item.name] = item.stat()
            elif item.is_dir():
                state = item.stat()
                if (identity := (state.st_dev, state.st_ino)) not in above:  # Skip a link cycle.
                    found[f"{prefix}{item.name}/"] = state
                    visit(Path(item), f"{prefix}{item.name}/", above | {identity})

    top = folder.stat()
    visit(folder, "", frozenset([(top.st_dev, top.st_ino)]))
    return found


def file_sizes(files: Listing) -> list[int]:
    """The size of each file in a listing."""
    return [state.st_size for name, state in files.items() if not name.endswith("/")]


def _beside(copy: Path, suffix: str) -> Path:
    return copy.with_name(copy.name + suffix)


def _claim(copy: Path) -> None:
    """Mark the folder as a copy, unless it holds files that seglab did not put there."""
    if any(_beside(place, MARKER).exists() for place in (copy, *copy.parents) if place.name):
        copy.mkdir(exist_ok=True)
        return
    if copy.exists():
        ours = tuple(f"{inner.relative_to(copy).as_posix()}/" for inner in copies(copy))
        names = [name for name in listing(copy) if not name.endswith("/")]
        if copy.is_symlink() or any(not name.startswith(ours) for name in names):
            raise DataError(
                f"The worker cache would overwrite {copy}, which seglab did not make. "
                "Move it away, or set loader.worker_cache_root to another folder."
            )
    _beside(copy, MARKER).touch()
    copy.mkdir(exist_ok=True)


def _update(source: Path, copy: Path, max_usage: float, force: bool) -> None:
    """Copy changed files one by one, so a killed copy can resume and readers miss no file."""
    wanted, present = listing(source), listing(copy)
    surplus = sorted(present.keys() - wanted.keys(), reverse=True)
    missing = [
        name
        for name in sorted(wanted)
        if force or not _is_up_to_date(source, copy, name, wanted[name], present.get(name))
    ]
    if not surplus and not missing:
        log.info("Reading from the worker cache in %s.", copy)
        return
    size = sum(file_sizes(wanted))
    _check_room(source, copy, size, sum(file_sizes(present)), max_usage)
    log.info("Copying %s (%s) to the worker cache in %s.", source, decimal(size), copy)
    for name in surplus:
        if name.endswith("/"):
            shutil.rmtree(copy / name)
        else:
            (copy / name).unlink()
    console = Console(stderr=True)
    quiet = not console.is_terminal
    for name in track(missing, "Copying", console=console, transient=True, disable=quiet):
        if name.endswith("/"):
            (copy / name).mkdir(exist_ok=True)
        else:
            _copy_file(source / name, copy / name)


def _is_up_to_date(
    source: Path, copy: Path, name: str, wanted: os.stat_result, present: os.stat_result | None
) -> bool:
    if present is None or name.endswith("/"):
        return present is not None
    if wanted.st_size != present.st_size:
        return False
    if wanted.st_mtime_ns == present.st_mtime_ns:
        return True
    filecmp.clear_cache()
    return filecmp.cmp(source / name, copy / name, shallow=False)


def _check_room(source: Path, copy: Path, wanted: int, present: int, max_usage: float) -> None:
    free = free_bytes(copy, max_usage) + present
    if wanted > free:
        raise DataError(
            f"{source} takes {decimal(wanted)}, but the worker cache in {copy} has room for "
            f"{decimal(max(free, 0))} before its disk is {max_usage:.0%} full.\n"
            "Free some space, set loader.worker_cache_root to a larger disk, "
            "or set loader.use_worker_cache=false."
        )


def _copy_file(source: Path, copy: Path) -> None:
    partial = _beside(copy, PARTIAL)
    try:
        shutil.copy2(source, partial)
        partial.replace(copy)
    finally:
        with suppress(OSError):
            partial.unlink()


def readable_dataset(dataset: DataSet, options: LoaderOptions) -> DataSet:
    """Generate synthetic files or update the local copy if needed; return the dataset to read."""
    folder = dataset.folder()
    if not options.use_worker_cache:
        return dataset
    if folder == Path() and dataset.root is None:
        raise ConfigError("loader.use_worker_cache copies dataset.root, which is not set.")
    root = options.worker_cache_root or default_root()
    copy = local_copy(
        folder, root, max_usage=options.worker_cache_limit, force=options.force_worker_cache
    )
    return replace(dataset, root=copy)
