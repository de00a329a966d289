"""Copying the dataset to each machine's local disk, for `loader.use_worker_cache=true`."""

from __future__ import annotations

import filecmp
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from rich.filesize import decimal

from seglab.core.console import with_progress
from seglab.core.errors import ConfigError, DataError
from seglab.io.cache import MAX_DISK_USAGE, free_bytes

if TYPE_CHECKING:  # `seglab cache` does not need the image libraries.
    from seglab.data.options import LoaderOptions
    from seglab.sources.base import DataSet

log = logging.getLogger(__name__)

LOCK, MARKER, PARTIAL = ".seglab-lock", ".seglab-copy", ".seglab-partial"


def default_root() -> Path:
    """Return the default folder to copy datasets to. It is in `TMPDIR`, usually a local disk."""
    root = Path(tempfile.gettempdir(), "seglab-worker-cache")
    if hasattr(os, "getuid"):  # On Windows, the temporary folder is already per user.
        root = root.with_name(f"{root.name}-{os.getuid()}")
        if root.exists() and root.lstat().st_uid != os.getuid():
            raise ConfigError(f"{root} belongs to another user. Set loader.worker_cache_root.")
    return root


def local_copy(
    source: Path, root: Path, *, max_usage: float = MAX_DISK_USAGE, force: bool = False
) -> Path:
    """Create or update a copy of the dataset folder `source` under `root`. Return its path."""
    source, root = source.resolve(), root.resolve()
    if source.is_relative_to(root) or root.is_relative_to(source):
        raise ConfigError(
            f"The data ({source}) and the worker cache ({root}) overlap: one is inside the other. "
            "Set loader.worker_cache_root to another folder, or loader.use_worker_cache=false."
        )
    copy = root / source.relative_to(source.anchor)
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(_beside(copy, LOCK)):
            _claim(copy)
            copy.mkdir(exist_ok=True)
            _update(source, copy, max_usage, force)
    except OSError as error:
        raise DataError(
            f"Cannot copy {source} to the worker cache: {error}.\n"
            "Set loader.worker_cache_root to a local folder that you may write to."
        ) from None
    return copy


def copies(root: Path) -> Iterator[Path]:
    """Yield the folders under `root` that seglab copied datasets to, omitting nested ones."""
    for folder, subfolders, names in os.walk(root):
        marked = [name.removesuffix(MARKER) for name in names if name.endswith(MARKER)]
        yield from (Path(folder, name) for name in marked if name in subfolders)
        subfolders[:] = [name for name in subfolders if name not in marked]


def remove(copy: Path) -> None:
    """Delete a folder that seglab copied a dataset to. The original dataset is not touched."""
    with FileLock(_beside(copy, LOCK)):
        shutil.rmtree(copy)
        _beside(copy, MARKER).unlink()


def listing(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield the relative paths under `folder`, through any links. A folder's ends in a slash."""
    above = (*above, folder.resolve())
    for item in os.scandir(folder):
        if item.is_file() and not item.name.endswith((LOCK, MARKER)):
            yield item.name
        elif item.is_dir() and Path(item).resolve() not in above:  # Skip a link cycle.
            yield from (f"{item.name}/{name}" for name in ("", *listing(Path(item), above)))


def file_sizes(folder: Path, names: Iterable[str]) -> list[int]:
    return [(folder / name).stat().st_size for name in names if not name.endswith("/")]


def _beside(copy: Path, suffix: str) -> Path:
    return copy.with_name(copy.name + suffix)


def _claim(copy: Path) -> None:
    """Mark the folder to copy a dataset to as seglab's. Raise DataError if it has user files."""
    if any(_beside(place, MARKER).exists() for place in (copy, *copy.parents) if place.name):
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


def _update(source: Path, copy: Path, max_usage: float, force: bool) -> None:
    """Sync folder `copy` with `source`. It is resumable, and readers never find a file gone."""
    wanted, present = set(listing(source)), set(listing(copy))
    filecmp.clear_cache()
    files = () if force else (name for name in wanted & present if not name.endswith("/"))
    same, _, _ = filecmp.cmpfiles(source, copy, files)  # By size and time, or else by content.
    folders = (name for name in present if name.endswith("/"))
    surplus, outdated = present - wanted, sorted(wanted.difference(same, folders))
    if not surplus and not outdated:
        log.info("Reading from the worker cache in %s.", copy)
        return
    size = sum(file_sizes(source, wanted))
    free = free_bytes(copy, max_usage) + sum(file_sizes(copy, present))
    if size > free:
        raise DataError(
            f"{source} takes {decimal(size)}, but the worker cache in {copy} has room for "
            f"{decimal(max(free, 0))} before its disk is {max_usage:.0%} full.\n"
            "Free some space, set loader.worker_cache_root to a larger disk, "
            "or set loader.use_worker_cache=false."
        )
    log.info("Copying %s (%s) to the worker cache in %s.", source, decimal(size), copy)
    for name in sorted(surplus, reverse=True):
        if name.endswith("/"):
            shutil.rmtree(copy / name)
        else:
            (copy / name).unlink()
    for name in with_progress(outdated, len(outdated), "Copying"):
        if name.endswith("/"):
            (copy / name).mkdir(exist_ok=True)
        else:
            partial = _beside(copy / name, PARTIAL)
            shutil.copy2(source / name, partial)
            partial.replace(copy / name)


def readable_dataset(dataset: DataSet, options: LoaderOptions) -> DataSet:
    """Make a dataset's files ready for reading, and return the dataset to read them through.

    A synthetic dataset generates its files first. With `use_worker_cache`, the files are copied to
    the local disk, and the returned dataset's root is that copy.
    """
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
