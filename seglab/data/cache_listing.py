"""Everything that seglab keeps on disk and can make again, for `seglab cache`."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock

from seglab.data import worker_cache
from seglab.data.cache_store import CacheStore
from seglab.index.metadata_cache import FILE
from seglab.io.cache import MANIFEST


@dataclass(frozen=True)
class Item:
    """Something that can be cleared by itself."""

    kind: str
    title: str
    folder: Path
    files: int
    size: int
    remove: Callable[[], None]

    @property
    def id(self) -> str:
        """A short name to pick it by."""
        return hashlib.sha256(bytes(self.folder.absolute())).hexdigest()[:6]


def decoded(cache_folder: Path) -> Iterator[Item]:
    """The shelves of the decoded cache, most recently used first."""
    store = CacheStore(cache_folder)
    for shelf in reversed(store.shelves()):
        count = sum(1 for _ in shelf.entries())
        remove = partial(store.remove, shelf)
        yield Item("decoded", shelf.title(), shelf.folder, count, shelf.size(), remove)


def generated(cache_folder: Path) -> Iterator[Item]:
    """The synthetic data sets."""
    for manifest in sorted(cache_folder.glob(f"*/*/{MANIFEST}")):
        folder = manifest.parent
        if folder.resolve() == cache_folder.resolve() / folder.parent.name / folder.name:
            files = _listed_files(folder)
            size = sum(file.stat().st_size for file in files)
            remove = partial(_remove_generated, folder)
            yield Item(folder.parent.name, folder.name, folder, len(files), size, remove)


def remembered(cache_folder: Path) -> Iterator[Item]:
    """What has been learnt about data files, to tell copies and changes."""
    if (file := cache_folder / FILE).is_file():
        title = "hashes and thumbnails of data files"
        yield Item("contents", title, file.parent, 1, file.stat().st_size, file.unlink)


def copies(root: Path) -> Iterator[Item]:
    """The copies that `use_worker_cache` has made."""
    for copy in worker_cache.copies(root):
        files = worker_cache.listing(copy)
        count = sum(not name.endswith("/") for name in files)
        remove = partial(worker_cache.remove, copy)
        yield Item("copy", str(copy), copy, count, worker_cache.size(files), remove)


def _listed_files(folder: Path) -> list[Path]:
    inside = folder.resolve()
    names = (folder / MANIFEST).read_text("utf-8").splitlines()
    files = (inside / name for name in names if not Path(name).is_absolute())
    return [file for file in files if file.is_file() and file.resolve() == file]


def _remove_generated(folder: Path) -> None:
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        files = _listed_files(folder)
        (folder / MANIFEST).unlink()
        for file in files:
            file.unlink()
        inside = folder.resolve()
        folders = {place for file in files for place in file.parents if inside in place.parents}
        for place in sorted({inside, *folders}, reverse=True):
            with suppress(OSError):  # It holds somebody else's files.
                place.rmdir()
