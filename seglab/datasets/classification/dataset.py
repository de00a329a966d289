"""Images with a class each, or several, from class folders or from lists and tables."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

from seglab.core.errors import ConfigError, DataError, Fault
from seglab.core.sample import classes_of
from seglab.core.task_kinds import TaskName
from seglab.datasets.classification.class_folders import (
    ClassSplits,
    doubtful_but_empty,
    find_class_splits,
    read_class_folders,
)
from seglab.datasets.classification.class_labels import (
    DOUBTFUL,
    MOST_CLASSES,
    OF_THE_DISK,
    ClassRows,
    sound_names,
    sound_numbers,
)
from seglab.datasets.classification.class_lists import (
    count_labels,
    read_class_list,
)
from seglab.datasets.classification.class_table import ClassTable, TableOptions
from seglab.datasets.classification.found_tables import (
    OF_IMAGES,
    find_tables,
    labels_cut_across_folders,
    unnamed_tables,
)
from seglab.datasets.classification.table_images import ImageSearch
from seglab.datasets.classification.unsettled import AmbiguousDatasetError, Setting, advised
from seglab.datasets.common.list_files import BAD_LINE, UNKNOWN_SPLIT
from seglab.datasets.common.mask_options import Classes, class_names
from seglab.labels import LabelScheme, ignore_label_for
from seglab.sources.files import FileSource
from seglab.sources.own_data import Files, UserDataSet
from seglab.sources.source import Reading
from seglab.sources.storage import SPLIT_FOLDERS, SYSTEM_FOLDER, unknown_files

log = logging.getLogger(__name__)

LABEL_FAULTS = (BAD_LINE, UNKNOWN_SPLIT, DOUBTFUL, OF_THE_DISK)
FEW_CLASSES, MOST_CLASSES_ADVISED = 20, 200


@dataclass(frozen=True, kw_only=True)
class ClassificationData(UserDataSet):
    """Reads `<root>/<split>/<class>/`, `<root>/<class>/`, or what `train` and `val` name."""

    has_masks: ClassVar[bool] = False

    classes: Classes = None
    class_indexing: dict[str, int] | None = None
    input_mode: Literal["folder", "txt"] | None = None
    multi_label: bool | None = None
    """None is one class an image too, but refuses labels that look like several."""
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
        try:
            return self._scheme
        except DataError as error:
            raise self._with_advice(error) from None

    def passed_over(self) -> list[Fault]:
        """Files of unknown types in class folders, and folders of images that are not read."""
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
        self._refuse_folders_of_a_table()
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

    def _with_advice(self, error: DataError) -> DataError:
        """The error, with a line of overrides that have been tried, if the data suggests any."""
        if (
            not isinstance(error, AmbiguousDatasetError)
            and not self.train
            and self.root
            and self.root.is_dir()
        ):
            found = {s: tables for s, tables in self._found_tables.items() if not getattr(self, s)}
            cause = f"{error}\n" if error.faults or self.classes else ""
            with suppress(DataError):
                error = unnamed_tables(found, self._table_options, cause) or error
        return advised(error, lambda options: replace(self, **options)._tried())  # type: ignore[arg-type]

    def _tried(self) -> dict[str, Setting]:
        """Raises unless each split has samples. Returns the options that would read them better."""
        labels = self._scheme
        sources = {split: self._scan(split, self._reading(labels)) for split in self.splits()}
        for split, (source, faults) in sources.items():
            if not len(source):
                self.usable(split, source, faults)
        samples = sum(len(source) for source, _ in sources.values())
        if labels.num_classes > max(FEW_CLASSES, 0.9 * samples):
            raise DataError("Nearly every image has a label of its own, so these are no classes.")
        # Numbers that count from 1 would leave a class 0 that no image has.
        count = labels.num_classes
        are_numbers = self.classes is None and labels.names == _indexed_names({}, count)
        used = {
            n for s, _ in sources.values() for i in range(len(s)) for n in classes_of(s.label(i))
        }
        has_flags = any(table.flag_classes for table in self._train_lists.values())
        if are_numbers and not has_flags and 0 not in used and 2 < count <= MOST_CLASSES_ADVISED:
            return {"classes": tuple(map(str, range(1, count)))}
        return {}

    @cached_property
    def _found_tables(self) -> dict[str, list[str]]:
        return find_tables(self._table_options)

    def _refuse_folders_of_a_table(self) -> None:
        """Beside a table, `images_part_1` and `images_part_2` are no classes."""
        if self.train or self.class_indexing or not (self.root and self.root.is_dir()):
            return
        store = self._store()
        like_classes = (name for name in store.subfolders(".") if not OF_IMAGES.search(name))
        if any(map(store.holds_images, like_classes)) or self._split_folders.places:
            return
        for place in self._found_tables.get("train", ()):
            with suppress(AmbiguousDatasetError):
                if not labels_cut_across_folders(self._list(place)):
                    continue
            raise DataError(f"{place} labels the images in {self.root}.")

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
        tables = [self._list(place) for place in self._places(split) if self._is_list(place)]
        titles = [name for t in tables if t.titles_are_classes for name in t.flag_classes]
        if titles and set(titles) == {*folders, *cells}:
            return tuple(dict.fromkeys(titles))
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
    def _train_lists(self) -> dict[str, ClassTable]:
        places = filter(self._is_list, self._named_files("train"))
        return {place: ClassTable(place, self._table_options) for place in places}

    @cached_property
    def _table_options(self) -> TableOptions:
        columns = self.label_column
        return TableOptions(
            ImageSearch(self._store(), self._patterns("images")),
            label_columns=(columns,) if isinstance(columns, str) else columns or (),
            multi_label=bool(self.multi_label),
            trusts_cells=self.multi_label is False,
            has_named_classes=isinstance(self.classes, tuple),
        )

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
        in_columns = [table.listing.splits or {"train"} for table in self._train_lists.values()]
        present = {*self._named_splits(), *self._split_folders.places}
        if in_columns and len(in_columns) == len(self._named_files("train")):
            present.remove("train")  # The split columns may name no training row.
        present = present.union(*in_columns)
        return tuple(split for split in SPLIT_FOLDERS if split in present) or ("train",)

    def _places(self, split: str) -> list[str]:
        if getattr(self, split):
            return self._named_files(split)
        listed = [place for place, t in self._train_lists.items() if split in t.listing.splits]
        return listed or [self._split_folders.places.get(split, ".")]

    def _is_list(self, place: str) -> bool:
        is_list = not (self.folder() / place).is_dir()
        if self.input_mode == ("folder" if is_list else "txt"):
            kind = "file" if is_list else "folder"
            raise ConfigError(f"dataset.input_mode is {self.input_mode}, but {place} is a {kind}.")
        return is_list

    def _list(self, place: str) -> ClassTable:
        return self._train_lists.get(place) or ClassTable(place, self._table_options)

    def _scan(self, split: str, reading: Reading) -> tuple[FileSource, list[Fault]]:
        places = self._places(split)
        listings = {place: self._list(place) for place in places if self._is_list(place)}
        has_groups = any(table.listing.has_groups for table in listings.values())
        rows = ClassRows(
            self._store(), reading.labels, self.class_indexing, has_groups, bool(self.multi_label)
        )
        for place in places:
            if place in listings:
                read_class_list(listings[place], split, rows, self._train_lists.values())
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
