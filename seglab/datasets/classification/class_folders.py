"""Tells split folders from class folders, and reads the images of each class."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from seglab.core.errors import DataError, Fault
from seglab.datasets.classification.class_labels import (
    CLASS_FIX,
    DOUBTFUL,
    OF_THE_DISK,
    ClassRows,
    respelling_of,
)
from seglab.datasets.classification.class_lists import has_labels
from seglab.datasets.classification.class_table import ClassTable, TableOptions
from seglab.datasets.classification.found_tables import TABLE_SUFFIXES, TABLES_TRIED
from seglab.datasets.classification.table_images import ImageSearch
from seglab.io import tables
from seglab.sources.split_names import WORD, rival_folders, splits_of_folders, splits_of_values
from seglab.sources.storage import PLACEHOLDER, SPLIT_FOLDERS, SYSTEM_FOLDER, Folder

UNREAD = "folder not read"
ALL_CLASSES = "If the folders in the root really are the classes, add dataset.train=. to say so."

Claims = dict[str, list[str]]
DOUBT_FIX = (
    "Move its images to the folder of their class, and remove it. If it really is a class of "
    "its own, name every class in dataset.classes=[...]."
)


class ClassSplits(NamedTuple):
    """What the root holds."""

    places: dict[str, str]
    """The folder of class folders of each split. None at all if the root holds the classes."""
    unread: list[Fault]
    """Folders of images that are left out, though the user may not expect it."""


def find_class_splits(
    store: Folder, named: Mapping[str, Sequence[str]], classes: Collection[str]
) -> ClassSplits:
    """Find the splits that the user has not `named`. `classes` are names known to be classes."""
    if "." in named.get("train", ()):
        return ClassSplits({}, [])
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
        return ClassSplits({}, [])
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
        unread += [Fault(UNREAD, path, "holds images, but is no split", fix) for path in beside]
    return ClassSplits(places, unread)


def _place(store: Folder, split: str, rivals: list[str]) -> str:
    if len(rivals) > 1:
        way_out = f"choose with {shlex.quote(f'dataset.{split}={store.unwrapped(rivals[0])}')}"
        raise rival_folders(store.root, rivals, split, way_out)
    # Where the disk ignores case, samples have always been named in the first spelling that opens.
    usual = store.split_folder(PLACEHOLDER, split) or ""
    return store.unwrapped(usual if usual.lower() == rivals[0].lower() else rivals[0])


def _are_classes(
    store: Folder, nested: Claims, others: list[str], classes: Collection[str]
) -> bool:
    """Whether the folders of one split's name are just classes that have sub-folders."""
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
    tables = {split: t for split, name in folders.items() if (t := _table_of(store, split, name))}
    if not tables and len(folders) == 2 and sum(map(store.holds_images, others)) >= 2:
        return
    lists = {s: table for s, table in tables.items() if has_labels(_listing(store, table))}
    fix = "list an image and its class on each line: dataset.train=train.txt dataset.val=val.txt."
    if "train" in lists:
        overrides = (shlex.quote(f"dataset.{split}={table}") for split, table in lists.items())
        fix = f"read their lists: {' '.join(overrides)}."
    elif tables:
        fix += f" {next(iter(tables.values()))} does not have one column with the class."
    raise DataError(
        f"{store.root}: {' and '.join(folders.values())} are splits, but hold no class folders. "
        f"Sort their images into a folder for each class, or {fix} {ALL_CLASSES}"
    )


def _refuse_splits_inside_classes(store: Folder, names: list[str]) -> None:
    """`cat/train` and `cat/test` would both be trained on."""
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
    """A val or test folder without class folders, beside a train split that has them."""
    table, path = _table_of(store, split, folder), store.describe(folder)
    if table and has_labels(_listing(store, table)):
        # Not read unasked: the list's numbers need not follow the order of the class folders.
        fix = f"Read them with {shlex.quote(f'dataset.{split}={table}')}."
        fault = Fault(UNREAD, path, f"has no class folders, but {table} labels its images", fix)
        if split == "val":
            raise DataError.of(fault)
        return [fault]
    fix = "Sort its images into class folders, or list them with their classes: dataset.val=FILE."
    return [Fault(UNREAD, path, "has no class folders, so it is not used", fix)] * (split == "val")


def _table_of(store: Folder, split: str, folder: str) -> str | None:
    """A list of images that lies in a split's folder, or beside it under the split's name."""
    places = dict.fromkeys((folder, store.unwrapped(folder)))
    inside = [f"{place}/{name}" for place in places for name in store.loose_files(place)]
    beside = [
        name
        for name in store.loose_files(".")
        if Path(name).stem == folder or split in splits_of_values(WORD.findall(name)).values()
    ]
    tables = [name for name in beside + inside if name.lower().endswith(TABLE_SUFFIXES)]
    return next((name for name in tables[:TABLES_TRIED] if _names_images(store, name)), None)


def _names_images(store: Folder, table: str) -> bool:
    try:
        return _listing(store, table).listing.names_images
    except DataError:
        return False


def _listing(store: Folder, table: str) -> ClassTable:
    return ClassTable(table, TableOptions(ImageSearch(store, ())))


def read_class_folders(place: str, rows: ClassRows) -> None:
    """Add the images of each class folder in `place`."""
    rows.begin(place)
    start, unknown = 0 if place == "." else len(place) + 1, set()
    for name in rows.store.images(place):
        folder, inside, _ = name[start:].partition("/")
        if inside and folder in rows.numbers:
            rows.add(name, [rows.numbers[folder]])
        elif rows.skips_other_names:
            continue
        elif not inside:
            path, fix = rows.store.describe(name), "Move the image into the folder of its class."
            rows.faults.append(Fault("no class", path, "is in no class folder", fix))
        elif folder not in unknown and not SYSTEM_FOLDER.fullmatch(folder):
            unknown.add(folder)
            path = rows.store.describe(name[:start] + folder)
            plain = Fault("unknown class", path, "is not one of the classes", CLASS_FIX)
            rows.faults.append(_doubt(place, folder, rows) or plain)


def doubtful_but_empty(place: str, rows: ClassRows) -> list[Fault]:
    """Folders that would take a class number, though they hold no image to report."""
    faults = []
    for name in rows.store.subfolders(place):
        if name in rows.numbers:
            continue
        folder = Path(place, name).as_posix()
        path = rows.store.describe(folder)
        if SYSTEM_FOLDER.fullmatch(name):
            fix = f"Remove it, or leave it out with dataset.classes={rows.labels.num_classes}."
            faults.append(Fault(OF_THE_DISK, path, "belongs to the disk, not to a class", fix))
        elif (fault := _doubt(place, name, rows)) and not rows.store.holds_images(folder):
            faults.append(fault)
    return faults


def _doubt(place: str, name: str, rows: ClassRows) -> Fault | None:
    path = rows.store.describe(Path(place, name).as_posix())
    if tables.is_missing(name):
        return Fault(DOUBTFUL, path, "is named like a missing value", DOUBT_FIX)
    other = rows.class_spelt_like(name)
    if other is not None and other in rows.store.subfolders(place):
        return Fault(DOUBTFUL, path, respelling_of(other), DOUBT_FIX)
    return None
