"""List the supported dataset formats, and detect which of them a data folder is in.

To add a format, write a module in this package with a dataset class and a `detect` function. Then
add an entry in `DETECTORS`, a name in `seglab.parts`, and a YAML file in `conf/seglab/dataset`.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from seglab.core.errors import DataError, SeglabError
from seglab.datasets import cityscapes, coco, folder, labelme, layers, rle, yolo
from seglab.datasets.classification import format_detection as classification
from seglab.datasets.classification.dataset import ClassificationData
from seglab.datasets.common.format_detection import Candidate, DataFolder
from seglab.datasets.folder import Pairs
from seglab.sources.base import DataSet
from seglab.sources.source import NO_CLASSES
from seglab.sources.split_names import splits_of_values
from seglab.sources.storage import SPLIT_FOLDERS, Folder

DETECTORS = (cityscapes, coco, labelme, rle, yolo, layers, folder)
"""The format modules whose `detect` is tried, in order, when `dataset=folder` cannot read the data.

The last two have no annotation file to recognise, so they guess from the folder layout.
"""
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
"""How to recognise well-known public datasets, keyed by their `dataset=` name.

Each value is a regex for a file path unique to that dataset, and the options that find its files.
"""
LABEL_STUDIO = re.compile(r"task-\d+-annotation-\d+-by-")
LABEL_STUDIO_FIX = (
    "The masks are named by task number, which does not identify their images. Export the "
    "project as COCO with its images, or name each mask IMAGE_CLASS.png and use dataset=layers."
)
MASKS_TRIED = 8


class Detection(NamedTuple):
    """A guess at a folder's dataset format, and the error from trying it ("" if it worked)."""

    candidate: Candidate
    failure: str = ""


def detect_format(given: DataSet) -> Detection | None:
    """Guess the format and options that would read the folder of the user's dataset, `given`.

    Return the first guess that works. If all fail, return the first, with its error. Return None if
    there is nothing to suggest.
    """
    if type(given) is rle.RunLengths:
        return _first_readable(rle.detect(DataFolder(given)), given)
    if type(given) is ClassificationData:
        return _first_readable(classification.detect(DataFolder(given)), given)
    if type(given) is not Pairs or given.scheme != "custom":
        return None
    contents = DataFolder(given)
    found = _first_readable(layers.detect_in(contents, given.images, given.masks), given)
    if found and not found.failure:
        return found
    if _mostly_pairs(given):
        return None
    # Do not fall back from a known layout to a generic guess, which would ignore its split lists.
    guesses = itertools.chain.from_iterable(module.detect(contents) for module in DETECTORS)
    return _first_readable(list(_known_layouts(contents)) or guesses, given) or found


def _mostly_pairs(given: DataSet) -> bool:
    """Return whether the user's options mostly work: they give more usable samples than errors."""
    samples, faults = 0, set()
    with suppress(SeglabError):
        for split in given.splits():
            source, found = given.listing(split, NO_CLASSES)
            samples += len(source)
            faults.update(found)
    return samples > len(faults)


def _first_readable(candidates: Iterable[Candidate], given: DataSet) -> Detection | None:
    failed = None
    for candidate in candidates:
        try:
            if candidate.needs_user:
                raise DataError(candidate.note)
            _try_reading(candidate.dataset(given))
        except SeglabError as error:
            failed = failed or Detection(candidate, str(error))
        else:
            return Detection(candidate)
    return failed


def _try_reading(dataset: DataSet) -> None:
    """Test a guessed format by listing every split and decoding a few training masks.

    Raise DataError if there is no train split, or if most files or most of those masks fail.
    """
    scans = {split: dataset.scan(split) for split in dataset.splits()}
    faults = list(dict.fromkeys(fault for _, found in scans.values() for fault in found))
    if "train" not in scans or sum(len(source) for source, _ in scans.values()) <= len(faults):
        raise DataError.of(*faults) if faults else DataError("There is no train split.")
    source, errors = scans["train"][0], []
    decode = source.mask if source.labels.num_classes else source.raw_mask
    indices = range(0, len(source), max(1, len(source) // MASKS_TRIED))
    for index in indices:
        try:
            if source.stored(index).mask is not None:
                decode(index)
        except DataError as error:
            errors.append(error)
    if 2 * len(errors) > len(indices):
        raise errors[0]


def _known_layouts(contents: DataFolder) -> Iterator[Candidate]:
    """Yield the `dataset` overrides that read this folder, if its file names are well known."""
    store = contents.store
    if any(map(LABEL_STUDIO.search, contents.images)):
        description = "Label Studio's brush export"
        yield Candidate(description, "folder", Pairs, note=LABEL_STUDIO_FIX, needs_user=True)
    for group, (pattern, options) in PUBLISHED.items():
        if any(map(re.compile(pattern).fullmatch, contents.images)):
            folders = {key: options.get(key, key) for key in ("images", "masks")}
            preset = {**options, "classes": 255}  # Enough classes for any of the mask values.
            yield Candidate(f"the published {group} dataset", group, Pairs, folders, preset)
    for images in store.matches("JPEGImages") or store.matches("*/JPEGImages"):
        yield from _voc_style(store, images.removesuffix("JPEGImages"))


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
