"""From the values that masks hold to the overrides that would read them."""

import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise

from seglab.check.value_counts import Value, ValueCounts, meanings
from seglab.labels import Colour, LabelScheme

VALUES_LISTED = 24
MOST_COLOURS = 256
FEWEST_GREYS = 12
BINARY_VALUES = {0, 1, 255}
WHITE_16 = 65535
THRESHOLD = "dataset.threshold=128"
# Few masks hold a slip of the brush; a value that the whole set is labelled with is in many.
DELIBERATE_SHARE = 0.05


def starting_overrides(counts: ValueCounts) -> list[str]:
    """The likeliest reading of masks whose classes have not been given."""
    if colours := counts.colours:
        return colour_overrides(colours)
    if is_black_and_white(counts):
        return [THRESHOLD]
    values = [value for value in counts.values if value >= 0]
    if set(values) <= BINARY_VALUES:
        return ["dataset.classes=2"]
    if _are_grey_levels(values):
        return [f"dataset.classes={len(values)}", _label_map(_ranks(values))]
    classes = [value for value in values if value != WHITE_16] or values
    table: dict[int, int | str] = {WHITE_16: "ignore"} if classes != values else {}
    if classes[-1] == 255 and len(classes) > 1:
        classes.pop()
    count = max(classes[-1] + 1, 2)
    spaced_out = len(classes) > 2 and _are_grey_levels(classes)
    if spaced_out or (count > 255 and count > 10 * len(classes)):
        count, table = max(len(classes), 2), {**_ranks(classes), **table}
    elif classes[0] == 1 and count > 2 and not table:
        return [f"dataset.classes={count - 1}", "dataset.zero_is_unlabelled=true"]
    return [f"dataset.classes={count}", *([_label_map(table)] if table else [])]


def starting_note(counts: ValueCounts) -> str:
    """What to know beside the starting overrides."""
    if len(counts.colours) > MOST_COLOURS:
        return "These are too many colours to be classes. Check that dataset.masks finds masks."
    if counts.colours:
        return "Rename the classes; one called void is ignored. A CSV file works too."
    if is_black_and_white(counts):
        return "If the grey levels are opacity, use dataset.matting=true in its place."
    if set(counts.values) <= BINARY_VALUES:
        return "Names can take the place of the count: 'dataset.classes=[ground,object]'."
    if 0 not in counts.values:
        return "Raise the count if some classes do not occur, or give their names."
    return (
        "Raise the count if some classes do not occur, or give their names. If 0 means "
        "unlabelled, lower it by one and add dataset.zero_is_unlabelled=true. For any other "
        "value that is void, add 'dataset.label_map={VALUE:ignore}'. If the values number objects, "
        "use dataset.objects=true in place of the count."
    )


def unknown_label_fix(counts: ValueCounts, masks: int, labels: LabelScheme) -> str | None:
    """An override that explains every unknown value at once, where the values suggest one."""
    if labels.stored_colours or labels.soft or labels.name != "custom":
        return None
    if counts.colours:
        coloured = max(counts.masks[colour] for colour in counts.colours)
        if coloured < DELIBERATE_SHARE * masks:
            return None
        table = shlex.join(colour_overrides(counts.colours))
        return f"Start from: {table}\n" * bool(table) + starting_note(counts)
    known = meanings(labels)
    strays = [value for value in counts.values if value not in known]
    # Two-class schemes take 255 for the foreground by themselves. Any other map is the user's.
    remapped = any(pair[0] != pair[1] and pair != (255, 1) for pair in labels.stored_values)
    if strays and strays[0] < 0:
        return f"Labels cannot be negative. Save unlabelled pixels as {labels.ignore_label}."
    if not strays or remapped or len(strays) > MOST_COLOURS:
        return None
    if set(counts.values) == BINARY_VALUES and labels.num_classes == 2:
        advice = (
            f"If 255 and 1 are both the foreground, add {shlex.quote(_label_map({255: 1}))}. "
            "If 255 marks unlabelled pixels, add dataset.ignore_label=255."
        )
    elif max(counts.masks[value] for value in strays) >= DELIBERATE_SHARE * masks:
        advice = _reading_of(counts.values, strays, labels)
    else:
        return None
    return f"The masks hold {describe(counts.values)}. {advice}"


def _reading_of(values: list[int], strays: list[int], labels: LabelScheme) -> str:
    count = labels.num_classes
    if strays == [count] and 0 not in values:
        return "If classes count from 1, add dataset.zero_is_unlabelled=true."
    if strays == [count]:
        return (
            f"If 0 means unlabelled, add dataset.zero_is_unlabelled=true. If {count} does, add "
            f"{shlex.quote(_label_map({count: 'ignore'}))}. If {count} is a class, add it to "
            "dataset.classes."
        )
    for classes in (values, [value for value in values if value != labels.ignore_label]):
        if len(classes) == count:
            override = shlex.quote(_label_map(_ranks(classes)))
            return f"If {describe(classes)} are the classes, add {override}."
    return (
        "Add the missing classes to dataset.classes, or map each value to a class or to ignore: "
        f"{shlex.quote(_label_map(dict.fromkeys(strays, 'ignore')))}."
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


def is_black_and_white(counts: ValueCounts) -> bool:
    """Nearly black and nearly white, with many levels between: a matte, or soft-edged shapes."""
    values = counts.values
    if len(values) < FEWEST_GREYS or values[0] != 0 or values[-1] != 255:
        return False
    extremes = sum(counts.pixels[value] for value in values if not 16 <= value < 240)
    return extremes > counts.pixels.total() / 2 and values[-2] > 200


def _are_grey_levels(values: Sequence[int]) -> bool:
    """A few values spread up to white, such as 0, 128 and 255, are meant to be seen."""
    gaps = [high - low for low, high in pairwise(values)]
    return values[-1] <= 255 and min(gaps, default=0) >= 10 and max(gaps) <= 4 * min(gaps)


def _ranks(values: Sequence[int]) -> dict[int, int]:
    return {value: rank for rank, value in enumerate(values) if value != rank}


def _label_map(table: Mapping[int, int | str]) -> str:
    entries = ",".join(f"{value}:{target}" for value, target in table.items())
    return f"dataset.label_map={{{entries}}}"


def colour_overrides(colours: Sequence[Colour]) -> list[str]:
    """A class for each colour, unless they are too many to be classes."""
    if len(colours) > MOST_COLOURS:
        return []
    entries = (f"class{n}:[{r},{g},{b}]" for n, (r, g, b) in enumerate(colours))
    return [f"dataset.colours={{{','.join(entries)}}}"]
