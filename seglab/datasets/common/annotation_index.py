"""Data whose annotations lie in one file for each split."""

from __future__ import annotations

import hashlib
import inspect
import itertools
import json
import mmap
from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.datasets.common.annotation_paths import ImageFinder
from seglab.datasets.common.annotations import AnnotatedData
from seglab.datasets.common.rasterised_masks import DrawnSource
from seglab.io.cache import digest_of, generated, is_settled, stamp_of
from seglab.sources.files import Column, Names
from seglab.sources.images import Blob
from seglab.sources.source import Reading
from seglab.sources.storage import PLACEHOLDER, SPLIT_FOLDERS, Folder

SMALLEST_KEPT = 4_000_000
"""The index of a file of this many bytes is kept in the cache folder, and mapped."""

Parser = Callable[[Path], tuple[Sequence[str], Mapping[str, Any]]]
"""From a file to its labels, and to the annotations of each image in JSON's types."""


class Index:
    """A count, the bounds of the items, then the items: a header, and each name and record."""

    def __init__(self, content: bytes | Path) -> None:
        self._content = content
        self._buffer: Any = content
        if isinstance(content, Path):
            with content.open("rb") as file:
                self._buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        count = int.from_bytes(self._buffer[:8], "little")
        self._bounds = np.frombuffer(self._buffer, "<i8", count, 8)
        self.labels, self.digest = json.loads(self._item(0))

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self._content,)

    def images(self) -> list[str]:
        """The images, as the file names them."""
        return [self._item(at).decode() for at in range(1, len(self._bounds) - 1, 2)]

    def record(self, row: int) -> bytes:
        """The annotations of one image, as JSON."""
        return self._item(2 * row + 2)

    def _item(self, at: int) -> bytes:
        return self._buffer[self._bounds[at] : self._bounds[at + 1]]


def index_of(path: Path, parse: Parser) -> Index:
    """The index of a file as it is now."""
    try:
        state = path.stat()
        version = stamp_of([state]) if is_settled(state) else digest_of(path.read_bytes())
        return _index(path.absolute(), parse, version, state.st_size >= SMALLEST_KEPT)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None


@lru_cache(maxsize=16)
def _index(path: Path, parse: Parser, version: bytes, is_kept: bool) -> Index:
    if not is_kept:
        return Index(b"".join(_packed(*parse(path))))

    def write(folder: Path) -> None:
        with (folder / "index").open("wb") as file:
            file.writelines(_packed(*parse(path)))

    code = [Path(file).read_bytes() for file in (__file__, inspect.getfile(parse))]
    return Index(generated("annotations", digest_of((version, code)).hex(), write) / "index")


def _packed(labels: Sequence[str], records: Mapping[str, Any]) -> Iterator[bytes]:
    items, digest = [b""], hashlib.sha256()
    for name, record in records.items():
        items += [name.encode(errors="replace"), json.dumps(record, separators=(",", ":")).encode()]
        digest.update(items[-2] + items[-1])
    items[0] = json.dumps([list(labels), digest.hexdigest()]).encode()
    bounds = list(itertools.accumulate(map(len, items), initial=8 * (len(items) + 2)))
    yield np.array([len(bounds), *bounds], "<i8").tobytes()
    yield from items


NO_ROW = -1


class Rows:
    """The images of a split, each with the file and the row that hold its annotations."""

    def __init__(self, store: Folder) -> None:
        self.images = Column(store, Names())
        self.files: list[tuple[Path, Index]] = []
        self.file_numbers, self.rows = array("i"), array("q")

    def append(self, image: str, row: int) -> None:
        """Add an image of the last file."""
        self.images.names.append(image)
        self.file_numbers.append(len(self.files) - 1)
        self.rows.append(row)


class IndexedSource(DrawnSource):
    """Reads each sample's annotations from an index."""

    def __init__(self, reading: Reading, rows: Rows, numbers: dict[str, int]) -> None:
        super().__init__(reading, rows.images, numbers)
        self._rows = rows

    def files(self, index: int) -> tuple[Path, ...]:
        return *super().files(index), self._rows.files[self._rows.file_numbers[index]][0]

    def annotation(self, index: int) -> Blob:
        path, content = self._rows.files[self._rows.file_numbers[index]]
        row = self._rows.rows[index]
        return Blob(f"{path} ({self.name(index)})", b"[]" if row == NO_ROW else content.record(row))

    def digest(self) -> str:
        return super().digest() + "".join(content.digest for _, content in self._rows.files)


@dataclass(frozen=True, kw_only=True)
class IndexedData(AnnotatedData):
    """`train`, `val` and `test` name the files. Without them, the files are looked for."""

    images: str | None = None
    skip_unpaired: bool = False

    @abstractmethod
    def _find_files(self) -> dict[str, list[str]]: ...

    @abstractmethod
    def _index(self, file: str) -> Index: ...

    def splits(self) -> tuple[str, ...]:
        return tuple(split for split in SPLIT_FOLDERS if split in self._files)

    def label_names(self) -> Sequence[str]:
        indices = (self._index(file) for split in self.splits() for file in self._files[split])
        return list(dict.fromkeys(label for index in indices for label in index.labels))

    @cached_property
    def _files(self) -> dict[str, list[str]]:
        named = {s: self._named_files(s, "a file of annotations") for s in self._named_splits()}
        return named if "train" in named else self._find_files() | named

    def _rows_of(self, file: str, split: str) -> dict[int, str]:
        """The images that a split takes from a file, by their rows."""
        return dict(enumerate(self._index(file).images()))

    def _finder(self, split: str) -> ImageFinder:
        store, place = self._store(), self.images
        if place and PLACEHOLDER in place:
            place = store.split_folder(place, split) or place
        return ImageFinder(store, place)

    def _rows(self, split: str) -> tuple[Rows, list[Fault]]:
        rows, finder = Rows(self._store()), self._finder(split)
        faults: list[Fault] = []
        for file in self._files[split]:
            names = self._rows_of(file, split)
            rows.files.append((self.folder() / file, self._index(file)))
            images, missing = finder.locate(list(names.values()), file)
            faults += [] if self.skip_unpaired else missing
            for row, image in zip(names, images, strict=True):
                if image is not None:
                    rows.append(image, row)
        return rows, faults
