"""Tell the split folders of a classification dataset from its class folders."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from seglab.core.errors import DataError, Fault
from seglab.core.formatting import dataset_override, for_shell
from seglab.datasets.classification.table import ClassTable
from seglab.sources.split_names import rival_folders, splits_of_folders
from seglab.sources.storage import PLACEHOLDER, SPLIT_FOLDERS, SYSTEM_FOLDER, Folder

log = logging.getLogger(__name__)

UNREAD = "folder not read"
ALL_CLASSES = "If the folders in the root really are the classes, add dataset.train=. to say so."
NO_CLASS_NAME = re.compile(
    r"(?i:image|img|photo|picture|jpe?g|png|(?<![a-z])(part|batch|data|files|labels|annotations))"
)
LabelTables = Callable[[str], list[ClassTable]]


def find_split_folders(
    store: Folder, named: Mapping[str, Sequence[str]], classes: set[str], tables: LabelTables
) -> tuple[dict[str, str], list[Fault]]:
    """Return {split: its folder in the root}, and warnings about folders that are not read.

    `named` has the paths that the user gave for splits, `classes` the known class names, and
    `tables` finds a split's label files. With class folders in the root, there are no splits.
    """
    names = [name for name in store.subfolders(".") if not SYSTEM_FOLDER.fullmatch(name)]
    claims = splits_of_folders(names)
    others = [name for name in names if not any(name in rivals for rivals in claims.values())]
    in_use = {part for places in named.values() for p in places for part in Path(p).parts[:1]}
    nested, flat = dict[str, list[str]](), dict[str, str]()  # With subfolders, and without.
    for split in (split for split in SPLIT_FOLDERS if split not in named):
        for name in (name for name in claims.get(split, ()) if name not in in_use):
            if store.subfolders(store.unwrapped(name)):
                nested.setdefault(split, []).append(name)
            elif store.holds_images(name):
                flat.setdefault(split, name)

    if "train" not in named and (not nested or _are_classes(store, nested, others, classes)):
        if reason := _why_not_classes(store, flat, others, classes, tables):
            raise DataError(
                f"{store.root}: {reason}. Arrange the images as SPLIT/CLASS/, or list each with "
                f"its class: dataset.train=train.txt dataset.val=val.txt. {ALL_CLASSES}"
            )
        return {}, []
    places, unread = {}, []
    for split, (name, *rivals) in nested.items():
        if rivals:
            way_out = f"choose with {for_shell(dataset_override(split, store.unwrapped(name)))}"
            raise rival_folders(store.root, [name, *rivals], split, way_out)
        # On a case-insensitive disk, `Train` also opens as `train`. Prefer the first standard
        # spelling that opens, because saved runs use it in their sample names.
        usual = store.split_folder(PLACEHOLDER, split) or ""
        places[split] = store.unwrapped(usual if usual.lower() == name.lower() else name)
    if "val" in flat and "val" not in places:
        path, detail = store.describe(flat["val"]), "has no class folders"
        if found := tables("val"):
            # The user must name the table, because its numbers may not follow the folders' order.
            override = for_shell(dataset_override("val", found[0].place))
            detail += f", but {found[0].place} labels its images"
            raise DataError.of(Fault(UNREAD, path, detail, f"Read them with {override}."))
        fix = "It is not used. Sort it into class folders, or give a list: dataset.val=FILE."
        unread.append(Fault(UNREAD, path, detail, fix))
    if list(claims) == ["train"] and not named:
        fix = f"Only {places['train']} is read, as the train split. {ALL_CLASSES}"
        beside = map(store.describe, filter(store.holds_images, others))
        unread += [Fault(UNREAD, path, "holds images, but is not a split", fix) for path in beside]
    for fault in unread:
        log.warning("%s %s. %s", fault.file, fault.detail, fault.fix)
    return places, unread


def _are_classes(
    store: Folder, nested: dict[str, list[str]], others: list[str], classes: set[str]
) -> bool:
    """Whether a folder such as `train`, though it has subfolders, is a class like the `others`."""
    if len(nested) > 1:
        return False
    ((split, names),) = nested.items()
    inner = {folder for name in names for folder in store.subfolders(store.unwrapped(name))}
    if inner & {*others, *classes}:
        return False
    if classes.issuperset(names):
        return True
    if split == "train":
        is_flat = len(inner) < 2 and store.has_loose_images(names[0])
        return is_flat and any(store.has_loose_images(name) for name in others)
    if any(name.lower() in SPLIT_FOLDERS[split] for name in names):
        return sum(store.has_loose_images(name) for name in others) > 1
    return len(names) > 1 or any(map(store.holds_images, others))


def _why_not_classes(
    store: Folder, flat: dict[str, str], others: list[str], known: set[str], tables: LabelTables
) -> str | None:
    """Return a reason why the dataset's top-level folders are not its classes, or None."""
    if len(flat) > 1 and not known.issuperset(flat.values()):
        are_among_classes = len(flat) == 2 and sum(map(store.holds_images, others)) >= 2
        if not are_among_classes or any(map(tables, flat)):
            return f"{' and '.join(flat.values())} are splits, but hold no class folders"
    for name in store.subfolders("."):
        claims = splits_of_folders(inner := store.subfolders(name))
        if set(claims) > {"train"} and 2 * sum(map(len, claims.values())) > len(inner):
            found = " and ".join(rivals[0] for rivals in claims.values())
            return f"{name} would be a class, but holds the splits {found}"
    like_classes = (name for name in store.subfolders(".") if not NO_CLASS_NAME.search(name))
    if not any(map(store.holds_images, like_classes)) and known.isdisjoint(others):
        for table in tables("train"):
            if table.rivals or table.mixes_labels_in_a_folder():
                return f"{table.place} labels the images, so the folders are not classes"
    return None
