"""From the values that masks hold to the overrides that would read them."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from seglab.inspection.tally import Tally, Value, meanings
from seglab.labels import Colour, LabelScheme

VALUES_LISTED = 24
MOST_COLOURS = 256
VOID_VALUES = (255, 65535)
# Few masks hold a slip of the brush; a value that the whole set is labelled with is in many.
DELIBERATE_SHARE = 0.05


def starting_overrides(tally: Tally) -> list[str]:
    """The likeliest reading of masks whose classes have not been given."""
    if colours := tally.colours:
        return _colour_overrides(colours)
    values = [value for value in tally.values if value >= 0]
    if not values or set(values) <= {0, 1, 255}:
        return ["dataset.classes=2"]
    classes = [value for value in values if value not in VOID_VALUES] or values
    ignored = [value for value in values if value not in classes]
    if _are_grey_levels(values):
        return [f"dataset.classes={len(values)}", _label_map(_ranks(values))]
    count = max(classes[-1] + 1, 2)
    if count > 255:  # Here 255 is one more class.
        if len(values) * 10 < count:
            return [f"dataset.classes={len(values)}", _label_map(_ranks(values))]
        return [f"dataset.classes={count}"]
    unusual = {value: "ignore" for value in ignored if value != 255}
    return [f"dataset.classes={count}", *([_label_map(unusual)] if unusual else [])]


def starting_fix(tally: Tally) -> str:
    """What to do about masks whose classes have not been given."""
    start = f"Start from: {typed(starting_overrides(tally))}"
    if len(tally.colours) > MOST_COLOURS:
        return "These are too many colours to be classes. Check that dataset.masks finds masks."
    if tally.colours:
        return f"{start}\nRename the classes; one called void is ignored. A CSV file works too."
    if set(tally.values) <= {0, 1, 255}:
        return f"{start}\nNames can take the place of the count: 'dataset.classes=[ground,object]'."
    return (
        f"{start}\nRaise the count if some classes do not occur, or give their names. If 0 means "
        "unlabelled, lower it by one and add dataset.zero_is_unlabelled=true. For any other "
        "value that is void, add 'dataset.label_map={VALUE:ignore}'."
    )


def unknown_label_fix(tally: Tally, masks: int, labels: LabelScheme) -> str | None:
    """An override that explains every unknown value at once, where the values suggest one."""
    if tally.colours and not labels.stored_colours:
        return starting_fix(tally)
    strays = [value for value in tally.values if value not in meanings(labels)]
    remapped = any(value != target for value, target in labels.stored_values)
    if not strays or remapped or labels.name != "custom" or labels.stored_colours:
        return None
    if max(tally.masks[value] for value in strays) < DELIBERATE_SHARE * masks:
        return None
    count, found = labels.num_classes, f"The masks hold {describe(tally.values)}."
    values = [value for value in tally.values if value != labels.ignore_label]
    if strays == [count] and 0 not in values:
        return f"{found} If classes count from 1, add dataset.zero_is_unlabelled=true."
    if strays == [count]:
        return (
            f"{found} If 0 means unlabelled, add dataset.zero_is_unlabelled=true. If {count} "
            f"does, add {typed([_label_map({count: 'ignore'})])}. If {count} is a class, "
            "add it to dataset.classes."
        )
    for candidates in (tally.values, values):
        if len(candidates) == count and candidates[0] >= 0:
            return (
                f"{found} If those are the classes, add {typed([_label_map(_ranks(candidates))])}."
            )
    if len(strays) > VALUES_LISTED or strays[0] < 0:
        return None
    return (
        f"{found} Add the missing classes to dataset.classes, or map each value to a class or "
        f"to ignore: {typed([_label_map(dict.fromkeys(strays, 'ignore'))])}."
    )


def describe(values: Sequence[Value]) -> str:
    """Values or colours in a line, with runs such as 0..11 drawn together."""
    runs: list[list[Value]] = []
    for value in values:
        if isinstance(value, int) and runs and runs[-1][-1] == value - 1:
            runs[-1].append(value)
        else:
            runs.append([value])
    parts = [f"{run[0]}..{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    more = sum(map(len, runs[VALUES_LISTED:]))
    return ", ".join(parts[:VALUES_LISTED]) + (f" and {more:,} more" if more else "")


def typed(overrides: Iterable[str]) -> str:
    """Overrides as they are typed in a shell."""
    return shlex.join(overrides)


def _are_grey_levels(values: Sequence[int]) -> bool:
    """A few values spread up to white, such as 0, 128 and 255, are meant to be seen."""
    gaps = [high - low for low, high in pairwise(values)]
    return values[-1] <= 255 and min(gaps, default=0) >= 10 and max(gaps) <= 4 * min(gaps)


def _ranks(values: Sequence[int]) -> dict[int, int]:
    return {value: rank for rank, value in enumerate(values) if value != rank}


def _label_map(table: Mapping[int, int | str]) -> str:
    entries = ",".join(f"{value}:{target}" for value, target in table.items())
    return f"dataset.label_map={{{entries}}}"


def _colour_overrides(colours: Sequence[Colour]) -> list[str]:
    if len(colours) > MOST_COLOURS:
        return []
    entries = (f"class{n}:[{r},{g},{b}]" for n, (r, g, b) in enumerate(colours))
    return [f"dataset.colours={{{','.join(entries)}}}"]
