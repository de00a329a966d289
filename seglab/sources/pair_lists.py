"""Segmentation lists: a picture and its mask on each line, or only the stem that they share."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from seglab.errors import Fault
from seglab.sources.files import Column
from seglab.sources.listed_files import Locator
from seglab.sources.lists import ListFile
from seglab.sources.names import Names
from seglab.sources.pairing import Side
from seglab.sources.storage import Folder, is_picture, without_suffix

MASK_WORDS = re.compile(r"mask|label|annot|segmentation|\bgt", re.IGNORECASE)
IMAGE_WORDS = re.compile(r"image|img|input|rgb|\.jpe?g$", re.IGNORECASE)
STEM_TITLE = r"^(image|img|file|picture|stem|name|id$)"


def lists_paths(listing: ListFile) -> bool:
    """Whether the lines name the masks too, and not only the pictures."""
    return listing.names_pictures and any(sum(map(is_picture, row)) > 1 for _, row in listing)


def read_paths(
    listing: ListFile,
    split: str,
    store: Folder,
    folders: Sequence[str],
    columns: Sequence[Column],
    groups: Names | None,
) -> list[Fault]:
    """Append a split's lines to the columns. `folders` are where each column's files would be."""
    beside = str(listing.path.parent.absolute())
    locators = [Locator(store, [".", beside, folder]) for folder in folders]
    mask_first = _is_mask_first(listing)
    wanted = "a picture and its mask" + " and its extra maps" * (len(columns) > 2)
    fix = f"Write {wanted} on each line, with tabs between them if a name is unusual."
    faults: list[Fault] = []
    for number, row, group in listing.entries(split, faults):
        paths = list(filter(is_picture, row))
        if len(paths) != len(columns):
            trouble = "can be read in two ways" if len(paths) > len(columns) else "lacks a file"
            faults.append(listing.fault(number, f"'{' '.join(row)}' {trouble}", fix))
            continue
        if mask_first:
            paths[:2] = paths[1::-1]
        for column, locate, path in zip(columns, locators, paths, strict=True):
            column.names.append(locate(path))
        if groups is not None:
            groups.append(group)
    return faults


def _is_mask_first(listing: ListFile) -> bool:
    """Judged by the header, or else by the paths of the first row."""
    first_row = next((row for _, row in listing), [])
    for titles in (listing.header, filter(is_picture, first_row)):
        kinds = [(bool(MASK_WORDS.search(t)), bool(IMAGE_WORDS.search(t))) for t in titles]
        if (True, False) in kinds and (False, True) in kinds:
            return kinds.index((True, False)) < kinds.index((False, True))
    return False


def read_keys(
    listing: ListFile, split: str, images: Side, faults: list[Fault]
) -> Iterator[tuple[str, str]]:
    """The key and the group of each picture that a list names by stem, by file name or by path."""
    # A table's first column may be untitled row numbers, which would pass for stems.
    titled = (listing.column(STEM_TITLE), listing.column("."), 0)
    column = next(index for index in titled if index is not None)
    for number, row, group in listing.entries(split, faults):
        entry = next(filter(is_picture, row), "".join(row[column : column + 1])).replace("\\", "/")
        stem = unicodedata.normalize("NFC", without_suffix(Path(entry).as_posix().lstrip("/")))
        stem = stem.removeprefix(f"{images.base}/")
        key = stem if stem in images.by_key else stem.removesuffix(images.suffix or "")
        if key in images.by_key:
            yield key, group
        else:
            detail = f"'{entry}' is no picture in {images.store.describe(images.base)}"
            faults.append(listing.fault(number, detail, "Mend the line, or check dataset.images."))
