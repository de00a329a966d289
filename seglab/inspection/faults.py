"""Finds errors and warnings in a dataset's index, for `seglab check` and before training.

Most functions take `SplitLabels`: a mapping from each split's name to its `LabelStatistics`.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.formatting import counted, for_shell
from seglab.index.dataset_index import meanings
from seglab.index.labels import LabelStatistics, all_values, values_found
from seglab.inspection import advice
from seglab.inspection.misreads import IGNORED_MASK, damaged_masks, misreads
from seglab.labels import Colour
from seglab.sources.source import Source
from seglab.splits.grouping import identical_pairs
from seglab.splits.splits import Splits

if TYPE_CHECKING:
    from seglab.data.module import DataModule

log = logging.getLogger(__name__)

SplitLabels = Mapping[str, LabelStatistics]

MAX_ERRORS = 256
"""`precheck` stops after this many errors, because describing one means reading its file again."""
UNKNOWN_LABEL, UNKNOWN_COLOUR = "unknown label", "unknown colour"


class SampleFault(NamedTuple):
    """A fault in one sample, with the split that holds the sample and its position there."""

    fault: Fault
    source: Source
    position: int


def precheck(data: DataModule) -> None:
    """Check the train and val splits before training. Raise DataError on errors; log warnings."""
    names = ("train", "val") if data.validates else ("train",)
    splits = label_statistics(data.splits, {name: data.source(name) for name in names})
    train, skipped = splits["train"], "unreadable" if data.dataset.skip_unreadable else None
    found = (fault for fault, *_ in sample_errors(splits) if fault.kind != skipped)
    if errors := [*itertools.islice(found, MAX_ERRORS), *nothing_to_learn(train)]:
        raise DataError.of(*dict.fromkeys(errors))
    for split in splits.values():
        for sign in misreads(data.dataset, split):
            if sign.severity == "error":
                raise DataError.of(*(sign.fault(split, at) for at in sign.positions[:MAX_ERRORS]))
            if sign.kind != IGNORED_MASK:
                _warn([sign.fault(split, sign.positions[0])], len(sign.positions))
    _warn(ignored_values(splits))
    if len(shown := np.flatnonzero(train.class_counts)) == 1:
        message = "Every label in train is '%s', so a perfect score would mean nothing."
        log.warning(message, train.labels.names[shown[0]])
    _warn(data.dataset.unused_files())


def label_statistics(splits: Splits, sources: Mapping[str, Source]) -> dict[str, LabelStatistics]:
    """Return the class counts and mask values of each split in `sources`, keyed by its name."""
    return {
        name: LabelStatistics(splits.index(source), source.positions)
        for name, source in sources.items()
    }


def sample_errors(splits: SplitLabels) -> Iterator[SampleFault]:
    """Yield the errors of individual samples, such as unreadable files or unknown mask values.

    If unknown mask values have a likely cause, such as JPEG compression, that cause is reported.
    """
    yield from _palette_errors(splits)
    fix, shortcut = _unknown_label_fixes(splits)
    for split in splits.values():
        index, positions = split.index, split.where(split.index.may_have_faults)
        causes = {at: sign for sign in damaged_masks(split) for at in sign.positions}
        for position, faults in zip(positions, index.map(index.faults, positions), strict=True):
            for fault in faults:
                if fault.kind in (UNKNOWN_LABEL, UNKNOWN_COLOUR) and position in causes:
                    cause = causes[position].fault(split, position)
                    detail = f"{cause.detail}; {fault.detail}"
                    fault = replace(cause, detail=detail, fix=cause.fix + shortcut)
                elif fault.kind in (UNKNOWN_LABEL, UNKNOWN_COLOUR) and fix:
                    fault = replace(fault, fix=fix)
                yield SampleFault(fault, index.source, position)


def _unknown_label_fixes(splits: SplitLabels) -> tuple[str | None, str]:
    """Return (fix, workaround): advice for mask values that are not known labels.

    The fix covers all such values, or is None. The workaround is for blurred or JPEG masks.
    """
    labels = next(iter(splits.values())).labels
    if not any(split.where(split.index.unknown_labels) for split in splits.values()):
        return None, ""
    masks = sum(split.samples for split in splits.values())
    fix = advice.unknown_label_fix(values_found(splits.values()), masks, labels)
    if labels.stored_colours:
        return fix, "\nOr leave the unknown colours out with dataset.others=ignore."
    if labels.num_classes == 2 and advice.is_black_and_white(all_values(splits.values())):
        return fix, f"\nOr cut the greys into two classes with {advice.THRESHOLD}."
    return fix, ""


def _palette_errors(splits: SplitLabels) -> Iterator[SampleFault]:
    """Yield an error where two palette masks store the same colour under different indices.

    Image editors and PNG optimisers cause this by renumbering the palette.
    """
    first: dict[Colour, tuple[int, LabelStatistics, int]] = {}
    details = {}
    for split in splits.values():
        for (colour, number), position in split.palette.items():
            expected, other, at = first.setdefault(colour, (number, split, position))
            if number != expected:
                detail = f"stores {colour} as {number}, but {_mask_name(other, at)} as {expected}"
                details[split, position] = detail
    table = for_shell(*advice.colour_overrides(sorted(first))) or "dataset.colours=table.csv"
    fix = (
        f"If the colours are the classes, read those: {table}\n"
        "If the stored numbers are, save the masks as grey, or all with one palette."
    )
    for (split, position), detail in details.items():
        fault = Fault("palettes disagree", _mask_name(split, position), detail, fix)
        yield SampleFault(fault, split.index.source, position)


def ignored_values(splits: SplitLabels) -> list[Fault]:
    """Return a warning for each mask value that `dataset.others=ignore` drops, commonest first."""
    labels = next(iter(splits.values())).labels
    if not labels.ignores_others:
        return []
    counts, known, faults = all_values(splits.values()), meanings(labels), []
    fix = "They count in neither loss nor scores, because dataset.others is ignore."
    for value, pixels in counts.pixels.most_common():
        if value not in known and (isinstance(value, tuple) or value >= 0):
            extent = f"{counted(pixels, 'pixel')} in {counted(counts.masks[value], 'mask')}"
            faults.append(
                Fault("ignored strays", str(value), f"is no class, and is on {extent}", fix)
            )
    return faults


def nothing_to_learn(train: LabelStatistics) -> list[Fault]:
    """Return an error if the train split has under two classes once ignored pixels are removed."""
    labels, shown = train.labels, np.flatnonzero(train.class_counts)
    if len(shown) > 1 or not train.ignored_pixels or train.where(train.index.unknown_labels):
        return []
    values = train.mask_values.values
    found = f"its masks hold only {advice.describe(train.mask_values.colours or values)}"
    if not len(shown):
        fix = "Check dataset.masks, and the options that ignore labels."
        return [Fault("no labelled pixels", "train split", f"{found}, which is ignored", fix)]
    if labels.name != "custom":
        return []
    detail = f"{found}, so everything but {labels.names[shown[0]]} would be ignored"
    fix = "Check the options that ignore labels: a model needs two classes to tell apart."
    if values == [0, 255] and not any(value == 255 for value, _ in labels.stored_values):
        fix = f"If 255 is a class, add {for_shell('dataset.label_map={255:1}')}."
    return [Fault("ignored foreground", "train split", detail, fix)]


def absent_classes(splits: SplitLabels, unit: str) -> Iterator[Fault]:
    """Yield a warning for each class that is missing from a split.

    A class that is missing from train gets only one warning. `unit` is "pixels" or "images".
    """
    labelled = {name: split for name, split in splits.items() if len(split.class_rows)}
    for name, split in labelled.items():
        fix = "The score does not cover these classes. Add samples that show them."
        if name == "train":
            fix = (
                "The model cannot learn these classes. Add samples, check the order of "
                "dataset.classes and any label map, or remove the classes."
            )
        train = labelled.get("train") if name != "train" else None
        for number, title in enumerate(split.labels.names):
            if not split.samples_by_class[number] and (not train or train.samples_by_class[number]):
                detail = f"class {number} has no {unit} in {name}"
                yield Fault(f"class with no {unit} in {name}", title, detail, fix)


def conflicting_labels(splits: Splits, source: Source) -> Iterator[Fault]:
    """Yield a warning for each image that occurs twice in a split with different class labels."""
    fix = "Keep each image in the one class that is right."
    for first, second in identical_pairs(splits.index(source).image_hashes[source.positions]):
        if (label := source.label(first)) is not None and label != source.label(second):
            detail = f"is also in class '{source.labels.name_of(label)}', as {source.name(first)}"
            yield Fault("one image in two classes", source.stored(second).image.name, detail, fix)


def _warn(found: Sequence[Fault], total: int = 0) -> None:
    """Log the first fault, and how many more there are. Pass `total` if `found` is incomplete."""
    if found:
        others = (total or len(found)) - 1
        more = f", and {others:,} more likewise" if others else ""
        log.warning("%s %s%s. %s", found[0].file, found[0].detail, more, found[0].fix)


def _mask_name(split: LabelStatistics, position: int) -> str:
    stored = split.index.source.stored(position)
    return (stored.mask or stored.image).name
