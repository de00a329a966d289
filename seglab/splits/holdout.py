"""The stratified group split: holds out whole groups as val, with every class on both sides."""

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
from seglab.splits.stratified import Group, hold_out, make_folds

LEAST_OF_SHARE = 0.25
MOST_OVER_SHARE = 0.3
"""A grouping is too coarse if val gets under a quarter of its fraction, or 30 points more."""
TABLE = "split.csv"


@dataclass(frozen=True)
class HoldoutSplit:
    """The mask of the samples that are held out, and the grouping that the split respects."""

    links: Links
    in_val: Array
    grouping: Grouping
    failure: str | None = None
    """The error message, if no sample could be held out."""

    def table(self) -> bytes:
        """Return the content of split.csv."""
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


def divide(index: DatasetIndex, options: UserDataSet, trained: Array) -> HoldoutSplit:
    """Hold out `val_fraction` of the samples, or one fold.

    `trained` marks the samples that the initial weights were trained on. They stay in train,
    except in cross-validation.
    """
    links = Links(index.source, index)
    share = 1 / options.folds if options.folds else options.val_fraction
    if share == 1:
        return HoldoutSplit(links, np.ones(len(trained), bool), Grouping(np.arange(len(trained))))
    for grouping in groupings(links, options.group, min(share, 1 - share)):
        groups = list(_groups(index, grouping, options.split_seed))
        parts = _val_masks(groups, grouping, options, trained, keep_classes=True)
        if all(LEAST_OF_SHARE * share <= part.mean() <= share + MOST_OVER_SHARE for part in parts):
            break
    # In a tiny dataset, every mask may be the only one with some class.
    if not parts[0].any() and options.task_kind.target == "mask":
        parts = _val_masks(groups, grouping, options, trained, keep_classes=False)
    if not all(part.any() and not part.all() for part in parts):
        return HoldoutSplit(
            links, np.zeros(len(trained), bool), grouping, _too_few_message(grouping, options)
        )
    return HoldoutSplit(links, parts[options.fold or 0], grouping)


def _groups(index: DatasetIndex, grouping: Grouping, seed: int) -> Iterator[Group]:
    """Yield each group with a random key made from its pixels, so file names have no effect."""
    pixels, classes = index.looks["pixels"].tolist(), index.classes
    members_of: list[list[int]] = [[] for _ in range(grouping.count)]
    for sample, number in enumerate(grouping.numbers.tolist()):
        members_of[number].append(sample)
    for number, members in enumerate(members_of):
        lowest = min(pixels[sample] for sample in members)
        draw = hashlib.blake2b(b"%d/%d" % (seed, lowest), digest_size=8).digest()
        shown = frozenset(c for sample in members for c in classes[sample] or ())
        yield Group(draw, number, len(members), shown)


def _val_masks(
    groups: list[Group],
    grouping: Grouping,
    options: UserDataSet,
    trained: Array,
    keep_classes: bool,
) -> list[Array]:
    """Return the mask of the held-out samples for each fold, or a single mask without folds."""
    if options.folds:
        chosen = make_folds(groups, options.folds, options.task_kind)
    else:
        barred = set(grouping.numbers[trained].tolist())
        free = [group for group in groups if group.number not in barred]
        wanted = options.val_fraction * len(trained)
        if not barred or not free:
            chosen = [hold_out(groups, options.val_fraction, keep_classes, options.task_kind)]
        elif (share := wanted / sum(group.size for group in free)) < 1 - LEAST_OF_SHARE:
            chosen = [hold_out(free, share, keep_classes=False, kind=options.task_kind)]
        else:
            chosen = [{group.number for group in free}]
    return [np.isin(grouping.numbers, list(numbers)) for numbers in chosen]


def _too_few_message(grouping: Grouping, options: UserDataSet) -> str:
    joined = f" ({'; '.join(grouping.joined)})" if grouping.joined else ""
    found = f"{counted(len(grouping.numbers), 'image')} in {counted(grouping.count, 'group')}"
    wanted = f"make {options.folds} folds" if options.folds else "hold any out"
    fix = "lower dataset.folds" if options.folds else "train on all with dataset.val_fraction=0"
    regroup = ", say what belongs together with dataset.group" if joined else ""
    return (
        f"{options.folder()} has {found}{joined}: too few to {wanted}. Add data{regroup}, or {fix}."
    )
