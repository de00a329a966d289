"""Distinguish split folders from class folders, and read the images of each class folder."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from seglab.core.errors import DataError, Fault
from seglab.datasets.classification.samples import (
    CLASS_FIX,
    DOUBTFUL,
    IS_SYSTEM_FOLDER,
    SampleCollector,
    respelling_of,
)
from seglab.datasets.classification.table import ClassTable, TableOptions, tables_near_root
from seglab.datasets.common.listed_paths import ImageSearch
from seglab.io import tables
from seglab.sources.split_names import rival_folders, splits_of_folders
from seglab.sources.storage import PLACEHOLDER, SPLIT_FOLDERS, SYSTEM_FOLDER, Folder

UNREAD = "folder not read"
ALL_CLASSES = "If the folders in the root really are the classes, add dataset.train=. to say so."

Claims = dict[str, list[str]]
"""For each split, the folders whose names stand for it."""
IMAGE_FOLDER = re.compile(
    r"(?i:image|img|photo|picture|jpe?g|png|(?<![a-z])(part|batch|data|files|labels|annotations))"
)
"""Matches in the name of a folder that is unlikely to be a class."""
DOUBT_FIX = (
    "Move its images to the folder of their class, and remove it. If it really is a class of "
    "its own, name every class in dataset.classes=[...]."
)


class SplitFolders(NamedTuple):
    """The split folders in the root of a dataset."""

    places: dict[str, str]
    """For each split, the folder of its class folders. Empty if the root holds the classes."""
    unread: list[Fault]
    """Warnings about folders of images that are not read."""


def find_split_folders(
    store: Folder, named: Mapping[str, Sequence[str]], classes: Collection[str]
) -> SplitFolders:
    """Find the splits that the user has not `named`. `classes` holds any known class names."""
    if "." in named.get("train", ()):
        return SplitFolders({}, [])
    names = [name for name in store.subfolders(".") if not SYSTEM_FOLDER.fullmatch(name)]
    claims = splits_of_folders(names)
    others = [name for name in names if not any(name in rivals for rivals in claims.values())]
    in_use = {part for places in named.values() for p in places for part in Path(p).parts[:1]}
    nested: Claims = {}
    flat: Claims = {}
    for split, rivals in claims.items():
        for name in () if split in named else (name for name in rivals if name not in in_use):
            if store.subfolders(store.unwrapped(name)):
                nested.setdefault(split, []).append(name)
            elif store.holds_images(name):
                flat.setdefault(split, []).append(name)

    if "train" not in named and (not nested or _are_classes(store, nested, others, classes)):
        if not named:
            _refuse_flat_splits(store, flat, others, classes)
            _refuse_splits_inside_classes(store, names)
        return SplitFolders({}, [])
    places = {split: _place(store, split, rivals) for split, rivals in nested.items()}
    unread = [
        fault
        for split in ("val", "test")
        if split in flat and split not in places
        for fault in _flat_split(store, split, flat[split][0])
    ]
    if list(claims) == ["train"] and not named:
        fix = f"Only {places['train']} is read, as the train split. {ALL_CLASSES}"
        beside = map(store.describe, filter(store.holds_images, others))
        unread += [Fault(UNREAD, path, "holds images, but is not a split", fix) for path in beside]
    return SplitFolders(places, unread)


def _place(store: Folder, split: str, rivals: list[str]) -> str:
    if len(rivals) > 1:
        way_out = f"choose with {shlex.quote(f'dataset.{split}={store.unwrapped(rivals[0])}')}"
        raise rival_folders(store.root, rivals, split, way_out)
    # On a case-insensitive disk, stored runs name their samples by the first spelling that opens.
    usual = store.split_folder(PLACEHOLDER, split) or ""
    return store.unwrapped(usual if usual.lower() == rivals[0].lower() else rivals[0])


def _are_classes(
    store: Folder, nested: Claims, others: list[str], classes: Collection[str]
) -> bool:
    """Return whether the folders named like one split are really classes with sub-folders."""
    if len(nested) > 1:
        return False
    ((split, names),) = nested.items()
    inner = {folder for name in names for folder in store.subfolders(store.unwrapped(name))}
    if inner & {*others, *classes}:
        return False
    if all(name in classes for name in names):
        return True
    if split == "train":
        is_flat = len(inner) < 2 and store.has_loose_images(names[0])
        return is_flat and any(store.has_loose_images(name) for name in others)
    if any(name.lower() in SPLIT_FOLDERS[split] for name in names):
        return sum(store.has_loose_images(name) for name in others) > 1
    return len(names) > 1 or any(map(store.holds_images, others))


def _refuse_flat_splits(
    store: Folder, flat: Claims, others: list[str], classes: Collection[str]
) -> None:
    folders = {split: flat[split][0] for split in SPLIT_FOLDERS if split in flat}
    if len(folders) < 2 or all(name in classes for name in folders.values()):
        return
    tables = [table for split in folders if (table := _table_of(store, split))]
    if not tables and len(folders) == 2 and sum(map(store.holds_images, others)) >= 2:
        return
    fix = "list an image and its class on each line: dataset.train=train.txt dataset.val=val.txt."
    if tables and not tables[0].has_labels():
        fix += f" {tables[0].place} does not have one column with the class."
    raise DataError(
        f"{store.root}: {' and '.join(folders.values())} are splits, but hold no class folders. "
        f"Sort their images into a folder for each class, or {fix} {ALL_CLASSES}"
    )


def _refuse_splits_inside_classes(store: Folder, names: list[str]) -> None:
    """Refuse `cat/train` beside `cat/test`, because both would be used for training."""
    for name in names:
        inner = store.subfolders(name)
        claims = splits_of_folders(inner)
        if set(claims) > {"train"} and sum(map(len, claims.values())) * 2 > len(inner):
            found = " and ".join(rivals[0] for rivals in claims.values())
            raise DataError(
                f"{store.describe(name)} would be a class, but holds the splits {found}. Point "
                "dataset.root at a folder that is laid out as SPLIT/CLASS/, or give lists: "
                f"dataset.train=train.txt dataset.val=val.txt. {ALL_CLASSES}"
            )


def _flat_split(store: Folder, split: str, folder: str) -> list[Fault]:
    """Report a val or test folder that has no class folders, although the train split has."""
    table, path = _table_of(store, split), store.describe(folder)
    if table and table.has_labels():
        # The user must name the table, because its numbers may not follow the folders' order.
        fix = f"Read them with {shlex.quote(f'dataset.{split}={table.place}')}."
        fault = Fault(
            UNREAD, path, f"has no class folders, but {table.place} labels its images", fix
        )
        if split == "val":
            raise DataError.of(fault)
        return [fault]
    fix = "Sort its images into class folders, or list them with their classes: dataset.val=FILE."
    return [Fault(UNREAD, path, "has no class folders, so it is not used", fix)] * (split == "val")


def _table_of(store: Folder, split: str) -> ClassTable | None:
    """Return a list of images that is named after a split, or that lies in the split's folder."""
    for place in tables_near_root(store).get(split, ()):
        with suppress(DataError):
            table = ClassTable(place, TableOptions(ImageSearch(store)))
            if table.listing.names_images:
                return table
    return None


def has_only_image_folders(store: Folder) -> bool:
    """Return whether every folder of images in the root has a name such as `images_1`."""
    like_classes = (name for name in store.subfolders(".") if not IMAGE_FOLDER.search(name))
    return not any(map(store.holds_images, like_classes))


def refuse_folders_that_a_table_labels(options: TableOptions) -> None:
    """Refuse to take the root's folders for classes if a table gives one of them mixed labels."""
    store = options.search.store
    files = tables_near_root(store)
    for place in (*files.get("train", ()), *files.get(None, ())):
        if _mixes_labels_in_a_folder(place, options):
            raise DataError(
                f"{place} labels the images in {store.root}, so the folders are not classes. "
                f"{ALL_CLASSES}"
            )


def _mixes_labels_in_a_folder(place: str, options: TableOptions) -> bool:
    try:
        table = ClassTable(place, options)
        if not table.finds_images("train"):
            return False
        locate, first = table.locator("train"), dict[str, list[str]]()
        return table.is_ambiguous or any(
            first.setdefault(locate(row.image)[0].partition("/")[0], row.cells) != row.cells
            for row in table.rows("train", [])
        )
    except DataError:
        return False  # The file is some other text.


def read_class_folders(place: str, samples: SampleCollector) -> None:
    """Add the images of each class folder in `place` to `samples`."""
    samples.begin(place)
    start, unknown = 0 if place == "." else len(place) + 1, set()
    for name in samples.store.images(place):
        folder, inside, _ = name[start:].partition("/")
        if inside and folder in samples.numbers:
            samples.add(name, [samples.numbers[folder]])
        elif samples.skips_other_names:
            continue
        elif not inside:
            path, fix = samples.store.describe(name), "Move the image into the folder of its class."
            samples.faults.append(Fault("no class", path, "is in no class folder", fix))
        elif folder not in unknown and not SYSTEM_FOLDER.fullmatch(folder):
            unknown.add(folder)
            path = samples.store.describe(name[:start] + folder)
            plain = Fault("unknown class", path, "is not one of the classes", CLASS_FIX)
            samples.faults.append(_doubt(place, folder, samples) or plain)


def doubtful_empty_folders(place: str, samples: SampleCollector) -> list[Fault]:
    """Report empty or system folders that would otherwise take a class number unnoticed."""
    faults = []
    for name in samples.store.subfolders(place):
        if name in samples.numbers:
            continue
        folder = Path(place, name).as_posix()
        path = samples.store.describe(folder)
        if SYSTEM_FOLDER.fullmatch(name):
            fix = f"Remove it, or leave it out with dataset.classes={samples.labels.num_classes}."
            faults.append(Fault(IS_SYSTEM_FOLDER, path, "belongs to the disk, not to a class", fix))
        elif (fault := _doubt(place, name, samples)) and not samples.store.holds_images(folder):
            faults.append(fault)
    return faults


def _doubt(place: str, name: str, samples: SampleCollector) -> Fault | None:
    path = samples.store.describe(Path(place, name).as_posix())
    if tables.is_missing(name):
        return Fault(DOUBTFUL, path, "is named like a missing value", DOUBT_FIX)
    other = samples.class_spelt_like(name)
    if other is not None and other in samples.store.subfolders(place):
        return Fault(DOUBTFUL, path, respelling_of(other), DOUBT_FIX)
    return None
