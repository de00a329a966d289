"""Parting a source into train and val, so that nothing of one gives away the other."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from seglab.core.formatting import counted
from seglab.core.sample import Array
from seglab.index.dataset_index import DatasetIndex
from seglab.io.tables import as_csv
from seglab.sources.own_data import UserDataSet
from seglab.splits.grouping import Grouping, groupings
from seglab.splits.links import Links
from seglab.splits.stratified import Group, deal_folds, hold_out

LEAST_OF_SHARE = 0.25
MOST_OVER_SHARE = 0.3
"""Groups are too coarse if they hold out under a quarter of what was asked, or 30 points more."""
TABLE = "split.csv"


@dataclass(frozen=True)
class HoldoutSplit:
    """Which samples of a source are held out, and the groups that decided it."""

    links: Links
    in_val: Array
    grouping: Grouping
    failure: str | None = None
    """Why nothing could be held out."""

    def table(self) -> bytes:
        """The content of split.csv."""
        sides = ("val" if held else "train" for held in self.in_val)
        rows = zip(self.links.names, sides, self.grouping.names(self.links), strict=True)
        return as_csv(("file", "split", "group"), rows)

    def __str__(self) -> str:
        held, total = int(self.in_val.sum()), len(self.in_val)
        joined = "; ".join(self.grouping.joined)
        groups = f"{counted(self.grouping.count, 'group')}, keeping together {joined}"
        return f"Held out {held:,} of {counted(total, 'image')} ({held / total:.0%}) for val. " + (
            f"They are drawn from {groups}." if joined else "No two images were grouped."
        )


def divide(contents: DatasetIndex, options: UserDataSet, trained: Array) -> HoldoutSplit:
    """Hold out `val_fraction`, or one fold. Images already `trained` on stay in train."""
    links = Links(contents.source, contents)
    share = 1 / options.folds if options.folds else options.val_fraction
    if share == 1:
        return HoldoutSplit(links, np.ones(len(trained), bool), Grouping(np.arange(len(trained))))
    for grouping in groupings(links, options.group, min(share, 1 - share)):
        groups = list(_groups(contents, grouping, options.split_seed))
        parts = _parts(groups, grouping, options, trained, keep_classes=True)
        if all(LEAST_OF_SHARE * share <= part.mean() <= share + MOST_OVER_SHARE for part in parts):
            break
    # With a handful of images, each mask may show a class of its own.
    if not parts[0].any() and options.has_masks:
        parts = _parts(groups, grouping, options, trained, keep_classes=False)
    if not all(part.any() and not part.all() for part in parts):
        return HoldoutSplit(
            links, np.zeros(len(trained), bool), grouping, _too_few(grouping, options)
        )
    return HoldoutSplit(links, parts[options.fold or 0], grouping)


def _groups(contents: DatasetIndex, grouping: Grouping, seed: int) -> Iterator[Group]:
    """Drawn by content, so that the same images are held out under any names."""
    pixels, classes = contents.looks["pixels"], contents.classes
    order = np.argsort(grouping.numbers, kind="stable")
    for number, members in enumerate(
        np.split(order, np.cumsum(np.bincount(grouping.numbers))[:-1])
    ):
        draw = hashlib.blake2b(b"%d/%d" % (seed, pixels[members].min()), digest_size=8).digest()
        shown = frozenset(c for index in members for c in classes[index] or ())
        yield Group(draw, number, len(members), shown)


def _parts(
    groups: list[Group],
    grouping: Grouping,
    options: UserDataSet,
    trained: Array,
    keep_classes: bool,
) -> list[Array]:
    if options.folds:
        chosen = deal_folds(groups, options.folds, options.has_masks)
    else:
        barred = set(grouping.numbers[trained].tolist())
        free = [group for group in groups if group.number not in barred]
        wanted = options.val_fraction * len(trained)
        if not barred or not free:
            chosen = [hold_out(groups, options.val_fraction, keep_classes, options.has_masks)]
        elif (share := wanted / sum(group.size for group in free)) < 1 - LEAST_OF_SHARE:
            chosen = [hold_out(free, share, keep_classes=False, of_masks=options.has_masks)]
        else:
            chosen = [{group.number for group in free}]
    return [np.isin(grouping.numbers, list(numbers)) for numbers in chosen]


def _too_few(grouping: Grouping, options: UserDataSet) -> str:
    joined = f" ({'; '.join(grouping.joined)})" if grouping.joined else ""
    found = f"{counted(len(grouping.numbers), 'image')} in {counted(grouping.count, 'group')}"
    wanted = f"make {options.folds} folds" if options.folds else "hold any out"
    fix = "lower dataset.folds" if options.folds else "train on all with dataset.val_fraction=0"
    regroup = ", say what belongs together with dataset.group" if joined else ""
    return (
        f"{options.folder()} has {found}{joined}: too few to {wanted}. Add data{regroup}, or {fix}."
    )
