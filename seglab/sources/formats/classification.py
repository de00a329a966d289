"""Pictures with one class each, from class folders or list files."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

from seglab.errors import ConfigError, DataError, Fault
from seglab.labels import LabelScheme, ignore_label_for
from seglab.sample import TaskName
from seglab.sources.base import Reading
from seglab.sources.classification.class_folders import (
    ClassSplits,
    doubtful_but_empty,
    find_class_splits,
    read_class_folders,
)
from seglab.sources.classification.class_labels import (
    DOUBTFUL,
    MOST_CLASSES,
    OF_THE_DISK,
    ClassRows,
    sound_names,
    sound_numbers,
)
from seglab.sources.classification.class_lists import count_labels, read_class_list
from seglab.sources.files import FileSource
from seglab.sources.lists.list_file import BAD_LINE, UNKNOWN_SPLIT, ListFile
from seglab.sources.own_data import OwnData
from seglab.sources.segmentation.mask_options import Classes, class_names
from seglab.sources.storage import SPLIT_FOLDERS, SYSTEM_FOLDER, unknown_files

log = logging.getLogger(__name__)

LABEL_FAULTS = (BAD_LINE, UNKNOWN_SPLIT, DOUBTFUL, OF_THE_DISK)


@dataclass(frozen=True, kw_only=True)
class ClassificationData(OwnData):
    """Reads `<root>/<split>/<class>/`, `<root>/<class>/`, or what `train` and `val` name."""

    task: ClassVar[TaskName] = "classification"
    has_masks: ClassVar[bool] = False

    classes: Classes = None
    class_indexing: dict[str, int] | None = None
    input_mode: Literal["folder", "txt"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fields.extras or self.fields.matting:
            raise ConfigError("extra dense maps and matting are for segmentation.")
        if self.input_mode == "txt" and not self._named_splits():
            raise ConfigError("input_mode=txt needs a list file, such as dataset.train=train.txt.")
        count = MOST_CLASSES
        if self.classes is not None:
            count = len(class_names(self.classes, MOST_CLASSES))
        for name, label in (self.class_indexing or {}).items():
            if not 0 <= label < count:
                raise ConfigError(f"class_indexing gives {name} {label}, outside 0..{count - 1}.")

    def folder(self) -> Path:
        return Path() if self.root is None and self._named_splits() else super().folder()

    def labels(self) -> LabelScheme:
        return self._scheme

    def passed_over(self) -> list[Fault]:
        """Files of unknown types in class folders, and folders of pictures that are not read."""
        try:
            store = self._store()
            places = [p for s in self.splits() for p in self._places(s)]
            folders = [
                Path(place, name).as_posix()
                for place in places
                for name in store.subfolders(place)
                if name in (self.class_indexing or [name]) and not SYSTEM_FOLDER.fullmatch(name)
            ]
            return [*self._split_folders.unread, *unknown_files(store, folders)]
        except DataError:
            return []  # Scanning reports it.

    @cached_property
    def _scheme(self) -> LabelScheme:
        names = self.classes if isinstance(self.classes, tuple) else self._found_names()
        if len(names) < 2:
            self._raise_faults_of(names)
            raise DataError(
                f"A classifier needs two classes or more, but {self.folder()} has {len(names)}. "
                "Put each class in a folder, ROOT/train/CLASS/, or give lists: dataset.train=FILE."
            )
        if isinstance(self.classes, int) and self.classes != len(names):
            raise DataError(f"dataset.classes is {self.classes}, but the data has {len(names)}.")
        return LabelScheme("custom", names, ignore_label=ignore_label_for(len(names)))

    def _found_names(self) -> tuple[str, ...]:
        """The classes of the first split. Doubtful ones are left out, for scanning to report."""
        count = self.classes if isinstance(self.classes, int) else 0
        if self.class_indexing:
            return _indexed_names(self.class_indexing, count)
        split = self.splits()[0]
        folders: list[str] = []
        listed: Counter[int | str] = Counter()
        for place in self._places(split):
            if self._is_list(place):
                listed += count_labels(self._list(place), split)
            else:
                folders += self._store().subfolders(place)
        cells = Counter({label: n for label, n in listed.items() if isinstance(label, str)})
        numbers = sound_numbers([label for label in listed if isinstance(label, int)])
        if count and count == len(found := {*folders, *cells}) and not numbers:
            return tuple(sorted(found))
        names = sound_names(folders, cells)
        return names or _indexed_names({}, count or max(numbers, default=-1) + 1)

    def _raise_faults_of(self, names: tuple[str, ...]) -> None:
        """Too few classes may only be the result of doubtful labels."""
        reading = self._reading(LabelScheme("custom", names))
        faults = self._scan(self.splits()[0], reading)[1]
        if causes := [fault for fault in faults if fault.kind in LABEL_FAULTS]:
            raise DataError.of(*causes)

    @cached_property
    def _train_lists(self) -> dict[str, ListFile]:
        places = filter(self._is_list, self._named_files("train"))
        return {place: ListFile(self.folder() / place, one_picture_a_line=True) for place in places}

    @cached_property
    def _split_folders(self) -> ClassSplits:
        if self._train_lists:
            return ClassSplits({}, [])
        store = self._store()
        named = {
            split: [place for pattern in self._patterns(split) for place in store.matches(pattern)]
            for split in self._named_splits()
        }
        classes = self.classes if isinstance(self.classes, tuple) else ()
        found = find_class_splits(store, named, {*classes, *(self.class_indexing or ())})
        for fault in found.unread:
            log.warning("%s %s. %s", fault.file, fault.detail, fault.fix)
        return found

    def splits(self) -> tuple[str, ...]:
        in_columns = [listing.splits or {"train"} for listing in self._train_lists.values()]
        present = {*self._named_splits(), *self._split_folders.places}
        if in_columns and len(in_columns) == len(self._named_files("train")):
            present.remove("train")  # The split columns may name no training row.
        present = present.union(*in_columns)
        return tuple(split for split in SPLIT_FOLDERS if split in present) or ("train",)

    def _places(self, split: str) -> list[str]:
        if getattr(self, split):
            return self._named_files(split)
        listed = [place for place, listing in self._train_lists.items() if split in listing.splits]
        return listed or [self._split_folders.places.get(split, ".")]

    def _is_list(self, place: str) -> bool:
        is_list = not (self.folder() / place).is_dir()
        if self.input_mode == ("folder" if is_list else "txt"):
            kind = "file" if is_list else "folder"
            raise ConfigError(f"dataset.input_mode is {self.input_mode}, but {place} is a {kind}.")
        return is_list

    def _list(self, place: str) -> ListFile:
        known = self._train_lists.get(place)
        return known or ListFile(self.folder() / place, one_picture_a_line=True)

    def _scan(self, split: str, reading: Reading) -> tuple[FileSource, list[Fault]]:
        places = self._places(split)
        listings = {place: self._list(place) for place in places if self._is_list(place)}
        has_groups = any(listing.has_groups for listing in listings.values())
        rows = ClassRows(self._store(), reading.labels, self.class_indexing, has_groups)
        for place in places:
            if place in listings:
                read_class_list(listings[place], place, split, rows, self._train_lists.values())
                continue
            read_class_folders(place, rows)
            if split == "train" and self.classes is None and not self.class_indexing:
                rows.faults += doubtful_but_empty(place, rows)
        return rows.source(reading, " or ".join(places) if listings else None)

    def _no_such_split(self, split: str) -> str:
        return f"{super()._no_such_split(split)} Name its folder or list with dataset.{split}."


def _indexed_names(indexing: Mapping[str, int], count: int) -> tuple[str, ...]:
    """A name for every label up to the highest. Folders that share a label share its name."""
    folders: dict[int, list[str]] = {}
    for name, label in indexing.items():
        folders.setdefault(label, []).append(name)
    labels = range(max(count, max(folders, default=-1) + 1))
    return tuple(" + ".join(folders.get(label, [f"class {label}"])) for label in labels)
