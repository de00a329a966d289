"""The classes of Cityscapes (Cordts et al., 2016), and the two schemes that train on them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from seglab.labels import Colour, LabelScheme

LABEL_IDS = range(34)
TRAIN_IDS_FIX = "Restore the original labelIds files, or read train ids with dataset=folder."


class CityscapesClass(NamedTuple):
    """A class that the benchmark scores. Its train id is its position in `CLASSES`."""

    label_id: int
    name: str
    category: str
    colour: Colour
    instance_size: float | None = None
    """The mean area of an instance, by which the benchmark weights iIoU."""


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
"""The benchmark's 19 classes; every other label id is ignored."""

CITYSCAPES_20 = LabelScheme(
    name="cityscapes20",
    names=("void", *CITYSCAPES.names),
    colours=((0, 0, 0), *CITYSCAPES.colours),
    stored_values=tuple((label_id, TRAIN_IDS.get(label_id, -1) + 1) for label_id in LABEL_IDS),
    void_class=0,
)
"""The scheme of Cerebras Model Zoo, which trains on void as class 0."""


def look_like_train_ids(pixels: Mapping[Any, int]) -> bool:
    """Whether masks with so many pixels of each value hold train ids, and not label ids.

    Read as label ids, the road and buildings of train ids are kinds of void that are rarely big.
    """
    if not pixels.keys() <= set(range(len(CLASSES))):
        return False
    void = {value: count for value, count in pixels.items() if value not in TRAIN_IDS}
    road_and_buildings, total = void.get(0, 0) + void.get(2, 0), sum(pixels.values())
    return len(void) >= 3 and sum(void.values()) >= total / 2 and road_and_buildings >= total / 4
