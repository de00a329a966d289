"""Holds out a val split, stratified by class, without separating related samples."""

from __future__ import annotations

import csv
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seglab.core.errors import DataError
from seglab.core.files import RUN_RECORD, is_run
from seglab.core.formatting import counted
from seglab.core.sample import Array
from seglab.index.dataset_index import DatasetIndex
from seglab.io.cache_keys import digest_of
from seglab.io.tables import as_csv
from seglab.sources.user_dataset import UserDataSet
from seglab.splits.grouping import Grouping, Relations, groupings
from seglab.splits.record import Role

LARGEST_OVERSHOOT = 1.5
"""Adding groups for rare classes may grow val to at most this multiple of its target size."""
CANDIDATES_WEIGHED = 32
LEAST_OF_SHARE, MOST_OVER_SHARE = 0.25, 0.3
"""Finer groups are tried if val gets under a quarter of its share, or over 30 points more."""
LEAST_SHARE_KEPT = 2 / 3
"""New images join an initial run's val once it is under this share of its target size."""
TABLE = "split.csv"


class Group(NamedTuple):
    """Samples that must stay in the same split. `draw` is a random sort key."""

    draw: bytes
    number: int
    size: int
    classes: frozenset[int]


NO_GROUP = Group(b"", -1, 0, frozenset())


def hold_out(
    groups: Sequence[Group], share: float, keep_classes: bool, has_masks: bool = False
) -> set[int]:
    """Choose groups for val that total about `share` of the samples, and return their numbers.

    The choice is stratified by class. `keep_classes` leaves a group of every class in train.
    """
    groups, total = sorted(groups), sum(group.size for group in groups)
    with_class: dict[int, list[Group]] = defaultdict(list)
    for group in groups:
        for number in group.classes:
            with_class[number].append(group)
    rarity = {number: (len(members), number) for number, members in with_class.items()}
    taken, held, wanted, size = set[int](), Counter[int](), share * total, 0

    def is_free(group: Group) -> bool:
        """Whether a group may move to val. Train keeps at least one."""
        if group.number in taken or len(taken) + 1 == len(groups):
            return False
        return not (keep_classes and any(held[c] + 1 == len(with_class[c]) for c in group.classes))

    def swap(added: Group, removed: Group = NO_GROUP) -> None:
        nonlocal size, taken
        taken ^= {group.number for group in (added, removed) if group is not NO_GROUP}
        held.update(added.classes)
        held.subtract(removed.classes)
        size += added.size - removed.size

    # First give val a group of each class, the rarest first, unless val would grow too large.
    for number in sorted(with_class, key=rarity.__getitem__):
        members = with_class[number]
        if held[number] or len(members) < 2 or not (free := list(filter(is_free, members))):
            continue
        # Prefer groups within the class's own quota. If none is, take the smallest.
        fitting = max(share * sum(g.size for g in members), min(g.size for g in free))
        free = [group for group in free if group.size <= fitting][:CANDIDATES_WEIGHED]
        best = max(free, key=lambda group: sum(not held[c] for c in group.classes))
        # In classification every class needs a val group, even if val then grows to a half.
        needed = not has_masks and (best.size == 1 or not any(held[c] for c in best.classes))
        if size + best.size <= (total / 2 if needed else LARGEST_OVERSHOOT * wanted):
            swap(best)

    # Then fill val, stratifying by each group's rarest class.
    strata = defaultdict(list)
    for group in groups:
        strata[min(group.classes, key=rarity.__getitem__, default=-1)].append(group)
    owed = 0.0  # The samples that val still lacks from the strata so far.
    for members in sorted(strata.values(), key=lambda members: sum(g.size for g in members)):
        owed += sum(g.size * (share - (g.number in taken)) for g in members)
        for group in members:
            if group.size <= min(owed, wanted - size) + 0.5 and is_free(group):
                swap(group)
                owed -= group.size

    # Last, add, remove or swap single groups while that brings val nearer its target size.
    while abs(missing := wanted - size) > 0.5 or not taken:
        offered = {g.size: g for g in reversed(groups) if is_free(g)}.values()
        moves = [(new, NO_GROUP) for new in offered]
        for old in {(g.size, g.classes): g for g in groups if g.number in taken}.values():
            alone = {number for number in old.classes if held[number] == 1}
            moves += [(new, old) for new in offered if alone <= new.classes]
            moves += [] if alone or len(taken) == 1 else [(NO_GROUP, old)]
        errors = [abs(missing - new.size + old.size) for new, old in moves]
        if not moves or (taken and min(errors) >= abs(missing)):
            break
        swap(*moves[errors.index(min(errors))])
    return taken


def make_folds(groups: Sequence[Group], folds: int, has_masks: bool = False) -> list[set[int]]:
    """Divide groups of samples into cross-validation folds. Return each fold's group numbers."""
    made = []
    for left in range(folds, 1, -1):
        made.append(hold_out(groups, 1 / left, keep_classes=False, has_masks=has_masks))
        groups = [group for group in groups if group.number not in made[-1]]
    return [*made, {group.number for group in groups}]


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
        return self.folds[self.fold]

    def table(self) -> bytes:
        """Return the content of split.csv: each file's name, its split and its group."""
        names, numbers, keys = self.relations.names, self.grouping.numbers, self.grouping.keys
        titles: dict[int, str] = {}  # A group is named after its key, or else its first file.
        for index in self.relations.order:
            titles.setdefault(numbers[index], (keys[index] if keys else None) or names[index])
        sides = ("val" if held else "train" for held in self.in_val)
        rows = zip(names, sides, map(titles.get, numbers), strict=True)
        return as_csv(("file", "split", "group"), rows)

    def keeping_val(self, roles: Array, fraction: float) -> HoldoutSplit:
        """Put an initial run's val images in val again, with new images of the same groups.

        `roles` has each sample's `Role` in that run, and `fraction` is the wanted size of val.
        """
        held, groups = roles == Role.HELD_OUT, self.grouping.numbers
        untrained = ~np.isin(groups, groups[roles == Role.TRAINED])
        in_val = held | (np.isin(groups, groups[held]) & untrained)
        if not held.any() or in_val.all() or in_val.mean() > fraction + MOST_OVER_SHARE:
            return self
        if in_val.mean() < LEAST_SHARE_KEPT * fraction:
            new, sizes = np.unique(groups[self.in_val & untrained & ~in_val], return_counts=True)
            order = np.random.default_rng(0).permutation(len(new))
            missing = fraction * len(groups) - in_val.sum()
            fitting = sizes[order].cumsum() - sizes[order] / 2 <= missing
            in_val |= np.isin(groups, new[order][fitting])
        return replace(self, folds=[in_val], failure=None)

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
    has_masks = options.task_kind.target == "mask"

    def val_masks(grouping: Grouping, keep_classes: bool) -> list[Array]:
        groups = _groups(index, grouping, options.split_seed)
        barred = set(grouping.numbers[trained].tolist())
        free = [group for group in groups if group.number not in barred]
        if options.folds:
            chosen = make_folds(groups, options.folds, has_masks)
        elif not barred or not free:
            chosen = [hold_out(groups, share, keep_classes, has_masks)]
        elif (of_free := share * count / sum(group.size for group in free)) < 1 - LEAST_OF_SHARE:
            chosen = [hold_out(free, of_free, keep_classes=False, has_masks=has_masks)]
        else:  # The initial weights have seen nearly everything, so all the rest is held out.
            chosen = [{group.number for group in free}]
        return [np.isin(grouping.numbers, list(numbers)) for numbers in chosen]

    def classes_in(flags: Array) -> int:
        return len({number for at in np.flatnonzero(flags) for number in index.classes[at] or ()})

    for grouping in groupings(relations, options.group, min(share, 1 - share)):
        parts = val_masks(grouping, keep_classes=True)
        fits = (LEAST_OF_SHARE * share <= part.mean() <= share + MOST_OVER_SHARE for part in parts)
        # A folder of flawless parts would give a val split with only background.
        is_plain = has_masks and classes_in(np.any(parts, 0)) == 1 < classes_in(np.ones(count))
        if all(fits) and not is_plain:
            break
    if has_masks and not parts[0].any():  # Each mask of a tiny set may have a class of its own.
        parts = val_masks(grouping, keep_classes=False)
    if all(part.any() and not part.all() for part in parts):
        return HoldoutSplit(relations, grouping, parts, options.fold or 0)
    joined = f" ({'; '.join(grouping.joined)})" if grouping.joined else ""
    found = f"{counted(count, 'image')} in {counted(grouping.count, 'group')}{joined}"
    wanted = f"make {options.folds} folds" if options.folds else "hold any out"
    fix = "lower dataset.folds" if options.folds else "train on all with dataset.val_fraction=0"
    regroup = ", define the groups with dataset.group" if joined else ""
    failure = f"{options.folder()} has {found}: too few to {wanted}. Add data{regroup}, or {fix}."
    return HoldoutSplit(relations, grouping, [np.zeros(count, bool)], failure=failure)


def _groups(index: DatasetIndex, grouping: Grouping, seed: int) -> list[Group]:
    """Describe each group. Its draw depends on the pixels, so renaming files changes no split."""
    pixels, groups = index.image_hashes["pixels"].tolist(), []
    order, sizes = np.argsort(grouping.numbers), np.bincount(grouping.numbers)
    for number, members in enumerate(np.split(order, sizes.cumsum()[:-1])):
        lowest = min(pixels[sample] for sample in members)
        draw = hashlib.blake2b(b"%d/%d" % (seed, lowest), digest_size=8).digest()
        shown = frozenset(c for sample in members for c in index.classes[sample] or ())
        groups.append(Group(draw, number, len(members), shown))
    return groups
