"""List the supported dataset formats, and detect which of them a data folder is in.

To add a format, write a module in this package with a dataset class and a `detect` function. Then
add an entry in `DETECTORS`, a name in `seglab.parts`, and a YAML file in `conf/seglab/dataset`.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeGuard

import numpy as np

from seglab.core.console import quiet
from seglab.core.errors import DataError, SeglabError
from seglab.datasets import (
    cityscapes,
    coco,
    cvat,
    folder,
    geojson,
    label_studio,
    labelme,
    layers,
    rle,
    unsupported,
    yolo,
)
from seglab.datasets.classification import dataset as classification
from seglab.datasets.classification.dataset import ClassificationData
from seglab.datasets.common.format_detection import Candidate, DataFolder
from seglab.datasets.common.mask_options import MaskedData
from seglab.datasets.folder import Pairs
from seglab.sources.base import DataSet
from seglab.sources.source import NO_CLASSES, Source
from seglab.sources.split_names import OF_MASKS, splits_of_values
from seglab.sources.storage import SPLIT_FOLDERS, Folder

DETECTORS = (cityscapes, coco, label_studio, cvat, geojson, labelme, rle, yolo, layers, folder)
"""The modules whose `detect` is tried, in order. The last two guess from the folder layout."""
VOC_FOLDERS = {"images": "JPEGImages", "masks": "SegmentationClass"}
VOC_LISTS = "ImageSets/Segmentation"
PUBLISHED: dict[str, tuple[str, dict[str, object]]] = {
    "ade20k": (r"annotations/(\w+/)?ADE_(train|val)_\d{8}\.png", {"masks": "annotations"}),
    "camvid": (r"trainannot/0001TP_\d{6}\.png", {"images": "{split}", "masks": "{split}annot"}),
    "voc": (
        r"((VOCdevkit/)?VOC2012/)?SegmentationClass/20(0[7-9]|1[0-2])_\d{6}\.png",
        {**VOC_FOLDERS, "lists": VOC_LISTS, "inside": ("VOCdevkit/VOC2012", "VOC2012")},
    ),
}
"""For each preset's name: a regex for a file that only its data has, and where its files are."""
MASKS_TRIED, MOST_MASKS_TRIED = 8, 64


class Detection(NamedTuple):
    """A guess at a folder's dataset format, and the error from trying it, if it failed."""

    candidate: Candidate
    failure: DataError | None = None


def detect_format(given: DataSet) -> Detection | None:
    """Guess what would read the folder of `given`: the first guess that works, else the first."""
    if isinstance(given, cityscapes.Cityscapes) and (error := _listing_error(given)):
        # This includes the default, `dataset=demo`, when the user has given nothing but a root.
        if error.faults:
            return None
        pairs = Candidate("images and masks", "folder", Pairs)
        found = detect_format(dataset := pairs.dataset(given))
        return found if found or _listing_error(dataset) else _first_readable([pairs], given)
    contents = DataFolder(given)
    found = _supported_format(contents)
    if not (error := found.failure if found else _listing_error(given)):
        return found
    finds_nothing = not found and _is_plain_folder(given) and not error.faults
    files = contents.store.files(".", lambda name: True)
    if contents.images and not finds_nothing:
        # Only the files at fault count, or a leftover project file or archive would hide the fault.
        faulty, describe = {fault.file for fault in error.faults}, contents.store.describe
        files = [name for name in files if describe(name) in faulty or describe(name) in str(error)]
    if other := unsupported.detect(contents, files):
        return Detection(other)
    return _classification(contents) if finds_nothing else found


def _is_plain_folder(given: DataSet) -> TypeGuard[Pairs]:
    """Whether a dataset is `dataset=folder` itself, and not a preset of it such as `voc`."""
    return type(given) is Pairs and given.scheme == "custom"


def _supported_format(contents: DataFolder) -> Detection | None:
    """Try the formats that seglab reads. A format that the user chose is never replaced."""
    given = contents.given
    if type(given) is rle.RunLengths:
        return _first_readable(rle.detect(contents), given)
    if type(given) is ClassificationData:
        return _first_readable(classification.detect(contents), given)
    if not _is_plain_folder(given):
        return None
    found = _first_readable(layers.detect_in(contents, given.images, given.masks), given)
    if found and not found.failure:
        return found
    if not _listing_error(given):
        # The files pair up, so another format only helps if it knows what the mask values mean.
        named = itertools.chain(cityscapes.detect(contents), yolo.detect(contents))
        found = None if given.has_classes else _first_readable(named, given)
        return None if found and found.failure else found
    # Do not fall back from a known layout to a generic guess, which would ignore its split lists.
    guesses = itertools.chain.from_iterable(module.detect(contents) for module in DETECTORS)
    return _first_readable(list(_known_layouts(contents)) or guesses, given) or found


def _classification(contents: DataFolder) -> Detection | None:
    """Try `dataset=classification` for `dataset=folder`, which has found no masks."""
    given = contents.given
    folders = Candidate("images in class folders", "classification", ClassificationData)
    with suppress(SeglabError):
        tables = classification.detect(DataFolder(dataset := folders.dataset(given)))
        if found := _first_readable(tables, given):
            return found
        if not any(map(OF_MASKS.search, contents.images)):
            source = dataset.open("train")
            if len(set(map(source.label, range(len(source))))) > 1:
                return Detection(folders)
    return None


def _refuse_dicom(source: Source) -> None:
    """Raise DataError for a split of DICOM files, which are listed but cannot be decoded."""
    if len(source) and (file := source.files(0)[0]).suffix.lower() == ".dcm":
        raise DataError(f"{file} is a DICOM file.")


def _listing_error(given: DataSet) -> DataError | None:
    """Return the error of the user's options, unless they give more usable samples than faults."""
    samples, faults, error = 0, set(), None
    try:
        labels = NO_CLASSES if isinstance(given, MaskedData) else given.labels()
        for split in given.splits():
            source, found = given.listing(split, labels)
            _refuse_dicom(source)
            samples += len(source)
            faults.update(found)
    except SeglabError as raised:
        error = DataError(str(raised))
    return None if samples > len(faults) else error or DataError.of(*faults)


def _first_readable(candidates: Iterable[Candidate], given: DataSet) -> Detection | None:
    failed = None
    for candidate in candidates:
        try:
            if candidate.needs_user:
                raise DataError(candidate.note)
            with quiet("seglab.datasets"):
                _try_reading(candidate.dataset(given))
        except SeglabError as error:
            failed = failed or Detection(candidate, DataError(str(error)))
        else:
            return Detection(candidate)
    return failed


def _try_reading(dataset: DataSet) -> None:
    """Raise DataError if most files of a guessed format fail, or most of a few training masks."""
    scans = {split: dataset.scan(split) for split in dataset.splits()}
    faults = list(dict.fromkeys(fault for _, found in scans.values() for fault in found))
    if "train" not in scans or sum(len(source) for source, _ in scans.values()) <= len(faults):
        raise DataError.of(*faults) if faults else DataError("There is no train split.")
    source, errors = scans["train"][0], []
    _refuse_dicom(source)
    decode = source.mask if source.labels.num_classes else source.raw_mask
    labelled = 0  # An empty mask decodes in any format, so it is no evidence.
    for index in np.random.default_rng(0).permutation(len(source))[:MOST_MASKS_TRIED].tolist():
        try:
            labelled += source.stored(index).mask is None or bool(decode(index).any())
        except DataError as error:
            errors.append(error)
        if labelled + len(errors) == MASKS_TRIED:
            break
    if len(errors) > labelled:
        raise errors[0]


def _known_layouts(contents: DataFolder) -> Iterator[Candidate]:
    for group, (pattern, options) in PUBLISHED.items():
        if any(map(re.compile(pattern).fullmatch, contents.images)):
            folders = {key: options.get(key, key) for key in ("images", "masks")}
            preset = {**options, "classes": 255}  # Enough classes for any of the mask values.
            yield Candidate(f"the published {group} dataset", group, Pairs, folders, preset)
    yield from layers.detect_mvtec(contents)
    for images in contents.store.matches("JPEGImages") or contents.store.matches("*/JPEGImages"):
        yield from _voc_style(contents.store, images.removesuffix("JPEGImages"))


def _voc_style(store: Folder, home: str) -> Iterator[Candidate]:
    """Suggest options for data in the Pascal VOC layout, whose images are in `<home>JPEGImages`."""
    options: dict[str, object] = {"images": f"{home}JPEGImages"}
    if is_cvat := bool(store.matches(f"{home}labelmap.txt")):
        options["colours"] = Path(home, "labelmap.txt")
    files = store.files(home + VOC_LISTS, lambda name: name.endswith(".txt"))
    lists = {Path(file).stem: file for file in files if store.read(file).data.strip()}
    # CVAT names a list after each subset, which may have any name. `trainval` repeats other lists.
    splits = {stem: "train" for stem in lists if not re.search("train|val|aug", stem)}
    splits |= splits_of_values(lists)
    if "trainval" in lists and not {"train", "val"} & set(splits.values()):
        splits["trainval"] = "train"
    if not is_cvat:  # Benchmarks list their test images, but do not publish the masks.
        splits = {stem: split for stem, split in splits.items() if split != "test"}
    for split in SPLIT_FOLDERS if "train" in splits.values() else ():
        if named := tuple(lists[stem] for stem in splits if splits[stem] == split):
            options[split] = named if len(named) > 1 else named[0]
    description = "CVAT's mask export" if is_cvat else "VOC's folders"
    for masks in (f"{home}SegmentationClassPNG", f"{home}SegmentationClass"):
        if store.holds_images(masks):
            yield Candidate(description, "folder", Pairs, {**options, "masks": masks})
