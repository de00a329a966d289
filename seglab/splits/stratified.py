"""Chooses whole groups that make up a fraction of the samples, with every class on both sides."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from seglab.core.task_kinds import CLASSIFICATION, TaskKind

LARGEST_OVERSHOOT = 1.5
"""A group is held out for its rare class only if val stays within this factor of its size."""
CANDIDATES_WEIGHED = 32


class Group(NamedTuple):
    """Samples that stay in one split. Groups are tried in the order of the random key `draw`."""

    draw: bytes
    number: int
    size: int
    classes: frozenset[int]


Move = tuple[Group | None, Group | None]
"""A change to val: the group that is added, and the group that is removed."""


def hold_out(
    groups: Sequence[Group], share: float, keep_classes: bool, kind: TaskKind = CLASSIFICATION
) -> set[int]:
    """Return the numbers of groups that together hold about the fraction `share` of the samples.

    With `keep_classes`, at least one group of each class stays in train.
    """
    choice = _GreedySplit(sorted(groups), share, keep_classes)
    choice.cover_classes(kind)
    choice.fill()
    return choice.taken


def make_folds(
    groups: Sequence[Group], folds: int, kind: TaskKind = CLASSIFICATION
) -> list[set[int]]:
    """Return the group numbers of each fold. Every group is in exactly one fold."""
    made = []
    for left in range(folds, 1, -1):
        made.append(hold_out(groups, 1 / left, keep_classes=False, kind=kind))
        groups = [group for group in groups if group.number not in made[-1]]
    return [*made, {group.number for group in groups}]


class _GreedySplit:
    """A val split under construction. `taken` holds the numbers of its groups."""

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
        """Hold out one group for each class that is in two or more groups, rarest class first."""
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
            if self._size + best.size <= (
                self._total / 2 if needed else LARGEST_OVERSHOOT * wanted
            ):
                self._take(best)

    def fill(self) -> None:
        """Fill val stratum by stratum. A group's stratum is its rarest class."""
        strata = defaultdict(list)
        for group in self._groups:
            strata[min(group.classes, key=self._rarity, default=-1)].append(group)
        owed = 0.0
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
        """Apply the `Move` that brings val closest to its size. Return False if none helps."""
        if abs(self._shortfall) <= 0.5 and self.taken:
            return False
        offered = {g.size: g for g in reversed(self._groups) if self._is_free(g)}
        moves: list[Move] = [(group, None) for group in offered.values()]
        for old in {
            (g.size, g.classes): g for g in self._groups if g.number in self.taken
        }.values():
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
        """Whether the group is in train, and train can do without it."""
        if group.number in self.taken or len(self.taken) + 1 == len(self._groups):
            return False
        last = (self._held[number] + 1 == len(self._with_class[number]) for number in group.classes)
        return not (self._keep_classes and any(last))

    def _take(self, group: Group) -> int:
        self.taken.add(group.number)
        self._held.update(group.classes)
        self._size += group.size
        return group.size
