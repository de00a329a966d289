"""Which folders hold the images and which the masks, where no tool's layout says so."""

import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from seglab.check.layouts import Layout
from seglab.check.value_counts import count_values
from seglab.core.errors import DataError, SeglabError
from seglab.datasets.folder import Pairs
from seglab.datasets.layers import Layers
from seglab.sources.decoder import Decoder
from seglab.sources.source import NO_CLASSES
from seglab.sources.storage import PLACEHOLDER, Folder, without_suffix

SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?)(?=$|[^a-z]|annot|mask|label|im)", re.I
)
MASKS = re.compile(r"mask|label|truth|matte|alpha|manual|(?<![a-z])(gt|ann)|seg(?!.*im)", re.I)
IMAGES = re.compile(r"image|img|input|rgb|photo|picture|frame", re.I)
MASK_ENDING = re.compile(r"[_\-. ](masks?|labels?|gt|seg|segmentation)$", re.I)
OPACITY = re.compile(r"alpha|matte", re.I)
MOST_FOLDERS = 12
MOST_MASK_VALUES = 32
LAYERS = "a file or band for each class or object"
LAYERS_NOTE = "Where they overlap, the smaller lies on top. Check the classes that this finds."


def layered(images: str, masks: str) -> Layout:
    """These folders, read as layers."""
    return Layout(LAYERS, {"images": images, "masks": masks}, "layers", Layers, note=LAYERS_NOTE)


def folder_layouts(store: Folder, names: Sequence[str]) -> Iterator[Layout]:
    """Ways to pair the images of a folder with one another."""
    files = {_template(folder): name for folder, name in _one_of_each_folder(names).items()}
    if len(files) <= MOST_FOLDERS:
        masks = [place for place, name in files.items() if _holds_masks(store, place, name)]
        others = [place for place in files if place not in masks]
        images = [place for place in others if IMAGES.search(place)] or others
        yield from _in_two_folders(store, list(itertools.product(images, masks)))
    yield layered("images", "masks")
    endings = Counter(m[0] for name in names if (m := MASK_ENDING.search(without_suffix(name))))
    for ending, _ in endings.most_common(1):
        yield Layout("masks beside their images", _options(".", ".") | {"mask_suffix": ending})
        yield layered(".", ".")


def _in_two_folders(store: Folder, choices: list[tuple[str, str]]) -> Iterator[Layout]:
    paired = [choice for choice in choices if _has_pairs(store, *choice)]
    if paired[1:]:
        ways = "; or ".join(f"{masks} for {images}" for images, masks in paired)
        note = f"The masks could be {ways}. Say which, with dataset.images and dataset.masks."
        yield Layout("several folders that could be the masks", note=note, is_readable=False)
        return
    for choice in paired:
        plain = tuple("/".join(_without_split(place)) for place in choice)
        is_usual = all(
            place.count("/") == 1 and PLACEHOLDER in place.split("/") for place in choice
        )
        images, masks = plain if is_usual else choice
        yield Layout(f"images in {images} and masks in {masks}", _options(images, masks))
    for choice in choices if len(choices) == 1 else paired:
        yield layered(*("/".join(_without_split(place)) for place in choice))


def _options(images: str, masks: str) -> dict[str, object]:
    return {"images": images, "masks": masks} | ({"matting": True} if OPACITY.search(masks) else {})


def _one_of_each_folder(names: Sequence[str]) -> dict[str, str]:
    return {posixpath.dirname(name): name for name in names}


def _template(folder: str) -> str:
    """The folder for any split, down to its last part that says what it holds."""
    parts = SPLIT.sub(PLACEHOLDER, folder).split("/")
    telling = (i for i, p in enumerate(parts) if PLACEHOLDER in p or _kind_by_name(p))
    return "/".join(parts[: max(telling, default=len(parts)) + 1]) or "."


def _kind_by_name(part: str) -> str | None:
    return "masks" if MASKS.search(part) else "images" if IMAGES.search(part) else None


def _without_split(place: str) -> list[str]:
    return [part for part in place.split("/") if part != PLACEHOLDER]


def _holds_masks(store: Folder, place: str, example: str) -> bool:
    if place == ".":
        return False
    if kind := _kind_by_name((_without_split(place) or [""])[-1]):
        return kind == "masks"
    with suppress(DataError):
        values = count_values(Decoder().mask(store.read(example), NO_CLASSES))
        return len(values) <= MOST_MASK_VALUES
    return False


def _has_pairs(store: Folder, images: str, masks: str) -> bool:
    dataset = Pairs(
        root=store.root, output_dir=store.runs, images=images, masks=masks, channel_files="auto"
    )
    with suppress(SeglabError):
        return any(len(dataset.scan(split)[0]) for split in dataset.splits())
    return False
