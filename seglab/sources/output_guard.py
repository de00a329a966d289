"""Keeping outputs out of a dataset's folders, where they would later be read as data."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from seglab.core.errors import ConfigError, SeglabError
from seglab.sources.base import DataSet
from seglab.sources.source import NO_CLASSES, Source

KINDS = ("images", "masks")
REFUSAL = (
    "{} lies among the images or masks of the dataset in {}, where seglab writes nothing. "
    "Choose another output or output_dir."
)


def refuse_output_in_dataset(
    place: Path,
    dataset: DataSet,
    sources: Iterable[Source] | None = None,
    classes: Sequence[str] = (),
) -> None:
    """Raise ConfigError if the output folder `place` is among the dataset's images or masks.

    `sources` are the dataset's splits, if they are already listed. Otherwise the dataset is listed
    only when `place` is inside its root, and it need not exist. A copy of the dataset elsewhere is
    protected too. It is recognised by its folder names: `images` and `masks`, or the `classes`.
    """
    real, root = place.resolve(), (dataset.root or Path()).resolve()
    if dataset.task_kind.target == "mask":
        configured = {getattr(dataset, kind, kind) for kind in KINDS}
    else:
        configured = set(classes)
    for folder, names in itertools.product((real, *real.parents), (KINDS, configured)):
        if folder.name in names and all((folder.parent / name).is_dir() for name in names):
            raise ConfigError(REFUSAL.format(place, folder.parent))
    if sources is None:
        sources = _listed(dataset) if dataset.root and real.is_relative_to(root) else ()
    from_lists, runs = bool(getattr(dataset, "train", None)), getattr(dataset, "output_dir", None)
    # Readers skip output_dir in the root, so that `dataset.root=.` needs no other option.
    among_runs = runs and real.is_relative_to(runs.resolve()) and root in runs.resolve().parents
    for folders in itertools.chain.from_iterable(source.folders() for source in sources):
        holding = {folder.resolve() for folder in folders}
        searched = {Path(os.path.commonpath(holding))} if holding and not from_lists else set()
        protected = (holding | searched) - ({root} if from_lists or among_runs else set())
        if real in holding or not protected.isdisjoint((real, *real.parents)):
            raise ConfigError(REFUSAL.format(place, root))


def _listed(dataset: DataSet) -> Iterator[Source]:
    with suppress(SeglabError):  # A dataset that cannot be listed needs no protection.
        for split in dataset.splits():
            # Masks can be listed without their classes, which may be slow to find.
            yield dataset.scan(split, NO_CLASSES if dataset.task_kind.target == "mask" else None)[0]
