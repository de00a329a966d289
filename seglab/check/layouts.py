"""From the names of a folder's files to the tool that wrote them, and how to read them."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from seglab.datasets.cityscapes import Cityscapes
from seglab.datasets.coco import Coco, coco_files
from seglab.datasets.common.annotation_paths import near_top
from seglab.datasets.folder import Pairs
from seglab.datasets.labelme import Labelme, labelme_files
from seglab.datasets.rle import RunLengths, run_tables
from seglab.datasets.yolo import Yolo, has_outline_files
from seglab.sources.base import DataSet
from seglab.sources.split_names import splits_of_values
from seglab.sources.storage import SPLIT_FOLDERS, Folder

LABEL_STUDIO = re.compile(r"task-\d+-annotation-\d+-by-")
LABEL_STUDIO_FIX = (
    "The masks are named by task number, which does not say whose image they are. Export the "
    "project as COCO with its images, or name each mask IMAGE_CLASS.png and use dataset=layers."
)
VOC_NAME = re.compile(r"20(0[7-9]|1[0-2])_\d{6}\.png")
VOC_FOLDERS = {"images": "JPEGImages", "masks": "SegmentationClass"}
VOC_LISTS = "ImageSets/Segmentation"
PUBLISHED = {
    "ade20k": (r"annotations/(\w+/)?ADE_(train|val)_\d{8}\.png", "images", "annotations"),
    "camvid": (r"trainannot/0001TP_\d{6}\.png", "{split}", "{split}annot"),
}
"""A file that gives a data set away, and where its config looks for images and masks."""


@dataclass(frozen=True)
class Layout:
    """One way in which a folder may be read."""

    name: str
    options: Mapping[str, object] = field(default_factory=dict)
    group: str = "folder"
    kind: type[DataSet] = Pairs
    preset: Mapping[str, object] = field(default_factory=dict)
    """What the group's config sets, as far as finding the files needs it."""
    note: str = ""
    is_readable: bool = True
    """If not, `note` says what to do."""


def tool_layouts(store: Folder, images: Sequence[str]) -> Iterator[Layout]:
    """The layouts that tools and published data sets give themselves away by, likeliest first."""
    if any(LABEL_STUDIO.match(posixpath.basename(name)) for name in images):
        yield Layout("Label Studio's brush export", note=LABEL_STUDIO_FIX, is_readable=False)
    yield from _published(store, images)
    for folder in store.matches("SegmentationClass*")[:1] or store.matches("*/JPEGImages"):
        yield from _voc_style(store, posixpath.dirname(folder))
    if coco_files(store):
        yield Layout("COCO's JSON", group="coco", kind=Coco)
    if labelme_files(store):
        yield Layout("labelme's files", group="labelme", kind=Labelme)
    if run_tables(store):
        yield Layout("run lengths in a table", group="rle", kind=RunLengths)
        yield Layout("run lengths along the rows", {"order": "rows"}, "rle", RunLengths)
    if has_outline_files(store, images):
        yield Layout("YOLO's text files", group="yolo", kind=Yolo)


def _published(store: Folder, image_names: Sequence[str]) -> Iterator[Layout]:
    if store.matches("gtFine*") and store.matches("leftImg8bit*"):
        yield Layout("Cityscapes", group="cityscapes", kind=Cityscapes)
    for group, (pattern, images, masks) in PUBLISHED.items():
        if any(map(re.compile(pattern).fullmatch, image_names)):
            folders = {"images": images, "masks": masks}
            yield Layout(f"the {group} download", folders, group, preset=folders | {"classes": 255})
    if store.matches("annotations/trimaps"):
        lists = {"train": "annotations/trainval.txt", "test": "annotations/test.txt"}
        options = {
            "masks": "annotations/trimaps",
            **{split: file for split, file in lists.items() if store.matches(file)},
            "classes": ("background", "animal"),
            "label_map": {1: 1, 2: 0, 3: "ignore"},
        }
        yield Layout("Oxford's pets", options, note="The band around each animal is ignored.")
    for home in ("", "VOC2012/", "VOCdevkit/VOC2012/"):
        masks_found = store.loose_files(f"{home}SegmentationClass")
        if masks_found and all(map(VOC_NAME.fullmatch, masks_found)):
            inside = (home,) if home else ()
            preset = {**VOC_FOLDERS, "lists": VOC_LISTS, "inside": inside, "classes": 21}
            if more := _with_sbd(store, home):
                yield Layout(
                    "PASCAL VOC with SBD's masks", VOC_FOLDERS | more, "voc", Pairs, preset
                )
            yield Layout("PASCAL VOC", VOC_FOLDERS, "voc", Pairs, preset)


def sbd_options(dataset: Pairs) -> dict[str, str]:
    """The options that add SBD's masks, if VOC is read without them although they are there."""
    is_plain = dataset.scheme == "voc" and not dataset.train
    return _with_sbd(Folder(dataset.folder()), "") if is_plain else {}


def _with_sbd(store: Folder, home: str) -> dict[str, str]:
    patterns = ("ImageSets/*/train_aug.txt", "ImageSets/*/trainaug.txt", "train_aug.txt")
    lists = [name for pattern in patterns for name in store.matches(home + pattern)]
    if not lists or not store.matches(f"{home}SegmentationClassAug"):
        return {}
    return {"masks": "SegmentationClassAug", "train": lists[0].removeprefix(home)}


def _voc_style(store: Folder, home: str) -> Iterator[Layout]:
    """VOC's folders with other classes, as CVAT and labelme export them."""
    home = home and f"{home}/"
    for masks in ("SegmentationClassAug", "SegmentationClassPNG", "SegmentationClass"):
        if not store.holds_images(home + masks):
            continue
        lists = _voc_lists(store, home + VOC_LISTS)
        if masks.endswith("Aug") and (more := _with_sbd(store, home)):
            lists["train"] = home + more["train"]
        options: dict[str, object] = {"images": f"{home}JPEGImages", "masks": home + masks}
        name = "VOC's folders"
        if store.matches(f"{home}labelmap.txt"):
            name, options["colours"] = "CVAT's mask export", Path(home, "labelmap.txt")
        yield Layout(name, options | lists)
        if lists.pop("test", None):  # Test images often have no masks.
            yield Layout(name, options | lists)


def _voc_lists(store: Folder, folder: str) -> dict[str, object]:
    stems = [name[:-4] for name in store.loose_files(folder) if name.endswith(".txt")]
    stems = [stem for stem in stems if store.read(f"{folder}/{stem}.txt").data.strip()]
    splits = splits_of_values(stems)
    # CVAT names a list after each subset, and `default` if there is none.
    splits |= {s: "train" for s in stems if s not in splits and not re.search("train|val|aug", s)}
    if not {"train", "val"} & {*splits.values()} and "trainval" in stems:
        splits["trainval"] = "train"
    lists: dict[str, object] = {}
    for split in SPLIT_FOLDERS:
        if files := tuple(f"{folder}/{stem}.txt" for stem in stems if splits.get(stem) == split):
            lists[split] = files if files[1:] else files[0]
    return lists if "train" in lists else {}


def class_tables(store: Folder) -> list[str]:
    """The files near the root whose names say that they list classes or colours."""
    names = (name for level in near_top(store, (".csv", ".txt")) for name in level)
    about_classes = re.compile(r"[^/]*(class|colou?r|labelmap)[^/]*$", re.IGNORECASE)
    return list(filter(about_classes.search, names))
