"""Read and detect datasets for single-label and multi-label image classification."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from seglab.core.errors import ConfigError, DataError, Fault
from seglab.core.formatting import dataset_override, for_shell
from seglab.core.task_kinds import TaskName
from seglab.datasets.classification import label_text
from seglab.datasets.classification.folders import find_split_folders
from seglab.datasets.classification.label_text import MOST_CLASSES, find_combination
from seglab.datasets.classification.samples import SampleCollector
from seglab.datasets.classification.table import ClassTable, TableOptions
from seglab.datasets.common.format_detection import Candidate, DataFolder
from seglab.datasets.common.listed_paths import ImageSearch
from seglab.datasets.common.mask_options import Classes, class_names
from seglab.io.tables import has_role
from seglab.labels import LabelScheme, ignore_label_for
from seglab.sources.files import FileSource
from seglab.sources.source import Reading
from seglab.sources.split_names import is_split_name, split_named_in
from seglab.sources.storage import SPLIT_FOLDERS, SYSTEM_FOLDER
from seglab.sources.user_dataset import Files, UserDataSet

TABLE_NAME = re.compile(
    r"(?i)(?!.*(submission|prediction|readme|licen[cs]e)).*\.(txt|[ct]sv|lst|jsonl)"
)
MOST_FOLDERS, MOST_TABLES = 20, 10
FEW_CLASSES, MOST_CLASSES_LISTED = 20, 200
MOST_CONFLICTS = 0.02
"""A table is treated as multi-label if more than this fraction of its images has several labels."""


@dataclass(frozen=True, kw_only=True)
class ClassificationData(UserDataSet, TableOptions):
    """A classification dataset, laid out as `<root>/<split>/<class>/` or `<root>/<class>/`.

    Alternatively, the options `train`, `val` and `test` give each split's folder or label file.
    """

    classes: Classes = None
    class_indexing: dict[str, int] | None = None
    input_mode: Literal["folder", "txt"] | None = None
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
        most = MOST_CLASSES
        count = most if self.classes is None else len(class_names(self.classes, most))
        for name, label in (self.class_indexing or {}).items():
            if not 0 <= label < count:
                raise ConfigError(f"class_indexing gives {name} {label}, outside 0..{count - 1}.")

    def folder(self) -> Path:
        return Path() if self.root is None and self._named_splits() else super().folder()

    def labels(self) -> LabelScheme:
        return self._scheme

    def table(self, place: str) -> ClassTable:
        return ClassTable(place, self._image_search, self)

    def label_tables(self, split: str) -> list[ClassTable]:
        """Search the root, and one folder down, for the tables that label a split's images.

        For example, `train.csv` is preferred to `train_folds.csv`, and both to `labels.csv`.
        """
        store, found = self._store(), list[ClassTable]()
        subfolders = store.subfolders(".")[:MOST_FOLDERS]
        for wanted in (split, None) if split == "train" else (split,):
            for at in dict.fromkeys([".", *subfolders, *map(store.unwrapped, subfolders)]):
                names = filter(TABLE_NAME.fullmatch, store.loose_files(at))
                own = (n for n in names if (split_named_in(n) or split_named_in(at)) == wanted)
                # A folder may hold a .txt file for every image.
                for name in sorted(own, key=lambda n: n.lower().endswith(".txt"))[:MOST_TABLES]:
                    with suppress(DataError):  # This text file is not a table of labels.
                        if (table := self.table(Path(at, name).as_posix())).labels_images(split):
                            found.append(table)
            if found:
                break
        return [table for table in found if is_split_name(table.path.stem)] or found

    def unused_files(self) -> list[Fault]:
        with suppress(DataError):  # `scan` reports the same error.
            store = self._store()
            folders = [
                Path(place, name).as_posix()
                for place in chain(*map(self._places, self.splits()))
                for name in store.subfolders(place)
                if name in (self.class_indexing or [name]) and not SYSTEM_FOLDER.fullmatch(name)
            ]
            return self._split_folders[1] + store.unknown_files(folders)
        return []

    @cached_property
    def _scheme(self) -> LabelScheme:
        names = self.classes if isinstance(self.classes, tuple) else self._found_names()
        if len(names) < 2:
            # Labels that look like mistakes were left out, which may be why too few classes remain.
            _, faults = self._scan(self.splits()[0], self.reading(LabelScheme("custom", names)))
            if causes := [fault for fault in faults if fault.kind != "no class"]:
                raise DataError.of(*causes)
            raise DataError(
                f"A classifier needs two classes or more, but {self.folder()} has {len(names)}. "
                "Put each class in a folder, ROOT/train/CLASS/, or give lists: dataset.train=FILE."
            )
        if isinstance(self.classes, int) and self.classes != len(names):
            raise DataError(f"dataset.classes is {self.classes}, but the data has {len(names)}.")
        return LabelScheme("custom", names, ignore_label=ignore_label_for(len(names)))

    def _found_names(self) -> tuple[str, ...]:
        """Infer the class names from the first split, without the mistakes that `scan` reports."""
        count = self.classes if isinstance(self.classes, int) else 0
        if self.class_indexing:
            return _indexed_names(self.class_indexing, count)
        split = self.splits()[0]
        places = self._places(split)
        tables = self._tables_among(places).values()
        folders = [name for place in places for name in self._store().subfolders(place)]
        listed = sum((table.count_labels(split) for table in tables), Counter[int | str]())
        cells = Counter({label: n for label, n in listed.items() if isinstance(label, str)})
        numbers = label_text.without_outliers([label for label in listed if isinstance(label, int)])
        titles = [name for t in tables if t.titles_are_classes for name in t.flag_classes]
        if titles and set(titles) == {*folders, *cells}:
            return tuple(dict.fromkeys(titles))
        if count and count == len(found := {*folders, *cells}) and not numbers:
            return tuple(sorted(found))
        names = label_text.trusted_names(folders, cells)
        return names or _indexed_names({}, count or max(numbers, default=-1) + 1)

    @cached_property
    def _image_search(self) -> ImageSearch:
        return ImageSearch(self._store(), self._patterns("images"))

    @cached_property
    def _train_tables(self) -> dict[str, ClassTable]:
        return {p: self.table(p) for p in self._named_files("train") if self._is_table(p)}

    @cached_property
    def _split_folders(self) -> tuple[dict[str, str], list[Fault]]:
        """The folders of the splits that no option names, and warnings about unread folders."""
        store = self._store()
        named = {s: [*chain(*map(store.matches, self._patterns(s)))] for s in self._named_splits()}
        if self._train_tables or "." in named.get("train", ()):
            return {}, []
        classes = self.classes if isinstance(self.classes, tuple) else ()
        known = {*classes, *(self.class_indexing or ())}
        return find_split_folders(store, named, known, self.label_tables)

    def splits(self) -> tuple[str, ...]:
        in_columns = [table.splits or {"train"} for table in self._train_tables.values()]
        present = {*self._named_splits(), *self._split_folders[0]}
        if in_columns and len(in_columns) == len(self._named_files("train")):
            present.remove("train")  # The split columns may name no training row.
        present = present.union(*in_columns)
        return tuple(split for split in SPLIT_FOLDERS if split in present) or ("train",)

    def _places(self, split: str) -> list[str]:
        if getattr(self, split):
            return self._named_files(split)
        listed = [place for place, t in self._train_tables.items() if split in t.splits]
        return listed or [self._split_folders[0].get(split, ".")]

    def _tables_among(self, places: list[str]) -> dict[str, ClassTable]:
        return {p: self._train_tables.get(p) or self.table(p) for p in places if self._is_table(p)}

    def _is_table(self, place: str) -> bool:
        is_list = not (self.folder() / place).is_dir()
        if self.input_mode == ("folder" if is_list else "txt"):
            kind = "file" if is_list else "folder"
            raise ConfigError(f"dataset.input_mode is {self.input_mode}, but {place} is a {kind}.")
        return is_list

    def _scan(self, split: str, reading: Reading) -> tuple[FileSource, list[Fault]]:
        tables = self._tables_among(places := self._places(split))
        samples = SampleCollector(self._store(), reading, self.class_indexing)
        defines_classes = split == "train" and self.classes is None
        for place in places:
            if place in tables:
                samples.add_table(tables[place], split, self._train_tables.values())
            else:
                samples.add_folders(place, defines_classes, skips_masks=self.reader_version != 1)
        return samples.source(tables.values(), bool(self.multi_label)), samples.faults

    def _no_such_split(self, split: str) -> str:
        return f"{super()._no_such_split(split)} Name its folder or list with dataset.{split}."


def _indexed_names(indexing: dict[str, int], count: int) -> tuple[str, ...]:
    """Name at least `count` classes: "cat + dog" for a shared index, "class 3" for a free one."""
    folders: dict[int, list[str]] = {}
    for name, label in indexing.items():
        folders.setdefault(label, []).append(name)
    labels = range(max(count, max(folders, default=-1) + 1))
    return tuple(" + ".join(folders.get(label, [f"class {label}"])) for label in labels)


def detect(folder: DataFolder) -> Iterator[Candidate]:
    """Suggest the label files and the options that a classification dataset needs to be read."""
    given = folder.given
    assert isinstance(given, ClassificationData)
    options, note = dict[str, Any](), ""
    for split in SPLIT_FOLDERS if not given.train else ():
        places = [] if getattr(given, split) else [t.place for t in given.label_tables(split)]
        if len(places) > 1:
            choices = (for_shell(dataset_override(split, place)) for place in places)
            note = note or "\n  ".join(["Choose:", *choices])
        if places and (split == "train" or "train" in options):
            options[split] = places[0]
    data = replace(given, **options)
    named = (place for split in data._named_splits() for place in data._named_files(split))
    if place := next(filter(data._is_table, named), None):
        with suppress(DataError):  # The caller reports the error when it tries the candidate.
            note = note or _add_label_options(given, place, options)
        found = Candidate(f"images that {place} labels", "classification", type(given), options)
        yield replace(found, note=note, needs_user=bool(note))


def _add_label_options(given: ClassificationData, place: str, options: dict[str, Any]) -> str:
    """Add the `options` that read the table at `place`. Return why it holds no classes, or ""."""
    table = given.table(place)
    rivals = map(table.column_name, table.rivals)
    if len(likely := [name for name in rivals if has_role(name, "possible label")]) == 1:
        options["label_column"] = likely[0]
    elif table.rivals:
        return ""  # Reading the table asks the user to choose.
    data, split = replace(given, **options), table.first_split()
    has_flags = bool(data.table(place).flag_classes)
    # Read the table as multi-label, or rows with several labels or with none would be dropped.
    labels = replace(data, multi_label=True).table(place).labels_of_each_image(split)
    several = sum(len(each) != 1 if has_flags else len(each) > 1 for each in labels)
    is_common = several > max(1, MOST_CONFLICTS * len(labels))
    if given.multi_label is None and (is_common or find_combination(set().union(*labels))):
        options["multi_label"] = True
    classes = replace(given, **options).table(place).count_labels(split)
    if len(classes) > max(FEW_CLASSES, 0.9 * len(labels)):
        return "Nearly every image has a different label, so these are not classes."
    # If the labels count from 1, use them as class names. Otherwise class 0 would have no images.
    highest = max((label for label in classes if isinstance(label, int)), default=0)
    if options and given.classes is None and 0 not in classes and 1 < highest < MOST_CLASSES_LISTED:
        options["classes"] = tuple(map(str, range(1, highest + 1)))
    return ""
