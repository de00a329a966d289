"""Resolve the image and mask paths in a text or CSV list to the actual files on disk."""

import itertools
import os
import posixpath
import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from unicodedata import normalize

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array
from seglab.sources.files import Column
from seglab.sources.images import missing_file
from seglab.sources.split_names import split_named_in, splits_of_folders
from seglab.sources.storage import Folder, is_image, without_suffix


class Locator:
    """Converts the paths written in a text or CSV file to paths relative to the dataset's root."""

    def __init__(self, store: Folder, bases: Sequence[str]) -> None:
        """`bases` are the folders that the listed paths may be relative to, likeliest first."""
        self._store = store
        self._bases = list(dict.fromkeys(bases))
        self._folders: dict[str, str] = {}

    def __call__(self, path: str) -> str:
        folder, slash, name = path.replace("\\", "/").rpartition("/")
        folder += slash
        if folder not in self._folders:
            self._folders[folder] = self._locate(folder, name)
        located = self._folders[folder] + name
        if located.isascii():
            return located
        # Accents may be encoded otherwise on disk: as Unicode NFC, or as NFD on macOS.
        spellings = (located, normalize("NFC", located), normalize("NFD", located))
        return next((each for each in spellings if self._store.has_file(each)), located)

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

    def __init__(self, store: Folder, places: Sequence[str] = ()) -> None:
        self.store, self.places = store, places

    def ending_in(self, cell: str) -> list[str]:
        """Return the image files whose paths end with `cell`, which may lack the file extension."""
        path = normalize("NFC", cell.replace("\\", "/")).removeprefix("./").lstrip("/")
        found = self._by_stem.get(without_suffix(path.rpartition("/")[2]), [])
        cut = str if is_image(path) else without_suffix
        return [name for name in found if normalize("NFC", f"/{cut(name)}").endswith(f"/{path}")]

    def foreign_prefix(self, cells: Sequence[str]) -> str:
        """Return the prefix to strip from absolute paths written on another machine, or ""."""
        paths = [cell.replace("\\", "/") for cell in cells]
        are_absolute = all(re.match("/|[A-Za-z]:/", path) for path in paths)
        shared = posixpath.commonprefix(paths) if are_absolute else ""
        starts = (shared[: mark.end()] for mark in re.finditer("/", shared))
        return next((s for s in starts if any(self.ending_in(p[len(s) :]) for p in paths)), "")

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
    """Finds the image file on disk for each path, file name or id in a CSV or text label file."""

    def __init__(self, search: ImageSearch, table: str, split: str, first: Sequence[str]) -> None:
        """Decide whether to use the label file's image paths as written, or to search by name.

        They are used as written if `dataset.images` is unset and one of the `first` paths exists.
        """
        store, beside = search.store, Path(table).parent
        # ImageNet's val.txt has bare names, of images in the val folder beside it.
        folders = splits_of_folders(store.subfolders(str(beside))).get(split, [])
        inner = [store.unwrapped((beside / name).as_posix()) for name in folders]
        self._search, self._bases = search, [".", str(beside), *inner]
        self._locate = Locator(store, self._bases)
        paths_exist = any(store.has_file(self._locate(c)) for c in first if is_image(c))
        self._searches = bool(search.places) or not paths_exist
        self._excluded_splits: set[str] = set()
        self._prefix = search.foreign_prefix(first) if self._searches else ""
        if self._searches and not search.places:
            # Ids often restart in each split, so an image of another split must not match.
            self._excluded_splits = {"train", "val", "test"} - {split}
            if split != "train" and not any(map(self._matches, first)):
                self._excluded_splits -= {"train"}

    def __call__(self, cell: str) -> list[str]:
        """Return the image files that match a path or id. If none do, return where it should be."""
        found = self._matches(cell) if self._searches or not is_image(cell) else []
        if not found and self._search.places:
            return [Path(self._search.store.fixed_part(self._search.places[0]), cell).as_posix()]
        return found or [self._locate(cell)]

    def _matches(self, cell: str) -> list[str]:
        cell = cell.replace("\\", "/").removeprefix(self._prefix)
        found = self._search.ending_in(cell)
        if excluded := self._excluded_splits:
            # The outermost folder decides, so `train/test_tube` is in train.
            depth = len(Path(cell).parts)
            splits = {n: filter(None, map(split_named_in, n.split("/")[:-depth])) for n in found}
            found = [name for name in found if next(splits[name], None) not in excluded]
        if len(found) > 1 and not self._search.places:
            for base in self._bases:
                if near := [n for n in found if Path(without_suffix(n)) == Path(base, cell)]:
                    return near
        return found


def find_missing(columns: Sequence[Column], listed_in: str) -> tuple[Array, list[Fault]]:
    """Return, for each sample, whether all its files exist, and an error for each missing file.

    Each folder is listed once, because a `stat` call for every file is slow on a network drive.
    """
    complete, faults = np.ones(len(columns[0].names), dtype=bool), []
    for column in columns:
        (store, names), present = column, array("q")
        for folder in column.folders():
            with suppress(OSError), os.scandir(store.describe(folder)) as entries:
                present.extend(hash(folder + entry.name) for entry in entries)
        is_present = np.isin(np.fromiter(map(hash, names), np.int64), present)
        for row in np.flatnonzero(~is_present).tolist():
            if not os.path.isfile(path := store.describe(names[row])):  # noqa: PTH113
                complete[row] = False
                faults.append(missing_file(path, f"no such file, though {listed_in} lists it"))
    return complete, faults
