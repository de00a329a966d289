"""Signs that a dataset is misread although all its files decode. They hold for every format.

Each check is a query on the dataset index. `dataset.accept` turns off those that the user names.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import mode
from typing import Literal, NamedTuple

import numpy as np

from seglab.core.errors import Fault
from seglab.core.formatting import for_shell
from seglab.datasets import cityscapes
from seglab.datasets.layers import Layers
from seglab.index.dataset_index import meanings
from seglab.index.labels import LabelStatistics, mask_value_counts
from seglab.index.pixels import class_spans, outside_range
from seglab.index.records import FEW_COLOURS
from seglab.labels import is_background_name
from seglab.sources.base import DataSet, Doubt
from seglab.sources.user_dataset import UserDataSet

Severity = Literal["error", "warning"]

LARGE_SHARE = 0.1
"""A sign counts once it shows in more than this share of a split's samples."""
PHOTO_COLOURS = 32
"""An image that shows this many colours on a coarse grid is no drawing and no mask."""


JPEG_MASK, BLENDED_MASK = "mask saved as JPEG", "smoothly resized mask"
IGNORED_MASK = "wholly ignored mask"


class Misread(NamedTuple):
    """One sign of misread data, with the samples that show it."""

    severity: Severity
    kind: str
    positions: Sequence[int]
    detail: str | Callable[[int], str]
    """What is wrong with each of the samples, or a function of the sample's position."""
    fix: str
    is_of_mask: bool = False
    """Whether the file to name is the mask, and not the image."""

    def fault(self, split: LabelStatistics, position: int) -> Fault:
        """Describe the sample at `position`."""
        detail = self.detail if isinstance(self.detail, str) else self.detail(position)
        image, mask, *_ = split.index.source.stored(position)
        return Fault(self.kind, ((self.is_of_mask and mask) or image).name, detail, self.fix)


def misreads(dataset: DataSet, split: LabelStatistics) -> Iterator[Misread]:
    """Yield every sign that a split is misread, except those that `dataset.accept` lists."""
    for doubt, check in CHECKS.items():
        if doubt not in dataset.accept:
            override = for_shell(f"dataset.accept=[{','.join((*dataset.accept, doubt))}]")
            for found in check(dataset, split):
                yield found._replace(fix=f"{found.fix}\nIf this is as intended, add {override}.")
    if dataset.nodata is not None:
        yield from _nodata_as_class(dataset, split)
        yield from _validity_files(split)
    yield from (sign for sign in (*damaged_masks(split), *_doubtful_masks(split)) if sign.positions)


def damaged_masks(split: LabelStatistics) -> Iterator[Misread]:
    """Find masks whose values were blended by JPEG compression or by smooth resizing."""
    is_jpeg = split.index.records.samples["jpeg_mask"]
    fix = (
        "JPEG changes labels near every border. Export the masks again from the annotations, as "
        "PNG; converting these files keeps the damage."
    )
    yield _of_masks(JPEG_MASK, split.where(split.damaged & is_jpeg), "is a JPEG", fix)
    fix = (
        "These masks look smoothly resized, or were once saved as JPEG, which turns borders into "
        "other classes. Export them again as PNG, and resize masks only by nearest neighbour."
    )
    detail = "has in-between values along its borders"
    yield _of_masks(BLENDED_MASK, split.where(split.damaged & ~is_jpeg), detail, fix)


def _doubtful_masks(split: LabelStatistics) -> Iterator[Misread]:
    """Find masks that hold no labels, a model's predictions, or Cityscapes' train ids."""
    fix = "They add nothing to training or to the score. Label them or remove them."
    yield _of_masks(IGNORED_MASK, split.wholly_ignored, "has no labelled pixel", fix)
    fix = (
        "A score on these masks shows agreement with that model, not with the ground truth. "
        "Correct them, or keep them out of val and test."
    )
    predicted = split.where(split.index.records.samples["predicted_mask"])
    yield _of_masks("mask is a prediction", predicted, "is as `seglab predict` wrote it", fix)
    if split.labels.name in (cityscapes.CITYSCAPES.name, cityscapes.CITYSCAPES_20.name):
        flags = np.fromiter(
            map(cityscapes.look_like_train_ids, mask_value_counts(split.index)), bool
        )
        detail = "holds only 0..18 and is mostly void: train ids"
        yield Misread(
            "error", "train ids", split.where(flags), detail, cityscapes.TRAIN_IDS_FIX, True
        )


def _of_masks(kind: str, positions: Sequence[int], detail: str, fix: str) -> Misread:
    return Misread("warning", kind, positions, detail, fix, is_of_mask=True)


def _blank_images(dataset: DataSet, split: LabelStatistics) -> Iterator[Misread]:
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
            severity: Severity = "error" if 2 * len(blank) > split.samples else "warning"
            yield Misread(severity, "blank image", blank, detail, fix)


def _mask_images(dataset: DataSet, split: LabelStatistics) -> Iterator[Misread]:
    """Find masks that are read as images: among photographs, or paired with themselves."""
    samples, values = split.index.records.samples, split.index.records.values
    is_plain = (samples["colours"] > 1) & (samples["colours"] <= FEW_COLOURS)
    # Counted before val is held out, which may take all the masks and none of the photographs.
    fewer = min(is_plain.sum(), (samples["colours"] >= PHOTO_COLOURS).sum())
    kind = "mask used as an image"
    if fewer > max(LARGE_SHARE * len(samples), 1) and (plain := split.where(is_plain)):
        detail = f"has at most {FEW_COLOURS} colours, like a mask, among photographs"
        fix = "Move the masks out of the folders of images, or list only the images."
        yield Misread("error", kind, plain, detail, fix)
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
            yield Misread("error" if are_copies else "warning", kind, alike, detail, fix)


def _clipped_classes(dataset: DataSet, split: LabelStatistics) -> Iterator[Misread]:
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
            severity: Severity = "error" if len(numbers) > 1 else "warning"
            fix = f"For a range that covers every class, add {override}."
            yield Misread(severity, "clipped class", positions, detail, fix)


def _empty_masks(dataset: DataSet, split: LabelStatistics) -> Iterator[Misread]:
    """Find mask files that hold only background. They are often true, so they stop nothing.

    Annotation formats ask the user instead, through their option `unlabelled`. `Layers` cannot,
    since only decoding shows that a layer is empty.
    """
    labels, rows = split.labels, split.class_rows
    is_undecided = isinstance(dataset, Layers) and dataset.unlabelled != "background"
    if not isinstance(dataset, UserDataSet) or (
        hasattr(dataset, "unlabelled") and not is_undecided
    ):
        return
    background = (labels.background or 0) if labels.num_classes == 2 else labels.background
    is_object = (rows["class"] != background) & (rows["class"] < labels.num_classes)
    empty = np.setdiff1d(rows["sample"][rows["class"] == background], rows["sample"][is_object])
    has_masks = split.index.records.samples["mask_read"].any()
    if has_masks and max(LARGE_SHARE * split.samples, 2) < len(empty) < split.samples:
        fix = (
            "These images are learnt as background. Labelling tools also export an empty mask for "
            "each image that nobody has labelled yet: remove any such pairs."
        )
        yield Misread("warning", "no object", empty.tolist(), "has an empty mask", fix)


def _misplaced_masks(dataset: DataSet, split: LabelStatistics) -> Iterator[Misread]:
    """Find masks that lie elsewhere on the map than their images. seglab pairs them by pixel."""

    def detail(position: int) -> str:
        image, mask, *_ = split.index.source.stored(position)
        return f"has a mask that {mask and mask.misplacement(image)}"

    if positions := split.where(split.index.records.samples["misplaced_mask"]):
        fix = (
            "seglab lays masks on images pixel by pixel. Put each mask on its image's grid:\n"
            "rio warp MASK.tif NEW.tif --like IMAGE.tif --src-nodata 255 --dst-nodata 255"
        )
        yield Misread("error", "georeferences differ", positions, detail, fix)


def _nodata_as_class(dataset: DataSet, split: LabelStatistics) -> Iterator[Misread]:
    """Find masks whose declared nodata value is read as a class that the user has not named."""
    labels, records, count = split.labels, split.index.records, split.labels.num_classes
    values = split.rows(records.values)
    values = values[values["key"] == records.samples["mask_nodata_value"][values["sample"]]]
    mapped = getattr(dataset, "label_map", None) or {}
    if labels.soft or labels.name != "custom" or getattr(dataset, "class_file", None):
        return
    for value in np.unique(values["key"]).tolist():
        number = meanings(labels).get(value, labels.ignore_label)
        # GIS tools often declare the background as nodata. Of two classes, it must be one.
        if number == labels.ignore_label or value in mapped or count == 2:
            continue
        if is_background_name(name := labels.names[number]):
            continue
        others = [f"dataset.label_map={{{value}:ignore}}"]
        if value == 0 and name == "class 0":
            others = [f"dataset.classes={count - 1}", "dataset.zero_is_unlabelled=true"]
        as_class = for_shell(f"dataset.label_map={{{value}:{number}}}")
        fix = f"If it is unlabelled, add {for_shell(*others)}. If it is a class, add {as_class}."
        detail = f"has a mask that declares {value} as nodata, but {value} is read as '{name}'"
        positions = values["sample"][values["key"] == value].tolist()
        yield Misread("error", "nodata or class", positions, detail, fix)


def _validity_files(split: LabelStatistics) -> Iterator[Misread]:
    """Find GeoTIFFs whose nodata pixels are marked in a .msk file, which seglab does not read."""
    located = split.where(split.index.records.samples["georeferenced"])
    files = split.index.source.files
    if positions := [at for at in located if any(Path(f"{f}.msk").exists() for f in files(at))]:
        fix = (
            "Move the marks into each file: gdal_translate --config GDAL_TIFF_INTERNAL_MASK YES "
            "OLD.tif NEW.tif\nOr train on all pixels, with dataset.nodata=null."
        )
        detail = "has its nodata pixels marked in a .msk file, which seglab does not read"
        yield Misread("error", "nodata in a side file", positions, detail, fix)


CHECKS: dict[Doubt, Callable[[DataSet, LabelStatistics], Iterator[Misread]]] = {
    "blank_images": _blank_images,
    "mask_images": _mask_images,
    "clipped_classes": _clipped_classes,
    "empty_masks": _empty_masks,
    "georeferences": _misplaced_masks,
}
