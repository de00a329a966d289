"""`FileSource`: the samples of a split, for datasets that store each image in its own file."""

from __future__ import annotations

import copy
import hashlib
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from statistics import multimode
from typing import NamedTuple

import numpy as np

from seglab.core.sample import Array, Label
from seglab.sources.images import Blob
from seglab.sources.source import Reading, Source, Stored
from seglab.sources.storage import Folder, Store, without_suffix

NUMBERED = re.compile(r"(?P<case>.*)_(?P<channel>[0-9]{4})(?P<suffix>\.\w+)$")


@dataclass(frozen=True)
class ChannelFolder(Folder):
    """A folder with one file per channel, as in nnU-Net. `case_0000.png` names the image."""

    count: int = 1

    def read(self, name: str) -> Blob:
        first, *further = map(Blob.read, self.paths(name))
        return first._replace(further=tuple(further))

    def paths(self, name: str) -> list[Path]:
        """Return the paths of an image's channel files, given the name of any one of them."""
        if not (match := NUMBERED.fullmatch(name)):
            return [self.path(name)]
        return [self.path(f"{match['case']}_{n:04}{match['suffix']}") for n in range(self.count)]

    def is_further_channel(self, name: str) -> bool:
        match = NUMBERED.fullmatch(name)
        return match is not None and 0 < int(match["channel"]) < self.count

    def cases(self, files: dict[str, Path]) -> dict[str, Path]:
        """Turn {name: path} of channel files into {`case.png`: the path of its first channel}."""
        first_last = sorted(files, key=lambda name: not self.is_further_channel(name))
        return {NUMBERED.sub(r"\g<case>\g<suffix>", name): files[name] for name in first_last}

    @staticmethod
    def detect(images: Sequence[str], masks: Iterable[str]) -> int | None:
        """Return the most common number of files for an image, or None if this is not the layout.

        Numbered files count as channels only if the masks' names lack the number (`case.png`).
        """
        cases = Counter(match["case"] for name in images if (match := NUMBERED.fullmatch(name)))
        if 2 * cases.total() <= len(images):
            return None
        stems = {Path(name).stem for name in masks}
        masked = [count for case, count in cases.items() if Path(case).name in stems]
        if 2 * len(masked) <= len(cases) or any(Path(name).stem in stems for name in images):
            return None
        # On a tie the larger count wins, so that a lost file is reported and no channel is dropped.
        return count if (count := max(multimode(masked))) > 1 else None


class Names:
    """A list of file names packed into flat buffers, so that forked workers do not copy it."""

    def __init__(self, names: Iterable[str]) -> None:
        self.text = "\0".join([*names, ""]).encode("utf-8", "surrogateescape")
        ends = np.flatnonzero(np.frombuffer(self.text, np.uint8) == 0) + 1
        self._bounds = array("q", [0, *ends.tolist()])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> str:
        index = range(len(self))[index]
        name = self.text[self._bounds[index] : self._bounds[index + 1] - 1]
        return name.decode("utf-8", "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return iter(self.text.decode("utf-8", "surrogateescape").split("\0")[:-1])


class Groups(Names):
    """Each sample's group, or "". `guessed_from` is the column's title, if seglab chose it."""

    def __init__(self, names: Iterable[str], guessed_from: str) -> None:
        super().__init__(names)
        self.guessed_from = guessed_from


class Column(NamedTuple):
    """One file name per sample (such as all the masks), in the folder or zip archive `store`."""

    store: Store
    names: Names

    def folders(self) -> set[str]:
        """Return the distinct folders in the file names, each with its trailing slash."""
        return {name[: name.rfind("/") + 1] for name in self.names}


class FileSource(Source):
    """The samples of a split, given as parallel lists of file names.

    `columns` holds the images, then for segmentation the masks and any extra inputs such as depth.
    For classification, `classes` holds each image's class indices instead.
    """

    def __init__(
        self,
        reading: Reading,
        columns: Sequence[Column],
        classes: Array | None = None,
        groups: Groups | None = None,
    ) -> None:
        super().__init__(reading)
        self.columns, self.classes, self.groups = tuple(columns), classes, groups

    def __len__(self) -> int:
        return len(self.columns[0].names)

    def id(self, index: int) -> str:
        return without_suffix(self.columns[0].names[index])

    def name(self, index: int) -> str:
        return self.columns[0].names[index]

    def read_with(self, reading: Reading) -> FileSource:
        other = copy.copy(self)
        other.reading, other.labels = reading, reading.labels
        return other

    def group(self, index: int) -> str | None:
        return None if self.groups is None else self.groups[index] or None

    def folders(self) -> list[set[Path]]:
        on_disk = (column for column in self.columns if isinstance(column.store, Folder))
        return [set(map(column.store.path, column.folders())) for column in on_disk]

    def files(self, index: int) -> tuple[Path, ...]:
        files = tuple(store.path(names[index]) for store, names in self.columns)
        if isinstance(images := self.columns[0].store, ChannelFolder):
            return (*files, *images.paths(self.name(index))[1:])
        return files

    def all_files(self) -> Iterator[str | Path]:
        on_disk = all(type(column.store) is Folder for column in self.columns)
        if not on_disk or type(self).files is not FileSource.files:
            return super().all_files()
        # Strings, since building a Path takes longer than the `stat` call that follows.
        return (store.describe(name) for store, names in self.columns for name in names)

    def label(self, index: int) -> Label | None:
        if self.classes is None:
            return None
        found = self.classes[index]  # A multi-label row is padded with -1.
        return tuple(found[found >= 0].tolist()) if found.ndim else int(found)

    def stored(self, index: int) -> Stored:
        image, *rest = [store.read(names[index]) for store, names in self.columns]
        if self.classes is not None:
            return Stored(image, label=self.label(index))
        return Stored(image, rest[0], tuple(rest[1:]))

    def digest(self) -> str:
        classes = b"" if self.classes is None else self.classes.tobytes()
        return hashlib.sha256(b"".join(c.names.text for c in self.columns) + classes).hexdigest()

    def select(self, keep: Array) -> FileSource:
        if keep.all():
            return self
        columns = [Column(store, Names(compress(names, keep))) for store, names in self.columns]
        classes = None if self.classes is None else self.classes[keep]
        if (groups := self.groups) is not None:
            groups = Groups(compress(groups, keep), groups.guessed_from)
        return FileSource(self.reading, columns, classes, groups)
