"""The input and output types of the `detect` functions, which guess a dataset's format.

A dataset class reads only what its options specify, and raises `DataError` if it cannot. All
guessing is done by each format's `detect(folder: DataFolder) -> Iterator[Candidate]`, which yields
the likeliest guess first.
"""

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from seglab.core.formatting import dataset_override
from seglab.sources.base import DataSet
from seglab.sources.storage import Folder
from seglab.sources.user_dataset import UserDataSet


class DataFolder:
    """A dataset's root folder and its file listing, which are inspected to detect the format.

    `given` is the dataset as the user configured it, which could not be read with those options.
    """

    def __init__(self, given: UserDataSet) -> None:
        self.given = given
        self.store = Folder(given.folder(), given.output_dir and given.output_dir.resolve())

    @cached_property
    def images(self) -> list[str]:
        """The relative path of every image file, masks included."""
        return self.store.images(".")


@dataclass(frozen=True)
class Candidate:
    """A guess at a folder's dataset format, with the `dataset.*` options that would read it."""

    description: str
    """The format in words for the user. It must complete the sentence "The folder holds ..."."""
    group: str
    """The name that selects this format on the command line, such as "coco" in `dataset=coco`."""
    reader: type[DataSet]
    options: Mapping[str, object] = field(default_factory=dict)
    """The `dataset.*` options that the user must add."""
    preset: Mapping[str, object] = field(default_factory=dict)
    """Options that are needed to find the files, but that the format's YAML config already sets."""
    note: str = ""
    """Extra advice for the user, printed below the suggested command-line overrides."""
    needs_user: bool = False
    """True if the user must choose or fix something before the data can be read. See `note`."""

    def dataset(self, given: DataSet) -> DataSet:
        """Build a dataset in the guessed format, keeping the user's options from `given`.

        Options that the guessed format does not accept are dropped.
        """
        return self.reader(**{**self._inherited(given), **self.options})

    def overrides(self, given: DataSet) -> list[str]:
        """Return the command-line overrides that switch the dataset `given` to this format."""
        same_group = self.reader is type(given) and not self.preset
        current = self._inherited(given)
        return [f"dataset={self.group}"] * (not same_group) + [
            dataset_override(key, value)
            for key, value in self.options.items()
            if value != current[key]
        ]

    def _inherited(self, given: DataSet) -> dict[str, Any]:
        """Return the options that the dataset would have if the user switched only its format.

        These are the format's defaults, then `preset`, then the options that the user set in
        `given`.
        """
        defaults, unset = _options_of(self.reader()), _options_of(type(given)())
        typed = {k: v for k, v in _options_of(given).items() if k in defaults and v != unset[k]}
        return {**defaults, **self.preset, **typed}


def _options_of(dataset: DataSet) -> dict[str, Any]:
    """Return the constructor arguments of a dataset."""
    return {each.name: getattr(dataset, each.name) for each in fields(dataset) if each.init}


def near_top(store: Folder, suffixes: tuple[str, ...]) -> Iterator[list[str]]:
    """Yield three lists of files with these extensions: in the root folder, 1 and 2 levels down."""
    for depth in ("", "*/", "*/*/"):
        folders = store.matches(depth) if depth else ["."]
        yield [
            posixpath.normpath(f"{folder}/{name}")
            for folder in folders
            for name in store.loose_files(folder)
            if name.lower().endswith(suffixes)
        ]
