"""Finds errors and warnings in a dataset's index, for `seglab check` and before training.

Some are signs that a dataset is misread although all its files decode. They hold for every format.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mode
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.formatting import counted, for_shell
from seglab.datasets import cityscapes
from seglab.datasets.layers import Layers
from seglab.index.dataset_index import meanings
from seglab.index.labels import LabelStatistics, all_values, mask_value_counts
from seglab.index.pixels import class_spans, outside_range
from seglab.index.records import FEW_COLOURS
from seglab.inspection import advice
from seglab.labels import Colour, is_background_name
from seglab.sources.base import DataSet, Doubt
from seglab.sources.source import Source
from seglab.sources.user_dataset import UserDataSet
from seglab.splits.splits import Splits

if TYPE_CHECKING:
    from seglab.data.module import DataModule

log = logging.getLogger(__name__)

MAX_ERRORS = 256
"""`precheck` stops after this many errors, because describing one means reading its file again."""
LARGE_SHARE = 0.1
"""A sign counts once it shows in more than this share of a split's samples."""
PHOTO_COLOURS = 32
"""An image that shows this many colours on a coarse grid is no drawing and no mask."""
JPEG_MASK, BLENDED_MASK = "mask saved as JPEG", "smoothly resized mask"
IGNORED_MASK = "wholly ignored mask"
DAMAGE_FIX = (
    "JPEG and smooth resizing change the labels near borders. Export the masks again from the "
    "annotations, as PNG, and resize them only by nearest neighbour.\nOr add "
    f"{advice.THRESHOLD} for black and white masks, or dataset.others=ignore for colour masks."
)


@dataclass(frozen=True)
class SampleFault(Fault):
    """A fault in one sample, with the split that holds the sample and its position there."""

    source: Source = field(compare=False, repr=False)
    position: int = field(compare=False)


class Sign(NamedTuple):
    """One sign of misread data, with the samples that show it."""

    kind: str
    positions: Sequence[int]
    detail: str
    fix: str
    is_error: bool = False
    is_of_mask: bool = False
    """Whether the file to name is the mask, and not the image."""

    def faults(self, split: LabelStatistics) -> Iterator[SampleFault]:
        """Describe each of the samples. This reads their files."""
        for position in self.positions:
            image, mask, *_ = (source := split.index.source).stored(position)
            file = ((self.is_of_mask and mask) or image).name
            yield SampleFault(self.kind, file, self.detail, self.fix, source, position)


def label_statistics(splits: Splits, source: Source) -> LabelStatistics:
    return LabelStatistics(splits.index(source), source.positions)


def precheck(data: DataModule) -> None:
    """Check the train and val splits before training. Raise DataError on errors; log warnings."""
    dataset, names = data.dataset, ("train", "val") if data.validates else ("train",)
    train, *_ = splits = [label_statistics(data.splits, data.source(name)) for name in names]
    skipped = "unreadable" if dataset.skip_unreadable else None
    found = (fault for fault in sample_errors(splits) if fault.kind != skipped)
    if errors := [*itertools.islice(found, MAX_ERRORS), *nothing_to_learn(train)]:
        raise DataError.of(*dict.fromkeys(advice.advised(errors, dataset, splits)[0]))
    for split in splits:
        signs = list(itertools.islice(misreads(dataset, split), MAX_ERRORS))
        found = (fault for sign in signs if sign.is_error for fault in sign.faults(split))
        if errors := list(itertools.islice(found, MAX_ERRORS)):
            raise DataError.of(*errors)
        for sign in signs:
            if sign.kind != IGNORED_MASK:
                _warn(sign.faults(split), len(sign.positions))
    if len(shown := np.flatnonzero(train.class_counts)) == 1:
        message = "Every label in train is '%s', so a perfect score would mean nothing."
        log.warning(message, train.labels.names[shown[0]])
    for warnings in (list(ignored_values(splits)), dataset.unused_files()):
        _warn(warnings, len(warnings))


def _warn(faults: Iterable[Fault], count: int) -> None:
    """Log the first of `count` faults."""
    for fault in itertools.islice(faults, 1):
        more = f", and {count - 1:,} more likewise" if count > 1 else ""
        log.warning("%s %s%s. %s", fault.file, fault.detail, more, fault.fix)


def sample_errors(splits: Sequence[LabelStatistics]) -> Iterator[Fault]:
    """Yield the errors of single samples, tracing unknown mask values to any damage to the mask."""
    yield from _palette_errors(splits)
    for split in splits:
        index, positions = split.index, split.where(split.index.may_have_faults)
        causes = {at: sign for sign in _damaged_masks(split) for at in sign.positions}
        for at, faults in zip(positions, index.map(index.faults, positions), strict=True):
            for fault in faults:
                if fault.kind in advice.UNKNOWN_KINDS and (cause := causes.get(at)):
                    detail = f"{cause.detail}; {fault.detail}"
                    fault = replace(fault, kind=cause.kind, detail=detail, fix=cause.fix)
                yield SampleFault(**vars(fault), source=index.source, position=at)


def _palette_errors(splits: Sequence[LabelStatistics]) -> Iterator[Fault]:
    """Find masks that store one colour under different indices, as after a PNG optimiser."""
    colours = sorted({colour for split in splits for colour, _ in split.palette})
    table = for_shell(*advice.colour_overrides(colours)) or "dataset.colours=table.csv"
    fix = (
        f"If the colours are the classes, read those: {table}\n"
        "If the stored numbers are, save the masks as grey, or all with one palette."
    )
    first: dict[Colour, tuple[int, Source, int]] = {}
    for split in splits:
        details = {}
        for (colour, number), at in split.palette.items():
            expected, source, other = first.setdefault(colour, (number, split.index.source, at))
            if number != expected:
                details[at] = f"stores {colour} as {number}, but {source.id(other)} as {expected}"
        for at, detail in details.items():
            yield from Sign("palettes disagree", [at], detail, fix, is_of_mask=True).faults(split)


def ignored_values(splits: Sequence[LabelStatistics]) -> Iterator[Fault]:
    """Yield a warning for each mask value that `dataset.others=ignore` drops, commonest first."""
    if not splits[0].labels.ignores_others:
        return
    counts, known = all_values(splits), meanings(splits[0].labels)
    fix = "They count in neither loss nor scores, because dataset.others is ignore."
    for value, pixels in counts.pixels.most_common():
        if value not in known and (isinstance(value, tuple) or value >= 0):
            extent = f"{counted(pixels, 'pixel')} in {counted(counts.masks[value], 'mask')}"
            yield Fault("ignored strays", str(value), f"is no class, and is on {extent}", fix)


def nothing_to_learn(train: LabelStatistics) -> Iterator[Fault]:
    """Yield an error if the train split has under two classes once ignored pixels are removed."""
    labels, shown, values = train.labels, np.flatnonzero(train.class_counts), all_values([train])
    if len(shown) > 1 or not train.ignored_pixels or train.where(train.index.unknown_labels):
        return
    found = f"its masks hold only {advice.describe(values.colours or values.values)}"
    fix = "Check dataset.masks and the options that ignore labels: a model needs two classes."
    if not len(shown):
        yield Fault("no labelled pixels", "train split", f"{found}, which is ignored", fix)
    elif labels.name == "custom":
        if values.values == [0, 255] and 255 not in dict(labels.stored_values):
            fix = f"If 255 is a class, add {for_shell('dataset.label_map={255:1}')}."
        detail = f"{found}, so everything but {labels.names[shown[0]]} would be ignored"
        yield Fault("ignored foreground", "train split", detail, fix)


def misreads(dataset: DataSet, split: LabelStatistics) -> Iterator[Sign]:
    """Yield every sign that a split is misread, except those that `dataset.accept` lists."""
    for doubt, check in CHECKS.items():
        if doubt not in dataset.accept:
            override = for_shell(f"dataset.accept=[{','.join((*dataset.accept, doubt))}]")
            for found in check(dataset, split):
                yield found._replace(fix=f"{found.fix}\nIf this is as intended, add {override}.")
    if dataset.nodata is not None:
        yield from _nodata_as_class(dataset, split)
        yield from _validity_files(split)
    for sign in (*_damaged_masks(split), *_doubtful_masks(split)):
        if sign.positions:
            yield sign._replace(is_of_mask=True)


def _damaged_masks(split: LabelStatistics) -> Iterator[Sign]:
    is_jpeg = split.index.records.samples["jpeg_mask"]
    yield Sign(JPEG_MASK, split.where(split.damaged & is_jpeg), "is a JPEG", DAMAGE_FIX)
    detail = "has in-between values along its borders"
    yield Sign(BLENDED_MASK, split.where(split.damaged & ~is_jpeg), detail, DAMAGE_FIX)


def _doubtful_masks(split: LabelStatistics) -> Iterator[Sign]:
    """Find masks that hold no labels, a model's predictions, or Cityscapes' train ids."""
    fix = "They add nothing to training or to the score. Label them or remove them."
    yield Sign(IGNORED_MASK, split.wholly_ignored, "has no labelled pixel", fix)
    fix = "Correct them, or keep them out of val and test: they are not the ground truth."
    predicted = split.where(split.index.records.samples["predicted_mask"])
    yield Sign("mask is a prediction", predicted, "is as `seglab predict` wrote it", fix)
    if split.labels.name in (cityscapes.CITYSCAPES.name, cityscapes.CITYSCAPES_20.name):
        flags = map(cityscapes.look_like_train_ids, mask_value_counts(split.index))
        positions, detail = split.where(np.fromiter(flags, bool)), "holds only 0..18: train ids"
        yield Sign("train ids", positions, detail, cityscapes.TRAIN_IDS_FIX, is_error=True)


def _blank_images(dataset: DataSet, split: LabelStatistics) -> Iterator[Sign]:
    """Find images that are all of the same one colour. Images of different colours may be meant."""
    records = split.index.records
    flat = np.array(split.where(records.samples["colours"] == 1), int)
    rows = records.moments["sample"].searchsorted(flat)[:, None] + np.arange(dataset.channels)
    colours = list(map(tuple, records.moments["numbers"][rows, 0].tolist()))
    commonest = mode(colours) if colours else None
    same = [at for at, colour in zip(flat.tolist(), colours, strict=True) if colour == commonest]
    fix = "The model sees nothing in these images. Check that they are the files you mean."
    for blank, detail in (
        (same, "is blank after decoding"),
        (outside_range(split), "lies wholly outside dataset.pixel_range, so it is blank"),
    ):
        if len(blank) > max(LARGE_SHARE * split.samples, 1):
            yield Sign("blank image", blank, detail, fix, is_error=2 * len(blank) > split.samples)


def _mask_images(dataset: DataSet, split: LabelStatistics) -> Iterator[Sign]:
    """Find masks that are read as images: among photographs, or paired with themselves."""
    samples, values = split.index.records.samples, split.index.records.values
    is_plain = (samples["colours"] > 1) & (samples["colours"] <= FEW_COLOURS)
    # Counted before val is held out, which may take all the masks and none of the photographs.
    fewer = min(is_plain.sum(), (samples["colours"] >= PHOTO_COLOURS).sum())
    if fewer > max(LARGE_SHARE * len(samples), 1) and (plain := split.where(is_plain)):
        detail = f"has at most {FEW_COLOURS} colours, like a mask, among photographs"
        fix = "Move the masks out of the folders of images, or list only the images."
        yield Sign("mask used as an image", plain, detail, fix, is_error=True)
    elif samples["mask_read"].any():
        # A recoloured mask has as many pixels of its commonest colour as the mask has.
        commonest = np.zeros(len(samples))
        np.maximum.at(commonest, values["sample"], values["pixels"])
        pixels = samples["main_colour"] * samples["size"].prod(axis=1)
        alike = split.where(is_plain & (pixels.round() == commonest))
        if 2 * len(alike) > split.samples:
            are_copies = (samples["file"] == samples["labels"])[alike].all()
            detail = "shows only the regions of its mask, so the score would mean nothing"
            fix = "Check that dataset.images finds the images, and not the masks."
            yield Sign("mask used as an image", alike, detail, fix, is_error=are_copies)


def _clipped_classes(dataset: DataSet, split: LabelStatistics) -> Iterator[Sign]:
    """Find classes of which most pixels lie outside the pixel range in every channel."""
    if dataset.pixel_range is None:
        return
    low, high = np.reshape(dataset.pixel_range, (-1, 2)).T
    by_colour: dict[bytes, list[int]] = {}
    spans, rows = class_spans(split), split.class_rows
    for number, span in spans.items():
        if (side := (span[:, 1] > high).astype(int) - (span[:, 1] < low)).all():
            by_colour.setdefault(side.tobytes(), []).append(number)
    for numbers in by_colour.values():
        if numbers != [split.labels.background]:
            names = " and ".join(f"'{split.labels.names[number]}'" for number in numbers)
            detail = f"shows {names}, which dataset.pixel_range clips to one flat colour"
            ends = np.concatenate([*spans.values(), low, high], axis=None)
            override = for_shell(f"dataset.pixel_range=[{ends.min():g},{ends.max():g}]")
            positions = np.unique(rows["sample"][np.isin(rows["class"], numbers)]).tolist()
            fix = f"For a range that covers every class, add {override}."
            yield Sign("clipped class", positions, detail, fix, is_error=len(numbers) > 1)


def _empty_masks(dataset: DataSet, split: LabelStatistics) -> Iterator[Sign]:
    """Find mask files that hold only background. They are often true, so they stop nothing.

    Annotation formats ask the user instead, through their option `unlabelled`. `Layers` cannot,
    since only decoding shows that a layer is empty.
    """
    labels, rows = split.labels, split.class_rows
    is_undecided = isinstance(dataset, Layers) and dataset.unlabelled != "background"
    has_files = isinstance(dataset, UserDataSet) and not hasattr(dataset, "unlabelled")
    if not (has_files or is_undecided) or not split.index.records.samples["mask_read"].any():
        return
    background = (labels.background or 0) if labels.num_classes == 2 else labels.background
    is_object = (rows["class"] != background) & (rows["class"] < labels.num_classes)
    empty = np.setdiff1d(rows["sample"][rows["class"] == background], rows["sample"][is_object])
    if max(LARGE_SHARE * split.samples, 2) < len(empty) < split.samples:
        fix = "These images are learnt as background. Remove any that are just not labelled yet."
        yield Sign("no object", empty.tolist(), "has an empty mask", fix)


def _misplaced_masks(dataset: DataSet, split: LabelStatistics) -> Iterator[Sign]:
    fix = (
        "seglab lays masks on images pixel by pixel. Put each mask on its image's grid:\n"
        "rio warp MASK.tif NEW.tif --like IMAGE.tif --src-nodata 255 --dst-nodata 255"
    )
    for position in split.where(split.index.records.samples["misplaced_mask"]):
        image, mask, *_ = split.index.source.stored(position)
        detail = f"has a mask that {mask and mask.misplacement(image)}"
        yield Sign("georeferences differ", [position], detail, fix, is_error=True)


def _nodata_as_class(dataset: DataSet, split: LabelStatistics) -> Iterator[Sign]:
    """Find masks whose declared nodata value is read as a class that the user has not named."""
    labels, records, count = split.labels, split.index.records, split.labels.num_classes
    # GIS tools often declare the background as nodata. Of two classes, it must be one.
    if count == 2 or labels.name != "custom" or getattr(dataset, "class_file", None):
        return
    values, mapped = split.rows(records.values), getattr(dataset, "label_map", None) or {}
    values = values[values["key"] == records.samples["mask_nodata_value"][values["sample"]]]
    for value in np.unique(values["key"]).tolist():
        number = meanings(labels).get(value, count)
        if number >= count or value in mapped or is_background_name(name := labels.names[number]):
            continue
        others = [f"dataset.label_map={{{value}:ignore}}"]
        if value == 0 and name == "class 0":
            others = [f"dataset.classes={count - 1}", "dataset.zero_is_unlabelled=true"]
        as_class = for_shell(f"dataset.label_map={{{value}:{number}}}")
        fix = f"If it is unlabelled, add {for_shell(*others)}. If it is a class, add {as_class}."
        detail = f"has a mask that declares {value} as nodata, but {value} is read as '{name}'"
        positions = values["sample"][values["key"] == value].tolist()
        yield Sign("nodata or class", positions, detail, fix, is_error=True)


def _validity_files(split: LabelStatistics) -> Iterator[Sign]:
    located = split.where(split.index.records.samples["georeferenced"])
    files = split.index.source.files
    if positions := [at for at in located if any(Path(f"{f}.msk").exists() for f in files(at))]:
        fix = (
            "Move the marks into each file: gdal_translate --config GDAL_TIFF_INTERNAL_MASK YES "
            "OLD.tif NEW.tif\nOr train on all pixels, with dataset.nodata=null."
        )
        detail = "has its nodata pixels marked in a .msk file, which seglab does not read"
        yield Sign("nodata in a side file", positions, detail, fix, is_error=True)


CHECKS: dict[Doubt, Callable[[DataSet, LabelStatistics], Iterator[Sign]]] = {
    "blank_images": _blank_images,
    "mask_images": _mask_images,
    "clipped_classes": _clipped_classes,
    "empty_masks": _empty_masks,
    "georeferences": _misplaced_masks,
}
