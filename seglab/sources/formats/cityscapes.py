"""Cityscapes as it is downloaded: unpacked, or still in its two zip files."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from seglab.errors import ConfigError, DataError, Fault
from seglab.labels import LabelScheme
from seglab.sample import Array
from seglab.sources.base import DataSet
from seglab.sources.cityscapes_labels import (
    CITYSCAPES,
    CITYSCAPES_20,
    CLASSES,
    TRAIN_IDS_FIX,
    look_like_train_ids,
)
from seglab.sources.files import FileSource
from seglab.sources.segmentation.pairing import Side, pair
from seglab.sources.source import NO_CLASSES, Reading, Source
from seglab.sources.storage import Archive, Folder, Store, without_suffix

IMAGES, MASKS = "leftImg8bit", "gtFine"
IMAGE_SUFFIX = "_leftImg8bit"
MASK_SUFFIX = "_gtFine_labelIds"
INSTANCE_SUFFIX = "_gtFine_instanceIds"
MASKS_PROBED = 16


class CityscapesSource(FileSource):
    """A split of Cityscapes, which also has instance ids."""

    def instances(self, index: int) -> Array:
        """Label id times 1000 plus a serial number on each instance, and the label id elsewhere."""
        store, names = self.columns[1]
        blob = store.read(names[index].replace(MASK_SUFFIX, INSTANCE_SUFFIX))
        return self.reading.decoder.mask(blob, NO_CLASSES)


@dataclass(frozen=True, kw_only=True)
class Cityscapes(DataSet):
    """The fine annotations, as 19 classes plus ignore, or as 20 with void as class 0."""

    num_classes: Literal[19, 20] = 19

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fields.extras or self.fields.matting:
            raise ConfigError("extra dense maps and matting need dataset=folder or tfrecord.")

    def labels(self) -> LabelScheme:
        return CITYSCAPES if self.num_classes == 19 else CITYSCAPES_20

    def splits(self) -> tuple[str, ...]:
        return ("train", "val")

    def _scan(self, split: str, reading: Reading) -> tuple[Source, list[Fault]]:
        sides = [
            self._side("picture", IMAGES, split, IMAGE_SUFFIX),
            self._side("labelIds file", MASKS, split, MASK_SUFFIX),
        ]
        columns, faults = pair(sides, "Unpack or download both archives again.")
        source = CityscapesSource(reading, columns)
        return source, faults + _train_id_faults(source)

    def _side(self, kind: str, part: str, split: str, suffix: str) -> Side:
        store, base = self._store(part), f"{part}/{split}"
        names = store.pictures(base)
        if part == MASKS:
            names = [name for name in names if without_suffix(name).endswith(suffix)]
        return Side(kind, store, base, names, suffix)

    def _store(self, part: str) -> Store:
        root, download = self.folder(), f"{part}_trainvaltest"
        for folder in (root, root / download):
            if (folder / part).is_dir():
                return Folder(folder)
        if (root / f"{download}.zip").is_file():
            return Archive(root / f"{download}.zip")
        raise DataError(f"{root} has neither {part}/ nor {download}.zip. {self._where_to_get_it()}")

    def _no_such_split(self, split: str) -> str:
        if split != "test":
            return super()._no_such_split(split)
        return (
            "Cityscapes keeps the labels of its test split secret, so it cannot be scored here. "
            "Score split=val, or run `seglab predict` on leftImg8bit/test and upload the result."
        )

    def _where_to_get_it(self) -> str:
        return (
            "Register at https://www.cityscapes-dataset.com, put leftImg8bit_trainvaltest.zip and "
            "gtFine_trainvaltest.zip in one folder, and give it as dataset.root=FOLDER or in "
            "CITYSCAPES_DATASET. There is no need to unpack them."
        )


def _train_id_faults(source: Source) -> list[Fault]:
    pixels: Counter[int] = Counter()
    for mask in itertools.islice(source.spread_masks(), MASKS_PROBED):
        if mask.max() >= len(CLASSES):
            return []  # Label ids, or else 255, which `encode` reports with its file.
        values, counts = np.unique(mask, return_counts=True)
        pixels.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
    if not look_like_train_ids(pixels):
        return []
    blob = source.stored(0).mask
    detail = "this mask and others hold only 0..18 and are mostly void: they look like train ids"
    return [Fault("train ids", blob.name if blob else source.id(0), detail, TRAIN_IDS_FIX)]
