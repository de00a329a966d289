"""Which columns of a table hold the classes: one of labels, or one of 0 or 1 for each class."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from seglab.core.errors import DataError, suggest
from seglab.datasets.classification.unsettled import AmbiguousDatasetError, Setting, as_overrides
from seglab.datasets.common.list_files import NO, YES
from seglab.io import tables
from seglab.sources.split_names import squeezed

CLASS_TITLE = re.compile(r"(label|class|category|target)(.?(id|idx|index|name))?s?")
LIKELY_TITLE = re.compile(
    r".*(labels?|class(es)?|categor(y|ies)|diagnos[ie]s|disease|species|breed)(id|name)?s?"
    r"|dx|tags?|choice|grade|level|findings?|attributeids"
)
NUMBERED_TITLE = re.compile(r"(label|class|category|tag)\d+")
ROBOFLOW_TABLE = "_classes.csv"
TICKS = frozenset((*YES, "1,0", "1.00", "x"))
CROSSES = frozenset((*NO, "0,0", "0.00"))
GAPS = frozenset(("", "-1", "-1.0"))
"""These mean no only where nothing else does. Beside 0, they mean unknown."""
ANSWERS = TICKS | CROSSES | GAPS
MOST_SLIPS = 0.1
CHOICES_SHOWN = 8


@dataclass
class TableColumn:
    """A column that may hold classes. Its cells are only counted if they must decide."""

    index: int
    title: str
    number: int
    """Counted from 1, among all the columns of the file."""
    count_cells: Callable[[int], Counter[str]]

    @property
    def name(self) -> str:
        """What `dataset.label_column` calls it."""
        return self.title or str(self.number)

    @cached_property
    def cells(self) -> Counter[str]:
        return self.count_cells(self.index)

    @cached_property
    def slips(self) -> int:
        """How many cells are neither yes nor no."""
        return sum(n for cell, n in self.cells.items() if cell not in ANSWERS)

    @property
    def is_flag(self) -> bool:
        """Whether it says yes or no. A few slips are faults of their lines, and change nothing."""
        filled = self.cells.total() - self.cells[""]
        return self.slips <= max(MOST_SLIPS * filled, min(1, filled // 4))

    @property
    def may_be_classes(self) -> bool:
        """Not if it is constant, or if it numbers, measures or describes each row."""
        values = [cell for cell in self.cells if cell]
        are_fractions = any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell) for cell in values)
        return 1 < len(values) < self.cells.total() and not are_fractions


class LabelColumns(NamedTuple):
    """The columns that are read."""

    columns: Sequence[TableColumn]
    denials: frozenset[str] | None = None
    """Where each column is a class: the cells that say no."""


def named_columns(path: Path, names: Sequence[str], offered: Sequence[TableColumn]) -> LabelColumns:
    """The columns of `dataset.label_column`."""
    known = {str(c.number): c for c in offered} | {c.name.lower(): c for c in offered}
    known |= {column.name: column for column in offered}
    chosen = []
    for name in names:
        if (column := known.get(name) or known.get(name.lower())) is None:
            advice = suggest(name, (column.name for column in offered)) if offered else ""
            raise DataError(f"dataset.label_column: {path} has no column '{name}'. {advice}")
        chosen.append(column)
    are_flags = len(chosen) > 1 and all(column.is_flag for column in chosen)
    return _as_flags(path, chosen) if are_flags else LabelColumns(chosen)


def evident_columns(path: Path, offered: Sequence[TableColumn], multi_label: bool) -> LabelColumns:
    """The columns that hold the classes beyond doubt."""
    titled = [column for column in offered if CLASS_TITLE.fullmatch(column.title.lower())]
    if len(offered) < 2 or (titled and path.name != ROBOFLOW_TABLE):
        return LabelColumns((titled or offered)[:1])
    filled = [column for column in offered if any(column.cells)]
    if len(filled) < 2:
        return LabelColumns(filled)
    likely = [column for column in filled if LIKELY_TITLE.fullmatch(squeezed(column.title))]
    if all(column.is_flag for column in filled):
        is_one_hot = _ticks(filled) == filled[0].cells.total()
        if is_one_hot or multi_label or len(likely) != 1 or path.name == ROBOFLOW_TABLE:
            return _as_flags(path, [column for column in offered if column.title] or filled)
    raise _undecided(path, filled, likely)


def _is_half_flag(column: TableColumn) -> bool:
    answers = column.cells.total() - column.cells[""] - column.slips
    return not column.is_flag and answers >= column.slips


def _ticks(columns: Sequence[TableColumn]) -> int:
    return sum(column.cells[cell] for column in columns for cell in TICKS)


def _as_flags(path: Path, columns: Sequence[TableColumn]) -> LabelColumns:
    title, times = Counter(column.name for column in columns).most_common(1)[0]
    if times > 1:
        raise DataError(f"{path} has {times} columns titled '{title}'. Give each its own title.")
    others = {cell for column in columns for cell in column.cells} - TICKS
    return LabelColumns(
        columns, frozenset(others) if len(others) == 1 and others < GAPS else CROSSES
    )


def _undecided(
    path: Path, filled: list[TableColumn], likely: list[TableColumn]
) -> AmbiguousDatasetError:
    flags = [column for column in filled if column.is_flag]
    others = [column for column in filled if not column.is_flag and column.may_be_classes]
    single = others + flags if len(flags) < 2 or likely else others
    choices: list[dict[str, Setting]] = [{"label_column": column.name} for column in single]
    numbered = [column for column in filled if NUMBERED_TITLE.fullmatch(squeezed(column.title))]
    if len(flags) > 1:
        choices.insert(0, {"label_column": tuple(column.name for column in flags)})
    if len(numbered) > 1 and not flags:
        choices = [{"label_column": tuple(c.name for c in numbered), "multi_label": True}]
    choices = choices or [{"label_column": column.name} for column in filled]
    best = choices[0] if len(choices) == 1 else None
    if len(likely) == 1 and likely[0].may_be_classes:
        is_among_flags = likely[0].is_flag and len(flags) > 1
        best = None if is_among_flags else {"label_column": likely[0].name}
    elif len(flags) > 1 and _ticks(flags) == flags[0].cells.total() and not likely:
        # Exactly one a row is no accident, unless they are a table's dummies of something else.
        is_text = any(tables.whole_number(cell) is None for c in others for cell in c.cells)
        best = best if is_text else choices[0]
    if len(flags) > 1 and best == choices[0] and any(map(_is_half_flag, filled)):
        best = None  # That column would be a class that is left out.
    listed = "".join(f"\n  {as_overrides(choice)}" for choice in choices[:CHOICES_SHOWN])
    return AmbiguousDatasetError(
        f"{path} has several columns that could hold the class. Name the right one, by its title "
        f"or its number:{listed}",
        best,
    )
