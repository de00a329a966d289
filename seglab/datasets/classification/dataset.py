"""The classification dataset: images with one class or several, from class folders or tables."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from seglab.core.errors import ConfigError, DataError, Fault
from seglab.core.task_kinds import TaskName
from seglab.datasets.classification.folders import (
    SplitFolders,
    doubtful_empty_folders,
    find_split_folders,
    has_only_image_folders,
    read_class_folders,
    refuse_folders_that_a_table_labels,
)
from seglab.datasets.classification.samples import (
    DOUBTFUL,
    IS_SYSTEM_FOLDER,
    MOST_CLASSES,
    SampleCollector,
    trusted_names,
    without_outliers,
)
from seglab.datasets.classification.table import ClassTable, TableOptions
from seglab.datasets.classification.table_labels import LabelCounts, read_class_table
from seglab.datasets.common.list_files import BAD_LINE, UNKNOWN_SPLIT
from seglab.datasets.common.listed_paths import ImageSearch
from seglab.datasets.common.mask_options import Classes, class_names
from seglab.labels import LabelScheme, ignore_label_for
from seglab.sources.files import FileSource
from seglab.sources.own_data import Files, UserDataSet
from seglab.sources.source import Reading
from seglab.sources.storage import SPLIT_FOLDERS, SYSTEM_FOLDER, unknown_files

log = logging.getLogger(__name__)

LABEL_FAULTS = (BAD_LINE, UNKNOWN_SPLIT, DOUBTFUL, IS_SYSTEM_FOLDER)


@dataclass(frozen=True, kw_only=True)
class ClassificationData(UserDataSet):
    """Reads `<root>/<split>/<class>/`, `<root>/<class>/`, or what `train` and `val` name."""

    classes: Classes = None
    class_indexing: dict[str, int] | None = None
    input_mode: Literal["folder", "txt"] | None = None
    multi_label: bool | None = None
    """None means one class for each image, like False, but refuses labels that look combined."""
    label_column: str | tuple[str, ...] | None = None
    images: Files = None

    @property
    def task(self) -> TaskName:  # type: ignore[override]
        return "multi_label" if self.multi_label else "classification"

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

    def table(self, place: str) -> ClassTable:
        """Open the table at a path relative to the root, with this dataset's options."""
        return self._train_tables.get(place) or ClassTable(place, self._table_options)

    def first_table(self) -> ClassTable | None:
        """Open the first table that `train`, `val` or `test` names, if there is one."""
        places = (place for split in self._named_splits() for place in self._named_files(split))
        return next(map(self.table, filter(self._is_table, places)), None)

    def passed_over(self) -> list[Fault]:
        """Report unknown file types in class folders, and folders of images that are not read."""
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
        reads_root = not (self.train or self.class_indexing) and self.root and self.root.is_dir()
        if reads_root and has_only_image_folders(self._store()) and not self._split_folders.places:
            refuse_folders_that_a_table_labels(self._table_options)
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
        """Return the classes of the first split, without doubtful ones, which `scan` reports."""
        count = self.classes if isinstance(self.classes, int) else 0
        if self.class_indexing:
            return _indexed_names(self.class_indexing, count)
        split = self.splits()[0]
        places = self._places(split)
        tables = [self.table(place) for place in places if self._is_table(place)]
        folders = [name for place in places for name in self._store().subfolders(place)]
        listed = sum((LabelCounts(t, split).by_class() for t in tables), Counter[int | str]())
        cells = Counter({label: n for label, n in listed.items() if isinstance(label, str)})
        numbers = without_outliers([label for label in listed if isinstance(label, int)])
        titles = [name for t in tables if t.titles_are_classes for name in t.flag_classes]
        if titles and set(titles) == {*folders, *cells}:
            return tuple(dict.fromkeys(titles))
        if count and count == len(found := {*folders, *cells}) and not numbers:
            return tuple(sorted(found))
        names = trusted_names(folders, cells)
        return names or _indexed_names({}, count or max(numbers, default=-1) + 1)

    def _raise_faults_of(self, names: tuple[str, ...]) -> None:
        """Raise the faults of any doubtful labels, which may be why too few classes remain."""
        reading = self._reading(LabelScheme("custom", names))
        faults = self._scan(self.splits()[0], reading)[1]
        if causes := [fault for fault in faults if fault.kind in LABEL_FAULTS]:
            raise DataError.of(*causes)

    @cached_property
    def _train_tables(self) -> dict[str, ClassTable]:
        places = filter(self._is_table, self._named_files("train"))
        return {place: ClassTable(place, self._table_options) for place in places}

    @cached_property
    def _table_options(self) -> TableOptions:
        columns = self.label_column
        return TableOptions(
            ImageSearch(self._store(), self._patterns("images")),
            label_columns=(columns,) if isinstance(columns, str) else columns or (),
            multi_label=self.multi_label,
            has_named_classes=isinstance(self.classes, tuple),
        )

    @cached_property
    def _split_folders(self) -> SplitFolders:
        if self._train_tables:
            return SplitFolders({}, [])
        store = self._store()
        named = {
            split: [place for pattern in self._patterns(split) for place in store.matches(pattern)]
            for split in self._named_splits()
        }
        classes = self.classes if isinstance(self.classes, tuple) else ()
        found = find_split_folders(store, named, {*classes, *(self.class_indexing or ())})
        for fault in found.unread:
            log.warning("%s %s. %s", fault.file, fault.detail, fault.fix)
        return found

    def splits(self) -> tuple[str, ...]:
        in_columns = [table.listing.splits or {"train"} for table in self._train_tables.values()]
        present = {*self._named_splits(), *self._split_folders.places}
        if in_columns and len(in_columns) == len(self._named_files("train")):
            present.remove("train")  # The split columns may name no training row.
        present = present.union(*in_columns)
        return tuple(split for split in SPLIT_FOLDERS if split in present) or ("train",)

    def _places(self, split: str) -> list[str]:
        if getattr(self, split):
            return self._named_files(split)
        listed = [place for place, t in self._train_tables.items() if split in t.listing.splits]
        return listed or [self._split_folders.places.get(split, ".")]

    def _is_table(self, place: str) -> bool:
        is_list = not (self.folder() / place).is_dir()
        if self.input_mode == ("folder" if is_list else "txt"):
            kind = "file" if is_list else "folder"
            raise ConfigError(f"dataset.input_mode is {self.input_mode}, but {place} is a {kind}.")
        return is_list

    def _scan(self, split: str, reading: Reading) -> tuple[FileSource, list[Fault]]:
        places = self._places(split)
        tables = {place: self.table(place) for place in places if self._is_table(place)}
        has_groups = any(table.listing.has_groups for table in tables.values())
        samples = SampleCollector(
            self._store(), reading.labels, self.class_indexing, has_groups, bool(self.multi_label)
        )
        for place in places:
            if place in tables:
                read_class_table(tables[place], split, samples, self._train_tables.values())
                continue
            read_class_folders(place, samples)
            if split == "train" and self.classes is None and not self.class_indexing:
                samples.faults += doubtful_empty_folders(place, samples)
        return samples.source(reading, " or ".join(places) if tables else None)

    def _no_such_split(self, split: str) -> str:
        return f"{super()._no_such_split(split)} Name its folder or list with dataset.{split}."


def _indexed_names(indexing: Mapping[str, int], count: int) -> tuple[str, ...]:
    """Name each label up to the highest. Folders that share a label are joined with ` + `."""
    folders: dict[int, list[str]] = {}
    for name, label in indexing.items():
        folders.setdefault(label, []).append(name)
    labels = range(max(count, max(folders, default=-1) + 1))
    return tuple(" + ".join(folders.get(label, [f"class {label}"])) for label in labels)
