"""Finds each split's files from one folder name or glob, such as `images` or `{split}/*.jpg`."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from seglab.core.errors import DataError
from seglab.sources.split_names import rival_folders, splits_of_folders
from seglab.sources.storage import PLACEHOLDER, SPLIT_FOLDERS, Folder, is_image

WAY_OUT = (
    "spell out the rest of the name in dataset.images and dataset.masks, such as "
    "\"dataset.images='images/{split}2017'\""
)

Places = dict[str, str]
"""By split, or by the part of a folder's name that may name one."""


@dataclass(frozen=True)
class FolderLayout:
    """Where the files of one kind lie under a root."""

    store: Folder
    template: str
    is_listed: bool = False
    """Lists choose the files, so a folder such as `train2017` is just part of their paths."""

    def place(self, split: str) -> str | None:
        """The folder or glob of a split, if the files are divided and have that split."""
        return self._places.get(split)

    def splits(self) -> list[str]:
        """The splits that have a place of their own."""
        return [split for split in SPLIT_FOLDERS if self.place(split)]

    def strays(self) -> list[str]:
        """Images that the template covers, but that lie in no split."""
        if PLACEHOLDER in self.template or not self._places:
            return []
        return self._outside(list(self._places.values()))

    def refuse_deeper_splits(self, names: Iterable[str]) -> None:
        """Refuse split folders that lie too deep to be found, as all would be trained on."""
        inside = defaultdict(set)
        for folder in map(Path, {name.rpartition("/")[0] for name in names}):
            for each in (folder, *folder.parents):
                inside[each.parent].add(each.name)
        for parent, folders in sorted(inside.items()):
            if "train" in (found := splits_of_folders(sorted(folders))) and len(found) > 1:
                base = Path(self.store.fixed_part(self.template))
                stars = ["*"] * (len(parent.parts) - len(base.parts))
                raise DataError(
                    f"{self.store.describe(parent.as_posix())} has a folder for each split. Say "
                    "where they are, in dataset.masks too: "
                    f"\"dataset.images='{Path(base, *stars, PLACEHOLDER).as_posix()}'\"."
                )

    @cached_property
    def _places(self) -> Places:
        places: Places = {}
        for variant in self._variants():
            places = self._places_of(variant) | places
        if places or self.is_listed or PLACEHOLDER in self.template:
            return places
        return {} if self.store.matches(self.template) else self._places_named_with_kind()

    def _outside(self, places: list[str]) -> list[str]:
        names = self.store.files(self.template, is_image, but=places)
        placed = {name for place in places for name in self.store.images(place)} if names else ()
        return [name for name in names if name not in placed]

    def _variants(self) -> list[str]:
        """The template with the split's folder below its fixed part, above it, or for a `*`."""
        if PLACEHOLDER in self.template:
            return [self.template]
        parts = Path(self.template).parts
        fixed = len(Path(self.store.fixed_part(self.template)).parts)
        variants = [(*parts[:fixed], PLACEHOLDER, *parts[fixed:]), (PLACEHOLDER, *parts)]
        stars = (i for i, part in enumerate(parts[:-1]) if part == "*")
        variants += [(*parts[:i], PLACEHOLDER, *parts[i + 1 :]) for i in stars]
        return [text for variant in variants if PLACEHOLDER in (text := Path(*variant).as_posix())]

    def _places_of(self, variant: str) -> Places:
        bare = {s: place for s in SPLIT_FOLDERS if (place := self.store.split_folder(variant, s))}
        if self.is_listed and PLACEHOLDER not in self.template:
            return bare
        parts = Path(variant).parts
        at = next(i for i, part in enumerate(parts) if PLACEHOLDER in part)
        before, _, after = map(re.escape, parts[at].partition(PLACEHOLDER))
        claims = self._claims(parts, at, f"{before}(.+){after}")
        if PLACEHOLDER in self.template:
            # The user has spelt out the name, so train_old is no rival of train.
            for split in bare.keys() & claims.keys():
                words = SPLIT_FOLDERS[split]
                claims[split] = {k: v for k, v in claims[split].items() if k.lower() in words}
        elif "train" not in claims and not bare:
            # Without a train folder, dev or test2 may be one scene among others.
            places = [place for rivals in claims.values() for place in rivals.values()]
            if len(places) > len(claims) or (places and self._outside(places)):
                return {}
        return self._undisputed(claims) | bare

    def _places_named_with_kind(self) -> Places:
        """`train_images` or `images_train` in place of a folder `images` that does not exist."""
        parts = Path(self.template).parts
        at = len(Path(self.store.fixed_part(self.template)).parts)
        kind = re.escape(parts[at].removesuffix("s"))
        return self._undisputed(self._claims(parts, at, f"(?i)(.*){kind}s?(.*)"))

    def _claims(self, parts: tuple[str, ...], at: int, pattern: str) -> dict[str, Places]:
        """The folders that could stand for one part of a template, by the split that they name.

        The groups of `pattern` capture what is left of a folder's name to say the split.
        """
        parents = self.store.matches(Path(*parts[:at]).as_posix())
        folders = {
            "".join(match.groups()) or name: (parent, name)
            for parent in parents
            for name in self.store.subfolders(parent)
            if (match := re.fullmatch(pattern, name))
        }
        claims: dict[str, Places] = {}
        for split, spellings in splits_of_folders(list(folders)).items():
            for spelling in spellings:
                parent, name = folders[spelling]
                folder = self.store.unwrapped(Path(parent, name).as_posix())
                inner = Path(folder).relative_to(parent).as_posix()
                inner = glob.escape(inner) if any(map(glob.has_magic, parts)) else inner
                below = (part.replace(PLACEHOLDER, spelling) for part in parts[at + 1 :])
                if self.store.matches(place := Path(*parts[:at], inner, *below).as_posix()):
                    claims.setdefault(split, {})[spelling] = place
        return claims

    def _undisputed(self, claims: dict[str, Places]) -> Places:
        for split, rivals in claims.items():
            if len(rivals) > 1:
                raise rival_folders(self.store.root, list(rivals.values()), split, WAY_OUT)
        return {split: place for split, rivals in claims.items() for place in rivals.values()}
