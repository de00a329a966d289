"""Data whose annotations lie in one file for each split."""

from abc import abstractmethod
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from seglab.errors import Fault
from seglab.sources.annotations.data import AnnotatedData
from seglab.sources.annotations.index import Index
from seglab.sources.annotations.places import PictureFinder
from seglab.sources.annotations.source import DrawnSource
from seglab.sources.files import Column, Names
from seglab.sources.images import Blob
from seglab.sources.source import Reading
from seglab.sources.storage import PLACEHOLDER, SPLIT_FOLDERS, Folder

NO_ROW = -1


class Rows:
    """The pictures of a split, each with the file and the row that hold its annotations."""

    def __init__(self, store: Folder) -> None:
        self.pictures = Column(store, Names())
        self.files: list[tuple[Path, Index]] = []
        self.file_numbers, self.rows = array("i"), array("q")

    def append(self, picture: str, row: int) -> None:
        """Add a picture of the last file."""
        self.pictures.names.append(picture)
        self.file_numbers.append(len(self.files) - 1)
        self.rows.append(row)


class IndexedSource(DrawnSource):
    """Reads each sample's annotations from an index."""

    def __init__(self, reading: Reading, rows: Rows, numbers: dict[str, int]) -> None:
        super().__init__(reading, rows.pictures, numbers)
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
        """The pictures that a split takes from a file, by their rows."""
        return dict(enumerate(self._index(file).pictures()))

    def _finder(self, split: str) -> PictureFinder:
        store, place = self._store(), self.images
        if place and PLACEHOLDER in place:
            place = store.split_folder(place, split) or place
        return PictureFinder(store, place)

    def _rows(self, split: str) -> tuple[Rows, list[Fault]]:
        rows, finder = Rows(self._store()), self._finder(split)
        faults: list[Fault] = []
        for file in self._files[split]:
            names = self._rows_of(file, split)
            rows.files.append((self.folder() / file, self._index(file)))
            pictures, missing = finder.locate(list(names.values()), file)
            faults += [] if self.skip_unpaired else missing
            for row, picture in zip(names, pictures, strict=True):
                if picture is not None:
                    rows.append(picture, row)
        return rows, faults
