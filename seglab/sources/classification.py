"""Pictures with one class each, from class folders or list files."""

from __future__ import annotations

import itertools
import re
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from seglab.errors import ConfigError, DataError, Fault
from seglab.labels import LabelScheme, ignore_label_for
from seglab.sample import Task
from seglab.sources import text
from seglab.sources.base import Reading
from seglab.sources.files import Column, FileSource
from seglab.sources.layout import PLACEHOLDER
from seglab.sources.lists import LINES_PEEKED, ListFile, Locator, find_missing
from seglab.sources.masks import Classes, class_names
from seglab.sources.names import Names
from seglab.sources.own_data import OwnData
from seglab.sources.stores import SPLIT_FOLDERS, Folder, is_picture

MOST_CLASSES = 1_000_000
NUMERIC = re.compile(r"[\d\s.,+-]*\d")
LINE_FIX = "Write a picture's path and then its class on each line, such as: cats/1.jpg 0"
CLASS_FIX = "Give the class pictures in the train split, or list every class in dataset.classes."

Entry = tuple[str, int]


@dataclass(frozen=True, kw_only=True)
class Classification(OwnData):
    """Reads `<root>/<split>/<class>/`, `<root>/<class>/`, or what `train` and `val` name."""

    task: ClassVar[Task] = "classification"

    classes: Classes = None
    class_indexing: dict[str, int] | None = None
    input_mode: Literal["folder", "txt"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fields.extras or self.fields.matting:
            raise ConfigError("extra dense maps and matting are for segmentation.")
        if self.input_mode == "txt" and not super()._stored_splits():
            raise ConfigError("input_mode=txt needs a list file, such as dataset.train=train.txt.")
        count = MOST_CLASSES
        if self.classes is not None:
            count = len(class_names(self.classes, MOST_CLASSES))
        for name, label in (self.class_indexing or {}).items():
            if not 0 <= label < count:
                raise ConfigError(f"class_indexing gives {name} {label}, outside 0..{count - 1}.")

    def folder(self) -> Path:
        return Path() if self.root is None and super()._stored_splits() else super().folder()

    def labels(self) -> LabelScheme:
        return self._scheme

    @cached_property
    def _scheme(self) -> LabelScheme:
        names = self.classes if isinstance(self.classes, tuple) else self._found_names()
        if len(names) < 2:
            raise DataError(
                f"A classifier needs two classes or more, but {self.folder()} has {len(names)}. "
                "Put each class in a folder, ROOT/train/CLASS/, or give lists: dataset.train=FILE."
            )
        if isinstance(self.classes, int) and self.classes != len(names):
            raise DataError(f"dataset.classes is {self.classes}, but the data has {len(names)}.")
        return LabelScheme("custom", names, ignore_label=ignore_label_for(len(names)))

    def _found_names(self) -> tuple[str, ...]:
        count = self.classes if isinstance(self.classes, int) else 0
        if self.class_indexing:
            return _indexed_names(self.class_indexing, count)
        store, highest = Folder(self.folder()), -1
        found: set[str] = set()
        for place in self._places(self._stored_splits()[0]):
            if not self._is_list(place):
                found.update(n for n in store.subfolders(place) if not self._is_output(place, n))
                continue
            faults: list[Fault] = []
            labels = {label for _, _, label in _labelled(self._list(place), faults)}
            if len(labels) < 2 and faults:
                raise DataError.of(*faults)
            if not labels:
                raise DataError(f"{store.describe(place)} lists no pictures. {LINE_FIX}")
            found.update(label for label in labels if isinstance(label, str))
            numbers = (n for n in labels if isinstance(n, int) and n < MOST_CLASSES)
            highest = max(highest, max(numbers, default=-1))
        return tuple(sorted(found)) or _indexed_names({}, count or highest + 1)

    def _stored_splits(self) -> tuple[str, ...]:
        named = super()._stored_splits()
        present = (split for split in SPLIT_FOLDERS if split in named or self._split_folder(split))
        return tuple(present) or ("train",)

    def _split_folder(self, split: str) -> str | None:
        """A folder of class folders. One that holds only pictures is a class, or is unlabelled."""
        if any(map(self._is_list, self._named_files("train") if self.train else ())):
            return None
        store = Folder(self.folder())
        place = store.split_folder(PLACEHOLDER, split)
        return place if place and store.subfolders(place) else None

    def _places(self, split: str) -> list[str]:
        if getattr(self, split):
            return self._named_files(split)
        return [self._split_folder(split) or "."]

    def _is_list(self, place: str) -> bool:
        is_list = not (self.folder() / place).is_dir()
        if self.input_mode == ("folder" if is_list else "txt"):
            kind = "file" if is_list else "folder"
            raise ConfigError(f"dataset.input_mode is {self.input_mode}, but {place} is a {kind}.")
        return is_list

    def _is_output(self, place: str, name: str) -> bool:
        folder = self.folder() / place / name
        return self.output_dir is not None and folder.resolve() == self.output_dir.resolve()

    def _list(self, place: str) -> ListFile:
        return ListFile(self.folder() / place, one_picture_a_line=True)

    def _scan_stored(self, split: str, reading: Reading) -> tuple[FileSource, list[Fault]]:
        column, classes = Column(Folder(self.folder()), Names()), array("i")
        faults: list[Fault] = []
        places = self._places(split)
        for place in places:
            entries = self._listed if self._is_list(place) else self._in_folders
            for name, label in entries(place, reading.labels, faults):
                column.names.append(name)
                classes.append(label)
        source = FileSource(reading, [column], np.array(classes, dtype=np.int32))
        if not any(map(self._is_list, places)):
            return source, faults
        complete, missing = find_missing([column], " or ".join(places))
        return source.select(complete), faults + missing

    def _numbers(self, labels: LabelScheme) -> Mapping[str, int]:
        return self.class_indexing or {name: number for number, name in enumerate(labels.names)}

    def _in_folders(self, place: str, labels: LabelScheme, faults: list[Fault]) -> Iterator[Entry]:
        store, numbers = Folder(self.folder()), self._numbers(labels)
        start, unknown = 0 if place == "." else len(place) + 1, set()
        for name in store.pictures(place):
            folder, inside, _ = name[start:].partition("/")
            if inside and folder in numbers:
                yield name, numbers[folder]
            elif self.class_indexing:
                continue
            elif not inside:
                fix = "Move the picture into the folder of its class."
                faults.append(Fault("no class", store.describe(name), "is in no class folder", fix))
            elif folder not in unknown:
                unknown.add(folder)
                if self._is_output(place, folder):
                    continue
                path, detail = store.describe(name[:start] + folder), "is not one of the classes"
                faults.append(Fault("unknown class", path, detail, CLASS_FIX))

    def _listed(self, place: str, labels: LabelScheme, faults: list[Fault]) -> Iterator[Entry]:
        listing, numbers, count = self._list(place), self._numbers(labels), labels.num_classes
        locate = Locator(Folder(self.folder()), [".", str(Path(place).parent)])
        for line, path, label in _labelled(listing, faults):
            number = numbers.get(label, count) if isinstance(label, str) else label
            if number < count:
                yield locate(path), number
            elif not (self.class_indexing and isinstance(label, str)):
                detail = f"{label} is not one of the {count} classes"
                faults.append(listing.fault(line, detail, CLASS_FIX))

    def _no_such_split(self, split: str) -> str:
        return f"{super()._no_such_split(split)} Name its folder or list with dataset.{split}."


def _labelled(listing: ListFile, faults: list[Fault]) -> Iterator[tuple[int, str, int | str]]:
    """Line number, path and class. The first lines decide if classes are numbers or names."""
    column = listing.column(r"^(label|class|category|target)(.?(id|idx|index|name))?s?$")
    top = (_path_and_class(row, column)[1] for _, row in itertools.islice(listing, LINES_PEEKED))
    numbered = any(map(NUMERIC.fullmatch, top))
    known: dict[str, int | None] = {}
    for line, row in listing:
        path, cell = _path_and_class(row, column)
        if cell not in known:
            known[cell] = text.whole_number(cell)
        number = known[cell]
        if path and number is not None and numbered:
            yield line, path, number
        elif path and cell and not numbered:
            yield line, path, cell
        else:
            detail = f"'{' '.join(row)}' is not clearly one picture and one class"
            faults.append(listing.fault(line, detail, LINE_FIX))


def _path_and_class(row: list[str], column: int | None) -> tuple[str, str]:
    """Either is empty where the row does not hold exactly one."""
    if len(row) == 2 and is_picture(row[0]):
        return row[0], row[1]
    paths = list(filter(is_picture, row))
    others = [cell for cell in row if cell and cell not in paths]
    if column is not None:
        others = row[column : column + 1]
    return (paths[0] if len(paths) == 1 else ""), (others[0] if len(others) == 1 else "")


def _indexed_names(indexing: Mapping[str, int], count: int) -> tuple[str, ...]:
    """A name for every label up to the highest. Folders that share a label share its name."""
    folders: dict[int, list[str]] = {}
    for name, label in indexing.items():
        folders.setdefault(label, []).append(name)
    labels = range(max(count, max(folders, default=-1) + 1))
    return tuple(" + ".join(folders.get(label, [f"class {label}"])) for label in labels)
