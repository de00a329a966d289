"""Tries the layouts that a folder's files suggest, and advises the first that reads them."""

import dataclasses
import shlex
import statistics
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from seglab.check.folder_guesses import folder_layouts, layered
from seglab.check.layouts import Layout, tool_layouts
from seglab.check.mask_advice import IN_COLOUR, Advice, hides_colours, mask_advice
from seglab.check.reading import check_split
from seglab.check.split_check import SplitCheck, check_mask
from seglab.core.errors import DataError, Fault, SeglabError
from seglab.core.formatting import as_override
from seglab.datasets.folder import Pairs
from seglab.datasets.labelme import Labelme
from seglab.datasets.layers import Layers, LayerSource
from seglab.labels import LabelScheme
from seglab.sources.base import DataSet
from seglab.sources.source import NO_CLASSES, Source
from seglab.sources.storage import SPLIT_FOLDERS, Folder

OTHER_LAYOUT = "another layout"
MASKS_TRIED = 8
MOST_OVERLAP = 0.6
OVERLAP = (
    "The masks of an image cover much the same pixels, as those of two annotators do. Choose one "
    "with dataset.masks or dataset.mask_suffix. If they are classes, use dataset=layers."
)


class Trial(NamedTuple):
    """A layout under which the folder can be listed."""

    layout: Layout
    dataset: DataSet
    overrides: list[str]
    unwanted: list[str]
    """Options that the user gave, and that this layout does not take."""
    faults: int


def layout_advice(dataset: Pairs, mostly_pairs: bool, threads: int) -> tuple[Fault, Advice] | None:
    """What the folder holds, if not what the options say. If `mostly_pairs`, only layers count."""
    store = Folder(dataset.folder(), dataset.output_dir and dataset.output_dir.resolve())
    as_layers = [layered(dataset.images, dataset.masks)]
    refusals: list[tuple[Layout, str]] = []
    if mostly_pairs:
        trial = _best(as_layers, dataset)[0]
        trial = None if trial is None or trial.faults else trial
    else:
        names = store.images(".")
        trial, refusals = _best(tool_layouts(store, names), dataset)
        # A guess at the folders would pass over the lists and tables that go with them.
        if trial is None and not any(layout.kind is Pairs for layout, _ in refusals):
            trial, more = _best([*folder_layouts(store, names), *as_layers], dataset)
            refusals += more
    if trial is not None:
        is_as_given = not trial.overrides
        return None if is_as_given else _worded(trial.layout, _advice(trial, threads), store)
    for layout, reason in refusals[:1]:
        if layout.is_readable and not _overrides(layout, _options(dataset)):
            return None
        if layout.is_readable and reason != OVERLAP:
            reason = f"To read it, add {shlex.join(_overrides(layout, {}))}\nBut first: {reason}"
        return _worded(layout, Advice((), reason), store)
    return None


def _best(layouts: Iterable[Layout], given: Pairs) -> tuple[Trial | None, list[tuple[Layout, str]]]:
    """The first layout with no faults, or else with few, and why the others were refused."""
    faulty, refusals = None, []
    for layout in layouts:
        try:
            trial = _try(layout, given)
        except SeglabError as error:
            if layout.kind is not Layers or str(error) == OVERLAP:
                refusals.append((layout, str(error)))
            continue
        if not trial.faults:
            return trial, refusals
        faulty = faulty or trial
    return faulty, refusals


def _worded(layout: Layout, advice: Advice, store: Folder) -> tuple[Fault, Advice]:
    return Fault(OTHER_LAYOUT, str(store.root), f"holds {layout.name}", advice.fix), advice


def _try(layout: Layout, given: Pairs) -> Trial:
    if not layout.is_readable:
        raise DataError(layout.note)
    typed = {key: v for key, v in _options(given).items() if v != _options(Pairs())[key]}
    defaults = _options(layout.kind())
    if layout.kind in (Labelme, Layers):  # Their configs take no lists.
        defaults = {key: value for key, value in defaults.items() if key not in SPLIT_FOLDERS}
    options = {**layout.preset, **{key: v for key, v in typed.items() if key in defaults}}
    dataset = layout.kind(**{**options, **layout.options})
    if isinstance(dataset, Layers) and not dataset.is_layered:
        raise DataError("Each image has one mask.")
    scans = {split: dataset.scan(split) for split in dataset.splits()}
    faults = list(dict.fromkeys(fault for _, found in scans.values() for fault in found))
    if "train" not in scans or sum(len(source) for source, _ in scans.values()) <= len(faults):
        raise DataError.of(*faults) if faults else DataError("There is no train split.")
    _try_masks(scans["train"][0])
    unwanted = [key for key in typed if key not in {*defaults, "output_dir", "channel_files"}]
    return Trial(layout, dataset, _overrides(layout, defaults | options), unwanted, len(faults))


def _options(dataset: DataSet) -> dict[str, Any]:
    return {field.name: getattr(dataset, field.name) for field in dataclasses.fields(dataset)}


def _overrides(layout: Layout, already: Mapping[str, object]) -> list[str]:
    group = [] if layout.group == "folder" else [f"dataset={layout.group}"]
    return group + [as_override(k, v) for k, v in layout.options.items() if v != already.get(k)]


def _try_masks(source: Source) -> None:
    indices = range(0, len(source), max(1, len(source) // MASKS_TRIED))
    failed = [faults for index in indices if (faults := check_mask(source, index).faults)]
    if 2 * len(failed) > len(indices):
        raise DataError.of(*failed[0])
    if not isinstance(source, LayerSource):
        return
    overlaps = []
    for index in indices:
        with suppress(DataError, ValueError):
            overlaps.append(source.overlap(index))
    if statistics.median([share for share in overlaps if share is not None] or [0]) > MOST_OVERLAP:
        raise DataError(OVERLAP)


def _advice(trial: Trial, threads: int) -> Advice:
    dataset, overrides, note = trial.dataset, trial.overrides, trial.layout.note
    if not dataset.has_classes:
        read = partial(_read_masks, dataset, threads)
        if hides_colours((checks := read(NO_CLASSES)).values()):
            checks = read(IN_COLOUR)
        meaning = mask_advice(dataset, checks)
        if not meaning.overrides:
            return meaning
        overrides, note = [*overrides, *meaning.overrides], meaning.note
    if trial.unwanted:
        keys = ", ".join(f"dataset.{key}" for key in trial.unwanted)
        return Advice((), f"Leave out {keys}, and add {shlex.join(overrides)}\n{note}".strip())
    return Advice(tuple(overrides), note)


def _read_masks(dataset: DataSet, threads: int, labels: LabelScheme) -> dict[str, SplitCheck]:
    sources = {split: dataset.scan(split, labels)[0] for split in dataset.splits()}
    return {split: check_split(split, sources[split], threads, check_mask) for split in sources}
