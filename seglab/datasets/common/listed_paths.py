"""Finds on disk the files that a list names."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from seglab.core.errors import Fault
from seglab.core.sample import Array
from seglab.sources.files import Column
from seglab.sources.images import missing_file
from seglab.sources.storage import Folder


class Locator:
    """Turns the paths in one column of a list into names under the root."""

    def __init__(self, store: Folder, bases: Sequence[str]) -> None:
        """`bases` are the folders that the paths may be relative to, likeliest first."""
        self._store = store
        self._bases = list(dict.fromkeys(bases))
        self._folders: dict[str, str] = {}

    def __call__(self, path: str) -> str:
        folder, slash, name = path.replace("\\", "/").rpartition("/")
        folder += slash
        if folder not in self._folders:
            self._folders[folder] = self._locate(folder, name)
        located = self._folders[folder] + name
        return located if located.isascii() else self._spelling_on_disk(located)

    def _spelling_on_disk(self, name: str) -> str:
        """macOS spells accents in two code points, other systems in one."""
        spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        return next((s for s in spellings if os.path.isfile(self._store.describe(s))), name)  # noqa: PTH113

    def _locate(self, folder: str, name: str) -> str:
        # People also start relative paths with a slash, meaning to append them to the root.
        places = [Path(base, folder.lstrip("/")) for base in self._bases]
        if Path(folder).is_absolute():
            places.insert(0, Path(folder))
        on_disk = [self._store.path(str(place)) for place in places]
        holds_file = [os.path.isfile(place / name) for place in on_disk]  # noqa: PTH113
        found = holds_file if any(holds_file) else list(map(os.path.isdir, on_disk))
        place = places[found.index(True) if any(found) else 0]
        if place.is_relative_to(root := self._store.root.absolute()):
            place = place.relative_to(root)
        return "" if place == Path() else place.as_posix().rstrip("/") + "/"


def find_missing(columns: Sequence[Column], listed_in: str) -> tuple[Array, list[Fault]]:
    """Which rows have all their files, and a fault for each file that is absent."""
    complete = np.ones(len(columns[0].names), dtype=bool)
    faults = []
    for column in columns:
        for row in _not_listed_on_disk(column):
            if not os.path.isfile(path := column.store.describe(column.names[row])):  # noqa: PTH113
                complete[row] = False
                faults.append(missing_file(path, f"no such file, though {listed_in} lists it"))
    return complete, faults


def _not_listed_on_disk(column: Column) -> list[int]:
    """Lists each folder once: asking after every file takes hours on a network drive."""
    store, names = column
    present: list[Array] = [np.zeros(1, np.int64)]
    for folder in column.folders():
        try:
            with os.scandir(store.describe(folder)) as entries:
                present.append(np.fromiter((hash(folder + e.name) for e in entries), np.int64))
        except OSError:
            continue
    wanted = np.fromiter(map(hash, names), np.int64)
    found = np.sort(np.concatenate(present))
    return np.flatnonzero(found.take(found.searchsorted(wanted), mode="clip") != wanted).tolist()
