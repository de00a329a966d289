"""Finds the image that a table's row means, from a path, a bare name or an id with no suffix."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from unicodedata import normalize

from seglab.core.errors import DataError
from seglab.datasets.common.listed_paths import Locator
from seglab.sources.split_names import WORD, splits_of_folders, splits_of_values
from seglab.sources.storage import Folder, is_image, without_suffix


class ImageSearch:
    """The images under the root, or in `dataset.images`. They are listed once, when needed."""

    def __init__(self, store: Folder, places: Sequence[str]) -> None:
        self.store, self.places = store, places

    def ending_in(self, cell: str) -> list[str]:
        """The images whose paths end as the cell does, with or without their suffix."""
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


class TableImages:
    """Where the images of one table and split are. `first` are the cells of its first rows."""

    def __init__(self, search: ImageSearch, place: str, split: str, first: Sequence[str]) -> None:
        store, beside = search.store, Path(place).parent
        # ImageNet's val.txt has bare names, of images in the val folder beside it.
        folders = splits_of_folders(store.subfolders(str(beside))).get(split, [])
        own = [store.unwrapped((beside / name).as_posix()) for name in folders]
        self._search, self._bases = search, [Path(), beside, *map(Path, own)]
        self._locate = Locator(store, [".", str(beside), *own])
        at_hand = any(store.path(self._locate(c)).is_file() for c in first if is_image(c))
        self._searches = bool(search.places) or not at_hand
        self._barred: set[str] = set()
        self._foreign = _foreign_folder(search, first) if self._searches else ""
        if self._searches and not search.places:
            # Ids often start afresh in each split, so another split's image must not stand in.
            self._barred = {"train", "val", "test"} - {split}
            if split != "train" and not any(map(self._found, first)):
                self._barred -= {"train"}

    def __call__(self, cell: str) -> list[str]:
        """The image's name under the root, or those of its rivals. It may be missing."""
        found = self._found(cell) if self._searches or not is_image(cell) else []
        if not found and self._search.places:
            return [Path(self._search.store.fixed_part(self._search.places[0]), cell).as_posix()]
        return found or [self._locate(cell)]

    def _found(self, cell: str) -> list[str]:
        cell = cell.replace("\\", "/").removeprefix(self._foreign)
        found = self._search.ending_in(cell)
        if self._barred:
            depth = len(Path(cell).parts)
            found = [n for n in found if self._barred.isdisjoint(_splits_in(n.split("/")[:-depth]))]
        if len(found) > 1 and not self._search.places:
            for base in self._bases:
                if near := [name for name in found if Path(without_suffix(name)) == base / cell]:
                    return near
        return found


def _foreign_folder(search: ImageSearch, cells: Sequence[str]) -> str:
    """The start that whole paths had on another machine, as in Label Studio's tables."""
    paths = [cell.replace("\\", "/") for cell in cells]
    if not paths or not all(re.match("/|[A-Za-z]:/", path) for path in paths):
        return ""
    shared = posixpath.commonprefix(paths)
    starts = (shared[: mark.end()] for mark in re.finditer("/", shared))
    return next((s for s in starts if any(search.ending_in(p[len(s) :]) for p in paths)), "")


def splits_named_by(name: str) -> set[str]:
    """The splits that the words of a name such as `trainLabels.csv` stand for."""
    return set(splits_of_values(WORD.findall(name)).values())


@lru_cache(maxsize=1024)
def _splits_of_folder(name: str) -> set[str]:
    return splits_named_by(name)


def _splits_in(folders: Sequence[str]) -> set[str]:
    """The split of the outermost folder that names just one: `train/test_tube` is of train."""
    return next((found for found in map(_splits_of_folder, folders) if len(found) == 1), set())
