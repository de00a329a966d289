"""What masks mean, from their values and from the tables that lie near them."""

import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from seglab.check.label_faults import values_found
from seglab.check.layouts import class_tables
from seglab.check.numbered_objects import numbers_objects
from seglab.check.split_check import SplitCheck
from seglab.check.suggested_overrides import (
    MOST_COLOURS,
    colour_overrides,
    describe,
    is_black_and_white,
    starting_note,
    starting_overrides,
)
from seglab.check.value_counts import Value, ValueCounts, meanings
from seglab.core.errors import SeglabError
from seglab.core.formatting import as_override
from seglab.datasets.folder import Pairs
from seglab.labels import LabelScheme
from seglab.sources.base import DataSet
from seglab.sources.storage import Folder

IN_COLOUR = LabelScheme("unknown", (), stored_colours=(((1, 0, 255), 255),))
"""No classes yet. Any colour table makes the decoder give colours, and not a palette's indices."""
FEWEST_MASKS_FOR_STRAYS, MASKS_PER_STRAY, MOST_STRAY_PIXELS = 8, 200, 256
OBJECTS_NOTE = (
    "Each value is one patch, so the masks seem to number objects, and all of them become the "
    "foreground. If the values are classes, give dataset.classes in its place."
)


class Advice(NamedTuple):
    """Overrides to append, and what else to know."""

    overrides: tuple[str, ...]
    note: str = ""

    @property
    def fix(self) -> str:
        start = f"Start from: {shlex.join(self.overrides)}" if self.overrides else ""
        return "\n".join(filter(None, (start, self.note)))


def hides_colours(checks: Iterable[SplitCheck]) -> bool:
    """Whether palettes hold the classes: other masks are in colour, or the indices are shuffled."""
    checks = list(checks)
    pairs = {pair for check in checks for pair in check.palette}
    colours, indices = ({pair[side] for pair in pairs} for side in (0, 1))
    is_shuffled = len(pairs) > len(colours) >= len(indices)
    return is_shuffled or (bool(pairs) and any(check.mask_values.colours for check in checks))


def mask_advice(dataset: DataSet, checks: Mapping[str, SplitCheck]) -> Advice:
    """The likeliest reading of masks whose classes have not been given."""
    counts = values_found(checks.values())
    everything = sum((check.mask_values for check in checks.values()), ValueCounts())
    strays = _stray_colours(everything, sum(check.samples_read for check in checks.values()))
    if isinstance(dataset, Pairs) and (
        advice := _from_table(dataset, counts, strays) or objects_advice(dataset, checks)
    ):
        return advice
    colours = [colour for colour in counts.colours if colour not in strays]
    if strays and 1 < len(colours) <= MOST_COLOURS:
        return _ignoring(Advice(tuple(colour_overrides(colours)), starting_note(counts)), strays)
    return Advice(tuple(starting_overrides(counts)), starting_note(counts))


def objects_advice(dataset: Pairs, checks: Mapping[str, SplitCheck]) -> Advice | None:
    """How to read masks that number objects, if these do."""
    counts = values_found(checks.values())
    if len(counts.pixels) < 4 or (is_black_and_white(counts) and len(counts.values) < 200):
        return None
    if not numbers_objects(check.source for check in checks.values()):
        return None
    overrides = ["dataset.objects=true"]
    if counts.values[-1:] == [255] and 254 not in counts.values and not counts.colours:
        overrides.append("dataset.ignore_label=255")
    if (len(dataset.classes) if isinstance(dataset.classes, tuple) else dataset.classes or 2) != 2:
        overrides.append("dataset.classes=2")
    return Advice(tuple(overrides), OBJECTS_NOTE)


def _stray_colours(counts: ValueCounts, masks: int) -> list[Value]:
    most_masks = max(1, masks // MASKS_PER_STRAY) if masks >= FEWEST_MASKS_FOR_STRAYS else 0
    coloured = (value for value in counts.pixels if isinstance(value, tuple))
    rare = (colour for colour in coloured if counts.masks[colour] <= most_masks)
    return [colour for colour in rare if counts.pixels[colour] <= MOST_STRAY_PIXELS]


def _ignoring(advice: Advice, strays: list[Value]) -> Advice:
    if not strays:
        return advice
    note = f"Ignored as slips, each on a few pixels: {describe(strays)}."
    return Advice((*advice.overrides, "dataset.others=ignore"), f"{note}\n{advice.note}".strip())


def _from_table(dataset: Pairs, counts: ValueCounts, strays: list[Value]) -> Advice | None:
    tables = class_tables(Folder(dataset.folder()))
    if len(tables) > 1 and all(name.partition("/")[2] == "_classes.csv" for name in tables):
        tables = ["*/_classes.csv"]  # Roboflow writes one for each split, and they must agree.
    held: list[Value] = [*counts.colours] or [value for value in counts.values if value >= 0]
    for table in tables:
        with suppress(SeglabError):
            if counts.colours:
                key, labels = "colours", replace(dataset, colours=Path(table)).labels()
            else:
                key, labels = "class_file", replace(dataset, class_file=table).labels()
            known = meanings(labels)
            unknown = [value for value in dict.fromkeys(held + strays) if value not in known]
            shown = {known[value] for value in held if value in known} - {labels.ignore_label}
            # A bare list that lacks the background would name every class wrongly.
            is_anchored = table.endswith(".csv") or "background" in labels.names[0].lower()
            if set(unknown) <= set(strays) and len(shown) > 1 and (is_anchored or counts.colours):
                return _ignoring(Advice((as_override(key, table),)), unknown)
    return None
