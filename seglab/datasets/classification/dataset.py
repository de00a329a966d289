"""The dataset class for single-label and multi-label image classification."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from seglab.core.errors import ConfigError, DataError, Fault
from seglab.core.task_kinds import TaskName
from seglab.datasets.classification.folders import (
    NO_CLASS,
    SplitFolders,
    find_split_folders,
    read_class_folders,
)
from seglab.datasets.classification.samples import (
    MOST_CLASSES,
    SampleCollector,
    trusted_names,
    without_outliers,
)
from seglab.datasets.classification.table import ClassTable
from seglab.datasets.classification.table_labels import count_labels, read_class_table
from seglab.datasets.common.listed_paths import ImageSearch
from seglab.datasets.common.mask_options import Classes, class_names
from seglab.datasets.common.sample_table import NamedColumns
from seglab.labels import LabelScheme, ignore_label_for
from seglab.sources.files import FileSource
from seglab.sources.source import Reading
from seglab.sources.split_names import is_split_name, split_named_in
from seglab.sources.storage import SPLIT_FOLDERS, SYSTEM_FOLDER, Folder, unknown_files
from seglab.sources.user_dataset import Files, UserDataSet

log = logging.getLogger(__name__)

TABLE_NAME = re.compile(
    r"(?i)(?!.*(submission|prediction|readme|licen[cs]e)).*\.(txt|[ct]sv|lst|jsonl)"
)
MOST_FOLDERS, MOST_TABLES = 20, 10


@dataclass(frozen=True, kw_only=True)
class ClassificationData(UserDataSet, NamedColumns):
    """A classification dataset, laid out as `<root>/<split>/<class>/` or `<root>/<class>/`.

    Alternatively, the options `train`, `val` and `test` give each split's folder or label file.
    """

    classes: Classes = None
    class_indexing: dict[str, int] | None = None
    input_mode: Literal["folder", "txt"] | None = None
    multi_label: bool | None = None
    """Whether an image may have several classes.

    None acts like False, but raises an error if a label looks like several, such as `cat|dog`.
    """
    label_column: str | tuple[str, ...] | None = None
    images: Files = None

    @property
    def task(self) -> TaskName:  # type: ignore[override]
        return "multi_label" if self.multi_label else "classification"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fields.extras or self.fields.matting:
            raise ConfigError("extra inputs and matting are for segmentation.")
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

    def table(self, place: str) -> ClassTable:
        """Open the CSV or text file of labels at `place`, a path relative to the dataset's root."""
        columns = self._patterns("label_column")
        return ClassTable(place, self._image_search, self, columns, self.multi_label)

    def first_table(self) -> str | None:
        """Return the first label file given in the `train`, `val` or `test` option, or None."""
        places = (place for split in self._named_splits() for place in self._named_files(split))
        return next(filter(self._is_table, places), None)

    def label_tables(self, split: str) -> list[ClassTable]:
        """Search the dataset's folder for the CSV or text files that label a split's images.

        For example, `train.csv` is preferred to `train_folds.csv`, and both to `labels.csv`.
        """
        for named_split in (split, None) if split == "train" else (split,):
            found = []
            for place in _tables_near_root(self._store(), named_split):
                with suppress(DataError):  # This text file is not a table of labels.
                    if (table := self.table(place)).labels_images(split):
                        found.append(table)
            if found:
                return [table for table in found if is_split_name(table.path.stem)] or found
        return []

    def unused_files(self) -> list[Fault]:
        """Return warnings about image folders in no split, and about files of unknown type."""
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
            # Labels that look like mistakes were left out, which may be why too few classes remain.
            _, faults = self._scan(self.splits()[0], self.reading(LabelScheme("custom", names)))
            if causes := [fault for fault in faults if fault.kind != NO_CLASS]:
                raise DataError.of(*causes)
            raise DataError(
                f"A classifier needs two classes or more, but {self.folder()} has {len(names)}. "
                "Put each class in a folder, ROOT/train/CLASS/, or give lists: dataset.train=FILE."
            )
        if isinstance(self.classes, int) and self.classes != len(names):
            raise DataError(f"dataset.classes is {self.classes}, but the data has {len(names)}.")
        return LabelScheme("custom", names, ignore_label=ignore_label_for(len(names)))

    def _found_names(self) -> tuple[str, ...]:
        """Infer the class names from the class folders or label files, usually those of train.

        Labels that look like mistakes are left out here, and `scan` reports them later.
        """
        count = self.classes if isinstance(self.classes, int) else 0
        if self.class_indexing:
            return _indexed_names(self.class_indexing, count)
        split = self.splits()[0]
        places = self._places(split)
        tables = self._tables_among(places).values()
        folders = [name for place in places for name in self._store().subfolders(place)]
        listed = sum((count_labels(table, split) for table in tables), Counter[int | str]())
        cells = Counter({label: n for label, n in listed.items() if isinstance(label, str)})
        numbers = without_outliers([label for label in listed if isinstance(label, int)])
        titles = [name for t in tables if t.titles_are_classes for name in t.flag_classes]
        if titles and set(titles) == {*folders, *cells}:
            return tuple(dict.fromkeys(titles))
        if count and count == len(found := {*folders, *cells}) and not numbers:
            return tuple(sorted(found))
        names = trusted_names(folders, cells)
        return names or _indexed_names({}, count or max(numbers, default=-1) + 1)

    @cached_property
    def _image_search(self) -> ImageSearch:
        return ImageSearch(self._store(), self._patterns("images"))

    @cached_property
    def _train_tables(self) -> dict[str, ClassTable]:
        return {p: self.table(p) for p in self._named_files("train") if self._is_table(p)}

    @cached_property
    def _split_folders(self) -> SplitFolders:
        store = self._store()
        named = {
            split: [place for pattern in self._patterns(split) for place in store.matches(pattern)]
            for split in self._named_splits()
        }
        if self._train_tables or "." in named.get("train", ()):
            return SplitFolders({}, [])
        classes = self.classes if isinstance(self.classes, tuple) else ()
        known = {*classes, *(self.class_indexing or ())}
        found = find_split_folders(store, named, known, self.label_tables)
        for fault in found.unread:
            log.warning("%s %s. %s", fault.file, fault.detail, fault.fix)
        return found

    def splits(self) -> tuple[str, ...]:
        in_columns = [table.splits or {"train"} for table in self._train_tables.values()]
        present = {*self._named_splits(), *self._split_folders.places}
        if in_columns and len(in_columns) == len(self._named_files("train")):
            present.remove("train")  # The split columns may name no training row.
        present = present.union(*in_columns)
        return tuple(split for split in SPLIT_FOLDERS if split in present) or ("train",)

    def _places(self, split: str) -> list[str]:
        if getattr(self, split):
            return self._named_files(split)
        listed = [place for place, t in self._train_tables.items() if split in t.splits]
        return listed or [self._split_folders.places.get(split, ".")]

    def _tables_among(self, places: list[str]) -> dict[str, ClassTable]:
        return {p: self._train_tables.get(p) or self.table(p) for p in places if self._is_table(p)}

    def _is_table(self, place: str) -> bool:
        is_list = not (self.folder() / place).is_dir()
        if self.input_mode == ("folder" if is_list else "txt"):
            kind = "file" if is_list else "folder"
            raise ConfigError(f"dataset.input_mode is {self.input_mode}, but {place} is a {kind}.")
        return is_list

    def _scan(self, split: str, reading: Reading) -> tuple[FileSource, list[Fault]]:
        places = self._places(split)
        tables = self._tables_among(places)
        samples = SampleCollector(
            self._store(), reading, self.class_indexing, bool(self.multi_label)
        )
        defines_classes = split == "train" and self.classes is None
        for place in places:
            if place in tables:
                read_class_table(tables[place], split, samples, self._train_tables.values())
            else:
                read_class_folders(place, samples, defines_classes, self.reader_version != 1)
        return samples.source(tables)

    def _no_such_split(self, split: str) -> str:
        return f"{super()._no_such_split(split)} Name its folder or list with dataset.{split}."


def _indexed_names(indexing: Mapping[str, int], count: int) -> tuple[str, ...]:
    """Turn {folder name: class index} into a tuple of at least `count` class names.

    Folders that share an index give a name like "cat + dog". An unused index 3 is named "class 3".
    """
    folders: dict[int, list[str]] = {}
    for name, label in indexing.items():
        folders.setdefault(label, []).append(name)
    labels = range(max(count, max(folders, default=-1) + 1))
    return tuple(" + ".join(folders.get(label, [f"class {label}"])) for label in labels)


def _tables_near_root(store: Folder, split: str | None) -> list[str]:
    """Find a split's CSV and text files, such as `train.csv`, in the root or one folder down.

    If `split` is None, find those whose path names no split, such as `labels.csv`.
    """
    found = []
    subfolders = store.subfolders(".")[:MOST_FOLDERS]
    for folder in dict.fromkeys([".", *subfolders, *map(store.unwrapped, subfolders)]):
        tables = filter(TABLE_NAME.fullmatch, store.loose_files(folder))
        names = (n for n in tables if (split_named_in(n) or split_named_in(folder)) == split)
        # A folder may hold a .txt file for every image.
        likeliest = sorted(names, key=lambda name: name.lower().endswith(".txt"))[:MOST_TABLES]
        found += [Path(folder, name).as_posix() for name in likeliest]
    return found
