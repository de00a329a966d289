"""The source of every format that keeps each picture in a file of its own."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from seglab.sample import Array
from seglab.sources.base import Reading, Source, Stored
from seglab.sources.names import Names
from seglab.sources.storage import Folder, Store, without_suffix


class Column(NamedTuple):
    """One file for each sample: the pictures, the masks, or one kind of dense map."""

    store: Store
    names: Names

    def folders(self) -> set[str]:
        """The folders that hold the files, each as the start of their names."""
        return {name[: name.rfind("/") + 1] for name in self.names}

    def select(self, keep: Array) -> Column:
        """The rows at which `keep` is true."""
        return Column(self.store, Names(itertools.compress(self.names, keep)))


class FileSource(Source):
    """Pictures with `classes`, or else with masks and any dense maps in further columns."""

    def __init__(
        self,
        reading: Reading,
        columns: Sequence[Column],
        classes: Array | None = None,
        groups: Names | None = None,
    ) -> None:
        super().__init__(reading)
        self.columns = tuple(columns)
        self.classes = classes
        self.groups = groups

    def __len__(self) -> int:
        return len(self.columns[0].names)

    def id(self, index: int) -> str:
        return without_suffix(self.columns[0].names[index])

    def name(self, index: int) -> str:
        return self.columns[0].names[index]

    def group(self, index: int) -> str | None:
        return None if self.groups is None else self.groups[index] or None

    def folders(self) -> list[set[Path]]:
        on_disk = (column for column in self.columns if isinstance(column.store, Folder))
        return [set(map(column.store.path, column.folders())) for column in on_disk]

    def files(self, index: int) -> tuple[Path, ...]:
        return tuple(store.path(names[index]) for store, names in self.columns)

    def label(self, index: int) -> int | None:
        return None if self.classes is None else int(self.classes[index])

    def stored(self, index: int) -> Stored:
        image, *rest = [store.read(names[index]) for store, names in self.columns]
        if self.classes is not None:
            return Stored(image, label=self.label(index))
        return Stored(image, rest[0], tuple(rest[1:]))

    def digest(self) -> str:
        digest = hashlib.sha256()
        for column in self.columns:
            digest.update(column.names.text)
        if self.classes is not None:
            digest.update(self.classes.tobytes())
        return digest.hexdigest()

    def select(self, keep: Array) -> FileSource:
        """The samples at which `keep` is true."""
        if keep.all():
            return self
        columns = [column.select(keep) for column in self.columns]
        classes = None if self.classes is None else self.classes[keep]
        groups = None if self.groups is None else Names(itertools.compress(self.groups, keep))
        return FileSource(self.reading, columns, classes, groups)
