"""The base class of users' own datasets, with the options that define train, val and test."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from seglab.core.errors import ConfigError, DataError
from seglab.core.value_ranges import Probability, Range
from seglab.sources.base import DataSet
from seglab.sources.storage import SPLIT_FOLDERS, Folder

SPLIT_OPTIONS = ("val_fraction", "split_seed", "group", "folds", "fold")
"""The options that decide which images are held out."""
GROUPINGS = ("auto", "folder", "none")
MOST_FOLDS = 100

Files = str | tuple[str, ...] | None
"""The type of an option that gives one or more paths or globs, relative to the dataset root."""


@dataclass(frozen=True, kw_only=True)
class UserDataSet(DataSet):
    """The base class of formats for users' own data. It adds the options that define splits.

    `train`, `val` and `test` name each split's files. Without val files, part of the training data
    is held out, by `val_fraction` or by cross-validation `folds`.
    """

    train: Files = None
    val: Files = None
    test: Files = None
    val_fraction: Probability = 0.2
    split_seed: int = 0
    group: str = "auto"
    folds: Annotated[int, Range(2, MOST_FOLDS)] | None = None
    fold: int | None = None
    output_dir: Path | None = None
    """The folder of training outputs. If it is inside the dataset, it is not read as data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.folds is None and self.fold is not None:
            raise ConfigError("fold needs the number of folds too, such as dataset.folds=5.")
        if self.folds is not None and self.fold not in range(self.folds):
            every = ",".join(map(str, range(self.folds)))
            raise ConfigError(
                f"fold must be from 0 to {self.folds - 1}. To run them all: -m dataset.fold={every}"
            )
        if self.group not in GROUPINGS and (reason := _why_no_pattern(self.group)):
            raise ConfigError(
                f"group={self.group} is not {', '.join(GROUPINGS)} or a regular expression whose "
                f"first brackets capture the group, such as '^(patient[0-9]+)_': {reason}."
            )

    def _store(self) -> Folder:
        runs = self.output_dir and self.output_dir.resolve()
        return Folder(self.folder(), runs, lists_arrays=self.reader_version != 1)

    def _named_splits(self) -> tuple[str, ...]:
        return tuple(split for split in SPLIT_FOLDERS if getattr(self, split))

    def _patterns(self, split: str) -> tuple[str, ...]:
        files: Files = getattr(self, split)
        return (files,) if isinstance(files, str) else files or ()

    def _named_files(self, split: str, in_place_of_folder: str | None = None) -> list[str]:
        """Return the paths that the option `dataset.<split>` matches. Raise DataError if none do.

        `in_place_of_folder` makes a matched folder an error, and says what to give instead.
        """
        store, names = Folder(self.folder()), list[str]()
        for pattern in self._patterns(split):
            if not (matches := store.matches(str(Path(pattern).expanduser()))):
                fix = "Give a file or a glob under dataset.root."
                raise DataError(f"dataset.{split}: nothing matches {store.path(pattern)}. {fix}")
            names.extend(matches)
        for path in map(store.path, names):
            if in_place_of_folder and path.is_dir():
                raise DataError(f"dataset.{split}: {path} is a folder. Give {in_place_of_folder}.")
        return list(dict.fromkeys(names))


def _why_no_pattern(pattern: str) -> str:
    try:
        return "" if re.compile(pattern).groups else "it has no brackets"
    except re.error as error:
        return str(error)
