"""Finds each split's files from one folder name or glob, such as `images` or `{split}/*.jpg`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from seglab.sources.stores import SPLIT_FOLDERS, Folder

PLACEHOLDER = "{split}"


@dataclass(frozen=True)
class Layout:
    """Where the files of one role lie under a root."""

    store: Folder
    template: str

    def place(self, split: str) -> str | None:
        """The folder or glob of a split, if the files are divided and have that split."""
        places = (self.store.split_folder(variant, split) for variant in self._variants())
        return next(filter(None, places), None)

    def splits(self) -> list[str]:
        """The splits that have a place of their own."""
        return [split for split in SPLIT_FOLDERS if self.place(split)]

    def strays(self) -> list[str]:
        """Pictures that the template covers, but that lie in no split."""
        if PLACEHOLDER in self.template or not (splits := self.splits()):
            return []
        placed = {name for split in splits for name in self.store.pictures(self.place(split) or "")}
        return [name for name in self.store.pictures(self.template) if name not in placed]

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
