"""Reads a folder that holds a folder for each class."""

from __future__ import annotations

from pathlib import Path

from seglab.errors import Fault
from seglab.sources import text
from seglab.sources.class_rows import CLASS_FIX, ClassRows
from seglab.sources.doubtful_labels import DOUBTFUL, OF_THE_DISK, respelling_of
from seglab.sources.storage import SYSTEM_FOLDER

DOUBT_FIX = (
    "Move its pictures to the folder of their class, and remove it. If it really is a class of "
    "its own, name every class in dataset.classes=[...]."
)


def read(place: str, rows: ClassRows) -> None:
    """Add the pictures of each class folder in `place`."""
    rows.begin(place)
    start, unknown = 0 if place == "." else len(place) + 1, set()
    for name in rows.store.pictures(place):
        folder, inside, _ = name[start:].partition("/")
        if inside and folder in rows.numbers:
            rows.add(name, rows.numbers[folder])
        elif rows.skips_other_names:
            continue
        elif not inside:
            path, fix = rows.store.describe(name), "Move the picture into the folder of its class."
            rows.faults.append(Fault("no class", path, "is in no class folder", fix))
        elif folder not in unknown and not SYSTEM_FOLDER.fullmatch(folder):
            unknown.add(folder)
            path = rows.store.describe(name[:start] + folder)
            plain = Fault("unknown class", path, "is not one of the classes", CLASS_FIX)
            rows.faults.append(_doubt(place, folder, rows) or plain)


def doubtful_but_empty(place: str, rows: ClassRows) -> list[Fault]:
    """Folders that would take a class number, though `read` finds nothing of theirs to report."""
    faults = []
    for name in rows.store.subfolders(place):
        if name in rows.numbers:
            continue
        folder = Path(place, name).as_posix()
        path = rows.store.describe(folder)
        if SYSTEM_FOLDER.fullmatch(name):
            fix = f"Remove it, or leave it out with dataset.classes={rows.labels.num_classes}."
            faults.append(Fault(OF_THE_DISK, path, "belongs to the disk, not to a class", fix))
        elif (fault := _doubt(place, name, rows)) and not rows.store.holds_pictures(folder):
            faults.append(fault)
    return faults


def _doubt(place: str, name: str, rows: ClassRows) -> Fault | None:
    path = rows.store.describe(Path(place, name).as_posix())
    if text.is_missing(name):
        return Fault(DOUBTFUL, path, "is named like a missing value", DOUBT_FIX)
    other = rows.class_spelt_like(name)
    if other is not None and other in rows.store.subfolders(place):
        return Fault(DOUBTFUL, path, respelling_of(other), DOUBT_FIX)
    return None
