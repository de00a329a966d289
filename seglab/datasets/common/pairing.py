"""Pairs images with masks and dense maps: by path and stem or by a list, never by position."""

import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from seglab.core.errors import Fault
from seglab.datasets.common.list_files import ListFile
from seglab.datasets.common.listed_paths import Locator
from seglab.sources.files import Column, Names
from seglab.sources.storage import Folder, Store, is_image, without_suffix

UNPAIRED = "unpaired"
AMBIGUITY_FIX = "Rename or remove one of the files, or choose between them with a glob."
MASK_WORDS = re.compile(r"mask|label|annot|segmentation|\bgt", re.IGNORECASE)
IMAGE_WORDS = re.compile(r"image|img|input|rgb|\.jpe?g$", re.IGNORECASE)
NUMBER_COLUMNS = re.compile(r"( +\d+){2,}$")
"""As after each stem in the lists of Oxford's pets. One number alone may be part of a name."""
STEM_TITLE = r"^(image|img|file|picture|stem|name|id$)"


@dataclass(frozen=True)
class Side:
    """The files of one kind, such as masks. Keys are their names below `base`, less the suffix."""

    kind: str
    store: Store
    base: str
    names: Sequence[str]
    suffix: str | None = None
    """What follows the shared stem, such as `_L`. None: find out."""
    flat: bool = False
    """Sub-folders are left out of the keys."""
    passed_over: frozenset[str] = frozenset()
    """Folders that are left out in any case, as `masks` is for the glob `*/masks/*.png`."""

    @cached_property
    def stems(self) -> list[str]:
        """Each name below `base`, without its file type."""
        start = 0 if self.base == "." else len(self.base) + 1
        stems = [without_suffix(name[start:]) for name in self.names]
        if self.flat or self.passed_over:
            stems = list(map(self._shortened, stems))
        return [stem if stem.isascii() else unicodedata.normalize("NFC", stem) for stem in stems]

    def _shortened(self, path: str) -> str:
        *folders, stem = path.split("/")
        kept = [] if self.flat else [part for part in folders if part not in self.passed_over]
        return "/".join([*kept, stem])

    @cached_property
    def keys(self) -> list[str]:
        """Each name's key."""
        return (
            [stem.removesuffix(self.suffix) for stem in self.stems] if self.suffix else self.stems
        )

    @property
    def is_nested(self) -> bool:
        """Whether any key has a folder in it."""
        return any("/" in stem for stem in self.stems)

    @cached_property
    def by_key(self) -> dict[str, list[str]]:
        """The files under each key. More than one is a fault."""
        groups = defaultdict(list)
        for key, name in zip(self.keys, self.names, strict=True):
            groups[key].append(name)
        return dict(groups)

    def fault(self, kind: str, name: str, detail: str, fix: str) -> Fault:
        """A fault of one of these files."""
        return Fault(kind, self.store.describe(name), detail, fix)


def align(images: Side, partners: Sequence[Side]) -> list[Side]:
    """Settle what the options leave open: suffixes, and whether sub-folders take part."""
    images, first = _best_match(images, partners[0])
    fixed = replace(images, suffix=images.suffix or "")
    return [images, first, *(_best_match(fixed, side)[1] for side in partners[1:])]


def pair(
    sides: Sequence[Side], fix: str, keys: Iterable[str] | None = None
) -> tuple[list[Column], list[Fault]]:
    """One column a side, of the keys that every side has once. `keys` limits the search."""
    first = sides[0].keys
    if keys is None and all(side.keys == first for side in sides) and len({*first}) == len(first):
        return [Column(side.store, Names(side.names)) for side in sides], []
    columns = [Column(side.store, Names()) for side in sides]
    faults: list[Fault] = []
    if keys is None:
        keys = dict.fromkeys(itertools.chain(*(side.by_key for side in sides)))
    for key in keys:
        found = [side.by_key.get(key, []) for side in sides]
        if all(len(names) == 1 for names in found):
            for column, names in zip(columns, found, strict=True):
                column.names.append(names[0])
        else:
            faults.append(_fault(sides, found, fix))
    return columns, faults


def _fault(sides: Sequence[Side], found: Sequence[list[str]], fix: str) -> Fault:
    matched = list(zip(sides, found, strict=True))
    for side, names in matched:
        if len(names) > 1:
            detail = f"has the same stem as {names[1]}, so they cannot be told apart"
            return side.fault("ambiguous name", names[0], detail, AMBIGUITY_FIX)
    present, names = next((side, names) for side, names in matched if names)
    absent = next(side for side, names in matched if not names)
    detail = f"has no {absent.kind} in {absent.store.describe(absent.base)}"
    return present.fault(UNPAIRED, names[0], detail, fix)


def _best_match(images: Side, partner: Side) -> tuple[Side, Side]:
    """The plainest reading under which the most names agree."""

    def agreement(sides: tuple[Side, Side]) -> int:
        return len({*sides[0].keys}.intersection(sides[1].keys))

    if images.keys == partner.keys or agreement((images, partner)):
        return images, partner
    # Folders on both sides must agree: a/1.jpg is never given b/1.png.
    flat = images.is_nested != partner.is_nested
    best = max(itertools.product(_readings(images, flat), _readings(partner, flat)), key=agreement)
    return best if agreement(best) else (images, partner)


def _readings(side: Side, flat: bool) -> list[Side]:
    """The side under each suffix that most of its names share."""
    if side.suffix is not None or not side.stems:
        return [replace(side, flat=flat or side.flat)]
    endings = sorted(stem[::-1] for stem in side.stems)
    quarter = len(endings) // 4
    shared = os.path.commonprefix([endings[quarter], endings[-1 - quarter]])[::-1]  # noqa: RUF071
    shared = shared.rpartition("/")[2]
    starts = re.finditer(r"[_\-. ]|(?<![A-Za-z_\-. ])[A-Za-z]", shared)
    suffixes = ["", *reversed([shared[start.start() :] for start in starts])]
    proper = [suffix for suffix in suffixes if suffix not in side.stems]
    return [replace(side, suffix=suffix, flat=flat) for suffix in proper[:5]]


def lists_paths(listing: ListFile) -> bool:
    """Whether the lines name the masks too, and not only the images."""
    return listing.names_images and any(sum(map(is_image, row)) > 1 for _, row in listing)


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
    wanted = "an image and its mask" + " and its extra maps" * (len(columns) > 2)
    fix = f"Write {wanted} on each line, with tabs between them if a name is unusual."
    faults: list[Fault] = []
    for number, row, group in listing.entries(split, faults):
        paths = list(filter(is_image, row))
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
    for titles in (listing.header, filter(is_image, first_row)):
        kinds = [(bool(MASK_WORDS.search(t)), bool(IMAGE_WORDS.search(t))) for t in titles]
        if (True, False) in kinds and (False, True) in kinds:
            return kinds.index((True, False)) < kinds.index((False, True))
    return False


def read_keys(
    listing: ListFile, split: str, images: Side, faults: list[Fault]
) -> Iterator[tuple[str, str]]:
    """The key and the group of each image that a list names by stem, by file name or by path."""
    # A table's first column may be untitled row numbers, which would pass for stems.
    titled = (listing.column(STEM_TITLE), listing.column("."), 0)
    column = next(index for index in titled if index is not None)
    for number, row, group in listing.entries(split, faults):
        entry = next(filter(is_image, row), "".join(row[column : column + 1])).replace("\\", "/")
        stem = unicodedata.normalize("NFC", without_suffix(Path(entry).as_posix().lstrip("/")))
        stem = stem.removeprefix(f"{images.base}/")
        key = stem if stem in images.by_key else stem.removesuffix(images.suffix or "")
        key = key if key in images.by_key else NUMBER_COLUMNS.sub("", key)
        if key in images.by_key:
            yield key, group
        else:
            detail = f"'{entry}' is no image in {images.store.describe(images.base)}"
            faults.append(listing.fault(number, detail, "Mend the line, or check dataset.images."))
