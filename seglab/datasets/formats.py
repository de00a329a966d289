"""Lists the dataset formats, and finds out which of them reads a folder.

A new format is a module in this package with a reader and a `detect` function, an entry below, a
name in `seglab.parts`, and a YAML file in `conf/seglab/dataset`.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from seglab.core.errors import DataError, SeglabError
from seglab.datasets import cityscapes, coco, folder, known_layouts, labelme, layers, rle, yolo
from seglab.datasets.classification import detection as classification
from seglab.datasets.classification.dataset import ClassificationData
from seglab.datasets.common.detection import Candidate, DataFolder
from seglab.sources.base import DataSet
from seglab.sources.source import NO_CLASSES, Source

BY_SIGNATURE = (
    cityscapes.detect,
    known_layouts.detect,
    coco.detect,
    labelme.detect,
    rle.detect,
    yolo.detect,
)
"""For `dataset=folder`: the formats that their files' names or contents identify, in order."""
BY_FOLDER_NAMES = (folder.detect, layers.detect)
"""Tried next: the formats that can only be guessed from the folders that hold the images."""
OWN_OPTIONS = {rle.RunLengths: rle.detect, ClassificationData: classification.detect}
"""For any other `dataset=`: the readers whose `detect` can suggest options."""
MASKS_TRIED = 8


class Detection(NamedTuple):
    """A candidate that has been tried."""

    candidate: Candidate
    failure: str | None = None
    """Why the candidate does not read the folder. None if it does."""
    faults: int = 0


def detect_format(given: DataSet) -> Detection | None:
    """Return the best way to read the folder of a dataset, or else the likeliest failed one."""
    if type(given) is folder.Pairs and given.scheme == "custom":
        return _detect_any_format(given)
    for reader, detect in OWN_OPTIONS.items():
        if type(given) is reader:
            return _best(_try_all(detect(DataFolder(given)), given))
    return None


def _detect_any_format(given: folder.Pairs) -> Detection | None:
    contents = DataFolder(given)
    as_layers = layers.detect_in(contents, given.images, given.masks)
    if _mostly_pairs(given):  # Then the folders are right, but the extra masks may be layers.
        tried = _try_all(as_layers, given)
        return _best([each for each in tried if each.failure is None and not each.faults])
    tried = _try_all((c for detect in BY_SIGNATURE for c in detect(contents)), given)
    # After a known layout has failed, a guess at the same folders would ignore its list files.
    if all(each.failure and each.candidate.reader is not folder.Pairs for each in tried):
        guesses = [candidate for detect in BY_FOLDER_NAMES for candidate in detect(contents)]
        tried += _try_all([*guesses, *as_layers], given)
    return _best(tried)


def _mostly_pairs(given: DataSet) -> bool:
    """Return whether the user's own options find more samples than faults."""
    samples, faults = 0, set()
    with suppress(SeglabError):
        for split in given.splits():
            source, found = given.scan(split, NO_CLASSES)
            samples += len(source)
            faults.update(found)
    return samples > len(faults)


def _best(tried: list[Detection]) -> Detection | None:
    """Return the first candidate without faults, else the first with some, else the first."""
    return min(tried, key=lambda each: (each.failure is not None, each.faults > 0), default=None)


def _try_all(candidates: Iterable[Candidate], given: DataSet) -> list[Detection]:
    """Try the candidates in order, up to the first that reads the folder without a fault."""
    tried = []
    for candidate in candidates:
        try:
            tried.append(Detection(candidate, faults=_count_faults(candidate, given)))
        except SeglabError as error:
            tried.append(Detection(candidate, failure=str(error)))
            continue
        if not tried[-1].faults:
            break
    return tried


def _count_faults(candidate: Candidate, given: DataSet) -> int:
    """List every split and decode a few masks. Raise DataError if most of that fails."""
    if candidate.needs_user:
        raise DataError(candidate.note)
    dataset = candidate.dataset(given)
    scans = {split: dataset.scan(split) for split in dataset.splits()}
    faults = list(dict.fromkeys(fault for _, found in scans.values() for fault in found))
    if "train" not in scans or sum(len(source) for source, _ in scans.values()) <= len(faults):
        raise DataError.of(*faults) if faults else DataError("There is no train split.")
    _try_masks(scans["train"][0])
    return len(faults)


def _try_masks(source: Source) -> None:
    decode = source.mask if source.labels.num_classes else source.raw_mask
    indices, errors = range(0, len(source), max(1, len(source) // MASKS_TRIED)), []
    for index in indices:
        try:
            if source.stored(index).mask is not None:
                decode(index)
        except DataError as error:
            errors.append(error)
    if 2 * len(errors) > len(indices):
        raise errors[0]
