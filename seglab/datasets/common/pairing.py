"""Find the folders of each split, and pair images with their masks by name or by a list file."""

import glob
import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from seglab.core.errors import DataError, Fault
from seglab.core.formatting import dataset_override, for_shell
from seglab.datasets.common.list_files import ListFile
from seglab.datasets.common.listed_paths import Locator, without_missing
from seglab.datasets.common.sample_table import listed_groups
from seglab.io.tables import cell_at
from seglab.sources import storage
from seglab.sources.files import Column, FileSource, Names
from seglab.sources.source import Reading
from seglab.sources.split_names import OF_MASKS, rival_folders, splits_of_folders
from seglab.sources.storage import PLACEHOLDER, SPLIT_FOLDERS, Folder, is_image, without_suffix

UNPAIRED = "unpaired"
PAIRING_FIX = (
    "Add the missing file, or leave such files out with dataset.skip_unpaired=true. If the names "
    "differ at the end, set dataset.image_suffix or dataset.mask_suffix; if elsewhere, pair them "
    "in a list: dataset.train=pairs.txt."
)
MASK_PATH = re.compile(f"{OF_MASKS.pattern}|segmentation", re.IGNORECASE)
IMAGE_PATH = re.compile(r"image|img|input|rgb|\.jpe?g$", re.IGNORECASE)
NUMBER_COLUMNS = re.compile(r"( +\d+){2,}$")
"""The numbers after each stem in lists such as Oxford-IIIT Pet's. A single one may be a name."""
SPELL_OUT_FIX = "add the rest of the name to dataset.images and dataset.masks, as in '{split}2017'"

Places = dict[str, str]
"""Maps a split, or its spelling in a folder name (such as `val2017`), to a folder or glob."""


@dataclass(frozen=True)
class SplitFolders:
    """Finds each split's folder for a path such as `images`: `train/images` or `images/train`."""

    store: Folder
    template: str
    is_listed: bool = False
    """Whether lists name the samples. Then only standard names are splits, not `train2017`."""

    def strays(self) -> list[str]:
        """Return the images in no split, such as `images/1.png` when `images/train/` exists."""
        is_divided = self.places and PLACEHOLDER not in self.template and self._base.parts
        return self._outside(list(self.places.values())) if is_divided else []

    def refuse_deeper_splits(self, names: Iterable[str]) -> None:
        """Raise DataError if `names` have split folders, which lie too deep to be detected."""
        inside = defaultdict(set)
        for folder in map(Path, {name.rpartition("/")[0] for name in names}):
            for each in (folder, *folder.parents):
                inside[each.parent].add(each.name)
        for parent, folders in sorted(inside.items()):
            if "train" in (found := splits_of_folders(sorted(folders))) and len(found) > 1:
                stars = ["*"] * (len(parent.parts) - len(self._base.parts))
                images = dataset_override("images", Path(self._base, *stars, PLACEHOLDER))
                raise DataError(
                    f"{self.store.describe(parent.as_posix())} has a folder for each split. Add "
                    f"{for_shell(images)}, and set dataset.masks in the same way."
                )

    @cached_property
    def places(self) -> Places:
        """The folder or glob of each split. Empty if the files are not divided by split."""
        parts, at = Path(self.template).parts, len(self._base.parts)
        if PLACEHOLDER in self.template:
            return self._places_of(parts)
        variants = [(*parts[:at], PLACEHOLDER, *parts[at:]), (PLACEHOLDER, *parts)]
        stars = (i for i, part in enumerate(parts[:-1]) if part == "*")
        places: Places = {}
        for variant in [*variants, *((*parts[:i], PLACEHOLDER, *parts[i + 1 :]) for i in stars)]:
            if PLACEHOLDER in Path(*variant).parts:  # An absolute path drops what is before it.
                places = self._places_of(variant) | places
        if places or self.is_listed or self.store.matches(self.template):
            return places
        # There is no folder `images`, so look for `train_images` and `images_train`.
        kind = re.escape(parts[at].removesuffix("s"))
        return self._one_of_each(self._matching_folders(parts, at, f"(?i)(.*){kind}s?(.*)"))

    @property
    def _base(self) -> Path:
        """The longest leading part of the template that is an existing folder."""
        return Path(self.store.fixed_part(self.template))

    def _outside(self, places: list[str]) -> list[str]:
        names = self.store.images(self.template, but=places)
        placed = {name for place in places for name in self.store.images(place)} if names else ()
        return [name for name in names if name not in placed]

    def _places_of(self, parts: tuple[str, ...]) -> Places:
        """Find each split's path for one such as `images/{split}`. `val` wins over `val2017`."""
        variant = Path(*parts).as_posix()
        standard = {s: p for s in SPLIT_FOLDERS if (p := self.store.split_folder(variant, s))}
        if self.is_listed and PLACEHOLDER not in self.template:
            return standard
        at = next(i for i, part in enumerate(parts) if PLACEHOLDER in part)
        before, _, after = map(re.escape, parts[at].partition(PLACEHOLDER))
        found = self._matching_folders(parts, at, f"{before}(.+){after}")
        if PLACEHOLDER in self.template:
            # The template spells out the name, so `train_old` is not a second train folder.
            for split in standard.keys() & found.keys():
                words = SPLIT_FOLDERS[split]
                found[split] = {k: v for k, v in found[split].items() if k.lower() in words}
        elif "train" not in found and not standard:
            # Without a train folder, `dev` or `test2` may be the name of a scene, not a split.
            places = [place for folders in found.values() for place in folders.values()]
            if len(places) > len(found) or (places and self._outside(places)):
                return {}
        return self._one_of_each(found) | standard

    def _matching_folders(self, parts: tuple[str, ...], at: int, pattern: str) -> dict[str, Places]:
        """Find paths with a split's name, captured by `pattern`, in place of `parts[at]`."""
        parents = self.store.matches(Path(*parts[:at]).as_posix())
        folders = {
            "".join(match.groups()) or name: (parent, name)
            for parent in parents
            for name in self.store.subfolders(parent)
            if (match := re.fullmatch(pattern, name))
        }
        found: dict[str, Places] = {}
        for split, spellings in splits_of_folders(list(folders)).items():
            for spelling in spellings:
                parent, name = folders[spelling]
                folder = self.store.unwrapped(Path(parent, name).as_posix())
                inner = Path(folder).relative_to(parent).as_posix()
                inner = glob.escape(inner) if any(map(glob.has_magic, parts)) else inner
                below = (part.replace(PLACEHOLDER, spelling) for part in parts[at + 1 :])
                if self.store.matches(place := Path(*parts[:at], inner, *below).as_posix()):
                    found.setdefault(split, {})[spelling] = place
        return found

    def _one_of_each(self, found: dict[str, Places]) -> Places:
        for split, folders in found.items():
            if len(folders) > 1:
                raise rival_folders(self.store.root, list(folders.values()), split, SPELL_OUT_FIX)
        return {split: place for split, folders in found.items() for place in folders.values()}


@dataclass(frozen=True)
class FileSet:
    """All the files of one kind, such as the images or the masks, to be paired by name."""

    kind: str
    store: storage.Store
    base: str
    names: Sequence[str]
    suffix: str | None = None
    """The ending, such as `_L`, to remove from file stems before pairing. None means infer it."""
    flat: bool = False
    """Whether files are paired by file name alone, ignoring their subfolders."""
    skipped_folders: frozenset[str] = frozenset()
    """Subfolder names that are ignored in pairing, such as `masks` for the glob `*/masks/*.png`."""

    @cached_property
    def stems(self) -> list[str]:
        """Each file's path relative to the folder `base`, without its extension."""
        start = 0 if self.base == "." else len(self.base) + 1
        stems = [without_suffix(name[start:]) for name in self.names]
        if self.flat:
            stems = [stem.rpartition("/")[2] for stem in stems]
        elif self.skipped_folders:
            skipped = re.compile(f"(?<![^/])({'|'.join(map(re.escape, self.skipped_folders))})/")
            stems = [skipped.sub("", stem) for stem in stems]
        return [stem if stem.isascii() else unicodedata.normalize("NFC", stem) for stem in stems]

    @cached_property
    def keys(self) -> list[str]:
        """The name by which each file is paired: `city/1` for the mask `masks/city/1_mask.png`."""
        return [s.removesuffix(self.suffix) for s in self.stems] if self.suffix else self.stems

    @cached_property
    def by_key(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for key, name in zip(self.keys, self.names, strict=True):
            groups.setdefault(key, []).append(name)
        return groups

    def key_of(self, entry: str) -> str:
        """Return the key of the file that a list names, by its path, its file name or its stem."""
        path = Path(entry.replace("\\", "/")).as_posix().lstrip("/")
        stem = unicodedata.normalize("NFC", without_suffix(path)).removeprefix(f"{self.base}/")
        key = stem if stem in self.by_key else stem.removesuffix(self.suffix or "")
        return key if key in self.by_key else NUMBER_COLUMNS.sub("", key)


def pair(
    sets: Sequence[FileSet], fix: str = PAIRING_FIX, keys: Iterable[str] | None = None
) -> tuple[list[Column], list[Fault]]:
    """Pair the files of `sets` by name, or only those with `keys`. `fix` advises on the rest."""
    first = sets[0].keys
    if keys is None and all(files.keys == first for files in sets) and len({*first}) == len(first):
        return [Column(files.store, Names(files.names)) for files in sets], []
    rows, faults = [], []
    if keys is None:
        keys = dict.fromkeys(itertools.chain(*(files.by_key for files in sets)))
    for key in keys:
        found = [files.by_key.get(key, []) for files in sets]
        if all(len(names) == 1 for names in found):
            rows.append(found)
        else:
            faults.append(_fault(sets, found, fix))
    return [Column(s.store, Names(row[i][0] for row in rows)) for i, s in enumerate(sets)], faults


def _fault(sets: Sequence[FileSet], found: Sequence[list[str]], fix: str) -> Fault:
    matched = list(zip(sets, found, strict=True))
    for files, names in matched:
        if len(names) > 1:
            detail = f"has the same stem as {names[1]}, so they cannot be told apart"
            fix = "Rename or remove one of the files, or choose between them with a glob."
            return Fault("ambiguous name", files.store.describe(names[0]), detail, fix)
    present, names = next((files, names) for files, names in matched if names)
    absent = next(files for files, names in matched if not names)
    detail = f"has no {absent.kind} in {absent.store.describe(absent.base)}"
    return Fault(UNPAIRED, present.store.describe(names[0]), detail, fix)


def align(images: FileSet, partner: FileSet) -> tuple[FileSet, FileSet]:
    """Return both sets with the name suffixes, such as `_mask`, that pair the most files."""

    def agreement(sets: tuple[FileSet, FileSet]) -> int:
        return len({*sets[0].keys}.intersection(sets[1].keys))

    if images.keys == partner.keys or agreement((images, partner)):
        return images, partner
    # If both kinds have subfolders, those must match: a/1.jpg is never paired with b/1.png.
    flat = len({any("/" in stem for stem in files.stems) for files in (images, partner)}) > 1
    best = max(itertools.product(_variants(images, flat), _variants(partner, flat)), key=agreement)
    return best if agreement(best) else (images, partner)


def _variants(files: FileSet, flat: bool) -> list[FileSet]:
    """Return a copy of `files` for each guess at their common name suffix, such as `_mask`."""
    if files.suffix is not None or not files.stems:
        return [replace(files, flat=flat or files.flat)]
    endings = sorted(stem[::-1] for stem in files.stems)
    quarter = len(endings) // 4
    shared = os.path.commonprefix([endings[quarter], endings[-1 - quarter]])[::-1]  # noqa: RUF071
    shared = shared.rpartition("/")[2]
    starts = re.finditer(r"[_\-. ]|(?<![A-Za-z_\-. ])[A-Za-z]", shared)
    suffixes = ["", *reversed([shared[start.start() :] for start in starts])]
    proper = [suffix for suffix in suffixes if suffix not in files.stems]
    return [replace(files, suffix=suffix, flat=flat) for suffix in proper[:5]]


class PairList(ListFile):
    """A list of a segmentation dataset's images, with or without the paths of their masks."""

    @cached_property
    def names_masks(self) -> bool:
        return self.names_images and any(sum(map(is_image, row)) > 1 for _, row in self)

    @cached_property
    def is_mask_first(self) -> bool:
        """Whether the mask's path comes before the image's, by the titles or the first paths."""
        if self.named.image_column:
            return any(map(is_image, self.top[0][: self.image_column]))
        for titles in (self.titles, filter(is_image, self.top[0])):
            kinds = [(bool(MASK_PATH.search(t)), bool(IMAGE_PATH.search(t))) for t in titles]
            if (True, False) in kinds and (False, True) in kinds:
                return kinds.index((True, False)) < kinds.index((False, True))
        return False


def pair_listed_paths(
    listings: Sequence[PairList], split: str, store: Folder, folders: list[str], reading: Reading
) -> tuple[FileSource, list[Fault]]:
    """Read lists of image and mask paths, which may start from the `folders` of each kind."""
    columns, groups, faults = [list[str]() for _ in folders], [], list[Fault]()
    wanted = "an image and its mask" + " and its extra maps" * (len(columns) > 2)
    fix = f"Write {wanted} on each line, with tabs between them if a name is unusual."
    for listing in listings:
        beside = str(listing.path.parent.absolute())
        locators = [Locator(store, [".", beside, folder]) for folder in folders]
        for number, row, group in listing.entries(split, faults):
            paths = list(filter(is_image, row))
            if len(paths) != len(columns):
                trouble = "can be read in two ways" if len(paths) > len(columns) else "lacks a file"
                faults.append(listing.fault(number, f"'{' '.join(row).strip()}' {trouble}", fix))
                continue
            if listing.is_mask_first:
                paths[0], paths[1] = paths[1], paths[0]
            for column, locate, path in zip(columns, locators, paths, strict=True):
                column.append(locate(path))
            groups.append(group)
    files = [Column(store, Names(column)) for column in columns]
    source = FileSource(reading, files, groups=listed_groups(listings, groups))
    source, missing = without_missing(source, [listing.path.name for listing in listings])
    return source, faults + missing


def pair_listed_stems(
    listings: Sequence[PairList], split: str, sets: Sequence[FileSet], reading: Reading
) -> tuple[FileSource, list[Fault]]:
    """Read lists of image names. The masks are paired with them by name."""
    images, keys, group_of, faults = sets[0], [], {}, list[Fault]()
    fix = "Fix the line, or check dataset.images."
    for listing in listings:
        for number, row, group in listing.entries(split, faults):
            entry = next(filter(is_image, row), cell_at(row, listing.image_column))
            if (key := images.key_of(entry)) in images.by_key:
                keys.append(key)
                group_of[images.by_key[key][0]] = group
            else:
                detail = f"'{entry}' is no image in {images.store.describe(images.base)}"
                faults.append(listing.fault(number, detail, fix))
    columns, unpaired = pair(sets, keys=keys)
    groups = listed_groups(listings, (group_of[name] for name in columns[0].names))
    return FileSource(reading, columns, groups=groups), unpaired + faults
