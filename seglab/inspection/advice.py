"""Suggests the command-line overrides needed to load a dataset, from its files and mask values."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seglab.core.errors import FAULTS_SHOWN, DataError, Fault, SeglabError
from seglab.core.formatting import dataset_override, for_shell
from seglab.core.sample import Array
from seglab.datasets.common.format_detection import DataFolder, near_top
from seglab.datasets.folder import Pairs
from seglab.datasets.formats import detect_format
from seglab.index.dataset_index import IN_COLOUR, DatasetIndex, Value, meanings
from seglab.index.labels import LabelStatistics, ValueCounts, classes_are_colours, values_found
from seglab.index.masks import codes
from seglab.index.metadata_cache import MetadataCache
from seglab.labels import Colour
from seglab.sources.base import DataSet
from seglab.sources.source import NO_CLASSES

THRESHOLD = "dataset.threshold=128"
BINARY_VALUES, WHITE_16 = {0, 1, 255}, 65535
VALUES_LISTED, MOST_COLOURS, FEWEST_GREYS = 24, 256, 12
CLASS_FILE = re.compile(r"(class|colou?r|labelmap)[^/]*$", re.IGNORECASE)
DELIBERATE_SHARE = 0.05
"""A value that occurs in at least this fraction of the masks is taken to be an intended label."""
STRAY_SHARE = 0.001
"""A file of class names is suggested only if it explains all but this fraction of the pixels."""
MASKS_PROBED, PIXELS_PROBED = 32, 50_000_000
MANY_OBJECTS = 20
"""A mask with this many values, each one connected component, is taken to hold instance ids."""
RARE_SHARE = 1 / 3
"""A value is rare if it is in at most this fraction of the masks."""
UNKNOWN_KINDS = ("unknown label", "unknown colour")
NO_OBJECT = (0, 255, (0, 0, 0))
NEARLY_ALL, MAIN_COMPONENT = 0.85, 0.8

Region = tuple[int, int, bool, bool]
"""A value in one mask: the value, its area, whether it is connected, and whether it touches 0."""


class Advice(NamedTuple):
    """Config overrides for the user to add to their command, and a note to print below them."""

    overrides: tuple[str, ...] = ()
    note: str = ""

    @property
    def fix(self) -> str:
        start = f"Start from: {for_shell(*self.overrides)}" if self.overrides else ""
        return f"{start}\n{self.note}".strip()


def layout_advice(dataset: DataSet) -> tuple[Fault, Advice] | None:
    """Return a fault that names a dataset's real format, and the advice for reading it, or None."""
    if (detection := detect_format(dataset)) is None:
        return None
    candidate, failure = detection
    certain = replace(candidate, options={}) if candidate.needs_user else candidate
    overrides = certain.overrides(dataset) if candidate.group else []
    if not overrides:
        if not candidate.needs_user:
            return None
        advice = Advice(note=candidate.note)
    elif failure:
        note = f"To read it, add {for_shell(*overrides)}\nThat leaves this to settle:\n{failure}"
        advice = Advice(note=note)
    else:
        readable = candidate.dataset(dataset)
        values = Advice() if readable.has_classes else _mask_advice(readable, _statistics(readable))
        notes = (candidate.note, values.note, _unread_folders(readable))
        advice = Advice((*overrides, *values.overrides), "\n".join(filter(None, notes)))
    detail = f"holds {candidate.description}"
    return Fault("another layout", str(dataset.folder()), detail, advice.fix), advice


def with_advice(error: SeglabError, dataset: DataSet) -> SeglabError:
    """Extend an error about a dataset with overrides that suit its folder, if any are found."""
    with suppress(SeglabError):
        if found := layout_advice(dataset):
            return DataError(f"{error}\n{DataError.of(found[0])}", found[:1])
    return error


def advised(
    errors: list[Fault], dataset: DataSet, splits: Sequence[LabelStatistics]
) -> tuple[list[Fault], Advice]:
    """Add advice to `errors` if the classes are unset, or if the masks' values do not fit them."""
    counts, advice = values_found(splits), None
    if not dataset.has_classes and splits and (counts.pixels or not errors):
        advice = _mask_advice(dataset, splits)
        detail = f"is not set. The masks hold {describe(counts.colours or counts.values)}"
        return [Fault("classes not given", "dataset.classes", detail, advice.fix), *errors], advice
    if any(fault.kind in UNKNOWN_KINDS for fault in errors):
        advice = _unknown_label_advice(dataset, splits, counts)
    if not advice:
        return errors, Advice()
    return [replace(f, fix=advice.fix) if f.kind in UNKNOWN_KINDS else f for f in errors], advice


def _unread_folders(dataset: DataSet) -> str:
    contents = DataFolder(dataset)
    sources = (dataset.scan(split)[0] for split in dataset.splits())
    read = {Path(file).parent for source in sources for file in source.all_files()}
    folders = dict.fromkeys(map(posixpath.dirname, contents.images))
    unread = [name or "." for name in folders if contents.store.path(name) not in read]
    return f"It reads nothing from: {describe(unread, FAULTS_SHOWN)}." if unread else ""


def _statistics(dataset: DataSet) -> list[LabelStatistics]:
    """Count the mask values of every split. If palette indices are inconsistent, count colours."""
    cache = MetadataCache(dataset.disk_cache)
    for labels in (NO_CLASSES, IN_COLOUR):
        sources = (dataset.listing(split, labels)[0] for split in dataset.splits())
        splits = [LabelStatistics(DatasetIndex(s, cache)) for s in sources]
        if not classes_are_colours(splits):
            break
    return splits


def _mask_advice(dataset: DataSet, splits: Sequence[LabelStatistics]) -> Advice:
    counts, advice = values_found(splits), None
    if isinstance(dataset, Pairs):
        advice = _class_file_advice(dataset, counts) or _objects_advice(dataset, splits, counts)
    return advice or (_colour_advice(counts.colours) if counts.colours else _value_advice(counts))


def _class_file_advice(dataset: Pairs, counts: ValueCounts) -> Advice | None:
    """Suggest a CSV or text file near the dataset's root that names its classes, if one fits."""
    nearby = chain(*near_top(DataFolder(dataset).store, (".csv", ".txt")))
    files = list(filter(CLASS_FILE.search, nearby))
    if len(files) > 1 and all(name.partition("/")[2] == "_classes.csv" for name in files):
        files = ["*/_classes.csv"]  # Roboflow writes one for each split, and they must agree.
    held: list[Value] = [*counts.colours] or [*counts.values]
    for file in files:
        with suppress(SeglabError):
            if counts.colours:
                key, labels = "colours", replace(dataset, colours=Path(file)).labels()
            else:
                key, labels = "class_file", replace(dataset, class_file=file).labels()
            known = meanings(labels)
            strays = sum(counts.pixels[value] for value in held if value not in known)
            classes = {known[value] for value in held if value in known} - {labels.ignore_label}
            # A plain list of names that lacks the background would shift every class by one.
            is_aligned = file.endswith(".csv") or "background" in labels.names[0].lower()
            fits = strays <= STRAY_SHARE * counts.pixels.total() and len(classes) > 1
            if fits and (is_aligned or counts.colours):
                return Advice((dataset_override(key, file),))
    return None


def _colour_advice(colours: Sequence[Colour]) -> Advice:
    note = (
        "Rename the classes; one called void is ignored. The rarest colours come last: if they "
        "are labelling mistakes, delete them and add dataset.others=ignore."
    )
    if len(colours) > MOST_COLOURS:
        note = "These are too many colours to be classes. Check that dataset.masks finds masks."
    return Advice(tuple(colour_overrides(colours)), note)


def _value_advice(counts: ValueCounts) -> Advice:
    """Suggest a threshold, a number of classes or a label map for masks of integer values."""
    values = [value for value in counts.values if value >= 0]
    if _is_black_and_white(counts):
        note = "If the grey levels are opacity, use dataset.matting=true instead."
        return Advice((THRESHOLD,), note)
    if set(values) <= BINARY_VALUES:
        note = f"Names can replace the count: {for_shell('dataset.classes=[ground,object]')}."
        return Advice(("dataset.classes=2",), note)
    classes = [value for value in values if value != WHITE_16] or values
    table: dict[int, int | str] = {WHITE_16: "ignore"} if classes != values else {}
    if classes[-1] == 255 and len(classes) > 1 and not _are_grey_levels(classes):
        classes.pop()
    count = max(classes[-1] + 1, 2)
    if _are_grey_levels(classes) or count > max(255, 10 * len(classes)):
        count, table = max(len(classes), 2), {**_ranks(classes), **table}
    shifted = (f"dataset.classes={count - 1}", "dataset.zero_is_unlabelled=true")
    note = "Raise the count if some classes do not occur, or give their names."
    if count > 2 and not table:
        if classes[0] == 1:
            return Advice(shifted, note)
        note += f"\nIf 0 means unlabelled, use instead: {for_shell(*shifted)}"
    note += (
        f"\nIf another value is void, add {for_shell('dataset.label_map={VALUE:ignore}')}. If the "
        "values are instance ids, use dataset.objects=true instead of the count."
    )
    label_map = [dataset_override("label_map", table)] if table else []
    return Advice((f"dataset.classes={count}", *label_map), note)


def _objects_advice(
    dataset: Pairs, splits: Sequence[LabelStatistics], counts: ValueCounts
) -> Advice | None:
    is_blurred = _is_black_and_white(counts) and len(counts.values) < 200
    if len(counts.pixels) < 4 or is_blurred:
        return None
    commonest = max(n for value, n in counts.masks.items() if value not in NO_OBJECT)
    are_rare = commonest <= RARE_SHARE * sum(split.samples for split in splits)
    if not _are_instance_ids(list(filter(None, map(_regions, _some_masks(splits)))), are_rare):
        return None
    overrides = ["dataset.objects=true"]
    if counts.values[-1:] == [255] and 254 not in counts.values and not counts.colours:
        overrides.append("dataset.ignore_label=255")
    if splits[0].labels.num_classes > 2:
        overrides.append("dataset.classes=2")
    note = (
        "Each value is one connected region, so the masks seem to hold instance ids, which all "
        "become the foreground. If the values are classes, give dataset.classes instead."
    )
    return Advice(tuple(overrides), note)


def _are_instance_ids(masks: list[list[Region]], are_rare: bool) -> bool:
    """Nearly every id must be one connected region. The ids must also be many, or count up from 1.

    `are_rare` says that each value is in only a small share of the dataset's masks.
    """
    if not masks:
        return False
    values, areas, is_connected, touches_background = np.concatenate(masks).T
    if is_connected.mean() < NEARLY_ALL:
        return False
    sizes, distinct = set(map(len, masks)), len(set(values))
    # Classes usually touch one another. Nested ones, such as a tumour in an organ, always do.
    are_apart = touches_background.mean() >= NEARLY_ALL
    # Tiles of a numbered image hold a few ids each. Unlike classes, none of those ids is common.
    is_tiled = are_rare and are_apart and len(values) >= 2 * len(masks)
    is_scattered = is_tiled or distinct >= NEARLY_ALL * len(values)
    if max(sizes) >= MANY_OBJECTS or (distinct >= MANY_OBJECTS and is_scattered):
        return bool(np.median(areas) > 1)  # Single pixels are noise.
    count_from_one = all(max(value for value, *_ in mask) == len(mask) for mask in masks)
    return bool(are_apart and count_from_one and len(sizes) > 1 and max(sizes) > 2)


def _some_masks(splits: Sequence[LabelStatistics]) -> Iterator[Array]:
    """Decode a few masks from across the splits, cropped if large."""
    samples = [(split.index.source, int(at)) for split in splits for at in split.positions]
    pixels, side = 0, int(PIXELS_PROBED**0.5) // 2
    for source, position in samples[:: -(-len(samples) // MASKS_PROBED) or 1]:
        with suppress(DataError):
            yield (mask := codes(source.raw_mask(position)[:side, :side]))
            if (pixels := pixels + mask.size) > PIXELS_PROBED:
                return


def _regions(mask: Array) -> list[Region]:
    from scipy import ndimage  # Slow to import, and not needed for a dataset without faults.

    values = np.unique(mask[mask > 0])
    if len(values) > mask.size // 8:  # This is a photograph, not a mask.
        return []
    ranks = np.searchsorted(values, mask, side="right")
    beside_background = set(np.unique(mask[ndimage.binary_dilation(mask == 0)]).tolist())
    regions = []
    for value, box in zip(values.tolist(), ndimage.find_objects(ranks), strict=True):
        areas = np.bincount(ndimage.label(mask[box] == value, np.ones((3, 3)))[0].ravel())[1:]
        is_connected = areas.max() >= MAIN_COMPONENT * areas.sum()
        regions.append((value, areas.sum(), is_connected, value in beside_background))
    return regions


def _unknown_label_advice(
    dataset: DataSet, splits: Sequence[LabelStatistics], counts: ValueCounts
) -> Advice | None:
    """Suggest one fix for all the unknown mask values, unless they seem to be strays."""
    labels, often = splits[0].labels, DELIBERATE_SHARE * sum(split.samples for split in splits)
    if labels.stored_colours or labels.soft or labels.name != "custom":
        return None
    if classes_are_colours(splits) and counts.colours:
        return Advice(note="Some masks have a palette. Run check without dataset.classes.")
    if colours := counts.colours:
        return _colour_advice(colours) if max(counts.masks[c] for c in colours) >= often else None
    if isinstance(dataset, Pairs) and (objects := _objects_advice(dataset, splits, counts)):
        return objects
    values, count, known = counts.values, labels.num_classes, meanings(labels)
    unknown = [value for value in values if value not in known]
    if unknown and unknown[0] < 0:
        return Advice(note=f"Labels cannot be negative. Save such pixels as {labels.ignore_label}.")
    # seglab itself maps 255 to 1 in binary masks. Any other mapping is the user's own.
    remapped = any(pair[0] != pair[1] and pair != (255, 1) for pair in labels.stored_values)
    # The error of each mask already gives both meanings of 255 in a binary dataset.
    if remapped or not 0 < len(unknown) <= MOST_COLOURS or set(values) <= BINARY_VALUES:
        return None
    if max(counts.masks[value] for value in unknown) < often:
        return None
    ignored = for_shell(dataset_override("label_map", dict.fromkeys(unknown, "ignore")))
    note = f"Add the missing classes to dataset.classes, or leave them out with {ignored}."
    classes = [value for value in values if len(values) == count or value != labels.ignore_label]
    if unknown == [count]:
        shift = "If the classes count from 1, add dataset.zero_is_unlabelled=true."
        note = f"{shift} {note}" if 0 in values else shift
    elif len(classes) == count:
        numbered = for_shell(dataset_override("label_map", _ranks(classes)))
        note = f"If {describe(classes)} are the classes, add {numbered}."
    return Advice(note=f"The masks hold {describe(values)}. {note}")


def describe(items: Sequence[Value | str], most: int = VALUES_LISTED) -> str:
    """List values, colours or names on one line, with consecutive values as a range like 0..11."""
    runs: list[list[Value | str]] = []
    for item in items:
        if not (isinstance(item, int) and runs and runs[-1][-1] == item - 1):
            runs.append([])
        runs[-1].append(item)
    parts = [f"{run[0]}..{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    more = sum(map(len, runs[most:]))
    return ", ".join(parts[:most] or ["nothing"]) + (f" and {more:,} more" if more else "")


def _is_black_and_white(counts: ValueCounts) -> bool:
    """Whether the masks seem binary but blurred: mostly near 0 or 255, with many greys between."""
    values = counts.values
    if len(values) < FEWEST_GREYS or values[0] != 0 or values[-1] != 255:
        return False
    extremes = sum(counts.pixels[value] for value in values if not 16 <= value < 240)
    return extremes > counts.pixels.total() / 2 and values[-2] > 200


def _are_grey_levels(values: Sequence[int]) -> bool:
    """Return whether mask values are widely spaced grey levels, such as 0, 128 and 255."""
    gaps = [high - low for low, high in pairwise(values)]
    return values[-1] <= 255 and min(gaps, default=0) >= 10 and max(gaps) <= 4 * min(gaps)


def _ranks(values: Sequence[int]) -> dict[int, int]:
    return {value: rank for rank, value in enumerate(values) if value != rank}


def colour_overrides(colours: Sequence[Colour]) -> list[str]:
    if len(colours) > MOST_COLOURS:
        return []
    entries = (f"class{n}:[{r},{g},{b}]" for n, (r, g, b) in enumerate(colours))
    return [f"dataset.colours={{{','.join(entries)}}}"]
