"""Choosing whole groups that make up a share of the samples, with every class on both sides."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

LARGEST_OVERSHOOT = 1.5
"""A rare class is held out only while that leaves the share within this factor."""
CANDIDATES_WEIGHED = 32


class Group(NamedTuple):
    """Samples that stay together. Groups are tried in the order of `draw`."""

    draw: bytes
    number: int
    size: int
    classes: frozenset[int]


Move = tuple[Group | None, Group | None]
"""The group that is taken, and the one that is given back."""


def hold_out(
    groups: Sequence[Group], share: float, keep_classes: bool, of_masks: bool = False
) -> set[int]:
    """The numbers of the groups to hold out.

    With `keep_classes`, the last group that shows a class is never among them.
    """
    choice = _Choice(sorted(groups), share, keep_classes)
    choice.cover_classes(of_masks)
    choice.fill()
    return choice.taken


def deal_folds(groups: Sequence[Group], folds: int, of_masks: bool = False) -> list[set[int]]:
    """The groups of each fold. Every group is in exactly one."""
    dealt = []
    for left in range(folds, 1, -1):
        dealt.append(hold_out(groups, 1 / left, keep_classes=False, of_masks=of_masks))
        groups = [group for group in groups if group.number not in dealt[-1]]
    return [*dealt, {group.number for group in groups}]


class _Choice:
    def __init__(self, groups: list[Group], share: float, keep_classes: bool) -> None:
        self._groups, self._share, self._keep_classes = groups, share, keep_classes
        self._total = sum(group.size for group in groups)
        self._showing: dict[int, list[Group]] = defaultdict(list)
        for group in groups:
            for number in group.classes:
                self._showing[number].append(group)
        self._held, self._size = Counter[int](), 0
        self.taken: set[int] = set()

    def cover_classes(self, of_masks: bool) -> None:
        """Take a group for each class that has two or more, rarest first."""
        wanted = self._share * self._total
        for number in sorted(self._showing, key=self._rarity):
            if self._held[number] or len(self._showing[number]) < 2:
                continue
            free = [group for group in self._showing[number] if self._is_free(group)]
            # A class's own part of the share, or the next larger size that there is.
            own_part = self._share * sum(group.size for group in self._showing[number])
            fitting = max(own_part, min((group.size for group in free), default=0))
            free = [group for group in free if group.size <= fitting][:CANDIDATES_WEIGHED]
            if not free:
                continue
            best = min(free, key=lambda group: -sum(not self._held[c] for c in group.classes))
            # In classification each class needs a group of its own, whatever the share.
            is_new = best.size == 1 or not any(self._held[c] for c in best.classes)
            needed = not of_masks and is_new
            if self._size + best.size <= (
                self._total / 2 if needed else LARGEST_OVERSHOOT * wanted
            ):
                self._take(best)

    def fill(self) -> None:
        """Bring the groups of each rarest class up to the share, passing on what is left over."""
        strata = defaultdict(list)
        for group in self._groups:
            strata[min(group.classes, key=self._rarity, default=-1)].append(group)
        owed = 0.0
        for members in sorted(strata.values(), key=lambda members: sum(g.size for g in members)):
            owed += sum(g.size * (self._share - (g.number in self.taken)) for g in members)
            for group in members:
                if group.size <= min(owed, self._short) + 0.5 and self._is_free(group):
                    owed -= self._take(group)
        while self._improve():
            pass

    @property
    def _short(self) -> float:
        return self._share * self._total - self._size

    def _improve(self) -> bool:
        """Make the addition, removal or exchange that best nears the share, if any does."""
        if abs(self._short) <= 0.5 and self.taken:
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
            return abs(self._short - added + removed)

        best = min(moves, key=error, default=None)
        if best is None or (self.taken and error(best) >= abs(self._short)):
            return False
        if best[0] is not None:
            self._take(best[0])
        if best[1] is not None:
            self.taken.remove(best[1].number)
            self._held.subtract(best[1].classes)
            self._size -= best[1].size
        return True

    def _rarity(self, number: int) -> tuple[int, int]:
        return len(self._showing[number]), number

    def _is_free(self, group: Group) -> bool:
        if group.number in self.taken or len(self.taken) + 1 == len(self._groups):
            return False
        last = (self._held[number] + 1 == len(self._showing[number]) for number in group.classes)
        return not (self._keep_classes and any(last))

    def _take(self, group: Group) -> int:
        self.taken.add(group.number)
        self._held.update(group.classes)
        self._size += group.size
        return group.size
