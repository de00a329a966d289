"""Keeping results away from a data set's files, where they would be read as more data."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from seglab.core.errors import ConfigError, SeglabError
from seglab.sources.base import DataSet
from seglab.sources.source import NO_CLASSES, Source

KINDS = ("images", "masks")


def keep_out_of_data(
    place: Path,
    dataset: DataSet,
    sources: Iterable[Source] | None = None,
    classes: Sequence[str] = (),
) -> None:
    """Refuse a folder to write into that lies among the data set's images or masks.

    Without `sources`, the data set need not be present, and is listed only if it may be near.
    A copy of it elsewhere is known by its folders' names: `images` and `masks`, or the `classes`.
    """
    real = place.resolve()
    root = (dataset.root or Path()).resolve()
    own = [getattr(dataset, kind, kind) for kind in KINDS] if dataset.has_masks else classes
    for folder, names in itertools.product((real, *real.parents), (KINDS, own)):
        if folder.name in names and all((folder.parent / name).is_dir() for name in {*names}):
            raise _refusal(place, folder.parent)
    if sources is None:
        sources = _listed(dataset) if dataset.root and real.is_relative_to(root) else ()
    from_lists, runs = bool(getattr(dataset, "train", None)), getattr(dataset, "output_dir", None)
    # Formats pass over output_dir in the root, so that `dataset.root=.` needs no other option.
    among_runs = runs and real.is_relative_to(runs.resolve()) and root in runs.resolve().parents
    for source in sources:
        for folders in source.folders():
            holders = {folder.resolve() for folder in folders}
            searched = {Path(os.path.commonpath(holders))} if holders and not from_lists else set()
            taken = (holders | searched) - ({root} if from_lists or among_runs else set())
            if real in holders or not taken.isdisjoint((real, *real.parents)):
                raise _refusal(place, root)


def _refusal(place: Path, root: Path) -> ConfigError:
    return ConfigError(
        f"{place} lies among the images or masks of the data set in {root}, where seglab writes "
        "nothing. Choose another output or output_dir."
    )


def _listed(dataset: DataSet) -> Iterator[Source]:
    with suppress(SeglabError):  # Data that cannot be listed is not there to protect.
        for split in dataset.splits():
            yield dataset.scan(split, NO_CLASSES if dataset.has_masks else None)[0]
