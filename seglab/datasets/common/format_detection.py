"""What a format's `detect` function receives, and what it yields.

A reader parses what its options name, and raises `DataError` if it cannot. All guessing is done by
`detect(folder: DataFolder) -> Iterator[Candidate]`, which yields the likeliest candidate first.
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
    """The root folder of a dataset that cannot be read with the options that the user gave."""

    def __init__(self, given: UserDataSet) -> None:
        self.given = given
        self.store = Folder(given.folder(), given.output_dir and given.output_dir.resolve())

    @cached_property
    def images(self) -> list[str]:
        """The relative path of every image file, masks included."""
        return self.store.images(".")


@dataclass(frozen=True)
class Candidate:
    """One way in which a folder could be read."""

    description: str
    """Completes the sentence "The folder holds ..."."""
    group: str
    """The value of `dataset=`."""
    reader: type[DataSet]
    options: Mapping[str, object] = field(default_factory=dict)
    """The `dataset.*` options that the user must add."""
    preset: Mapping[str, object] = field(default_factory=dict)
    """Options that the group's YAML file sets, and that are needed to find the files."""
    note: str = ""
    """Printed below the overrides."""
    needs_user: bool = False
    """True if only the user can decide or repair something. `note` then says what to do."""

    def dataset(self, given: DataSet) -> DataSet:
        """Build the reader from these options and those of `given` that it also takes."""
        return self.reader(**{**self._inherited(given), **self.options})

    def overrides(self, given: DataSet) -> list[str]:
        """Return what must be appended to the command line that produced `given`."""
        same_group = self.reader is type(given) and not self.preset
        current = self._inherited(given)
        return [f"dataset={self.group}"] * (not same_group) + [
            dataset_override(key, value)
            for key, value in self.options.items()
            if value != current[key]
        ]

    def _inherited(self, given: DataSet) -> dict[str, Any]:
        """Return the reader's options once `dataset=GROUP` is appended to the user's command."""
        defaults, unset = _options_of(self.reader()), _options_of(type(given)())
        typed = {k: v for k, v in _options_of(given).items() if k in defaults and v != unset[k]}
        return {**defaults, **self.preset, **typed}


def _options_of(dataset: DataSet) -> dict[str, Any]:
    """Return the constructor arguments of a dataset."""
    return {each.name: getattr(dataset, each.name) for each in fields(dataset) if each.init}


def near_top(store: Folder, suffixes: tuple[str, ...]) -> Iterator[list[str]]:
    """Yield three lists of the files with these suffixes: in the root, one level down, and two."""
    for depth in ("", "*/", "*/*/"):
        folders = store.matches(depth) if depth else ["."]
        yield [
            posixpath.normpath(f"{folder}/{name}")
            for folder in folders
            for name in store.loose_files(folder)
            if name.lower().endswith(suffixes)
        ]
