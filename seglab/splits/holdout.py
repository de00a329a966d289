"""Holds out a val split, stratified by class, without separating related samples."""

from __future__ import annotations

import csv
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seglab.core.errors import DataError
from seglab.core.files import RUN_RECORD, is_run
from seglab.core.formatting import counted
from seglab.core.sample import Array
from seglab.core.task_kinds import CLASSIFICATION, TaskKind
from seglab.index.dataset_index import DatasetIndex
from seglab.io.cache_keys import digest_of
from seglab.io.tables import as_csv
from seglab.sources.user_dataset import UserDataSet
from seglab.splits.grouping import Grouping, Relations, groupings

LARGEST_OVERSHOOT = 1.5
"""Adding groups for rare classes may grow val to at most this multiple of its target size."""
CANDIDATES_WEIGHED = 32


class Group(NamedTuple):
    """A set of samples, such as near duplicates, that must stay in the same split.

    `draw` is a random sort key that shuffles the groups. `number` is the group's index.
    """

    draw: bytes
    number: int
    size: int
    classes: frozenset[int]


Move = tuple[Group | None, Group | None]
"""A change to val: the group that is added, and the group that is removed."""


def hold_out(
    groups: Sequence[Group], share: float, keep_classes: bool, kind: TaskKind = CLASSIFICATION
) -> set[int]:
    """Choose groups for val that total about `share` of the samples, and return their indices.

    The choice is stratified by class. `keep_classes` leaves a group of every class in train.
    """
    choice = _GreedySplit(sorted(groups), share, keep_classes)
    choice.cover_classes(kind)
    choice.fill()
    return choice.taken


def make_folds(
    groups: Sequence[Group], folds: int, kind: TaskKind = CLASSIFICATION
) -> list[set[int]]:
    """Divide groups of samples into cross-validation folds. Return each fold's group indices."""
    made = []
    for left in range(folds, 1, -1):
        made.append(hold_out(groups, 1 / left, keep_classes=False, kind=kind))
        groups = [group for group in groups if group.number not in made[-1]]
    return [*made, {group.number for group in groups}]


class _GreedySplit:
    """Builds a val split by greedily adding groups of samples, whose indices go into `taken`."""

    def __init__(self, groups: list[Group], share: float, keep_classes: bool) -> None:
        self._groups, self._share, self._keep_classes = groups, share, keep_classes
        self._total = sum(group.size for group in groups)
        self._with_class: dict[int, list[Group]] = defaultdict(list)
        for group in groups:
            for number in group.classes:
                self._with_class[number].append(group)
        self._held, self._size = Counter[int](), 0
        self.taken: set[int] = set()

    def cover_classes(self, kind: TaskKind) -> None:
        """Add groups of samples to val until it contains every class, starting with the rarest.

        A class with only one group is skipped, and so is a group that would make val too large.
        """
        wanted = self._share * self._total
        for number in sorted(self._with_class, key=self._rarity):
            if self._held[number] or len(self._with_class[number]) < 2:
                continue
            free = [group for group in self._with_class[number] if self._is_free(group)]
            # Prefer groups within the class's own quota. If none is, take the smallest.
            quota = self._share * sum(group.size for group in self._with_class[number])
            fitting = max(quota, min((group.size for group in free), default=0))
            free = [group for group in free if group.size <= fitting][:CANDIDATES_WEIGHED]
            if not free:
                continue
            best = min(free, key=lambda group: -sum(not self._held[c] for c in group.classes))
            # In classification every class needs a val group, even if val then grows to a half.
            is_new = best.size == 1 or not any(self._held[c] for c in best.classes)
            needed = kind.unit == "images" and is_new
            limit = self._total / 2 if needed else LARGEST_OVERSHOOT * wanted
            if self._size + best.size <= limit:
                self._take(best)

    def fill(self) -> None:
        """Add groups until val has its target size, stratifying by each group's rarest class."""
        strata = defaultdict(list)
        for group in self._groups:
            strata[min(group.classes, key=self._rarity, default=-1)].append(group)
        owed = 0.0  # The samples that val still lacks from the strata so far.
        for members in sorted(strata.values(), key=lambda members: sum(g.size for g in members)):
            owed += sum(g.size * (self._share - (g.number in self.taken)) for g in members)
            for group in members:
                if group.size <= min(owed, self._shortfall) + 0.5 and self._is_free(group):
                    owed -= self._take(group)
        while self._improve():
            pass

    @property
    def _shortfall(self) -> float:
        return self._share * self._total - self._size

    def _improve(self) -> bool:
        """Add, remove or swap a group to bring val nearer its target size. False if none helps."""
        if abs(self._shortfall) <= 0.5 and self.taken:
            return False
        offered = {g.size: g for g in reversed(self._groups) if self._is_free(g)}
        moves: list[Move] = [(group, None) for group in offered.values()]
        in_val = {(g.size, g.classes): g for g in self._groups if g.number in self.taken}
        for old in in_val.values():
            alone = {number for number in old.classes if self._held[number] == 1}
            moves += [(new, old) for new in offered.values() if alone <= new.classes]
            moves += [] if alone or len(self.taken) == 1 else [(None, old)]

        def error(move: Move) -> float:
            added, removed = (group.size if group else 0 for group in move)
            return abs(self._shortfall - added + removed)

        best = min(moves, key=error, default=None)
        if best is None or (self.taken and error(best) >= abs(self._shortfall)):
            return False
        if best[0] is not None:
            self._take(best[0])
        if best[1] is not None:
            self.taken.remove(best[1].number)
            self._held.subtract(best[1].classes)
            self._size -= best[1].size
        return True

    def _rarity(self, number: int) -> tuple[int, int]:
        return len(self._with_class[number]), number

    def _is_free(self, group: Group) -> bool:
        """Whether a group of samples may move from train to val.

        Train must keep at least one group. With `keep_classes`, it must keep every class too.
        """
        if group.number in self.taken or len(self.taken) + 1 == len(self._groups):
            return False
        last = (self._held[number] + 1 == len(self._with_class[number]) for number in group.classes)
        return not (self._keep_classes and any(last))

    def _take(self, group: Group) -> int:
        self.taken.add(group.number)
        self._held.update(group.classes)
        self._size += group.size
        return group.size


LEAST_OF_SHARE = 0.25
MOST_OVER_SHARE = 0.3
"""The groups are too large, and finer ones are tried, if val gets under a quarter of the requested
fraction of the samples, or exceeds that fraction by over 30 percentage points."""
TABLE = "split.csv"


@dataclass(frozen=True)
class HoldoutSplit:
    """Which samples of the train split are held out as val, and the groups that were kept whole."""

    relations: Relations
    grouping: Grouping
    folds: list[Array]
    """A boolean array per fold, true for its val samples. Without cross-validation, one array."""
    fold: int = 0
    failure: str | None = None
    """The error message, if no sample could be held out."""

    @property
    def in_val(self) -> Array:
        """For each sample, whether it is in val for the current fold."""
        return self.folds[self.fold]

    def table(self) -> bytes:
        """Return the content of split.csv: each file's name, its split and its group."""
        sides = ("val" if held else "train" for held in self.in_val)
        rows = zip(self.relations.names, sides, self.grouping.names(self.relations), strict=True)
        return as_csv(("file", "split", "group"), rows)

    def check_folds_of_sweep(self, run: Path) -> None:
        """Raise DataError if earlier jobs of the sweep used different cross-validation folds.

        `run` is this job's folder. Another seglab or OpenCV version may group images differently.
        """
        if len(self.folds) == 1:
            return
        data, others = _fold_and_data(run)[1], {}
        for table in sorted(run.parent.glob(f"*/{TABLE}")):
            if is_run(table.parent) and any(table.parent.glob("checkpoints/*.ckpt")):
                fold, its_data = _fold_and_data(table.parent)
                if its_data.items() <= data.items():  # An older run has fewer options.
                    others[fold] = table
        for fold, table in others.items():
            if val_digest(table.read_bytes()) != val_digest(replace(self, fold=fold).table()):
                raise DataError(
                    f"Fold {fold} in {table.parent} held out other images than it would now, "
                    "because near duplicates are now grouped differently. New folds would "
                    "overlap it. Give the sweep another name, to run all its folds again."
                )

    def __str__(self) -> str:
        held, total = int(self.in_val.sum()), len(self.in_val)
        joined = "; ".join(self.grouping.joined)
        groups = f"{counted(self.grouping.count, 'group')}, keeping together {joined}"
        return f"Held out {held:,} of {counted(total, 'image')} ({held / total:.0%}) for val. " + (
            f"They are drawn from {groups}." if joined else "No two images were grouped."
        )


def val_digest(table: bytes) -> str:
    """Return a short hash of the val file names in `table`, the content of a split.csv file."""
    rows = csv.reader(table.decode(errors="replace").splitlines())
    return digest_of(sorted(row[0] for row in rows if row[1:2] == ["val"])).hex()[:8]


def _fold_and_data(run: Path) -> tuple[int, dict[str, object]]:
    """Return a saved run's fold index, and its dataset's options and file hash."""
    record = json.loads((run / RUN_RECORD).read_bytes())
    options = {k: v for k, v in record["settings"].items() if k.startswith("dataset.")}
    return options.pop("dataset.fold", None), options | {"files": record["data"]["fingerprint"]}


def divide(index: DatasetIndex, options: UserDataSet, trained: Array) -> HoldoutSplit:
    """Split samples into train and val, holding out `val_fraction` of them or one fold.

    Related samples, such as near duplicates, stay together. `trained` marks the samples that the
    initial weights were trained on. Those stay in train, except in cross-validation.
    """
    relations, count = Relations(index.source, index), len(trained)
    share = 1 / options.folds if options.folds else options.val_fraction
    if share == 1:
        return HoldoutSplit(relations, Grouping(np.arange(count)), [np.ones(count, bool)])
    for grouping in groupings(relations, options.group, min(share, 1 - share)):
        groups = list(_groups(index, grouping, options.split_seed))
        parts = _val_masks(groups, grouping, options, trained, keep_classes=True)
        fits = (LEAST_OF_SHARE * share <= part.mean() <= share + MOST_OVER_SHARE for part in parts)
        if all(fits) and not _shows_only_background(index, options, parts):
            break
    # In a tiny dataset, every mask may be the only one with some class.
    if not parts[0].any() and options.task_kind.target == "mask":
        parts = _val_masks(groups, grouping, options, trained, keep_classes=False)
    if not all(part.any() and not part.all() for part in parts):
        failure = _too_few_message(grouping, options)
        return HoldoutSplit(relations, grouping, [np.zeros(count, bool)], failure=failure)
    return HoldoutSplit(relations, grouping, parts, options.fold or 0)


def _shows_only_background(index: DatasetIndex, options: UserDataSet, parts: list[Array]) -> bool:
    """Whether the val masks have one of several classes, as in a folder of flawless parts."""
    held = np.flatnonzero(np.any(parts, axis=0))
    in_val = {number for sample in held for number in index.classes[sample] or ()}
    in_all = {number for classes in index.classes for number in classes or ()}
    return options.task_kind.target == "mask" and len(in_val) == 1 < len(in_all)


def _groups(index: DatasetIndex, grouping: Grouping, seed: int) -> Iterator[Group]:
    """Yield each group of samples with its size, its classes and a random sort key.

    The key is derived from the seed and the pixels, so renaming files does not change the split.
    """
    pixels, classes = index.image_hashes["pixels"].tolist(), index.classes
    order, sizes = np.argsort(grouping.numbers), np.bincount(grouping.numbers)
    for number, members in enumerate(np.split(order, sizes.cumsum()[:-1])):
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
    """Choose the val samples. Return a boolean array for each fold, or one array without folds."""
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
        else:  # The initial weights have seen nearly everything, so all the rest is held out.
            chosen = [{group.number for group in free}]
    return [np.isin(grouping.numbers, list(numbers)) for numbers in chosen]


def _too_few_message(grouping: Grouping, options: UserDataSet) -> str:
    joined = f" ({'; '.join(grouping.joined)})" if grouping.joined else ""
    found = f"{counted(len(grouping.numbers), 'image')} in {counted(grouping.count, 'group')}"
    wanted = f"make {options.folds} folds" if options.folds else "hold any out"
    fix = "lower dataset.folds" if options.folds else "train on all with dataset.val_fraction=0"
    regroup = ", define the groups with dataset.group" if joined else ""
    return (
        f"{options.folder()} has {found}{joined}: too few to {wanted}. Add data{regroup}, or {fix}."
    )
