"""The jobs of a sweep that are tried before it starts: few, however many it has."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

MOST_TRIED_IN_FULL = 24
MOST_WHOLE_NUMBERS = 6


def telling_jobs(columns: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """Rows of a value from each column: all of them, or in a large grid each pair of values."""
    if math.prod(map(len, columns)) > MOST_TRIED_IN_FULL:
        columns = [_telling_values(column) for column in columns]
    if math.prod(map(len, columns)) <= MOST_TRIED_IN_FULL:
        return list(itertools.product(*columns))
    return _pairwise(columns)


def _telling_values(values: Sequence[str]) -> list[str]:
    """Of fractions, or of many whole numbers: the ends, and a fraction, an odd and an even one."""
    try:
        numbers = {value: float(value) for value in values}
    except ValueError:
        return list(dict.fromkeys(values))
    few = len(numbers) <= MOST_WHOLE_NUMBERS and all(n.is_integer() for n in numbers.values())
    if few or not all(map(math.isfinite, numbers.values())):
        return list(numbers)
    ends = [end(numbers, key=numbers.__getitem__) for end in (min, max)]
    kinds = {value: n % 2 if n.is_integer() else None for value, n in numbers.items()}
    others = {kind: value for value, kind in kinds.items() if kind not in map(kinds.get, ends)}
    return list(dict.fromkeys([*ends, *others.values()]))


def _pairwise(columns: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """Each row starts from a pair that is missing, and takes the values that add most others."""
    cells = [[(number, value) for value in column] for number, column in enumerate(columns)]
    pairs = (itertools.product(*two) for two in itertools.combinations_with_replacement(cells, 2))
    missing = dict.fromkeys(
        frozenset(pair) for pair in itertools.chain(*pairs) if len(dict(pair)) == len(set(pair))
    )
    rows = []
    while missing:
        row = dict(next(iter(missing)))
        for number, column in enumerate(cells):
            if number not in row:
                gains = {c: sum(frozenset((c, o)) in missing for o in row.items()) for c in column}
                row[number] = max(gains, key=gains.__getitem__)[1]
        for pair in itertools.combinations_with_replacement(row.items(), 2):
            missing.pop(frozenset(pair), None)
        rows.append(tuple(row[number] for number in range(len(columns))))
    return rows
