"""Resolve the image and mask paths in a text or CSV list to the actual files on disk."""

import itertools
import os
import posixpath
import re
from array import array
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from unicodedata import normalize

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.sources.files import FileSource
from seglab.sources.images import missing_file
from seglab.sources.split_names import split_named_in, splits_of_folders
from seglab.sources.storage import Folder, is_image, without_suffix


class Locator:
    """Makes listed paths relative to the root. They may start from `bases`, likeliest first."""

    def __init__(self, store: Folder, bases: Sequence[str]) -> None:
        self._store, self._bases, self._folders = store, bases, dict[str, str]()

    def __call__(self, path: str) -> str:
        folder, slash, name = path.replace("\\", "/").rpartition("/")
        folder += slash
        if folder not in self._folders:
            self._folders[folder] = self._locate(folder, name)
        if (located := self._folders[folder] + name).isascii():
            return located
        # Accents may be encoded otherwise on disk: as Unicode NFC, or as NFD on macOS.
        spellings = (located, normalize("NFC", located), normalize("NFD", located))
        return next(filter(self._store.has_file, spellings), located)

    def _locate(self, folder: str, name: str) -> str:
        # A leading slash may also start a path that is relative to the root.
        places = [Path(base, folder.lstrip("/")) for base in self._bases]
        if Path(folder).is_absolute():
            places.insert(0, Path(folder))
        with_file = (place for place in places if self._store.has_file(str(place / name)))
        existing = (place for place in places if os.path.isdir(self._store.root / place))  # noqa: PTH112
        place = next(itertools.chain(with_file, existing, places))
        if place.is_relative_to(root := self._store.root.absolute()):
            place = place.relative_to(root)
        return "" if place == Path() else place.as_posix().rstrip("/") + "/"


class ImageSearch:
    """Finds image files by name in the folders or globs `places`, by default the dataset's root."""

    def __init__(self, store: Folder, places: Sequence[str]) -> None:
        self.store, self.places = store, places

    def ending_in(self, cell: str) -> list[str]:
        """Return the image files whose paths end with `cell`, which may lack the file extension."""
        path = normalize("NFC", cell.replace("\\", "/")).removeprefix("./").lstrip("/")
        found = self._by_stem.get(without_suffix(path.rpartition("/")[2]), [])
        cut = str if is_image(path) else without_suffix
        return [name for name in found if normalize("NFC", f"/{cut(name)}").endswith(f"/{path}")]

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in dict.fromkeys(n for p in self.places or ["."] for n in self.store.images(p)):
            found[normalize("NFC", without_suffix(name.rpartition("/")[2]))].append(name)
        if self.places and not found:
            places = " or ".join(map(self.store.describe, self.places))
            raise DataError(f"dataset.images: {places} holds no images. Give their folder.")
        return found


class SearchingLocator:
    """Finds the image file for each path, file name or id that a table lists for a split.

    Paths are used as written if `dataset.images` is unset and one of the table's `first` exists.
    """

    def __init__(self, search: ImageSearch, table: str, split: str, first: Sequence[str]) -> None:
        store, beside = search.store, Path(table).parent
        # ImageNet's val.txt has bare names, of images in the val folder beside it.
        folders = splits_of_folders(store.subfolders(str(beside))).get(split, [])
        inner = [store.unwrapped((beside / name).as_posix()) for name in folders]
        self._search, self._bases, self._first = search, [".", str(beside), *inner], first
        self._locate = Locator(store, self._bases)
        paths_exist = any(store.has_file(self._locate(c)) for c in first if is_image(c))
        self._searches = bool(search.places) or not paths_exist
        self._other_splits: set[str] = set()
        self._prefix = self._foreign_prefix() if self._searches else ""
        if self._searches and not search.places:
            # Ids often restart in each split, so an image of another split must not match.
            self._other_splits = {"train", "val", "test"} - {split}
            if not any(map(self._matches, first)):
                self._other_splits -= {"train"}

    def __call__(self, cell: str) -> list[str]:
        """Return the image files that match a path or id. If none do, return where it should be."""
        found = self._matches(cell) if self._searches or not is_image(cell) else []
        if not found and self._search.places:
            return [Path(self._search.store.fixed_part(self._search.places[0]), cell).as_posix()]
        return found or [self._locate(cell)]

    def finds_images(self) -> bool:
        return any(self._search.store.has_file(self(cell)[0]) for cell in self._first)

    def _foreign_prefix(self) -> str:
        """Return the prefix to strip from absolute paths written on another machine, or ""."""
        paths = [cell.replace("\\", "/") for cell in self._first]
        shared = posixpath.commonprefix(paths)
        for slash in re.finditer("/", shared) if re.match("/|[A-Za-z]:/", shared) else ():
            if any(self._search.ending_in(path[slash.end() :]) for path in paths):
                return shared[: slash.end()]
        return ""

    def _matches(self, cell: str) -> list[str]:
        cell = cell.replace("\\", "/").removeprefix(self._prefix)
        found = self._search.ending_in(cell)
        if self._other_splits:  # The outermost folder decides, so `train/test_tube` is in train.
            depth = len(Path(cell).parts)
            splits = {n: filter(None, map(split_named_in, n.split("/")[:-depth])) for n in found}
            found = [name for name in found if next(splits[name], None) not in self._other_splits]
        for base in self._bases if len(found) > 1 and not self._search.places else ():
            if near := [name for name in found if Path(without_suffix(name)) == Path(base, cell)]:
                return near
        return found


def without_missing(source: FileSource, lists: Collection[str]) -> tuple[FileSource, list[Fault]]:
    """Return the samples whose files all exist, and an error for each other file in the `lists`.

    Each folder is listed once, because a `stat` call for every file is slow on a network drive.
    """
    detail = f"no such file, though {' or '.join(lists)} lists it"
    complete, faults = np.ones(len(source), dtype=bool), []
    for column in source.columns:
        (store, names), present = column, array("q")  # Hashes need far less memory than names.
        for folder in column.folders():
            with suppress(OSError), os.scandir(store.describe(folder)) as entries:
                present.extend(hash(folder + entry.name) for entry in entries)
        is_present = np.isin(np.fromiter(map(hash, names), np.int64), present)
        for row in np.flatnonzero(~is_present).tolist():
            if not os.path.isfile(path := store.describe(names[row])):  # noqa: PTH113
                complete[row] = False
                faults.append(missing_file(path, detail))
    return source.select(complete), faults
