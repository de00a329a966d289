"""Read the Cityscapes dataset from its two downloaded zip files, or unpacked in any folders."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from posixpath import dirname
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from seglab.core.errors import ConfigError, DataError, Fault
from seglab.core.sample import Array
from seglab.datasets.common.class_files import read_colour_table
from seglab.datasets.common.format_detection import Candidate, DataFolder
from seglab.datasets.common.pairing import FileSet, pair
from seglab.datasets.folder import Pairs
from seglab.labels import Colour, LabelScheme
from seglab.sources.base import DataSet
from seglab.sources.files import FileSource
from seglab.sources.source import NO_CLASSES, Reading, Source
from seglab.sources.split_names import split_named_in
from seglab.sources.storage import Archive, Folder, Store, without_suffix

LABEL_IDS = range(34)
TRAIN_IDS_FIX = "Restore the original labelIds files, or read train ids with dataset=folder."


class CityscapesClass(NamedTuple):
    """One of the 19 classes that Cityscapes evaluates. Its train id is its index in `CLASSES`."""

    label_id: int
    name: str
    category: str
    colour: Colour
    instance_size: float | None = None
    """The class's mean instance area in pixels, used to weight the instance-level IoU (iIoU)."""


CLASSES = (
    CityscapesClass(7, "road", "flat", (128, 64, 128)),
    CityscapesClass(8, "sidewalk", "flat", (244, 35, 232)),
    CityscapesClass(11, "building", "construction", (70, 70, 70)),
    CityscapesClass(12, "wall", "construction", (102, 102, 156)),
    CityscapesClass(13, "fence", "construction", (190, 153, 153)),
    CityscapesClass(17, "pole", "object", (153, 153, 153)),
    CityscapesClass(19, "traffic light", "object", (250, 170, 30)),
    CityscapesClass(20, "traffic sign", "object", (220, 220, 0)),
    CityscapesClass(21, "vegetation", "nature", (107, 142, 35)),
    CityscapesClass(22, "terrain", "nature", (152, 251, 152)),
    CityscapesClass(23, "sky", "sky", (70, 130, 180)),
    CityscapesClass(24, "person", "human", (220, 20, 60), 3462.4756337644),
    CityscapesClass(25, "rider", "human", (255, 0, 0), 3930.4788056518),
    CityscapesClass(26, "car", "vehicle", (0, 0, 142), 12794.0202738185),
    CityscapesClass(27, "truck", "vehicle", (0, 0, 70), 27855.1264367816),
    CityscapesClass(28, "bus", "vehicle", (0, 60, 100), 35732.1511111111),
    CityscapesClass(31, "train", "vehicle", (0, 80, 100), 67583.7075812274),
    CityscapesClass(32, "motorcycle", "vehicle", (0, 0, 230), 6298.7200839748),
    CityscapesClass(33, "bicycle", "vehicle", (119, 11, 32), 4672.3249222261),
)

TRAIN_IDS = {entry.label_id: train_id for train_id, entry in enumerate(CLASSES)}

CITYSCAPES = LabelScheme(
    name="cityscapes",
    names=tuple(entry.name for entry in CLASSES),
    colours=tuple(entry.colour for entry in CLASSES),
    stored_values=tuple((label_id, TRAIN_IDS.get(label_id, 255)) for label_id in LABEL_IDS),
)
CITYSCAPES_20 = LabelScheme(
    name="cityscapes20",
    names=("void", *CITYSCAPES.names),
    colours=((0, 0, 0), *CITYSCAPES.colours),
    stored_values=tuple((label_id, TRAIN_IDS.get(label_id, -1) + 1) for label_id in LABEL_IDS),
    void_class=0,
)
"""The 19 Cityscapes classes plus void as a trained class 0, as Cerebras Model Zoo defines them."""


def look_like_train_ids(pixels: Mapping[Any, int]) -> bool:
    """Whether {mask value: pixel count} suggests train ids (0..18), not label ids (0..33).

    As train ids, 0 and 2 are road and building. As label ids, they are rare void classes.
    """
    if not pixels.keys() <= set(range(len(CLASSES))):
        return False
    void = {value: count for value, count in pixels.items() if value not in TRAIN_IDS}
    road_and_buildings, total = void.get(0, 0) + void.get(2, 0), sum(pixels.values())
    return len(void) >= 3 and sum(void.values()) >= total / 2 and road_and_buildings >= total / 4


IMAGES, MASKS = "leftImg8bit", "gtFine"
IMAGE_SUFFIX = "_leftImg8bit"
MASK_SUFFIX = "_gtFine_labelIds"
INSTANCE_SUFFIX = "_gtFine_instanceIds"
FRAME = r"(?:^|/)(?P<city>[a-z-]+)_\d{6}_\d{6}"
FILE_NAMES = {
    IMAGES: re.compile(rf"{FRAME}({IMAGE_SUFFIX})?\.\w+$"),
    MASKS: re.compile(rf"{FRAME}{MASK_SUFFIX}\.\w+$"),
}
SPLIT_OF_CITY = {
    **dict.fromkeys(("frankfurt", "lindau", "munster"), "val"),
    **dict.fromkeys(("berlin", "bielefeld", "bonn", "leverkusen", "mainz", "munich"), "test"),
}
"""The official split of each city that is not in train."""
CVAT_LABELS, ROAD = "label_colors.txt", (CLASSES[0].name, CLASSES[0].colour)


class CityscapesSource(FileSource):
    """The samples of one Cityscapes split, with access to each image's instance ids."""

    def instances(self, index: int) -> Array:
        """Read a sample's instance ids: 1000 * label id + n on object n, else the label id."""
        store, names = self.columns[1]
        blob = store.read(names[index].replace(MASK_SUFFIX, INSTANCE_SUFFIX))
        return self.reading.decoder.mask(blob, NO_CLASSES)


@dataclass(frozen=True, kw_only=True)
class Cityscapes(DataSet):
    """Cityscapes with its fine annotations. Void is ignored, or with 20 classes is class 0."""

    largest_image: ClassVar[int | None] = 2048 * 1024

    num_classes: Literal[19, 20] = 19

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fields.extras or self.fields.matting:
            raise ConfigError("extra inputs and matting need dataset=folder or tfrecord.")

    def labels(self) -> LabelScheme:
        return CITYSCAPES if self.num_classes == 19 else CITYSCAPES_20

    def splits(self) -> tuple[str, ...]:
        return ("train", "val")

    def _scan(self, split: str, reading: Reading) -> tuple[Source, list[Fault]]:
        images = self._file_set("image", IMAGES, split, IMAGE_SUFFIX)
        masks = self._file_set("labelIds file", MASKS, split, MASK_SUFFIX)
        columns, faults = pair([images, masks], "Unpack or download both archives again.")
        source = CityscapesSource(reading, columns)
        with suppress(DataError):  # `seglab evaluate` checks no masks beforehand, so check one.
            if len(source) and (mask := source.raw_mask(0)).max() < len(CLASSES):
                values, counts = np.unique(mask, return_counts=True)
                if look_like_train_ids(dict(zip(values.tolist(), counts.tolist(), strict=True))):
                    file = masks.store.describe(columns[1].names[0])
                    detail = "holds only 0..18 and is mostly void: these look like train ids"
                    faults.append(Fault("train ids", file, detail, TRAIN_IDS_FIX))
        return source, faults

    def _file_set(self, kind: str, part: str, split: str, suffix: str) -> FileSet:
        """List a split's images or masks in the official folder or zip file, or else by name."""
        root, download, base = self.folder(), f"{part}_trainvaltest", f"{part}/{split}"
        stores: list[Store] = [Folder(at) for at in (root, root / download) if (at / base).is_dir()]
        if (archive := root / f"{download}.zip").is_file():
            stores.append(Archive(archive))
        if stores:
            names = stores[0].images(base)
            if part == MASKS:
                names = [name for name in names if without_suffix(name).endswith(suffix)]
            return FileSet(kind, stores[0], base, names, suffix, flat=True)
        matches = filter(None, map(FILE_NAMES[part].search, Folder(root).images(".")))
        by_city = {match.string: SPLIT_OF_CITY.get(match["city"], "train") for match in matches}
        if not by_city:
            raise DataError(
                f"{root} has neither {download}.zip nor files named like "
                f"aachen_000000_000019{suffix}.png. {self._where_to_get_it()}"
            )
        names = [n for n in by_city if split == (split_named_in(dirname(n)) or by_city[n])]
        return FileSet(kind, Folder(root), ".", names, suffix, flat=True)

    def _no_such_split(self, split: str) -> str:
        if split != "test":
            return super()._no_such_split(split)
        return (
            "Cityscapes does not publish the labels of its test split, so it cannot be scored. "
            "Score split=val, or run `seglab predict` on leftImg8bit/test and upload the result."
        )

    def _where_to_get_it(self) -> str:
        return (
            "Register at https://www.cityscapes-dataset.com, put leftImg8bit_trainvaltest.zip and "
            "gtFine_trainvaltest.zip in one folder, and give it as dataset.root=FOLDER or in "
            "CITYSCAPES_DATASET. There is no need to unpack them."
        )


def detect(folder: DataFolder) -> Iterator[Candidate]:
    """Suggest `dataset=cityscapes` if the folder holds the official downloads or mask names."""
    store = folder.store
    is_official = store.matches(f"{MASKS}*") and store.matches(f"{IMAGES}*")
    # CVAT writes this layout for any labels. It lists them by id, and road is the official 7.
    if store.matches(CVAT_LABELS) and read_colour_table(store.path(CVAT_LABELS))[7:8] != [ROAD]:
        options: dict[str, object] = {"images": f"imgsFine/{IMAGES}", "masks": MASKS}
        options |= {"mask_suffix": "_gtFine_color", "colours": Path(CVAT_LABELS)}
        yield Candidate("CVAT's Cityscapes export, with its own labels", "folder", Pairs, options)
    elif is_official or any(map(FILE_NAMES[MASKS].search, folder.images)):
        note = "It has 19 classes, and takes no dataset.classes, dataset.images or dataset.masks."
        yield Candidate("Cityscapes", "cityscapes", Cityscapes, note=note)
