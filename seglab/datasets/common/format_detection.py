"""The input and output types of the `detect` functions, which guess a dataset's format.

Dataset classes never guess: they follow their options or raise `DataError`. Each format's
`detect(folder: DataFolder)` yields guesses as `Candidate` objects, the likeliest first.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from seglab.core.formatting import dataset_override
from seglab.sources.base import DataSet
from seglab.sources.storage import Folder


class DataFolder:
    """A data folder of unknown format. `given` is the dataset that failed to read it."""

    def __init__(self, given: DataSet) -> None:
        self.given = given
        runs: Path | None = getattr(given, "output_dir", None)
        self.store = Folder(given.folder(), runs and runs.resolve())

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
    """The format's name, such as "coco" in `dataset=coco`. It is empty if there is no reader."""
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
        """Build a dataset in the guessed format, with the options of `given` that it accepts."""
        return self.reader(**{**self._inherited(given), **self.options})

    def overrides(self, given: DataSet) -> list[str]:
        """Return the Hydra overrides that change the user's dataset, `given`, to this format."""
        same_group = self.reader is type(given) and not self.preset
        current = self._inherited(given)
        changed = [dataset_override(k, v) for k, v in self.options.items() if v != current[k]]
        return changed if same_group else [f"dataset={self.group}", *changed]

    def _inherited(self, given: DataSet) -> dict[str, Any]:
        """Return this format's default options, updated with those that the user set in `given`."""
        default, unset = self.reader(), type(given)()
        options = {each.name: getattr(default, each.name) for each in fields(default) if each.init}
        shared = options.keys() & {each.name for each in fields(given)}
        typed = {k: getattr(given, k) for k in shared if getattr(given, k) != getattr(unset, k)}
        return {**options, **self.preset, **typed}


def near_top(store: Folder, suffixes: tuple[str, ...]) -> Iterator[list[str]]:
    """Yield a list of the files with these extensions at each of the top three folder levels."""
    for depth in (".", "*/", "*/*/"):
        names = ((at, name) for at in store.matches(depth) for name in store.loose_files(at))
        yield [Path(at, name).as_posix() for at, name in names if name.lower().endswith(suffixes)]
