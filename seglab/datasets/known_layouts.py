"""Detects the published datasets and the tools' mask exports that `folder.Pairs` reads."""

import itertools
import posixpath
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from seglab.core.errors import Fault
from seglab.core.formatting import dataset_override
from seglab.datasets.common.detection import Candidate, DataFolder
from seglab.datasets.folder import Pairs
from seglab.sources.base import DataSet
from seglab.sources.split_names import splits_of_values
from seglab.sources.storage import SPLIT_FOLDERS, Folder

LABEL_STUDIO = re.compile(r"task-\d+-annotation-\d+-by-")
LABEL_STUDIO_FIX = (
    "The masks are named by task number, which does not identify their images. Export the "
    "project as COCO with its images, or name each mask IMAGE_CLASS.png and use dataset=layers."
)
VOC_NAME = re.compile(r"20(0[7-9]|1[0-2])_\d{6}\.png")
VOC_FOLDERS = {"images": "JPEGImages", "masks": "SegmentationClass"}
VOC_LISTS = "ImageSets/Segmentation"
PUBLISHED = {
    "ade20k": (r"annotations/(\w+/)?ADE_(train|val)_\d{8}\.png", "images", "annotations"),
    "camvid": (r"trainannot/0001TP_\d{6}\.png", "{split}", "{split}annot"),
}
"""By config group: a path that only this dataset has, and the group's `images` and `masks`."""


def detect(folder: DataFolder) -> Iterator[Candidate]:
    """Recognise Label Studio, ADE20K, CamVid, Oxford-IIIT Pet and VOC by their file names."""
    store = folder.store
    if any(LABEL_STUDIO.match(posixpath.basename(name)) for name in folder.images):
        description = "Label Studio's brush export"
        yield Candidate(description, "folder", Pairs, note=LABEL_STUDIO_FIX, needs_user=True)
    for group, (pattern, images, masks) in PUBLISHED.items():
        if any(map(re.compile(pattern).fullmatch, folder.images)):
            folders = {"images": images, "masks": masks}
            preset = folders | {"classes": 255}  # Any count that accepts the masks' values.
            yield Candidate(f"the {group} download", group, Pairs, folders, preset)
    if store.matches("annotations/trimaps"):
        lists = {"train": "annotations/trainval.txt", "test": "annotations/test.txt"}
        options = {
            "masks": "annotations/trimaps",
            **{split: file for split, file in lists.items() if store.matches(file)},
            "classes": ("background", "animal"),
            "label_map": {1: 1, 2: 0, 3: "ignore"},
        }
        note = "The band around each animal is ignored."
        yield Candidate("Oxford's pets", "folder", Pairs, options, note=note)
    yield from _pascal_voc(store)
    for inner in store.matches("SegmentationClass*")[:1] or store.matches("*/JPEGImages"):
        yield from _voc_style(store, inner.removesuffix(posixpath.basename(inner)))


def unused_sbd_masks(dataset: DataSet) -> list[Fault]:
    """Return a warning if `dataset=voc` is read without SBD's extra masks, though they exist."""
    is_plain_voc = isinstance(dataset, Pairs) and dataset.scheme == "voc" and not dataset.train
    if not is_plain_voc or not (options := _sbd_options(Folder(dataset.folder()), "")):
        return []
    overrides = shlex.join(itertools.starmap(dataset_override, options.items()))
    fix = f"To train on SBD's masks too, add {overrides}"
    return [Fault("longer list", str(dataset.folder() / options["train"]), "is not used", fix)]


def _pascal_voc(store: Folder) -> Iterator[Candidate]:
    for home in ("", "VOC2012/", "VOCdevkit/VOC2012/"):
        masks = store.loose_files(f"{home}SegmentationClass")
        if masks and all(map(VOC_NAME.fullmatch, masks)):
            preset = {**VOC_FOLDERS, "lists": VOC_LISTS, "inside": (home,), "classes": 21}
            if sbd := _sbd_options(store, home):
                yield Candidate("PASCAL VOC with SBD", "voc", Pairs, VOC_FOLDERS | sbd, preset)
            yield Candidate("PASCAL VOC", "voc", Pairs, VOC_FOLDERS, preset)


def _sbd_options(store: Folder, home: str) -> dict[str, str]:
    patterns = ("ImageSets/*/train_aug.txt", "ImageSets/*/trainaug.txt", "train_aug.txt")
    lists = [name for pattern in patterns for name in store.matches(home + pattern)]
    if not lists or not store.matches(f"{home}SegmentationClassAug"):
        return {}
    return {"masks": "SegmentationClassAug", "train": lists[0].removeprefix(home)}


def _voc_style(store: Folder, home: str) -> Iterator[Candidate]:
    """Yield the readings of VOC's folders with other classes, as CVAT and labelme export them."""
    for masks in ("SegmentationClassAug", "SegmentationClassPNG", "SegmentationClass"):
        if not store.holds_images(home + masks):
            continue
        lists = _voc_lists(store, home + VOC_LISTS)
        if masks.endswith("Aug") and (sbd := _sbd_options(store, home)):
            lists["train"] = home + sbd["train"]
        options: dict[str, object] = {"images": f"{home}JPEGImages", "masks": home + masks}
        description = "VOC's folders"
        if store.matches(f"{home}labelmap.txt"):
            description, options["colours"] = "CVAT's mask export", Path(home, "labelmap.txt")
        yield Candidate(description, "folder", Pairs, options | lists)
        if lists.pop("test", None):  # Test images often have no masks.
            yield Candidate(description, "folder", Pairs, options | lists)


def _voc_lists(store: Folder, folder: str) -> dict[str, object]:
    """Return the `train`, `val` and `test` options for the non-empty list files in a folder."""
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
